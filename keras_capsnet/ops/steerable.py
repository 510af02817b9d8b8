"""Steerable kernels and transforms that are equivariant to the rotation group C8.

Each feature has eight orientations, and rotating the image counterclockwise by 45° shifts it cyclically by one. Two
kinds of weights commute with that action: a kernel that is rotated to its output's orientation, and a transform that is
circulant over the orientations.
"""

import functools
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Tensor, get_dtype

NUM_ORIENTATIONS = 8
ORIENTATION_ANGLES = 2 * np.pi * np.arange(NUM_ORIENTATIONS) / NUM_ORIENTATIONS
# Element [i, j] is (i - j) mod NUM_ORIENTATIONS.
RELATIVE_ORIENTATIONS = (np.arange(NUM_ORIENTATIONS)[:, None] - np.arange(NUM_ORIENTATIONS)) % NUM_ORIENTATIONS

# For each kernel size, the (radius, maximum angular frequency) of each Gaussian ring in the basis.
_RINGS = {1: ((0, 0),), 3: ((0, 0), (1.15, 3)), 5: ((0, 0), (1, 2), (2, 3)), 7: ((0, 0), (1, 2), (2, 3), (3, 3))}
KERNEL_SIZES = tuple(_RINGS)


@functools.cache
def build_basis(kernel_size: int) -> np.ndarray:
    """Return the basis filters (orientation, basis, y, x): Gaussian rings multiplied by angular harmonics."""
    offsets = np.arange(kernel_size) - kernel_size // 2
    points, basis_filters = offsets - 1j * offsets[:, None], []
    for radius, max_frequency in _RINGS[kernel_size]:
        ring = np.exp(-((abs(points) - radius) ** 2) / (2 * (0.55 if radius else 0.45) ** 2))
        for frequency in range(max_frequency + 1):
            harmonic = ring * np.exp(1j * frequency * (np.angle(points) - ORIENTATION_ANGLES[:, None, None]))
            if frequency:
                basis_filters += [harmonic.real * (points != 0), harmonic.imag * (points != 0)]
            else:
                basis_filters.append(harmonic.real)
    basis = np.stack(basis_filters, axis=1)
    return basis / np.sqrt((basis**2).sum(axis=(2, 3)).mean(axis=0))[:, None, None]


def _antialias_basis(basis: np.ndarray, grid: Sequence[int]) -> np.ndarray:
    """Low-pass filter `basis` for stride 2.

    An axis of even size gets a kernel of even size, so that its output positions are also symmetric about the center.
    An unknown size is taken to be even.
    """
    for axis, size in enumerate(grid, start=2):
        lowpass_filter = (1 / 8, 3 / 4, 1 / 8) if (size or 0) % 2 else (1 / 2, 1 / 2)
        basis = np.apply_along_axis(np.convolve, axis, basis, lowpass_filter)
    return basis


def expand_kernel(weights: Tensor, kernel_size: int, stride: int, grid: Sequence[int]) -> Tensor:
    """Expand the basis coefficients `weights` (input orientation, basis, channel, filter) into a convolution kernel.

    The kernel has shape (y, x, input orientation × channel, output orientation, filter). If the input is an image, it
    has a single input orientation.
    """
    input_orientations, basis_size, channels, filters = weights.shape
    basis = _antialias_basis(build_basis(kernel_size), grid) if stride > 1 else build_basis(kernel_size)
    spatial_shape = basis.shape[2:]
    basis = ops.convert_to_tensor(basis.reshape(NUM_ORIENTATIONS, basis_size, -1).swapaxes(1, 2), get_dtype(weights))
    indices = (RELATIVE_ORIENTATIONS[:input_orientations] % input_orientations).T  # (output, input orientation)
    shifted = ops.take(weights, indices.ravel(), axis=0)
    shifted = ops.transpose(ops.reshape(shifted, (NUM_ORIENTATIONS, input_orientations, basis_size, -1)), (0, 2, 1, 3))
    kernel = basis @ ops.reshape(shifted, (NUM_ORIENTATIONS, basis_size, -1))
    kernel = ops.transpose(ops.reshape(kernel, (NUM_ORIENTATIONS, -1, filters)), (1, 0, 2))
    return ops.reshape(kernel, (*spatial_shape, input_orientations * channels, NUM_ORIENTATIONS, filters))


def build_circulant_transforms(weights: Tensor) -> Tensor:
    """Expand `weights` (relative orientation, n, M, m) into n block-circulant matrices (n, 8 × M, 8 × m)."""
    _, matrix_count, row_count, column_count = weights.shape
    blocks = ops.take(weights, RELATIVE_ORIENTATIONS.ravel(), axis=0)
    blocks = ops.reshape(blocks, (NUM_ORIENTATIONS, NUM_ORIENTATIONS, matrix_count, row_count, column_count))
    blocks = ops.transpose(blocks, (2, 0, 3, 1, 4))
    return ops.reshape(blocks, (matrix_count, NUM_ORIENTATIONS * row_count, NUM_ORIENTATIONS * column_count))


def build_offset_transforms(weights: Tensor) -> Tensor:
    """Expand `weights` (n, 2, m) into matrices (n, 2, 8 × m) that map a capsule to a rotation-equivariant offset.

    The offset is (x, y), with x increasing to the right and y upward.
    """
    cos, sin = (
        ops.convert_to_tensor(function(ORIENTATION_ANGLES)[:, None], get_dtype(weights))
        for function in (np.cos, np.sin)
    )
    radial, tangential = weights[:, :1], weights[:, 1:]
    rotated = ops.stack([cos * radial - sin * tangential, sin * radial + cos * tangential], axis=1)
    return ops.reshape(rotated, (weights.shape[0], 2, -1))


def compute_grid_coordinates(grid: Sequence[int]) -> np.ndarray:
    """Return the coordinates (2, position) of `grid` in cells from its center, with x to the right and y upward."""
    rows, columns = (np.arange(size) - (size - 1) / 2 for size in grid)
    return np.stack(np.broadcast_arrays(columns, -rows[:, None])).reshape(2, -1)
