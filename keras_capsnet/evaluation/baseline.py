"""The base class of the linear model that a comparison fits beside the networks."""

import abc
import math
from typing import Any, ClassVar

import numpy as np
from sklearn.preprocessing import StandardScaler

from keras_capsnet.data import Data, Examples, batching
from keras_capsnet.evaluation.folds import assign_folds
from keras_capsnet.preprocessing.preprocessor import encode_table
from keras_capsnet.schema import InputSchema, list_inputs, map_inputs
from keras_capsnet.support import memory

_MAX_POSITIONS = 1024
_INNER_FOLD_COUNT, _MAX_INNER_EXAMPLES = 3, 2000


class Baseline(abc.ABC):
    """A linear model on standardized features, with one hyperparameter that an inner cross-validation selects.

    Args:
        target: What it predicts.
        balanced: The recipe's setting.
    """

    title: ClassVar[str]  # its name in a sentence
    candidates: ClassVar[tuple[Any, ...]]  # the values of the hyperparameter
    default: ClassVar[Any]  # its value if there are too few groups to select one

    def __init__(self, target: Any, balanced: bool) -> None:
        self.target, self.balanced = target, balanced

    @abc.abstractmethod
    def fit_predict(self, x: np.ndarray, y: np.ndarray, x_test: np.ndarray, hyperparameter: float) -> np.ndarray: ...

    @abc.abstractmethod
    def compute_error(self, predictions: np.ndarray, y: np.ndarray) -> float:
        """Return the sum over the examples of the error that the hyperparameter minimizes."""

    @abc.abstractmethod
    def to_outputs(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        """Return the predictions as `Results.get_comparable_outputs` names them."""

    @abc.abstractmethod
    def count_params(self, feature_count: int) -> int: ...

    def evaluate(
        self, data: Data, groups: np.ndarray, global_pooling: bool, seed: int
    ) -> tuple[dict[str, np.ndarray], int]:
        """Fit on the training split, and return the outputs for the test split and the parameter count.

        Args:
            data: The splits of one fold.
            groups: The group index of each training example, for the inner cross-validation.
            global_pooling: Whether to average the inputs over their spatial axes, as for backbone features.
            seed: Seed of the inner cross-validation.
        """
        y = data.examples["train"].labels
        x, x_test = (_extract_features(data.examples[split], data.reads, global_pooling) for split in ("train", "test"))
        rows = np.random.default_rng(seed).permutation(len(x))[:_MAX_INNER_EXAMPLES]
        hyperparameter = self._select_hyperparameter(x[rows], y[rows], groups[rows], seed)
        return self.to_outputs(self._scale_and_predict(x, y, x_test, hyperparameter)), self.count_params(x.shape[1])

    def _scale_and_predict(self, x: np.ndarray, y: np.ndarray, x_test: np.ndarray, hyperparameter: float) -> np.ndarray:
        scaler = StandardScaler().fit(x)
        return self.fit_predict(scaler.transform(x), y, scaler.transform(x_test), hyperparameter)

    def _select_hyperparameter(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray, seed: int) -> float:
        if len(np.unique(groups)) < _INNER_FOLD_COUNT:
            return self.default
        fold_indices = assign_folds(self.target.compute_strata(y), groups, _INNER_FOLD_COUNT, seed)

        def compute_total_error(hyperparameter: float) -> float:
            return sum(
                self.compute_error(self._scale_and_predict(x[~mask], y[~mask], x[mask], hyperparameter), y[mask])
                for mask in np.equal.outer(np.unique(fold_indices), fold_indices)
            )

        return min(self.candidates, key=compute_total_error)


def _extract_features(examples: Examples, schema: Any, global_pooling: bool) -> np.ndarray:
    """Flatten the inputs after downsampling spatial axes. A signal also gets its shift-invariant magnitude spectrum."""

    def extract_arrays(input_schema: InputSchema, batch: np.ndarray) -> list[np.ndarray]:
        if input_schema.impute:
            return [encode_table(input_schema, batch)]
        spectra = [np.abs(np.fft.rfft(batch, axis=1))] if batch.ndim == 3 and not global_pooling else []
        arrays = [_downsample_grid(array, 1 if global_pooling else _MAX_POSITIONS) for array in (batch, *spectra)]
        return [array.reshape(len(batch), -1) for array in arrays]

    batch_size, blocks = batching.choose_batch_size(examples.input_shape), list[np.ndarray]()
    for start in range(0, len(examples), batch_size):
        by_input = map_inputs(extract_arrays, schema, examples.read(slice(start, start + batch_size)))
        blocks.append(
            np.concatenate([array for each in list_inputs(by_input) for array in each], axis=1, dtype="float32")
        )
        memory.require_capacity(
            4 * blocks[0][0].nbytes * len(examples), "The baseline", 'Remove "baseline" from models.'
        )
    return np.concatenate(blocks)


def _downsample_grid(batch: np.ndarray, max_positions: int) -> np.ndarray:
    while math.prod(grid := batch.shape[1:-1]) > max_positions:
        axis = 1 + int(np.argmax(grid))
        starts = np.arange(0, max(grid), 2 if max_positions > 1 else max(grid))
        batch = np.add.reduceat(batch, starts, axis)  # sum pooling equals average pooling after standardization
    return batch
