"""The register-tiled matrix product that the kernels share."""

from collections.abc import Callable

from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.language import IntLike, Variable, Vector, emit_chunked_loop, make_constant

VectorLoader = Callable[[IntLike, IntLike], Vector]
VectorWriter = Callable[[tuple[IntLike, IntLike], Vector], None]


def emit_matmul(
    shape: tuple[IntLike, IntLike, IntLike],
    load_left: VectorLoader,
    load_right: VectorLoader,
    store_result: VectorWriter,
    load_initial: VectorLoader | None = None,
    tile_width: int = 2,
) -> None:
    """Emit `store_result((i, j), load_initial(i, j) + Σₜ load_left(i, t) * load_right(t, j))` for every i and j.

    `shape` is the range of (i, t, j). The accumulators of a tile of `tile_width` columns stay in registers, so each
    loaded operand is used several times.
    """
    row_count, depth, column_count = shape
    tile_height = (12 if get_lane_count() == 8 else 24) // tile_width  # AVX2 has 16 registers, and AVX-512 has 32
    for first_column, width in emit_chunked_loop(column_count, tile_width):
        for first_row, height in emit_chunked_loop(row_count, tile_height):
            rows, columns = [first_row + i for i in range(height)], [first_column + j for j in range(width)]
            accumulators = [
                [Variable(load_initial(i, j) if load_initial else make_constant(0)) for j in columns] for i in rows
            ]
            for first_step, step_count in emit_chunked_loop(depth, 2):
                for t in (first_step + step for step in range(step_count)):
                    right_operands = [load_right(t, j) for j in columns]
                    for i, row_accumulators in zip(rows, accumulators, strict=True):
                        left_operand = load_left(i, t)
                        for accumulator, right_operand in zip(row_accumulators, right_operands, strict=True):
                            accumulator.value += left_operand * right_operand
            for i, row_accumulators in zip(rows, accumulators, strict=True):
                for j, accumulator in zip(columns, row_accumulators, strict=True):
                    store_result((i, j), accumulator.value)


def get_panel_width() -> int:
    """Return the number of filters or channels in a panel: the two vectors that a default tile spans."""
    return 2 * get_lane_count()
