"""SavedModel exports, called as TF Serving calls them."""

import base64
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import processes
import pytest
import tensorflow as tf
from PIL import Image
from synthetic_data import generate_glyphs
from tensorflow.core.protobuf import config_pb2, saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

import keras_capsnet as kc
from keras_capsnet.export import inference, saved_model, signatures
from keras_capsnet.train import runs

X, Y = generate_glyphs(17, 3, (16, 16, 3), seed=1)
X = X.astype("float32")
PNGS = [tf.io.encode_png(image.astype("uint8")).numpy() for image in X]
BASE64_PNGS = [base64.b64encode(png).decode() for png in PNGS]


@pytest.fixture(scope="module")
def version_directory(trained_model, tmp_path_factory):
    return kc.export_saved_model(trained_model, tmp_path_factory.mktemp("models") / "glyphs")


@pytest.fixture(scope="module")
def meta_graph(version_directory):
    return saved_model_pb2.SavedModel.FromString((version_directory / "saved_model.pb").read_bytes()).meta_graphs[0]


@pytest.mark.skipif(sys.platform != "linux", reason="loads the Linux wheel's libraries")
def test_cpp_loader_runs_every_signature(trained_model, version_directory, meta_graph):
    def build_request(signature_name, value, *output_names):
        signature = meta_graph.signature_def[signature_name]
        (input_info,) = signature.inputs.values()
        tensor_names = [signature.outputs[name].name for name in output_names]
        return {"input": input_info.name, "value": value, "outputs": tensor_names}

    requests = [
        build_request("predict_bytes", [base64.b64encode(b"no image").decode()], "label"),
        build_request("predict_bytes", BASE64_PNGS, "scores", "class_id", "label"),
        build_request("serving_default", X.tolist(), "scores", "class_id", "label"),
        build_request("serving_default", X[:1].tolist(), "scores"),
        build_request("reconstruct", X.tolist(), "capsules", "reconstruction"),
    ]
    loader = [sys.executable, Path(__file__).with_name("cpp_loader.py"), version_directory]
    stdout = subprocess.run(loader, input=json.dumps(requests), stdout=subprocess.PIPE, text=True, check=True).stdout
    error, bytes_response, float_response, (single_scores,), (capsules, reconstructions) = json.loads(stdout)
    expected_scores = trained_model.predict(X, verbose=0)
    assert "Unknown image file format" in error
    for scores, class_ids, labels in (bytes_response, float_response):
        np.testing.assert_allclose(scores, expected_scores, atol=2e-4)
        assert class_ids == Y.tolist() and labels == [trained_model.class_names[label] for label in Y]
    np.testing.assert_allclose(single_scores, expected_scores[:1], atol=2e-4)
    np.testing.assert_allclose(capsules, trained_model.encode(X), atol=2e-4)
    np.testing.assert_allclose(reconstructions, trained_model.reconstruct(X), atol=0.05)


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on the PATH")
def test_model_server_returns_correct_labels_over_rest(trained_model, version_directory, tmp_path):
    rest_port, grpc_port = processes.find_free_port(), processes.find_free_port()
    options = [f"--rest_api_port={rest_port}", f"--port={grpc_port}", f"--model_base_path={version_directory.parent}"]
    server = processes.start_process(*options, "--model_name=glyphs", program=["tensorflow_model_server"])
    try:
        processes.wait_for_line(server, "Exporting HTTP/REST API")
        for index, png in enumerate(PNGS):
            (tmp_path / f"{index:02}.png").write_bytes(png)
        client = [sys.executable, Path(__file__).parent.parent / "saved_models" / "client.py"]
        url = f"http://127.0.0.1:{rest_port}/v1/models/glyphs"
        [(stdout, _)] = processes.wait_for_exit(
            processes.start_process(url, *sorted(tmp_path.glob("*.png")), program=client)
        )
        assert [line.split("\t")[1] for line in stdout.splitlines()] == [
            trained_model.class_names[label] for label in Y
        ]
    finally:
        server.kill()


def test_graph_is_inference_only_with_a_dynamic_batch_axis(trained_model, version_directory, meta_graph):
    assert b"_XlaMustCompile" not in (version_directory / "saved_model.pb").read_bytes()
    op_types = {node.op for function in meta_graph.graph_def.library.function for node in function.node_def}
    assert not op_types & {"Rsqrt", "PyFunc"}
    variables = tf.train.list_variables(str(version_directory / "variables" / "variables"))
    assert sum(np.prod(shape) for _, shape in variables) < trained_model.count_params()
    for name in ("serving_default", "predict_bytes", "reconstruct"):
        signature = meta_graph.signature_def[name]
        tensor_infos = (*signature.inputs.values(), *signature.outputs.values())
        assert all(info.tensor_shape.dim[0].size == -1 for info in tensor_infos)


def test_warmup_requests_parse_and_run_for_every_signature(version_directory):
    loaded, signature_names = tf.saved_model.load(version_directory), set()
    for record in tf.data.TFRecordDataset(str(version_directory / "assets.extra" / "tf_serving_warmup_requests")):
        request = prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
        signature_names.add(name := request.model_spec.signature_name)
        loaded.signatures[name](**{key: tf.constant(tf.make_ndarray(value)) for key, value in request.inputs.items()})
    assert signature_names == set(loaded.signatures)


def test_predict_bytes_matches_predict_command_on_resized_images(trained_model, version_directory, run_cli, tmp_path):
    trained_model.save("model.keras")
    for index, image in enumerate(X):
        Image.fromarray(image.astype("uint8")).resize((20 + 9 * index, 50)).save(tmp_path / f"{index:02}.jpg")
    paths = sorted(tmp_path.glob("*.jpg"))
    rows = json.loads(run_cli("predict", "model.keras", *paths, "--json")[1])
    predict_bytes = tf.saved_model.load(version_directory).signatures["predict_bytes"]
    outputs = predict_bytes(tf.constant([path.read_bytes() for path in paths]))
    assert [row["label"] for row in rows] == [label.decode() for label in outputs["label"].numpy()]
    np.testing.assert_allclose([row["score"] for row in rows], np.max(outputs["scores"], axis=1), atol=2e-4)


def test_predict_bytes_rescales_pixels_to_value_range(tmp_path):
    model = kc.CapsNet((16, 16, 3), 3, value_range=(-1, 1), routing="attention", reconstruction_weight=0)
    loaded = tf.saved_model.load(kc.export_saved_model(model, tmp_path))
    scores = loaded.signatures["predict_bytes"](tf.constant(PNGS))["scores"]
    np.testing.assert_allclose(scores, model.predict(X / 127.5 - 1, verbose=0), rtol=1e-3)
    assert "reconstruct" not in loaded.signatures


def test_multi_label_signal_model_serves_labels_and_presence(tmp_path):
    model = kc.CapsNet((30, 2), 3, multi_label=True, class_names="abc")
    model.get_layer("primary").bias.assign(np.random.default_rng(1).normal(0, 9, 256))
    model.get_layer("capsules").kernel.assign(model.get_layer("capsules").kernel * np.reshape([9, 0, 9], (3, 1, 1, 1)))
    loaded = tf.saved_model.load(kc.export_saved_model(model, tmp_path))
    assert set(loaded.signatures) == {"serving_default", "reconstruct"}
    outputs = loaded.signatures["serving_default"](tf.ones((1, 30, 2)))
    assert outputs["labels"].numpy().tolist() == [[b"a", b"", b"c"]]
    assert outputs["present"].numpy().tolist() == [[1, 0, 1]]


def test_concurrent_exports_get_distinct_versions(tmp_path):
    base_directory, sources = tmp_path / "models", [tmp_path / f"staging{index}" for index in range(20)]
    for directory in (*sources, base_directory / "7"):
        directory.mkdir(parents=True)
        (directory / "name").write_text(directory.name)
    with ThreadPoolExecutor(8) as pool:
        versions = list(pool.map(lambda source: saved_model._publish_version(source, base_directory), sources))
    assert sorted(int(version.name) for version in versions) == list(range(8, 28))
    assert [(version / "name").read_text() for version in versions] == [source.name for source in sources]


def test_export_that_differs_from_keras_is_discarded(trained_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        inference, "build_inference_model", lambda model: kc.CapsNet((16, 16, 3), 3, reconstruction_weight=0)
    )
    with pytest.raises(ValueError, match="differs from the Keras model"):
        kc.export_saved_model(trained_model, tmp_path)
    assert not list(tmp_path.iterdir())


def run_without_shape_check(version_directory, signature_name, value):
    """Feed `value` to a signature as TF Serving does. `Session.run` would validate its shape first."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(version_directory)).signature_def[
            signature_name
        ]
        options = config_pb2.CallableOptions(feed=[info.name for info in signature.inputs.values()])
        options.fetch.append(signature.outputs["scores" if "scores" in signature.outputs else "capsules"].name)
        return session._make_callable_from_options(options)(value)[0]


@pytest.mark.parametrize("signature_name", ["serving_default", "reconstruct"])
def test_graph_rejects_wrong_input_shape(version_directory, signature_name):
    assert len(run_without_shape_check(version_directory, signature_name, X[:2])) == 2
    for shape in ((1, 32, 32, 3), (4, 8, 8, 3), (1, 16, 16, 6), (16, 16, 3)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"not compatible with expected shape \[\?,16,16,3\]"):
            run_without_shape_check(version_directory, signature_name, np.ones(shape, "float32"))


def test_graph_rejects_wrong_scale_and_accepts_dark_images(version_directory):
    predict = tf.saved_model.load(version_directory).signatures["serving_default"]
    assert predict(inputs=X // 100)["scores"].shape == predict(inputs=0 * X)["scores"].shape == (17, 3)
    for inputs in (X / 255, X * 256):
        with pytest.raises(tf.errors.InvalidArgumentError, match="takes values from 0 to 255"):
            predict(inputs=inputs)


def test_outputs_and_metadata_contain_class_names(trained_model, version_directory):
    outputs = tf.saved_model.load(version_directory).signatures["serving_default"](inputs=X[:2])
    served_names = [tuple(name.decode() for name in row) for row in outputs["class_names"].numpy()]
    metadata = json.loads((version_directory / "assets.extra" / "model.json").read_text())
    assert served_names == [trained_model.class_names] * 2 == [tuple(metadata["class_names"])] * 2


DARK_IMAGES = (20 + X[..., :1] // 6).astype("uint8")
PIXEL_SCALE_CASES = {  # (the training array, the pixels in the image file)
    "dark": (DARK_IMAGES, DARK_IMAGES),
    "dark, from 0 to 1": (DARK_IMAGES / 255, DARK_IMAGES),
    "from -1 to 1": (DARK_IMAGES / 127.5 - 1, DARK_IMAGES),
    "12 bits": (DARK_IMAGES * np.float32(60), DARK_IMAGES * np.uint16(60)),
    "dark, 16 bits": (DARK_IMAGES.astype("uint16"), DARK_IMAGES.astype("uint16")),
}


@pytest.mark.parametrize("case", PIXEL_SCALE_CASES)
def test_image_file_gets_same_scores_as_training_array(case, run_cli):
    x, file_pixels = PIXEL_SCALE_CASES[case]
    model = kc.CapsNet(
        (16, 16, 1), 3, reconstruction_weight=0, routing_iterations=1, architecture={"stem": [[4, 3, 2]]}
    )
    model.compile()
    model.fit(x, Y, verbose=0)
    model.save("model.keras")
    Image.fromarray(file_pixels[0, ..., 0]).save(path := Path("image.png"))
    predict_bytes = signatures.build_signatures(runs.load_model("model.keras"))["predict_bytes"]
    scores = predict_bytes({"image_bytes": tf.constant([path.read_bytes()])})["scores"]
    expected = model.predict(x[:1], verbose=0)
    np.testing.assert_allclose(scores, expected, rtol=1e-3)
    rows = json.loads(run_cli("predict", "model.keras", path, "--json")[1])
    assert rows[0]["score"] == pytest.approx(expected.max(), rel=0.02)
