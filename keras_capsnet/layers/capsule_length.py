from typing import Any

import keras

from keras_capsnet.ops import length
from keras_capsnet.ops.backend import Shape, Tensor


@keras.saving.register_keras_serializable("keras_capsnet")
class CapsuleLength(keras.layers.Layer):
    """Computes the length (Euclidean norm) of each capsule, which scores the presence of its entity.

    The length is computed in at least float32, and its gradient is finite at zero. The constructor takes only the
    arguments of `keras.layers.Layer`.

    Input shape:
        `(batch, ..., capsule_dim)`.

    Output shape:
        `(batch, ...)`.

    Examples:
        >>> CapsuleLength()(keras.Input((10, 16))).shape
        (None, 10)

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), section 2.
    """

    def call(self, capsules: Tensor) -> Tensor:
        return keras.ops.cast(length(capsules), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[:-1]

    def get_config(self) -> dict[str, Any]:
        """Return the config. The automatic config of Keras cannot serialize a `DTypePolicy` argument."""
        return super().get_config()
