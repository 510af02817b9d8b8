"""Training-mode batch normalization, fused with an optional ReLU.

The kernels view their inputs as (row, channel). `coefficients` (3, channel) holds the mean, the scale divided by the
standard deviation, and the bias.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_capsnet.ops.kernels import memory
from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.jit import jit_kernel
from keras_capsnet.ops.kernels.language import (
    Array,
    IntLike,
    Variable,
    Vector,
    claim_tasks,
    emit_loop,
    emit_maximum,
    emit_minimum,
    make_constant,
    select_if_greater,
)

_VALUES_PER_BLOCK = 2**15


class BatchNormalization(NamedTuple):
    """The static configuration of a batch normalization.

    `channel_count`, the length of a row, must be a multiple of the lane count. A row may hold several positions of
    fewer channels, whose statistics are then pooled.
    """

    channel_count: int
    use_relu: bool
    epsilon: float

    @property
    def rows_per_block(self) -> int:
        """The number of rows in one task, chosen to fit in cache."""
        return max(_VALUES_PER_BLOCK // self.channel_count, 1)

    def count_blocks(self, row_count: IntLike) -> IntLike:
        return (row_count + self.rows_per_block - 1) // self.rows_per_block

    def _tile_rows(self, *rows: np.ndarray) -> np.ndarray:
        return np.tile(np.array(rows, "float32"), self.channel_count // len(rows[0]))

    def run_forward(self, inputs: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
        """Return the normalized outputs, and the mean and variance of each channel."""
        row_count, block_size = inputs.size // self.channel_count, self.rows_per_block
        block_sizes = np.minimum(row_count - np.arange(0, row_count, block_size), block_size).astype("float32")
        statistics = memory.allocate_array(2, len(block_sizes), self.channel_count)
        _compute_block_statistics(self, row_count, inputs, 1 / block_sizes, statistics)
        block_means, square_sums = statistics.astype("float64").reshape(2, -1, len(scale))
        block_sizes, value_count = (
            np.repeat(block_sizes, self.channel_count // len(scale)),
            max(inputs.size // len(scale), 1),
        )
        mean = block_sizes @ block_means / value_count
        variance = (square_sums.sum(axis=0) + block_sizes @ np.square(block_means - mean)) / value_count
        coefficients = self._tile_rows(mean, scale / np.sqrt(variance + self.epsilon), bias)
        outputs = memory.allocate_array(*inputs.shape)
        _normalize_rows(self, row_count, inputs, coefficients, outputs)
        return [outputs, mean.astype("float32"), variance.astype("float32")]

    def run_backward(
        self,
        inputs: np.ndarray,
        scale: np.ndarray,
        bias: np.ndarray,
        mean: np.ndarray,
        variance: np.ndarray,
        upstream: np.ndarray,
    ) -> list[np.ndarray]:
        """Return the gradients of `inputs`, `scale` and `bias`."""
        row_count, inverse_std = inputs.size // self.channel_count, 1 / np.sqrt(variance + np.float32(self.epsilon))
        coefficients = self._tile_rows(mean, scale * inverse_std, bias)
        block_sums = memory.allocate_array(2, self.count_blocks(row_count), self.channel_count)
        _sum_block_gradients(self, row_count, inputs, coefficients, upstream, block_sums)
        bias_gradient, product_sum = block_sums.reshape(2, -1, len(scale)).sum(axis=1)
        corrections = self._tile_rows(bias_gradient, product_sum * inverse_std**2) / max(inputs.size // len(scale), 1)
        input_gradient = memory.allocate_array(*inputs.shape)
        _backpropagate_rows(self, row_count, inputs, coefficients, upstream, corrections, input_gradient)
        return [input_gradient, product_sum * inverse_std, bias_gradient]


def _claim_blocks(config: BatchNormalization, row_count: IntLike) -> Iterator[tuple[IntLike, IntLike, IntLike]]:
    """Yield the index of each block and its row range, as `(block, start, stop)`."""
    for (block,) in claim_tasks(config.count_blocks(row_count)):
        yield block, block * config.rows_per_block, emit_minimum((block + 1) * config.rows_per_block, row_count)


def _normalize_vector(
    config: BatchNormalization, inputs: Array, coefficients: Array, row: IntLike, column: IntLike
) -> tuple[Vector, Vector]:
    """Return `inputs[row, column]` centered, and normalized."""
    inputs, coefficients = inputs.reshape(None, config.channel_count), coefficients.reshape(3, config.channel_count)
    centered = inputs[row, column] - coefficients[0, column]
    return centered, centered * coefficients[1, column] + coefficients[2, column]


def _load_gradient(
    config: BatchNormalization, upstream: Array, pre_activation: Vector, row: IntLike, column: IntLike
) -> Vector:
    """Return `upstream[row, column]`, backpropagated through the ReLU if there is one."""
    gradient, zero = upstream.reshape(None, config.channel_count)[row, column], make_constant(0)
    return select_if_greater(pre_activation, zero, gradient, zero) if config.use_relu else gradient


@jit_kernel
def _compute_block_statistics(
    config: BatchNormalization, row_count: IntLike, inputs: Array, inverse_block_sizes: Array, statistics: Array
) -> None:
    """Fill `statistics` (2, block, channel) with each block's mean and sum of squared deviations from that mean."""
    inputs = inputs.reshape(row_count, config.channel_count)
    statistics = statistics.reshape(2, config.count_blocks(row_count), config.channel_count)
    for block, start, stop in _claim_blocks(config, row_count):
        for column in emit_loop(0, config.channel_count, get_lane_count()):
            value_sum, square_sum = Variable(make_constant(0)), Variable(make_constant(0))
            for row in emit_loop(start, stop):
                value_sum.value += inputs[row, column]
            statistics[0, block, column] = mean = value_sum.value * inverse_block_sizes.broadcast_scalar(block)
            for row in emit_loop(start, stop):
                centered = inputs[row, column] - mean
                square_sum.value += centered * centered
            statistics[1, block, column] = square_sum.value


@jit_kernel
def _normalize_rows(
    config: BatchNormalization, row_count: IntLike, inputs: Array, coefficients: Array, outputs: Array
) -> None:
    outputs = outputs.reshape(row_count, config.channel_count)
    for _, start, stop in _claim_blocks(config, row_count):
        for row in emit_loop(start, stop):
            for column in emit_loop(0, config.channel_count, get_lane_count()):
                value = _normalize_vector(config, inputs, coefficients, row, column)[1]
                outputs[row, column] = emit_maximum(value, make_constant(0)) if config.use_relu else value


@jit_kernel
def _sum_block_gradients(
    config: BatchNormalization,
    row_count: IntLike,
    inputs: Array,
    coefficients: Array,
    upstream: Array,
    block_sums: Array,
) -> None:
    """Fill `block_sums` (2, block, channel) with the sums of the gradient and of gradient × centered input."""
    block_sums = block_sums.reshape(2, config.count_blocks(row_count), config.channel_count)
    for block, start, stop in _claim_blocks(config, row_count):
        for column in emit_loop(0, config.channel_count, get_lane_count()):
            gradient_sum, product_sum = Variable(make_constant(0)), Variable(make_constant(0))
            for row in emit_loop(start, stop):
                centered, pre_activation = _normalize_vector(config, inputs, coefficients, row, column)
                gradient = _load_gradient(config, upstream, pre_activation, row, column)
                gradient_sum.value += gradient
                product_sum.value += gradient * centered
            block_sums[0, block, column], block_sums[1, block, column] = gradient_sum.value, product_sum.value


@jit_kernel
def _backpropagate_rows(
    config: BatchNormalization,
    row_count: IntLike,
    inputs: Array,
    coefficients: Array,
    upstream: Array,
    corrections: Array,
    input_gradient: Array,
) -> None:
    """Fill `input_gradient`. `corrections` (2, channel) holds the terms due to the batch mean and variance."""
    corrections = corrections.reshape(2, config.channel_count)
    input_gradient = input_gradient.reshape(row_count, config.channel_count)
    for _, start, stop in _claim_blocks(config, row_count):
        for row in emit_loop(start, stop):
            for column in emit_loop(0, config.channel_count, get_lane_count()):
                centered, pre_activation = _normalize_vector(config, inputs, coefficients, row, column)
                gradient = _load_gradient(config, upstream, pre_activation, row, column)
                gradient = gradient - corrections[0, column] - centered * corrections[1, column]
                input_gradient[row, column] = gradient * coefficients.reshape(3, config.channel_count)[1, column]
