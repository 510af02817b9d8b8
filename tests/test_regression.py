"""`CapsRegressor`, its layers and its conformal intervals, on any backend."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import keras_capsnet as kc
from keras_capsnet.calibration.conformal import ConformalBounds
from keras_capsnet.tasks.regression.layers import DeltaFeatures, MomentPooling


def generate_table(count, seed=0):
    """Return inputs in unequal units, and two targets whose scales differ by a factor of a million."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (count, 3))
    y = np.stack([x[:, 0] + x[:, 1] ** 2, x[:, 2]], axis=1) + rng.normal(0, 0.05, (count, 2))
    return (x * (1, 100, 0.01)).astype("float32"), (y * (1000, 0.001) + (50_000, 0)).astype("float32")


def compute_r2(predictions, y):
    return 1 - np.mean((predictions - y) ** 2, axis=0) / y.var(axis=0)


X, Y = generate_table(2000, seed=1)


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    model = kc.CapsRegressor((3,), 2, target_names=["price", "rate"])
    model.compile()
    model.fit(*generate_table(512), epochs=12, verbose=0)
    model.calibrate(*generate_table(1000, seed=2))
    return model


def test_predictions_and_metrics_are_in_the_units_of_the_targets(model):
    predictions = model.predict(X, batch_size=500, verbose=0)
    assert predictions.shape == Y.shape and (compute_r2(predictions, Y) > 0.95).all()
    logs = model.evaluate(X, Y, batch_size=500, verbose=0, return_dict=True)
    assert logs["mae"] == pytest.approx(np.abs(predictions - Y).mean(), rel=1e-3) and logs["loss"] < 0.05


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.99])
def test_intervals_have_the_requested_coverage(model, coverage):
    lower, upper = model.predict_interval(X, coverage)
    np.testing.assert_allclose(((lower <= Y) & (upper >= Y)).mean(axis=0), coverage, atol=0.04)


def test_model_reloads_with_its_names_scales_and_intervals(model, tmp_path):
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    (from_weights := kc.CapsRegressor((3,), 2)).load_weights(tmp_path / "model.weights.h5")
    for restored in (keras.models.load_model(tmp_path / "model.keras"), from_weights):
        assert restored.target_names == ("price", "rate")
        np.testing.assert_allclose(restored.predict_interval(X[:5]), model.predict_interval(X[:5]), rtol=1e-6)
    from_weights.set_weights([weight * 1.01 for weight in model.get_weights()])
    with pytest.raises(kc.UserError, match="trained further"):
        from_weights.predict_interval(X[:5])


@pytest.mark.parametrize("count", [9, 16, 40])
def test_small_calibration_sets_give_the_requested_coverage_on_average(count):
    errors = np.random.default_rng(0).exponential(size=(count, 4000))
    assert np.mean(1 - np.exp(-ConformalBounds.fit(errors).compute_bounds(0.9))) == pytest.approx(0.9, abs=0.012)


def test_flat_targets_and_a_custom_loss_are_not_broadcast():
    model, y = kc.CapsRegressor((3,)), np.arange(8, dtype="float32")
    model.compile(loss="mse")
    model.adapt(X[:8], y)
    assert model.evaluate(X[:8], y, verbose=0)[0] == pytest.approx(y.var())  # it starts at the mean


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.evaluate(X, Y[:, 0]), r"shape \(2000,\) do not fit num_outputs=2"),
        (lambda model: model.evaluate(X[:2], [[1, 2], [3, np.nan]]), r"nan at index \(1, 1\)"),
        (lambda model: model.evaluate(X[:1], [["a", "b"]]), "must be numbers"),
        (lambda model: model.fit(X, Y, class_weight={0: 1}), "sample_weight"),
        (lambda model: model.calibrate(X[:8], Y[:8]), "9 different examples"),
        (lambda model: model.predict_interval(X, 90), "between 0 and 1"),
        (lambda model: model.predict_interval(X, 0.9999), "9,999 calibration examples"),
        (lambda model: kc.CapsRegressor((3,)).predict_interval(X), "not calibrated"),
        (lambda model: kc.CapsRegressor((32, 32, 1), preset="pose"), "for classification"),
        (lambda model: kc.CapsNet((3,), model.target), "regression target"),
        (lambda model: kc.CapsNet((3,), 2).adapt(X, X[:, 0]), "CapsRegressor"),
    ],
)
def test_invalid_use_names_its_cause(model, call, message):
    with pytest.raises(kc.UserError, match=message):
        call(model)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 2**16))
def test_moment_pooling_matches_its_equation(grid, seed):
    features = np.random.default_rng(seed).normal(size=(2, *grid, 3))
    coordinates = [(2 * index + 1) / size - 1 for index, size in zip(np.indices(grid), grid, strict=True)]
    axes = tuple(range(1, 1 + len(grid)))
    expected = [(features * weights[..., None]).mean(axis=axes) for weights in (np.ones(grid), *coordinates)]
    actual = ops.convert_to_numpy(MomentPooling()(features.astype("float32")))
    assert actual.shape == (2, *[1] * len(grid), 3 * (1 + len(grid)))
    np.testing.assert_allclose(actual.reshape(2, 3, -1), np.stack(expected, axis=-1), atol=1e-6)


@given(st.integers(8, 40), st.integers(0, 2**16))
def test_delta_features_match_their_equation(length, seed):
    signals = np.random.default_rng(seed).normal(size=(2, length, 2))
    first = np.gradient(signals, axis=1)
    deltas = [each / np.sqrt(np.mean(each**2, axis=1, keepdims=True)) for each in (first, np.gradient(first, axis=1))]
    actual = ops.convert_to_numpy(DeltaFeatures()(signals.astype("float32")))
    np.testing.assert_allclose(actual, np.concatenate([signals, *deltas], axis=-1), atol=1e-5)


@pytest.mark.parametrize("model_class", [kc.CapsRegressor, kc.ConvRegressor])
@pytest.mark.parametrize(
    ("shape", "preset"),
    [((5, 2), "compact"), ((6, 9, 7, 1), "compact"), ((20, 20, 1), "efficient"), ((40, 1), "deep"), ((20, 1), "paper")],
)
def test_every_preset_and_modality_builds_and_round_trips(model_class, shape, preset):
    config = model_class(shape, 2, preset=preset).get_config()
    assert (restored := model_class.from_config(config)).get_config() == config
    assert restored.output["value"].shape == (None, 2)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(48, 1), (16, 16, 1)])
def test_position_and_amplitude_of_a_peak_are_learned(shape):
    rng, coordinates = np.random.default_rng(0), np.indices(shape)[0]
    y = rng.uniform((3, 0.5), (shape[0] - 4, 1), (700, 2))
    center, amplitude = y.T.reshape(2, -1, *[1] * len(shape))
    x = amplitude * np.exp(-((coordinates - center) ** 2) / 4) + rng.normal(0, 0.02, (700, *shape))
    model = kc.CapsRegressor(shape, 2)
    model.compile()
    model.fit(x[:600], y[:600], epochs=15, verbose=0)
    assert (compute_r2(model.predict(x[600:], verbose=0), y[600:]) > 0.9).all()


def test_collapse_is_not_diagnosed_before_the_last_layer_has_left_zero(model):
    constant_predictions = np.zeros_like(Y[:48])
    assert kc.CapsRegressor((3,), 2).diagnose_collapse(constant_predictions, Y[:48]) is None
    assert "same for every input" in model.diagnose_collapse(constant_predictions, Y[:48])
    assert model.diagnose_collapse(model.predict(X[:48], verbose=0), Y[:48]) is None
