"""Sliding-window inference on images of any aspect ratio, without distortion.

An image is scaled so that its shorter side has `short_side` pixels. Windows of the input shape then cover it, and the
task merges their predictions. Beyond the image border, edge pixels are replicated.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_capsnet.ops.backend import Tensor

MAX_ASPECT_RATIO = 32
_STRIDES_PER_WINDOW = 4


class Windows(NamedTuple):
    pixels: Tensor  # (window, height, width, channels)
    offsets: Tensor  # (window, 2): the row and the column of its top left corner in the scaled image
    scales: Tensor  # (window, 2): the original image's height and width, divided by the scaled image's
    image_indices: Tensor  # (window,)


def choose_short_side(sizes: np.ndarray, grid: tuple[int, ...]) -> float:
    """Return the largest `short_side` at which 95% of the images of these `sizes` (N, 2) fit into one window."""
    return float(np.quantile(sizes.min(axis=1) * (grid / sizes).min(axis=1), 0.05, method="higher").round(3))


def compute_scaled_size(size: Tensor, short_side: float) -> Tensor:
    """Return the height and width (2,) to which an image of `size` (2,) is scaled. Both are arrays or tensors."""
    size = size * 1.0
    shorter = (size[0] + size[1] - abs(size[0] - size[1])) / 2
    return (size * short_side / shorter + 0.501) // 1


def extract_center_window(image: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Return the center window of `extract_windows`, which is the crop that training uses."""
    for axis, window_size in enumerate(grid):
        image = image.take(np.arange(window_size) + (image.shape[axis] - window_size) // 2, axis, mode="clip")
    return image


def extract_windows(image: Tensor, original_size: Tensor, shape: tuple[int, ...], image_index: Tensor) -> Windows:
    """Return the windows of `shape` that cover the scaled `image` (height, width, channels)."""
    size, starts = tf.shape(image)[:2], []
    for axis, window_size in enumerate(shape[:2]):
        stride, excess = max(window_size // _STRIDES_PER_WINDOW, 1), size[axis] - window_size
        side_count = tf.maximum((excess // 2 + stride - 1) // stride, 0)
        starts.append(excess // 2 + stride * tf.range(-side_count, side_count + 1))
    offsets = tf.reshape(tf.stack(tf.meshgrid(*starts, indexing="ij"), axis=-1), (-1, 2))
    rows, columns = (
        tf.clip_by_value(offsets[:, axis, None] + tf.range(shape[axis]), 0, size[axis] - 1) for axis in (0, 1)
    )
    pixels = tf.gather(tf.gather(image, rows), columns, axis=2, batch_dims=1)
    count = tf.shape(offsets)[0]
    return Windows(
        tf.ensure_shape(pixels, (None, *shape)),
        tf.cast(offsets, tf.float32),
        tf.broadcast_to(tf.cast(original_size, tf.float32) / tf.cast(size, tf.float32), (count, 2)),
        tf.fill((count,), image_index),
    )
