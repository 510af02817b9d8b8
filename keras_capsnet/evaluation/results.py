"""The base class of a model's inference outputs on labeled examples, from which each task derives its metrics."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from keras_capsnet.evaluation.significance import Difference
from keras_capsnet.support import outputs

type Estimate = tuple[float, float, float]  # a value, and the bounds of its confidence interval


@dataclass(frozen=True, eq=False)
class Results(abc.ABC):
    """Inference outputs with the true labels.

    Attributes:
        target: The model's target.
        labels: The true labels.
        outputs: The inference outputs by name, with the examples on the first axis.
    """

    target: Any
    labels: np.ndarray
    outputs: dict[str, np.ndarray]

    metric_titles: ClassVar[dict[str, str]]
    value_format: ClassVar[str]

    def take(self, indices: np.ndarray) -> Self:
        """Return the examples that an index array or a mask selects."""
        selected = {name: values[indices] for name, values in self.outputs.items()}
        return dataclasses.replace(self, labels=self.labels[indices], outputs=selected)

    # `train` and `evaluate`

    @abc.abstractmethod
    def compute_run_metrics(self) -> dict[str, float]:
        """Return the metrics of `metrics.json`, among them the task's monitor."""

    @abc.abstractmethod
    def summarize(self, groups: np.ndarray) -> dict[str, Any]:
        """Return what `evaluate --json` prints. The examples of one of `groups` (N,) count as dependent."""

    @abc.abstractmethod
    def format_summary(self, summary: dict[str, Any], examples_description: str) -> str:
        """Return what `evaluate` prints."""

    @abc.abstractmethod
    def get_columns(self) -> dict[str, Any]:
        """Return the columns with each example's label and prediction."""

    def build_table(self, names: np.ndarray, groups: np.ndarray, **leading_columns: Any) -> pd.DataFrame:
        return pd.DataFrame({**leading_columns, "example": names, "group": groups, **self.get_columns()})

    # `compare`

    @staticmethod
    def concatenate_outputs(arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Join the values of one output for several sets of examples."""
        return np.concatenate(arrays)

    @abc.abstractmethod
    def get_comparable_outputs(self) -> dict[str, np.ndarray]:
        """Return the outputs that every model of a comparison has, calibrated or not."""

    @abc.abstractmethod
    def compute_metrics(self) -> dict[str, float]:
        """Return the value of each of `metric_titles`, or NaN if it is undefined."""

    @classmethod
    @abc.abstractmethod
    def estimate_metrics(cls, replicates: Sequence[Self], groups: np.ndarray) -> dict[str, Estimate]:
        """Return each metric with its interval, averaged over `replicates` that predict the same examples."""

    @abc.abstractmethod
    def compare(
        self, other: Self, groups: np.ndarray, run_indices: np.ndarray, is_cross_validation: bool
    ) -> Difference:
        """Test by how much these results are better than `other`, for the same rows.

        Args:
            other: The results of another model.
            groups: The group of each row.
            run_indices: The fold or seed of each row.
            is_cross_validation: Whether the runs are folds, and not seeds on one test split.
        """

    @abc.abstractmethod
    def format_difference(self, difference: Difference) -> tuple[str, str]:
        """Return the difference with its unit, and its interval, for a sentence."""

    @abc.abstractmethod
    def describe_differences(self) -> str:
        """Return the end of the caption of a comparison's table."""

    @classmethod
    @abc.abstractmethod
    def plot_comparison(cls, results_by_model: Mapping[str, Self]) -> dict[str, Any]:
        """Return a Matplotlib figure for each of the task's `plot_names`."""


def format_estimate(value: float, low: float, high: float, spec: str = ".3f") -> str:
    """Format `value` with its confidence interval, or return "none" if it is NaN.

    >>> format_estimate(0.9, 0.85, 0.93)
    '0.900 (0.850 to 0.930)'
    """
    interval = "" if np.isnan(low) else f" ({low:{spec}} to {high:{spec}})"
    return "none" if np.isnan(value) else f"{value:{spec}}{interval}"


def convert_nan_to_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def serialize_estimates(estimates: dict[str, Estimate]) -> dict[str, Any]:
    """Return the JSON keys `<name>` and `<name>_interval` of each estimate. What is undefined is None."""
    serialized: dict[str, Any] = {}
    for name, (value, *bounds) in estimates.items():
        serialized |= {
            name: convert_nan_to_none(value),
            f"{name}_interval": None if np.isnan([value, *bounds]).any() else bounds,
        }
    return serialized


def format_estimate_lines(summary: dict[str, Any], titles: dict[str, str], spec: str) -> list[str]:
    """Return a line for each metric of a `serialize_estimates` result."""
    lines, width = [], max(19, *(len(title) + 2 for title in titles.values()))
    for name, title in titles.items():
        value, low, high = np.array([summary[name], *(summary[f"{name}_interval"] or (None, None))], float)
        lines.append(f"{title:{width}}{format_estimate(value, low, high, spec)}")
    return lines


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` as CSV, with empty cells for NaN."""
    outputs.write_csv(path, table.astype(object).where(table.notna(), None).to_dict("records"), list(table))
