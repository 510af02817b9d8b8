"""A functional model's graph with its nested models inlined, so that any intermediate tensor can be read or fed.

Keras cannot build a model whose output lies inside a nested model, and calling the layers again on symbolic tensors
would add nodes to the user's layers. This module only reads the graph, through Keras's private `_nodes_by_depth`.
"""

from dataclasses import dataclass, field
from typing import Any

import keras

from keras_capsnet.ops.backend import Tensor
from keras_capsnet.support import keras_graph


@dataclass(eq=False)
class Value:
    """A symbolic tensor. A model input has no `producer`."""

    shape: tuple[int | None, ...]
    dtype: str
    producer: Node | None = None


@dataclass(eq=False)
class Node:
    """One call of a layer or operation in the model `owner`. Its arguments hold a `Value` for each tensor."""

    operation: Any
    args: Any
    kwargs: dict[str, Any]
    owner: keras.Model | None = None
    outputs: list[Value] = field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        return [item for item in keras.tree.flatten([self.args, self.kwargs]) if isinstance(item, Value)]


class Graph:
    """The nodes of a functional or Sequential model, in topological order."""

    def __init__(self, model: keras.Model) -> None:
        self.nodes: list[Node] = []
        self.inputs = [Value(tensor.shape, tensor.dtype) for tensor in model.inputs]
        self.outputs = self._inline_model(model, self.inputs)

    def _inline_model(self, model: keras.Model, inputs: list[Value]) -> list[Value]:
        values = dict(zip(map(id, model.inputs), inputs, strict=True))
        nodes_by_depth = keras.Function(model.inputs, model.outputs)._nodes_by_depth
        for depth in sorted(nodes_by_depth, reverse=True):
            for keras_node in (node for node in nodes_by_depth[depth] if not node.is_input):
                args, kwargs = keras_node.arguments.fill_in(values)
                node = Node(keras_node.operation, args, kwargs, model)
                if _should_inline(node.operation):
                    outputs = self._inline_call(node, len(keras_node.outputs))
                else:
                    outputs = node.outputs = [Value(tensor.shape, tensor.dtype, node) for tensor in keras_node.outputs]
                    self.nodes.append(node)
                values.update(zip(map(id, keras_node.outputs), outputs, strict=True))
        return [values[id(tensor)] for tensor in model.outputs]

    def _inline_call(self, node: Node, output_count: int) -> list[Value]:
        model = node.operation
        inputs = node.inputs[: len(model.inputs)] if node.args else keras.tree.flatten(node.kwargs["inputs"])
        for index, mask in enumerate(keras.tree.flatten(node.kwargs.get("mask"))):
            if mask is not None:
                inputs[index] = self.add_layer(_AttachMask(autocast=False), inputs[index], mask=mask)
        outputs = self._inline_model(model, inputs)
        if len(outputs) == output_count:
            return outputs
        # With `return_dict=False`, a task returns only its predictions.
        return [model.select_predictions(keras.tree.pack_sequence_as(model.output, outputs))]

    def add_layer(self, layer: keras.Layer, value: Value, **kwargs: Any) -> Value:
        """Append a call of the single-output `layer` on `value`, and return its output."""
        node = Node(layer, (value,), kwargs)
        node.outputs = [Value(layer.compute_output_shape(value.shape), value.dtype, node)]
        self.nodes.append(node)
        return node.outputs[0]

    def find_ancestors(self, *values: Value, known: Any = ()) -> list[Node]:
        """Return the nodes that compute `values` from the inputs and the `known` values, in topological order."""
        required, ancestors = set(values).difference(known), []
        for node in reversed(self.nodes):
            if required.intersection(node.outputs):
                required.update(set(node.inputs).difference(known))
                ancestors.append(node)
        return ancestors[::-1]

    def find_layers(self, value: Value, layer_type: Any) -> list[Node]:
        """Return the calls of `layer_type` on which `value` depends, in topological order."""
        return [node for node in self.find_ancestors(value) if isinstance(node.operation, layer_type)]

    def find_inputs(self, value: Value, known: Any = ()) -> list[Value]:
        """Return the model inputs that are required to compute `value` from the `known` values."""
        used = {value, *(item for node in self.find_ancestors(value, known=known) for item in node.inputs)}
        return [item for item in self.inputs if item in used]

    def evaluate(self, outputs: list[Value], feeds: dict[Value, Tensor]) -> list[Tensor]:
        """Compute `outputs` eagerly and in inference mode, from the tensors in `feeds`."""
        tensors = dict(feeds)
        for node in self.find_ancestors(*outputs, known=feeds):
            args, kwargs = keras.tree.map_structure(
                lambda item: tensors[item] if isinstance(item, Value) else item, (node.args, node.kwargs)
            )
            if isinstance(node.operation, keras.Layer) and kwargs.get("training") is None:
                kwargs["training"] = False  # Keras's random layers default to `training=True`
            tensors.update(zip(node.outputs, keras.tree.flatten(node.operation(*args, **kwargs)), strict=True))
        return [tensors[value] for value in outputs]


def get_main_path(value: Value) -> list[Node]:
    """Return the nodes from a model input to `value`, following the first input of each node."""
    path = []
    while value.producer is not None:
        path.append(value.producer)
        value = value.producer.inputs[0]
    return path[::-1]


def has_graph(model: Any) -> bool:
    """Whether `model` is a functional model, or a Sequential model that has been built."""
    return isinstance(model, keras.Model) and bool(getattr(model, "inputs", None))


def _should_inline(operation: Any) -> bool:
    """Models without this package's layers stay opaque, because a pretrained one may override `call`."""
    return has_graph(operation) and any(
        base.__module__.startswith("keras_capsnet.layers")
        for layer in keras_graph.list_nested_layers(operation)
        for base in type(layer).__mro__
    )


class _AttachMask(keras.layers.Layer):
    """Attaches the `mask` argument of an inlined model to its input."""

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return inputs

    def compute_mask(self, inputs: Tensor, mask: Tensor) -> Tensor:
        return mask

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


class ZeroMasked(keras.layers.Layer):
    """Zeroes the children that a Keras mask excludes, as `RoutedCapsules` does before they vote."""

    def call(self, children: Tensor, mask: Tensor = None) -> Tensor:
        if mask is None:
            return children
        is_kept = keras.ops.cast(mask, "bool")[(..., *[None] * (len(children.shape) - len(mask.shape)))]
        return keras.ops.where(is_kept, children, keras.ops.zeros_like(children))

    def compute_mask(self, children: Tensor, mask: Tensor) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
