"""Conversion of Excel worksheets to CSV text."""

import contextlib
import csv
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError


def read_sheets_as_csv(path: Path, sheet_name: str | None) -> dict[str, str]:
    """Return all sheets, or only `sheet_name`, as CSV by name. Line numbers equal the row numbers in the sheet."""
    try:
        with _open_sheets(path, data_only=True) as sheets, _open_sheets(path, data_only=False) as formula_sheets:
            if sheet_name is not None and sheet_name not in sheets:
                raise UserError(f"{path} has no sheet {sheet_name!r}; it has {format_list(list(sheets))}.")
            names = [sheet_name] if sheet_name else sheets
            return {name: _convert_to_csv(sheets[name], formula_sheets[name], path) for name in names}
    except (zipfile.BadZipFile, KeyError) as error:
        raise UserError(f"{path} is corrupt or not an Excel workbook ({error}). Save it again.") from error


@contextlib.contextmanager
def _open_sheets(path: Path, data_only: bool) -> Iterator[dict[str, Any]]:
    import openpyxl

    with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=data_only)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # otherwise one distant cell would pad every row to its column
        yield {sheet.title: sheet for sheet in workbook.worksheets}


def _convert_to_csv(sheet: Any, formula_sheet: Any, path: Path) -> str:
    rows = [["" if cell is None else str(cell).strip() for cell in row] for row in sheet.iter_rows(values_only=True)]
    for row in filter(None, rows):
        del row[max((index + 1 for index, cell in enumerate(row) if cell), default=0) :]
    while rows and not rows[-1]:
        rows.pop()
    max_width = max(map(len, rows), default=0)
    if any(0 < len(row) < max_width or "" in row for row in rows):
        _require_cached_values(rows, formula_sheet, path)
    # Pad to the median width, as the header's last cells may be empty. A stray cell then widens only its own row.
    widths = sorted(map(len, filter(None, rows)))
    median_width = widths[len(widths) // 2] if widths else 0
    csv.writer(buffer := io.StringIO(), lineterminator="\n").writerows(
        row and row + [""] * (median_width - len(row)) for row in rows
    )
    return buffer.getvalue()


def _require_cached_values(rows: list[list[str]], formula_sheet: Any, path: Path) -> None:
    """Reject a column in which no formula has a cached value. A single formula may evaluate to an empty string."""
    first_formula_cells: dict[int, str] = {}
    evaluated_columns: set[int] = set()
    for values, cells in zip(rows, formula_sheet.iter_rows(), strict=False):
        for column, cell in enumerate(cells):
            if cell.data_type == "f":
                first_formula_cells.setdefault(column, cell.coordinate)
                if any(values[column : column + 1]):
                    evaluated_columns.add(column)
    if unevaluated := [cell for column, cell in first_formula_cells.items() if column not in evaluated_columns]:
        raise UserError(
            f"In {path}, the formulas from cell {unevaluated[0]} down have no stored values. Open the file in a "
            "spreadsheet program, and save it again."
        )
