"""`compare`: cross-validation folds, output files and resuming."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic_data import generate_glyphs, generate_sinusoids

import keras_capsnet as kc
from keras_capsnet.comparison import folds, run
from keras_capsnet.comparison.plan import ComparisonPlan
from keras_capsnet.data import sources, splits
from keras_capsnet.recipe import Recipe
from keras_capsnet.tasks.classification.evaluation import curves

NAMES = ["=1+1", "a_b & <i>50%"]


@pytest.fixture
def grouped_csv(tmp_path):
    """A table of 12 groups of 5 rows, in which the first column separates the classes."""
    rng, person = np.random.default_rng(0), np.repeat(np.arange(12), 5)
    table = pd.DataFrame(rng.normal(size=(60, 3)) + np.outer(person % 2, [6, 0, 0]), columns=list("abc"))
    table.assign(person=[f"P{person_id}" for person_id in person], label=np.take(NAMES, person % 2)).to_csv(
        path := tmp_path / "people.csv", index=False
    )
    return path


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(curves, "PLOTS", {})


@pytest.mark.slow
def test_interrupted_comparison_resumes_and_writes_its_outputs(grouped_csv, run_cli, monkeypatch):
    arguments, trained_names = ["compare", grouped_csv, "--group", "person", "--folds", 2, "--epochs", 1], []

    def interrupt_third_run(model, *train_arguments, train=run._train_and_predict):
        trained_names.append(model)
        if len(trained_names) == 3:
            raise KeyboardInterrupt
        return train(model, *train_arguments)

    monkeypatch.setattr(run, "_train_and_predict", interrupt_third_run)
    assert "Repeat the command" in run_cli(*arguments)[2]
    status, stdout, stderr = run_cli(*arguments)
    assert status == 0 and trained_names == ["compact", "cnn", "baseline", "baseline", "compact", "cnn", "baseline"]
    assert "Training 2 of 4: compact, fold 1; about" in stderr and "Epoch" not in stderr
    assert "the capsule network (compact)" in stdout.splitlines()[-1] and "the CNN" in stdout.splitlines()[-1]

    output_directory = Path("runs/people-comparison")
    rows = pd.read_csv(output_directory / "predictions.csv")
    assert list(rows) == [
        "model",
        "fold",
        "example",
        "group",
        "label",
        "predicted",
        *(f"probability_{class_name}" for class_name in NAMES),
    ]
    assert len(rows) == 180 and set(rows.label) == {"'=1+1", NAMES[1]} and np.allclose(rows.iloc[:, 6:].sum(axis=1), 1)
    assert rows.groupby("group").fold.nunique().to_dict() == {f"P{person_id}": 1 for person_id in range(12)}
    table = pd.read_csv(output_directory / "table.csv", index_col="model")
    assert table.accuracy.to_dict() == pytest.approx(
        (rows.label == rows.predicted).groupby(rows.model).mean().to_dict()
    )
    assert table.lead["cnn"] == pytest.approx(table.balanced_accuracy["compact"] - table.balanced_accuracy["cnn"])
    assert table.accuracy["baseline"] > 0.9 and (output_directory / "table.txt").read_text() == stdout
    assert r"a\_b \& \textless{}i\textgreater{}50\%" in (output_directory / "table.tex").read_text()
    assert r"a\_b \& \<i\>50%" in (output_directory / "table.md").read_text()
    assert {path.stem for path in output_directory.glob("*.pdf")} == {"roc", "precision_recall", "calibration"}
    assert "folds = 2, not 3" in run_cli(*arguments, "--folds", 3, "--out", output_directory)[2]
    assert "the command `compare`" in run_cli("train", grouped_csv, "--out", output_directory)[2]

    # Each fold's model records its held-out groups, so `evaluate` reproduces that fold's predictions.
    model = output_directory / "runs" / "cnn" / "fold=1"
    report = json.loads(run_cli("evaluate", model, grouped_csv, "--json", "--predictions", "own.csv")[1])
    fold_rows = rows[(rows.model == "cnn") & (rows.fold == 1)].drop(columns=["model", "fold"]).reset_index(drop=True)
    pd.testing.assert_frame_equal(pd.read_csv("own.csv").drop(columns=["familiarity", "known"]), fold_rows, atol=1e-6)
    assert report["groups"] == 6 and report["accuracy_interval"][0] <= report["accuracy"]


def create_folds(path, fold_count, **settings):
    recipe = Recipe(str(path), **settings)
    source = sources.read_source(path, recipe.copy_options(), recipe.task_spec)
    return (
        source,
        recipe,
        folds.create_fold_masks(source, recipe, ComparisonPlan.from_arguments(recipe, None, fold_count, None)),
    )


def test_held_out_folds_are_excluded_from_scaling_and_validation(grouped_csv):
    source, recipe, held_out = create_folds(grouped_csv, 3, group="person", validation_share=0.25)
    assert (sum(fold_masks["test"].astype(int) for fold_masks in held_out) == 1).all()
    for fold_masks in held_out:
        split_masks = [fold_masks["test"], fold_masks["validation"], splits.get_train_mask(fold_masks, 60)]
        assert sum(len(set(source.cluster_ids[mask])) for mask in split_masks) == 12
        assert source.get_labels("train")[fold_masks["test"]].mean() == 0.5
        expected_means = source.splits["train"].inputs[split_masks[-1]].mean(axis=0)
        np.testing.assert_allclose(
            folds.load_fold_data(source, recipe, fold_masks).reads.means, expected_means, atol=1e-5
        )


def test_parkinsons_speakers_do_not_overlap_between_train_and_test():
    path = Path(os.environ.get("KERAS_CAPSNET_DATA", "data"), "parkinsons.csv")
    if not path.exists():
        pytest.skip("requires parkinsons.csv in the directory $KERAS_CAPSNET_DATA")
    speakers = pd.read_csv(path)["name"].str.extract(r"(S\d+)")[0]
    for fold_masks in create_folds(path, 5, label_column="status", group=r"S\d+")[2]:
        assert not set(speakers[fold_masks["test"]]) & set(speakers[~fold_masks["test"]])


def test_predefined_test_split_is_compared_over_seeds(tmp_path, no_plots):
    (x, y), (x_test, y_test) = generate_sinusoids(60, 3, (32, 1)), generate_sinusoids(15, 3, (32, 1), seed=1)
    np.savez(source := tmp_path / "waves.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    result = kc.compare(source, models=["baseline"], out=tmp_path / "out", seeds=2)
    assert result.predictions.groupby("fold").size().to_dict() == {0: 15, 1: 15}
    assert result.table.accuracy[0] == 1 and "nothing to compare" in result.verdict  # needs spectral features


def test_comparison_handles_rare_classes_and_multi_label_data(tmp_path, no_plots):
    x, y = generate_glyphs(24, 2, (40, 40, 1))
    np.savez(tmp_path / "rare.npz", x=x, y=np.r_[2, y[1:]])
    with pytest.warns(UserWarning, match="One fold has all examples of '2'"):
        rare_class_result = kc.compare(tmp_path / "rare.npz", 2, ["baseline"], tmp_path / "rare", literal_labels=True)
    assert rare_class_result.predictions.query("label == '2'").probability_2.tolist() == [0]

    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savez(tmp_path / "several.npz", x=x, y=x > 0)
    multi_label_result = kc.compare(tmp_path / "several.npz", 2, ["baseline"], tmp_path / "several", multi_label=True)
    assert set(multi_label_result.predictions.label) == {"", "0", "1", "0;1"} and multi_label_result.table.auc[0] > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--folds 1", "folds must be an integer of at least 2"),
        ("--folds 13 --group person", "12 groups"),
        ("--models forest", "'forest'"),
        ("--models cnn cnn", "each once"),
        ("--models compact paper", "suits no table"),
        ("--fine-tune 1", "--backbone"),
        ("--backbone absent.keras", "does not exist"),
    ],
)
def test_invalid_option_is_reported_before_any_file_is_written(options, message, grouped_csv, run_cli):
    status, _, stderr = run_cli("compare", grouped_csv, *options.split())
    assert status == 2 and message in stderr and len(stderr.splitlines()) == 1 and not Path("runs").exists()
