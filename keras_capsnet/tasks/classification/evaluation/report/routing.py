"""The template context of the table that steps through the routing of one example."""

import numpy as np

from keras_capsnet import explain
from keras_capsnet.explain.adapter import ModelAdapter
from keras_capsnet.tasks.classification.evaluation.report.performance import Context

_MAX_ITERATIONS, _MAX_CLASSES = 5, 10


def summarize_iterations(
    adapter: ModelAdapter, trace: explain.Trace, index: int, is_true: np.ndarray, is_predicted: np.ndarray
) -> list[Context]:
    """Return the length, fraction of the coupling and agreement of some classes, for a few routing iterations.

    Args:
        adapter: The model.
        trace: The routing of a batch.
        index: The example's index in that batch.
        is_true: Its label, as a mask of shape (num_classes,).
        is_predicted: Its prediction, likewise.
    """
    names, child_lengths, summaries = adapter.class_names, np.linalg.norm(trace.children[index], axis=-1)[:, None], []
    roles = _select_classes(trace.lengths[-1, index], is_true, is_predicted)
    for step in np.unique(np.linspace(0, len(trace.lengths) - 1, _MAX_ITERATIONS).round().astype(int)):
        lengths, couplings = trace.lengths[step, index], np.abs(trace.couplings[step, index])
        fractions = (child_lengths * couplings).sum(axis=0) / max((child_lengths * couplings).sum(), 1e-30)
        weighted_votes = couplings[..., None] * trace.votes[index]
        total_vote_lengths = np.linalg.norm(weighted_votes, axis=-1).sum(axis=0).clip(1e-30)
        agreements = np.linalg.norm(weighted_votes.sum(axis=0), axis=-1) / total_vote_lengths
        order = np.argsort(-lengths, kind="stable")
        ranking = [
            {"name": names[parent], "length": lengths[parent], "rank": rank, "is_true": is_true[parent]}
            for rank, parent in enumerate(order, 1)
        ]
        summaries.append(
            {
                "number": step + 1,
                "top_classes": ranking[:2],
                "other_true_classes": [each for each in ranking[2:] if each["is_true"]][:_MAX_CLASSES],
                "rows": [
                    (names[parent], role, (lengths[parent], fractions[parent], agreements[parent]))
                    for parent, role in roles.items()
                ],
            }
        )
    return summaries


def _select_classes(lengths: np.ndarray, is_true: np.ndarray, is_predicted: np.ndarray) -> dict[int, str]:
    """Return the role of each class to show, by descending final length. The true classes are always included."""
    order = np.argsort(-lengths, kind="stable")
    is_runner_up = np.isin(np.arange(len(lengths)), order[~is_predicted[order]][:1])
    masks = {"predicted": is_predicted, "runner-up": is_runner_up, "true class": is_true}
    has_role = (is_true | is_predicted | is_runner_up)[order]
    ranks = np.sort(np.argsort(~has_role, kind="stable")[: max(_MAX_CLASSES, has_role.sum())])
    return {parent: ", ".join(role for role, mask in masks.items() if mask[parent]) for parent in order[ranks].tolist()}
