"""Directory listing without system files and run outputs, and lookup of files by partial name."""

import collections
import functools
import itertools
import mimetypes
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from keras_capsnet.data.inference import names
from keras_capsnet.support import outputs

_SYSTEM_NAMES = {
    "thumbs.db",
    "desktop.ini",
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "icon\r",
}
PARQUET_SUFFIXES = (".parquet", ".pq")
_TEXT_SUFFIXES, _WORKBOOK_SUFFIXES = (".csv", ".tsv", ".txt", ".data"), (".xlsx", ".xlsm")
_CONTAINER_FORMATS = {".npy": ".npy", ".npz": ".npz", ".mat": "MATLAB", ".h5": "HDF5", ".hdf5": "HDF5", ".hdf": "HDF5"}
_ARRAY_FORMATS = {
    **_CONTAINER_FORMATS,
    **{".wav": "WAV", ".wave": "WAV", ".nii": "NIfTI"},
    **{suffix: suffix for suffix in (".csv", ".tsv", ".txt", *PARQUET_SUFFIXES)},
}
SUPPORTED_FORMATS = "images, WAV, NIfTI, .npy, .npz, .mat, HDF5, IDX, CSV, .xlsx and Parquet"


def list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden and system files, run directories and exports."""
    entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(directory))
    return [
        directory / name
        for name, is_directory in entries
        if not (_is_ignored_directory(directory / name) if is_directory else _is_hidden(name))
    ]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _is_ignored_directory(directory: Path) -> bool:
    """Return whether `directory` is hidden, or holds runs or exports of this package."""
    if _is_hidden(directory.name) or outputs.is_runs_directory(directory):
        return True
    return any(os.access(f"{directory}/{marker}", os.F_OK) for marker in ("run.json", "1/saved_model.pb"))


def list_subdirectories(directory: Path) -> list[Path]:
    return [entry for entry in list_entries(directory) if entry.is_dir()]


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files at any depth. Symbolic links are followed, unless they point to one of `ancestors`."""
    if (resolved := directory.resolve()) not in ancestors:
        for entry in list_entries(directory):
            yield from walk_files(entry, ancestors | {resolved}) if entry.is_dir() else [entry]


@functools.cache
def _is_image_suffix(suffix: str) -> bool:
    mime_type = mimetypes.guess_type(f"image{suffix}", strict=False)[0]
    return mime_type.startswith("image/") if mime_type else suffix in ("", ".jfif", ".webp")


def is_image_name(path: Path) -> bool:
    """Return whether `path` has an image suffix or no suffix."""
    return _is_image_suffix(path.suffix.lower())


def has_image_suffix(text: str) -> bool:
    return bool(Path(text).suffix) and is_image_name(Path(text))


def get_suffix(path: Path) -> str:
    """Return the suffix in lower case. That of a gzipped file is the one before `.gz`."""
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]  # noqa: PTH122, as this is much faster


def get_array_format(path: Path) -> str | None:
    """Return the format of a file that can hold one example as an array, and is no image."""
    return _ARRAY_FORMATS.get(get_suffix(path))


def is_example_name(path: Path) -> bool:
    return is_image_name(path) or bool(get_array_format(path))


def is_container_name(path: Path) -> bool:
    """Return whether `path` has a format of named arrays."""
    return path.suffix.lower() in _CONTAINER_FORMATS


def is_table_name(path: Path) -> bool:
    return get_suffix(path) in (*_TEXT_SUFFIXES, *_WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES)


def is_workbook_name(path: Path) -> bool:
    return path.suffix.lower() in _WORKBOOK_SUFFIXES


class FileIndex:
    """Finds a file by its path relative to `root`, or by a trailing part of that path, with or without its suffix.

    Args:
        root: The directory to search.
        max_entries: The number of entries to scan, so that a table in a home directory does not index all of it.
    """

    def __init__(self, root: Path, max_entries: int | None = None) -> None:
        self.root, self.max_entries = root, max_entries

    def find_matches(self, name: str, split: str | None = None) -> list[Path]:
        """Return the files that match `name`. Of several, prefer images, then non-masks, then those of `split`."""
        relative = Path(name.replace("\\", "/"))
        if len(name) < 4096 and os.path.isfile(file := self.root / relative):  # noqa: PTH113, as this never raises
            return [file]
        *directories, file_name = _normalize_path(relative.as_posix()).split("/")
        matches = [Path(path) for path in self._paths_by_key.get("/".join((*directories[-1:], file_name)), ())]
        parent_suffix = "/".join(("", *directories))
        matches = [file for file in matches if f"/{_normalize_path(file.parent.as_posix())}".endswith(parent_suffix)]
        if len(matches) > 1:
            matches = list(filter(is_image_name, matches)) or matches
            masks = names.find_masks(matches, self.root)
            matches = [file for file in matches if file not in masks]
        return [file for file in matches if len(matches) > 1 and split in self._infer_splits(file)] or matches

    def has_any(self, queries: Iterable[str]) -> bool:
        """Return whether any of `queries` could match a file, without building the index."""
        file_names = {_normalize_path(query.replace("\\", "/").rpartition("/")[2]) for query in queries}
        entries = itertools.islice(self._scan_breadth_first(), self.max_entries)
        entry_names = (_normalize_path(entry.name) for _, entry in entries)
        return any(
            name in file_names or name.removesuffix(".gz").rpartition(".")[0] in file_names for name in entry_names
        )

    def _infer_splits(self, file: Path) -> set[str]:
        return set(filter(None, map(names.infer_split, file.relative_to(self.root).parts[:-1])))

    @functools.cached_property
    def _paths_by_key(self) -> dict[str, list[str]]:
        """Paths by file name and by stem, with and without the parent's name. Strings are much faster than `Path`."""
        paths_by_key = collections.defaultdict(list)
        for parent, entry in itertools.islice(self._scan_breadth_first(), self.max_entries):
            stem, dot, suffix = (name := _normalize_path(entry.name)).removesuffix(".gz").rpartition(".")
            if stem and name[0] != "." and (_is_image_suffix(dot + suffix) or dot + suffix in _ARRAY_FORMATS):
                for key in (name, stem, f"{parent}/{name}", f"{parent}/{stem}"):
                    paths_by_key[key].append(entry.path)
        return paths_by_key

    def _scan_breadth_first(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield each entry with the normalized name of its parent directory."""
        queue, visited = collections.deque([self.root]), set()
        while queue:
            directory = queue.popleft()
            if (resolved := directory.resolve()) not in visited and os.access(directory, os.R_OK | os.X_OK):
                visited.add(resolved)
                parent = _normalize_path(directory.name)
                for entry in list(os.scandir(directory)):
                    if entry.is_dir() and not _is_ignored_directory(directory / entry.name):
                        queue.append(directory / entry.name)
                    yield parent, entry


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()
