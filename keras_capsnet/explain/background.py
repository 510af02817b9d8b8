"""The value that occludes part of an input, and the positions that differ from it."""

from typing import NamedTuple

import numpy as np

from keras_capsnet.schema import InputSchema

_TOLERANCE = 0.06  # the largest deviation from a plain background, as a fraction of the input's range
_MIN_BORDER_FRACTION = 0.3  # of the border's positions; an object may touch all four sides
_MAX_CANDIDATE_COLORS = 256


class Background(NamedTuple):
    value: np.ndarray  # (channels,)
    foreground: np.ndarray  # (*grid): false for a plain background and for padding
    is_plain: bool


def estimate_background(schema: InputSchema, example: np.ndarray) -> Background:
    """Return the dominant color of an image's or volume's border, or the median of `example` if there is none."""
    example = example.astype("float32")
    is_unpadded = example.any(axis=-1) if schema.padded else np.ones(schema.grid, bool)
    if len(schema.grid) >= 2 and (tolerance := _TOLERANCE * np.ptp(example)):
        is_border = np.ones(schema.grid, bool)
        is_border[tuple(slice(1, -1) if size > 2 else slice(None) for size in schema.grid)] = False
        if (color := _find_dominant_color(example[is_border], tolerance)) is not None:
            return Background(color, np.abs(example - color).max(axis=-1) > tolerance, True)
    median = np.median(example[is_unpadded], axis=0) if is_unpadded.any() else np.zeros(example.shape[-1], "float32")
    if schema.padded and not median.any():  # an all-zero time step would count as padding
        median = np.full_like(median, 1e-6)
    return Background(median, is_unpadded, False)


def _find_dominant_color(colors: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Return the mode of `colors` (n, channels), or None if too few lie within half of `tolerance` of it."""
    if not len(colors):
        return None
    candidates = np.random.default_rng(0).permutation(colors)[:_MAX_CANDIDATE_COLORS]
    is_similar = np.abs(candidates[:, None] - candidates).max(axis=-1) <= tolerance / 2
    members = is_similar[is_similar.sum(axis=1).argmax()]
    return np.median(candidates[members], axis=0) if members.mean() >= _MIN_BORDER_FRACTION else None
