"""Tables with categories, booleans and empty cells, alone and beside a column of files."""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from sample_data import RNG, create_table, load_as_csv
from synthetic_data import generate_glyphs, save_class_directories

import keras_capsnet as kc
from keras_capsnet.preprocessing.preprocessor import encode_table

pytestmark = pytest.mark.usefixtures("empty_working_directory")


def create_soil_table(row_count, seed=0):
    """The label is whether the soil is clay or peat, inverted where the field is drained."""
    rng = np.random.default_rng(seed)
    soils, is_drained = rng.choice(["clay", "loam", "peat", "sand"], row_count), rng.random(row_count) < 0.3
    depths = np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(50, 9, row_count).round(3))
    labels = np.where(np.isin(soils, ["clay", "peat"]) ^ is_drained, "wet", "dry")
    return pd.DataFrame(
        {
            "Soil type": soils,
            "depth (cm)": depths,
            "drained": is_drained,
            "pH": rng.normal(7, 1, row_count).round(3),
            "label": labels,
        }
    )


@pytest.fixture(scope="module")
def soil_model(tmp_path_factory):
    create_soil_table(400).to_csv(path := tmp_path_factory.mktemp("soils") / "soils.csv", index=False)
    keras.utils.set_random_seed(0)
    model = kc.CapsNet((data := kc.data.load(path)).reads, data.target)
    model.compile()
    model.fit(data.train, epochs=8, shuffle=False, verbose=0)
    model.calibrate(data.validation)
    return model


NEW_ROWS = create_soil_table(60, seed=1)
NEW_ROWS.loc[:2, "Soil type"] = ["chalk", None, NEW_ROWS.loc[2, "Soil type"].upper()]


def test_categories_and_means_come_from_the_training_split_alone():
    table = create_table(
        site=["north", "south"] * 15 + ["west"] * 10, split=["train"] * 30 + ["test"] * 10, wet=["TRUE", "false"] * 20
    )
    table["label"], table.loc[[3, 35], "mass"], table.loc[30:, "size"] = ["a", "a", "b", "b"] * 10, np.nan, 1000
    data = load_as_csv(table, validation_share=0)
    assert data.reads.categories == {"site": ("north", "south")} and data.reads.indicators == (1,)
    np.testing.assert_allclose(data.reads.means[:2], table[:30][["size", "mass"]].mean(), rtol=1e-6)
    test_inputs = data.examples["test"].inputs
    assert np.isnan(test_inputs[:, 2]).all() and test_inputs[:, 3].tolist() == [1, 0] * 5


@given(seed=st.integers(0, 999), category_count=st.integers(1, 5))
def test_encoding_equals_the_literal_equations(seed, category_count):
    rng = np.random.default_rng(seed)
    rows = np.stack([rng.normal(size=20), rng.integers(category_count, size=20), rng.choice([10, 30], 20)], axis=1)
    rows[rng.random(rows.shape) < 0.3] = np.nan
    categories = {"b": tuple("vwxyz"[:category_count]), "c": (10.0, 30.0)}
    schema = kc.schema.InputSchema(
        "table", (3,), None, ("a", "b", "c"), (1, 0, 0), (2, 1, 1), categories=categories, impute=True, indicators=(0,)
    )
    flags = np.c_[rows[:, 1:2] == np.arange(category_count), rows[:, 2:] == (10, 30), np.isnan(rows[:, 0])]
    expected = np.c_[0.5 + np.nan_to_num(rows[:, 0] - 1) / 12, flags / 3]
    np.testing.assert_allclose(encode_table(schema, rows.astype("float32")), expected, atol=1e-6)


@pytest.mark.parametrize("marker", ["", "NA", "?", "n/a", "NULL"])
def test_marker_of_a_missing_number_is_imputed(marker):
    data = load_as_csv(create_table(age=[marker, "31", "47", "52"] * 10), validation_share=0, test_share=0)
    np.testing.assert_array_equal(data.examples["train"].inputs[:4, 2], [np.nan, 31, 47, 52])


def test_numeric_codes_and_ranges_can_be_categories():
    table = create_table(zone=[10, 30, 20, 10] * 10, age=["20-39", "40-59", "60+", "<20"] * 10)
    data = load_as_csv(table, categorical_columns=["zone"], validation_share=0, test_share=0)
    assert data.reads.categories == {"zone": (10, 20, 30), "age": ("20-39", "40-59", "60+", "<20")}
    assert data.examples["train"].inputs[:4, 2:].tolist() == [[10, 0], [30, 1], [20, 2], [10, 3]]


def test_letter_case_merges_words_and_not_short_codes():
    table = create_table(soil=["clay", "Clay", "clay", "sand"] * 10, genotype=["AA", "Aa", "aa", "AA"] * 10)
    data = load_as_csv(table, validation_share=0, test_share=0)
    assert data.reads.categories == {"soil": ("clay", "sand"), "genotype": ("AA", "Aa", "aa")}
    assert data.examples["train"].inputs[:4, 2:].T.tolist() == [[0, 0, 0, 1], [0, 1, 2, 0]]


def test_column_that_names_the_classes_is_rejected():
    table = create_table().rename(columns={"label": "species"}).assign(target=np.arange(40) // 20)
    with pytest.raises(kc.UserError, match=r"'species' gives the labels away.*ignore_columns"):
        load_as_csv(table)
    assert load_as_csv(table, ignore_columns=["species"]).input_shape == (2,)


@pytest.mark.parametrize(
    ("decimal", "cells", "expected"),
    [
        (",", ["950", "1.929", "1.200.000,5"], [950, 1929, 1200000.5]),
        (".", ["950", "1.929", "1,200"], [950, 1.929, 1200]),
    ],
)
def test_decimal_option_fixes_both_marks(decimal, cells, expected):
    Path("table.csv").write_text("income;label\n" + "".join(f"{cell};{'aba'[row]}\n" for row, cell in enumerate(cells)))
    data = kc.data.load("table.csv", decimal=decimal, validation_share=0, test_share=0)
    np.testing.assert_allclose(data.examples["train"].inputs[:, 0], expected, rtol=1e-6)


def test_model_takes_a_raw_data_frame_and_reloads(soil_model):
    scores = soil_model.predict(NEW_ROWS, verbose=0)
    assert np.mean(np.array(soil_model.class_names)[scores.argmax(axis=1)][2:] == NEW_ROWS["label"][2:]) > 0.95
    soil_model.save("model.keras")
    rows = NEW_ROWS.drop(columns="label").to_numpy(object).tolist()
    np.testing.assert_allclose(keras.models.load_model("model.keras").predict(rows, verbose=0), scores, atol=1e-6)
    with pytest.raises(kc.UserError, match="must be numbers in the column 'pH'"):
        soil_model.predict(NEW_ROWS.assign(pH="acid"))


def test_predict_command_takes_unseen_categories_and_a_row_with_an_empty_column(soil_model, run_cli):
    soil_model.save("model.keras")
    for rows in (NEW_ROWS, NEW_ROWS[NEW_ROWS["depth (cm)"].isna()][:1]):
        rows.drop(columns="label").to_csv("new.csv", index=False)
        scores = [row["score"] for row in json.loads(run_cli("predict", "model.keras", "new.csv", "--json")[1])]
        np.testing.assert_allclose(scores, soil_model.predict(rows, verbose=0).max(axis=1), atol=1e-5)


@pytest.mark.slow
def test_exports_take_a_raw_input_for_each_column(soil_model, tmp_path):
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter

    inputs = {
        "Soil_type": NEW_ROWS["Soil type"].fillna("").to_numpy(object),
        **{
            name: NEW_ROWS[column].to_numpy("float32")
            for name, column in {"depth_cm": "depth (cm)", "drained": "drained", "pH": "pH"}.items()
        },
    }
    version = kc.export_saved_model(soil_model, tmp_path)
    assert json.loads((version / "assets.extra" / "model.json").read_text())["column_inputs"] == list(inputs)
    served = tf.saved_model.load(version).signatures["serving_default"]
    litert = Interpreter(str(kc.export.export_litert(soil_model, tmp_path))).get_signature_runner()
    [onnx] = onnxruntime.InferenceSession(kc.export.export_onnx(soil_model, tmp_path)).run(["scores"], inputs)
    for scores in (served(**inputs)["scores"], litert(**inputs)["scores"], onnx):
        np.testing.assert_allclose(scores, soil_model.predict(NEW_ROWS, verbose=0), atol=1e-4)


@pytest.fixture
def label_table(tmp_path):
    """The image and the column `site` each determine one bit of the label."""
    images, bits = generate_glyphs(240, 2, (8, 8, 1))
    save_class_directories(tmp_path, images, bits * 0, ["scans"])
    sites = RNG.choice(["arm", "leg"], 240)
    table = pd.DataFrame(
        {
            "file": [f"scans/{row}.png" for row in range(240)],
            "site": sites,
            "age": RNG.integers(20, 80, 240),
            "label": 2 * bits + (sites == "leg"),
        }
    )
    table.to_csv("labels.csv", index=False)
    return table


def test_file_column_and_columns_give_two_named_inputs(label_table):
    data = kc.data.load("labels.csv", columns=["site", "age"], augmentation=kc.data.Augmentation())
    inputs, _ = next(data.train.as_numpy_iterator())
    assert (
        data.input_shape
        == {name: values.shape[1:] for name, values in inputs.items()}
        == {"image": (8, 8, 1), "columns": (2,)}
    )
    assert kc.data.load("labels.csv", columns=["site", "age"], file_column="").input_shape == (2,)


@pytest.mark.slow
def test_named_inputs_train_predict_evaluate_and_serve(label_table, run_cli):
    arguments = ("train", "labels.csv", "--columns", "site", "age", "--epochs", 12, "--out", "run")
    assert run_cli(*arguments)[0] == 0
    assert "already finished" in run_cli("train", "--recipe", "run/recipe.toml", "--out", "run")[2]
    assert json.loads(run_cli("evaluate", "run", "labels.csv", "--json")[1])["accuracy"] > 0.9
    rows = label_table[:20].drop(columns="label")
    rows.assign(file=rows["file"].where(rows.index != 5, "scans/missing.png")).to_csv("new.csv", index=False)
    status, stdout, _ = run_cli("predict", "run", "new.csv", "--json")
    predicted = pd.DataFrame(json.loads(stdout))
    assert status == 2 and predicted["error"].notna().tolist() == [row == 5 for row in range(20)]
    served = tf.saved_model.load("run/saved_model/1").signatures["predict_bytes"](
        image_bytes=tf.constant([Path(name).read_bytes() for name in rows["file"]]),
        site=rows["site"].to_numpy(object),
        age=rows["age"].to_numpy("float32"),
    )
    np.testing.assert_allclose(
        np.delete(served["scores"].numpy().max(axis=1), 5), predicted["score"].dropna(), atol=1e-3
    )


@pytest.mark.slow
def test_report_explains_a_table_with_categories(soil_model, run_cli):
    soil_model.save("model.keras")
    NEW_ROWS.to_csv("new.csv", index=False)
    assert run_cli("explain", "model.keras", "new.csv", "--out", "report.html")[0] == 0
    assert "Soil type" in (page := Path("report.html").read_text()) and ">nan<" not in page
