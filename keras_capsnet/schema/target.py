"""The schema of what a model predicts."""

import abc
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from keras_capsnet.ops.backend import Tensor
from keras_capsnet.support.errors import UserError


@dataclass(frozen=True)
class Target(abc.ABC):
    """Describes the labels of a dataset and the outputs of a model. Each task has its own subclasses.

    `model.target` and `data.target` are instances. A model accepts one in place of its number of classes or outputs.

    Attributes:
        names: The name of each class or output.
    """

    names: tuple[str, ...]

    task_name: ClassVar[str]
    names_argument: ClassVar[str]  # the model's argument for `names`, and their key in stored files
    supports_mixing: ClassVar[bool] = False  # whether an augmentation may blend the encoded labels of two examples

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def has_default_names(self) -> bool:
        """Whether each class or output is named by its index."""
        return self.names == tuple(map(str, range(self.size)))

    def rename(self, names: Sequence[Any]) -> Self:
        """Return a copy with other names."""
        strings = (names,) if isinstance(names, str) and self.size == 1 else tuple(map(str, names))
        if len(strings) != self.size or len(set(strings)) != self.size:
            raise UserError(f"{self.names_argument} must hold {self.size} different names; received {list(strings)}.")
        return dataclasses.replace(self, names=strings)

    def adapt(self, y: np.ndarray) -> Self:
        """Return a copy with whatever the canonical labels `y` of a training split determine."""
        return self

    def get_config(self) -> dict[str, Any]:
        return {self.names_argument: list(self.names)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(tuple(config[cls.names_argument]))

    @abc.abstractmethod
    def get_reader_options(self) -> dict[str, Any]:
        """Return the `ReaderOptions` under which another dataset gives labels for this target."""

    # Labels in any encoding that `fit` accepts

    @abc.abstractmethod
    def validate(self, y: np.ndarray) -> None:
        """Raise a `UserError` that names the first invalid label."""

    @abc.abstractmethod
    def encode(self, y: Tensor) -> Tensor:
        """Return the labels as a float32 tensor with the shape of the model's predictions."""

    @abc.abstractmethod
    def canonicalize(self, y: np.ndarray) -> np.ndarray:
        """Return the labels in the encoding in which a dataset stores them."""

    # Labels in the canonical encoding

    @abc.abstractmethod
    def compute_strata(self, y: np.ndarray) -> np.ndarray:
        """Return (N,) non-negative integers, of each of which a split takes the same fraction."""

    @abc.abstractmethod
    def require_learnable(self, y: np.ndarray, source_name: str) -> None:
        """Raise a `UserError` if no model can be trained on the labels `y`."""

    @abc.abstractmethod
    def convert_labels(self, y: np.ndarray, source_target: Any) -> np.ndarray:
        """Return the labels of a dataset with `source_target` as labels of this target, matched by name."""

    @abc.abstractmethod
    def format_labels(self, y: np.ndarray) -> list[str]:
        """Return a caption for each example."""

    @abc.abstractmethod
    def summarize(self, labels_by_split: dict[str, np.ndarray]) -> list[str]:
        """Return the lines of a table of the label distribution in each split."""
