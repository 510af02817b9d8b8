"""Planning for the Toom-Cook (Winograd) convolution: NumPy transform matrices that depend only on shapes.

Along one axis, a direct convolution takes `tile_size × tap_count` multiplications for `tile_size` outputs. Treating the
input and the kernel as polynomials, and evaluating them at `tile_size + tap_count - 1` points, takes one multiplication
per point. The savings multiply across axes.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

# The maximum number of evaluation points in one transform, by grid rank. Rounding error grows quickly with the number
# of points, and compounds across axes.
MAX_POINTS = {1: 10, 2: 10, 3: 7}

# The cost model, fitted to CPU timings. Its unit is one multiply-add of a large matmul.
_COST_PER_COPIED_ELEMENT = 30
_COST_PER_KERNEL_ELEMENT = 70
_COST_PER_CALL = 20e6
_DIRECT_BACKWARD_PENALTY = 1.5  # The gradients of a direct convolution are slower than their FLOP count predicts.
_TYPICAL_BATCH_SIZE = 64
_MIN_SPEEDUP = 1.3
_MAX_KERNEL_ELEMENTS = 2**27


@dataclass(frozen=True, eq=False)
class AxisPlan:
    """The transforms for one grid axis.

    One output tile is `output_transform @ ((kernel_transform @ kernel) * (input_transform @ window))`.
    """

    input_transform: np.ndarray  # (point_count, window_size)
    kernel_transform: np.ndarray  # (point_count, tap_count)
    output_transform: np.ndarray  # (tile_size, point_count)
    output_size: int
    stride: int

    @property
    def point_count(self) -> int:
        return self.input_transform.shape[0]

    @property
    def window_size(self) -> int:
        return self.input_transform.shape[1]

    @property
    def tile_size(self) -> int:
        return self.output_transform.shape[0]

    @property
    def tile_count(self) -> int:
        return math.ceil(self.output_size / self.tile_size)

    @property
    def input_indices(self) -> np.ndarray:
        """The input index of each element of each tile's window, with shape (window_size, tile_count)."""
        return np.arange(self.window_size)[:, None] + np.arange(self.tile_count) * self.tile_size * self.stride


@dataclass(frozen=True, eq=False)
class ConvolutionPlan:
    axes: tuple[AxisPlan, ...]
    min_batch_size: int  # For smaller batches, transforming the kernel costs more than the plan saves.


def _compute_transforms(tile_size: int, tap_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the input, kernel and output transforms for stride 1."""
    point_count = tile_size + tap_count - 1
    # Evenly spaced points (sin : cos) on the projective line keep the interpolation well-conditioned.
    angles = np.pi * np.arange(point_count)[:, None] / point_count

    def build_vandermonde(term_count: int) -> np.ndarray:
        return np.sin(angles) ** np.arange(term_count) * np.cos(angles) ** np.arange(term_count)[::-1]

    return np.linalg.inv(build_vandermonde(point_count)).T, build_vandermonde(tap_count), build_vandermonde(tile_size).T


@functools.lru_cache(1024)
def plan_axis(input_size: int, tap_count: int, stride: int, tile_size: int, max_points: int) -> AxisPlan:
    """Return the plan for one axis, by polyphase decomposition.

    Taps that are `stride` apart form a convolution with stride 1. Each such phase is split into groups of taps that
    need at most `max_points` evaluation points.
    """
    tap_groups = []
    for phase in range(min(stride, tap_count)):
        phase_taps = np.arange(phase, tap_count, stride)
        tap_groups += np.array_split(phase_taps, math.ceil(len(phase_taps) / (max_points - tile_size + 1)))
    output_size = (input_size - tap_count) // stride + 1
    # A single tile uses the whole axis as its window, so the input needs no slicing.
    window_size = input_size if tile_size == output_size else (tile_size - 1) * stride + tap_count
    input_selector, tap_selector = np.eye(window_size), np.eye(tap_count)
    input_blocks, kernel_blocks, output_blocks = [], [], []
    for taps in tap_groups:
        input_transform, kernel_transform, output_transform = _compute_transforms(tile_size, len(taps))
        input_blocks.append(input_transform @ input_selector[taps[0] + stride * np.arange(len(input_transform))])
        kernel_blocks.append(kernel_transform @ tap_selector[taps])
        output_blocks.append(output_transform)
    return AxisPlan(np.vstack(input_blocks), np.vstack(kernel_blocks), np.hstack(output_blocks), output_size, stride)


def _estimate_costs(axes: tuple[AxisPlan, ...], channels: int, filters: int) -> tuple[float, float]:
    """Return the fixed cost per call and the cost per example."""
    point_count = math.prod(axis.point_count for axis in axes)
    tile_count = math.prod(axis.tile_count for axis in axes)
    copy_cost = (len(axes) + 1) * (channels + filters) * _COST_PER_COPIED_ELEMENT
    fixed_cost = _COST_PER_CALL + point_count * channels * filters * _COST_PER_KERNEL_ELEMENT
    return fixed_cost, point_count * tile_count * (channels * filters + copy_cost)


@functools.lru_cache(1024)
def plan_convolution(
    grid: tuple[int, ...], kernel_shape: tuple[int, ...], strides: tuple[int, ...], training: bool
) -> ConvolutionPlan | None:
    """Return the cheapest plan for "valid" padding over `grid`, or `None` if a direct convolution is about as fast."""
    *kernel_size, channels, filters = kernel_shape
    max_points = MAX_POINTS[len(grid)]
    output_grid = [
        (size - tap_count) // stride + 1 for size, tap_count, stride in zip(grid, kernel_size, strides, strict=True)
    ]
    candidates = [
        [
            plan_axis(size, tap_count, stride, tile_size, max_points)
            for tile_size in range(1, min(output_size, max_points - 2) + 1)
        ]
        for size, output_size, tap_count, stride in zip(grid, output_grid, kernel_size, strides, strict=True)
    ]
    best_axes = min(
        itertools.product(*candidates),
        key=lambda axes: np.dot(_estimate_costs(axes, channels, filters), (1, _TYPICAL_BATCH_SIZE)),
    )
    fixed_cost, example_cost = _estimate_costs(best_axes, channels, filters)
    direct_cost = math.prod(output_grid) * math.prod(kernel_shape) * (_DIRECT_BACKWARD_PENALTY if training else 1)
    is_too_large = math.prod(axis.point_count for axis in best_axes) * channels * filters > _MAX_KERNEL_ELEMENTS
    if is_too_large or (fixed_cost / _TYPICAL_BATCH_SIZE + example_cost) * _MIN_SPEEDUP > direct_cost:
        return None
    return ConvolutionPlan(best_axes, min_batch_size=math.ceil(fixed_cost / (direct_cost - example_cost)))
