"""A command replaces or deletes only its own outputs, and never writes into its input."""

import shutil
from pathlib import Path

import keras
import pytest
from synthetic_data import generate_glyphs, save_class_directories, save_npz

import keras_capsnet as kc
from keras_capsnet.support import outputs
from keras_capsnet.train import runs


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_only_recorded_content_is_replaced_or_removed(tmp_path):
    recorded, modified, unrecorded, link = (tmp_path / name for name in ("recorded", "modified", "unrecorded", "link"))
    for path in (recorded, recorded, modified):
        outputs.write_text(path, "output")
    modified.write_text("edited")
    unrecorded.write_text("output")
    link.symlink_to(recorded)
    for path, cause in ((modified, "was modified"), (unrecorded, "is not an output"), (link, "is not an output")):
        with pytest.raises(kc.UserError, match=cause):
            outputs.write_text(path, "new")
    outputs.remove_directory(tmp_path)
    assert read_tree(tmp_path) == {modified: b"edited", unrecorded: b"output"} and link.is_symlink()


def test_previous_output_stays_replaceable_after_a_crash_before_the_rename(tmp_path, monkeypatch):
    def rename_unless_output(source, target, rename=Path.replace):
        if target == path:
            raise KeyboardInterrupt
        return rename(source, target)

    outputs.write_text(path := tmp_path / "output", "first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", rename_unless_output)
        outputs.write_text(path, "second")
    assert path.read_text() == "first" and outputs.is_replaceable(path)


@pytest.mark.parametrize(
    "arguments",
    [
        "train scans --out scans",
        "train scans --out scans/head/run",
        "train scans --out scans/runs/first",  # `runs` is a class here
        "train scans --out link",
        "train scans --export scans",
        "tune scans --out scans",
        "compare scans --out scans",
        "inspect scans --out scans/preview",
        "evaluate model.keras scans --predictions scans/head/predictions.csv",
    ],
)
def test_output_inside_the_input_is_rejected(arguments, run_cli, tmp_path):
    save_class_directories(tmp_path / "scans", *generate_glyphs(12, 2, (8, 8, 1)), ["head", "runs"])
    Path("link").symlink_to("scans")
    expected = read_tree("scans")
    status, _, stderr = run_cli(*arguments.split())
    assert status == 2 and "into the input scans" in stderr and read_tree("scans") == expected


def test_runs_directory_inside_the_input_is_allowed_if_it_contains_no_data(tmp_path):
    (runs_directory := tmp_path / "runs").mkdir()
    outputs.require_outside_input(runs_directory / "first", tmp_path)
    (runs_directory / "image.png").touch()
    with pytest.raises(kc.UserError, match="into the input"):
        outputs.require_outside_input(runs_directory / "first", tmp_path)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, "inspect data.npz --out .") for name in ("data.txt", "examples.png")),
        *((name, "train data.npz --out .") for name in ("data.txt", "run.json", "checkpoint.npz", "exports.json")),
        *((name, "tune data.npz --out .") for name in ("trials.csv", "summary.txt")),
        *((name, "compare data.npz --out .") for name in ("table.csv", "predictions.csv", "roc.pdf", "folds.json")),
        ("user.csv", "evaluate model.keras data.npz --predictions user.csv"),
    ],
)
def test_existing_user_file_is_rejected_before_any_work(name, arguments, run_cli):
    save_npz("data.npz")
    Path(name).write_text("{}")
    expected = read_tree(".")
    status, _, stderr = run_cli(*arguments.split())
    assert status == 2 and name in stderr and read_tree(".") == expected


def test_export_and_report_preserve_user_files(trained_model, run_cli):
    trained_model.save("model.keras")
    save_npz("data.npz", shape=(16, 16, 3))
    for name in ("model.onnx.json", "report.html"):
        Path(name).write_text("user content")
    expected = read_tree(".")
    assert "model.onnx.json exists" in run_cli("export", "model.keras", ".", "--format", "onnx")[2]
    assert "report.html exists" in run_cli("explain", "model.keras", "data.npz", "--out", "report.html")[2]
    assert read_tree(".") == expected


@pytest.mark.slow
def test_backbone_run_preserves_files_in_its_head_directory(run_cli):
    keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Conv2D(4, 3, 2)]).save("backbone.keras")
    save_npz("data.npz")
    Path("run/head").mkdir(parents=True)
    shutil.copy("data.npz", "run/head/user.npz")
    assert run_cli("train", "data.npz", "--backbone", "backbone.keras", "--epochs", 1, "--out", "run")[0] == 0
    assert list(Path("run", runs.HEAD_DIRECTORY).iterdir()) == [Path("run/head/user.npz")]
