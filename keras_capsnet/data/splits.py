"""Stratified, group-aware sampling of validation and test splits from the training examples of a source."""

import base64

import numpy as np

from keras_capsnet.data.raw_dataset import RawSplit
from keras_capsnet.data.sources import Source
from keras_capsnet.schema import Target
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

HoldoutMasks = dict[str, np.ndarray]  # for each held-out split, a boolean mask over the source's training split

DEFAULT_VALIDATION_FRACTION, DEFAULT_TEST_FRACTION = 0.1, 0.15
_MAX_HOLDOUT_SIZES = {"validation": 5_000, "test": 10_000}
_MIXED_STRATUM = -1  # for clusters that contain several classes


def require_used_fractions(source: Source, validation_fraction: float, test_fraction: float | None) -> None:
    """Raise a `UserError` if a fraction other than 0 or the default is requested for a split that the source has."""
    for split, fraction, default in (
        ("validation", validation_fraction, DEFAULT_VALIDATION_FRACTION),
        ("test", test_fraction, DEFAULT_TEST_FRACTION),
    ):
        if split in source.splits and fraction not in (None, 0, default):
            raise UserError(
                f"{split}_share={fraction} has no effect: {source.name} has its own {split} split. Remove it."
            )


def sample_missing_splits(
    source: Source, cluster_ids: np.ndarray, validation_fraction: float, test_fraction: float, seed: int
) -> HoldoutMasks:
    """Return the masks of the validation and test splits that `source` does not predefine."""
    fractions = {"validation": validation_fraction, "test": test_fraction}
    fractions = {
        split: arguments.validate_number(f"{split}_share", value, max_value=0.9) for split, value in fractions.items()
    }
    missing_fractions = {split: value for split, value in fractions.items() if split not in source.splits}
    return sample_holdout(source.get_labels("train"), source.target, cluster_ids, missing_fractions, seed)


def sample_holdout(
    labels: np.ndarray, target: Target, cluster_ids: np.ndarray, fractions: dict[str, float], seed: int
) -> HoldoutMasks:
    """Hold out about `fractions` of each class. No cluster is divided, and each class keeps a training example.

    `migrations` recomputes stored runs' splits with all-distinct `cluster_ids`, so that result must not change.
    """
    rng, held_out = np.random.default_rng(arguments.validate_integer("seed", seed, min_value=0)), {}
    remaining = np.arange(len(labels))
    for split in ("test", "validation"):
        if fraction := fractions.get(split):
            fraction = min(fraction, _MAX_HOLDOUT_SIZES[split] / len(remaining))
            strata = target.compute_strata(labels[remaining])
            is_selected = _select_clusters(strata, cluster_ids[remaining], fraction, rng.random(len(remaining)))
            if is_selected.any():
                held_out[split] = np.isin(np.arange(len(labels)), remaining[is_selected])
                remaining = remaining[~is_selected]
    return held_out


def _select_clusters(strata: np.ndarray, cluster_ids: np.ndarray, fraction: float, sort_keys: np.ndarray) -> np.ndarray:
    """Return a mask over the examples that selects whole clusters, about `fraction` of each stratum."""
    _, first_indices, clusters, sizes = np.unique(
        cluster_ids, return_index=True, return_inverse=True, return_counts=True
    )
    cluster_strata = strata[first_indices]
    cluster_strata[clusters[strata != cluster_strata[clusters]]] = _MIXED_STRATUM
    order, is_selected = np.lexsort((sort_keys[first_indices], cluster_strata)), np.zeros(len(first_indices), bool)
    for members in np.split(order, np.flatnonzero(np.diff(cluster_strata[order])) + 1):
        requested_size = round(fraction * sizes[members].sum())
        candidates = members[np.argsort(sizes[members] > max(2 * requested_size, 1), kind="stable")]  # oversized last
        count = int(np.abs(np.cumsum(sizes[candidates]) - requested_size).argmin()) + 1
        is_mixed = cluster_strata[members[0]] < 0 and (cluster_strata >= 0).any()
        if not (is_mixed and 2 * requested_size < sizes[candidates[0]]):  # a few mixed clusters stay in training
            is_selected[candidates[: min(count, len(members) - 1)]] = True
    for stratum in np.setdiff1d(strata, strata[~is_selected[clusters]]):  # classes left without a training example
        is_selected[clusters[np.argmax(strata == stratum)]] = False
    return is_selected[clusters]


def get_train_mask(held_out: HoldoutMasks, example_count: int) -> np.ndarray:
    """Return the boolean mask (example_count,) of the examples that are not held out."""
    return ~np.any([np.zeros(example_count, bool), *held_out.values()], axis=0)


def apply_holdout(source: Source, held_out: HoldoutMasks) -> dict[str, RawSplit]:
    """Return the splits of `source`, with the held-out examples moved from "train" to their own splits."""
    if not held_out:
        return source.splits
    train = source.splits["train"]
    masks = {"train": get_train_mask(held_out, train.size), **held_out}
    return {**source.splits, **{split: train.take(mask) for split, mask in masks.items()}}


def encode_masks(held_out: HoldoutMasks) -> dict[str, str]:
    """Serialize each mask as Base64, with one bit per example."""
    return {split: base64.b64encode(np.packbits(mask).tobytes()).decode() for split, mask in held_out.items()}


def decode_masks(encoded_masks: dict[str, str], example_count: int) -> HoldoutMasks:
    """Invert `encode_masks`."""
    packed = {split: np.frombuffer(base64.b64decode(text), "uint8") for split, text in encoded_masks.items()}
    return {split: np.unpackbits(bits, count=example_count).astype(bool) for split, bits in packed.items()}
