"""The template context of the report's section on the examples with the largest errors."""

import warnings

import numpy as np
import scipy.stats

from keras_capsnet.explain.columns import format_cell, list_non_numeric_cells
from keras_capsnet.report.previews import create_preview, get_column_name
from keras_capsnet.report.scored_inputs import ScoredInputs
from keras_capsnet.schema import InputSchema
from keras_capsnet.tasks.regression.evaluation.report.formatting import format_value
from keras_capsnet.tasks.regression.evaluation.report.performance import Context
from keras_capsnet.tasks.regression.evaluation.results import RegressionResults

_MAX_EXAMPLES, _MAX_COLUMNS = 6, 5


def build_errors_context(
    schema: InputSchema, inputs: ScoredInputs, results: RegressionResults, targets: list[Context]
) -> list[Context]:
    """Return the examples with the largest error in any of `targets`, relative to that target's RMSE."""
    relative_errors = _divide_or_zero(np.abs(results.errors), np.array([target["rmse"] for target in targets]))
    largest_errors = relative_errors.max(axis=1)
    indices = np.argsort(-largest_errors, kind="stable")[:_MAX_EXAMPLES]
    is_table = schema.modality == "table"
    rows = inputs.read_sample(schema, len(inputs)) if is_table else None
    return [
        {
            "name": inputs.get_name(index),
            "preview": None if is_table else create_preview(schema, example),
            "columns": None if rows is None else _select_extreme_columns(schema, rows, example),
            **_describe_prediction(results, index, targets[relative_errors[index].argmax()]),
        }
        for index, example in zip(indices, inputs.read(indices), strict=True)
        if largest_errors[index]
    ]


def _describe_prediction(results: RegressionResults, index: int, target: Context) -> Context:
    position = index, target["index"]
    values = {"true": results.y_true[position], **{name: each[position] for name, each in results.outputs.items()}}
    return {
        "target_name": target["name"],
        "formatted": {name: format_value(value, target["mae"]) for name, value in values.items()},
        "is_covered": "lower" in values and values["lower"] <= values["true"] <= values["upper"],
    }


def _select_extreme_columns(schema: InputSchema, rows: np.ndarray, row: np.ndarray) -> list[tuple[str, str, str]]:
    """Return the name, value and deviation of the columns in which `row` is the most unusual among `rows`.

    The deviation of a number is its z-score. That of a category or a missing value is its frequency, which is ranked as
    the z-score of the same two-sided tail probability.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column may have no values
        means, stds = np.nanmean(rows, axis=0, dtype=float), np.nanstd(rows, axis=0, dtype=float)
    z_scores = _divide_or_zero(row - means, stds)
    deviations = [f"{z_score:+z.1f}" for z_score in z_scores]
    for index in list_non_numeric_cells(schema, row):
        frequency = np.isclose(rows[:, index], row[index], rtol=0, equal_nan=True).mean()
        z_scores[index] = scipy.stats.norm.isf(frequency / 2)
        deviations[index] = f"{100 * frequency:.{1 if frequency < 0.1 else 0}f}% of rows"
    return [
        (get_column_name(schema, index), format_cell(schema, index, row[index], ".6g"), deviations[index])
        for index in np.argsort(-np.abs(z_scores), kind="stable")[:_MAX_COLUMNS].tolist()
    ]


def _divide_or_zero(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values / np.where(scales > 0, scales, np.inf)
