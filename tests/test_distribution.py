"""Multi-device and multi-worker training match single-device training."""

import json
import sys

import keras
import numpy as np
import processes
import pytest
from synthetic_data import save_npz
from test_runs import SMALL_SETTINGS

from keras_capsnet.recipe import Recipe
from keras_capsnet.train import train

FIT_SCRIPT = """
import json, os, sys, tensorflow as tf
if sys.argv[1] == "devices":
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
import keras, numpy as np, keras_capsnet as kc
x, y = np.random.default_rng(0).random((25, 8, 8, 1)), np.arange(25) % 3  # batches of 12, 12 and 1
keras.utils.set_random_seed(0)
results, weights = [], None
for scope in (tf.distribute.get_strategy().scope(), strategy.scope()):
    with scope:
        model = kc.CapsNet((8, 8, 1), 3, reconstruction_weight=0.1, architecture={"stem": [[8, [3, 3], [2, 2]]]})
        model.compile(keras.optimizers.SGD(0.1))
    model.set_weights(weights := weights or model.get_weights())
    history = model.fit(x[:24], y[:24], batch_size=12, shuffle=False, validation_data=(x, y), verbose=0).history
    results.append(np.hstack([history["loss"], history["val_loss"], *map(np.ravel, model.get_weights())]))
    results[-1] = np.append(results[-1], model.predict(x, batch_size=12, verbose=0))
    assert np.isfinite(model.fit(x, y, batch_size=12, verbose=0).history["loss"]).all()
print(np.abs(results[0] - results[1]).max())
"""
DETECTOR_SCRIPT = f"""{FIT_SCRIPT.partition("x, y =")[0]}
x, y = np.random.default_rng(0).random((2, 40, 40, 1)), [[[0, 20, 20, 0, 30]], []]
results, weights = [], None
for scope in (tf.distribute.get_strategy().scope(), strategy.scope()):
    with scope:
        model = kc.CapsDetector((None, None, 1), 1, architecture=dict(stem=[(1, 3, 2)] * 3, primary_types=2))
        model.compile(keras.optimizers.SGD(0.01))
    model.set_weights(weights := weights or model.get_weights())
    history = model.fit(x, y, batch_size=2, steps_per_epoch=1, seed=0, validation_data=(x, y), verbose=0).history
    assert np.isfinite(history["val_loss"]).all()
    results.append(np.hstack(list(map(np.ravel, model.trainable_weights))))
print(np.abs(results[0] - results[1]).max())
"""


def create_tf_configs():
    workers = [f"127.0.0.1:{processes.find_free_port()}" for _ in range(2)]
    return [
        json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}}) for index in (0, 1)
    ]


@pytest.mark.slow
def test_fit_on_two_devices_matches_one_device():
    assert float(processes.run_python(FIT_SCRIPT, "devices")) < 1e-4


@pytest.mark.slow
def test_detector_trains_and_validates_on_two_devices():
    assert float(processes.run_python(DETECTOR_SCRIPT, "devices")) < 0.01


@pytest.mark.slow
def test_fit_on_two_workers_matches_one_device():
    program = [sys.executable, "-c", FIT_SCRIPT]
    outputs = processes.wait_for_exit(
        *(processes.start_process("workers", program=program, TF_CONFIG=config) for config in create_tf_configs())
    )
    assert all(float(stdout) < 1e-4 for stdout, _ in outputs)


@pytest.mark.slow
def test_two_workers_resume_after_one_is_killed_and_only_the_chief_writes(tmp_path):
    recipe = Recipe(str(save_npz(tmp_path / "data.npz")), epochs=12, learning_rate=0.001, balanced=True).merge_settings(
        SMALL_SETTINGS
    )
    (tmp_path / "recipe.toml").write_text(recipe.as_toml())

    def start_workers():
        return [
            processes.start_process(
                "train", "--recipe", tmp_path / "recipe.toml", "--out", tmp_path / name, TF_CONFIG=config
            )
            for name, config in zip(("chief", "other"), create_tf_configs(), strict=True)
        ]

    chief, worker = start_workers()
    processes.wait_for_line(worker, "Epoch 2/")
    worker.kill()
    chief.kill()
    worker.communicate()
    chief.communicate()
    outputs = processes.wait_for_exit(*start_workers())
    assert all("Resuming after epoch" in stderr for _, stderr in outputs) and not (tmp_path / "other").exists()

    train(recipe, tmp_path / "alone")
    distributed, single_process = (
        np.loadtxt(tmp_path / name / "history.csv", delimiter=",", skiprows=1) for name in ("chief", "alone")
    )
    assert distributed == pytest.approx(single_process, abs=1e-3)
    distributed, single_process = (
        keras.models.load_model(tmp_path / name / "model.keras").get_weights() for name in ("chief", "alone")
    )
    assert (
        max(np.abs(actual - expected).max() for actual, expected in zip(distributed, single_process, strict=True))
        < 1e-3
    )
