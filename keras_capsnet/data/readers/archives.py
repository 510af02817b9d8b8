"""Extraction of zip and tar archives into a temporary directory that lasts until the process exits."""

import functools
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path

from keras_capsnet.support.errors import UserError

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MAX_FILES = 5_000_000


def is_archive_name(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def extract_archive(path: Path) -> Path:
    """Return the directory of extracted files, which is named after the archive. An unchanged archive is cached."""
    stat = path.stat()
    try:
        return Path(_extract_cached(path.resolve(), stat.st_mtime_ns, stat.st_size).name, path.resolve().name)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"{path} cannot be extracted ({error}). Copy it again, or extract it manually.") from error


@functools.cache
def _extract_cached(path: Path, *cache_key: int) -> tempfile.TemporaryDirectory[str]:
    temporary_directory = tempfile.TemporaryDirectory(prefix="keras-capsnet-")
    (destination := Path(temporary_directory.name, path.name)).mkdir()
    max_bytes = shutil.disk_usage(destination).free // 2

    def check_limits(byte_count: int, file_count: int) -> None:
        if byte_count > max_bytes or file_count > _MAX_FILES:
            raise UserError(
                f"{path} contains more than {max_bytes / 1e9:.1f} GB, half the free temporary space, or more than "
                f"{_MAX_FILES:,} files. Extract it manually, and pass the directory."
            )

    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zip_file:
            check_limits(sum(member.file_size for member in zip_file.infolist()), len(zip_file.infolist()))
            zip_file.extractall(destination)  # sanitizes member names against path traversal
        return temporary_directory
    with tarfile.open(path) as tar_file:
        total_bytes = 0
        for index, member in enumerate(tar_file):
            check_limits(total_bytes := total_bytes + member.size, index)
            tar_file.extract(member, destination, set_attrs=False, filter="data")
    return temporary_directory
