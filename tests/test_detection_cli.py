"""The metrics of detections, their drawing, and the commands on annotated frames."""

import io
import json
import shutil
import tracemalloc
from pathlib import Path

import keras_tuner
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

import keras_capsnet as kc
from keras_capsnet.comparison.results import FoldResult
from keras_capsnet.recipe import Recipe
from keras_capsnet.tasks.detection import batches, drawing, objects
from keras_capsnet.tasks.detection.detector import Detector
from keras_capsnet.tasks.detection.evaluation import matching
from keras_capsnet.tasks.detection.evaluation.results import DetectionResults
from keras_capsnet.tasks.detection.target import DetectionTarget
from keras_capsnet.train import runs
from keras_capsnet.tuning import search
from keras_capsnet.tuning.plan import SearchPlan

TARGET = DetectionTarget(("arrow", "rod", "disk", "absent")).with_geometry(
    [40] * 4, [(-0.5, -0.25, 0.5, 0.25)] * 4, [360, 180, 0, 360]
)
ARCHITECTURE = {"stem": [[2, 3, 2]] * 3, "primary_types": 2}
HEADER = "path,label,score,x,y,angle,length,completeness,error\n"
NAMES = ["<script>", "disk"]
# Rows of class_id, x, y, angle, length, and then width and angle_period, or score and completeness.
LABELS = [
    [(0, 50, 50, 175, 40, 0, 360), (0, 150, 50, 0, 40, 0, 360), (1, 50, 150, 80, 40, 0, 360)],
    [(0, 50, 50, 10, 40, 0, 360), (2, 150, 150, 30, 20, 0, 360), (0, 150, 50, 0, 40, 0, 0)],
    [],
]
DETECTIONS = [
    [(0, 53, 54, -175, 44, 0.9, 1), (0, 50, 50, 175, 40, 0.8, 1), (1, 50, 151, -85, 40, 0.5, 1)],
    [(0, 50, 52, 170, 38, 0.7, 1), (2, 150, 153, 0, 25, 0.6, 1), (0, 150, 54, 77, 48, 0.3, 1)],
    [(0, 50, 50, 0, 40, 0.4, 1), (3, 9, 9, 0, 40, 0.2, 1)],
]


def create_results(labels, detections):
    labels, detections = (
        objects.stack_objects([np.reshape(rows, (-1, 7)) for rows in each]) for each in (labels, detections)
    )
    return DetectionResults(TARGET, labels, {"objects": detections})


def test_metrics_have_exact_values():
    summary = create_results(LABELS, DETECTIONS).summarize(np.arange(3))
    arrow_precision = (1 + 2 / 3 + 3 / 5) / 4
    expected = {
        "average_precision": (arrow_precision + 1 + 1) / 3,
        "precision": 5 / 8,
        "recall": 5 / 6,
        "angle_error": 15,  # of 10 across ±180°, 15 modulo 180° and 160
        "position_error": 3,
        "length_error": 0.1,
        "flipped_fraction": 1 / 2,
        "objects": 6,
        "detections": 8,
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert [each["average_precision"] for each in summary["classes"].values()] == pytest.approx(
        [arrow_precision, 1, 1, None]
    )
    assert [each["angle_error"] for each in summary["classes"].values()] == [85, 15, None, None]
    assert summary["recall_interval"] == pytest.approx([2 / 3, 1])
    assert create_results(LABELS, DETECTIONS).summarize(np.zeros(3))["recall_interval"] is None


def test_table_has_a_row_for_each_detection_and_missed_object():
    table = create_results(LABELS, DETECTIONS).build_table(
        np.array(list("abc")), np.array(list("ggh")), fold=np.arange(3)
    )
    assert "".join(table["example"]) == "aaaabbbcc" and table["fold"].tolist() == [0, 0, 0, 0, 1, 1, 1, 2, 2]
    assert table["outcome"][:4].tolist() == ["matched", "false_positive", "matched", "missed"]
    assert table.loc[3, ["label", "true_x"]].tolist() == ["arrow", 150] and np.isnan(table["score"][3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "detections", "expected"),
    [(LABELS, [[]] * 3, [0, None, 0]), ([[]] * 3, DETECTIONS, [None, 0, None]), ([[]] * 3, [[]] * 3, [None] * 3)],
)
def test_undefined_metrics_are_null(labels, detections, expected):
    summary = (results := create_results(labels, detections)).summarize(np.arange(3))
    assert [summary[name] for name in ("average_precision", "precision", "recall", "angle_error")] == [*expected, None]
    assert json.dumps(summary, allow_nan=False) and "none" in results.format_summary(summary, "3 examples")
    assert results.compare(results, np.arange(3), np.array([0, 0, 1]), True).p == 1


def test_equal_scores_give_a_result_that_is_independent_of_order():
    labels, detections = [[LABELS[0][0]], []], [[DETECTIONS[0][0]]] * 2
    for order in (slice(None), slice(None, None, -1)):
        assert create_results(labels[order], detections).compute_metrics()["average_precision"] == 0.5


def test_crowded_frame_is_matched_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(matching, "_MAX_PAIRS", 2**16)
    labels = [(0, 30 * (index % 50), 30 * (index // 50), 0, 40, 0, 360) for index in range(2000)]
    results = create_results([labels], [[(*row[:5], score, 1) for score in (0.9, 0.5) for row in labels]])
    tracemalloc.start()
    metrics, (_, peak_bytes) = results.compute_metrics(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (metrics["average_precision"], metrics["precision"]) == (1, 0.5) and peak_bytes < 8e6


@pytest.mark.parametrize("is_cross_validation", [True, False])
def test_paired_test_finds_a_difference_only_between_different_models(is_cross_validation):
    labels, run_indices = [[LABELS[0][0]]] * 120, np.arange(120) // 40
    groups = np.arange(120) if is_cross_validation else np.arange(120) % 40
    full, first_half, second_half = (
        create_results(labels, [[DETECTIONS[0][0]] * (index % 2 in kept) for index in range(120)])
        for kept in ((0, 1), (0,), (1,))
    )
    difference = full.compare(first_half, groups, run_indices, is_cross_validation)
    assert difference.is_significant and 0.25 < difference.low < difference.value == 0.5
    assert first_half.compare(second_half, groups, run_indices, is_cross_validation).p == 1


def test_drawing_follows_the_pose_and_tints_the_missing_parts():
    missing_parts = np.zeros((1, 16, 16))
    missing_parts[0, :8, 8:] = 1  # the top right quarter at angle 0, which is the top left one at 90°
    detection = {
        "class_id": [0],
        "x": [100],
        "y": [100],
        "angle": [90],
        "length": [120],
        "missing_parts": missing_parts,
    }
    pixels = np.asarray(drawing.draw_objects(Image.new("RGB", (200, 200)), detection, TARGET)).astype(int)
    assert (pixels[[70, 70, 130, 130], [85, 115, 85, 115], 0] > 100).tolist() == [True, False, False, False]
    rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 2] > 50)
    assert [rows.min(), rows.max() + 1, columns.min()] == pytest.approx([40, 100, 70], abs=2)
    widths = pixels[..., 1].sum(axis=1)
    assert widths[44] > 2 * widths[155] > 0 and not widths[163:].any()  # the arrowhead is at the top
    assert np.average(np.arange(200) + 0.5, weights=pixels[130, :, 1]) == pytest.approx(100, abs=0.3)


@pytest.fixture(scope="module", autouse=True)
def short_epochs():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(batches, "_MIN_EPOCH_PATCHES", 8)
        yield


@pytest.fixture(scope="module")
def frames_directory(tmp_path_factory):
    """Frames of two sizes, with an object of each class at a fixed position."""
    directory, rng, rows = tmp_path_factory.mktemp("frames"), np.random.default_rng(0), []
    for index in range(12):
        image = Image.fromarray(rng.integers(0, 60, (64, 64 + 16 * (index % 2)), "uint8"))
        ImageDraw.Draw(image).line((10, 20, 34, 20), 255, 6)
        image.save(directory / f"{index}.png")
        rows += [(f"{index}.png", NAMES[0], 22, 20, 0, 24), (f"{index}.png", NAMES[1], 44, 46, None, 20)]
    pd.DataFrame(rows, columns=["file", "label", "x", "y", "angle", "length"]).to_csv(
        directory / "objects.csv", index=False
    )
    return directory


@pytest.fixture(scope="module")
def recipe(frames_directory):
    return Recipe(data=str(frames_directory), architecture=ARCHITECTURE, epochs=1)


@pytest.fixture(scope="module")
def run_directory(recipe, tmp_path_factory):
    """The result of a search, which is a run directory too."""
    plan = SearchPlan({"routing_iterations": [1, 2]}, seeds=1)
    return search.run_search(recipe, plan, tmp_path_factory.mktemp("run"))[0]


@pytest.fixture(scope="module")
def loaded_model(run_directory):
    return runs.load_task_model(run_directory)


@pytest.fixture
def fixed_detections(monkeypatch, loaded_model):
    """Give the commands a loaded model that finds both objects, except in a black frame."""

    def detect_rows(self, frame):
        rows = np.float32([(0, 22, 23, 4, 24, 0.9, 0.75), (1, 44, 45, 0, 20, 0.5, 1)])[: 2 * bool(frame.any())]
        return rows, np.zeros((len(rows), 16, 16))

    monkeypatch.setattr(Detector, "detect_rows", detect_rows)
    monkeypatch.setattr(runs, "load_task_model", lambda path: loaded_model)


@pytest.mark.slow
def test_search_trains_once_for_all_routing_iterations(run_directory, run_cli, recipe):
    first, second = sorted(run_directory.glob("trials/*/seed=0"))
    assert runs.read_final_metrics(second)["weights_from"] == first.relative_to(run_directory).as_posix()
    assert Recipe.read(second / "recipe.toml").routing_iterations == 2
    assert {"test_average_precision", "test_angle_error"} < runs.read_final_metrics(run_directory).keys()
    Path("recipe.toml").write_text(recipe.as_toml())
    arguments = "--recipe", "recipe.toml", "--search", "routing_iterations=1,2", "--seeds", 1, "--out", run_directory
    status, stdout, _ = run_cli("tune", *arguments)  # which matches the finished search
    assert status == 0 and "Test average precision" in stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune --search preset=compact,deep", "A detector's preset"),
        ("tune --search capsule_dim", "capsule_dim has no effect"),
        ("tune --search balanced=true", "does not apply"),
        ("compare --models compact baseline", "no linear baseline"),
        ("compare --models compact deep", "A detector's preset"),
    ],
)
def test_settings_are_validated_against_the_inferred_task(arguments, message, frames_directory, run_cli):
    command, *options = arguments.split()
    status, _, stderr = run_cli(command, frames_directory, *options)
    assert status == 2 and message in stderr and not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("fixed_detections")
class TestCommands:
    def test_evaluate(self, run_directory, frames_directory, run_cli):
        report = json.loads(run_cli("evaluate", run_directory, frames_directory, "--json", "--predictions", "p.csv")[1])
        assert [report[name] for name in ("split", "average_precision", "angle_error", "position_error")] == [
            "test",
            1,
            4,
            2,
        ]
        assert pd.read_csv("p.csv")["label"].tolist() == NAMES * report["examples"]
        assert run_cli("evaluate", run_directory, frames_directory)[1].startswith("Average precision 1.000 on")

    def test_predict_prints_a_row_for_each_object(self, run_directory, frames_directory, run_cli):
        shutil.copytree(frames_directory, "set")
        Image.new("L", (64, 64)).save("empty.png")
        Path("corrupt.png").touch()
        status, stdout, stderr = run_cli("predict", run_directory, "set")
        rows = "set/0.png,<script>,0.9,22.0,23.0,4.0,24.0,0.75,\nset/0.png,disk,0.5,44.0,45.0,,20.0,1.0,\n"
        assert (status, stderr, stdout.count("\n")) == (0, "", 25) and stdout.startswith(HEADER + rows)
        assert [row["angle"] for row in json.loads(run_cli("predict", run_directory, "set/0.png", "--json")[1])] == [
            4,
            None,
        ]
        assert run_cli("predict", run_directory, "empty.png")[:2] == (0, HEADER)
        assert run_cli("predict", run_directory, "empty.png", "--json")[:2] == (0, "[]\n")
        status, stdout, _ = run_cli("predict", run_directory, "corrupt.png", "empty.png", "set/objects.csv")
        assert status == 2 and pd.read_csv(io.StringIO(stdout))["path"].tolist() == ["corrupt.png", "set/objects.csv"]

    def test_predict_reads_arrays_of_frames(self, run_directory, run_cli):
        np.save("frames.npy", np.full((2, 30, 90), 200, "uint8"))
        np.save("frame.npy", np.full((30, 90, 1), 200, "uint8"))
        table = pd.read_csv(io.StringIO(run_cli("predict", run_directory, "frames.npy", "--out", "out")[1]))
        assert table["path"][::2].tolist() == ["frames.npy[0]", "frames.npy[1]"]
        assert Image.open("out/frames_1.png").size == (90, 30)
        status, _, stderr = run_cli("predict", run_directory, "frame.npy")
        assert status == 2 and "(N, height, width, 1)" in stderr

    def test_predict_out_replaces_no_input_or_user_file(self, run_directory, frames_directory, run_cli):
        shutil.copy(frames_directory / "1.png", "0.png")
        assert run_cli("predict", run_directory, frames_directory / "0.png", "0.png", "--out", "out")[0] == 0
        assert [Image.open(f"out/{stem}.png").size for stem in ("0", "0-2")] == [(64, 64), (80, 64)]
        contents = [Path(name).read_bytes() for name in ("0.png", "out/0.png")]
        assert run_cli("predict", run_directory, "0.png", "out/0.png", "--out", "out")[0] == 0
        status, _, stderr = run_cli("predict", run_directory, frames_directory / "0.png", "--out", ".")
        assert status == 2 and "not replaced" in stderr
        assert contents == [Path(name).read_bytes() for name in ("0.png", "out/0.png")]
        assert "into the input" in run_cli("predict", run_directory, "out", "--out", "out/drawn")[2]

    def test_report_escapes_class_names(self, run_directory, run_cli):
        assert run_cli("explain", run_directory, "--out", "report.html")[0] == 0
        html = Path("report.html").read_text(encoding="utf-8")
        assert "&lt;script&gt;</b>, 75.0% complete" in html and "<script>" not in html
        assert "Average precision by epoch" in html and "Precision against recall" in html

    def test_report_on_arrays_without_detections(self, loaded_model, tmp_path):
        x, y = [np.zeros((40, 50, 1)), np.zeros((30, 30, 1))], [[(0, 9, 9, 0, 20)], []]
        html = kc.report.write_report(loaded_model, x, y, tmp_path / "report.html").read_text(encoding="utf-8")
        assert "0 matched, 1 missed" in html and "No detection matches an object" in html


def test_predict_out_requires_a_detector(run_cli):
    kc.CapsNet((4,), 2).save("model.keras")
    status, _, stderr = run_cli("predict", "model.keras", "rows.csv", "--out", "out")
    assert status == 2 and "does not apply to a CapsNet" in stderr


@pytest.mark.slow
def test_compare_tests_the_capsule_model_against_its_twin(recipe, tmp_path, monkeypatch):
    def train_and_predict(model, recipe, data, groups, run_directory):
        """Find the first object of each frame, or for capsules both, with a different padding in each fold."""
        rows = np.float32([(0, 22, 20, 0, 24, 0.9, 1), (1, 44, 46, 0, 20, 0.5, 1)])[: 1 + (recipe.head == "capsules")]
        return FoldResult(
            {"objects": objects.stack_objects([rows] * len(data.examples["test"]), 2 + recipe.seed)}, 1, 1
        )

    monkeypatch.setattr("keras_capsnet.comparison.run._train_and_predict", train_and_predict)
    comparison = kc.compare(recipe, folds=3, out=tmp_path)
    assert comparison.table.set_index("model")["average_precision"].to_dict() == {"compact": 1, "cnn": 0.5}
    assert "significantly better than the CNN: +0.500 in average precision" in comparison.verdict
    assert len(comparison.predictions) == 2 * 24 and (tmp_path / "precision_recall.png").exists()


@pytest.mark.slow
def test_hypermodel_builds_a_detector():
    hypermodel = kc.tuning.CapsNetHyperModel(
        (None, None, 1), TARGET, routing_iterations=[2, 4], architecture=ARCHITECTURE
    )
    model = hypermodel.build(keras_tuner.HyperParameters())
    assert isinstance(model, kc.CapsDetector) and model.get_config()["routing_iterations"] == 2
    with pytest.raises(kc.UserError, match="routing has no effect"):
        kc.tuning.CapsNetHyperModel((None, None, 1), TARGET, routing=True)
