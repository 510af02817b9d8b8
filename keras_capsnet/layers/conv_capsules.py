import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.layers.routing_layer import RoutingLayer
from keras_capsnet.layers.window import Window
from keras_capsnet.ops import Votes
from keras_capsnet.ops.backend import ON_TENSORFLOW, Shape, Tensor, has_accelerator, should_optimize_for_cpu
from keras_capsnet.ops.cpu_votes import MaterializedVotes
from keras_capsnet.ops.sliding_windows import compute_padding, compute_window_indices
from keras_capsnet.ops.votes import ElementwiseVotes
from keras_capsnet.routing import Routing
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

_MIN_BLOCK_SIZE = 4  # output positions
_MAX_BLOCK_COUNT = 14


@keras.saving.register_keras_serializable("keras_capsnet")
class ConvCapsules(RoutingLayer):
    """A convolutional capsule layer: routing within each window of a grid, with transforms shared across positions.

    Each window is routed independently: the parents at one position compete for a child, and parents at different
    positions do not.

    Args:
        num_types: Number of parents at each output position.
        capsule_dim: Dimension of each parent.
        kernel_size: Window size: one integer, or one for each spatial axis.
        strides: One integer, or one for each spatial axis. Defaults to 1.
        padding: "valid" (default) or "same".
        routing_iterations: Number of routing iterations. Defaults to 3.
        routing: "dynamic" (default), "leaky", "attention", "em", or a `Routing` instance.
        **kwargs: `use_bias`, `initial_gain`, `vote_scale` and the weight options of `RoutedCapsules`, and the
            arguments of `keras.layers.Layer`.

    Input shape:
        `(batch, *grid, child_types, child_dim)`, with 1, 2 or 3 spatial axes of static size.

    Output shape:
        `(batch, *grid', num_types, capsule_dim)`.

    Attributes:
        kernel: The transforms, of shape `(num_types, capsule_dim, child_dim, children per window)`. Children are
            ordered by position in the window, then by type.

    Raises:
        UserError: If an argument is out of range, `routing` is unknown or spatial, the input is not a static grid of
            capsules or is smaller than the kernel, or training the transforms would exceed the machine's memory.

    Examples:
        >>> ConvCapsules(4, 16, kernel_size=3, strides=2)(keras.Input((7, 7, 8, 8))).shape
        (None, 3, 3, 4, 16)

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), for the routing.

        LaLonde and Bagci, "Capsules for Object Segmentation" (2018), for locally constrained routing.
    """

    def __init__(
        self,
        num_types: int,
        capsule_dim: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: str = "valid",
        routing_iterations: int = 3,
        routing: str | Routing = "dynamic",
        **kwargs: Any,
    ) -> None:
        num_types = arguments.validate_integer("num_types", num_types)
        super().__init__(num_types, capsule_dim, routing_iterations, routing, **kwargs)
        self.num_types, self.window = num_types, Window.from_arguments(kernel_size, strides, padding)

    def build(self, input_shape: Shape) -> None:
        if not 4 <= len(input_shape) <= 6 or None in input_shape[1:]:
            raise UserError(
                f"{self.name} expects inputs of shape (batch, *grid, child_types, child_dim), with 1, 2 or 3 static "
                f"spatial axes; received shape {tuple(input_shape)}. Add a PrimaryCapsules layer before it."
            )
        *grid, child_types, child_dim = input_shape[1:]
        self.window.compute_output_grid(tuple(grid))
        self.input_spec = keras.InputSpec(ndim=len(input_shape), axes={-2: child_types, -1: child_dim})
        self._add_weights(child_dim, math.prod(self.window.get_axis_sizes(tuple(grid))[0]) * child_types)

    def call(self, children: Tensor) -> Tensor:
        # Positions are folded into the batch axis, so they share one set of transforms. On a CPU they are routed in
        # blocks whose intermediate tensors fit in the cache.
        output_grid = self.window.compute_output_grid(tuple(children.shape[1:-2]))
        position_count, is_iterative = math.prod(output_grid), self.routing_iterations > 1
        votes_class: type[Votes]
        if ON_TENSORFLOW and should_optimize_for_cpu() and is_iterative:
            block_size = max(_MIN_BLOCK_SIZE, math.ceil(position_count / _MAX_BLOCK_COUNT))
            votes_class = MaterializedVotes
        else:
            block_size = position_count
            votes_class = ElementwiseVotes if has_accelerator() and is_iterative else Votes
        operands = self._get_operands()
        child_blocks = self._extract_windows(self._scale_children(children), block_size)
        blocks = [self._router.route_with_votes(votes_class, block, *operands) for block in child_blocks]

        parent_shape = self.num_types, self.capsule_dim
        parents = ops.reshape(ops.stack(blocks), (len(blocks), math.prod(parent_shape), block_size, -1))
        parents = ops.reshape(ops.transpose(parents, (3, 0, 2, 1)), (-1, len(blocks) * block_size, *parent_shape))
        return ops.cast(ops.reshape(parents[:, :position_count], (-1, *output_grid, *parent_shape)), self.compute_dtype)

    def _extract_windows(self, children: Tensor, block_size: int) -> list[Tensor]:
        """Return the windows in blocks of shape (child_dim, children per window, block_size × batch).

        The last block is padded with repeated windows.
        """
        grid, (child_types, child_dim) = tuple(children.shape[1:-2]), children.shape[-2:]
        kernel_sizes, strides = self.window.get_axis_sizes(grid)
        pad_widths = compute_padding(grid, kernel_sizes, strides, self.window.padding)
        padded = ops.pad(children, [(0, 0), *pad_widths, (0, 0), (0, 0)])
        grid_indices = compute_window_indices(padded.shape[1:-2], kernel_sizes, strides)
        grid_indices = grid_indices.reshape(-1, math.prod(kernel_sizes))  # (position, tap)
        block_count = math.ceil(len(grid_indices) / block_size)
        grid_indices = np.resize(grid_indices, (block_count, block_size, grid_indices.shape[1]))
        grid_indices = grid_indices.swapaxes(1, 2)[:, None, :, None]
        offsets = np.arange(child_types * child_dim, dtype="int32").reshape(child_types, child_dim).T[:, None, :, None]
        row_indices = ops.add(grid_indices * offsets.size, offsets)  # (block, child_dim, tap, type, position)
        values = ops.transpose(ops.reshape(padded, (-1, math.prod(padded.shape[1:]))), (1, 0))
        windows = ops.take(values, ops.reshape(row_indices, (-1,)), axis=0)
        return ops.unstack(ops.reshape(windows, (block_count, *self.kernel.shape[2:], -1)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *self.window.compute_output_grid(input_shape[1:-2]), self.num_types, self.capsule_dim)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_types": self.num_types, **self.window._asdict()}
