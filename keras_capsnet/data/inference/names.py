"""Inference from the names of files, directories, arrays and columns."""

import re
from collections.abc import Iterable
from pathlib import Path

LABEL_COLUMN_NAMES = ("label", "labels", "class", "class name", "category", "target", "y")
_SPLITS_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "publictest"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k", "privatetest"), "test"),
}
_ROLES_BY_WORD = {
    **dict.fromkeys(("x", "images", "image", "inputs", "data", "features", "signals"), "inputs"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
    **dict.fromkeys(("group", "groups", "subject", "subjects", "patient", "patients"), "groups"),
}
_MODALITIES_BY_WORD = {"image": "image", "images": "image", "signals": "signal", "features": "table"}
_MASK_PATTERN = r"masks?|segmentations?|segs?|annotations?|labels|gt|ground ?truth"


def normalize_name(name: str) -> str:
    """Case-fold `name` and replace its punctuation with single spaces."""
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def tokenize_name(name: str) -> list[str]:
    """Return the case-folded words of `name`. `PatientID`, `patient_id` and `Patient id` give the same two."""
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).split()


def infer_split(name: str) -> str | None:
    """Return the split that a name such as `seg_train`, `TestSet` or `PublicTest` denotes, if there is exactly one."""
    words = tokenize_name(name)
    joined = "".join(words)
    stem = re.sub(r"(set|data|images?|ing)$", "", joined)
    candidates = [joined] if joined in _SPLITS_BY_WORD else [stem, *words]
    splits = {_SPLITS_BY_WORD[word] for word in candidates if word in _SPLITS_BY_WORD}
    return splits.pop() if len(splits) == 1 else None


def is_split_name(name: str) -> bool:
    """Return whether `name` is exactly a split name, such as `train` or `val`, ignoring case."""
    return name.lower() in _SPLITS_BY_WORD


def infer_array_role(name: str) -> str | None:
    """Return "inputs", "labels", "groups" or None for an array name such as `x_train` or `t10k-labels`."""
    words = normalize_name(name).split()
    if "names" in words:
        return None
    return next((_ROLES_BY_WORD[word] for word in reversed(words) if word in _ROLES_BY_WORD), None)


def infer_array_modality(name: str) -> str | None:
    """Return the modality that an array name such as `train_images` suggests."""
    return next((_MODALITIES_BY_WORD[word] for word in tokenize_name(name) if word in _MODALITIES_BY_WORD), None)


def has_words(name: str, words: str) -> bool:
    """Return whether `words` are consecutive words of `name`, as `DE_time` is of `X097_DE_time`."""
    return not words or f" {normalize_name(words)} " in f" {normalize_name(name)} "


def is_timestamp(name: str) -> bool:
    return bool(re.fullmatch(r"(t|time|timestamp|time stamp|seconds?|ms|date|datetime)( .*)?", normalize_name(name)))


def is_name_column(name: str) -> bool:
    return bool({"name", "file", "filename", "path"} & set(tokenize_name(name)))


def is_mask_directory(name: str) -> bool:
    return bool(re.fullmatch(rf"(\w+ )?({_MASK_PATTERN})", " ".join(tokenize_name(name))))


def is_image_directory(name: str) -> bool:
    return bool(re.fullmatch(r"(\w+ )?(images?|imgs?|scans|frames|photos)", " ".join(tokenize_name(name))))


def find_masks(paths: Iterable[Path], root: Path) -> set[Path]:
    """Return the segmentation masks: files in a mask directory below `root`, and `x_mask.png` next to `x.png`.

    If every path would be a mask, none is.
    """
    paths = list(paths)
    components = {directory: directory.relative_to(root).parts for directory in {path.parent for path in paths}}
    mask_directories = {directory for directory, names in components.items() if any(map(is_mask_directory, names))}
    masks = {path for path in paths if path.parent in mask_directories} if mask_directories else set()
    mask_name = re.compile(r"(.+?)[ _-](mask|seg|segmentation|gt)([ _-]?\d+)?\.\w+", re.IGNORECASE)
    if image_stems := {path: match[1] for path in paths if (match := mask_name.fullmatch(path.name))}:
        all_stems = {path.with_suffix("") for path in paths}
        masks |= {path for path, stem in image_stems.items() if path.with_name(stem) in all_stems}
    return masks if len(masks) < len(paths) else set()


def is_transposed(name: str) -> bool:
    """Return whether this dataset or file is known to store its images with height and width swapped."""
    return "emnist" in tokenize_name(name)
