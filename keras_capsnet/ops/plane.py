"""Points and similarity transforms of the image plane, as complex numbers `x + iy` with y pointing down.

A transform `t` maps an offset `z` to `t * z`. Its modulus is the scale, and `Complex.from_polar` gives its rotation.
Axes are added with `expand_dims`, because LiteRT cannot index with `None` a tensor that has two unknown sizes.
"""

import math
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_capsnet.ops.backend import Tensor, gather_rows


@dataclass(frozen=True)
class Complex:
    """A complex tensor as two real ones, because LiteRT and ONNX have no complex arithmetic."""

    x: Tensor
    y: Tensor

    @staticmethod
    def from_polar(scale: Tensor, degrees: Tensor) -> Complex:
        """Return the transform that scales, and rotates counterclockwise as the image is shown."""
        radians = degrees * (math.pi / 180)
        return Complex(scale * ops.cos(radians), -scale * ops.sin(radians))

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.x + other.x, self.y + other.y)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.x - other.x, self.y - other.y)

    def __mul__(self, other: Any) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.x * other.x - self.y * other.y, self.x * other.y + self.y * other.x)
        return Complex(self.x * other, self.y * other)

    def __truediv__(self, other: Any) -> Complex:
        if isinstance(other, Complex):
            return self * other.conjugate() / other.squared_norm
        return Complex(self.x / other, self.y / other)

    def map(self, function: Any) -> Complex:
        return Complex(function(self.x), function(self.y))

    def conjugate(self) -> Complex:
        return Complex(self.x, -self.y)

    def sum(self, weights: Tensor) -> Complex:
        """Return the weighted sum over the last axis, which is kept."""
        return self.map(lambda values: ops.sum(values * weights, axis=-1, keepdims=True))

    @property
    def squared_norm(self) -> Tensor:
        return self.x * self.x + self.y * self.y

    @property
    def degrees(self) -> Tensor:
        """The rotation of a transform, from -180 to 180."""
        return ops.arctan2(-self.y, self.x) * (180 / math.pi)


def wrap_degrees(degrees: Tensor, period: Tensor = 360.0) -> Tensor:
    """Return the equivalent angles from `-period / 2` to `period / 2`. Where `period` is 0, they are 0."""
    divisor = period + 360.0 * ops.cast(ops.equal(period, 0), "float32")
    return degrees * (period / divisor) - period * ops.round(degrees / divisor)


def compute_pixel_indices(maps: Tensor, points: Complex) -> Tensor:
    """Return the index among the flattened pixels of `maps` (batch, height, width, ...) of each of `points`.

    `points` has the shape (batch, n, m), in pixels from the top left corner. Those outside get the nearest pixel.
    """
    batch_size, height, width = ops.shape(maps)[:3]
    columns, rows = (
        ops.maximum(ops.minimum(ops.cast(ops.clip(values, 0.0, 2.0**24), "int32"), size - 1), 0)  # even for a NaN
        for values, size in ((points.x, width), (points.y, height))
    )
    return (ops.arange(batch_size, dtype="int32")[:, None, None] * height + rows) * width + columns


def find_inside(maps: Tensor, points: Complex) -> Tensor:
    """Return 1.0 for each of `points` that lies within `maps` (batch, height, width, ...), and otherwise 0.0."""
    height, width = (ops.cast(size, "float32") for size in ops.shape(maps)[1:3])
    return ops.cast((points.x >= 0) & (points.x < width) & (points.y >= 0) & (points.y < height), "float32")


def gather_pixels(images: Tensor, indices: Tensor) -> Tensor:
    """Return (batch, n, channels, m) for the pixel `indices` (batch, n, m). Broadcasting is slow along a short axis."""
    return ops.swapaxes(gather_rows(ops.reshape(images, (-1, images.shape[-1])), indices), 2, 3)


def interpolate_images(images: Tensor, points: Complex) -> tuple[Tensor, Complex]:
    """Return the bilinear values (batch, n, channels, m) of `images` at `points` (batch, n, m), and their gradients.

    The images must have at least 2 × 2 pixels. Outside of them the edge is repeated.
    """
    height, width = ops.shape(images)[1:3]
    corner = Complex(
        *(
            ops.clip(ops.floor(values - 0.5), 0.0, ops.cast(size - 2, "float32"))
            for values, size in ((points.x, width), (points.y, height))
        )
    )
    fraction = (points - corner).map(lambda values: ops.expand_dims(ops.clip(values - 0.5, 0.0, 1.0), 2))
    indices = compute_pixel_indices(images, corner)
    top_left, top_right, bottom_left, bottom_right = (
        gather_pixels(images, indices + offset) for offset in (0, 1, width, width + 1)
    )
    top_slope, bottom_slope = top_right - top_left, bottom_right - bottom_left
    top = top_left + fraction.x * top_slope
    gradient = Complex(
        top_slope + fraction.y * (bottom_slope - top_slope), bottom_left + fraction.x * bottom_slope - top
    )
    return top + fraction.y * gradient.y, gradient
