"""The embedded SIMD language that kernels are written in.

A kernel is a Python function that is traced once with symbolic arguments, and each operation on those emits a line of
LLVM IR. `for i in emit_loop(n)` therefore becomes a loop in the machine code, while Python's own loops, lists and `if`
statements are evaluated at trace time.
"""

from keras_capsnet.ops.kernels.language.arrays import Array, allocate_scratch, copy_transposed
from keras_capsnet.ops.kernels.language.control_flow import (
    Variable,
    claim_tasks,
    emit_chunked_loop,
    emit_if_less,
    emit_loop,
)
from keras_capsnet.ops.kernels.language.integers import IntLike, emit_minimum
from keras_capsnet.ops.kernels.language.shuffles import sum_lanes
from keras_capsnet.ops.kernels.language.tracing import trace_kernel
from keras_capsnet.ops.kernels.language.vectors import (
    Vector,
    emit_exp,
    emit_maximum,
    make_constant,
    select_if_greater,
    sum_vectors,
)

__all__ = [
    "Array",
    "IntLike",
    "Variable",
    "Vector",
    "allocate_scratch",
    "claim_tasks",
    "copy_transposed",
    "emit_chunked_loop",
    "emit_exp",
    "emit_if_less",
    "emit_loop",
    "emit_maximum",
    "emit_minimum",
    "make_constant",
    "select_if_greater",
    "sum_lanes",
    "sum_vectors",
    "trace_kernel",
]
