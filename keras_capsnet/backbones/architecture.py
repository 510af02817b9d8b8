"""The hyperparameters that determine a network's layers."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

_OPTIONAL_FIELDS = ("pool_size", "primary_kernel_size", "decoder_values", "jitter")


class Conv(NamedTuple):
    filters: int
    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]


class Block(NamedTuple):
    """A residual block of two `ConvCapsules` layers, of which the first has these strides."""

    num_types: int
    capsule_dim: int
    strides: tuple[int, ...]
    routed: bool  # whether the second layer routes; the first keeps uniform couplings


@dataclass(frozen=True)
class Architecture:
    """The sizes of a network. A model's `architecture` argument is a dict that overrides any of them.

    A saved model stores all of them, so it does not depend on later changes to its preset.

    Attributes:
        stem: The convolutions before the capsules, each as `(filters, kernel_size, strides)`.
        padding: "same" or "valid", for the stem and the primary capsules.
        batch_norm: Whether the stem and the primary capsules use batch normalization.
        pool_size: The window of an average pooling between the stem and the primary capsules, or None.
        primary_types: The number of primary capsules at each position.
        primary_dim: The dimension of a primary capsule.
        primary_kernel_size: Their kernel size, or None for depthwise capsules that span the grid.
        primary_strides: Their strides.
        capsule_dim: The dimension of an output capsule.
        vote_scale: A constant factor on the votes for the output capsules.
        decoder_units: The widths of the decoder's hidden layers.
        decoder_values: The maximum number of values that the decoder computes before upsampling, or None.
        blocks: Residual blocks after the primary capsules, each as `(num_types, capsule_dim, strides, routed)`.
        max_pooling: Whether the stem convolves with stride 1 and downsamples by max pooling.
        turning: Whether the network is equivariant to the rotation group C8, and its capsules have a pose.
        jitter: The `(degrees, shift, zoom)` of a random affine transform of the training inputs, or None.
    """

    stem: tuple[Conv, ...]
    padding: str
    batch_norm: bool
    pool_size: tuple[int, ...] | None
    primary_types: int
    primary_dim: int
    primary_kernel_size: tuple[int, ...] | None
    primary_strides: tuple[int, ...]
    capsule_dim: int
    vote_scale: float
    decoder_units: tuple[int, ...]
    decoder_values: int | None
    blocks: tuple[Block, ...]
    max_pooling: bool
    turning: bool
    jitter: tuple[float, int, float] | None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Create it from all fields, as JSON or TOML holds them. TOML has no null, so `false` also means None."""
        config = {
            name: None if value is False and name in _OPTIONAL_FIELDS else _to_tuples(value)
            for name, value in config.items()
        }
        for name in ("max_pooling", "turning"):
            arguments.validate_boolean(name, config[name])
        if config["jitter"] is not None and not (isinstance(config["jitter"], tuple) and len(config["jitter"]) == 3):
            raise UserError(f"jitter must be (degrees, shift, zoom); received {config['jitter']!r}.")
        try:
            stem = tuple(Conv(*conv) for conv in config["stem"])
            blocks = tuple(Block(*block) for block in config["blocks"])
        except TypeError as error:
            raise UserError(f"Each entry of stem must be {Conv._fields}, and of blocks {Block._fields}.") from error
        return cls(**{**config, "stem": stem, "blocks": blocks})

    def get_config(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "stem": list(map(list, self.stem)), "blocks": list(map(list, self.blocks))}


FIELD_NAMES = tuple(field.name for field in dataclasses.fields(Architecture))


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list | tuple) else value
