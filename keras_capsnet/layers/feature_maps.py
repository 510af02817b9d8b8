from collections.abc import Sequence
from typing import Any

import keras

from keras_capsnet.layers.convolution import Convolution
from keras_capsnet.ops.backend import Shape, Tensor
from keras_capsnet.support import arguments


@keras.saving.register_keras_serializable("keras_capsnet")
class FeatureMaps(Convolution):
    """Convolution, optional batch normalization and ReLU: one stage of the stem before the primary capsules.

    Args:
        filters: Number of output channels.
        kernel_size: Window size: one integer, or one for each spatial axis.
        strides: One integer, or one for each spatial axis. Defaults to 1.
        padding: "valid" (default) or "same".
        batch_norm: Whether to apply batch normalization before the bias and the ReLU. Defaults to False.
        **kwargs: `kernel_initializer` (default "glorot_uniform"), `bias_initializer` (default "zeros"), the
            matching regularizers and constraints, and the arguments of `keras.layers.Layer`.

    Input shape:
        `(batch, *grid, channels)`, with 1, 2 or 3 spatial axes.

    Output shape:
        `(batch, *grid', filters)`.

    Raises:
        UserError: If a size is not a positive integer, `padding` is unknown, or the input has an unsupported rank or
            is smaller than the kernel.

    Examples:
        >>> FeatureMaps(256, kernel_size=9)(keras.Input((28, 28, 1))).shape
        (None, 20, 20, 256)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: str = "valid",
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            arguments.validate_integer("filters", filters), kernel_size, strides, padding, batch_norm, **kwargs
        )

    def call(self, features: Tensor, training: bool | None = None) -> Tensor:
        return self._compute_maps(features, training, relu=True)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *self.window.compute_output_grid(input_shape[1:-1]), self.filters)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "filters": self.filters}
