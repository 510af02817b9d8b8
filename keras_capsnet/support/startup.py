"""Process configuration that must precede the import of TensorFlow."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_STDERR_DESCRIPTOR = 2


def enable_bfc_allocator() -> None:
    """Make TensorFlow reuse freed CPU memory through its BFC allocator, as it does by default with oneDNN.

    Otherwise each large tensor gets a new memory mapping, and page faults take as long as the arithmetic.
    """
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")


def is_cli_process() -> bool:
    """Return whether this process is `keras-capsnet` or `python -m keras_capsnet`."""
    if sys.argv[:1] == ["-m"]:  # Python is still locating the module, whose name precedes the arguments
        return sys.orig_argv[-len(sys.argv)] == "keras_capsnet"
    return bool(sys.argv) and Path(sys.argv[0]).stem == "keras-capsnet"


@contextlib.contextmanager
def suppress_stderr() -> Iterator[None]:
    """Redirect the standard error descriptor to the null device.

    TensorFlow's C++ code writes to it before reading the configured log level.
    """
    sys.stderr.flush()
    original_descriptor = os.dup(_STDERR_DESCRIPTOR)
    with Path(os.devnull).open("w") as null_device:
        os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original_descriptor, _STDERR_DESCRIPTOR)
        os.close(original_descriptor)
