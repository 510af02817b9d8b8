"""Finds a model's class scores, class capsules and decoder by layer type and connectivity, never by name."""

from dataclasses import dataclass

import keras

from keras_capsnet import layers
from keras_capsnet.explain.graph import Graph, Node, Value, get_main_path
from keras_capsnet.support.errors import UserError

_ROUTING_LAYERS = (layers.RoutedCapsules, layers.TurningCapsules)


@dataclass(frozen=True)
class Head:
    """The tensors and layer calls of a classification head. Those that the model lacks are None."""

    input: Value  # the model input on which the scores depend
    scores: Value
    capsules: Value | None
    routing: Node | None  # computes `capsules`
    angles: Node | None
    decoder: Node | None
    class_selector: Node | None  # the call whose `labels` argument selects the classes to decode

    @property
    def num_classes(self) -> int:
        return self.scores.shape[1] or 0

    @property
    def is_rotation_equivariant(self) -> bool:
        return self.routing is not None and isinstance(self.routing.operation, layers.TurningCapsules)


def find_head(graph: Graph, model_name: str) -> Head:
    """Return the head of `graph`. If the model outputs capsules, their lengths are appended to `graph` as scores."""
    output = _find_class_output(graph, model_name)
    scores = output if len(output.shape) == 2 else graph.add_layer(layers.CapsuleLength(dtype="float32"), output)
    if len(inputs := graph.find_inputs(scores)) != 1:
        raise UserError(f"The class scores of model {model_name!r} must depend on 1 input; found {len(inputs)}.")
    routing, capsules = _find_class_capsules(scores)
    angles = _find_consumer(graph, capsules, layers.CapsuleAngle)
    decoder = _find_consumer(graph, capsules, layers.ReconstructionDecoder)
    selectors = graph.find_layers(decoder.outputs[0], (layers.CapsuleMask, layers.OverlayDecoder)) if decoder else []
    return Head(inputs[0], scores, capsules, routing, angles, decoder, selectors[-1] if selectors else None)


def _find_class_output(graph: Graph, model_name: str) -> Value:
    """Among the outputs that follow routing, prefer capsule lengths, then capsules, then any output of rank 2."""

    def get_priority(value: Value) -> tuple[bool, ...]:
        layer = value.producer and value.producer.operation
        is_vector, follows_routing = len(value.shape) == 2, bool(graph.find_layers(value, _ROUTING_LAYERS))
        is_length = is_vector and isinstance(layer, layers.CapsuleLength)
        return follows_routing, is_length, isinstance(layer, _ROUTING_LAYERS), is_vector

    candidates = [
        value
        for value in graph.outputs
        if len(value.shape) in (2, 3)
        and not graph.find_layers(value, (layers.ReconstructionDecoder, layers.CapsuleAngle))
    ] or [node.outputs[0] for node in reversed(graph.nodes) if isinstance(node.operation, _ROUTING_LAYERS)]
    if not candidates:
        raise UserError(
            f"Model {model_name!r} must output scores (batch, num_classes) or class capsules; received the output "
            f"shapes {[value.shape for value in graph.outputs]}. Add a RoutedCapsules layer."
        )
    return max(candidates, key=get_priority)


def _find_class_capsules(scores: Value) -> tuple[Node | None, Value | None]:
    """Return the routing call and the class capsules. Capsules that feed a `Dense` layer are not class capsules."""
    capsules = None
    for node in reversed(get_main_path(scores)):
        if isinstance(node.operation, keras.layers.Dense | keras.Model):
            break
        if isinstance(node.operation, _ROUTING_LAYERS) and node.outputs[0].shape[1] == scores.shape[1]:
            return node, node.outputs[0]
        if isinstance(node.operation, layers.CapsuleLength) and node.inputs[0].shape[1:-1] == scores.shape[1:]:
            capsules = node.inputs[0]
    return None, capsules


def _find_consumer(graph: Graph, capsules: Value | None, layer_type: type) -> Node | None:
    """Return the first call of `layer_type` that depends on `capsules`."""
    if capsules is None:
        return None
    nodes = (node for node in graph.nodes if isinstance(node.operation, layer_type))
    return next((node for node in nodes if capsules.producer in graph.find_ancestors(*node.inputs)), None)
