"""Recognition of a source of object annotations, and its conversion to splits of frames with padded labels."""

import collections
import contextlib
import functools
import os
import warnings
from pathlib import Path

import numpy as np

from keras_capsnet.data import groups
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.raw_dataset import InputMetadata, RawDataset, RawSplit, ReadRequest
from keras_capsnet.data.readers import listing
from keras_capsnet.data.readers.objects import coco, objects_csv, paths, yolo, yolo_config
from keras_capsnet.data.readers.objects.annotations import Annotations
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

MAX_OBJECTS_PER_FRAME, MAX_LABEL_ROWS = 10_000, 50_000_000  # the latter limits N × M
_PADDING_ROW = np.array([-1, 0, 0, 0, 0, 0, 0], "float32")


def has_annotations(path: Path) -> bool:
    """Return whether the directory or the file `path` holds object annotations. No image is opened."""
    if not path.exists():
        return False
    layout = list(paths.iterate_layout(path)) if path.is_dir() else [(path.parent, [path.name])]
    if any(objects_csv.select_files(*entry) for entry in layout):
        return True
    if any(coco.has_keys(file, "bbox") for entry in layout for file in coco.select_files(*entry)):
        return True
    for name in [name for name in layout[0][1] if name.lower().endswith(yolo_config.SUFFIXES)][:8] if layout else ():
        with contextlib.suppress(UserError):
            config = yolo_config.read_yaml(layout[0][0] / name)
            if config and path.is_file():
                return True
            for source in (config.splits or {}).get("train", ()) if config else ():
                layout += paths.iterate_layout(source) if source.is_dir() else ()
    return path.is_dir() and any(yolo.has_labels(*entry) for entry in layout)


def read_annotated_frames(path: Path, request: ReadRequest) -> RawDataset:
    """Read images and their object annotations.

    Args:
        path: A dataset's directory, that of one split, or an annotation file.
        request: Supplies the options of tables, `group` and `full_depth`.

    Returns:
        Splits of `EncodedImages` with float32 labels (N, M, 7): `class_id, x, y, angle, length, width, angle_period`.
        Positions are pixels from the top left corner of the upright image, and angles are degrees anticlockwise.
        `width` is 0 if unknown. `angle_period` is 360 for a heading, 180 for an axis and 0 for an unknown angle.
        Padding rows are `-1, 0, 0, 0, 0, 0, 0`. A single split is named "train".

    Raises:
        UserError: If an annotation is invalid, an image is missing, ambiguous or unreadable, or a limit is exceeded.
    """
    root, annotations = path if path.is_dir() else path.parent, _parse_annotations(path, request)
    if not annotations.labels:
        raise UserError(f"{path} annotates no object.")
    frame_splits = _assign_frames(annotations, root)
    files = np.array(sorted(frame_splits), object)
    indices_by_file = {file: index for index, file in enumerate(files)}
    frame_indices = np.array([indices_by_file[image] for image in annotations.images])
    counts = np.bincount(frame_indices, minlength=len(files))
    if counts.max() > MAX_OBJECTS_PER_FRAME or len(files) * counts.max() > MAX_LABEL_ROWS:
        raise UserError(
            f"{files[counts.argmax()]} has {counts.max():,} objects. The limits are {MAX_OBJECTS_PER_FRAME:,} in a "
            f"frame, and {MAX_LABEL_ROWS:,} for that count times the {len(files):,} frames. Tile the crowded frames."
        )
    split_names = np.array([frame_splits[file] for file in files])
    masks = {name: split_names == name for name in ("train", "validation", "test") if name in split_names}
    masks = masks if len(masks) > 1 else {"train": np.ones(len(files), bool)}
    full_depth = request.options.full_depth is not False
    images = {name: EncodedImages(files[mask], full_depth=full_depth) for name, mask in masks.items()}
    sizes = np.zeros((len(files), 2), int)
    for name, mask in masks.items():
        sizes[mask] = images[name].metadata.shapes[:, 1::-1]
    _require_declared_sizes(annotations, files, sizes)
    poses = annotations.compute_poses(sizes[frame_indices])
    _require_valid_poses(annotations, poses, sizes[frame_indices])

    class_ids = {name: index for index, name in enumerate(dict.fromkeys(annotations.class_names))}
    rows = np.column_stack([[class_ids[label] for label in annotations.labels], poses])
    order = np.argsort(frame_indices, kind="stable")
    labels = np.tile(_PADDING_ROW, (len(files), int(counts.max()), 1))
    labels[np.arange(counts.max()) < counts[:, None]] = rows[order]

    notes = _describe_frames(annotations, counts, root)
    if len(masks) > 1:
        notes["Splits"] = "the annotations and their directories"
    keys = _find_groups(annotations, files, root, request.options.group, notes)
    splits = {
        name: RawSplit(images[name], labels[mask], files[mask], None if keys is None else keys[mask])
        for name, mask in masks.items()
    }
    return RawDataset(splits, list(class_ids), InputMetadata("image"), notes=notes)


def _parse_annotations(path: Path, request: ReadRequest) -> Annotations:
    if path.is_file():
        if path.suffix.lower() in yolo_config.SUFFIXES:
            return yolo.read_annotations(path)
        return (objects_csv if listing.is_table_name(path) else coco).read_annotations({path: None}, request)
    layout = list(paths.iterate_layout(path))
    if files := [file for entry in layout for file in objects_csv.select_files(*entry)]:
        return objects_csv.read_annotations(paths.assign_splits(files, path), request)
    files = [file for entry in layout for file in coco.select_files(*entry)]
    if any(coco.has_keys(file, "bbox") for file in files):
        return coco.read_annotations(paths.assign_splits(files, path), request)
    if not has_annotations(path):
        raise UserError(
            f"{path} has no object annotations: an objects.csv with the columns file,label,x,y,angle,length, YOLO "
            "label files, or a COCO file."
        )
    return yolo.read_annotations(path)


def _assign_frames(annotations: Annotations, root: Path) -> dict[str, str]:
    """Return the split of each frame. Unlisted images are frames only where most of their directory is listed."""
    infer_split = functools.cache(
        lambda directory: paths.infer_split(*Path(os.path.relpath(directory or ".", root)).parts)
    )
    frames, listed_splits, unlisted = {}, collections.defaultdict(list), collections.defaultdict(list)
    for image, split in annotations.listed.items():
        directory = image.rpartition(os.sep)[0]
        frames[image] = split or infer_split(directory) or "train"
        listed_splits[directory].append(frames[image])
    for image in sorted(annotations.unlisted.keys() - frames.keys()):
        unlisted[image.rpartition(os.sep)[0]].append(image)
    for directory, images in unlisted.items():
        splits = set(listed_splits[directory])
        for image in images:
            if len(images) > len(listed_splits[directory]):
                annotations.skipped.setdefault("most images of their directory are not annotated", []).append(image)
            elif split := annotations.unlisted[image] or (min(splits) if len(splits) == 1 else None):
                frames[image] = split
            else:
                annotations.skipped.setdefault("they are not assigned to a split", []).append(image)
    return frames


def _require_declared_sizes(annotations: Annotations, files: np.ndarray, sizes: np.ndarray) -> None:
    for file, size in zip(files, sizes.tolist(), strict=True):
        declared = annotations.declared_sizes.get(file, size)
        if [str(side).removesuffix(".0") for side in declared] != list(map(str, size)):
            raise UserError(
                f"{file} has {size[0]}×{size[1]} pixels when upright, but {annotations.description} are for "
                f"{declared[0]}×{declared[1]}. Export the annotations and the images at one size and orientation."
            )


def _require_valid_poses(annotations: Annotations, poses: np.ndarray, sizes: np.ndarray) -> None:
    centers, lengths = poses[:, :2], poses[:, 3:4]
    margins = np.clip(lengths / 2, 0.1 * sizes, 0.5 * sizes)
    for problem, is_invalid in {
        "a number that is not finite": ~np.isfinite(poses),
        "a length that is not positive": lengths <= 0,
        "a negative width": poses[:, 4:5] < 0,
        "a center far outside its image": (centers < -margins) | (centers > sizes + margins),
        "a size of over 4 times its image's": poses[:, 3:5] > 4 * sizes.max(axis=1, keepdims=True),
    }.items():
        if is_invalid.any():
            x, y, _, length, width, _ = poses[index := is_invalid.any(axis=1).argmax()]
            raise UserError(
                f"{annotations.locations[index]} has {problem}: x={x:g}, y={y:g}, length={length:g}, width={width:g} "
                f"in {annotations.images[index]}, of {sizes[index, 0]}×{sizes[index, 1]} pixels. Correct or remove it."
            )


def _describe_frames(annotations: Annotations, counts: np.ndarray, root: Path) -> dict[str, str]:
    """Return the notes of the summary, and warn of what was skipped."""
    skipped = []
    for reason, items in annotations.skipped.items():
        examples = format_list(groups.get_relative_paths(np.array(items, object), root).tolist(), 3)
        warnings.warn(f"Skipped, because {reason}: {examples}.", stacklevel=3)
        skipped.append(f"{examples} ({len(items):,} in all: {reason})")
    files = f"{len(counts):,} frames with {counts.sum():,} objects; {(counts == 0).sum():,} without objects"
    return {"Labels": annotations.description, "Files": files} | ({"Skipped": "; ".join(skipped)} if skipped else {})


def _find_groups(
    annotations: Annotations, files: np.ndarray, root: Path, group: str | None, notes: dict[str, str]
) -> np.ndarray | None:
    if annotations.groups:
        notes["Groups"] = f"the column {group}"
        return np.array([[annotations.groups.get(file, "")] for file in files])
    if group:
        notes["Groups"] = f"the first match of {group} in the file paths"
        return groups.match_groups(group, {"the file paths": groups.get_relative_paths(files, root)}, root)[0]
    # The labels are constant, because augmentation changes a frame's objects.
    return (
        None
        if group == ""
        else groups.find_augmentation_groups(RawSplit(files, np.zeros(len(files), int), files), notes)
    )
