"""Render frames of a production line: one photographed object on a photographed texture, at a known angle."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

SUPERSAMPLING = 2
SPRITE_SIZE = 96
OBJECT_FRACTION = 0.72  # the diameter of an object, as a fraction of the frame
RING, EMPTY = "ring", "empty"  # the names of an annulus of photographed metal, and of the bare texture


@dataclass(frozen=True)
class Line:
    """The objects and the background textures of one dataset. `directory` contains cutouts/ and textures/."""

    directory: Path
    object_names: tuple[str, ...]
    texture_names: tuple[str, ...]
    size: int = 48

    def load_texture(self, name):
        image = Image.open(self.directory / "textures" / f"{name}.jpg").convert("RGB")
        return np.asarray(image.resize((256, 256), Image.Resampling.LANCZOS), "float32")

    def load_sprite(self, name):
        """Return RGBA (SPRITE_SIZE, SPRITE_SIZE, 4), with the object inside the inscribed circle."""
        if name in (RING, EMPTY):
            radii = np.hypot(*np.indices((SPRITE_SIZE,) * 2) - (SPRITE_SIZE - 1) / 2) / (SPRITE_SIZE / 2)
            alpha = 255 * (name == RING) * ((radii > 0.45) & (radii < 0.85))
            return np.dstack([0.8 * self.load_texture("concrete")[:SPRITE_SIZE, :SPRITE_SIZE], alpha]).astype("uint8")
        image = Image.open(self.directory / "cutouts" / f"{name}.png").convert("RGBA")
        offsets = np.argwhere(np.asarray(image)[..., 3] > 127) - np.array(image.size[::-1]) / 2
        scale = SPRITE_SIZE / 2 / np.hypot(*offsets.T).max()
        image = image.resize([round(scale * side) for side in image.size], Image.Resampling.LANCZOS)
        sprite = Image.new("RGBA", (SPRITE_SIZE,) * 2)
        sprite.paste(image, [(SPRITE_SIZE - side) // 2 for side in image.size])
        return np.asarray(sprite)

    def render(self, names, seed, scale=1.0, noise=2.0, defect=None):
        """Return uint8 frames (N, size, size, 3) of the objects `names`, and their angles (N,) in degrees.

        Args:
            names: One object name for each frame.
            seed: Determines the poses and the backgrounds, whatever the other arguments are.
            scale: A factor on the size, which otherwise varies by 5%.
            noise: The standard deviation of the sensor noise, of 255.
            defect: None, or a key of `DEFECTS`.
        """
        rng, defect_rng, noise_rng = np.random.default_rng(seed).spawn(3)
        sprites = {name: self.load_sprite(name) for name in set(names)}
        textures = list(map(self.load_texture, self.texture_names))
        frames, angles = [], rng.uniform(-180, 180, len(names))
        for name, angle in zip(names, angles, strict=True):
            top, left = rng.integers(256 - self.size, size=2)
            background = textures[rng.integers(len(textures))][top : top + self.size, left : left + self.size]
            sprite = DEFECTS[defect](sprites[name].copy(), defect_rng) if defect else sprites[name]
            layer = self._warp_sprite(sprite, angle, scale * rng.uniform(0.95, 1.05), rng.uniform(-0.06, 0.06, 2))
            frames.append(layer[..., :3] + (1 - layer[..., 3:] / 255) * background)
        frames = np.array(frames) + noise * noise_rng.normal(size=np.shape(frames))
        return frames.round().clip(0, 255).astype("uint8"), angles

    def _warp_sprite(self, sprite, degrees, scale, shift):
        """Return the sprite in the frame, with premultiplied alpha. `shift` is a fraction of the frame."""
        size = SUPERSAMPLING * self.size
        factor = np.exp(1j * np.radians(degrees)) * SPRITE_SIZE / (scale * OBJECT_FRACTION * size)
        origin = SPRITE_SIZE / 2 * (1 + 1j) - factor * size * complex(*0.5 + shift)
        matrix = factor.real, -factor.imag, origin.real, factor.imag, factor.real, origin.imag
        image = Image.fromarray(sprite).convert("RGBa")
        image = image.transform((size, size), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        return np.asarray(image.reduce(SUPERSAMPLING), "float32")


def _list_quadrants(sprite):
    """Return views of the quadrants of `sprite` that hold at least 15% of the object, or of the two largest."""
    halves = slice(None, SPRITE_SIZE // 2), slice(SPRITE_SIZE // 2, None)
    quadrants = sorted(
        (sprite[rows, columns] for rows in halves for columns in halves), key=lambda q: -q[..., 3].mean()
    )
    return quadrants[:2] + [each for each in quadrants[2:] if each[..., 3].sum() >= 0.15 * sprite[..., 3].sum()]


def remove_quadrant(sprite, rng):
    quadrants = _list_quadrants(sprite)
    quadrants[rng.integers(len(quadrants))][..., 3] = 0
    return sprite


def swap_quadrants(sprite, rng):
    quadrants = _list_quadrants(sprite)
    first, second = (quadrants[index] for index in rng.permutation(len(quadrants))[:2])
    first[:], second[:] = second.copy(), first.copy()
    return sprite


def _select_half_plane(sprite, rng):
    """Return a mask that covers 20% to 60% of the object, from a random direction."""
    rows, columns = np.indices(sprite.shape[:2])
    direction = rng.uniform(0, 2 * np.pi)
    depths = np.cos(direction) * columns + np.sin(direction) * rows
    return depths < np.quantile(depths[sprite[..., 3] > 127], rng.uniform(0.2, 0.6))


def hide_side(sprite, rng):
    """Show the background in place of one side of the object."""
    sprite[_select_half_plane(sprite, rng), 3] = 0
    return sprite


def cover_side(sprite, rng):
    """Cover one side of the object with an opaque sheet of a random color."""
    sprite[_select_half_plane(sprite, rng)] = (*rng.integers(256, size=3), 255)
    return sprite


DEFECTS = {"missing": remove_quadrant, "swapped": swap_quadrants, "hidden": hide_side, "covered": cover_side}


def compress_jpeg(frames, quality):
    """Return `frames` after JPEG compression with Pillow's default chroma subsampling."""
    decoded = []
    for frame in frames:
        Image.fromarray(frame).save(buffer := io.BytesIO(), "JPEG", quality=quality)
        decoded.append(np.asarray(Image.open(buffer)))
    return np.array(decoded)
