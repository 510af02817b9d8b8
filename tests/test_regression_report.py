"""The HTML report on a regressor, rendered in Chromium with a mobile viewport."""

import functools
import re

import numpy as np
import pandas as pd
import pytest
from test_report import CATEGORICAL_SCHEMA, browser, open_report, pytestmark  # noqa: F401

import keras_capsnet as kc
from keras_capsnet.calibration.conformal import ConformalBounds
from keras_capsnet.report.charts import BOTTOM, LEFT, RIGHT, TOP, Chart, Series
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.regression.evaluation.report.examples import _select_extreme_columns
from keras_capsnet.tasks.regression.evaluation.report.performance import build_intervals_context
from keras_capsnet.tasks.regression.evaluation.results import RegressionResults
from keras_capsnet.tasks.regression.models import ConvRegressor

OVERLAPPING_LABELS_SCRIPT = """[...document.querySelectorAll(".chart")].flatMap((chart) => {
    const boxes = [...chart.querySelectorAll("text")].map((e) => [e.textContent, e.getBoundingClientRect()]);
    const precedes = (a, b) => a.right <= b.left || a.bottom - 3 <= b.top;  // a box includes the line spacing
    const overlaps = (a, b) => a !== b && !precedes(a, b) && !precedes(b, a);
    return boxes.filter(([, a]) => boxes.some(([, b]) => overlaps(a, b))).map(([text]) => text);
})"""


@pytest.fixture
def render_page(open_report, tmp_path):  # noqa: F811
    """A function that takes the arguments of `write_report` without the path, and returns the opened page."""

    def write_and_open(model, x, y, **options):
        kc.report.write_report(model, x, y, tmp_path / "report.html", **options)
        page = open_report(script_count=0)
        assert page.evaluate(OVERLAPPING_LABELS_SCRIPT) == []
        return page

    return write_and_open


def create_model(x, y, **options):
    """Return an untrained regressor whose predictions depend on the input and have the scale of `y`."""
    model = kc.CapsRegressor(x.shape[1:], np.size(y) // len(y), **options)
    model.adapt(x, y)
    kernel = model.get_layer("standardized").kernel
    kernel.assign(np.random.default_rng(0).normal(0, 30, kernel.shape))
    return model


def read_text(page, selector):
    return " ".join(page.locator(selector).first.inner_text().split())


@pytest.mark.slow
def test_uncalibrated_image_report_shows_metrics_errors_and_training_curves(render_page):
    rng = np.random.default_rng(0)
    x = rng.random((40, 12, 12, 3))
    model = create_model(x, rng.normal(size=40))
    predictions = model.predict(x, verbose=0)[:, 0]
    residuals = np.where(np.arange(40) == 7, 4.25, 0.25)
    history = {"mae": [3, 2], "val_mae": [4, 3], "loss": [2, 1]}
    page = render_page(model, x, predictions + residuals, history=history)
    assert page.locator(".summary-cards strong").all_inner_texts()[:2] == ["0.35", "0.7159"]
    assert re.search(r"0.35 0.25 to 0.\d+", read_text(page, ".summary-cards div"))
    assert page.locator("#metrics .chart").count() == 2 and "not calibrated" in page.inner_text("#intervals")
    assert "range from 0.25 to 4.25, and their mean is 0.35" in read_text(page, "#residuals")
    diagonal = page.locator("#residuals .line2").first.get_attribute("d")
    assert diagonal == f"M{LEFT:.1f} {BOTTOM:.1f}L{RIGHT:.1f} {TOP:.1f}"
    expected_caption = f"x[7] True {round(predictions[7] + 4.25, 3):g}, predicted {round(predictions[7], 3):g}"
    assert read_text(page, "#errors figcaption") == expected_caption
    assert page.locator("#errors img").count() == 6 and "sample" not in page.inner_text("main")


@pytest.mark.slow
def test_table_report_escapes_names_and_ranks_errors_across_units(render_page):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(100, 3)), columns=["<i>", "体重", "c"])
    names, scales = ["<script>", "Донаудампфшифф" * 5], np.array([1e5, 1e-4])
    model = create_model(x, rng.normal(size=(100, 2)) * scales + (3e6, 0), target_names=names)
    x.loc[5, "<i>"] = 4
    predictions, errors = model.predict(x, verbose=0), rng.uniform(-1, 1, (100, 2)) * scales
    model.calibrate(x, predictions + errors)
    errors[:, 1] *= 2
    errors[5, 1] *= 100
    y = pd.DataFrame(predictions + errors, columns=names)
    page = render_page(model, x, y[names[::-1]])
    assert set(page.locator("#metrics th[scope=row]").all_inner_texts()) == set(names)
    assert f"The intervals are too narrow for {names[1]}." in read_text(page, "#intervals")
    assert read_text(page, "#errors th[scope=row]") == "<i>"
    assert re.match(rf"x\[5\] {names[1]} True .* Outside the interval", read_text(page, "#errors figcaption"))


def test_signal_report_is_bounded_for_hundreds_of_targets(render_page, tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.random((30, 20, 4)), rng.normal(size=(30, 300))
    y[:, 0] = 1
    model = create_model(x, y)
    model.calibrate(x, y)
    page = render_page(model, x, y)
    assert page.locator("#metrics th[scope=row]:visible").count() == 10
    assert "100 of the 300 targets" in page.inner_text("#metrics") and "has no R²" in page.inner_text("#metrics")
    assert page.locator("#residuals h3").count() == 6 and "6 of 300 targets" in page.inner_text("#residuals")
    assert page.locator("#errors .chart").count() == 6 and "first three channels" in page.inner_text("#errors")
    assert (tmp_path / "report.html").stat().st_size < 200_000


@pytest.mark.slow
def test_volume_report_distinguishes_the_sample_from_all_examples(render_page):
    rng = np.random.default_rng(0)
    x, y = rng.random((40, 6, 8, 8, 1)), rng.normal(2020, 0.2, 40).astype("float32")
    model = create_model(x, y, target_names=["<b>year"])
    model.calibrate(x, y)
    outputs = dict(zip(("lower", "upper"), model.predict_interval(x), strict=True), value=model.predict(x, verbose=0))
    summary = RegressionResults(model.target, y, outputs).summarize(np.arange(40) // 2)
    page = render_page(model, x[:9], y[:9], report=summary)
    read = functools.partial(read_text, page)
    assert "all 40 examples, in 20 groups" in read("#metrics") and "The target is <b>year" in read("#metrics")
    assert read(".summary-cards strong") == f"{summary['mae']:.4g}"
    assert "On all 40 examples" in read("#intervals") and "no significant difference" in read("#intervals")
    assert all("a sample of 9 of the 40 examples" in read(section) for section in ("#residuals", "#errors"))
    assert "middle slice" in read("#errors") and re.match(r"True 2,0\d\d\.\d+, predicted", read("#errors figcaption"))


def test_report_on_one_exact_prediction_claims_no_confidence_interval(render_page):
    model, x = kc.CapsRegressor((3,)), np.ones((1, 3))
    page = render_page(model, x, model.predict(x, verbose=0))
    assert "requires at least two" in page.inner_text("#metrics") and "undefined" in page.inner_text("#metrics")
    assert "Every prediction for the 1 example is exact" in read_text(page, "#errors")


@pytest.mark.slow
def test_explain_command_reports_on_a_regression_run(run_cli, open_report):  # noqa: F811
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "c"])
    table.assign(price=table.a - table.b).to_csv("table.csv", index=False)
    options = "--task regression --label-column price --epochs 2 --out run"
    assert run_cli("train", "table.csv", *options.split())[0] == 0
    assert run_cli("explain", "run", "--out", "report.html")[:2] == (0, "report.html\n")
    page = open_report(script_count=0)
    assert "The target is price" in read_text(page, "#metrics") and page.locator("#metrics .chart").count() == 2
    assert "90% prediction intervals contain" in read_text(page, "#intervals")


@pytest.mark.slow
def test_explain_command_shows_the_largest_errors_of_more_than_2000(run_cli, open_report):  # noqa: F811
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 3))
    model = create_model(x, rng.normal(size=5000))
    model.save("model.keras")
    residuals = rng.normal(size=5000)
    np.savez("data.npz", x=x, y=model.predict(x, batch_size=1024, verbose=0)[:, 0] + residuals)
    assert run_cli("explain", "model.keras", "data.npz", "--out", "report.html")[0] == 0
    page = open_report(script_count=0)
    indices = [int(re.search(r"\[(\d+)]", name)[1]) for name in page.locator("#errors code").all_inner_texts()]
    assert indices == np.argsort(-np.abs(residuals))[:6].tolist() and "sample" not in page.inner_text("main")


def test_unusual_columns_include_rare_categories_and_missing_values():
    rows = np.column_stack([np.arange(100) == 0, np.where(np.arange(100) < 20, np.nan, 40), np.arange(100) % 2])
    expected = [("color", "<b>", "1.0% of rows"), ("age", "missing", "20% of rows"), ("size", "0", "-1.0")]
    assert _select_extreme_columns(CATEGORICAL_SCHEMA, rows, rows[0]) == expected


@pytest.mark.parametrize(
    ("coverages", "group_count", "undercovered", "overcovered"),
    [([0.8], 20, [], []), ([0.83], 100, [0], []), ([0.83] + [0.9] * 99, 100, [], []), ([0.9, 1.0], 100, [], [1])],
)
def test_coverage_test_accounts_for_the_number_of_groups_and_targets(coverages, group_count, undercovered, overcovered):
    targets = [{"name": index, "interval_coverage": coverage} for index, coverage in enumerate(coverages)]
    metrics = {"interval_coverage": np.mean(coverages), "groups": group_count}
    context = build_intervals_context(ConformalBounds.fit(np.ones((50, len(targets)))), metrics, targets)
    assert (context["undercovered"], context["overcovered"]) == (undercovered, overcovered)


def test_scatter_chart_drops_overlapping_markers_and_keeps_an_outlier():
    x, y = np.random.default_rng(0).normal(size=(2, 50_000))
    x[123], y[123] = 9, 9
    [path] = Chart.from_series("x", "y", [Series("", x, y)], "scatter").paths
    assert path.count("M") < 3000 and f"M{RIGHT:.1f} {TOP:.1f}h0" in path


@pytest.mark.parametrize("limits", [(2020.0, 2020.4), (0, 3e-12), (-0.3, 0.3), (1.2e6, 1.2004e6)])
def test_tick_labels_are_distinct_at_any_scale(limits):
    labels = [text for _, text in Chart("x", "y", limits, limits, []).y_ticks]
    assert len(set(labels)) == len(labels) > 1 and max(map(len, labels)) < 8


def test_unsupported_model_or_labels_are_rejected(tmp_path):
    x, y, path = np.zeros((4, 3)), np.zeros(4), tmp_path / "report.html"
    with pytest.raises(UserError, match="is a ConvRegressor, which has no capsules"):
        kc.report.write_report(ConvRegressor((3,)), x, y, path)
    with pytest.raises(UserError, match=r"has the named inputs \['a', 'b'\]"):
        kc.report.write_report(kc.CapsRegressor({"a": (3,), "b": (3,)}), {"a": x, "b": x}, y, path)
    with pytest.raises(UserError, match="do not fit num_outputs=2"):
        kc.report.write_report(kc.CapsRegressor((3,), 2), x, y, path)
    assert not path.exists()
