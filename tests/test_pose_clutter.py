"""A pose model locates each class beside other objects, and older models keep their routing."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_capsnet as kc
from keras_capsnet import presets
from keras_capsnet.data import faces

FACES_MODEL = Path(__file__).parent.parent / "saved_models" / "faces"
STORED_MODEL = Path(__file__).parent / "stored" / "format_4_pose" / "model.keras"


@pytest.fixture(scope="module")
def shipped_model():
    return kc.load_model(FACES_MODEL / "model.keras")


def generate_by_class(count):
    x, y = faces.generate(3 * count, seed=9)
    return [x[y == label] for label in range(3)]


def test_shipped_model_locates_every_class_in_one_frame(shipped_model):
    objects, wide_model = generate_by_class(50), shipped_model.with_canvas(32, 96)
    scores, poses = wide_model.compute([wide_model.output["scores"], wide_model.output["poses"]], np.dstack(objects))
    assert scores.min() > 0.7
    for label, images in enumerate(objects):
        expected = shipped_model.compute(shipped_model.output["poses"], images)[:, label]
        np.testing.assert_allclose(poses[:, label, 0], expected[:, 0], atol=5)
        np.testing.assert_allclose(poses[:, label, 1:3], expected[:, 1:3] + [32 * label, 0], atol=1)


def test_one_of_two_identical_objects_is_selected(shipped_model):
    images = generate_by_class(8)[0]
    frames = np.pad(np.dstack([images, images]), [(0, 0), (0, 0), (32, 32), (0, 0)])
    scores, poses = (model := shipped_model.with_canvas(32, 128)).compute(
        [model.output["scores"], model.output["poses"]], frames
    )
    assert scores[:, 0].min() > 0.7 and scores[:, 1:].max() < 0.3
    np.testing.assert_allclose(poses[:, 0, 1] % 32, shipped_model.pose(images)["x"], atol=1)


def test_shipped_saved_model_scores_each_object_of_an_image_file(tmp_path):
    (face, house, _), paths = generate_by_class(8), [tmp_path / f"{index}.png" for index in range(8)]
    for frame, path in zip(np.dstack([face, house]), paths, strict=True):
        Image.fromarray(frame[..., 0]).save(path)
    signature = tf.saved_model.load(FACES_MODEL / "4").signatures["predict_bytes"]
    outputs = signature(image_bytes=tf.constant([path.read_bytes() for path in paths]))
    scores, class_indices = outputs["scores"].numpy(), outputs["class_id"].numpy()
    assert scores[:, :2].min() > 0.7 and scores[:, 2].max() < 0.5
    np.testing.assert_allclose(outputs["x"], 16 + 32 * class_indices, atol=6)


@pytest.mark.parametrize(("short_side", "long_side"), [(32, 200), (64, 65), (128, 400), (256, 400)])
def test_longer_side_does_not_reduce_the_resolution(short_side, long_side):
    create_architecture = presets.get("pose").create_architecture
    expected = create_architecture((short_side, short_side, 3), 5).stem
    for grid in ((short_side, long_side), (long_side, short_side)):
        assert create_architecture((*grid, 3), 5).stem == expected


def test_stored_weights_keep_place_routing(tmp_path):
    stored, x = kc.load_model(STORED_MODEL), faces.generate(8)[0]
    stored.save_weights(path := tmp_path / "model.weights.h5")
    template = kc.CapsNet((32, 32, 1), 3, preset="pose", architecture=stored.architecture.get_config())
    assert (stored.get_config()["routing"], template.get_config()["routing"]) == ("place", "peak")
    with pytest.raises(kc.UserError, match="like=model"):
        template.load_weights(path)
    restored = kc.load_model(path, like=template)
    np.testing.assert_array_equal(restored.encode(x), stored.encode(x))
    assert restored.calibration is not None
