"""The LLVM IR of the kernel that is being traced."""

import threading
from typing import Never


class _IRBuilder(threading.local):
    def reset(self) -> None:
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.scratch_size = 0  # float32 values


builder = _IRBuilder()


def emit_instruction(instruction: str) -> str:
    """Append `instruction` to the kernel, and return the SSA name of its result."""
    name = f"%v{len(builder.lines)}"
    builder.lines.append(f"{name} = {instruction}")
    return name


class SymbolicValue:
    """A value that exists only at run time, so Python cannot branch on it while the kernel is traced."""

    def _raise_untraceable(self, *_: object) -> Never:
        raise TypeError(
            f"A traced {type(self).__name__} cannot be compared or used as a Python condition. "
            "Use `emit_if_less`, `emit_minimum` or `select_if_greater`."
        )

    __bool__ = __eq__ = __ne__ = _raise_untraceable
