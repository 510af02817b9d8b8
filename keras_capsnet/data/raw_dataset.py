"""The interface of the format readers: a `ReadRequest` in, a `RawDataset` out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.schema import count_examples, get_primary_schema, take_examples
from keras_capsnet.support.errors import UserError


class ReadRequest(NamedTuple):
    """The arguments that every reader takes.

    Attributes:
        options: The reader options.
        schema: The input schema, or that of each named input, of the model that will consume the examples, if that
            model exists already.
        labeled: If False, labels and splits are ignored, and the examples are returned in source order.
        lenient: Whether `options` were inferred from another table, and may name columns that this one lacks.
        group_columns: The group columns that were inferred from that other table.
        numeric_labels: Whether labels are quantities, and not names or indices.
        failures: If set, it collects the error of each unreadable example by name, and a placeholder is read.
    """

    options: ReaderOptions
    schema: Any = None
    labeled: bool = True
    lenient: bool = False
    group_columns: list[str] | None = None
    numeric_labels: bool = False
    failures: dict[str, str] | None = None

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """The shape of the primary input, if the model or an option fixes it."""
        return get_primary_schema(self.schema).shape if self.schema else tuple(self.options.input_shape or ()) or None

    def override_options(self, **overrides: Any) -> ReadRequest:
        return self._replace(options=self.options.copy_options(**overrides))

    def report_failure(self, name: str, message: str) -> None:
        """Record that the example `name` is unreadable, or raise a `UserError` if `failures` is unset."""
        if self.failures is None:
            raise UserError(message)
        self.failures.setdefault(name, message)


@dataclass(frozen=True, eq=False)
class TableCells:
    """The rows of a table with categorical columns."""

    numbers: np.ndarray  # (N, columns), with NaN in the categorical columns
    strings: dict[int, np.ndarray]  # (N,) for each categorical column by index, with "" for an empty cell

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, key: Any) -> TableCells:
        return TableCells(self.numbers[key], take_examples(self.strings, key))


class RawSplit(NamedTuple):
    """One split of a source, before decoding and reshaping."""

    inputs: Any  # an array as stored, `EncodedImages`, `TableCells`, or a dict of these for named inputs
    labels: np.ndarray | None  # (N,) names or numbers, or (N, k) numbers
    names: np.ndarray | None = None  # (N,) for `predict`: a file path, or a path and a row index
    groups: np.ndarray | None = None  # (N, k): examples with an equal value in any column belong to one group

    @property
    def size(self) -> int:
        return count_examples(self.inputs)

    def take(self, indices: np.ndarray | slice) -> RawSplit:
        """Return the examples selected by an index array, a boolean mask or a slice."""
        return RawSplit(*(None if field is None else take_examples(field, indices) for field in self))


class InputMetadata(NamedTuple):
    """What a file's format, header or name says about an input."""

    modality: str | None = None
    named_modality: str | None = None  # suggested by a name, such as `images`, but not fixed
    is_channels_last: bool = False  # whether the arrays have the shape of the input already
    columns: list[str] | None = None  # the names of a table's columns, or of a signal's channels
    padded: bool = False  # whether signals of unequal length were zero-padded at the end
    sample_rate: int | None = None


@dataclass(frozen=True)
class RawDataset:
    """The result of a reader, before label encoding and splitting."""

    splits: dict[str, RawSplit]  # a source without predefined splits has only "train"
    label_names: list[str] | None = None  # of the class indices, or of the columns of the labels
    metadata: Any = field(default_factory=InputMetadata)  # a dict for named inputs
    inferred_options: dict[str, Any] = field(default_factory=dict)  # fields of `ReaderOptions`
    column_options: dict[str, Any] = field(default_factory=dict)  # further ones, for other tables of the same dataset
    notes: dict[str, str] = field(default_factory=dict)  # lines of the summary, by heading
    group_columns: list[str] = field(default_factory=list)  # of a table


def create_row_names(prefix: object, row_count: int, start: int = 0) -> np.ndarray:
    """Return the names `prefix[start]`, `prefix[start + 1]`, ... as an object array."""
    return np.array([f"{prefix}[{index}]" for index in range(start, start + row_count)], object)
