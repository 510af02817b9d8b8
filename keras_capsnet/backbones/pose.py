"""A network that is equivariant to translations and to the rotation group C8."""

import dataclasses
import math

from keras_capsnet.backbones import compact, sizing
from keras_capsnet.backbones.architecture import Architecture, Conv
from keras_capsnet.backbones.preset import Preset
from keras_capsnet.support.errors import UserError

# Larger images are downsampled, so that a child's receptive field stays a part of the object. The shorter side bounds
# the object's size, so the longer side does not affect the resolution.
_MAX_SHORT_SIDE = 64


def create_architecture(input_shape: tuple[int, ...], num_parents: int) -> Architecture:
    """Return an architecture whose weights do not depend on the image size, up to a shorter side of 64 pixels."""
    if len(input_shape) != 3:
        raise UserError(
            f'preset="pose" requires images of shape (height, width, channels); received {input_shape}. '
            'Use "compact" for tables, signals and volumes.'
        )
    sizing.require_min_size(input_shape, 4, "pose")
    step_count = max(math.ceil(math.log2(min(input_shape[:2]) / _MAX_SHORT_SIDE)), 0)
    convs = [(2, 3, 2)] * step_count + [(8, 5, 2), (16, 5, 2), (32, 1, 1)]
    return dataclasses.replace(
        compact.create_architecture(input_shape, num_parents),
        stem=tuple(Conv(filters, (size, size), (stride, stride)) for filters, size, stride in convs),
        primary_types=4,
        primary_dim=32,
        capsule_dim=32,
        primary_kernel_size=(1, 1),
        primary_strides=(1, 1),
        vote_scale=1.0,
        turning=True,
        jitter=(35, 2 * 2**step_count, 0.08),
    )


PRESET = Preset(
    create_architecture, learning_rate=0.01, get_reconstruction_weight=lambda input_size: 0.0, routing="peak"
)
