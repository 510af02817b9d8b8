"""Numerical verification of every output of an export against its Keras model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_capsnet.export import inference
from keras_capsnet.export.raw_inputs import RawInputs
from keras_capsnet.schema import count_examples, get_primary_schema, list_inputs, map_inputs, take_examples
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task

type Outputs = dict[str, Any]
type InferenceFunction = Callable[[Any], Outputs]

_RANDOM_INPUT_COUNT = 17
_TOLERANCE, _MIXED_PRECISION_TOLERANCE = 1e-3, 5e-2  # relative to an output's largest magnitude
_MIN_MAGNITUDES = {"familiarity": 1.0, "angle_confidence": 1.0}  # they amplify rounding errors however small they are
_PERTURBATION, _PERTURBATION_COUNT = 1e-4, 24  # about the rounding error of the fast convolution


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 products in full precision on a GPU, so that the tolerance is that of a CPU."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


class Verifier:
    """Compares exports with one model, on inputs for which each of its outputs varies.

    Attributes:
        reference: The model in float32 if it is a `Task`, and otherwise the model itself.
        raw_inputs: Converts the model's inputs to those of an export.
        inputs: Random inputs, preceded by the model's own verification inputs.
    """

    def __init__(self, model: keras.Model) -> None:
        if not all(np.isfinite(weight).all() for weight in model.get_weights() if weight.dtype.kind == "f"):
            raise UserError("The model has weights that are NaN or infinite, so it was not exported. Train it again.")
        self.reference = inference.convert_to_float32(model) if isinstance(model, Task) else model
        is_float32 = all(layer.compute_dtype == "float32" for layer in self.reference.layers)
        self._tolerance = _TOLERANCE if is_float32 else _MIXED_PRECISION_TOLERANCE
        self.inputs = inference.create_random_inputs(model, _RANDOM_INPUT_COUNT)
        with disable_tf32():
            task_inputs = self.reference.create_verification_inputs() if isinstance(model, Task) else None
        if task_inputs is not None and get_primary_schema(model.reads).variable_size:
            self.inputs = task_inputs  # whose size suits the model
        elif task_inputs is not None:
            self.inputs = map_inputs(lambda *arrays: np.concatenate(arrays), task_inputs, self.inputs)
        self.raw_inputs = RawInputs(model)
        self.inputs = self.raw_inputs.round_to_categories(self.inputs)
        for schema, values in (
            zip(list_inputs(model.reads), list_inputs(self.inputs), strict=True) if isinstance(model, Task) else ()
        ):
            if schema.impute:
                values[-1] = np.nan  # missing values and unseen categories

    def verify(self, exported: InferenceFunction, expected: InferenceFunction, inputs: Any = None) -> None:
        """Raise a `UserError` unless `exported` gives each output of `expected`, for one input and for a batch.

        An output that changes when the inputs are perturbed by a rounding error, such as a class index at a tie, may
        differ by as much.
        """
        inputs, rng = self.inputs if inputs is None else inputs, np.random.default_rng(0)
        with disable_tf32():
            references = _convert_to_arrays(expected(inputs))
            for batch_size in (1, count_examples(inputs)):  # the layers have a separate code path for a single example
                results = _convert_to_arrays(exported(take_examples(inputs, slice(batch_size))))
                if missing_names := references.keys() - results.keys():
                    raise UserError(f"The export lacks the outputs {sorted(missing_names)}, so it was discarded.")
                errors = {name: _measure_error(name, results[name], values) for name, values in references.items()}
                margins: Outputs = dict.fromkeys(errors, 0.0)  # added to the tolerance
                for _ in range(_PERTURBATION_COUNT if list_inputs(inputs)[0].dtype.kind == "f" else 0):
                    if all((errors[name] <= self._tolerance + margins[name]).all() for name in errors):
                        break
                    perturbed = map_inputs(lambda x: x * rng.normal(1, _PERTURBATION, x.shape).astype(x.dtype), inputs)
                    for name, values in _convert_to_arrays(
                        expected(self.raw_inputs.round_to_categories(perturbed))
                    ).items():
                        sensitivity = _measure_error(name, values[:batch_size], references[name])
                        margins[name] = np.maximum(margins[name], 5 * sensitivity)
                for name, error in errors.items():
                    if not (error <= self._tolerance + margins[name]).all():
                        raise UserError(
                            f"The export differs from the Keras model by {error.max():.2g} in its output {name!r}, "
                            "so it was discarded."
                        )


def _convert_to_arrays(outputs: Outputs) -> dict[str, np.ndarray]:
    return {name: np.asarray(values) for name, values in outputs.items()}


def _measure_error(name: str, result: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the elementwise error of `result` against the first rows of `reference`, relative to its magnitude."""
    expected = reference[: len(result)]
    if result.shape != expected.shape:
        return np.full((), np.inf)
    if expected.dtype.kind != "f":
        return (result != expected).astype(float)
    difference = result.astype(float) - expected
    difference = (difference + 180) % 360 - 180 if name == "angle" else difference
    return np.abs(difference) / max(np.abs(reference).max(), _MIN_MAGNITUDES.get(name, 1e-6))
