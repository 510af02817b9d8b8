from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.layers.input_scaling import InputScaling
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

_RADIUS_STDDEVS = 3  # from a column's mean to the values that map to 0 and 1
_OUTLIER_STDDEVS = 10
_MIN_VALIDATION_ROWS = 8


@keras.saving.register_keras_serializable("keras_capsnet")
class ColumnScaling(InputScaling):
    """Per-column standardization for features in different units: `0.5 + (x - mean) / (6 * stddev)`.

    The mean maps to 0.5, and three standard deviations below and above it map to 0 and 1. The statistics are either
    passed to the constructor or fixed by the first call of `adapt`, and are saved with the weights.

    Args:
        num_columns: Size of the last input axis.
        centres: The mean of each column, of length `num_columns`. Defaults to None (set by `adapt`).
        spreads: The standard deviation of each column, of length `num_columns`. Defaults to None (set by `adapt`).
        impute: Whether NaN stands for the column's mean. Defaults to False.
        **kwargs: The arguments of `keras.layers.Layer`.

    Call arguments:
        values: The inputs.
        inverse: Whether to map scaled values back to the original units instead, in float32. Defaults to False.

    Input shape:
        `(batch, ..., num_columns)`.

    Output shape:
        The same as the input shape.

    Raises:
        UserError: If `num_columns` is not a positive integer, only one of `centres` and `spreads` is passed, their
            length is not `num_columns`, or a standard deviation is not positive.

    Examples:
        >>> ops.convert_to_numpy(ColumnScaling(2, centres=(0, 500), spreads=(1, 100))(ops.array([[3.0, 500.0]])))
        array([[1. , 0.5]], dtype=float32)
    """

    def __init__(
        self,
        num_columns: int,
        centres: Sequence[float] | None = None,
        spreads: Sequence[float] | None = None,
        impute: bool = False,
        **kwargs: Any,
    ) -> None:
        num_columns = arguments.validate_integer("num_columns", num_columns)
        statistics: Any = None if centres is None and spreads is None else (centres, spreads)
        if statistics and (set(map(np.shape, statistics)) != {(num_columns,)} or not np.min(statistics[1]) > 0):
            raise UserError(
                f"centres and spreads must each have num_columns={num_columns} entries, and spreads must be positive; "
                f"received centres={centres} and spreads={spreads}."
            )
        super().__init__(columns=(num_columns,), **kwargs)
        self.num_columns, self.centres, self.spreads, self.impute = num_columns, centres, spreads, impute
        if statistics:
            self.scale.assign(_build_scale(*(ops.convert_to_tensor(values, "float32") for values in statistics)))

    @property
    def schema_fields(self) -> dict[str, Any]:
        """The means and standard deviations as fields of the model's input schema. Empty while they are unset."""
        low, high, is_fixed = self.scale.numpy()
        return {"means": (low + high) / 2, "stds": (high - low) / (2 * _RADIUS_STDDEVS)} if is_fixed.all() else {}

    def adapt(self, values: np.ndarray) -> None:
        """Fix the mean and standard deviation of each column from `values`, unless they are already fixed.

        Args:
            values: A sample of the training inputs, of shape `(..., num_columns)`. A constant column gets a standard
                deviation of 1.
        """
        if self.impute:
            values = np.where(np.isnan(values), np.ma.masked_invalid(values).mean(axis=0).filled(0), values)
        self.adapt_tensor(ops.convert_to_tensor(values.astype("float32")))

    def normalize(self, values: Tensor) -> Tensor:
        scaled = super().normalize(values)
        return ops.where(ops.isnan(scaled), 0.5, scaled) if self.impute else scaled

    def _compute_scale(self, values: Tensor) -> Tensor:
        values = ops.reshape(values, (-1, self.num_columns))
        offsets = values - values[:1]  # exactly zero for a constant column, and small for a column with a large mean
        # Without this divisor, the squares of offsets above 1e19 overflow.
        divisor = ops.maximum(ops.max(ops.abs(offsets), axis=0) * 1e-9, 1.0)
        stddevs = ops.std(offsets / divisor, axis=0) * divisor
        return _build_scale(values[0] + ops.mean(offsets, axis=0), ops.where(stddevs > 0, stddevs, 1.0))

    def validate_scale(self, values: np.ndarray) -> None:
        """Raise `UserError` if a column is an outlier in over 90% of the rows, which indicates a different unit."""
        rows = values.reshape(-1, self.num_columns)
        if not (fields := self.schema_fields):
            return
        rows = rows[rows.any(axis=1)]  # all-zero rows may be padding
        if len(rows) < _MIN_VALIDATION_ROWS:
            return
        means, stddevs = fields["means"], fields["stds"]
        is_mismatched = np.mean(np.abs(rows - means) > _OUTLIER_STDDEVS * stddevs, axis=0) > 0.9
        if is_mismatched.any():
            index = is_mismatched.argmax()
            raise UserError(
                f"Input column {index + 1} has median {np.nanmedian(rows[:, index]):.4g}, but its training mean was "
                f"{means[index]:.4g} (standard deviation {stddevs[index]:.4g}). Pass the columns in the same units "
                "and order as the training data."
            )

    def get_config(self) -> dict[str, Any]:
        config = {name: value for name, value in super().get_config().items() if name != "value_range"}
        statistics = {
            name: list(map(float, value))
            for name in ("centres", "spreads")
            if (value := getattr(self, name)) is not None
        }
        return {**config, "num_columns": self.num_columns, "impute": self.impute, **statistics}


def _build_scale(means: Tensor, stddevs: Tensor) -> Tensor:
    """Return the value of the `scale` weight: the lower bounds, the upper bounds, and ones that mark it as fixed."""
    # The minimum radius prevents float32 from rounding both bounds to the mean.
    radius = ops.maximum(_RADIUS_STDDEVS * stddevs, 1e-6 * ops.abs(means))
    return ops.stack([means - radius, means + radius, ops.ones_like(means)])
