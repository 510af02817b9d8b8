"""Validation of one input array against its schema."""

import functools
from typing import Any

import keras
import numpy as np

from keras_capsnet.layers import InputScaling
from keras_capsnet.schema import InputSchema
from keras_capsnet.schema.categories import encode_cells
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError, raise_as_user_error

_SCHEMA_HINT = "For categories and missing values, build the model on `data.load(...).reads`"


def to_numpy(values: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(values) if keras.ops.is_tensor(values) else np.asarray(values)


class ArrayValidator:
    def __init__(self, schema: InputSchema, scaling: InputScaling) -> None:
        self._schema, self._scaling = schema, scaling

    def validate(self, x: Any, check_scale: bool, allow_flat: bool) -> np.ndarray:
        """Return `x` as a finite array of shape (N, *schema.shape). A data frame's columns are matched by name.

        Args:
            x: An array-like or a data frame.
            check_scale: Whether to reject values on another scale than the training data's.
            allow_flat: Whether each example may be flattened, as scikit-learn passes it.
        """
        if self._schema.columns and hasattr(x, "columns"):
            x = x.rename(columns=str)
            if missing := [name for name in self._schema.columns if name not in x.columns]:
                raise UserError(f"The inputs lack the columns {format_list(missing)}, which the model was trained on.")
            x = x[list(self._schema.columns)]
        if hasattr(x, "iloc") and x.ndim == 2 and (self._schema.categories or np.asarray(x[:1]).dtype.kind == "O"):
            x = self._encode_cells(x.to_numpy(object, na_value=np.nan))
        if isinstance(x, list | tuple) and len({np.shape(item) for item in x}) > 1:
            raise UserError(
                f"The inputs must be one array; received a list with shapes {[np.shape(item) for item in x[:3]]}. "
                "Labels go in `y` alone, and all examples need one shape."
            )
        x = np.array(x, object) if self._schema.impute and isinstance(x, list | tuple) else to_numpy(x)
        if x.ndim and not len(x):
            raise UserError("There are no examples: the inputs are empty.")
        self._require_shape(x.shape, allow_flat)
        if x.dtype.kind in "OU" and self._schema.impute:
            x = self._encode_cells(x.reshape(len(x), -1))
        if x.dtype.kind not in "biuf" and x.dtype.name != "bfloat16":
            raise UserError(f"Inputs must be numbers; received dtype {x.dtype}. Convert them with astype('float32').")
        if x.dtype.itemsize > 1:
            self._require_valid_values(x)
        x = x.reshape(-1, *self._schema.resolve_shape(x.shape[1:]))
        if check_scale:
            self._scaling.validate_scale(x)
        return x

    def _encode_cells(self, cells: np.ndarray) -> np.ndarray:
        """Return the raw `cells` (N, columns) of a table as float32, with the code of each category."""
        self._require_shape(cells.shape, allow_flat=True)
        values = np.empty(cells.shape, "float32")
        categories = self._schema.column_categories if self._schema.categories else [()] * cells.shape[1]
        for index, column in enumerate(cells.T):
            name = repr(self._schema.columns[index]) if self._schema.categories and self._schema.columns else index + 1
            with raise_as_user_error(
                f"Inputs must be numbers in the column {name}. {_SCHEMA_HINT}", ValueError, TypeError
            ):
                values[:, index] = encode_cells(categories[index], column) if categories[index] else column
        return values

    def _require_shape(self, shape: tuple[int, ...], allow_flat: bool) -> None:
        schema = self._schema
        if schema.matches_shape(shape[1:]) or (allow_flat and not schema.variable_size and shape[1:] == (schema.size,)):
            return
        remedy = "Reshape or resize them, channels last."
        if schema.matches_shape(shape):
            remedy = "Add a batch axis: x[None], or dataset.batch(n)."
        sizes = ", ".join(map(str, schema.resolve_shape(("height", "width"))))
        raise UserError(f"Inputs of shape {shape} do not fit this model, which takes (N, {sizes}). {remedy}")

    @functools.cached_property
    def _valid_range(self) -> np.ndarray:
        return self._scaling.get_valid_range()

    def find_invalid(self, x: np.ndarray) -> np.ndarray:
        """Return a mask of the values of `x` (N, *schema.shape) that are infinite, extreme, or NaN and not imputed."""
        low, high = self._valid_range
        return (x < low) | (x > high) if self._schema.impute else ~((x >= low) & (x <= high))

    def _require_valid_values(self, x: np.ndarray) -> None:
        low, high = self._valid_range
        if np.max(low) <= float(x.min()) and float(x.max()) <= np.min(high):
            return
        if (is_invalid := self.find_invalid(x.reshape(-1, *self._schema.resolve_shape(x.shape[1:])))).any():
            index = tuple(map(int, np.unravel_index(is_invalid.argmax(), x.shape)))
            names = self._schema.columns
            column = f", in the column {names[is_invalid.argmax() % len(names)]!r}" if names else ""
            hint = f" {_SCHEMA_HINT}." if self._schema.modality == "table" and np.isnan(x[index]) else ""
            raise UserError(
                f"The inputs hold {x[index]} at index {index}{column}. Replace it, or drop the example.{hint}"
            )
