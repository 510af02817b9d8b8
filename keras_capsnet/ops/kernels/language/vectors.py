"""Symbolic SIMD vectors and their elementwise operations."""

import math
import struct
from typing import Any

from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.language.ir_builder import SymbolicValue, emit_instruction


class Vector(SymbolicValue):
    """`width` float32 lanes, by default a full register. Arithmetic is elementwise and accepts Python numbers."""

    def __init__(self, operand: str, width: int | None = None) -> None:
        self.operand, self.width = operand, width or get_lane_count()
        self.llvm_type = f"<{self.width} x float>"

    def _emit_binary_operation(self, opcode: str, other: Vector | float) -> Vector:
        other = other if isinstance(other, Vector) else make_constant(other, self.width)
        return Vector(emit_instruction(f"{opcode} {self.llvm_type} {self.operand}, {other.operand}"), self.width)

    def __add__(self, other: Vector | float) -> Vector:
        if not isinstance(other, Vector) and other == 0:
            return self
        return self._emit_binary_operation("fadd contract", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._emit_binary_operation("fsub contract", other)

    def __mul__(self, other: Vector | float) -> Vector:
        if not isinstance(other, Vector) and other == 1:
            return self
        return self._emit_binary_operation("fmul contract", other)

    def __rtruediv__(self, other: float) -> Vector:
        return make_constant(other, self.width)._emit_binary_operation("fdiv", self)

    __radd__, __rmul__ = __add__, __mul__


def make_constant(value: float, width: int | None = None) -> Vector:
    """Return a vector with `value`, rounded to float32, in every lane."""
    [rounded] = struct.unpack("f", struct.pack("f", value))
    return Vector(f"splat (float 0x{struct.pack('>d', rounded).hex()})", width)


def sum_vectors(vectors: Any) -> Vector:
    """Return the elementwise sum of `vectors`, or zeros if it is empty."""
    result = sum(vectors)
    return result if isinstance(result, Vector) else make_constant(0)


def select_if_greater(value: Vector, threshold: Vector, if_true: Vector, if_false: Vector) -> Vector:
    """Return `if_true` in the lanes where `value` is NaN or exceeds `threshold`, and `if_false` in the others."""
    mask = emit_instruction(f"fcmp ugt {value.llvm_type} {value.operand}, {threshold.operand}")
    choices = f"{if_true.llvm_type} {if_true.operand}, {if_true.llvm_type} {if_false.operand}"
    return Vector(emit_instruction(f"select <{get_lane_count()} x i1> {mask}, {choices}"))


def emit_maximum(value: Vector, lower_bound: Vector) -> Vector:
    return select_if_greater(value, lower_bound, value, lower_bound)


def emit_exp(value: Vector) -> Vector:
    """Return exp(`value`) for `value` <= 0, as a power of two times a Taylor series in the remainder."""
    value, rounding_bias = emit_maximum(value, make_constant(-87)), 1.5 * 2**23 + 127
    biased = value * (1 / math.log(2)) + rounding_bias  # rounded to an integer whose low bits are the biased exponent
    remainder, series = value - (biased - rounding_bias) * math.log(2), make_constant(1 / 720)
    for order in range(5, -1, -1):
        series = series * remainder + 1 / math.factorial(order)
    integer_type = f"<{get_lane_count()} x i32>"
    exponent = emit_instruction(f"bitcast {biased.llvm_type} {biased.operand} to {integer_type}")
    power_bits = emit_instruction(f"shl {integer_type} {exponent}, splat (i32 23)")
    return series * Vector(emit_instruction(f"bitcast {integer_type} {power_bits} to {value.llvm_type}"))
