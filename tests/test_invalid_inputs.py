"""An invalid input gets no label and does not affect the other inputs of its batch."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from runtimes import compute_named_outputs
from synthetic_data import generate_glyphs

import keras_capsnet as kc
from keras_capsnet.export import inference, signatures, verification
from keras_capsnet.schema import InputSchema
from keras_capsnet.tasks.inference import create_inference_function

NODATA = -3.4028235e38
X = generate_glyphs(6, 3, (16, 16, 3), seed=1)[0].astype("float32")


@pytest.fixture(scope="module")
def calibrated_model(trained_model):
    model = trained_model.from_config(trained_model.get_config())
    model.set_weights(trained_model.get_weights())
    model.calibrate(*generate_glyphs(120, 3, (16, 16, 3), seed=2))
    return model


@pytest.fixture(scope="module")
def serving_signatures(calibrated_model, tmp_path_factory):
    return tf.saved_model.load(kc.export_saved_model(calibrated_model, tmp_path_factory.mktemp("export"))).signatures


def corrupt_inputs(inputs):
    inputs = inputs.copy()
    inputs[1:5, 3, 3, 0] = np.nan, np.inf, NODATA, 1e20
    return inputs


def assert_only_valid_rows_are_scored(outputs, expected, is_valid):
    assert np.asarray(outputs["valid"]).tolist() == is_valid
    for name in outputs.keys() - {"class_names"}:
        values, fill_value = np.asarray(outputs[name]), {"label": b"", "class_id": -1}.get(name, 0)
        assert (values[np.logical_not(is_valid)] == fill_value).all(), name
        reference = np.asarray(expected[name])[is_valid]
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values[is_valid], reference, rtol=1e-3, atol=2e-3, err_msg=name)
        else:
            np.testing.assert_array_equal(values[is_valid], reference, name)


@pytest.mark.parametrize("signature", ["serving_default", "reconstruct"])
def test_saved_model_validates_each_example_independently(serving_signatures, signature):
    serve, expected = serving_signatures[signature], serving_signatures[signature](inputs=X)
    assert_only_valid_rows_are_scored(serve(inputs=corrupt_inputs(X)), expected, [True, *[False] * 4, True])
    scales = np.reshape([1, 256, 256, 1 / 255, 256, 1], (6, 1, 1, 1)).astype("float32")
    assert_only_valid_rows_are_scored(serve(inputs=X * scales), expected, [True, *[False] * 4, True])
    with pytest.raises(tf.errors.InvalidArgumentError, match="NaN, infinite or extreme"):
        serve(inputs=corrupt_inputs(X)[1:5])
    assert serve(inputs=X[:0])["valid"].shape == (0,)


def test_undecodable_file_does_not_fail_its_batch(serving_signatures):
    files = [tf.io.encode_png(image.astype("uint8")).numpy() for image in X]
    files[0], files[2], files[3] = b"no image", files[2][:60], b""
    outputs = serving_signatures["predict_bytes"](tf.constant(files))
    assert_only_valid_rows_are_scored(
        outputs, serving_signatures["serving_default"](inputs=X), [False, True, False, False, True, True]
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="None of the image files"):
        serving_signatures["predict_bytes"](tf.constant(files[2:4]))


@pytest.mark.parametrize("export_format", ["litert", "onnx"])
@pytest.mark.slow
def test_converted_files_name_their_outputs_and_flag_invalid_inputs(calibrated_model, export_format, tmp_path):
    path = getattr(kc.export, f"export_{export_format}")(calibrated_model, tmp_path)
    outputs = compute_named_outputs(path, corrupt_inputs(X))
    assert list(outputs) == ["scores", "probabilities", "probability", "familiarity", "known", "valid"]
    assert_only_valid_rows_are_scored(
        outputs, create_inference_function(calibrated_model)(X), [True, *[False] * 4, True]
    )


@pytest.mark.parametrize("value", [NODATA, 1e20, 1e300])
def test_extreme_value_is_reported_by_the_api_and_the_cli(value, run_cli):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["slope", "elevation"])
    model = kc.CapsNet(InputSchema.from_shape((2,), columns=table.columns.tolist(), means=(0, 0), stds=(1, 1)), 2)
    table.loc[1, "elevation"] = value
    with pytest.raises(kc.UserError, match=r"index \(1, 1\), in the column 'elevation'"):
        model.predict(table)
    model.save("model.keras")
    table.to_csv("new.csv", index=False)
    status, stdout, stderr = run_cli("predict", "model.keras", "new.csv", "--json")
    assert status == 2 and "'elevation'" in stderr
    assert ["error" in row for row in json.loads(stdout)] == [row == 1 for row in range(20)]


def test_overflow_in_half_precision_is_an_error():
    model, x = kc.CapsNet((2,), 2, value_range=(0, 1), dtype="mixed_float16"), np.full((50, 2), 0.5)
    x[1, 0] = 9e5
    with pytest.raises(kc.UserError, match="index 1 are not finite"):
        model.predict_on_batch(x)


def test_large_magnitudes_are_scaled_without_overflow():
    (layer := kc.layers.ColumnScaling(1)).adapt(np.float32([[1e22], [3e22]]))
    assert layer.schema_fields["stds"] == pytest.approx([1e22], rel=1e-5)


def test_empty_batch_gives_empty_scores(trained_model):
    assert trained_model(X[:0])["scores"].shape == (0, 3)


def test_verification_detects_a_defect_in_any_output(calibrated_model):
    verifier, compute_outputs = verification.Verifier(calibrated_model), create_inference_function(calibrated_model)
    outputs = {name: np.asarray(values) for name, values in compute_outputs(verifier.inputs).items()}
    defects = [(name, np.zeros_like(values)) for name, values in outputs.items()]
    for name, values in (*defects, ("scores", outputs["scores"] / 2), ("known", outputs["valid"])):
        defective = {**outputs, name: values}
        with pytest.raises(kc.UserError, match=f"output '{name}'"):
            verifier.verify(
                lambda x, all_rows=defective: {key: array[: len(x)] for key, array in all_rows.items()}, compute_outputs
            )


def test_verification_runs_without_tf32_and_with_a_float32_tolerance():
    model, tf32_states = kc.CapsNet((4,), 2, dtype="mixed_float16"), []
    verifier = verification.Verifier(model)
    compute_outputs = inference.build_inference_function(verifier.reference)

    def compute_defective_outputs(inputs):
        tf32_states.append(tf.config.experimental.tensor_float_32_execution_enabled())
        return {**(outputs := compute_outputs(inputs)), "scores": outputs["scores"] * 0.98}

    with pytest.raises(kc.UserError, match="output 'scores'"):
        verifier.verify(compute_defective_outputs, compute_outputs)
    assert tf32_states == [False] and tf.config.experimental.tensor_float_32_execution_enabled()


def test_custom_model_is_served_in_float32_without_random_layers():
    inputs = keras.Input((4, 4, 2))
    outputs = kc.layers.CapsuleLength(dtype="mixed_float16")(keras.layers.RandomFlip(seed=0)(inputs))
    x = np.random.default_rng(0).random((16, 4, 4, 2), "float32")
    lengths = signatures.build_signatures(keras.Model(inputs, outputs))["serving_default"]({"inputs": x})["output_0"]
    assert lengths.dtype == tf.float32 and lengths.numpy() == pytest.approx(np.linalg.norm(x, axis=-1), abs=2e-3)
