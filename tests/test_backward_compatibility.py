"""Files from earlier versions reproduce the scores that those versions recorded, regardless of current presets."""

import dataclasses
import json
import shutil
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pandas as pd
import pytest
from runtimes import run_saved_model
from synthetic_data import generate_glyphs, save_npz

import keras_capsnet as kc
from keras_capsnet import presets
from keras_capsnet.evaluation import held_out, scoring
from keras_capsnet.migrations import legacy_presets
from keras_capsnet.recipe import Recipe
from keras_capsnet.train import checkpoints, runs, train
from keras_capsnet.train.manifest import RunRequest

ROOT = Path(__file__).parent.parent
STORED_DIRECTORY = ROOT / "tests" / "stored"
CURRENT_DIRECTORY = STORED_DIRECTORY / "format_6"
CALIBRATIONS_PATH = STORED_DIRECTORY / "calibrated_outputs.json"  # recorded by version 0.7.0
NESTED_DIRECTORY = STORED_DIRECTORY / "format_5_nested"
RESAVED_DIRECTORY = STORED_DIRECTORY / "format_5_resaved"


def change_presets(monkeypatch):
    """Replace the presets' defaults, as a later version might."""
    for name, preset in presets.PRESETS.items():

        def create_architecture(*arguments, original=preset.create_architecture):
            return dataclasses.replace(original(*arguments), max_pooling=True, primary_dim=4, vote_scale=3.0)

        changes = {
            "learning_rate": 0.1,
            "weight_decay": 0.3,
            "optimizer_name": "adam",
            "create_architecture": create_architecture,
        }
        monkeypatch.setitem(presets.PRESETS, name, dataclasses.replace(preset, **changes))


@pytest.fixture
def changed_presets(monkeypatch):
    """Change the presets, and keep batch normalization's moving averages, as the versions that recorded scores did."""
    change_presets(monkeypatch)
    monkeypatch.setattr(kc.callbacks.BatchNormRecalibrator, "_update_statistics", lambda self: None)


def load_json(path):
    return json.loads(Path(path).read_text())


def compute_held_out_scores(run_directory, source):
    model = runs.load_task_model(run_directory)
    examples, split, *_ = held_out.select_evaluation_set(
        model, source, {}, runs.find_source_run(model, Path(run_directory))[1], include_seen=True
    )
    assert split == "test"
    return scoring.predict_arrays(model, examples.inputs)


def test_pretrained_models_and_exports_reproduce_recorded_scores(changed_presets):
    test, scores = kc.data.load().examples["test"], {}
    sample_inputs = test.read(slice(None, None, 250))
    for name, expected in load_json(STORED_DIRECTORY / "shipped_scores.json").items():
        model_directory = ROOT / "saved_models" / name
        scores[name] = (model := keras.models.load_model(model_directory / "model.keras")).predict(
            test.inputs, verbose=0
        )
        np.testing.assert_allclose(scores[name][::250], expected["2"], atol=2e-4)
        np.testing.assert_allclose(model.familiarity(sample_inputs), expected["familiarity_4"], atol=2e-3)
        for version, weights_version in ("11", "22", "32", "42"):
            np.testing.assert_allclose(
                run_saved_model(model_directory / version, sample_inputs), expected[weights_version], atol=1e-3
            )
    assert np.mean(scores["mnist"].argmax(axis=1) == test.labels) > 0.99


def test_pretrained_models_reject_out_of_distribution_inputs(run_cli):
    digits, models_directory = kc.data.load().examples["test"], ROOT / "saved_models"
    noise = np.random.default_rng(0).integers(256, size=(20, 28, 28, 1))
    model = runs.load_task_model(models_directory / "mnist")
    assert np.mean(model.familiarity(digits.inputs[::5]) < 0.01) < 0.03 and model.familiarity(noise).max() < 0.01
    np.savez("numbered.npz", x=digits.inputs[::20], y=digits.labels[::20])
    report = json.loads(run_cli("evaluate", models_directory / "fashion_mnist", "numbered.npz", "--json")[1])
    assert report["classes"]["trouser"]["examples"] == np.sum(digits.labels[::20] == 1) and report["known"] < 1
    faces_model = runs.load_task_model(models_directory / "faces")
    assert faces_model.familiarity(kc.data.faces.jumbled(20, seed=7)).max() < 0.01
    np.testing.assert_allclose(
        faces_model.pose(kc.data.faces.generate(3)[0])["angle"],
        load_json(STORED_DIRECTORY / "faces_angles.json"),
        atol=0.1,
    )


@pytest.mark.parametrize(
    ("format_version", "optimizer"),
    [
        ("1", "OneCycleAdam"),
        ("2", "OneCycleMuon"),
        ("2_deep", "OneCycleAdam"),
        ("3_deep", "OneCycleMuon"),
        ("4", "OneCycleMuon"),
        ("5", "OneCycleMuon"),
        ("6", "OneCycleMuon"),
    ],
)
@pytest.mark.slow
def test_legacy_search_resumes(format_version, optimizer, run_cli, tmp_path, changed_presets):
    """The stored search has one finished trial, and one that was interrupted after its first epoch."""
    shutil.copytree(STORED_DIRECTORY / f"format_{format_version}", tmp_path, dirs_exist_ok=True)
    manifests = {path: path.read_bytes() for path in tmp_path.rglob("run.json") if "digests" not in path.parts}
    status, _, stderr = run_cli("tune", "--recipe", "recipe.toml", "--max-trials", 2, "--seeds", 1, "--out", "search")
    assert manifests == {path: path.read_bytes() for path in manifests}
    assert status == 0 and "Resuming after epoch 1" in stderr and stderr.count("Epoch ") == 1
    run_directories = sorted(tmp_path.glob("search/trials/*/seed=0"))
    (finished_scores, resumed_scores), (finished_run, resumed_run) = load_json("scores.json"), run_directories
    np.testing.assert_allclose(compute_held_out_scores(finished_run, "data.npz"), finished_scores, atol=1e-5)
    optimizers = [keras.models.load_model(run_directory / "model.keras").optimizer for run_directory in run_directories]
    assert [(type(restored).__name__, int(restored.iterations)) for restored in optimizers] == [(optimizer, 10)] * 2
    np.testing.assert_allclose(compute_held_out_scores(resumed_run, "data.npz"), resumed_scores, atol=2e-3)


@pytest.mark.parametrize("format_version", ["4", "5", "6"])
def test_stored_model_and_its_weights_keep_their_calibration(format_version, tmp_path):
    [path] = STORED_DIRECTORY.glob(f"format_{format_version}/search/trials/*/seed=0/model.keras")
    model = keras.models.load_model(path)
    x, expected = np.load(path.parents[4] / "data.npz")["x"][:16], load_json(CALIBRATIONS_PATH)[format_version]
    model.save(tmp_path / "model.keras")
    for restored in (model, kc.load_model(path, like=model), kc.load_model(tmp_path / "model.keras")):
        np.testing.assert_allclose(restored.familiarity(x), expected["familiarity"], atol=1e-3)
        np.testing.assert_allclose(restored.probabilities(x), expected["probabilities"], atol=1e-4)


def test_stored_pose_calibration_reproduces_recorded_outputs():
    model, expected = kc.load_model(STORED_DIRECTORY / "format_4_pose" / "model.keras"), load_json(CALIBRATIONS_PATH)
    outputs = scoring.predict_outputs(model, x := kc.data.faces.generate(8)[0])
    assert list(outputs) == list(expected["pose"]) and model.known_threshold == 0.01
    for name, values in expected["pose"].items():
        np.testing.assert_allclose(outputs[name], values, atol=2e-3)
    with pytest.raises(kc.UserError, match="earlier version"):
        model.predict_pose_error(x)


@pytest.mark.parametrize("format_version", ["2", "4"])
def test_training_examples_of_a_legacy_run_are_recognized_in_a_changed_file(format_version, run_cli, tmp_path):
    shutil.copytree(STORED_DIRECTORY / f"format_{format_version}", tmp_path, dirs_exist_ok=True)
    run_directory = "search/trials/routing_iterations=1,epochs=2/seed=0"
    np.savez("reversed.npz", **{name: values[::-1] for name, values in np.load("data.npz").items()})
    expected, actual = (
        json.loads(run_cli("evaluate", run_directory, name, "--json")[1]) for name in ("data.npz", "reversed.npz")
    )
    assert (actual["examples"], actual["accuracy"]) == (expected["examples"], expected["accuracy"])
    Path("data.npz").unlink()
    assert "no record of its training examples" in run_cli("evaluate", run_directory, "reversed.npz")[2]


@pytest.mark.slow
def test_format_1_search_starts_new_trials_with_the_legacy_architecture(run_cli, tmp_path, changed_presets):
    shutil.copytree(STORED_DIRECTORY / "format_1", tmp_path, dirs_exist_ok=True)
    shutil.rmtree(trial_directory := tmp_path / "search" / "trials" / "routing_iterations=2,epochs=2")
    assert run_cli("tune", "--recipe", "recipe.toml", "--max-trials", 2, "--seeds", 1, "--out", "search")[0] == 0
    model = keras.models.load_model(trial_directory / "seed=0" / "model.keras")
    legacy_model = keras.models.load_model(next(tmp_path.glob("search/trials/*=1,*/seed=0/model.keras")))
    assert type(model.optimizer) is kc.optimizers.OneCycleAdam and model.architecture == legacy_model.architecture
    np.testing.assert_allclose(
        compute_held_out_scores(trial_directory / "seed=0", "data.npz"), load_json("scores.json")[1], atol=2e-3
    )


@pytest.mark.parametrize(("name", "source"), [("table", "table.csv"), ("photos", "photos"), ("signals", "signals.npz")])
@pytest.mark.slow
def test_legacy_runs_keep_their_original_reader_rules(name, source, run_cli, tmp_path, changed_presets):
    """The table has row numbers, groups and splits. The photos have duplicates and masks.

    The version that wrote these runs read the signals as images.
    """
    shutil.unpack_archive(STORED_DIRECTORY / "format_3_files" / "runs.tar.xz", tmp_path, filter="data")
    expected = load_json("scores.json")[name]
    np.testing.assert_allclose(compute_held_out_scores(f"finished/{name}", source), expected, atol=1e-5)
    assert "finished" in run_cli("train", "--recipe", f"{name}.toml", "--out", f"finished/{name}")[2]
    assert run_cli("predict", f"finished/{name}", source)[0] == 0

    assert "Resuming after epoch 1" in run_cli("train", "--recipe", f"{name}.toml", "--out", f"stopped/{name}")[2]
    np.testing.assert_allclose(compute_held_out_scores(f"stopped/{name}", source), expected, atol=2e-3)
    assert "finished" in run_cli("train", "--recipe", f"stopped/{name}/recipe.toml", "--out", f"stopped/{name}")[2]


@pytest.mark.parametrize(
    "source", ["columns.csv", "marks.csv", "headerless.csv", "rows.csv", "genotypes.npz", "tiles", "deep", "signals"]
)
def test_format_6_runs_keep_the_readings_that_their_version_guessed(source, run_cli, tmp_path):
    """That version dropped counters, words and bands, merged rows at ditto marks, and read genotypes as images."""
    shutil.unpack_archive(STORED_DIRECTORY / "format_6_files" / "runs.tar.xz", tmp_path, filter="data")
    name = Path(source).stem
    directory = Path("finished", name)
    np.testing.assert_allclose(compute_held_out_scores(directory, source), load_json("scores.json")[name], atol=1e-5)
    for recipe_path in (f"{name}.toml", directory / "recipe.toml"):
        assert runs.resolve_manifest(directory, RunRequest(Recipe.read(recipe_path))).stored
    assert run_cli("predict", directory, source)[0] == 0


def test_format_7_pose_search_keeps_place_routing_and_table_run_its_categories(run_cli, tmp_path):
    shutil.unpack_archive(STORED_DIRECTORY / "format_7" / "runs.tar.xz", tmp_path, filter="data")
    expected, trials = load_json("scores.json"), sorted(Path("search", "trials").iterdir())
    pose_model = kc.load_model(expected["pose_path"])
    np.testing.assert_allclose(
        pose_model.predict(np.load("faces.npz")["x"][:4], verbose=0), expected["pose"], atol=1e-5
    )
    np.testing.assert_allclose(
        runs.load_model("table").predict(pd.read_csv("table.csv")[:4], verbose=0), expected["table"], atol=1e-5
    )
    assert runs.resolve_manifest(Path("table"), RunRequest(Recipe.read("table.toml"))).stored
    command = "tune --recipe pose.toml --search routing --routing-iterations 2 --seeds 1 --out search"
    assert run_cli(*command.split())[0] == 0
    assert sorted(Path("search", "trials").iterdir()) == trials


@pytest.mark.parametrize("format_version", ["1", "2", "3_deep"])
def test_legacy_keras_tuner_search_restores_its_best_model(format_version, tmp_path, changed_presets):
    """keras-tuner stores only weights, and rebuilds the model to load them."""
    shutil.unpack_archive(STORED_DIRECTORY / f"format_{format_version}" / "tuner.tar.xz", tmp_path, filter="data")
    x, y = generate_glyphs(40, 3, (12, 12, 1))
    hypermodel = kc.tuning.CapsNetHyperModel(
        (12, 12, 1), 3, routing_iterations=[2], capsule_dim=4, reconstruction_weight=0
    )
    tuner = keras_tuner.GridSearch(hypermodel, "val_accuracy", directory=tmp_path, project_name="tuner")
    with pytest.raises(kc.UserError, match=r"architecture differs.*tuning\.load_best_model\(tuner\)"):
        tuner.get_best_models()
    model = kc.tuning.load_best_model(tuner)
    np.testing.assert_allclose(model.predict(x[:4], verbose=0), load_json(tmp_path / "scores.json"), atol=1e-5)
    assert model.reads.pixel_range == model.value_range == (0, 255)
    model.fit(x[:32], y[:32], verbose=0)
    model.save(tmp_path / "model.keras")
    assert np.allclose(keras.models.load_model(tmp_path / "model.keras").encode(x), model.encode(x))


@pytest.mark.slow
def test_load_best_model_needs_a_trial_and_opens_an_unchanged_architecture(tmp_path):
    hypermodel = kc.tuning.CapsNetHyperModel(
        (12, 12, 1), 3, routing_iterations=[2], capsule_dim=4, reconstruction_weight=0
    )
    with pytest.raises(kc.UserError, match="has no trial"):
        kc.tuning.load_best_model(keras_tuner.GridSearch(hypermodel, "val_accuracy", directory=tmp_path))
    shutil.unpack_archive(STORED_DIRECTORY / "format_2" / "tuner.tar.xz", tmp_path, filter="data")
    hypermodel.options["architecture"] = legacy_presets.get_architecture("compact", 2, (12, 12, 1), 3)
    tuner = keras_tuner.GridSearch(hypermodel, "val_accuracy", directory=tmp_path, project_name="tuner")
    x = generate_glyphs(40, 3, (12, 12, 1))[0][:4]
    for model in (kc.tuning.load_best_model(tuner), *tuner.get_best_models()):
        np.testing.assert_allclose(model.predict_on_batch(x), load_json(tmp_path / "scores.json"), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "wrapper_name", "batch_shape"),
    [("sequential", "Sequential", (4,)), ("time_distributed", "TimeDistributed", (2, 2))],
)
def test_nested_format_5_model_opens_with_load_model(name, wrapper_name, batch_shape, tmp_path, changed_presets):
    path, expected = NESTED_DIRECTORY / f"{name}.keras", load_json(NESTED_DIRECTORY / "scores.json")[name]
    with pytest.raises((ValueError, TypeError), match=rf"{wrapper_name} needs a layer.*keras_capsnet\.load_model"):
        keras.models.load_model(path)
    (model := kc.load_model(path)).save(tmp_path / "model.keras")
    x = generate_glyphs(32, 3, (8, 8, 1))[0][:4].reshape(*batch_shape, 8, 8, 1).astype("float32")
    for restored in (model, keras.models.load_model(tmp_path / "model.keras")):
        np.testing.assert_allclose(restored(x), expected, atol=1e-5)


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.parametrize("name", ["learned", "declared"])
def test_format_3_weights_resaved_in_format_5_keep_their_pixel_range(name, suffix, tmp_path):
    """The `value_range` was learned or declared. For a new model with that range, `black_and_white` is (0, 255)."""
    path = RESAVED_DIRECTORY / f"{name}{suffix}"
    if suffix == ".keras":
        model = keras.models.load_model(path)
    else:
        model = kc.CapsNet((8, 8, 1), 3, architecture=Recipe.read(CURRENT_DIRECTORY / "recipe.toml").architecture)
        model.load_weights(path)
    model.save(tmp_path / "model.keras")
    x = np.linspace(20, 62, 32 * 64, dtype="float32").reshape(32, 8, 8, 1)[::8]
    for restored in (model, keras.models.load_model(tmp_path / "model.keras")):
        assert restored.reads.pixel_range == restored.reads.black_and_white == restored.value_range == (20, 62)
        np.testing.assert_allclose(restored(x)["scores"], load_json(RESAVED_DIRECTORY / "scores.json")[name], atol=1e-5)


@pytest.mark.parametrize("format_version", ["2", "4", "5", "6"])
def test_stored_run_matches_only_its_own_settings_and_data(format_version, tmp_path, monkeypatch):
    shutil.copytree(STORED_DIRECTORY / f"format_{format_version}", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    recipe, plan = Recipe.read("recipe.toml"), load_json("search/run.json")["search"]

    def resolve_shift(**augmentation):
        request = RunRequest(recipe.merge_settings({"augmentation": augmentation}), plan)
        return runs.resolve_manifest(Path("search"), request).recipe.augmentation.shift

    assert resolve_shift() == resolve_shift(shift=0.07) == 0.07
    with pytest.raises(kc.UserError, match=r"augmentation = .*0\.07.*, not .*0\.2"):
        resolve_shift(shift=0.2)
    monkeypatch.setattr(type(recipe.task_spec), "get_default_augmentation", lambda *_: {"shift": 0.3, "pasting": 0.5})
    assert resolve_shift() == resolve_shift(shift=0.07) == 0.07
    np.savez("data.npz", **{name: values[::-1] for name, values in dict(np.load("data.npz")).items()})
    with pytest.raises(kc.UserError, match="contains a run with different data"):
        resolve_shift()


@pytest.mark.slow
def test_format_5_comparison_resumes(run_cli, tmp_path, monkeypatch):
    """The stored comparison lacks the last fold of the network. `predictions.csv` is that of the complete one."""
    shutil.unpack_archive(STORED_DIRECTORY / "format_5_comparison" / "comparison.tar.xz", tmp_path, filter="data")
    change_presets(monkeypatch)
    arguments = ("--recipe", "recipe.toml", "--folds", 2, "--models", "compact", "baseline", "--out", "comparison")
    status, _, stderr = run_cli("compare", *arguments)
    assert status == 0 and "fold 0" not in stderr
    actual, expected = (pd.read_csv(path) for path in ("comparison/predictions.csv", "predictions.csv"))
    pd.testing.assert_frame_equal(actual, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("shape", "num_classes", "stem", "type_count"),
    [
        ((28, 28, 1), 10, [(32, 4, 2), (48, 3, 1), (64, 3, 2), (96, 3, 1)], 8),
        ((96, 40, 3), 26, [(16, 4, 2), (32, 3, 2), (64, 3, 1), (96, 3, 2), (128, 3, 1)], 8),
        ((8, 8, 1), 2, [(32, 3, 1), (48, 3, 1), (64, 3, 1), (96, 3, 1)], 8),
        ((16, 16, 16, 1), 3, [(32, 4, 2), (48, 3, 1), (64, 3, 2), (96, 3, 1)], 16),
    ],
)
def test_format_1_architectures_are_unchanged(shape, num_classes, stem, type_count):
    sizes, rank = legacy_presets.get_architecture("compact", 1, shape, num_classes), len(shape) - 1
    assert sizes["stem"] == [
        [filters, [kernel_width] * rank, [stride] * rank] for filters, kernel_width, stride in stem
    ]
    assert sizes["primary_types"] == type_count


def test_current_models_and_weights_load_after_presets_change(trained_model, tmp_path, monkeypatch):
    x = generate_glyphs(4, 3, (16, 16, 3))[0]
    trained_model.save(tmp_path / "model.keras")
    trained_model.save_weights(weights := tmp_path / "model.weights.h5")
    change_presets(monkeypatch)
    with pytest.raises(kc.UserError, match=r"architecture differs.*keras_capsnet\.load_model\(.*like=model\)"):
        (template := kc.CapsNet((16, 16, 3), 3)).load_weights(weights)
    restored = kc.load_model(weights, like=template)
    assert restored.architecture == trained_model.architecture != template.architecture
    for model in (keras.models.load_model(tmp_path / "model.keras"), restored):
        np.testing.assert_allclose(model.encode(x), trained_model.encode(x), atol=1e-6)
    with pytest.raises(ValueError, match="could not be loaded"):
        kc.CapsNet((16, 16, 3), 4).load_weights(weights)
    with pytest.raises(ValueError, match="could not be loaded"):
        kc.load_model(weights, like=kc.CapsNet((16, 16, 3), 4))


@pytest.mark.slow
def test_current_runs_resume_after_presets_and_splitting_change(tmp_path, monkeypatch):
    recipe = Recipe(str(save_npz(tmp_path / "data.npz")), epochs=2).merge_settings(
        {"architecture": {"stem": [[4, 3, 2]]}}
    )
    train(recipe, tmp_path / "uninterrupted")
    expected = compute_held_out_scores(tmp_path / "uninterrupted", recipe.data)

    def save_and_interrupt(*arguments, save=checkpoints.TrainingCheckpoint.on_epoch_end):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints.TrainingCheckpoint, "on_epoch_end", save_and_interrupt)
        train(recipe, tmp_path / "stopped")
    change_presets(monkeypatch)
    monkeypatch.setattr(kc.data.splits, "_select_clusters", lambda strata, *_: np.arange(len(strata)) < 9)
    train(recipe, tmp_path / "stopped")
    np.testing.assert_array_equal(compute_held_out_scores(tmp_path / "stopped", recipe.data), expected)


@pytest.mark.parametrize("modality", ["signal", "image"])
def test_stored_regressor_reproduces_its_recorded_intervals(modality, changed_presets):
    model = keras.models.load_model(STORED_DIRECTORY / "format_6_regression" / f"{modality}.keras")
    x = np.random.default_rng(1).random((3, *model.reads.shape))
    expected = json.loads((STORED_DIRECTORY / "format_6_regression" / "intervals.json").read_text())[modality]
    np.testing.assert_allclose(model.predict_interval(x), expected, atol=1e-4)
