"""The command-line interface."""

import csv
import io
import json
import os
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import processes
import pytest
import tensorflow as tf
from synthetic_data import generate_glyphs, save_class_directories, save_npz

import keras_capsnet as kc
from keras_capsnet.recipe import Recipe


@pytest.mark.slow
def test_train_evaluate_predict_and_export(run_cli, tmp_path):
    save_class_directories(tmp_path / "photos", *generate_glyphs(300, 3, (16, 16, 3)), ["=cmd", "b", "c"])
    status, stdout, stderr = run_cli("train", "photos", "--epochs", 4, "--balanced", "--export", "served")
    assert status == 0 and "Epoch 4/4" in stderr and "Epoch" not in stdout
    run_directory = Path("runs/photos")
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert metrics["test_accuracy"] > 0.9 and metrics["train_seconds"] > 0
    assert len((run_directory / "history.csv").read_text().splitlines()) == 5
    assert Recipe.read(run_directory / "recipe.toml").balanced

    report = json.loads(run_cli("evaluate", run_directory, "photos", "--json")[1])
    assert (report["split"], report["examples"], report["accuracy"]) == ("test", 45, metrics["test_accuracy"])

    rows = list(csv.DictReader(io.StringIO(run_cli("predict", run_directory / "model.keras", "photos/=cmd")[1])))
    assert len(rows) == 100 and np.mean([row["label"] == "'=cmd" for row in rows]) > 0.9

    assert run_cli("train", "photos", "--epochs", 4, "--balanced", "--export", "served")[1] == stdout
    assert run_cli("export", run_directory, "served")[1] == "served/2\n"


def test_evaluate_matches_classes_by_name(trained_model, run_cli, tmp_path):
    trained_model.save("model.keras")
    x, y = generate_glyphs(30, 3, (16, 16, 3), seed=2)
    np.savez("two.npz", x=x[y > 0], y=np.array(trained_model.class_names)[y[y > 0]])
    report = json.loads(run_cli("evaluate", "model.keras", "two.npz", "--json")[1])
    assert report["confusion_matrix"] == [[0, 0, 0], [0, 10, 0], [0, 0, 10]] and report["split"] == "all"
    assert report["classes"]["<script>"] == {"examples": 10} | dict.fromkeys(
        ("precision", "recall", "specificity", "f1", "auc"), 1
    )
    assert "accuracy 1.0000" in run_cli("evaluate", "model.keras", "two.npz")[1]
    np.save("one.npy", x[0])
    assert (
        json.loads(run_cli("predict", "model.keras", "one.npy", "--json")[1])[0]["label"]
        == trained_model.class_names[y[0]]
    )


ERROR_MESSAGES = {
    "train missing.csv": "missing.csv does not exist",
    "train data.npz --epochs 0": "epochs must be an integer of at least 1; received 0",
    "train data.npz --preset paper": "too small",
    "train data.npz --routing magic": "'magic'",
    "train data.npz --recipe typo.toml": "typo.toml: A recipe's setting must be one of",
    "train data.npz --recipe missing.toml": "missing.toml: No such file",
    "train data.npz --input-shape 9x9x1": "does not fit",
    "train data.npz --out .": "already contains model.keras",
    "train cut.keras": "the format .keras, which is not supported",
    "tune data.npz --search depth": "'depth'",
    "evaluate model.keras data.npz": "does not fit",
    "evaluate model.keras numbered.npz": "'3', which are not among the model's classes",
    "evaluate model.keras divided.npz": "takes values from 0 to 255",
    "evaluate cut.keras data.npz": "cut.keras is damaged",
    "predict model.keras typo.toml": "typo.toml has the format .toml",
    "predict model.keras missing.png": "missing.png (No such file",
    "export missing out": "missing does not exist",
}


def test_user_errors_print_one_line_and_create_no_files(trained_model, run_cli, tmp_path):
    trained_model.save("model.keras")
    Path("cut.keras").write_bytes(Path("model.keras").read_bytes()[:9999])
    Path("typo.toml").write_text("epoch = 3")
    save_npz("data.npz")
    np.savez("numbered.npz", x=np.full((4, 16, 16, 3), 99, "uint8"), y=range(4))
    np.savez("divided.npz", x=generate_glyphs(3, 3, (16, 16, 3))[0] / 255, y=trained_model.class_names)
    initial_paths = set(tmp_path.iterdir())
    for arguments, message in ERROR_MESSAGES.items():
        status, stdout, stderr = run_cli(*arguments.split())
        assert (status, stdout) == (2, "") and message in stderr.splitlines()[-1], arguments
    assert set(tmp_path.iterdir()) == initial_paths


@pytest.mark.parametrize("arguments", [["evaluate", "missing.keras", "data"], ["train", "--epochs", "many"]])
@pytest.mark.slow
def test_user_error_is_printed_without_tensorflow_logs(arguments, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    [(stdout, stderr)] = processes.wait_for_exit(processes.start_process(*arguments), status=2)
    assert stdout == "" and len(stderr.splitlines()) == 1


SMALL_ARGUMENTS = ("--recipe", "small.toml", "--epochs", 1)


@pytest.fixture
def small_recipe(tmp_path):
    save_npz(tmp_path / "data.npz")
    (tmp_path / "small.toml").write_text('data = "data.npz"\n[architecture]\nstem = [[4, 3, 2]]\ndecoder_units = [4]')


@pytest.mark.slow
def test_held_out_split_is_stored_in_the_model_file(run_cli, small_recipe):
    def get_evaluated_split(model):
        return json.loads(run_cli("evaluate", model, "data.npz", "--json")[1])["split"]

    assert run_cli("train", *SMALL_ARGUMENTS, "--out", "run")[0] == 0
    shutil.copy("run/model.keras", "moved.keras")
    model = keras.models.load_model("moved.keras")
    model.fit(*generate_glyphs(96, 3, (8, 8, 1)), verbose=0)
    model.save("run/model.keras")
    assert get_evaluated_split("moved.keras") == "test"
    assert "trained on all 96" in run_cli("evaluate", "run", "data.npz")[2]


@pytest.mark.slow
def test_export_is_repeated_if_another_model_took_its_version_number(run_cli, small_recipe):
    assert run_cli("train", *SMALL_ARGUMENTS, "--export", "served")[1].endswith("served/1\n")
    shutil.rmtree("served")
    assert run_cli("train", *SMALL_ARGUMENTS, "--seed", 1, "--export", "served")[1].endswith("served/1\n")
    assert run_cli("train", *SMALL_ARGUMENTS, "--export", "served")[1].endswith("served/2\n")


@pytest.mark.slow
def test_cnn_head_supports_train_evaluate_and_predict(run_cli, small_recipe):
    assert run_cli("train", *SMALL_ARGUMENTS[:2], "--epochs", 12, "--head", "cnn", "--out", "run")[0] == 0
    accuracy = json.loads(run_cli("evaluate", "run", "data.npz", "--json")[1])["accuracy"]
    assert accuracy == json.loads(Path("run/metrics.json").read_text())["test_accuracy"] > 0.6
    assert type(keras.models.load_model("run/model.keras")) is kc.ConvNet
    assert run_cli("predict", "run", "data.npz")[0] == 0


@pytest.mark.skipif(
    kc.ops.backend.has_accelerator() or sys.platform == "win32", reason="simulates an unused GPU with a shell script"
)
def test_train_reports_device_unused_gpu_and_out_of_memory(run_cli, small_recipe, tmp_path, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor\n" * 99)

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-1)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    monkeypatch.setattr(kc.CapsNet, "fit", raise_out_of_memory)
    status, _, stderr = run_cli("train", *SMALL_ARGUMENTS, "--batch-size", 24)
    device_line, gpu_line, memory_line = stderr.splitlines()[-3:]
    assert status == 2
    assert device_line == "Training on the CPU."
    assert "(Tesla T4)" in gpu_line
    assert "keras-capsnet[gpu]" in gpu_line
    assert "Out of memory with batch_size=24" in memory_line and os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


@pytest.mark.slow
def test_class_names_are_printed_as_utf8_regardless_of_stdout_encoding(trained_model, tmp_path):
    trained_model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", generate_glyphs(9, 3, (16, 16, 3))[0])
    [(stdout, _)] = processes.wait_for_exit(
        processes.start_process("predict", tmp_path / "model.keras", tmp_path / "x.npy", PYTHONIOENCODING="cp1252")
    )
    assert stdout.count("猫") == 3
