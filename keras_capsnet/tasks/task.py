"""`Task`: the base class of every model."""

import abc
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_capsnet import routing
from keras_capsnet.backbones import Backbone, Preset
from keras_capsnet.calibration import Calibration, Calibrator
from keras_capsnet.calibration.calibrator import Arrays, collect_examples
from keras_capsnet.migrations.models import LegacyState, upgrade_config
from keras_capsnet.ops.backend import ON_TENSORFLOW, Tensor
from keras_capsnet.preprocessing import InputValidator
from keras_capsnet.preprocessing.validation import require_finite_predictions
from keras_capsnet.schema import Target, list_inputs
from keras_capsnet.support import keras_graph
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import distribution, inference, serialization, training
from keras_capsnet.tasks.seen_examples import SeenExamples


class Task(keras.Model):
    """A functional model made of a preprocessor, a backbone and a head.

    It validates the data of Keras's training and inference loops, and stores itself completely. A subclass builds the
    head, and supplies the default loss and metrics, the calibration and the inference outputs.

    Args:
        feature_extractor: The backbone, which holds the preprocessor.
        outputs: The outputs of the head by name, among them `prediction_key`.
        target: What the model predicts.
        preset: The name of the backbone's preset.
        return_dict: Whether a call returns all `outputs`, or the predictions alone.

    Attributes:
        origin: For a model of the `train` command, JSON that identifies its data and splits. Training clears it.
        seen_examples: Hashes of the training and validation examples. They are saved with the weights.
    """

    prediction_key: ClassVar[str]  # the output that `predict` returns, and that the loss and the metrics receive
    calibration_class: ClassVar[type[Calibration] | None] = None  # None if the task has no calibration

    def __init__(
        self,
        feature_extractor: Backbone,
        outputs: dict[str, Tensor],
        target: Target,
        preset: str,
        return_dict: bool = True,
        **kwargs: Any,
    ) -> None:
        if unknown := [name for name in kwargs if name not in ("name", "trainable")]:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}")
        preprocessor = feature_extractor.preprocessor
        super().__init__(inputs=preprocessor.inputs, outputs=outputs, **kwargs)
        self.preprocessor, self.feature_extractor = preprocessor, feature_extractor
        self.scaling = preprocessor.scaling  # so that Keras tracks it even if a backbone takes the unscaled inputs
        self.backbone = feature_extractor.pretrained and feature_extractor.pretrained.network
        self.target: Any = target
        self.preset, self.return_dict, self.dtype_policy = preset, return_dict, preprocessor.dtype_policy
        self.calibrator, self.legacy_state = Calibrator(self.calibration_class), LegacyState(preprocessor)
        self.origin: str | None = None
        self.seen_examples = SeenExamples()

    # What a task supplies

    @classmethod
    @abc.abstractmethod
    def get_preset(cls, name: str) -> Preset:
        """Return the preset `name` with this task's defaults."""

    @abc.abstractmethod
    def adapt_compile_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the `arguments` of `compile` with the task's default `loss` and `metrics` in place of None."""

    def prepare_labels(self, x: Any, y: Any, fit_options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Return the data with labels that carry names in the target's order.

        For training data, `fit_options` holds the keyword arguments of `fit`, and the model may adopt those names.
        """
        return x, y

    def diagnose_collapse(self, predictions: np.ndarray, y: np.ndarray) -> str | None:
        """Return a description of the failure if the `predictions` for some training examples ignore the inputs."""
        return None

    def get_calibration_tensors(self) -> dict[str, Tensor]:
        """Return the symbolic tensors that `fit_calibration` needs."""
        raise UserError(f"{type(self).__name__} has no calibration.")

    def fit_calibration(self, features: Arrays, labels: np.ndarray) -> Calibration:
        """Fit the calibration on the values of those tensors, and encoded labels."""
        raise NotImplementedError

    @abc.abstractmethod
    def create_output_function(self) -> Callable[[Any], dict[str, Tensor]]:
        """Return the function from a batch to the inference outputs, of which the predictions come first."""

    @abc.abstractmethod
    def add_serving_outputs(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the inference outputs with those that only a SavedModel has, such as strings."""

    def get_head_config(self) -> dict[str, Any]:
        """Return the constructor arguments that configure the head."""
        if not self.feature_extractor.routing_options:
            return {}
        layer = self.get_layer("capsules")
        return {"routing_iterations": layer.routing_iterations, "routing": routing.serialize(layer.routing)}

    def adopt_target(self, target: Target) -> None:
        """Take what the stored `target` of loaded weights knows beyond this model's."""
        if self.target.has_default_names:
            self.target = self.target.rename(target.names)

    def predict_frames(self, frames: Any) -> dict[str, np.ndarray]:
        """Return the inference outputs for an iterable of images of different sizes, under `variable_size`."""
        raise NotImplementedError

    def get_extra_signatures(self) -> dict[str, Callable[[Any], dict[str, Tensor]]]:
        """Return the functions of a batch that a SavedModel serves besides the predictions."""
        return {}

    def merge_windows(self, outputs: dict[str, Tensor], windows: Any, image_count: Tensor) -> dict[str, Tensor]:
        """Reduce the inference outputs of sliding windows to those of their images, under a `short_side`."""
        raise NotImplementedError

    def create_verification_inputs(self) -> Any:
        """Return inputs on which to verify an export, if some inference output is constant on random ones."""
        return None

    # Properties

    @property
    def reads(self) -> Any:
        """The `InputSchema`, or a dict with that of each named input."""
        return self.preprocessor.schema

    @property
    def value_range(self) -> tuple[float, float] | None:
        """The range of the inputs. It is None before training, and where each column or input has its own scale."""
        return getattr(self.reads, "value_range", None)

    @property
    def architecture(self) -> Any:
        """The `Architecture`, or a dict with that of each named input."""
        return self.feature_extractor.architecture

    @property
    def calibration(self) -> Any:
        """The result of `calibrate`. It is None before that, and once any weight has changed."""
        return self.calibrator.get(self)

    def count_params(self) -> int:
        """Return the number of parameters, without the scales that are stored among the weights."""
        scales = {layer for layer in (*self.layers, *list_inputs(self.scaling)) if hasattr(layer, "denormalize")}
        return super().count_params() - sum(layer.count_params() for layer in scales)

    def create_validator(self) -> InputValidator:
        return InputValidator(self.preprocessor.declared_schema, self.preprocessor.scaling, self.target)

    # Calling

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.return_dict and keras_graph.is_in_sequential_scope():
            raise self.legacy_state.defer_error(inference.create_nesting_error("Sequential"))
        return super().__call__(*args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Tensor = None) -> Any:
        if training and self.trainable:  # perhaps in another model's `fit`, or under a gradient tape
            self.origin = None
            self.preprocessor.adapt_in_call(inputs)
        # If unset, `training` would become true for every layer after a backbone's `Resizing`, whose default that is.
        forward = functools.partial(super().call, training=False if training is None else training, mask=mask)
        outputs = distribution.call_on_replica(forward, inputs)
        return outputs if self.return_dict else outputs[self.prediction_key]

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        specs = super().compute_output_spec(*args, **kwargs)
        return specs if self.return_dict else specs[self.prediction_key]

    def compute_output_shape(self, input_shape: Any) -> Any:
        shapes = super().compute_output_shape(input_shape)
        return inference.OutputShapes(shapes) if self.return_dict else shapes

    def select_predictions(self, outputs: Any) -> Tensor:
        """Return the predictions among the results of a call."""
        return outputs[self.prediction_key] if isinstance(outputs, dict) else outputs

    def create_function(self, tensors: Any) -> Callable[[Any], Any]:
        """Return the function, in inference mode, from a batch of inputs to symbolic `tensors` of this model."""
        return functools.partial(keras.Model(self.input, tensors), training=False)

    def compute(self, tensors: Any, x: Any) -> Any:
        """Compute intermediate values of the model.

        Args:
            tensors: Symbolic tensors of this model, such as `get_layer("primary").output`, or a list or dict of them.
            x: Inputs, as `predict` takes arrays.

        Returns:
            An array for each tensor, in the same structure.
        """
        return self.map_batches(self.create_function(tensors), self.create_validator().validate_inputs(x))

    def map_batches(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Apply `function` to batches of `arrays`, and concatenate each tensor of its result."""
        return inference.map_batches(function, arrays, self.preprocessor.input_size)

    # Training and inference loops

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Configure training as in Keras, with the preset's optimizer and the task's loss and metrics as defaults.

        The loss and the metrics receive the predictions.

        Args:
            *args: The arguments of `keras.Model.compile`.
            **kwargs: The same, by name.
        """
        arguments = {
            "loss": None,
            "metrics": None,
            **inspect.signature(super().compile).bind(*args, **kwargs).arguments,
        }
        for name in arguments.keys() & {"loss", "metrics", "weighted_metrics"}:
            arguments[name] = training.select_for_output(arguments[name], self.prediction_key)
        if arguments.get("optimizer") is None:
            arguments["optimizer"] = self.get_preset(self.preset).create_optimizer()
        super().compile(**self.adapt_compile_arguments(arguments))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def adapt(self, x: Any, y: Any = None) -> None:
        """Fix each scale that is unset from these examples. `fit` does so with its first training data.

        Args:
            x: Inputs, as `fit` takes arrays.
            y: Their labels.

        Raises:
            UserError: If an input has the wrong shape, or is not finite.
        """
        inputs, labels = self.create_validator().validate_batch(*self.prepare_labels(x, y, {}))
        self.preprocessor.adapt(inputs, x)
        if labels is not None:
            self.adapt_to_labels(labels)

    def adapt_to_labels(self, y: np.ndarray | None) -> None:
        """Fix what the head needs to know about the labels, from a validated sample or None."""

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Train as in Keras. It also validates the data, fixes the scales, plans the schedule and reports collapse.

        Args:
            *args: The arguments of `keras.Model.fit`. Array inputs have the shape (N, *input_shape), or are a dict of
                such arrays for named inputs.
            **kwargs: The same, by name.

        Returns:
            The `History` of the epochs.

        Raises:
            UserError: If the model is not compiled, or an input or a label is invalid.
        """
        if not self.compiled:
            raise UserError("Call `compile()` before `fit()`.")
        arguments = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        with training.prepare_fit(self, arguments):
            return super().fit(**arguments)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self.create_validator() as validator:
            if not kwargs.get("_use_cached_eval_dataset"):  # which `fit` has validated
                x, y = validator.validate_data(*self.prepare_labels(x, y))
            return super().evaluate(x, y, *args, **kwargs)

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """Return the predictions as one array, with the examples on the first axis.

        Args:
            x: Inputs of shape (N, *input_shape), a dict of such arrays for named inputs, or a dataset.
            batch_size: The batch size for arrays.
            *args: The other arguments of `keras.Model.predict`.
            **kwargs: The same, by name.

        Returns:
            Scores of shape (N, num_classes), or a regressor's values of shape (N, num_outputs).

        Raises:
            UserError: If an input has the wrong shape or scale, or is not finite.
        """
        with self.create_validator() as validator:
            x = distribution.batch_arrays(self, validator.validate_data(x)[0], batch_size)
            return require_finite_predictions(super().predict(x, batch_size, *args, **kwargs))

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        inputs, y = self.create_validator().validate_batch(*self.prepare_labels(x, y))
        training.begin_training(self, x, (inputs, y))
        return super().train_on_batch(inputs, y, *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        inputs, y = self.create_validator().validate_batch(*self.prepare_labels(x, y))
        return super().test_on_batch(inputs, y, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return require_finite_predictions(super().predict_on_batch(self.create_validator().validate_inputs(x)))

    def predict_step(self, *args: Any) -> Any:
        outputs = super().predict_step(*args)
        if isinstance(outputs, tuple):  # JAX adds its state
            return self.select_predictions(outputs[0]), *outputs[1:]
        return self.select_predictions(outputs)

    if ON_TENSORFLOW:

        def train_step(self, data: Any) -> Any:
            return distribution.make_logs_reducible(self, super().train_step(data))

        def test_step(self, data: Any) -> Any:
            return distribution.make_logs_reducible(self, super().test_step(data))

        def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
            super()._maybe_symbolic_build(*distribution.prepare_build(self, iterator, data_batch))

    # Calibration

    def calibrate(self, x: Any, y: Any = None) -> None:
        """Fit the model's calibration on in-distribution examples that it was not trained on.

        A few dozen examples suffice to begin with, and a thousand are better. At most 10,000 are used, sampled at
        random; of a stream, from its first 50,000. The result is saved with the weights.

        Args:
            x: Inputs, or a dataset of (inputs, labels), in any form that `fit` takes.
            y: The labels of arrays.

        Raises:
            UserError: If there are no labels, or too few distinct examples.
        """
        tensors = self.get_calibration_tensors()
        function = self.create_function(tensors)

        def compute_features(inputs: Any, labels: np.ndarray) -> Arrays:
            return {**self.map_batches(function, inputs), "labels": ops.convert_to_numpy(self.target.encode(labels))}

        with self.create_validator() as validator:
            batches = validator.iterate_batches(*self.prepare_labels(x, y))
            features = collect_examples(batches, compute_features, max(each.shape[1] for each in tensors.values()))
        self.calibrator.set(self, self.fit_calibration(features, features.pop("labels")))

    # Serialization

    def get_config(self) -> dict[str, Any]:
        return serialization.get_config(self)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return serialization.build_model(cls, upgrade_config(config), custom_objects)

    def save_own_variables(self, store: Any) -> None:
        serialization.save_metadata(self, store)

    def load_own_variables(self, store: Any) -> None:
        serialization.load_metadata(self, store)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """Load weights as in Keras, with the scales, names and calibration that are stored with them.

        Args:
            filepath: A file of weights, or of a whole model.
            skip_mismatch: Whether to skip the layers whose weights have other shapes, instead of raising an error.
            **kwargs: The other arguments of `keras.Model.load_weights`.

        Raises:
            UserError: If the file has another architecture than the model. `kc.load_model` opens such a file.
        """
        if skip_mismatch:
            return super().load_weights(filepath, skip_mismatch, **kwargs)
        with serialization.require_compatible_weights(self, Path(filepath)):
            return super().load_weights(filepath, **kwargs)
