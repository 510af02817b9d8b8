"""The inference model, named outputs and metadata that are common to all export formats."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_capsnet.export.raw_inputs import RawInputs, get_inputs
from keras_capsnet.layers.convolution import Convolution
from keras_capsnet.ops.backend import ON_TENSORFLOW, Tensor, get_dtype
from keras_capsnet.schema import InputSchema, map_inputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task
from keras_capsnet.tasks.inference import create_inference_function
from keras_capsnet.tasks.serialization import list_input_configs


def build_inference_model(model: keras.Model) -> keras.Model:
    """Return a float32 copy of a `Task` with batch normalization folded in, or any other model unchanged."""
    if not ON_TENSORFLOW:
        raise UserError(
            f"Exporting needs KERAS_BACKEND=tensorflow; the backend is {keras.backend.backend()!r}. "
            "Save the model, and run `keras-capsnet export`."
        )
    if not isinstance(model, Task) and len(getattr(model, "inputs", None) or ()) != 1:
        raise UserError(f"Only a built Keras model with one keras.Input can be exported; received {model!r}.")
    return convert_to_float32(model, fold_batch_norm=True) if isinstance(model, Task) else model


def convert_to_float32(model: Task, fold_batch_norm: bool = False) -> Task:
    """Return a copy of `model` that computes in float32, or `model` itself if that would change nothing."""
    if model.compute_dtype == "float32" and not fold_batch_norm:
        return model
    config = {**model.get_config(), "dtype": "float32"}
    for architecture in list_input_configs(config["architecture"]):
        architecture["batch_norm"] &= not fold_batch_norm
    copy = model.from_config(config)
    for layer in filter(lambda layer: layer.weights, copy.layers):
        source = model.get_layer(layer.name)
        weights = (
            source.get_inference_weights() if fold_batch_norm and isinstance(source, Convolution) else source.weights
        )
        layer.set_weights([keras.ops.convert_to_numpy(weight) for weight in weights])
    map_inputs(lambda layer, source: layer.set_weights(source.get_weights()), copy.scaling, model.scaling)
    copy.calibrator.set(copy, model.calibration)
    return copy


def build_inference_function(model: keras.Model) -> Callable[[Tensor], dict[str, Tensor]]:
    """Return the function from a batch of inputs to the named outputs of an export.

    16-bit outputs are cast to float32, because TF Serving cannot serialize them as JSON.
    """
    if isinstance(model, Task):
        return create_inference_function(model)

    def compute_outputs(inputs: Tensor) -> dict[str, Tensor]:
        outputs = model(inputs, training=False)
        if not (is_dict := isinstance(outputs, dict) and not any(map(keras.tree.is_nested, outputs.values()))):
            outputs = {f"output_{index}": output for index, output in enumerate(keras.tree.flatten(outputs))}
        return {
            name: keras.ops.cast(outputs[name], "float32") if "float16" in get_dtype(outputs[name]) else outputs[name]
            for name in (sorted(outputs) if is_dict else outputs)
        }

    return compute_outputs


def create_random_inputs(model: keras.Model, batch_size: int) -> Any:
    """Return a reproducible batch of uniform random inputs. Axes of unknown size get the size 32."""
    rng, specs = np.random.default_rng(0), get_inputs(model)
    values = map_inputs(lambda spec: rng.random((batch_size, *(size or 32 for size in spec.shape[1:]))), specs)
    if isinstance(model, Task):
        return map_inputs(keras.ops.convert_to_numpy, model.preprocessor.denormalize(values))
    return (values * (1 if "float" in specs.dtype else 2)).astype(specs.dtype)


def create_raw_example(model: keras.Model) -> dict[str, np.ndarray]:
    """Return a batch of one random example, as the inputs of an export."""
    raw_inputs = RawInputs(model)
    return raw_inputs.decode(raw_inputs.round_to_categories(create_random_inputs(model, 1)))


def get_output_names(model: keras.Model) -> list[str]:
    """Return the output names of an export of `model` in order, by running it on one input."""
    return list(build_inference_function(model)(create_random_inputs(model, 1)))


def build_metadata(model: Task) -> dict[str, Any]:
    """Return the input schema, the target's names and the output names of `model`, for the JSON file of an export."""
    column_inputs, is_named = RawInputs(model).column_inputs, isinstance(model.reads, dict)
    inputs = {
        name: _describe_input(schema) | ({"column_inputs": column_inputs[name]} if name in column_inputs else {})
        for name, schema in (model.reads if is_named else {"inputs": model.reads}).items()
    }
    return {
        **model.target.get_config(),
        **({"inputs": inputs} if is_named else inputs["inputs"]),
        "outputs": get_output_names(model),
        **({"known_threshold": threshold} if (threshold := getattr(model, "known_threshold", None)) else {}),
    }


def _describe_input(input_schema: InputSchema) -> dict[str, Any]:
    return {
        "kind": input_schema.modality,
        "shape": input_schema.tensor_shape,
        "columns": input_schema.columns,
        "value_range": input_schema.value_range or (None if input_schema.means else (0, 1)),
        "pixel_range": input_schema.black_and_white if input_schema.modality == "image" else None,
        "padded": input_schema.padded,
        **{
            name: value
            for name in ("short_side", "categories", "impute", "sample_rate")
            if (value := getattr(input_schema, name))
        },
    }
