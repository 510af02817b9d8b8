"""`objects.csv`: a table with the columns `file,label,x,y,angle,length`, and optionally `width` and `split`."""

import contextlib
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from keras_capsnet.data.inference import columns, names
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.raw_dataset import ReadRequest
from keras_capsnet.data.readers import listing, table_cells, table_files
from keras_capsnet.data.readers.objects import paths
from keras_capsnet.data.readers.objects.annotations import Annotations, has_radians
from keras_capsnet.support.errors import UserError

_MAX_CANDIDATES = 8  # a directory with more tables holds examples
_TEXT_COLUMNS = {
    "file": ("file", "filename", "file name", "image", "path"),
    "label": ("label", "class", "class name", "category"),
    "split": ("split",),
}
_NUMBER_COLUMNS = ["x", "y", "angle", "length", "width"]
_HEADER_NAMES = [name for aliases in _TEXT_COLUMNS.values() for name in aliases]
_NUMBER_HEADER = re.compile(r"(x|y|length|width)(?: px| pixels)?|(angle)(?: deg| degrees| rad| radians)?")


def select_files(directory: Path, file_names: list[str]) -> list[Path]:
    """Return the tables of objects among `file_names`."""
    named = [directory / name for name in file_names if "objects" in name.lower()]
    others = [name for name in file_names if name.lower().endswith((".csv", ".tsv"))]
    return [file for file in named[:_MAX_CANDIDATES] if _has_object_columns(file, 5)] or [
        directory / name for name in others if len(others) <= _MAX_CANDIDATES and _has_object_columns(directory / name)
    ]


def _has_object_columns(path: Path, min_count: int = 6) -> bool:
    if not listing.is_table_name(path):
        return False
    tables = table_files.iterate_table(path, ReaderOptions(strict=False), _HEADER_NAMES, _NUMBER_COLUMNS, chunk_size=8)
    with contextlib.suppress(UserError, OSError), contextlib.closing(tables):
        found = _find_columns(next(tables).cells, ReaderOptions()).keys() - {"width", "split"}
        return found >= {"file", "x", "y"} and len(found) >= min_count
    return False


def _find_columns(cells: pd.DataFrame, options: ReaderOptions) -> dict[str, str]:
    """Return the header of each column that `cells` has, by standard name."""
    matches = {
        header: _NUMBER_HEADER.fullmatch(names.normalize_name(str(header))) for header in reversed(cells.columns)
    }
    found = {match[1] or match[2]: header for header, match in matches.items() if match}
    for name, aliases in _TEXT_COLUMNS.items():
        requested = getattr(options, f"{name}_column")
        headers = (columns.find_column(cells, alias) for alias in (aliases if requested is None else [requested]))
        if header := next(filter(None, headers), None):
            found[name] = header
    return found


def read_annotations(files: dict[Path, str | None], request: ReadRequest) -> Annotations:
    """Read the tables `files`, which are given with their splits."""
    annotations = Annotations(", ".join(map(str, files)))
    tables = [_read_table(path, split, request, annotations) for path, split in files.items()]
    poses = np.concatenate([table_poses for table_poses, _ in tables])
    if not any(has_unit for _, has_unit in tables) and has_radians(angles := poses[poses[:, 5] > 0, 2]):
        raise UserError(
            f"The angles in {annotations.description} run from {angles.min():.2f} to {angles.max():.2f}, like "
            "radians; expected degrees. Convert them, or name the column angle_radians or angle_degrees."
        )
    _require_one_spelling(annotations)
    poses[:, 2] %= 360
    annotations.class_names, annotations.compute_poses = sorted(set(annotations.labels)), lambda sizes: poses
    return annotations


def _require_one_spelling(annotations: Annotations) -> None:
    """Reject labels that differ only in case, Unicode form or a trailing period. Single letters may differ in case."""
    labels_by_key: dict[str, str] = {}
    for label in dict.fromkeys(annotations.labels):
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".") if len(label) > 1 else label
        if labels_by_key.setdefault(key, label) != label:
            raise UserError(
                f"{annotations.locations[annotations.labels.index(label)]}: the labels {label!r} and "
                f"{labels_by_key[key]!r} could be one class or two. Use one spelling, or clearly different names."
            )


def _read_table(
    path: Path, split: str | None, request: ReadRequest, annotations: Annotations
) -> tuple[np.ndarray, bool]:
    """Add the rows to `annotations`. Return their poses (K, 6), and whether the header has the angle's unit."""
    options, resolver = request.options, paths.ImageResolver(path)
    requested = list(filter(None, (options.file_column, options.label_column, options.split_column)))
    with contextlib.closing(
        table_files.iterate_table(path, options, _HEADER_NAMES + requested, _NUMBER_COLUMNS)
    ) as tables:
        cells = next(tables).cells
    headers = _find_columns(cells, options)
    table_cells.resolve_columns(cells, [*requested, *(headers.get(name, name) for name in ("file", "label"))], path)
    text = {name: table_cells.convert_to_strings(cells[headers[name]]) for name in _TEXT_COLUMNS if name in headers}
    group_column = columns.find_column(cells, options.group) if options.group else None
    groups = table_cells.convert_to_strings(cells[group_column]) if group_column else ()
    images: dict[tuple[str, str | None], str] = {}
    for index, (line, name, label) in enumerate(
        zip(cells.index, text["file"].tolist(), text["label"].tolist(), strict=True)
    ):
        location, row_split = f"Line {line} of {path}", split
        if not split and "split" in text and not (row_split := paths.infer_split(cell := str(text["split"][index]))):
            raise UserError(f"{location} has the split {cell!r}; expected train, validation or test.")
        if (key := (name, row_split)) not in images:
            images[key] = resolver.resolve_image(name, location, row_split)
            annotations.add_image(images[key], row_split, location)
        if group_column:
            annotations.groups[images[key]] = str(groups[index])
        if label:
            annotations.add_object(images[key], unicodedata.normalize("NFC", label), location)
    annotations.unlisted |= dict.fromkeys(paths.list_images(resolver.root))
    return _parse_poses(cells, headers, text["label"] != "", path, request)


def _parse_poses(
    cells: pd.DataFrame, headers: dict[str, str], has_label: np.ndarray, path: Path, request: ReadRequest
) -> tuple[np.ndarray, bool]:
    if has_label.any():
        table_cells.resolve_columns(cells, [headers.get(name, name) for name in ("x", "y", "length")], path)
    numbers = cells.reindex(columns=[headers.get(name, name) for name in _NUMBER_COLUMNS])
    is_empty = (numbers.isna() | numbers.isin(columns.MISSING_MARKERS)).to_numpy()
    for index, header in enumerate(numbers):
        is_zero = is_empty[:, index] & (~has_label | (_NUMBER_COLUMNS[index] in ("angle", "width")))
        is_text = columns.is_text(column := numbers[header])
        numbers[header] = column.str.removesuffix("°").mask(is_zero, "0") if is_text else column.mask(is_zero, 0)
    values = table_cells.parse_numbers(numbers, path, request._replace(failures=None)).astype(float)
    if (is_unlabeled := ~has_label & values.any(axis=1)).any():
        raise UserError(
            f"Line {cells.index[is_unlabeled.argmax()]} of {path} has coordinates but no label. Add the label; or, "
            "for a frame without objects, keep only the file."
        )
    poses, unit = np.column_stack([values, 360 * ~is_empty[:, 2]])[has_label], headers.get("angle", "").lower()
    if len(poses) and (poses[:, 3] > 0).all() and (poses[:, 3].max() <= 1 or np.abs(poses[:, :2]).max() <= 1):
        raise UserError(
            f"Line {cells.index[has_label.argmax()]} of {path} and all others have a center or a length of at most 1, "
            "like fractions of the image size. Convert x, y and length to pixels."
        )
    poses[:, 2] *= 180 / np.pi if "rad" in unit else 1
    return poses, "rad" in unit or "deg" in unit
