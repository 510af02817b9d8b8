"""The scales and categories of an input, fitted on its training examples."""

import collections
import warnings
from typing import Any

import numpy as np

from keras_capsnet.layers.input_scaling import infer_range_from_extrema
from keras_capsnet.schema import InputSchema
from keras_capsnet.schema.categories import create_lookup, encode_cells
from keras_capsnet.support.errors import UserError

_MAX_CATEGORIES = 10_000


def list_categories(cells: np.ndarray, column: str) -> list[Any]:
    """Return the distinct non-empty cells: as numbers if float32 keeps them apart, and otherwise as strings.

    Of `clay` and `Clay`, only the more frequent is a category. Short codes, such as `Aa` and `AA`, differ.
    """
    counts = collections.Counter(cells[cells != ""].tolist())
    if len(counts) > _MAX_CATEGORIES:
        raise UserError(f"The column {column!r} has {len(counts):,} categories. The maximum is {_MAX_CATEGORIES:,}.")
    names, spellings = [], set[str]()
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        if len(name) <= 2 or name not in spellings:
            names.append(name)
            spellings.update(create_lookup([name]))
    names.sort()
    numbers = encode_cells((), names)
    is_numeric = np.isfinite(numbers).all() and len(np.unique(numbers)) == len(names)
    return sorted(numbers.tolist()) or [0.0] if is_numeric else names


def fit_scale(schema: InputSchema, values: np.ndarray, source_name: str) -> InputSchema:
    """Return `schema` with the range of `values`, or with the statistics of each column or channel."""
    if values.min() == values.max():
        raise UserError(f"Every input value of {source_name} is {values.min():g}, so there is nothing to learn from.")
    if schema.modality != "table" and not (schema.modality == "signal" and (schema.padded or schema.shape[-1] > 1)):
        return schema.replace(value_range=infer_value_range(values)).infer_metadata(values)
    rows = values.reshape(-1, values.shape[-1])
    rows = rows[rows.any(axis=1)] if schema.padded else rows
    is_present = ~np.isnan(rows) if schema.impute else True
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column without any training value
        means, stds = (compute(rows, axis=0, dtype="float64", where=is_present) for compute in (np.mean, np.std))
    is_varying = np.fmax.reduce(rows) > np.fmin.reduce(rows)
    has_missing = np.isnan(rows).any(axis=0) if schema.impute else ()
    indicators = [index for index in np.flatnonzero(has_missing) if not schema.column_categories[index]]
    return schema.replace(means=np.nan_to_num(means), stds=np.where(is_varying, stds, 1), indicators=indicators)


def infer_value_range(values: np.ndarray) -> tuple[float, float]:
    low, high = np.asarray(infer_range_from_extrema(float(values.min()), float(values.max()))).tolist()
    return low, high
