"""The numbers that stand for the categories of a table's column, in the arrays that a model takes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

type Categories = Sequence[str] | Sequence[float]


def has_string_categories(categories: Categories | None) -> bool:
    return bool(categories and isinstance(categories[0], str))


def get_codes(categories: Categories) -> list[float]:
    """Return the code of each category: the index of a string, and a number itself."""
    return list(map(float, range(len(categories)) if has_string_categories(categories) else categories))


def create_lookup(categories: Categories) -> dict[str, float]:
    """Return the codes of string `categories` by spelling. Another letter case matches unless it is a category too."""
    codes = dict(zip(map(str, categories), get_codes(categories), strict=True))
    return {
        convert(name): code for convert in (str.lower, str.upper, str.title) for name, code in codes.items()
    } | codes


def encode_cells(categories: Categories, cells: Iterable[Any]) -> np.ndarray:
    """Return the float32 code of each cell. It is NaN for an empty cell and for an unseen category."""
    if has_string_categories(categories):
        lookup = create_lookup(categories)
        names = map(_format_cell, cells)
        return np.fromiter((lookup.get(name, math.nan) for name in names), "float32")
    return np.fromiter(map(_parse_number, cells), "float32")


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.15g}"
    return "" if cell is None else str(cell).strip()


def _parse_number(cell: Any) -> float:
    try:
        return float(cell)
    except TypeError, ValueError:
        return math.nan
