"""Detection of the CPU that kernels are compiled for."""

import functools
import os
import platform
from typing import NamedTuple

from keras_capsnet.support import arguments

ENVIRONMENT_VARIABLE = "KERAS_CAPSNET_KERNELS"


class CpuTarget(NamedTuple):
    """An LLVM compilation target. Every field is part of the in-memory and on-disk cache keys."""

    name: str
    features: str
    lane_count: int  # float32 values in a vector register


@functools.cache
def detect_cpu_target() -> CpuTarget | None:
    """Return the target for the host CPU, or None if kernels are unsupported or disabled."""
    mode = arguments.validate_choice(
        ENVIRONMENT_VARIABLE, os.environ.get(ENVIRONMENT_VARIABLE) or "on", ("on", "avx2", "off")
    )
    if mode == "off" or os.name != "posix" or platform.machine() != "x86_64":
        return None
    try:
        from llvmlite import binding

        binding.check_jit_execution()
    except ImportError, OSError:
        return None
    features = binding.get_host_cpu_features()
    if not (features.get("avx2") and features.get("fma")):
        return None
    if mode == "avx2":
        return CpuTarget("x86-64-v3", "", 8)
    return CpuTarget(binding.get_host_cpu_name(), features.flatten(), 16 if features.get("avx512f") else 8)


def get_cpu_target() -> CpuTarget:
    """Return the target for the host CPU, which the caller has already found to be supported."""
    cpu_target = detect_cpu_target()
    assert cpu_target is not None
    return cpu_target


def get_lane_count() -> int:
    return get_cpu_target().lane_count
