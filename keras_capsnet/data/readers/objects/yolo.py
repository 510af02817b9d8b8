"""YOLO: a text file for each image, with a box, four corners, a polygon or keypoints on each line."""

import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsnet.data.readers.objects import paths, yolo_config
from keras_capsnet.data.readers.objects.annotations import Annotations, convert_boxes
from keras_capsnet.support.errors import UserError

MAX_CLASSES = 10_000
_SAMPLE_SIZE = 32
_ROW_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t,]+-?[\d.][\d.eE+-]*){4}")
_NORMALIZED_ROW_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t,]+([01]([.,]\d*)?|[\d.]+e-\d+)\b){4}")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")


def has_labels(directory: Path, file_names: list[str]) -> bool:
    """Return whether most of a sample of the images in `directory` that have a label file have YOLO rows in it."""
    stems = {name.rpartition(".")[0] for name in file_names if name.lower().endswith(_IMAGE_SUFFIXES)}
    label_directory = paths.find_label_directory(directory.absolute())
    candidates: Iterable[Path] = label_directory.rglob("*.txt")
    pattern = _ROW_PATTERN
    if label_directory == directory.absolute():  # text files beside images often hold other numbers
        candidates = (directory / name for name in file_names if name.endswith(".txt") and name[:-4] in stems)
        pattern = _NORMALIZED_ROW_PATTERN
    nonempty = (
        file for file in candidates if file.name != "classes.txt" and file.is_file() and file.stat().st_size > 2
    )
    matches = []
    for file in itertools.islice(nonempty, _SAMPLE_SIZE):
        with contextlib.suppress(OSError), file.open("rb") as stream:
            matches.append(bool(pattern.match(stream.read(256))))
    return 2 * sum(matches) > len(matches)


def read_annotations(path: Path) -> Annotations:
    """Read the label files of the images in the directory `path`, or of those that the YAML file `path` lists."""
    config = yolo_config.read_config(path)
    annotations, rows, label_files = Annotations("YOLO label files"), [], dict[str, str]()
    find_directory = functools.cache(lambda directory: paths.find_label_directory(Path(directory).absolute()))
    for image, split in yolo_config.list_split_images(config, path, annotations.skipped).items():
        directory, name = os.path.split(image)
        file = f"{find_directory(directory)}{os.sep}{name.rpartition('.')[0]}.txt"
        if not os.path.isfile(file):  # noqa: PTH113, as this is faster
            annotations.unlisted[image] = split
            continue
        if label_files.setdefault(file, image) != image:
            raise UserError(f"{file} could annotate {label_files[file]} or {image}. Rename or remove one image.")
        annotations.listed[image] = split
        for number, line in enumerate(yolo_config.read_text(Path(file)).splitlines(), 1):
            if line.strip():
                index, *values = _parse_line(line, location := f"Line {number} of {file}", config)
                annotations.add_object(image, config.names[int(index)] if config.names else str(int(index)), location)
                rows.append(values)
    for directory in sorted(set(map(os.path.dirname, label_files))):
        for orphan in sorted(Path(directory).glob("[!.]*.txt")):
            if str(orphan) not in label_files and _ROW_PATTERN.match(orphan.read_bytes()):
                annotations.skipped.setdefault("they annotate no image", []).append(orphan.name)
    class_count = 0 if config.names else max(map(int, annotations.labels), default=-1) + 1
    annotations.class_names = config.names or list(map(str, range(class_count)))
    annotations.description += f", with the classes of {config.path}" if config.names else ", without class names"
    annotations.compute_poses = functools.partial(_compute_poses, *_convert_to_corners(rows, config, annotations))
    return annotations


def _parse_line(line: str, location: str, config: yolo_config.Config) -> list[float]:
    cells = line.split() if len(line.split()) > 4 else line.split(",")
    try:
        values = [float(cell.rstrip(",").replace(",", ".")) for cell in cells]
    except ValueError:
        values = []
    if len(values) < 5 or not values[0].is_integer() or not math.isfinite(sum(values)):
        raise UserError(f"{location} is {line[:60]!r}; expected a class index and at least 4 coordinates.")
    if not 0 <= values[0] < (count := len(config.names) or MAX_CLASSES):
        limit = f"{config.path} names {count}" if config.names else f"the limit is {count:,}"
        raise UserError(f"{location} has the class index {values[0]:.0f}, but {limit} classes, counted from 0.")
    if not all(-1 <= value <= 2 for value in values[1:5]):
        raise UserError(f"{location} is {line[:60]!r}; expected coordinates from 0 to 1, divided by the image size.")
    return values


def _convert_to_corners(
    rows: list[Any], config: yolo_config.Config, annotations: Annotations
) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners (K, 4, 2) of each row's box, and whether it is oriented (K,)."""
    has_keypoints = config.has_keypoints or all(len(row) % 3 == 1 and {*row[6::3]} <= {0, 1, 2} for row in rows)
    corners, point_counts = np.zeros((len(rows), 4, 2)), np.zeros(len(rows), int)
    for index, row in enumerate(rows):
        if has_keypoints or len(row) < 6:  # a further number is a confidence
            x, y, width, height = row[:4]
            if min(width, height) < 0:
                raise UserError(f"{annotations.locations[index]} has a negative width or height.")
            left, right, top, bottom = x - width / 2, x + width / 2, y - height / 2, y + height / 2
        else:
            point_counts[index] = count = len(row) // 2
            (left, *_, right), (top, *_, bottom) = sorted(row[0 : 2 * count : 2]), sorted(row[1::2])
        corners[index] = (left, top), (right, top), (right, bottom), (left, bottom)
    is_oriented = point_counts == 4
    quadrilaterals = np.reshape([row[:8] for row in itertools.compress(rows, is_oriented)], (-1, 4, 2))
    skew = np.linalg.norm(quadrilaterals[:, ::2].sum(axis=1) - quadrilaterals[:, 1::2].sum(axis=1), axis=1)
    is_parallelogram = skew <= 0.2 * np.linalg.norm(np.ptp(quadrilaterals, axis=1), axis=1)
    if set(point_counts) - {0, 4} or 2 * is_parallelogram.sum() < len(skew):  # they are segmentation polygons
        return corners, np.zeros_like(is_oriented)
    corners[is_oriented] = quadrilaterals
    return corners, is_oriented


def _compute_poses(corners: np.ndarray, is_oriented: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Opposite sides are averaged, because resizing an image turns its rectangles into parallelograms."""
    a, b, c, d = np.moveaxis(corners * sizes[:, None], 1, 0)
    first, second = (b - a + c - d) / 2, (d - a + c - b) / 2
    area = np.abs(first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0])
    axis = np.where((np.hypot(*second.T) > np.hypot(*first.T) + 1e-6)[:, None], second, first)
    length = np.hypot(*axis.T)
    sides = np.column_stack([length, np.minimum(area / np.maximum(length, 1e-9), length)])
    angles = np.degrees(np.arctan2(-axis[:, 1], axis[:, 0])).round(6)
    return convert_boxes((a + b + c + d) / 4, sides, angles, is_oriented)
