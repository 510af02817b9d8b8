"""Evaluation excludes training examples, regardless of their position in a file."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from synthetic_data import generate_glyphs, save_class_directories

import keras_capsnet as kc
from keras_capsnet.recipe import Recipe
from keras_capsnet.tasks.seen_examples import hash_inputs
from keras_capsnet.train import train

SMALL_ARCHITECTURE = {"stem": [[4, 3, 2]]}


def create_visits(seed=0):
    """Return four rows for each of 30 patients. The features are random, so only leakage can score well."""
    rng, patients = np.random.default_rng(seed), np.repeat(np.arange(30), 4)
    columns = dict(zip("abc", rng.normal(size=(3, 120)).round(3), strict=True))
    return pd.DataFrame({"patient_id": [f"P{patient}" for patient in patients], **columns, "label": patients % 2})


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("visits")
    create_visits().to_csv(directory / "visits.csv", index=False)
    train(Recipe(str(directory / "visits.csv"), epochs=1, calibrate=False), directory / "run")
    return directory / "run"


def run_evaluate(run_cli, *arguments):
    status, stdout, stderr = run_cli("evaluate", *arguments, "--json")
    assert status == 0, stderr
    return json.loads(stdout)


@given(arrays("uint8", (5, 3, 2)), st.sampled_from(["float16", "float64", "int64", ">f4"]))
def test_hashes_are_independent_of_dtype_and_memory_layout(values, dtype):
    cast_values = np.asfortranarray(np.where(values == 0, -0.0, values)).astype(dtype)
    assert hash_inputs(cast_values).tolist() == hash_inputs(values).tolist()
    assert len(set(hash_inputs(values))) == len(np.unique(values, axis=0))


def test_sorted_truncated_and_reordered_files_give_the_held_out_result(run_directory, run_cli):
    expected = run_evaluate(
        run_cli, run_directory, run_directory.parent / "visits.csv", "--predictions", "expected.csv"
    )
    is_held_out = create_visits()["patient_id"].isin(pd.read_csv("expected.csv")["group"])
    assert expected["groups"] == expected["examples"] / 4 == is_held_out.sum() / 4
    table = create_visits().drop(index=is_held_out.idxmin()).sort_values("b")
    table[table.columns[::-1]].to_csv("changed.csv", index=False, sep=";")
    table.drop(columns="patient_id").to_excel("anonymous.xlsx", index=False)
    for name in ("changed.csv", "anonymous.xlsx"):
        report = run_evaluate(run_cli, run_directory, name)
        assert (report["examples"], report["accuracy"]) == (expected["examples"], expected["accuracy"])
        assert (report["split"], report["excluded"]) == ("unseen", 119 - expected["examples"])
    assert f"{report['excluded']} of 119 examples are excluded" in run_cli("evaluate", run_directory, "changed.csv")[1]
    assert run_evaluate(run_cli, run_directory, "changed.csv", "--include-seen")["examples"] == 119


def test_new_rows_of_a_training_group_are_excluded(run_directory, run_cli):
    held_out_count = run_evaluate(run_cli, run_directory, run_directory.parent / "visits.csv")["groups"]
    create_visits(seed=1)[::4].to_csv("follow_up.csv", index=False)
    assert run_evaluate(run_cli, run_directory, "follow_up.csv")["examples"] == held_out_count
    create_visits(seed=1).assign(patient_id=range(120)).to_csv("others.csv", index=False)
    assert run_evaluate(run_cli, run_directory, "others.csv")["excluded"] == 0


def test_model_file_contains_no_group_names(run_directory):
    with zipfile.ZipFile(run_directory / "model.keras") as archive:
        assert not any(b"P17" in archive.read(name) for name in ("config.json", "model.weights.h5"))


@pytest.mark.parametrize("input_format", ["arrays", "dataset", "augmented"])
@pytest.mark.slow
def test_fit_records_its_examples(input_format, run_cli, tmp_path):
    x, y = generate_glyphs(40, 2, (8, 8, 1))
    model = kc.CapsNet((8, 8, 1), 2, architecture=SMALL_ARCHITECTURE, reconstruction_weight=0)
    model.compile()
    np.savez("train.npz", x=x[:30], y=y[:30])
    if input_format == "augmented":
        augmentation = kc.data.Augmentation(shift=0.4)
        data = [kc.data.load("train.npz", validation_share=0, test_share=0, augmentation=augmentation).train]
    else:
        data = (
            [x[:30], y[:30]]
            if input_format == "arrays"
            else [tf.data.Dataset.from_tensor_slices((x, y)).take(30).batch(8)]
        )
    model.fit(*data, verbose=0)
    model.save("model.keras")
    report = run_evaluate(run_cli, "model.keras", save_class_directories(tmp_path / "images", x, y, "01"))
    assert (report["examples"], report["excluded"]) == (10, 30)
    status, _, stderr = run_cli("evaluate", "model.keras", "train.npz")
    assert status == 2 and "trained on all 30 examples" in stderr and "--include-seen" in stderr


@pytest.mark.slow
def test_training_duplicates_in_a_predefined_test_split_are_excluded(run_cli):
    x, y = generate_glyphs(60, 2, (8, 8, 1))
    np.savez("leaky.npz", x_train=x[:40], y_train=y[:40], x_test=x[33:], y_test=y[33:])
    metrics = train(Recipe("leaky.npz", epochs=1, architecture=SMALL_ARCHITECTURE, calibrate=False), Path("run"))
    report = run_evaluate(run_cli, "run", "leaky.npz")
    assert (report["examples"], report["excluded"], metrics["test_excluded"]) == (20, 7, 7)
    assert report["accuracy"] == metrics["test_accuracy"]
    comparison = kc.compare("leaky.npz", models=["baseline"], seeds=2)
    assert len(comparison.predictions) == 2 * 20 and "7 more" in comparison.description
