import math
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_capsnet.layers.routing_layer import RoutingLayer
from keras_capsnet.ops import steerable
from keras_capsnet.ops.backend import Shape, Tensor
from keras_capsnet.ops.spatial_votes import SpatialVotes
from keras_capsnet.ops.steerable import NUM_ORIENTATIONS
from keras_capsnet.routing import Routed, Routing
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

# The gain on a parent's angular harmonic 0. That component is rotation-invariant and is the easiest for children to
# agree on, so it is attenuated. Harmonic 4 (the Nyquist frequency) does not determine an angle either and is removed.
_INVARIANT_GAIN = 0.3
_SYMMETRY_LOSS_WEIGHT = 0.03  # so that only rotationally symmetric classes have rotationally symmetric capsules
_DISPERSION_LOSS_WEIGHT = 0.015  # trains the offsets of distant children, whose couplings are still near zero
_VOTE_GAIN, _OFFSET_GAIN = 1.5, 3  # keep the weights small relative to the optimizer's step size


@keras.saving.register_keras_serializable("keras_capsnet")
class TurningCapsules(RoutingLayer):
    """Rotation-equivariant `RoutedCapsules` over the group C8, in which children also vote for each parent's center.

    C8 is the cyclic group of the rotations `R[k]` by `k × 45°`. Children and parents consist of eight blocks, one per
    orientation. The transforms are block-circulant, so they commute with cyclic shifts of the blocks. A child `u` at
    position `p` casts a vote `û` and a center vote `m` for each parent, with orientations `r` and `s` modulo 8:

        û(r) = sum over s of W[r - s] u(s)
        m = p + sum over s of R[s] A u(s) / sqrt(|u|² + 0.01)

    Rotating the image counterclockwise by `R[k]` therefore maps each parent `v` to `roll(v, k * capsule_dim / 8)`,
    which preserves its length, and rotates its center by `R[k]`. This is exact for multiples of 90° (the subgroup C4)
    and approximate for odd multiples of 45°.

    `W` and `A` are shared across positions, so the weights fit a grid of any size. During training the layer adds a
    small loss that penalizes rotationally symmetric parents, dispersed center votes and a wide routing tolerance.

    Args:
        num_capsules: Number of parents.
        capsule_dim: Dimension of each parent, a multiple of 8.
        routing_iterations: Number of routing iterations. Defaults to 3.
        routing: "peak" (default; spatial agreement around the mode of the center votes), "place" (around their mean),
            or any routing of `RoutedCapsules`, which ignores the center votes.
        return_centres: Whether to also return the center of each parent. Defaults to False.
        **kwargs: `initial_gain` (a factor on the standard deviation of the default initializer), `vote_scale`,
            `kernel_initializer`, `kernel_regularizer`, `kernel_constraint`, and the arguments of `keras.layers.Layer`.

    Input shape:
        The output of `TurningPrimaryCapsules`, `(batch, height, width, child_types, child_dim)`.

    Output shape:
        `(batch, num_capsules, capsule_dim)`. With `return_centres=True`, a tuple `(parents, centers)`, where `centers`
        has shape `(batch, num_capsules, 2)`: x (rightward) and y (upward) from the center of the children's grid, in
        grid cells.

    Raises:
        UserError: If an argument is out of range, `use_bias=True`, `capsule_dim` or `child_dim` is not a multiple of
            8, or the input does not have a static shape of rank 5.

    Examples:
        >>> TurningCapsules(10, 16)(keras.Input((7, 7, 4, 16))).shape
        (None, 10, 16)

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017).

        Cohen and Welling, "Group Equivariant Convolutional Networks" (2016).

        Lenssen, Fey and Libuschewski, "Group Equivariant Capsule Networks" (2018).
    """

    default_initializers: ClassVar[dict[str, Any]] = {"kernel": None}

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        routing_iterations: int = 3,
        routing: str | Routing = "peak",
        return_centres: bool = False,
        **kwargs: Any,
    ) -> None:
        num_capsules = arguments.validate_integer("num_capsules", num_capsules)
        capsule_dim = arguments.validate_multiple("capsule_dim", capsule_dim, NUM_ORIENTATIONS)
        super().__init__(num_capsules, capsule_dim, routing_iterations, routing, **kwargs)
        self.num_capsules, self.return_centres = (
            num_capsules,
            arguments.validate_boolean("return_centres", return_centres),
        )
        if self.use_bias:
            raise UserError(
                "TurningCapsules requires use_bias=False, because a bias would break rotation equivariance; "
                f"received use_bias={self.use_bias!r}."
            )

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 5 or None in input_shape[1:] or input_shape[-1] % NUM_ORIENTATIONS:
            raise UserError(
                f"{self.name} expects the output of TurningPrimaryCapsules: a static shape (batch, height, width, "
                f"child_types, child_dim), where child_dim is a multiple of {NUM_ORIENTATIONS}; received shape "
                f"{tuple(input_shape)}."
            )
        self.num_children, (child_types, child_dim) = math.prod(input_shape[1:-1]), input_shape[-2:]
        shape = (
            NUM_ORIENTATIONS,
            child_types * self.num_capsules,
            self.capsule_dim // NUM_ORIENTATIONS,
            child_dim // NUM_ORIENTATIONS,
        )
        options, normal = self.get_weight_options("kernel"), keras.initializers.RandomNormal
        options["initializer"] = options["initializer"] or normal(stddev=0.1 * self.initial_gain)
        self.kernel = self.add_weight(name="kernel", shape=shape, autocast=False, **options)
        self.offset_kernel = self.add_weight(
            name="offset_kernel", shape=(shape[1], 2, shape[3]), initializer=normal(), autocast=False
        )
        self._add_routing_weights(1)

    def _build_votes(self, children: Tensor) -> SpatialVotes:
        children = ops.cast(ops.convert_to_tensor(children), self._routing_dtype)
        if not self.built:
            self.build(tuple(children.shape))
        *grid, child_types, child_dim = children.shape[1:]
        kernel, offset_kernel = (ops.cast(weight, self._routing_dtype) for weight in (self.kernel, self.offset_kernel))
        harmonic_filter = (
            np.eye(NUM_ORIENTATIONS)
            - (1 - _INVARIANT_GAIN + (-1) ** steerable.RELATIVE_ORIENTATIONS) / NUM_ORIENTATIONS
        )
        gain = _VOTE_GAIN * self.vote_scale * self.num_capsules / math.sqrt(child_types * self.capsule_dim)
        kernel = ops.tensordot(ops.convert_to_tensor(gain * harmonic_filter, self._routing_dtype), kernel, 1)
        return SpatialVotes(
            ops.swapaxes(ops.reshape(children, (-1, math.prod(grid), child_types, child_dim)), 1, 2),
            ops.reshape(steerable.build_circulant_transforms(kernel), (child_types, self.num_capsules, -1, child_dim)),
            ops.reshape(
                steerable.build_offset_transforms(_OFFSET_GAIN * offset_kernel),
                (child_types, self.num_capsules, 2, child_dim),
            ),
            steerable.compute_grid_coordinates(grid),
        )

    def _get_router_weights(self) -> list[Any]:
        return list(self.routing_weights)

    def _run_routing(self, votes: SpatialVotes) -> list[Routed]:
        return list(self.routing(votes, self.routing_iterations, *self._get_operands()))

    def call(self, children: Tensor, training: bool | None = None) -> Tensor:
        votes = self._build_votes(children)
        parents, couplings = self._run_routing(votes)[-1]
        if training and self.trainable:
            symmetry_loss = _SYMMETRY_LOSS_WEIGHT * _compute_symmetry_loss(parents)
            dispersion_loss = _DISPERSION_LOSS_WEIGHT * _compute_dispersion_loss(votes, parents, couplings)
            # A replica's shard of the batch can be empty.
            batch_size = ops.maximum(ops.cast(ops.shape(parents)[-1], parents.dtype), 1)
            self.add_loss(
                ops.sum(symmetry_loss + dispersion_loss) / batch_size
                + self.routing.compute_penalty(*self._get_operands())
            )
        parents = ops.cast(ops.transpose(parents, (2, 0, 1)), self.compute_dtype)
        if not self.return_centres:
            return parents
        return parents, ops.transpose(votes.compute_centers(ops.abs(couplings)), (2, 0, 1))

    def _restore_child_order(self, values: Tensor, children: Tensor) -> Tensor:
        """Transpose (parent, ..., child, batch) to (batch, child, parent, ...), with the children in input order."""
        order = np.arange(math.prod(children.shape[1:-1]), dtype="int32").reshape(children.shape[-2], -1).T.ravel()
        return ops.take(ops.moveaxis(values, (-1, -2), (0, 1)), order, axis=1)

    def votes(self, children: Tensor) -> Tensor:
        """Compute the votes (û): each child's prediction of each parent.

        Args:
            children: Child capsules of shape `(batch, height, width, child_types, child_dim)`.

        Returns:
            A tensor of shape `(batch, num_children, num_capsules, capsule_dim)`.
        """
        return self._restore_child_order(self._build_votes(children).tensor(), children)

    def compute_center_votes(self, children: Tensor) -> Tensor:
        """Compute each child's prediction of each parent's center.

        Args:
            children: Child capsules of shape `(batch, height, width, child_types, child_dim)`.

        Returns:
            A tensor of shape `(batch, num_children, num_capsules, 2)`, in the coordinates of `return_centres`.
        """
        return self._restore_child_order(self._build_votes(children).predicted_centers, children)

    def trace(self, children: Tensor) -> list[Routed]:
        """Run routing and return the state after each iteration.

        Args:
            children: Child capsules of shape `(batch, height, width, child_types, child_dim)`.

        Returns:
            One `Routed` per iteration, with `parents` of shape `(batch, num_capsules, capsule_dim)` and the `couplings`
            that produced them, of shape `(batch, num_children, num_capsules)`.
        """
        return [
            Routed(ops.transpose(parents, (2, 0, 1)), self._restore_child_order(couplings, children))
            for parents, couplings in self._run_routing(self._build_votes(children))
        ]

    def couplings(self, children: Tensor) -> Tensor:
        """Compute the coupling coefficients of the last routing iteration.

        With "peak" or "place" routing, a coupling decays with the distance from the center vote to the center.

        Args:
            children: Child capsules of shape `(batch, height, width, child_types, child_dim)`.

        Returns:
            A tensor of shape `(batch, num_children, num_capsules)`.
        """
        return self.trace(children)[-1].couplings

    def estimate_training_bytes(self, batch_size: int) -> int:
        return 4 * 12 * self.routing_iterations * self.num_capsules * self.num_children * batch_size

    def compute_output_spec(self, children: keras.KerasTensor, training: bool | None = None) -> Any:
        parents = keras.KerasTensor((children.shape[0], self.num_capsules, self.capsule_dim), self.compute_dtype)
        centers = keras.KerasTensor((*parents.shape[:2], 2), self._routing_dtype)
        return (parents, centers) if self.return_centres else parents

    def compute_output_shape(self, input_shape: Shape) -> Any:
        return keras.tree.map_structure(
            lambda spec: spec.shape, self.compute_output_spec(keras.KerasTensor(input_shape))
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_capsules": self.num_capsules, "return_centres": self.return_centres}


def _compute_symmetry_loss(parents: Tensor) -> Tensor:
    """Return each parent's maximum similarity to its rotations, weighted by its squared length: (parent, batch)."""
    block_size, squared_norms = parents.shape[1] // NUM_ORIENTATIONS, ops.sum(ops.square(parents), axis=1)
    autocorrelations = [
        ops.sum(parents * ops.roll(parents, shift * block_size, 1), axis=1)
        for shift in range(1, NUM_ORIENTATIONS // 2 + 1)
    ]
    max_autocorrelation = ops.relu(ops.max(ops.stack(autocorrelations), axis=0))
    return ops.stop_gradient(squared_norms) * max_autocorrelation / (squared_norms + 1e-4)


def _compute_dispersion_loss(votes: SpatialVotes, parents: Tensor, couplings: Tensor) -> Tensor:
    """Return the dispersion of the center votes around each parent's center, with shape (parent, batch).

    It is weighted by the parent's squared length. Gradients flow only through the center votes.
    """
    weights = ops.stop_gradient(votes.squared_lengths / (ops.sum(votes.squared_lengths, axis=0) + 1e-6))
    squared_errors = votes.compute_squared_residuals(ops.stop_gradient(votes.compute_centers(ops.abs(couplings))))
    squared_norms = ops.stop_gradient(ops.sum(ops.square(parents), axis=1))
    return squared_norms * ops.sum(weights * ops.log(1 + squared_errors), axis=1)
