"""Validation of the data passed to `fit`, `evaluate` and `predict`, in any form, before it reaches a weight."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_capsnet.preprocessing.array_validation import ArrayValidator, to_numpy
from keras_capsnet.schema import Target, count_examples, list_inputs, map_inputs
from keras_capsnet.support.errors import UserError

type Batch = tuple[Any, Any]  # an array or a dict of arrays, and the labels or None
type InputsListener = Callable[[Any], None]

_SAMPLE_EXAMPLES = 1024
_SAMPLE_VALUES = 2**24


def is_tf_dataset(data: Any) -> bool:
    return "tensorflow" in sys.modules and isinstance(data, sys.modules["tensorflow"].data.Dataset)


def require_finite_predictions(predictions: np.ndarray) -> np.ndarray:
    """Return `predictions` (N, ...), or raise a `UserError` if any is NaN or infinite."""
    if not (is_finite := np.isfinite(predictions).reshape(len(predictions), -1).all(axis=1)).all():
        raise UserError(
            f"The predictions for the input at index {is_finite.argmin()} are not finite. Either its values overflow "
            "the model's dtype, or the weights are NaN."
        )
    return predictions


def _ignore_inputs(inputs: Any) -> None:
    pass


def is_in_memory(data: Any) -> bool:
    return hasattr(data, "__array__") or isinstance(data, list | tuple | dict)


def iterate_stream(x: Any) -> Iterable[Any] | None:
    """Return the batches of `x`, or None if its type is unknown."""
    if isinstance(x, keras.utils.PyDataset):
        return map(x.__getitem__, itertools.islice(itertools.count(), x.num_batches))
    return x if isinstance(x, Iterator) or is_tf_dataset(x) or type(x).__name__ == "DataLoader" else None


class InputValidator(contextlib.AbstractContextManager):
    """Validates the data of one call. As a context manager, it re-raises errors that `tf.data` has wrapped."""

    def __init__(self, schema: Any, scaling: Any, target: Target) -> None:
        self._target = target
        self._validators = map_inputs(ArrayValidator, schema, scaling)
        self._error: UserError | None = None

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception) and self._error is not None:
            raise self._error from None

    def validate_inputs(self, x: Any, check_scale: bool = True, allow_flat: bool = True) -> Any:
        """Return `x` as finite arrays in the model's input shapes."""
        self._require_structure(x)
        if not isinstance(x, dict):
            return self._validators.validate(x, check_scale, allow_flat)
        arrays = {}
        for name, validator in self._validators.items():
            try:
                arrays[name] = validator.validate(x[name], check_scale, allow_flat)
            except UserError as error:
                raise UserError(f"In the input {name!r}: {error}") from None
        if len(set((counts := map_inputs(len, arrays)).values())) > 1:
            raise UserError(f"All inputs must have the same number of examples; received {counts}.")
        return arrays

    def _require_structure(self, x: Any) -> None:
        if not isinstance(self._validators, dict):
            if isinstance(x, dict):
                raise UserError(
                    f"Each batch must be (inputs, labels); received a dict of {list(x)}. Map it to such pairs."
                )
        elif not isinstance(x, dict) or x.keys() != self._validators.keys():
            received = list(x) if isinstance(x, dict) else f"a {type(x).__name__}"
            raise UserError(f"The inputs must be a dict with the keys {list(self._validators)}; received {received}.")

    def validate_labels(self, y: Any, example_count: int) -> np.ndarray:
        y = to_numpy(y)
        if y.shape[:1] != (example_count,):
            raise UserError(
                f"There are {example_count} inputs, but labels of shape {y.shape}. Give one label for each input."
            )
        self._target.validate(y)
        return y

    def validate_batch(self, x: Any, y: Any = None, check_scale: bool = True, allow_flat: bool = True) -> Batch:
        x = self.validate_inputs(x, check_scale, allow_flat)
        return x, None if y is None else self.validate_labels(y, count_examples(x))

    def _validate_element(self, element: Any, check_scale: bool) -> Batch:
        """Validate one element of a stream, which reaches Keras unchanged and so cannot be reshaped."""
        x, y, _ = keras.utils.unpack_x_y_sample_weight(element)
        return self.validate_batch(x, y, check_scale, allow_flat=False)

    def validate_data(self, x: Any, y: Any = None, on_inputs: InputsListener = _ignore_inputs) -> tuple[Any, Any]:
        """Validate arrays now, and a stream as it is read. A stream's scale is checked on its first batch.

        Args:
            x: Arrays, or a stream of batches.
            y: The labels of arrays.
            on_inputs: Receives each batch of inputs that has passed.
        """
        if is_in_memory(x):
            x, y = self.validate_batch(x, y)
            on_inputs(x)
        elif is_tf_dataset(x):
            x = self._wrap_tf_dataset(x, on_inputs)
        elif isinstance(x, keras.utils.PyDataset):  # which may be an endless iterator too, as `ImageDataGenerator`'s is
            self._validate_element(x[0], check_scale=True)
        elif isinstance(x, Iterator):
            x = self._wrap_iterator(x, on_inputs)
        return x, y

    def _wrap_iterator(self, elements: Iterable[Any], on_inputs: InputsListener) -> Generator[Any]:
        for index, element in enumerate(elements):
            with self._record_error():
                on_inputs(self._validate_element(element, check_scale=index == 0)[0])
            yield element

    def _wrap_tf_dataset(self, dataset: Any, on_inputs: InputsListener) -> Any:
        import tensorflow as tf

        if dataset.cardinality() == 0:
            raise UserError("There are no examples: the dataset is empty.")
        self._require_structure(keras.utils.unpack_x_y_sample_weight(dataset.element_spec)[0])
        batch_indices = itertools.count()

        def validate_arrays(structure: Any, *arrays: np.ndarray) -> bool:
            with self._record_error():
                element = tf.nest.pack_sequence_as(structure, arrays)
                on_inputs(self._validate_element(element, check_scale=next(batch_indices) == 0)[0])
            return True

        def validate_tensors(*element: Any) -> Any:
            callback = functools.partial(validate_arrays, tf.nest.map_structure(lambda _: 0, element[:2]))
            with tf.control_dependencies([tf.numpy_function(callback, tf.nest.flatten(element[:2]), tf.bool)]):
                return keras.utils.pack_x_y_sample_weight(*tf.nest.map_structure(tf.identity, element))

        return dataset.map(tf.autograph.experimental.do_not_convert(validate_tensors)).prefetch(1)

    @contextlib.contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self._error = error
            raise

    def iterate_batches(self, x: Any, y: Any) -> Iterator[Batch]:
        """Yield data of any form as validated arrays. Arrays are one batch."""
        if is_in_memory(x) or (elements := iterate_stream(x)) is None:
            yield self.validate_batch(x, y)
            return
        if y is not None:
            raise UserError("`y` must be None for a dataset, whose batches hold the labels.")
        for index, element in enumerate(elements):
            yield self._validate_element(element, check_scale=index == 0)

    def peek(self, x: Any, y: Any) -> tuple[Any, Batch | None]:
        """Return `x` unconsumed, and its first examples: all of an array, and None if its type is unknown."""
        if is_in_memory(x):
            return x, self.validate_batch(x, y)
        x, copy = itertools.tee(x) if isinstance(x, Iterator) and not isinstance(x, keras.utils.PyDataset) else (x, x)
        if (elements := iterate_stream(copy)) is None:
            return x, None
        batches, example_count, value_count = [], 0, 0
        for element in elements:
            batches.append(batch := self._validate_element(element, check_scale=False))
            example_count += count_examples(batch[0])
            value_count += sum(map(np.size, list_inputs(batch[0])))
            if example_count >= _SAMPLE_EXAMPLES or value_count >= _SAMPLE_VALUES:
                break
        if not batches:
            raise UserError("There are no examples: the dataset is empty.")
        inputs, labels = zip(*batches, strict=True)
        all_inputs = map_inputs(lambda *arrays: np.concatenate(arrays), *inputs)
        return x, self.validate_batch(all_inputs, None if labels[0] is None else np.concatenate(labels))
