"""Run-time substitution of compiled kernels for a reference function, without adding them to any graph.

A graph calls only the reference function, which has an `api_implements` attribute. The fused function, which calls the
kernels, has the same attribute and is registered only with this process's runtime. When TensorFlow optimizes a graph
for this CPU, Grappler's implementation selector replaces the first with the second. A graph that is saved, converted or
compiled by XLA therefore contains only the reference function, whenever and however it was traced.
"""

import collections
import contextlib
import contextvars
import functools
import os
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from keras_capsnet.ops.backend import (
    ON_TENSORFLOW,
    Shape,
    Tensor,
    branch_on_batch_size,
    get_dtype,
    is_xla_compiling,
    should_optimize_for_cpu,
)
from keras_capsnet.ops.gradients import attach_to_graph, custom_gradient, has_tangents, pause_tapes
from keras_capsnet.ops.kernels import cpu, thread_pool

if ON_TENSORFLOW:
    import tensorflow as tf

Function = Callable[..., Any]

MIN_KERNEL_COST = 8e6  # multiply-adds, or their equivalent, that amortize the overhead of a kernel call
_EAGER_COST_FACTOR = 30  # an eager call may be the only one, so it must also amortize tracing
_DEFAULT_BATCH_SIZE = 32  # assumed when the batch size is dynamic
_MAX_DEFAULT_THREADS = 16  # applies only if TensorFlow's intra-op thread count is unset
_MAX_EAGER_FUNCTIONS = 32

# A SavedModel that is loaded in this process can run a kernel after the function that called it has been released.
# These closures hold only sizes.
_callbacks: list[Function] = []
_kernels_enabled = contextvars.ContextVar("kernels_enabled", default=True)


@contextlib.contextmanager
def disable_kernels() -> Iterator[None]:
    """Trace without kernels. A graph traced in this context runs as it is saved, and tracing it is faster."""
    token = _kernels_enabled.set(False)
    try:
        yield
    finally:
        _kernels_enabled.reset(token)


def should_use_kernel(inputs: Tensor, example_cost: float, training: bool) -> bool:
    """Return whether to use a kernel for the batch `inputs`, at `example_cost` forward multiply-adds per example."""
    if not ON_TENSORFLOW or get_dtype(inputs) != "float32" or not should_optimize_for_cpu() or is_xla_compiling():
        return False
    if not _kernels_enabled.get():
        return False
    batch_size = _DEFAULT_BATCH_SIZE if inputs.shape[0] is None else inputs.shape[0]
    cost = example_cost * (batch_size * (3 if training else 1))
    min_cost = MIN_KERNEL_COST * (_EAGER_COST_FACTOR if tf.executing_eagerly() else 1)
    return cost >= min_cost and cpu.detect_cpu_target() is not None


def cache_while_in_use[F: Function](trace_function: F) -> F:
    """Memoize a function that traces a kernel's graphs, which take about 15 MB for a routing layer.

    A result is kept while a graph calls it, or while it is among the most recent ones that were called eagerly.
    """
    results = weakref.WeakValueDictionary[tuple[Any, ...], Any]()
    eager_results = collections.deque[Any](maxlen=_MAX_EAGER_FUNCTIONS)

    @functools.wraps(trace_function)
    def get_function(*arguments: Any) -> Any:
        if (result := results.get(arguments)) is None:
            if (result := trace_function(*arguments)) is None:
                return None
            results[arguments] = result
        if not tf.executing_eagerly():
            attach_to_graph(result)
        elif result not in eager_results:
            eager_results.append(result)
        return result

    vars(get_function)["cache_clear"] = results.clear
    return cast(F, get_function)


def call_numpy_function(
    function: Callable[..., Sequence[np.ndarray]], tensors: Sequence[Tensor], output_shapes: Sequence[Any]
) -> Any:
    """Call `function` on the values of `tensors` as one TensorFlow operation, with the intra-op thread count."""
    requested_threads = tf.config.threading.get_intra_op_parallelism_threads() or int(
        os.environ.get("TF_NUM_INTRAOP_THREADS", 0)
    )
    core_count = os.process_cpu_count() or 1
    expected_shapes = [tuple(tensor.shape) if tensor.shape.rank else None for tensor in tensors]

    def run_callback(*arrays: np.ndarray) -> list[np.ndarray]:
        # A graph does not enforce static shapes at run time, and a kernel has no bounds checks.
        for array, shape in zip(arrays, expected_shapes, strict=True):
            if shape and array.shape != shape and (shape[0] is not None or array.shape[1:] != shape[1:]):
                raise ValueError(f"The layer was built for the shape {shape}. Received: shape={array.shape}.")
        thread_pool.thread_count.set(
            requested_threads if requested_threads > 0 else min(core_count, _MAX_DEFAULT_THREADS)
        )
        with np.errstate(all="ignore"):  # TensorFlow's own operations propagate NaN without a warning
            return list(function(*arrays))

    _callbacks.append(run_callback)
    results = tf.numpy_function(run_callback, tensors, ["float32"] * len(output_shapes), stateful=False)
    for result, shape in zip(results, output_shapes, strict=True):
        result.set_shape(shape)
    return results


class SubstitutedFunction:
    """A function of float32 tensors of `shapes` that graphs store as `reference` and this process runs as `fused`.

    Differentiating it makes TensorFlow trace another function, which uses `reference` throughout.
    """

    def __init__(self, reference: Function, fused: Function, shapes: Sequence[Shape | None]) -> None:
        self._shapes, attributes = shapes, {"api_implements": f"capsnet_{uuid.uuid4().hex}"}
        self._fused_graph = self._trace_function(fused, **attributes, api_preferred_device="CPU")
        self._reference_graph = self._trace_function(reference, **attributes)

    def _trace_function(self, function: Function, **attributes: str) -> Any:
        graph = tf.function(lambda *tensors: function(*tensors), autograph=False, experimental_attributes=attributes)
        with tf.device(None):
            return graph.get_concrete_function(*map(tf.TensorSpec, self._shapes))

    @functools.cached_property
    def _eager_wrapper(self) -> Any:
        """A graph that calls the reference function, because the selector replaces only calls inside a graph."""
        return self._trace_function(self._reference_graph)

    def __call__(self, *tensors: Tensor) -> Any:
        function = self._eager_wrapper if tf.executing_eagerly() else self._reference_graph
        return function(*map(tf.convert_to_tensor, tensors))


def substitute_for_training(
    reference: Function, forward: Function, backward: Function, shapes: Sequence[Shape], saved_count: int
) -> Function:
    """Return `reference` with fused forward and backward passes.

    Forward-mode and second-order derivatives use `reference`.

    Args:
        reference: Returns a list: the output, followed by any auxiliary outputs, which have no gradient.
        forward: Returns that list, followed by `saved_count` tensors that are saved for `backward`.
        backward: Maps the arguments, all results of `forward` and the output's gradient to the arguments' gradients.
            If `reference` ran instead of `forward`, the saved tensors are empty.
        shapes: The shapes of the arguments.
        saved_count: The number of saved tensors.
    """

    def run_reference_forward(*tensors: Tensor) -> list[Tensor]:
        # No static shape, because the gradient of a `tf.while_loop` checks the kernel's saved tensors against it.
        empty = tf.raw_ops.PlaceholderWithDefault(input=tf.zeros(0), shape=tf.TensorShape(None))
        return [*reference(*tensors), *[empty] * saved_count]

    forward_function = SubstitutedFunction(run_reference_forward, forward, shapes)
    backward_function: SubstitutedFunction | None = None  # traced on first use

    def run_reference_backward(*tensors: Tensor) -> list[Tensor]:
        arguments = list(tensors[: len(shapes)])
        with tf.GradientTape() as tape:
            tape.watch(arguments)
            output = reference(*arguments)[0]
        gradients = tape.gradient(output, arguments, tensors[-1])
        return list(map(tf.convert_to_tensor, gradients))

    @custom_gradient
    def call_fused(*arguments: Tensor) -> tuple[list[Tensor], Function]:
        # A call that a tape records would run `reference`. `tf.stop_gradient` would give zeros wherever a
        # transformation of the graph drops the custom gradient.
        with pause_tapes():
            results = forward_function(*arguments)
        outputs = results[: len(results) - saved_count]

        def compute_gradients(upstream: Tensor, *_: Tensor) -> list[Tensor]:
            nonlocal backward_function
            if backward_function is None:
                upstream_shape = (shapes[0][0], *results[0].shape[1:])
                backward_shapes = [*shapes, *[None] * len(results), upstream_shape]
                backward_function = SubstitutedFunction(run_reference_backward, backward, backward_shapes)
            pairs = zip(backward_function(*arguments, *results, upstream), arguments, strict=True)
            return [tf.ensure_shape(gradient, argument.shape) for gradient, argument in pairs]

        outputs[0].set_shape((arguments[0].shape[0], *outputs[0].shape[1:]))
        return outputs, compute_gradients

    def dispatch_call(*values: Tensor) -> list[Tensor]:
        tensors = list(map(tf.convert_to_tensor, values))
        return (reference if has_tangents(tensors) else call_fused)(*tensors)

    return dispatch_call


def substitute_for_inference(
    reference: Function, fused: Function, shapes: Sequence[Shape], min_batch_size: int
) -> SubstitutedFunction:
    """Return a function that runs `fused` on batches of at least `min_batch_size`, and `reference` on smaller ones."""

    def dispatch_call(*tensors: Tensor) -> Tensor:
        batch_size = tensors[0].shape[0] or tf.shape(tensors[0])[0]
        return branch_on_batch_size(batch_size, min_batch_size, lambda: fused(*tensors), lambda: reference(*tensors))

    return SubstitutedFunction(reference, dispatch_call if min_batch_size > 1 else fused, shapes)


def get_trace_shapes(tensors: Sequence[Tensor], training: bool) -> tuple[Shape, ...]:
    """Return the shapes to trace with. Only an inference graph keeps its batch size, so an export needs no branch."""
    input_shape, *weight_shapes = (tuple(tensor.shape) for tensor in tensors)
    batch_size = None if training or tf.executing_eagerly() else input_shape[0]
    return (batch_size, *input_shape[1:]), *weight_shapes
