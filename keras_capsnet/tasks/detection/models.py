"""`CapsDetector`, and its CNN twin."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_capsnet.preprocessing import Preprocessor
from keras_capsnet.schema import InputSchema, Target
from keras_capsnet.support import arguments
from keras_capsnet.tasks.detection import supervision
from keras_capsnet.tasks.detection.detector import DecoderSetting, Detector, create_schema
from keras_capsnet.tasks.detection.target import create_target


@keras.saving.register_keras_serializable("keras_capsnet")
class CapsDetector(Detector):
    """A capsule network that finds every object in a frame, with its position, heading and size.

    Rotation-equivariant children vote for the pose of the object that they are part of, and routing by agreement forms
    a parent wherever their votes coincide. `detect` returns the objects of each image. `predict` returns them as an
    array (N, max_objects, 7) of `class_id, x, y, angle, length, score, completeness`, padded with rows of class -1.
    The first training data fixes the scale of the inputs and the typical size of each class.

    Args:
        input_shape: `(height, width, channels)`, or an `InputSchema` such as `data.load(...).reads`. The model takes
            frames of any size, so the height and the width may be None.
        num_classes: The number of classes, from 1 to 256. Or a target, such as `data.load(...).target`.
        preset: "compact".
        routing_iterations: The number of times that each parent's pose is fitted to the children that agree with it.
        max_objects: The number of objects, up to 2,048, to which `predict` and the exports pad and limit a frame.
        score_threshold: The minimum score of a reported object.
        refine: Whether to fit the photograph of a class that was taught by one to each of its objects.
        class_names: One name for each class.
        value_range: The (minimum, maximum) of the inputs. By default the first training data determines it.
        pixel_range: The values to which (black, white) in an image file map. By default `value_range` determines them.
        architecture: Overrides of the preset's `stem`, `primary_types` and `primary_kernel_size`.
        return_dict: If false, a call returns `objects` alone, and the model cannot be evaluated.
        dtype: The dtype policy, such as "mixed_bfloat16". Votes and routing are always float32.
        **kwargs: `name` and `trainable`, as in Keras.

    Raises:
        UserError: If an argument is invalid.

    References:
        Hinton, Sabour and Frosst, "Matrix Capsules with EM Routing" (2018).

        Leibe, Leonardis and Schiele, "Robust Object Detection with Interleaved Categorization and Segmentation" (2008).

    Examples:
        >>> CapsDetector((None, None, 3), 2).output["objects"].shape
        (None, 256, 7)
    """

    routing_iterations = DecoderSetting(arguments.validate_integer)

    def __init__(
        self,
        input_shape: Sequence[int | None] | InputSchema,
        num_classes: int | Target = 1,
        *,
        preset: str = "compact",
        routing_iterations: int = 3,
        max_objects: int = 256,
        score_threshold: float = 0.3,
        refine: bool = True,
        class_names: Sequence[Any] | None = None,
        value_range: Any = None,
        pixel_range: Any = None,
        architecture: dict[str, Any] | None = None,
        return_dict: bool = True,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        preprocessor = Preprocessor.from_arguments(
            create_schema(input_shape), dtype, value_range=value_range, pixel_range=pixel_range
        )
        options = {"max_objects": max_objects, "score_threshold": score_threshold, "refine": refine}
        options["routing_iterations"] = arguments.validate_integer("routing_iterations", routing_iterations)
        super().__init__(
            preprocessor,
            create_target(num_classes, class_names),
            preset,
            architecture,
            options,
            return_dict=return_dict,
            **kwargs,
        )


@keras.saving.register_keras_serializable("keras_capsnet")
class ConvDetector(Detector):
    """The CNN twin of `CapsDetector`: ordinary convolutions of the same cost, and a center heatmap in place of routing.

    Args:
        input_shape: `(height, width, channels)`, or an `InputSchema`, as in `CapsDetector`.
        num_classes: The number of classes, or a target.
        preset: The preset whose sizes to use.
        max_objects: The number of objects to which `predict` and the exports pad and limit a frame.
        score_threshold: The minimum score of a reported object.
        refine: Whether to fit templates.
        class_names: One name for each class.
        value_range: The (minimum, maximum) of the inputs.
        pixel_range: The values to which (black, white) in an image file map.
        architecture: Overrides of the preset's sizes.
        return_dict: If false, a call returns `objects` alone.
        dtype: The dtype policy.
        **kwargs: `name` and `trainable`, as in Keras.

    Raises:
        UserError: If an argument is invalid.

    References:
        Zhou, Wang and Krähenbühl, "Objects as Points" (2019).
    """

    def __init__(
        self,
        input_shape: Sequence[int | None] | InputSchema,
        num_classes: int | Target = 1,
        *,
        preset: str = "compact",
        max_objects: int = 256,
        score_threshold: float = 0.3,
        refine: bool = True,
        class_names: Sequence[Any] | None = None,
        value_range: Any = None,
        pixel_range: Any = None,
        architecture: dict[str, Any] | None = None,
        return_dict: bool = True,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        preprocessor = Preprocessor.from_arguments(
            create_schema(input_shape), dtype, value_range=value_range, pixel_range=pixel_range
        )
        options = {
            "max_objects": max_objects,
            "score_threshold": score_threshold,
            "refine": refine,
            "routing_iterations": 0,
        }
        super().__init__(
            preprocessor,
            create_target(num_classes, class_names),
            preset,
            architecture,
            options,
            return_dict=return_dict,
            **kwargs,
        )

    def assign_children(self, rows: np.ndarray, owners: np.ndarray, stride: int) -> np.ndarray:
        return supervision.assign_centers(rows, owners.shape, stride, self.target)
