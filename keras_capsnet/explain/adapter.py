"""The one interface through which `explain`, `plots` and `report` access a model.

It is the same for a `CapsNet` and for any functional or Sequential model built from `keras_capsnet.layers`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet import layers
from keras_capsnet.explain.graph import Graph, Node, Value, ZeroMasked, get_main_path, has_graph
from keras_capsnet.explain.head import find_head
from keras_capsnet.explain.input_schema import infer_input_schema
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.preprocessing import InputValidator
from keras_capsnet.preprocessing.array_validation import to_numpy
from keras_capsnet.preprocessing.validation import require_finite_predictions
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task, inference
from keras_capsnet.tasks.classification import Classifier
from keras_capsnet.tasks.classification.target import ClassTarget, create_target

_STEERABLE_LAYERS = (layers.TurningFeatureMaps, layers.TurningPrimaryCapsules)


def adapt_model(model: Any, x: Any, requires_classes: bool = True) -> ModelAdapter:
    """Return the adapter of `model`, or `model` itself if it is an adapter."""
    return model if isinstance(model, ModelAdapter) else ModelAdapter(model, x, requires_classes)


class ModelAdapter:
    """The input schema, classes and intermediate tensors of a model.

    The `compute_*` methods take validated inputs and return float32 arrays.

    Args:
        model: A functional or Sequential model whose class scores depend on one input.
        x: One input or a batch. It supplies what the model leaves undefined: variable dimensions and the value range.
        requires_classes: Whether to reject a task without classes. Otherwise its parent capsules act as the classes.

    Attributes:
        schema: The shape, modality and scaling of one input.
        target: The class names and the decision rule.
        has_classes: Whether the model's predictions are class scores.
        classifier: `model` if it is a `CapsNet` or `ConvNet`, and otherwise None.
        decoder_scaling: The layer whose `from_unit` maps the decoder's output to the input's scale.
        has_token_inputs: Whether the inputs are indices into an `Embedding`.
        should_check_scale: Whether `validate_inputs` may reject inputs on another scale than the training data's.
    """

    def __init__(self, model: keras.Model, x: Any, requires_classes: bool = True) -> None:
        if not has_graph(model):
            raise UserError(
                "model must be a functional model, or a Sequential model that starts with keras.Input or has been "
                f"built; received a {type(model).__name__} without a layer graph."
            )
        self.has_classes = isinstance(model, Classifier) or not isinstance(model, Task)
        if requires_classes and not self.has_classes:
            raise UserError(
                f"This function requires class scores; model {model.name!r} is a {type(model).__name__}. Use "
                "routing_health, routing_trace, training_curves or kc.report.write_report."
            )
        if isinstance(model, Task) and isinstance(model.input, dict):
            raise UserError(f"model must have one unnamed input; {model.name!r} has the inputs {list(model.input)}.")
        self.model, self._graph = model, Graph(model)
        self.classifier = model if isinstance(model, Classifier) else None
        self._head = find_head(self._graph, model.name)
        self.num_classes, self.should_check_scale = self._head.num_classes, True
        if not isinstance(model, Task):
            self.schema, self._input_shape, scaling, self.decoder_scaling, self.has_token_inputs = infer_input_schema(
                self._head.input, self._head.scores, to_numpy(x)
            )
            self.target = self._infer_target()
            self._validator = InputValidator(self.schema, scaling, self.target)
        else:
            self.schema, self.target, self._validator = model.reads, model.target, model.create_validator()
            self._input_shape, self.has_token_inputs = self.schema.shape, False
            self.decoder_scaling = model.preprocessor.scaling

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.target.class_names

    def _infer_target(self) -> ClassTarget:
        """Read `class_names` and `multi_label` from the model, or from the nested model that computes the scores."""
        owners = (self.model, self._head.scores.producer and self._head.scores.producer.owner)
        class_names, multi_label = (
            next((getattr(owner, name) for owner in owners if hasattr(owner, name)), None)
            for name in ("class_names", "multi_label")
        )
        if multi_label is None:
            multi_label = self._head.decoder is not None and isinstance(
                self._head.decoder.operation, layers.OverlayDecoder
            )
        return create_target(self.num_classes, class_names, multi_label)

    # Optional layers

    def _create_missing_layer_error(self, layer_name: str, position: str, remedy: str) -> UserError:
        return UserError(f"Model {self.model.name!r} has no {layer_name} layer {position}. Add one, or use {remedy}.")

    def _require_capsules(self) -> Value:
        if self._head.capsules is None:
            raise self._create_missing_layer_error("RoutedCapsules", "with one capsule per class", "a CapsNet")
        return self._head.capsules

    def _require_routing(self) -> Node:
        if self._head.routing is None:
            raise self._create_missing_layer_error("RoutedCapsules", "with one capsule per class", "a CapsNet")
        return self._head.routing

    def require_routing_layer(self) -> Any:
        """Return the `RoutedCapsules` or `TurningCapsules` layer that computes the class capsules."""
        return self._require_routing().operation

    def require_pose_layer(self) -> Any:
        """Return the `TurningCapsules` layer that computes the class capsules of an image."""
        if not self._head.is_rotation_equivariant:
            raise self._create_missing_layer_error("TurningCapsules", "with one capsule per class", 'preset="pose"')
        if self.schema.modality != "image":
            raise UserError(f"Poses require image inputs; model {self.model.name!r} takes {self.schema}.")
        return self.require_routing_layer()

    def require_decoder(self, per_class: bool = False) -> Any:
        """Return the decoder. With `per_class`, it must be able to decode a chosen class."""
        if self._head.decoder is None:
            remedy = "a CapsNet with reconstruction_weight above 0"
            raise self._create_missing_layer_error("ReconstructionDecoder", "after its class capsules", remedy)
        decoder = self._head.decoder.operation
        if math.prod(decoder.target_shape) != self.schema.size:
            raise UserError(
                f"The ReconstructionDecoder must have the input shape {self.schema.shape} as its target_shape; "
                f"received {decoder.target_shape}."
            )
        if self._head.class_selector is None and (
            per_class or self._graph.find_inputs(self._head.decoder.outputs[0], known={self._head.capsules})
        ):
            raise self._create_missing_layer_error("CapsuleMask", "before its decoder", "an OverlayDecoder")
        return decoder

    def _require_calibration(self) -> Any:
        """Return the model, if it is a calibrated `CapsNet` or `ConvNet`."""
        if self.classifier is None:
            raise UserError(
                f"Model {self.model.name!r} is not calibrated, and only a CapsNet or ConvNet has calibrate(x, y). "
                "Use evidence() for other models."
            )
        self.classifier.calibrator.require(self.classifier)
        return self.classifier

    @property
    def has_class_decoder(self) -> bool:
        """Whether `decode` can reconstruct a chosen class."""
        if self._head.decoder is None or self._head.class_selector is None:
            return False
        return math.prod(self._head.decoder.operation.target_shape) == self.schema.size

    @property
    def has_standalone_decoder(self) -> bool:
        """Whether the decoder's own weights suffice to map one class capsule to an input."""
        if self._head.decoder is None or not self.has_class_decoder:
            return False
        decoder, path = self._head.decoder.operation, get_main_path(self._head.decoder.inputs[0])
        weightless_layers = (layers.CapsuleMask, keras.layers.Flatten, keras.layers.Reshape, keras.layers.Dropout)
        sources = [node.outputs[0] for node in path if not isinstance(node.operation, weightless_layers)]
        has_input_layout = decoder.target_shape in (self.schema.shape, decoder.coarse_shape)
        return has_input_layout and sources[-1:] == [self._head.capsules]

    @property
    def has_pose(self) -> bool:
        """Whether the model predicts an angle and a center in an image."""
        return self._head.is_rotation_equivariant and self._head.angles is not None and self.schema.modality == "image"

    @property
    def supports_warping(self) -> bool:
        """Whether the inputs can be interpolated along a grid."""
        return bool(self.schema.grid) and not self.has_token_inputs

    @property
    def preset(self) -> str | None:
        return None if self.classifier is None else self.classifier.preset

    # Validation

    def validate_inputs(self, x: Any, check_scale: bool = True) -> np.ndarray:
        """Return `x` as an array of shape (N, *schema.shape)."""
        return self._validator.validate_inputs(x, check_scale and self.should_check_scale)

    def validate_example(self, example: Any) -> np.ndarray:
        """Return one input, with or without a batch axis, as a batch of size 1."""
        example = to_numpy(example)
        is_unbatched = self.schema.matches_shape(example.shape) or example.shape == (self.schema.size,)
        batch = self.validate_inputs(example[None] if is_unbatched else example)
        if len(batch) != 1:
            raise UserError(f"example must be one input, such as x[0]; received a batch of {len(batch)}.")
        return batch

    def validate_labels(self, labels: Any, example_count: int) -> np.ndarray:
        return self._validator.validate_labels(labels, example_count)

    def resolve_classes(self, x: np.ndarray, labels: Any = None) -> np.ndarray:
        """Return a class index per input: from `labels` (the first of a multi-hot label), or else the predicted one."""
        labels = self.compute_scores(x) if labels is None else self.validate_labels(labels, len(x))
        return labels.argmax(axis=1) if labels.shape[1:] == (self.num_classes,) else labels.ravel().astype(int)

    # Inference

    def map_batches(self, function: Callable[..., Any], *arrays: np.ndarray) -> Any:
        """Apply `function` to float32 batches of `arrays`, and concatenate each tensor that it returns."""
        return inference.map_batches(function, arrays, self.schema.size)

    def _compute(self, value: Value, x: np.ndarray) -> np.ndarray:
        shape = (-1, *self._input_shape)
        return self.map_batches(
            lambda batch: self._graph.evaluate([value], {self._head.input: ops.cast(batch, self._head.input.dtype)})[0],
            x.reshape(shape),
        )

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        """Return the class scores, of shape (N, num_classes)."""
        return self._compute(self._head.scores, x)

    def predict_scores(self, x: np.ndarray) -> np.ndarray:
        """`compute_scores` for many inputs. It rejects non-finite scores, and uses a classifier's compiled step."""
        if self.classifier is None:
            return require_finite_predictions(self.compute_scores(x))
        return self.classifier.predict(x, verbose=0)

    def compute_capsules(self, x: np.ndarray) -> np.ndarray:
        """Return the class capsules, of shape (N, num_classes, capsule_dim)."""
        return self._compute(self._require_capsules(), x)

    def compute_children(self, x: np.ndarray) -> np.ndarray:
        """Return the input of the routing layer, of shape (N, ..., child_dim), with masked children set to zero."""
        routing = self._require_routing()
        children = routing.inputs[0]
        if isinstance(routing.operation, layers.RoutedCapsules):
            children = self._graph.add_layer(ZeroMasked(autocast=False), children, mask=routing.kwargs.get("mask"))
        return self._compute(children, x)

    def compute_angles(self, x: np.ndarray) -> np.ndarray:
        """Return each class capsule's angle in degrees and its confidence, of shape (N, num_classes, 2)."""
        self.require_pose_layer()
        if self._head.angles is None:
            raise self._create_missing_layer_error("CapsuleAngle", "after its TurningCapsules", 'preset="pose"')
        return self._compute(self._head.angles.outputs[0], x)

    def get_child_stride(self) -> np.ndarray:
        """Return the (x, y) distance between adjacent children of the pose layer, in input pixels."""
        children = self._require_routing().inputs[0]
        nodes = [node for node in get_main_path(children) if isinstance(node.operation, _STEERABLE_LAYERS)]
        first_grid: Any = (nodes[0].inputs[0] if nodes else children).shape[1:3]
        stride = math.prod(node.operation.get_config()["strides"] for node in nodes)
        return stride * np.divide(self.schema.grid, first_grid)[::-1]  # the ratio covers earlier resizing or pooling

    def decode(self, capsules: np.ndarray, labels: Any = None) -> np.ndarray:
        """Return reconstructions on the input's scale, of the classes in `labels` or else of the predicted ones."""
        self.require_decoder(per_class=labels is not None)
        arrays = [capsules] if labels is None else [capsules, self.validate_labels(labels, len(capsules))]

        def decode_batch(batch: Tensor, batch_labels: Tensor = None) -> Tensor:
            feeds = {self._require_capsules(): batch}
            if selector := self._head.class_selector:
                [unmasked] = self._graph.evaluate(selector.inputs[:1], feeds)
                feeds[selector.outputs[0]] = selector.operation(unmasked, batch_labels)
            [decoded] = self._graph.evaluate(self._head.decoder.outputs, feeds)  # type: ignore[union-attr]
            return self.decoder_scaling.denormalize(ops.reshape(decoded, (-1, *self.schema.shape)))

        return self.map_batches(decode_batch, *arrays)

    def create_output_function(self) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        """Return the function from inputs to the served outputs of a calibrated model, such as `familiarity`."""
        return functools.partial(self.map_batches, inference.create_inference_function(self._require_calibration()))

    def compute_angle_errors(self, x: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Return the served `angle_error` (N,) of the class indices `classes`, or NaN where the model serves none."""
        outputs = (
            self.create_output_function()(x) if self.classifier is not None and self.classifier.calibration else {}
        )
        if (errors := outputs.get("angle_error")) is None:
            return np.full(len(x), np.nan)
        if self.target.multi_label:
            return errors[np.arange(len(x)), classes]
        return np.where(outputs["scores"].argmax(axis=1) == classes, errors, np.nan)
