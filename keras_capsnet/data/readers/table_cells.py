"""Column lookup, and conversion of table cells to numeric and string arrays."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from keras_capsnet.data.inference.columns import BOOLEAN_VALUES, MISSING_MARKERS, find_column, has_fractions
from keras_capsnet.data.raw_dataset import ReadRequest
from keras_capsnet.data.readers.table_checks import DECIMAL_HINT
from keras_capsnet.layers.input_scaling import is_scorable
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_TEXT_HINT = "Correct it, or name the column in categorical_columns or ignore_columns."


def parse_numbers(
    table: pd.DataFrame,
    path: Path,
    request: ReadRequest,
    allow_missing: Literal["nowhere", "trailing", "anywhere"] = "nowhere",
    row_names: np.ndarray | None = None,
) -> np.ndarray:
    """Return the cells as float32, or as uint8 if that is lossless. False and true are 0 and 1.

    Args:
        table: The columns to parse.
        path: The path of the table, for error messages.
        request: Supplies the option `decimal`, and receives the failures.
        allow_missing: Where in a row a cell may be empty or hold a marker such as `NA`. It becomes NaN.
        row_names: The names under which to report invalid rows. By default their line numbers.
    """
    text_table = table.select_dtypes(exclude="number")
    text_table = text_table.mask(text_table.isin(MISSING_MARKERS))
    decimal = request.options.decimal or _infer_decimal_mark(text_table, table.select_dtypes("float"), path)
    parsed = {
        name: _parse_strings(text_table[name].astype(str), decimal, bool(request.options.decimal))
        for name in text_table
    }
    with np.errstate(over="ignore"):
        values = table.assign(**parsed).to_numpy("float32")
    is_invalid = ~is_scorable(values)
    if allow_missing != "nowhere" and is_invalid.any():
        is_empty = table.assign(**dict(text_table.items())).isna().to_numpy()
        if allow_missing == "trailing":
            is_empty = np.logical_and.accumulate(is_empty[:, ::-1], axis=1)[:, ::-1] & ~is_empty.all(axis=1)[:, None]
        is_invalid &= ~is_empty
    for row in np.flatnonzero(is_invalid.any(axis=1)):
        cell, value = table.iat[row, column := is_invalid[row].argmax()], values[row, column]
        expected = "a number" if np.isnan(value) else "a measurement, not a missing-value marker"
        is_word = np.isnan(value) and allow_missing == "anywhere" and not request.schema
        hint = (
            DECIMAL_HINT
            if np.isnan(value) and re.fullmatch(r"[+-]?\d+[.,][\d.,]+", str(cell))
            else _TEXT_HINT
            if is_word
            else "Correct or remove it."
        )
        request.report_failure(
            str(table.index[row] if row_names is None else row_names[row]),
            f"Line {table.index[row]} of {path}, column {table.columns[column]!r}, "
            f"{'is empty' if pd.isna(cell) else f'holds {str(cell)!r}'}; expected {expected}. {hint}",
        )
    values = np.where(is_invalid, np.float32(0), values) if request.failures else values
    return values.astype("uint8") if np.array_equal(values, values.clip(0, 255).round()) else values


def _infer_decimal_mark(text_table: pd.DataFrame, floats: pd.DataFrame, path: Path) -> str:
    cells = text_table.stack().dropna().astype(str) if text_table.shape[1] else pd.Series(dtype="str")
    if not len(comma_cells := cells[cells.str.fullmatch(r"[+-]?[\d.]*,\d+([eE][+-]?\d+)?")]):
        return "."
    has_points = cells.str.contains(".", regex=False).any() or (floats % 1 > 0).any(axis=None)
    if has_points or comma_cells.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}").all():
        (line, name), value = next(iter(comma_cells.items()))
        raise UserError(
            f"Line {line} of {path}, column {name!r}: the comma in {value!r} could mark decimals or thousands. "
            + DECIMAL_HINT
        )
    return ","


def _parse_strings(cells: pd.Series, decimal: str, allow_thousands: bool) -> pd.Series:
    """Return NaN for a cell that is no number under this decimal mark."""
    thousands = "," if decimal == "." else "."
    is_grouped = allow_thousands and cells.str.fullmatch(rf"[+-]?\d{{1,3}}([{thousands}]\d{{3}})+([{decimal}]\d*)?")
    cells = cells.where(~cells.str.contains(thousands, regex=False) | is_grouped)
    cells = cells.str.replace(thousands, "").str.replace(decimal, ".").str.replace("\N{MINUS SIGN}", "-")
    numbers = pd.to_numeric(cells, errors="coerce")
    return numbers.fillna(cells.str.lower().map(BOOLEAN_VALUES)) if numbers.hasnans else numbers


def convert_to_strings(cells: pd.Series) -> np.ndarray:
    """Return the cells as strings. Integers have no decimals, and missing values become ""."""
    if cells.dtype.kind == "f" and not has_fractions(cells) and not (cells.abs() >= 2**63).any():
        cells = cells.astype("Int64")
    return cells.astype(object).where(cells.notna(), "").to_numpy(str)


def resolve_columns(table: pd.DataFrame, names: Collection[str], path: Path) -> list[str]:
    """Return the columns that match `names`. Raise a `UserError` if one is missing."""
    columns = {name: find_column(table, name) for name in names}
    if missing := [name for name, column in columns.items() if column is None]:
        raise UserError(
            f"{path} has no column {format_list(list(map(repr, missing)))}; it has {format_list(list(table), 20)}."
        )
    return list(map(str, columns.values()))
