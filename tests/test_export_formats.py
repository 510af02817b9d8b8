"""Each export format gives the Keras model's outputs in its own runtime."""

import keras
import numpy as np
import pytest
from runtimes import RUNTIMES
from synthetic_data import generate_glyphs

import keras_capsnet as kc
from keras_capsnet.schema import InputSchema

X = generate_glyphs(17, 3, (16, 16, 3), seed=1)[0].astype("float32")


@pytest.mark.parametrize("export_format", ["litert", "onnx"])
def test_export_command_writes_matching_file_and_does_not_overwrite_it(trained_model, export_format, run_cli):
    trained_model.save("model.keras")
    status, stdout, _ = run_cli("export", "model.keras", "out", "--format", export_format)
    assert status == 0
    for batch_size in (1, 17):
        scores = RUNTIMES[export_format](stdout.strip(), X[:batch_size])
        np.testing.assert_allclose(scores, trained_model.predict(X, verbose=0)[:batch_size], atol=1e-3)
    assert run_cli("export", "model.keras", "out", "--format", export_format)[0] == 2


@pytest.mark.parametrize("export_format", RUNTIMES)
@pytest.mark.slow
def test_export_matches_keras_with_max_pooling_of_odd_grid(export_format, tmp_path):
    architecture = {"padding": "valid", "max_pooling": True, "stem": [(8, 4, 2), (8, 3, 3)], "primary_kernel_size": 1}
    model = kc.CapsNet((16, 16, 3), 3, value_range=(0, 255), architecture=architecture)
    path = getattr(kc.export, f"export_{export_format}")(model, tmp_path)
    np.testing.assert_allclose(RUNTIMES[export_format](path, X), model.predict(X, verbose=0), atol=1e-4)


@pytest.mark.parametrize("export_format", RUNTIMES)
def test_export_matches_keras_for_custom_model_with_two_outputs(export_format, tmp_path):
    inputs = keras.Input((12, 12, 1))
    children = kc.layers.PrimaryCapsules(2, 4, 3, 2)(keras.layers.Conv2D(4, 3)(inputs))
    capsules = kc.layers.RoutedCapsules(3, 4)(children)
    reconstruction = kc.layers.ReconstructionDecoder((12, 12, 1), (8,))(kc.layers.CapsuleMask()(capsules))
    model = keras.Model(inputs, [kc.layers.CapsuleLength()(capsules), reconstruction])
    path, x = getattr(kc.export, f"export_{export_format}")(model, tmp_path), X[:, :12, :12, :1] / 255
    np.testing.assert_allclose(RUNTIMES[export_format](path, x), model(x)[0], atol=1e-4)


@pytest.mark.parametrize("export_format", RUNTIMES)
@pytest.mark.parametrize("case", ["grouped convolution", "table", "padded signals"])
@pytest.mark.slow
def test_export_matches_keras_without_xla(case, export_format, tmp_path):
    x = np.random.default_rng(0).random((3, *{"table": (2,), "padded signals": (9, 2)}.get(case, (6, 6, 2))), "float32")
    if case == "grouped convolution":
        model = kc.CapsNet(
            (6, 6, 2), 3, backbone=keras.Sequential([keras.layers.Conv2D(4, 3, groups=2) for _ in range(2)])
        )
    else:
        x[0, 5:] = 0
        input_schema = InputSchema.from_shape(x.shape[1:], means=(0.5, 9), stds=(0.1, 5), padded=case != "table")
        model = kc.CapsNet(input_schema, 3, architecture={"stem": [[4, 1, 1]]})
    model.get_layer("primary").gamma.assign(np.full(model.get_layer("primary").filters, 20))
    path = getattr(kc.export, f"export_{export_format}")(model, tmp_path)
    np.testing.assert_allclose(RUNTIMES[export_format](path, x), model.predict(x, verbose=0), atol=1e-4)
    assert b"_XlaMustCompile" not in (path / "saved_model.pb" if path.is_dir() else path).read_bytes()
