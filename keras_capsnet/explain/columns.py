"""The columns of a table row, which may be categorical or missing (NaN)."""

import numpy as np

from keras_capsnet.schema import InputSchema
from keras_capsnet.schema.categories import get_codes


def get_categories(schema: InputSchema) -> dict[int, dict[float, str]]:
    """Return the category names by code of each categorical column, by column index."""
    return {
        index: {
            code: name if isinstance(name, str) else f"{name:g}"
            for code, name in zip(get_codes(categories), categories, strict=True)
        }
        for index, categories in enumerate(schema.column_categories if schema.categories else ())
        if categories
    }


def get_column_statistics(schema: InputSchema) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation. Both are NaN for a categorical column."""
    low, high = schema.value_range or (0, 1)
    means = np.array(schema.means or np.full(schema.size, (low + high) / 2), float)
    stds = np.array(schema.stds or np.full(schema.size, (high - low) / 6), float)
    indices = list(get_categories(schema))
    means[indices] = stds[indices] = np.nan
    return means, stds


def compute_z_scores(schema: InputSchema, rows: np.ndarray) -> np.ndarray:
    """Return the z-scores of `rows` (..., num_columns), with 0 for a category or a missing value."""
    means, stds = get_column_statistics(schema)
    return np.nan_to_num((rows - means) / stds)


def list_non_numeric_cells(schema: InputSchema, row: np.ndarray) -> list[int]:
    """Return the column indices of the categories and missing values in `row`."""
    return np.flatnonzero(np.isnan(row + get_column_statistics(schema)[0])).tolist()


def format_cell(schema: InputSchema, index: int, value: float, spec: str = ".4g") -> str:
    """Format the `value` of column `index` as a number, a category name or a missing value."""
    names = get_categories(schema).get(index)
    if names is None:
        return "missing" if np.isnan(value) else f"{value:{spec}}"
    return names.get(float(value), "missing or unseen")
