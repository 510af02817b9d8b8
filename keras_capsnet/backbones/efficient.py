"""Efficient-CapsNet (Mazzia, Salvetti and Chiaberge, 2021): depthwise capsules and attention routing."""

import dataclasses

from keras_capsnet.backbones import compact, sizing
from keras_capsnet.backbones.architecture import Architecture, Conv
from keras_capsnet.backbones.preset import Preset


def create_architecture(input_shape: tuple[int, ...], num_parents: int) -> Architecture:
    sizing.require_min_size(input_shape, 11, "efficient")
    rank, convs = len(input_shape) - 1, ((32, 5, 1), (64, 3, 1), (64, 3, 1), (128, 3, 2))
    return dataclasses.replace(
        compact.create_architecture(input_shape, num_parents),
        stem=tuple(Conv(filters, (size,) * rank, (stride,) * rank) for filters, size, stride in convs),
        padding="valid",
        pool_size=None,
        primary_types=16,
        primary_kernel_size=None,
        decoder_units=(512, 1024),
    )


PRESET = Preset(create_architecture, learning_rate=0.003, routing="attention")
