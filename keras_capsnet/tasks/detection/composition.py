"""Composing training scenes of photographs of parts, with exact labels."""

import cmath
import functools
import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from keras_capsnet.tasks.detection import backgrounds, objects, scenes
from keras_capsnet.tasks.detection.scenes import Scene, sample_transform, warp_image
from keras_capsnet.tasks.detection.target import CELL_SIZE, DetectionTarget
from keras_capsnet.tasks.detection.templates import resample_photograph

SCALE_RANGE = (0.65, 1.5)  # of a part, relative to its typical size
_TEXTURE_COUNT, _SPRITE_COUNT = 400, 4096
_SPRITE_SCALES = (1.1, 1.6)  # sampling from the second gives a sharper part
_DEFECT_PROBABILITY = 0.4
_FRAME_COUNTS, _MAX_FRAME_SIDE, _HELD_OUT_SEED = {"train": 12, "validation": 12, "test": 48}, 1536, 2**32
_MAX_COVERAGE, _MAX_PARTS = 0.6, 9


class _Sprite(NamedTuple):
    """One appearance of a part. Positions are complex, in its own pixels."""

    class_id: int
    image: Image.Image  # premultiplied
    mask: Image.Image  # where it is intact, with a margin
    center: complex
    length: float
    oversampling: float
    area: float  # in the pixels of a scene, at the typical size


class SceneComposer:
    """Pastes photographs of parts on backgrounds, at any angle and within `SCALE_RANGE`.

    Args:
        target: The classes, with their `templates`.
        downsampling: The factor by which the scenes are smaller than frames.
        seed: Determines the synthetic backgrounds, and the lighting and the defects of the parts.
        defect_probability: The fraction of parts of which a region is missing or misplaced.
    """

    def __init__(
        self, target: DetectionTarget, downsampling: int, seed: int, defect_probability: float = _DEFECT_PROBABILITY
    ) -> None:
        self._target, self._templates, self._seed, self._defect_probability = (
            target,
            target.templates,
            seed,
            defect_probability,
        )
        self._scale, self._zoom = target.templates.scale / downsampling, target.downsampling / downsampling
        self._resampled = [
            [[resample_photograph(image, self._scale * each, 2) for each in _SPRITE_SCALES] for image in images]
            for images in target.templates.photographs
        ]
        samples = np.concatenate(
            [np.asarray(each[0][0][0].convert("RGBA").resize((12, 12))).reshape(-1, 4) for each in self._resampled]
        )
        self._colors = samples[samples[:, 3] >= samples[:, 3].max() / 2, :3]
        # Small parts have few children, so they are sampled more often. So are small scales, to avoid a bias.
        weights = np.array([np.asarray(each[0][0][0])[..., 3].sum() for each in self._resampled]) ** -0.5
        self._class_quantiles = np.cumsum(weights) / weights.sum()
        self._get_texture, self._get_sprite = (
            functools.cache(self._create_texture),
            functools.lru_cache(_SPRITE_COUNT)(self._create_sprite),
        )
        self._get_background = functools.lru_cache(256)(self._read_background)

    def _create_texture(self, index: int) -> Image.Image:
        return Image.fromarray(
            backgrounds.generate_texture(np.random.default_rng((self._seed, index, 1)), self._colors).astype("uint8")
        )

    def _read_background(self, index: int) -> Image.Image:
        pixels = scenes.downsample_pixels(self._templates.backgrounds[index], self._target.downsampling) * np.ones(3)
        padding = [(0, max(backgrounds.TEXTURE_SIZE - size, 0)) for size in pixels.shape[:2]]
        return Image.fromarray(np.pad(pixels, [*padding, (0, 0)], "symmetric").round().astype("uint8"))

    def _sample_background(self, rng: np.random.Generator, size: int) -> Image.Image:
        if (count := len(self._templates.backgrounds)) and rng.random() < 0.5:
            image = self._get_background(int(rng.integers(count)))
        else:
            image = self._get_texture(int(rng.integers(_TEXTURE_COUNT)))
        side = min(size / self._zoom * rng.uniform(0.7, 1.4), *image.size)
        left, top = (rng.uniform(0, extent - side) for extent in image.size)
        return image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side))

    def _create_sprite(self, index: int) -> _Sprite:
        rng = np.random.default_rng((self._seed, index, 2))
        class_id = int(np.searchsorted(self._class_quantiles, (index + 0.5) / _SPRITE_COUNT))
        photograph_index, level = rng.integers(len(self._resampled[class_id])), rng.integers(len(_SPRITE_SCALES))
        image, center = self._resampled[class_id][photograph_index][level]
        pixels = np.asarray(image, "float32")
        is_intact, area = pixels[..., 3] > 100, pixels[..., 3].sum() / 255 / _SPRITE_SCALES[level] ** 2
        if rng.random() < self._defect_probability:
            is_defective, replacement = _sample_defect(rng, pixels, is_intact)
            pixels, is_intact = np.where(is_defective[..., None], replacement, pixels), is_intact & ~is_defective
        pixels[..., :3] = np.minimum(pixels[..., :3] * scenes.sample_gains(rng, 3, 0.2), pixels[..., 3:])
        image = Image.frombytes("RGBa", image.size, pixels.round().astype("uint8").tobytes())
        mask = Image.fromarray(np.uint8(255) * is_intact).filter(ImageFilter.MaxFilter(3))
        length = self._templates.photographs[class_id][photograph_index].width * self._scale * _SPRITE_SCALES[level]
        return _Sprite(class_id, image, mask, center, length, _SPRITE_SCALES[level], float(area))

    def compose_scene(self, rng: np.random.Generator, size: int, grid_size: int, max_count: int) -> Scene:
        """Return a scene with parts in random cells of a square grid, until they are `max_count` or cover enough."""
        image, owners = self._sample_background(rng, size), Image.new("L", (size // CELL_SIZE,) * 2)
        rows, free_area = list[list[float]](), _MAX_COVERAGE * size**2
        for cell in rng.permutation(grid_size**2)[:max_count].tolist():
            sprite, transform = (
                self._get_sprite(int(rng.integers(_SPRITE_COUNT))),
                sample_transform(rng, 1, 1) / rng.uniform(1 / SCALE_RANGE[1], 1 / SCALE_RANGE[0]),
            )
            position = complex(*(index + rng.uniform(0.2, 0.8) for index in divmod(cell, grid_size))) * size / grid_size
            middle, step = complex(*sprite.image.size) / 2, sprite.oversampling / transform
            origin = middle - step * position
            _paste_warped(image, sprite.image, origin, step)
            mask = warp_image(sprite.mask, owners.size, origin, step * CELL_SIZE, Image.Resampling.NEAREST)
            owners.paste(len(rows) + 1, mask=mask)
            center = (sprite.center - origin) / step
            rows.append(
                [
                    sprite.class_id,
                    center.real,
                    center.imag,
                    math.degrees(cmath.phase(step)),
                    sprite.length / abs(step),
                    0,
                    360,
                ]
            )
            if (free_area := free_area - sprite.area * abs(transform) ** 2) < 0:
                break
        pixels = np.atleast_3d(np.asarray(image if self._templates.channel_count == 3 else image.convert("L")))
        pixels = scenes.change_lighting(rng, pixels * np.float32(1 / 255))
        return Scene(pixels, np.reshape(rows, (-1, objects.COLUMN_COUNT)), np.asarray(owners, int) - 1)

    def sample_scene(self, rng: np.random.Generator, size: int) -> Scene:
        return self.compose_scene(rng, size, 3, min(int(rng.integers(2, 2 * _MAX_PARTS)), _MAX_PARTS))


def compose_splits(target: DetectionTarget) -> dict[str, tuple[list[np.ndarray], np.ndarray]]:
    """Return fixed uint8 frames of intact parts with their labels, for validation and testing."""
    lengths, boxes, _ = target.get_geometry()
    diameters = lengths * (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    cell_size = CELL_SIZE * math.ceil(1.3 * max(np.median(diameters), diameters.max() / 2) / CELL_SIZE)
    grid_size = min(max(_MAX_FRAME_SIDE // cell_size, 1), 3)
    size, composer, splits = grid_size * cell_size, SceneComposer(target, 1, _HELD_OUT_SEED, 0), {}
    for index, (name, count) in enumerate(_FRAME_COUNTS.items()):
        rng, frames, labels = np.random.default_rng((_HELD_OUT_SEED, index)), [], []
        for _ in range(max(min(count, count * 2**19 // size**2), 2)):
            pixels, rows, _ = composer.compose_scene(rng, size, grid_size, 6)
            frames.append((255 * pixels + 0.5).astype("uint8"))
            labels.append(rows)
        splits[name] = frames, labels
    row_count = max(len(rows) for _, labels in splits.values() for rows in labels)
    return {name: (frames, objects.stack_objects(labels, row_count)) for name, (frames, labels) in splits.items()}


def _paste_warped(image: Image.Image, sprite: Image.Image, origin: complex, step: complex) -> None:
    """Composite `sprite` over `image`, whose point `z` shows the sprite's point `origin + step * z`."""
    corners = [(complex(x, y) - origin) / step for x in (0, sprite.width) for y in (0, sprite.height)]
    xs, ys = [corner.real for corner in corners], [corner.imag for corner in corners]
    left, top = max(int(min(xs)), 0), max(int(min(ys)), 0)
    size = min(int(max(xs)) + 1, image.width) - left, min(int(max(ys)) + 1, image.height) - top
    layer = warp_image(sprite, size, origin + step * complex(left, top), step)
    image.paste(layer, (left, top), layer)


def _sample_defect(
    rng: np.random.Generator, pixels: np.ndarray, is_opaque: np.ndarray
) -> tuple[np.ndarray, np.ndarray | float]:
    """Return a mask and its replacement: nothing for a half-plane or a corner, or another region for a disk."""
    points = np.add.outer(1j * np.arange(pixels.shape[0]), np.arange(pixels.shape[1]))
    on_part = points[is_opaque] if is_opaque.any() else points.ravel()
    first, second = rng.choice(on_part, 2)
    if rng.random() < 0.3:
        shift = int((first - second).imag), int((first - second).real)
        return abs(points - first) < rng.uniform(0.15, 0.3) * math.sqrt(len(on_part)), np.roll(pixels, shift, (0, 1))
    rotated = (points - (3 * on_part.mean() + first) / 4) * sample_transform(rng, 1, 1)
    return (rotated.real > 0) & ((rotated.imag > 0) | (rng.random() < 0.6)), 0.0
