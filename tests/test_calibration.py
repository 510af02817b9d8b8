"""Probability calibration and out-of-distribution rejection."""

import contextlib
import io
import json
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from runtimes import compute_named_outputs
from scipy import special
from synthetic_data import generate_glyphs, save_npz

import keras_capsnet as kc
from keras_capsnet.calibration import out_of_distribution
from keras_capsnet.calibration.mahalanobis import MahalanobisDistance, Rows
from keras_capsnet.evaluation.scoring import predict_outputs
from keras_capsnet.tasks.classification.calibration import ClassCalibration
from keras_capsnet.tasks.classification.target import create_target

SHAPE = (16, 16, 3)
CALIBRATION_SET, (X, Y) = generate_glyphs(600, 3, SHAPE, seed=1), generate_glyphs(1000, 3, SHAPE, seed=2)
OOD_IMAGES = np.concatenate([np.random.default_rng(0).integers(0, 256, (8, *SHAPE)), np.full((2, *SHAPE), 255)])


def copy_model(model):
    copy = model.from_config(model.get_config())
    copy.set_weights(model.get_weights())
    return copy


@pytest.fixture(scope="module")
def calibrated_model(trained_model):
    (model := copy_model(trained_model)).calibrate(*CALIBRATION_SET)
    return model


@given(st.integers(12, 60), st.integers(1, 40), st.integers(1, 4), st.integers(0, 2**16))
def test_mahalanobis_distance_matches_the_cross_validated_reference(count, feature_count, num_classes, seed):
    rng = np.random.default_rng(seed)
    vectors, classes = rng.normal(3, 2, (count, feature_count)).astype("float32"), np.arange(count) % num_classes
    rows = Rows(classes, np.arange(count), np.ones(count))
    distance, held_out_scores = MahalanobisDistance.fit(vectors, rows, num_classes, 32, is_isotropic=True)
    points, rank = vectors.astype(float) * distance.scale, distance.directions.shape[1]
    offsets = points - np.array([points[classes == each].mean(axis=0) for each in classes])
    folds = np.arange(count) // num_classes % 10

    def compute_reference_score(index, fold):
        members, others = points[(classes == classes[index]) & (folds != fold)], offsets[classes != classes[index]]
        shrinkage = 2 / (2 + len(members))
        covariance = (1 - shrinkage) * np.atleast_2d(np.cov(members.T, bias=True))
        variances, axes = np.linalg.eigh(covariance + shrinkage * others.T @ others / max(len(others), 1))
        floor = (0.004 * variances.sum() + variances[: feature_count - rank].sum()) / feature_count + 1e-8
        covariance = (axes[:, -rank:] * variances[-rank:]) @ axes[:, -rank:].T + floor * np.eye(feature_count)
        offset = points[index] - members.mean(axis=0)
        return np.log(floor * offset @ np.linalg.solve(covariance, offset) + 1e-4 * offset @ offset + 1e-8)

    expected = [compute_reference_score(index, fold) for index, fold in enumerate(folds)]
    np.testing.assert_allclose(held_out_scores, expected, atol=2e-3)
    actual = distance(tf.constant(vectors), tf.one_hot(classes, num_classes))
    np.testing.assert_allclose(actual, [compute_reference_score(index, 9) for index in range(count)], atol=0.05)


def create_table(features, labels):
    """Return the rows of `ClassCalibration.fit` for examples without views."""
    return {**features, "labels": labels, "examples": np.arange(len(labels)), "view_types": np.zeros(len(labels), int)}


@pytest.mark.parametrize("rare_count", [3, 25])
def test_rare_class_is_not_rejected_for_its_low_frequency_or_larger_variance(rare_count):
    rng, target = np.random.default_rng(0), create_target(2)
    mixtures = rng.normal(size=(2, 30, 200)) / np.arange(1, 31)[:, None]

    def generate_features(classes):
        parts = np.einsum("nk,nkd->nd", rng.normal(size=(len(classes), 30)), mixtures[classes])
        parts += rng.normal(0, 0.05, parts.shape) * (1 + 2 * classes[:, None])
        scores = np.eye(2)[classes] * rng.uniform(0.7, 0.95, (len(classes), 1)) - 0.15 * classes[:, None] + 0.16
        return {"scores": np.float32(scores), "parts": np.float32(parts), "texture": np.float32(parts[:, :20])}

    rates = []
    for _ in range(8):  # the rate of one calibration on three examples varies widely
        classes = 1 * (rng.permutation(150) < rare_count)
        with pytest.warns(UserWarning, match="needs 19 .* '1' has 3") if rare_count < 19 else contextlib.nullcontext():
            calibration = ClassCalibration.fit(create_table(generate_features(classes), np.eye(2)[classes]), target)
        features = {name: tf.constant(each) for name, each in generate_features(np.arange(1000) % 2).items()}
        rates.append(np.mean(np.reshape(calibration.compute_familiarity(features, target) < 0.01, (-1, 2)), axis=0))
    assert np.mean(rates, axis=0).max() < 0.05


@pytest.mark.parametrize("multi_label", [False, True])
def test_calibration_recovers_the_true_probabilities(multi_label):
    rng, target = np.random.default_rng(0), create_target(4, None, multi_label)
    scores = rng.uniform(0.02, 0.98, (4000, 4)).astype("float32")
    true_probabilities = (special.expit if multi_label else lambda logits: special.softmax(logits, axis=1))(
        2.5 * special.logit(scores) - 1
    )
    y = (
        rng.random(true_probabilities.shape) < true_probabilities
        if multi_label
        else np.eye(4)[(true_probabilities.cumsum(axis=1) > rng.random((4000, 1))).argmax(axis=1)]
    )
    outputs = {"scores": scores, "parts": scores, "texture": scores}
    fitted_calibration = ClassCalibration.fit(create_table(outputs, y.astype("float32")), target)
    assert (
        np.abs(fitted_calibration.compute_probabilities(tf.constant(scores), target) - true_probabilities).mean() < 0.01
    )


@pytest.mark.parametrize("count", [12, 40, 2000])
def test_false_rejection_rate_is_one_percent_for_any_calibration_set_size(count):
    rng = np.random.default_rng(0)
    thresholds = [
        np.interp(0.01, *out_of_distribution._fit_knots(rng.exponential(size=count))[::-1, ::-1]) for _ in range(300)
    ]
    assert np.exp(-np.array(thresholds)).mean() == pytest.approx(0.01, abs=0.004)


def test_familiarity_is_a_quantile_of_in_distribution_examples(calibrated_model):
    familiarity, probabilities = calibrated_model.familiarity(X), calibrated_model.probabilities(X)
    assert [np.mean(familiarity < quantile) for quantile in (0.01, 0.1, 0.5)] == pytest.approx(
        [0.01, 0.1, 0.5], rel=0.4, abs=0.01
    )
    assert calibrated_model.familiarity(OOD_IMAGES).max() < 1e-3
    assert np.array_equal(probabilities.argmax(axis=1), calibrated_model.predict(X, verbose=0).argmax(axis=1))
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-5) and probabilities.max() < 1


def compress_jpeg(image):
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=75)
    return np.asarray(Image.open(file))


def test_imperceptible_changes_stay_known(calibrated_model):
    x = X[:300]
    for changed in (x + 2, x + np.random.default_rng(0).normal(0, 2, x.shape), np.array(list(map(compress_jpeg, x)))):
        assert np.mean(calibrated_model.familiarity(changed) >= 0.01) >= 0.95


@pytest.mark.slow
def test_only_the_augmentation_of_training_counts_as_in_distribution(trained_model):
    model, flipped = copy_model(trained_model), X[:200, :, ::-1]
    known_fractions = []
    for augmentation in (None, kc.data.Augmentation(0, flip=True)):
        model.calibrate(*(array[:150] for array in CALIBRATION_SET), augmentation=augmentation)
        known_fractions.append(
            np.mean(model.familiarity(flipped[model.predict(flipped, verbose=0).argmax(1) == Y[:200]]) >= 0.01)
        )
    assert known_fractions[0] < 0.5 < 0.85 < known_fractions[1]
    with pytest.raises(kc.UserError, match="augmentation must be"):
        model.calibrate(*CALIBRATION_SET, augmentation={"flip": True})


@pytest.mark.slow
def test_calibration_warns_of_a_class_with_too_few_examples(trained_model):
    model, (x, y) = copy_model(trained_model), (array[:90] for array in CALIBRATION_SET)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.calibrate(x, y)
    with pytest.warns(UserWarning, match="known_threshold=0.001.* needs 199 .* below 0.5%"):
        model.calibrate(x, y, known_threshold=0.001)
    with pytest.warns(UserWarning, match="'<script>' has 0"):
        model.calibrate(x[y != 1], y[y != 1])
    assert np.isfinite(model.familiarity(x)).all()


def test_known_threshold_is_validated_and_saved(calibrated_model, trained_model, tmp_path):
    calibrated_model.save(tmp_path / "model.keras")
    (model := keras.models.load_model(tmp_path / "model.keras")).known_threshold = 0.2
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    outputs = predict_outputs(model, X[:100])
    assert (model.known_threshold, calibrated_model.known_threshold, trained_model.known_threshold) == (0.2, 0.01, None)
    assert np.array_equal(outputs["known"], outputs["familiarity"] >= 0.2) and 0.6 < outputs["known"].mean() < 0.95
    for value in (0, 5, "0.1", True, np.nan):
        with pytest.raises(kc.UserError, match="known_threshold must be"):
            model.calibrate(X, Y, known_threshold=value)
    with pytest.raises(kc.UserError, match="not calibrated"):
        trained_model.known_threshold = 0.1


@pytest.mark.slow
def test_commands_and_exports_take_known_threshold(run_cli, tmp_path):
    save_npz("data.npz", 200)
    status, _, stderr = run_cli("train", "data.npz", "--epochs", 2, "--known-threshold", 0.02, "--out", "run")
    assert status == 0 and "warning: With known_threshold=0.02" in stderr
    assert json.loads((tmp_path / "run/saved_model/1/assets.extra/model.json").read_text())["known_threshold"] == 0.02
    rows = json.loads(run_cli("predict", "run", "data.npz", "--json", "--known-threshold", 0.5)[1])
    expected = [row["familiarity"] >= 0.5 for row in rows]
    assert [row["known"] for row in rows] == expected and 0 < sum(expected) < len(rows)
    assert run_cli("export", "run", "served", "--known-threshold", 0.5)[0] == 0
    served = tf.saved_model.load("served/1").signatures["serving_default"](inputs=np.float32(np.load("data.npz")["x"]))
    assert np.array_equal(served["known"], served["familiarity"] >= 0.5)
    for arguments in (
        ("evaluate", "run", "data.npz", "--known-threshold", 2),
        ("train", "data.npz", "--no-calibrate", "--known-threshold", 0.1),
    ):
        status, _, stderr = run_cli(*arguments)
        assert status == 2 and "known_threshold" in stderr


def test_calibration_is_invariant_to_input_format_and_duplicates(trained_model):
    model, (x, y) = copy_model(trained_model), (array[:36] for array in CALIBRATION_SET)
    input_formats = [
        (x, y),
        (np.tile(x, (3, 1, 1, 1)), np.eye(3)[np.tile(y, 3)]),
        (tf.data.Dataset.from_tensor_slices((x[::-1], y[::-1])).batch(20),),
        (((x[start : start + 18], y[start : start + 18]) for start in (0, 18)),),
    ]
    results = []
    for input_format in input_formats:
        model.calibrate(*input_format)
        results.append(model.familiarity(np.concatenate([X[:200], OOD_IMAGES])))
    np.testing.assert_allclose(results[1:], [results[0]] * 3, atol=2e-3)
    assert np.mean(results[0][:200] < 0.01) < 0.04 and results[0][200:].max() < 0.01
    for arguments, message in (((x[:5], y[:5]), "8 different"), ((x,), "needs labels"), ((x / 255, y), "Scale them")):
        with pytest.raises(ValueError, match=message):
            model.calibrate(*arguments)


def test_calibration_is_saved_with_weights_and_invalidated_by_training(calibrated_model, trained_model, tmp_path):
    calibrated_model.save(tmp_path / "model.keras")
    calibrated_model.save_weights(tmp_path / "model.weights.h5")
    (restored := kc.CapsNet(SHAPE, 3)).load_weights(tmp_path / "model.weights.h5")
    for model in (keras.models.load_model(tmp_path / "model.keras"), restored):
        np.testing.assert_array_equal(model.familiarity(X[:9]), calibrated_model.familiarity(X[:9]))
    restored(X[:4].astype("float32"), training=True)  # updates the batch normalization statistics
    restored.save(tmp_path / "model.keras")
    assert keras.models.load_model(tmp_path / "model.keras").calibration is None
    for model, cause in ((restored, "trained further"), (trained_model, "not calibrated")):
        with pytest.raises(ValueError, match=rf"{cause}.*model\.calibrate\(x, y\)"):
            model.probabilities(X[:1])


@pytest.mark.parametrize(
    ("model_class", "shape", "multi_label"), [(kc.CapsNet, (5,), True), (kc.ConvNet, (24, 2), False)]
)
@pytest.mark.slow
def test_small_calibration_set_detects_outliers_in_tables_and_signals(model_class, shape, multi_label):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, *shape)).astype("float32")
    y = (x.reshape(500, -1)[:, :2] > 0).astype("float32") if multi_label else (x[:, :, 0].mean(axis=1) > 0).astype(int)
    model = model_class(shape, 2, multi_label=multi_label, architecture={"stem": [(16, 1, 1)], "pool_size": None})
    model.compile()
    model.fit(x[:200], y[:200], epochs=3, verbose=0)
    model.calibrate(x[200:240], y[200:240])
    outliers = x[:20].copy()
    outliers[..., -1] = 12
    assert np.mean(model.familiarity(x[240:]) < 0.01) < 0.05 and np.mean(model.familiarity(outliers) < 0.01) > 0.8
    if multi_label:
        assert np.mean(kc.explain.out_of_place(model, outliers).argmax(axis=1) == 4) > 0.8


@pytest.mark.slow
def test_cli_and_all_exports_give_the_same_calibrated_outputs(calibrated_model, trained_model, run_cli, tmp_path):
    x, y = np.concatenate([X[:4], OOD_IMAGES[:2]]).astype("float32"), np.array(calibrated_model.class_names)[Y[:6]]
    probabilities, familiarity = calibrated_model.probabilities(x), calibrated_model.familiarity(x)
    expected = {"probability": probabilities.max(axis=1), "familiarity": familiarity, "known": [1, 1, 1, 1, 0, 0]}
    calibrated_model.save("model.keras")
    trained_model.save("plain.keras")
    np.savez("data.npz", x=x, y=y)
    rows = json.loads(run_cli("predict", "model.keras", "data.npz", "--json")[1])
    assert list(json.loads(run_cli("predict", "plain.keras", "data.npz", "--json")[1])[0]) == ["path", "label", "score"]
    served_outputs = tf.saved_model.load(kc.export_saved_model(calibrated_model, "served")).signatures[
        "serving_default"
    ](inputs=x)
    converted_outputs = [
        compute_named_outputs(getattr(kc.export, f"export_{export_format}")(calibrated_model, tmp_path), x)
        for export_format in ("litert", "onnx")
    ]
    for outputs in ({name: [row[name] for row in rows] for name in expected}, served_outputs, *converted_outputs):
        np.testing.assert_allclose([np.float32(outputs[name]) for name in expected], list(expected.values()), atol=2e-3)
    for outputs in converted_outputs:
        assert next(iter(outputs)) == "scores"
        np.testing.assert_allclose(outputs["probabilities"], probabilities, atol=1e-4)


def test_slightly_scrambled_faces_keep_their_parts_separate():
    from scipy import ndimage

    images = kc.data.faces.jumbled(40, distance=3)
    assert np.mean([ndimage.label(image > 128)[1] == 4 for image in images]) > 0.85


def test_random_backbone_layers_are_disabled_during_inference():
    backbone = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.RandomFlip(), keras.layers.Conv2D(4, 3)])
    model, x = kc.CapsNet((8, 8, 1), 2, backbone=backbone), np.random.default_rng(0).random((12, 8, 8, 1))
    model.calibrate(x, np.arange(12) % 2)
    assert np.array_equal(model.familiarity(x), model.familiarity(x))
    np.testing.assert_allclose(np.linalg.norm(model.encode(x), axis=-1), model.predict(x, verbose=0), rtol=1e-5)
