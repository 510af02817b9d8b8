"""The arrays in NumPy, MATLAB and HDF5 files. Nothing is unpickled."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from keras_capsnet.data.readers import listing
from keras_capsnet.data.readers.idx import STREAMING_HINT
from keras_capsnet.support import memory
from keras_capsnet.support.errors import UserError, format_cause


@contextlib.contextmanager
def convert_read_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Convert the errors that the libraries raise for a damaged file."""
    error_types += zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError
    try:
        yield
    except UserError:
        raise
    except error_types as error:
        if "Python objects" in str(error) or "Object arrays" in str(error):
            raise UserError(
                f"{path} contains Python objects, which are not safe to unpickle. Save numeric or string arrays."
            ) from None
        raise UserError(
            f"{path} is corrupt, truncated or not a {listing.get_array_format(path)} file ({format_cause(error)}). "
            "Save or copy it again."
        ) from error


def open_arrays(path: Path) -> Mapping[str, Any]:
    """Return the arrays of a file by name. Those of `.npy` and HDF5 files are read only when they are indexed."""
    array_format = listing.get_array_format(path)
    with convert_read_errors(path):
        if array_format == ".npy":
            return {path.stem: np.lib.format.open_memmap(path, "r")}
        if array_format == ".npz":
            with zipfile.ZipFile(path) as archive:
                _require_capacity(sum(member.file_size for member in archive.infolist()), path)
            return np.load(path, allow_pickle=False)
        if array_format == "HDF5" or h5py.is_hdf5(path):  # which MATLAB 7.3 files are too
            return _open_hdf5(path)
    return _read_matlab(path)


def read_array(arrays: Mapping[str, Any], name: str, path: Path) -> np.ndarray:
    """Return one of the results of `open_arrays` in memory, in native byte order."""
    with convert_read_errors(path):
        array = arrays[name]
        _require_capacity(getattr(array, "nbytes", 0), path)
        if isinstance(array, h5py.Dataset) and h5py.check_string_dtype(array.dtype):
            return np.array(array.asstr("utf-8")[()], str)
        values = array if type(array) is np.ndarray else np.array(array)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _require_capacity(byte_count: int, path: Path) -> None:
    memory.require_capacity(2 * byte_count, f"Reading {path}", STREAMING_HINT)


def _open_hdf5(path: Path) -> dict[str, Any]:
    arrays: dict[str, Any] = {}

    def add_dataset(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and not name.startswith("#"):  # MATLAB keeps its references under "#refs#"
            is_matlab = "MATLAB_class" in item.attrs  # which stores the axes in reverse order
            arrays[name] = read_array({name: item}, name, path).T if is_matlab else item

    h5py.File(path).visititems(add_dataset)  # the file closes with its last dataset
    return arrays


def _read_matlab(path: Path) -> dict[str, np.ndarray]:
    import scipy.io

    def flatten_variable(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
        value = value.toarray() if hasattr(value, "toarray") else value
        if value.dtype.names and value.size == 1:  # a struct
            for field in value.dtype.names:
                yield from flatten_variable(f"{name}/{field}", value.flat[0][field])
        elif value.dtype == object and all(np.size(cell) == 1 for cell in value.flat):  # a cell array of labels
            yield name, np.array([np.ravel(cell)[0] for cell in value.flat])
        else:
            yield name, value

    _require_capacity(path.stat().st_size, path)
    with convert_read_errors(path, scipy.io.matlab.MatReadError, TypeError, IndexError):
        variables = {name: value for name, value in scipy.io.loadmat(path).items() if not name.startswith("__")}
    return dict(pair for name, value in variables.items() for pair in flatten_variable(name, value))
