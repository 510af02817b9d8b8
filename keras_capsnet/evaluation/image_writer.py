"""The images that `predict --out` writes."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from PIL.Image import Image

from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError, raise_as_user_error


class ImageWriter:
    """Writes a PNG file for each example, named after its stem. A repeated stem gains a number: `a.png`, `a-2.png`.

    Args:
        directory: The output directory.
        input_paths: The inputs of the command, which are never replaced.

    Raises:
        UserError: If `directory` is a file, or is inside an input.
    """

    def __init__(self, directory: Path, input_paths: Sequence[str]) -> None:
        self._directory = directory.expanduser()
        if self._directory.exists() and not self._directory.is_dir():
            raise UserError(f"--out must name a directory; {directory} is a file.")
        for path in input_paths:
            outputs.require_outside_input(directory, path)
        inputs = (Path(path).expanduser().resolve() for path in input_paths)
        self._used_names = {_normalize_name(path.name) for path in inputs if path.parent == self._directory.resolve()}

    def write_image(self, example_name: str, image: Image) -> None:
        """Write the image of a file, or of the row of an array such as `frames.npy[3]`, as `frames_3.png`."""
        row = re.search(r"\[(\d+)\]$", example_name)
        stem = Path(example_name[: row.start()]).stem + f"_{row[1]}" if row else Path(example_name).stem
        names = (f"{stem}{f'-{number}' * (number > 1)}.png" for number in itertools.count(1))
        path = self._directory / next(name for name in names if _normalize_name(name) not in self._used_names)
        self._used_names.add(_normalize_name(path.name))
        with raise_as_user_error(f"Cannot write {path}", OSError), outputs.replace_file(path) as temporary_path:
            image.save(temporary_path, "PNG")


def _normalize_name(name: str) -> str:
    """Return a key that is equal for names that some file systems do not distinguish."""
    return unicodedata.normalize("NFC", name).casefold()
