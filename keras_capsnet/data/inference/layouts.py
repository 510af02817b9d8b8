"""Inference of a directory layout: whether subdirectories are classes, splits, or files that a table labels."""

from pathlib import Path

from keras_capsnet.data.inference import names
from keras_capsnet.data.readers.listing import is_table_name, list_entries, list_subdirectories
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError


def find_tables(directory: Path) -> list[Path]:
    """Return the table files in `directory`. A `.txt` file, usually a readme, counts only if named for a split."""
    paths = [path for path in list_entries(directory) if is_table_name(path) and path.is_file()]
    return [path for path in paths if path.suffix.lower() != ".txt" or names.infer_split(path.stem)]


def find_content_root(directory: Path) -> Path:
    """Descend through directories that only wrap another one, as extracting an archive creates them."""
    children = list_subdirectories(directory)
    is_wrapper = len(children) == 1 and (list_subdirectories(children[0]) or find_tables(children[0]))
    if is_wrapper and not find_tables(directory) and not children[0].is_symlink():
        return find_content_root(children[0])
    return directory


def has_class_directories(directory: Path) -> bool:
    """Return whether the subdirectories are classes.

    They are not if all are named for splits, images or masks, or if there is only one and it is next to a table.
    """
    child_names = [child.name for child in list_subdirectories(directory)]
    if len(child_names) < 2:
        return bool(child_names) and not find_tables(directory)
    is_structural = all(
        names.infer_split(name) or names.is_image_directory(name) or names.is_mask_directory(name)
        for name in child_names
    )
    return not is_structural or all(map(names.is_mask_directory, child_names))  # `mask` and `no_mask` are classes


def index_by_split(paths: list[Path]) -> dict[str, Path]:
    """Return the files or directories that are named for a split, by split."""
    splits: dict[str, Path] = {}
    for path in paths:
        split = names.infer_split(path.name if path.is_dir() else path.stem)
        if split and splits.setdefault(split, path) != path:
            raise UserError(f"Both {splits[split]} and {path} could be the {split} split. Rename or move one.")
    return splits


def find_split_directories(root: Path, is_explicit: bool) -> dict[str, Path]:
    """Return the subdirectories that are named for splits, and that contain common classes or one table each.

    Args:
        root: The directory to inspect.
        is_explicit: Whether the user set `layout="splits"`.
    """
    children = list_subdirectories(root)
    content_roots = {child: find_content_root(child) for child in children if names.infer_split(child.name)}
    splits = index_by_split([child for child, content in content_roots.items() if has_class_directories(content)])
    if not splits:
        return index_by_split([child for child, content in content_roots.items() if len(find_tables(content)) == 1])
    classes = {
        split: {path.name.casefold() for path in list_subdirectories(content_roots[directory])}
        for split, directory in splits.items()
    }
    reference_classes = classes.get("train") or next(iter(classes.values()))
    splits = {split: directory for split, directory in splits.items() if classes[split] & reference_classes}
    if is_explicit or len(splits) > 1 or len(children) == len(content_roots):
        return splits
    [directory] = splits.values()
    if not names.is_split_name(directory.name):
        return {}
    if len(content_roots) == 1:
        siblings = format_list([child.name for child in children if child != directory])
        raise UserError(
            f"{directory} could be a split, or a class like {siblings}. "
            'Set layout="splits" or layout="classes" (--layout).'
        )
    return splits


def find_nested_splits(class_directories: list[Path]) -> dict[Path, str]:
    """If the subdirectories of every class are all named for splits, return the split of each one."""
    splits = {
        child: names.infer_split(child.name)
        for directory in class_directories
        for child in list_subdirectories(directory)
    }
    covers_all_classes = {child.parent for child in splits} == set(class_directories)
    if None in splits.values() or len(set(splits.values())) < 2 or not covers_all_classes:
        return {}
    return {child: str(split) for child, split in splits.items()}
