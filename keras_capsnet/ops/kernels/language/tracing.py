"""Tracing a Python function to an LLVM function."""

from collections.abc import Callable, Sequence

import numpy as np

from keras_capsnet.ops.kernels.language.arrays import Array
from keras_capsnet.ops.kernels.language.integers import Index
from keras_capsnet.ops.kernels.language.ir_builder import builder, emit_instruction


def trace_kernel(function: Callable[..., None], argument_types: Sequence[type]) -> tuple[str, int]:
    """Return the LLVM IR of `function` for `argument_types`, and its scratch size in float32 values.

    The LLVM function reads its arguments from an array of 64-bit words, whose first word is the task counter.
    """
    builder.reset()
    addresses = [
        emit_instruction(f"getelementptr i64, ptr %arguments, i64 {index + 1}") for index in range(len(argument_types))
    ]
    function(*map(_load_argument, addresses, argument_types, strict=True))
    lines = [
        'define void @kernel(ptr %arguments, ptr %scratch) "min-legal-vector-width"="512" {',
        *builder.allocas,
        *builder.lines,
        "ret void }",
        "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)",
    ]
    return "\n".join(lines), builder.scratch_size


def _load_argument(address: str, argument_type: type) -> Array | Index | None:
    if issubclass(argument_type, np.ndarray):
        return Array(emit_instruction(f"load ptr, ptr {address}"))
    return None if argument_type is type(None) else Index(emit_instruction(f"load i64, ptr {address}"))
