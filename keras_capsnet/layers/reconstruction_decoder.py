import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.layers.weight_options import WeightedLayer
from keras_capsnet.ops.backend import Shape, Tensor
from keras_capsnet.support import arguments


@keras.saving.register_keras_serializable("keras_capsnet")
class ReconstructionDecoder(WeightedLayer):
    """A multilayer perceptron that reconstructs the input from its masked capsules, with values in (0, 1).

    Args:
        target_shape: Shape of one reconstruction, channels last.
        hidden_units: Widths of the hidden ReLU layers; may be empty. Defaults to `(512, 1024)`.
        most_values: Maximum number of output units. A larger target is decoded at a lower resolution and upsampled
            linearly, so that the parameter count does not grow with the input size. Defaults to None (no limit).
        **kwargs: `kernel_initializer` (default "glorot_uniform"), `bias_initializer` (default "zeros"), the
            matching regularizers and constraints, and the arguments of `keras.layers.Layer`.

    Input shape:
        `(batch, ...)`, typically the output of `CapsuleMask`.

    Output shape:
        `(batch, *target_shape)`.

    Raises:
        UserError: If `most_values` or an entry of `target_shape` or `hidden_units` is not a positive integer.

    Examples:
        >>> ReconstructionDecoder((28, 28, 1))(keras.Input((10, 16))).shape
        (None, 28, 28, 1)

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), section 4.1.
    """

    requires_masked_input = True  # whether a `CapsuleMask` must select the capsules to reconstruct

    def __init__(
        self,
        target_shape: Sequence[int],
        hidden_units: Sequence[int] = (512, 1024),
        most_values: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.target_shape = arguments.validate_integers("target_shape", target_shape)
        self.hidden_units = (
            arguments.validate_integers("hidden_units", hidden_units) if hidden_units not in ((), []) else ()
        )
        self.most_values = None if most_values is None else arguments.validate_integer("most_values", most_values)
        self.coarse_shape = _compute_coarse_shape(self.target_shape, self.most_values or math.inf)
        layer_specs = [*((units, "relu") for units in self.hidden_units), (math.prod(self.coarse_shape), "sigmoid")]
        self.dense_layers = [
            keras.layers.Dense(*spec, dtype=self.dtype_policy, name=f"dense_{index}", **self.get_weight_arguments())
            for index, spec in enumerate(layer_specs)
        ]

    def build(self, capsules_shape: Shape) -> None:
        input_dim = math.prod(capsules_shape[1:])
        for layer in self.dense_layers:
            layer.build((None, input_dim))
            input_dim = layer.units

    def call(self, capsules: Tensor) -> Tensor:
        values = ops.reshape(capsules, (-1, math.prod(capsules.shape[1:])))
        for layer in self.dense_layers:
            values = layer(values)
        for axis in reversed(range(len(self.target_shape) - 1)):
            coarse_size, target_size = self.coarse_shape[axis], self.target_shape[axis]
            if coarse_size != target_size:
                inner_size = math.prod(self.target_shape[axis + 1 :])
                values = _upsample_linear(ops.reshape(values, (-1, coarse_size, inner_size)), target_size)
        return ops.reshape(values, (-1, *self.target_shape))

    def compute_output_shape(self, capsules_shape: Shape) -> Shape:
        return (capsules_shape[0], *self.target_shape)

    def get_config(self) -> dict[str, Any]:
        names = ("target_shape", "hidden_units", "most_values")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _compute_coarse_shape(shape: tuple[int, ...], max_values: float) -> tuple[int, ...]:
    """Halve the largest spatial axis of `shape` repeatedly, until it has at most `max_values` elements."""
    *grid, channels = shape
    while math.prod(grid) * channels > max_values and math.prod(grid) > 1:
        largest_axis = grid.index(max(grid))
        grid[largest_axis] = math.ceil(grid[largest_axis] / 2)
    return (*grid, channels)


def _upsample_linear(values: Tensor, size: int) -> Tensor:
    """Resize axis 1 of the rank-3 tensor `values` to `size` by linear interpolation."""
    coarse_size = values.shape[1]
    coordinates = np.clip((np.arange(size) + 0.5) * coarse_size / size - 0.5, 0, coarse_size - 1)
    lower_indices, upper_indices = np.floor(coordinates).astype("int32"), np.ceil(coordinates).astype("int32")
    fraction = ops.convert_to_tensor((coordinates - lower_indices)[:, None], values.dtype)
    return ops.take(values, lower_indices, axis=1) * (1 - fraction) + ops.take(values, upper_indices, axis=1) * fraction
