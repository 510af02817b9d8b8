"""Stratified group k-fold assignment."""

import warnings

import numpy as np
import sklearn.model_selection


def assign_folds(strata: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return the fold index of each example, by stratified group k-fold."""
    group_names, groups = np.unique(groups, return_inverse=True)
    shuffled_groups = np.random.default_rng(seed).permutation(len(group_names))[groups]
    fold_indices = np.zeros(len(groups), int)
    strata = strata if np.bincount(strata).max() >= fold_count else np.zeros_like(strata)
    with warnings.catch_warnings(action="ignore"):  # about strata that have fewer examples than there are folds
        splitter = sklearn.model_selection.StratifiedGroupKFold(fold_count)
        for fold_index, (_, rows) in enumerate(splitter.split(strata, strata, shuffled_groups)):
            fold_indices[rows] = fold_index
    return fold_indices
