"""Models with several named inputs."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from synthetic_data import generate_glyphs

import keras_capsnet as kc

SHAPES = {"image": (8, 8, 1), "columns": (2,)}


def generate_examples(count, seed=0):
    """Return inputs, and labels of which the image and the columns each determine one bit."""
    images, image_bits = generate_glyphs(count, 2, SHAPES["image"], seed)
    columns = np.random.default_rng(seed + 1).normal((0, 500), (1, 100), (count, 2)).astype("float32")
    return {"image": images, "columns": columns}, 2 * image_bits + (columns[:, 1] > 500)


X, Y = generate_examples(200, seed=5)


@pytest.fixture(scope="module")
def classifier():
    keras.utils.set_random_seed(0)
    model, (x, y) = kc.CapsNet(SHAPES, 4), generate_examples(512)
    model.compile()
    model.fit({**x, "columns": pd.DataFrame(x["columns"], columns=["age", "dose"])}, y, epochs=5, verbose=0)
    model.calibrate(*generate_examples(100, seed=2))
    return model


def test_classifier_uses_both_inputs_and_reloads(classifier, tmp_path):
    assert np.mean(classifier.predict(X, verbose=0).argmax(axis=1) == Y) > 0.85
    assert classifier.reads["image"].value_range == (0, 255) and classifier.reads["columns"].columns == ("age", "dose")
    classifier.save(tmp_path / "model.keras")
    reordered = {"columns": pd.DataFrame(X["columns"][:, ::-1], columns=["dose", "age"]), "image": X["image"][..., 0]}
    restored = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(restored.probabilities(reordered), classifier.probabilities(X), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (X["image"], "dict with the keys"),
        ({"image": X["image"]}, r"received \['image'\]"),
        ({**X, "columns": X["columns"][:5]}, "same number of examples"),
        ({**X, "columns": X["columns"] * np.nan}, "input 'columns'.*nan"),
        ({**X, "image": X["image"] / 255}, "input 'image'"),
    ],
)
def test_invalid_inputs_are_named(classifier, inputs, message):
    with pytest.raises(kc.UserError, match=message):
        classifier.predict(inputs)


def test_options_apply_to_each_input():
    overrides = {"capsule_dim": 4, "image": {"stem": [[4, 3, 2]]}}
    model = kc.ConvNet(SHAPES, 2, value_range={"image": (0, 16)}, architecture=overrides)
    assert [len(model.architecture[name].stem) for name in SHAPES] == [1, 1] and model.reads["image"].value_range == (
        0,
        16,
    )
    assert list(model.feature_extractor.feature_levels) == [
        "columns_stem_0",
        "columns_primary",
        "image_stem_0",
        "image_primary",
    ]


@pytest.mark.slow
def test_regressor_trains_on_a_dataset():
    model, (x, y) = kc.CapsRegressor(SHAPES), generate_examples(512)
    model.compile()
    model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(32), validation_data=(X, Y), epochs=8, verbose=0)
    assert np.abs(model.predict(X, verbose=0)[:, 0] - Y).mean() < 0.3


@pytest.mark.slow
def test_exports_take_the_input_names(classifier, tmp_path):
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter

    inputs = {name: values.astype("float32") for name, values in X.items()}
    served = tf.saved_model.load(kc.export_saved_model(classifier, tmp_path)).signatures["serving_default"]
    litert = Interpreter(str(kc.export.export_litert(classifier, tmp_path))).get_signature_runner()
    [onnx] = onnxruntime.InferenceSession(kc.export.export_onnx(classifier, tmp_path)).run(["scores"], inputs)
    for scores in (served(**inputs)["scores"], litert(**inputs)["scores"], onnx):
        np.testing.assert_allclose(scores, classifier.predict(X, verbose=0), atol=1e-4)
