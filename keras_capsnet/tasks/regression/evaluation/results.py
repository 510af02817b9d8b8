"""The evaluation of a regressor's inference outputs. With several targets, each metric is the mean over them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_capsnet.evaluation import results
from keras_capsnet.evaluation.significance import (
    CONFIDENCE,
    SIGNIFICANCE_LEVEL,
    Difference,
    estimate_difference,
    sum_by_index,
)
from keras_capsnet.tasks.regression.regressor import SERVED_COVERAGE

_RESAMPLE_COUNT, _MAX_BLOCKS = 2000, 1000


class RegressionResults(results.Results):
    metric_titles = {"mae": "MAE", "rmse": "RMSE", "r2": "R²"}  # noqa: RUF012
    value_format = ".4g"

    @functools.cached_property
    def y_true(self) -> np.ndarray:
        return self.labels.reshape(-1, self.target.size).astype(float)

    @functools.cached_property
    def errors(self) -> np.ndarray:
        """(N, num_outputs): the predictions minus the labels."""
        return self.outputs["value"] - self.y_true

    def get_comparable_outputs(self) -> dict[str, np.ndarray]:
        return {"value": self.outputs["value"]}

    def _get_terms(self) -> np.ndarray:
        """Return (N, 5, num_outputs): the terms from whose sums `_compute_from_sums` derives every metric."""
        centered = self.y_true - self.y_true.mean(axis=0)
        return np.stack([np.ones_like(centered), np.abs(self.errors), self.errors**2, centered, centered**2], axis=1)

    def compute_target_metrics(self) -> dict[str, np.ndarray]:
        """Return each metric of each target, with the coverage of the intervals if there are any."""
        metrics = _compute_from_sums(self._get_terms().sum(axis=0))
        if "lower" in self.outputs:
            y_true = self.y_true.astype("float32")
            is_covered = (self.outputs["lower"] <= y_true) & (y_true <= self.outputs["upper"])
            metrics["interval_coverage"] = is_covered.mean(axis=0)
            metrics["interval_width"] = (self.outputs["upper"] - self.outputs["lower"]).mean(axis=0)
        return metrics

    def compute_metrics(self) -> dict[str, float]:
        metrics = self.compute_target_metrics()
        return {name: float(_average_targets(metrics[name])) for name in self.metric_titles}

    def compute_run_metrics(self) -> dict[str, Any]:
        metrics = {name: _average_targets(values) for name, values in self.compute_target_metrics().items()}
        return {name: results.convert_nan_to_none(float(value)) for name, value in metrics.items()}

    @classmethod
    def estimate_metrics(cls, replicates: Sequence[Self], groups: np.ndarray) -> dict[str, results.Estimate]:
        """Use a percentile bootstrap over the groups, or over random blocks of them if they are many."""
        rng, (names, group_indices) = np.random.default_rng(0), np.unique(groups, return_inverse=True)
        block_count = min(len(names), _MAX_BLOCKS)
        blocks = rng.permutation(len(names))[group_indices] % block_count
        counts = rng.multinomial(block_count, np.full(block_count, 1 / block_count), _RESAMPLE_COUNT)
        counts = np.vstack([np.ones(block_count), counts])  # the first row is the sample itself
        samples = []
        for replicate in replicates:
            sums = counts @ sum_by_index(blocks, replicate._get_terms().reshape(len(groups), -1))
            metrics = _compute_from_sums(np.moveaxis(sums.reshape(len(counts), 5, -1), 1, 0))
            samples.append([_average_targets(metrics[name]) for name in cls.metric_titles])
        estimates, quantiles = {}, [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2]
        for name, values in zip(cls.metric_titles, np.mean(samples, axis=0), strict=True):
            is_defined = block_count > 1 and np.isfinite(values[0])
            low, high = np.nanquantile(values, quantiles) if is_defined else (np.nan, np.nan)
            estimates[name] = float(values[0]), float(np.minimum(low, values[0])), float(np.maximum(high, values[0]))
        return estimates

    def summarize(self, groups: np.ndarray) -> dict[str, Any]:
        per_target = self.compute_target_metrics()
        return {
            **results.serialize_estimates(self.estimate_metrics([self], groups)),
            "interval_coverage": None,
            **self.compute_run_metrics(),
            "examples": len(self.labels),
            "groups": len(np.unique(groups)),
            "targets": {
                target_name: {name: results.convert_nan_to_none(values[index]) for name, values in per_target.items()}
                for index, target_name in enumerate(self.target.names)
            },
        }

    def format_summary(self, summary: dict[str, Any], examples_description: str) -> str:
        mean_note = f", averaged over {self.target.size:,} targets" * (self.target.size > 1)
        lines = [
            f"MAE {summary['mae']:.4g} on {examples_description}\n",
            f"With {CONFIDENCE} confidence intervals{mean_note}:",
            *results.format_estimate_lines(summary, self.metric_titles, self.value_format),
        ]
        if (coverage := summary["interval_coverage"]) is not None:
            lines.append(f"\nThe {SERVED_COVERAGE:.0%} prediction intervals contain {coverage:.1%} of the true values.")
        per_target = pd.DataFrame.from_dict(summary["targets"], orient="index").apply(pd.to_numeric)
        return "\n".join([*lines, "", per_target.to_string(float_format="{:.4g}".format, na_rep="none")])

    def get_columns(self) -> dict[str, Any]:
        """Append each target's name to its columns if there are several."""
        arrays = {"label": self.y_true.astype("float32"), **self.outputs}
        return {
            name + f"_{target_name}" * (self.target.size > 1): values[:, index].astype(str).astype(float)
            for index, target_name in enumerate(self.target.names)
            for name, values in arrays.items()
        }

    def compare(
        self, other: Self, groups: np.ndarray, run_indices: np.ndarray, is_cross_validation: bool
    ) -> Difference:
        """Apply a paired t-test to the absolute errors, with a cluster-robust variance over the groups."""
        gains = (np.abs(other.errors) - np.abs(self.errors)).mean(axis=1)
        residuals = (gains - gains.mean()) / len(gains)
        group_residuals, run_residuals = (
            sum_by_index(np.unique(keys, return_inverse=True)[1], residuals) for keys in (groups, run_indices)
        )
        group_count, value = len(group_residuals), float(gains.mean())
        variance = np.square(group_residuals).sum() * group_count / max(group_count - 1, 1)
        return estimate_difference(value, value, variance, group_count, run_residuals, is_cross_validation, np.inf)

    def format_difference(self, difference: Difference) -> tuple[str, str]:
        return f"{difference.value:+.3g} in the reduction of MAE", f"{difference.low:+.3g} to {difference.high:+.3g}"

    def describe_differences(self) -> str:
        mean_note = f"Metrics are means over {self.target.size:,} targets. " * (self.target.size > 1)
        return f"{mean_note}Differences are reductions of MAE."

    @classmethod
    def plot_comparison(cls, results_by_model: Mapping[str, Self]) -> dict[str, Any]:
        from keras_capsnet.tasks.regression.evaluation import plots  # Matplotlib is slow to import

        return {"predicted_against_true": plots.plot_predicted_against_true(results_by_model)}


def _compute_from_sums(sums: np.ndarray) -> dict[str, np.ndarray]:
    """Return the metrics of each target from the five sums on the first axis. R² is NaN for constant labels."""
    count, absolute_errors, squared_errors, total, squares = sums
    variation = squares - total**2 / count
    r2 = 1 - squared_errors / np.where(variation > 1e-9 * squares, variation, np.nan)
    return {"mae": absolute_errors / count, "rmse": np.sqrt(squared_errors / count), "r2": r2}


def _average_targets(values: np.ndarray) -> np.ndarray:
    """Return the mean over the last axis without its NaNs, or NaN if there are no others."""
    return np.ma.filled(np.ma.masked_invalid(values).mean(axis=-1), np.nan)
