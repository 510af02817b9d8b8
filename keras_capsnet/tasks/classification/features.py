"""The feature levels of a classifier in which its anomaly score is computed."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet import labels
from keras_capsnet.backbones.branch import compute_channel_means
from keras_capsnet.calibration.out_of_distribution import Features, Level
from keras_capsnet.calibration.probabilities import compute_log_odds
from keras_capsnet.layers import FeatureMaps
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.ops.steerable import ORIENTATION_ANGLES
from keras_capsnet.schema import list_inputs

LEVELS = {"parts": Level(128, True), "pattern": Level(128, True), "texture": Level(640, False)}
EQUIVARIANT_LEVELS = {"parts": Level(160, True), "texture": Level(192, False)}

_MAX_CAPSULE_VALUES = 512  # beyond that, the scores stand for the class capsules
# The centers of the pooling windows in an object's frame, as x + iy, and their width, in cells of the children's grid.
_WINDOW_CENTERS = np.r_[0, np.outer([1.75, 3.5], np.exp(1j * ORIENTATION_ANGLES)).ravel()]
_WINDOW_STD = 1.1
OBJECT_RADIUS = 4.5  # in those cells


def get_feature_tensors(model: Any) -> Features:
    """Return the symbolic `scores` and feature levels of a classifier, each (batch, n).

    `parts` holds the child capsules, `pattern` their joint direction, and `texture` the mean of each feature map
    with the class capsules. An equivariant model has `parts` in the object's frame, and no `pattern`.
    """
    scores, parts, textures = model.output["scores"], [], []
    for schema, primary, stem in list_branches(model):
        if schema.modality == "table" or not stem:
            textures.append(compute_channel_means((stem or [primary])[0].input))
        else:
            textures += map(_summarize_maps, stem[-1:] if "poses" in model.output else stem)
        if "poses" in model.output:
            maps = stem[max(len(stem) - 3, 0)].output if stem else primary.input
            parts.append(_AlignedPooling(schema.grid, get_cell_size(model))(maps, model.output["poses"], scores))
        elif model.feature_extractor.is_equivariant:  # the CNN twin has no pose
            parts.append(compute_channel_means(primary.output))
        else:
            parts.append(get_child_capsules(primary))
    size = math.prod(model.output["capsules"].shape[1:]) if "capsules" in model.output else math.inf
    if size <= _MAX_CAPSULE_VALUES and "poses" not in model.output:
        textures.append(ops.reshape(ops.cast(model.output["capsules"], "float32"), (-1, size)))
    else:
        textures.append(scores if size < math.inf else 0.05 * compute_log_odds(scores))
    features = {"scores": scores, "parts": concatenate_vectors(parts), "texture": concatenate_vectors(textures)}
    return (
        features if model.feature_extractor.is_equivariant else {**features, "pattern": _normalize(features["parts"])}
    )


def list_branches(model: Any) -> list[tuple[Any, keras.Layer, list[keras.Layer]]]:
    """Return the schema, the primary layer and the stem's convolutions of each input."""
    structures = model.preprocessor.declared_schema, model.preprocessor.prefixes, model.architecture
    return [
        (
            schema,
            model.get_layer(f"{prefix}primary"),
            [model.get_layer(f"{prefix}stem_{index}") for index in range(len(architecture.stem))],
        )
        for schema, prefix, architecture in zip(*map(list_inputs, structures), strict=True)
    ]


def get_cell_size(model: Any) -> float:
    """Return the distance between neighboring child capsules of a model with one image input, in pixels."""
    return model.input.shape[1] / model.get_layer("primary").output.shape[1]


def concatenate_vectors(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else ops.concatenate(vectors, axis=1)


def get_child_capsules(primary: keras.Layer) -> Tensor:
    """Return the child capsules before their squash, or the feature maps that a CNN has in their place."""
    parts = ops.cast(primary.output, "float32")
    if not isinstance(primary, FeatureMaps):  # inverts the squash up to a length of 14, which 16 bits still resolve
        lengths = ops.sqrt(ops.sum(ops.square(parts), axis=-1, keepdims=True))
        parts = parts * ops.rsqrt(ops.maximum(lengths * (1 - lengths), 0.005))
    return ops.reshape(parts, (-1, math.prod(parts.shape[1:])))


def _normalize(vectors: Tensor) -> Tensor:
    return vectors * ops.rsqrt(ops.sum(ops.square(vectors), axis=1, keepdims=True) + 1e-8)


def _summarize_maps(layer: keras.Layer) -> Tensor:
    """Return the channel means. Those of a ReLU are normalized, and a square root stabilizes their variance."""
    means = compute_channel_means(layer.output)
    if not isinstance(layer, FeatureMaps):
        return means
    means = means + 1e-4
    return ops.sqrt(means / ops.sum(means, axis=1, keepdims=True))


def _convert(values: Any) -> Tensor:
    return ops.convert_to_tensor(np.asarray(values, "float32"))


class _AlignedPooling(keras.layers.Layer):
    """Averages equivariant feature maps in Gaussian windows that move and rotate with the longest capsule's pose.

    The orientations are summed, so the result (batch, n) does not depend on the object's position or angle.
    """

    def __init__(self, grid: tuple[int, ...], cell_size: float) -> None:
        super().__init__(dtype="float32")
        self._grid, self._cell_size = grid, cell_size

    def call(self, maps: Tensor, poses: Tensor, scores: Tensor) -> Tensor:
        classes = ops.cast(labels.select_top_class(scores), "float32")
        degrees, x, y, _ = ops.split(ops.sum(poses * ops.expand_dims(classes, 2), axis=1, keepdims=True), 4, axis=2)
        radians, std = degrees * (math.pi / 180), _WINDOW_STD * self._cell_size
        radii, phases = _convert(self._cell_size * abs(_WINDOW_CENTERS)[:, None]), np.angle(_WINDOW_CENTERS)[:, None]
        directions, axis_weights = radians + _convert(phases), []
        centers = y - radii * ops.sin(directions), x + radii * ops.cos(directions)  # each (batch, window, 1)
        for center, size, count in zip(centers, self._grid, maps.shape[1:3], strict=True):
            coordinates = _convert((np.arange(count) + 0.5) * size / count)
            axis_weights.append(ops.softmax(ops.square(center - coordinates) * (-0.5 / std**2)))
        (height, width), channels, window_count = maps.shape[1:3], maps.shape[-1], len(_WINDOW_CENTERS)
        orientation_sums = np.tile(np.eye(channels), (math.prod(maps.shape[3:-1]), 1))  # faster than a reduction
        maps = ops.reshape(maps, (-1, len(orientation_sums))) @ _convert(orientation_sums)
        rows = axis_weights[0] @ ops.reshape(maps, (-1, height, width * channels))
        pooled = ops.reshape(axis_weights[1], (-1, 1, width)) @ ops.reshape(rows, (-1, width, channels))
        return ops.reshape(pooled, (-1, window_count * channels))
