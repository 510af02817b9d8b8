"""A preset: a rule that sizes an architecture, and its training defaults."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from keras_capsnet.backbones import sizing
from keras_capsnet.backbones.architecture import FIELD_NAMES, Architecture
from keras_capsnet.optimizers import OPTIMIZERS, OneCycleAdam
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError


def scale_reconstruction_weight(input_size: int) -> float:
    """Return the paper's weight, reduced for inputs of more than its 784 values, over which the error is summed."""
    return 0.0005 * min(784 / input_size, 1)


@dataclass(frozen=True)
class Preset:
    create_architecture: Callable[[tuple[int, ...], int], Architecture]  # from the input shape and the parent count
    learning_rate: float
    weight_decay: float = 0.05
    get_reconstruction_weight: Callable[[int], float] = scale_reconstruction_weight  # from the input size
    routing: str = "dynamic"
    optimizer_name: str = "muon"

    def create_optimizer(self, learning_rate: float | None = None) -> OneCycleAdam:
        rate = self.learning_rate if learning_rate is None else float(learning_rate)
        return OPTIMIZERS[self.optimizer_name](rate, weight_decay=self.weight_decay or None)

    def resolve_architecture(
        self,
        input_shape: tuple[int, ...],
        num_parents: int,
        overrides: dict[str, Any],
        feature_grid: Sequence[int] | None = None,
    ) -> Architecture:
        """Return the preset's architecture with `overrides`. A stored model overrides every field.

        Args:
            input_shape: The shape of one example.
            num_parents: The number of output capsules.
            overrides: Fields of `Architecture`.
            feature_grid: The grid of a pretrained network's features, if one replaces the stem.
        """
        for name in overrides:
            arguments.validate_choice("A key of architecture", name, FIELD_NAMES)
        if len(overrides) == len(FIELD_NAMES):
            return Architecture.from_config(overrides)
        default = self.create_architecture(input_shape, num_parents)
        if feature_grid is not None:
            default = _remove_stem(default, list(feature_grid))
        return Architecture.from_config({**default.get_config(), **overrides})


def _remove_stem(architecture: Architecture, feature_grid: list[int]) -> Architecture:
    if architecture.turning:
        raise UserError('preset="pose" takes no backbone, because pretrained features are not rotation-equivariant.')
    ones = (1,) * len(feature_grid)
    pool_size = tuple(map(math.prod, zip(ones, *sizing.plan_downsampling(feature_grid), strict=True)))
    return dataclasses.replace(
        architecture,
        stem=(),
        blocks=(),
        batch_norm=True,
        pool_size=None if pool_size == ones else pool_size,
        primary_types=sizing.choose_primary_types(sizing.downsample_grid(feature_grid, pool_size)),
        primary_kernel_size=ones,
        primary_strides=ones,
    )
