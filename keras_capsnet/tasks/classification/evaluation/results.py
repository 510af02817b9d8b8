"""The evaluation of a classifier's inference outputs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import sklearn.metrics

from keras_capsnet.evaluation import results
from keras_capsnet.evaluation.significance import CONFIDENCE, Difference
from keras_capsnet.tasks.classification.evaluation import metrics
from keras_capsnet.tasks.classification.evaluation.significance import compare_balanced_accuracy

_MAX_PRINTED_MATRIX_CLASSES = 30


class ClassificationResults(results.Results):
    metric_titles, value_format = metrics.METRIC_TITLES, ".3f"

    @functools.cached_property
    def predictions(self) -> metrics.LabeledPredictions:
        scores, probabilities = self.get_comparable_outputs().values()
        return metrics.LabeledPredictions.from_scores(self.target, self.labels, scores, probabilities)

    def get_comparable_outputs(self) -> dict[str, np.ndarray]:
        """Use the scores as probabilities if there are none, normalized to a sum of 1 unless multi-label."""
        scores = self.outputs["scores"]
        fallback = scores if self.target.multi_label else scores / np.maximum(scores.sum(axis=1, keepdims=True), 1e-12)
        return {"scores": scores, "probabilities": self.outputs.get("probabilities", fallback)}

    def compute_run_metrics(self) -> dict[str, float]:
        """Return the accuracy. Multi-label results add the fraction whose classes outscore all others."""
        scores, y_true = self.outputs["scores"], self.predictions.y_true
        accuracies = {"accuracy": float(self.predictions.is_correct.mean())}
        if self.target.multi_label:
            lowest_true = scores.min(axis=1, where=y_true, initial=np.inf)
            accuracies["ranked_accuracy"] = float(
                np.mean(lowest_true > scores.max(axis=1, where=~y_true, initial=-np.inf))
            )
        return accuracies

    def compute_metrics(self) -> dict[str, float]:
        return metrics.compute_metrics(self.predictions)

    @classmethod
    def estimate_metrics(cls, replicates: Sequence[Self], groups: np.ndarray) -> dict[str, results.Estimate]:
        return metrics.compute_confidence_intervals([each.predictions for each in replicates], groups)

    def summarize(self, groups: np.ndarray) -> dict[str, Any]:
        predictions = self.predictions
        per_class, class_counts = metrics.compute_class_metrics(predictions), predictions.y_true.sum(axis=0)
        if self.target.multi_label:
            matrix = sklearn.metrics.multilabel_confusion_matrix(predictions.y_true, predictions.y_pred)
        else:
            matrix = self.target.count_pairs(self.outputs["scores"], self.labels)
        summary = {
            **results.serialize_estimates(self.estimate_metrics([self], groups)),
            **self.compute_run_metrics(),
            **({"positive_class": self.target.names[1]} if predictions.is_binary else {}),
            "examples": len(self.labels),
            "groups": len(np.unique(groups)),
            "classes": {
                class_name: {
                    **{name: results.convert_nan_to_none(values[index]) for name, values in per_class.items()},
                    "examples": int(count),
                }
                for index, (class_name, count) in enumerate(zip(self.target.names, class_counts, strict=True))
            },
            "confusion_matrix": matrix.tolist(),
        }
        if (is_known := self.outputs.get("known")) is not None:
            summary |= {
                "calibration_error": metrics.compute_calibration_error(predictions),
                "known": float(is_known.mean()),
                "accuracy_when_known": float(predictions.is_correct[is_known].mean()) if is_known.any() else None,
            }
        return summary

    def format_summary(self, summary: dict[str, Any], examples_description: str) -> str:
        class_note = f"; the positive class is {summary['positive_class']!r}" if "positive_class" in summary else ""
        lines = [
            f"accuracy {summary['accuracy']:.4f} on {examples_description}\n",
            f"With {CONFIDENCE} confidence intervals{class_note}:",
            *results.format_estimate_lines(summary, self.metric_titles, self.value_format),
            "",
        ]
        if "known" in summary:
            accuracy = summary["accuracy_when_known"]
            accuracy_note = "" if accuracy is None else f", with accuracy {accuracy:.4f}"
            lines.append(f"Expected calibration error: {summary['calibration_error']:.4f}")
            lines.append(
                f"Accepted as in-distribution (known): {summary['known']:.4f} of the examples{accuracy_note}\n"
            )
        if "ranked_accuracy" in summary:
            lines.append(
                f"Ranked accuracy (every true class scores above all others): {summary['ranked_accuracy']:.4f}\n"
            )
        per_class = pd.DataFrame.from_dict(summary["classes"], orient="index").apply(pd.to_numeric)
        lines.append(per_class.to_string(float_format="{:.4f}".format, na_rep="none"))
        if not self.target.multi_label and self.target.size <= _MAX_PRINTED_MATRIX_CLASSES:
            matrix = pd.DataFrame(summary["confusion_matrix"], self.target.names, self.target.names)
            lines.append(f"\nConfusion matrix (rows: true class, columns: predicted class):\n{matrix.to_string()}")
        return "\n".join(lines)

    def get_columns(self) -> dict[str, Any]:
        """Join multiple labels as `cat;dog`."""
        names, predictions = np.array(self.target.names), self.predictions
        label, predicted = ([";".join(names[row]) for row in mask] for mask in (predictions.y_true, predictions.y_pred))
        probabilities = zip(names, predictions.probabilities.astype(float).round(8).T, strict=True)
        return {
            "label": label,
            "predicted": predicted,
            **{f"probability_{name}": column for name, column in probabilities},
            **{name: self.outputs[name] for name in ("familiarity", "known") if name in self.outputs},
        }

    def compare(
        self, other: Self, groups: np.ndarray, run_indices: np.ndarray, is_cross_validation: bool
    ) -> Difference:
        return compare_balanced_accuracy(self.predictions, other.predictions, groups, run_indices, is_cross_validation)

    def format_difference(self, difference: Difference) -> tuple[str, str]:
        value, low, high = (f"{100 * each:+.1f}" for each in difference[:3])
        return f"{value} points of balanced accuracy", f"{low} to {high}"

    def describe_differences(self) -> str:
        class_note = f"The positive class is {self.target.names[1]!r}. " if self.predictions.is_binary else ""
        return f"{class_note}Differences are in balanced accuracy."

    @classmethod
    def plot_comparison(cls, results_by_model: Mapping[str, Self]) -> dict[str, Any]:
        from keras_capsnet.tasks.classification.evaluation import curves  # Matplotlib is slow to import

        predictions = {model: each.predictions for model, each in results_by_model.items()}
        return {name: plot(predictions) for name, plot in curves.PLOTS.items()}
