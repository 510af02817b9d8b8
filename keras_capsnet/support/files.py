"""Atomic writes: after a crash, a path holds either the previous file or the complete new one."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

SCRATCH_PREFIX = ".unfinished-"


@contextlib.contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, so that renaming its files to `parent` is atomic."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent) as scratch:
        yield Path(scratch)


def sync_to_disk(path: Path) -> None:
    """Call `fsync` on a file, or on every file below a directory."""
    for file in filter(Path.is_file, (path, *path.rglob("*"))):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


@contextlib.contextmanager
def write_atomically(
    path: Path, scratch_parent: Path | None = None, before_rename: Callable[[Path], None] | None = None
) -> Iterator[Path]:
    """Yield a temporary path to write, and then rename it to `path`. Use `outputs` for a path that a user chose.

    Args:
        path: The destination file.
        scratch_parent: The directory for the temporary file, on the same file system. By default `path.parent`.
        before_rename: A callback that receives the path of the complete temporary file.
    """
    try:
        with create_scratch_directory(scratch_parent or path.parent) as scratch:
            yield (temporary_path := scratch / path.name)
            sync_to_disk(temporary_path)
            if before_rename:
                before_rename(temporary_path)
            temporary_path.replace(path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror or error}. Earlier files are unchanged.") from error
