import math

import keras
from keras import ops

from keras_capsnet.labels import select_above_threshold, to_multi_hot
from keras_capsnet.layers.reconstruction_decoder import ReconstructionDecoder
from keras_capsnet.ops import length
from keras_capsnet.ops.backend import Tensor

_MAX_RECONSTRUCTED_CLASSES = 5


@keras.saving.register_keras_serializable("keras_capsnet")
class OverlayDecoder(ReconstructionDecoder):
    """A multi-label decoder that reconstructs each present class separately and composites the results.

    The reconstructions `r` are combined by screen blending, `1 - prod(1 - r)`. Each is decoded from one capsule, so
    the decoder learns the part of the input that belongs to each class. If more than five classes are present, the
    five with the longest capsules are reconstructed.

    Args:
        target_shape: Shape of one reconstruction, channels last.
        hidden_units: Widths of the hidden ReLU layers; may be empty. Defaults to `(512, 1024)`.
        most_values: Maximum number of output units, as in `ReconstructionDecoder`. Defaults to None (no limit).
        **kwargs: The weight options of `ReconstructionDecoder`, and the arguments of `keras.layers.Layer`.

    Call arguments:
        capsules: The unmasked class capsules.
        labels: Optional class indices, or one-hot or multi-hot labels, of the classes to reconstruct. By default, the
            classes whose capsules are longer than 0.5.

    Input shape:
        `(batch, num_capsules, capsule_dim)`.

    Output shape:
        `(batch, *target_shape)`, with values in [0, 1].

    Raises:
        UserError: If a size is not a positive integer, or the shape of `labels` does not match `num_capsules`.

    Examples:
        >>> OverlayDecoder((36, 36, 1))(keras.Input((10, 16))).shape
        (None, 36, 36, 1)

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), section 6, which also decodes one
        capsule at a time.
    """

    requires_masked_input = False

    def call(self, capsules: Tensor, labels: Tensor = None) -> Tensor:
        _, num_classes, capsule_dim = capsules.shape
        selected_count = min(num_classes, _MAX_RECONSTRUCTED_CLASSES)
        lengths = ops.stop_gradient(length(capsules))
        multi_hot = to_multi_hot(select_above_threshold(lengths) if labels is None else labels, num_classes)
        _, class_indices = ops.top_k(multi_hot + ops.cast(lengths, "float32"), selected_count)
        selection = ops.one_hot(class_indices, num_classes, dtype="float32")  # (batch, selected_count, num_classes)
        masked_capsules = ops.cast(selection, capsules.dtype)[..., None] * capsules[:, None]
        reconstructions = super().call(ops.reshape(masked_capsules, (-1, num_classes, capsule_dim)))
        reconstructions = ops.reshape(reconstructions, (-1, selected_count, math.prod(self.target_shape)))
        reconstructions = reconstructions * ops.cast(selection @ multi_hot[..., None], reconstructions.dtype)
        complement = math.prod(1 - reconstruction for reconstruction in ops.unstack(reconstructions, axis=1))
        return ops.reshape(1 - complement, (-1, *self.target_shape))
