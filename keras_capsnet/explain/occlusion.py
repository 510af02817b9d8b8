"""Occlusion sensitivity: attribution maps computed by replacing one patch of the input at a time."""

import math
from typing import Any

import keras
import numpy as np
import scipy.ndimage

from keras_capsnet.explain.adapter import ModelAdapter, adapt_model
from keras_capsnet.explain.background import estimate_background
from keras_capsnet.explain.columns import get_column_statistics
from keras_capsnet.support.errors import UserError

_PATCHES_PER_AXIS = {1: 48, 2: 13, 3: 5}  # by the number of grid axes; adjacent patches overlap by two thirds
_LARGE_IMAGE_SIZE = 2**15  # an image with more values gets half as many patches per axis
_MAX_CHUNK_VALUES = 2**22
_CONTROL_MASK_COUNT = 8
_FULL_SCALE_FRACTION = 0.05


def evidence(model: keras.Model, x: Any, labels: Any = None) -> np.ndarray:
    """Compute the evidence for a class at each input position (occlusion sensitivity).

    The evidence is the mean decrease of the class score over the patches that cover the position, when each is replaced
    by the background: the dominant color of an image's border, or else the median of the input. A plain background has
    no evidence. A table's columns are replaced one at a time, by their means or by a missing category. Token IDs are
    replaced by 0.

    Args:
        model: A model that outputs class scores or class capsules.
        x: A batch of inputs, of shape (N, *input_shape).
        labels: The class to explain for each input, as class indices or one-hot labels. Of a multi-hot label, the first
            class is used. Defaults to the predicted classes.

    Returns:
        An array of shape (N, *grid), where `grid` is the input shape without channels, or (N, num_columns) for a table.
        Negative values are evidence against the class.

    Raises:
        ValueError: If `x` or `labels` does not fit the model.

    References:
        Zeiler and Fergus, "Visualizing and Understanding Convolutional Networks", 2014.
    """
    adapter = adapt_model(model, x)
    x = adapter.validate_inputs(x)
    pairs = zip(x, adapter.resolve_classes(x, labels), strict=True)
    return np.array([_compute_map(adapter, example, class_index) for example, class_index in pairs])


def faithfulness(model: keras.Model, x: Any, maps: np.ndarray, labels: Any = None) -> tuple[float, float]:
    """Run a deletion test of attribution maps against randomly shifted control masks.

    Args:
        model: A model that outputs class scores or class capsules.
        x: A batch of inputs, of shape (N, *input_shape).
        maps: One attribution map per input, in the shape that `evidence` returns.
        labels: The classes that the maps explain, as in `evidence`. Defaults to the predicted classes.

    Returns:
        The mean decrease of the class score when the 10% of the foreground with the highest values is occluded, and the
        mean decrease for the equal area of foreground nearest to that mask after each of 8 random shifts. For faithful
        maps the first is larger.

    Raises:
        ValueError: If `x`, `maps` or `labels` does not fit the model.
    """
    adapter = adapt_model(model, x)
    x, maps = adapter.validate_inputs(x), np.asarray(maps)
    if maps.shape != (expected_shape := (len(x), *(adapter.schema.grid or adapter.schema.shape))):
        raise UserError(f"maps must have the shape {expected_shape}, as evidence() returns; received {maps.shape}.")
    rng, score_drops = np.random.default_rng(0), []
    for example, values, label in zip(x, maps, adapter.resolve_classes(x, labels), strict=True):
        occluder = _Occluder(adapter, example)
        top_mask = _select_top_positions(values, occluder.foreground)
        masks = [np.zeros_like(top_mask), top_mask]
        for offset in rng.integers(np.minimum(values.shape, 2) - 1, values.shape, (_CONTROL_MASK_COUNT, values.ndim)):
            distances = scipy.ndimage.distance_transform_edt(~np.roll(top_mask, offset, tuple(range(values.ndim))))
            masks.append(_select_top_positions(-distances, occluder.foreground))
        score, top_score, *control_scores = adapter.compute_scores(occluder.occlude(np.array(masks)))[:, label]
        score_drops.append((score - top_score, score - np.mean(control_scores)))
    return tuple(np.mean(score_drops, axis=0).tolist())


def normalize_evidence(evidence_map: np.ndarray, score: float) -> np.ndarray:
    """Scale a map to [-1, 1] by its peak, unless that is a small fraction of the class `score`: it then stays faint."""
    return evidence_map / max(np.abs(evidence_map).max(), _FULL_SCALE_FRACTION * abs(score), 1e-12)


class _Occluder:
    """Replaces positions of one input by a baseline. Occlusion leaves all but its `foreground` unchanged."""

    def __init__(self, adapter: ModelAdapter, example: np.ndarray) -> None:
        schema, self._example = adapter.schema, example
        if schema.modality == "table":
            self._baseline, self.foreground = get_column_statistics(schema)[0], np.ones(schema.shape, bool)
        elif adapter.has_token_inputs:
            self._baseline, self.foreground = np.zeros(1), example.any(axis=-1)
        else:
            self._baseline, self.foreground, _ = estimate_background(schema, example)

    def occlude(self, masks: np.ndarray) -> np.ndarray:
        """Return a copy of the input for each of `masks` (n, *grid), with the masked positions set to the baseline."""
        masks = (masks & self.foreground).reshape(*masks.shape, *[1] * (self._example.ndim - self.foreground.ndim))
        return np.where(masks, self._baseline, self._example).astype("float32")


def _select_top_positions(values: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the mask of the 10% of `candidates` with the highest `values`."""
    ranks = np.where(candidates, values, -np.inf).ravel().argsort(kind="stable").argsort().reshape(values.shape)
    return ranks >= values.size - max(candidates.sum() // 10, 1)


def _compute_map(adapter: ModelAdapter, example: np.ndarray, class_index: int) -> np.ndarray:
    """Return each foreground position's mean decrease of the class score, over the patches that cover it."""
    schema, occluder = adapter.schema, _Occluder(adapter, example)
    if schema.grid:
        divisor = 2 if schema.size > _LARGE_IMAGE_SIZE and schema.modality == "image" else 1
        max_patch_count = math.ceil(_PATCHES_PER_AXIS[len(schema.grid)] / divisor)
        axis_masks = [_build_axis_masks(size, max_patch_count) for size in schema.grid]
    else:
        axis_masks = [np.eye(schema.size, dtype=bool)]
    patch_counts = list(map(len, axis_masks))
    patches = np.array(list(np.ndindex(*patch_counts)))

    def evaluate_patches(indices: np.ndarray, should_occlude: bool = True) -> np.ndarray:
        masks = np.full(len(indices), should_occlude)
        for axis, axis_mask in enumerate(axis_masks):
            masks = masks[..., None] & axis_mask[indices[:, axis]].reshape(len(indices), *[1] * axis, -1)
        return adapter.compute_scores(occluder.occlude(masks))[:, class_index].astype("float64")

    chunks = np.array_split(patches, min(math.ceil(len(patches) * schema.size / _MAX_CHUNK_VALUES), len(patches)))
    reference = evaluate_patches(patches[:1], should_occlude=False)
    drops = (reference - np.concatenate(list(map(evaluate_patches, chunks)))).reshape(patch_counts)
    for axis_mask in axis_masks:  # each product contracts the leading patch axis, and appends the input's axis
        drops = np.tensordot(drops, axis_mask / axis_mask.sum(axis=0), (0, 0))
    return np.where(occluder.foreground, drops, 0)


def _build_axis_masks(size: int, max_patch_count: int) -> np.ndarray:
    """Return (patch, position): whether each patch covers each position along one axis."""
    patch_count = min(max_patch_count, size)
    width = 1 if patch_count == size else math.ceil(3 * size / (patch_count + 2))
    starts = np.linspace(0, size - width, patch_count).round()[:, None]
    return (starts <= np.arange(size)) & (np.arange(size) < starts + width)
