"""The default preset: a small stem with batch normalization, sized to the input."""

import math

from keras_capsnet.backbones import sizing
from keras_capsnet.backbones.architecture import Architecture, Conv
from keras_capsnet.backbones.preset import Preset

type _Stem = tuple[tuple[Conv, ...], tuple[int, ...] | None, sizing.Strides]  # convolutions, pool size, primary strides


def create_architecture(input_shape: tuple[int, ...], num_parents: int) -> Architecture:
    *grid, channels = input_shape
    is_narrow = len(grid) > 1 and channels == 1 and num_parents <= 10  # such images need fewer filters and children
    if not grid:
        grid, (stem, pool_size, primary_strides) = [1], _create_table_stem()
    elif len(grid) == 1:
        stem, pool_size, primary_strides = _create_signal_stem(grid[0])
    else:
        stem, pool_size, primary_strides = _create_image_stem(grid, 64 if is_narrow else 96)
    for strides in (*(conv.strides for conv in stem), pool_size or (1,) * len(grid), primary_strides):
        grid = sizing.downsample_grid(grid, strides)
    return Architecture(
        stem=stem,
        padding="same",
        batch_norm=True,
        pool_size=pool_size,
        primary_types=sizing.choose_primary_types(grid) // (2 if is_narrow else 1),
        primary_dim=8,
        primary_kernel_size=tuple(3 if stride > 1 else 1 for stride in primary_strides),
        primary_strides=primary_strides,
        capsule_dim=16,
        vote_scale=max(num_parents / 10, 1.0),
        decoder_units=(128, 256),
        decoder_values=4096,
        blocks=(),
        max_pooling=False,
        turning=False,
        jitter=None,
    )


def _create_image_stem(grid: list[int], width: int) -> _Stem:
    """Use narrow convolutions while the grid is large and so costly, and three of `width` filters after that."""
    early, (first, second, last) = sizing.plan_stages(grid)
    kernel_size, ones = (3,) * len(grid), (1,) * len(grid)
    wide = [Conv(width, kernel_size, strides) for strides in (second, ones, ones)]
    return sizing.widen_first_kernel([*early, Conv(32, kernel_size, first), *wide], 5), None, last


def _create_signal_stem(length: int) -> _Stem:
    """Use wide kernels and global average pooling, since a signal's features can usually occur at any time."""
    step_count = max(math.ceil(math.log2(length / 64)), 0)
    strides = [2] * step_count + [1] * (4 - step_count)
    widths = [32] * (len(strides) - 3) + [48, 64, 96]
    stem = tuple(Conv(filters, (7,), (stride,)) for filters, stride in zip(widths, strides, strict=True))
    return stem, (math.ceil(length / 2**step_count),), (1,)


def _create_table_stem() -> _Stem:
    """Treat the columns as the channels of one position, so that the convolution is a dense layer."""
    return (Conv(64, (1,), (1,)),), None, (1,)


PRESET = Preset(create_architecture, learning_rate=0.006)
