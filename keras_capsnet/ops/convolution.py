"""1D, 2D and 3D convolution that selects the fastest algorithm for its input and kernel shapes."""

import math
from collections.abc import Callable, Sequence

from keras import ops

from keras_capsnet.ops import toom_cook
from keras_capsnet.ops.backend import (
    Tensor,
    branch_on_batch_size,
    get_accumulation_dtype,
    get_dtype,
    has_accelerator,
    is_xla_compiling,
    pin_to_cpu,
    should_optimize_for_cpu,
)
from keras_capsnet.ops.sliding_windows import (
    Paddings,
    compute_padding,
    compute_window_indices,
    gather_positions,
    pad_grid,
)
from keras_capsnet.ops.toom_cook_convolution import convolve_toom_cook, should_slice_kernel

_WIDE_LAYER_MAX_CHANNELS, _WIDE_LAYER_MIN_FILTERS = 4, 128
_ROW_FOLDING_MIN_KERNEL_WIDTH, _ROW_FOLDING_MIN_CHANNELS = 9, 256
_KERNEL_BOUND_MAX_OUTPUTS, _KERNEL_BOUND_MIN_KERNEL_ELEMENTS = 64, 2**20

Epilogue = Callable[[Tensor], Tensor]


def _identity(outputs: Tensor) -> Tensor:
    return outputs


def convolve(
    features: Tensor,
    kernel: Tensor,
    strides: tuple[int, ...],
    padding: str = "valid",
    training: bool = False,
    epilogue: Epilogue = _identity,
) -> Tensor:
    """Compute `epilogue(keras.ops.conv(features, kernel, strides, padding))` with the fastest algorithm.

    The algorithm is direct, im2col or Toom-Cook (Winograd) convolution, depending on the shapes, dtype and device.

    Args:
        features: Input of shape `(batch, *grid, channels)`, with 1, 2 or 3 grid (spatial) axes.
        kernel: Weights of shape `(*kernel_size, channels, filters)`.
        strides: The stride along each grid axis.
        padding: `"valid"` (default) or `"same"`.
        training: Whether gradients will be computed. This affects the choice of algorithm, but not the result.
            Defaults to `False`.
        epilogue: A function that is applied identically at every output position, such as a bias and an activation.
            Defaults to the identity.

    Returns:
        A tensor of shape `(batch, *output_grid, filters)`.
    """

    def convolve_direct(features: Tensor) -> Tensor:
        return ops.conv(features, kernel, strides, padding, data_format="channels_last")

    grid, dtype = tuple(features.shape[1:-1]), get_dtype(features)
    if not all(isinstance(size, int) for size in grid):
        return epilogue(convolve_direct(features))
    paddings = compute_padding(grid, kernel.shape[:-2], strides, padding)
    if _is_large_strided_kernel(kernel.shape, strides) and is_xla_compiling() and has_accelerator():
        return epilogue(_convolve_folded_rows(features, kernel, strides, paddings))
    # The Toom-Cook transforms amplify rounding error, so every multiplication must be in full precision.
    if not should_optimize_for_cpu() or dtype != get_accumulation_dtype(dtype):
        return epilogue(convolve_direct(features))
    if _is_wide_first_layer(kernel.shape):
        # Such a layer has the largest output. Its final transpose is the inverse of the one that starts the next
        # layer's Toom-Cook convolution, so the graph optimizer removes both.
        outputs = _convolve_im2col(_transpose_to_grid_first(features), kernel, strides, paddings, epilogue)
        return _transpose_to_batch_first(outputs)
    padded_grid = tuple(size + sum(axis_padding) for size, axis_padding in zip(grid, paddings, strict=True))
    plan = toom_cook.plan_convolution(padded_grid, tuple(kernel.shape), tuple(strides), training)
    use_im2col = not training and _is_kernel_bound(padded_grid, kernel.shape, strides)
    if plan is None and not use_im2col:
        return epilogue(convolve_direct(features))
    batch_size, features = ops.shape(features)[0], _transpose_to_grid_first(features)

    def convolve_small_batch() -> Tensor:
        if use_im2col:
            return _transpose_to_batch_first(_convolve_im2col(features, kernel, strides, paddings))
        return convolve_direct(_transpose_to_batch_first(features))

    if plan is None:
        return epilogue(convolve_small_batch())

    def convolve_large_batch() -> Tensor:
        with pin_to_cpu():
            return convolve_toom_cook(features, kernel, plan.axes, [before for before, _ in paddings])

    if training and not should_slice_kernel(plan.axes, kernel) and not isinstance(batch_size, int):
        # With a small kernel, tracing the gradient of a conditional takes longer than it saves on small batches.
        return epilogue(convolve_large_batch())
    kernel = ops.copy(kernel)  # Read a variable once, outside the branches.
    return epilogue(branch_on_batch_size(batch_size, plan.min_batch_size, convolve_large_batch, convolve_small_batch))


def _is_wide_first_layer(kernel_shape: Sequence[int]) -> bool:
    *kernel_size, channels, filters = kernel_shape
    patch_size = math.prod(kernel_size) * channels
    return channels <= _WIDE_LAYER_MAX_CHANNELS and filters >= max(_WIDE_LAYER_MIN_FILTERS, patch_size)


def _is_kernel_bound(grid: Sequence[int], kernel_shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether reading the kernel dominates the cost. The single matmul of im2col reads it only once."""
    output_count = math.prod(
        (size - tap_count) // stride + 1
        for size, tap_count, stride in zip(grid, kernel_shape[:-2], strides, strict=True)
    )
    return output_count <= _KERNEL_BOUND_MAX_OUTPUTS and math.prod(kernel_shape) >= _KERNEL_BOUND_MIN_KERNEL_ELEMENTS


def _is_large_strided_kernel(kernel_shape: Sequence[int], strides: Sequence[int]) -> bool:
    *kernel_size, channels, _ = kernel_shape
    return (
        len(kernel_size) == 2
        and min(strides) > 1
        and kernel_size[1] >= _ROW_FOLDING_MIN_KERNEL_WIDTH
        and channels >= _ROW_FOLDING_MIN_CHANNELS
    )


def _convolve_folded_rows(features: Tensor, kernel: Tensor, strides: Sequence[int], paddings: Paddings) -> Tensor:
    """Convolve images after folding each row of a window into the channel axis, which leaves one strided axis.

    On a GPU, XLA is several times slower for a large kernel that is strided along both axes.
    """
    features = ops.pad(features, [(0, 0), *paddings, (0, 0)])
    (height, width), (kernel_height, kernel_width, channels, filters) = features.shape[1:3], kernel.shape
    starts = range(0, width - kernel_width + 1, strides[1])
    windows = ops.stack([features[:, :, start : start + kernel_width] for start in starts], axis=2)
    windows = ops.reshape(windows, (-1, height, len(starts), kernel_width * channels))
    kernel = ops.reshape(kernel, (kernel_height, 1, -1, filters))
    return ops.conv(windows, kernel, (strides[0], 1), data_format="channels_last")


def _convolve_im2col(
    features: Tensor, kernel: Tensor, strides: Sequence[int], paddings: Paddings, epilogue: Epilogue = _identity
) -> Tensor:
    """Convolve `features` (*grid, batch, channel) as one matmul of its patches with `kernel`, fused with `epilogue`."""
    *kernel_size, channels, filters = kernel.shape
    features = pad_grid(features, paddings)
    indices = compute_window_indices(features.shape[:-2], kernel_size, strides)
    output_grid, tap_count = indices.shape[:-1], math.prod(kernel_size)
    patches = ops.reshape(gather_positions(features, indices), (math.prod(output_grid), tap_count, -1, channels))
    patches = ops.reshape(ops.transpose(patches, (0, 2, 1, 3)), (-1, tap_count * channels))
    outputs = patches @ ops.reshape(kernel, (tap_count * channels, filters))
    return ops.reshape(epilogue(outputs), (*output_grid, -1, filters))


def _transpose_to_grid_first(features: Tensor) -> Tensor:
    """Transpose (batch, *grid, channel) to (*grid, batch, channel)."""
    return ops.transpose(features, (*range(1, len(features.shape) - 1), 0, len(features.shape) - 1))


def _transpose_to_batch_first(features: Tensor) -> Tensor:
    """Transpose (*grid, batch, channel) to (batch, *grid, channel)."""
    return ops.transpose(features, (len(features.shape) - 2, *range(len(features.shape) - 2), len(features.shape) - 1))
