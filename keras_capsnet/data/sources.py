"""The format-independent stage of reading: validation, label encoding and fingerprints."""

import dataclasses
import functools
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsnet.data.conversion import require_finite
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.groups import compute_cluster_ids
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.raw_dataset import RawDataset, RawSplit, ReadRequest, TableCells, create_row_names
from keras_capsnet.data.readers import archives, dispatch, listing
from keras_capsnet.data.readers.objects import scenes
from keras_capsnet.schema import Target, list_inputs
from keras_capsnet.support.errors import UserError, raise_as_user_error
from keras_capsnet.tasks import TASKS, TaskSpec
from keras_capsnet.tasks.seen_examples import hash_strings

_MIN_ROWS_PER_POSSIBLE_ROW = 10


@dataclass(frozen=True, eq=False)
class Source:
    """The predefined splits of a data source, validated and with labels encoded for `target`."""

    name: str
    options: ReaderOptions  # the options that it was read with
    raw: RawDataset
    target: Target
    is_composed: bool = False  # whether the examples are scenes of templates

    @property
    def splits(self) -> dict[str, RawSplit]:
        return self.raw.splits

    def get_labels(self, split: str) -> np.ndarray:
        return np.asarray(self.splits[split].labels)

    @property
    def has_object_labels(self) -> bool:
        return TASKS[self.target.task_name].has_object_labels

    @property
    def image_files(self) -> EncodedImages | None:
        """The images of the first split, if the inputs are image files."""
        inputs = list_inputs(self.splits.get("train", next(iter(self.splits.values()))).inputs)[0]
        return inputs if isinstance(inputs, EncodedImages) else None

    @functools.cached_property
    def digests(self) -> dict[str, np.ndarray]:
        """A 64-bit content hash of each example, by split. Only exact duplicates have equal hashes."""
        return {split: _compute_digests(raw_split.inputs) for split, raw_split in self.splits.items()}

    @functools.cached_property
    def has_few_possible_rows(self) -> bool:
        """Whether this is a table whose columns allow so few rows that equal ones are no sign of a copied example."""
        inputs = self.splits["train"].inputs if "train" in self.splits else None
        if inputs is None or list_inputs(self.raw.metadata)[0].modality != "table":
            return False
        numbers, strings = (inputs.numbers, inputs.strings) if isinstance(inputs, TableCells) else (inputs, {})
        possible_count = 1
        for index, column in enumerate(numbers.T):
            possible_count *= len(set(strings[index]) if index in strings else np.unique(column))
            if _MIN_ROWS_PER_POSSIBLE_ROW * possible_count > len(numbers):
                return False
        return True

    @functools.cached_property
    def content_keys(self) -> dict[str, np.ndarray]:
        """A 64-bit key for each example, by split, which is equal for the copies of one example."""
        if not self.has_few_possible_rows:
            return self.digests
        return {
            name: np.arange(split.size, dtype="uint64") + (index << 48)
            for index, (name, split) in enumerate(self.splits.items())
        }

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the target's names, the labels and inputs, independent of the source's path."""
        digest = hashlib.sha256(ascii(self.target.names).encode())
        for split in sorted(self.splits):
            digest.update(split.encode() + self.get_labels(split).tobytes() + self.digests[split].tobytes())
            for inputs in list_inputs(self.splits[split].inputs)[1:]:
                digest.update(_compute_digests(inputs).tobytes())
        return digest.hexdigest()[:32]

    @functools.cached_property
    def group_fingerprint(self) -> str:
        """A hash of the assignment of training examples to groups, or "" if there are no groups."""
        groups = self.splits["train"].groups if "train" in self.splits else None
        if groups is None:
            return ""
        return hashlib.sha256(compute_cluster_ids(*groups.T).astype("int64").tobytes()).hexdigest()[:32]

    @functools.cached_property
    def cluster_ids(self) -> np.ndarray:
        """An integer for each training example, equal for the members of a group and for exact duplicates."""
        return self._compute_cluster_ids("train")

    def _compute_cluster_ids(self, split: str) -> np.ndarray:
        groups, digests = self.splits[split].groups, self.content_keys[split]
        # If all inputs are identical they would form a single cluster, and nothing could be held out.
        content_keys = np.arange(len(digests)) if (digests == digests[0]).all() else digests
        return compute_cluster_ids(content_keys, *(() if groups is None else groups.T))

    def get_example_and_cluster_names(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Return two string arrays (N,). A cluster is named after its first example's group, or else that example."""
        _, _, names, groups = self.splits[split]
        names = create_row_names(split, self.splits[split].size) if names is None else names
        group_names = names if groups is None else np.where(groups[:, 0].astype(str) == "", names, groups[:, 0])
        _, first_indices, inverse = np.unique(self._compute_cluster_ids(split), return_index=True, return_inverse=True)
        return names.astype(str), group_names.astype(str)[first_indices][inverse]


def read_source(
    source: str | Path,
    options: ReaderOptions,
    task: TaskSpec,
    schema: Any = None,
    group_columns: list[str] | None = None,
) -> Source:
    """Read the labeled examples of `source`: for training, or for an existing model with the input `schema`."""
    task.require_supported(options)
    request = ReadRequest(options, schema, True, schema is not None, group_columns, task.has_numeric_labels)
    if task.has_object_labels:
        return _read_object_source(source, request, task)
    raw = dispatch.read_raw_dataset(source, request)
    splits = {name: _validate_split(split, f"The {name} split of {source}") for name, split in raw.splits.items()}
    raw_labels = [np.asarray(split.labels) for split in splits.values()]
    if len({labels.shape[1:] for labels in raw_labels}) > 1:
        raise UserError(f"The splits of {source} have labels of different shapes. Use one encoding in all of them.")
    has_class_directories = "label_column" not in raw.inferred_options and raw_labels[0].dtype.kind == "U"
    use_literal_labels = (schema or has_class_directories) and not options.multi_label
    label_options = options.copy_options(literal_labels=True) if use_literal_labels else options
    target, all_labels = task.encode_labels(np.concatenate(raw_labels), raw.label_names, label_options, source)
    split_labels = np.split(all_labels, np.cumsum(list(map(len, raw_labels)))[:-1])
    splits = {name: splits[name]._replace(labels=labels) for name, labels in zip(splits, split_labels, strict=True)}
    if options.group:
        _validate_groups(splits, options.group, source, for_training=schema is None)
    return Source(str(source), options, dataclasses.replace(raw, splits=splits), target)


def _read_object_source(source: str | Path, request: ReadRequest, task: TaskSpec) -> Source:
    options = request.options
    if isinstance(raw := dispatch.read_object_source(source, request), dict):
        backgrounds = dispatch.list_images(options.backgrounds) if options.backgrounds else None
        return Source(
            str(source),
            options,
            *scenes.compose_dataset(source, raw, backgrounds, options.template_scale or 1, task),
            True,
        )
    target, _ = task.encode_labels(np.zeros(0), raw.label_names, options, source)
    if options.group:
        _validate_groups(raw.splits, options.group, source, for_training=request.schema is None)
    return Source(str(source), options, raw, target)


def infer_task(source: str | Path, task: str | None) -> str | None:
    """Return `task`, or if it is None and `source` has object annotations, the name of the task that learns them."""
    if task is None and dispatch.has_object_annotations(source):
        return next(name for name, spec in TASKS.items() if spec.has_object_labels)
    return task


def require_used_options(source: Source, options: ReaderOptions) -> None:
    """Raise a `UserError` if one of the user-provided `options` does not apply to this type of source."""
    path, raw = Path(source.name).expanduser(), source.raw
    has_images = source.image_files is not None
    has_table = "label_column" in raw.inferred_options or (source.has_object_labels and not source.is_composed)
    has_named_arrays = not has_images and next(iter(raw.splits.values())).names is None
    is_directory, is_workbook = path.is_dir() or archives.is_archive_name(path), listing.is_workbook_name(path)
    may_have_text = has_table or (is_directory and not has_images and not has_named_arrays)
    is_used = {
        **dict.fromkeys(("categorical_columns", "file_column", "split_column", "header"), has_table),
        **dict.fromkeys(("layout", "keep_masks"), is_directory),
        **dict.fromkeys(("ignore_columns", "decimal"), may_have_text),
        **dict.fromkeys(("backgrounds", "template_scale"), source.is_composed),
        "label_column": has_table or has_named_arrays,
        "columns": has_table or not has_images,
        "separator": may_have_text and not is_workbook,
        "sheet": has_table and (is_workbook or is_directory),
        "transpose": list_inputs(raw.metadata)[0].modality != "table",
        "kind": not has_images or options.kind == "image",
    }
    for name, applies in is_used.items():
        if (value := getattr(options, name)) and not applies:
            raise UserError(f"{name}={value!r} does not apply to {source.name}. Remove that option.")


def _validate_split(split: RawSplit, description: str) -> RawSplit:
    """Validate shapes and values. Return `split` with (N, 1) labels flattened and byte strings decoded."""
    inputs, labels = list_inputs(split.inputs)[0], np.asarray(split.labels)
    if labels.ndim not in (1, 2) or not getattr(inputs, "ndim", 1) or len(inputs) != len(labels):
        raise UserError(f"{description} has labels of shape {labels.shape}. Provide one label for each input.")
    if isinstance(inputs, np.ndarray) and (inputs.dtype.kind not in "biuf" or inputs.ndim < 2):
        raise UserError(
            f"{description} must be a numeric array with at least 2 axes; received {inputs.dtype} {inputs.shape}."
        )
    if not len(inputs):
        raise UserError(f"{description} has no examples.")
    if labels.dtype.kind not in "biufSU":
        raise UserError(f"{description} must have numbers or strings as labels; received {labels.dtype}.")
    require_finite(labels, False, "labels", split.names, description)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim == 2 and labels.dtype.kind not in "biuf":
        raise UserError(
            f"{description} has rows of {labels.dtype} labels. Provide one class name or one numeric vector per input."
        )
    with raise_as_user_error(f"{description} has labels that are not UTF-8", UnicodeDecodeError):
        return split._replace(labels=np.char.decode(labels) if labels.dtype.kind == "S" else labels)


def _validate_groups(splits: dict[str, RawSplit], group: str, source: str | Path, for_training: bool) -> None:
    if any(split.groups is None for split in splits.values()):
        raise UserError(f"{source} has no column, array or file names from which to take the group {group!r}.")
    groups = np.concatenate([np.asarray(split.groups)[:, 0] for split in splits.values()])
    if for_training and (group_count := len(np.unique(groups))) in (1, len(groups)):
        problem = "different for every example" if group_count > 1 else "the same for all examples"
        raise UserError(
            f"The group {group!r} is {problem} of {source}, as in {str(groups[0])!r}. Set group to a column or a "
            "regular expression whose value is equal for the examples of one patient, speaker or object."
        )


def _compute_digests(inputs: Any) -> np.ndarray:
    if isinstance(inputs, dict):  # rows with the same file are duplicates, whatever their columns
        return _compute_digests(list_inputs(inputs)[0])
    if isinstance(inputs, TableCells):
        hashes = map(hash_strings, inputs.strings.values())
        return _compute_digests(np.stack([_compute_digests(inputs.numbers), *hashes], axis=1))
    if isinstance(inputs, EncodedImages):
        return inputs.metadata.digests
    # A vectorized universal hash: the dot product, modulo 2**64, of each example's 32-bit words with fixed random keys.
    byte_count = inputs[0].nbytes
    chunk_size = max(2**20 // max(byte_count, 1), 1)
    keys = np.frombuffer(hashlib.shake_128(b"rows").digest(8 * math.ceil(byte_count / 4)), "<u8")
    chunks = (np.ascontiguousarray(inputs[start : start + chunk_size]) for start in range(0, len(inputs), chunk_size))
    padded = (np.pad(chunk.reshape(len(chunk), -1).view("uint8"), [(0, 0), (0, -byte_count % 4)]) for chunk in chunks)
    return np.concatenate([np.einsum("ij,j", chunk.view("<u4"), keys) for chunk in padded])
