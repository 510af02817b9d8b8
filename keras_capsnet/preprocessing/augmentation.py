"""Batched data augmentation. All randomness is passed in as uniform samples, so each function is deterministic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_capsnet.labels import NO_CLASS
from keras_capsnet.ops import affine
from keras_capsnet.schema import Target, get_primary_schema
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

# The number of samples from U(0, 1) that each stage consumes per example.
TRANSFORM_UNIFORM_COUNT, SWAP_UNIFORM_COUNT, MIXING_UNIFORM_COUNT = 13, 3, 7
# The transform's columns: rotation, zoom, flip, erasing, and 3 each for the shifts, box corners and box sides.
_ERASING_COLUMNS = [3, *range(7, TRANSFORM_UNIFORM_COUNT)]
# The settings that are chosen together, with the value of each if only another is set.
MIXING_SETTINGS = {"pasting": 0.0, "mixup": 0.0, "mixing_epoch_fraction": 1.0}

Batch = tuple[tf.Tensor, tf.Tensor]


class _GeometricParameters(NamedTuple):
    angles: tf.Tensor  # (batch,), in degrees counterclockwise
    scales: tf.Tensor  # (batch, 1)
    is_flipped: tf.Tensor  # (batch, 1)
    shifts: list[tf.Tensor]  # (batch, 1) integer pixels for each grid axis


@dataclass(frozen=True)
class Augmentation:
    """Random transformations of training inputs. The default, a small translation, preserves almost any label.

    Only spatial and temporal axes are transformed, never channels or the columns of a table. If `pasting` and
    `mixup` are both None, a recipe chooses them and `mixing_epoch_fraction` from the dataset. Setting either one
    disables that choice.

    Args:
        shift: The maximum translation, as a fraction of each axis, up to 0.5. Defaults to 0.07, or 2 of 28 pixels.
            In a recipe, None selects the task's default.
        rotation: The maximum rotation in either direction, in degrees, up to 180. Images only. Defaults to 0.
        zoom: The maximum relative change of scale, up to 0.9. Images only. Defaults to 0.
        flip: Whether to mirror half of the inputs horizontally, or signals in time. Defaults to False.
        erasing: The probability that a box of up to half of each axis is filled with the input's mean (random
            erasing). Defaults to 0.
        swaps: The fraction of images, up to 0.9, in which two foreground patches are swapped. These scrambled images
            are labeled with no class, which penalizes correct parts in an incorrect arrangement. Defaults to 0.
        pasting: The probability that a box from another example is pasted in, with the labels mixed in proportion to
            its area (CutMix). Defaults to None, which means 0.
        mixup: The probability that another example is blended in, with a weight from U(0, 0.5) on both its input and
            its label. No example gets both this and `pasting`, so their sum is at most 1. Defaults to None, which means
            0.
        mixing_epoch_fraction: The fraction of a run's epochs, from the first, in which `pasting` and `mixup` apply.
            The remaining epochs train on unmixed examples. A value below 1 requires the `epochs` of `to_dataset`.
            Defaults to None, which means 1.

    Raises:
        UserError: If a value is out of range, or if `swaps` is combined with `pasting` or `mixup`.

    References:
        Yun et al., "CutMix: Regularization Strategy to Train Strong Classifiers with Localizable Features" (2019).

        Zhang et al., "mixup: Beyond Empirical Risk Minimization" (2018).

        Yu, Wang and Wu, "Mixup Without Hesitation" (2021), for ending a run without mixing.

        Zhong et al., "Random Erasing Data Augmentation" (2020).
    """

    shift: float | None = 0.07
    rotation: float = 0.0
    zoom: float = 0.0
    flip: bool = False
    erasing: float = 0.0
    swaps: float = 0.0
    pasting: float | None = None
    mixup: float | None = None
    mixing_epoch_fraction: float | None = None

    def __post_init__(self) -> None:
        for name, max_value in {"shift": 0.5, "rotation": 180, "zoom": 0.9, "erasing": 1, "swaps": 0.9}.items():
            arguments.validate_number(name, getattr(self, name) or 0, max_value=max_value)
        arguments.validate_boolean("flip", self.flip)
        is_mixing_set = self.pasting is not None or self.mixup is not None
        for name, neutral_value in MIXING_SETTINGS.items():
            if (value := getattr(self, name)) is not None:
                arguments.validate_number(name, value, max_value=1)
            elif is_mixing_set:
                object.__setattr__(self, name, neutral_value)
        if self.mixing_probability > 1:
            raise UserError(f"pasting={self.pasting} and mixup={self.mixup} must have a sum of at most 1.")
        if self.mixing_probability and self.swaps:
            name = "pasting" if self.pasting else "mixup"
            raise UserError(
                f"{name}={getattr(self, name)} labels misplaced parts with a class, and swaps={self.swaps} with no "
                "class. Set one of them to 0."
            )

    @property
    def mixing_probability(self) -> float:
        """The probability that an example is mixed with another, by `pasting` or `mixup`."""
        return (self.pasting or 0) + (self.mixup or 0)

    def count_mixing_epochs(self, epochs: range | None) -> int | None:
        """Return the number of epochs that mix examples in a run that ends with `epochs`, or None if all do.

        Raises:
            UserError: If `mixing_epoch_fraction` is below 1 and `epochs` is None.
        """
        if self.mixing_epoch_fraction in (None, 1):
            return None
        if epochs is None:
            raise UserError(
                f"mixing_epoch_fraction={self.mixing_epoch_fraction} requires the number of epochs. Set it in a "
                "recipe, or pass `epochs` to `to_dataset`."
            )
        return round(self.mixing_epoch_fraction * epochs.stop)

    def validate_schema(self, schema: Any, target: Target) -> None:
        """Raise a `UserError` if an enabled transformation does not support this input `schema` or `target`."""
        if isinstance(schema, dict) and (self.mixing_probability or self.swaps):
            raise UserError(f"pasting, mixup and swaps require one input; received {list(schema)}. Set them to 0.")
        schema = get_primary_schema(schema)
        if (self.mixing_probability or self.swaps) and not target.supports_mixing:
            raise UserError(
                f"mixup, pasting and swaps change the labels, which {target.task_name} does not support. Set them to 0."
            )
        if schema.variable_size and (self.shift or self.rotation or self.zoom or self.flip or self.erasing):
            raise UserError(
                f"augmentation does not apply to {target.task_name}, which samples its own patches. Remove it."
            )
        if (self.rotation or self.zoom or self.swaps) and schema.modality != "image":
            raise UserError(f"rotation, zoom and swaps require images, but the inputs are {schema}. Set them to 0.")
        if (self.flip or self.erasing or self.mixing_probability) and (schema.padded or not schema.grid):
            raise UserError(
                "mixup, flip, erasing and pasting do not support tables or padded signals, but the inputs are "
                f"{schema}. Disable them."
            )

    def __call__(self, x: tf.Tensor, uniforms: tf.Tensor) -> tf.Tensor:
        """Apply rotation, zoom, translation, flipping and erasing.

        Args:
            x: Inputs of shape (batch, *grid, channels).
            uniforms: Samples from U(0, 1) of shape (batch, TRANSFORM_UNIFORM_COUNT).

        Returns:
            The transformed inputs, with the shape of `x`.
        """
        grid = x.shape[1:-1]
        parameters = self._compute_parameters(uniforms, grid)
        if self.rotation or self.zoom:
            x = affine.warp_images(x, affine.create_transform(parameters.angles, scale=parameters.scales), "nearest")
        # Flips and integer translations only select pixels, which is exact and faster than a warp.
        for axis, (size, shifts) in enumerate(zip(grid, parameters.shifts, strict=True), start=1):
            should_flip = self.flip and axis == len(grid)
            if self._compute_max_shift(size) or should_flip:
                indices = tf.range(size) - shifts
                indices = tf.where(parameters.is_flipped, size - 1 - indices, indices) if should_flip else indices
                x = tf.gather(x, tf.clip_by_value(indices, 0, size - 1), axis=axis, batch_dims=1)
        if not self.erasing:
            return x
        selector, *per_axis = tf.unstack(tf.gather(uniforms, _ERASING_COLUMNS, axis=1)[..., None], axis=1)
        mask = _create_box_mask(
            grid, selector < self.erasing, per_axis[:3], [0.1 + 0.4 * side for side in per_axis[3:]]
        )
        return tf.where(mask, tf.reduce_mean(x, list(range(1, len(grid) + 1)), keepdims=True), x)

    def compute_transform(self, uniforms: tf.Tensor, grid: Sequence[int]) -> affine.AffineTransform:
        """Return the rotation, zoom, flip and translation that a call applies, as one transform for each example.

        `affine.warp_masks` and `affine.transform_poses` apply it to the targets. A call translates last and repeats the
        edge, so after a rotation or zoom its result differs from one warp in the margin that the translation uncovers.

        Args:
            uniforms: The samples that the call receives, of shape (batch, TRANSFORM_UNIFORM_COUNT).
            grid: The sizes of the inputs' one to three grid axes.

        Returns:
            An `AffineTransform` of rank `len(grid)`.
        """
        angles, scales, is_flipped, shifts = self._compute_parameters(uniforms, grid)
        signs = tf.where(is_flipped & (tf.range(len(grid)) == 0), -1.0, 1.0)
        translation = tf.concat(shifts[::-1], axis=1)
        return affine.create_transform(angles, scale=signs * scales, translation=translation, rank=len(grid))

    def _compute_max_shift(self, size: int) -> int:
        return round((self.shift or 0) * size)

    def _compute_parameters(self, uniforms: tf.Tensor, grid: Sequence[int]) -> _GeometricParameters:
        rotation, zoom, flip, _, *per_axis = tf.unstack(uniforms[..., None], axis=1)  # each (batch, 1)
        shifts = [
            max_shift - tf.cast(uniform * (2 * max_shift + 1), tf.int32)
            for max_shift, uniform in zip(map(self._compute_max_shift, grid), per_axis, strict=False)
        ]
        angles, scales = (self.rotation or 0) * (2 * rotation[:, 0] - 1), 1 + (self.zoom or 0) * (2 * zoom - 1)
        return _GeometricParameters(angles, scales, flip < (0.5 if self.flip else 0), shifts)

    def mix_examples(self, batch: Batch, partners: Batch, uniforms: tf.Tensor) -> Batch:
        """Apply CutMix or mixup. Each label gets the partner's mean weight over the input.

        Args:
            batch: Inputs of shape (batch, *grid, channels) and one-hot or multi-hot labels (batch, classes).
            partners: The examples to copy from, with the same shapes.
            uniforms: Samples from U(0, 1) of shape (batch, MIXING_UNIFORM_COUNT).

        Returns:
            The mixed inputs and labels.
        """
        (x, labels), (partner_x, partner_labels) = batch, partners
        selector, *per_axis = tf.unstack(uniforms[..., None], axis=1)
        corners, sides = per_axis[:3], [0.25 + 0.5 * side for side in per_axis[3:]]
        is_pasted = selector < (self.pasting or 0)
        mask = _create_box_mask(x.shape[1:-1], is_pasted, corners, sides)
        area_fractions = tf.reduce_mean(tf.cast(mask, labels.dtype), list(range(1, len(x.shape))))[:, None]
        blend_weights = tf.where(~is_pasted & (selector < self.mixing_probability), per_axis[0] / 2, 0.0)
        blended = x + tf.reshape(blend_weights, (-1, *[1] * (len(x.shape) - 1))) * (partner_x - x)
        return tf.where(mask, partner_x, blended), labels + (area_fractions + blend_weights) * (partner_labels - labels)

    def swap_patches(self, images: tf.Tensor, labels: tf.Tensor, uniforms: tf.Tensor) -> Batch:
        """Swap two disjoint foreground patches in a fraction `swaps` of the images, and label those `NO_CLASS`.

        Args:
            images: Inputs of shape (batch, height, width, channels).
            labels: One-hot or multi-hot labels (batch, classes).
            uniforms: Samples from U(0, 1) of shape (batch, SWAP_UNIFORM_COUNT).

        Returns:
            The new images and labels.
        """
        height, width, channels = images.shape[1:]
        radius, pixels = max(min(height, width) // 8, 1), tf.reshape(images, (-1, height * width, channels))
        coordinates = np.argwhere(np.ones((height, width))).astype("int32")
        is_interior = (np.minimum(coordinates, (height - 1, width - 1) - coordinates) >= radius).all(axis=1)
        background = tf.reduce_mean(images[:, 0] + images[:, -1], axis=1, keepdims=True) / 2
        foreground, centers, distances = tf.reduce_sum(tf.square(pixels - background), axis=-1) * is_interior, [], []
        for uniform in tf.unstack(uniforms[:, 1:, None], axis=1):
            # Sample each patch center in proportion to the remaining foreground energy.
            cumulative = tf.cumsum(foreground, axis=1)
            centers.append(tf.argmax(cumulative > uniform * cumulative[:, -1:], axis=1, output_type=tf.int32)[:, None])
            distances.append(tf.reduce_max(tf.abs(coordinates - tf.gather(coordinates, centers[-1])), axis=-1))
            foreground *= tf.cast(distances[-1] > 2 * radius, foreground.dtype)
        is_swapped = (uniforms[:, :1] < self.swaps) & (cumulative[:, -1:] > 0)
        first_mask, second_mask = (tf.cast(is_swapped & (distance <= radius), tf.int32) for distance in distances)
        source_indices = tf.range(height * width) + (first_mask - second_mask) * (centers[1] - centers[0])
        swapped_images = tf.reshape(tf.gather(pixels, source_indices, batch_dims=1), tf.shape(images))
        return swapped_images, tf.where(is_swapped, NO_CLASS, labels)


def _create_box_mask(
    grid: Sequence[int], has_box: tf.Tensor, corners: list[tf.Tensor], sides: list[tf.Tensor]
) -> tf.Tensor:
    """Return a mask (batch, *grid, 1) that is True inside each example's box. `sides` are fractions of each axis."""
    mask = has_box[:, 0]
    for axis, (size, corner, side) in enumerate(zip(grid, corners, sides, strict=False)):
        offsets = (tf.range(size, dtype=tf.float32) + 0.5) / size - corner * (1 - side)
        mask = mask[..., None] & tf.reshape((offsets >= 0) & (offsets < side), (-1, *[1] * axis, size))
    return mask[..., None]
