"""Detection of the table column that holds file names, and resolution of those names to paths."""

from pathlib import Path

import numpy as np
import pandas as pd

from keras_capsnet.data.inference import columns as column_rules
from keras_capsnet.data.inference import names, row_modality
from keras_capsnet.data.raw_dataset import ReadRequest
from keras_capsnet.data.readers.listing import FileIndex, has_image_suffix
from keras_capsnet.data.readers.table_cells import convert_to_strings
from keras_capsnet.schema import InputSchema
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_BASE_SCAN_LIMIT, _SCAN_LIMIT_PER_ROW = 10_000, 5  # directory entries
_SAMPLE_SIZE = 12  # the names that are looked up to test a column


class FileColumnResolver:
    """Finds the files that the table at `path`, of `row_count` rows, refers to."""

    def __init__(self, path: Path, row_count: int) -> None:
        self.path, self.index = path, FileIndex(path.parent, _BASE_SCAN_LIMIT + _SCAN_LIMIT_PER_ROW * row_count)

    def infer_column(self, table: pd.DataFrame, schema: InputSchema | None) -> str | None:
        """Return the column whose values have an image suffix, or else the one whose values name existing files."""
        text_columns = [name for name in table if column_rules.is_text(table[name]) and table[name].count()]
        columns = [name for name in text_columns if has_image_suffix(str(table[name].dropna().iloc[0]))]
        columns = columns or self._find_columns_by_lookup(table, schema)
        columns = [name for name in columns if not set(names.tokenize_name(name)) & {"mask", "segmentation"}] or columns
        columns = [name for name in columns if name in text_columns] or columns
        if len(columns) > 1:
            raise UserError(
                f"In {self.path}, the columns {format_list(columns)} could all name the files. Set file_column "
                "(--file-column)."
            )
        return columns[0] if columns else None

    def _find_columns_by_lookup(self, table: pd.DataFrame, schema: InputSchema | None) -> list[str]:
        """Return the columns that name existing files. A match may be accidental, so features make it ambiguous."""
        numbered = row_modality.find_numbered_columns(list(table))
        candidates = [name for name in table if name not in numbered and not name.startswith("unnamed ")]
        columns = [
            name
            for name in candidates
            if column_rules.is_candidate_key(table[name]) and self._has_matching_files(table[name])
        ]
        if not columns:
            return []
        measurements = column_rules.find_measurement_columns(
            table.drop(columns=columns), include_integers=not column_rules.is_text(table[columns[0]])
        )
        if schema:
            return [] if len(measurements) >= schema.size else columns
        if len(measurements) > 1:
            raise UserError(
                f"In {self.path}, the inputs could be the files that the column {columns[0]!r} names, or the numbers "
                f'in {format_list(measurements)}. Set file_column={columns[0]!r} or file_column="" (--file-column).'
            )
        return columns

    def _has_matching_files(self, cells: pd.Series) -> bool:
        sample = convert_to_strings(cells.iloc[:: max(len(cells) // _SAMPLE_SIZE, 1)])
        if not self.index.has_any(sample) and not any("/" in name for name in sample):
            return False
        match_rate = np.mean([bool(name and self.index.find_matches(name)) for name in sample])
        return bool(match_rate >= (0.5 if column_rules.is_text(cells) else 1))

    def resolve_paths(self, cells: pd.Series, row_splits: np.ndarray, request: ReadRequest) -> list[Path]:
        """Return the file of each row. If several files match, the split of the table or of the row selects one."""
        paths, lines_by_path = [], dict[Path, int]()
        table_split = names.infer_split(self.path.stem)
        for line, name, split in zip(cells.index, convert_to_strings(cells).tolist(), row_splits, strict=True):
            if not (matches := self.index.find_matches(name, table_split or split)) and self.index.max_entries:
                self.index = FileIndex(self.path.parent)  # retry without the scan limit
                matches = self.index.find_matches(name, table_split or split)
            paths.append(matches[0] if len(matches) == 1 else self.path.parent / name)
            if len(matches) != 1:
                problem = (
                    f"could be any of {format_list(matches)}"
                    if matches
                    else f"is not under {self.path.parent.absolute()}"
                )
                request.report_failure(
                    str(paths[-1]),
                    f"Line {line} of {self.path}: the file {name!r} {problem}. Use its path relative to the table; "
                    f'or, if the column {cells.name!r} does not name the inputs, set file_column="".',
                )
            if request.labeled and lines_by_path.setdefault(paths[-1], line) != line:
                raise UserError(
                    f"Lines {lines_by_path[paths[-1]]} and {line} of {self.path} both name {name!r}. Keep one; with "
                    "multi_label, put all labels of an image in one cell, as cat;dog."
                )
        return paths
