"""A collection of image files, decoded on demand."""

import dataclasses
import functools
import hashlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from keras_capsnet.data import image_decoding
from keras_capsnet.data.image_decoding import DECODE_ERRORS, FORMATS, ImageFile
from keras_capsnet.preprocessing import windows
from keras_capsnet.schema import InputSchema
from keras_capsnet.support import progress
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_CHUNK_SIZE, _THREAD_COUNT = 64, min(os.process_cpu_count() or 1, 8)
_MAX_NATIVE_SIDE, _MAX_RESIZED_SIDE = 512, 128
_ALPHA_SAMPLE_SIZE = 8
_UINT8_TO_FLOAT16 = np.arange(256, dtype="float16")  # a lookup table is faster than NumPy's cast


def _read_file(path: str) -> bytes:
    return Path(path).read_bytes()


class ImageMetadata(NamedTuple):
    shapes: np.ndarray  # (N, 3): height, width and channels, after applying the EXIF orientation
    digests: np.ndarray  # (N,): a 64-bit hash of each file


@dataclasses.dataclass(frozen=True)
class EncodedImages:
    """An indexable collection of encoded images."""

    names: np.ndarray  # an object array of strings: the keys of `read_bytes`, by default file paths
    read_bytes: Callable[[str], bytes] = _read_file
    transposed: bool = False
    short_side: float | None = None  # as in `InputSchema`
    full_depth: bool = True  # as in `ReaderOptions`
    failures: dict[str, str] | None = None  # as in `ReadRequest`. An unreadable image then decodes to zeros.

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, key: Any) -> Self:
        return dataclasses.replace(self, names=self.names[key])

    def fit_to(self, schema: InputSchema) -> Self:
        """Return these images, to be stretched or scaled as `schema` specifies."""
        if self.short_side == schema.short_side:
            return self
        return dataclasses.replace(self, short_side=schema.short_side)

    def _open(self, name: str) -> ImageFile:
        return image_decoding.open_image(self.read_bytes(name), self.full_depth)

    @functools.cached_property
    def metadata(self) -> ImageMetadata:
        """The shapes and file digests of all images. Raises a `UserError` that lists the unreadable files."""
        headers, digests, failures = np.zeros((len(self), 4), "int32"), np.zeros(len(self), "S8"), []
        with warnings.catch_warnings(action="ignore"):  # Pillow warns about image size and metadata
            for index, name in enumerate(self.names):
                try:
                    file = image_decoding.open_image(content := self.read_bytes(name), self.full_depth)
                    headers[index] = *file.upright_size, file.channel_count, file.band_count
                    digests[index] = hashlib.sha256(content).digest()[:8]
                except DECODE_ERRORS as error:
                    failures.append(_describe_failure(name, error))
        if failures:
            raise _create_read_error(failures)
        channel_column = 3 if len(np.unique(headers[:, 3])) == 1 else 2  # a band that some files lack is opacity
        shapes = headers[:, [*((1, 0) if self.transposed else (0, 1)), channel_column]]
        return ImageMetadata(shapes, digests.view("<u8"))

    def infer_input_shape(self) -> tuple[int, ...]:
        """Return the common shape of the images. If sizes differ or are large, return the downscaled median size."""
        shapes = self.metadata.shapes
        size, channel_count = np.median(shapes[:, :2], axis=0), int(shapes[:, 2].max())
        if (shapes[:, :2] != size).any() or size.max() > _MAX_NATIVE_SIDE:
            size = np.ceil(size * min(_MAX_RESIZED_SIDE / size.max(), 1))
        height, width = map(int, size)
        sample = self.names[:: max(len(self) // _ALPHA_SAMPLE_SIZE, 1)]
        if self.full_depth and all(image_decoding.has_measurement_in_alpha(self._open(name)) for name in sample):
            choices = [
                f"input_shape={(height, width, count)} (--input-shape {height}x{width}x{count})"
                for count in (channel_count + 1, channel_count)
            ]
            raise UserError(
                f"The alpha band of images such as {sample[0]} could be a measurement, or their opacity. Set "
                f"{choices[0]} to keep it as a channel, or {choices[1]} to composite them on white."
            )
        return height, width, channel_count

    def decode(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return pixels (N, *shape) from 0 to 255: oriented, alpha-composited, and resized or cropped.

        They are float16, unless that would round 16-bit values.
        """
        pixels = np.zeros((len(self), *shape), "float16")
        for index in range(len(self)):
            image, _ = self.decode_scaled(index, shape)
            image = windows.extract_center_window(image, shape[:2]) if self.short_side else image
            pixels = pixels.astype(np.promote_types(pixels.dtype, image.dtype), copy=False)
            pixels[index] = image
        return pixels

    def decode_original(self, index: int, channel_count: int) -> np.ndarray:
        """Return one upright image at its own size, with `channel_count` channels."""
        pixels, _ = self.decode_scaled(index, (0, 0, channel_count))
        return np.broadcast_to(pixels, (*pixels.shape[:2], channel_count))

    def decode_scaled(self, index: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return one image before any cropping, with 1 or `shape[-1]` channels, and its original height and width.

        A height of 0 in `shape` keeps the original size.
        """
        name = self.names[index]
        try:
            pixels, size = image_decoding.decode_image(
                file := self._open(name), shape, self.transposed, self.short_side
            )
            if pixels.dtype == "uint8":
                return _UINT8_TO_FLOAT16.take(pixels) if shape[0] else pixels, size
            return pixels if file.is_16_bit and self.full_depth else pixels.astype("float16"), size
        except DECODE_ERRORS as error:
            if self.failures is None:
                raise _create_read_error([_describe_failure(name, error)]) from error
            self.failures.setdefault(name, f"Cannot read {_describe_failure(name, error)}.")
            return np.zeros([size or _MAX_RESIZED_SIDE for size in shape], "float16"), np.array(shape[:2])

    def decode_chunks(self, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Yield the result of `decode` in consecutive chunks, decoded by a thread pool."""
        if len(shape) != 3:
            raise UserError(f"Image files require an input_shape of (height, width, channels); received {shape}.")
        starts = iter(range(0, len(self), _CHUNK_SIZE))
        with progress.show_bar("Reading images", len(self)) as advance, ThreadPoolExecutor(_THREAD_COUNT) as pool:
            while next_starts := list(itertools.islice(starts, 2 * _THREAD_COUNT)):
                for chunk in pool.map(lambda start: self[start : start + _CHUNK_SIZE].decode(shape), next_starts):
                    yield chunk
                    advance(len(chunk))


def _describe_failure(name: str, error: Exception) -> str:
    if isinstance(error, Image.UnidentifiedImageError):
        return f"{name} (not an image of a supported format)"
    return f"{name} ({getattr(error, 'strerror', None) or error})"


def _create_read_error(failures: list[str]) -> UserError:
    return UserError(
        f"Cannot read {format_list(failures)}. Remove or replace such files. "
        f"The supported formats are {', '.join(FORMATS)}."
    )
