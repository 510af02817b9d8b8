from typing import Any

import keras
from keras import ops

from keras_capsnet.labels import select_top_class, to_multi_hot
from keras_capsnet.ops import length
from keras_capsnet.ops.backend import Shape, Tensor
from keras_capsnet.support.errors import UserError


@keras.saving.register_keras_serializable("keras_capsnet")
class CapsuleMask(keras.layers.Layer):
    """Zeroes every capsule except those of the labeled classes or, without labels, the longest one.

    Args:
        **kwargs: The arguments of `keras.layers.Layer`.

    Call arguments:
        capsules: The class capsules.
        labels: Optional class indices of shape `(batch,)` or `(batch, 1)`, or one-hot or multi-hot labels of shape
            `(batch, num_capsules)`.

    Input shape:
        `(batch, num_capsules, capsule_dim)`.

    Output shape:
        The same as the input shape.

    Raises:
        UserError: If `capsules` does not have rank 3, or the shape of `labels` does not match `num_capsules`.

    Examples:
        >>> capsules = ops.array([[[0.1, 0.0], [0.0, 0.5]]])
        >>> ops.convert_to_numpy(CapsuleMask()(capsules))
        array([[[0. , 0. ],
                [0. , 0.5]]], dtype=float32)

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), section 4.1.
    """

    def __init__(self, **kwargs: Any) -> None:
        # Casting inputs to 16 bits would round large class indices.
        super().__init__(**{"autocast": False, **kwargs})

    def build(self, capsules_shape: Shape) -> None:
        if len(capsules_shape) != 3:
            raise UserError(
                f"{self.name} expects inputs of shape (batch, num_capsules, capsule_dim); "
                f"received shape {tuple(capsules_shape)}."
            )

    def call(self, capsules: Tensor, labels: Tensor = None) -> Tensor:
        is_selected = to_multi_hot(
            select_top_class(length(capsules)) if labels is None else labels, capsules.shape[1], self.compute_dtype
        )
        return ops.cast(capsules, self.compute_dtype) * ops.expand_dims(is_selected, -1)

    def compute_output_shape(self, capsules_shape: Shape) -> Shape:
        return capsules_shape

    def get_config(self) -> dict[str, Any]:
        """Return the config. The automatic config of Keras cannot serialize a `DTypePolicy` argument."""
        return super().get_config()
