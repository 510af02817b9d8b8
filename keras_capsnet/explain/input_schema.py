"""Inference of a custom model's input schema from its first layers, and from the data where they do not define it."""

from typing import NamedTuple

import keras
import numpy as np

from keras_capsnet import layers
from keras_capsnet.explain.graph import Value, get_main_path
from keras_capsnet.preprocessing.array_validation import to_numpy
from keras_capsnet.schema import InputSchema


class InferredInputs(NamedTuple):
    schema: InputSchema
    input_shape: tuple[int, ...]  # the shape that the model takes, which a leading `Reshape` maps to `schema.shape`
    input_scaling: layers.InputScaling  # validates the inputs' range
    decoder_scaling: layers.InputScaling  # maps the decoder's output to the inputs' range
    has_token_inputs: bool


def infer_input_schema(model_input: Value, scores: Value, x: np.ndarray) -> InferredInputs:
    """Describe `model_input` from the first layers on its path to `scores`, and from one input or a batch `x`."""
    input_shape = shape = _resolve_shape(model_input.shape[1:], x.shape)
    layer, is_padded = None, False
    for node in get_main_path(scores):
        layer, output_shape = node.operation, node.outputs[0].shape[1:]
        if isinstance(layer, keras.layers.Masking):
            is_padded = layer.mask_value == 0
        elif not isinstance(layer, keras.layers.Reshape):
            break
        elif len(output_shape) == 3 and output_shape[-1] in (1, 3):  # a flat image, or one without a channel axis
            shape = layer.compute_output_shape((1, *shape))[1:]
    if has_token_inputs := isinstance(layer, keras.layers.Embedding) and len(shape) == 1:
        shape, is_padded = (*shape, 1), layer.mask_zero  # type: ignore[union-attr]
    schema = InputSchema.from_shape(shape, padded=is_padded and len(shape) == 2)
    input_scaling = decoder_scaling = layers.InputScaling()  # the identity, without a range check
    if isinstance(layer, layers.InputScaling) and layer.schema_fields and layer.scale.shape[1:] in ((), shape[-1:]):
        schema, input_scaling, decoder_scaling = schema.replace(**layer.schema_fields), layer, layer
    elif schema.modality == "table" and isinstance(layer, keras.layers.Normalization) and layer.axis in ((-1,), (1,)):
        mean, variance = (np.ravel(to_numpy(statistic)) for statistic in (layer.mean, layer.variance))
        schema = schema.replace(means=mean, stds=np.sqrt(np.where(variance > 0, variance, 1)))
    else:
        schema = _infer_scale(schema, x)
        if schema.value_range == (0, 255):
            decoder_scaling = layers.InputScaling((0, 255))
    return InferredInputs(schema, input_shape, input_scaling, decoder_scaling, has_token_inputs)


def _resolve_shape(declared_shape: tuple[int | None, ...], x_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Fill the variable dimensions of `declared_shape` from the trailing dimensions of `x_shape`."""
    if declared_shape[-1:] == (1,) and x_shape[-1:] != (1,):
        x_shape = (*x_shape, 1)
    sizes = ((1,) * len(declared_shape) + x_shape)[len(x_shape) :]
    return tuple(declared or max(size, 1) for declared, size in zip(declared_shape, sizes, strict=True))


def _infer_scale(schema: InputSchema, x: np.ndarray) -> InputSchema:
    """Return `schema` with the column statistics or the value range of `x`. Validation rejects an invalid `x` later."""
    if x.dtype.kind not in "biuf" or not x.size or not np.isfinite(value_range := (x.min(), x.max())).all():
        return schema.replace(value_range=(0.0, 1.0))
    if schema.modality == "table" and x.shape[1:2] == schema.shape and len(x) > 1:
        rows = x.reshape(len(x), -1).astype("float64")
        return schema.replace(means=rows.mean(axis=0), stds=np.where(np.ptp(rows, axis=0), rows.std(axis=0), 1))
    low, high = map(float, value_range)
    if low >= 0 and high <= 1:
        return schema.replace(value_range=(0.0, 1.0))
    if low >= 0 and 2 < high <= 255 and len(schema.grid) >= 2:  # noise can push unit-range pixels slightly above 1
        return schema.replace(value_range=(0.0, 255.0))
    return schema.replace(value_range=(low, high) if low < high else (low - 1, high + 1))
