"""Symbolic arrays: loads, stores and per-thread scratch memory."""

import math
from collections.abc import Sequence
from typing import Any

from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.language.control_flow import emit_chunked_loop
from keras_capsnet.ops.kernels.language.integers import Index, IntLike
from keras_capsnet.ops.kernels.language.ir_builder import builder, emit_instruction
from keras_capsnet.ops.kernels.language.shuffles import shuffle_lanes, transpose_vectors
from keras_capsnet.ops.kernels.language.vectors import Vector, make_constant


class Array:
    """A C-contiguous float32 array, without bounds checks.

    Indexing every axis loads or stores the vector that starts at that element. Fewer indices give a subarray.
    """

    def __init__(self, pointer: str, shape: Sequence[IntLike] = (None,)) -> None:
        self._pointer, self.shape = pointer, tuple(shape)

    def reshape(self, *shape: IntLike) -> Array:
        """Return a view with `shape`. The first size does not affect addresses, and may be None."""
        return Array(self._pointer, shape)

    def _emit_address(self, indices: Sequence[IntLike]) -> str:
        flat_index = Index("0") + sum(index * math.prod(self.shape[axis + 1 :]) for axis, index in enumerate(indices))
        base_address = emit_instruction(f"getelementptr float, ptr {self._pointer}, i64 {flat_index.base}")
        return emit_instruction(f"getelementptr float, ptr {base_address}, i64 {flat_index.offset}")

    def __getitem__(self, indices: Any) -> Any:
        indices = indices if isinstance(indices, tuple) else (indices,)
        if len(indices) < len(self.shape):
            return Array(self._emit_address(indices), self.shape[len(indices) :])
        return self.load_lanes(get_lane_count(), *indices)

    def __setitem__(self, indices: Any, value: Vector) -> None:
        address = self._emit_address(indices if isinstance(indices, tuple) else (indices,))
        builder.lines.append(f"store {value.llvm_type} {value.operand}, ptr {address}, align 4")

    def load_vector(self, row: IntLike, vector_index: IntLike) -> Vector:
        """Load vector number `vector_index` of `row`, with all axes after the first flattened."""
        return self.reshape(None, math.prod(self.shape[1:]))[row, vector_index * get_lane_count()]

    def store_vector(self, indices: tuple[IntLike, IntLike], value: Vector) -> None:
        """Store `value` at `indices`, which is `(row, vector_index)` as in `load_vector`."""
        self.reshape(None, math.prod(self.shape[1:]))[indices[0], indices[1] * get_lane_count()] = value

    def accumulate_vector(self, indices: tuple[IntLike, IntLike], value: Vector) -> None:
        self.store_vector(indices, self.load_vector(*indices) + value)

    def slice_from(self, *indices: IntLike) -> Array:
        """Return a flat view that starts at `indices`."""
        return Array(self._emit_address(indices))

    def load_lanes(self, width: int, *indices: IntLike) -> Vector:
        """Load `width` consecutive values, starting at `indices`."""
        return Vector(emit_instruction(f"load <{width} x float>, ptr {self._emit_address(indices)}, align 4"), width)

    def broadcast_scalar(self, *indices: IntLike) -> Vector:
        """Load the value at `indices` into every lane."""
        scalar = self.load_lanes(1, *indices)
        return shuffle_lanes(scalar, scalar, [0] * get_lane_count())

    def load_integer(self, *indices: IntLike) -> Index:
        """Load an element of an int32 array."""
        element = emit_instruction(f"load i32, ptr {self._emit_address(indices)}")
        return Index(emit_instruction(f"sext i32 {element} to i64"))

    def prefetch_line(self, *indices: IntLike) -> None:
        """Prefetch a cache line into L2. `indices` may be out of bounds."""
        builder.lines.append(f"call void @llvm.prefetch.p0(ptr {self._emit_address(indices)}, i32 0, i32 2, i32 1)")

    def fill_zeros(self, count: IntLike) -> None:
        """Set the first `count` values to zero."""
        for start, width in emit_chunked_loop(count, get_lane_count()):
            self.reshape(None)[start] = make_constant(0, width)


def allocate_scratch(*shape: int) -> Array:
    """Return an uninitialized thread-local array that starts on a cache line (16 values)."""
    start = builder.scratch_size
    builder.scratch_size += -(-math.prod(shape) // 16) * 16
    return Array("%scratch").slice_from(start).reshape(*shape)


def copy_transposed(source: Array, row_count: int, column_count: int, destination: Array) -> None:
    """Copy `source` (row, column) to `destination` (column, row)."""
    for row, height in emit_chunked_loop(row_count, get_lane_count()):
        for column, width in emit_chunked_loop(column_count, get_lane_count()):
            tile = [source.load_lanes(width, row + i, column) for i in range(height)]
            for i, vector in enumerate(transpose_vectors(tile)):
                destination[column + i, row] = vector
