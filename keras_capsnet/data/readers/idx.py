"""The IDX file format, in which MNIST and EMNIST are distributed."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from keras_capsnet.support import memory
from keras_capsnet.support.errors import UserError

STREAMING_HINT = "Store the examples as image files, which are streamed."
_DTYPES_BY_CODE = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def read_idx(path: Path) -> np.ndarray:
    """Return the array in a plain or gzipped IDX file, in native byte order."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES_BY_CODE:
                raise EOFError("invalid magic number")
            shape, dtype = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist(), np.dtype(_DTYPES_BY_CODE[magic[2]])
            byte_count = math.prod(shape) * dtype.itemsize
            memory.require_capacity(2 * byte_count, f"Reading {path}, of shape {shape},", STREAMING_HINT)
            content = file.read(byte_count + 1)
            if len(content) != byte_count:
                raise EOFError(f"its header declares {byte_count:,} bytes")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is corrupt, truncated or not an idx file ({error}). Download it again.") from error
    return np.frombuffer(content, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)
