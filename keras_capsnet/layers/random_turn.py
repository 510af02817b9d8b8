from typing import Any

import keras
from keras import ops

from keras_capsnet.ops import affine
from keras_capsnet.ops.backend import Shape, Tensor
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

# Interpolation blurs and inference inputs are sharp, so this fraction of the images is only translated.
_TRANSLATION_ONLY_FRACTION = 0.15


@keras.saving.register_keras_serializable("keras_capsnet")
class RandomTurn(keras.layers.Layer):
    """Random rotation, zoom and translation of each image during training.

    Pixels are interpolated bilinearly, and the image is reflected at its borders. A random 15% of the images are only
    translated, so that training also sees images without interpolation blur. At inference the layer is the identity.
    Unlike `keras.layers.RandomRotation`, it compiles under XLA.

    Args:
        degrees: Maximum rotation in either direction, from 0 to 180. Defaults to 45, which covers all angles for a
            network that is exactly equivariant to 90° rotations.
        shift: Maximum translation along each axis, as an integer number of pixels. Defaults to 2.
        zoom: Maximum relative change of scale, from 0 to 0.9. Defaults to 0.08.
        return_turns: Whether to also return the rotation angle of each image. Defaults to False.
        seed: Random seed. Defaults to None.
        **kwargs: The arguments of `keras.layers.Layer`.

    Call arguments:
        images: The input images.
        training: Whether to transform the images.

    Input shape:
        `(batch, height, width, channels)`, static except for the batch axis.

    Output shape:
        The same as the input shape. With `return_turns=True`, a tuple `(images, angles)`, where `angles` has shape
        `(batch,)`, in degrees counterclockwise, and is zero at inference.

    Raises:
        UserError: If an argument is out of range, or the images do not have a static size of at least 2×2 pixels.

    Examples:
        >>> RandomTurn()(keras.Input((28, 28, 1))).shape
        (None, 28, 28, 1)
    """

    def __init__(
        self,
        degrees: float = 45,
        shift: int = 2,
        zoom: float = 0.08,
        return_turns: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.degrees, self.zoom = (
            arguments.validate_number("degrees", degrees, max_value=180),
            arguments.validate_number("zoom", zoom, max_value=0.9),
        )
        self.shift = arguments.validate_integer("shift", shift, min_value=0)
        self.return_turns = arguments.validate_boolean("return_turns", return_turns)
        self.seed, self.seed_generator = seed, keras.random.SeedGenerator(seed)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 4 or None in input_shape[1:] or min(input_shape[1:3]) < 2:
            raise UserError(
                f"{self.name} expects images of a static shape (batch, height, width, channels), at least 2×2; "
                f"received shape {tuple(input_shape)}."
            )

    def call(self, images: Tensor, training: bool | None = None) -> Tensor:
        if not training:
            return (images, ops.zeros_like(images[:, 0, 0, 0], "float32")) if self.return_turns else images
        samples = keras.random.uniform((5, ops.shape(images)[0], 1), -1, 1, "float32", self.seed_generator)
        unit_angle, unit_zoom, selector, unit_shift_x, unit_shift_y = (samples[index] for index in range(5))
        is_interpolated = ops.cast(selector > 2 * _TRANSLATION_ONLY_FRACTION - 1, "float32")
        angles, scale = is_interpolated * unit_angle * self.degrees, 1 + is_interpolated * unit_zoom * self.zoom
        shifts = ops.round(ops.concatenate([unit_shift_x, unit_shift_y], axis=1) * (self.shift + 0.499))
        output_to_input = affine.create_transform(rotation=-angles[:, 0], scale=scale, translation=shifts)
        warped = ops.cast(affine.warp_images(images, output_to_input.invert(), "mirror"), self.compute_dtype)
        return (warped, angles[:, 0]) if self.return_turns else warped

    def compute_output_spec(self, images: keras.KerasTensor, training: bool | None = None) -> Any:
        warped = keras.KerasTensor(images.shape, self.compute_dtype)
        return (warped, keras.KerasTensor(images.shape[:1], "float32")) if self.return_turns else warped

    def compute_output_shape(self, input_shape: Shape) -> Any:
        return (input_shape, input_shape[:1]) if self.return_turns else input_shape

    def get_config(self) -> dict[str, Any]:
        names = ("degrees", "shift", "zoom", "return_turns", "seed")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
