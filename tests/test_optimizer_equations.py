"""The optimizers' updates match their equations and Keras's Adam."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_capsnet as kc


@pytest.mark.parametrize("filters", [4, 32])
def test_muon_orthogonalizes_only_convolution_kernel_updates(filters):
    rng, updates = np.random.default_rng(0), {}
    shapes = (3, 3, 2, filters), (filters,), (2, 4, 2, filters)
    gradients = [rng.normal(size=shape).astype("float32") for shape in shapes]
    for optimizer_class in (kc.optimizers.OneCycleAdam, kc.optimizers.OneCycleMuon):
        conv_layer, capsule_layer = kc.layers.FeatureMaps(filters, 3), kc.layers.RoutedCapsules(2, 4)
        conv_layer.build((None, 5, 5, 2))
        capsule_layer.build((None, filters, 2))
        weights = [conv_layer.kernel, conv_layer.bias, capsule_layer.kernel]
        initial_values = [weight.numpy().copy() for weight in weights]
        optimizer_class(0.01).apply(list(map(ops.convert_to_tensor, gradients)), weights)
        updates[optimizer_class] = [
            initial_value - weight.numpy() for initial_value, weight in zip(initial_values, weights, strict=True)
        ]
    (_, *adam_updates), (kernel_update, *muon_updates) = updates.values()
    for adam_update, muon_update in zip(adam_updates, muon_updates, strict=True):
        np.testing.assert_allclose(muon_update, adam_update, atol=1e-6)
    u, singular_values, vh = np.linalg.svd(np.float64(gradients[0]).reshape(-1, filters), full_matrices=False)
    singular_values /= np.linalg.norm(singular_values)
    for _ in range(3):  # Newton-Schulz iterations
        singular_values = 3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
    expected = 0.01 * 1.4 * np.sqrt(max(18, filters)) * (u * singular_values) @ vh
    np.testing.assert_allclose(kernel_update.reshape(-1, filters), expected, atol=1e-6)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="Keras replaces Adam's update step only on PyTorch")
def test_keras_calls_private_update_step_that_muon_overrides(monkeypatch):
    argument_counts, optimizer_class = [], kc.optimizers.OneCycleMuon
    monkeypatch.setattr(optimizer_class, "_parallel_update_step", lambda *args: argument_counts.append(len(args)))
    optimizer_class().apply([ops.ones(2)], [keras.Variable(np.ones(2, "float32"))])
    assert argument_counts == [4], "PyTorch's Adam no longer calls `_parallel_update_step(gradients, variables, rate)`"


def test_fused_adam_matches_keras_adam():
    final_values = []
    for optimizer_class in (keras.optimizers.Adam, kc.optimizers.OneCycleAdam):
        optimizer = optimizer_class(0.01, weight_decay=0.1)
        weight = keras.Variable(np.ones(5, "float32"), name="kernel")
        for gradient in np.random.default_rng(0).normal(size=(5, 5)).astype("float32"):
            optimizer.apply([ops.convert_to_tensor(gradient)], [weight])
        final_values.append(weight.numpy())
    np.testing.assert_allclose(*final_values, atol=1e-6)
