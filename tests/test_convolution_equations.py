"""Every convolution algorithm, and batch normalization, match their float64 references in values and gradients."""

import equations
import keras
import numpy as np
import pytest
import reference_convolution
from accelerators import simulate_accelerator
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from reference_checks import (
    DIRECT_TOLERANCE,
    TOOM_COOK_TOLERANCE,
    assert_matches_reference,
    generate_random_weights,
    make_stateless_function,
    seeds,
    window_configs,
)

import keras_capsnet as kc
from keras_capsnet.ops import convolution, normalization, sliding_windows, toom_cook, toom_cook_convolution


@given(window_config=window_configs(), num_types=st.sampled_from([1, 3, 32]), seed=seeds)
def test_primary_capsules_with_direct_convolution_match_reference(window_config, num_types, seed):
    (grid, kernel_size, strides, padding), rng = window_config, np.random.default_rng(seed)
    layer = kc.layers.PrimaryCapsules(num_types, 4, kernel_size, strides, padding)
    layer.build((None, *grid, 2))

    def compute_expected(features, kernel, bias):
        feature_maps = reference_convolution.convolve(features, kernel, strides, padding) + bias
        return equations.squash(feature_maps.reshape(*feature_maps.shape[:-1], num_types, 4))

    arrays = [rng.random((2, *grid, 2)), *generate_random_weights(layer, rng)]
    assert_matches_reference(make_stateless_function(layer), compute_expected, arrays, DIRECT_TOLERANCE)


@pytest.mark.parametrize(("strides", "padding"), [((2, 2), "valid"), ((2, 3), "same")])
def test_large_strided_kernel_on_xla_accelerator_path_matches_reference(monkeypatch, strides, padding):
    simulate_accelerator(monkeypatch)
    monkeypatch.setattr(convolution, "is_xla_compiling", lambda: True)
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(2, 12, 15, 256)), rng.normal(size=(4, 9, 256, 3))]
    assert convolution._is_large_strided_kernel(arrays[1].shape, strides)
    assert_matches_reference(
        lambda *arrays: kc.ops.convolve(*arrays, strides, padding),
        lambda *arrays: reference_convolution.convolve(*arrays, strides, padding),
        arrays,
        DIRECT_TOLERANCE,
    )


@settings(max_examples=30)
@given(window_config=window_configs(), tile_size=st.integers(1, 8), slice_kernel=st.booleans(), seed=seeds)
def test_toom_cook_matches_reference_for_any_tile_size(window_config, tile_size, slice_kernel, seed):
    (grid, kernel_size, strides, padding), rng = window_config, np.random.default_rng(seed)
    paddings = sliding_windows.compute_padding(grid, kernel_size, strides, padding)
    padded_grid, max_points = np.add(grid, np.sum(paddings, axis=1)).tolist(), toom_cook.MAX_POINTS[len(grid)]
    axes = [
        toom_cook.plan_axis(
            size, tap_count, stride, min(tile_size, (size - tap_count) // stride + 1, max_points - 2), max_points
        )
        for size, tap_count, stride in zip(padded_grid, kernel_size, strides, strict=True)
    ]

    def compute_actual(features, kernel):
        leading_padding = [before for before, _ in paddings]
        return toom_cook_convolution.convolve_toom_cook(ops.moveaxis(features, 0, -2), kernel, axes, leading_padding)

    def compute_expected(features, kernel):
        return reference_convolution.convolve(features, kernel, strides, padding)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toom_cook_convolution, "_MAX_UNSLICED_KERNEL_ELEMENTS", 0 if slice_kernel else np.inf)
        arrays = [rng.normal(size=(2, *grid, 3)), rng.normal(size=(*kernel_size, 3, 4))]
        assert_matches_reference(compute_actual, compute_expected, arrays, TOOM_COOK_TOLERANCE)


@pytest.mark.parametrize(("batch_size", "tolerance"), [(1, DIRECT_TOLERANCE), (16, TOOM_COOK_TOLERANCE)])
def test_primary_capsules_match_reference_at_paper_size(batch_size, tolerance):
    layer = kc.layers.PrimaryCapsules(32, 8, 9, 2)
    layer.build((None, 20, 20, 256))
    assert 1 < toom_cook.plan_convolution((20, 20), (9, 9, 256, 256), (2, 2), False).min_batch_size <= 16
    assert_matches_reference(
        lambda *arrays: ops.reshape(make_stateless_function(layer)(*arrays), (batch_size, -1, 8)),
        lambda *arrays: equations.compute_primary_capsules(*arrays, 2, 8),
        [np.random.default_rng(0).random((batch_size, 20, 20, 256)), *layer.get_weights()],
        tolerance,
    )


def test_batch_norm_matches_keras():
    features = np.random.default_rng(0).normal(2, 3, (8, 6, 6, 5)).astype("float32")
    layer = kc.layers.FeatureMaps(4, 3, batch_norm=True)
    keras_batch_norm = keras.layers.BatchNormalization(momentum=0, epsilon=1e-5)
    layer.build(features.shape)
    for training in (True, False):
        expected = ops.relu(keras_batch_norm(ops.conv(features, layer.kernel), training=training))
        actual = layer(features, training=training)
        np.testing.assert_allclose(ops.convert_to_numpy(actual), ops.convert_to_numpy(expected), atol=1e-4)


@given(shape=st.lists(st.integers(2, 5), min_size=3, max_size=5), seed=seeds)
def test_batch_norm_in_training_matches_reference(shape, seed):
    def compute_expected(inputs, scale, bias):
        axes = tuple(range(inputs.ndim - 1))
        return (inputs - inputs.mean(axes)) / np.sqrt(inputs.var(axes) + 1e-5) * scale + bias

    rng = np.random.default_rng(seed)
    arrays = [rng.normal(2, 3, shape), *rng.normal(size=(2, shape[-1]))]
    assert_matches_reference(
        lambda *tensors: normalization.normalize_batch(*tensors)[0], compute_expected, arrays, DIRECT_TOLERANCE
    )
