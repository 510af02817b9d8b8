from typing import Any

import keras
from keras import ops

from keras_capsnet.ops.backend import Shape, Tensor


@keras.saving.register_keras_serializable("keras_capsnet")
class WithoutGround(keras.layers.Layer):
    """Background subtraction: subtracts the mean border color of the training images from each pixel.

    A uniform background of that color becomes zero. The mean is a cumulative average over the training batches. The
    shape, `(batch, height, width, channels)`, is unchanged.
    """

    def build(self, input_shape: Shape) -> None:
        non_trainable = {"initializer": "zeros", "trainable": False, "aggregation": "mean", "autocast": False}
        self.background = self.add_weight(name="background", shape=input_shape[-1:], **non_trainable)
        self.batches_seen = self.add_weight(name="batches_seen", shape=(), **non_trainable)

    def call(self, images: Tensor, training: bool | None = None) -> Tensor:
        if training and self.trainable:
            border_pixels = ops.concatenate([images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]], axis=1)
            border_colors = ops.mean(ops.cast(ops.stop_gradient(border_pixels), self.background.dtype), axis=1)
            residuals = border_colors - self.background
            batch_size, batch_count = ops.cast(ops.shape(residuals)[0], residuals.dtype), self.batches_seen + 1
            self.batches_seen.assign(batch_count)
            update = ops.sum(residuals, axis=0) / (ops.maximum(batch_size, 1) * batch_count)
            self.background.assign(self.background + update)
        return images - ops.cast(self.background, images.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        """Return the config. The automatic config of Keras cannot serialize a `DTypePolicy` argument."""
        return super().get_config()
