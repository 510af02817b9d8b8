from typing import Any

import keras
from keras import ops

from keras_capsnet.ops.backend import Shape, Tensor


def compute_timestep_mask(signals: Tensor, step_count: int) -> Tensor:
    """Return a boolean mask of shape (batch, step_count, 1) that excludes the trailing zero padding of `signals`.

    The time axis is divided into `step_count` equal intervals. An interval is true if it starts before the padding.
    """
    signal_length = signals.shape[1]
    is_nonzero = ops.cast(ops.max(ops.abs(signals), axis=2) > 0, "float32")
    unpadded_lengths = ops.max(is_nonzero * ops.arange(1, signal_length + 1, dtype="float32"), axis=1, keepdims=True)
    interval_starts = ops.arange(step_count, dtype="float32") * (signal_length / step_count)
    return ops.expand_dims(interval_starts < unpadded_lengths, -1)


@keras.saving.register_keras_serializable("keras_capsnet")
class Unpadded(keras.layers.Layer):
    """Zeroes the features that lie in the trailing zero padding of their signals.

    Called on `[features, signals]`, both of shape `(batch, timesteps, channels)`; their sizes may differ except on the
    batch axis. The output has the shape of `features`.

    Args:
        keep_mean: Whether to rescale the remaining features, so that the mean over all timesteps equals the mean over
            the unpadded ones. Defaults to False.
    """

    def __init__(self, keep_mean: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.keep_mean = keep_mean

    def call(self, inputs: list[Tensor]) -> Tensor:
        features, signals = inputs
        step_weights = ops.cast(compute_timestep_mask(signals, features.shape[1]), "float32")
        if self.keep_mean:
            step_weights = step_weights / ops.maximum(ops.mean(step_weights, axis=1, keepdims=True), 1e-3)
        return features * ops.cast(step_weights, features.dtype)

    def compute_output_shape(self, input_shapes: list[Shape]) -> Shape:
        return input_shapes[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "keep_mean": self.keep_mean}
