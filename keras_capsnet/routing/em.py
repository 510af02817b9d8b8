"""Expectation-maximization routing, adapted to vector capsules."""

from collections.abc import Iterator

from keras import ops

from keras_capsnet.ops import Votes, length, softmax_over_parents
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.routing.base import Routed, Routing

_MIN_VARIANCE = 1e-2  # Without it, a parent with a single child would have zero variance and infinite density.
_EPSILON = 1e-6


class EMRouting(Routing):
    """Expectation-maximization routing (`routing="em"`), which fits a diagonal Gaussian to each parent's votes.

    A parent's direction is that of the Gaussian's mean. Its length is its activation, which is high if many votes
    cluster tightly. `docs/routing.md` lists the differences from the paper.

    References:
        Hinton, Sabour and Frosst, "Matrix Capsules with EM Routing" (2018), procedure 1.
    """

    def weight_shapes(self, num_parents: int, num_children: int) -> dict[str, tuple[int, ...]]:
        return {"beta_u": (num_parents, 1, 1), "beta_a": (num_parents, 1, 1)}

    def __call__(self, votes: Votes, iterations: int, *weights: Tensor) -> Iterator[Routed]:
        votes, (beta_u, beta_a) = votes.consistent(), weights
        child_activations = length(votes.children, axis=0)  # aᵢ
        mean_mass = ops.sum(child_activations, axis=0) / votes.num_parents + _EPSILON
        couplings = votes.even_couplings(1 / votes.num_parents)  # R
        for iteration in range(1, iterations + 1):
            # M-step
            assignments = couplings * child_activations
            mass = votes.mass(assignments) + _EPSILON
            mean, second_moment = votes.weighted_sum(assignments) / mass, votes.weighted_squares(assignments) / mass
            variance = ops.relu(second_moment - mean * mean) + _MIN_VARIANCE  # σ²
            log_stddev = _sum_components(ops.log(variance)) / 2  # Σ log σ
            cost = (beta_u + log_stddev - _sum_components(ops.log(variance + mean * mean)) / 2) * mass / mean_mass
            activation_logit = iteration / iterations * (beta_a - 2 - cost)  # λ increases linearly to 1
            direction = votes.biased(mean)
            parents = direction * ops.sigmoid(activation_logit) / (length(direction, 1, keepdims=True) + _EPSILON)
            yield Routed(parents, couplings)
            if iteration < iterations:
                # E-step: R ∝ a p, where log p = -Σ (V - μ)² / 2σ² - Σ log σ, with the square expanded.
                parent_term = _sum_components(mean * mean / variance) / 2 + log_stddev + ops.softplus(-activation_logit)
                vote_term = votes.agreement(mean / variance) - votes.square_agreement(0.5 / variance)
                couplings = softmax_over_parents(vote_term - parent_term)


def _sum_components(values: Tensor) -> Tensor:
    """Sum `values` (parent, D, batch) over D."""
    return ops.sum(values, axis=1, keepdims=True)
