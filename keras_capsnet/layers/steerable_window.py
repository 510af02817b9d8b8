"""The C8 steerable convolution that the rotation-equivariant layers share."""

import math
from typing import NamedTuple, Self

from keras import ops

from keras_capsnet.ops import steerable
from keras_capsnet.ops.backend import Shape, Tensor, add_bias
from keras_capsnet.ops.fused.convolution import dispatch_convolution
from keras_capsnet.ops.steerable import NUM_ORIENTATIONS
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError


class SteerableWindow(NamedTuple):
    """The validated `kernel_size` and `strides` of a steerable convolution. The padding is always "same"."""

    kernel_size: int
    strides: int

    @classmethod
    def from_arguments(cls, kernel_size: int, strides: int) -> Self:
        for name, value, allowed in (
            ("kernel_size", kernel_size, steerable.KERNEL_SIZES),
            ("strides", strides, (1, 2)),
        ):
            if arguments.validate_integer(name, value) not in allowed:
                raise UserError(f"A steerable convolution requires a {name} among {allowed}; received {value}.")
        return cls(int(kernel_size), int(strides))

    def compute_weight_shape(self, layer_name: str, input_shape: Shape, filters: int) -> Shape:
        """Validate `input_shape` and return (input orientations, basis filters, channels, filters)."""
        if None in input_shape[3:] or tuple(input_shape[3:-1]) not in ((), (NUM_ORIENTATIONS,)) or len(input_shape) < 4:
            raise UserError(
                f"{layer_name} expects images of shape (batch, height, width, channels), or the output of "
                f"TurningFeatureMaps; received shape {tuple(input_shape)}."
            )
        return math.prod(input_shape[3:-1]), steerable.build_basis(self.kernel_size).shape[1], input_shape[-1], filters

    def apply_convolution(self, features: Tensor, weights: list[Tensor], relu: bool, training: bool) -> Tensor:
        """Return the feature maps, of shape (batch, height', width', orientations × filters).

        `weights` holds the basis coefficients, optionally followed by one bias per filter.
        """
        grid, (coefficients, *biases) = tuple(features.shape[1:3]), weights
        kernel = steerable.expand_kernel(coefficients, *self, grid)
        kernel = ops.reshape(kernel, (*kernel.shape[:3], -1))
        features = ops.reshape(features, (-1, *ops.shape(features)[1:3], kernel.shape[2]))
        weights = [kernel, *(ops.tile(bias, (NUM_ORIENTATIONS,)) for bias in biases)]
        if training:
            return dispatch_convolution(features, weights, (self.strides,) * 2, "same", relu, training)
        # The rounding error of the fast algorithms is anisotropic: a 90° rotation would change a score by 2e-4.
        maps = ops.conv(features, kernel, self.strides, "same", data_format="channels_last")
        maps = add_bias(maps, weights[1]) if biases else maps
        return ops.relu(maps) if relu else maps
