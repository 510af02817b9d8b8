"""The class names and the splits of a YOLO dataset: `data.yaml`, `classes.txt` or `obj.names`."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from keras_capsnet.data.readers.objects import paths
from keras_capsnet.support.errors import UserError, raise_as_user_error

SUFFIXES = (".yaml", ".yml")
_YAML_PATTERNS, _LIST_PATTERNS = ("data.y*ml", "[!.]*.y*ml"), ("classes.txt", "[!.]*.names", "_darknet.labels")
_MAX_CANDIDATES = 8


class Config(NamedTuple):
    path: Path | None  # of the file with the names
    names: list[str]
    has_keypoints: bool = False
    splits: dict[str, list[Path]] | None = None  # directories of images, or text files that list images


def read_text(path: Path) -> str:
    with raise_as_user_error(f"Cannot read {path} as UTF-8 text", UnicodeDecodeError, OSError):
        return path.read_text("utf-8-sig")


def read_config(path: Path) -> Config:
    """Read the YAML file `path`, or find the class names in the directory `path` or, for one split, above it."""
    if path.is_file():
        if not (config := read_yaml(path)):
            raise UserError(f"{path} has no `names`: a list of classes, or a mapping from indices to classes.")
        return config
    inner = [directory for directory, _ in paths.iterate_layout(path)]
    outer = [paths.find_label_directory(absolute := Path(os.path.abspath(path)))]  # noqa: PTH100, as it keeps links
    while paths.is_structural(absolute.name):
        outer.append(absolute := absolute.parent)
    for directories in (inner, outer):
        for file in _find_files(directories, _YAML_PATTERNS):
            with contextlib.suppress(*() if file.stem in ("data", "dataset") else (UserError,)):
                if config := read_yaml(file):
                    return config if directories is inner else config._replace(splits=None)
        if configs := list(map(_read_name_list, _find_files(directories, _LIST_PATTERNS))):
            longest = max(configs, key=lambda config: len(config.names))
            for config in configs:
                if config.names != longest.names[: len(config.names)]:
                    raise UserError(f"{config.path} and {longest.path} list different classes. Use one list for all.")
            return longest
    return Config(None, [])


def _find_files(directories: list[Path], patterns: tuple[str, ...]) -> Iterator[Path]:
    for directory, pattern in itertools.product(directories, patterns):
        yield from sorted(directory.glob(pattern))[:_MAX_CANDIDATES]


def _read_name_list(path: Path) -> Config:
    lines = read_text(path).rstrip().splitlines()
    return Config(path, [line.strip() or str(index) for index, line in enumerate(lines)])


def read_yaml(path: Path) -> Config | None:
    """Return None if the file has no class names."""
    with raise_as_user_error(f"{path} is not valid YAML", yaml.YAMLError, RecursionError):
        document = yaml.load(read_text(path), yaml.BaseLoader)  # all scalars are strings, also `no` and `007`
    names = document.get("names") if isinstance(document, dict) else None
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise UserError(f"The `names` of {path} must have the indices 0 to {len(names) - 1}.")
        names = [names[str(index)] for index in range(len(names))]
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        return None
    splits = {
        split: [
            _resolve_entry(entry, document.get("path"), path.parent)
            for entry in entries
            if isinstance(entry, str) and entry not in ("", "null", "~")
        ]
        for key, value in document.items()
        if (split := paths.infer_split(key)) and (entries := value if isinstance(value, list) else [value])
    }
    return Config(path, names, "kpt_shape" in document, {split: each for split, each in splits.items() if each})


def _resolve_entry(entry: str, base: Any, root: Path) -> Path:
    """Exported files have paths such as `../train/images`, or those of another machine, so `root` is searched first."""
    parts = [part for part in entry.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    candidates = [root.joinpath(*parts), root / (base if isinstance(base, str) else "") / entry, root / entry]
    candidates += [
        root.joinpath(*parts[start:]) for start in range(1, len(parts) - (not paths.infer_split(*parts[-1:])))
    ]
    return next(filter(os.path.exists, candidates), root / entry)


def list_split_images(config: Config, path: Path, skipped: dict[str, list[str]]) -> dict[str, str | None]:
    """Return the images of the dataset at `path`, with their splits if `config` declares any."""
    root, splits = path if path.is_dir() else path.parent, config.splits or {}
    if not any(map(os.path.exists, splits.get("train", ()))):
        if splits.get("train") and path.is_file():
            raise UserError(f"{path} has the training images at {splits['train'][0]}, which does not exist.")
        return dict.fromkeys(paths.list_images(root))
    images: dict[str, str | None] = {}
    for split in ("train", "validation", "test"):
        for source in splits.get(split, ()):
            if source.is_file():
                resolver, lines = paths.ImageResolver(source), enumerate(read_text(source).splitlines(), 1)
                files = [
                    resolver.resolve_image(line.strip(), f"Line {number} of {source}", split)
                    for number, line in lines
                    if line.strip()
                ]
            elif not (files := paths.list_images(source) if source.is_dir() else []):
                skipped.setdefault("they are missing or empty", []).append(str(source))
            for file in files:
                if images.setdefault(file, split) != split:
                    skipped.setdefault(f"they are repeated in the {split} split", []).append(file)
    return images
