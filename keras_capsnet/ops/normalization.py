"""Batch normalization in training mode."""

from keras import ops

from keras_capsnet.ops.backend import ON_TENSORFLOW, Tensor, add_bias, get_dtype

if ON_TENSORFLOW:
    import tensorflow as tf

EPSILON = 1e-5


def normalize_batch(inputs: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Standardize each channel of `inputs` (..., channel) with batch statistics, then apply `scale` and `bias`.

    Returns the outputs, and the mean and the variance of each input channel. Under a `tf.distribute` strategy the
    statistics are those of the global batch, across all replicas.
    """
    if ON_TENSORFLOW and len(inputs.shape) == 4 and get_dtype(scale) == "float32" and not tf.distribute.has_strategy():
        outputs, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(inputs, scale, bias, epsilon=EPSILON)
        return outputs, mean, unbiased_variance * (1 - inputs.shape[-1] / tf.cast(tf.size(inputs), "float32"))
    upcast_inputs = ops.cast(inputs, scale.dtype)
    mean = _compute_channel_means(upcast_inputs)
    centered = add_bias(upcast_inputs, -mean)
    variance = _compute_channel_means(ops.square(centered))
    outputs = add_bias(centered * (scale * ops.rsqrt(variance + EPSILON)), bias)
    return ops.cast(outputs, inputs.dtype), mean, variance


def _compute_channel_means(values: Tensor) -> Tensor:
    axes = tuple(range(len(values.shape) - 1))
    replica_context = tf.distribute.get_replica_context() if ON_TENSORFLOW else None
    if replica_context is None or replica_context.num_replicas_in_sync == 1:
        return ops.mean(values, axes)
    element_count = tf.cast(tf.reduce_prod(tf.shape(values)[:-1]), values.dtype)
    totals = replica_context.all_reduce("SUM", tf.concat([tf.reduce_sum(values, axes), [element_count]], axis=0))
    return totals[:-1] / totals[-1]
