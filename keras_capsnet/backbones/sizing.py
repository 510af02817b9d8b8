"""Rules that size a stem to its input, which several presets share."""

import math

from keras_capsnet.backbones.architecture import Conv
from keras_capsnet.support.errors import UserError

type Strides = tuple[int, ...]

_MAX_POSITIONS = 27
_MIN_CHILDREN = 128


def require_min_size(input_shape: tuple[int, ...], min_size: int, preset: str) -> None:
    if len(input_shape) == 1:
        raise UserError(f'preset="{preset}" is convolutional, which suits no table. Use "compact".')
    if min(input_shape[:-1]) < min_size:
        raise UserError(
            f'Inputs of shape {input_shape} are too small for the kernels of preset="{preset}", which need {min_size} '
            'values along each axis. Enlarge them, or use preset="compact".'
        )


def plan_downsampling(grid: list[int]) -> list[Strides]:
    """Return the strides that reduce `grid` to a few positions. A short axis is kept until the others are as short."""
    steps = []
    while math.prod(grid) > _MAX_POSITIONS:
        steps.append(tuple(2 if size > 4 or 2 * size > max(grid) else 1 for size in grid))
        grid = downsample_grid(grid, steps[-1])
    return steps


def downsample_grid(grid: list[int], strides: Strides) -> list[int]:
    return [math.ceil(size / stride) for size, stride in zip(grid, strides, strict=True)]


def plan_stages(grid: list[int]) -> tuple[list[Conv], list[Strides]]:
    """Return a narrow convolution for each early downsampling step of `grid`, and the strides of the last three."""
    steps = plan_downsampling(grid)
    steps = [(1,) * len(grid)] * (3 - len(steps)) + steps
    early = [Conv(24 if index else 16, (3,) * len(grid), strides) for index, strides in enumerate(steps[:-3])]
    return early, steps[-3:]


def widen_first_kernel(stem: list[Conv], size: int) -> tuple[Conv, ...]:
    """Return `stem` with a first kernel of `size` along the axes that it downsamples."""
    return stem[0]._replace(kernel_size=tuple(size if stride > 1 else 3 for stride in stem[0].strides)), *stem[1:]


def choose_primary_types(grid: list[int]) -> int:
    return min(max(_MIN_CHILDREN // math.prod(grid), 8), 32)
