from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Shape, Tensor

_BINARY_VALUE = 1 / 3  # gives a balanced binary feature the standard deviation of a column after `ColumnScaling`


@keras.saving.register_keras_serializable("keras_capsnet")
class TableEncoding(keras.layers.Layer):
    """Replaces categorical columns with one-hot features, and appends indicators of missing values.

    An unseen or missing category has all its features at zero.

    Args:
        codes: For each column, the codes of its categories, or an empty list if it is numeric.
        indicators: The indices of the columns that get a feature for being NaN.
        **kwargs: The arguments of `keras.layers.Layer`.

    Input shape:
        Two tensors of shape `(batch, columns)`: the scaled and imputed values, and the raw values.

    Output shape:
        `(batch, numeric columns + categories + indicators)`.
    """

    def __init__(self, codes: Sequence[Sequence[float]], indicators: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.codes, self.indicators = tuple(map(tuple, codes)), tuple(indicators)

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        scaled, raw = inputs[0], ops.cast(inputs[1], "float32")
        code_counts, features = np.array(list(map(len, self.codes))), []
        if not code_counts.all():
            features.append(ops.take(scaled, np.flatnonzero(code_counts == 0).astype("int32"), axis=1))
        flags = []
        if code_counts.any():
            columns = np.repeat(np.arange(len(self.codes), dtype="int32"), code_counts)
            flags.append(ops.equal(ops.take(raw, columns, axis=1), np.concatenate(self.codes).astype("float32")))
        if self.indicators:
            flags.append(ops.isnan(ops.take(raw, np.array(self.indicators, "int32"), axis=1)))
        features += [ops.cast(flag, self.compute_dtype) * _BINARY_VALUE for flag in flags]
        return ops.concatenate(features, axis=1)

    def compute_output_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[0][0], sum(len(codes) or 1 for codes in self.codes) + len(self.indicators)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "codes": self.codes, "indicators": self.indicators}
