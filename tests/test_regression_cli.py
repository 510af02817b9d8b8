"""Regression through the data readers, the commands and the exports."""

import io
import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
import tensorflow as tf
from PIL import Image
from runtimes import compute_named_outputs

import keras_capsnet as kc
from keras_capsnet.evaluation.scoring import create_results
from keras_capsnet.tasks.regression.target import create_target

pytestmark = pytest.mark.usefixtures("empty_working_directory")


def create_frame(count=300):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(-1, 1, (count, 3)).round(4), columns=["a", "b", "c"])
    return frame.assign(y=(10 * frame.a * frame.b + 100 + rng.normal(0, 0.2, count)).round(3))


def create_results_with_noise(y, noise, rng):
    return create_results(create_target(y.shape[1]), y, {"value": y + rng.normal(0, noise, y.shape)})


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
def test_table_gives_numeric_labels_in_any_locale(options):
    (frame := create_frame()).to_csv("table.csv", index=False, **options)
    data = kc.data.load("table.csv", task="regression", validation_share=0, test_share=0)
    assert data.target.names == ("y",) and data.reads.columns == ("a", "b", "c")
    np.testing.assert_allclose(data.examples["train"].labels[:, 0], frame.y, rtol=1e-6)


def test_directory_names_are_parsed_as_numbers():
    for name, brightness in (("1.5", 10), ("20", 200)):
        Path("images", name).mkdir(parents=True)
        Image.new("L", (4, 4), brightness).save(f"images/{name}/0.png")
    data = kc.data.load("images", task="regression", validation_share=0, test_share=0)
    assert sorted(data.examples["train"].labels.ravel()) == [1.5, 20]


@pytest.mark.parametrize("source", ["one.npz", "two.npz", "unit.npz", "counts.npz", "y.csv", "target.csv"])
def test_continuous_target_without_the_option_is_refused(source, run_cli):
    frame, rng = create_frame(), np.random.default_rng(0)
    labels = {
        "one": frame.y,
        "two": frame[["y", "a"]],
        "unit": rng.random((300, 2)),
        "counts": rng.geometric(0.02, 300),
    }
    for name, y in labels.items():
        np.savez(f"{name}.npz", x=frame[["b", "c"]], y=y)
    frame.to_csv("y.csv", index=False)
    frame.rename(columns={"y": "target"}).to_csv("target.csv", index=False)
    status, _, error = run_cli("train", source)
    assert status == 2 and "--task regression" in error


@pytest.mark.parametrize(
    "settings",
    ["balanced = true", "multi_label = true", "reconstruction_weight = 0.1", "[augmentation]\npasting = 0.5"],
)
def test_classification_settings_are_refused(settings, run_cli):
    create_frame().to_csv("table.csv", index=False)
    Path("recipe.toml").write_text(f'task = "regression"\n{settings}')
    status, _, error = run_cli("train", "table.csv", "--recipe", "recipe.toml")
    assert status == 2 and settings.split()[-3] in error and "regression" in error


def test_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    results = create_results_with_noise(y := rng.normal((1e4, 0), (1, 30), (200, 2)), 0.5, rng)
    summary, predictions = results.summarize(np.arange(200)), results.outputs["value"]
    functions = sklearn.metrics.mean_absolute_error, sklearn.metrics.root_mean_squared_error, sklearn.metrics.r2_score
    for name, function in zip(("mae", "rmse", "r2"), functions, strict=True):
        assert summary[name] == pytest.approx(function(y, predictions))
        assert summary["targets"]["1"][name] == pytest.approx(function(y[:, 1], predictions[:, 1]))
        assert summary[f"{name}_interval"][0] < summary[name] < summary[f"{name}_interval"][1]
    constant = create_results_with_noise(np.ones((1, 1)), 1, rng).summarize(np.zeros(1))
    assert json.loads(json.dumps(constant, allow_nan=False))["r2"] is None


@pytest.mark.parametrize(("noise", "min_rate", "max_rate"), [(1.0, 0, 0.05), (1.5, 0.8, 1)])
def test_significance_test_has_its_level_and_power(noise, min_rate, max_rate):
    rng, rows = np.random.default_rng(0), np.arange(300)
    y = rng.normal(size=(300, 1))
    pairs = ([create_results_with_noise(y, each, rng) for each in (1.0, noise)] for _ in range(200))
    differences = [first.compare(second, rows, rows % 5, True) for first, second in pairs]
    assert min_rate <= np.mean([each.is_significant and each.value > 0 for each in differences]) <= max_rate


def test_data_frame_targets_are_named_and_matched_by_column():
    frame, model = create_frame(), kc.CapsRegressor((2,), 2)
    model.compile()
    model.fit(frame[["a", "b"]], frame[["y", "c"]], verbose=0)
    logs = [model.evaluate(frame[["a", "b"]], frame[names], verbose=0) for names in (["y", "c"], ["c", "y"])]
    assert model.target_names == ("y", "c") and logs[0] == logs[1]
    frame.to_csv("table.csv", index=False)
    with pytest.raises(kc.UserError, match="another order"):
        model.evaluate(kc.data.load("table.csv", task="regression", label_column="c,y").test)


@pytest.mark.slow
def test_table_trains_evaluates_predicts_and_exports(run_cli):
    (frame := create_frame()).to_csv("table.csv", index=False)
    status, output, _ = run_cli("train", "table.csv", "--task", "regression", "--epochs", 30, "--out", "run")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert status == 0 and "Test MAE" in output and metrics["test_mae"] < 0.05 * np.ptp(frame.y)
    summary = json.loads(run_cli("evaluate", "run", "table.csv", "--json", "--predictions", "rows.csv")[1])
    assert summary["mae"] == pytest.approx(metrics["test_mae"]) and summary["r2"] > 0.9 and summary["split"] == "test"
    rows = pd.read_csv("rows.csv")
    assert rows.label.between(rows.lower, rows.upper).mean() == pytest.approx(summary["interval_coverage"])
    assert "RMSE" in run_cli("evaluate", "run", "table.csv")[1]

    frame[["c", "b", "a"]].to_csv("unlabeled.csv", index=False)
    predictions = pd.read_csv(io.StringIO(run_cli("predict", "run", "unlabeled.csv")[1]))
    model, x = keras.models.load_model("run/model.keras"), frame[["a", "b", "c"]].to_numpy("float32")
    expected = dict(zip(("value", "lower", "upper"), (model.predict(x), *model.predict_interval(x)), strict=True))
    assert list(predictions) == ["path", *expected, "error"]
    served = tf.saved_model.load("run/saved_model/1").signatures["serving_default"](inputs=x)
    files = [
        compute_named_outputs(export(model, "files"), x) for export in (kc.export.export_litert, kc.export.export_onnx)
    ]
    for outputs in (predictions, served, *files):
        for name, values in expected.items():
            np.testing.assert_allclose(np.reshape(outputs[name], (-1, 1)), values, rtol=1e-4)


@pytest.mark.slow
def test_images_with_several_targets_are_searched_and_served_from_files(run_cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"file": [f"{index}.png" for index in range(120)], "level": rng.integers(20, 200, 120)})
    Path("images").mkdir()
    for name, level in frame.itertuples(index=False):
        Image.fromarray(rng.integers(level, level + 40, (8, 8), "uint8")).save(f"images/{name}")
    frame.assign(half=frame.level / 2).to_csv("images/labels.csv", index=False)
    options = ("--task", "regression", "--label-column", "level,half", "--epochs", 8, "--seeds", 1, "--out", "search")
    status, output, _ = run_cli(
        "tune", "images", *options, "--search", "learning_rate=0,0.006", "--routing-iterations", 1
    )
    trials, metrics = pd.read_csv("search/trials.csv"), json.loads(Path("search/metrics.json").read_text())
    assert status == 0 and "validation MAE" in output and metrics["best"]["learning_rate"] == 0.006
    assert metrics["validation_mae"] == pytest.approx(trials.val_mae.min(), rel=1e-4)
    [record] = json.loads(run_cli("predict", "search", "images/0.png", "--json")[1])
    assert record["value"] == pytest.approx([frame.level[0], frame.level[0] / 2], abs=20)
    signature = tf.saved_model.load(run_cli("export", "search", "export")[1].strip()).signatures["predict_bytes"]
    served = signature(image_bytes=tf.constant([Path("images/0.png").read_bytes()]))
    np.testing.assert_allclose(served["upper"][0], record["upper"], rtol=1e-3)
    assert served["target_names"].numpy().tolist() == [[b"level", b"half"]]


@pytest.mark.slow
def test_comparison_shows_that_a_linear_baseline_misses_a_product():
    create_frame().to_csv("table.csv", index=False)
    comparison = kc.compare("table.csv", 3, out="comparison", task="regression", epochs=20)
    table = comparison.table.set_index("model")
    assert table.r2["compact"] > 0.8 and table.r2["cnn"] > 0.8 and table.r2["baseline"] < 0.1
    assert table.lead["baseline"] == pytest.approx(table.mae["baseline"] - table.mae["compact"])
    assert table.p["baseline"] < 0.05 and "MAE" in comparison.verdict and len(comparison.predictions) == 900
    assert Path("comparison/predicted_against_true.png").exists()
