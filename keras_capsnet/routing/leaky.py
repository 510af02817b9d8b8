"""Dynamic routing with a leaky softmax."""

from collections.abc import Iterator

from keras_capsnet.ops import Votes, softmax_over_parents
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.routing.base import Routed, Routing


class LeakyRouting(Routing):
    """Dynamic routing with an extra "none-of-the-above" parent (`routing="leaky"`).

    The softmax has one more logit, fixed at zero, which absorbs the coupling of a child that agrees with no parent.

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), which uses it on CIFAR-10.
    """

    def __call__(self, votes: Votes, iterations: int, *weights: Tensor) -> Iterator[Routed]:
        logits, initial_coupling = 0, 1 / (votes.num_parents + 1)
        parents = votes.squash(votes.total() * initial_coupling)
        yield Routed(parents, votes.even_couplings(initial_coupling))
        for _ in range(iterations - 1):
            logits += votes.agreement(parents)
            couplings = softmax_over_parents(logits, leak=True)
            parents = votes.squash(votes.weighted_sum(couplings))
            yield Routed(parents, couplings)
