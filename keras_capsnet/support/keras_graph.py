"""Queries about a model's structure for which Keras has no public API."""

from collections.abc import Iterator

import keras
from keras.src.backend.common import global_state


def list_nested_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return `layer` and its sublayers at any depth."""
    return layer._flatten_layers()


def iterate_upstream_layers(tensor: keras.KerasTensor) -> Iterator[keras.Layer]:
    """Yield the layers on which `tensor` depends in a functional graph."""
    pending, visited = [tensor], set()
    while pending:
        operation, index, _ = getattr(pending.pop(), "_keras_history", None) or (None, 0, 0)
        if operation is not None and (id(operation), index) not in visited:
            visited.add((id(operation), index))
            if isinstance(operation, keras.Layer):
                yield operation
            pending += operation._inbound_nodes[index].input_tensors


def is_in_sequential_scope() -> bool:
    """Return whether the innermost open `keras.name_scope` is that of a `Sequential`, as while one is built."""
    scopes = global_state.get_global_attribute("name_scope_stack")
    return bool(scopes) and isinstance(scopes[-1].caller, keras.Sequential)
