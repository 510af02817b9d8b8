from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from keras_capsnet.layers.convolution import Convolution
from keras_capsnet.ops import squash
from keras_capsnet.ops.backend import Shape, Tensor
from keras_capsnet.support import arguments


@keras.saving.register_keras_serializable("keras_capsnet")
class PrimaryCapsules(Convolution):
    """The first capsule layer: a convolution whose output channels are split into vectors and squashed.

    `kernel` and `bias` have the same layout as in the Keras `Conv` layers.

    Args:
        num_types: Number of capsules at each position.
        capsule_dim: Dimension of each capsule.
        kernel_size: Window size: one integer, or one for each spatial axis.
        strides: One integer, or one for each spatial axis. Defaults to 1.
        padding: "valid" (default) or "same".
        batch_norm: Whether to apply batch normalization before the bias and the squash. Defaults to False.
        **kwargs: `kernel_initializer` (default "glorot_uniform"), `bias_initializer` (default a constant 0.2), the
            matching regularizers and constraints, and the arguments of `keras.layers.Layer`.

    Call arguments:
        features: The input feature maps.
        training: Whether batch normalization uses the statistics of the batch.
        mask: Optional Keras mask of shape `(batch, *grid)`. Masked features are zeroed, and the mask is propagated.

    Input shape:
        `(batch, *grid, channels)`, with 1, 2 or 3 spatial axes.

    Output shape:
        `(batch, *grid', num_types, capsule_dim)`.

    Raises:
        UserError: If a size is not a positive integer, `padding` is unknown, or the input has an unsupported rank or
            is smaller than the kernel.

    Examples:
        >>> PrimaryCapsules(32, 8, kernel_size=9, strides=2)(keras.Input((20, 20, 256))).shape
        (None, 6, 6, 32, 8)

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), section 4.
    """

    # The squash is quadratic near zero, so with a zero bias the gradients of stacked capsule layers would vanish.
    default_initializers: ClassVar[dict[str, Any]] = {
        "kernel": "glorot_uniform",
        "bias": keras.initializers.Constant(0.2),
    }

    def __init__(
        self,
        num_types: int,
        capsule_dim: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: str = "valid",
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        num_types = arguments.validate_integer("num_types", num_types)
        capsule_dim = arguments.validate_integer("capsule_dim", capsule_dim)
        super().__init__(num_types * capsule_dim, kernel_size, strides, padding, batch_norm, **kwargs)
        self.num_types, self.capsule_dim = num_types, capsule_dim

    def call(self, features: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        if mask is not None:
            features = features * ops.expand_dims(ops.cast(mask, features.dtype), -1)
        maps = self._compute_maps(features, training, relu=False)
        return squash(ops.reshape(maps, (-1, *ops.shape(maps)[1:-1], self.num_types, self.capsule_dim)))

    def compute_mask(self, features: Tensor, mask: Tensor) -> Tensor:
        """Return a mask of the output positions that would remain if the masked input positions were truncated."""
        if mask is None:
            return None
        start_slices, end_slices = [slice(None)], [slice(None)]
        kernel_sizes, strides = self.window.get_axis_sizes(features.shape[1:-1])
        for kernel_size, stride in zip(kernel_sizes, strides, strict=True):
            end_offset = kernel_size - 1 if self.window.padding == "valid" else 0
            start_slices.append(slice(0, -end_offset or None, stride))
            end_slices.append(slice(end_offset, None, stride))
        return ops.logical_and(mask[tuple(start_slices)], mask[tuple(end_slices)])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *self.window.compute_output_grid(input_shape[1:-1]), self.num_types, self.capsule_dim)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_types": self.num_types, "capsule_dim": self.capsule_dim}
