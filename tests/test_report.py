"""The HTML report, rendered in Chromium with a mobile viewport."""

import re
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from synthetic_data import generate_glyphs

import keras_capsnet as kc
from keras_capsnet.data import Examples
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.evaluation.held_out import EvaluationSet
from keras_capsnet.explain import adapter, occlusion
from keras_capsnet.report.charts import Chart, Series
from keras_capsnet.report.previews import create_preview
from keras_capsnet.report.scored_inputs import ScoredInputs
from keras_capsnet.schema import InputSchema
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.classification.evaluation.metrics import LabeledPredictions
from keras_capsnet.tasks.classification.evaluation.report.calibration import build_reliability_context

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WIDTH, HEIGHT = 360, 640
POSE_MODEL = Path(__file__).parent.parent / "saved_models" / "faces" / "model.keras"
MIN_FONT_SIZE_SCRIPT = """Math.min(...[...document.querySelectorAll("body *")]
    .filter((e) => e.checkVisibility() && e.firstChild?.nodeValue?.trim())
    .map((e) => [parseFloat(getComputedStyle(e).fontSize), e.getScreenCTM?.() ?? {a: 1, b: 0}])
    .map(([size, scale]) => size * Math.hypot(scale.a, scale.b)))"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that opens report.html, and asserts the invariants of every report."""
    page, errors, requests = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}), [], []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(script_count=2):
        page.goto((tmp_path / "report.html").as_uri())
        assert (
            page.evaluate("document.documentElement.scrollWidth") <= WIDTH and page.evaluate(MIN_FONT_SIZE_SCRIPT) >= 11
        )
        assert page.locator("script").count() == script_count
        assert not re.search(r"\b(nan|inf|None)\b", page.inner_text("body"))
        assert page.locator("h3:not(:has(+ p))").count() == 0  # each figure has a description
        labels = page.eval_on_selector_all("img, [role=img]", "all => all.map((e) => e.alt ?? e.ariaLabel)")
        assert labels and all(len(label.split()) > 3 for label in labels)
        assert not set(labels) & set(page.locator("h2, h3").all_inner_texts())
        return page

    yield open_page
    assert not errors and {url for url in requests if not url.startswith("data:")} == {page.url}
    page.close()


def test_image_report_escapes_class_names_and_responds_to_controls(trained_model, run_cli, open_report):
    x, y = generate_glyphs(30, 3, (16, 16, 3), seed=1)
    trained_model.save("model.keras")
    np.savez("<i>.npz", x=x, y=np.array(trained_model.class_names)[y])
    assert run_cli("explain", "model.keras", "<i>.npz", "--out", "report.html")[:2] == (0, "report.html\n")
    page = open_report()
    assert {text.strip() for text in page.locator("#examples button").all_inner_texts()} == set(
        trained_model.class_names
    )
    assert "<i>.npz" in page.inner_text("header") and "30 of 30" in page.inner_text("#metrics")
    assert "no mistakes" in page.inner_text("#errors") and "not calibrated" in page.inner_text("#calibration")

    def read_pixels():
        return np.reshape(
            page.evaluate("[...reconstruction.getContext('2d').getImageData(0, 0, 16, 16).data]"), (16, 16, 4)
        )

    initial_pixels, last_slider = read_pixels(), page.locator("#sliders input").last
    assert np.abs(trained_model.reconstruct(x) - initial_pixels[..., :3]).max(axis=(1, 2, 3)).min() < 3
    last_slider.fill("0.5")
    last_slider.evaluate("(slider) => slider.scrollIntoView({block: 'center'})")
    canvas_box = page.locator("#reconstruction").bounding_box()
    assert (
        np.abs(read_pixels() - initial_pixels).max() > 3
        and 0 <= canvas_box["y"] < last_slider.bounding_box()["y"] - canvas_box["height"]
    )
    original_box = page.locator("#original img:visible").bounding_box()
    assert original_box["y"] == canvas_box["y"] and original_box["x"] + original_box["width"] <= canvas_box["x"]
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(50)
    assert np.array_equal(read_pixels(), initial_pixels) == (last_slider.input_value() == "0")
    page.click("#reset")
    assert np.array_equal(read_pixels(), initial_pixels)
    page.locator("#examples button").nth(1).click()
    assert not np.array_equal(read_pixels(), initial_pixels)

    assert (
        "After the first iteration" in page.inner_text("#routing") and page.locator("#routing tr:visible").count() == 4
    )
    page.focus("#next")
    for _ in range(4):
        page.keyboard.press("Enter")
    assert page.inner_text("#iteration") == "Iteration 3 of 3" and page.evaluate("document.activeElement.id") == "next"
    class_name = page.locator("#examples button").nth(1).inner_text().strip()
    assert f"the prediction is {class_name}" in page.inner_text("#routing")

    light_background = page.evaluate(background_script := "getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert (light_background, page.evaluate(background_script)) == ("rgb(255, 255, 255)", "rgb(20, 24, 28)")


def test_signal_report_fits_many_long_class_names_and_omits_the_decoder(open_report, tmp_path):
    names = [f"{'Донаудампфшифф' * 5}{index}" for index in range(33)]
    model = kc.CapsNet(
        (900, 2),
        33,
        class_names=names,
        reconstruction_weight=0,
        value_range=(0, 1),
        architecture={"stem": [(4, 3, 8)], "primary_types": 2},
    )
    x = np.random.default_rng(0).random((40, 900, 2))
    x[:, 451] = 1.7
    kc.report.write_report(model, x, np.arange(40) % 33, tmp_path / "report.html", {"loss": [3, 2], "val_loss": [4, 3]})
    page = open_report()
    assert page.locator(".matrix th[scope=row]").count() == 30 and "other 3 classes" in page.inner_text("#metrics")
    chart = page.locator("#errors .chart").first
    assert chart.locator(".line1").evaluate("(line) => line.getBBox().y") == pytest.approx(8)  # the peak is at the top
    assert {"Step", "Value", "1.5"} <= set(chart.locator("text").all_text_contents())
    assert not page.locator("#decoder").count()
    page.locator("#examples button").last.click()
    true_class = page.locator("#examples button").last.inner_text().split(",")[0].strip()
    rows = page.locator("#routing th[scope=row]:visible").all_inner_texts()
    assert len(rows) == 10 and "10 of the 33 classes" in page.inner_text("#routing")
    assert "predicted" in rows[0] and "runner-up" in rows[1] and rows[-1].split() == [true_class, "true", "class"]
    assert f"{true_class} (true class) has rank" in page.inner_text("#routing")
    for table in ("#routing", "#metrics"):
        widths = [bar.bounding_box()["width"] for bar in page.locator(f"{table} .bar:visible").all()]
        assert np.ptp(widths) < 1


def test_calibrated_multi_label_table_report_names_the_anomalous_column(open_report, tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 3)) * (1, 100, 0.01)
    schema = InputSchema("table", (3,), columns=("<b>", "体重", "c"), means=(0, 0, 0), stds=(1, 100, 0.01))
    model = kc.CapsNet(schema, 2, multi_label=True, routing="attention")
    model.calibrate(x, y := (x[:, :2] > 0).astype("float32"))
    x[0, 2] = 0.09
    kc.report.write_report(model, x, y, tmp_path / "report.html")
    page = open_report()
    assert page.locator("#calibration th[scope=row]").first.inner_text() == "c" and "体重" in page.inner_text(
        "#calibration"
    )
    initial_path = page.get_attribute("#reconstruction .line", "d")
    page.locator("#sliders input").first.fill("0.5")
    assert (
        page.get_attribute("#reconstruction .line", "d") != initial_path
        and page.inner_text("#iteration") == "Iteration 1 of 1"
    )


@pytest.mark.slow
def test_rotation_slider_changes_the_angle_and_preserves_the_length(open_report, tmp_path, monkeypatch):
    monkeypatch.setattr(kc.explain, "faithfulness", lambda *_: (0.1, 0.2))
    model = keras.models.load_model(POSE_MODEL)
    kc.report.write_report(model, *kc.data.faces.generate(2, seed=9), tmp_path / "report.html")
    page, poses = open_report(), []
    for degrees in ("0", "90"):
        page.fill("#rotation", degrees)
        poses.append(
            re.search(
                r"angle of (\S+)° ± [\d.]+°\.\s+Length (\S+)", page.inner_text(".rotation-frame:visible")
            ).groups()
        )
    assert (int(poses[1][0]) - int(poses[0][0]), poses[1][1]) == (90, poses[0][1])
    assert "omitted, because" in page.inner_text("#explanations")
    assert page.inner_text("#calibration").count("Nothing stands out") == 2 and not page.locator(".anomaly-map").count()
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(50)
    assert page.get_attribute(".rotation-frame:visible", "data-rotation") == page.input_value("#rotation")


@pytest.mark.parametrize("input_shape", [(8, 8, 1), (5,)], ids=["image", "table"])
def test_custom_model_report_runs_its_decoder(open_report, tmp_path, input_shape):
    inputs = keras.Input(input_shape)
    features = keras.layers.Dense(16)(keras.layers.Flatten()(inputs))
    capsules = kc.layers.RoutedCapsules(3, 4)(keras.layers.Reshape((4, 4))(features))
    decoder = kc.layers.ReconstructionDecoder((np.prod(input_shape),), (8,))
    model = keras.Model(inputs, [kc.layers.CapsuleLength()(capsules), decoder(kc.layers.CapsuleMask()(capsules))])
    model.class_names = ["ant", "bee", "cat"]
    x = np.random.default_rng(0).random((9, *input_shape))
    kc.report.write_report(model, x, np.arange(9) % 3, tmp_path / "report.html")
    page = open_report()
    assert "It has dynamic routing" in page.inner_text("header") and "bee" in page.inner_text("#metrics")
    assert page.locator("#sliders input").count() == 4 and "model.calibrate" not in page.inner_text("#calibration")


@pytest.mark.slow
def test_worst_mistake_and_least_familiar_example_are_the_worst_of_more_than_2000(run_cli, open_report):
    x = np.random.default_rng(0).normal(size=(6000, 3)).astype("float32")
    model = kc.CapsNet(InputSchema("table", (3,), means=(0, 0, 0), stds=(1, 1, 1)), 2)
    model.compile()
    model.fit(x[:600], (x[:600, 0] > 0).astype(int), epochs=2, verbose=0)
    model.calibrate(x[600:900], (x[600:900, 0] > 0).astype(int))
    model.save("model.keras")
    x = x[900:]
    x[4321, 2], y = 40, (x[:, 1] > 0).astype(int)
    np.savez("data.npz", x=x, y=y)
    assert run_cli("explain", "model.keras", "data.npz", "--out", "report.html")[0] == 0
    page, scores = open_report(), model.predict(x, batch_size=1024, verbose=0)
    margins = scores[np.arange(len(y)), 1 - y] - scores[np.arange(len(y)), y]
    names = page.locator("#errors figcaption code").all_inner_texts()
    assert [int(re.search(r"\[(\d+)]", name)[1]) for name in names] == np.argsort(-margins)[:6].tolist()
    assert page.locator("#calibration code").first.inner_text().endswith("[4321]")
    assert "all 5,100 examples" in page.inner_text("#errors")


def test_selected_dark_images_are_read_on_the_scale_of_the_whole_array():
    x = np.concatenate([np.ones((1, 8, 8, 1), "uint8"), np.full((3, 8, 8, 1), 255, "uint8")])
    evaluation_set = EvaluationSet(Examples(x, np.zeros(4), (8, 8, 1)), "test", np.arange(4), np.arange(4))
    inputs = ScoredInputs.from_evaluation_set(kc.CapsNet((8, 8, 1), 2, value_range=(0, 1)), evaluation_set)
    assert inputs.read(np.array([0])).max() == pytest.approx(1 / 255)


def test_wide_image_file_is_read_as_the_window_that_was_scored(tmp_path):
    model, pixels = keras.models.load_model(POSE_MODEL), np.zeros((32, 96), "uint8")
    pixels[:, :32] = kc.data.faces.generate(1)[0][0, ..., 0]
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    names = np.array([str(tmp_path / "wide.png")], object)
    examples = Examples(EncodedImages(names).fit_to(model.reads), np.zeros(1), model.reads.shape)
    inputs = ScoredInputs.from_evaluation_set(model, EvaluationSet(examples, "test", names, names))
    assert inputs.read(np.array([0])).sum() == pixels.sum() and inputs.get_name(0) == f"{tmp_path.name}/wide.png"


def test_reliability_chart_of_a_perfect_model_has_one_marker_inside_its_axes():
    y = np.eye(2, dtype=bool)[np.arange(500) % 2]
    chart = build_reliability_context(LabeledPredictions(y, y, np.where(y, 0.9999, 0.0001), False))["reliability_chart"]
    assert chart.style == "estimates" and re.fullmatch(r"M\S+ \S+h0", chart.paths[0])
    assert 0.8 < chart.x_limits[0] < 0.9999 < 1 < chart.y_limits[1]


def test_curve_of_one_point_has_a_segment_to_paint():
    assert Chart.from_series("Epoch", "Loss", [Series("", [1], [0.5])], "dots").paths[0].endswith("h0")


CATEGORICAL_SCHEMA = InputSchema(
    "table", (3,), None, ("color", "age", "size"), (0.5, 40, 2), (0.5, 10, 1), categories={"color": ("red", "<b>")}
)


def test_table_previews_show_category_names_and_missing_values():
    row = np.array([1, np.nan, 3], "float32")
    preview = create_preview(CATEGORICAL_SCHEMA, row)
    assert preview.cells == (("color", "<b>"), ("age", "missing")) and preview.chart.series[0].y.tolist() == [0, 0, 1]
    columns = create_preview(CATEGORICAL_SCHEMA, row, np.array([0.2, 1, -0.5])).columns
    assert [column[:2] for column in columns] == [("age", "missing"), ("size", "3"), ("color", "<b>")]


def test_occlusion_replaces_a_category_by_a_missing_value_and_a_missing_number_by_the_mean():
    model_adapter = adapter.adapt_model(kc.CapsNet((3,), 2), None)
    model_adapter.schema = CATEGORICAL_SCHEMA
    model_adapter.compute_scores = lambda x: np.nan_to_num(x, nan=-1).sum(axis=1, keepdims=True)
    assert occlusion._compute_map(model_adapter, np.array([1, np.nan, 3]), 0).tolist() == [2, -41, 1]


def test_model_with_named_inputs_is_rejected(tmp_path):
    model, x = kc.CapsNet({"a": (3,), "b": (2,)}, 2), {"a": np.zeros((4, 3)), "b": np.zeros((4, 2))}
    with pytest.raises(UserError, match=r"has the named inputs \['a', 'b'\]"):
        kc.report.write_report(model, x, np.arange(4) % 2, tmp_path / "report.html")
