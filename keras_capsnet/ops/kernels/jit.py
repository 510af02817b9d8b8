"""The decorator that traces, compiles, caches and runs a kernel."""

import ctypes
import functools
from collections.abc import Callable, Hashable

import numpy as np

from keras_capsnet.ops.kernels import cpu
from keras_capsnet.ops.kernels.compiler import compile_ir
from keras_capsnet.ops.kernels.language import trace_kernel
from keras_capsnet.ops.kernels.thread_pool import CompiledKernel, run_kernel

_MAX_COMPILED_KERNELS = 256


def jit_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function(config, *arguments)` once for each `config`, tuple of argument types and CPU target.

    `config` is a hashable compile-time constant. Each of `arguments` is an array, an int or None.
    """

    @functools.wraps(function)
    def call_kernel(config: Hashable, *arguments: np.ndarray | int | None) -> None:
        kernel = _compile_kernel(function, config, tuple(map(type, arguments)), cpu.get_cpu_target())
        # The first word is the task counter.
        run_kernel(kernel, (ctypes.c_int64 * (1 + len(arguments)))(0, *map(_encode_argument, arguments)))

    return call_kernel


def _encode_argument(argument: np.ndarray | int | None) -> int:
    """Return the 64-bit word for `argument`: an array's address, an int's value, or 0 for None."""
    if not isinstance(argument, np.ndarray):
        return argument or 0
    assert argument.flags.c_contiguous and argument.itemsize == 4
    return argument.ctypes.data


@functools.lru_cache(_MAX_COMPILED_KERNELS)
def _compile_kernel(
    function: Callable[..., None], config: Hashable, argument_types: tuple[type, ...], cpu_target: cpu.CpuTarget
) -> CompiledKernel:
    ir_text, scratch_size = trace_kernel(functools.partial(function, config), argument_types)
    engine = compile_ir(ir_text, cpu_target)
    return CompiledKernel(engine, engine.get_function_address("kernel"), scratch_size)
