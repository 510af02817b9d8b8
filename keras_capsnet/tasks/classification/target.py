"""The targets of classification, and their decision rules."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_capsnet import labels
from keras_capsnet.layers import OverlayDecoder, ReconstructionDecoder
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.schema import Target
from keras_capsnet.support import arguments
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_MAX_SUMMARIZED_CLASSES = 50


class ClassTarget(Target):
    """The classes. Labels are class indices (N,), or one-hot or multi-hot vectors. Scores are (N, num_classes)."""

    task_name, names_argument, supports_mixing = "classification", "class_names", True

    multi_label: ClassVar[bool]
    decoder_class: ClassVar[type[ReconstructionDecoder]]
    activation: ClassVar[str]  # maps logits to probabilities

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.names

    def find_class_indices(self, names: Sequence[str]) -> list[int | None]:
        """Return the index of each of `names`, or None for an unknown one.

        If all `names` are integers they are class indices, unless this target has integer names in another order.
        """
        indices = {name: index for index, name in enumerate(self.names)}
        has_integer_names = any(name.isdecimal() and name != str(index) for name, index in indices.items())
        if all(map(str.isdecimal, names)) and not has_integer_names:
            indices = {str(index): index for index in range(self.size)}
        return [indices.get(name) for name in names]

    def validate(self, y: np.ndarray) -> None:
        labels.validate_labels(y, self.size)

    def encode(self, y: Tensor) -> Tensor:
        return labels.to_multi_hot(y, self.size)

    def find_present(self, y: np.ndarray) -> np.ndarray:
        """Return a mask (N, num_classes) of the classes in the labels `y`."""
        return ops.convert_to_numpy(self.decide(self.encode(y)))

    def find_predicted(self, scores: np.ndarray) -> np.ndarray:
        """Return a mask (N, num_classes) of the predicted classes."""
        return ops.convert_to_numpy(self.decide(ops.convert_to_tensor(scores)))

    def find_correct(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a mask (N,) of the examples whose prediction matches the label in every class."""
        return (self.find_predicted(scores) == self.find_present(y)).all(axis=1)

    def count_pairs(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return how often each true class, a row, occurs with each predicted class, a column."""
        return (self.find_present(y).T.astype("float32") @ self.find_predicted(scores)).astype(int)

    def get_reader_options(self) -> dict[str, Any]:
        return {"multi_label": self.multi_label}

    def require_learnable(self, y: np.ndarray, source_name: str) -> None:
        if self.size < 2:
            raise UserError(f"{source_name} has only the class {self.names[0]!r}. A classifier needs two or more.")
        if missing := [repr(name) for name, count in zip(self.names, self.count_classes(y), strict=True) if not count]:
            raise UserError(
                f"{source_name} has no training examples of {format_list(missing)}. Add some, or drop the class."
            )

    def convert_labels(self, y: np.ndarray, source_target: ClassTarget) -> np.ndarray:
        indices, used = self.find_class_indices(source_target.names), np.flatnonzero(source_target.count_classes(y))
        if unknown := [repr(source_target.names[index]) for index in used if indices[index] is None]:
            raise UserError(
                f"The data has the classes {format_list(unknown)}, which are not among the model's classes "
                f"{format_list(list(map(repr, self.names)))}. Rename them, or build the model with class_names."
            )
        vectors = np.zeros((len(y), self.size), "float32")
        vectors[:, np.array([indices[index] for index in used], int)] = source_target.find_present(y)[:, used]
        self.validate(vectors)
        return self.canonicalize(vectors)

    def format_labels(self, y: np.ndarray) -> list[str]:
        return [", ".join(np.array(self.names)[is_present]) for is_present in self.find_present(y)]

    def summarize(self, labels_by_split: dict[str, np.ndarray]) -> list[str]:
        counts, names = list(map(self.count_classes, labels_by_split.values())), self.names[:_MAX_SUMMARIZED_CLASSES]
        width = max(map(len, ("Class", *names)))
        lines = [f"{'Class':{width}}" + "".join(f"{split:>12}" for split in labels_by_split)]
        for index, name in enumerate(names):
            lines.append(f"{name:{width}}" + "".join(f"{int(each[index]):12,}" for each in counts))
        return lines + [f"and {self.size - len(names):,} more classes"] * (self.size > len(names))

    @abc.abstractmethod
    def count_classes(self, y: np.ndarray) -> np.ndarray:
        """Return the number of examples of each class among canonical labels."""

    @abc.abstractmethod
    def decide(self, scores: Tensor) -> Tensor:
        """Return a mask (batch, num_classes) of the predicted classes."""

    @abc.abstractmethod
    def select_for_prediction(self, values: Tensor, scores: Tensor) -> Tensor:
        """Return the entries of `values` (batch, num_classes) that are served with a prediction: one, or all."""

    @abc.abstractmethod
    def compute_confidence(self, logits: Tensor) -> Tensor:
        """Return (batch,): the log-odds of the prediction's least certain decision."""


# The registered names are keys of stored files.
@keras.saving.register_keras_serializable("keras_capsnet", "OneClass")
class SingleLabelTarget(ClassTarget):
    """Each example has one class, and the prediction is the class with the highest score."""

    multi_label, decoder_class, activation = False, ReconstructionDecoder, "softmax"

    def __str__(self) -> str:
        return f"one of {self.size:,} classes for each example"

    def validate(self, y: np.ndarray) -> None:
        super().validate(y)
        if not labels.are_class_indices(y.shape, self.size):
            totals = y.sum(axis=1, dtype="float64")
            if (invalid := np.flatnonzero((abs(totals - 1) > 0.01) & (y != labels.NO_CLASS).any(axis=1))).size:
                raise UserError(
                    f"Label row {invalid[0]} marks {totals[invalid[0]]:g} classes, where a one-hot row marks 1. "
                    "Correct it, or build the model with multi_label=True."
                )

    def canonicalize(self, y: np.ndarray) -> np.ndarray:
        return (y.ravel() if labels.are_class_indices(y.shape, self.size) else y.argmax(axis=1)).astype("int32")

    def count_classes(self, y: np.ndarray) -> np.ndarray:
        return np.bincount(y, minlength=self.size)

    def compute_strata(self, y: np.ndarray) -> np.ndarray:
        return y

    def decide(self, scores: Tensor) -> Tensor:
        return labels.select_top_class(scores)

    def select_for_prediction(self, values: Tensor, scores: Tensor) -> Tensor:
        return ops.sum(values * ops.cast(self.decide(scores), values.dtype), axis=1)

    def compute_confidence(self, logits: Tensor) -> Tensor:
        return ops.max(logits, axis=1)


@keras.saving.register_keras_serializable("keras_capsnet", "SeveralClasses")
class MultiLabelTarget(ClassTarget):
    """An example has any number of classes, and the prediction is every class with a score above 0.5."""

    multi_label, decoder_class, activation = True, OverlayDecoder, "sigmoid"

    def __str__(self) -> str:
        return f"any number of {self.size:,} classes for each example"

    def canonicalize(self, y: np.ndarray) -> np.ndarray:
        return ops.convert_to_numpy(self.encode(y))

    def count_classes(self, y: np.ndarray) -> np.ndarray:
        return y.sum(axis=0)

    def compute_strata(self, y: np.ndarray) -> np.ndarray:
        """Return each example's rarest class."""
        return (y / np.maximum(self.count_classes(y), 1)).argmax(axis=1)

    def decide(self, scores: Tensor) -> Tensor:
        return labels.select_above_threshold(scores)

    def select_for_prediction(self, values: Tensor, scores: Tensor) -> Tensor:
        return values

    def compute_confidence(self, logits: Tensor) -> Tensor:
        return ops.min(ops.abs(logits), axis=1)


def create_target(
    num_classes: int | Target, class_names: Sequence[Any] | None = None, multi_label: bool = False
) -> ClassTarget:
    """Create the target from a classifier's arguments."""
    if isinstance(num_classes, ClassTarget):
        target = num_classes
    elif isinstance(num_classes, Target):
        raise UserError(f"A classifier needs classes; received a {num_classes.task_name} target.")
    else:
        target = SingleLabelTarget(
            tuple(map(str, range(arguments.validate_integer("num_classes", num_classes, min_value=2))))
        )
    if multi_label and not target.multi_label:
        target = MultiLabelTarget(target.names)
    return target if class_names is None else target.rename(class_names)
