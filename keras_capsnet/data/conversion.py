"""Conversion of a reader's inputs to the arrays that an input schema describes."""

import math
from typing import Any

import numpy as np

from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.inference.shapes import remove_unit_axes
from keras_capsnet.data.raw_dataset import RawSplit, TableCells
from keras_capsnet.layers.input_scaling import is_scorable
from keras_capsnet.schema import InputSchema, map_inputs
from keras_capsnet.schema.categories import encode_cells
from keras_capsnet.support.errors import UserError


def convert_split(split: RawSplit, schema: Any, description: str) -> Any:
    """Return the inputs of `split` in the shapes of `schema`. Raise a `UserError` for a value that is not finite."""

    def convert_and_validate(inputs: Any, input_schema: InputSchema) -> np.ndarray | EncodedImages:
        values = convert_inputs(inputs, input_schema)
        if isinstance(values, np.ndarray):
            require_finite(values, input_schema.impute, "inputs", split.names, description)
        return values

    return map_inputs(convert_and_validate, split.inputs, schema)


def require_finite(values: np.ndarray, allow_nan: bool, role: str, names: np.ndarray | None, description: str) -> None:
    if values.dtype.kind != "f" or (is_valid := is_scorable(values)).all():
        return
    if len(invalid := np.argwhere(~(is_valid | np.isnan(values)) if allow_nan else ~is_valid)):
        index = tuple(invalid[0].tolist())
        location = "" if names is None else f", in {names[index[0]]}"
        raise UserError(
            f"{description} has {values[index]} in its {role}, at index {index}{location}. Replace or drop it."
        )


def convert_inputs(inputs: np.ndarray | TableCells | EncodedImages, schema: InputSchema) -> Any:
    """Return an array (N, *schema.shape), or image files that decode to it."""
    if isinstance(inputs, EncodedImages):
        return inputs.fit_to(schema)
    if not isinstance(inputs, TableCells):
        return reshape_to_schema(inputs, schema)
    values = reshape_to_schema(inputs.numbers, schema).astype("float32")
    for index, cells in inputs.strings.items():
        values[:, index] = encode_cells(schema.column_categories[index], cells)
    return values


def reshape_to_schema(inputs: np.ndarray, schema: InputSchema) -> np.ndarray:
    """Return `inputs` as (N, *schema.shape), by unflattening, moving the channel axis last, or padding signals."""
    sizes, expected_sizes = remove_unit_axes(inputs.shape[1:]), remove_unit_axes(schema.shape)
    is_flat = inputs.ndim == 2 or schema.modality == "table"
    if sizes == expected_sizes or (is_flat and math.prod(sizes) == schema.size):
        return inputs.reshape(-1, *schema.shape)
    squeezed = inputs.reshape(len(inputs), *sizes)
    transposed = np.moveaxis(squeezed, 1, -1)
    if transposed.shape[1:] == expected_sizes:
        return transposed.reshape(-1, *schema.shape)
    for signals in (inputs, squeezed[..., None], squeezed, transposed) if schema.padded else ():
        if signals.shape[2:] == schema.shape[1:]:
            max_length = schema.shape[0]
            if signals[:, max_length:].any():
                raise UserError(
                    f"A signal has {signals.shape[1]:,} steps, but the maximum length is {max_length:,}. Truncate it, "
                    "or train with a longer input_shape."
                )
            return np.pad(signals[:, :max_length], [(0, 0), (0, max(max_length - signals.shape[1], 0)), (0, 0)])
    raise UserError(f"The examples have shape {inputs.shape[1:]}, which does not fit the input shape {schema.shape}.")


def fits_schema(shape: tuple[int, ...], schema: InputSchema) -> bool:
    """Return whether `reshape_to_schema` accepts an example of this shape."""
    try:
        reshape_to_schema(np.broadcast_to(False, (1, *shape)), schema)
    except UserError:
        return False
    return True
