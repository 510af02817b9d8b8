"""Run directories: resuming, locking, early stopping and logging."""

import dataclasses
import errno
import json
import signal
import time

import keras
import numpy as np
import processes
import pytest
from synthetic_data import save_npz

from keras_capsnet import migrations
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import files, outputs
from keras_capsnet.tasks import get_task
from keras_capsnet.tasks.classification.target import create_target
from keras_capsnet.train import runs
from keras_capsnet.train.manifest import RunRequest
from keras_capsnet.train.run import train

TEMPORARY_FILES = f"{outputs.STATE_DIRECTORY}/{files.SCRATCH_PREFIX}*"
SMALL_SETTINGS = {
    "architecture": {"stem": [[8, [3, 3], [2, 2]]], "decoder_units": [16]},
    "augmentation": {"shift": 0.2},
}


@pytest.fixture
def recipe(tmp_path):
    return Recipe(str(save_npz(tmp_path / "data.npz")), epochs=3).merge_settings(SMALL_SETTINGS)


def assert_same_results(run_directory, expected_directory):
    assert (run_directory / "history.csv").read_text() == (expected_directory / "history.csv").read_text()
    actual, expected = (keras.models.load_model(path / "model.keras") for path in (run_directory, expected_directory))
    assert all(map(np.array_equal, actual.get_weights(), expected.get_weights(), strict=True))
    assert all(map(np.array_equal, actual.optimizer.variables, expected.optimizer.variables, strict=True))


@pytest.mark.slow
def test_resume_after_signals_matches_an_uninterrupted_run(recipe, tmp_path):
    recipe, run_directory = recipe.merge_settings({"epochs": 60, "keep_best": True}), tmp_path / "run"
    (tmp_path / "recipe.toml").write_text(recipe.as_toml())
    for signal_number, status in (
        (signal.SIGKILL, -9),
        (signal.SIGTERM, 143),
        (signal.SIGKILL, -9),
        (signal.SIGINT, 130),
    ):
        process = processes.start_process("train", "--recipe", tmp_path / "recipe.toml", "--out", run_directory)
        processes.wait_for_line(process, "Epoch")
        while (
            signal_number == signal.SIGKILL and process.poll() is None and not any(run_directory.glob(TEMPORARY_FILES))
        ):
            time.sleep(0.0002)  # poll until a checkpoint is being written
        process.send_signal(signal_number)
        [(_, stderr)] = processes.wait_for_exit(process, status=status)
        assert "Traceback" not in stderr and (status < 0 or "Repeat the command" in stderr)
    train(recipe, run_directory)
    train(recipe, tmp_path / "uninterrupted")
    assert_same_results(run_directory, tmp_path / "uninterrupted")
    assert not any(run_directory.glob(TEMPORARY_FILES))


@pytest.mark.slow
def test_full_disk_preserves_the_last_checkpoint(recipe, tmp_path, monkeypatch, capsys):
    def save_once(path, *arguments, savez=np.savez, **arrays):
        if (tmp_path / "run" / "checkpoint.npz").exists():
            path.write_bytes(b"partial write")
            raise OSError(errno.ENOSPC, "No space left on device")
        savez(path, *arguments, **arrays)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"checkpoint\.npz: No space left"):
        patch.setattr(np, "savez", save_once)
        train(recipe, tmp_path / "run")
    assert train(recipe, tmp_path / "run")["epochs"] == 3
    assert "Resuming after epoch 1" in capsys.readouterr().err


def test_run_directory_rejects_other_recipes_data_and_processes(recipe, tmp_path):
    metrics = train(recipe, run_directory := tmp_path / "run")
    modification_times = {path: path.stat().st_mtime_ns for path in run_directory.glob("[!.]*")}
    assert train(Recipe.read(run_directory / "recipe.toml"), run_directory) == metrics
    with pytest.raises(ValueError, match="contains a run with seed = 0, not 1"):
        train(recipe.merge_settings({"seed": 1}), run_directory)
    with (
        runs.lock_run_directory(run_directory, runs.resolve_manifest(run_directory, RunRequest(recipe))),
        pytest.raises(ValueError, match="Another process"),
    ):
        train(recipe, run_directory)
    save_npz(recipe.data, count=99)
    with pytest.raises(ValueError, match="contains a run with different data"):
        train(recipe, run_directory)
    assert modification_times == {path: path.stat().st_mtime_ns for path in run_directory.glob("[!.]*")}


@pytest.mark.slow
def test_early_stopping_keeps_the_best_epoch_and_logs_to_tensorboard(recipe, tmp_path):
    recipe = recipe.merge_settings({"epochs": 100, "patience": 2, "keep_best": True, "tensorboard": True})
    metrics = train(recipe, tmp_path / "run")
    assert metrics["epochs"] == metrics["kept_epoch"] + 2 < 100
    losses = np.genfromtxt(tmp_path / "run" / "history.csv", delimiter=",", names=True)["val_loss"]
    best_metrics = keras.models.load_model(tmp_path / "run" / "model.keras").evaluate(
        recipe.load_data().validation, verbose=0
    )
    assert best_metrics[0] == pytest.approx(losses[-3], rel=1e-4)
    assert any((tmp_path / "run" / "tensorboard").rglob("events.*"))


def test_balanced_weights_give_each_class_the_same_total(recipe, tmp_path):
    examples = dataclasses.replace(recipe.load_data().examples["train"], labels=np.int32([0] * 57 + [1] * 3))
    dataset = get_task("classification").balance_dataset(examples.to_dataset(60), examples.labels, create_target(2))
    _, y, weights = next(dataset.as_numpy_iterator())
    np.testing.assert_allclose(np.bincount(y, weights), [30, 30])


def test_newer_run_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": migrations.FORMAT + 1}))
    with pytest.raises(ValueError, match="newer keras-capsnet"):
        runs.read_manifest(tmp_path)
