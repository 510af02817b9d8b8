"""Multiplication of a grid of vectors by one compile-time constant matrix along each axis."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.language import IntLike, Vector, allocate_scratch, emit_loop, sum_vectors
from keras_capsnet.ops.kernels.matmul import VectorLoader, VectorWriter

ROW_PADDING = 16  # float32 values after each row, to avoid cache set conflicts between rows
_ZERO_TOLERANCE = 1e-9


def emit_separable_transform(
    matrices: Sequence[np.ndarray], vector_count: int, load_input: VectorLoader, store_output: VectorWriter
) -> None:
    """Apply `matrices[axis]` along each axis of a flattened grid that has `vector_count` vectors at each position."""
    lane_count = get_lane_count()
    outer_size, inner_size = 1, math.prod(matrix.shape[1] for matrix in matrices)
    for axis, matrix in enumerate(matrices):
        row_count, column_count = matrix.shape
        inner_size //= column_count
        loop_shape = outer_size, inner_size, vector_count
        outer_size *= row_count
        if axis == len(matrices) - 1:
            _transform_axis(matrix, loop_shape, load_input, store_output)
        else:
            buffer = allocate_scratch(outer_size * inner_size, vector_count + ROW_PADDING // lane_count, lane_count)
            _transform_axis(matrix, loop_shape, load_input, buffer.store_vector)
            load_input = buffer.load_vector


def _transform_axis(
    matrix: np.ndarray, loop_shape: tuple[int, int, int], load_input: VectorLoader, store_output: VectorWriter
) -> None:
    (row_count, column_count), (outer_size, inner_size, vector_count) = matrix.shape, loop_shape

    def transform_fiber(outer: IntLike, inner: IntLike, vector: IntLike) -> None:
        input_start, output_start = (
            outer * (column_count * inner_size) + inner,
            outer * (row_count * inner_size) + inner,
        )
        _multiply_constant_matrix(
            matrix,
            lambda column: load_input(input_start + column * inner_size, vector),
            lambda row, value: store_output((output_start + row * inner_size, vector), value),
        )

    for outer in emit_loop(outer_size):
        for inner in emit_loop(inner_size):
            for vector in emit_loop(vector_count):
                transform_fiber(outer, inner, vector)


def _multiply_constant_matrix(
    matrix: np.ndarray, load_input: Callable[[int], Vector], store_output: Callable[[int, Vector], None]
) -> None:
    """Multiply `matrix` by a column of vectors. Rows with the same sparsity pattern share their loads.

    Toom-Cook evaluation points come in pairs whose rows or columns differ only in signs. A pair shares its products.
    """
    is_nonzero = np.abs(matrix) > _ZERO_TOLERANCE
    for pattern in np.unique(is_nonzero, axis=0):
        rows, columns = np.flatnonzero((is_nonzero == pattern).all(axis=1)).tolist(), np.flatnonzero(pattern).tolist()
        block, terms = matrix[np.ix_(rows, columns)], [load_input(column) for column in columns]
        for first, *paired in _pair_rows(block.T):
            for second in paired:  # a x + b y, where b = ±a, is a (x + y) or a (x - y)
                terms[first], terms[second] = terms[first] + terms[second], terms[first] - terms[second]
                block[:, [first, second]] = block[:, [first, second]] @ [[0.5, 0.5], [0.5, -0.5]]
        for first, *paired in _pair_rows(block):
            if not paired:
                store_output(rows[first], _emit_dot_product(block[first], terms))
            for second in paired:
                even, odd = (_emit_dot_product((block[first] + sign * block[second]) / 2, terms) for sign in (1, -1))
                store_output(rows[first], even + odd)
                store_output(rows[second], even - odd)


def _pair_rows(matrix: np.ndarray) -> list[list[int]]:
    """Group the row indices into pairs of rows with equal absolute values, and singletons."""
    groups: dict[bytes, list[int]] = {}
    for index, row in enumerate(np.abs(matrix).round(7)):
        groups.setdefault(row.tobytes(), []).append(index)
    return [group[start : start + 2] for group in groups.values() for start in range(0, len(group), 2)]


def _emit_dot_product(factors: np.ndarray, terms: Sequence[Vector]) -> Vector:
    pairs = zip(factors, terms, strict=True)
    return sum_vectors(term * float(factor) for factor, term in pairs if abs(factor) > _ZERO_TOLERANCE)
