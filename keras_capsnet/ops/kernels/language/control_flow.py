"""Run-time loops, branches and mutable variables.

Each construct is a generator. The body of the Python `for` statement that consumes it is traced between the labels
that it emits.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from keras_capsnet.ops.kernels.language.integers import Index, IntLike
from keras_capsnet.ops.kernels.language.ir_builder import builder, emit_instruction


class Variable:
    """A mutable `Vector` or `Index`, which carries a value across the iterations of a run-time loop."""

    def __init__(self, value: Any) -> None:
        self._address, self._llvm_type, self._value_class = f"%p{len(builder.allocas)}", value.llvm_type, type(value)
        builder.allocas.append(f"{self._address} = alloca {value.llvm_type}")
        self.value = value

    @property
    def value(self) -> Any:
        return self._value_class(emit_instruction(f"load {self._llvm_type}, ptr {self._address}"))

    @value.setter
    def value(self, value: Any) -> None:
        builder.lines.append(f"store {self._llvm_type} {value.operand}, ptr {self._address}")


def _emit_while_less(get_operands: Callable[[], tuple[IntLike, IntLike]]) -> Iterator[Any]:
    """Repeat the body while `value < bound`, where `get_operands` returns `(value, bound)`. Yields `value`."""
    label = f"l{len(builder.lines)}"
    builder.lines += [f"br label %{label}", f"{label}:"]
    value, bound = get_operands()
    condition = emit_instruction(f"icmp slt i64 {value}, {bound}")
    builder.lines += [f"br i1 {condition}, label %{label}.body, label %{label}.end", f"{label}.body:"]
    yield value
    builder.lines += [f"br label %{label}", f"{label}.end:"]


def emit_loop(start: IntLike, stop: IntLike = None, step: int = 1) -> Iterator[IntLike]:
    """Loop over `range(start, stop, step)` at run time. The body is traced once."""
    start, stop = (0, start) if stop is None else (start, stop)
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
        yield from range(start, stop, step)
        return
    counter = Variable(Index(str(start)))
    for value in _emit_while_less(lambda: (counter.value, stop)):
        yield value
        counter.value = value + step


def emit_if_less(value: IntLike, bound: IntLike) -> Iterator[None]:
    """Run the body once if `value < bound`."""
    label, condition = f"l{len(builder.lines)}", emit_instruction(f"icmp slt i64 {value}, {bound}")
    builder.lines += [f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
    yield
    builder.lines += [f"br label %{label}.end", f"{label}.end:"]


def emit_chunked_loop(count: IntLike, chunk_size: int) -> Iterator[tuple[IntLike, int]]:
    """Cover `range(count)` with chunks of `chunk_size`, then smaller ones. Yields each start and its static size."""
    remainder = count % chunk_size
    for start in emit_loop(0, count - remainder, chunk_size):
        yield start, chunk_size
    if isinstance(remainder, int):
        yield from [(count - remainder, remainder)] * (remainder > 0)
        return
    for tail_size in (2**power for power in reversed(range((chunk_size - 1).bit_length()))):
        remaining_count = remainder % (2 * tail_size)
        for _ in emit_if_less(tail_size - 1, remaining_count):
            yield count - remaining_count, tail_size


def claim_tasks(*counts: IntLike) -> Iterator[list[IntLike]]:
    """Loop in parallel over the index grid of shape `counts`. Threads claim its iterations from an atomic counter.

    A kernel has exactly one such loop, and no two iterations may write to the same address.
    """
    task_count = math.prod(counts)
    increment = "atomicrmw add ptr %arguments, i64 1 monotonic"
    for task in _emit_while_less(lambda: (Index(emit_instruction(increment)), task_count)):
        yield [task // math.prod(counts[axis + 1 :]) % size for axis, size in enumerate(counts)]
