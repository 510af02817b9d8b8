"""The static configuration of the routing kernels, and their packed layout of the transforms."""

from collections.abc import Iterator
from typing import NamedTuple

from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.language import Array, IntLike, allocate_scratch, emit_loop


class RoutingConfig(NamedTuple):
    """The shape of the transforms, followed by the options of the routing algorithm."""

    parent_count: int
    parent_dim: int
    child_dim: int
    child_count: int
    use_squares: bool  # whether scores and moments have second-order and constant terms, as in EM routing
    use_leak: bool = False  # whether the softmax has an extra logit of zero

    @property
    def term_count(self) -> int:
        return 2 * self.parent_dim + 1 if self.use_squares else self.parent_dim

    @property
    def block_count(self) -> int:
        return self.child_count // get_lane_count()

    @property
    def transform_row_count(self) -> int:
        return self.parent_count * self.parent_dim * self.child_dim


def allocate_packed_transforms(config: RoutingConfig, block_count: int) -> Array:
    """Return scratch memory (block, parent × D × d, lane). Two padding rows per block avoid cache set conflicts."""
    return allocate_scratch(block_count, config.transform_row_count + 2, get_lane_count())


def iterate_transform_vectors(
    config: RoutingConfig, transforms: Array, packed_transforms: Array, first_block: IntLike, block_count: IntLike
) -> Iterator[tuple[Array, Array]]:
    """Yield views of each vector in `block_count` blocks of `transforms`, and of its copy in `packed_transforms`."""
    transforms = transforms.reshape(config.transform_row_count, config.block_count, get_lane_count())
    for row in emit_loop(config.transform_row_count):
        for block in emit_loop(block_count):
            transforms.prefetch_line(row + 16, first_block + block, 0)
            yield transforms[row, first_block + block], packed_transforms[block, row]


def pack_transforms(
    config: RoutingConfig, transforms: Array, packed_transforms: Array, first_block: IntLike, block_count: IntLike
) -> None:
    """Copy `block_count` blocks of `transforms`, starting at `first_block`, to `packed_transforms`."""
    for source, packed in iterate_transform_vectors(config, transforms, packed_transforms, first_block, block_count):
        packed[0] = source[0]
