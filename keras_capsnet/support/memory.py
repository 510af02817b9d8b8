"""Checks of an allocation against the physical memory, and one-line out-of-memory errors."""

import contextlib
from collections.abc import Iterator

import psutil

from keras_capsnet.support.errors import UserError


def get_total_bytes() -> int:
    """Return the size of the machine's physical memory."""
    return psutil.virtual_memory().total


def require_capacity(required_bytes: float, operation: str, remedy: str) -> None:
    """Raise a `UserError` if `required_bytes` exceeds the physical memory.

    Args:
        required_bytes: The estimated size of the allocation.
        operation: What needs the memory, as the subject of the error message.
        remedy: The last sentence of the error message, which says what would work.
    """
    if required_bytes > (total_bytes := get_total_bytes()):
        required, total = f"{required_bytes / 1e9:,.1f} GB", f"{total_bytes / 1e9:.1f} GB"
        raise UserError(f"{operation} would need {required} of memory; this machine has {total}. {remedy}")


@contextlib.contextmanager
def convert_out_of_memory_error(batch_size: int, remedy: str) -> Iterator[None]:
    """Replace a `MemoryError`, or TensorFlow's long `ResourceExhaustedError`, with a one-line `UserError`."""
    import tensorflow as tf

    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        is_gpu_error = tf.config.get_visible_devices("GPU") and not isinstance(error, MemoryError)
        location = " on the GPU" if is_gpu_error else ""
        raise UserError(f"Out of memory with batch_size={batch_size}{location}. {remedy}") from error
