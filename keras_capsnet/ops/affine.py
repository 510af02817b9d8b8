"""Batched affine transforms, and their consistent application to images, masks and poses.

One convention holds throughout:

- Vectors are `(x, y, z)`, the grid axes in reverse order: x points right and y points down. A signal has only x.
- Angles are in degrees, counterclockwise as the image is shown, from +x.
- A transform moves the content: it maps an offset from the input's center to an offset from the output's center.
- Poses are measured from the top left corner, so the pixel `[row, column]` is centered at `(column + 0.5, row + 0.5)`.

Every function compiles under XLA. None uses a matmul, whose inputs an accelerator may round to 10 mantissa bits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from keras import ops

from keras_capsnet.ops import gradients
from keras_capsnet.ops.backend import ON_TENSORFLOW, Tensor, is_xla_compiling, portable_ops_enabled
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

if ON_TENSORFLOW:
    import tensorflow as tf

type FillMode = Literal["constant", "nearest", "mirror"]
type Grid = Sequence[int]


class AffineTransform(NamedTuple):
    """A batch of invertible maps `offset -> matrix @ offset + translation`. A batch of one applies to every example.

    Attributes:
        matrix: A float32 tensor of shape (batch, rank, rank), where `rank` is the number of grid axes, from 1 to 3.
        translation: A float32 tensor of shape (batch, rank), in pixels.
    """

    matrix: Tensor
    translation: Tensor

    def invert(self) -> AffineTransform:
        """Return the inverse transforms. Those of integer translations and flips are exact."""
        cofactors = _compute_cofactors(self.matrix)
        inverse = ops.transpose(cofactors, (0, 2, 1)) / _compute_determinants(self.matrix, cofactors)[:, None, None]
        return AffineTransform(inverse, -_multiply_vectors(inverse, self.translation))


def create_transform(
    rotation: Tensor = 0.0, shear: Tensor = 0.0, scale: Tensor = 1.0, translation: Tensor = 0.0, rank: int = 2
) -> AffineTransform:
    """Create transforms that rotate, shear and scale about the center, and then translate, in this order.

    Args:
        rotation: The angles in the xy-plane, in degrees counterclockwise: a scalar or shape (batch,).
        shear: The multiples of y that are added to x: a scalar or shape (batch,).
        scale: The factors along `(x, y, z)`, broadcastable to (batch, rank). A negative factor flips its axis.
        translation: The displacements along `(x, y, z)` in pixels, broadcastable to (batch, rank).
        rank: The number of grid axes, from 1 to 3. Signals, of rank 1, ignore `rotation` and `shear`.

    Returns:
        An `AffineTransform`, with a batch size of 1 if no argument has a batch axis.

    Raises:
        UserError: If `rank` is not 1, 2 or 3.

    Examples:
        >>> poses = transform_poses([[[6.0, 4.0, 0.0, 3.0]]], create_transform(rotation=90, scale=2), grid=(8, 8))
        >>> ops.convert_to_numpy(poses).round(3).tolist()
        [[[4.0, 0.0, 90.0, 6.0]]]
    """
    if rank not in (1, 2, 3):
        raise UserError(f"rank must be 1, 2 or 3; received {rank!r}.")
    rotation, shear = (ops.reshape(_to_float32(values), (-1, 1)) for values in (rotation, shear))
    rows = list(ops.unstack(ops.eye(rank, dtype="float32")[:, None]))  # each (1, rank)
    if rank > 1:
        radians = rotation * (math.pi / 180)
        cos, sin = ops.cos(radians), ops.sin(radians)
        x_row, y_row = cos * rows[0] + sin * rows[1], cos * rows[1] - sin * rows[0]
        rows[:2] = x_row + shear * y_row, y_row
    scale, translation = _to_float32(scale), _to_float32(translation)
    zeros = ops.zeros_like(rows[0] + scale + translation)  # broadcasts to the common batch size
    matrix = ops.stack([row + zeros for row in rows], axis=1) * ops.expand_dims(scale, -1)
    return AffineTransform(matrix, translation + zeros)


def warp_images(
    images: Tensor, transform: AffineTransform, fill_mode: FillMode = "constant", output_grid: Grid | None = None
) -> Tensor:
    """Warp images, signals or volumes by linear interpolation, differentiably in `images` and `transform`.

    Args:
        images: Shape (batch, *grid, channels), static except for the batch axis.
        transform: One transform per example, or one for all.
        fill_mode: The values outside the grid. "constant" is zero, and "nearest" repeats the edge. "mirror" reflects
            about the centers of the edge pixels, twice in each direction, and beyond that repeats the edge.
        output_grid: The grid of the result. Defaults to that of `images`.

    Returns:
        A float32 tensor of shape (batch, *output_grid, channels).

    Raises:
        UserError: If `fill_mode` is unknown, or a grid is not static or does not have the rank of `transform`.
    """
    images = _to_float32(images)
    output_grid = _resolve_output_grid(images.shape[1:-1], output_grid, transform, fill_mode)
    warp = _warp_with_kernel if _should_use_kernel(len(output_grid), fill_mode) else _warp_with_gather
    return warp(images, transform.invert(), fill_mode, output_grid)


def warp_masks(
    masks: Tensor, transform: AffineTransform, fill_mode: FillMode = "constant", output_grid: Grid | None = None
) -> Tensor:
    """Warp masks by nearest-neighbor sampling, so that no class index is interpolated.

    Args:
        masks: Class indices of shape (batch, *grid), static except for the batch axis.
        transform: One transform per example, or one for all.
        fill_mode: As in `warp_images`. "constant" fills with class 0, the background.
        output_grid: The grid of the result. Defaults to that of `masks`.

    Returns:
        A tensor of shape (batch, *output_grid), with the dtype of `masks`.

    Raises:
        UserError: If `fill_mode` is unknown, or a grid is not static or does not have the rank of `transform`.
    """
    masks = ops.convert_to_tensor(masks)
    output_grid = _resolve_output_grid(masks.shape[1:], output_grid, transform, fill_mode)
    pixels, indices, axes = _locate_samples(masks[..., None], transform.invert(), fill_mode, output_grid)
    for axis in axes:
        indices = indices + ops.cast(axis.coordinates + 0.5, "int32") * axis.stride
    return ops.reshape(ops.take(pixels, indices, axis=0), (-1, *output_grid))


def transform_poses(poses: Tensor, transform: AffineTransform, grid: Grid, output_grid: Grid | None = None) -> Tensor:
    """Move the poses of objects as `warp_images` moves the objects.

    Args:
        poses: Shape (batch, objects, 4): the center `x` and `y`, the heading `angle`, and the `length` along it.
            An angle of NaN is unknown: it stays NaN, and its length is scaled by the root of the change in area.
        transform: Transforms of rank 2: one per example, or one for all.
        grid: The (height, width) of the images.
        output_grid: The (height, width) of the warped images. Defaults to `grid`.

    Returns:
        A float32 tensor with the shape of `poses`, with angles from -180 to 180.

    Raises:
        UserError: If `grid`, `output_grid` or `transform` does not have rank 2.
    """
    if len(grid) != 2:
        raise UserError(f"Poses require a grid of (height, width); received grid={tuple(grid)}.")
    output_grid, poses = _resolve_output_grid(grid, output_grid, transform), _to_float32(poses)
    center, output_center = (_to_float32(np.divide(sizes[::-1], 2)) for sizes in (tuple(grid), output_grid))
    matrix, is_unknown = transform.matrix[:, None], ops.isnan(poses[..., 2])
    centers = _multiply_vectors(matrix, poses[..., :2] - center) + transform.translation[:, None] + output_center
    radians = ops.where(is_unknown, 0.0, poses[..., 2]) * (math.pi / 180)
    headings = _multiply_vectors(matrix, ops.stack([ops.cos(radians), -ops.sin(radians)], axis=-1))
    angles = ops.where(is_unknown, math.nan, ops.arctan2(-headings[..., 1], headings[..., 0]) * (180 / math.pi))
    area_ratios = ops.abs(_compute_determinants(transform.matrix, _compute_cofactors(transform.matrix)))[:, None]
    lengths = poses[..., 3] * ops.sqrt(ops.where(is_unknown, area_ratios, ops.sum(headings * headings, axis=-1)))
    return ops.concatenate([centers, ops.stack([angles, lengths], axis=-1)], axis=-1)


def _to_float32(values: Tensor) -> Tensor:
    return ops.cast(values, "float32") if ops.is_tensor(values) else ops.convert_to_tensor(values, "float32")


def _multiply_vectors(matrices: Tensor, vectors: Tensor) -> Tensor:
    return ops.sum(matrices * vectors[..., None, :], axis=-1)


def _compute_cofactors(matrices: Tensor) -> Tensor:
    if matrices.shape[-1] == 1:
        return ops.ones_like(matrices)
    if matrices.shape[-1] == 2:
        return ops.flip(matrices, (1, 2)) * _to_float32([[1, -1], [-1, 1]])
    first, second = (ops.roll(matrices, shift, axis=1) for shift in (-1, -2))  # each row is their cross product
    return ops.roll(first * ops.roll(second, -1, axis=2) - ops.roll(first, -1, axis=2) * second, -1, axis=2)


def _compute_determinants(matrices: Tensor, cofactors: Tensor) -> Tensor:
    return ops.sum(matrices[:, 0] * cofactors[:, 0], axis=-1)


def _resolve_output_grid(
    grid: Grid, output_grid: Grid | None, transform: AffineTransform, fill_mode: FillMode = "constant"
) -> tuple[int, ...]:
    """Validate the arguments of a warp, and return `output_grid` or its default."""
    arguments.validate_choice("fill_mode", fill_mode, ["constant", "nearest", "mirror"])
    rank, grid = transform.matrix.shape[-1], tuple(grid)
    output_grid = grid if output_grid is None else tuple(output_grid)
    if any(len(sizes) != rank or None in sizes for sizes in (grid, output_grid)):
        raise UserError(
            f"A transform of rank {rank} requires {rank} static grid axes; received grid={grid} and "
            f"output_grid={output_grid}."
        )
    return output_grid


class _SampledAxis(NamedTuple):
    coordinates: Tensor  # (batch, output pixel), within [0, size - 1]
    size: int
    stride: int  # in the flattened pixels


def _locate_samples(
    images: Tensor, inverse: AffineTransform, fill_mode: FillMode, output_grid: Grid
) -> tuple[Tensor, Tensor, list[_SampledAxis]]:
    """Return the flattened pixels (n, channels), the index (batch, 1) of each image's first pixel, and each axis."""
    if fill_mode == "constant":  # the same as repeating an edge of zeros
        images = ops.pad(images, [(0, 0), *[(1, 1)] * len(output_grid), (0, 0)])
    sizes, axes = tuple(images.shape[1:-1])[::-1], []
    output_indices = np.indices(output_grid, "float32").reshape(len(sizes), -1)
    offsets = [_to_float32(indices - (size - 1) / 2) for indices, size in zip(output_indices, output_grid, strict=True)]
    for axis, size in enumerate(sizes):
        terms = [inverse.matrix[:, axis, index, None] * offset for index, offset in enumerate(offsets[::-1])]
        coordinates = sum(terms[1:], terms[0]) + (inverse.translation[:, axis, None] + (size - 1) / 2)
        if fill_mode == "mirror":
            coordinates = ops.abs(size - 1 - ops.abs(size - 1 - ops.abs(coordinates)))
        axes.append(_SampledAxis(ops.clip(coordinates, 0, size - 1), size, math.prod(sizes[:axis])))
    first_indices = ops.arange(ops.shape(images)[0], dtype="int32")[:, None] * math.prod(sizes)
    return ops.reshape(images, (-1, images.shape[-1])), first_indices, axes


def _warp_with_gather(images: Tensor, inverse: AffineTransform, fill_mode: FillMode, output_grid: Grid) -> Tensor:
    pixels, indices, axes = _locate_samples(images, inverse, fill_mode, output_grid)
    corner_offsets, fractions = [0], []
    for coordinates, size, stride in axes:
        lower = ops.minimum(ops.floor(coordinates), max(size - 2, 0))
        indices = indices + ops.cast(lower, "int32") * stride
        corner_offsets += [offset + (stride if size > 1 else 0) for offset in corner_offsets]
        fractions.append((coordinates - lower)[..., None])
    corners = [ops.take(pixels, indices + offset, axis=0) for offset in corner_offsets]
    for fraction in fractions:
        corners = [start + (end - start) * fraction for start, end in zip(corners[::2], corners[1::2], strict=True)]
    return ops.reshape(corners[0], (-1, *output_grid, images.shape[-1]))


def _should_use_kernel(rank: int, fill_mode: FillMode) -> bool:
    """Return whether TensorFlow's fused kernel applies. XLA and the converters to other runtimes do not support it."""
    is_supported = ON_TENSORFLOW and rank == 2 and fill_mode != "mirror"
    return is_supported and not is_xla_compiling() and not portable_ops_enabled.get()


def _warp_with_kernel(images: Tensor, inverse: AffineTransform, fill_mode: FillMode, output_grid: Grid) -> Tensor:
    """Warp with `ImageProjectiveTransformV3`. Its own gradient is approximate, so the gather formulation's is used."""
    center, output_center = (_to_float32(np.subtract(grid, 1)[::-1] / 2) for grid in (images.shape[1:3], output_grid))

    @gradients.custom_gradient
    def warp(images: Tensor, matrix: Tensor, translation: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        origins = translation + center - _multiply_vectors(matrix, output_center)
        coefficients = tf.reshape(tf.concat([matrix, origins[..., None]], axis=2), (-1, 6))
        warped = tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=tf.pad(coefficients, [(0, 0), (0, 2)]),
            output_shape=output_grid,
            fill_value=0.0,
            interpolation="BILINEAR",
            fill_mode=fill_mode.upper(),
        )

        def compute_gradients(upstream: Tensor) -> Tensor:
            with tf.GradientTape() as tape:
                tape.watch(inputs := [images, matrix, translation])
                gathered = _warp_with_gather(images, AffineTransform(matrix, translation), fill_mode, output_grid)
            return tape.gradient(gathered, inputs, upstream)

        return tf.ensure_shape(warped, (images.shape[0], *output_grid, images.shape[-1])), compute_gradients

    return warp(images, *inverse)
