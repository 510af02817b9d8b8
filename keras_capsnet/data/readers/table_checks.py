"""Checks for delimited text that pandas parses without an error, and to other values than its author meant."""

import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from keras_capsnet.data.inference.headers import Header
from keras_capsnet.support.errors import UserError

QUOTE_HINT = "If a quote is a ditto mark, write out the value that it repeats."
DECIMAL_HINT = 'Set decimal="." or decimal="," (--decimal) to the decimal mark. The other one then marks thousands.'

_MIN_ROWS = 8  # in fewer, all decimal fractions can have three digits by chance
_INTEGER_PATTERN, _GROUPED_PATTERN = r"[+-]?\d{1,3}", r"[+-]?[1-9]\d{0,2}(\.\d{3})+"


def require_balanced_quotes(cells: pd.DataFrame, separator: str, path: Path) -> None:
    """Reject a quote that was not meant to open a cell, and so made one cell of several cells or rows."""
    for name in cells.select_dtypes(exclude=["number", "bool"]):
        strings = cells[name].dropna().astype(str)
        strings = strings[strings.str.contains("\n", regex=False) | strings.str.startswith(separator)]
        line_break_counts, separator_counts = strings.str.count("\n"), strings.str.count(re.escape(separator))
        has_rows = (line_break_counts > 0) & (separator_counts >= line_break_counts * (cells.shape[1] - 1))
        is_merged = has_rows | (strings.str.startswith(separator) & cells.iloc[:, -1][strings.index].isna())
        if is_merged.any():
            raise UserError(
                f"Line {is_merged.idxmax()} of {path}, column {name!r}: a quote opens a cell that runs over further "
                f"cells, {strings[is_merged.idxmax()][:60]!r}. {QUOTE_HINT} To keep such cells, set "
                "strict=False (--no-strict)."
            )


def require_decimal_points(cells: pd.DataFrame, header: Header, path: Path) -> None:
    """Reject a column such as `950`, `1.929`, whose points could mark thousands."""

    def iterate_sample(index: int) -> Iterator[str]:
        return (row[index].strip() for row in header.sample_rows if index < len(row))

    dtypes = cells.dtypes.iloc[:-1]
    indices = [index for index, dtype in enumerate(dtypes) if dtype.kind not in "iub"]
    candidates = [index for index in indices if not any(map(_has_decimal_point, iterate_sample(index)))]
    for index in candidates:
        values = pd.to_numeric(cells.iloc[:, index], errors="coerce").dropna().abs()
        fractions = values[values % 1 > 0]
        is_grouped = values.max() < 1000 and fractions.min() > 1 and not (1000 * fractions).round(6).mod(1).any()
        if not (is_grouped and (100 * fractions).round(6).mod(1).any()):
            continue
        has_integers = any(re.fullmatch(_INTEGER_PATTERN, cell) for cell in iterate_sample(index))
        if len(candidates) < len(indices):  # another column has decimal points
            is_ambiguous = has_integers and len(values) >= _MIN_ROWS
        else:
            is_ambiguous = has_integers or header.separator == ";" or len(fractions) < 0.99 * len(values)
        if is_ambiguous:
            raise UserError(
                f"Line {fractions.index[0]} of {path}, column {dtypes.index[index]!r}: the point in "
                f"{fractions.iloc[0]:.3f} could mark decimals or thousands. {DECIMAL_HINT}"
            )


def _has_decimal_point(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d*\.\d+([eE][+-]?\d+)?", cell)) and not re.fullmatch(_GROUPED_PATTERN, cell)
