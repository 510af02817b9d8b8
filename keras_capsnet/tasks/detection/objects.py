"""The arrays that hold the objects of a batch of frames: (N, max_objects, 7), padded with rows of class -1."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_capsnet.support.errors import UserError, raise_as_user_error

# The columns of both labels and detections. Positions and lengths are in pixels, and angles in degrees.
CLASS_ID, X, Y, ANGLE, LENGTH = range(5)
# Labels alone. An unknown width is 0. The period is 360 for a heading, 180 for an axis and 0 for an unknown angle.
WIDTH, ANGLE_PERIOD = 5, 6
# Detections alone.
SCORE, COMPLETENESS = 5, 6
COLUMN_COUNT, PADDING_CLASS = 7, -1
DETECTION_COLUMNS = {
    "class_id": CLASS_ID,
    "score": SCORE,
    "x": X,
    "y": Y,
    "angle": ANGLE,
    "length": LENGTH,
    "completeness": COMPLETENESS,
}
_LABEL_KEYS = ("class_id", "x", "y", "angle", "length", "width", "angle_period")


def remove_padding(rows: np.ndarray) -> np.ndarray:
    return rows[rows[..., CLASS_ID] >= 0]


def stack_objects(frames: Sequence[np.ndarray], min_count: int = 1) -> np.ndarray:
    """Stack the rows (n, 7) of each frame, padded to the largest `n`."""
    stacked = np.zeros((len(frames), max([min_count, *map(len, frames)]), COLUMN_COUNT), "float32")
    stacked[..., CLASS_ID] = PADDING_CLASS
    for padded, rows in zip(stacked, frames, strict=True):
        padded[: len(rows)] = rows
    return stacked


def encode_labels(y: Any) -> np.ndarray:
    """Return labels (N, max_objects, 7) for a dict of arrays for each frame, or for rows of five to seven columns."""
    with raise_as_user_error("The labels must hold the objects of each frame", ValueError, TypeError):
        return stack_objects([_encode_frame(objects) for objects in y])


def _encode_frame(objects: Any) -> np.ndarray:
    if isinstance(objects, Mapping) or hasattr(objects, "columns"):
        if missing := [key for key in ("x", "y", "length") if key not in objects]:
            raise UserError(f"The objects of a frame lack the key {missing[0]!r}; received {list(objects)}.")
        defaults = {"class_id": 0, "angle": np.nan, "width": 0, "angle_period": 360}
        columns = (np.atleast_1d(np.asarray(objects.get(key, defaults.get(key)), "float32")) for key in _LABEL_KEYS)
        objects = np.stack(np.broadcast_arrays(*columns), axis=1)
    rows = np.array(objects, "float32")
    rows = rows if rows.size else np.zeros((0, COLUMN_COUNT), "float32")
    if rows.ndim != 2 or not LENGTH < rows.shape[1] <= COLUMN_COUNT:
        raise UserError(
            f"A frame's objects must be a dict, or rows of {', '.join(_LABEL_KEYS[:5])}; received shape {rows.shape}."
        )
    rows = np.hstack([rows, np.tile(np.array([0, 360], "float32")[rows.shape[1] - WIDTH :], (len(rows), 1))])
    rows[np.isnan(rows[:, ANGLE]), ANGLE_PERIOD] = 0
    rows[np.isnan(rows[:, ANGLE]), ANGLE] = 0
    return rows[rows[:, CLASS_ID] != PADDING_CLASS]
