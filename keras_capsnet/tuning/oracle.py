"""The search methods, over a finite list of distinct candidates.

keras-tuner's own oracles propose duplicates, and its Hyperband stops if the space is smaller than the first round.
"""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras_tuner
import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

OBJECTIVE = "score"  # the monitored metric, negated if lower is better
_REDUCTION_FACTOR = 3
_RANDOM_TRIAL_COUNT = 3  # initial trials of the Bayesian search
_UCB_BETA = 2.6  # weight of the standard deviation in the upper confidence bound
_POLL_INTERVAL_SECONDS = 0.2


class Proposal(NamedTuple):
    candidate: int  # index into the list of candidates
    epochs: int  # 0 to use the recipe's epochs


type Scores = dict[Proposal, float | None]  # None while a trial runs, and -inf if it failed
type Proposals = Iterator[Proposal | None]  # None to wait for the running trials


def propose_in_order(order: Sequence[int]) -> Proposals:
    return (Proposal(index, 0) for index in order)


def propose_bayesian(order: Sequence[int], features: np.ndarray, scores: Scores, started_count: int) -> Proposals:
    """Propose the untried candidate with the highest upper confidence bound under a Gaussian process.

    Args:
        order: All candidates in random order. The first `started_count` were started before an interruption.
        features: Encoded candidates in [0, 1], of shape `(num_candidates, num_features)`.
        scores: The scores so far, which the caller updates between proposals.
        started_count: The number of candidates to propose in `order` before the model is used.
    """
    untried = list(order)
    while untried:
        observed = {proposal.candidate: score for proposal, score in scores.items() if score is not None}
        finite_scores = [score for score in observed.values() if math.isfinite(score)]
        choice = untried[0]
        if len(order) - len(untried) >= max(started_count, _RANDOM_TRIAL_COUNT) and finite_scores:
            surrogate = GaussianProcessRegressor(kernels.Matern(nu=2.5), alpha=1e-2, optimizer=None, normalize_y=True)
            with warnings.catch_warnings(action="ignore"):
                indices = sorted(observed)
                surrogate.fit(features[indices], [max(observed[index], min(finite_scores)) for index in indices])
                mean, std = surrogate.predict(features[untried], return_std=True)
            choice = untried[np.argmax(mean + _UCB_BETA * std)]
        untried.remove(choice)
        yield Proposal(choice, 0)


def propose_hyperband(order: Sequence[int], max_epochs: int, scores: Scores) -> Proposals:
    """Hyperband (Li et al., 2018): brackets of successive halving, each of which ends at `max_epochs`."""
    max_bracket, offset = int(math.log(max_epochs + 0.5, _REDUCTION_FACTOR)), 0
    for bracket in range(max_bracket, -1, -1):
        candidate_count = min(math.ceil((max_bracket + 1) / (bracket + 1) * _REDUCTION_FACTOR**bracket), len(order))
        survivors = [order[(offset + position) % len(order)] for position in range(candidate_count)]
        offset += candidate_count
        for remaining_rounds in range(bracket, -1, -1):
            if len(survivors) == 1 and remaining_rounds:
                continue
            epochs = math.ceil(max_epochs / _REDUCTION_FACTOR**remaining_rounds)
            proposals = [Proposal(index, epochs) for index in survivors]
            yield from (proposal for proposal in proposals if proposal not in scores)
            while any(scores[proposal] is None for proposal in proposals):
                yield None
            ranked = sorted(proposals, key=lambda proposal: -(scores[proposal] or 0))
            survivors = [proposal.candidate for proposal in ranked[: math.ceil(len(ranked) / _REDUCTION_FACTOR)]]


class ProposalOracle(keras_tuner.Oracle):
    """Assigns `proposals` as trials to this process or to keras-tuner's workers, and records their `scores`."""

    def __init__(self, proposals: Proposals, scores: Scores) -> None:
        hyperparameters = keras_tuner.HyperParameters()
        for name in Proposal._fields:
            hyperparameters.Int(name, 0, 2**31 - 1)
        objective = keras_tuner.Objective(OBJECTIVE, "max")
        super().__init__(objective, hyperparameters=hyperparameters, max_consecutive_failed_trials=2**31)
        self.verbose, self._proposals, self._scores = 0, proposals, scores

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        for trial in self.trials.values():
            if trial.status != "RUNNING":
                score = trial.score if trial.status == "COMPLETED" else -math.inf
                self._scores[Proposal(**trial.hyperparameters.values)] = score
        for proposal in self._proposals:
            if proposal is None:
                time.sleep(_POLL_INTERVAL_SECONDS)
                return {"status": "IDLE"}
            self._scores[proposal] = None
            return {"status": "RUNNING", "values": proposal._asdict()}
        return {"status": "STOPPED"}
