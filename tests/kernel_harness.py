"""Shared setup for the tests of the compiled kernels."""

import collections
import contextlib

import numpy as np
import pytest

import keras_capsnet as kc
from keras_capsnet.ops.fused import substitution
from keras_capsnet.ops.fused.convolution import _trace_convolution
from keras_capsnet.ops.kernels import cpu, jit, memory

requires_kernels = pytest.mark.skipif(cpu.detect_cpu_target() is None, reason="kernels need an x86-64 CPU with AVX2")


@pytest.fixture(autouse=True, scope="module")
def force_kernels(tmp_path_factory):
    """Use kernels for inputs of any size, with an empty on-disk cache, in each module that imports this fixture."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(substitution, "MIN_KERNEL_COST", 0)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
    _trace_convolution.cache_clear()  # the traced functions depend on MIN_KERNEL_COST
    kc.routing.router._get_fused_function.cache_clear()


@contextlib.contextmanager
def count_kernel_calls(lane_count=None):
    """Yield a counter of kernel calls by function name. `lane_count` overrides the vector width of the CPU.

    New arrays are filled with NaN, so that a read of uninitialized memory changes the result.
    """
    call_counts, cpu_target = collections.Counter(), cpu.detect_cpu_target()
    compile_kernel, allocate_array = jit._compile_kernel, memory.allocate_array

    def record_call(function, *arguments):
        call_counts[function.__name__] += 1
        return compile_kernel(function, *arguments)

    def allocate_nan_array(*shape):
        array = allocate_array(*shape)
        array.fill(np.nan)
        return array

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_compile_kernel", record_call)
        patch.setattr(memory, "allocate_array", allocate_nan_array)
        if lane_count:
            patch.setattr(cpu, "detect_cpu_target", lambda: cpu_target._replace(lane_count=lane_count))
        yield call_counts
