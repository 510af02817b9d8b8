"""The search for annotation files, their splits, and the images that they refer to."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from keras_capsnet.data.inference import names
from keras_capsnet.data.readers import listing
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_MAX_DEPTH, _MAX_SUBDIRECTORIES = 4, 32  # more subdirectories than this are classes or sequences
_ANNOTATION_DIRECTORY = re.compile(r"annotations?|labels", re.IGNORECASE)


def infer_split(*parts: str) -> str | None:
    """Return the split that the last of the path components `parts` to name one denotes, as `train2017` does."""
    return next(filter(None, (names.infer_split(re.sub(r"\d+", " ", part)) for part in reversed(parts))), None)


def is_structural(name: str) -> bool:
    """Return whether `name` is that of a directory for a split, images or annotations."""
    return bool(infer_split(name) or names.is_image_directory(name) or _ANNOTATION_DIRECTORY.fullmatch(name))


def iterate_layout(directory: Path, depth: int = 0) -> Iterator[tuple[Path, list[str]]]:
    """Yield `directory` and its subdirectories of splits, images and annotations, each with its files' names."""
    if not os.access(directory, os.R_OK | os.X_OK):
        return
    entries = [entry for entry in os.scandir(directory) if entry.name[0] != "." and entry.name != "__MACOSX"]
    yield directory, sorted(entry.name for entry in entries if entry.is_file())
    children = sorted(entry.name for entry in entries if entry.is_dir())
    for name in children if depth < _MAX_DEPTH and len(children) <= _MAX_SUBDIRECTORIES else ():
        if is_structural(name) or len(children) == 1:
            yield from iterate_layout(directory / name, depth + 1)


def find_label_directory(directory: Path) -> Path:
    """Return `directory` with its last component `images` replaced by `labels` if that exists, and else itself."""
    for parent in (directory, *directory.parents):
        if parent.name.lower() == "images":
            siblings = (parent.with_name(name) / directory.relative_to(parent) for name in ("labels", "Labels"))
            return next(filter(os.path.isdir, siblings), directory)
    return directory


def assign_splits(files: list[Path], root: Path) -> dict[Path, str | None]:
    """Return the split of each annotation file below `root`. The only file has none."""
    by_split: dict[str | None, Path] = {}
    for file in files:
        if by_split.setdefault(split := infer_split(*file.relative_to(root).parts), file) != file:
            raise UserError(f"Both {by_split[split]} and {file} could hold the annotations. Pass one, or move one.")
    if "train" in by_split:
        by_split.pop(None, None)  # the file that was split
    return {file: (split or "train") if len(files) > 1 else None for split, file in by_split.items()}


def list_images(directory: Path) -> list[str]:
    """Return the paths of the images at any depth, without segmentation masks."""
    files = [file for file in listing.walk_files(directory) if file.suffix and listing.is_image_name(file)]
    masks = names.find_masks(files, directory)
    return [os.path.normpath(file) for file in files if file not in masks]


class ImageResolver:
    """Finds the images that the annotation file at `path` refers to."""

    def __init__(self, path: Path) -> None:
        self.parent = Path(os.path.normpath(path.parent / ".."))
        self.root = self.parent if _ANNOTATION_DIRECTORY.fullmatch(path.absolute().parent.name) else path.parent
        self.directory, self.index, self.split = path.parent, listing.FileIndex(self.root), infer_split(path.name)

    def resolve_image(self, name: str, location: str, split: str | None = None) -> str:
        """Return the normalized path of the only image that matches `name`, preferably in a directory of `split`."""
        parts, split = name.replace("\\", "/").split("/"), split or self.split
        matches = self.index.find_matches(name, split)
        for directory in (self.directory, self.parent) if len(parts) > 1 and not matches else ():
            matches = matches or list(filter(os.path.isfile, [directory.joinpath(*parts)]))
        if not parts[0] or parts[0].endswith(":"):  # an absolute path on another machine
            for start in range(1, len(parts)):
                matches = matches or self.index.find_matches("/".join(parts[start:]), split)
        if len(matches) > 1 and split:
            matches = [file for file in matches if infer_split(*file.parent.parts) == split] or matches
        if len(matches) != 1:
            problem = f"could be any of {format_list(matches)}" if matches else f"is not under {self.root}"
            raise UserError(f"{location}: the image {name!r} {problem}. Use its path relative to {self.root}.")
        return os.path.normpath(self.root / os.path.relpath(matches[0], self.root))
