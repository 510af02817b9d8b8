"""Layout detection for directories, archives and label tables. Ambiguous layouts raise a descriptive error."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sample_data import PET_NAMES, RNG, X, Y, assert_contains_glyphs, create_table, load_as_csv
from synthetic_data import save_class_directories

import keras_capsnet as kc

pytestmark = pytest.mark.usefixtures("empty_working_directory")


FILE_STEMS = [f"{index:03}" for index in range(40)]


@pytest.mark.parametrize(
    "columns",
    [
        {"case": FILE_STEMS, "age": RNG.integers(20, 80, 40), "target": PET_NAMES[Y]},
        {"code": FILE_STEMS, "finding": PET_NAMES[Y]},
        {"image": FILE_STEMS, "cat": 1 - Y, "dog": Y},
        {
            "image": [f"images/{name}.png" for name in FILE_STEMS],
            "mask": [f"masks/{name}.png" for name in FILE_STEMS],
            "y": Y,
        },
    ],
    ids=lambda columns: ",".join(columns),
)
def test_column_of_file_names_supplies_the_inputs(columns, tmp_path):
    for directory, images in (("images", X), ("masks", X // 200)):
        for path in list(save_class_directories(tmp_path / "set", images, Y * 0, [directory]).glob(f"{directory}/*")):
            path.rename(path.with_stem(path.stem.zfill(3)))
    pd.DataFrame(columns).to_csv("set/labels.csv", index=False)
    assert_contains_glyphs(kc.data.load("set/labels.csv"))
    assert_contains_glyphs(kc.data.load("set"))


def test_file_column_resolves_ambiguity_between_files_and_features(tmp_path):
    save_class_directories(tmp_path, X, Y * 0, ["scans"])
    table = create_table(scan=range(40)).assign(label=Y)
    with pytest.raises(
        ValueError, match=r"files that the column 'scan' names, or the numbers in size, mass.*file_column"
    ):
        load_as_csv(table)
    assert_contains_glyphs(load_as_csv(table, file_column="scan"))
    assert load_as_csv(table, file_column="", ignore_columns=["scan"]).input_shape == (2,)


@pytest.mark.parametrize("names", [("TrainImages", "TestImages"), ("a_train/a_train", "a_test/a_test")])
def test_split_directories_are_detected_under_nonstandard_names(names, tmp_path):
    for name, rows in zip(names, (slice(30), slice(30, 40)), strict=True):
        save_class_directories(tmp_path / "set" / name, X[rows], Y[rows], PET_NAMES)
    assert_contains_glyphs(data := kc.data.load("set"))
    assert data.sizes["test"] == 10 and kc.data.load("set", layout="classes").class_names != ("cat", "dog")


def test_splits_nested_in_classes_and_unlabeled_test_split_are_detected(tmp_path):
    save_class_directories(
        tmp_path / "set",
        X,
        Y + 2 * (np.arange(40) >= 30),
        [f"{pet}/{split}" for split in ("train", "test") for pet in PET_NAMES],
    )
    assert_contains_glyphs(data := kc.data.load("set"))
    assert data.sizes["test"] == 10
    save_class_directories(tmp_path / "other" / "train", X, Y, PET_NAMES)
    save_class_directories(tmp_path / "other" / "test", X, Y * 0, ["unknown"])
    assert_contains_glyphs(kc.data.load("other"))


def test_ambiguous_directory_layout_is_rejected(tmp_path):
    save_class_directories(
        tmp_path / "set", X, np.arange(40) % 4, ["train/steam", "train/diesel", "car/van", "car/taxi"]
    )
    with pytest.raises(ValueError, match=r"train could be a split, or a class like car.*layout="):
        kc.data.load("set")
    assert kc.data.load("set", layout="classes").class_names == ("car", "train")
    save_class_directories(tmp_path / "parts", X, np.arange(40) // 20, ["part_1", "part_2"])
    pd.DataFrame({"file": [f"{row}.png" for row in range(40)], "label": PET_NAMES[Y]}).to_csv(
        "parts/list.csv", header=False, index=False
    )
    with pytest.raises(ValueError, match=r"names of its subdirectories, or those in list\.csv"):
        kc.data.load("parts")
    assert_contains_glyphs(kc.data.load("parts/list.csv"))


def test_masks_are_skipped_and_segmentation_dataset_is_rejected(tmp_path):
    save_class_directories(tmp_path / "set", X, Y, PET_NAMES)
    save_class_directories(tmp_path / "set", X // 200, Y, ["cat/Masks", "dog/lung masks"])
    shutil.copy(
        next(Path("set/cat/Masks").iterdir()),
        next(Path("set/cat").glob("*.png")).with_suffix("").as_posix() + "_mask.png",
    )
    assert_contains_glyphs(kc.data.load("set"))
    assert sum(kc.data.load("set", keep_masks=True).sizes.values()) == 81
    with pytest.raises(ValueError, match="images and their masks"):
        kc.data.load(save_class_directories(tmp_path / "other", X, Y, ["images", "masks"]))
    assert_contains_glyphs(kc.data.load(save_class_directories(tmp_path / "faces", X, Y, ["mask", "no_mask"])))


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_loads_like_the_extracted_directory(archive_format, tmp_path):
    save_class_directories(tmp_path / "set", X, Y, PET_NAMES)
    path = shutil.make_archive("download", archive_format, base_dir="set")
    assert_contains_glyphs(data := kc.data.load(path))
    assert data.fingerprint == kc.data.load("set").fingerprint


def test_archive_with_path_traversal_is_rejected():
    with tarfile.open("download.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../escaped.png"))
    with pytest.raises(ValueError, match=r"download\.tar cannot be extracted"):
        kc.data.load("download.tar")
