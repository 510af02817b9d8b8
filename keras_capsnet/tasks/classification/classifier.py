"""What `CapsNet` and its CNN twin share."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_capsnet import labels, metrics, presets, routing
from keras_capsnet.backbones import Preset
from keras_capsnet.calibration.angle_error import convert_to_confidence
from keras_capsnet.calibration.out_of_distribution import FAMILIARITY_THRESHOLD, validate_known_threshold
from keras_capsnet.losses import MarginLoss
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import inference
from keras_capsnet.tasks.classification import calibration, class_order, features, legacy_detector
from keras_capsnet.tasks.classification.target import ClassTarget
from keras_capsnet.tasks.classification.views import ViewCollector
from keras_capsnet.tasks.task import Task

POSE_KEYS = ("angle", "x", "y", "angle_confidence")  # the last axis of the output "poses"


class Classifier(Task):
    """A task whose predictions are `scores` of shape (batch, num_classes)."""

    prediction_key, calibration_class = "scores", calibration.ClassCalibration
    target: ClassTarget

    @classmethod
    def get_preset(cls, name: str) -> Preset:
        return presets.get(name)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class."""
        return self.target.names

    @property
    def num_classes(self) -> int:
        return self.target.size

    @property
    def multi_label(self) -> bool:
        return self.target.multi_label

    # Training

    @abc.abstractmethod
    def create_default_loss(self) -> keras.losses.Loss: ...

    def adapt_compile_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if arguments["loss"] is None:
            arguments["loss"] = self.create_default_loss()
        if arguments["metrics"] is None:
            rates = (keras.metrics.Precision, keras.metrics.Recall) if self.multi_label else ()
            rate_metrics = (rate(labels.PRESENCE_THRESHOLD, name=rate.__name__.lower()) for rate in rates)
            arguments["metrics"] = ["accuracy", *rate_metrics]
        for name in arguments.keys() & {"metrics", "weighted_metrics"}:
            wrap_metric = functools.partial(metrics.adapt_metric_to_labels, multi_label=self.multi_label)
            arguments[name] = keras.tree.map_structure(wrap_metric, arguments[name])
        losses = map(keras.losses.get, keras.tree.flatten(arguments["loss"]))
        self._loss_needs_one_hot = any(map(metrics.should_encode_labels, losses))
        return arguments

    def prepare_labels(self, x: Any, y: Any, fit_options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        if fit_options is not None:
            self._adopt_class_names(class_order.get_class_names(x))
            if class_weight := fit_options.get("class_weight"):
                if self.multi_label:
                    raise UserError(
                        "class_weight needs one class an example. With multi_label=True, give sample_weight."
                    )
                if indices := class_order.match_class_order(x, self.target):
                    fit_options["class_weight"] = {indices[int(label)]: class_weight[label] for label in class_weight}
        return class_order.align_labels(x, self.target), y

    def _adopt_class_names(self, names: tuple[str, ...] | None) -> None:
        """Name the classes of a model that has no `class_names`, unless it has learned those names in another order."""
        if not names or not self.target.has_default_names or len(names) != self.num_classes:
            return
        if not self.preprocessor.is_adapted or None in self.target.find_class_indices(names):
            self.target = type(self.target)(names)

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Any = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        if self._loss_needs_one_hot or (isinstance(self.loss, MarginLoss) and not labels.has_static_shape(y)):
            y = self.target.encode(y)
        return super().compute_loss(x, y, self.select_predictions(y_pred), sample_weight, training)

    def compute_metrics(self, x: Any, y: Tensor, y_pred: Any, sample_weight: Tensor = None) -> dict[str, Tensor]:
        return super().compute_metrics(x, y, self.select_predictions(y_pred), sample_weight)

    def diagnose_collapse(self, predictions: np.ndarray, y: np.ndarray) -> str | None:
        if predictions.std(axis=0).max() > 0.01 or not self.target.find_present(y).std(axis=0).any():
            return None
        if predictions.max() < 0.05:
            cause = "All scores are below 0.05. The likely cause is small initial weights or a strong regularizer."
        elif predictions.min() > 0.95:
            cause = "All scores exceed 0.95. The likely cause is an excessive learning rate or large initial weights."
        else:
            cause = "The likely cause is dead ReLU units after an excessive learning rate, or uninformative inputs."
        return f"the scores are the same for every input, so accuracy is at chance level. {cause}"

    # Calibration

    def calibrate(
        self, x: Any, y: Any = None, *, known_threshold: float = FAMILIARITY_THRESHOLD, augmentation: Any = None
    ) -> None:
        """Fit probabilities, `familiarity` and the error of an angle on in-distribution examples unseen in training.

        Twenty examples of each class suffice to begin with, and a few hundred are better; it warns of a class with
        fewer. At most 10,000 are used, sampled at random; of a stream, from its first 50,000. The result is saved with
        the weights.

        Args:
            x: Inputs, or a dataset of (inputs, labels), in any form that `fit` takes.
            y: The labels of arrays.
            known_threshold: The familiarity below which an input is not `known`, from 0.00001 to 0.5.
            augmentation: The `Augmentation` of the training data, if any. Its shifts, rotations, zooms and flips then
                count as in-distribution, as the model's own `jitter` and imperceptible changes of an image always do.

        Raises:
            UserError: If there are no labels or too few distinct examples, or an argument is invalid.
        """
        known_threshold = validate_known_threshold(known_threshold)
        if augmentation is not None and not hasattr(augmentation, "compute_transform"):
            raise UserError(f"augmentation must be a keras_capsnet.data.Augmentation; received {augmentation!r}.")
        with self.create_validator() as validator:
            batches = validator.iterate_batches(*self.prepare_labels(x, y))
            table = ViewCollector(self, augmentation).collect_rows(batches)
        self.calibrator.set(self, self.fit_calibration(table, table["labels"], known_threshold))

    def get_calibration_tensors(self) -> dict[str, Tensor]:
        is_legacy = isinstance(getattr(self.calibration, "detector", None), legacy_detector.LegacyDetector)
        return (legacy_detector if is_legacy else features).get_feature_tensors(self)

    def fit_calibration(
        self, features: dict[str, np.ndarray], labels: np.ndarray, known_threshold: float = FAMILIARITY_THRESHOLD
    ) -> calibration.ClassCalibration:
        return calibration.ClassCalibration.fit({**features, "labels": labels}, self.target, known_threshold)

    @property
    def known_threshold(self) -> float | None:
        """The familiarity below which an input is not `known`, or None if the model is not calibrated.

        It can be assigned, and is saved and exported with the model.
        """
        return getattr(self.calibration, "known_threshold", None)

    @known_threshold.setter
    def known_threshold(self, value: float) -> None:
        threshold = validate_known_threshold(value)
        self.calibrator.set(self, dataclasses.replace(self.calibrator.require(self), known_threshold=threshold))

    def probabilities(self, x: Any) -> np.ndarray:
        """Compute the calibrated probability of each class, assuming that the inputs are in-distribution.

        Args:
            x: Inputs of shape (N, *input_shape).

        Returns:
            An array of shape (N, num_classes), in the same order as the scores.

        Raises:
            UserError: If the model is not calibrated.
        """
        return self._compute_calibrated_output("probabilities", self.create_validator().validate_inputs(x))

    def familiarity(self, x: Any) -> np.ndarray:
        """Compute the fraction of in-distribution examples that have a higher anomaly score than each input.

        This is a p-value for the input being an example of its predicted class. Below `known_threshold` the
        input is not `known`.

        Args:
            x: Inputs of shape (N, *input_shape). Those on another scale are accepted, and are unfamiliar.

        Returns:
            An array of shape (N,), from 0 to 1.

        Raises:
            UserError: If the model is not calibrated.
        """
        inputs = self.create_validator().validate_inputs(x, check_scale=False)
        return self._compute_calibrated_output("familiarity", inputs)

    def _compute_calibrated_output(self, name: str, inputs: Any) -> np.ndarray:
        self.calibrator.require(self)
        infer = inference.create_inference_function(self)
        return self.map_batches(lambda batch: infer(batch)[name], inputs)

    # Inference outputs

    def create_output_function(self, per_class: bool = False) -> Callable[[Any], dict[str, Tensor]]:
        """With `per_class`, the outputs of a pose are (batch, num_classes), and not only the predicted class's."""
        target, fitted = self.target, self.calibration
        tensors = self.get_calibration_tensors() if fitted else {"scores": self.output["scores"]}
        compute_features = self.create_function(
            tensors | {name: self.output[name] for name in {"poses"} & {*self.output}}
        )

        def compute_outputs(inputs: Any) -> dict[str, Tensor]:
            values = compute_features(inputs)
            outputs = {"scores": values["scores"], **(fitted.compute_outputs(values, target) if fitted else {})}
            if "poses" not in values:
                return outputs
            poses, names = values["poses"], list(POSE_KEYS)
            if "angle_error" in outputs:
                errors, names = keras.ops.expand_dims(outputs.pop("angle_error"), 2), [*names, "angle_error"]
                poses = keras.ops.concatenate([poses[..., :3], convert_to_confidence(errors), errors], axis=2)
            if not per_class and not target.multi_label:
                is_predicted = keras.ops.cast(target.decide(values["scores"]), "float32")
                poses = keras.ops.sum(poses * keras.ops.expand_dims(is_predicted, 2), axis=1)
            return outputs | dict(zip(names, keras.ops.unstack(poses, axis=-1), strict=True))

        return compute_outputs

    def add_serving_outputs(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add the predicted classes by name. An invalid example gets the label "" and the index -1."""
        import tensorflow as tf

        is_predicted, is_valid = self.target.decide(outputs["scores"]), outputs["valid"]
        if self.multi_label:
            is_predicted &= is_valid[:, None]
            classes = {"present": is_predicted, "labels": tf.where(is_predicted, tf.constant(self.class_names), "")}
        else:
            class_id = tf.argmax(is_predicted, axis=1)
            label = tf.where(is_valid, tf.gather(self.class_names, class_id), "")
            classes = {"class_id": tf.where(is_valid, class_id, tf.constant(-1, class_id.dtype)), "label": label}
        return {**outputs, **classes, "class_names": inference.tile_names(self.class_names, is_valid)}

    def merge_windows(self, outputs: dict[str, Tensor], windows: Any, image_count: Tensor) -> dict[str, Tensor]:
        from keras_capsnet.tasks.classification.windows import merge_windows  # needs TensorFlow

        options = self.feature_extractor.routing_options
        scores_each_object = options is not None and isinstance(routing.get(options["routing"]), routing.PeakRouting)
        return merge_windows(outputs, windows, image_count, self.multi_label, pool_scores=scores_each_object)

    def create_verification_inputs(self) -> Any:
        from keras_capsnet.tasks.classification.familiar_inputs import find_familiar_inputs  # needs TensorFlow

        return find_familiar_inputs(self) if self.calibration else None
