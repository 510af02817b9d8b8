"""Hyperparameter search algorithms, and searching over arbitrary recipe settings."""

import collections
import itertools
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pandas as pd
import pytest
from synthetic_data import generate_glyphs, save_class_directories

import keras_capsnet as kc
from keras_capsnet.recipe import Recipe
from keras_capsnet.tuning import oracle
from keras_capsnet.tuning.plan import SearchPlan


def simulate_search(proposals, scores, compute_score):
    trials = []
    for proposal in proposals:
        scores[proposal] = compute_score(proposal.candidate)
        trials.append(proposal)
    return trials


@pytest.mark.parametrize(("candidate_count", "max_epochs"), [(1, 9), (2, 1), (5, 9), (5, 10), (100, 27), (7, 243)])
def test_hyperband_trains_its_best_candidate_for_all_epochs(candidate_count, max_epochs):
    scores = {}
    trials = simulate_search(oracle.propose_hyperband(range(candidate_count), max_epochs, scores), scores, float)
    assert len(set(trials)) == len(trials) and (max(trials).candidate, max_epochs) in trials


def test_hyperband_has_the_brackets_of_the_paper():
    scores = {}
    trials = simulate_search(oracle.propose_hyperband(range(100), 9, scores), scores, float)
    assert collections.Counter(trial.epochs for trial in trials) == {1: 9, 3: 3 + 5, 9: 1 + 2 + 3}


def test_bayesian_search_finds_the_optimum_without_duplicates():
    features = np.array(list(itertools.product(np.linspace(0, 1, 9), repeat=2)))
    values, success_count = 1 - np.square(features - [0.75, 0.25]).sum(axis=1), 0
    for seed in range(5):
        scores, order = {}, np.random.default_rng(seed).permutation(81).tolist()
        proposals = itertools.islice(oracle.propose_bayesian(order, features, scores, 0), 16)
        trials = simulate_search(proposals, scores, values.__getitem__)
        assert len(set(trials)) == 16
        success_count += max(scores.values()) == 1
    assert success_count >= 4  # random search would find it one time in five


def test_plan_parses_any_setting_and_drops_unused_routing_iterations():
    searches = ["preset=compact,efficient", "routing_iterations=1,2", "balanced=true", "input-shape=[16,16,1]"]
    candidates = SearchPlan.from_arguments([*searches, "augmentation.zoom=.1"], "grid", None, 1, {}).list_candidates(
        Recipe()
    )
    assert [(combination["preset"], combination["routing_iterations"]) for combination in candidates] == [
        ("compact", 1),
        ("efficient", 1),
        ("compact", 2),
    ]
    assert list(candidates[0].values())[2:] == [True, [16, 16, 1], 0.1]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("batch_size", "Specify the values"),
        ("batch_size=0", "at least 1"),
        ("epochs=1,2", "twice"),
        ("depth=1", "'depth'"),
    ],
)
def test_plan_rejects_invalid_searches(search, message):
    with pytest.raises(kc.UserError, match=message):
        SearchPlan.from_arguments([search], "grid", None, 1, {"epochs": 3})


@pytest.mark.slow
def test_tune_applies_searched_settings_and_their_defaults(run_cli, tmp_path):
    save_class_directories(tmp_path / "images", *generate_glyphs(40, 2, (16, 16, 1)), "ab")
    options = "tune", "images", "--epochs", 1, "--seeds", 1, "--routing-iterations", 2, "--no-calibrate"
    searches = "--search", "preset=compact,efficient", "--search", "batch_size=8", "--search", "input_shape=[12,12,1]"
    assert run_cli(*options, *searches, "--out", "search")[0] == 0
    assert pd.read_csv("search/trials.csv")["status"].tolist() == ["completed"] * 2
    for run_directory, preset in zip(
        sorted(Path("search/trials").glob("*/seed=0")), ("compact", "efficient"), strict=True
    ):
        recipe = Recipe.read(run_directory / "recipe.toml")
        model = keras.models.load_model(run_directory / "model.keras")
        assert model.architecture == kc.CapsNet((12, 12, 1), 2, preset=preset).architecture
        assert (recipe.batch_size, recipe.learning_rate) == (8, kc.presets.get(preset).learning_rate)
    status, _, stderr = run_cli(*options, "--search", "split_seed=0,1")
    assert status == 2 and "would not be comparable" in stderr


def test_hypermodel_applies_known_hyperparameters_and_warns_about_unknown_ones(monkeypatch):
    hp = keras_tuner.HyperParameters()
    for name, value in {
        "preset": "efficient",
        "optimizer": "adam",
        "weight_decay": 0.3,
        "primary_dim": 4,
        "batch_size": 5,
        "typo": 1,
    }.items():
        hp.Fixed(name, value)
    hypermodel = kc.tuning.CapsNetHyperModel((12, 12, 1), 2)
    model = hypermodel.build(hp)
    assert (model.preset, model.architecture.primary_dim, model.optimizer.weight_decay) == ("efficient", 4, 0.3)
    assert type(model.optimizer) is kc.optimizers.OneCycleAdam
    monkeypatch.setattr(kc.CapsNet, "fit", lambda *_, **options: options)
    with pytest.warns(UserWarning, match="'typo'"):
        assert hypermodel.fit(hp, model, np.zeros((2, 12, 12, 1))) == {"batch_size": 5}
