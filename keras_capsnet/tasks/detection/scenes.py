"""Training scenes, and sampling them from annotated frames. Pixels range from 0 to 1."""

import cmath
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from keras_capsnet.tasks.detection import objects, supervision
from keras_capsnet.tasks.detection.objects import ANGLE, CLASS_ID, LENGTH, WIDTH, X, Y
from keras_capsnet.tasks.detection.supervision import BACKGROUND
from keras_capsnet.tasks.detection.target import CELL_SIZE, DetectionTarget

_FRAME_ZOOM, _MAX_CACHED_BYTES = 1.25, 2**31


class Scene(NamedTuple):
    pixels: np.ndarray  # (size, size, channels)
    objects: np.ndarray  # labels (n, 7)
    owners: np.ndarray  # (size / CELL_SIZE, size / CELL_SIZE)


def warp_image(
    image: Image.Image, size: Any, origin: complex, step: complex, resample: Any = Image.Resampling.BILINEAR
) -> Image.Image:
    """Return the image whose point `z` is the point `origin + step * z` of `image`."""
    coefficients = step.real, -step.imag, origin.real, step.imag, step.real, origin.imag
    return image.transform(size, Image.Transform.AFFINE, coefficients, resample)


def _extract_patch(pixels: np.ndarray, size: int, center: complex, step: complex) -> np.ndarray:
    """Return the patch of `pixels` around `center`, of which one pixel spans `step`. Outside of them it is zero."""
    radius = int(size * (abs(step.real) + abs(step.imag)) / 2) + 2
    left, top = (max(int(coordinate) - radius, 0) for coordinate in (center.real, center.imag))
    channels = np.moveaxis(pixels[top : top + 2 * radius, left : left + 2 * radius], -1, 0).astype("float32", order="C")
    origin = center - complex(left, top) - step * size * (0.5 + 0.5j)
    return np.dstack([warp_image(Image.fromarray(channel), (size, size), origin, step) for channel in channels])  # type: ignore[misc]


def downsample_pixels(pixels: np.ndarray, factor: int) -> np.ndarray:
    """Average blocks of `factor` × `factor` pixels, as the network does."""
    channels = np.moveaxis(pixels, -1, 0).astype("float32", order="C")
    box: Any = (0, 0, *(max(size // factor * factor, 1) for size in pixels.shape[1::-1]))
    return np.dstack([np.asarray(Image.fromarray(channel).reduce(factor, box)) for channel in channels])


def sample_transform(rng: np.random.Generator, min_scale: float, max_scale: float) -> complex:
    return cmath.rect(min_scale * (max_scale / min_scale) ** rng.random(), rng.uniform(-np.pi, np.pi))


def sample_gains(rng: np.random.Generator, channel_count: int, deviation: float) -> np.ndarray:
    return np.exp(deviation * (rng.uniform(-1, 1) + 0.3 * rng.uniform(-1, 1, channel_count))).astype("float32")


@functools.lru_cache(2)
def _get_noise(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2**19 + size, "float32")


def change_lighting(rng: np.random.Generator, pixels: np.ndarray, contrast: float = 1.0) -> np.ndarray:
    """Apply random gains and a gradient, and add noise and an offset in proportion to `contrast`."""
    ramps = 1 + rng.normal(0, 0.08, (2, 1)).astype("float32") * np.linspace(-1, 1, len(pixels), dtype="float32")
    gains = (ramps[1, :, None] * sample_gains(rng, pixels.shape[-1], 0.3)).ravel()
    noise = _get_noise(pixels.size)[rng.integers(2**19) :][: pixels.size].reshape(len(pixels), -1)
    rows = (
        pixels.reshape(noise.shape) * ramps[0, :, None] * gains
        + noise * (0.04 * contrast * rng.random() ** 2)
        + contrast * rng.uniform(-0.06, 0.06)
    )
    return rows.clip(min(pixels.min(), 0), max(pixels.max(), 1)).reshape(pixels.shape)


class FrameSampler:
    """Samples rotated and scaled patches of annotated frames, most of them around an object.

    Args:
        read_frame: Returns the frame of an index, scaled from 0 to 1.
        labels: The objects (N, max_objects, 7) of all frames.
        target: Their geometry.
    """

    def __init__(self, read_frame: Callable[[int], np.ndarray], labels: np.ndarray, target: DetectionTarget) -> None:
        def read_downsampled(index: int) -> np.ndarray:
            return downsample_pixels(read_frame(index), target.downsampling).astype("float16")

        self._read_frame = functools.lru_cache(max(_MAX_CACHED_BYTES // read_downsampled(0).nbytes, 1))(
            read_downsampled
        )
        self._labels = labels / np.where(
            np.isin(range(objects.COLUMN_COUNT), (X, Y, LENGTH, WIDTH)), target.downsampling, 1
        )
        self._indices = np.argwhere(labels[..., CLASS_ID] >= 0)
        # Noise would drown a dim frame, such as 12-bit data in a 16-bit file.
        self._contrast = min(2 * float(np.ptp(self._read_frame(int(self._indices[0, 0])))), 1.0)
        # A rare class is sampled more often: in inverse proportion to the root of its count.
        self._cumulative_weights = np.cumsum(
            target.count_classes(labels)[objects.remove_padding(labels)[:, CLASS_ID].astype(int)] ** -0.5
        )

    def _sample_patch(
        self, rng: np.random.Generator, size: int, object_probability: float
    ) -> tuple[np.ndarray, np.ndarray]:
        frame_index, index = self._indices[
            np.searchsorted(self._cumulative_weights, rng.random() * self._cumulative_weights[-1])
        ]
        is_centered = rng.random() < object_probability
        frame_index = frame_index if is_centered else rng.integers(len(self._labels))
        frame, rows = self._read_frame(int(frame_index)), self._labels[frame_index]
        bounds = np.array(frame.shape[1::-1])
        center = (
            rows[index, [X, Y]] + rng.uniform(-0.35, 0.35, 2) * max(size, rows[index, LENGTH])
            if is_centered
            else rng.random(2) * bounds
        )
        center, step = complex(*center.clip(0, bounds - 1)), sample_transform(rng, 1 / _FRAME_ZOOM, _FRAME_ZOOM)
        rows = objects.remove_padding(rows)
        centers = (rows[:, X] + 1j * rows[:, Y] - center) / step
        rows[:, X], rows[:, Y] = centers.real + size / 2, centers.imag + size / 2
        rows[:, ANGLE] += np.angle(step, deg=True)
        rows[:, [LENGTH, WIDTH]] /= abs(step)
        return _extract_patch(frame, size, center, step), rows[
            abs(centers) < size + rows[:, [LENGTH, WIDTH]].max(axis=1)
        ]

    def sample_scene(self, rng: np.random.Generator, size: int) -> Scene:
        pixels, rows = self._sample_patch(rng, size, 0.8)
        owners = supervision.assign_boxes(rows, (size // CELL_SIZE,) * 2, CELL_SIZE)
        if rng.random() < 0.4:  # a box of background hides some parts, which must then not vote
            source, source_rows = self._sample_patch(rng, size, 0)
            sides = rng.integers(2, len(owners) // 2, 2)
            cells = tuple(
                slice(start, start + side) for start, side in zip(rng.integers(len(owners) - sides), sides, strict=True)
            )
            if (supervision.assign_boxes(source_rows, owners.shape, CELL_SIZE)[cells] == BACKGROUND).all():
                window = tuple(slice(each.start * CELL_SIZE, each.stop * CELL_SIZE) for each in cells)
                pixels[window], owners[cells] = source[window], BACKGROUND
        return Scene(change_lighting(rng, pixels, self._contrast), rows, owners)
