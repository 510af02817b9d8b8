"""Non-iterative self-attention routing."""

import math
from collections.abc import Iterator

from keras_capsnet.ops import Votes, softmax_over_parents
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.routing.base import Routed, Routing


class AttentionRouting(Routing):
    """Self-attention routing (`routing="attention"`). It runs one pass and ignores `routing_iterations`.

    A vote's logit is its scaled dot product with the sum of all votes for the same parent. A learned prior is added to
    the couplings. The squash is that of Sabour et al. (2017), not the exponential variant of Efficient-CapsNet.

    References:
        Mazzia, Salvetti and Chiaberge, "Efficient-CapsNet: Capsule Network with Self-Attention Routing" (2021).
    """

    def weight_shapes(self, num_parents: int, num_children: int) -> dict[str, tuple[int, ...]]:
        return {"prior": (num_parents, num_children, 1)}

    def __call__(self, votes: Votes, iterations: int, *weights: Tensor) -> Iterator[Routed]:
        (prior,) = weights
        # Σₖ ûᵢ · ûₖ = ûᵢ · Σₖ ûₖ, so the sum over pairs takes linear time.
        logits = votes.agreement(votes.total() / math.sqrt(votes.parent_dim))
        couplings = softmax_over_parents(logits) + prior
        yield Routed(votes.squash(votes.weighted_sum(couplings)), couplings)
