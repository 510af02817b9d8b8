"""A reference implementation of 1D, 2D and 3D convolution, in NumPy."""

import itertools

import numpy as np


def extract_windows(values, kernel_size, strides, padding):
    """Return the sliding windows (batch, *output_grid, tap, ...) of `values` (batch, *grid, ...)."""
    rank = len(kernel_size)
    if padding == "same":
        totals = [
            max((-(-size // stride) - 1) * stride + tap_count - size, 0)
            for size, tap_count, stride in zip(values.shape[1 : rank + 1], kernel_size, strides, strict=True)
        ]
        paddings = [(total // 2, total - total // 2) for total in totals]
        values = np.pad(values, [(0, 0), *paddings, *[(0, 0)] * (values.ndim - rank - 1)])
    starts = [
        range(0, size - tap_count + 1, stride)
        for size, tap_count, stride in zip(values.shape[1:], kernel_size, strides, strict=False)
    ]
    windows = [
        values[:, *map(slice, start, np.add(start, kernel_size), strict=True)] for start in itertools.product(*starts)
    ]
    return np.stack(windows, axis=1).reshape(len(values), *map(len, starts), -1, *values.shape[rank + 1 :])


def convolve(features, kernel, strides, padding):
    windows = extract_windows(features, kernel.shape[:-2], strides, padding)
    return np.tensordot(windows, kernel.reshape(-1, *kernel.shape[-2:]), 2)
