"""The formats of a file that holds one example as an array: each is read by one call of its library."""

import math
import struct
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsnet.data.inference import columns as column_rules
from keras_capsnet.data.inference import names
from keras_capsnet.data.raw_dataset import InputMetadata, ReadRequest
from keras_capsnet.data.readers import array_files, listing, table_cells, table_files
from keras_capsnet.data.readers.array_files import convert_read_errors
from keras_capsnet.support import memory
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

type Example = tuple[np.ndarray, InputMetadata]


def read_example(path: Path, request: ReadRequest) -> Example:
    """Return the array in `path`, and what its format says about it."""
    if listing.is_table_name(path):
        return _read_signal_table(path, request)
    if listing.is_container_name(path):
        return _read_variables(path, request)
    return {"WAV": _read_wav, "NIfTI": _read_nifti}.get(listing.get_array_format(path) or "", _read_tiff)(path)


def _read_wav(path: Path) -> Example:
    """Scale the samples to ±1, so that files of different bit depths agree."""
    from scipy.io import wavfile

    with convert_read_errors(path, struct.error, wavfile.WavFileWarning, UnboundLocalError), warnings.catch_warnings():
        warnings.simplefilter("ignore", wavfile.WavFileWarning)  # about chunks of metadata
        warnings.filterwarnings("error", "Reached EOF prematurely")
        sample_rate, samples = wavfile.read(path)
    if samples.dtype.kind != "f":
        full_scale = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / full_scale - (samples.dtype.kind == "u")
    values = samples.astype("float32")[:, None] if samples.ndim == 1 else samples.astype("float32")
    return values, InputMetadata("signal", is_channels_last=True, sample_rate=int(sample_rate))


def _read_nifti(path: Path) -> Example:
    """Reorder and flip the axes to RAS+, so that volumes that were stored in different orientations agree."""
    import nibabel

    with convert_read_errors(path, nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError):
        image: Any = nibabel.load(path)
        memory.require_capacity(16 * math.prod(image.shape), f"Reading {path}", "Crop it.")
        if len(image.shape) < 3:
            return np.atleast_3d(image.get_fdata(dtype="float32")), InputMetadata("image", is_channels_last=True)
        values = nibabel.as_closest_canonical(image).get_fdata(dtype="float32")
    return values.reshape(*values.shape[:3], -1), InputMetadata("volume", is_channels_last=True)


def _read_tiff(path: Path) -> Example:
    """Read a stack of pages, or values that are not 8-bit or 16-bit pixels. Its metadata may name the axes."""
    import tifffile

    with convert_read_errors(path, RuntimeError, IndexError), tifffile.TiffFile(path) as file:
        series = file.series[0]
        memory.require_capacity(2 * series.nbytes, f"Reading {path}", "Crop it.")
        values = series.asarray() if len(file.series) == 1 else file.asarray(key=slice(None))
        axes = series.axes.replace("S", "C").replace("T", "Z")
    if len(axes) != values.ndim or axes.replace("C", "", 1) not in ("YX", "ZYX"):
        return values, InputMetadata()
    values = np.moveaxis(values, axes.index("C"), -1) if "C" in axes else values[..., None]
    return values, InputMetadata("volume" if "Z" in axes else "image", is_channels_last=True)


def _read_variables(path: Path, request: ReadRequest) -> Example:
    """Return the only numeric array that is no scalar, or those that the option `columns` names as channels."""
    opened = array_files.open_arrays(path)
    arrays = {name: array_files.read_array(opened, name, path) for name in opened}
    if listing.get_array_format(path) == ".npy":
        return arrays[path.stem], InputMetadata()
    candidates = [name for name, array in arrays.items() if array.dtype.kind in "biufc" and array.size > 1]
    selected = []
    for requested in request.options.columns or [""]:
        matches = (
            [requested] if requested in arrays else [name for name in candidates if names.has_words(name, requested)]
        )
        if len(matches) != 1:
            raise UserError(
                f"{path} must have one numeric array{f' named like {requested!r}' * bool(requested)}; it has "
                f"{format_list(candidates) or 'none'}. Set columns (--columns) to the names of the inputs, or to "
                "words of those names."
            )
        selected.append(arrays[matches[0]])
    if len({array.shape for array in selected}) > 1:
        raise UserError(f"In {path}, the arrays {format_list(request.options.columns or [])} must have one shape.")
    return selected[0] if len(selected) == 1 else np.stack(list(map(np.squeeze, selected)), axis=-1), InputMetadata()


def _read_signal_table(path: Path, request: ReadRequest) -> Example:
    """Return a table with a row for each step as (steps, channels). Timestamps and row indices are not channels."""
    table, has_header, _ = table_files.read_table(path, request.options.copy_options(header=None))
    channels = request.options.columns or (request.schema and request.schema.columns)
    if channels and has_header:
        columns = table_cells.resolve_columns(table, channels, path)
    else:
        is_single_row = len(table) == 1 and not has_header
        numeric = [name for name in table if column_rules.has_numbers(table[name])]
        columns = [name for name in numeric if not names.is_timestamp(name)] or numeric
        if len(columns) > 1 and not is_single_row:
            channel_count = request.input_shape[-1] if request.input_shape else None
            skipped = column_rules.find_non_inputs(table[columns], path, request, channel_count)
            columns = [name for name in columns if name not in skipped] or columns
    if not columns:
        raise UserError(f"{path} has no numeric column. Remove it, or save one signal in it, with a row for each step.")
    values = table_cells.parse_numbers(table[columns], path, request).astype("float32")
    values = values.T if len(values) == 1 and not has_header else values
    return values, InputMetadata("signal", is_channels_last=True, columns=columns if has_header else None)
