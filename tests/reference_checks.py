"""Compares the values and gradients of an implementation with a float64 reference, on any Keras backend."""

import equations
import keras
import numpy as np
import reference_routing
from hypothesis import strategies as st
from keras import ops

if keras.backend.backend() == "jax":
    import jax

DIRECT_TOLERANCE, TOOM_COOK_TOLERANCE = 1e-5, 5e-4
seeds = st.integers(0, 2**16)


@st.composite
def window_configs(draw, max_size_by_rank=(40, 14, 7)):
    """A strategy for (grid, kernel_size, strides, padding) with 1, 2 or 3 grid axes."""
    rank = draw(st.integers(1, 3))
    grid = tuple(draw(st.integers(2, max_size_by_rank[rank - 1])) for _ in range(rank))
    kernel_size = tuple(draw(st.integers(1, min(size, 9))) for size in grid)
    return grid, kernel_size, tuple(draw(st.integers(1, 3)) for _ in grid), draw(st.sampled_from(["valid", "same"]))


def compute_gradients(function, arrays):
    """Return the gradient of the scalar `function(*arrays)` with respect to each array."""
    tensors = [ops.convert_to_tensor(array, "float32") for array in arrays]
    if keras.backend.backend() == "jax":
        return jax.jit(jax.grad(lambda tensors: function(*tensors)))(tensors)
    if keras.backend.backend() == "torch":
        import torch

        return torch.autograd.grad(function(*(tensor.requires_grad_() for tensor in tensors)), tensors)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(tensors)
        value = function(*tensors)
    return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(value, tensors)]


def assert_matches_reference(function, reference, arrays, tolerance):
    """Assert that `function` and `reference` have the same values and gradients at `arrays`.

    `tolerance` is relative to the largest absolute value. Each gradient is compared with the central difference of
    `reference` along a random direction.
    """
    rng, arrays = np.random.default_rng(0), [np.float32(array).astype("float64") for array in arrays]
    expected = reference(*arrays)
    if keras.backend.backend() == "jax":
        function = jax.jit(function)  # Otherwise JAX compiles each operation separately.
    actual = ops.convert_to_numpy(function(*(ops.convert_to_tensor(array, "float32") for array in arrays)))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1))
    upstream = rng.normal(size=expected.shape).astype("float32")
    gradients = compute_gradients(lambda *tensors: ops.sum(ops.multiply(function(*tensors), upstream)), arrays)
    for index, gradient in enumerate(map(ops.convert_to_numpy, gradients)):
        step = 1e-6 * rng.normal(size=gradient.shape)
        output_plus, output_minus = (
            reference(*arrays[:index], arrays[index] + offset, *arrays[index + 1 :]) for offset in (step, -step)
        )
        error = abs(np.sum(gradient * step) - np.sum((output_plus - output_minus) * upstream) / 2)
        max_error = 1e-6 * tolerance * max(np.linalg.norm(gradient), 1)
        assert error <= max_error, f"The gradient for argument {index} has error {error:g}, above {max_error:g}."


def make_stateless_function(layer, **call_kwargs):
    """Return `layer` as a pure function of its input and its weights."""
    return lambda inputs, *weights: layer.stateless_call(list(weights), [], inputs, **call_kwargs)[0]


def make_reference_routing(layer, algorithm_name):
    """Return a NumPy function from children (batch, child, d) and the weights of `layer` to (parents, couplings)."""

    def route_children(children, kernel, *weights):
        kernel = np.broadcast_to(kernel.reshape(*kernel.shape[:3], -1), (*kernel.shape[:3], children.shape[1]))
        votes = equations.compute_votes(children, kernel.transpose(3, 0, 1, 2))
        bias, weights = (weights[0], weights[1:]) if layer.use_bias else (None, weights)
        lengths = np.linalg.norm(children, axis=-1)
        algorithm = reference_routing.ALGORITHMS[algorithm_name]
        return algorithm(votes, lengths, layer.routing_iterations, *weights, bias=bias)

    return route_children


def generate_random_weights(layer, rng):
    return [rng.normal(0, 0.3, weight.shape) for weight in layer.weights]
