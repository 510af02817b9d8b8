"""Detection of the delimiter and the header row of delimited text."""

import csv
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_capsnet.data.inference.names import normalize_name
from keras_capsnet.data.readers.listing import has_image_suffix
from keras_capsnet.support.errors import UserError

SEPARATORS = "\t;|, "
_MAX_HEADER_LINE = 50
PREFIX_LINE_COUNT = 2 * _MAX_HEADER_LINE  # the lines that detection reads

csv.field_size_limit(2**24)  # a cell may hold a whole image


class Header(NamedTuple):
    separator: str
    line_count: int  # the lines above the first data row
    cells: list[str]  # empty for a table without a header
    sample_rows: list[list[str]]  # the first data rows


def detect_header(text: str, separators: str, header_line: int | None, expected_names: set[str], path: Path) -> Header:
    """Return the header and the delimiter of the table in `text`.

    Args:
        text: The first lines of the file.
        separators: The candidate delimiters.
        header_line: The `header` option: a 1-based line number, 0 for no header, or None to infer it.
        expected_names: Normalized column names that identify the header.
        path: The path of the file, for error messages.
    """
    if header_line is None and (matches := find_named_headers(text, separators.rstrip(" ") or " ", expected_names)):
        # A title can also contain "class", but has fewer cells. A data row can too, but contains numbers.
        later_matches = [header for header in matches[1:] if not _parse_numeric_cells(header.cells)]
        widest = max([matches[0], *later_matches], key=lambda header: _count_nonempty(header.cells))
        if _is_header(widest, has_expected_name=True) or not any(map(str.isdecimal, expected_names)):
            return widest
    if not (
        records := [record for separator in separators if (record := _find_first_record(text, separator, header_line))]
    ):
        raise UserError(f"{path} contains no table; it begins with {text.strip()[:60]!r}.")
    first = min(records, key=lambda record: (len(record.cells) < 2, record.separator == " ", record.line_count))
    if header_line or (header_line is None and _is_header(first)):
        return first
    return Header(first.separator, first.line_count - 1, [], [first.cells, *first.sample_rows])


def find_named_headers(text: str, separators: str, expected_names: set[str]) -> list[Header]:
    """Return the leading records that contain one of `expected_names` and another cell, ordered by line."""
    prefix = "".join(_get_first_lines(text, _MAX_HEADER_LINE)).casefold()
    if not any(name.split(" ")[0] in prefix for name in expected_names):
        return []
    matches = [
        header
        for separator in separators
        if separator in prefix
        for header in _list_candidates(text, separator)
        if _count_nonempty(header.cells) > 1 and expected_names & set(map(normalize_name, header.cells))
    ]
    return sorted(matches, key=lambda header: header.line_count)


def _get_first_lines(text: str, count: int) -> list[str]:
    return [match[0] for match in itertools.islice(re.finditer(r".*\n|.+", text), count)]


def _list_candidates(text: str, separator: str) -> list[Header]:
    """Return each of the first non-empty records as a candidate header."""
    lines = _get_first_lines(text, PREFIX_LINE_COUNT)
    if separator == " ":
        lines = [line.strip() + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    records = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    rows = [cells for _, cells in records]
    return [
        Header(separator, line, cells, rows[index + 1 :])
        for index, (line, cells) in enumerate(records[:_MAX_HEADER_LINE])
    ]


def _count_nonempty(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _parse_numeric_cells(cells: list[str]) -> list[float]:
    pattern = r"\s*[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*"
    return [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(pattern, cell)]


def _find_first_record(text: str, separator: str, header_line: int | None) -> Header | None:
    """Return the record at `header_line`, or else the first that is about as wide as the next ones, unlike a title."""
    for header in _list_candidates(text, separator):
        width = np.median([_count_nonempty(row) for row in header.sample_rows[:10]] or [1])
        is_data = len(_parse_numeric_cells(header.cells)) > 1  # the first row may be a short signal
        is_wide = _count_nonempty(header.cells) >= max(width - 1, min(width, 2))
        is_full_width = is_wide and (width > 1) == (len(header.cells) > 1)
        if header.line_count >= header_line if header_line else is_data or is_full_width:
            return header
    return None


def _is_header(header: Header, has_expected_name: bool = False) -> bool:
    """Return whether the cells are column names: words, or increasing numbers such as indices or wavelengths."""
    numbers = _parse_numeric_cells(header.cells)
    next_numbers = _parse_numeric_cells(header.sample_rows[0]) if header.sample_rows else []
    is_increasing = len(numbers) >= 4 and (np.diff(numbers) > 0).all() and not (np.diff(next_numbers) > 0).all()
    is_data_row = any(  # of a file list such as "a.png,cat"
        cell.strip() and (cell in column or has_image_suffix(cell))
        for cell, column in zip(header.cells, zip(*header.sample_rows, strict=False), strict=False)
    )
    return bool(
        (not numbers and (has_expected_name or not is_data_row))
        or is_increasing
        or (has_expected_name and len(numbers) < len(next_numbers))
    )
