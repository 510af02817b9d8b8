"""Workarounds where Keras's loops stall on TensorFlow, or fail under a `tf.distribute` strategy."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_capsnet.ops.backend import ON_TENSORFLOW, disable_autotune
from keras_capsnet.schema import list_inputs

if ON_TENSORFLOW:
    import tensorflow as tf


def call_on_replica(forward: Callable[[Any], Any], inputs: Any) -> Any:
    """Pad an empty batch, which a replica can receive, and to which oneDNN's convolutions give the wrong shape."""
    if not ON_TENSORFLOW or tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return forward(inputs)
    count = tf.shape(keras.tree.flatten(inputs)[0])[0]

    def pad_batch(values: Any) -> Any:
        return tf.concat(
            [values, tf.zeros((tf.cast(count == 0, tf.int32), *keras.ops.shape(values)[1:]), values.dtype)], axis=0
        )

    return keras.tree.map_structure(lambda output: output[:count], forward(keras.tree.map_structure(pad_batch, inputs)))


def prepare_build(model: keras.Model, iterator: Any, data_batch: Any) -> tuple[Any, Any]:
    """Return the arguments with which Keras builds from one replica's batch, and not from the mean of all."""
    has_arrays = type(getattr(iterator, "data_adapter", None)).__name__ == "ArrayDataAdapter"
    if has_arrays and isinstance(getattr(iterator, "_distributed_dataset", None), tf.data.Dataset):
        iterator._distributed_dataset = disable_autotune(iterator._distributed_dataset)  # Keras exposes it only here
    if iterator is None or model._distribute_strategy is None:
        return iterator, data_batch
    batch = next(next(iter(iterator))[-1])
    return None, model.distribute_strategy.experimental_local_results(batch)[0]


def batch_arrays(model: keras.Model, x: Any, batch_size: int | None) -> Any:
    """Return arrays as a dataset without autotuning. `predict` never exposes the dataset that Keras would create."""
    if ON_TENSORFLOW and isinstance(list_inputs(x)[0], np.ndarray) and model._distribute_strategy is None:
        return disable_autotune(tf.data.Dataset.from_tensor_slices(x).batch(batch_size or 32))
    return x


def make_logs_reducible(model: keras.Model, logs: Any) -> Any:
    """Add the axis over which Keras averages each log across workers."""
    if not isinstance(model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return logs
    return keras.tree.map_structure(lambda log: tf.expand_dims(log, 0), logs)
