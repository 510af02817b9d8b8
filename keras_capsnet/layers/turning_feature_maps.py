from typing import Any

import keras
from keras import ops

from keras_capsnet.layers.convolution import Convolution
from keras_capsnet.layers.steerable_window import SteerableWindow
from keras_capsnet.ops.backend import Shape, Tensor, add_bias
from keras_capsnet.ops.steerable import NUM_ORIENTATIONS
from keras_capsnet.support import arguments


@keras.saving.register_keras_serializable("keras_capsnet")
class TurningFeatureMaps(Convolution):
    """Rotation-equivariant `FeatureMaps`: a steerable group convolution over C8, followed by ReLU.

    C8 is the cyclic group of the rotations `R[k]` by `k × 45°`. Each filter `ψ` is a linear combination of steerable
    basis filters (Gaussian rings times circular harmonics) and is applied at all eight orientations. For position `p`
    and orientations `r` and `s`, taken modulo 8:

        z(p, r) = sum over q and s of ψ[s - r](R[-r] q) x(p + q, s)
        y(p, r) = relu(z(p, r) + b) - relu(b)

    An image has no orientation axis, so the sum over `s` has one term (a lifting convolution). Subtracting `relu(b)`
    maps a zero input to a zero output, so neither a zero background nor the zero padding produces features.

    The layer satisfies `layer(T[k] x) = T[k] layer(x)`, where `(T[k] x)(p, r) = x(R[-k] p, r - k)`: a counterclockwise
    90° rotation of the input rotates the output grid and shifts the orientation axis cyclically by two. On a pixel grid
    this is exact for multiples of 90° (the subgroup C4) and approximate for odd multiples of 45°.

    Args:
        filters: Number of filters, each applied at eight orientations.
        kernel_size: 1, 3, 5 or 7. The padding is always "same".
        strides: 1 (default), or 2 to low-pass filter and downsample the maps.
        batch_norm: Whether to apply batch normalization, with each filter's statistics pooled over its orientations.
            Defaults to False.
        **kwargs: `kernel_initializer` (default "glorot_uniform"), `bias_initializer` (default "zeros"), the
            matching regularizers and constraints, and the arguments of `keras.layers.Layer`.

    Input shape:
        Images `(batch, height, width, channels)`, or the output of another `TurningFeatureMaps`,
        `(batch, height, width, 8, channels)`. The height and the width may be unknown. With `strides=2`,
        exact equivariance then requires them to be even.

    Output shape:
        `(batch, ceil(height / strides), ceil(width / strides), 8, filters)`.

    Attributes:
        kernel: The basis coefficients, of shape `(input orientations, basis filters, channels, filters)`.

    Raises:
        UserError: If `filters` is not a positive integer, or `kernel_size`, `strides` or the input shape is not one of
            those above.

    Examples:
        >>> TurningFeatureMaps(6, kernel_size=5, strides=2)(keras.Input((28, 21, 3))).shape
        (None, 14, 11, 8, 6)

    References:
        Cohen and Welling, "Group Equivariant Convolutional Networks" (2016).

        Weiler, Hamprecht and Storath, "Learning Steerable Filters for Rotation Equivariant CNNs" (2018).
    """

    def __init__(
        self, filters: int, kernel_size: int, strides: int = 1, batch_norm: bool = False, **kwargs: Any
    ) -> None:
        self._steerable_window = SteerableWindow.from_arguments(kernel_size, strides)
        filters = arguments.validate_integer("filters", filters)
        super().__init__(filters, *self._steerable_window, "same", batch_norm, **kwargs)

    def _compute_kernel_shape(self, input_shape: Shape) -> Shape:
        return self._steerable_window.compute_weight_shape(self.name, input_shape, self.filters)

    def _convolve(self, features: Tensor, weights: list[Tensor], relu: bool, training: bool) -> Tensor:
        maps = self._steerable_window.apply_convolution(features, weights, relu, training)
        _, height, width, _ = ops.shape(maps)
        return ops.reshape(maps, (-1, height, width * NUM_ORIENTATIONS, self.filters))

    def call(self, features: Tensor, training: bool | None = None) -> Tensor:
        maps = self._compute_maps(features, training, relu=True)
        height, width = (-(-size // self._steerable_window.strides) for size in ops.shape(features)[1:3])
        zero_response = ops.cast(ops.relu(self.get_inference_weights()[1]), maps.dtype)
        maps = ops.reshape(maps, (-1, height, width, NUM_ORIENTATIONS * self.filters))
        maps = add_bias(maps, -ops.tile(zero_response, (NUM_ORIENTATIONS,)))
        return ops.reshape(maps, (-1, height, width, NUM_ORIENTATIONS, self.filters))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *self.window.compute_output_grid(input_shape[1:3]), NUM_ORIENTATIONS, self.filters)

    def get_config(self) -> dict[str, Any]:
        config = {name: value for name, value in super().get_config().items() if name != "padding"}
        return {**config, "filters": self.filters}
