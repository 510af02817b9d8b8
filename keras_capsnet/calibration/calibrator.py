"""Collecting calibration examples, and tying the result to the weights that it was fitted for."""

import hashlib
import zlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self

import keras
import numpy as np

from keras_capsnet.schema import count_examples, list_inputs, take_examples
from keras_capsnet.support.errors import UserError

MAX_EXAMPLES = 10_000
_MAX_READ_EXAMPLES, _MAX_FEATURE_VALUES = 50_000, 2**25
_STORE_PREFIX = "calibration_"

type Arrays = dict[str, np.ndarray]


class Calibration(Protocol):
    """The result of a task's `calibrate`."""

    def to_arrays(self) -> Arrays: ...

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self: ...


class Calibrator:
    """Holds the calibration of one model, and withholds it once any weight has changed.

    Args:
        calibration_class: Restores a saved calibration.
    """

    def __init__(self, calibration_class: Any) -> None:
        self._calibration_class = calibration_class
        self._calibration: Any = None
        self._checksum = 0

    def get(self, model: keras.Model) -> Any:
        return self._calibration if self._calibration and self._checksum == _compute_checksum(model) else None

    def set(self, model: keras.Model, calibration: Calibration | None) -> None:
        self._calibration, self._checksum = calibration, _compute_checksum(model)

    def require(self, model: keras.Model) -> Any:
        if calibration := self.get(model):
            return calibration
        cause = "has been trained further since it was calibrated" if self._calibration else "is not calibrated"
        raise UserError(f"This model {cause}. Call model.calibrate(x, y) on examples that it was not trained on.")

    def save(self, model: keras.Model, store: Any) -> None:
        if calibration := self.get(model):
            for name, values in {**calibration.to_arrays(), "checksum": np.array([self._checksum])}.items():
                store[_STORE_PREFIX + name] = values

    def load(self, store: Any) -> None:
        keys = [key for key in list(store.keys()) if key.startswith(_STORE_PREFIX)]
        arrays = {key.removeprefix(_STORE_PREFIX): np.asarray(store[key]) for key in keys}
        self._checksum = int(arrays.pop("checksum", np.zeros(1))[0])
        self._calibration = self._calibration_class.from_arrays(arrays) if arrays else None


def _compute_checksum(model: keras.Model) -> int:
    """Include the input shapes, because the weights of an equivariant model also fit other image sizes."""
    shapes = [np.array([size or 0 for size in tensor.shape[1:]], "int64") for tensor in model.inputs]
    return sum(zlib.crc32(np.asarray(array).tobytes()) for array in (*shapes, *model.get_weights()))


def collect_examples(
    batches: Iterable[tuple[Any, Any]], compute_features: Callable[[Any, np.ndarray], Arrays], feature_size: int
) -> Arrays:
    """Return the features of a random sample of the examples, in random order and without duplicates.

    Args:
        batches: Validated inputs and labels.
        compute_features: Maps inputs and labels to arrays with the examples on the first axis.
        feature_size: The number of feature values of one example, which limits the sample size.
    """
    rng, max_count = np.random.default_rng(0), min(max(_MAX_FEATURE_VALUES // feature_size, 256), MAX_EXAMPLES)
    examples: dict[bytes, Arrays] = {}  # by the digest of the inputs, whose order is random
    read_count = 0
    for inputs, labels in batches:
        if labels is None:
            raise UserError("calibrate needs labels: pass `y`, or a dataset of (inputs, labels).")
        indices = rng.permutation(count_examples(inputs))[:max_count]
        features = compute_features(take_examples(inputs, indices), labels[indices])
        for position, index in enumerate(indices):
            content = b"".join(values[index].astype("float32").tobytes() for values in list_inputs(inputs))
            examples[hashlib.sha256(content).digest()] = {
                name: each[position].copy() for name, each in features.items()
            }
        if len(examples) > 2 * max_count:
            examples = dict(sorted(examples.items())[:max_count])
        if (read_count := read_count + count_examples(inputs)) >= _MAX_READ_EXAMPLES:
            break
    if not examples:
        raise UserError("There are no examples: the dataset is empty.")
    sample = [examples[digest] for digest in sorted(examples)[:max_count]]
    return {name: np.array([example[name] for example in sample]) for name in sample[0]}
