"""Implementations of `Votes` that are optimized for TensorFlow on a CPU."""

from keras import ops

from keras_capsnet.ops.backend import Tensor
from keras_capsnet.ops.contractions import compute_outer_product, contract_axis
from keras_capsnet.ops.votes import Votes


class TrainingVotes(Votes):
    """`Votes` with custom gradients that make the backward pass faster."""

    def _weight_children(self, couplings: Tensor) -> Tensor:
        couplings = ops.reshape(couplings, (couplings.shape[0], -1))
        return compute_outer_product(couplings, ops.reshape(self.children, (self.child_dim, -1)))

    def _dot_children(self, projected_parents: Tensor) -> Tensor:
        products = contract_axis(projected_parents, ops.reshape(self.children, (self.child_dim, -1)), axis=1)
        return ops.reshape(products, (projected_parents.shape[0], self.num_children, -1))


class MaterializedVotes(Votes):
    """`Votes` stored as one tensor (child, D, parent × batch) that each contraction reads once. For few children."""

    def _prepare_contractions(self) -> None:
        super()._prepare_contractions()
        transforms = ops.reshape(ops.transpose(self.transforms, (3, 1, 0, 2)), (self.num_children, -1, self.child_dim))
        votes = transforms @ ops.swapaxes(self.children, 0, 1)
        self._votes = ops.reshape(votes, (self.num_children, self.parent_dim, -1))

    def weighted_sum(self, couplings: Tensor) -> Tensor:
        return self._contract_votes(couplings, axis=0)

    def agreement(self, parents: Tensor) -> Tensor:
        return self._contract_votes(parents, axis=1)

    def _contract_votes(self, factors: Tensor, axis: int) -> Tensor:
        contracted_size, output_size = self._votes.shape[axis], self._votes.shape[1 - axis]
        result = contract_axis(self._votes, ops.reshape(ops.swapaxes(factors, 0, 1), (contracted_size, -1)), axis)
        return ops.swapaxes(ops.reshape(result, (output_size, self.num_parents, -1)), 0, 1)
