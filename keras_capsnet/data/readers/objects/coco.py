"""COCO: a JSON file of images, categories and boxes, which may be rotated as in Detectron2 or CVAT."""

import json
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsnet.data.raw_dataset import ReadRequest
from keras_capsnet.data.readers.objects import paths
from keras_capsnet.data.readers.objects.annotations import Annotations, convert_boxes, has_radians
from keras_capsnet.support import memory
from keras_capsnet.support.errors import UserError, raise_as_user_error

_MAX_CANDIDATES = 16  # a directory with more JSON files has one for each example
_MEMORY_BYTES_PER_FILE_BYTE = 8


def select_files(directory: Path, file_names: list[str]) -> list[Path]:
    """Return the COCO files among `file_names`. Files of instances take precedence over those of keypoints."""
    candidates = [name for name in file_names if name.lower().endswith(".json")]
    if len(candidates) > _MAX_CANDIDATES:
        candidates = [name for name in candidates if "coco" in name or "annotations" in name][:_MAX_CANDIDATES]
    candidates = [name for name in candidates if name.startswith("instances")] or candidates
    return [
        directory / name for name in candidates if has_keys(directory / name, "images", "annotations", "categories")
    ]


def has_keys(path: Path, *keys: str) -> bool:
    """Return whether each of `keys` occurs in the JSON file, without parsing it."""
    if not (path.stat().st_size and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.find(f'"{key}"'.encode()) >= 0 for key in keys)


def read_annotations(files: dict[Path, str | None], request: ReadRequest) -> Annotations:
    """Read the COCO `files`, which are given with their splits."""
    annotations, boxes = Annotations(f"the COCO boxes in {', '.join(map(str, files))}"), []
    for path, split in sorted(files.items(), key=lambda item: item[1] != "train"):
        memory.require_capacity(_MEMORY_BYTES_PER_FILE_BYTE * path.stat().st_size, f"Reading {path}", "Divide it.")
        with raise_as_user_error(f"{path} is not valid JSON", ValueError, RecursionError):
            document = json.loads(path.read_bytes())
        with raise_as_user_error(
            f"{path} lacks a COCO field, or has an invalid one", KeyError, TypeError, AttributeError
        ):
            boxes += _read_document(document, path, split, annotations)
    directories = {Path(image).parent for image in annotations.listed}
    if unlisted := {image for each in directories for image in paths.list_images(each)} - annotations.listed.keys():
        annotations.skipped["they are not in the COCO file"] = sorted(unlisted)
    values = np.reshape(boxes, (-1, 6))
    has_five_numbers = values[:, 5] > 0
    if has_radians(values[has_five_numbers, 4]):
        raise UserError(f"The angles of {annotations.description} look like radians. Convert them to degrees.")
    # CVAT writes a rotation of 0 for every box, also in a dataset without oriented boxes.
    is_oriented = has_five_numbers | (~np.isnan(values[:, 4]) & np.nan_to_num(values[:, 4]).any())
    poses = convert_boxes(values[:, :2], values[:, 2:4], np.nan_to_num(values[:, 4]), is_oriented)
    annotations.compute_poses = lambda sizes: poses
    return annotations


def _read_document(document: Any, path: Path, split: str | None, annotations: Annotations) -> list[list[float]]:
    """Add the images, classes and objects to `annotations`, and return the objects' boxes."""
    resolver, images, boxes = paths.ImageResolver(path), {}, []
    for entry in document["images"]:
        location = f"Image {entry['id']} of {path}"
        if str(entry["id"]) in images:
            raise UserError(f"{location} is defined twice. Give each image its own id.")
        image = images[str(entry["id"])] = resolver.resolve_image(entry["file_name"], location, split)
        annotations.add_image(image, split, location)
        if entry.get("width") and entry.get("height"):
            annotations.declared_sizes[image] = entry["width"], entry["height"]
    entries, categories = document["annotations"], document["categories"]
    used_ids = {str(entry["category_id"]) for entry in entries}
    parents = {each.get("supercategory") for each in categories if each.get("supercategory") != each["name"]}
    labels = {str(each["id"]): str(each["name"]) for each in categories}
    labels = {key: name for key, name in labels.items() if key in used_ids or name not in parents}
    annotations.class_names += labels.values()
    has_crowds = not all(entry.get("iscrowd") for entry in entries)  # CVAT sets the flag on every mask
    for index, entry in enumerate(entries):
        location = f"Annotation {entry.get('id', index)} of {path}"
        for key, defined in (("image_id", images), ("category_id", labels)):
            if str(entry[key]) not in defined:
                raise UserError(f"{location} has {key}={entry[key]!r}, which the file does not define.")
        if has_crowds and entry.get("iscrowd"):
            annotations.skipped.setdefault("they are crowds", []).append(f"annotation {entry.get('id', index)}")
        else:
            annotations.add_object(images[str(entry["image_id"])], labels[str(entry["category_id"])], location)
            boxes.append(_parse_box(entry, location))
    return boxes


def _parse_box(entry: dict[str, Any], location: str) -> list[float]:
    """Return the center, the two sides, the anticlockwise angle or NaN, and whether `bbox` has five numbers."""
    try:
        x, y, width, height, *angle = map(float, entry["bbox"])
        if len(angle) == 1:
            return [x, y, width, height, angle[0], True]
        attributes = entry.get("attributes")
        rotation = float(attributes.get("rotation", np.nan)) if isinstance(attributes, dict) else np.nan
        if not angle:
            return [x + width / 2, y + height / 2, width, height, -rotation, False]
    except KeyError, TypeError, ValueError, OverflowError:
        pass
    raise UserError(f"{location} has bbox={entry.get('bbox')!r:.80}; expected [x, y, width, height] in pixels.")
