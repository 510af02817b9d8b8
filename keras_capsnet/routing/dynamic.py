"""Dynamic routing by agreement."""

from collections.abc import Iterator

from keras_capsnet.ops import Votes, softmax_over_parents
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.routing.base import Routed, Routing


class DynamicRouting(Routing):
    """Routing by agreement (`routing="dynamic"`): each iteration raises the couplings of votes that match the parent.

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), procedure 1.
    """

    def __call__(self, votes: Votes, iterations: int, *weights: Tensor) -> Iterator[Routed]:
        logits = 0  # b ← 0, so the first iteration has uniform couplings
        parents = votes.squash(votes.total() / votes.num_parents)
        yield Routed(parents, votes.even_couplings(1 / votes.num_parents))
        for _ in range(iterations - 1):
            logits += votes.agreement(parents)  # b ← b + û · v
            couplings = softmax_over_parents(logits)  # c ← softmax(b)
            parents = votes.squash(votes.weighted_sum(couplings))  # v ← squash(Σ c û)
            yield Routed(parents, couplings)
