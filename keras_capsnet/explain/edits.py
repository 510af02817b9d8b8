"""Candidate edits of one input. Each generator varies one possible cause of an anomaly."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from keras_capsnet.explain import columns
from keras_capsnet.explain.background import Background, estimate_background
from keras_capsnet.explain.poses import warp_affine
from keras_capsnet.schema import InputSchema

# By the number of grid axes: the numbers of patches that tile one axis. Adjacent patches overlap by half.
_TILE_COUNTS = {1: (16, 4), 2: (4, 2), 3: (2,)}
_MAX_PARTS, _MIN_PART_SIZE = 6, 4
_MIN_PART_CONTRAST, _MIN_PART_COVERAGE = 0.35, 0.9  # fractions of the highest contrast, and of the foreground
_MOVE_DISTANCES, _JITTER_DISTANCE, _MAX_PART_EXTENT = (0.1, 0.15, 0.2), 0.03, 0.7  # fractions of the image's side
_MAX_COLUMNS, _MAX_CATEGORIES = 256, 16


class Edit(NamedTuple):
    example: np.ndarray  # the edited input
    description: str  # as the subject of a sentence
    weights: np.ndarray | float = 0.0  # (*grid), from 0 to 1: the positions to mark. 0 for a global property.


type EditGenerator = Callable[[InputSchema, np.ndarray], Iterator[Edit]]


def replace_columns(schema: InputSchema, row: np.ndarray) -> Iterator[Edit]:
    """Replace one cell by a typical value of its column, or by another category."""
    (means, stds), categories = columns.get_column_statistics(schema), columns.get_categories(schema)
    priorities = np.abs(columns.compute_z_scores(schema, row))
    priorities[columns.list_non_numeric_cells(schema, row)] = np.inf
    for index in np.argsort(-priorities, kind="stable")[:_MAX_COLUMNS].tolist():
        is_edited = np.arange(len(row)) == index
        typical_values = means[index] + stds[index] * np.array([0, -1, 1])
        for value in list(categories[index])[:_MAX_CATEGORIES] if index in categories else typical_values:
            yield Edit(np.where(is_edited, value, row), "Replacing the marked values", is_edited)


def smooth_texture(schema: InputSchema, example: np.ndarray) -> Iterator[Edit]:
    """Blur the foreground, and preserve its outline. Mark the positions by how much they change."""
    foreground = estimate_background(schema, example).foreground
    interior = scipy.ndimage.binary_fill_holes(scipy.ndimage.binary_closing(foreground)) | foreground
    mask, axes = interior[..., None].astype("float32"), tuple(range(foreground.ndim))
    for sigma in (0.7, 1.5, max(min(schema.grid) / 16, 3)):
        total, count = (scipy.ndimage.gaussian_filter(values, sigma, axes=axes) for values in (example * mask, mask))
        smoothed = np.where(mask, total / np.maximum(count, 1e-6), example)
        changes = scipy.ndimage.gaussian_filter(np.abs(smoothed - example).sum(axis=-1), 1) * foreground
        yield Edit(smoothed, "Smoothing the marked texture", changes / max(changes.max(), 1e-12))


def change_intensity(schema: InputSchema, example: np.ndarray) -> Iterator[Edit]:
    """Scale the differences from the background. In the model's value range, also offset, stretch and invert."""
    background = estimate_background(schema, example).value
    candidates = [
        (background + factor * (example - background), f"Scaling its contrast to {factor:.0%}")
        for factor in (0.5, 0.75, 1.5, 2.5)
    ]
    if schema.value_range:
        low, high = schema.value_range
        candidates += [
            (example + fraction * (high - low), f"Shifting its values by {fraction:+.0%} of their range")
            for fraction in (-0.25, -0.1, 0.1, 0.25)
        ]
        stretched = low + (high - low) * (example - example.min()) / max(np.ptp(example), 1e-12)
        candidates += [(stretched, "Rescaling it to the model's value range"), (low + high - example, "Inverting it")]
        candidates = [(values.clip(low, high), description) for values, description in candidates]
    is_unpadded = example.any(axis=-1, keepdims=True) | (not schema.padded)
    return (Edit(values * is_unpadded, description) for values, description in candidates)


def transform_image(schema: InputSchema, image: np.ndarray) -> Iterator[Edit]:
    """Resize or rotate the image, or shift the center of its foreground to its own center."""
    for scale in (0.7, 0.8, 0.9, 1.1, 1.25, 1.4):
        yield Edit(warp_affine(image[None], scale=scale)[0], f"Resizing it to {scale:.0%}")
    for angle in (-135, -90, -45, -20, 20, 45, 90, 135, 180):
        yield Edit(warp_affine(image[None], rotation=angle)[0], f"Rotating it by {angle}°")
    if (foreground := estimate_background(schema, image).foreground).any():
        offset = (np.array(schema.grid) - 1) / 2 - np.argwhere(foreground).mean(axis=0)
        yield Edit(scipy.ndimage.shift(image, (*offset.round(), 0), order=0, mode="nearest"), "Centering it")


def erase_patches(schema: InputSchema, example: np.ndarray) -> Iterator[Edit]:
    """Fill the foreground of one patch with the median of its surroundings, or with a plain background."""
    background = estimate_background(schema, example)
    for tile_count in _TILE_COUNTS[len(schema.grid)]:
        for patch in itertools.product(*(_list_intervals(size, tile_count) for size in schema.grid)):
            is_inside, is_nearby = np.zeros((2, *schema.grid), bool)
            is_inside[patch] = True
            is_nearby[tuple(slice(max(each.start - 1, 0), each.stop + 1) for each in patch)] = True
            if not (mask := is_inside & background.foreground).any():
                continue
            surroundings = example[is_nearby & ~is_inside & (background.foreground | background.is_plain)]
            local_fill = np.median(surroundings, axis=0) if len(surroundings) else background.value
            for fill in np.unique([local_fill, background.value if background.is_plain else local_fill], axis=0):
                changes = np.abs(example - fill).sum(axis=-1) * mask
                edited = np.where(mask[..., None], fill, example)
                yield Edit(edited, "Erasing the marked region", changes / max(changes.max(), 1e-12))


def _list_intervals(size: int, tile_count: int) -> list[slice]:
    width = -(-size // tile_count)
    starts = np.unique(np.linspace(0, size - width, 2 * tile_count - 1).round().astype(int))
    return [slice(start, start + width) for start in starts]


def move_parts(schema: InputSchema, image: np.ndarray) -> Iterator[Edit]:
    """Move one connected component of the foreground, or swap two. This requires a plain background."""
    background = estimate_background(schema, image)
    parts = _segment_parts(image, background)
    moves = [[(part, offset)] for part in parts for offset in _list_offsets(schema, _MOVE_DISTANCES)]
    for first, second in itertools.combinations(parts, 2):
        offset = np.argwhere(second).mean(axis=0) - np.argwhere(first).mean(axis=0)
        moves.append([(first, offset), (second, -offset)])
    for move in moves:
        edited, mask = _apply_offsets(image, background, move)
        yield Edit(edited, "Moving the marked parts", mask)


def jitter_parts(schema: InputSchema, image: np.ndarray) -> Iterator[Edit]:
    """Move one component slightly, and mark nothing. This is the control for `move_parts`."""
    background = estimate_background(schema, image)
    for move in itertools.product(_segment_parts(image, background), _list_offsets(schema, (_JITTER_DISTANCE,))):
        yield Edit(_apply_offsets(image, background, [move])[0], "Even a slight shift of one part")


def _list_offsets(schema: InputSchema, distances: tuple[float, ...]) -> list[np.ndarray]:
    """Return offsets in 8 directions, for `distances` that are fractions of the image's shorter side."""
    directions = [np.array([np.sin(angle), np.cos(angle)]) for angle in np.arange(8) * np.pi / 4]
    return [max(distance * min(schema.grid), 1) * direction for distance in distances for direction in directions]


def _apply_offsets(
    image: np.ndarray, background: Background, moves: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `image` after each (part mask, offset) of `moves`, and the union of those masks."""
    mask = np.any([part for part, _ in moves], axis=0)
    edited = np.where(mask[..., None], background.value, image)
    for part, offset in moves:
        sources = np.argwhere(part)
        targets = sources + np.round(offset).astype(int)
        is_inside = ((targets >= 0) & (targets < mask.shape)).all(axis=1)
        edited[tuple(targets[is_inside].T)] = image[tuple(sources[is_inside].T)]
    return edited, mask


def _segment_parts(image: np.ndarray, background: Background) -> list[np.ndarray]:
    """Return the masks of the foreground's components that can move, or none unless it consists of a few.

    Faint edge pixels join the nearest component, and connect none. A component that spans the image cannot move.
    """
    if not background.is_plain:
        return []
    contrast = np.abs(image - background.value).max(axis=-1)
    labels, _ = scipy.ndimage.label(contrast > _MIN_PART_CONTRAST * contrast.max())
    distances, nearest = scipy.ndimage.distance_transform_edt(labels == 0, return_indices=True)
    labels = labels[tuple(nearest)] * (background.foreground & (distances < 2))
    sizes = np.bincount(labels.ravel())[1:]
    largest = [index for index in np.argsort(-sizes, kind="stable")[:_MAX_PARTS] if sizes[index] >= _MIN_PART_SIZE]
    if len(largest) < 2 or sizes[largest].sum() < _MIN_PART_COVERAGE * background.foreground.sum():
        return []
    masks = (labels == index + 1 for index in largest)
    return [mask for mask in masks if (np.ptp(np.argwhere(mask), axis=0) / mask.shape).max() < _MAX_PART_EXTENT]
