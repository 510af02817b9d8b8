"""The reader for files with one example each. Images stay encoded, and other examples are stacked into an array."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_capsnet.data import conversion, image_decoding
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.raw_dataset import InputMetadata, RawDataset, RawSplit, ReadRequest
from keras_capsnet.data.readers import listing
from keras_capsnet.data.readers.example_formats import read_example
from keras_capsnet.support import memory
from keras_capsnet.support.errors import UserError


def read_example_files(paths: Sequence[Path], labels: np.ndarray | None, request: ReadRequest) -> RawDataset:
    """Return a dataset whose only split, "train", has one example for each of `paths`."""
    # The first file may be unreadable.
    if not listing.get_array_format(paths[0]) and not any(map(image_decoding.is_array_tiff, paths[:3])):
        return read_image_files(paths, labels, request)
    file_names = np.array(list(map(str, paths)), object)
    if request.failures is not None:
        inputs = np.stack([_read_or_report(path, request) for path in paths])
        return RawDataset({"train": RawSplit(inputs, labels, file_names)})
    first, metadata = _read_resized(paths[0], request)
    memory.require_capacity(
        2 * first.nbytes * len(paths), f"{len(paths):,} files like {paths[0]}", "Set a smaller input_shape."
    )
    examples, request = [first], request.override_options(columns=metadata.columns or request.options.columns)
    for path in paths[1:]:
        values, file_metadata = _read_resized(path, request)
        _require_sample_rate(path, file_metadata.sample_rate, paths[0], metadata.sample_rate)
        examples.append(values)
    inferred_options = {}
    if _is_resizable(metadata) and len({example.shape for example in examples}) > 1:
        shape = tuple(
            map(int, np.median([example.shape for example in examples if example.ndim == first.ndim], axis=0))
        )
        examples, inferred_options = [_resize(example, shape) for example in examples], {"input_shape": list(shape)}
    inputs, padded = _stack_examples(examples, file_names)
    metadata = metadata._replace(modality="signal", padded=True) if padded else metadata
    return RawDataset({"train": RawSplit(inputs, labels, file_names)}, None, metadata, column_options=inferred_options)


def read_image_files(paths: Sequence[Path], labels: np.ndarray | None, request: ReadRequest) -> RawDataset:
    """Like `read_example_files`, for files that are all images. None is opened yet."""
    file_names = np.array(list(map(str, paths)), object)
    images = EncodedImages(file_names, full_depth=request.options.full_depth is not False, failures=request.failures)
    return RawDataset({"train": RawSplit(images, labels, file_names)}, metadata=InputMetadata("image"))


def is_example_for_model(path: Path, request: ReadRequest) -> bool:
    """Return whether a table or a file of arrays holds one input for `request.schema`, and not a dataset."""
    schema = request.schema
    if isinstance(schema, dict) or path.stat().st_size > 2**24 + 64 * schema.size:
        return False
    if listing.is_table_name(path) and schema.modality != "signal":
        return False
    try:
        values, _ = read_example(path, request._replace(failures=None))
    except UserError:
        return False
    return (
        values.shape[1] == schema.shape[1]
        if listing.is_table_name(path)
        else conversion.fits_schema(values.shape, schema)
    )


def _read_or_report(path: Path, request: ReadRequest) -> np.ndarray:
    """Return the example in the shape of `request.schema`, or zeros if it is unreadable."""
    try:
        values, _ = _read_resized(path, request._replace(failures=None))
        return conversion.reshape_to_schema(values[None], request.schema)[0]
    except (UserError, OSError) as error:
        request.report_failure(str(path), str(error))
        return np.zeros(request.schema.shape, "uint8")


def _read_resized(path: Path, request: ReadRequest) -> tuple[np.ndarray, InputMetadata]:
    values, metadata = read_example(path, request)
    if values.dtype.kind not in "biuf" or not values.size:
        raise UserError(f"{path} must hold real numbers; received {values.dtype} of shape {values.shape}.")
    if request.schema:
        _require_sample_rate(path, metadata.sample_rate, "the training data", request.schema.sample_rate)
    return _resize(values, request.input_shape) if _is_resizable(metadata) else values, metadata


def _require_sample_rate(path: Path, rate: int | None, reference: object, expected_rate: int | None) -> None:
    if rate and expected_rate and rate != expected_rate:
        raise UserError(f"{path} has a sample rate of {rate} Hz, and {reference} of {expected_rate} Hz. Resample one.")


def _is_resizable(metadata: InputMetadata) -> bool:
    return metadata.is_channels_last and metadata.modality != "signal"


def _resize(values: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    """Stretch the grid of an image or a volume to that of `shape`, by antialiased linear interpolation."""
    if not shape or len(shape) != values.ndim or shape[:-1] == values.shape[:-1]:
        return values
    import scipy.ndimage

    factors = np.array([*np.divide(shape[:-1], values.shape[:-1]), 1])
    smoothed = scipy.ndimage.gaussian_filter(values.astype("float32"), np.maximum(1 / factors - 1, 0) / 2)
    return scipy.ndimage.zoom(smoothed, factors, order=1, mode="nearest", grid_mode=True)


def _stack_examples(examples: Sequence[np.ndarray], file_names: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the stacked examples, and whether they are signals of unequal length that were zero-padded."""
    if len({example.shape for example in examples}) == 1:
        return np.stack(examples), False
    examples = [example.reshape(len(example), -1) if example.ndim == 1 else example for example in examples]
    if {example.ndim for example in examples} == {2} and len({example.shape[0] for example in examples}) == 1:
        examples = [example.T for example in examples]  # the axis of varying length is time
    first = examples[0]
    for example, file_name in zip(examples, file_names, strict=True):
        if example.ndim != 2 or example.shape[1:] != first.shape[1:]:
            raise UserError(
                f"{file_names[0]} has shape {first.shape} and {file_name} has {example.shape}. Only signals may "
                "differ in shape, and only in their length."
            )
    shape = len(examples), max(map(len, examples)), first.shape[1]
    memory.require_capacity(
        2 * 4 * math.prod(shape), f"Signals padded to the longest, of {shape[1]:,} steps,", "Truncate the longest."
    )
    padded = np.zeros(shape, "float32")
    for row, example in zip(padded, examples, strict=True):
        row[: len(example)] = example
    return padded, True
