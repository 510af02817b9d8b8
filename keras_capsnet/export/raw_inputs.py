"""The inputs of an export. A table with string categories has one input for each column, which takes raw values."""

import math
import re
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_capsnet.schema import InputSchema, get_primary_name
from keras_capsnet.schema.categories import create_lookup, get_codes, has_string_categories
from keras_capsnet.tasks import Task

_UNSEEN_CATEGORY = "?unseen"


def get_inputs(model: keras.Model) -> Any:
    """Return the symbolic input, or a dict of a `Task`'s named inputs."""
    return model.input if isinstance(model, Task) else model.inputs[0]


class RawInputs:
    """Converts between the inputs of an export and those of its model.

    Attributes:
        specs: The `tf.TensorSpec` of each input of the export, by name.
        primary_name: The name of the input with the most axes, such as the image beside a table.
        column_inputs: For each input of the model that is split into columns, the names of those inputs.
    """

    def __init__(self, model: keras.Model) -> None:
        inputs = get_inputs(model)
        self._is_named = isinstance(inputs, dict)
        tensors = self._name_inputs(inputs)
        schemas: dict[str, InputSchema] = self._name_inputs(model.reads) if isinstance(model, Task) else {}
        self._categories = {name: schema.column_categories for name, schema in schemas.items() if schema.categories}
        self._input_names = list(tensors)
        self.primary_name = get_primary_name({name: tensor.shape for name, tensor in tensors.items()})
        split_names = [name for name, each in self._categories.items() if any(map(has_string_categories, each))]
        self.specs = {
            name: tf.TensorSpec((None, *tensor.shape[1:]), tensor.dtype, name)
            for name, tensor in tensors.items()
            if name not in split_names
        }
        self.column_inputs = {
            name: [
                self._add_column(*pair)
                for pair in zip(schemas[name].columns or (), self._categories[name], strict=True)
            ]
            for name in split_names
        }

    def _name_inputs(self, inputs: Any) -> dict[str, Any]:
        return inputs if self._is_named else {"inputs": inputs}

    def _add_column(self, column: str, categories: Any) -> str:
        """Add the input of a column. Its name must be an ASCII identifier, and is lowercased by some converters."""
        name = re.sub(r"[^A-Za-z0-9]+", "_", column).strip("_")
        name = name if name[:1].isalpha() else f"column_{name}"
        while name.lower() in map(str.lower, (*self.specs, "image_bytes")):
            name += "_"
        self.specs[name] = tf.TensorSpec((None,), tf.string if has_string_categories(categories) else tf.float32, name)
        return name

    def encode(self, raw: dict[str, tf.Tensor]) -> Any:
        """Return the model's inputs for a batch of the export's."""
        inputs = {name: raw[name] for name in self._input_names if name not in self.column_inputs}
        for name, columns in self.column_inputs.items():
            inputs[name] = tf.stack(
                list(map(_encode_column, map(raw.get, columns), self._categories[name], strict=True)), axis=1
            )
        return inputs if self._is_named else inputs["inputs"]

    def decode(self, inputs: Any) -> dict[str, np.ndarray]:
        """Return the export's inputs for a batch of the model's, whose categorical columns hold codes or NaN."""
        raw = dict(self._name_inputs(inputs))
        for name, columns in self.column_inputs.items():
            for column, values, categories in zip(columns, raw.pop(name).T, self._categories[name], strict=True):
                if has_string_categories(categories):
                    values = np.array([*categories, _UNSEEN_CATEGORY], object)[
                        np.nan_to_num(values, nan=-1).astype(int)
                    ]
                raw[column] = np.ascontiguousarray(values)
        return raw

    def round_to_categories(self, inputs: Any) -> Any:
        """Return a batch of the model's inputs with the nearest code in place of each value of a categorical column."""
        named = dict(self._name_inputs(inputs))
        for name, column_categories in self._categories.items():
            named[name] = values = named[name].copy()
            for column, codes in zip(values.T, map(get_codes, column_categories), strict=True):
                if codes:
                    column[:] = np.take(codes, np.abs(column[:, None] - codes).argmin(axis=1)) + 0 * column
        return named if self._is_named else named["inputs"]


def _encode_column(cells: Any, categories: Any) -> tf.Tensor:
    """Look strings up by comparison, because LiteRT and ONNX cannot initialize a hash table from a frozen graph."""
    if not has_string_categories(categories):
        return cells
    lookup = create_lookup(categories)
    is_match = tf.cast(tf.equal(cells[:, None], tf.constant([list(lookup)])), tf.float32)
    indices = tf.reduce_sum(is_match * np.arange(1, len(lookup) + 1, dtype="float32"), axis=1)
    return tf.gather(tf.constant([math.nan, *lookup.values()]), tf.cast(indices, tf.int32))
