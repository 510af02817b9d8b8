"""Layers on top of a backbone that summarize a whole example, which several tasks share."""

import math

import keras
from keras import ops

from keras_capsnet import layers
from keras_capsnet.backbones.backbone import Backbone
from keras_capsnet.backbones.branch import convert_to_pixels
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.schema import list_inputs, map_inputs
from keras_capsnet.support.errors import UserError


def add_output_capsules(backbone: Backbone) -> dict[str, Tensor]:
    """Route the children of all inputs to the parents.

    Returns:
        `capsules` (batch, num_parents, capsule_dim), and for an equivariant backbone `poses` (batch, num_parents, 4).
    """
    architecture = list_inputs(backbone.architecture)[0]
    sizes = backbone.num_parents, architecture.capsule_dim
    options = {"vote_scale": architecture.vote_scale, "dtype": backbone.preprocessor.dtype_policy, "name": "capsules"}
    options |= backbone.routing_options or {}
    if not backbone.is_equivariant:
        return {"capsules": layers.RoutedCapsules(*sizes, initial_gain=0.5, **options)(_merge_children(backbone))}
    capsules, centers = layers.TurningCapsules(*sizes, return_centres=True, **options)(backbone.outputs)
    angles = layers.CapsuleAngle(dtype="float32", name="angles")(capsules, backbone.branches.rotations)
    centers = convert_to_pixels(ops.cast(centers, "float32"), backbone.preprocessor.declared_schema.grid, architecture)
    return {"capsules": capsules, "poses": ops.concatenate([angles[..., :1], centers, angles[..., 1:]], axis=-1)}


def _merge_children(backbone: Backbone) -> Tensor:
    if not isinstance(backbone.outputs, dict):
        return backbone.outputs
    if len(set((dims := map_inputs(lambda children: children.shape[-1], backbone.outputs)).values())) > 1:
        raise UserError(f"The child capsules of all inputs must have one dimension; received {dims}.")
    flat = [ops.reshape(each, (-1, math.prod(each.shape[1:-1]), each.shape[-1])) for each in backbone.outputs.values()]
    return ops.concatenate(flat, axis=1)


def flatten_features(backbone: Backbone) -> Tensor:
    """Return the features (batch, n) on which a CNN twin puts its dense layer."""
    dtype, outputs = backbone.preprocessor.dtype_policy, list_inputs(backbone.outputs)
    if backbone.is_equivariant:  # like the capsule network, its twin has no position-specific weights
        outputs = [keras.layers.GlobalAveragePooling2D("channels_last", dtype=dtype)(outputs[0])]
    vectors = [keras.layers.Flatten(dtype=dtype)(maps) for maps in outputs]
    return vectors[0] if len(vectors) == 1 else ops.concatenate(vectors, axis=1)
