"""Selecting, among the sliding windows of an image, the one that gives its prediction."""

import tensorflow as tf

from keras_capsnet.ops.backend import Tensor
from keras_capsnet.preprocessing.windows import Windows

_OFF_CENTER_PENALTY = 0.25  # the fraction of its score that a window loses for an object at its edge


def merge_windows(
    outputs: dict[str, Tensor], windows: Windows, image_count: Tensor, per_class: bool, pool_scores: bool = False
) -> dict[str, Tensor]:
    """Reduce the inference outputs of `windows` to those of their images, with positions in original pixels.

    Args:
        per_class: Whether each class takes its outputs from its own best window, as for multi-label images.
        pool_scores: Without `per_class`, whether the other classes' scores reflect every window instead of the best
            one. Each includes its window's off-center penalty, so it stays below the score of the predicted class.
    """
    outputs, priorities = dict(outputs), tf.convert_to_tensor(outputs["scores"])  # (window, class)
    for axis, name in enumerate(("y", "x") if "x" in outputs else ()):
        # Overlapping windows give one object similar scores, and the one that centers it gives the best pose.
        positions = tf.reshape(outputs[name], (-1, priorities.shape[1] if per_class else 1))
        priorities *= 1 - _OFF_CENTER_PENALTY * tf.minimum(
            tf.abs(2 * positions / windows.pixels.shape[1 + axis] - 1), 1
        )
        positions = (positions + windows.offsets[:, axis, None]) * windows.scales[:, axis, None]
        outputs[name] = positions if per_class else positions[:, 0]

    def find_best_windows(values: Tensor) -> Tensor:
        max_values = tf.gather(
            tf.math.unsorted_segment_max(values, windows.image_indices, image_count), windows.image_indices
        )
        candidates = tf.where(values == max_values, tf.range(tf.shape(values)[0])[:, None], -1)
        return tf.math.unsorted_segment_max(candidates, windows.image_indices, image_count)

    best, best_by_class = (
        find_best_windows(tf.reduce_max(priorities, axis=1, keepdims=True))[:, 0],
        find_best_windows(priorities),
    )
    merged = {
        name: tf.transpose(tf.gather(tf.transpose(values), tf.transpose(best_by_class), batch_dims=1))
        if per_class and len(values.shape) == 2
        else tf.gather(values, best)
        for name, values in outputs.items()
    }
    if pool_scores and not per_class:
        max_priorities = tf.math.unsorted_segment_max(priorities, windows.image_indices, image_count)
        merged["scores"] = tf.maximum(merged["scores"], max_priorities)
    return merged
