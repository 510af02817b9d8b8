"""Traces and diagnostics of the routing into the class capsules."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.special
from keras import ops

from keras_capsnet.explain.adapter import ModelAdapter, adapt_model
from keras_capsnet.support import memory

_MIN_ACTIVE_LENGTH = 0.01  # a capsule that never reaches this length is dead
_MAX_BATCH_VOTE_VALUES = 2**24


class Trace(NamedTuple):
    """The intermediate values of routing for N inputs.

    Attributes:
        children: Shape (N, num_children, child_dim). A masked child is zero.
        votes: Shape (N, num_children, num_classes, capsule_dim).
        couplings: Shape (iterations, N, num_children, num_classes).
        parents: The class capsules, of shape (iterations, N, num_classes, capsule_dim).
    """

    children: np.ndarray
    votes: np.ndarray
    couplings: np.ndarray
    parents: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        """The parents' lengths, of shape (iterations, N, num_classes). The last iteration's are the class scores."""
        return np.linalg.norm(self.parents, axis=-1)


class Health(NamedTuple):
    """Routing diagnostics over a set of inputs.

    Attributes:
        entropy: The mean normalized entropy of a child's couplings, of shape (iterations,): 0 if it is coupled to one
            parent, and 1 if the couplings are uniform.
        variation: The mean total variation distance between a child's couplings and their mean over the inputs, of
            shape (num_children,), in [0, 1].
        longest_children: Each child's maximum length, of shape (num_children,).
        dead_children: The fraction of children whose length never reaches 0.01.
        dead_classes: The same fraction of the class capsules.
        changed_by_uniform: The fraction of predictions that change under uniform couplings. It is NaN for a
            `CapsRegressor`, whose parent capsules are not classes.
    """

    entropy: np.ndarray
    variation: np.ndarray
    longest_children: np.ndarray
    dead_children: float
    dead_classes: float
    changed_by_uniform: float


def routing_trace(model: keras.Model, x: Any) -> Trace:
    """Compute the votes for the class capsules, and the couplings and parents after each routing iteration.

    Args:
        model: A model whose class capsules come from `RoutedCapsules` or `TurningCapsules`, or a `CapsRegressor`.
        x: A batch of inputs, of shape (N, *input_shape).

    Returns:
        A `Trace`.

    Raises:
        ValueError: If the model has no such layer, `x` is invalid, or the votes would not fit in memory.

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", 2017.
    """
    adapter = adapt_model(model, x, requires_classes=False)
    layer, x = adapter.require_routing_layer(), adapter.validate_inputs(x)
    byte_count = 3 * 4 * len(x) * _count_vote_values(adapter, x)  # three float32 copies
    memory.require_capacity(byte_count, f"The votes of {len(x)} inputs", "Pass fewer inputs in x.")
    return _compute_trace(layer, adapter.compute_children(x))


def routing_health(model: keras.Model, x: Any) -> Health:
    """Compute diagnostics that show whether routing affects the predictions.

    Args:
        model: A model whose class capsules come from `RoutedCapsules` or `TurningCapsules`, or a `CapsRegressor`.
        x: A batch of inputs, of shape (N, *input_shape). A few hundred are sufficient.

    Returns:
        A `Health`.

    Raises:
        ValueError: If the model has no such layer, or `x` is invalid.
    """
    adapter = adapt_model(model, x, requires_classes=False)
    layer, x = adapter.require_routing_layer(), adapter.validate_inputs(x)
    batch_size = max(_MAX_BATCH_VOTE_VALUES // _count_vote_values(adapter, x), 1)
    entropies, final_couplings, child_lengths, class_lengths, is_changed = [], [], [], [], []
    for start in range(0, len(x), batch_size):
        trace = _compute_trace(layer, adapter.compute_children(x[start : start + batch_size]))
        couplings = np.maximum(trace.couplings, 1e-12)  # the prior of attention routing can make a coupling negative
        couplings /= couplings.sum(axis=-1, keepdims=True)
        entropies.append(scipy.special.entr(couplings).sum(axis=-1).mean(axis=-1) / math.log(adapter.num_classes))
        final_couplings.append(couplings[-1])
        child_lengths.append(np.linalg.norm(trace.children, axis=-1))
        class_lengths.append(trace.lengths[-1])
        is_changed.append(_predict_with_uniform_couplings(trace) != trace.lengths[-1].argmax(axis=-1))
    couplings, max_child_lengths = np.concatenate(final_couplings), np.concatenate(child_lengths).max(axis=0)
    return Health(
        entropy=np.concatenate(entropies, axis=1).mean(axis=1),
        variation=np.abs(couplings - couplings.mean(axis=0)).sum(axis=-1).mean(axis=0) / 2,
        longest_children=max_child_lengths,
        dead_children=float(np.mean(max_child_lengths < _MIN_ACTIVE_LENGTH)),
        dead_classes=float(np.mean(np.concatenate(class_lengths).max(axis=0) < _MIN_ACTIVE_LENGTH)),
        changed_by_uniform=float(np.concatenate(is_changed).mean()) if adapter.has_classes else math.nan,
    )


def _count_vote_values(adapter: ModelAdapter, x: np.ndarray) -> int:
    """Return the size of one input's votes. With `shared_weights=True` the number of children depends on `x`."""
    layer = adapter.require_routing_layer()
    child_count = layer.num_children or math.prod(adapter.compute_children(x[:1]).shape[1:-1])
    return child_count * adapter.num_classes * layer.capsule_dim


def _compute_trace(layer: Any, children: np.ndarray) -> Trace:
    parents, couplings = (
        np.array(list(map(ops.convert_to_numpy, tensors))) for tensors in zip(*layer.trace(children), strict=True)
    )
    votes = ops.convert_to_numpy(layer.votes(children))
    return Trace(children.reshape(*votes.shape[:2], -1), votes, couplings, parents)


def _predict_with_uniform_couplings(trace: Trace) -> np.ndarray:
    """Return the predicted class indices under uniform couplings, with which every iterative algorithm starts."""
    starts_uniform = np.ptp(trace.couplings[0]) == 0
    return (trace.lengths[0] if starts_uniform else np.linalg.norm(trace.votes.sum(axis=1), axis=-1)).argmax(axis=-1)
