"""The values and gradients of the compiled kernels match the float64 reference equations."""

import equations
import numpy as np
import pytest
import reference_convolution
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kernel_harness import count_kernel_calls, force_kernels, requires_kernels  # noqa: F401
from reference_checks import (
    DIRECT_TOLERANCE,
    TOOM_COOK_TOLERANCE,
    assert_matches_reference,
    generate_random_weights,
    make_reference_routing,
    make_stateless_function,
    window_configs,
)

import keras_capsnet as kc
from keras_capsnet.ops import sliding_windows, toom_cook
from keras_capsnet.ops.fused.batch_normalization import dispatch_batch_normalization
from keras_capsnet.ops.kernels import small_batch_convolution, toom_cook_convolution
from keras_capsnet.ops.kernels.direct_convolution import DirectConvolution
from keras_capsnet.ops.kernels.toom_cook_convolution import ToomCookConvolution

pytestmark = requires_kernels
seeds, lane_counts = st.integers(0, 2**16), st.sampled_from([8, 16])


@pytest.mark.parametrize("routing", ["dynamic", "leaky", "em"])
@settings(max_examples=2)
@example(sizes=(31, 150, 19, 3, 18, 3), use_bias=True, lane_count=16, seed=0)
@given(
    sizes=st.tuples(*(st.integers(1, max_value) for max_value in (9, 90, 10, 7, 6)), st.integers(2, 4)),
    use_bias=st.booleans(),
    lane_count=lane_counts,
    seed=seeds,
)
def test_routing_kernels_match_reference(routing, sizes, use_bias, lane_count, seed):
    batch_size, child_count, child_dim, parent_count, parent_dim, iterations = sizes
    rng = np.random.default_rng(seed)
    layer = kc.layers.RoutedCapsules(parent_count, parent_dim + 1, iterations, routing, use_bias=use_bias)
    layer.build((None, child_count, child_dim))
    arrays = [
        equations.squash(rng.normal(size=(batch_size, child_count, child_dim))),
        *generate_random_weights(layer, rng),
    ]
    kc.routing.router._get_fused_function.cache_clear()  # it may hold a trace for the other lane count
    with count_kernel_calls(lane_count) as call_counts:
        fused, reference = make_stateless_function(layer, training=True), make_reference_routing(layer, routing)
        assert_matches_reference(
            fused,
            lambda *arrays: reference(*arrays)[0],
            arrays,
            10 * DIRECT_TOLERANCE if routing == "em" else DIRECT_TOLERANCE,
        )
    assert call_counts["_route_votes"] >= 3 * (iterations - 1) and call_counts["_backpropagate_votes"] == 1


def sample_float32(rng, shape):
    return np.ascontiguousarray(rng.normal(size=shape), "float32")


def assert_convolution_matches_reference(algorithm, window, channel_count, batch_size, tolerance, rng):
    """Call the kernels without TensorFlow. Convolution is linear in each argument, so the gradient check is exact."""
    grid, kernel_size, strides, padding = window
    filter_count = algorithm.filter_count
    shapes = (batch_size, *grid, channel_count), (*kernel_size, channel_count, filter_count), (filter_count,)
    inputs, kernel, bias = (sample_float32(rng, shape) for shape in shapes)

    def convolve_reference(inputs, kernel):
        return reference_convolution.convolve(np.float64(inputs), np.float64(kernel), strides, padding)

    outputs, *saved_arrays = algorithm.run_forward(inputs, kernel, bias)
    expected = np.maximum(convolve_reference(inputs, kernel) + bias, 0)
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    upstream = sample_float32(rng, outputs.shape)
    tangents = [rng.normal(size=shape) for shape in shapes]
    output_tangents = convolve_reference(tangents[0], kernel), convolve_reference(inputs, tangents[1]), tangents[2]
    gradients = algorithm.run_backward(inputs, kernel, outputs, upstream, *saved_arrays)
    for gradient, tangent, output_tangent in zip(gradients, tangents, output_tangents, strict=True):
        error = np.sum(gradient * tangent) - np.sum(output_tangent * upstream * (outputs > 0))
        assert abs(error) <= 3 * tolerance * np.linalg.norm(gradient)


def build_direct_convolution(window, channel_count, filter_count):
    grid, kernel_size, strides, padding = window
    output_grid = reference_convolution.extract_windows(np.zeros((1, *grid)), kernel_size, strides, padding).shape[1:-1]
    leading_padding = tuple(before for before, _ in sliding_windows.compute_padding(*window))
    return DirectConvolution(
        grid, output_grid, kernel_size, strides, leading_padding, channel_count, filter_count, use_relu=True
    )


@given(
    window=window_configs(),
    channel_count=st.sampled_from([1, 3, 19]),
    batch_size=st.integers(1, 7),
    lane_count=lane_counts,
    seed=seeds,
)
def test_direct_convolution_matches_reference(window, channel_count, batch_size, lane_count, seed):
    algorithm, rng = build_direct_convolution(window, channel_count, 64), np.random.default_rng(seed)
    with count_kernel_calls(lane_count):
        assert_convolution_matches_reference(algorithm, window, channel_count, batch_size, DIRECT_TOLERANCE, rng)


@settings(max_examples=14)
@example(window=((9, 8), (3, 3), (1, 2), "same"), tile_size=3, batch_size=5, is_small_batch=False, lane_count=8, seed=0)
@given(
    window=window_configs(),
    tile_size=st.integers(1, 8),
    batch_size=st.integers(1, 7),
    is_small_batch=st.booleans(),
    lane_count=lane_counts,
    seed=seeds,
)
def test_toom_cook_convolution_matches_reference(window, tile_size, batch_size, is_small_batch, lane_count, seed):
    (grid, kernel_size, strides, _), max_points = window, toom_cook.MAX_POINTS[len(window[0])]
    padded_grid = np.add(grid, np.sum(sliding_windows.compute_padding(*window), axis=1)).tolist()
    direct = build_direct_convolution(window, 32, 64)
    axes = tuple(
        toom_cook.plan_axis(*axis_sizes, min(tile_size, output_size, max_points - 2), max_points)
        for *axis_sizes, output_size in zip(padded_grid, kernel_size, strides, direct.output_grid, strict=True)
    )
    patch_count = batch_size * np.prod(direct.output_grid)
    is_small_batch = is_small_batch and patch_count <= small_batch_convolution.MAX_PATCH_COUNT
    tolerance, rng = DIRECT_TOLERANCE if is_small_batch else TOOM_COOK_TOLERANCE, np.random.default_rng(seed)
    with count_kernel_calls(lane_count) as call_counts, pytest.MonkeyPatch.context() as patch:
        # The lower limits split the batch into chunks.
        patch.setattr(toom_cook_convolution, "_MAX_TRANSFORMED_VALUES", (1, 20_000, 2**24)[seed % 3])
        patch.setattr(ToomCookConvolution, "_is_small_batch", lambda *_: is_small_batch)
        assert_convolution_matches_reference(ToomCookConvolution(axes, direct), window, 32, batch_size, tolerance, rng)
    assert ("_correlate_at_points" in call_counts) != is_small_batch


@pytest.mark.parametrize(
    ("shape", "filter_count", "kernel_size", "strides", "expected_kernel"),
    [
        ((3, 9, 8, 3), 27, 3, 2, "_backpropagate_patches"),
        ((3, 9, 8, 6), 32, 2, 2, "_backpropagate_patches"),
        ((3, 12, 12, 70), 90, 5, 1, "_correlate_at_points"),
    ],
)
def test_layer_with_unaligned_channel_count_matches_reference(
    shape, filter_count, kernel_size, strides, expected_kernel
):
    layer, rng = kc.layers.PrimaryCapsules(1, filter_count, kernel_size, strides, "same"), np.random.default_rng(0)
    layer.build(shape)

    def compute_reference(inputs, kernel, bias):
        outputs = reference_convolution.convolve(inputs, kernel, (strides,) * 2, "same") + bias
        return equations.squash(outputs[..., None, :])

    arrays = [rng.normal(size=shape), *layer.get_weights()]
    with count_kernel_calls() as call_counts:
        assert_matches_reference(
            make_stateless_function(layer, training=True), compute_reference, arrays, TOOM_COOK_TOLERANCE
        )
    assert call_counts[expected_kernel]


@settings(max_examples=4)
@example(shape=[3, 40, 30], use_relu=True, seed=0, channel_count=48)
@example(shape=[3, 40, 80], use_relu=True, seed=0, channel_count=4)  # several positions in one vector
@example(shape=[2, 5, 8], use_relu=False, seed=0, channel_count=6)
@given(
    shape=st.lists(st.integers(2, 9), min_size=2, max_size=4),
    use_relu=st.booleans(),
    seed=seeds,
    channel_count=st.just(48),
)
def test_batch_normalization_kernels_match_reference(shape, use_relu, seed, channel_count):
    def compute_reference(values, scale, bias):
        axes = tuple(range(values.ndim - 1))
        values = (values - values.mean(axes)) / np.sqrt(values.var(axes) + 1e-5) * scale + bias
        return np.maximum(values, 0) if use_relu else values

    rng = np.random.default_rng(seed)
    arrays = [rng.normal(20, 3, (*shape, channel_count)), *rng.normal(size=(2, channel_count))]
    with count_kernel_calls() as call_counts:
        assert_matches_reference(
            lambda *tensors: dispatch_batch_normalization(*tensors, use_relu)[0],
            compute_reference,
            arrays,
            DIRECT_TOLERANCE,
        )
        _, mean, variance = dispatch_batch_normalization(*(tf.constant(array, "float32") for array in arrays), use_relu)
    assert call_counts["_backpropagate_rows"] == 1
    rows = arrays[0].reshape(-1, channel_count)
    np.testing.assert_allclose([mean, variance], [rows.mean(axis=0), rows.var(axis=0)], rtol=1e-4)
