"""The modality of a table's rows, from the names of its columns and of its file."""

import collections
import math
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from keras_capsnet.data.inference import names, shapes
from keras_capsnet.schema import InputSchema
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_MIN_NUMBERED_COLUMNS = 16
_NUMBER_PATTERN = r"\d+(?:\.\d+)?"
_PREFIX_PATTERNS = {
    "image": r"(pixel|pix|px).*|image",
    "signal": r"t|time|step|time ?step|sample|frame|lag|day|week|hour|signal|wavelength|nm",
    "table": r"features?|feat|sensor|gene|snp|rs|marker|item|question|q|attribute",
}


def find_numbered_columns(columns: Sequence[str]) -> set[str]:
    """Return the largest set of columns whose names differ only by a number. These are never identifiers or indices."""
    templates = [re.sub(_NUMBER_PATTERN, "#", column) for column in columns]
    most_common, count = collections.Counter(templates).most_common(1)[0] if templates else ("", 0)
    if count < _MIN_NUMBERED_COLUMNS:
        return set()
    return {column for column, template in zip(columns, templates, strict=True) if template == most_common}


def sort_numbered_columns(columns: Sequence[str]) -> list[str] | None:
    """Sort names such as `t0`, `t1`, ... numerically. Return None unless they all differ only by a number."""
    if len(columns) < 2 or len({re.sub(_NUMBER_PATTERN, "#", column) for column in columns}) > 1:
        return None
    return sorted(columns, key=lambda column: list(map(float, re.findall(_NUMBER_PATTERN, column))))


def infer_modality(table: pd.DataFrame, categorical: Sequence[str], has_header: bool, path: Path) -> str:
    """Return "table" for individually named columns. Numbered ones may be steps or pixels, if their prefix says so."""
    numeric = [name for name in table if name not in categorical]
    if not has_header and not categorical and re.search(r"_(TRAIN|TEST)\.(tsv|txt)$", path.name):
        return "signal"  # the UCR archive
    if not (numbered := set(sort_numbered_columns(numeric) or ()) or find_numbered_columns(numeric)):
        return "table"
    first_name = names.normalize_name(min(numbered))
    prefix = "pixel" if re.fullmatch(r"\d+x\d+", first_name) else re.sub(r" ?\d+ ?", "", first_name)
    modality = next((name for name, pattern in _PREFIX_PATTERNS.items() if re.fullmatch(pattern, prefix)), None)
    others = [name for name in numeric if name not in numbered]
    if modality == "table" or (len(numbered) < shapes.MIN_SIGNAL_LENGTH and (others or categorical or not modality)):
        return "table"
    if others:
        modality = modality or "signal"
        raise UserError(
            f'{path} has {len(numbered):,} numbered columns beside {format_list(others)}. Set kind="table" (--kind '
            f'table) to read all as separate features; or kind="{modality}" and ignore_columns={others[:20]} to read '
            f"the numbered ones as one {modality}."
        )
    if modality == "image" and math.isqrt(len(numbered)) ** 2 != len(numbered):
        raise UserError(
            f"The {len(numbered):,} pixel columns of {path} are no square grayscale image. Set input_shape "
            "(--input-shape) to its height, width and channels, with the channels of each pixel in adjacent columns."
        )
    if modality:
        return modality
    sample = table[numeric].head(64).apply(pd.to_numeric, errors="coerce").to_numpy("float32")
    return InputSchema.from_shape(shapes.infer_shape(sample, None, None, path)).modality
