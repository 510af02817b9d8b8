import math
from typing import Any

import keras
from keras import ops

from keras_capsnet.layers.weight_options import WeightedLayer
from keras_capsnet.ops import squash
from keras_capsnet.ops.backend import Shape, Tensor
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError


@keras.saving.register_keras_serializable("keras_capsnet")
class DepthwiseCapsules(WeightedLayer):
    """The primary capsules of Efficient-CapsNet: a global depthwise convolution, split into vectors and squashed.

    The kernel covers the whole grid, so each channel is reduced to one weighted sum.

    Args:
        capsule_dim: Dimension of each capsule. It must divide the number of input channels.
        **kwargs: `kernel_initializer` (default "glorot_uniform"), `bias_initializer` (default "zeros"), the
            matching regularizers and constraints, and the arguments of `keras.layers.Layer`.

    Input shape:
        `(batch, *grid, channels)`, static except for the batch axis.

    Output shape:
        `(batch, channels / capsule_dim, capsule_dim)`.

    Raises:
        UserError: If `capsule_dim` is not a positive divisor of `channels`, or the input shape is not static.

    Examples:
        >>> DepthwiseCapsules(8)(keras.Input((9, 9, 128))).shape
        (None, 16, 8)

    References:
        Mazzia, Salvetti and Chiaberge, "Efficient-CapsNet: Capsule Network with Self-Attention Routing" (2021).
    """

    def __init__(self, capsule_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.capsule_dim = arguments.validate_integer("capsule_dim", capsule_dim)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 3 or None in input_shape[1:] or input_shape[-1] % self.capsule_dim:
            raise UserError(
                f"{self.name} expects inputs of a static shape (batch, *grid, channels), where channels is a multiple "
                f"of capsule_dim={self.capsule_dim}; received shape {tuple(input_shape)}."
            )
        self.input_spec = keras.InputSpec(shape=(None, *input_shape[1:]))
        shape = (math.prod(input_shape[1:-1]), input_shape[-1])
        self.kernel = self.add_weight(name="kernel", shape=shape, **self.get_weight_options("kernel"))
        self.bias = self.add_weight(name="bias", shape=shape[1:], **self.get_weight_options("bias"))

    def call(self, features: Tensor) -> Tensor:
        sums = ops.sum(ops.reshape(features, (-1, *self.kernel.shape)) * self.kernel, axis=1) + self.bias
        return squash(ops.reshape(sums, (-1, features.shape[-1] // self.capsule_dim, self.capsule_dim)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], input_shape[-1] // self.capsule_dim, self.capsule_dim)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "capsule_dim": self.capsule_dim}
