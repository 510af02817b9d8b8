"""Output files. A file is replaced or deleted only if its content is what this package last wrote to that path.

Each output directory has a hidden state directory with one record per output: the SHA-256 digests of its content.
"""

import contextlib
import csv
import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from keras_capsnet.support import files
from keras_capsnet.support.errors import UserError

STATE_DIRECTORY = ".keras-capsnet"
RUNS_DIRECTORY = "runs"  # the parent of the default run directories, which the data readers skip


def _get_record_path(path: Path) -> Path:
    return path.parent / STATE_DIRECTORY / "digests" / path.name


def _read_record(path: Path) -> list[str]:
    record_path = _get_record_path(path)
    return record_path.read_text(encoding="ascii").split() if record_path.is_file() else []


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_record(path: Path, digests: Iterable[str]) -> None:
    _get_record_path(path).parent.mkdir(parents=True, exist_ok=True)
    with files.write_atomically(_get_record_path(path), path.parent / STATE_DIRECTORY) as temporary_path:
        temporary_path.write_text("\n".join(digests), encoding="ascii")


def is_replaceable(path: Path) -> bool:
    """Return whether `path` is absent, or is a regular file with the content that was recorded for it."""
    if not path.exists(follow_symlinks=False):
        return True
    digests = _read_record(path)
    return bool(digests) and path.is_file(follow_symlinks=False) and _compute_digest(path) in digests


def require_replaceable(path: Path) -> None:
    """Raise a `UserError` unless `is_replaceable(path)`."""
    if not is_replaceable(path):
        cause = "was modified after it was written" if _read_record(path) else "is not an output of keras-capsnet"
        raise UserError(f"{path} exists and {cause}, so it is not replaced. Move it, or choose another output path.")


def require_outside_input(output_path: Path, input_path: str | Path) -> None:
    """Raise a `UserError` if `output_path` is the input, or lies inside it anywhere but below `runs/`."""
    source, output = Path(input_path).expanduser().resolve(), output_path.expanduser().resolve()
    containers = [path for path in (output, *output.parents) if path.exists()]
    if not source.exists() or not any(path.samefile(source) for path in containers):
        return
    runs_directory = source / RUNS_DIRECTORY
    contains_data = any(runs_directory.glob("*")) and not is_runs_directory(runs_directory)
    if runs_directory not in output.parents or contains_data:
        raise UserError(
            f"The output {output_path} would be written into the input {input_path}. Choose an output path outside it."
        )


def is_runs_directory(directory: Path) -> bool:
    """Return whether `directory` is a `runs/` with this package's outputs, rather than a class of that name."""
    markers = ("*/run.json", f"*/{STATE_DIRECTORY}", STATE_DIRECTORY, "*/*/saved_model.pb")
    return directory.name == RUNS_DIRECTORY and any(any(directory.glob(marker)) for marker in markers)


@contextlib.contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, then record its content and rename it to `path`.

    Raises:
        UserError: If `path` is not replaceable.
    """

    def record_digest(temporary_path: Path) -> None:
        require_replaceable(path)
        previous_digests = _read_record(path) if path.exists() else []  # valid until the rename, which may never happen
        digests.append(_compute_digest(temporary_path))
        _write_record(path, [*previous_digests, *digests])

    digests: list[str] = []
    with files.write_atomically(path, path.parent / STATE_DIRECTORY, record_digest) as temporary_path:
        yield temporary_path
    _write_record(path, digests)


def record_existing_file(path: Path) -> None:
    """Record the current content of a file that this package wrote without a record."""
    _write_record(path, [_compute_digest(path)])


def remove_file(path: Path) -> None:
    """Delete `path` and its record if it is replaceable, and otherwise leave it."""
    if is_replaceable(path):
        path.unlink(missing_ok=True)
        _get_record_path(path).unlink(missing_ok=True)


def remove_directory(directory: Path) -> None:
    """Delete the recorded outputs in `directory`, and then the directory if it is empty."""
    for record_path in list((directory / STATE_DIRECTORY / "digests").glob("*")):
        remove_file(directory / record_path.name)
    shutil.rmtree(directory / STATE_DIRECTORY, ignore_errors=True)
    with contextlib.suppress(OSError):
        directory.rmdir()


def remove_temporary_files(directory: Path) -> None:
    """Delete the scratch directories of killed processes in `directory`. The caller must hold its lock."""
    for scratch in (directory / STATE_DIRECTORY).glob(f"{files.SCRATCH_PREFIX}*"):
        shutil.rmtree(scratch)


def write_text(path: Path, text: str) -> None:
    with replace_file(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], header: Sequence[str] | None = None) -> None:
    with replace_file(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        print_csv(file, rows, header)


def print_csv(file: TextIO, rows: Iterable[Mapping[str, Any]], header: Sequence[str] | None = None) -> None:
    """Write `rows`, with an apostrophe before strings that look like formulas. The default `header` is their keys."""
    if header is None:
        rows = list(rows)
        header = list({name: None for row in rows for name in row})
    writer = csv.DictWriter(file, header, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _escape_formula(value) for name, value in row.items()} for row in rows)


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and re.match(r"[=@\t\r]|[+-](?![\d.]+$)", value) else value
