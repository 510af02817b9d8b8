"""Backpropagation through the votes to the children and the transforms, in one pass for all routing iterations."""

from collections.abc import Sequence

import numpy as np

from keras_capsnet.ops.kernels import memory
from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.jit import jit_kernel
from keras_capsnet.ops.kernels.language import (
    Array,
    IntLike,
    Vector,
    allocate_scratch,
    claim_tasks,
    copy_transposed,
    emit_loop,
    emit_minimum,
    sum_vectors,
)
from keras_capsnet.ops.kernels.matmul import emit_matmul
from keras_capsnet.ops.kernels.routing.layout import (
    RoutingConfig,
    allocate_packed_transforms,
    iterate_transform_vectors,
    pack_transforms,
)
from keras_capsnet.ops.kernels.thread_pool import thread_count

_EXAMPLES_PER_CHUNK = 24  # examples whose vote gradients for one parent are in scratch memory at the same time


def backpropagate_votes(
    config: RoutingConfig, children: np.ndarray, transforms: np.ndarray, *score_arrays: np.ndarray
) -> list[np.ndarray]:
    """Return the gradients of `children` and `transforms`, from the gradients of all scores of the votes.

    `score_arrays` has two consecutive arrays for each score: its gradient (block, batch, parent, lane), which is empty
    if it is all ones, and its coefficients.
    """
    gradients = [memory.allocate_array(*children.shape), memory.allocate_array(*transforms.shape)]
    children_per_group = 32 if config.child_count >= 128 * thread_count.get() else 16
    if not len(children):
        return [gradients[0], np.zeros_like(transforms)]
    arguments = (array if array.size else None for array in score_arrays)
    _backpropagate_votes((config, children_per_group), len(children), children, transforms, *gradients, *arguments)
    return gradients


@jit_kernel
def _backpropagate_votes(
    config_and_group_size: tuple[RoutingConfig, int],
    batch_size: IntLike,
    children: Array,
    transforms: Array,
    child_gradient: Array,
    transform_gradient: Array,
    *score_arrays: Array,
) -> None:
    (config, children_per_group), lane_count = config_and_group_size, get_lane_count()
    (parent_count, parent_dim, child_dim), blocks_per_group = config[:3], children_per_group // lane_count
    children = children.reshape(batch_size, config.block_count, lane_count, child_dim)
    child_gradient = child_gradient.reshape(*children.shape)
    packed_transforms = allocate_packed_transforms(config, blocks_per_group)
    packed_gradient = allocate_packed_transforms(config, blocks_per_group)
    chunk_children = allocate_scratch(_EXAMPLES_PER_CHUNK, child_dim, lane_count)
    chunk_gradient = allocate_scratch(_EXAMPLES_PER_CHUNK, child_dim, lane_count)
    vote_gradients = allocate_scratch(_EXAMPLES_PER_CHUNK, parent_dim, lane_count)  # of one parent
    score_gradients = [
        array and array.reshape(None, batch_size, parent_count, lane_count) for array in score_arrays[::2]
    ]
    score_coefficients = [array.reshape(batch_size, parent_count, config.term_count) for array in score_arrays[1::2]]

    def compute_vote_gradient(block: IntLike, example: IntLike, parent: IntLike, buffer: Array) -> None:
        """Fill `buffer` (D, lane) with the gradient of the votes. With `use_squares`, it holds the votes on entry."""
        weights: Sequence = [array[block, example, parent, 0] if array else 1 for array in score_gradients]
        rows = [array[example, parent] for array in score_coefficients]

        def sum_coefficients(term: int) -> Vector:
            return sum_vectors(row.broadcast_scalar(term) * weight for row, weight in zip(rows, weights, strict=True))

        for k in range(parent_dim):
            gradient = sum_coefficients(k)
            if config.use_squares:
                gradient += buffer[k, 0] * 2 * sum_coefficients(parent_dim + k)
            buffer[k, 0] = gradient

    def backpropagate_parent(
        block: IntLike,
        chunk_start: IntLike,
        example_count: IntLike,
        parent: IntLike,
        matrix: Array,
        matrix_gradient: Array,
    ) -> None:
        if config.use_squares:
            emit_matmul(
                (example_count, child_dim, parent_dim),
                chunk_children.load_vector,
                lambda j, k: matrix.load_vector(k, j),
                vote_gradients.store_vector,
            )
        for i in emit_loop(example_count):
            compute_vote_gradient(block, chunk_start + i, parent, vote_gradients[i])
        emit_matmul(
            (example_count, parent_dim, child_dim),
            vote_gradients.load_vector,
            matrix.load_vector,
            chunk_gradient.store_vector,
            chunk_gradient.load_vector,
        )
        emit_matmul(
            (parent_dim, example_count, child_dim),
            lambda k, i: vote_gradients.load_vector(i, k),
            chunk_children.load_vector,
            matrix_gradient.store_vector,
            matrix_gradient.load_vector,
        )

    for (group,) in claim_tasks(-(-config.block_count // blocks_per_group)):
        first_block = group * blocks_per_group
        block_count = emit_minimum(config.block_count - first_block, blocks_per_group)
        pack_transforms(config, transforms, packed_transforms, first_block, block_count)
        for block in emit_loop(block_count):
            matrices = packed_transforms[block].reshape(parent_count, parent_dim, child_dim, lane_count)
            gradients = packed_gradient[block].reshape(*matrices.shape)
            gradients.fill_zeros(config.transform_row_count * lane_count)
            for chunk_start in emit_loop(0, batch_size, _EXAMPLES_PER_CHUNK):
                example_count = emit_minimum(batch_size - chunk_start, _EXAMPLES_PER_CHUNK)
                chunk_gradient.fill_zeros(_EXAMPLES_PER_CHUNK * child_dim * lane_count)
                for i in emit_loop(example_count):
                    source = children[chunk_start + i, first_block + block]
                    copy_transposed(source, lane_count, child_dim, chunk_children[i])
                for parent in emit_loop(parent_count):
                    backpropagate_parent(
                        first_block + block, chunk_start, example_count, parent, matrices[parent], gradients[parent]
                    )
                for i in emit_loop(example_count):
                    copy_transposed(
                        chunk_gradient[i], child_dim, lane_count, child_gradient[chunk_start + i, first_block + block]
                    )
        vector_pairs = iterate_transform_vectors(config, transform_gradient, packed_gradient, first_block, block_count)
        for destination, packed in vector_pairs:
            destination[0] = packed[0]
