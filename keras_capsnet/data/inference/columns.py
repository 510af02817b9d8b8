"""Inference of the role of each table column, from its name and the type of its cells."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from keras_capsnet.data.inference import names, row_modality
from keras_capsnet.data.raw_dataset import ReadRequest
from keras_capsnet.support.errors import UserError

LABEL_COLUMN_HINT = "Set label_column (--label-column)."
MISSING_MARKERS = ("NA", "N/A", "n/a", "na", "#N/A", "NaN", "nan", "NULL", "null", "None", "?", "-", ".")
BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}
MAX_CATEGORIES = 1000

_SAMPLE_ROWS = 64  # the rows that are checked before, or instead of, the whole column
_MIN_MONOTONIC_ROWS = 8  # a shorter column can be monotonic by chance
_MAX_COUNTER_RESETS = 20  # a counter that resets more often is a cyclic feature, such as the hour
_INDEX_WORDS = ("id", "index", "idx", "row", "no", "nr", "num", "number", "key", "uid", "uuid")
_RECORD_WORDS = ("case", "sample", "record", "serial", "sr", "sl", "s", "line", "item", "entry", "obs", "observation")
_SUBJECT_PATTERN = (
    r"(patient|subject|speaker|person|participant|individual|user|lesion|specimen|object|animal|donor|group)"
)
_NUMBER_PATTERN = r"\W*\d[\d\WeE]*"
_RANGE_PATTERN = r"[\d.]+ ?[-–] ?[\d.]+|[<>≤≥]=? ?[\d.]+|[\d.]+ ?\+"
_QUANTITY_PATTERN, _MAX_QUANTITY_CATEGORIES = r"[+-]?\d+([.,]\d+ ?| )[^\d\s]{1,6}", 12  # such as "5.3 kg"
_DATE_PATTERN = r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T].*)?|\d{1,2}:\d\d.*"


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """Return the column called `name`, or else the only one that matches it ignoring case and punctuation."""
    if name in table:
        return name
    matches = [column for column in table if names.normalize_name(column) == names.normalize_name(name)]
    return matches[0] if len(matches) == 1 else None


def is_text(cells: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(cells)


def has_numbers(cells: pd.Series) -> bool:
    """Return whether any cell is a number, in which case the others are errors. Dates and ranges do not count."""
    if not is_text(cells):
        return True
    distinct = pd.Series(cells.dropna().unique(), dtype=str)
    if len(distinct) > _MAX_QUANTITY_CATEGORIES and distinct.str.fullmatch(_QUANTITY_PATTERN).all():
        return True
    return bool(
        (distinct.str.fullmatch(_NUMBER_PATTERN) & ~distinct.str.fullmatch(_RANGE_PATTERN)).any()
    ) and not _has_dates(cells)


def _has_dates(cells: pd.Series) -> bool:
    return bool(cells.dropna().head(_SAMPLE_ROWS).astype(str).str.fullmatch(_DATE_PATTERN).all())


def has_categories(cells: pd.Series) -> bool:
    """Return whether the cells are words, and neither numbers, booleans nor markers of missing values."""
    if has_numbers(cells):
        return False
    return any(cell not in MISSING_MARKERS and cell.lower() not in BOOLEAN_VALUES for cell in cells.dropna().unique())


def has_fractions(cells: pd.Series) -> bool:
    if is_text(cells):
        return bool(cells.dropna().head(_SAMPLE_ROWS).astype(str).str.fullmatch(r"[+-]?\d*[.,]\d*[1-9]\d*").any())
    return cells.dtype.kind == "f" and bool(np.any(cells.to_numpy() > np.floor(cells.to_numpy())))


def is_candidate_key(cells: pd.Series) -> bool:
    """Return whether the column could identify its rows: its first values are nearly unique, and not fractional."""
    sample = cells.to_numpy()[:_SAMPLE_ROWS]
    return len(set(sample)) > 0.9 * len(sample) and not has_fractions(cells)


def find_measurement_columns(table: pd.DataFrame, include_integers: bool) -> list[str]:
    """Return the fractional columns and, with `include_integers`, the numeric ones with a magnitude above 1."""
    numeric = [name for name in table if not is_text(table[name])] if include_integers else []
    return [name for name in table if has_fractions(table[name]) or (name in numeric and table[name].abs().max() > 1)]


def find_labels_by_name(table: pd.DataFrame, path: Path, numeric_labels: bool) -> list[str]:
    """Return the column with a name such as "label", as a list of at most one.

    A column `y` is a feature next to `x` and `z` or to another label name, or if it is fractional in place of classes.
    """
    columns = {names.normalize_name(column): column for column in table}
    labels = [column for column in table if names.normalize_name(column) in names.LABEL_COLUMN_NAMES]
    if "y" in columns and (
        len(labels) > 1 or {"x", "z"} <= columns.keys() or (has_fractions(table[columns["y"]]) and not numeric_labels)
    ):
        labels.remove(columns["y"])
    if len(labels) > 1:
        raise UserError(f"In {path}, both {labels[0]!r} and {labels[1]!r} could hold the labels. {LABEL_COLUMN_HINT}")
    return labels


def find_categorical_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that have a few repeated values."""
    max_distinct = min(max(len(table) // 4, 2), len(table) - 1)
    return [name for name in table if not has_fractions(table[name]) and 1 < table[name].nunique() <= max_distinct]


def find_labels_by_position(table: pd.DataFrame, path: Path) -> list[str]:
    """Return the label column of a table without a header: the first, as in the UCR archive, or the last."""
    candidates = find_categorical_columns(table.iloc[:, sorted({0, table.shape[1] - 1})].dropna(axis=1))
    if len(labels := [name for name in candidates if is_text(table[name])] or candidates) > 1:
        raise UserError(
            f"{path} has no header, and its first column, {labels[0]}, or its last, {labels[1]}, could hold the "
            f"labels. {LABEL_COLUMN_HINT}"
        )
    return labels


def find_file_table_labels(table: pd.DataFrame) -> list[str]:
    """Return the label columns of a table of file names: its binary columns, or else its only other column."""
    candidates = table[
        [name for name in table if not (is_identifier(name, table[name]) or could_be_row_index(name, table[name]))]
    ]
    binary = [name for name in candidates if candidates[name].isin((0, 1)).all()]
    if len(binary) > 1 and (len(binary) == candidates.shape[1] or (candidates[binary].sum(axis=1) == 1).all()):
        return binary
    return list(candidates) if candidates.shape[1] == 1 else []


def infer_flagged_split(name: str, cells: pd.Series) -> str | None:
    """Return the split that a boolean column with a name like `is_valid` marks."""
    words = names.tokenize_name(name)
    is_flag = (words[:1] == ["is"] or words == ["train"]) and {str(cell).lower() for cell in cells.unique()} in (
        {"0", "1"},
        set(BOOLEAN_VALUES),
    )
    return names.infer_split(name) if is_flag else None


def find_split_column(table: pd.DataFrame) -> str | None:
    """Return the column whose values are split names, or else one called "split", which is validated later."""
    for name in table:
        if infer_flagged_split(name, table[name]):
            return name
        if is_text(table[name]) and len(values := table[name].dropna().unique()) <= 6:
            splits = {names.infer_split(str(value)) for value in values}
            has_split_name = re.fullmatch(r"split|set|subset|partition", names.normalize_name(name))
            if {"train", "test"} <= splits or (None not in splits and splits) or (has_split_name and splits - {None}):
                return name
    return next((name for name in table if names.normalize_name(name) == "split"), None)


def could_be_row_index(name: str, cells: pd.Series) -> bool:
    """Return whether an integer column is consecutive, strictly monotonic, or unique and named like an index."""
    if has_fractions(cells) or (is_text(cells) and not cells.astype(str).str.fullmatch(r"\d+").all()):
        return False
    values = pd.to_numeric(cells).to_numpy("float64")
    steps, is_unique = np.diff(values), is_candidate_key(cells) and len(np.unique(values)) == len(values)
    if len(values) >= _MIN_MONOTONIC_ROWS and np.isfinite(values).all():
        # A counter may restart for each class or split.
        is_counter = np.mean(steps == 1) > 0.75 and np.sum(steps < 0) < _MAX_COUNTER_RESETS
        if is_counter or (is_unique and np.ptp(values) == len(values) - 1) or (steps > 0).all() or (steps < 0).all():
            return True
    return is_unique and (_has_index_name(name) or names.tokenize_name(name)[-1] in _INDEX_WORDS)


def _has_index_name(name: str) -> bool:
    """Return whether the name can only be that of an index, as `case_no` is and `atomic_number` is not."""
    words = names.tokenize_name(name)
    return (
        not words
        or words[0] == "unnamed"
        or (words[-1] in _INDEX_WORDS and {*words} <= {*_INDEX_WORDS, *_RECORD_WORDS})
    )


def is_identifier(name: str, cells: pd.Series) -> bool:
    """Return whether a column is named like an entity identifier, such as `subject` or `store_id`."""
    pattern = rf"(.* )?(id|uid|uuid)|{_SUBJECT_PATTERN}s?( ?({'|'.join(_INDEX_WORDS)}|name|code))?"
    return bool(re.fullmatch(pattern, " ".join(names.tokenize_name(name)))) and not has_fractions(cells)


def is_group_key(name: str, cells: pd.Series, labels: pd.DataFrame) -> bool:
    """Return whether an identifier repeats, and either determines the label or is named like a subject."""
    if not is_identifier(name, cells) or not 2 < (group_count := cells.nunique()) < cells.count():
        return False
    if labels.groupby(cells).nunique().max(axis=None) == 1:
        return group_count > len(labels.drop_duplicates())  # otherwise it only duplicates the label
    name = names.normalize_name(name)
    return bool(re.match(_SUBJECT_PATTERN, name)) and (group_count > 4 or not name.startswith("group"))


def is_vector_column(cells: pd.Series) -> bool:
    """Return whether each cell holds a whole input, as space-separated numbers."""
    return is_text(cells) and bool(
        cells.head(8).astype(str).str.fullmatch(r"\[?\s*([-+.\deE]+,?\s+){7,}[-+.\deE]+\s*\]?").all()
    )


def find_non_inputs(table: pd.DataFrame, path: Path, request: ReadRequest, input_size: int | None) -> dict[str, str]:
    """Return the reason why each column that is no input is left out.

    A numeric column is left out only for its name, by `ignore_columns`, or to arrive at a known `input_size`.

    Raises:
        UserError: If a column could be a row index or a measurement.
    """
    options, numbered = request.options, row_modality.find_numbered_columns(list(table))
    ignored = {find_column(table, name) for name in options.ignore_columns or ()}
    reasons = {name: "ignore_columns" for name in table if name in ignored}
    if table.shape[1] == input_size and request.schema:
        return {}
    if table.shape[1] - len(reasons) == input_size:
        return reasons
    exempt = numbered | ignored | {find_column(table, name) for name in options.categorical_columns or ()}
    candidates = [name for name in table if name not in exempt]
    reasons |= {name: reason for name in candidates if (reason := _get_exclusion_reason(name, table[name]))}
    indices = [name for name in candidates if name not in reasons and could_be_row_index(name, table[name])]
    if input_size:
        words = [
            name
            for name in table
            if name not in reasons and (not has_numbers(table[name]) or is_identifier(name, table[name]))
        ]
        surplus = table.shape[1] - len(reasons) - input_size
        return reasons | dict.fromkeys([*words, *indices][: max(surplus, 0)], "beyond the input shape")
    if indices and options.ignore_columns is None:
        raise UserError(
            f"In {path}, the column {indices[0]!r} could number the rows, which would leak their order, or be a "
            f"measurement. Set ignore_columns={indices} (--ignore-columns {' '.join(map(repr, indices))}) "
            'to leave it out, or ignore_columns=[] (--ignore-columns "") to keep it.'
        )
    return reasons


def _get_exclusion_reason(name: str, cells: pd.Series) -> str | None:
    if _has_index_name(name) and could_be_row_index(name, cells):
        return "row index"
    if is_identifier(name, cells) and names.normalize_name(name) != "group":  # which may be a treatment
        return "identifier"
    if (is_text(cells) and cells.dropna().isin(MISSING_MARKERS).all()) or not cells.count():
        return "empty"
    if not has_categories(cells):
        return None
    if _has_dates(cells):
        return "date"
    return "free text" if cells.nunique() > min(cells.count() / 2, MAX_CATEGORIES) else None
