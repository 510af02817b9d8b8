"""Images that keep their own sizes, for a model whose input has a `variable_size`."""

import functools
from typing import Any, Self

import numpy as np
import tensorflow as tf

from keras_capsnet.data.examples import Examples
from keras_capsnet.data.raw_dataset import RawSplit
from keras_capsnet.ops.backend import disable_autotune
from keras_capsnet.tasks.seen_examples import hash_identities, hash_inputs


class FrameExamples(Examples):
    """Examples whose `inputs` are `EncodedImages`, and whose `input_shape` is only typical."""

    @classmethod
    def from_raw_split(cls, split: RawSplit, schema: Any, cache_images: bool, description: str) -> Self:
        examples = cls(split.inputs, np.asarray(split.labels), schema.shape, groups=split.groups)
        examples.identities  # noqa: B018  # decodes every file, so that a corrupt one is reported before training starts
        return examples

    def read_example(self, index: int) -> np.ndarray:
        """Return one image (height, width, channels), from 0 to 255."""
        return self.inputs.decode_original(index, self.input_shape[-1])

    def read(self, rows: np.ndarray | slice) -> Any:
        """Return a float32 array if the images have one size, and otherwise a list of them."""
        images = [self.read_example(index).astype("float32") for index in np.arange(len(self))[rows]]
        return np.stack(images) if len({image.shape for image in images}) == 1 else images

    @functools.cached_property
    def identities(self) -> np.ndarray:
        hashes = [hash_inputs(self.read_example(index)[None]) for index in range(len(self))]
        return hash_identities(np.concatenate(hashes), self.groups)

    def to_dataset(self, batch_size: int, **options: Any) -> tf.data.Dataset:
        """Return batches of one image each, in order. A model's `fit` finds the `examples`, and samples its own."""

        def read_tensors(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            pixels = tf.numpy_function(lambda index: self.read(np.array([index])), [index], tf.float32)
            return tf.ensure_shape(pixels, (1, None, None, self.input_shape[-1])), labels[index][None]

        labels = tf.constant(self.labels)
        dataset = disable_autotune(
            tf.data.Dataset.range(len(self)).map(tf.autograph.experimental.do_not_convert(read_tensors))
        )
        dataset.examples = self
        return dataset
