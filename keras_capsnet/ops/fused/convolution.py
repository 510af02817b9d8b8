"""Convolution with its bias and ReLU, computed by a compiled kernel where that is faster."""

import functools
import math

from keras import ops

from keras_capsnet.ops import toom_cook
from keras_capsnet.ops.backend import ON_TENSORFLOW, Shape, Tensor, add_bias
from keras_capsnet.ops.convolution import convolve
from keras_capsnet.ops.fused import substitution
from keras_capsnet.ops.fused.substitution import Function, call_numpy_function
from keras_capsnet.ops.kernels.direct_convolution import DirectConvolution
from keras_capsnet.ops.kernels.matmul import get_panel_width
from keras_capsnet.ops.kernels.toom_cook_convolution import ToomCookConvolution
from keras_capsnet.ops.sliding_windows import compute_padding

if ON_TENSORFLOW:
    import tensorflow as tf

_MAX_DIRECT_WEIGHTS = 2**18  # the direct method needs its weights to stay in cache
_MAX_PATCH_INDICES = 2**23  # entries in the direct method's index table
_MIN_FILTER_UTILIZATION = 0.7  # the ratio of real filters to filters after zero-padding to full panels
_MAX_INPUT_LAYER_CHANNELS = 4  # so few channels indicate a model's inputs, whose gradient is rarely needed


def dispatch_convolution(
    inputs: Tensor, weights: list[Tensor], strides: tuple[int, ...], padding: str, use_relu: bool, training: bool
) -> Tensor:
    """Convolve `inputs` (batch, *grid, channel) with `weights`, which is `[kernel]` or `[kernel, bias]`."""
    grid, kernel_shape = tuple(inputs.shape[1:-1]), tuple(weights[0].shape)
    if all(isinstance(size, int) for size in grid):
        example_cost = math.prod(_compute_output_grid(grid, kernel_shape, strides, padding)) * math.prod(kernel_shape)
        if substitution.should_use_kernel(inputs, example_cost, training):
            shapes = substitution.get_trace_shapes([inputs, *weights], training)
            if function := _trace_convolution(shapes, strides, padding, use_relu, training, example_cost):
                return function(inputs, *weights)
    return _convolve_reference(strides, padding, use_relu, training, inputs, *weights)


def _convolve_reference(
    strides: tuple[int, ...],
    padding: str,
    use_relu: bool,
    training: bool,
    inputs: Tensor,
    kernel: Tensor,
    *bias: Tensor,
) -> Tensor:
    def apply_epilogue(outputs: Tensor) -> Tensor:
        outputs = add_bias(outputs, *bias) if bias else outputs
        return ops.relu(outputs) if use_relu else outputs

    return convolve(inputs, kernel, strides, padding, training, apply_epilogue)


def _compute_padded_grid(grid: Shape, kernel_shape: Shape, strides: tuple[int, ...], padding: str) -> Shape:
    pad_widths = compute_padding(grid, kernel_shape[:-2], strides, padding)
    return tuple(size + sum(widths) for size, widths in zip(grid, pad_widths, strict=True))


def _compute_output_grid(grid: Shape, kernel_shape: Shape, strides: tuple[int, ...], padding: str) -> Shape:
    axes = zip(_compute_padded_grid(grid, kernel_shape, strides, padding), kernel_shape[:-2], strides, strict=True)
    return tuple((size - tap_count) // stride + 1 for size, tap_count, stride in axes)


def _round_up_to_panel(size: int) -> int:
    return -(-size // get_panel_width()) * get_panel_width()


def _resize_last_axes(tensor: Tensor, *sizes: int) -> Tensor:
    """Truncate or zero-pad the last axes of `tensor` to `sizes`."""
    pad_widths = [max(size - current, 0) for size, current in zip(sizes, tensor.shape[-len(sizes) :], strict=True)]
    if any(pad_widths):
        return tf.pad(tensor, [(0, 0)] * (len(tensor.shape) - len(sizes)) + [(0, width) for width in pad_widths])
    return tensor if tensor.shape[-len(sizes) :] == sizes else tensor[..., *map(slice, sizes)]


def _select_algorithm(
    grid: Shape, kernel_shape: Shape, strides: tuple[int, ...], padding: str, use_relu: bool
) -> DirectConvolution | ToomCookConvolution | None:
    """Return the compiled convolution for these shapes, or None if neither is suitable."""
    *kernel_size, channel_count, filter_count = kernel_shape
    direct = DirectConvolution(
        input_grid=grid,
        output_grid=_compute_output_grid(grid, kernel_shape, strides, padding),
        kernel_size=tuple(kernel_size),
        strides=strides,
        leading_padding=tuple(before for before, _ in compute_padding(grid, kernel_size, strides, padding)),
        channel_count=channel_count,
        filter_count=_round_up_to_panel(filter_count),
        use_relu=use_relu,
    )
    if plan := toom_cook.plan_convolution(
        _compute_padded_grid(grid, kernel_shape, strides, padding), kernel_shape, strides, True
    ):
        return ToomCookConvolution(plan.axes, direct._replace(channel_count=_round_up_to_panel(channel_count)))
    index_count = math.prod((*direct.output_grid, *kernel_size))
    is_small = math.prod(kernel_shape) <= _MAX_DIRECT_WEIGHTS and index_count <= _MAX_PATCH_INDICES
    return direct if is_small and filter_count >= _MIN_FILTER_UTILIZATION * direct.filter_count else None


@substitution.cache_while_in_use
def _trace_convolution(
    shapes: tuple[Shape, ...], strides: tuple[int, ...], padding: str, use_relu: bool, training: bool, example_cost: int
) -> Function | None:
    (batch_size, *grid, channel_count), kernel_shape = shapes[:2]
    algorithm = _select_algorithm(tuple(grid), kernel_shape, strides, padding, use_relu)
    if algorithm is None:
        return None
    padded_channels, padded_filters = algorithm.channel_count, algorithm.filter_count
    output_shape = (batch_size, *_compute_output_grid(tuple(grid), kernel_shape, strides, padding), padded_filters)
    saved_count = 2 if isinstance(algorithm, ToomCookConvolution) and training else 0

    def pad_arguments(inputs: Tensor, kernel: Tensor, *bias: Tensor) -> list[Tensor]:
        return [
            _resize_last_axes(inputs, padded_channels),
            _resize_last_axes(kernel, padded_channels, padded_filters),
            *(_resize_last_axes(tensor, padded_filters) for tensor in bias),
        ]

    def run_forward(*arguments: Tensor) -> list[Tensor]:
        outputs, *saved_tensors = call_numpy_function(
            lambda *arrays: algorithm.run_forward(*arrays)[: 1 + saved_count],
            pad_arguments(*arguments),
            [output_shape, *[None] * saved_count],
        )
        return [_resize_last_axes(outputs, kernel_shape[-1]), *saved_tensors]

    def run_backward(*tensors: Tensor) -> list[Tensor]:
        arguments, (outputs, *saved_tensors, upstream) = tensors[: len(shapes)], tensors[len(shapes) :]
        outputs.set_shape(upstream.shape)
        inputs, kernel = pad_arguments(*arguments)[:2]
        outputs, upstream = _resize_last_axes(outputs, padded_filters), _resize_last_axes(upstream, padded_filters)
        operands = [inputs, kernel, outputs, upstream, *saved_tensors]
        gradient_shapes = [inputs.shape, kernel.shape, [padded_filters]]
        if isinstance(algorithm, DirectConvolution) and channel_count <= _MAX_INPUT_LAYER_CHANNELS:
            # The input gradient is a separate operation, so that the graph optimizer can prune it.
            compute_weight_gradients = functools.partial(algorithm.run_backward, needs_input_gradient=False)
            gradients = call_numpy_function(compute_weight_gradients, operands, [None, *gradient_shapes[1:]])
            [gradients[0]] = call_numpy_function(
                lambda *arrays: algorithm.run_backward(*arrays)[:1], operands, gradient_shapes[:1]
            )
        else:
            gradients = call_numpy_function(algorithm.run_backward, operands, gradient_shapes)
        original_sizes = [(channel_count,), kernel_shape[-2:], kernel_shape[-1:]][: len(shapes)]
        return [_resize_last_axes(gradient, *sizes) for gradient, sizes in zip(gradients, original_sizes, strict=False)]

    reference = functools.partial(_convolve_reference, strides, padding, use_relu, training)
    if training:
        function = substitution.substitute_for_training(
            lambda *tensors: [reference(*tensors)], run_forward, run_backward, shapes, saved_count
        )
        return lambda *tensors: function(*tensors)[0]
    min_batch_size = math.ceil(substitution.MIN_KERNEL_COST / example_cost)
    return substitution.substitute_for_inference(
        reference, lambda *tensors: run_forward(*tensors)[0], shapes, min_batch_size
    )
