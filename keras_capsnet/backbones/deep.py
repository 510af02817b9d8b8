"""A short stem, and residual blocks of convolutional capsules for the last two downsampling steps."""

import dataclasses

from keras_capsnet.backbones import compact, sizing
from keras_capsnet.backbones.architecture import Architecture, Block, Conv
from keras_capsnet.backbones.preset import Preset


def create_architecture(input_shape: tuple[int, ...], num_parents: int) -> Architecture:
    sizing.require_min_size(input_shape, 1, "deep")
    *grid, channels = input_shape
    early, (first, second, last) = sizing.plan_stages(grid)
    kernel_size, ones = (3,) * len(grid), (1,) * len(grid)
    stem = [*early, Conv(32, kernel_size, first), Conv(48 if channels == 1 else 64, kernel_size, ones)]
    return dataclasses.replace(
        compact.create_architecture(input_shape, num_parents),
        stem=sizing.widen_first_kernel(stem, 4),
        pool_size=None,
        primary_types=8,
        primary_kernel_size=kernel_size,
        primary_strides=second,
        blocks=(Block(8, 8, ones, routed=False), Block(8, 8, last, routed=True)),
    )


PRESET = Preset(create_architecture, learning_rate=0.006)
