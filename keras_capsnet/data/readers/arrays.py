"""The reader for datasets of named arrays: NumPy, MATLAB, HDF5 and IDX files, and the bundled MNIST sample."""

import re
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsnet.data.conversion import fits_schema
from keras_capsnet.data.inference import layouts, names
from keras_capsnet.data.raw_dataset import InputMetadata, RawDataset, RawSplit, ReadRequest, create_row_names
from keras_capsnet.data.readers import array_files, listing
from keras_capsnet.data.readers.idx import read_idx
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_NAME_ARRAYS = ("class_names", "target_names")


class _ArrayCollection:
    """The arrays of one file, or those of several under names that begin with their file's."""

    def __init__(self, files: list[Path]) -> None:
        self.location = files[0] if len(files) == 1 else files[0].parent
        self.entries: dict[str, tuple[Mapping[str, Any], str, Path]] = {}
        for path in reversed(files):
            if not listing.is_container_name(path):  # a decompressed IDX file next to its `.gz` counts once
                self.entries[path.name.lower().removesuffix(".gz")] = {}, "", path
                continue
            arrays = array_files.open_arrays(path)
            for name in arrays:
                is_qualified = len(files) == 1 or name == path.stem
                self.entries[name if is_qualified else f"{path.stem}/{name}"] = arrays, name, path

    def read(self, key: str) -> np.ndarray:
        arrays, name, path = self.entries[key]
        return array_files.read_array(arrays, name, path) if name else read_idx(path)

    def open(self, key: str) -> Any:
        """Return the array, or a view that reads only the rows that are indexed."""
        arrays, name, path = self.entries[key]
        return arrays[name] if listing.get_array_format(path) in (".npy", "HDF5") else self.read(key)


def read_mnist_sample(request: ReadRequest) -> RawDataset:
    with resources.as_file(resources.files("keras_capsnet.data") / "mnist_sample.npz") as path:
        return read_array_files([path], request)


def find_array_files(directory: Path, request: ReadRequest) -> list[Path]:
    """Return the IDX files in `directory`, or else its array files if they are named for roles or splits."""
    entries = listing.list_entries(directory)
    idx_files = [path for path in entries if re.search(r"idx\d", path.name.lower()) and path.is_file()]
    if idx_files := [path for path in idx_files if "ubyte" in path.name or not listing.is_example_name(path)]:
        return idx_files
    files = [
        path
        for path in filter(listing.is_container_name, entries)
        if names.infer_array_role(path.stem) or names.infer_split(path.stem) or path.stem in _NAME_ARRAYS
    ]
    if "labels" in {names.infer_array_role(path.stem) for path in files}:
        return files
    is_dataset = request.labeled and not listing.list_subdirectories(directory) and not layouts.find_tables(directory)
    return files if is_dataset else []


def read_array_file(path: Path, request: ReadRequest) -> RawDataset:
    """Read one file. If it is named like `x_train.npy`, read the other files of its dataset with it."""
    has_siblings = listing.get_array_format(path) == ".npy" or path.stem.lower().endswith(("_x", "_y"))
    files = find_array_files(path.parent, request) if has_siblings and names.infer_array_role(path.stem) else []
    raw = read_array_files(files or [path], request)
    split = names.infer_split(path.stem) if request.schema else None  # `evaluate x_train.npy` means that split only
    return RawDataset({split: raw.splits[split]}, raw.label_names) if split and split in raw.splits else raw


def read_array_files(files: list[Path], request: ReadRequest) -> RawDataset:
    """Read `files` as one labeled dataset."""
    collection, splits, notes, group = _ArrayCollection(files), {}, {}, request.options.group
    for split, roles in _assign_roles(collection, request).items():
        inputs, labels = collection.read(roles["inputs"]), collection.read(roles["labels"])
        if labels.ndim == 2 and inputs.ndim and len(labels) != len(inputs) and labels.shape[1] in inputs.shape:
            labels = labels.T if len(labels) == 1 or len(labels) != inputs.shape[-1] else labels  # a row vector
        if inputs.ndim > 1 and labels.ndim and len(inputs) != len(labels) == inputs.shape[-1]:
            inputs = np.moveaxis(inputs, -1, 0)  # MATLAB's convention has the examples on the last axis
        matches = (key for key in collection.entries if group and group in key and _get_split(key) == split)
        group_key = roles.get("groups") if group is None else next(matches, None)
        groups = collection.read(group_key).astype(str).reshape(-1, 1) if group_key else None
        if groups is not None:
            if len(groups) != len(inputs):
                raise UserError(
                    f"In {collection.location}, {group_key} has {len(groups):,} values. Provide one for each input."
                )
            notes["Groups"] = f"the array {group_key!r}"
        splits[split] = RawSplit(inputs, labels, None, groups)
    names_key = "target_names" if request.numeric_labels else "class_names"
    label_names = None
    if names_key in collection.entries:
        label_names = [
            (name.decode() if isinstance(name, bytes) else str(name)).strip()
            for name in collection.read(names_key).flat
        ]
    metadata = InputMetadata(named_modality=names.infer_array_modality(roles["inputs"]))
    return RawDataset(splits, label_names, metadata, notes=notes)


def iterate_unlabeled(files: list[Path], request: ReadRequest, chunk_size: int) -> Iterator[RawSplit]:
    """Yield the inputs of `files` in chunks."""
    collection = _ArrayCollection(files)
    for roles in _assign_roles(collection, request).values():
        inputs, location = collection.open(key := roles["inputs"]), collection.location
        prefix = location if listing.get_array_format(location) == ".npy" else f"{location}:{key}"
        if inputs.ndim < 2 or not len(inputs):
            raise UserError(f"{prefix} must have an axis of examples and another axis; received {inputs.shape}.")
        if not fits_schema(inputs.shape[1:], request.schema) and fits_schema(inputs.shape[:-1], request.schema):
            inputs = np.moveaxis(collection.read(key), -1, 0)
        for start in range(0, len(inputs), chunk_size):
            with array_files.convert_read_errors(location):
                chunk = np.asarray(inputs[start : start + chunk_size])
            yield RawSplit(chunk, None, create_row_names(prefix, len(chunk), start))


def _get_split(key: str) -> str:
    return names.infer_split(key) or "train"


def _assign_roles(collection: _ArrayCollection, request: ReadRequest) -> dict[str, dict[str, str]]:
    """Return the keys by split and role, from the options or from names such as `x_train` and `t10k-labels-idx1`."""
    keys, options, assignments = list(collection.entries), request.options, dict[str, dict[str, str]]()
    if not request.labeled and len(keys) == 1:
        return {"train": {"inputs": keys[0]}}
    # Several `columns` are those of the table that a model was trained on.
    columns = () if request.lenient and len(options.columns or ()) > 1 else options.columns or ()
    requested_roles: dict[str, str] = {}
    for requested_role, name in [*(("inputs", name) for name in columns), ("labels", options.label_column)]:
        matches = [key for key in keys if name and (key == name if name in keys else names.has_words(key, name))]
        if name and not matches and not request.lenient:
            raise UserError(f"{collection.location} has no array {name!r}; it has {format_list(keys)}.")
        requested_roles |= dict.fromkeys(matches, requested_role)
    for key in keys:
        named_role = names.infer_array_role(key)
        role = requested_roles.get(key, None if named_role in requested_roles.values() else named_role)
        if role and (other_key := assignments.setdefault(_get_split(key), {}).setdefault(role, key)) != key:
            option = {"inputs": "columns (--columns)", "labels": "label_column (--label-column)"}.get(role)
            raise UserError(
                f"In {collection.location}, both {other_key} and {key} could be the {_get_split(key)} {role}. "
                + (f"Set {option} to one of them." if option else "Keep one.")
            )
    required_roles = {"inputs", "labels"} if request.labeled else {"inputs"}
    if not assignments or not all(required_roles <= roles.keys() for roles in assignments.values()):
        raise UserError(
            f"{collection.location} must hold inputs and labels for each split, named like x_train and y_train; it "
            f"holds {format_list(keys) or 'nothing'}. For other names, set columns and label_column to them."
        )
    return assignments
