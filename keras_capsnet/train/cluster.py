"""Data-parallel training with `tf.distribute`, on several devices or machines."""

import functools
import os
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_capsnet.support.errors import UserError


@functools.cache
def get_default_strategy() -> tf.distribute.Strategy:
    """Return a strategy over the workers in TF_CONFIG, or else all local GPUs. Call it before any TensorFlow op."""
    if os.environ.get("TF_CONFIG"):
        try:
            return tf.distribute.MultiWorkerMirroredStrategy()
        except (ValueError, KeyError) as error:
            raise UserError(f'TF_CONFIG must specify a "cluster" and the "task" of this worker: {error}') from error
    return (
        tf.distribute.MirroredStrategy()
        if len(tf.config.get_visible_devices("GPU")) > 1
        else tf.distribute.get_strategy()
    )


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    return strategy.extended.should_checkpoint


def broadcast_from_chief(strategy: tf.distribute.Strategy, content: bytes) -> bytes:
    """Return the chief's `content` on every worker, so that no shared file system is required."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return content
    values = np.frombuffer(content, "uint8").astype("int32")
    # Each replica appends one padding value, because an empty tensor cannot be gathered.
    per_replica = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(np.append(values if replica.replica_id_in_sync_group == 0 else [], 0), tf.int32)
    )
    return strategy.gather(per_replica, axis=0).numpy()[: -strategy.num_replicas_in_sync].astype("uint8").tobytes()


def require_divisible_batch_size(strategy: tf.distribute.Strategy, batch_size: int) -> None:
    if batch_size % (replica_count := strategy.num_replicas_in_sync):
        raise UserError(f"batch_size must be a multiple of the {replica_count} devices; received {batch_size}.")


def distribute_dataset(
    strategy: tf.distribute.Strategy, create_dataset: Callable[[slice], tf.data.Dataset], batch_size: int
) -> tf.data.Dataset | tf.distribute.DistributedDataset:
    """Call `create_dataset(shard)` on each worker, where `shard` selects that worker's rows of every global batch."""
    replica_count = strategy.num_replicas_in_sync
    if replica_count == 1:
        return create_dataset(slice(None))

    def create_worker_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
        shard = slice(context.input_pipeline_id, None, context.num_input_pipelines)
        return create_dataset(shard).rebatch(batch_size // replica_count, drop_remainder=True)

    return strategy.distribute_datasets_from_function(create_worker_dataset)
