"""Functions that treat one input and a dict of named inputs alike.

`keras.tree` would also descend into a list or a tuple, which here is a single array-like or shape.
"""

import math
from collections.abc import Callable
from typing import Any

type Named[T] = T | dict[str, T]


def map_inputs(function: Callable[..., Any], *structures: Any) -> Any:
    """Apply `function` to each input. The first of `structures` determines the names."""
    if isinstance(structures[0], dict):
        return {name: function(*(structure[name] for structure in structures)) for name in structures[0]}
    return function(*structures)


def list_inputs(structure: Any) -> list[Any]:
    return list(structure.values()) if isinstance(structure, dict) else [structure]


def count_examples(inputs: Any) -> int:
    return len(list_inputs(inputs)[0])


def take_examples(inputs: Any, indices: Any) -> Any:
    return map_inputs(lambda values: values[indices], inputs)


def get_primary_name(shapes: dict[str, tuple[int, ...]]) -> str:
    """Return the name of the input with the most axes, such as the image beside a table."""
    return max(shapes, key=lambda name: len(shapes[name]))


def get_shapes(schema: Any) -> Any:
    return map_inputs(lambda each: each.shape, schema)


def count_values(shape: Any) -> int:
    """Return the number of values in all inputs of one example."""
    return sum(map(math.prod, list_inputs(shape)))


def get_primary_schema(schema: Any) -> Any:
    return schema[get_primary_name(get_shapes(schema))] if isinstance(schema, dict) else schema


def replace_primary_schema(schema: Any, **changes: Any) -> Any:
    """Return `schema` with these attributes of its primary input changed."""
    primary = get_primary_schema(schema)
    return map_inputs(lambda each: each.replace(**changes) if each is primary else each, schema)
