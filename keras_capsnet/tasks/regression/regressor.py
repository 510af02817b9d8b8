"""What `CapsRegressor` and its CNN twin share."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.backbones import Backbone, Preset
from keras_capsnet.calibration.conformal import ConformalBounds, count_required_examples
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import inference
from keras_capsnet.tasks.regression import backbone
from keras_capsnet.tasks.regression.layers import TargetScaling
from keras_capsnet.tasks.regression.target import RegressionTarget
from keras_capsnet.tasks.task import Task

SERVED_COVERAGE = 0.9


@keras.saving.register_keras_serializable("keras_capsnet")
class StandardizedHuber(keras.losses.Huber):
    """The default loss. A regressor passes it targets and predictions in standard deviations of each target."""


class Regressor(Task):
    """A task whose predictions are a `value` of shape (batch, num_outputs), in the units of the targets."""

    prediction_key, calibration_class = "value", ConformalBounds
    target: RegressionTarget

    @staticmethod
    def add_linear_head(extractor: Backbone, features: Tensor, target: RegressionTarget) -> Tensor:
        """Return the predictions for `features` (batch, n). They start at the mean of the targets."""
        if extractor.is_equivariant:
            raise UserError("Regression requires turning=False; received turning=True.")
        dense = keras.layers.Dense(target.size, kernel_initializer="zeros", dtype="float32", name="standardized")
        return TargetScaling(target.size, name="value")(dense(features))

    @classmethod
    def get_preset(cls, name: str) -> Preset:
        return backbone.get_preset(name)

    @property
    def target_names(self) -> tuple[str, ...]:
        """The name of each output."""
        return self.target.names

    @property
    def num_outputs(self) -> int:
        return self.target.size

    # Training

    def adapt_compile_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        defaults = {"loss": StandardizedHuber(), "metrics": [keras.metrics.MeanAbsoluteError(name="mae")]}
        return arguments | {name: default for name, default in defaults.items() if arguments[name] is None}

    def prepare_labels(self, x: Any, y: Any, fit_options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Match the columns of a data frame by name."""
        if fit_options is not None:
            if fit_options.get("class_weight"):
                raise UserError("class_weight does not apply to regression. Pass sample_weight.")
            names = list(getattr(y, "columns", getattr(x, "target_names", ())))
            if self.target.has_default_names and len(names) == self.num_outputs:
                self.target = self.target.rename(names)
        dataset_names = tuple(getattr(x, "target_names", self.target_names))
        if dataset_names != self.target_names and sorted(dataset_names) == sorted(self.target_names):
            raise UserError(
                f"The dataset has the target_names {list(dataset_names)}, and the model has another order: "
                f"{list(self.target_names)}. Load the data with label_column in the model's order."
            )
        if hasattr(y, "columns") and not self.target.has_default_names and self.num_outputs > 1:
            y = y.rename(columns=str)
            if missing := [name for name in self.target_names if name not in y.columns]:
                raise UserError(f"The targets lack the columns {format_list(missing)}, which the model predicts.")
            y = y[list(self.target_names)]
        return x, y

    def adapt_to_labels(self, y: np.ndarray | None) -> None:
        scaling = self.get_layer("value")
        if y is not None:
            scaling.adapt(self.target.canonicalize(y))
        elif not scaling.is_fixed:
            raise UserError("The scale of the targets cannot be read from this data. Call model.adapt(x, y) first.")

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Any = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        y, predictions = self.target.encode(y), self.select_predictions(y_pred)
        if isinstance(self.loss, StandardizedHuber):
            y, predictions = map(self.get_layer("value").normalize, (y, predictions))
        return super().compute_loss(x, y, predictions, sample_weight, training)

    def compute_metrics(self, x: Any, y: Tensor, y_pred: Any, sample_weight: Tensor = None) -> dict[str, Tensor]:
        return super().compute_metrics(x, self.target.encode(y), self.select_predictions(y_pred), sample_weight)

    def diagnose_collapse(self, predictions: np.ndarray, y: np.ndarray) -> str | None:
        target_stds = self.target.canonicalize(y).std(axis=0)
        # The last layer starts at zero, so the predictions of a healthy model are constant during a long warm-up.
        has_started = np.abs(self.get_layer("standardized").kernel.numpy()).max() > 0.05
        if not has_started or not target_stds.any() or (predictions.std(axis=0) > 1e-3 * target_stds).any():
            return None
        return (
            "the predictions are the same for every input. The likely cause is dead units after too high a learning "
            "rate, or inputs unrelated to the targets."
        )

    # Calibration

    def get_calibration_tensors(self) -> dict[str, Tensor]:
        return {"value": self.output["value"]}

    def fit_calibration(self, features: dict[str, np.ndarray], labels: np.ndarray) -> ConformalBounds:
        if len(labels) < (min_count := count_required_examples(SERVED_COVERAGE)):
            raise UserError(f"Calibrating needs {min_count} different examples or more; received {len(labels)}.")
        return ConformalBounds.fit(np.abs(features["value"] - labels))

    def predict_interval(self, x: Any, coverage: float = SERVED_COVERAGE) -> tuple[np.ndarray, np.ndarray]:
        """Compute split conformal prediction intervals.

        The coverage holds for each output separately, on average over inputs that are distributed like the calibration
        examples. All intervals of one output have the same width.

        Args:
            x: Inputs, in any form that `predict` takes.
            coverage: The probability that an interval contains the true value.

        Returns:
            The lower and the upper bounds, each of shape (N, num_outputs), in the units of the targets.

        Raises:
            UserError: If the model is not calibrated, or was calibrated on fewer than `coverage / (1 - coverage)`
                examples.

        References:
            Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), "Distribution-Free Predictive Inference for
            Regression".
        """
        radii = self.calibrator.require(self).compute_bounds(coverage)
        values = self.predict(x, verbose=0)
        return values - radii, values + radii

    # Inference outputs

    def create_output_function(self) -> Callable[[Any], dict[str, Tensor]]:
        predict, calibration = self.create_function(self.output["value"]), self.calibration
        radii = calibration and calibration.compute_bounds(SERVED_COVERAGE)

        def compute_outputs(inputs: Any) -> dict[str, Tensor]:
            values = predict(inputs)
            if radii is None:
                return {"value": values}
            offsets = ops.convert_to_tensor(radii)
            return {"value": values, "lower": values - offsets, "upper": values + offsets}

        return compute_outputs

    def add_serving_outputs(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {**outputs, "target_names": inference.tile_names(self.target_names, outputs["valid"])}
