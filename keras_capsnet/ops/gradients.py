"""Custom gradients on TensorFlow whose memory is released with the graph that uses them."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from keras_capsnet.ops.backend import ON_TENSORFLOW, Tensor

if ON_TENSORFLOW:
    import tensorflow as tf


def attach_to_graph(value: Any) -> None:
    """Keep `value` alive for as long as the graph that is being traced, or any function that encloses it."""
    graph = tf.compat.v1.get_default_graph()
    while True:
        if not hasattr(graph, "keras_capsnet_references"):
            graph.keras_capsnet_references = []
        graph.keras_capsnet_references.append(value)
        if not graph.building_function or not (graph := graph.outer_graph).building_function:
            return


def has_tangents(tensors: Sequence[Tensor]) -> bool:
    """Return whether a `ForwardAccumulator` tracks any of `tensors`. TensorFlow has no public API for this."""
    from tensorflow.python.eager import forwardprop_util

    return bool(forwardprop_util.pack_tangents(tensors).tangents)


def pause_tapes() -> AbstractContextManager[None]:
    """Stop every `GradientTape` from recording. TensorFlow's public API pauses only a tape that the caller holds."""
    from tensorflow.python.eager import record

    return record.stop_recording()


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Like `tf.custom_gradient`, whose global registry would keep each gradient function and its graph forever."""

    @tf.custom_gradient
    @functools.wraps(function)
    def wrapper(*tensors: Tensor) -> tuple[Any, Callable[..., Any]]:
        result, compute_gradients = function(*tensors)
        if tf.executing_eagerly():
            return result, compute_gradients
        attach_to_graph(compute_gradients)
        proxy = weakref.proxy(compute_gradients)
        return result, lambda *upstream: proxy(*upstream)

    return wrapper
