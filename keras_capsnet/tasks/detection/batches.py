"""The data of a detector's `fit` and `evaluate`: annotated frames in any form, and the batches made of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np

from keras_capsnet.ops.backend import ON_TENSORFLOW, disable_autotune
from keras_capsnet.preprocessing.array_validation import to_numpy
from keras_capsnet.preprocessing.validation import is_in_memory, iterate_stream
from keras_capsnet.support import memory
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.detection import objects
from keras_capsnet.tasks.detection.target import DetectionTarget

PATCH_SIZE, PATCH_BATCH_SIZE = 96, 8
_MIN_EPOCH_PATCHES = 1024


@dataclass(frozen=True, eq=False)
class AnnotatedFrames:
    """Frames with their labels.

    Attributes:
        read_frame: Returns the array (height, width, channels) of an index.
        labels: The objects (N, max_objects, 7).
        target: The target of the dataset that they are from, if any.
        identities: Their hashes for `SeenExamples`, if the dataset has computed them.
    """

    read_frame: Callable[[int], np.ndarray]
    labels: np.ndarray
    target: DetectionTarget | None = None
    identities: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def from_data(cls, x: Any, y: Any = None) -> Self:
        """Wrap arrays or a split of `data.load`. Any other finite dataset is read into memory."""
        if isinstance(x, cls):
            return x
        if (examples := getattr(x, "examples", None)) is not None:
            return cls(examples.read_example, examples.labels, getattr(x, "target", None), examples.identities)
        if not is_in_memory(x):
            x, y = _read_stream(x)
        if y is None:
            raise UserError("A detector needs labels: pass `y`, or a dataset of (frames, objects).")
        labels = objects.encode_labels(y)
        if len(labels) != len(x) or not len(x):
            raise UserError(f"There are {len(x)} frames, and labels for {len(labels)}. Give the objects of each frame.")
        return cls(lambda index: to_numpy(x[index]), labels)

    def take(self, indices: Sequence[int]) -> Self:
        identities = None if self.identities is None else self.identities[indices]
        return type(self)(lambda index: self.read_frame(indices[index]), self.labels[indices], self.target, identities)


def _read_stream(x: Any) -> tuple[list[np.ndarray], list[Any]]:
    if (batches := iterate_stream(x)) is None:
        raise UserError(f"The frames must be an array, a list or a dataset; received a {type(x).__name__}.")
    frames, labels, byte_count = [], [], 0
    for batch in batches:
        batch_frames, batch_labels, _ = keras.utils.unpack_x_y_sample_weight(batch)
        if batch_labels is None:
            raise UserError("Each batch must be (frames, objects).")
        frames += list(to_numpy(batch_frames))
        labels += list(to_numpy(batch_labels))
        byte_count += len(batch_labels) * frames[-1].nbytes
        memory.require_capacity(2 * byte_count, "Reading the dataset's frames", "Use a finite dataset, or `data.load`.")
    return frames, labels


def count_epoch_steps(frame_count: int, batch_size: int) -> int:
    """An epoch has one patch for each frame, and at least 1,024."""
    return -(-max(frame_count, _MIN_EPOCH_PATCHES) // batch_size)


def create_stream(create_batch: Callable[[int], Any], indices: Sequence[int], has_static_shapes: bool) -> Any:
    """Return the batches of the range `indices` in a form that Keras takes, which on TensorFlow prefetches them."""
    if not ON_TENSORFLOW:
        return _BatchSequence(create_batch, indices)
    import tensorflow as tf

    example = create_batch(indices[0])
    arrays = tf.nest.flatten(example)

    def read_tensors(index: tf.Tensor) -> Any:
        tensors = tf.numpy_function(
            lambda index: tf.nest.flatten(create_batch(indices[index])), [index], [tf.float32] * len(arrays)
        )
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.set_shape(array.shape if has_static_shapes else (*[None] * (array.ndim - 1), array.shape[-1]))
        return tf.nest.pack_sequence_as(example, tensors)

    return disable_autotune(
        tf.data.Dataset.range(len(indices)).map(tf.autograph.experimental.do_not_convert(read_tensors)).prefetch(2)
    )


class _BatchSequence(keras.utils.PyDataset):
    def __init__(self, create_batch: Callable[[int], Any], indices: Sequence[int]) -> None:
        super().__init__()
        self._create_batch, self._indices = create_batch, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Any:
        return self._create_batch(self._indices[index])
