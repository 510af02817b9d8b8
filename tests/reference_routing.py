"""Reference implementations of the routing algorithms, in float64 NumPy. Votes are (batch, child, parent, D)."""

import numpy as np
from equations import run_dynamic_routing, squash
from scipy.special import expit, softmax


def route_dynamic(votes, child_lengths, iterations, bias=None):
    if bias is None:
        return run_dynamic_routing(votes, iterations)
    return _route_by_agreement(votes, iterations, bias, extra_parent_count=0)


def route_leaky(votes, child_lengths, iterations, bias=None):
    return _route_by_agreement(votes, iterations, 0 if bias is None else bias, extra_parent_count=1)


def _route_by_agreement(votes, iterations, bias, extra_parent_count):
    logits = np.zeros(votes.shape[:3])
    for _ in range(iterations):
        couplings = np.exp(logits) / (np.exp(logits).sum(axis=2, keepdims=True) + extra_parent_count)
        parents = squash(np.einsum("bij,bijD->bjD", couplings, votes) + bias)
        logits = logits + np.einsum("bijD,bjD->bij", votes, parents)
    return parents, couplings


def route_attention(votes, child_lengths, iterations, prior, bias=None):
    pairwise_scores = np.einsum("bijD,bkjD->bikj", votes, votes) / np.sqrt(votes.shape[-1])
    couplings = softmax(pairwise_scores.sum(axis=2), axis=2) + prior[..., 0].T
    return squash(np.einsum("bij,bijD->bjD", couplings, votes) + (0 if bias is None else bias)), couplings


def route_em(votes, child_lengths, iterations, beta_u, beta_a, bias=None):
    next_couplings = np.full(votes.shape[:3], 1 / votes.shape[2])
    for iteration in range(1, iterations + 1):
        couplings = next_couplings
        assignments = couplings * child_lengths[..., None]
        mass = assignments.sum(axis=1) + 1e-6
        mean = np.einsum("bij,bijD->bjD", assignments, votes) / mass[..., None]
        squared_residuals = (votes - mean[:, None]) ** 2
        variance = np.einsum("bij,bijD->bjD", assignments, squared_residuals) / mass[..., None] + 0.01
        cost = beta_u.ravel() + np.log(np.sqrt(variance / (variance + mean**2))).sum(axis=-1)
        mean_mass = child_lengths.sum(axis=1, keepdims=True) / votes.shape[2] + 1e-6
        activation = expit(iteration / iterations * (beta_a.ravel() - 2 - cost * mass / mean_mass))
        densities = np.exp(-squared_residuals / (2 * variance[:, None])) / np.sqrt(2 * np.pi * variance[:, None])
        joint_density = activation[:, None] * densities.prod(axis=-1)
        next_couplings = joint_density / joint_density.sum(axis=2, keepdims=True)
    direction = mean + (0 if bias is None else bias)
    return activation[..., None] * direction / (np.linalg.norm(direction, axis=-1, keepdims=True) + 1e-6), couplings


ALGORITHMS = {"dynamic": route_dynamic, "leaky": route_leaky, "attention": route_attention, "em": route_em}
