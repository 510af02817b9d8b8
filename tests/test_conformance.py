"""Tests every public layer for serialization, weight options, batch size, XLA, dtype policies and export."""

import json

import keras
import numpy as np
import pytest
from keras import ops

import keras_capsnet as kc
from keras_capsnet import layers

ROUTINGS = list(kc.routing.ALGORITHMS)
# (layer class, constructor arguments, input shape without the batch axis)
LAYER_CASES = [
    (layers.CapsuleLength, {}, (5, 4)),
    (layers.CapsuleMask, {}, (5, 4)),
    (layers.InputScaling, {"value_range": (-2, 2)}, (6, 6, 1)),
    (layers.ColumnScaling, {"num_columns": 2, "centres": (1, -1), "spreads": (0.5, 2)}, (2,)),
    (layers.FeatureMaps, {"filters": 4, "kernel_size": 3, "batch_norm": True}, (6, 6, 2)),
    (layers.PrimaryCapsules, {"num_types": 2, "capsule_dim": 4, "kernel_size": (3, 2), "strides": 2}, (7, 6, 3)),
    (layers.PrimaryCapsules, {"num_types": 2, "capsule_dim": 4, "kernel_size": 3, "padding": "same"}, (9, 3)),
    (layers.DepthwiseCapsules, {"capsule_dim": 4}, (3, 3, 8)),
    (layers.RoutedCapsules, {"num_capsules": 3, "capsule_dim": 5, "shared_weights": True, "use_bias": True}, (6, 4)),
    *((layers.RoutedCapsules, {"num_capsules": 3, "capsule_dim": 5, "routing": name}, (2, 3, 4)) for name in ROUTINGS),
    *(
        (layers.ConvCapsules, {"num_types": 3, "capsule_dim": 5, "kernel_size": 2, "routing": name}, (3, 3, 2, 4))
        for name in ROUTINGS
    ),
    (layers.TurningFeatureMaps, {"filters": 2, "kernel_size": 3, "strides": 2, "batch_norm": True}, (6, 5, 2)),
    (layers.TurningPrimaryCapsules, {"num_types": 2, "capsule_dim": 8}, (3, 2, 8, 2)),
    (
        layers.TurningCapsules,
        {"num_capsules": 3, "capsule_dim": 8, "routing_iterations": 2, "vote_scale": 0.3},
        (2, 3, 2, 8),
    ),
    (layers.CapsuleAngle, {}, (3, 16)),
    (layers.RandomTurn, {"degrees": 0, "shift": 0, "zoom": 0}, (5, 4, 2)),
    (layers.ReconstructionDecoder, {"target_shape": (8, 6, 1), "hidden_units": (7,), "most_values": 20}, (3, 4)),
    (layers.OverlayDecoder, {"target_shape": (4, 4, 1), "hidden_units": (7,)}, (3, 4)),
]
requires_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="exports need TensorFlow")


@pytest.fixture(params=LAYER_CASES, ids=lambda case: f"{case[0].__name__}-{case[1].get('routing', len(case[2]))}")
def layer_case(request):
    return request.param


def build_model_and_inputs(layer_case, **options):
    """Return a single-layer model with random trainable weights, and a batch of 7 random inputs."""
    layer_class, arguments, shape = layer_case
    inputs, rng = keras.Input(shape), np.random.default_rng(0)
    model = keras.Model(inputs, layer_class(**arguments, **options)(inputs))
    for weight in model.trainable_weights:
        weight.assign(rng.normal(0, 0.3, weight.shape))
    return model, rng.normal(0, 0.5, (7, *shape)).astype("float32")


def compute_outputs(model, inputs):
    return ops.convert_to_numpy(ops.cast(model(inputs), "float32"))


def test_layer_cases_cover_every_public_layer():
    assert {layer_class.__name__ for layer_class, _, _ in LAYER_CASES} == set(layers.__all__)


def test_config_contains_arguments_and_round_trips(layer_case):
    layer_class, arguments, _ = layer_case
    config = json.loads(json.dumps(layer_class(**arguments).get_config()))
    assert json.loads(json.dumps(arguments)).items() <= config.items()
    assert json.loads(json.dumps(layer_class.from_config(config).get_config())) == config


def test_kernel_initializer_regularizer_and_constraint_are_applied(layer_case):
    layer_class, arguments, shape = layer_case
    if not hasattr(layer_class, "get_weight_options"):
        assert not build_model_and_inputs(layer_case)[0].trainable_weights
        return
    options = {"kernel_initializer": "ones", "kernel_regularizer": "l1", "kernel_constraint": "non_neg"}
    layer = layer_class.from_config(layer_class(**arguments, **options).get_config())
    layer(np.ones((1, *shape), "float32"))
    kernels = [weight for weight in layer.weights if weight.name == "kernel"]
    assert all((kernel.numpy() == 1).all() and kernel.constraint for kernel in kernels)
    assert float(sum(layer.losses)) == pytest.approx(0.01 * sum(kernel.numpy().size for kernel in kernels))


def test_reloaded_model_gives_same_outputs_at_any_batch_size(layer_case, tmp_path):
    model, inputs = build_model_and_inputs(layer_case)
    expected = compute_outputs(model, inputs)
    assert expected.shape[1:] == model.output_shape[1:]
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    outputs = loaded.predict(inputs, batch_size=3, verbose=0)  # batches of 3, 3 and 1
    np.testing.assert_allclose(outputs, expected, 1e-5, 1e-5)


def test_clone_with_dtype_policy_gives_same_outputs(layer_case):
    model, inputs = build_model_and_inputs(layer_case, dtype=keras.DTypePolicy("float32"))
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    np.testing.assert_allclose(compute_outputs(clone, inputs), compute_outputs(model, inputs), atol=1e-6)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="PyTorch has no XLA")
@pytest.mark.slow
def test_training_step_with_xla_matches_step_without_xla(layer_case):
    """Compare the weight updates, because they are much smaller than the weights."""
    results = []
    for jit_compile in (False, True):
        model, inputs = build_model_and_inputs(layer_case)
        model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=jit_compile)
        run_step = model.train_on_batch if model.trainable_weights else model.test_on_batch
        initial_weights = model.get_weights()
        loss = run_step(inputs, np.random.default_rng(1).random((7, *model.output_shape[1:])))
        results.append([loss, *(new - old for new, old in zip(model.get_weights(), initial_weights, strict=True))])
        assert model.jit_compile == jit_compile
    assert results[0][0] > 0.01 and (not model.trainable_weights or np.abs(results[0][1]).max() > 1e-4)
    for expected, actual in zip(*results, strict=True):
        tolerance = max(2e-3 * np.abs(expected).max(), 3e-7)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize(
    ("policy", "relative_tolerance"), [("mixed_float16", 0.01), ("mixed_bfloat16", 0.05), ("float64", 1e-4)]
)
def test_dtype_policy_sets_output_dtype_and_matches_float32(layer_case, policy, relative_tolerance):
    """The tolerance is relative to the range of the outputs over the batch, so that a constant output fails."""
    if policy == "float64" and keras.backend.backend() != "tensorflow":
        pytest.skip("keras.ops computes in float64 on TensorFlow only")
    (model, inputs), (reference_model, _) = (
        build_model_and_inputs(layer_case, dtype=policy),
        build_model_and_inputs(layer_case),
    )
    assert keras.backend.standardize_dtype(model(inputs).dtype) == policy.removeprefix("mixed_")
    expected = compute_outputs(reference_model, inputs)
    np.testing.assert_allclose(
        compute_outputs(model, inputs), expected, rtol=0, atol=relative_tolerance * np.ptp(expected, axis=0).max()
    )


@requires_tensorflow
@pytest.mark.parametrize("export_format", ["saved_model", "litert", "onnx"])
def test_export_matches_keras_outputs(layer_case, export_format, tmp_path):
    from runtimes import RUNTIMES

    model, inputs = build_model_and_inputs(layer_case)
    path = getattr(kc.export, f"export_{export_format}")(model, tmp_path)
    expected = compute_outputs(model, inputs)
    np.testing.assert_allclose(
        RUNTIMES[export_format](path, inputs), expected, rtol=0, atol=1e-4 * min(np.abs(expected).max(), 1)
    )
