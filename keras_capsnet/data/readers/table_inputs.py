"""The input columns of a table: which they are, which modality a row has, and their values."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_capsnet.data.inference import columns as column_rules
from keras_capsnet.data.inference import names, row_modality
from keras_capsnet.data.raw_dataset import InputMetadata, ReadRequest, TableCells
from keras_capsnet.data.readers.table_cells import convert_to_strings, parse_numbers, resolve_columns
from keras_capsnet.data.readers.table_checks import QUOTE_HINT
from keras_capsnet.schema import InputSchema
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_DITTO_MARKS = ('"', "''", "\N{DITTO MARK}", "\N{RIGHT DOUBLE QUOTATION MARK}")


class InputColumnReader:
    """Reads one input from the columns of a table.

    Attributes:
        skipped: The reason why each column that is no input was left out.
        columns: The input columns, once `read` has returned.
        categorical_columns: Those of them that hold categories.
    """

    def __init__(self, path: Path, has_header: bool, request: ReadRequest) -> None:
        self.path, self.has_header, self.request, self.options = path, has_header, request, request.options
        self.skipped: dict[str, str] = {}
        self.columns: list[str] = []
        self.categorical_columns: list[str] = []

    def read(self, table: pd.DataFrame, are_requested: bool, row_names: np.ndarray) -> tuple[Any, InputMetadata]:
        """Return the inputs in `table`. Unless its columns `are_requested`, those that are no inputs are skipped."""
        table = table if are_requested else self._select_inputs(table)
        self.columns = list(table)
        if is_vector := column_rules.is_vector_column(cells := table.iloc[:, 0]) and table.shape[1] == 1:
            words = cells.astype(str).str.replace(r"[\[\],]", " ", regex=True).str.split(expand=True)
            table = words.apply(pd.to_numeric, errors="coerce").add_prefix(f"{cells.name} ")
        categorical = self._find_categorical(table)
        modality = self._get_requested_modality() or row_modality.infer_modality(
            table, categorical, self.has_header, self.path
        )
        if modality != "table":
            self._skip(dict.fromkeys(categorical, f"the rows are {modality}s"), should_warn=True)
            self.columns = [name for name in self.columns if name not in categorical]
            table = table.drop(columns=categorical)
            table = table if are_requested else table[row_modality.sort_numbered_columns(list(table)) or list(table)]
            values = parse_numbers(
                table, self.path, self.request, "trailing" if modality == "signal" else "nowhere", row_names
            )
            padded = bool(np.isnan(values).any())
            return np.nan_to_num(values) if padded else values, InputMetadata(modality, padded=padded)
        schema, self.categorical_columns = self.request.schema, categorical
        strings = {table.columns.get_loc(name): self._read_categories(table[name]) for name in categorical}
        allow_missing: Any = "nowhere" if schema and not schema.impute else "anywhere"
        values = parse_numbers(
            table.assign(**dict.fromkeys(categorical, np.nan)), self.path, self.request, allow_missing, row_names
        )
        metadata = InputMetadata("table", columns=list(table) if self.has_header and not is_vector else None)
        return TableCells(values, strings) if strings else values, metadata

    def check_label_copies(self, table: pd.DataFrame, labels: pd.Series) -> None:
        """Report a column whose categories correspond one to one to the labels, such as their names beside indices."""
        if self.request.lenient or self.request.input_shape or self.options.ignore_columns is not None:
            return
        for name in self.categorical_columns:
            cells = table[name]
            if cells.nunique() == labels.nunique() == len(pd.concat([cells, labels], axis=1).drop_duplicates()):
                message = (
                    f"In {self.path}, the column {name!r} gives the labels away: it has one value for each class. Set "
                    f"ignore_columns={[name]} (--ignore-columns {name!r}) to leave it out, or ignore_columns=[] "
                    '(--ignore-columns "") to keep it.'
                )
                label_words = {*names.LABEL_COLUMN_NAMES, *names.tokenize_name(str(labels.name))}
                if column_rules.has_numbers(labels) or label_words & set(names.tokenize_name(name)):
                    raise UserError(message)
                warnings.warn(message, stacklevel=2)

    def _get_requested_modality(self) -> str | None:
        if shape := self.request.input_shape:
            return InputSchema.from_shape(shape).modality
        return self.options.kind

    def _skip(self, reasons: dict[str, str], should_warn: bool = False) -> None:
        self.skipped |= reasons
        if reasons and should_warn and not self.request.lenient:
            warnings.warn(f"Skipped the non-numeric columns {format_list(list(reasons))} of {self.path}.", stacklevel=2)

    def _select_inputs(self, table: pd.DataFrame) -> pd.DataFrame:
        if vector_column := next((name for name in table if column_rules.is_vector_column(table[name])), None):
            self._skip({name: f"{vector_column} holds the inputs" for name in table if name != vector_column})
            return table[[vector_column]]
        size = int(np.prod(self.request.input_shape or 0))
        reasons = column_rules.find_non_inputs(table, self.path, self.request, size)
        is_text = {name: reason == "free text" and not names.is_name_column(name) for name, reason in reasons.items()}
        self._skip(reasons)
        self._skip({name: reasons[name] for name in reasons if is_text[name]}, should_warn=True)
        if not (columns := [name for name in table if name not in reasons]):
            raise UserError(
                f"{self.path} has no column of numbers or categories, and none that names files under "
                f"{self.path.parent.absolute()}. It has {format_list(list(table)) or 'only labels'}. Set columns or "
                "file_column."
            )
        return table[row_modality.sort_numbered_columns(columns) or columns]

    def _find_categorical(self, table: pd.DataFrame) -> list[str]:
        """Return the categorical columns. Those of a model or of the training table stay so, whatever their cells."""
        if (schema := self.request.schema) and schema.modality == "table":
            return [name for name, categories in zip(table, schema.column_categories, strict=False) if categories]
        requested = list(filter(None, self.options.categorical_columns or ()))
        requested = resolve_columns(table, requested, self.path) if not self.request.lenient else requested
        if self.request.lenient and self.options.kind == "table" and not schema:
            return [name for name in table if name in requested]
        return [name for name in table if name in requested or column_rules.has_categories(table[name])]

    def _read_categories(self, cells: pd.Series) -> np.ndarray:
        if (is_ditto := cells.isin(_DITTO_MARKS)).any():
            raise UserError(
                f"Line {is_ditto.idxmax()} of {self.path}, column {cells.name!r}, holds only a quote. " + QUOTE_HINT
            )
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        return convert_to_strings(pd.Series(distinct)).astype(object)[codes]
