"""`CapsNet`: the capsule classifier."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_capsnet import layers
from keras_capsnet.backbones import Backbone, heads, pretrained
from keras_capsnet.layers.padding_mask import compute_timestep_mask
from keras_capsnet.losses import MarginLoss, ReconstructionLoss
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.preprocessing import Preprocessor
from keras_capsnet.preprocessing.array_validation import to_numpy
from keras_capsnet.preprocessing.preprocessor import InputShape
from keras_capsnet.routing import Routing
from keras_capsnet.schema import Target, list_inputs
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.classification.classifier import POSE_KEYS, Classifier
from keras_capsnet.tasks.classification.target import create_target
from keras_capsnet.tasks.serialization import list_input_configs


@keras.saving.register_keras_serializable("keras_capsnet")
class CapsNet(Classifier):
    """A capsule classifier. `predict` returns the length of each class's capsule, of shape (N, num_classes).

    Called on a tensor, it returns a dict: `scores` (batch, num_classes); `capsules` (batch, num_classes, capsule_dim);
    with a decoder, `reconstruction`; and with `preset="pose"`, `poses` (batch, num_classes, 4) in the order of the keys
    of `pose`.

    Args:
        input_shape: The shape of one example, channels last: `(columns,)` for a table, `(length, channels)` for a
            signal, or an image or a volume. Or an `InputSchema`, such as `data.load(...).reads`. Or a dict of these,
            for several named inputs.
        num_classes: The number of classes, at least 2. Or a target, such as `data.load(...).target`.
        preset: "compact", which sizes itself to the input; "pose", which is rotation-equivariant and estimates an
            angle and a position; "paper", the network of 2017; "efficient", which is Efficient-CapsNet; or "deep",
            with residual convolutional capsules.
        routing_iterations: The number of iterations of the routing procedure.
        routing: "dynamic", "leaky", "attention", "em", "peak", "place" or a `Routing`. By default the preset's.
        reconstruction_weight: The factor on the summed squared error of the reconstruction. By default the preset's;
            0 removes the decoder. A model with named inputs has none.
        multi_label: Whether an example can have any number of classes.
        backbone: A pretrained network in place of the stem: the name of a KerasHub preset, which brings its own
            normalization and size; or a Keras model or `.keras` file, which receives the inputs unscaled.
        class_names: One name for each class, for reports and serving.
        value_range: The (minimum, maximum) of the inputs. By default the first training data determines it.
        pixel_range: The values to which (black, white) in an image file map. By default `value_range` determines them.
        architecture: Overrides of the preset's sizes, such as `{"capsule_dim": 32}`: see `presets.Architecture`.
        return_dict: If false, a call returns the scores alone, as `Sequential` and `TimeDistributed` require.
        dtype: The dtype policy, such as "mixed_bfloat16". By default Keras's global policy.
        **kwargs: `name` and `trainable`, as in Keras.

    Raises:
        UserError: If an argument is invalid, or the preset does not support the input.

    References:
        Sabour, Frosst and Hinton (2017), "Dynamic Routing Between Capsules".

    Examples:
        >>> CapsNet((28, 28, 1), 10).predict(np.zeros((3, 28, 28)), verbose=0).shape
        (3, 10)
    """

    def __init__(
        self,
        input_shape: InputShape,
        num_classes: int | Target,
        *,
        preset: str = "compact",
        routing_iterations: int = 3,
        routing: str | Routing | None = None,
        reconstruction_weight: float | None = None,
        multi_label: bool = False,
        backbone: pretrained.Identifier | None = None,
        class_names: Sequence[Any] | None = None,
        value_range: Any = None,
        pixel_range: Any = None,
        architecture: dict[str, Any] | None = None,
        return_dict: bool = True,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        preprocessor = Preprocessor.from_arguments(input_shape, dtype, value_range=value_range, pixel_range=pixel_range)
        target, defaults = create_target(num_classes, class_names, multi_label), self.get_preset(preset)
        has_named_inputs = isinstance(input_shape, dict)
        if reconstruction_weight is None:
            reconstruction_weight = (
                0 if has_named_inputs else defaults.get_reconstruction_weight(preprocessor.input_size)
            )
        reconstruction_weight = arguments.validate_number("reconstruction_weight", reconstruction_weight)
        if reconstruction_weight and has_named_inputs:
            raise UserError(f"Named inputs require reconstruction_weight=0; received {reconstruction_weight}.")

        routing_options = {"routing": defaults.routing if routing is None else routing}
        routing_options["routing_iterations"] = routing_iterations  # type: ignore[assignment]
        extractor = Backbone(preprocessor, defaults, target.size, architecture, backbone, routing_options)
        outputs = heads.add_output_capsules(extractor)
        capsules = outputs["capsules"]
        outputs = {"scores": layers.CapsuleLength(dtype="float32", name="scores")(capsules), **outputs}
        decoder, mask = None, None
        if reconstruction_weight:
            sizes, policy = extractor.architecture, preprocessor.dtype_policy
            shape = preprocessor.declared_schema.shape
            decoder = target.decoder_class(
                shape, sizes.decoder_units, sizes.decoder_values, dtype=policy, name="decoder"
            )
            mask = layers.CapsuleMask(dtype=policy, name="mask") if decoder.requires_masked_input else None
            outputs["reconstruction"] = preprocessor.scaling(
                decoder(mask(capsules) if mask else capsules), inverse=True
            )
            if extractor.branches.augmented is not None:
                outputs["seen"] = extractor.branches.augmented
        super().__init__(extractor, outputs, target, preset, return_dict, **kwargs)
        self.reconstruction_weight, self.decoder, self.mask = reconstruction_weight, decoder, mask

    @property
    def routing_iterations(self) -> int:
        return self.get_layer("capsules").routing_iterations

    def create_default_loss(self) -> keras.losses.Loss:
        return MarginLoss()

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Any = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        """Return the compiled loss of the scores plus the reconstruction term."""
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        if self.decoder is None:
            return loss
        if not isinstance(y_pred, dict):
            raise UserError("The reconstruction loss requires return_dict=True. Set it, or reconstruction_weight=0.")
        x, reconstruction = self.preprocessor.conform(x), self.run_decoder(y_pred["capsules"], y)
        expected = ops.cast(y_pred["seen"], "float32") if "seen" in y_pred else self.preprocessor.normalize(x)
        if self.preprocessor.declared_schema.padded:
            expected = ops.where(
                compute_timestep_mask(x, x.shape[1]), expected, ops.cast(reconstruction, expected.dtype)
            )
        reconstruction_loss = ReconstructionLoss(dtype=loss.dtype)(expected, reconstruction, sample_weight)
        return loss + self.reconstruction_weight * reconstruction_loss

    def run_decoder(self, capsules: Tensor, labels: Tensor = None) -> Tensor:
        """Return the reconstruction, from 0 to 1, of the classes in `labels` or of the predicted ones."""
        classes = None if labels is None else self.target.encode(labels)
        decoder: Any = self.decoder
        return decoder(self.mask(capsules, classes)) if self.mask else decoder(capsules, classes)

    def get_extra_signatures(self) -> dict[str, Callable[[Any], dict[str, Tensor]]]:
        def reconstruct_batch(inputs: Tensor) -> dict[str, Tensor]:
            capsules = self.create_function(self.output["capsules"])(inputs)
            return {"capsules": capsules, "reconstruction": self.preprocessor.denormalize(self.run_decoder(capsules))}

        return {} if self.decoder is None else {"reconstruct": reconstruct_batch}

    def encode(self, x: Any) -> np.ndarray:
        """Compute the class capsules.

        Args:
            x: Inputs of shape (N, *input_shape).

        Returns:
            An array of shape (N, num_classes, capsule_dim).
        """
        return self.compute(self.output["capsules"], x)

    def decode(self, capsules: Any, labels: Any = None) -> np.ndarray:
        """Reconstruct inputs from class capsules.

        Args:
            capsules: An array of shape (N, num_classes, capsule_dim).
            labels: The classes to reconstruct, as `fit` takes them. By default the predicted ones.

        Returns:
            An array of shape (N, *input_shape), on the scale of the inputs.

        Raises:
            UserError: If the model has no decoder, or `capsules` has another shape or is not finite.
        """
        if self.decoder is None:
            raise UserError("This model has no decoder. Build it with a reconstruction_weight above 0.")
        capsules, shape = to_numpy(capsules).astype("float32"), self.output["capsules"].shape[1:]
        if capsules.shape[1:] != shape or not len(capsules) or not np.isfinite(capsules).all():
            raise UserError(f"capsules must be finite, of shape (N, {str(shape)[1:]}; received {capsules.shape}.")
        classes = [] if labels is None else [self.create_validator().validate_labels(labels, len(capsules))]
        return self.map_batches(
            lambda *batch: self.preprocessor.denormalize(self.run_decoder(*batch)), capsules, *classes
        )

    def reconstruct(self, x: Any, labels: Any = None) -> np.ndarray:
        """Compute `decode(encode(x), labels)`.

        Args:
            x: Inputs of shape (N, *input_shape).
            labels: The classes to reconstruct. By default the predicted ones.

        Returns:
            An array with the shape and scale of `x`.

        Raises:
            UserError: If the model has no decoder.
        """
        return self.decode(self.encode(x), labels)

    def require_pose(self) -> None:
        if not self.feature_extractor.is_equivariant:
            raise UserError(f'This needs a model of preset="pose"; this one is of preset="{self.preset}".')

    def pose(self, x: Any, labels: Any = None) -> dict[str, np.ndarray]:
        """Estimate the rotation and the position of the object in each image.

        Args:
            x: Images of shape (N, height, width, channels).
            labels: The class to locate in each image. By default the one with the highest score.

        Returns:
            Arrays of shape (N,). `angle` is in degrees counterclockwise, from -180 to 180, relative to the class's
            dominant orientation in training. `x` and `y` are its center, in pixels from the top left corner.
            `angle_confidence` runs from 0 to 1. In a calibrated model it is below 0.5 where `predict_pose_error`
            exceeds 15°. Otherwise it only says whether other angles fit the capsule equally well.

        Raises:
            UserError: If the model's preset is not "pose".
        """
        self.require_pose()
        return self._compute_pose_outputs(POSE_KEYS, x, labels)

    def predict_pose_error(self, x: Any, labels: Any = None) -> np.ndarray:
        """Estimate the error of the angle that `pose` returns. It is served as `angle_error`.

        Args:
            x: Images of shape (N, height, width, channels).
            labels: The class to locate in each image. By default the one with the highest score.

        Returns:
            An array of shape (N,): the error in degrees, up to 180, that 90% of such inputs stay within.

        Raises:
            UserError: If the model's preset is not "pose", or the model is not calibrated.
        """
        self.require_pose()
        if self.calibrator.require(self).angle_model is None:
            raise UserError(
                "This model's calibration is from an earlier version, and has no angle_error. "
                "Call model.calibrate(x, y) on examples that it was not trained on."
            )
        return self._compute_pose_outputs(["angle_error"], x, labels)["angle_error"]

    def _compute_pose_outputs(self, names: Sequence[str], x: Any, labels: Any) -> dict[str, np.ndarray]:
        validator = self.create_validator()
        outputs = self.map_batches(self.create_output_function(per_class=True), validator.validate_inputs(x))
        scores = outputs["scores"]
        if labels is not None:  # among several labels, the highest score decides
            scores = scores + self.target.find_present(validator.validate_labels(labels, len(scores)))
        return {name: outputs[name][np.arange(len(scores)), scores.argmax(axis=1)] for name in names}

    def with_classes(self, classes: int | Sequence[Any], *, freeze: bool = False) -> Self:
        """Create a copy for other classes, to `compile` and fine-tune.

        Args:
            classes: The number of classes, or their names.
            freeze: Whether to freeze the layers that are kept.

        Returns:
            A model with this one's input scale, stem and primary capsules, and new class capsules and decoder.
        """
        names = None if isinstance(classes, int) else list(classes)
        target = create_target(classes if names is None else len(names), names, self.multi_label)  # type: ignore[arg-type]
        config = {**self.get_config(), "target": keras.saving.serialize_keras_object(target)}
        for sizes in list_input_configs(config["architecture"]):
            del sizes["vote_scale"]
        copy = self.from_config(config)
        for layer in list_inputs(self.preprocessor.scaling):
            copy.get_layer(layer.name).set_weights(layer.get_weights())
        kept_layers = self.layers[: self.layers.index(self.get_layer("capsules"))]
        for source, destination in zip(kept_layers, copy.layers, strict=False):
            destination.set_weights(source.get_weights())
            if freeze:
                destination.trainable = False
        return copy

    def with_canvas(self, height: int, width: int) -> Self:
        """Create a copy of a `pose` model for another image size, in which objects have the same size in pixels.

        Args:
            height: The new height.
            width: The new width.

        Returns:
            A model with the same weights, and without a decoder or a calibration.

        Raises:
            UserError: If the model's preset is not "pose".
        """
        self.require_pose()
        schema = self.preprocessor.declared_schema
        shape = arguments.validate_integers("The canvas", (height, width, schema.shape[-1]))
        schema = schema.replace(shape=shape, short_side=None)
        copy = self.from_config({**self.get_config(), "reads": schema.get_config(), "reconstruction_weight": 0})
        for layer in filter(lambda layer: layer.weights, copy.layers):
            layer.set_weights(self.get_layer(layer.name).get_weights())
        return copy

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "reconstruction_weight": self.reconstruction_weight}
