"""`predict` yields its records in chunks, and an unreadable input gets a record with its error."""

import io
import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from sample_data import RNG, X, Y, create_table, load_as_csv
from scipy.io import wavfile
from synthetic_data import save_class_directories

import keras_capsnet as kc
from keras_capsnet.evaluation import predictions

pytestmark = pytest.mark.usefixtures("empty_working_directory")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(predictions, "_MAX_CHUNK_SIZE", 8)


@pytest.fixture(scope="module")
def image_model():
    return kc.CapsNet((8, 8, 1), 2, value_range=(0, 255))


def predict_table(model, *paths):
    return pd.DataFrame(predictions.predict_files(model, paths, {})).reindex(columns=["path", "score", "error"])


def test_unreadable_images_get_error_rows_and_status_2(image_model, run_cli, tmp_path):
    image_model.save("model.keras")
    files = sorted(save_class_directories(tmp_path / "set", X, Y * 0, ["all"]).glob("all/*"))
    files[0].write_bytes(b"")
    files[20].write_bytes(files[20].read_bytes()[:60])
    status, stdout, stderr = run_cli("predict", "model.keras", "set", "absent.png")
    table = pd.read_csv(io.StringIO(stdout))
    assert status == 2 and stderr.count("\n") == 1 and "2 further rows" in stderr
    assert table.index[table["error"].notna()].tolist() == table.index[table["label"].isna()].tolist() == [0, 20, 40]
    expected = image_model.predict(X[[int(file.stem) for file in files]], verbose=0).max(axis=1)
    np.testing.assert_allclose(table["score"].dropna(), np.delete(expected, [0, 20]), atol=1e-5)
    assert len(json.loads(run_cli("predict", "model.keras", "set", "--json")[1])) == 40


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz", "rows.parquet"])
def test_invalid_cells_fail_only_their_rows(name):
    data = load_as_csv(table := create_table())
    model, cells = kc.CapsNet(data.reads, data.target), table.astype(str)
    cells.loc[[3, 17, 30], "mass"] = ["heavy", "-3.4e38", "1e15"]
    cells.to_parquet(name) if name.endswith("parquet") else cells.to_csv(name, index=False)
    predicted = predict_table(model, name)
    assert predicted["path"].tolist() == [f"{name}[{row}]" for row in range(40)]
    assert predicted.index[predicted["error"].str.contains("'mass'", na=False)].tolist() == [3, 17, 30]
    expected = np.delete(model.predict(table, verbose=0).max(axis=1), [3, 17, 30])
    np.testing.assert_allclose(predicted["score"].dropna(), expected, atol=1e-5)


def test_first_records_are_yielded_before_the_end_of_a_table_is_parsed():
    data = load_as_csv(create_table())
    Path("table.csv").write_text(Path("table.csv").read_text() + "1,2,cat,surplus\n")
    predicted = predict_table(kc.CapsNet(data.reads, data.target), "table.csv")
    assert predicted["score"].count() == 40 and "Line 42" in predicted["error"].iloc[-1]


@pytest.mark.parametrize("name", ["images.npy", "images.h5"])
def test_array_files_are_read_in_chunks(name, image_model):
    images = X.astype("float32")
    images[11, 2, 2] = np.nan
    np.save("images.npy", images)
    with h5py.File("images.h5", "w") as file:
        file["x"] = images
    predicted = predict_table(image_model, name)
    assert predicted["error"].notna().tolist() == [row == 11 for row in range(40)]
    np.testing.assert_allclose(predicted["score"][12:], image_model.predict(X[12:], verbose=0).max(axis=1), atol=1e-5)


def test_signal_files_of_another_length_or_sample_rate_get_error_rows():
    model = kc.CapsNet(kc.schema.InputSchema("signal", (40, 1), (-1, 1), sample_rate=8000), 2)
    Path("set").mkdir()
    for name, (rate, length) in {"a": (8000, 50), "b": (8000, 40), "c": (16000, 40)}.items():
        wavfile.write(f"set/{name}.wav", rate, RNG.integers(-9000, 9000, length, "int16"))
    first, second, third = predict_table(model, "set")["error"]
    assert "does not fit" in first and pd.isna(second) and "16000 Hz" in third
    assert predict_table(model, "set/b.wav")["score"].count() == 1


def test_table_without_a_header_may_lack_its_label_column():
    create_table()[["label", "size", "mass"]].to_csv("table.csv", index=False, header=False)
    create_table()[["size", "mass"]].to_csv("new.csv", index=False, header=False)
    model = kc.CapsNet((data := kc.data.load("table.csv")).reads, data.target)
    model.origin = data.origin
    np.testing.assert_array_equal(
        predict_table(model, "new.csv")["score"], predict_table(model, "table.csv")["score"].dropna()
    )


def test_features_in_one_cell_are_predicted():
    vectors = [" ".join(map(str, row)) for row in RNG.normal(size=(40, 10)).round(2)]
    data = load_as_csv(pd.DataFrame({"features": vectors, "label": Y}))
    assert data.input_shape == (10,) and predict_table(kc.CapsNet(data.reads, 2), "table.csv")["score"].count() == 40
