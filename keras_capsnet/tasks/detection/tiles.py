"""Detection in a frame of any size and with any number of objects, by dividing it into overlapping tiles."""

import warnings
from collections.abc import Callable

import numpy as np

from keras_capsnet.tasks.detection.layers import GRID_MULTIPLE
from keras_capsnet.tasks.detection.objects import CLASS_ID, LENGTH, SCORE, X, Y
from keras_capsnet.tasks.detection.target import DetectionTarget

type Detections = tuple[np.ndarray, np.ndarray]  # objects (n, 7), and their maps of missing parts

MAX_TILE_PIXELS = 2**19  # after downsampling; a larger tile of clutter would often exceed `max_objects`, and be redone
_CONTEXT_PIXELS, _MAX_SCALE = 32, 2.0


def detect_in_tiles(
    detect: Callable[[np.ndarray], tuple[Detections, bool]], frame: np.ndarray, target: DetectionTarget
) -> Detections:
    """Halve `frame` along its longer side until each tile is small, and `detect` does not truncate its objects."""
    lengths, boxes, _ = target.get_geometry()
    alignment, axis = GRID_MULTIPLE * target.downsampling, int(frame.shape[1] > frame.shape[0])
    radius = _MAX_SCALE * (lengths * np.abs(boxes).max(axis=1)).max() + _CONTEXT_PIXELS * target.downsampling
    margin, middle = int(np.ceil(radius / alignment)) * alignment, frame.shape[axis] // (2 * alignment) * alignment
    can_divide = middle >= 1.5 * margin
    if frame.shape[0] * frame.shape[1] <= MAX_TILE_PIXELS * target.downsampling**2 or not can_divide:
        detections, is_truncated = detect(frame)
        if is_truncated and not can_divide:
            warnings.warn(
                "A region of the frame is too crowded for max_objects, so objects may be missing.", stacklevel=2
            )
        if not (is_truncated and can_divide):
            return detections
    first, second = np.split(frame, [middle + margin], axis)[0], np.split(frame, [middle - margin], axis)[1]
    (first_rows, first_maps), (second_rows, second_maps) = (
        detect_in_tiles(detect, tile, target) for tile in (first, second)
    )
    column = (Y, X)[axis]
    second_rows[:, column] += middle - margin
    # Rounding can put an object on different sides of the boundary in the two tiles, so the first keeps a pixel more.
    is_first, is_second = first_rows[:, column] < middle + 1, second_rows[:, column] >= middle
    for row in first_rows[is_first & (first_rows[:, column] > middle - 1)]:
        distances = np.hypot(second_rows[:, X] - row[X], second_rows[:, Y] - row[Y])
        is_second &= (second_rows[:, CLASS_ID] != row[CLASS_ID]) | (distances > 0.05 * row[LENGTH])
    rows, maps = (
        np.concatenate([a[is_first], b[is_second]]) for a, b in ((first_rows, second_rows), (first_maps, second_maps))
    )
    order = np.argsort(-rows[:, SCORE], kind="stable")
    return rows[order], maps[order]
