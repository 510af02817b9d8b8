"""Grouped convolutions without XLA. Keras compiles them with XLA on a CPU, and TF Serving rejects such graphs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_capsnet.ops.backend import Tensor
from keras_capsnet.support import keras_graph


@contextlib.contextmanager
def decompose_convolutions(model: keras.Model) -> Iterator[None]:
    """Within this context, compute the grouped convolutions of `model` with ungrouped or depthwise convolutions."""
    layers = [
        layer
        for layer in keras_graph.list_nested_layers(model)
        if hasattr(layer, "convolution_op") and layer.groups > 1
    ]
    for layer in layers:
        layer.convolution_op = functools.partial(_convolve_groups, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.convolution_op


def _convolve_groups(layer: Any, inputs: Tensor, kernel: Tensor) -> Tensor:
    options = {name: getattr(layer, name) for name in ("strides", "data_format", "dilation_rate")}
    options["padding"] = "valid" if layer.padding == "causal" else layer.padding  # the layer applies causal padding
    *kernel_size, channels_per_group, _ = kernel.shape
    if channels_per_group == 1 and len(kernel_size) == 2 and len(set(layer.strides)) == 1:
        return ops.depthwise_conv(inputs, ops.reshape(kernel, (*kernel_size, layer.groups, -1)), **options)
    channel_axis = -1 if layer.data_format == "channels_last" else 1
    groups = zip(ops.split(inputs, layer.groups, channel_axis), ops.split(kernel, layer.groups, -1), strict=True)
    return ops.concatenate([ops.conv(*group, **options) for group in groups], channel_axis)
