"""The reader for tables with one example per row. It assigns columns to inputs, labels, splits and groups."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_capsnet.data import groups
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.inference import columns as column_rules
from keras_capsnet.data.inference import names
from keras_capsnet.data.raw_dataset import InputMetadata, RawDataset, RawSplit, ReadRequest, create_row_names
from keras_capsnet.data.readers.example_files import read_example_files
from keras_capsnet.data.readers.file_column import FileColumnResolver
from keras_capsnet.data.readers.table_cells import convert_to_strings, parse_numbers, resolve_columns
from keras_capsnet.data.readers.table_files import Table, iterate_table
from keras_capsnet.data.readers.table_inputs import InputColumnReader
from keras_capsnet.schema import InputSchema, get_primary_schema, list_inputs
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_EXPONENT_PATTERN = r"[+-]?\d\.\d+[eE][+-]\d+"
_SUMMARY_ROW_PATTERN = r"(grand )?totals?|sum|mean|average"


class MissingLabelsError(UserError):
    """No column of a table holds labels."""


def read_table_dataset(path: Path, request: ReadRequest) -> RawDataset:
    [raw] = iterate_table_dataset(path, request)
    return raw


def iterate_table_dataset(path: Path, request: ReadRequest, chunk_size: int | None = None) -> Iterator[RawDataset]:
    """Yield `chunk_size` rows at a time, or all. The roles that the columns have in the first chunk hold for all."""
    label, schema, options = request.options.label_column, _get_table_schema(request), request.options
    header_names = [*filter(None, [label]), *(names.LABEL_COLUMN_NAMES if request.lenient or not label else ())]
    if schema and schema.categories and not _has_positional_columns(schema):
        options = options.copy_options(categorical_columns=list(schema.categories))
    input_columns = options.columns or (schema and schema.columns) or ()
    resolver, row_count = None, 0
    for table in iterate_table(path, options, header_names, input_columns, chunk_size):
        resolver = resolver or FileColumnResolver(path, len(table.cells))
        yield (raw := _TableReader(path, table, row_count, resolver, request).read())
        request, row_count = create_follow_up_request(request, raw), row_count + len(table.cells)


def create_follow_up_request(request: ReadRequest, raw: RawDataset) -> ReadRequest:
    """Return the request that reads further rows of the dataset `raw` as its first table was read."""
    return request.override_options(**raw.inferred_options | raw.column_options)._replace(lenient=True)


def _get_table_schema(request: ReadRequest) -> InputSchema | None:
    return next((schema for schema in list_inputs(request.schema) if schema and schema.modality == "table"), None)


def _has_positional_columns(schema: InputSchema) -> bool:
    return schema.columns in (None, tuple(str(index + 1) for index in range(schema.size)))


class _TableReader:
    """Each step removes its columns from `unassigned`, by an option or by inference. The remainder are the inputs."""

    def __init__(
        self, path: Path, table: Table, first_row: int, resolver: FileColumnResolver, request: ReadRequest
    ) -> None:
        self.path, self.request, self.options, self.file_resolver = path, request, request.options, resolver
        self.table, self.has_header, self.images = table
        self.row_names = create_row_names(path, len(self.table), first_row)
        self.unassigned = list(self.table)
        self.notes: dict[str, str] = {}
        self.skipped: dict[str, str] = {}  # the reason for each column
        self.inferred_options: dict[str, Any] = {"file_column": ""}

    def read(self) -> RawDataset:
        if not self.request.lenient:
            resolve_columns(self.table, list(filter(None, self.options.ignore_columns or ())), self.path)
        requested_inputs = self._assign_columns(self._get_requested_inputs())
        label_columns = self._assign_columns(self._find_named_labels())
        split_columns = self._assign_columns(self._resolve_option("split_column", column_rules.find_split_column))
        file_columns = self._assign_columns(self._find_file_column())
        has_files = bool(file_columns or self.images)
        label_columns = label_columns or self._assign_columns(self._infer_label_columns(has_files))
        group_columns = self._find_group_columns(label_columns)
        self.inferred_options["label_column"] = ",".join(label_columns) or None
        self.inferred_options["split_column"] = "".join(split_columns)

        use_splits = split_columns and self.request.labeled
        row_splits = self._read_splits(*split_columns) if use_splits else np.full(len(self.table), "train")
        labels = self._read_labels(label_columns) if self.request.labeled else None
        files = self._read_files(file_columns, row_splits, labels) if has_files else None
        group_keys = self._read_groups(group_columns, files.splits["train"] if files else None)
        self.skipped |= dict.fromkeys(self._assign_columns(group_columns), "group key")
        if files and not requested_inputs and not isinstance(self.request.schema, dict):
            self.skipped |= dict.fromkeys(self.unassigned, "the files are the inputs; columns adds them")
            raw = files
        else:
            raw = self._read_input_columns(requested_inputs, label_columns, labels, files)
        examples = raw.splits["train"]._replace(groups=group_keys)
        by_reason = {
            reason: [name for name in self.skipped if self.skipped[name] == reason]
            for reason in dict.fromkeys(self.skipped.values())
        }
        if by_reason:
            self.notes["Skipped"] = "; ".join(
                f"{format_list(each, 20)} ({reason})" for reason, each in by_reason.items()
            )
        splits = dict.fromkeys(row_splits.tolist(), examples)
        return dataclasses.replace(
            raw,
            splits={split: examples.take(row_splits == split) for split in splits} if len(splits) > 1 else splits,
            label_names=label_columns if len(label_columns) > 1 or self.request.numeric_labels else None,
            inferred_options=self.inferred_options,
            notes=self.notes,
            group_columns=group_columns,
        )

    def _assign_columns(self, columns: list[str]) -> list[str]:
        self.unassigned = [name for name in self.unassigned if name not in columns]
        return columns

    def _resolve_option(self, option: str, infer: Callable[[pd.DataFrame], str | None]) -> list[str]:
        """Return the column that `option` names, or else the unassigned one that `infer` finds, as a list of 0 or 1."""
        name = getattr(self.options, option)
        if name is None or (name and self.request.lenient and not column_rules.find_column(self.table, name)):
            name = infer(self.table[self.unassigned])
        return resolve_columns(self.table, [name] if name else [], self.path)

    # Labels

    def _find_named_labels(self) -> list[str]:
        schema = get_primary_schema(self.request.schema)
        if not (self.request.labeled or self.has_header or schema.padded) and len(self.unassigned) == schema.size:
            return []
        if option := self.options.label_column:
            requested = [option] if column_rules.find_column(self.table, option) else option.split(",")
            if not self.request.lenient or all(column_rules.find_column(self.table, name) for name in requested):
                return resolve_columns(self.table, requested, self.path)
        return column_rules.find_labels_by_name(self.table[self.unassigned], self.path, self.request.numeric_labels)

    def _infer_label_columns(self, has_files: bool) -> list[str]:
        table, schema = self.table[self.unassigned], get_primary_schema(self.request.schema)
        has_extra_column = schema and (schema.padded or len(self.unassigned) > schema.size)
        if not self.request.labeled and (self.has_header or not has_extra_column):
            return []
        if has_files:
            columns = column_rules.find_file_table_labels(table)
        else:
            is_positional = not (self.has_header or self.request.numeric_labels)
            columns = column_rules.find_labels_by_position(table, self.path) if is_positional else []
        if columns or not self.request.labeled:
            return columns
        problem = "no column with a name such as 'label' or 'target'" if self.has_header else "no header"
        if self.request.numeric_labels:
            candidates = column_rules.find_measurement_columns(table, include_integers=True)
        else:
            candidates = column_rules.find_categorical_columns(table)
        hint = 'No column is categorical; to predict numbers, set task="regression" (--task regression).'
        hint = f"The labels could be in {format_list(list(map(repr, candidates)))}." if candidates else hint
        raise MissingLabelsError(f"{self.path} has {problem}. {hint} {column_rules.LABEL_COLUMN_HINT}")

    def _read_labels(self, columns: list[str]) -> np.ndarray:
        self.notes["Labels"] = f"the column{'s' * (len(columns) > 1)} {format_list(list(map(repr, columns)))}"
        if len(columns) > 1:
            return parse_numbers(self.table[columns], self.path, self.request)
        cells = self.table[columns[0]]
        if cells.isna().all():
            raise MissingLabelsError(f"The column {columns[0]!r} of {self.path} is empty. Add the labels.")
        if cells.isna().any() and not self.options.multi_label:
            raise UserError(f"Line {cells.isna().idxmax()} of {self.path} has no label. Add it, or remove the line.")
        last_label = str(cells.iloc[-1])
        if re.fullmatch(_SUMMARY_ROW_PATTERN, names.normalize_name(last_label)) and (cells == last_label).sum() == 1:
            raise UserError(
                f"Line {cells.index[-1]} of {self.path}, {last_label!r}, looks like a summary row. Remove it."
            )
        if self.request.numeric_labels:
            return parse_numbers(self.table[columns], self.path, self.request)
        # `numpy.savetxt` writes 1 as 1.000e+00, which is a string only where the column's name was expected.
        may_convert = column_rules.is_text(cells) and (self.options.strict is not False or not self.has_header)
        if may_convert and re.fullmatch(_EXPONENT_PATTERN, last_label) and cells.str.fullmatch(_EXPONENT_PATTERN).all():
            cells = pd.to_numeric(cells)
        return convert_to_strings(cells)

    # Splits and groups

    def _read_splits(self, column: str) -> np.ndarray:
        cells = convert_to_strings(self.table[column])
        if flagged := column_rules.infer_flagged_split(column, self.table[column]):
            cells = np.where(
                np.isin(np.char.lower(cells), ("1", "true")), flagged, "test" if flagged == "train" else "train"
            )
        splits = {value: names.infer_split(value) for value in set(cells)}
        if unknown := [value for value, split in splits.items() if split is None]:
            row = np.isin(cells, unknown).argmax()
            raise UserError(
                f"Line {self.table.index[row]} of {self.path} is in the split {str(cells[row])!r}. Use train, "
                f'validation or test; or, if the column {column!r} does not define splits, set split_column="".'
            )
        self.notes["Splits"] = f"the column {column!r}"
        return np.array([splits[value] for value in cells])

    def _find_group_columns(self, label_columns: list[str]) -> list[str]:
        if (group := self.options.group) is None:
            if self.request.group_columns is not None:
                return resolve_columns(self.table, self.request.group_columns, self.path)
            if not label_columns:
                return []
            labels = self.table[label_columns]
            return [name for name in self.unassigned if column_rules.is_group_key(name, self.table[name], labels)]
        is_column_name = group in self.table or re.fullmatch(r"[\w -]+", group)  # otherwise a regular expression
        column = column_rules.find_column(self.table, group) if is_column_name else None
        return [column] if column else []

    def _read_groups(self, columns: list[str], files: RawSplit | None) -> np.ndarray | None:
        if columns:
            suffix = ", inferred from its name and values" if self.options.group is None else ""
            self.notes["Groups"] = f"the column {' and '.join(map(repr, columns))}{suffix}"
            return np.stack([convert_to_strings(self.table[name]) for name in columns], axis=1)
        if not self.options.group:
            return groups.find_augmentation_groups(files, self.notes) if files and self.options.group is None else None
        identifiers = {
            f"the column {name!r}": convert_to_strings(self.table[name])
            for name in self.unassigned
            if column_rules.is_text(self.table[name])
        }
        if files:
            identifiers = {"the file paths": groups.get_relative_paths(files.names, self.path.parent), **identifiers}
        keys, description = groups.match_groups(self.options.group, identifiers, self.path)
        self.notes["Groups"] = f"the first match of {self.options.group} in {description}"
        matched = [name for name in self.unassigned if description == f"the column {name!r}"]
        self.skipped |= dict.fromkeys(
            self._assign_columns([name for name in matched if not column_rules.has_numbers(self.table[name])]),
            "group key",
        )
        return keys

    # Inputs

    def _get_requested_inputs(self) -> list[str]:
        schema = _get_table_schema(self.request)
        is_by_name = schema and schema.columns and (self.has_header or not _has_positional_columns(schema))
        requested = self.options.columns or (schema.columns if schema and is_by_name else None)
        return resolve_columns(self.table, requested, self.path) if requested else []

    def _find_file_column(self) -> list[str]:
        schema, shape = get_primary_schema(self.request.schema), self.request.input_shape
        if self.images or (
            self.options.file_column is None and (self.options.kind == "table" or len(shape or ()) == 1)
        ):
            return []
        ignored = self.options.ignore_columns or []
        columns = self._resolve_option(
            "file_column",
            lambda table: self.file_resolver.infer_column(table.drop(columns=ignored, errors="ignore"), schema),
        )
        if isinstance(self.request.schema, dict) and not columns:
            raise UserError(f"{self.path} has no column that names the input files. Set file_column (--file-column).")
        return columns

    def _read_files(self, columns: list[str], row_splits: np.ndarray, labels: np.ndarray | None) -> RawDataset:
        if self.images:
            contents = dict(zip(self.row_names, self.images, strict=True))
            images = EncodedImages(self.row_names, contents.__getitem__, failures=self.request.failures)
            return RawDataset({"train": RawSplit(images, labels, self.row_names)}, metadata=InputMetadata("image"))
        self.inferred_options["file_column"] = columns[0]
        self.notes["Files"] = f"those that the column {columns[0]!r} names"
        paths = self.file_resolver.resolve_paths(self.table[columns[0]], row_splits, self.request)
        request = self.request.override_options(columns=None, ignore_columns=None)
        return read_example_files(paths, labels, request._replace(schema=get_primary_schema(self.request.schema)))

    def _read_input_columns(
        self, requested: list[str], label_columns: list[str], labels: np.ndarray | None, files: RawDataset | None
    ) -> RawDataset:
        """Read the `requested` or the unassigned columns: as the only input, or as a table beside `files`."""
        request, row_names = self.request, files.splits["train"].names if files else self.row_names
        if files:
            request = request.override_options(kind="table", input_shape=None)._replace(
                schema=_get_table_schema(request)
            )
        reader = InputColumnReader(self.path, self.has_header, request)
        inputs, metadata = reader.read(self.table[requested or self.unassigned], bool(requested), np.asarray(row_names))
        self.skipped |= reader.skipped
        self.notes["Columns"] = format_list(reader.columns, 40)
        if not requested and len(label_columns) == 1:
            reader.check_label_copies(self.table, self.table[label_columns[0]])
        options: dict[str, Any] = {"categorical_columns": reader.categorical_columns or None}
        if not files:
            options |= {"kind": metadata.modality, "ignore_columns": list(reader.skipped)}
            options |= {"columns": metadata.columns} if metadata.columns else {}
            return RawDataset({"train": RawSplit(inputs, labels, row_names)}, None, metadata, column_options=options)
        file_name, table_name = files.metadata.modality or self.options.kind or "array", "columns"
        if isinstance(schemas := self.request.schema, dict):
            table_name, file_name = sorted(schemas, key=lambda name: len(schemas[name].shape))
        split = RawSplit({file_name: files.splits["train"].inputs, table_name: inputs}, labels, row_names)
        named_metadata = {file_name: files.metadata, table_name: metadata}
        return RawDataset({"train": split}, None, named_metadata, column_options=options | files.column_options)
