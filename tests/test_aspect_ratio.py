"""A pose model reads image files of any aspect ratio without distorting them."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from synthetic_data import save_class_directories

import keras_capsnet as kc
from keras_capsnet.export import inference, signatures
from keras_capsnet.preprocessing import windows
from keras_capsnet.recipe import Recipe
from keras_capsnet.tasks.classification.windows import merge_windows
from keras_capsnet.train import runs

FACES_MODEL = Path(__file__).parent.parent / "saved_models" / "faces"


@given(st.tuples(st.integers(1, 60), st.integers(1, 60)), st.tuples(st.integers(4, 20), st.integers(4, 20)))
def test_windows_cover_the_image_and_include_the_training_window(size, grid):
    image = np.arange(np.prod(size), dtype="float32").reshape(*size, 1)
    pixels = windows.extract_windows(image, size, (*grid, 1), 0).pixels.numpy()
    assert set(image[:-1, :-1].ravel()) <= set(pixels.ravel())  # an odd size difference drops the last row or column
    np.testing.assert_array_equal(pixels[len(pixels) // 2], windows.extract_center_window(image, grid))


@pytest.mark.slow
def test_cli_and_saved_model_report_pose_in_original_image_coordinates(run_cli):
    model, (x, y) = runs.load_task_model(FACES_MODEL), kc.data.faces.generate(24, seed=5)
    faces, paddings = x[y == 0, ..., 0], [((0, 0), (12, 12)), ((0, 0), (0, 64)), ((40, 8), (0, 0))]
    expected = model.pose(faces)
    predict_bytes = signatures.build_signatures(inference.build_inference_model(model))["predict_bytes"]
    for padding, scale in zip(paddings, (1, 1, 2), strict=True):
        paths = [Path(f"{index}.png") for index in range(len(faces))]
        for path, face in zip(paths, faces, strict=True):
            Image.fromarray(np.pad(face, padding).repeat(scale, 0).repeat(scale, 1)).save(path)
        rows = json.loads(run_cli("predict", FACES_MODEL, *paths, "--json")[1])
        served_outputs = predict_bytes({"image_bytes": tf.constant([b"no image", *map(Path.read_bytes, paths)])})
        assert served_outputs["valid"].numpy().tolist() == [False, *[True] * len(paths)]
        for pose in (
            {name: [row[name] for row in rows] for name in expected},
            {name: served_outputs[name][1:] for name in expected},
        ):
            assert np.abs(pose["angle"] - expected["angle"]).max() < 2
            for name, (offset, _) in zip("yx", padding, strict=True):
                np.testing.assert_allclose(np.divide(pose[name], scale), expected[name] + offset, atol=1)


def test_multi_label_merge_selects_a_window_per_class():
    fields = {
        "scores": np.float32([[0.9, 0.1], [0.2, 0.8]]),
        "x": np.float32([[1, 2], [3, 4]]),
        "y": np.ones((2, 2), "f"),
    }
    batch = windows.Windows(
        np.zeros((2, 8, 8, 1)), np.float32([[0, 0], [0, 8]]), np.full((2, 2), 2, "f"), np.int32([0, 0])
    )
    merged = merge_windows(fields, batch, 1, per_class=True)
    assert merged["scores"].numpy() == pytest.approx(np.array([[0.9, 0.8]]))
    assert merged["x"].numpy().tolist() == [[2, 24]]


def test_training_letterboxes_images_into_a_different_input_shape(tmp_path):
    images = np.zeros((12, 32, 64), "uint8")
    images[:, 8:24, 48:], images[:, 0, 0] = 255, range(12)
    recipe = Recipe(
        str(save_class_directories(tmp_path, images, np.arange(12) % 2, "ab")), preset="pose", input_shape=[32, 32, 1]
    )
    data = recipe.load_data()
    rows, columns, _ = np.nonzero(data.examples["train"].read(slice(1))[0] > 127)
    assert data.reads.short_side == 16 and np.ptp(rows) == np.ptp(columns) == 7
