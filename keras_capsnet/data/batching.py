"""The `tf.data` input pipeline: deterministic shuffling, batching, sharding and augmentation."""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.labels import to_multi_hot
from keras_capsnet.ops.backend import disable_autotune
from keras_capsnet.preprocessing.augmentation import (
    MIXING_UNIFORM_COUNT,
    SWAP_UNIFORM_COUNT,
    TRANSFORM_UNIFORM_COUNT,
    Augmentation,
    Batch,
)
from keras_capsnet.schema import count_values, get_primary_name, list_inputs

if TYPE_CHECKING:
    from keras_capsnet.data.examples import Examples

_UNIFORM_COUNTS = (TRANSFORM_UNIFORM_COUNT, SWAP_UNIFORM_COUNT, MIXING_UNIFORM_COUNT)
_MAX_BATCH_VALUES = 2**22


def choose_batch_size(input_shape: Any, max_size: int = 128) -> int:
    """Return the largest power of two, at least 2, within `max_size` and the limit on values per batch."""
    return 2 ** int(math.log2(max(min(max_size, _MAX_BATCH_VALUES // count_values(input_shape)), 2)))


def create_dataset(
    examples: Examples,
    batch_size: int,
    seed: int | None,
    epochs: range | None,
    augmentation: Augmentation | None,
    num_classes: int | None,
    shard: slice,
) -> tf.data.Dataset:
    """Return batches of (inputs, labels). `Examples.to_dataset` documents the arguments."""
    steps_per_epoch, labels = math.ceil(len(examples) / batch_size), examples.labels
    input_shapes = examples.input_shape if isinstance(examples.input_shape, dict) else {"": examples.input_shape}
    primary_name = get_primary_name(input_shapes)  # the only input that is augmented
    mixing_epoch_count = augmentation.count_mixing_epochs(epochs) if augmentation else None

    @functools.lru_cache(2)
    def shuffle_epoch(epoch: int) -> tuple[Examples, np.ndarray]:
        epoch_examples, indices = examples, np.arange(len(examples))
        if seed is not None:
            rng = np.random.default_rng((seed, epoch))
            indices = rng.permutation(indices)
            epoch_examples = examples.resample(rng) if examples.resample else examples
        return epoch_examples, indices if epochs is None else np.resize(indices, steps_per_epoch * batch_size)

    def read_arrays(epoch: int, step: int, offset: int) -> tuple[np.ndarray, ...]:
        epoch_examples, indices = shuffle_epoch(int(epoch))
        indices = np.roll(indices[step * batch_size : (step + 1) * batch_size], offset)
        rng = np.random.default_rng((seed or 0, epoch, step + 1))
        uniforms = np.hstack([rng.random((len(indices), count), "float32") for count in _UNIFORM_COUNTS])
        return *list_inputs(epoch_examples.read(indices[shard])), epoch_examples.labels[indices[shard]], uniforms[shard]

    def read_tensors(
        epoch: tf.Tensor, step: tf.Tensor, offset: int
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor, list[tf.Tensor]]:
        size = None if epochs is None else len(range(batch_size)[shard])
        dtypes = (*[tf.float32] * len(input_shapes), tf.as_dtype(labels.dtype), tf.float32)
        shapes = (*input_shapes.values(), labels.shape[1:], (sum(_UNIFORM_COUNTS),))
        values = tf.numpy_function(read_arrays, (epoch, step, offset), dtypes)
        *x, y, uniforms = (tf.ensure_shape(value, (size, *shape)) for value, shape in zip(values, shapes, strict=True))
        if augmentation and (augmentation.swaps or augmentation.mixing_probability):
            y = to_multi_hot(y, y.shape[1] if labels.ndim == 2 else num_classes or int(labels.max()) + 1)
        return dict(zip(input_shapes, x, strict=True)), y, tf.split(uniforms, _UNIFORM_COUNTS, axis=1)

    def create_batch(epoch: tf.Tensor, step: tf.Tensor) -> Batch:
        inputs, y, (transform_uniforms, swap_uniforms, mixing_uniforms) = read_tensors(epoch, step, 0)
        x = inputs[primary_name]
        if augmentation and augmentation.swaps:
            x, y = augmentation.swap_patches(x, y, swap_uniforms)
        if augmentation and augmentation.mixing_probability:
            if mixing_epoch_count is not None:  # a sample of 1 selects no example
                mixing_uniforms = tf.where(epoch < mixing_epoch_count, mixing_uniforms, 1.0)
            # Each example's partner is its neighbor in the global batch, which may belong to another shard.
            partner_inputs, partner_labels, _ = read_tensors(epoch, step, 1)
            x, y = augmentation.mix_examples((x, y), (partner_inputs[primary_name], partner_labels), mixing_uniforms)
        x = augmentation(x, transform_uniforms) if augmentation else x
        return inputs | {primary_name: x} if primary_name else x, y

    def enumerate_steps(epoch: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.zip(tf.data.Dataset.from_tensors(epoch).repeat(), tf.data.Dataset.range(steps_per_epoch))

    if epochs is None:
        epoch_ids = tf.data.Dataset.random(seed or 0, rerandomize_each_iteration=True).take(1)
    else:
        epoch_ids = tf.data.Dataset.range(epochs.start, epochs.stop)
    do_not_convert = tf.autograph.experimental.do_not_convert
    step_count = steps_per_epoch * (1 if epochs is None else len(epochs))
    dataset = epoch_ids.flat_map(do_not_convert(enumerate_steps))
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(step_count))
    parallel_calls = 4 if any(isinstance(each, EncodedImages) for each in list_inputs(examples.inputs)) else None
    return disable_autotune(dataset.map(do_not_convert(create_batch), num_parallel_calls=parallel_calls).prefetch(2))
