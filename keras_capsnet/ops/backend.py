"""Operations whose implementation differs between the TensorFlow, JAX and PyTorch backends."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_capsnet.support.errors import UserError

type Tensor = Any
type Shape = tuple[Any, ...]

ON_TENSORFLOW, ON_PYTORCH = (keras.backend.backend() == name for name in ("tensorflow", "torch"))
if ON_TENSORFLOW:
    import tensorflow as tf

portable_ops_enabled = contextvars.ContextVar("portable_ops_enabled", default=False)


def wrap_in_tf_function(function: Callable[..., Any], shapes: list[Shape], dtype: str) -> Callable[..., Any]:
    """Wrap `function` in a `tf.function` that is traced once, for arguments with these `shapes` and this `dtype`.

    Under XLA the wrapper inlines `function`. On other backends `function` is returned unchanged.
    """
    if not ON_TENSORFLOW:
        return function
    signature = [tf.TensorSpec(shape, dtype) for shape in shapes]
    graph_function = tf.function(function, input_signature=signature, autograph=False)

    def wrapper(*tensors: Tensor) -> Any:
        # XLA would infer the signature's dynamic dimensions from the argument values, and recompile for every batch.
        # A nested tf.function rejects Keras variables, and `keras.ops.convert_to_tensor` does not convert them.
        return (function if is_xla_compiling() else graph_function)(*map(tf.convert_to_tensor, tensors))

    return wrapper


def branch_on_batch_size(
    batch_size: Tensor, min_batch_size: int, large_batch_fn: Callable[[], Tensor], small_batch_fn: Callable[[], Tensor]
) -> Tensor:
    """Return `large_batch_fn()` if `batch_size >= min_batch_size`, and otherwise `small_batch_fn()`.

    If `batch_size` is a tensor, the branch is selected at run time.
    """
    if isinstance(batch_size, int):
        return large_batch_fn() if batch_size >= min_batch_size else small_batch_fn()
    return keras.ops.cond(batch_size >= min_batch_size, large_batch_fn, small_batch_fn)


def split_first_axis(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    """Split `tensor` along axis 0 into chunks of these `sizes`. On TensorFlow `keras.ops.split` loses static shapes."""
    if len(sizes) == 1:
        return [tensor]
    return tf.split(tensor, sizes) if ON_TENSORFLOW else keras.ops.split(tensor, list(itertools.accumulate(sizes[:-1])))


def concatenate_first_axis(chunks: list[Tensor]) -> Tensor:
    """Concatenate `chunks` along axis 0. A single chunk is returned directly, because PyTorch would copy it."""
    return chunks[0] if len(chunks) == 1 else keras.ops.concatenate(chunks)


def matmul_transpose_a(a: Tensor, b: Tensor) -> Tensor:
    """Return `aᵀ @ b`. With a separate transpose operation, TensorFlow would copy the gradient."""
    return tf.matmul(a, b, transpose_a=True) if ON_TENSORFLOW else keras.ops.swapaxes(a, -1, -2) @ b


def has_accelerator() -> bool:
    """Return whether layers run on a GPU or TPU, which may round float32 matmul inputs to 10 mantissa bits or fewer."""
    if ON_TENSORFLOW:
        return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())
    return not keras.distribution.list_devices()[0].startswith("cpu")


def is_xla_compiling() -> bool:
    """Return whether XLA compiles the operations being traced. TensorFlow has no public API for this."""
    return bool(tf.__internal__.get_enclosing_xla_context()) if ON_TENSORFLOW else keras.backend.backend() == "jax"


@contextlib.contextmanager
def use_portable_ops() -> Iterator[None]:
    """Restrict layers to standard operations without control flow, as converters to other runtimes require."""
    token = portable_ops_enabled.set(True)
    try:
        yield
    finally:
        portable_ops_enabled.reset(token)


def should_optimize_for_cpu() -> bool:
    """Return whether to use the CPU-optimized implementations, which branch on the batch size."""
    return not portable_ops_enabled.get() and not has_accelerator()


def pin_to_cpu() -> contextlib.AbstractContextManager[Any]:
    """Return a context whose TensorFlow operations stay on the CPU, even if their graph is loaded on a GPU host."""
    return tf.device("CPU") if ON_TENSORFLOW else contextlib.nullcontext()


def disable_autotune(dataset: Any) -> Any:
    """Return the `tf.data.Dataset` with autotuning disabled.

    With autotuning, the end of each pass can block for a minute until the autotuner's thread wakes.
    """
    if dataset.options().autotune.enabled is False:
        return dataset
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def count_leading(is_used: Tensor) -> Tensor:
    """Return how many columns of the sorted mask `is_used` (batch, n) any example uses, and at least 1.

    Slicing to that count makes later costs proportional to it. XLA requires static shapes, so there it is `n`.
    """
    if is_xla_compiling() or getattr(is_used, "is_meta", False):
        return is_used.shape[1]
    return keras.ops.max(keras.ops.sum(keras.ops.cast(is_used, "int32"), axis=1), initial=1)


def get_accumulation_dtype(dtype: str) -> str:
    """Return the dtype for sums and squares of `dtype` values, which overflow or lose small terms in 16 bits."""
    return "float64" if dtype == "float64" else "float32"


def get_dtype(tensor: Tensor) -> str:
    """Return the dtype of `tensor` as a backend-independent string."""
    return keras.backend.standardize_dtype(tensor.dtype)


def assert_all_valid(result: Tensor, is_valid: Tensor, values: Tensor, message: str) -> Tensor:
    """Return `result` if every element of the 1D mask `is_valid` is true.

    Otherwise raise an error with `message` and the first invalid element of `values`: a `UserError` in eager mode, or
    an assertion failure in a TensorFlow graph. Where no error can be raised, as under XLA, the result is NaN.
    """
    all_valid = keras.ops.all(is_valid)
    if ON_TENSORFLOW:
        is_eager = tf.executing_eagerly()
    else:
        is_eager = "Tracer" not in type(all_valid).__name__ and not getattr(all_valid, "is_meta", False)
    if is_eager and all_valid:
        return result
    # Pad by one element, because a replica's shard of a batch can be empty.
    invalid_index = keras.ops.argmin(keras.ops.pad(keras.ops.cast(is_valid, "int32"), [(0, 1)]))
    invalid_value = keras.ops.take(keras.ops.pad(keras.ops.cast(values, "float32"), [(0, 1)]), invalid_index)
    if is_eager:
        raise UserError(f"{message}; received {float(invalid_value):g}.")
    if ON_TENSORFLOW and not is_xla_compiling():
        tf.raw_ops.Assert(condition=all_valid, data=[tf.constant(f"{message}; received"), invalid_value])
    return result + keras.ops.cast(keras.ops.where(all_valid, 0.0, float("nan")), result.dtype)


def add_bias(feature_maps: Tensor, bias: Tensor) -> Tensor:
    """Return `feature_maps + bias`, using the operation that TensorFlow runs in-place and fuses into a convolution."""
    return tf.nn.bias_add(feature_maps, bias) if ON_TENSORFLOW else feature_maps + bias


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]` for non-negative `indices`. `keras.ops.take` adds operations for negative ones."""
    return tf.gather(values, indices) if ON_TENSORFLOW else keras.ops.take(values, indices, axis=0)


def find_largest(values: Tensor) -> Tensor:
    """Return the int32 argmax over the last axis. `keras.ops.argmax` on floats exports to files that do not run."""
    return keras.ops.cast(keras.ops.top_k(values, 1)[1][..., 0], "int32")
