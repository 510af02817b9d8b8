"""The reader for directories: of class subdirectories, of splits, or of files with tables that label them."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_capsnet.data import groups
from keras_capsnet.data.inference import layouts, names
from keras_capsnet.data.raw_dataset import InputMetadata, RawDataset, RawSplit, ReadRequest
from keras_capsnet.data.readers import example_files, listing, tables
from keras_capsnet.data.readers.listing import is_image_name, list_entries, list_subdirectories
from keras_capsnet.schema import get_primary_schema, map_inputs
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_ANNOTATION_SUFFIXES = (".json", ".xml", ".yaml", ".yml", ".md", ".hdr", ".tfw", ".prj")


def read_directory(root: Path, request: ReadRequest) -> RawDataset:
    return _DirectoryReader(root, request).read(layouts.find_content_root(root))


def list_example_files(root: Path, request: ReadRequest) -> list[Path]:
    """Return the example files at any depth."""
    reader = _DirectoryReader(root, request)
    if not (files := reader.select_file_type(reader.list_files(root))):
        raise UserError(f"{root} contains no examples.")
    reader.warn_of_skipped()
    return files


def find_example_tables(directory: Path, request: ReadRequest) -> list[Path]:
    """Return the tables in `directory`, unless its files are themselves inputs for `request.schema`."""
    paths = layouts.find_tables(layouts.find_content_root(directory))
    if not paths or isinstance(request.schema, dict) or request.schema.modality == "table":
        return paths
    if request.schema.modality != "signal":
        return [path for path in paths if listing.get_suffix(path) in listing.PARQUET_SUFFIXES]
    return [] if example_files.is_example_for_model(paths[0], request) else paths


def _merge_metadata(path: Path, first: InputMetadata, other: InputMetadata) -> InputMetadata:
    """Return the metadata of an input over the first split and that of the table `path`."""
    if first.sample_rate != other.sample_rate or (first.modality == "signal" and first.columns != other.columns):
        raise UserError(
            f"The signals of {path} must have the sample rate and the channels of the training split, "
            f"{first.sample_rate or first.columns}; received {other.sample_rate or other.columns}."
        )
    return first._replace(padded=first.padded or other.padded)


def _iterate_named_labels(dataset: RawDataset) -> Iterator[tuple[str, str]]:
    for split in dataset.splits.values():
        yield from zip(np.asarray(split.names), map(str, np.asarray(split.labels)), strict=True)


class _DirectoryReader:
    def __init__(self, root: Path, request: ReadRequest) -> None:
        self.root, self.request, self.options = root, request, request.options
        self.skipped: dict[str, list[Path]] = {}  # by reason
        self.notes: dict[str, str] = {}

    def read(self, directory: Path) -> RawDataset:
        raw = self._read_labeled(directory)
        self.warn_of_skipped()
        skipped_notes = [raw.notes["Skipped"]] if raw.notes.get("Skipped") else []
        for reason, paths in self.skipped.items():
            skipped_notes.append(f"{format_list(list(map(self._format_path, paths)), 3)} ({reason})")
        if skipped_notes:
            self.notes["Skipped"] = "; ".join(skipped_notes)
        return dataclasses.replace(raw, notes={**raw.notes, **self.notes})

    def warn_of_skipped(self) -> None:
        for reason, paths in self.skipped.items():
            warnings.warn(f"Skipped, because {reason}: {format_list(paths)}.", stacklevel=2)

    def _format_path(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _record_skipped(self, paths: list[Path], reason: str) -> None:
        if paths:
            self.skipped.setdefault(reason, []).extend(paths)

    def _read_labeled(self, directory: Path) -> RawDataset:
        children, layout = list_subdirectories(directory), self.options.layout
        if splits := {} if layout == "classes" else layouts.find_split_directories(directory, layout == "splits"):
            others = [child for child in children if child not in splits.values()]
            self._record_skipped(others, "they are not a labeled split")
            self.notes["Splits"] = f"the directories {', '.join(map(self._format_path, splits.values()))}"
            split_roots = {split: layouts.find_content_root(path) for split, path in splits.items()}
            if all(map(layouts.has_class_directories, split_roots.values())):
                return self._read_class_directories(split_roots)
            return self._read_tables({split: self._find_single_table(path) for split, path in split_roots.items()})
        if layout == "splits":
            raise UserError(
                f'layout="splits" requires directories such as train and test, with class directories inside, but '
                f"{directory} has none."
            )
        table_paths = [] if layout else layouts.find_tables(directory)
        if layout or (
            layouts.has_class_directories(directory)
            and not (table_paths and (self.options.label_column or self.options.file_column))
        ):
            raw = self._read_class_directories({"train": directory})
            for path in table_paths:
                self._require_consistent_labels(path, raw)
            return raw
        if table_paths:
            split_tables = layouts.index_by_split(table_paths)
            others = [path for path in table_paths if split_tables and path not in split_tables.values()]
            self._record_skipped(others, "they are not named for a split")
            if len(split_tables) > 1:
                self.notes["Splits"] = f"the files {', '.join(map(self._format_path, split_tables.values()))}"
            return self._read_tables(split_tables or {"train": self._find_single_table(directory)})
        if children:
            raise UserError(
                f"{directory} contains {format_list([child.name for child in children])}, which look like splits, or "
                "images and their masks, with no class directories and no table of labels. Sort the files into class "
                'directories; or, if these are the classes, set layout="classes" (--layout).'
            )
        return self._read_class_directories({"train": directory})

    def _require_consistent_labels(self, table_path: Path, raw: RawDataset) -> None:
        """Reject directory labels that the table contradicts: the directories may be shards of a download."""
        try:
            with warnings.catch_warnings(action="ignore"):
                table_dataset = tables.read_table_dataset(table_path, self.request)
        except UserError:
            return
        directories = dict(_iterate_named_labels(raw))
        pairs = {
            (directories[name], label) for name, label in _iterate_named_labels(table_dataset) if name in directories
        }
        if len(pairs) > len({directory for directory, _ in pairs}):
            raise UserError(
                f"The labels in {table_path.parent} could be the names of its subdirectories, or those in "
                f'{table_path.name}, which differ. Pass the path of the table, or set layout="classes" (--layout).'
            )

    def _find_single_table(self, directory: Path) -> Path:
        if len(paths := layouts.find_tables(directory)) != 1:
            found = f"the tables {format_list(paths)}" if paths else "no table"
            raise UserError(
                f"{directory} has no class directories, and {found}. "
                "Create a directory for each class, or pass the path of one table."
            )
        return paths[0]

    def _read_tables(self, paths: dict[str, Path]) -> RawDataset:
        """Read one table per split. The options inferred from the training table apply to the others."""
        first_split, *other_splits = sorted(paths, key=lambda split: split != "train")
        raw = tables.read_table_dataset(paths[first_split], self.request)
        if not other_splits:
            return raw
        request = tables.create_follow_up_request(self.request, raw).override_options(split_column="")
        splits = {first_split: raw.splits["train"]}
        splits |= {name: split for name, split in raw.splits.items() if name != "train"}
        metadata = raw.metadata
        for split in other_splits:
            try:
                other = tables.read_table_dataset(paths[split], request)
            except tables.MissingLabelsError:
                self._record_skipped([paths[split]], "they have no labels")
                continue
            splits[split] = other.splits["train"]
            metadata = map_inputs(functools.partial(_merge_metadata, paths[split]), metadata, other.metadata)
        return dataclasses.replace(raw, splits=splits, metadata=metadata)

    def list_files(self, directory: Path) -> list[Path]:
        files = list(listing.walk_files(directory))
        masks = set() if self.options.keep_masks else names.find_masks(files, directory)
        self._record_skipped([file for file in files if file in masks], "they are masks (keep_masks keeps them)")
        return [file for file in files if file not in masks] if masks else files

    def select_file_type(self, files: list[Path]) -> list[Path]:
        """Return the images or, if array files predominate, those of the most common format."""
        selected, schema = list(filter(is_image_name, files)), get_primary_schema(self.request.schema)
        if len(selected) == len(files):
            return files
        formats = list(map(listing.get_array_format, files))
        counts = collections.Counter(filter(None, formats))
        use_images = schema.modality == "image" and selected if schema else 2 * len(selected) >= counts.total()
        file_type = "images"
        if counts and not use_images:
            # Text files often describe the examples beside them.
            most_common = max(
                sorted(counts), key=lambda name: counts[name] * (1 if listing.is_table_name(Path(f"a{name}")) else 2)
            )
            selected = [file for file, name in zip(files, formats, strict=True) if name == most_common]
            file_type = f"{most_common} files"
        others = sorted(set(files) - set(selected))
        unread = collections.Counter(listing.get_suffix(file) for file in others if not listing.is_example_name(file))
        for suffix, count in unread.most_common():
            if not selected or (count > len(selected) and suffix not in _ANNOTATION_SUFFIXES):
                example = next(file for file in others if listing.get_suffix(file) == suffix)
                raise UserError(
                    f"{self.root} holds {suffix} files, such as {self._format_path(example)}, and that format is not "
                    f"supported. Convert them to one of: {listing.SUPPORTED_FORMATS}."
                )
        self._record_skipped(others, f"they are not {file_type}")
        return selected

    def _read_class_directories(self, split_roots: dict[str, Path]) -> RawDataset:
        if isinstance(self.request.schema, dict):
            raise UserError(f"{self.root} has no table of files and columns, which a model with named inputs needs.")
        directory_splits = {child: split for split, root in split_roots.items() for child in list_subdirectories(root)}
        file_classes = {file: directory for directory in directory_splits for file in self.list_files(directory)}
        files = self.select_file_type(list(file_classes))
        nonempty = {file_classes[file] for file in files}
        for root in split_roots.values():
            if not nonempty.intersection(list_subdirectories(root)):
                raise UserError(
                    f"{root} has no class directories with examples. Create one for each class, or pass a table."
                )
            self._record_skipped(
                [path for path in list_entries(root) if path.suffix and is_image_name(path) and path.is_file()],
                "they are not in a class directory",
            )
        self._record_skipped([path for path in directory_splits if path not in nonempty], "they contain no examples")
        labels = np.array([file_classes[file].name for file in files])
        raw = example_files.read_example_files(files, labels, self.request)
        examples, self.notes["Labels"] = raw.splits["train"], "the directory names"
        if pattern := self.options.group:
            identifiers = {"the file paths": groups.get_relative_paths(examples.names, self.root)}
            examples = examples._replace(groups=groups.match_groups(pattern, identifiers, self.root)[0])
            self.notes["Groups"] = f"the first match of {pattern} in the file paths"
        elif pattern is None:
            examples = examples._replace(groups=groups.find_augmentation_groups(examples, self.notes))
        file_splits = np.array([directory_splits[file_classes[file]] for file in files])
        allow_nested = not self.options.layout and len(split_roots) == 1
        if nested_splits := layouts.find_nested_splits(list(directory_splits)) if allow_nested else {}:
            self.notes["Splits"] = "the subdirectories of each class"
            entries = (file_classes[file] / file.relative_to(file_classes[file]).parts[0] for file in files)
            file_splits = np.array([nested_splits.get(entry, "train") for entry in entries])
        splits: dict[str, RawSplit] = {
            split: examples.take(file_splits == split) for split in dict.fromkeys(file_splits.tolist())
        }
        return dataclasses.replace(raw, splits=splits)
