"""Routing layers, the squash and the margin loss match their float64 references, in values and gradients."""

import equations
import keras
import numpy as np
import pytest
import reference_convolution
import reference_routing
from accelerators import simulate_accelerator
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from reference_checks import (
    DIRECT_TOLERANCE,
    assert_matches_reference,
    compute_gradients,
    generate_random_weights,
    make_reference_routing,
    make_stateless_function,
    seeds,
    window_configs,
)

import keras_capsnet as kc


def get_tolerance(routing):
    """Return a larger tolerance for EM routing, which divides by variances."""
    return 10 * DIRECT_TOLERANCE if routing == "em" else DIRECT_TOLERANCE


def assert_parents_match_reference(layer, routing, arrays, tolerance, training):
    function, reference = make_stateless_function(layer, training=training), make_reference_routing(layer, routing)
    assert_matches_reference(function, lambda *arrays: reference(*arrays)[0], arrays, tolerance)


@pytest.mark.parametrize("iterations", [1, 2, 3])
def test_votes_parents_and_couplings_match_dynamic_routing_equations(iterations):
    children = np.random.default_rng(0).normal(size=(5, 6, 4)).astype("float32")
    layer = kc.layers.RoutedCapsules(3, 5, iterations)
    parents = ops.convert_to_numpy(layer(children))
    couplings = ops.convert_to_numpy(layer.couplings(children))
    expected_votes = equations.compute_votes(children, ops.convert_to_numpy(layer.kernel).transpose(3, 0, 1, 2))
    expected_parents, expected_couplings = equations.run_dynamic_routing(expected_votes, iterations)
    np.testing.assert_allclose(ops.convert_to_numpy(layer.votes(children)), expected_votes, atol=DIRECT_TOLERANCE)
    np.testing.assert_allclose(parents, expected_parents, atol=DIRECT_TOLERANCE)
    np.testing.assert_allclose(couplings, expected_couplings, atol=DIRECT_TOLERANCE)
    np.testing.assert_allclose(couplings.sum(axis=2), 1, atol=DIRECT_TOLERANCE)


@pytest.mark.parametrize("routing", reference_routing.ALGORITHMS)
@settings(max_examples=7)
@given(
    sizes=st.tuples(*(st.integers(1, max_value) for max_value in (3, 40, 8, 7, 6, 4))),
    shared_weights=st.booleans(),
    use_bias=st.booleans(),
    training=st.booleans(),
    seed=seeds,
)
def test_routed_capsules_match_reference(routing, sizes, shared_weights, use_bias, training, seed):
    batch_size, num_children, child_dim, num_parents, parent_dim, iterations = sizes
    rng = np.random.default_rng(seed)
    layer = kc.layers.RoutedCapsules(
        num_parents, parent_dim + 1, iterations, routing, shared_weights, use_bias=use_bias
    )
    layer.build((None, num_children, child_dim))
    children = equations.squash(rng.normal(size=(batch_size, num_children, child_dim)))
    arrays = [children, *generate_random_weights(layer, rng)]
    assert_parents_match_reference(layer, routing, arrays, get_tolerance(routing), training)


@pytest.mark.parametrize(
    ("num_parents", "batch_size", "training"), [(10, 1, False), (10, 3, False), (10, 3, True), (20, 2, True)]
)
def test_routing_with_grouped_parents_matches_reference_at_paper_size(num_parents, batch_size, training):
    layer, rng = kc.layers.RoutedCapsules(num_parents, 16), np.random.default_rng(0)
    layer.build((None, 1152, 8))
    arrays = [equations.squash(rng.normal(size=(batch_size, 1152, 8))), ops.convert_to_numpy(layer.kernel)]
    assert_parents_match_reference(layer, "dynamic", arrays, DIRECT_TOLERANCE, training)


@pytest.mark.parametrize(("routing", "shared_weights"), [("dynamic", False), ("em", False), ("em", True)])
def test_routed_capsules_accelerator_path_matches_reference(monkeypatch, routing, shared_weights):
    simulate_accelerator(monkeypatch)
    layer, rng = kc.layers.RoutedCapsules(5, 4, 3, routing, shared_weights, use_bias=True), np.random.default_rng(0)
    layer.build((None, 500, 8))
    arrays = [equations.squash(rng.normal(size=(3, 500, 8))), *generate_random_weights(layer, rng)]
    assert_parents_match_reference(layer, routing, arrays, 10 * DIRECT_TOLERANCE, training=True)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="only PyTorch lets a test intercept matmuls")
@pytest.mark.parametrize("routing", ["dynamic", "em"])
def test_routing_of_low_variance_votes_is_accurate_under_tf32(monkeypatch, routing):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class TF32RoundingMode(TorchDispatchMode):
        """Rounds matmul inputs from 23 to 10 mantissa bits."""

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
                args = [((operand.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for operand in args]
            return function(*args, **(kwargs or {}))

    simulate_accelerator(monkeypatch)
    layer, rng = kc.layers.RoutedCapsules(10, 16, routing=routing), np.random.default_rng(0)
    layer.build((None, 256, 8))
    layer.kernel.assign(rng.normal(0, 1.5, (10, 16, 8, 1)) + rng.normal(0, 0.1, (10, 16, 8, 256)))
    children = equations.squash(rng.normal(3, 1, (16, 256, 8)))
    expected = make_reference_routing(layer, routing)(children, *layer.get_weights())[0]
    with TF32RoundingMode():
        actual = ops.convert_to_numpy(layer(children.astype("float32")))
    assert DIRECT_TOLERANCE < np.abs(actual - expected).max() / np.abs(expected).max() < 1e-3


@pytest.mark.parametrize("routing", reference_routing.ALGORITHMS)
@settings(max_examples=5)
@given(window_config=window_configs(max_size_by_rank=(9, 4, 3)), seed=seeds)
def test_conv_capsules_match_reference(routing, window_config, seed):
    (grid, kernel_size, strides, padding), rng = window_config, np.random.default_rng(seed)
    layer = kc.layers.ConvCapsules(3, 4, kernel_size, strides, padding, routing=routing, use_bias=bool(seed % 2))
    layer.build((None, *grid, 2, 3))

    def compute_expected(children, *weights):
        # (batch, *output_grid, tap, type, d)
        windows = reference_convolution.extract_windows(children, kernel_size, strides, padding)
        parents = make_reference_routing(layer, routing)(windows.reshape(-1, 2 * windows.shape[-3], 3), *weights)[0]
        return parents.reshape(*windows.shape[:-3], 3, 4)

    arrays = [equations.squash(rng.normal(size=(2, *grid, 2, 3))), *generate_random_weights(layer, rng)]
    assert_matches_reference(make_stateless_function(layer), compute_expected, arrays, get_tolerance(routing))


@pytest.mark.parametrize("routing", ["dynamic", "em"])
def test_conv_capsules_accelerator_path_matches_reference(monkeypatch, routing):
    simulate_accelerator(monkeypatch)
    test_conv_capsules_match_reference.hypothesis.inner_test(routing, ((4, 5), (3, 2), (2, 1), "same"), seed=1)


@given(scale=st.sampled_from([1e-3, 1, 1e3]), seed=seeds)
def test_squash_matches_reference(scale, seed):
    vectors = np.random.default_rng(seed).normal(0, scale, (4, 5))
    assert_matches_reference(kc.ops.squash, equations.squash, [vectors], DIRECT_TOLERANCE)


def test_squash_and_length_have_finite_gradients_at_zero():
    for function in (kc.ops.squash, kc.ops.length):
        (gradient,) = compute_gradients(
            lambda vectors, function=function: ops.sum(function(vectors)), [np.zeros((2, 3))]
        )
        np.testing.assert_allclose(ops.convert_to_numpy(gradient), 0, atol=1e-9)


@given(seed=seeds)
def test_margin_loss_matches_reference(seed):
    rng = np.random.default_rng(seed)
    labels, loss = rng.integers(2, size=(6, 4)), kc.losses.MarginLoss(reduction=None)
    assert_matches_reference(
        lambda lengths: loss(labels, lengths),
        lambda lengths: equations.compute_margin_loss(labels, lengths),
        [rng.random((6, 4))],
        DIRECT_TOLERANCE,
    )
