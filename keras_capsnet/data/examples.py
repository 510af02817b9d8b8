"""Random access to the examples of one split."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from keras_capsnet.data import batching
from keras_capsnet.data.conversion import convert_split
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.raw_dataset import RawSplit
from keras_capsnet.preprocessing.augmentation import Augmentation
from keras_capsnet.schema import count_values, get_shapes, map_inputs
from keras_capsnet.tasks.seen_examples import hash_identities, hash_inputs

_MAX_HASH_CHUNK_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array-like whose entries along the first axis are generated on access."""

    shape: tuple[int, ...]
    generate: Callable[[np.ndarray], np.ndarray]  # maps indices (n,) to values (n, *shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        indices = np.arange(len(self))[key]
        return self.generate(indices.ravel()).reshape(*indices.shape, *self.shape[1:])


@dataclass(frozen=True, eq=False)
class Examples:
    """The inputs and labels of one split.

    Args:
        inputs: An array (N, *input_shape), or an array-like that decodes or generates inputs on access. Images stay
            encoded if they are too many to cache. `read` returns an array in every case. For named inputs, a dict
            of these.
        labels: Class indices (N,), or multi-hot labels (N, classes).
        input_shape: The shape of one input, or a dict with that of each named input.
        resample: A function that generates N new examples for each shuffled epoch. Defaults to None, which reuses
            these examples.
        groups: Group keys (N, k). Examples with an equal value in any column belong to one group. Defaults to None.
    """

    inputs: Any
    labels: np.ndarray
    input_shape: Any
    resample: Callable[[np.random.Generator], Examples] | None = None
    groups: np.ndarray | None = None

    @classmethod
    def from_raw_split(cls, split: RawSplit, schema: Any, cache_images: bool, description: str) -> Self:
        """Convert `split` to `schema`.

        Every image is decoded now, so that a corrupt file is reported before training starts. The pixels are kept
        only if `cache_images` is True.
        """
        inputs = map_inputs(
            functools.partial(_decode_images, cache_images),
            convert_split(split, schema, description),
            get_shapes(schema),
        )
        return cls(inputs, np.asarray(split.labels), get_shapes(schema), groups=split.groups)

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, rows: np.ndarray | slice) -> Any:
        """Read inputs, decoding or generating them if necessary.

        Args:
            rows: Example indices, a boolean mask or a slice.

        Returns:
            A float32 array (n, *input_shape), or a dict with that of each named input.
        """

        def read_input(shape: tuple[int, ...], inputs: Any) -> np.ndarray:
            values = inputs[rows]
            return (values.decode(shape) if isinstance(values, EncodedImages) else values).astype("float32")

        return map_inputs(read_input, self.input_shape, self.inputs)

    @functools.cached_property
    def identities(self) -> np.ndarray:
        """(N, 1 + k): the hashes of each example's content and groups, as `SeenExamples` stores them."""
        chunk_size = max(_MAX_HASH_CHUNK_VALUES // count_values(self.input_shape), 1)
        hashes = [hash_inputs(self.read(slice(start, start + chunk_size))) for start in range(0, len(self), chunk_size)]
        return hash_identities(np.concatenate(hashes), self.groups)

    def to_dataset(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        epochs: range | None = None,
        augmentation: Augmentation | None = None,
        num_classes: int | None = None,
        shard: slice = slice(None),
    ) -> tf.data.Dataset:
        """Batch the examples.

        Args:
            batch_size: The global batch size.
            seed: The seed for shuffling, which differs in each epoch. Defaults to None, which keeps the order.
            epochs: The epochs to concatenate. Every batch is then full, as the last batch of an epoch wraps around to
                its start, and depends only on the seed, the epoch and the step. Defaults to None: one epoch for each
                iteration over the dataset.
            augmentation: Random transformations of each batch. Defaults to None.
            num_classes: The width of the one-hot labels that `swaps` and mixing produce. By default it is inferred
                from the labels.
            shard: The slice of each batch that this worker reads in multi-worker training. Defaults to all of it.

        Returns:
            A `tf.data.Dataset` of (inputs, labels), with float32 inputs (batch, *input_shape).
        """
        return batching.create_dataset(self, batch_size, seed, epochs, augmentation, num_classes, shard)


def _decode_images(should_cache: bool, inputs: np.ndarray | EncodedImages, shape: tuple[int, ...]) -> Any:
    if isinstance(inputs, np.ndarray):
        return inputs
    pixels, offset = np.zeros((len(inputs) if should_cache else 0, *shape), "float16"), 0
    for chunk in inputs.decode_chunks(shape):
        if should_cache:
            pixels = pixels.astype(np.promote_types(pixels.dtype, chunk.dtype), copy=False)
            pixels[offset : offset + len(chunk)] = chunk
        offset += len(chunk)
    return pixels if should_cache else inputs
