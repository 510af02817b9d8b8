"""Group keys, and the clusters of examples that no split may divide: group members and exact duplicates."""

import os
import re
from pathlib import Path

import numpy as np

from keras_capsnet.data.raw_dataset import RawSplit
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_ROBOFLOW_NAME = re.compile(r"([^/\\]+)\.rf\.[^/\\.]+\.\w+$")  # <source>_jpg.rf.<hash>.jpg


def get_relative_paths(paths: np.ndarray | None, root: Path) -> np.ndarray:
    """Return POSIX paths relative to `root`, so that a group pattern cannot match its parent directories."""
    prefix = "" if root == Path() else f"{root}{os.sep}"
    return np.array(
        [path.removeprefix(prefix).replace(os.sep, "/") for path in (() if paths is None else paths)], object
    )


def match_groups(pattern: str, identifiers: dict[str, np.ndarray], source: object) -> tuple[np.ndarray, str]:
    """Return the group keys (N, 1) that the regular expression `pattern` extracts, and their source's description.

    Args:
        pattern: The value of the `group` option. Its first match in an identifier is the group key.
        identifiers: String arrays (N,) by description. The first one in which every string matches is used.
        source: The name of the source, for error messages.
    """
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise UserError(
            f"The group {pattern!r} is neither a column of {source} nor a valid regular expression: {error}."
        ) from None
    mismatches = []
    for description, strings in identifiers.items():
        matches = [search(string) for string in strings]
        if all(matches):
            keys = np.array([[match[0]] for match in matches if match])
            return keys, description
        if any(matches):
            mismatches.append(f"{str(strings[matches.index(None)])!r}, in {description}")
    problem = (
        f"it does not match {mismatches[0]}"
        if mismatches
        else f"it matches nothing in {format_list(list(identifiers)) or 'the source'}"
    )
    raise UserError(f"The group {pattern!r} is not a column of {source}, and as a regular expression {problem}.")


def find_augmentation_groups(files: RawSplit, notes: dict[str, str]) -> np.ndarray | None:
    """Return group keys (N, 1) that are equal for the augmented versions of one photo, as Roboflow names them.

    Different photos often have one name, such as `1.jpg`, in different classes. So a key includes the labels.
    """
    matches = [_ROBOFLOW_NAME.search(name) if ".rf." in name else None for name in np.asarray(files.names)]
    if files.labels is None or not any(matches):
        return None
    notes["Groups"] = "the names of the photos that Roboflow augmented"
    return np.array(
        [[f"{match[1]} {label}" if match else ""] for match, label in zip(matches, files.labels.tolist(), strict=True)]
    )


def compute_cluster_ids(*key_arrays: np.ndarray) -> np.ndarray:
    """Label the connected components of the graph in which an equal, non-empty key links two examples."""
    neighbors = [_find_first_occurrences(keys) for keys in key_arrays]
    if len(neighbors) == 1:
        return neighbors[0]
    import scipy.sparse.csgraph

    count = len(neighbors[0])
    edges = np.tile(np.arange(count), len(neighbors)), np.concatenate(neighbors)
    adjacency = scipy.sparse.coo_array((np.ones(count * len(neighbors), bool), edges), (count, count))
    return scipy.sparse.csgraph.connected_components(adjacency, directed=False)[1]


def _find_first_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return the index of the first occurrence of each key. An empty string maps to its own index."""
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    indices = first_indices[inverse]
    return np.where(keys == "", np.arange(len(keys)), indices) if keys.dtype.kind == "U" else indices
