"""Regression as the commands see it."""

from typing import Any

import numpy as np

from keras_capsnet.schema import Target
from keras_capsnet.tasks.regression.backbone import NUM_PARENTS
from keras_capsnet.tasks.regression.models import CapsRegressor, ConvRegressor
from keras_capsnet.tasks.regression.target import parse_labels
from keras_capsnet.tasks.spec import Monitor, TaskSpec


class RegressionSpec(TaskSpec):
    name, capsule_model, twin_model, has_numeric_labels = "regression", CapsRegressor, ConvRegressor, True
    monitor = Monitor("mae", "MAE", -1, ".4g", lambda mae: mae**2)  # the variance is that of Laplace errors
    plot_names = ("predicted_against_true",)
    unsupported_settings = (
        *("balanced", "class_names", "known_threshold"),
        *("literal_labels", "multi_label", "reconstruction_weight"),
    )

    def encode_labels(
        self, labels: np.ndarray, names: list[str] | None, options: Any, source: object
    ) -> tuple[Target, np.ndarray]:
        return parse_labels(labels, names, source)

    def count_parents(self, target: Target) -> int:
        return NUM_PARENTS

    def get_default_augmentation(self, target: Target, is_small_image_set: bool) -> dict[str, float]:
        """Return none, since even a shift changes a position, a count or a spectrum."""
        return {"shift": 0.0, "pasting": 0.0}

    def decode_outputs(self, target: Target, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        """Return a number for each output, or a list for several targets."""
        # The shortest decimal that identifies each float32 keeps small and large targets equally precise.
        columns = {name: values.astype(str).astype(float) for name, values in outputs.items()}
        lists = ((values[:, 0] if target.size == 1 else values).tolist() for values in columns.values())
        return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]

    @property
    def results_class(self) -> Any:
        from keras_capsnet.tasks.regression.evaluation.results import RegressionResults

        return RegressionResults

    @property
    def baseline_class(self) -> Any:
        from keras_capsnet.tasks.regression.evaluation.baseline import PartialLeastSquaresBaseline

        return PartialLeastSquaresBaseline

    def render_report(self, *args: Any) -> str:  # type: ignore[override]
        from keras_capsnet.tasks.regression.evaluation.report import render_report

        return render_report(*args)
