"""The operations on the votes of one block of children: scores, their softmax, and moments."""

from keras_capsnet.ops.kernels.language import (
    Array,
    Variable,
    Vector,
    emit_exp,
    emit_loop,
    emit_maximum,
    make_constant,
    sum_vectors,
)
from keras_capsnet.ops.kernels.routing.layout import RoutingConfig


def compute_score(config: RoutingConfig, votes: Array, coefficients: Array) -> Vector:
    """Return the score of one parent's `votes` (D, lane). Two partial sums shorten the dependency chain."""
    dim = config.parent_dim

    def compute_term(k: int) -> Vector:
        vote, linear = votes[k, 0], coefficients.broadcast_scalar(k)
        return vote * (linear + vote * coefficients.broadcast_scalar(dim + k) if config.use_squares else linear)

    score = sum_vectors(sum_vectors(map(compute_term, range(start, dim, 2))) for start in range(min(dim, 2)))
    return score + coefficients.broadcast_scalar(2 * dim) if config.use_squares else score


def accumulate_moments(config: RoutingConfig, votes: Array, weight: Vector, lane_sums: Array) -> None:
    """Add the moments of one parent's `votes` (D, lane) under `weight` to `lane_sums` (term, lane)."""
    dim = config.parent_dim
    for k in range(dim):
        vote = votes[k, 0]
        weighted_vote = weight * vote
        lane_sums[k, 0] += weighted_vote
        if config.use_squares:
            lane_sums[dim + k, 0] += weighted_vote * vote
    if config.use_squares:
        lane_sums[2 * dim, 0] += weight


def compute_couplings(
    config: RoutingConfig, votes: Array, logit_coefficients: Array | None, couplings: Array
) -> Vector:
    """Fill `couplings` (parent, lane) with the softmax's numerators, and return the reciprocal of its denominator.

    If `logit_coefficients` is None, both are 1.
    """
    if logit_coefficients is None:
        for parent in emit_loop(config.parent_count):
            couplings[parent, 0] = make_constant(1)
        return make_constant(1)
    max_logit = Variable(make_constant(0 if config.use_leak else -3e38))
    for parent in emit_loop(config.parent_count):
        couplings[parent, 0] = logit = compute_score(config, votes[parent], logit_coefficients[parent])
        max_logit.value = emit_maximum(logit, max_logit.value)
    denominator = Variable(emit_exp(make_constant(0) - max_logit.value) if config.use_leak else make_constant(0))
    for parent in emit_loop(config.parent_count):
        couplings[parent, 0] = numerator = emit_exp(couplings[parent, 0] - max_logit.value)
        denominator.value += numerator
    return 1 / denominator.value
