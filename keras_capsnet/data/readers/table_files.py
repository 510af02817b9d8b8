"""Parsing of CSV, Excel and Parquet files into data frames, whole or in chunks."""

import collections
import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd

from keras_capsnet.data.inference import headers
from keras_capsnet.data.inference.names import normalize_name
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.readers import listing, table_checks
from keras_capsnet.data.readers.excel import read_sheets_as_csv
from keras_capsnet.data.readers.parquet import iterate_parquet
from keras_capsnet.support import memory
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_MEMORY_BYTES_PER_FILE_BYTE = 12
_MEMORY_HINT = "Store the examples as .npz, or as images."
_OVERFLOW_COLUMN = "unnamed end"  # receives whatever follows a trailing separator


class Table(NamedTuple):
    """The non-empty rows of a file. Without a header, the columns are named "1", "2" and so on."""

    cells: pd.DataFrame  # indexed by line number
    has_header: bool
    images: list[bytes] | None = None  # the encoded image of each row, which a Parquet file may hold


def read_table(path: Path, options: ReaderOptions, header_names: Collection[str] = ()) -> Table:
    """Return all rows of `path`. `iterate_table` documents the arguments."""
    with contextlib.closing(iterate_table(path, options, header_names)) as tables:
        return next(tables)


def iterate_table(
    path: Path,
    options: ReaderOptions,
    header_names: Collection[str] = (),
    input_columns: Collection[str] = (),
    chunk_size: int | None = None,
) -> Any:
    """Yield the rows of `path` as `Table`s. Columns without any value are left out, unless they are named here.

    Args:
        path: A CSV, Excel or Parquet file.
        options: Supplies `header`, `separator`, `decimal`, `sheet` and `strict`. Its `categorical_columns` are
            read as strings.
        header_names: Column names that identify the header. These columns are read as strings too.
        input_columns: Further columns to keep.
        chunk_size: The number of rows in each table, or None for all.
    """
    expected_names, has_rows = set(map(normalize_name, header_names)), False
    kept_names = expected_names | set(map(normalize_name, input_columns))
    if path.suffix.lower() in listing.PARQUET_SUFFIXES:
        tables: Iterator[Table] = (Table(cells, True, images) for cells, images in iterate_parquet(path, chunk_size))
    else:
        tables = _iterate_delimited(path, options, expected_names, chunk_size)
    for table in tables:
        cells = table.cells
        for name in cells.select_dtypes(exclude="number"):
            strings = cells[name].astype(str).str.strip()
            cells[name] = strings.where(cells[name].notna() & (strings != ""))
        has_value = cells.notna()
        if _OVERFLOW_COLUMN in cells and has_value[_OVERFLOW_COLUMN].any():
            raise UserError(
                f"Line {has_value[_OVERFLOW_COLUMN].idxmax()} of {path} has more cells than the header. "
                "Put quotes around values that contain the separator."
            )
        columns = [
            name for name, is_used in has_value.any().items() if is_used or normalize_name(str(name)) in kept_names
        ]
        cells = cells.loc[has_value.any(axis=1) | bool(table.images), columns]
        if len(cells):
            has_rows = True
            yield table._replace(cells=cells)
    if not has_rows:
        raise UserError(f"{path} has no rows below its header.")


def _iterate_delimited(
    path: Path, options: ReaderOptions, expected_names: set[str], chunk_size: int | None
) -> Iterator[Table]:
    is_workbook = listing.is_workbook_name(path)
    with _open_text(path, options, expected_names, is_whole=chunk_size is None) as file:
        separators = "," if is_workbook else options.separator or headers.SEPARATORS
        prefix = "".join(itertools.islice(iter(file.readline, ""), headers.PREFIX_LINE_COUNT))
        header = headers.detect_header(prefix, separators, options.header, expected_names, path)
        _skip_lines(file, header.line_count)
        width = len(header.cells) or max(_count_cells(line, header.separator) for line in iter(file.readline, ""))
        names = _deduplicate_names(header.cells or [str(index + 1) for index in range(width)])
        zero_padded = {
            index for row in header.sample_rows[:20] for index, cell in enumerate(row) if re.fullmatch(r"\s*0\d+", cell)
        }
        # "007" is not a number, "NA" can be a class name, and pandas would read the point of "1.929" as decimal.
        string_names = expected_names | set(map(normalize_name, options.categorical_columns or ()))
        is_all_strings = options.decimal == "," and not is_workbook
        string_columns = [
            name
            for index, name in enumerate(names)
            if is_all_strings or index in zero_padded or normalize_name(name) in string_names
        ]
        _skip_lines(file, header.line_count)
        try:
            for cells in pd.read_csv(
                file,
                sep=header.separator,
                names=[*names, _OVERFLOW_COLUMN],
                index_col=False,
                dtype=dict.fromkeys(string_columns, str),
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
                chunksize=chunk_size or 2**62,
            ):
                cells.index += header.line_count + 1
                if options.strict is not False and not is_workbook:
                    table_checks.require_balanced_quotes(cells.iloc[:, :-1], header.separator, path)
                    if not options.decimal:
                        table_checks.require_decimal_points(cells, header, path)
                yield Table(cells, bool(header.cells))
        except pd.errors.ParserError as error:
            hint = f" {table_checks.QUOTE_HINT}" * ("inside string" in str(error))
            raise UserError(
                f"The rows of {path} do not match its header on line {header.line_count}: {error}.{hint}"
            ) from error


def _skip_lines(file: TextIO, line_count: int) -> None:
    file.seek(0)
    for _ in range(line_count):
        file.readline()


def _count_cells(line: str, separator: str) -> int:
    return len(line.split()) if separator == " " else line.count(separator) + 1


def _deduplicate_names(cells: list[str]) -> list[str]:
    counts: collections.Counter[str] = collections.Counter()
    names = []
    for index, cell in enumerate(cells):
        counts[name := " ".join(cell.split()) or f"unnamed {index}"] += 1
        names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return names


@contextlib.contextmanager
def _open_text(path: Path, options: ReaderOptions, expected_names: set[str], is_whole: bool) -> Iterator[TextIO]:
    """Open the file as delimited text: decompressed, or converted from the worksheet that has the labels."""

    def require_capacity(byte_count: int) -> None:
        memory.require_capacity(_MEMORY_BYTES_PER_FILE_BYTE * byte_count, f"Reading {path}", _MEMORY_HINT)

    if is_whole or listing.is_workbook_name(path):
        require_capacity(path.stat().st_size)
    if listing.is_workbook_name(path):
        sheets = read_sheets_as_csv(path, options.sheet)
        labeled = [name for name, text in sheets.items() if headers.find_named_headers(text, ",", expected_names)]
        if len(labeled) > 1:
            raise UserError(f"In {path}, the sheets {format_list(labeled)} all have labels. Set sheet (--sheet).")
        yield io.StringIO(sheets[(labeled or list(sheets))[0]])
        return
    is_compressed = path.suffix.lower() == ".gz"
    try:
        with gzip.open(path) if is_compressed else path.open("rb") as file:
            while is_whole and is_compressed and file.read(2**24):
                require_capacity(file.tell())
            file.seek(0)
            yield io.TextIOWrapper(file, "utf-8-sig")  # type: ignore[type-var]
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8", or as .xlsx.') from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is corrupt or truncated ({error}). Copy it again.") from error
