"""Every command reads a data source the same way as `train`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sample_data import PET_NAMES, RNG, X, Y, create_table
from synthetic_data import generate_sinusoids, save_class_directories

import keras_capsnet as kc

pytestmark = pytest.mark.usefixtures("empty_working_directory")


def predict_labels(run_cli, *arguments):
    status, stdout, stderr = run_cli("predict", "run", *arguments, "--json")
    assert status == 0, stderr
    return [row["label"] for row in json.loads(stdout)]


@pytest.mark.slow
def test_table_works_with_inspect_train_predict_evaluate_and_explain(run_cli):
    table = create_table(200, id=range(200), noise=RNG.random(200)).rename(columns={"label": "pet"})
    table.to_csv("table.csv", index=False)
    _, summary, _ = run_cli("inspect", "table.csv", "--label-column", "pet")
    assert all(text in summary for text in ("a table of 3 columns", "size, mass, noise", "id (row index)", "'pet'"))
    status, _, stderr = run_cli("train", "table.csv", "--label-column", "pet", "--epochs", 8, "--out", "run")
    assert status == 0
    assert summary in stderr
    assert Path("run/data.txt").read_text() == summary
    assert Path("run/examples.png").exists()

    table[table.columns[::-1]].rename(columns=str.upper).to_excel("other.xlsx", index=False)
    table.drop(columns="pet").to_csv("new.csv", index=False)
    np.save("rows.npy", table[["size", "mass", "noise"]])
    predicted_labels = [predict_labels(run_cli, path) for path in ("table.csv", "other.xlsx", "new.csv", "rows.npy")]
    assert predicted_labels == predicted_labels[:1] * 4 and np.mean(table["pet"] == predicted_labels[0]) > 0.95
    assert json.loads(run_cli("evaluate", "run", "other.xlsx", "--json")[1])["split"] == "test"
    table.drop(columns="mass").to_csv("new.csv", index=False)
    assert "no column 'mass'" in run_cli("predict", "run", "new.csv")[2]
    assert run_cli("explain", "run", "--out", "report.html")[0] == 0


@pytest.mark.parametrize("storage_format", ["npy", "csv", "rows"])
@pytest.mark.slow
def test_variable_length_signals_are_padded_and_classified(storage_format, run_cli):
    x, y = generate_sinusoids(120, 2, (64, 1 if storage_format == "rows" else 2))
    x, lengths = x + 100, RNG.integers(48, 65, 120)
    if storage_format == "rows":
        pd.DataFrame(np.where(np.arange(64) < lengths[:, None], x[..., 0], np.nan)).add_prefix("t").assign(
            label=PET_NAMES[y]
        ).to_csv(source := "set.csv", index=False)
    for row in range(120 * (storage_format != "rows")):
        (class_directory := Path(source := "set", PET_NAMES[y[row]])).mkdir(parents=True, exist_ok=True)
        signal = pd.DataFrame(x[row, : lengths[row]], columns=["a", "b"]).rename_axis("time")
        np.save(class_directory / f"{row:03}.npy", signal) if storage_format == "npy" else signal.to_csv(
            class_directory / f"{row:03}.csv"
        )
    data = kc.data.load(source)
    assert data.reads.padded
    assert data.input_shape == x.shape[1:]
    assert data.reads.means[0] == pytest.approx(100, abs=0.3)
    assert run_cli("train", source, "--epochs", 10, "--out", "run")[0] == 0
    assert np.mean(predict_labels(run_cli, source) == PET_NAMES[y if storage_format == "rows" else np.sort(y)]) > 0.95
    if storage_format != "rows":
        assert predict_labels(run_cli, min(Path("set/dog").iterdir())) == ["dog"]
    else:
        assert run_cli("explain", "run", "--out", "report.html")[0] == 0


@pytest.mark.slow
def test_predict_and_evaluate_read_every_source_format(run_cli, tmp_path):
    save_class_directories(tmp_path / "set", X, Y, ["0", "1"])
    assert run_cli("train", ".", "--epochs", 1, "--out", "run", "--layout", "splits")[0] == 2
    assert run_cli("train", "set", "--epochs", 1, "--out", "run")[0] == 0
    order = [int(path.stem) for path in sorted(Path("set").glob("*/*"))]
    x, y = X[order], Y[order]
    shutil.make_archive("set", "zip", base_dir="set")
    Path("pair").mkdir()
    np.savez("set.npz", x=x, y=y)
    np.savez("bare.npz", x)
    np.save("pair/x.npy", x.reshape(40, -1))
    np.save("pair/y.npy", y)
    pd.DataFrame(x.reshape(40, -1)).add_prefix("pixel").assign(label=y).to_csv("pixels.csv")
    pd.DataFrame({"file": order, "label": y}).to_csv("set/labels.csv", index=False)
    labeled_sources = ["set", "set.zip", "set.npz", "pair", "pair/x.npy", "pixels.csv", "set/labels.csv"]
    rows = [json.loads(run_cli("predict", "run", path, "--json")[1]) for path in (*labeled_sources, "bare.npz")]
    np.testing.assert_allclose(
        [[row["score"] for row in source_rows] for source_rows in rows],
        [[row["score"] for row in rows[0]]] * 8,
        atol=1e-4,
    )
    assert rows[1][0]["path"] == f"set.zip/{rows[0][0]['path']}"
    assert [json.loads(run_cli("evaluate", "run", path, "--json")[1])["examples"] for path in labeled_sources] == [
        6
    ] * 7


@pytest.mark.slow
def test_changed_images_with_the_same_file_names_start_a_new_run(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(save_class_directories(tmp_path / "set", X, Y, PET_NAMES))
    first_stdout = run_cli("train", ".", "--epochs", 1, "--export", "runs/served [1]")[1]
    assert "runs/set\n" in first_stdout
    assert run_cli("train", ".", "--epochs", 1, "--export", "runs/served [1]")[1] == first_stdout
    save_class_directories(Path(), 255 - X, Y, PET_NAMES)
    assert "runs/set-2\n" in run_cli("train", ".", "--epochs", 1)[1]
