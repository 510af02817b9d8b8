"""Photographs of parts, and what a detector keeps of them: the shape of each, and points at which to compare it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from scipy import ndimage, spatial

from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.detection.target import PART_GRID, DetectionTarget

LEVEL_COUNT, FIT_POINT_COUNT = 3, 384
BLUR_FILTER = np.array([1, 2, 1], "float32") / 4
MIN_SIZE, MAX_SIZE = 12, 2048  # of a part in a frame, in pixels
_MARGIN = 8


@dataclass(frozen=True, eq=False)
class Templates:
    """What scenes are composed of.

    Attributes:
        photographs: The RGBA photographs of each class.
        scale: The typical size of a part in a frame, relative to its photograph.
        channel_count: 1 or 3.
        backgrounds: Images of the user's empty scenes, as an indexable collection of arrays from 0 to 255.
    """

    photographs: Sequence[Sequence[Image.Image]]
    scale: float
    channel_count: int
    backgrounds: Sequence[np.ndarray] = ()

    @classmethod
    def from_arrays(
        cls, photographs: Iterable[Sequence[np.ndarray]], scale: float, backgrounds: Sequence[np.ndarray]
    ) -> Self:
        """Create it from uint8 arrays (height, width, channels + 1), with alpha last."""
        images = [list(map(Image.fromarray, arrays)) for arrays in photographs]
        return cls(
            [[image.convert("RGBA") for image in each] for each in images],
            scale,
            len(images[0][0].mode) - 1,
            backgrounds,
        )

    def create_target(self, names: Sequence[str]) -> DetectionTarget:
        lengths = [self.scale * np.median([image.width for image in images]) for images in self.photographs]
        boxes = [np.median(list(map(_measure_box, images)), axis=0) for images in self.photographs]
        for name, length, box in zip(names, lengths, boxes, strict=True):
            if not MIN_SIZE <= (size := length * max(box[2:] - box[:2])) <= MAX_SIZE:
                raise UserError(
                    f"The part {name!r} would span {size:.0f} pixels of a frame; the limits are {MIN_SIZE} and "
                    f"{MAX_SIZE}. Set template_scale (--template-scale) to its size in the frames divided by that in "
                    "its photograph."
                )
        return DetectionTarget(tuple(names)).with_geometry(lengths, boxes, [360] * len(names), self)


def _measure_box(image: Image.Image) -> np.ndarray:
    alpha = image.getchannel("A")
    box = alpha.point(lambda value: 255 * (value > 127)).getbbox() or alpha.getbbox()
    return (np.array(box) - np.tile(image.size, 2) / 2) / image.width


def resample_photograph(image: Image.Image, scale: float, margin: int = 1) -> tuple[Image.Image, complex]:
    """Return the opaque region of `image`, premultiplied and scaled by exactly `scale`, and where its center went."""
    box = np.array(image.getchannel("A").getbbox())
    size = np.ceil((box[2:] - box[:2]) * scale).astype(int) + 2 * margin
    corner = box[:2] - margin / scale
    start, stop = np.floor(corner).astype(int), np.ceil(corner + size / scale).astype(int) + 1
    region = image.crop((*start.tolist(), *stop.tolist())).convert("RGBa")
    resized = region.resize(
        tuple(size), Image.Resampling.HAMMING, (*(corner - start), *(corner - start + size / scale))
    )
    return resized, complex(*((np.array(image.size) / 2 - corner) * scale))


def get_points_shape(channel_count: int) -> tuple[int, int, int]:
    """Return the levels, the values and the points of one class.

    A point has x and y, those of the nearest background, and the index of its part. Then come the opacity and the
    premultiplied colors from 0 to 1, their derivatives along x, and those along y.
    """
    return LEVEL_COUNT, 5 + 3 * (1 + channel_count), FIT_POINT_COUNT + PART_GRID**2


def get_pyramid_factors(target: DetectionTarget) -> tuple[int, ...]:
    """Return the `LEVEL_COUNT` downsampling factors at which templates are fitted, from coarse to fine."""
    return 2 * target.downsampling, target.downsampling, max(target.downsampling // 2, 1)


def compute_part_masks(target: DetectionTarget) -> np.ndarray:
    """Return (num_classes, PART_GRID²): the opacity of each part. Without photographs an object is an ellipse."""
    if target.templates is None:
        offsets = (np.indices((PART_GRID, PART_GRID)) + 0.5) / PART_GRID - 0.5
        return np.tile(np.hypot(*offsets).ravel() < 0.5, (target.size, 1)).astype("float32")
    masks = np.zeros((target.size, PART_GRID**2), "float32")
    for mask, images, box in zip(masks, target.templates.photographs, target.boxes, strict=True):
        for image in images:
            corners = np.round(np.array(box) * image.width + np.tile(image.size, 2) / 2)
            alpha = (
                image.getchannel("A").crop(tuple(corners.tolist())).resize((PART_GRID, PART_GRID), Image.Resampling.BOX)
            )
            mask += np.ravel(alpha) / (255 * len(images))
    return masks


def sample_template_points(target: DetectionTarget) -> np.ndarray:
    """Return (num_classes, *get_points_shape(...)), with positions in the pixels of each level.

    The first points lie on edges, and determine a pose. The others are the parts. A class with several photographs has
    no single appearance, so its points are transparent.
    """
    templates = target.templates
    points = np.zeros((target.size, *get_points_shape(templates.channel_count)), "float32")
    for index, parts in enumerate(np.moveaxis(target.compute_parts(), 1, 0)):
        for level, factor in enumerate(get_pyramid_factors(target) if len(templates.photographs[index]) == 1 else ()):
            image, center = resample_photograph(templates.photographs[index][0], templates.scale / factor, _MARGIN)
            pixels = np.asarray(image, "float32")[..., [3, *range(templates.channel_count)]] / 255
            points[index, level] = _sample_points(
                pixels, np.array([[center.real], [center.imag]]) - 0.5, parts / factor
            )
    return points


def _sample_points(pixels: np.ndarray, center: np.ndarray, parts: np.ndarray) -> np.ndarray:
    for axis in (0, 1):
        pixels = ndimage.convolve1d(pixels, BLUR_FILTER, axis, mode="constant")
    alpha = pixels[..., 0]
    gradient_y, gradient_x = np.gradient(pixels, axis=(0, 1))
    magnitudes = np.hypot(gradient_x, gradient_y)
    weights = (magnitudes[..., 1:].mean(axis=-1) + 0.15 * magnitudes[..., 0] + 1e-3) * alpha**2
    # Systematic sampling covers the edges evenly.
    indices = np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(FIT_POINT_COUNT) + 0.5) / FIT_POINT_COUNT)
    jitter = np.random.default_rng(0).uniform(-0.5, 0.5, (2, FIT_POINT_COUNT))
    positions = np.hstack([np.array(np.unravel_index(indices, alpha.shape))[::-1] + jitter, parts + center])
    nearest = ndimage.distance_transform_edt(alpha > 0.03, return_distances=False, return_indices=True)[::-1]
    background = [ndimage.map_coordinates(each, positions[::-1], order=0, mode="nearest") for each in nearest]
    part_indices = spatial.KDTree(parts.T).query((positions - center).T)[1]
    maps = np.moveaxis(np.dstack([pixels, gradient_x, gradient_y]), -1, 0)
    values = [ndimage.map_coordinates(each, positions[::-1], order=1) for each in maps]
    return np.vstack([positions - center, background - center, part_indices, values])
