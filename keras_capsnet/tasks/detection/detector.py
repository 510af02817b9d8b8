"""What `CapsDetector` and its CNN twin share."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from PIL.Image import Image

from keras_capsnet.backbones import Preset
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.preprocessing import Preprocessor
from keras_capsnet.preprocessing.array_validation import to_numpy
from keras_capsnet.schema import InputSchema, Target
from keras_capsnet.schema.inputs import LUMA_WEIGHTS
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import inference
from keras_capsnet.tasks.detection import backbone, drawing, fitting, objects, tiles, verification
from keras_capsnet.tasks.detection.batches import AnnotatedFrames
from keras_capsnet.tasks.detection.decoding import ObjectDecoder
from keras_capsnet.tasks.detection.layers import TargetLayer, VoteProjection
from keras_capsnet.tasks.detection.metrics import AveragePrecision
from keras_capsnet.tasks.detection.objects import ANGLE, CLASS_ID, DETECTION_COLUMNS
from keras_capsnet.tasks.detection.supervision import VoteLoss
from keras_capsnet.tasks.detection.target import DetectionTarget
from keras_capsnet.tasks.task import Task

MAX_OBJECTS, MAX_FRAME_PIXELS = 2048, 80_000_000
_TYPICAL_SIDE = 128


def create_schema(input_shape: Any) -> InputSchema:
    """Return the schema of frames of any size. A known height and width are only typical."""
    if isinstance(input_shape, Sequence) and len(input_shape) == 3:
        input_shape = (*(size or _TYPICAL_SIDE for size in input_shape[:2]), input_shape[2])
    if isinstance(input_shape, dict) or (schema := InputSchema.from_shape(input_shape)).modality != "image":
        raise UserError(f"A detector's input_shape must be (height, width, channels); received {input_shape}.")
    return schema.replace(variable_size=True, short_side=None)


class DecoderSetting:
    """A model's attribute for a setting of its decoder. No weight depends on it, so it may change at any time."""

    def __init__(self, validate: Callable[[str, Any], Any]) -> None:
        self._validate = validate

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Detector | None, owner: type) -> Any:
        return self if model is None else getattr(model.object_decoder, self._name)

    def __set__(self, model: Detector, value: Any) -> None:
        setattr(model.object_decoder, self._name, self._validate(self._name, value))
        model.discard_traced_functions()


class Detector(Task):
    """A task that finds any number of `objects` in a frame, each with a class and a pose.

    Attributes:
        score_threshold: The constructor's argument, which may be changed after training.
        refine: Likewise.
    """

    prediction_key = "objects"
    target: DetectionTarget
    score_threshold = DecoderSetting(functools.partial(arguments.validate_number, min_value=0.01, max_value=1))
    refine = DecoderSetting(arguments.validate_boolean)

    def __init__(
        self,
        preprocessor: Preprocessor,
        target: DetectionTarget,
        preset: str,
        architecture: dict[str, Any] | None,
        decoder_options: dict[str, Any],
        **kwargs: Any,
    ) -> None:
        if (network := kwargs.pop("backbone", None)) is not None:
            raise UserError(f"A detector takes no pretrained backbone; received {network!r}.")
        arguments.validate_number(
            "max_objects", arguments.validate_integer("max_objects", decoder_options["max_objects"]), 1, MAX_OBJECTS
        )
        options = decoder_options if decoder_options["routing_iterations"] else None
        extractor = backbone.DetectionBackbone(
            preprocessor, self.get_preset(preset), target.size, architecture, None, options
        )
        votes = VoteProjection(target.size, name="votes")(extractor.outputs)
        outputs = ObjectDecoder(target.size, **decoder_options, name="decoder")(votes, preprocessor.scaling.output)
        super().__init__(extractor, {**outputs, "votes": votes}, target, preset, **kwargs)
        self._detect_function: Any = None
        self.input_spec = None  # `fit` passes a dict of patches
        self._call_on_patches = functools.partial(keras.Model(self.get_layer("stem_input").output, votes))
        self.score_threshold, self.refine = decoder_options["score_threshold"], decoder_options["refine"]
        self.adopt_target(target)

    @classmethod
    def get_preset(cls, name: str) -> Preset:
        return backbone.get_preset(name)

    @property
    def object_decoder(self) -> ObjectDecoder:
        return self.get_layer("decoder")

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class."""
        return self.target.names

    @property
    def num_classes(self) -> int:
        return self.target.size

    def adopt_target(self, target: Target) -> None:
        """Take the geometry of `target`, and discard the functions that were traced for another."""
        assert isinstance(target, DetectionTarget)
        self.target = target.rename(self.target.names if target.has_default_names else target.names)
        for layer in self.layers:
            if isinstance(layer, TargetLayer):
                layer.target = self.target
        if target.templates is not None or (target.lengths and not target.has_templates):
            self.object_decoder.store_shapes(target)
        self.discard_traced_functions()

    def discard_traced_functions(self) -> None:
        self.train_function = self.test_function = self.predict_function = self._detect_function = None

    def get_head_config(self) -> dict[str, Any]:
        names = (
            "max_objects",
            "score_threshold",
            "refine",
            *["routing_iterations"] * bool(self.object_decoder.routing_iterations),
        )
        return {name: getattr(self.object_decoder, name) for name in names}

    def count_params(self) -> int:
        return super().count_params() - self.object_decoder.count_params()

    # Training

    def call(self, inputs: Any, training: bool | None = None, mask: Tensor = None) -> Any:
        if isinstance(inputs, dict):  # which are scaled and downsampled already
            return {"votes": self._call_on_patches(inputs["patches"], training=bool(training))}
        return super().call(inputs, training, mask)

    def assign_children(self, rows: np.ndarray, owners: np.ndarray, stride: int) -> np.ndarray:
        """Return the object that each child learns to vote for, given the `owners` of the pixels at their positions."""
        return owners

    def adapt_compile_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        defaults = {"loss": VoteLoss(), "metrics": [AveragePrecision(self.num_classes)]}
        return arguments | {name: default for name, default in defaults.items() if arguments[name] is None}

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Tensor = None, training: bool = True
    ) -> Tensor:
        return super().compute_loss(x, y["votes"], y_pred["votes"], sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Tensor = None) -> dict[str, Tensor]:
        """Training decodes no objects, so its only metric is the loss."""
        if "objects" not in y_pred:  # Keras builds its metrics in their first update
            padding = ops.convert_to_tensor(objects.stack_objects([np.zeros((0, objects.COLUMN_COUNT))]))
            return {"loss": super().compute_metrics(x, padding, padding)["loss"]}
        return super().compute_metrics(x, y["objects"], y_pred["objects"], sample_weight)

    def adapt(self, x: Any, y: Any = None) -> None:
        fitting.adapt_to_frames(self, AnnotatedFrames.from_data(x, y))

    def fit(self, *args: Any, seed: int | None = None, **kwargs: Any) -> keras.callbacks.History:
        """Train on random patches of the frames, or for templates on composed scenes.

        An epoch has one patch for each frame and at least 1,024, unless `steps_per_epoch` is set.

        Args:
            *args: The arguments of `keras.Model.fit`. `x` is a split of `data.load`, a dataset of (frames, objects),
                or frames as an array or a list. Then `y` holds for each frame a dict of arrays, as `detect` returns
                it, or rows of `class_id, x, y, angle, length`. An angle of NaN is unknown, and a class of -1 is
                padding. `batch_size` is the number of patches, by default 8.
            seed: The seed of the patches. By default NumPy's global generator gives it.
            **kwargs: The same as `args`, by name.

        Returns:
            The `History` of the epochs.

        Raises:
            UserError: If the model is not compiled, or a frame or a label is invalid.
        """
        if not self.compiled:
            raise UserError("Call `compile()` before `fit()`.")
        fit = functools.partial(keras.Model.fit, self)
        with fitting.prepare_fit(self, fit_arguments := inspect.signature(fit).bind(*args, **kwargs).arguments, seed):
            return fit(**fit_arguments)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("_use_cached_eval_dataset"):  # which `fit` has converted
            fitting.validate_frames(self, frames := AnnotatedFrames.from_data(x, y))
            x, y = fitting.create_frame_stream(self, frames), None
        return keras.Model.evaluate(self, x, y, *args, **kwargs)

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.adapt(frames := AnnotatedFrames.from_data(x, y))
        return keras.Model.train_on_batch(self, *fitting.encode_batch(self, frames), *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return keras.Model.test_on_batch(
            self, *fitting.encode_batch(self, AnnotatedFrames.from_data(x, y)), *args, **kwargs
        )

    # Inference

    def conform_frame(self, frame: Any) -> np.ndarray:
        """Return one frame as an array (height, width, channels). Gray and color are converted as files are."""
        frame, channel_count = to_numpy(frame), self.preprocessor.declared_schema.shape[-1]
        if frame.dtype.kind in "iuf" and frame.ndim > 1 and {frame.shape[2:] or (1,), (channel_count,)} == {(1,), (3,)}:
            frame = frame @ LUMA_WEIGHTS if channel_count == 1 else np.atleast_3d(frame).repeat(3, axis=2)
        if not self.preprocessor.declared_schema.matches_shape(frame.shape):
            raise UserError(f"A frame must have the shape (height, width, {channel_count}); received {frame.shape}.")
        if frame.shape[0] * frame.shape[1] > MAX_FRAME_PIXELS:
            raise UserError(f"A frame must have at most {MAX_FRAME_PIXELS:,} pixels; received the shape {frame.shape}.")
        return np.atleast_3d(frame)

    def validate_frame(self, frame: Any, check_scale: bool = True) -> np.ndarray:
        """Like `conform_frame`, and also check the values. It reads weights, which JAX forbids during `fit`."""
        return self.create_validator().validate_inputs(self.conform_frame(frame)[None], check_scale)[0]

    def detect_rows(self, frame: np.ndarray) -> tiles.Detections:
        """Return all objects (n, 7) of a validated frame, and their maps of missing parts."""
        if self._detect_function is None:
            function = self.create_function(
                {name: self.output[name] for name in ("objects", "missing_parts", "truncated")}
            )
            self._detect_function = inference.compile_function(function, self.input)

        def detect_tile(tile: np.ndarray) -> tuple[tiles.Detections, bool]:
            outputs = {
                name: ops.convert_to_numpy(values)[0]
                for name, values in self._detect_function(tile[None].astype("float32")).items()
            }
            if not np.isfinite(outputs["objects"]).all():
                raise UserError(
                    "The detections are not finite. The frame overflows the model's dtype, or the weights are NaN."
                )
            is_object = outputs["objects"][:, CLASS_ID] >= 0
            return (outputs["objects"][is_object], outputs["missing_parts"][is_object]), outputs["truncated"]

        return tiles.detect_in_tiles(detect_tile, frame, self.target)

    def detect(self, images: Any) -> list[dict[str, np.ndarray]]:
        """Find the objects in images of any size. Their number is not limited to `max_objects`.

        Args:
            images: An array (N, height, width, channels), or a list of arrays (height, width, channels), on the scale
                of the training data.

        Returns:
            One dict for each image, of arrays with one entry for each object, by descending score:

            - `class_id`: The index in `class_names`.
            - `score`: From 0 to 1, the fraction of the object's children that agree on its pose.
            - `x`, `y`: The center in pixels from the top left corner, with y downward.
            - `angle`: The heading in degrees counterclockwise from +x, from -180 to 180. It is from -90 to 90 for a
              class that was taught an axis, and NaN for one that was taught no angle.
            - `length`: The extent along the heading, in pixels.
            - `completeness`: From 0 to 1, the fraction of the object's parts that are present and in place.
            - `missing_parts`: A map (16, 16) over the object's box at angle 0, which is near 1 where a part is not.

        Raises:
            UserError: If an image has the wrong shape or scale, or is not finite.
        """
        shape: Any = getattr(images, "shape", ())
        if (
            isinstance(images, str | os.PathLike)
            or 0 < len(shape) < 3
            or (len(shape) == 3 and shape[2] in (3, self.reads.shape[-1]))
        ):
            raise UserError(
                f"images must be a batch of arrays; received {shape or repr(images)}. For one image, pass [image]."
            )
        return [self.detect_frame(self.validate_frame(image)) for image in images]

    def detect_frame(self, frame: np.ndarray) -> dict[str, np.ndarray]:
        """Return the dict of `detect` for a validated frame."""
        rows, maps = self.detect_rows(frame)
        class_ids = rows[:, CLASS_ID].astype(int)
        rows[self.target.get_geometry()[2][class_ids] == 0, ANGLE] = np.nan
        columns = {name: rows[:, index] for name, index in DETECTION_COLUMNS.items()}
        return {**columns, "class_id": class_ids, "missing_parts": maps}

    def draw_objects(self, image: Any, detections: dict[str, np.ndarray]) -> Image:
        """Draw each object's class, score and pose on a copy of an image, and tint its missing parts red.

        Args:
            image: An array (height, width, channels) as `detect` takes it, or a PIL image.
            detections: The dict that `detect` returned for it.

        Returns:
            An RGB PIL image of the same size. A heading is an arrow, an axis a line, and no angle a circle.

        Raises:
            UserError: If `image` is not one image, or `detections` is not one dict.
        """
        if not isinstance(detections, dict):
            raise UserError(f"detections must be one of the dicts of `detect`; received a {type(detections).__name__}.")
        return drawing.draw_objects(drawing.convert_to_image(image, self.reads), detections, self.target)

    def predict_frames(self, frames: Any) -> dict[str, np.ndarray]:
        return {
            "objects": objects.stack_objects(
                [self.detect_rows(self.validate_frame(frame, False))[0] for frame in frames]
            )
        }

    def _create_served_function(self, *names: str) -> Callable[[Any], dict[str, Tensor]]:
        predict = self.create_function({name: self.output[name] for name in ("objects", *names)})

        def compute_outputs(inputs: Any) -> dict[str, Tensor]:
            outputs = predict(inputs)
            columns = {name: outputs["objects"][..., index] for name, index in DETECTION_COLUMNS.items()}
            count = ops.sum(ops.cast(columns["score"] > 0, "int32"), axis=1)
            columns = {"score": columns.pop("score"), **columns, "class_id": ops.cast(columns["class_id"], "int32")}
            return {**columns, "count": count, **{name: outputs[name] for name in names}}

        return compute_outputs

    def create_output_function(self) -> Callable[[Any], dict[str, Tensor]]:
        return self._create_served_function("truncated")

    def get_extra_signatures(self) -> dict[str, Callable[[Any], dict[str, Tensor]]]:
        return {"missing_parts": self._create_served_function("truncated", "missing_parts")}

    def create_verification_inputs(self) -> np.ndarray:
        return verification.synthesize_frames(self)

    def add_serving_outputs(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        class_ids = ops.where(outputs["valid"][:, None], outputs["class_id"], objects.PADDING_CLASS)
        return {
            **outputs,
            "class_id": class_ids,
            "class_names": inference.tile_names(self.class_names, outputs["valid"]),
        }
