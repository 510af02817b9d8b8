from typing import Any, ClassVar

import keras
from keras import ops

from keras_capsnet.layers.steerable_window import SteerableWindow
from keras_capsnet.layers.weight_options import WeightedLayer
from keras_capsnet.ops import squash
from keras_capsnet.ops.backend import Shape, Tensor, get_accumulation_dtype
from keras_capsnet.ops.steerable import NUM_ORIENTATIONS
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

_GAIN = 2.5  # the length of a capsule before the squash, for uncorrelated features of unit variance


@keras.saving.register_keras_serializable("keras_capsnet")
class TurningPrimaryCapsules(WeightedLayer):
    """Rotation-equivariant `PrimaryCapsules`: a steerable group convolution over C8, split into vectors and squashed.

    C8 is the cyclic group of the rotations `R[k]` by `k × 45°`. A capsule consists of eight consecutive blocks of
    `capsule_dim / 8` values, one per orientation (copies of the regular representation of C8). With `z` the group
    convolution of `TurningFeatureMaps`, the capsule of one type at position `p` is:

        u(p) = squash(concatenate(z(p, 0), ..., z(p, 7)))

    Rotating the input counterclockwise by `R[k]` moves each capsule and shifts its blocks cyclically, which preserves
    its length. This is exact for multiples of 90° (the subgroup C4) and approximate for odd multiples of 45°:

        u'(p) = roll(u(R[-k] p), k * capsule_dim / 8)

    There is no bias, so a region of zeros produces capsules of length zero. The kernel of each type is normalized to a
    fixed norm; otherwise training would make every capsule long, however weak its input features.

    Args:
        num_types: Number of capsules at each position.
        capsule_dim: Dimension of each capsule, a multiple of 8.
        kernel_size: 1 (default), 3, 5 or 7. The padding is always "same".
        strides: 1 (default), or 2 to low-pass filter and downsample the grid.
        **kwargs: `kernel_initializer` (default "glorot_uniform"), `kernel_regularizer`, `kernel_constraint`, and the
            arguments of `keras.layers.Layer`.

    Input shape:
        The output of `TurningFeatureMaps`, `(batch, height, width, 8, channels)`, or images
        `(batch, height, width, channels)`. All axes except the batch axis must be static.

    Output shape:
        `(batch, ceil(height / strides), ceil(width / strides), num_types, capsule_dim)`.

    Raises:
        UserError: If `num_types` is not a positive integer, `capsule_dim` is not a positive multiple of 8, or
            `kernel_size`, `strides` or the input shape is not one of those above.

    Examples:
        >>> TurningPrimaryCapsules(4, 16)(keras.Input((7, 7, 8, 12))).shape
        (None, 7, 7, 4, 16)

    References:
        Cohen and Welling, "Group Equivariant Convolutional Networks" (2016).

        Weiler, Hamprecht and Storath, "Learning Steerable Filters for Rotation Equivariant CNNs" (2018).

        Lenssen, Fey and Libuschewski, "Group Equivariant Capsule Networks" (2018).
    """

    default_initializers: ClassVar[dict[str, Any]] = {"kernel": "glorot_uniform"}

    def __init__(self, num_types: int, capsule_dim: int, kernel_size: int = 1, strides: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_types = arguments.validate_integer("num_types", num_types)
        self.capsule_dim = arguments.validate_multiple("capsule_dim", capsule_dim, NUM_ORIENTATIONS)
        self.window = SteerableWindow.from_arguments(kernel_size, strides)

    def build(self, input_shape: Shape) -> None:
        if None in input_shape[1:]:
            raise UserError(f"{self.name} expects inputs of a static shape; received shape {tuple(input_shape)}.")
        shape = self.window.compute_weight_shape(
            self.name, input_shape, self.num_types * self.capsule_dim // NUM_ORIENTATIONS
        )
        self.kernel = self.add_weight(name="kernel", shape=shape, **self.get_weight_options("kernel"))
        self.kernel.is_conv_kernel = True

    def call(self, features: Tensor, training: bool | None = None) -> Tensor:
        kernel = ops.cast(self.kernel, get_accumulation_dtype(self.variable_dtype))
        type_kernels = ops.reshape(kernel, (-1, self.num_types, self.capsule_dim // NUM_ORIENTATIONS))
        gains = _GAIN * ops.rsqrt(
            NUM_ORIENTATIONS * ops.sum(ops.square(type_kernels), axis=(0, 2), keepdims=True) + 1e-12
        )
        kernel = ops.cast(ops.reshape(type_kernels * gains, self.kernel.shape), self.compute_dtype)
        maps = self.window.apply_convolution(features, [kernel], False, bool(training and self.trainable))
        maps = ops.reshape(maps, (-1, NUM_ORIENTATIONS, self.num_types, self.capsule_dim // NUM_ORIENTATIONS))
        return squash(ops.reshape(ops.swapaxes(maps, 1, 2), (-1, *self.compute_output_shape(features.shape)[1:])))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        grid = (-(-size // self.window.strides) for size in input_shape[1:3])
        return (input_shape[0], *grid, self.num_types, self.capsule_dim)

    def get_config(self) -> dict[str, Any]:
        sizes = {"num_types": self.num_types, "capsule_dim": self.capsule_dim}
        return {**super().get_config(), **sizes, **self.window._asdict()}
