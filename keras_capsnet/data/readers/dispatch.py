"""Selection of the reader for a path or a dataset name."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.inference import names
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.raw_dataset import RawDataset, RawSplit, ReadRequest, create_row_names
from keras_capsnet.data.readers import archives, arrays, directories, example_files, listing, objects, tables
from keras_capsnet.data.readers.objects import paths
from keras_capsnet.schema import get_primary_schema
from keras_capsnet.support.errors import UserError

MNIST_SAMPLE = "mnist_sample"
_MAX_IMAGE_CHANNELS = 4
_TFDS_NAME_PATTERN = r"[a-z]\w*(/[\w+.-]+)?(:[\d.*]+)?"  # name/config:version


def read_raw_dataset(source: str | Path, request: ReadRequest) -> RawDataset:
    """Read the labeled examples of `source` with the reader for its format."""
    if _is_dataset_name(source, request):
        return _read_named_dataset(str(source), request)
    with _open_path(source, request) as (path, rename_examples):
        if path.is_dir() and (files := arrays.find_array_files(path, request)):
            raw = _transpose_if_needed(arrays.read_array_files(files, request), request, files[0].name)
        elif path.is_dir():
            raw = _transpose_if_needed(directories.read_directory(path, request), request)
        elif listing.is_container_name(path):
            raw = _transpose_if_needed(arrays.read_array_file(path, request), request)
        elif listing.is_table_name(path):
            raw = _transpose_if_needed(tables.read_table_dataset(path, request), request)
        elif listing.is_example_name(path):
            raise UserError(
                f"{source} is one example. Pass a directory with a subdirectory for each class, or a table of labels."
            )
        else:
            raise _create_format_error(path)
    return dataclasses.replace(raw, splits={name: rename_examples(split) for name, split in raw.splits.items()})


def has_object_annotations(source: str | Path) -> bool:
    if not Path(source).expanduser().exists():
        return False
    with _open_path(source, request := ReadRequest(ReaderOptions())) as (path, _):
        return not _is_dataset_name(source, request) and objects.has_annotations(path)


def read_object_source(source: str | Path, request: ReadRequest) -> RawDataset | dict[str, list[np.ndarray]]:
    """Read the annotated frames of `source`, or if it has no annotations the photographs of each class."""
    with _open_path(source, request) as (path, rename_examples):
        if not objects.has_annotations(path) and (path.is_dir() or listing.is_image_name(path)):
            return objects.read_templates(path)
        raw = objects.read_annotated_frames(path, request)
    return dataclasses.replace(raw, splits={name: rename_examples(split) for name, split in raw.splits.items()})


def list_images(source: str | Path) -> EncodedImages:
    """Return the images in a directory or an archive, or one image."""
    with _open_path(source, ReadRequest(ReaderOptions())) as (path, _):
        files = [
            str(file) for file in (listing.walk_files(path) if path.is_dir() else [path]) if listing.is_image_name(file)
        ]
    if not files:
        raise UserError(f"{source} contains no images.")
    return EncodedImages(np.array(files, object))


def iterate_unlabeled(
    source: str | list[Path], request: ReadRequest, chunk_size: int
) -> Iterator[tuple[RawSplit, np.ndarray]]:
    """Yield the examples of a source or of example files in chunks, each with their keys in `request.failures`."""
    if isinstance(source, list):
        for split in _iterate_files(source, request, chunk_size):
            yield _transpose_if_needed(RawDataset({"train": split}), request).splits["train"], np.asarray(split.names)
        return
    if _is_dataset_name(source, request):
        for name, split in _read_named_dataset(
            str(source), request._replace(labeled=source == MNIST_SAMPLE)
        ).splits.items():
            split = split._replace(
                names=create_row_names(f"{source}:x_{name}", split.size) if split.names is None else split.names
            )
            for start in range(0, split.size, chunk_size):
                yield (chunk := split.take(slice(start, start + chunk_size))), np.asarray(chunk.names)
        return
    with _open_path(source, request) as (path, rename_examples):
        array_files = arrays.find_array_files(path, request) if path.is_dir() else []
        iterate_chunks = _iterate_frames if _reads_frames(request) else _iterate_chunks
        for split in iterate_chunks(path, array_files, request, chunk_size):
            raw = _transpose_if_needed(
                RawDataset({"train": split}), request, array_files[0].name if array_files else ""
            )
            yield rename_examples(raw.splits["train"]), np.asarray(split.names)


def _iterate_chunks(path: Path, array_files: list[Path], request: ReadRequest, chunk_size: int) -> Iterator[RawSplit]:
    is_dataset_file = path.is_file() and (listing.is_container_name(path) or listing.is_table_name(path))
    if is_dataset_file and example_files.is_example_for_model(path, request):
        is_dataset_file = False
    elif not is_dataset_file and path.is_file() and not listing.is_example_name(path):
        raise _create_format_error(path)
    table_paths = [path] if is_dataset_file and listing.is_table_name(path) else []
    table_paths = directories.find_example_tables(path, request) if path.is_dir() and not array_files else table_paths
    if table_paths:
        for table_path in table_paths:
            yield from (raw.splits["train"] for raw in tables.iterate_table_dataset(table_path, request, chunk_size))
    elif (array_files or is_dataset_file) and not isinstance(request.schema, dict):
        yield from arrays.iterate_unlabeled(array_files or [path], request, chunk_size)
    else:
        yield from _iterate_files(
            directories.list_example_files(path, request) if path.is_dir() else [path], request, chunk_size
        )


def _reads_frames(request: ReadRequest) -> bool:
    return get_primary_schema(request.schema).variable_size


def _iterate_frames(path: Path, array_files: list[Path], request: ReadRequest, chunk_size: int) -> Iterator[RawSplit]:
    """Yield images of any size: those of a directory without its annotations, or those of a stored array."""
    if array_files or (path.is_file() and listing.is_container_name(path)):
        for split in arrays.iterate_unlabeled(array_files or [path], request, 1):
            shape, channel_count = split.inputs.shape[1:], request.schema.shape[-1]
            if not request.schema.matches_shape(shape) or shape[1] <= _MAX_IMAGE_CHANNELS:
                raise UserError(
                    f"{path} must hold frames as (N, height, width, {channel_count}); received examples of shape "
                    f"{shape}. For one frame, add a first axis."
                )
            yield split
        return
    files = list(map(Path, paths.list_images(path))) if path.is_dir() else list(filter(listing.is_image_name, [path]))
    if not files:
        raise UserError(f"{path} has no frames. Pass images, a directory of images, or a .npy file of frames.")
    yield from _iterate_files(files, request, chunk_size)


def _iterate_files(files: list[Path], request: ReadRequest, chunk_size: int) -> Iterator[RawSplit]:
    if isinstance(request.schema, dict):
        raise UserError(f"The model has the inputs {list(request.schema)}, so it needs a table of files and columns.")
    for chunk in itertools.batched(files, chunk_size, strict=False):
        read_files = example_files.read_image_files if _reads_frames(request) else example_files.read_example_files
        yield read_files(chunk, None, request).splits["train"]


def _create_format_error(path: Path) -> UserError:
    return UserError(
        f"{path} has the format {listing.get_suffix(path)}, which is not supported. Pass a directory or an archive, "
        f"or convert it to one of: {listing.SUPPORTED_FORMATS}."
    )


def _is_dataset_name(source: str | Path, request: ReadRequest) -> bool:
    path = Path(source).expanduser()
    is_tfds_name = (
        isinstance(source, str) and re.fullmatch(_TFDS_NAME_PATTERN, source) and not path.suffix[1:2].isalpha()
    )
    return source == MNIST_SAMPLE or bool(is_tfds_name and (request.options.data_dir is not None or not path.exists()))


def _read_named_dataset(name: str, request: ReadRequest) -> RawDataset:
    if name == MNIST_SAMPLE:
        return arrays.read_mnist_sample(request)
    from keras_capsnet.data.readers.tfds import read_tfds_dataset  # tensorflow-datasets takes seconds to import

    return _transpose_if_needed(read_tfds_dataset(name, request), request, name)


@contextlib.contextmanager
def _open_path(source: str | Path, request: ReadRequest) -> Iterator[tuple[Path, Callable[[RawSplit], RawSplit]]]:
    """Yield the path of the content, and a function that names its examples after `source`.

    An archive is extracted. Errors then refer to `source` too, and not to the temporary directory.
    """
    if not (path := Path(source).expanduser()).exists():
        raise UserError(f"{source} does not exist.")
    if not (path.is_file() and archives.is_archive_name(path)):
        yield path, lambda split: split
        return
    root = content = archives.extract_archive(path)
    while (
        content.is_dir()
        and len(entries := listing.list_entries(content)) == 1
        and not arrays.find_array_files(content, request)
    ):
        if entries[0].is_dir() and not arrays.find_array_files(entries[0], request):
            break
        content = entries[0]  # a single file, or a directory of array files

    def rename_examples(split: RawSplit) -> RawSplit:
        renamed = [name.replace(str(root), str(path), 1) for name in (() if split.names is None else split.names)]
        return split._replace(names=np.array(renamed, object)) if renamed else split

    try:
        yield content, rename_examples
    except UserError as error:
        raise UserError(str(error).replace(str(root), str(path))) from error


def _transpose_if_needed(raw: RawDataset, request: ReadRequest, dataset_name: str = "") -> RawDataset:
    """Swap height and width if the `transpose` option is True, or if it is unset and `dataset_name` implies it."""
    transpose = request.options.transpose
    if not (names.is_transposed(dataset_name) if transpose is None else transpose):
        return raw

    def transpose_images(inputs: Any) -> Any:
        if isinstance(inputs, dict):  # the files come first
            return inputs | {name: transpose_images(inputs[name]) for name in list(inputs)[:1]}
        if isinstance(inputs, EncodedImages):
            return dataclasses.replace(inputs, transposed=True)
        side = round(inputs.shape[1] ** 0.5)
        return (inputs.reshape(len(inputs), side, -1) if inputs.ndim == 2 else inputs).swapaxes(1, 2)

    splits = {name: split._replace(inputs=transpose_images(split.inputs)) for name, split in raw.splits.items()}
    return dataclasses.replace(raw, splits=splits, notes={**raw.notes, "Transposed": "rows and columns are swapped"})
