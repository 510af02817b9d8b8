import math
from typing import Any

import keras
from keras import ops

from keras_capsnet.layers import mask_propagation
from keras_capsnet.layers.routing_layer import RoutingLayer
from keras_capsnet.ops.backend import Shape, Tensor
from keras_capsnet.routing import Routed, Routing
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

_DEFAULT_CHILD_COUNT = 32  # assumed for the initializer and the memory estimate when the sequence length varies


@keras.saving.register_keras_serializable("keras_capsnet")
class RoutedCapsules(RoutingLayer):
    """A fully connected capsule layer: each parent is computed from the votes of all children by routing.

    Child `i` votes for parent `j` with `û[j|i] = W[i, j] u[i]`. Dynamic routing then computes
    `v[j] = squash(sum_i c[i, j] û[j|i])` and updates the couplings `c` by the agreement `û[j|i] · v[j]`. Routing runs
    in at least float32 under any dtype policy.

    Args:
        num_capsules: Number of parents.
        capsule_dim: Dimension of each parent (D).
        routing_iterations: Number of routing iterations (r). With 1, dynamic routing keeps the couplings uniform.
            Defaults to 3.
        routing: "dynamic" (default), "leaky", "attention", "em", or a `Routing` instance.
        shared_weights: Whether all children share one transform per parent, so that the number of children may vary.
            Defaults to False.
        **kwargs: The arguments of `keras.layers.Layer`, and those under Keyword Args.

    Keyword Args:
        use_bias (bool): Whether to add a learned vector to each parent's weighted sum before every squash, as in the
            authors' implementation. Defaults to False.
        initial_gain (float): Scale of the default `kernel_initializer`: the initial length of each parent's weighted
            sum, for uncorrelated children of length 1. Defaults to 1.
        vote_scale (float): Constant factor on every vote. Couplings start at `1 / num_capsules`, so many parents
            require large transforms; this factor keeps the kernel small relative to the optimizer's step size.
            Defaults to 1.
        kernel_initializer (str | keras.Initializer): As in `Dense`, like `bias_initializer` and the matching
            regularizers and constraints. Defaults to a normal distribution scaled by `initial_gain`.

    Call arguments:
        children: The child capsules.
        training: Whether the call is part of training. It selects the implementation, not the function computed.
        mask: Optional Keras mask over the leading axes of `children`. Masked children do not vote.

    Input shape:
        `(batch, ..., child_dim)`. All axes between the first and the last are flattened into one child axis.

    Output shape:
        `(batch, num_capsules, capsule_dim)`.

    Attributes:
        kernel: The transforms W, of shape `(num_capsules, capsule_dim, child_dim, num_children)`, or
            `(num_capsules, capsule_dim, child_dim)` with `shared_weights=True`.

    Raises:
        UserError: If an argument is out of range, `routing` is unknown or spatial, the number of children varies
            without `shared_weights=True`, or training the transforms would exceed the machine's memory.

    Examples:
        >>> RoutedCapsules(10, 16)(keras.Input((6, 6, 32, 8))).shape
        (None, 10, 16)

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), equations 1 to 3 and procedure 1.
    """

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        routing_iterations: int = 3,
        routing: str | Routing = "dynamic",
        shared_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        num_capsules = arguments.validate_integer("num_capsules", num_capsules)
        super().__init__(num_capsules, capsule_dim, routing_iterations, routing, **kwargs)
        self.num_capsules, self.shared_weights = num_capsules, shared_weights

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 3 or input_shape[-1] is None or (None in input_shape[1:] and not self.shared_weights):
            raise UserError(
                f"{self.name} expects children of shape (batch, ..., child_dim); received shape {tuple(input_shape)}. "
                "Reshape features into vectors first, and pass shared_weights=True if the number of children varies."
            )
        child_count = None if None in input_shape[1:] else math.prod(input_shape[1:-1])
        self.num_children = None if self.shared_weights else child_count
        self._add_weights(input_shape[-1], child_count or _DEFAULT_CHILD_COUNT, self.shared_weights)

    def _flatten_children(self, children: Tensor, mask: Tensor) -> Tensor:
        """Validate, mask and scale `children`, and reshape them to (batch, num_children, child_dim)."""
        children = ops.convert_to_tensor(children)
        if not self.built:
            self.build(tuple(children.shape))
        child_count, child_dim = math.prod(ops.shape(children)[1:-1]), self.kernel.shape[2]
        if children.shape[-1] != child_dim or (
            isinstance(child_count, int) and self.num_children not in (None, child_count)
        ):
            raise UserError(
                f"{self.name} was built for {self.num_children or 'any number of'} children of dimension "
                f"{child_dim}; received shape {tuple(children.shape)}."
            )
        if mask is not None:
            broadcast_index = (..., *[None] * (len(children.shape) - len(mask.shape)))
            children = ops.where(ops.cast(mask, "bool")[broadcast_index], children, ops.zeros_like(children))
        return ops.reshape(self._scale_children(children), (-1, child_count, child_dim))

    def symbolic_call(self, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        mask_propagation.enable_upstream_masking(args[0] if args else kwargs["children"])
        return super().symbolic_call(*args, **kwargs)

    def call(self, children: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        parents = self._router.compute_parents(
            bool(training), self._flatten_children(children, mask), *self._get_operands()
        )
        return ops.cast(parents, self.compute_dtype)

    def votes(self, children: Tensor, mask: Tensor = None) -> Tensor:
        """Compute the votes (û): each child's prediction of each parent.

        Args:
            children: Child capsules of shape `(batch, ..., child_dim)`.
            mask: Optional boolean mask over the leading axes of `children`.

        Returns:
            A tensor of shape `(batch, num_children, num_capsules, capsule_dim)`.
        """
        children = ops.transpose(self._flatten_children(children, mask), (2, 1, 0))
        return ops.transpose(self._router.default_votes_class(children, self._get_operands()[0]).tensor(), (3, 2, 0, 1))

    def trace(self, children: Tensor, mask: Tensor = None) -> list[Routed]:
        """Run routing and return the state after each iteration.

        Args:
            children: Child capsules of shape `(batch, ..., child_dim)`.
            mask: Optional boolean mask over the leading axes of `children`.

        Returns:
            One `Routed` per iteration, with `parents` of shape `(batch, num_capsules, capsule_dim)` and the `couplings`
            that produced them, of shape `(batch, num_children, num_capsules)`.
        """
        children = ops.transpose(self._flatten_children(children, mask), (2, 1, 0))
        iterations = self._router.run_iterations(self._router.default_votes_class, children, *self._get_operands())
        return [
            Routed(ops.transpose(parents, (2, 0, 1)), ops.transpose(couplings, (2, 1, 0)))
            for parents, couplings in iterations
        ]

    def couplings(self, children: Tensor, mask: Tensor = None) -> Tensor:
        """Compute the coupling coefficients (c) of the last routing iteration.

        Args:
            children: Child capsules of shape `(batch, ..., child_dim)`.
            mask: Optional boolean mask over the leading axes of `children`.

        Returns:
            A tensor of shape `(batch, num_children, num_capsules)`.
        """
        return self.trace(children, mask)[-1].couplings

    def compute_mask(self, children: Tensor, mask: Tensor) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.num_capsules, self.capsule_dim)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_capsules": self.num_capsules, "shared_weights": self.shared_weights}
