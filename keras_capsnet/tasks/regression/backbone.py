"""The backbone of a regressor: a preset's, changed so that it preserves amounts and positions."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_capsnet import presets
from keras_capsnet.backbones import Architecture, Backbone, Preset, compact, sizing
from keras_capsnet.backbones.architecture import Conv
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.schema import InputSchema
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.regression.layers import DeltaFeatures, MomentPooling

NUM_PARENTS = 8
_MAX_POSITIONS = 256  # of the stem's last feature maps
_STEM_FILTERS = (16, 32, 48, 48)
_MIN_DELTA_LENGTH = 8


def get_preset(name: str) -> Preset:
    if name == "pose":
        raise UserError('preset="pose" is for classification. For regression, use preset="compact".')
    preset = dataclasses.replace(presets.get(name), get_reconstruction_weight=lambda input_size: 0.0)
    return (
        dataclasses.replace(preset, create_architecture=_create_compact_architecture) if name == "compact" else preset
    )


def _create_compact_architecture(input_shape: tuple[int, ...], num_parents: int) -> Architecture:
    """Return a stem of local features, whose moments the pointwise primary capsules receive."""
    architecture, grid = compact.create_architecture(input_shape, num_parents), list(input_shape[:-1])
    if not grid:
        return architecture
    ones = (1,) * len(grid)
    # On signals, the noise of batch statistics limits the precision.
    changes: dict[str, Any] = {"stem": _create_image_stem(grid)} if len(grid) > 1 else {"batch_norm": False}
    return dataclasses.replace(
        architecture, pool_size=None, primary_types=32, primary_kernel_size=ones, primary_strides=ones, **changes
    )


def _create_image_stem(grid: list[int]) -> tuple[Conv, ...]:
    steps = []
    for strides in sizing.plan_downsampling(grid):
        if math.prod(grid) > _MAX_POSITIONS:
            steps.append(strides)
            grid = sizing.downsample_grid(grid, strides)
    if len(steps) >= len(_STEM_FILTERS):  # feature maps at half of a large resolution would take most of the time
        steps[:2] = [tuple(map(math.prod, zip(*steps[:2], strict=True)))]
    steps += [(1,) * len(grid)] * max(len(_STEM_FILTERS) - len(steps), 1)
    widths = _STEM_FILTERS[:1] * (len(steps) - len(_STEM_FILTERS)) + _STEM_FILTERS
    convs = [Conv(filters, (3,) * len(grid), strides) for filters, strides in zip(widths, steps, strict=True)]
    return sizing.widen_first_kernel(convs, max(max(steps[0]) + 2, 5))


class RegressionBackbone(Backbone):
    """Adds `DeltaFeatures` before the stem of a signal, and `MomentPooling` before pointwise primary capsules."""

    def prepare_stem_input(self, features: Tensor, schema: InputSchema, **layer_options: Any) -> Tensor:
        if schema.modality != "signal" or schema.padded or schema.shape[0] < _MIN_DELTA_LENGTH:
            return features
        return DeltaFeatures(**layer_options)(features)

    def prepare_primary_input(self, features: Tensor, architecture: Architecture, **layer_options: Any) -> Tensor:
        is_pointwise = np.prod(architecture.primary_kernel_size or 0) == 1
        if not is_pointwise or architecture.blocks or math.prod(features.shape[1:-1]) == 1:
            return features
        return MomentPooling(**layer_options)(features)
