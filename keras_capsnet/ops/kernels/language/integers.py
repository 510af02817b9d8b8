"""Symbolic 64-bit integers."""

from typing import Any

from keras_capsnet.ops.kernels.language.ir_builder import SymbolicValue, emit_instruction

type IntLike = Any  # an int or an Index


class Index(SymbolicValue):
    """A run-time integer, `base + offset`. The constant `offset` is kept separate so that it folds into addresses."""

    llvm_type = "i64"

    def __init__(self, base: str, offset: int = 0) -> None:
        self.base, self.offset = base, offset

    @property
    def operand(self) -> str:
        return emit_instruction(f"add nsw i64 {self.base}, {self.offset}") if self.offset else self.base

    def __str__(self) -> str:
        return self.operand

    def __add__(self, other: IntLike) -> Index:
        if isinstance(other, Index):
            return Index(emit_instruction(f"add nsw i64 {self.base}, {other.base}"), self.offset + other.offset)
        return Index(self.base, self.offset + other)

    def __sub__(self, other: IntLike) -> Index:
        return Index(emit_instruction(f"sub nsw i64 {self}, {other}"))

    def __rsub__(self, other: int) -> Index:
        return Index(emit_instruction(f"sub nsw i64 {other}, {self}"))

    def __mul__(self, other: IntLike) -> Index:
        if isinstance(other, Index):
            return Index(emit_instruction(f"mul nsw i64 {self}, {other}"))
        return self if other == 1 else Index(emit_instruction(f"mul nsw i64 {self.base}, {other}"), self.offset * other)

    def __floordiv__(self, other: IntLike) -> Index:
        return Index(emit_instruction(f"udiv i64 {self}, {other}"))

    def __mod__(self, other: IntLike) -> Index:
        return Index(emit_instruction(f"urem i64 {self}, {other}"))

    __radd__, __rmul__ = __add__, __mul__


def emit_minimum(first: IntLike, second: IntLike) -> Index:
    is_less = emit_instruction(f"icmp slt i64 {first}, {second}")
    return Index(emit_instruction(f"select i1 {is_less}, i64 {first}, i64 {second}"))
