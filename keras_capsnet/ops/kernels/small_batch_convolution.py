"""Direct convolution of few patches with large weights, which are read once, in memory order.

Each task processes one panel of channels over all taps. The channel and filter counts must be multiples of the panel
width.
"""

import math

import numpy as np

from keras_capsnet.ops.kernels import memory
from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.direct_convolution import DirectConvolution, compute_patch_indices
from keras_capsnet.ops.kernels.jit import jit_kernel
from keras_capsnet.ops.kernels.language import (
    Array,
    IntLike,
    allocate_scratch,
    claim_tasks,
    copy_transposed,
    emit_loop,
)
from keras_capsnet.ops.kernels.matmul import emit_matmul, get_panel_width
from keras_capsnet.ops.kernels.windows import gather_rows, scatter_add_rows

MAX_PATCH_COUNT = 80  # batch size × output positions


def run_forward(
    config: DirectConvolution, inputs: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    """Return the outputs, of shape (batch, *output_grid, filter)."""
    panel_count = config.channel_count // get_panel_width()
    panel_sums = memory.allocate_array(panel_count, len(inputs), *config.output_grid, config.filter_count)
    _convolve_taps(config, len(inputs), inputs, compute_patch_indices(config), weights, panel_sums)
    outputs = panel_sums.sum(axis=0) if bias is None else panel_sums.sum(axis=0) + bias
    return np.maximum(outputs, 0) if config.use_relu else outputs


def run_backward(
    config: DirectConvolution, inputs: np.ndarray, weights: np.ndarray, upstream: np.ndarray
) -> list[np.ndarray]:
    """Return the gradients of `inputs` and `weights`. `upstream` is the gradient before the bias and the ReLU."""
    gradients = [memory.allocate_array(*inputs.shape), memory.allocate_array(*weights.shape)]
    _backpropagate_taps(config, len(inputs), inputs, compute_patch_indices(config), weights, upstream, *gradients)
    return gradients


def _transfer_tap(
    config: DirectConvolution,
    batch_size: IntLike,
    tap: IntLike,
    feature_maps: Array,
    patch_indices: Array,
    buffer: Array,
    scatter: bool = False,
) -> None:
    """Gather a panel of channels at `tap` of every patch into `buffer` or, with `scatter`, add it to `feature_maps`."""
    position_count, tap_count = math.prod(config.output_grid), math.prod(config.kernel_size)
    panel_width = get_panel_width()
    feature_maps = feature_maps.reshape(batch_size, math.prod(config.input_grid), config.channel_count)
    for row in emit_loop(batch_size * position_count):
        example = feature_maps[row // position_count]
        indices = patch_indices.slice_from(row % position_count * tap_count + tap)
        buffer_row = buffer[row].reshape(1, panel_width)
        if scatter:
            scatter_add_rows(buffer_row, indices, 1, panel_width, example)
        else:
            gather_rows(example, indices, 1, panel_width, buffer_row)


def _slice_channel_panel(config: DirectConvolution, weights: Array, panel: IntLike) -> Array:
    """Return a view (tap, channel, filter) of `weights` that starts at the first channel of `panel`."""
    start = panel * get_panel_width() * config.filter_count
    return weights.slice_from(start).reshape(None, config.channel_count, config.filter_count)


@jit_kernel
def _convolve_taps(
    config: DirectConvolution,
    batch_size: IntLike,
    inputs: Array,
    patch_indices: Array,
    weights: Array,
    panel_sums: Array,
) -> None:
    panel_width, filter_count = get_panel_width(), config.filter_count
    patch_count, buffer = batch_size * math.prod(config.output_grid), allocate_scratch(MAX_PATCH_COUNT, panel_width)
    accumulators = allocate_scratch(filter_count // panel_width, MAX_PATCH_COUNT, panel_width)

    def multiply_panel(panel_weights: Array, tap: IntLike, filter_panel: IntLike) -> None:
        for offset in emit_loop(0, panel_width**2, 16):
            panel_weights.prefetch_line(tap + 1, 0, filter_panel * panel_width**2 + offset)
        block = panel_weights.slice_from(tap, 0, filter_panel * panel_width).reshape(None, filter_count)
        emit_matmul(
            (patch_count, panel_width, 2),
            buffer.broadcast_scalar,
            block.load_vector,
            accumulators[filter_panel].store_vector,
            accumulators[filter_panel].load_vector,
        )

    for (panel,) in claim_tasks(config.channel_count // panel_width):
        accumulators.fill_zeros(math.prod(accumulators.shape))
        for tap in emit_loop(math.prod(config.kernel_size)):
            _transfer_tap(config, batch_size, tap, inputs.slice_from(panel * panel_width), patch_indices, buffer)
            for filter_panel in emit_loop(filter_count // panel_width):
                multiply_panel(_slice_channel_panel(config, weights, panel), tap, filter_panel)
        for row in emit_loop(patch_count):
            for column in emit_loop(0, filter_count, get_lane_count()):
                value = accumulators[column // panel_width, row, column % panel_width]
                panel_sums.reshape(None, patch_count, filter_count)[panel, row, column] = value


@jit_kernel
def _backpropagate_taps(
    config: DirectConvolution,
    batch_size: IntLike,
    inputs: Array,
    patch_indices: Array,
    weights: Array,
    upstream: Array,
    input_gradient: Array,
    weight_gradient: Array,
) -> None:
    lane_count, panel_width, filter_count = get_lane_count(), get_panel_width(), config.filter_count
    patch_count, buffer = batch_size * math.prod(config.output_grid), allocate_scratch(MAX_PATCH_COUNT, panel_width)
    transposed_weights = allocate_scratch(filter_count, panel_width)
    local_upstream = allocate_scratch(MAX_PATCH_COUNT, filter_count + 16)
    for (panel,) in claim_tasks(config.channel_count // panel_width):
        panel_weights = _slice_channel_panel(config, weights, panel)
        panel_gradient = _slice_channel_panel(config, weight_gradient, panel)
        for row in emit_loop(patch_count):
            for column in emit_loop(0, filter_count, lane_count):
                local_upstream[row, column] = upstream.reshape(patch_count, filter_count)[row, column]
        for position in emit_loop(batch_size * math.prod(config.input_grid)):
            input_gradient.slice_from(position * config.channel_count + panel * panel_width).fill_zeros(panel_width)
        for tap in emit_loop(math.prod(config.kernel_size)):
            _transfer_tap(config, batch_size, tap, inputs.slice_from(panel * panel_width), patch_indices, buffer)
            emit_matmul(
                (panel_width, patch_count, filter_count // lane_count),
                lambda channel, row: buffer.broadcast_scalar(row, channel),
                local_upstream.load_vector,
                panel_gradient[tap].store_vector,
            )
            copy_transposed(panel_weights[tap], panel_width, filter_count, transposed_weights)
            emit_matmul(
                (patch_count, filter_count, 2),
                local_upstream.broadcast_scalar,
                transposed_weights.load_vector,
                buffer.store_vector,
            )
            destination = input_gradient.slice_from(panel * panel_width)
            _transfer_tap(config, batch_size, tap, destination, patch_indices, buffer, scatter=True)
