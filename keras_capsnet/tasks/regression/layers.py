"""The layers that adapt a backbone to regression."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Shape, Tensor


@keras.saving.register_keras_serializable("keras_capsnet")
class DeltaFeatures(keras.layers.Layer):
    """Appends the first and second differences along time to a signal, each divided by its RMS in that example.

    In a smooth signal, such as a spectrum, the baseline has nearly all of the variance and the shape has the
    information. Maps (batch, length, channels) to (batch, length, 3 * channels).
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})

    def call(self, signals: Tensor) -> Tensor:
        signals = ops.cast(signals, "float32")
        first = _differentiate(signals)
        deltas = ops.concatenate([first, _differentiate(first)], axis=-1)
        # The offset keeps the rounding noise of a constant or linear signal small.
        deltas *= ops.rsqrt(ops.mean(ops.square(deltas), axis=1, keepdims=True) + 1e-10)
        return ops.cast(ops.concatenate([signals, deltas], axis=-1), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], 3 * input_shape[-1])  # type: ignore[operator]


def _differentiate(signals: Tensor) -> Tensor:
    """Return central differences, and one-sided ones at both ends."""
    steps = signals[:, 1:] - signals[:, :-1]
    return ops.concatenate([steps[:, :1], (steps[:, 1:] + steps[:, :-1]) / 2, steps[:, -1:]], axis=1)


@keras.saving.register_keras_serializable("keras_capsnet")
class MomentPooling(keras.layers.Layer):
    """Reduces each feature map to its mean and to its first moment along each grid axis.

    The mean is linear in a count or an area, wherever the objects are, and the moments are linear in their position.
    Maps (batch, *grid, channels) to (batch, 1, ..., 1, (1 + len(grid)) * channels).
    """

    def call(self, features: Tensor) -> Tensor:
        *grid, channels = features.shape[1:]
        coordinates = np.meshgrid(*((np.arange(size) + 0.5) * 2 / size - 1 for size in grid), indexing="ij")
        basis = np.stack([np.ones(grid), *coordinates]).reshape(1 + len(grid), -1) / np.prod(grid)
        maps = ops.transpose(ops.reshape(features, (-1, basis.shape[1], channels)), (0, 2, 1))
        moments = ops.matmul(maps, ops.convert_to_tensor(basis.T, self.compute_dtype))
        return ops.reshape(moments, (-1, *self.compute_output_shape(features.shape)[1:]))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        rank = len(input_shape) - 2
        return (input_shape[0], *[1] * rank, (1 + rank) * input_shape[-1])  # type: ignore[operator]


@keras.saving.register_keras_serializable("keras_capsnet")
class TargetScaling(keras.layers.Layer):
    """Maps standardized predictions (batch, num_outputs) to the units of the targets, in float32.

    The first call of `adapt` fixes each output's mean and standard deviation. Until then they are 0 and 1.
    """

    def __init__(self, num_outputs: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.num_outputs = num_outputs
        # The mean, the standard deviation, and 1 once they are fixed.
        self.scale = self.add_weight(
            name="scale",
            shape=(3, num_outputs),
            initializer=keras.initializers.Constant([[0.0], [1.0], [0.0]]),
            trainable=False,
            aggregation="only_first_replica",
        )

    @property
    def is_fixed(self) -> bool:
        return bool(self.scale.numpy()[2].all())

    def adapt(self, y: np.ndarray) -> None:
        if not self.is_fixed:
            means, stds = y.mean(axis=0, dtype="float64"), y.std(axis=0, dtype="float64")
            self.scale.assign(np.stack([means, np.where(stds > 0, stds, 1), np.ones_like(means)]).astype("float32"))

    def normalize(self, values: Tensor) -> Tensor:
        return (values - self.scale[0]) / self.scale[1]

    def denormalize(self, values: Tensor) -> Tensor:
        return values * self.scale[1] + self.scale[0]

    def call(self, values: Tensor) -> Tensor:
        return self.denormalize(values)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_outputs": self.num_outputs}
