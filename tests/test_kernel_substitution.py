"""Substituting compiled kernels does not affect differentiation, graph lifetime, exports or determinism."""

import functools
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from kernel_harness import count_kernel_calls, force_kernels, requires_kernels  # noqa: F401
from runtimes import RUNTIMES

import keras_capsnet as kc
from keras_capsnet.ops.fused import substitution

pytestmark = requires_kernels
INPUTS = np.random.default_rng(0).normal(size=(6, 5, 5, 2)).astype("float32")


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    layers = kc.layers.FeatureMaps(32, 3, batch_norm=True), kc.layers.RoutedCapsules(3, 4, 2)
    return keras.Sequential(
        [keras.Input((5, 5, 2), name="inputs"), layers[0], keras.layers.Reshape((-1, 8)), layers[1]]
    )


@pytest.mark.slow
def test_second_order_gradients_match_reference(model):
    def compute_penalty_gradients(inputs):
        with tf.GradientTape() as outer_tape:
            with tf.GradientTape() as inner_tape:
                inner_tape.watch(inputs)
                loss = tf.reduce_sum(tf.sin(3 * model(inputs, training=True)))
            penalty = tf.reduce_sum(inner_tape.gradient(loss, inputs) ** 2)
        return outer_tape.gradient(penalty, model.trainable_weights)

    inputs = tf.constant(INPUTS)
    with count_kernel_calls() as call_counts:
        results = [compute_penalty_gradients(inputs), tf.function(compute_penalty_gradients, autograph=False)(inputs)]
    with count_kernel_calls() as disabled_call_counts, substitution.disable_kernels():
        expected_gradients = compute_penalty_gradients(inputs)
    assert call_counts["_route_votes"] and not disabled_call_counts
    for expected, *actual in zip(expected_gradients, *results, strict=True):
        np.testing.assert_allclose(actual, [expected] * 2, atol=1e-4 * np.abs(expected).max())


def compute_jvp(function, inputs):
    with tf.autodiff.ForwardAccumulator(inputs, tf.sin(inputs)) as accumulator:
        outputs = function(inputs)
    return accumulator.jvp(outputs)


def compute_mapped_gradient(map_function, function, inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss = tf.reduce_sum(tf.sin(3 * map_function(function, tf.stack([inputs, 2 * inputs]))))
    return tape.gradient(loss, inputs)


@pytest.mark.parametrize("map_function", [None, tf.map_fn, tf.vectorized_map], ids=["forward", "map_fn", "vectorized"])
def test_derivatives_under_transformations_match_reference(map_function):
    layer, children = kc.layers.RoutedCapsules(3, 4, 2), tf.constant(INPUTS.reshape(6, -1, 2))
    layer.build(children.shape)
    compute_derivative = functools.partial(compute_mapped_gradient, map_function) if map_function else compute_jvp
    arguments = functools.partial(layer, training=True), children
    with substitution.disable_kernels():
        expected = compute_derivative(*arguments)
    actual = tf.function(compute_derivative, autograph=False)(*arguments)
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_traced_kernels_are_released_with_their_graph():
    def count_live_functions():
        gc.collect()
        return sum(type(instance) is substitution.SubstitutedFunction for instance in gc.get_objects())

    layer, initial_count = kc.layers.RoutedCapsules(7, 4, 2), count_live_functions()
    layer.build((6, 25, 2))
    function = tf.function(lambda children: layer(children, training=True), autograph=False)
    function(INPUTS.reshape(6, -1, 2))
    assert count_live_functions() == initial_count + 1
    del function
    assert count_live_functions() == initial_count


def test_one_graph_handles_any_batch_size_including_zero(model):
    def compute_gradients(inputs):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(3 * model(inputs, training=True)))
        return tape.gradient(loss, model.trainable_weights)

    function = tf.function(compute_gradients, input_signature=[tf.TensorSpec((None, 5, 5, 2))], autograph=False)
    weights = model.get_weights()
    for batch_size in (1, 5, 0):
        with count_kernel_calls() as call_counts:
            gradients = function(INPUTS[:batch_size])
        if batch_size:
            with substitution.disable_kernels():
                expected_gradients = compute_gradients(INPUTS[:batch_size])
        else:
            expected_gradients = [np.zeros(gradient.shape) for gradient in gradients]
        assert call_counts["_backpropagate_patches"] == 1  # the unused input gradient is pruned
        for actual, expected in zip(gradients, expected_gradients, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    model.set_weights(weights)


def test_graph_runs_kernels_but_exports_contain_none(model, tmp_path):
    """This includes a graph that was traced and run before it was exported."""
    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]
    module.call = tf.function(lambda inputs: {"scores": model(inputs)}, autograph=False)
    function = module.call.get_concrete_function(tf.TensorSpec((None, 5, 5, 2), name="inputs"))
    with count_kernel_calls() as call_counts:
        expected = function(tf.constant(INPUTS))["scores"]
    assert call_counts["_route_votes"] and call_counts["_convolve_patches"]

    tf.saved_model.save(module, tmp_path / "tensorflow", function)
    model.export(tmp_path / "keras", verbose=False)
    for path in (tmp_path / "tensorflow", tmp_path / "keras", kc.export_saved_model(model, tmp_path / "capsnet")):
        assert b"PyFunc" not in (path / "saved_model.pb").read_bytes()
    with count_kernel_calls() as call_counts:
        results = [
            RUNTIMES[name](getattr(kc.export, f"export_{name}")(model, tmp_path), INPUTS) for name in ("litert", "onnx")
        ]
        call_counts.clear()  # each export verifies itself against the model, which runs kernels
        results.append(tf.function(function, jit_compile=True, autograph=False)(tf.constant(INPUTS))["scores"])
    assert not call_counts
    np.testing.assert_allclose(results, [expected] * 3, atol=1e-5)


def test_kernel_rejects_run_time_shape_mismatch(model):
    function = tf.function(
        lambda x: model(tf.raw_ops.PlaceholderWithDefault(input=x, shape=[None, 5, 5, 2])), autograph=False
    )
    dynamic_shape_function = function.get_concrete_function(tf.TensorSpec([None] * 4))
    with pytest.raises(tf.errors.InvalidArgumentError, match="built for the shape"):
        dynamic_shape_function(tf.ones((2, 4, 4, 2)))


def test_training_with_kernels_is_deterministic(model):
    initial_weights, results = model.get_weights(), []
    model.compile("sgd", "mse")
    with count_kernel_calls() as call_counts:
        for _ in range(2):
            for _ in range(5):
                model.train_on_batch(np.tile(INPUTS, (20, 1, 1, 1)), np.ones((120, 3, 4)))
            results.append(model.get_weights())
            model.set_weights(initial_weights)
    assert call_counts["_backpropagate_votes"] == 10 and all(map(np.array_equal, *results, strict=True))
