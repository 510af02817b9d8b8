"""A memory pool for the kernels' output arrays. Mapping new pages takes as long as filling them."""

import math
import threading
import time
import weakref

import numpy as np

_ALIGNMENT = 64  # bytes: a cache line, and the alignment at which TensorFlow takes an array without copying it
_MIN_POOLED_BYTES = 2**16
_MAX_IDLE_SECONDS = 10
_free_blocks: list[tuple[np.ndarray, float]] = []  # (block, time of release), oldest first
_lock = threading.Lock()


def allocate_array(*shape: int) -> np.ndarray:
    """Return an aligned, uninitialized float32 array."""
    byte_count = 4 * math.prod(shape) + _ALIGNMENT
    block = np.empty(byte_count, "uint8") if byte_count < _MIN_POOLED_BYTES else _acquire_block(byte_count)
    array = np.frombuffer(block.data, "float32", math.prod(shape), -block.ctypes.data % _ALIGNMENT)
    if byte_count >= _MIN_POOLED_BYTES:  # every view of `array` keeps it alive, so the finalizer runs after the last
        weakref.finalize(array, lambda: _free_blocks.append((block, time.monotonic()))).atexit = False
    return array.reshape(shape)


def _acquire_block(byte_count: int) -> np.ndarray:
    """Return the smallest free block that fits, or a new one. Ties go to the most recent, which may be in cache."""
    with _lock:
        candidates = [
            (len(block), -index)
            for index, (block, _) in enumerate(_free_blocks)
            if byte_count <= len(block) <= 2 * byte_count
        ]
        if candidates:
            return _free_blocks.pop(-min(candidates)[1])[0]
        while _free_blocks and _free_blocks[0][1] < time.monotonic() - _MAX_IDLE_SECONDS:
            del _free_blocks[0]
    return np.empty(byte_count, "uint8")
