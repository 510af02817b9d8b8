"""`CapsDetector` through Keras: training on arrays and on a photograph, detecting, saving and exporting."""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from accelerators import simulate_accelerator
from PIL import Image
from synthetic_data import draw_part

import keras_capsnet as kc
from keras_capsnet.tasks.detection import batches, composition, objects, scenes, tiles
from keras_capsnet.tasks.detection.target import DetectionTarget
from keras_capsnet.tasks.detection.templates import Templates

SMALL = {"stem": [(2, 5, 2), (4, 3, 2), (8, 3, 2), (8, 3, 1)], "primary_types": 8}
POSES = [(60.5, 50.0, 30.0), (160.0, 70.5, -120.0), (100.0, 150.0, 175.0)]


def render_frame(poses=POSES, size=(220, 200), part=None):
    """Draw the part with Pillow's own `rotate`, which fixes the conventions independently of the package."""
    frame, part = Image.new("RGB", size, (70, 80, 90)), part or draw_part()
    for x, y, angle in poses:
        layer = Image.new("RGBA", size)
        layer.paste(part, (0, 0))
        center = part.width / 2, part.height / 2
        layer = layer.rotate(angle, Image.Resampling.BICUBIC, center=center, translate=(x - center[0], y - center[1]))
        frame.paste(layer, mask=layer)
    return np.asarray(frame)


def stack_poses(result):
    return np.stack([result[name] for name in ("x", "y", "angle")], axis=1)[
        np.lexsort((result["x"], result["y"] // 20))
    ]


@pytest.fixture(scope="module")
def template_model(tmp_path_factory):
    """A detector that was taught by one photograph. Tests must not modify it."""
    draw_part().save((directory := tmp_path_factory.mktemp("parts")) / "key.png")
    keras.utils.set_random_seed(0)
    data = kc.data.load(directory, task="detection")
    model = kc.CapsDetector(data.input_shape, data.num_classes, architecture=SMALL, max_objects=8)
    model.compile()
    model.fit(data.train, steps_per_epoch=400, batch_size=4, verbose=0)
    return model


@pytest.mark.slow
def test_one_photograph_teaches_its_center_zero_angle_and_length(template_model):
    result, empty = template_model.detect([render_frame(), np.full((5, 7, 3), 80, "uint8")])
    assert template_model.class_names == ("key",) and not len(empty["x"])
    np.testing.assert_allclose(stack_poses(result), POSES, atol=0.3)
    np.testing.assert_allclose(result["length"], draw_part().width, rtol=0.01)


@pytest.mark.slow
def test_missing_end_lowers_the_completeness_and_is_mapped(template_model):
    part = draw_part()
    part.paste((0, 0, 0, 0), (44, 0, *part.size))
    sound, broken = template_model.detect([render_frame(POSES[:1]), render_frame(POSES[:1], part=part)])
    assert broken["completeness"][0] < sound["completeness"][0] - 0.1
    assert broken["missing_parts"][0, :, 12:].sum() > 3 * sound["missing_parts"][0, :, 12:].sum()


@pytest.mark.slow
def test_detect_is_not_limited_to_max_objects_and_tiles_have_no_seams(template_model, monkeypatch):
    poses = [
        (80.0 * column + 48, 80.0 * row + 48, 17.0 * column - 50 * row) for row in range(2) for column in range(11)
    ]
    frame = render_frame(poses, (896, 176))
    assert (template_model.predict(frame[None], verbose=0)[..., objects.CLASS_ID] == 0).sum() == 8
    np.testing.assert_allclose(stack_poses(template_model.detect([frame])[0]), poses, atol=0.3)
    monkeypatch.setattr(tiles, "MAX_TILE_PIXELS", 1)
    np.testing.assert_allclose(stack_poses(template_model.detect([frame])[0]), poses, atol=0.3)


@pytest.mark.slow
def test_file_and_weights_restore_the_geometry_and_the_templates(template_model, tmp_path):
    template_model.save(tmp_path / "model.keras")
    template_model.save_weights(tmp_path / "model.weights.h5")
    fresh = kc.CapsDetector((None, None, 3), 1, architecture=SMALL, max_objects=8)
    fresh.compile()
    fresh.optimizer.build(fresh.trainable_variables)
    fresh.load_weights(tmp_path / "model.weights.h5")
    frames = render_frame()[None]
    for model in (keras.models.load_model(tmp_path / "model.keras"), fresh):
        assert model.target == template_model.target
        np.testing.assert_allclose(model(frames)["objects"], template_model(frames)["objects"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["saved_model", "onnx", "litert"])
def test_export_returns_the_objects_of_frames_of_any_size(template_model, format_name, tmp_path):
    path = getattr(kc.export, f"export_{format_name}")(template_model, tmp_path)
    frames = np.stack([render_frame(), render_frame([])]).astype("float32")
    if format_name == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        outputs = dict(
            zip([each.name for each in session.get_outputs()], session.run(None, {"inputs": frames}), strict=True)
        )
    elif format_name == "litert":
        outputs = (
            pytest.importorskip("ai_edge_litert.interpreter")
            .Interpreter(str(path))
            .get_signature_runner()(inputs=frames)
        )
    else:
        loaded = tf.saved_model.load(path)
        outputs = loaded.signatures["serving_default"](inputs=frames)
        Image.fromarray(render_frame(POSES[:1], (101, 93))).save(small := io.BytesIO(), "PNG")
        files = [small.getvalue(), b"not an image", tf.io.encode_png(render_frame()).numpy()]
        served = loaded.signatures["predict_bytes"](image_bytes=tf.constant(files))
        assert served["count"].numpy().tolist() == [1, 0, 3] and served["valid"].numpy().tolist() == [True, False, True]
        assert served["x"][0, 0].numpy() == pytest.approx(POSES[0][0], abs=0.3)
    assert np.asarray(outputs["count"]).tolist() == [3, 0]
    np.testing.assert_allclose(
        stack_poses({name: np.asarray(outputs[name])[0, :3] for name in ("x", "y", "angle")}), POSES, atol=0.3
    )


@pytest.mark.slow
def test_decoding_compiles_once_under_xla(template_model):
    function = tf.function(lambda frames: template_model(frames)["objects"], jit_compile=True)
    for poses in (POSES[:1], []):
        frames = render_frame(poses, (112, 96))[None].astype("float32")
        np.testing.assert_allclose(function(frames), template_model(frames)["objects"], atol=0.02)
    assert function.experimental_get_tracing_count() == 1


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "jit_compile"), [("float32", True), ("mixed_bfloat16", False)])
def test_training_and_validation_run_as_on_an_accelerator(dtype, jit_compile, monkeypatch):
    simulate_accelerator(monkeypatch)
    monkeypatch.setattr(batches, "PATCH_SIZE", 32)
    model, data = (
        kc.CapsDetector((None, None, 3), 1, architecture=SMALL, max_objects=2, dtype=dtype),
        ([render_frame(POSES[:1], (112, 96))], [[[0, *POSES[0], 60]]]),
    )
    model.compile(jit_compile=jit_compile)
    history = model.fit(*data, steps_per_epoch=2, batch_size=1, validation_data=data, verbose=0).history
    assert np.isfinite([history["loss"], history["val_loss"], history["val_average_precision"]]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "period"), [(kc.CapsDetector, 180), (kc.CapsDetector, 0), (kc.ConvDetector, 360)]
)
def test_annotated_arrays_teach_a_heading_an_axis_or_no_angle(model_class, period, monkeypatch):
    monkeypatch.setattr(batches, "PATCH_SIZE", 64)
    frames = [render_frame()[..., 1] / 255, render_frame(POSES[:1], (130, 90))[..., 1] / 255]
    columns = dict(zip(("x", "y", "angle"), np.transpose(POSES), strict=True))
    labels = {**columns, "length": np.full(3, 60), "width": np.full(3, 28), "angle_period": np.full(3, period)}
    labels = [labels, {name: values[:1] for name, values in labels.items()}]
    model = model_class((None, None, 1), 1, architecture=SMALL)
    model.compile()
    history = model.fit(frames, labels, steps_per_epoch=400, validation_data=(frames, labels), verbose=0)
    assert history.history["val_average_precision"] == [1] and "average_precision" not in history.history
    [result] = model.detect(frames[:1])
    found = stack_poses({name: values[:3] for name, values in result.items()})
    np.testing.assert_allclose(found[:, :2], np.array(POSES)[:, :2], atol=4)
    expected_angles = {360: [30, -120, 175], 180: [30, 60, -5], 0: [np.nan] * 3}[period]
    np.testing.assert_allclose(
        (found[:, 2] - expected_angles + 180) % 360, 180 + 0 * np.array(expected_angles), atol=20
    )
    assert np.isnan(found[:, 2]).all() == (period == 0)


def test_composed_scenes_depend_only_on_their_seed_and_have_exact_labels():
    target = Templates([[draw_part()]], 1.0, 3).create_target(["key"])
    first, second = (
        composition.SceneComposer(target, 1, 0, 0).compose_scene(np.random.default_rng(3), 128, 1, 1) for _ in range(2)
    )
    np.testing.assert_array_equal(first.pixels, second.pixels)
    _, x, y, angle, length, *_ = first.objects[0]
    rows, columns = np.nonzero(first.owners == 0)
    offsets = (
        (4 * columns + 2 - x + 1j * (4 * rows + 2 - y)) * np.exp(1j * np.radians(angle)) * draw_part().width / length
    )
    opaque = np.argwhere(np.asarray(draw_part())[..., 3] > 0) @ [1j, 1] + 0.5 + 0.5j - complex(*draw_part().size) / 2
    assert len(rows) > 20 and np.abs(offsets[:, None] - opaque).min(axis=1).max() < 3


FRAMES = np.random.default_rng(0).random((2, 32, 32, 1))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (None, {}, "needs labels"),
        ([[[0, 5, 5, 0, 9]]], {}, "2 frames, and labels for 1"),
        ([[], []], {}, "no objects"),
        ([0, 1], {}, "rows of class_id, x, y, angle, length"),
        ([[[2, 5, 5, 0, 9]], []], {}, "Object 0 of frame 0 must have a class_id from 0 to 1"),
        ([[], [[0, 5, np.nan, 0, 9]]], {}, "Object 0 of frame 1 must have finite values"),
        ([{"x": [5], "y": [5], "length": [0]}, []], {}, "positive length"),
        ([{"x": [5], "y": [5]}, []], {}, "lack the key 'length'"),
        ([[[0, 0.5, 0.5, 0, 0.2]], []], {}, "in pixels"),
        ([[[0, 5, 5, 0, 9]], []], {"class_weight": {0: 2}}, "class_weight does not apply"),
    ],
)
def test_invalid_training_data_is_named(labels, options, message):
    model = kc.CapsDetector((32, 32, 1), 2, architecture=SMALL)
    model.compile()
    with pytest.raises(kc.UserError, match=message):
        model.fit(FRAMES, labels, verbose=0, **options)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (FRAMES[0], r"pass \[image\]"),
        (["a.png"], "must have the shape"),
        ([np.zeros((9, 9, 2))], "must have the shape"),
        (FRAMES * np.nan, "nan"),
    ],
)
def test_invalid_frames_are_named(images, message):
    with pytest.raises(kc.UserError, match=message):
        kc.CapsDetector((None, None, 1), 1, architecture=SMALL).detect(images)


def test_color_frame_is_converted_for_a_gray_model():
    frame = kc.CapsDetector((None, None, 1), 1, architecture=SMALL).validate_frame(np.full((4, 5, 3), [1, 0, 0.5]))
    np.testing.assert_allclose(frame, np.full((4, 5, 1), 0.299 + 0.057), atol=1e-6)


def test_dim_frames_get_proportionally_less_noise():
    labels = objects.encode_labels([[[0, *POSES[0], 60]]])
    sampler = scenes.FrameSampler(
        lambda index: render_frame() / 25500, labels, DetectionTarget(("key",)).infer_geometry(labels)
    )
    rng = np.random.default_rng(0)
    assert max(sampler.sample_scene(rng, 32).pixels.max() for _ in range(20)) < 0.025
