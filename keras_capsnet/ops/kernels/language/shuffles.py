"""Cross-lane operations: shuffles, in-register transposes and horizontal sums."""

import operator
from collections.abc import Sequence

from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.language.ir_builder import emit_instruction
from keras_capsnet.ops.kernels.language.vectors import Vector, make_constant


def shuffle_lanes(first: Vector, second: Vector, indices: Sequence[int]) -> Vector:
    """Return the lanes at `indices` of the concatenation of `first` and `second`."""
    mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"
    operands = f"{first.llvm_type} {first.operand}, {first.llvm_type} {second.operand}"
    return Vector(emit_instruction(f"shufflevector {operands}, {mask}"), len(indices))


def _resize_vector(vector: Vector, width: int) -> Vector:
    """Truncate or zero-pad `vector` to `width` lanes."""
    indices = [min(index, vector.width) for index in range(width)]
    return vector if width == vector.width else shuffle_lanes(vector, make_constant(0, vector.width), indices)


def _swap_lane_blocks(first: Vector, second: Vector, block_size: int) -> tuple[Vector, Vector]:
    """Swap the odd blocks of `block_size` lanes in `first` with the even blocks in `second`."""
    lane_count = get_lane_count()
    low_indices = [lane + (lane_count - block_size if lane & block_size else 0) for lane in range(lane_count)]
    high_indices = [index + block_size for index in low_indices]
    return shuffle_lanes(first, second, low_indices), shuffle_lanes(first, second, high_indices)


def _pad_to_square(rows: Sequence[Vector]) -> list[Vector]:
    lane_count = get_lane_count()
    return [*(_resize_vector(row, lane_count) for row in rows), *[make_constant(0)] * (lane_count - len(rows))]


def transpose_vectors(rows: Sequence[Vector]) -> list[Vector]:
    """Return the columns of a matrix whose height and width are at most the lane count."""
    matrix, block_size = _pad_to_square(rows), get_lane_count()
    while block_size := block_size // 2:
        for row in (row for row in range(len(matrix)) if not row & block_size):
            matrix[row], matrix[row + block_size] = _swap_lane_blocks(matrix[row], matrix[row + block_size], block_size)
    return [_resize_vector(column, len(rows)) for column in matrix[: rows[0].width]]


def sum_lanes(rows: Sequence[Vector]) -> Vector:
    """Return a vector whose lane i is the horizontal sum of `rows[i]`."""
    matrix = _pad_to_square(rows)
    while half := len(matrix) // 2:
        matrix = [operator.add(*_swap_lane_blocks(matrix[row], matrix[row + half], half)) for row in range(half)]
    return _resize_vector(matrix[0], len(rows))
