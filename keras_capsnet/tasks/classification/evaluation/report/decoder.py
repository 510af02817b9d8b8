"""Serialization of a decoder into the quantized weights that the report's script runs."""

import base64
from typing import Any

import numpy as np

from keras_capsnet.explain.adapter import ModelAdapter
from keras_capsnet.plots.drawing import select_displayed_values

_MAX_OUTPUT_VALUES = 4096


def serialize_decoder(adapter: ModelAdapter, classes: np.ndarray) -> dict[str, Any]:
    """Return the decoder's dense layers, restricted to the inputs of `classes` and to the displayed outputs."""
    decoder, input_shape = adapter.require_decoder(), adapter.schema.shape
    weights = [list(layer.get_weights()) for layer in decoder.dense_layers]
    output_shape = decoder.coarse_shape if decoder.target_shape == input_shape else input_shape
    output_indices = select_displayed_values(np.arange(np.prod(output_shape)).reshape(output_shape))
    while output_indices.size > _MAX_OUTPUT_VALUES:
        output_indices = output_indices[(slice(None, None, 2),) * (output_indices.ndim - 1)]
    weights[-1] = [weight[..., output_indices.ravel()] for weight in weights[-1]]
    (kernel, bias), *remaining_weights = weights
    class_kernels = kernel.reshape(adapter.num_classes, -1, len(bias))
    return {
        "firstLayerByClass": {int(index): _quantize_layer(class_kernels[index], bias) for index in set(classes)},
        "remainingLayers": [_quantize_layer(*layer_weights) for layer_weights in remaining_weights],
        "shape": output_indices.shape,
    }


def _quantize_layer(kernel: np.ndarray, bias: np.ndarray) -> dict[str, Any]:
    """Quantize `kernel` to int8, with one row and one scale per output unit."""
    scale = np.maximum(np.abs(kernel).max(axis=0), 1e-12) / 127
    return {
        "weights": base64.b64encode(np.round(kernel / scale).astype("int8").T.tobytes()).decode(),
        "scale": [float(f"{value:.4g}") for value in scale],
        "bias": bias.astype(float).round(4).tolist(),
    }
