"""Training-mode batch normalization with its ReLU, computed by a compiled kernel where that is faster."""

import functools
import math

from keras import ops

from keras_capsnet.ops import normalization
from keras_capsnet.ops.backend import ON_TENSORFLOW, Shape, Tensor
from keras_capsnet.ops.fused import substitution
from keras_capsnet.ops.fused.substitution import Function, call_numpy_function
from keras_capsnet.ops.kernels.batch_normalization import BatchNormalization
from keras_capsnet.ops.kernels.cpu import get_lane_count

if ON_TENSORFLOW:
    import tensorflow as tf

_COST_PER_VALUE = 50  # in equivalent multiply-adds


def dispatch_batch_normalization(inputs: Tensor, scale: Tensor, bias: Tensor, use_relu: bool) -> list[Tensor]:
    """Return the normalized `inputs`, after a ReLU if `use_relu`, and the mean and variance of each channel."""
    if ON_TENSORFLOW and not tf.distribute.has_strategy() and None not in tuple(inputs.shape[1:]):
        example_size = math.prod(inputs.shape[1:])
        if (
            substitution.should_use_kernel(inputs, example_size * _COST_PER_VALUE, True)
            and example_size % _get_row_size(inputs.shape) == 0
        ):
            shapes = substitution.get_trace_shapes([inputs, scale, bias], True)
            return _trace_batch_normalization(shapes, use_relu)(inputs, scale, bias)
    return _normalize_reference(use_relu, inputs, scale, bias)


def _get_row_size(shape: Shape) -> int:
    return math.lcm(shape[-1], get_lane_count())


def _normalize_reference(use_relu: bool, *arguments: Tensor) -> list[Tensor]:
    outputs, *statistics = normalization.normalize_batch(*arguments)
    return [ops.relu(outputs) if use_relu else outputs, *statistics]


@substitution.cache_while_in_use
def _trace_batch_normalization(shapes: tuple[Shape, ...], use_relu: bool) -> Function:
    algorithm = BatchNormalization(_get_row_size(shapes[0]), use_relu, normalization.EPSILON)
    return substitution.substitute_for_training(
        functools.partial(_normalize_reference, use_relu),
        lambda *arguments: call_numpy_function(algorithm.run_forward, arguments, shapes),
        # `tensors[3]` is the forward output, which the backward kernels recompute.
        lambda *tensors: call_numpy_function(algorithm.run_backward, [*tensors[:3], *tensors[4:]], shapes),
        shapes,
        saved_count=0,
    )
