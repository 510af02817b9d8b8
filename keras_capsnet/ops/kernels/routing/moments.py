"""One routing iteration as a single pass over the votes, forward and backward."""

import numpy as np

from keras_capsnet.ops.kernels import memory
from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.jit import jit_kernel
from keras_capsnet.ops.kernels.language import (
    Array,
    IntLike,
    Variable,
    allocate_scratch,
    claim_tasks,
    copy_transposed,
    emit_chunked_loop,
    emit_loop,
    emit_minimum,
    make_constant,
    sum_lanes,
)
from keras_capsnet.ops.kernels.matmul import emit_matmul
from keras_capsnet.ops.kernels.routing.layout import RoutingConfig, allocate_packed_transforms, pack_transforms
from keras_capsnet.ops.kernels.routing.scores import accumulate_moments, compute_couplings, compute_score
from keras_capsnet.ops.kernels.thread_pool import thread_count

_CHILDREN_PER_GROUP = 64  # a task packs the transforms of one group
_EXAMPLES_PER_CHUNK = 8  # examples whose votes are in scratch memory at the same time


def compute_moments(
    config: RoutingConfig,
    children: np.ndarray,
    transforms: np.ndarray,
    logit_coefficients: np.ndarray,
    activations: np.ndarray,
) -> np.ndarray:
    """Return the moments under the weights softmax(scores of `logit_coefficients`) × `activations` (batch, child).

    An empty `logit_coefficients` or `activations` contributes a factor of 1.
    """
    return _run_pass(config, children, transforms, logit_coefficients, activations, None, None, None, None)


def compute_moment_gradients(
    config: RoutingConfig,
    children: np.ndarray,
    transforms: np.ndarray,
    logit_coefficients: np.ndarray,
    activations: np.ndarray,
    upstream: np.ndarray,
) -> list[np.ndarray]:
    """Return the gradients of `logit_coefficients` and `activations`, then each child's weights and logit gradients.

    The last two are score gradients for `backpropagate_votes`, with `upstream` and `logit_coefficients` respectively
    as their coefficients.
    """
    shape = config.block_count, len(children), config.parent_count, get_lane_count()
    weights, logit_gradient = memory.allocate_array(*shape), memory.allocate_array(*shape)
    outputs = [memory.allocate_array(*activations.shape), weights, logit_gradient]
    return [_run_pass(config, children, transforms, logit_coefficients, activations, upstream, *outputs), *outputs]


def _count_groups(config: RoutingConfig) -> int:
    return -(-config.child_count // _CHILDREN_PER_GROUP)


def _run_pass(
    config: RoutingConfig, children: np.ndarray, transforms: np.ndarray, *optional_arrays: np.ndarray | None
) -> np.ndarray:
    """Run one kernel over the votes and sum its groups. `optional_arrays` ends the arguments of `_route_votes`."""
    batch_size, group_count = len(children), _count_groups(config)
    shard_count = -(-4 * thread_count.get() // group_count)
    shard_size = max(-(-batch_size // (shard_count * _EXAMPLES_PER_CHUNK)), 1) * _EXAMPLES_PER_CHUNK
    group_sums = memory.allocate_array(group_count, batch_size, config.parent_count, config.term_count)
    arguments = [None if array is None or not array.size else array for array in optional_arrays]
    if config.use_squares or any(argument is not None for argument in arguments):
        _route_votes(config, batch_size, shard_size, group_sums, children, transforms, *arguments)
    else:
        _sum_votes(config, batch_size, shard_size, group_sums, children, transforms)
    return group_sums.sum(axis=0)


def _reduce_lanes(lane_sums: Array, row_count: int, destination: Array) -> None:
    """Store the horizontal sum of each row of `lane_sums` (row, lane) in `destination` (row)."""
    lane_sums = lane_sums.reshape(row_count, get_lane_count())
    for row, height in emit_chunked_loop(row_count, get_lane_count()):
        destination[row] = sum_lanes([lane_sums[row + i, 0] for i in range(height)])


@jit_kernel
def _route_votes(
    config: RoutingConfig,
    batch_size: IntLike,
    shard_size: IntLike,
    group_sums: Array,
    children: Array,
    transforms: Array,
    logit_coefficients: Array | None,
    activations: Array | None,
    upstream: Array | None,
    activation_gradient: Array,
    weights: Array,
    logit_gradient: Array,
) -> None:
    """Fill `group_sums` with each group's moments or, with `upstream`, its gradient of `logit_coefficients`."""
    (parent_count, parent_dim, child_dim), term_count, lane_count = config[:3], config.term_count, get_lane_count()
    blocks_per_group, moment_count = _CHILDREN_PER_GROUP // lane_count, parent_count * term_count
    coefficient_shape = batch_size, parent_count, term_count
    activation_shape = batch_size, config.block_count, lane_count
    children = children.reshape(batch_size, config.block_count, lane_count, child_dim)
    group_sums = group_sums.reshape(None, batch_size, moment_count)
    packed_transforms = allocate_packed_transforms(config, blocks_per_group)
    packed_children = allocate_scratch(_EXAMPLES_PER_CHUNK, child_dim, lane_count)
    chunk_votes = allocate_scratch(_EXAMPLES_PER_CHUNK, parent_count, parent_dim, lane_count)
    chunk_sums = allocate_scratch(_EXAMPLES_PER_CHUNK, parent_count, term_count, lane_count)
    couplings, scores = allocate_scratch(parent_count, lane_count), allocate_scratch(parent_count, lane_count)

    def compute_votes(block: IntLike, example_count: IntLike) -> None:
        matrix = packed_transforms[block].reshape(parent_count * parent_dim, child_dim, lane_count)
        emit_matmul(
            (example_count, child_dim, parent_count * parent_dim),
            packed_children.load_vector,
            lambda j, k: matrix.load_vector(k, j),
            chunk_votes.store_vector,
            tile_width=3,
        )

    def route_block(example: IntLike, block: IntLike, votes: Array, lane_sums: Array) -> None:
        coefficients = logit_coefficients and logit_coefficients.reshape(*coefficient_shape)[example]
        normalizer = compute_couplings(config, votes, coefficients, couplings)
        activation = activations.reshape(*activation_shape)[example, block, 0] if activations else 1
        if upstream is None:
            for parent in emit_loop(parent_count):
                accumulate_moments(
                    config, votes[parent], couplings[parent, 0] * (normalizer * activation), lane_sums[parent]
                )
            return
        mean_score, upstream_coefficients = Variable(make_constant(0)), upstream.reshape(*coefficient_shape)
        for parent in emit_loop(parent_count):
            couplings[parent, 0] = coupling = couplings[parent, 0] * normalizer
            scores[parent, 0] = score = compute_score(config, votes[parent], upstream_coefficients[example, parent])
            mean_score.value += coupling * score
        if activations:
            activation_gradient.reshape(*activation_shape)[example, block, 0] = mean_score.value
        block_weights = weights.reshape(None, batch_size, parent_count, lane_count)[block, example]
        block_gradient = logit_gradient.reshape(None, batch_size, parent_count, lane_count)[block, example]
        for parent in emit_loop(parent_count):
            block_weights[parent, 0] = weight = couplings[parent, 0] * activation
            if logit_coefficients:
                block_gradient[parent, 0] = gradient = weight * (scores[parent, 0] - mean_score.value)
                accumulate_moments(config, votes[parent], gradient, lane_sums[parent])

    for group, shard in claim_tasks(_count_groups(config), (batch_size + shard_size - 1) // shard_size):
        first_block, shard_stop = group * blocks_per_group, emit_minimum((shard + 1) * shard_size, batch_size)
        block_count = emit_minimum(config.block_count - first_block, blocks_per_group)
        pack_transforms(config, transforms, packed_transforms, first_block, block_count)
        for chunk_start in emit_loop(shard * shard_size, shard_stop, _EXAMPLES_PER_CHUNK):
            example_count = emit_minimum(shard_stop - chunk_start, _EXAMPLES_PER_CHUNK)
            for row in emit_loop(example_count * parent_count * term_count):
                chunk_sums.reshape(None, lane_count)[row, 0] = make_constant(0)
            for block in emit_loop(block_count):
                for i in emit_loop(example_count):
                    source = children[chunk_start + i, first_block + block]
                    copy_transposed(source, lane_count, child_dim, packed_children[i])
                    for offset in emit_loop(0, lane_count * child_dim, 16):
                        children.prefetch_line(chunk_start + i + _EXAMPLES_PER_CHUNK, first_block + block, 0, offset)
                compute_votes(block, example_count)
                for i in emit_loop(example_count):
                    route_block(chunk_start + i, first_block + block, chunk_votes[i], chunk_sums[i])
            for i in emit_loop(example_count):
                _reduce_lanes(chunk_sums[i], moment_count, group_sums[group, chunk_start + i])


@jit_kernel
def _sum_votes(
    config: RoutingConfig,
    batch_size: IntLike,
    shard_size: IntLike,
    group_sums: Array,
    children: Array,
    transforms: Array,
) -> None:
    """Compute `_route_votes` for weights that are all 1, which reduces to a single matrix product."""
    row_count, child_dim, lane_count = config.parent_count * config.parent_dim, config.child_dim, get_lane_count()
    blocks_per_group = _CHILDREN_PER_GROUP // lane_count
    children = children.reshape(batch_size, config.block_count, lane_count, child_dim)
    transforms = transforms.reshape(row_count, child_dim, config.block_count, lane_count)
    group_sums = group_sums.reshape(None, batch_size, row_count)
    packed_transforms = allocate_scratch(row_count, blocks_per_group * child_dim + 2, lane_count)
    packed_children = allocate_scratch(_EXAMPLES_PER_CHUNK, blocks_per_group * child_dim + 2, lane_count)
    chunk_sums = allocate_scratch(_EXAMPLES_PER_CHUNK, row_count + 2, lane_count)
    for group, shard in claim_tasks(_count_groups(config), (batch_size + shard_size - 1) // shard_size):
        first_block, shard_stop = group * blocks_per_group, emit_minimum((shard + 1) * shard_size, batch_size)
        block_count = emit_minimum(config.block_count - first_block, blocks_per_group)
        for row in emit_loop(row_count):
            for j in emit_loop(child_dim):
                for block in emit_loop(block_count):
                    transforms.prefetch_line(row + 2, j, first_block + block, 0)
                    packed_transforms[row, block * child_dim + j, 0] = transforms[row, j, first_block + block, 0]
        for chunk_start in emit_loop(shard * shard_size, shard_stop, _EXAMPLES_PER_CHUNK):
            example_count = emit_minimum(shard_stop - chunk_start, _EXAMPLES_PER_CHUNK)
            for i in emit_loop(example_count):
                for block in emit_loop(block_count):
                    destination = packed_children.slice_from(i, block * child_dim).reshape(child_dim, lane_count)
                    copy_transposed(children[chunk_start + i, first_block + block], lane_count, child_dim, destination)
            emit_matmul(
                (example_count, block_count * child_dim, row_count),
                packed_children.load_vector,
                lambda t, k: packed_transforms.load_vector(k, t),
                chunk_sums.store_vector,
                tile_width=3,
            )
            for i in emit_loop(example_count):
                _reduce_lanes(chunk_sums[i], row_count, group_sums[group, chunk_start + i])
