"""Plain descriptions of a model's inputs and of its target, which are saved with the model."""

from keras_capsnet.schema.inputs import InputSchema
from keras_capsnet.schema.named_inputs import (
    Named,
    count_examples,
    count_values,
    get_primary_name,
    get_primary_schema,
    get_shapes,
    list_inputs,
    map_inputs,
    replace_primary_schema,
    take_examples,
)
from keras_capsnet.schema.target import Target

__all__ = [
    "InputSchema",
    "Named",
    "Target",
    "count_examples",
    "count_values",
    "get_primary_name",
    "get_primary_schema",
    "get_shapes",
    "list_inputs",
    "map_inputs",
    "replace_primary_schema",
    "take_examples",
]
