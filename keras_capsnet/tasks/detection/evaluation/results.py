"""The evaluation of a detector's inference outputs. The errors are medians over the matched objects."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_capsnet.evaluation import results
from keras_capsnet.evaluation.significance import CONFIDENCE, SIGNIFICANCE_LEVEL, Difference, estimate_difference
from keras_capsnet.tasks.detection import objects
from keras_capsnet.tasks.detection.evaluation import matching, weighted_metrics

_RESAMPLE_COUNT, _MAX_CHUNK_VALUES = 1000, 2**22


class DetectionResults(results.Results):
    metric_titles = {  # noqa: RUF012
        "average_precision": "Average precision",
        "precision": "Precision",
        "recall": "Recall",
        "angle_error": "Angle error (°)",
        "position_error": "Position error (px)",
        "length_error": "Length error",
        "flipped_fraction": "Flipped headings",
    }
    value_format = ".3f"

    @functools.cached_property
    def matches(self) -> pd.DataFrame:
        """A row for each detection and each missed object."""
        return matching.build_match_table(self.labels, self.outputs["objects"], self.target.get_geometry()[2])

    @staticmethod
    def concatenate_outputs(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return objects.stack_objects([frame for array in arrays for frame in array])

    def get_comparable_outputs(self) -> dict[str, np.ndarray]:
        return {"objects": self.outputs["objects"]}

    def _compute_row_metrics(self, rows: pd.DataFrame) -> dict[str, float]:
        metrics = weighted_metrics.compute_metrics(rows, np.ones((1, len(self.labels))))
        return {name: float(values[0]) for name, values in metrics.items()}

    def compute_metrics(self) -> dict[str, float]:
        return self._compute_row_metrics(self.matches)

    def compute_run_metrics(self) -> dict[str, Any]:
        return {name: results.convert_nan_to_none(value) for name, value in self.compute_metrics().items()}

    def compute_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the recall and the precision at each score threshold, over all classes."""
        true_counts, counts, object_count = weighted_metrics.count_by_score(
            self.matches, np.ones((1, len(self.labels)))
        )
        return np.cumsum(true_counts) / np.maximum(object_count, 1), np.cumsum(true_counts) / np.cumsum(counts)

    def _resample_metrics(self, groups: np.ndarray) -> pd.DataFrame:
        """Return a row of metrics for each bootstrap sample of `groups`. Equal groups give equal samples."""
        rng, (names, group_indices) = np.random.default_rng(0), np.unique(groups, return_inverse=True)
        chunk_size, chunks = max(_MAX_CHUNK_VALUES // max(len(self.matches), len(groups)), 1), []
        for start in range(0, _RESAMPLE_COUNT, chunk_size):
            sample_count = min(chunk_size, _RESAMPLE_COUNT - start)
            counts = rng.multinomial(len(names), np.full(len(names), 1 / len(names)), sample_count)
            chunks.append(pd.DataFrame(weighted_metrics.compute_metrics(self.matches, counts[:, group_indices])))
        return pd.concat(chunks, ignore_index=True)

    @classmethod
    def _average_replicates(cls, replicates: Sequence[Self], groups: np.ndarray) -> tuple[pd.Series, pd.DataFrame]:
        """Return the metrics and their bootstrap samples, as means over the replicates that define them."""
        values = pd.DataFrame([replicate.compute_metrics() for replicate in replicates]).mean()
        return values, pd.concat([replicate._resample_metrics(groups) for replicate in replicates]).groupby(
            level=0
        ).mean()

    @classmethod
    def estimate_metrics(cls, replicates: Sequence[Self], groups: np.ndarray) -> dict[str, results.Estimate]:
        """Use a percentile bootstrap over the groups."""
        values, samples = cls._average_replicates(replicates, groups)
        samples = samples if len(np.unique(groups)) > 1 else samples * np.nan
        low, high = samples.quantile(SIGNIFICANCE_LEVEL / 2), samples.quantile(1 - SIGNIFICANCE_LEVEL / 2)
        low, high = np.minimum(low, values), np.maximum(high, values)
        return {name: (float(values[name]), float(low[name]), float(high[name])) for name in cls.metric_titles}

    def summarize(self, groups: np.ndarray) -> dict[str, Any]:
        classes = {}
        for index, class_name in enumerate(self.target.names):
            metrics = self._compute_row_metrics(rows := self.matches[self.matches["class_id"] == index])
            classes[class_name] = _count_rows(rows) | {
                name: results.convert_nan_to_none(value) for name, value in metrics.items()
            }
        return {
            **results.serialize_estimates(self.estimate_metrics([self], groups)),
            "examples": len(self.labels),
            "groups": len(np.unique(groups)),
            **_count_rows(self.matches),
            "classes": classes,
        }

    def format_summary(self, summary: dict[str, Any], examples_description: str) -> str:
        value = "none" if summary["average_precision"] is None else f"{summary['average_precision']:.3f}"
        by_class = pd.DataFrame.from_dict(summary["classes"], orient="index").apply(pd.to_numeric)
        by_class = by_class[["objects", "average_precision", "precision", "recall", "angle_error", "position_error"]]
        lines = [
            f"Average precision {value} on {examples_description}, with {summary['objects']:,} objects\n",
            f"With {CONFIDENCE} confidence intervals; errors are medians over the matched objects:",
            *results.format_estimate_lines(summary, self.metric_titles, self.value_format),
        ]
        return "\n".join([*lines, "", by_class.to_string(float_format="{:.3f}".format, na_rep="none")])

    def get_columns(self) -> dict[str, Any]:
        """Return the columns of `matches`, with the class names."""
        numbers = self.matches.drop(columns=["frame", "class_id", "outcome", "angle_period"]).round(4)
        labels = np.array(self.target.names)[self.matches["class_id"]]
        return {"label": labels, "outcome": self.matches["outcome"], **dict(numbers.items())}

    def build_table(self, names: np.ndarray, groups: np.ndarray, **leading_columns: Any) -> pd.DataFrame:
        frames = self.matches["frame"].to_numpy()
        leading_columns = {name: value[frames] if np.ndim(value) else value for name, value in leading_columns.items()}
        return super().build_table(names[frames], groups[frames], **leading_columns)

    def compare(
        self, other: Self, groups: np.ndarray, run_indices: np.ndarray, is_cross_validation: bool
    ) -> Difference:
        """Test the difference in average precision, whose variance a paired bootstrap over the groups estimates."""
        run_masks = [run_indices == index for index in np.unique(run_indices)]
        masks, name = [run_indices >= 0] if is_cross_validation else run_masks, "average_precision"
        (values, samples), (other_values, other_samples) = (
            self._average_replicates(list(map(each.take, masks)), groups[masks[0]]) for each in (self, other)
        )
        if np.isnan(value := float(values[name] - other_values[name])):
            return Difference(0.0, -1.0, 1.0, 1.0)
        gains = pd.Series(
            [self.take(mask).compute_metrics()[name] - other.take(mask).compute_metrics()[name] for mask in run_masks]
        ).dropna()
        group_count, residuals = len(np.unique(groups)), ((gains - gains.mean()) / len(gains)).to_numpy()
        variance = (samples[name] - other_samples[name]).var() * group_count / max(group_count - 1, 1)
        # Resamples can all agree. The floor is the variance that one more differing object would give.
        variance = max(variance, 1 / (len(objects.remove_padding(self.labels[masks[0]])) + 1) ** 2)
        return estimate_difference(value, value, variance, group_count, residuals, is_cross_validation, 1.0)

    def format_difference(self, difference: Difference) -> tuple[str, str]:
        return f"{difference.value:+.3f} in average precision", f"{difference.low:+.3f} to {difference.high:+.3f}"

    def describe_differences(self) -> str:
        return "Errors are medians over the matched objects. Differences are in average precision."

    @classmethod
    def plot_comparison(cls, results_by_model: Mapping[str, Self]) -> dict[str, Any]:
        from keras_capsnet.tasks.detection.evaluation import plots  # Matplotlib is slow to import

        return {"precision_recall": plots.plot_precision_recall(results_by_model)}


def _count_rows(rows: pd.DataFrame) -> dict[str, int]:
    outcomes = rows["outcome"]
    return {
        "objects": int((outcomes != matching.FALSE_POSITIVE).sum()),
        "detections": int((outcomes != matching.MISSED).sum()),
    }
