"""Conversion of raw labels to a `Target` and to class indices or multi-hot vectors."""

import re
import unicodedata
from typing import Any

import numpy as np

from keras_capsnet.schema import Target
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.classification.target import MultiLabelTarget, SingleLabelTarget

MAX_CLASSES = 25_000
_MAX_FRACTIONAL_CLASSES = 12
_REGRESSION_HINT = 'To predict numbers, set task="regression" (--task regression).'
_LABEL_SEPARATOR_PATTERN = r"\s*[;,|]\s*"
_LITERAL_LABELS_HINT = "If each distinct label is a class, set literal_labels (--literal-labels)."


def encode_labels(
    labels: np.ndarray, class_names: list[str] | None, options: Any, source: object
) -> tuple[Target, np.ndarray]:
    """Return the target, and `labels` in its canonical encoding.

    Args:
        labels: Class names or indices (N,), or one-hot or multi-hot labels (N, classes).
        class_names: The names of the class indices or label columns, if the source has them.
        options: Supplies `multi_label` and `literal_labels`.
        source: The name of the source, for error messages.
    """
    if labels.dtype.kind == "U" and options.multi_label:
        class_names, labels = _encode_multi_hot(labels, options.literal_labels)
    elif labels.ndim == 1 and (class_names is None or labels.dtype.kind == "U"):
        class_names, labels = _encode_class_indices(labels, options.literal_labels, source)
    elif labels.ndim == 2 and _is_continuous(labels, options.multi_label):
        raise UserError(
            f"The labels of {source} are neither one-hot nor multi-hot: they run from {labels.min():g} to "
            f"{labels.max():g}. {_REGRESSION_HINT}"
        )
    class_names = class_names or list(map(str, range(labels.shape[1])))
    _require_distinct_names(class_names, source)
    is_multi_label = options.multi_label or (labels.ndim == 2 and (labels.sum(axis=1) != 1).any())
    target = (MultiLabelTarget if is_multi_label else SingleLabelTarget)(tuple(class_names))
    if target.size > 1:
        target.validate(labels)
    return target, target.canonicalize(labels)


def _is_continuous(labels: np.ndarray, multi_label: bool) -> bool:
    """Return whether label vectors are neither binary, nor distributions, nor declared as soft multi-hot labels."""
    if labels.min() < 0 or labels.max() > 1:
        return True
    is_distribution = np.allclose(labels.sum(axis=1), 1, atol=0.01)
    return not (multi_label or is_distribution) and len(np.unique(labels)) > _MAX_FRACTIONAL_CLASSES


def _encode_multi_hot(cells: np.ndarray, literal: bool) -> tuple[list[str], np.ndarray]:
    """Return class names and multi-hot labels. Spaces also delimit labels if few words occur in many combinations."""
    unique_cells, inverse = np.unique(cells, return_inverse=True)
    label_lists = [re.split(_LABEL_SEPARATOR_PATTERN, cell) for cell in unique_cells.tolist()]
    if not literal and max(map(len, label_lists)) == 1:
        word_lists = [cell.split() for cell in unique_cells.tolist()]
        vocabulary = {word for words in word_lists for word in words}
        if np.count_nonzero(unique_cells) > len(vocabulary) or _has_compound_label(word_lists):
            label_lists = word_lists
    class_names = sorted({label for labels in label_lists for label in labels} - {""})
    class_indices = {name: index for index, name in enumerate(class_names)}
    multi_hot = np.zeros((len(label_lists), len(class_names)), "float32")
    for row, labels in zip(multi_hot, label_lists, strict=True):
        row[[class_indices[label] for label in labels if label]] = 1
    return class_names, multi_hot[inverse]


def _has_compound_label(word_lists: list[list[str]]) -> bool:
    """Return whether some label consists of several words that each also occur alone."""
    single_words = {words[0] for words in word_lists if len(words) == 1}
    return any(len(words) > 1 and single_words.issuperset(words) for words in word_lists)


def _encode_class_indices(labels: np.ndarray, literal: bool, source: object) -> tuple[list[str], np.ndarray]:
    """Return the sorted class names (numerically if all are integers) and the class index of each label."""
    unique_labels, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(unique_labels) > MAX_CLASSES or (labels.dtype.kind == "f" and (unique_labels % 1).any()):
        raise UserError(
            f"The labels of {source} are not classes: {format_list(unique_labels.tolist())}. {_REGRESSION_HINT} "
            f"Classes are integers or names, with at most {MAX_CLASSES:,} distinct values."
        )
    # Spreadsheets and float arrays write 1 as "1.0", and macOS stores accents as combining characters.
    normalized = [
        re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", str(label)).strip()) for label in unique_labels
    ]
    class_names = sorted(set(normalized))
    if not literal:
        _require_categorical(class_names, counts, source)
    if all(re.fullmatch(r"-?[0-9]{1,99}", name) for name in class_names):
        class_names.sort(key=int)
    class_indices = {name: index for index, name in enumerate(class_names)}
    return class_names, np.array([class_indices[name] for name in normalized])[inverse]


def _require_categorical(class_names: list[str], counts: np.ndarray, source: object) -> None:
    """Reject labels that look like a regression target, like identifiers, or like lists of labels."""
    is_numeric = all(re.fullmatch(r"[+-]?[\d.,]+([eE][+-]?\d+)?", name) for name in class_names)
    has_fractions = is_numeric and not all(name.lstrip("+-").isdecimal() for name in class_names)
    has_many_singletons = np.mean(counts == 1) > (0.25 if is_numeric else 0.9)
    integers = sorted(map(int, class_names)) if is_numeric and not has_fractions and len(class_names) > 30 else None
    is_quantity = integers and (integers[0] not in (0, 1) or integers[-1] > 1.2 * len(integers))  # such as ages
    if len(class_names) > _MAX_FRACTIONAL_CLASSES and (has_many_singletons or has_fractions or is_quantity):
        raise UserError(
            f"The target of {source} has {len(class_names):,} different values in {counts.sum():,} examples, so it "
            f"looks like a measurement or an identifier. {_REGRESSION_HINT} {_LITERAL_LABELS_HINT}"
        )
    label_lists = {name: re.split(_LABEL_SEPARATOR_PATTERN, name) for name in class_names}
    single_labels = {labels[0] for labels in label_lists.values() if len(labels) == 1}
    ambiguous = [name for name, labels in label_lists.items() if single_labels.intersection(labels[1:])]
    if ambiguous and not is_numeric:
        raise UserError(
            f"In {source}, the label {ambiguous[0]!r} could be several labels or one class. For several, set "
            f"multi_label (--multi-label). {_LITERAL_LABELS_HINT}"
        )


def _require_distinct_names(class_names: list[str], source: object) -> None:
    """Reject class names that differ only in case, Unicode form or a trailing period."""
    names_by_key: dict[str, str] = {}
    is_alphabet = sum(len(name) == 1 for name in class_names) > 26  # then "a" and "A" are two classes
    for name in class_names:
        key = name if is_alphabet else unicodedata.normalize("NFKC", name).casefold().rstrip(".") or name
        if names_by_key.setdefault(key, name) != name:
            raise UserError(
                f"In {source}, the labels {names_by_key[key]!r} and {name!r} could be one class or two. "
                "Use one spelling, or clearly different names."
            )
