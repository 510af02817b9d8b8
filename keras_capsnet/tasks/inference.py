"""The inference outputs of a task, which the `predict` command, the report and every export share."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.layers.input_scaling import MAX_MAGNITUDE
from keras_capsnet.ops.backend import ON_TENSORFLOW, Tensor, get_dtype, wrap_in_tf_function
from keras_capsnet.preprocessing.preprocessor import are_within
from keras_capsnet.schema import count_examples, map_inputs
from keras_capsnet.support.errors import UserError

if TYPE_CHECKING:
    from keras_capsnet.tasks.task import Task

type InferenceFunction = Callable[[Any], dict[str, Tensor]]

_BATCH_VALUES, _MAX_BATCH_SIZE = 2**18, 128


def create_inference_function(model: Task, compute_outputs: InferenceFunction | None = None) -> InferenceFunction:
    """Return `compute_outputs`, by default the model's own, with a last output `valid`.

    `valid` is false for an example with a NaN, infinite or extreme value, whose other outputs are then zero.
    """
    function = compute_outputs or model.create_output_function()

    def infer(inputs: Any) -> dict[str, Tensor]:
        outputs = function(inputs)
        is_valid = model.preprocessor.find_valid(inputs) & are_within(next(iter(outputs.values())), MAX_MAGNITUDE)
        return {**mask_invalid(outputs, is_valid), "valid": is_valid}

    return infer


def compile_function(function: Callable[[Any], Any], inputs: keras.KerasTensor) -> Callable[[Any], Any]:
    """Return `function` of one tensor, traced once for any size of the unknown axes of `inputs` on TensorFlow."""
    return wrap_in_tf_function(function, [inputs.shape], inputs.dtype) if ON_TENSORFLOW else function


def mask_invalid(outputs: dict[str, Tensor], is_valid: Tensor) -> dict[str, Tensor]:
    """Return `outputs` with zero or false for each example where `is_valid` (batch,) is false."""
    # tf2onnx converts a selection to a product, which would keep a NaN, unless its condition is `isnan`.
    marker = ops.where(is_valid, 0.0, math.nan)

    def mask_output(values: Tensor) -> Tensor:
        is_invalid = ops.isnan(ops.reshape(marker, (-1, *[1] * (len(values.shape) - 1))))
        if get_dtype(values) == "int32":
            return values * ops.cast(~is_invalid, "int32")
        return values & ~is_invalid if get_dtype(values) == "bool" else ops.where(is_invalid, 0.0, values)

    return {name: mask_output(values) for name, values in outputs.items()}


def tile_names(names: Sequence[str], batch: Tensor) -> Tensor:
    """Return a TensorFlow tensor with `names` for each example, since a server can batch only such outputs."""
    import tensorflow as tf

    return tf.broadcast_to(tf.constant(names), (tf.shape(batch)[0], len(names)))


def map_batches(function: Callable[..., Any], arrays: Sequence[Any], input_size: int) -> Any:
    batch_size, results = min(max(_BATCH_VALUES // input_size, 1), _MAX_BATCH_SIZE), []
    for start in range(0, count_examples(arrays[0]), batch_size):

        def to_batch(values: np.ndarray, start: int = start) -> Tensor:
            return ops.convert_to_tensor(values[start : start + batch_size].astype("float32"))

        result = function(*(map_inputs(to_batch, each) for each in arrays))
        results.append(keras.tree.map_structure(_to_array, result))
    return keras.tree.map_structure(lambda *batches: np.concatenate(batches), *results)


def _to_array(tensor: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(tensor if get_dtype(tensor) == "bool" else ops.cast(tensor, "float32"))


def create_nesting_error(wrapper_name: str) -> UserError:
    return UserError(
        f"{wrapper_name} needs a layer that returns one tensor, and this model returns a dict. Build the model with "
        "return_dict=False, or set that attribute. Open a file that has such a model with keras_capsnet.load_model."
    )


class OutputShapes(dict[Any, Any]):
    """The shape of each output by name. `TimeDistributed` would index it as one shape."""

    def __missing__(self, key: Any) -> Any:
        raise create_nesting_error("TimeDistributed") if isinstance(key, int) else KeyError(key)
