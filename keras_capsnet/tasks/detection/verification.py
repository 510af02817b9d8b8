"""Frames in which a detector finds objects, so that verifying an export exercises its routing."""

from typing import TYPE_CHECKING

import numpy as np

from keras_capsnet.tasks.detection import supervision
from keras_capsnet.tasks.detection.target import CELL_SIZE

if TYPE_CHECKING:
    from keras_capsnet.tasks.detection.detector import Detector

_SIZE, _STEP_COUNT, _STEP_SIZE = 64, 30, 0.04


def synthesize_frames(model: Detector) -> np.ndarray:
    """Return two frames of one object each, by gradient descent on the pixels. The model stores no image."""
    import tensorflow as tf

    target, labels = model.target, []
    lengths, _, periods = target.get_geometry()
    for class_id, angle in ((0, 10), (target.size - 1, -125)):
        rows = np.array(
            [
                [
                    class_id,
                    _SIZE / 2 + 0.3,
                    _SIZE / 2 - 0.7,
                    angle,
                    lengths[class_id] / target.downsampling,
                    0,
                    periods[class_id],
                ]
            ]
        )
        owners = model.assign_children(
            rows, supervision.assign_boxes(rows, (_SIZE // CELL_SIZE,) * 2, CELL_SIZE), CELL_SIZE
        )
        labels.append(supervision.build_expected_votes(rows, owners, target.downsampling, target))

    @tf.function(autograph=False)
    def descend(patches: tf.Tensor) -> tf.Tensor:
        loss = supervision.VoteLoss()(np.stack(labels), model.call({"patches": patches})["votes"])
        return tf.clip_by_value(patches - _STEP_SIZE * tf.sign(tf.gradients(loss, patches)[0]), 0, 1)

    patches = np.random.default_rng(0).uniform(0.4, 0.6, (2, _SIZE, _SIZE, model.reads.shape[-1])).astype("float32")
    for _ in range(_STEP_COUNT):
        patches = descend(tf.constant(patches)).numpy()
    return np.asarray(
        model.preprocessor.denormalize(patches.repeat(target.downsampling, 1).repeat(target.downsampling, 2))
    )
