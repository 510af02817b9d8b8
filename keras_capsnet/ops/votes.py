"""The votes of child capsules for parent capsules, exposed as the two contractions that routing needs.

A vote is W u: a transformation matrix applied to a child. The tensor of all votes is the largest in a capsule network,
and reading it dominates the cost of routing. Both contractions can be reassociated so that it is never materialized:

    weighted sum    sum over children of c (W u)  =  W (c u)
    agreement       v . (W u)                     =  (W' v) . u

Every tensor here has the batch as its last axis, so that elementwise operations run over long contiguous rows.
"""

import functools

from keras import ops

from keras_capsnet.ops.backend import (
    ON_PYTORCH,
    Tensor,
    concatenate_first_axis,
    has_accelerator,
    matmul_transpose_a,
    split_first_axis,
)
from keras_capsnet.ops.vectors import squash

# On a CPU, parents are processed in groups of about this many intermediate elements per example, to fit in the cache.
_ELEMENTS_PER_GROUP = 8192
_MAX_GROUPS = 16


class Votes:
    """The votes (prediction vectors) ûᵢⱼ = Wᵢⱼ uᵢ of children i for parents j, as a routing algorithm receives them.

    In the shapes, `d` is the child dimension and `D` is the parent dimension. Parents have shape `(parent, D, batch)`,
    and couplings have shape `(parent, child, batch)`.

    Args:
        children: Child capsules of shape `(d, child, batch)`.
        transforms: Transformation matrices of shape `(parent, D, d, child)`.
        bias: A bias of shape `(parent, D)` that `biased` and `squash` add. Defaults to `None`, for no bias.

    Attributes:
        num_parents: The number of parents.
        parent_dim: `D`.
        child_dim: `d`.

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), equation 2.
    """

    def __init__(self, children: Tensor, transforms: Tensor, bias: Tensor = None) -> None:
        self.children, self.transforms, self.bias = children, transforms, bias
        self.num_parents, self.parent_dim, self.child_dim = transforms.shape[:3]
        self._prepare_contractions()

    def _prepare_contractions(self) -> None:
        self.num_children = self.transforms.shape[3]
        self._flat_input_size = self.child_dim * self.num_children
        max_groups = 1 if has_accelerator() else min(self.num_parents, _MAX_GROUPS)
        group_count = max(min(self.num_parents * self._flat_input_size // _ELEMENTS_PER_GROUP, max_groups), 1)
        self._group_sizes = [(self.num_parents + index) // group_count for index in range(group_count)]
        flat_transforms = ops.reshape(self.transforms, (-1, self.parent_dim, self._flat_input_size))
        self._transform_groups = self._split_into_groups(flat_transforms)

    def _split_into_groups(self, per_parent: Tensor) -> list[Tensor]:
        return split_first_axis(per_parent, self._group_sizes)

    def biased(self, sums: Tensor) -> Tensor:
        """Add the layer's bias, if it has one.

        Args:
            sums: Weighted sums of shape `(parent, D, batch)`.

        Returns:
            A tensor of shape `(parent, D, batch)`.
        """
        return sums if self.bias is None else sums + ops.expand_dims(self.bias, -1)

    def squash(self, sums: Tensor) -> Tensor:
        """Add the bias, and squash the sums into parent capsules.

        Args:
            sums: Weighted sums of shape `(parent, D, batch)`.

        Returns:
            A tensor of shape `(parent, D, batch)`.
        """
        return squash(self.biased(sums), axis=1)

    def even_couplings(self, value: float) -> Tensor:
        """Create uniform couplings.

        Args:
            value: The value of every coupling.

        Returns:
            A tensor of shape `(parent, child, batch)`.
        """
        shape = (self.num_parents, *ops.shape(self.children)[1:])
        return ops.broadcast_to(ops.convert_to_tensor(value, self.children.dtype), shape)

    def total(self) -> Tensor:
        """Compute the unweighted sum Σᵢ ûᵢⱼ, as a single matmul.

        Returns:
            A tensor of shape `(parent, D, batch)`.
        """
        flat_transforms = ops.reshape(self.transforms, (-1, self._flat_input_size))
        sums = flat_transforms @ ops.reshape(self.children, (self._flat_input_size, -1))
        return ops.reshape(sums, (self.num_parents, self.parent_dim, -1))

    def weighted_sum(self, couplings: Tensor) -> Tensor:
        """Compute Σᵢ cᵢⱼ ûᵢⱼ.

        Args:
            couplings: Couplings of shape `(parent, child, batch)`.

        Returns:
            A tensor of shape `(parent, D, batch)`.
        """
        sums = []
        for transforms, group in zip(self._transform_groups, self._split_into_groups(couplings), strict=True):
            weighted_children = self._weight_children(group)
            sums.append(transforms @ ops.reshape(weighted_children, (transforms.shape[0], self._flat_input_size, -1)))
        return concatenate_first_axis(sums)

    def _weight_children(self, couplings: Tensor) -> Tensor:
        return ops.expand_dims(couplings, 1) * self.children

    def mass(self, couplings: Tensor) -> Tensor:
        """Compute Σᵢ cᵢⱼ.

        Args:
            couplings: Couplings of shape `(parent, child, batch)`.

        Returns:
            A tensor of shape `(parent, 1, batch)`.
        """
        return ops.sum(couplings, axis=1, keepdims=True)

    def agreement(self, parents: Tensor) -> Tensor:
        """Compute ûᵢⱼ · vⱼ.

        Args:
            parents: Parent capsules of shape `(parent, D, batch)`.

        Returns:
            A tensor of shape `(parent, child, batch)`.
        """
        agreements = []
        for transforms, group in zip(self._transform_groups, self._split_into_groups(parents), strict=True):
            projected_parents = matmul_transpose_a(transforms, group)
            projected_parents = ops.reshape(projected_parents, (transforms.shape[0], self.child_dim, -1))
            agreements.append(self._dot_children(projected_parents))
        return concatenate_first_axis(agreements)

    def _dot_children(self, projected_parents: Tensor) -> Tensor:
        shape = (*projected_parents.shape[:2], self.num_children, -1)
        return ops.sum(ops.reshape(projected_parents, shape) * self.children, axis=1)

    def tensor(self) -> Tensor:
        """Materialize all votes. This is slower than the contractions.

        Returns:
            A tensor of shape `(parent, D, child, batch)`.
        """
        transform_subscripts = "pkdi" if len(self.transforms.shape) == 4 else "pkd"
        return ops.einsum(f"{transform_subscripts},dib->pkib", self.transforms, self.children)

    def consistent(self) -> Votes:
        """Return equivalent `Votes` whose contractions can be subtracted accurately, for example to get a variance.

        An accelerator rounds the inputs of each matmul independently (TF32), and that error can exceed a small
        difference. This also applies to a graph that is traced on a CPU, because it may be served on an accelerator.

        Returns:
            A `Votes` object with the same values.
        """
        return self._elementwise_votes

    @functools.cached_property
    def _elementwise_votes(self) -> Votes:
        return ElementwiseVotes(self.children, self.transforms, self.bias, self.tensor())

    def weighted_squares(self, couplings: Tensor) -> Tensor:
        """Compute `weighted_sum` of the squared votes, which it materializes.

        Args:
            couplings: Couplings of shape `(parent, child, batch)`.

        Returns:
            A tensor of shape `(parent, D, batch)`.
        """
        return self._elementwise_votes.weighted_squares(couplings)

    def square_agreement(self, parents: Tensor) -> Tensor:
        """Compute `agreement` of the squared votes, which it materializes.

        Args:
            parents: Parent capsules of shape `(parent, D, batch)`.

        Returns:
            A tensor of shape `(parent, child, batch)`.
        """
        return self._elementwise_votes.square_agreement(parents)


class SingleExampleVotes(Votes):
    """`Votes` for batch size 1, where the votes are `d` times smaller than the transforms and are worth materializing.

    Args:
        children: Child capsules of shape `(d, child, 1)`.
        transforms: Transformation matrices of shape `(parent, D, d, child)`.
        bias: A bias of shape `(parent, D)`. Defaults to `None`, for no bias.
    """

    def _prepare_contractions(self) -> None:
        num_children = self.transforms.shape[3]
        kernel = ops.reshape(self.children, (self.child_dim, 1, num_children, 1))
        # With the child axis as its channel axis, a depthwise convolution multiplies and sums over d in one pass.
        transform_rows = ops.reshape(self.transforms, (-1, self.child_dim, 1, num_children))
        votes = ops.depthwise_conv(transform_rows, kernel, data_format="channels_last")
        self._votes = ops.reshape(votes, (self.num_parents, self.parent_dim, num_children))

    def total(self) -> Tensor:
        return ops.sum(self._votes, axis=2, keepdims=True)

    def tensor(self) -> Tensor:
        return ops.expand_dims(self._votes, -1)

    def weighted_sum(self, couplings: Tensor) -> Tensor:
        return self._votes @ couplings

    def agreement(self, parents: Tensor) -> Tensor:
        return ops.reshape(ops.reshape(parents, (self.num_parents, 1, -1)) @ self._votes, (self.num_parents, -1, 1))


class SharedVotes(Votes):
    """`Votes` with one transformation matrix per parent, shared by any number of children.

    Args:
        children: Child capsules of shape `(d, child, batch)`.
        transforms: Transformation matrices of shape `(parent, D, d)`.
        bias: A bias of shape `(parent, D)`. Defaults to `None`, for no bias.
    """

    def _prepare_contractions(self) -> None:
        """Skip the grouping of parents, which these contractions do not use."""

    def total(self) -> Tensor:
        return ops.einsum("pkd,db->pkb", self.transforms, ops.sum(self.children, axis=1))

    def weighted_sum(self, couplings: Tensor) -> Tensor:
        return self.transforms @ ops.einsum("pib,dib->pdb", couplings, self.children)

    def agreement(self, parents: Tensor) -> Tensor:
        return ops.einsum("pdb,dib->pib", ops.swapaxes(self.transforms, 1, 2) @ parents, self.children)


class ElementwiseVotes(Votes):
    """`Votes` that are materialized once, unless passed as `votes`, and contracted without matmuls.

    The transforms may be shared by all children.
    """

    def __init__(self, children: Tensor, transforms: Tensor, bias: Tensor = None, votes: Tensor = None) -> None:
        super().__init__(children, transforms, bias)
        self._votes = super().tensor() if votes is None else votes

    def _prepare_contractions(self) -> None:
        """Skip the grouping of parents, which these contractions do not use."""

    def tensor(self) -> Tensor:
        return self._votes

    def consistent(self) -> Votes:
        return self

    def total(self) -> Tensor:
        return ops.sum(self._votes, axis=2)

    def weighted_sum(self, couplings: Tensor) -> Tensor:
        return ops.sum(self._votes * ops.expand_dims(couplings, 1), axis=2)

    def agreement(self, parents: Tensor) -> Tensor:
        return ops.sum(self._votes * ops.expand_dims(parents, 2), axis=1)

    @functools.cached_property
    def _squared_votes(self) -> Tensor:
        return ops.square(self._votes)

    def weighted_squares(self, couplings: Tensor) -> Tensor:
        return ops.sum(self._squared_votes * ops.expand_dims(couplings, 1), axis=2)

    def square_agreement(self, parents: Tensor) -> Tensor:
        return ops.sum(self._squared_votes * ops.expand_dims(parents, 2), axis=1)


@functools.singledispatch
def softmax_over_parents(logits: Tensor, leak: bool = False) -> Tensor:
    """Compute coupling coefficients as the softmax of `logits` over the parent axis.

    Args:
        logits: Routing logits of shape `(parent, child, batch)`.
        leak: Whether to include an extra logit that is fixed at zero (leaky softmax), so that a child's couplings sum
            to less than 1. Defaults to `False`.

    Returns:
        Couplings of shape `(parent, child, batch)`.

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), equation 3.
    """
    if leak:
        return softmax_over_parents(ops.pad(logits, [(0, 1), (0, 0), (0, 0)]))[:-1]
    if ON_PYTORCH:
        return logits.softmax(0)
    # TensorFlow's built-in softmax would transpose the parent axis to the end and back.
    exponentials = ops.exp(logits - ops.stop_gradient(ops.max(logits, axis=0)))
    return exponentials * ops.reciprocal(ops.sum(exponentials, axis=0))
