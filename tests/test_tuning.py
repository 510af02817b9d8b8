"""Hyperparameter search through keras-tuner and through the CLI."""

import json
from pathlib import Path

import keras
import keras_tuner
import pandas as pd
import processes
import pytest
from synthetic_data import generate_glyphs, save_npz
from test_runs import SMALL_SETTINGS

import keras_capsnet as kc
from keras_capsnet.recipe import Recipe
from keras_capsnet.tasks import get_task
from keras_capsnet.tuning import results, search


@pytest.mark.slow
def test_keras_tuner_search_reloads_its_best_model(tmp_path):
    hypermodel = kc.tuning.CapsNetHyperModel(
        (8, 8, 1), 3, routing_iterations=[2, 4], architecture=SMALL_SETTINGS["architecture"]
    )
    tuner = keras_tuner.GridSearch(hypermodel, "val_accuracy", directory=tmp_path)
    tuner.search(*generate_glyphs(64, 3, (8, 8, 1)), validation_split=0.25, verbose=0)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["COMPLETED"] * 2
    best_model = tuner.get_best_models()[0]
    assert (best_model.routing_iterations, best_model.value_range) == (
        tuner.get_best_hyperparameters()[0]["routing_iterations"],
        (0, 255),
    )


def test_hypermodel_settings_can_be_searched_fixed_or_overridden():
    hp = keras_tuner.HyperParameters()
    kc.tuning.CapsNetHyperModel((8, 8, 1), 3).build(hp)
    assert [(hyperparameter.name, hyperparameter.values) for hyperparameter in hp.space] == [
        ("routing_iterations", [1, 2, 3, 4, 5])
    ]
    hp = keras_tuner.HyperParameters()
    hp.Int("routing_iterations", 7, 9)
    hp.Fixed("learning_rate", 0.02)
    model = kc.tuning.CapsNetHyperModel(
        (8, 8, 1), 3, capsule_dim=12, routing=True, reconstruction_weight=[0, 0.1]
    ).build(hp)
    assert (model.routing_iterations, model.architecture.capsule_dim, model.decoder) == (7, 12, None)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.02) and hp["routing"] == "dynamic"


@pytest.fixture
def tune_arguments(tmp_path):
    (tmp_path / "small.toml").write_text(
        Recipe(str(save_npz(tmp_path / "data.npz")), epochs=2).merge_settings(SMALL_SETTINGS).as_toml()
    )
    return "tune", "--recipe", tmp_path / "small.toml", "--out", tmp_path / "search"


@pytest.mark.slow
def test_search_resumes_reports_failures_and_writes_a_run_directory(run_cli, tune_arguments, monkeypatch):
    def interrupt_one_trial(recipe, *arguments, train=search.train, **kwargs):
        if recipe.routing_iterations == 2 and recipe.seed == 1:
            raise KeyboardInterrupt
        return train(recipe, *arguments, **kwargs)

    tune_arguments = (
        *tune_arguments,
        "--search",
        "routing_iterations=1,2",
        "--search",
        "capsule_dim=4,1000000000",
        "--seeds",
        2,
    )
    with monkeypatch.context() as patch:
        patch.setattr(search, "train", interrupt_one_trial)
        assert run_cli(*tune_arguments)[0] == 130
    status, stdout, stderr = run_cli(*tune_arguments)
    assert status == 0 and stderr.count("Epoch 1/2") == 1 and "are not significant" in stdout and "Failed" in stdout
    trials = pd.read_csv("search/trials.csv").set_index(["capsule_dim", "routing_iterations"])
    assert trials.loc[4, ["val_accuracy_std", "train_seconds", "latency_ms"]].notna().all(axis=None)
    assert trials.loc[10**9, "error"].str.contains("GB").all() and Path("search/trials.png").stat().st_size > 5000
    assert keras.models.load_model("search/model.keras").routing_iterations == trials.loc[4, "val_accuracy"].idxmax()
    assert all(
        json.loads(path.read_text())["test_accuracy"] is None for path in Path("search").glob("*/*/*/metrics.json")
    )
    accuracy = json.loads(run_cli("evaluate", "search", "data.npz", "--json")[1])["accuracy"]
    assert accuracy == json.loads(Path("search/metrics.json").read_text())["test_accuracy"]


def test_search_fails_if_every_trial_fails(run_cli, tune_arguments):
    status, _, stderr = run_cli(*tune_arguments, "--search", "capsule_dim=1000000000")
    assert status == 2 and "Every trial failed" in stderr and "Traceback" not in stderr


@pytest.mark.parametrize("method", ["random", "bayesian", "hyperband"])
@pytest.mark.slow
def test_each_search_method_completes(run_cli, tune_arguments, method):
    assert run_cli(*tune_arguments, "--method", method, "--max-trials", 2, "--seeds", 1)[0] == 0
    assert set(pd.read_csv("search/trials.csv")["status"]) == {"completed"}


@pytest.mark.slow
def test_distributed_search_runs_trials_on_workers_only(tune_arguments, tmp_path):
    oracle_environment = {
        "KERASTUNER_ORACLE_IP": "127.0.0.1",
        "KERASTUNER_ORACLE_PORT": str(processes.find_free_port()),
    }
    tune_arguments = (*tune_arguments, "--seeds", 1, "--max-trials", 4)
    outputs = processes.wait_for_exit(
        *(
            processes.start_process(*tune_arguments, KERASTUNER_TUNER_ID=name, **oracle_environment)
            for name in ("chief", "a", "b")
        )
    )
    trial_counts = [stderr.count("Epoch 1/2") for _, stderr in outputs]
    assert trial_counts[0] == 0 and sum(trial_counts) == 4
    assert sorted(pd.read_csv(tmp_path / "search" / "trials.csv")["routing_iterations"]) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("second_accuracies", "expected_text"),
    [((0.905, 0.895, 0.91), "no significant improvement"), ((0.95, 0.96, 0.955), "significantly better")],
)
def test_summary_distinguishes_improvement_from_seed_variance(second_accuracies, expected_text, tmp_path):
    trials = [
        results.Trial({"routing_iterations": count}, 1, tmp_path, range(3), get_task("classification").monitor)
        for count in (1, 2)
    ]
    for trial, accuracies in zip(trials, ((0.9, 0.89, 0.91), second_accuracies), strict=True):
        for run_directory, accuracy in zip(trial.run_directories.values(), accuracies, strict=True):
            run_directory.mkdir(parents=True)
            (run_directory / "metrics.json").write_text(json.dumps({"validation_accuracy": accuracy}))
    summary = results.format_summary([{"status": "completed", "seeds": 3}], trials, 1000)
    assert "Best: routing_iterations=2" in summary and expected_text in summary


@pytest.mark.slow
def test_routing_iterations_are_not_searched_for_single_pass_routing(run_cli, tune_arguments):
    assert kc.tuning.CapsNetHyperModel((12, 12, 1), 3, preset="efficient").space["routing_iterations"] == [1]
    search_arguments = "--search", "routing=attention,dynamic", "--search", "routing_iterations=1,2"
    assert run_cli(*tune_arguments, *search_arguments, "--seeds", 1, "--epochs", 1)[0] == 0
    combinations = pd.read_csv("search/trials.csv")[["routing", "routing_iterations"]].to_numpy().tolist()
    assert sorted(combinations) == [["attention", 1], ["dynamic", 1], ["dynamic", 2]]
