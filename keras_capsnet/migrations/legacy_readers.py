"""The reader options that restore what earlier formats inferred. Formats 1 to 3 stored neither schema nor splits."""

import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsnet.data import loading, splits
from keras_capsnet.data.dataset import DatasetMetadata
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.inference import columns, names
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.readers import listing, table_files
from keras_capsnet.data.sources import Source
from keras_capsnet.data.statistics import infer_value_range
from keras_capsnet.layers.input_scaling import BYTE_RANGE
from keras_capsnet.migrations.models import create_legacy_schema, upgrade_schema
from keras_capsnet.schema import InputSchema

FORMAT_6_OPTIONS = {"full_depth": False, "strict": False}


def upgrade_options(options: ReaderOptions, input_shape: list[int], has_groups: bool) -> ReaderOptions:
    """Return the options under which a run of formats 1 to 6 gets its examples.

    Those formats chose a modality and dropped columns by statistics of the values. The run's `input_shape` fixes both.
    """
    legacy = {**FORMAT_6_OPTIONS, "input_shape": input_shape, **({} if has_groups else {"group": ""})}
    return options.copy_options(**{name: value for name, value in legacy.items() if getattr(options, name) is None})


def infer_options(source: str, options: ReaderOptions, infer_layout: bool = True) -> ReaderOptions:
    """Return `options`, with an explicit value for each unset option that formats 1 to 3 inferred differently."""
    path = Path(source).expanduser()
    legacy: dict[str, Any] = {"transpose": False, "literal_labels": True, "group": "", **FORMAT_6_OPTIONS}
    if path.is_dir() and infer_layout:
        while len(children := listing.list_subdirectories(path)) == 1 and listing.list_subdirectories(children[0]):
            path = children[0]
        has_splits = any(names.is_split_name(child.name) and listing.list_subdirectories(child) for child in children)
        legacy |= {"layout": "splits" if has_splits else "classes", "keep_masks": True}
    elif path.is_file() and listing.is_table_name(path):
        legacy |= _infer_column_options(path, options)
    overrides = {name: value for name, value in legacy.items() if getattr(options, name) in (None, False)}
    return options.copy_options(**overrides)


def _infer_column_options(path: Path, options: ReaderOptions) -> dict[str, Any]:
    label_names = [names.normalize_name(options.label_column)] if options.label_column else names.LABEL_COLUMN_NAMES
    table = table_files.read_table(path, options.copy_options(**FORMAT_6_OPTIONS), label_names).cells

    def match_columns(pattern: str) -> list[str]:
        return [name for name in table if re.fullmatch(pattern, names.normalize_name(name))]

    label_columns = match_columns("|".join(map(re.escape, label_names)))[:1]
    split_columns = match_columns(r"split|set|subset|partition")[:1]
    table = table.drop(columns=[*label_columns, *split_columns])
    file_columns = [name for name in table if listing.has_image_suffix(str(table[name].dropna().iloc[0]))]
    if not file_columns and table.shape[1] <= 3:
        file_columns = match_columns(r"(image|img|file|photo|picture)? ?(file|path|name|id|filename|filepath)?")
    index_columns = match_columns(r"(.* )?id|index|idx|row|no|nr|unnamed 0")
    numeric_columns = [name for name in table if name not in index_columns and columns.has_numbers(table[name])]
    input_options = (
        {"file_column": file_columns[0]} if file_columns else {"file_column": "", "columns": numeric_columns or None}
    )
    return {"label_column": "".join(label_columns) or None, "split_column": "".join(split_columns), **input_options}


def compute_fingerprint(source: Source, task: str | None) -> str:
    """Return the fingerprint of formats 1 to 3, which hashed the names of image files instead of their content."""
    digest = hashlib.sha256(ascii(source.target.names).encode())
    target = loading.get_task_target(source, task)
    for split, raw_split in sorted(source.splits.items()):
        digest.update(target.canonicalize(source.get_labels(split)).tobytes())
        if isinstance(raw_split.inputs, EncodedImages):
            digest.update(ascii([Path(name).name for name in raw_split.inputs.names]).encode())
        else:
            digest.update(np.ascontiguousarray(raw_split.inputs).data)
    return digest.hexdigest()[:32]


def build_metadata(source: Source, recipe: dict[str, Any]) -> DatasetMetadata:
    """Return the metadata of a run with this stored `recipe`: splits ignore groups, and all values share one scale."""
    task, seed, cluster_ids = recipe.get("task"), recipe["split_seed"], np.arange(len(source.get_labels("train")))
    held_out = splits.sample_missing_splits(source, cluster_ids, recipe["validation_share"], recipe["test_share"], seed)
    inputs = splits.apply_holdout(source, held_out)["train"].inputs
    value_range = infer_value_range(inputs) if isinstance(inputs, np.ndarray) else BYTE_RANGE
    schema = InputSchema(**upgrade_schema(create_legacy_schema(recipe["input_shape"], value_range)))
    return loading.build_metadata(source, schema, held_out, task, seed)
