from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Tensor
from keras_capsnet.support.errors import UserError

UNIT_RANGE, BYTE_RANGE = (0.0, 1.0), (0.0, 255.0)
MAX_MAGNITUDE = 1e30  # larger values are missing-value markers, such as the -3.4e38 of GIS rasters
MAX_SCALED_MAGNITUDE = 1e6  # in units of the value range; the squares of far larger values overflow in the squash


def is_scorable(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are finite and are not missing-value markers."""
    return np.abs(values) < np.float32(MAX_MAGNITUDE)


def infer_range_from_extrema(min_value: Tensor, max_value: Tensor) -> Tensor:
    """Return (0, 1) or (0, 255) if the extrema are typical of that range, and otherwise `(min_value, max_value)`."""
    bounds = ops.stack([ops.convert_to_tensor(min_value, "float32"), ops.convert_to_tensor(max_value, "float32")])
    for (low, high), min_peak in ((UNIT_RANGE, 0.25), (BYTE_RANGE, 64)):
        is_typical = (bounds[0] >= low) & (bounds[1] > min_peak) & (bounds[1] <= high)
        bounds = ops.where(is_typical, ops.array([low, high]), bounds)
    return bounds


def is_within_limits(min_value: Any, max_value: Any, limits: tuple[float, float, float]) -> Any:
    """Return whether the extrema alone show that the values satisfy `limits`, from `InputScaling.scale_limits`."""
    return (min_value >= limits[0]) & (max_value <= limits[1]) & (max_value >= limits[2])


def is_off_scale(values: Any, limits: tuple[float, float, float], array_module: Any, axis: Any = None) -> Any:
    """Return whether `values` are on a different scale from the one that `limits` describes.

    That is the case if over 2% of them are out of bounds, since a few outliers are valid data. It is also the case if
    all are small and some are fractional, which distinguishes pixels already divided by 255 from a dark image.

    Args:
        values: An array or a tensor.
        limits: The value of `InputScaling.scale_limits`.
        array_module: `numpy` for an array, or `keras.ops` for a tensor.
        axis: The axes to reduce. Defaults to all.
    """
    outlier_fraction = array_module.mean((values < limits[0]) | (values > limits[1]), axis)
    is_normalized = array_module.all(values < limits[2], axis) & array_module.any(values % 1 != 0, axis)
    return (outlier_fraction > 0.02) | is_normalized


@keras.saving.register_keras_serializable("keras_capsnet")
class InputScaling(keras.layers.Layer):
    """Min-max scaling: maps inputs linearly from `value_range` to [0, 1], without clipping.

    The range is either passed to the constructor or fixed by the first call of `adapt`; until then it is (0, 1). It is
    stored in a non-trainable weight, so it is saved, loaded and exported with the model.

    Args:
        value_range: `(min_value, max_value)` of the inputs, such as `(0, 255)`. Defaults to None (set by `adapt`).
        columns: Shape of the trailing axes that have separate ranges, for subclasses such as `ColumnScaling`.
            Defaults to `()`, one range for all values.
        **kwargs: The arguments of `keras.layers.Layer`.

    Call arguments:
        values: The inputs.
        inverse: Whether to map [0, 1] back to `value_range` instead, in float32. Defaults to False.

    Input shape:
        Any.

    Output shape:
        The same as the input shape.

    Raises:
        UserError: If `value_range` is not a pair of finite, increasing numbers.

    Examples:
        >>> ops.convert_to_numpy(InputScaling((0, 255))(ops.array([[0.0, 51.0]])))
        array([[0. , 0.2]], dtype=float32)
    """

    def __init__(
        self, value_range: Sequence[float] | None = None, columns: tuple[int, ...] = (), **kwargs: Any
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        bounds = np.asarray(UNIT_RANGE if value_range is None else value_range)
        if bounds.shape != (2,) or bounds.dtype.kind not in "iuf" or not -np.inf < bounds[0] < bounds[1] < np.inf:
            raise UserError(f"value_range must be (min_value, max_value), such as (0, 255); received {value_range!r}.")
        self.requested_range = None if value_range is None else tuple(map(float, bounds))
        # Rows: the lower bound, the upper bound, and the peak magnitude of the adapted data (zero before `adapt`).
        self.scale = self.add_weight(
            name="scale",
            shape=(3, *columns),
            initializer=keras.initializers.Constant(np.reshape([*bounds, 0], (3, *[1] * len(columns))).tolist()),
            dtype="float32",
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
        )

    @property
    def is_fixed(self) -> bool:
        """Whether training data has fixed the scale."""
        return bool(self.scale.numpy()[2].all())

    @property
    def schema_fields(self) -> dict[str, Any]:
        """The scale as fields of the model's input schema. Empty while the scale is unset."""
        low, high, peak = self.scale.numpy().tolist()
        return {"value_range": (low, high)} if peak or self.requested_range else {}

    @property
    def value_range(self) -> tuple[float, float] | None:
        """`(min_value, max_value)`, or None while the range is unset."""
        return self.schema_fields.get("value_range")

    def adapt(self, values: np.ndarray) -> None:
        """Fix the range from `values`, unless an earlier call has fixed it.

        The range becomes (0, 1) or (0, 255) if the data is typical of one of them, and otherwise the data's minimum
        and maximum. A `value_range` passed to the constructor is kept. Constant data leaves the range unfixed.

        Args:
            values: A sample of the training inputs, of any shape.
        """
        self.adapt_tensor(ops.array([float(values.min()), float(values.max())], "float32"))

    def adapt_tensor(self, values: Tensor) -> None:
        """Run `adapt` on a float32 tensor. This method also works inside a compiled training step."""
        scale = ops.stop_gradient(self._compute_scale(values))
        self.scale.assign(ops.where((self.scale[2] == 0) & (scale[2] > 0), scale, self.scale[:]))

    def _compute_scale(self, values: Tensor) -> Tensor:
        min_value, max_value = ops.min(values), ops.max(values)
        if self.requested_range:
            bounds = ops.array(self.requested_range, "float32")
        else:
            bounds = infer_range_from_extrema(min_value, max_value)
        return ops.append(bounds, ops.where(min_value < max_value, ops.maximum(-min_value, max_value), 0.0))

    @property
    def scale_limits(self) -> tuple[float, float, float] | None:
        """The thresholds of `is_off_scale`, or None without a single `value_range`.

        They are the lower and upper bounds of expected values, and the maximum below which inputs appear to be
        normalized already.
        """
        if not self.value_range:
            return None
        low, high, peak = self.scale.numpy().tolist()
        tolerance = 0.75 * (high - low)
        # Only 8-bit pixels have an expected minimum brightness.
        return low - tolerance, high + tolerance, (peak or high) / 40 if (low, high) == BYTE_RANGE else -np.inf

    def get_valid_range(self) -> np.ndarray:
        """Return the minimum and maximum input that can be scored, with shape `(2, *columns)`."""
        low, high, _ = self.scale.numpy().astype("float64")
        radius = MAX_SCALED_MAGNITUDE * (high - low) if self.schema_fields else np.inf
        return np.clip([low - radius, low + radius], -MAX_MAGNITUDE, MAX_MAGNITUDE)

    def validate_scale(self, values: np.ndarray) -> None:
        """Raise `UserError` if `values` are clearly on a different scale from `value_range`."""
        if not (limits := self.scale_limits):
            return
        min_value, max_value = float(values.min()), float(values.max())
        # A binary mask divided by 255 has no fractional values, so `is_off_scale` does not detect it.
        is_normalized_mask = values.dtype.kind == "f" and max_value == 1 < limits[2]
        if is_normalized_mask or (
            not is_within_limits(min_value, max_value, limits) and is_off_scale(values, limits, np)
        ):
            low, high = self.schema_fields["value_range"]
            raise UserError(
                f"The inputs range from {min_value:.4g} to {max_value:.4g}, but the model takes values from "
                f"{low:.4g} to {high:.4g}. Scale them in the same way as the training data."
            )

    def normalize(self, values: Tensor) -> Tensor:
        """Map `values` from the input range to [0, 1], in float32."""
        return (ops.cast(values, "float32") - self.scale[0]) / (self.scale[1] - self.scale[0])

    def denormalize(self, values: Tensor) -> Tensor:
        """Map `values` from [0, 1] to the input range, in float32."""
        return ops.cast(values, "float32") * (self.scale[1] - self.scale[0]) + self.scale[0]

    def call(self, values: Tensor, inverse: bool = False) -> Tensor:
        return self.denormalize(values) if inverse else ops.cast(self.normalize(values), self.compute_dtype)

    def compute_output_spec(self, values: keras.KerasTensor, inverse: bool = False) -> keras.KerasTensor:
        return keras.KerasTensor(values.shape, "float32" if inverse else self.compute_dtype)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self.finalize_state()

    def finalize_state(self) -> None:
        """Keras's hook for the moment when the weights have been loaded."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "value_range": self.requested_range}
