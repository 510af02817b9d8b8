"""The table of detections and missed objects, from which every metric is computed."""

import numpy as np
import pandas as pd

from keras_capsnet.tasks.detection.metrics import match_objects
from keras_capsnet.tasks.detection.objects import (
    ANGLE,
    ANGLE_PERIOD,
    CLASS_ID,
    COLUMN_COUNT,
    DETECTION_COLUMNS,
    LENGTH,
    SCORE,
    X,
    Y,
    remove_padding,
)

MATCHED, FALSE_POSITIVE, MISSED = "matched", "false_positive", "missed"
_MAX_PAIRS = 2**20  # of a detection and an object, in one call of `match_objects`


def _pair_objects(labels: np.ndarray, detections: np.ndarray) -> np.ndarray:
    """Return (n, 2, 7): each detection of a frame with its object, and then each missed object. NaN is no partner."""
    labels, detections = remove_padding(labels), remove_padding(detections)
    detections = detections[np.argsort(-detections[:, SCORE], kind="stable")]
    pairs, is_missed = np.full((len(detections), 2, COLUMN_COUNT), np.nan, "float32"), np.ones(len(labels), bool)
    pairs[:, 0], chunk_size = detections, max(_MAX_PAIRS // max(len(labels), 1), 1)
    for start in range(0, len(detections), chunk_size) if len(labels) else ():
        is_match = match_objects(labels[None], detections[None, start : start + chunk_size], np)[0] & is_missed
        rows, columns = np.nonzero(is_match)
        pairs[start + rows, 1], is_missed[columns] = labels[columns], False
    return np.concatenate([pairs, np.stack([np.nan * labels[is_missed], labels[is_missed]], axis=1)])


def build_match_table(labels: np.ndarray, detections: np.ndarray, class_periods: np.ndarray) -> pd.DataFrame:
    """Return a row for each detection and each missed object, by frame and descending score. Undefined cells are NaN.

    Args:
        labels: The true objects (N, max_objects, 7).
        detections: The detections (N, max_detections, 7).
        class_periods: The period of the angle that the model predicts for each class.
    """
    pairs = [_pair_objects(*frame) for frame in zip(labels, detections, strict=True)]
    predicted, true = np.concatenate(pairs).astype(float).transpose(1, 0, 2)
    class_ids = np.fmax(predicted[:, CLASS_ID], true[:, CLASS_ID]).astype(int)
    predicted[class_periods[class_ids] == 0, ANGLE] = true[true[:, ANGLE_PERIOD] == 0, ANGLE] = np.nan
    periods, differences = np.minimum(true[:, ANGLE_PERIOD], class_periods[class_ids]), predicted - true
    is_missed, is_false = np.isnan(predicted[:, CLASS_ID]), np.isnan(true[:, CLASS_ID])
    columns = {
        "frame": np.repeat(np.arange(len(pairs)), list(map(len, pairs))),
        "class_id": class_ids,
        "outcome": np.select([is_missed, is_false], [MISSED, FALSE_POSITIVE], MATCHED),
        **{name: predicted[:, index] for name, index in DETECTION_COLUMNS.items() if index != CLASS_ID},
        **{f"true_{name}": true[:, DETECTION_COLUMNS[name]] for name in ("x", "y", "angle", "length")},
        "angle_error": np.abs((differences[:, ANGLE] + periods / 2) % periods - periods / 2),
        "position_error": np.hypot(differences[:, X], differences[:, Y]),
        "length_error": np.abs(differences[:, LENGTH]) / true[:, LENGTH],
        "angle_period": periods,
    }
    return pd.DataFrame(columns)
