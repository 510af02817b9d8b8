"""Rotation-equivariant layers and the `pose` preset."""

import json

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from PIL import Image
from scipy import ndimage

import keras_capsnet as kc
from keras_capsnet import layers
from keras_capsnet.data import faces
from keras_capsnet.evaluation.scoring import predict_outputs
from keras_capsnet.labels import NO_CLASS
from keras_capsnet.ops import affine

grid_sizes, random_seeds = st.integers(2, 9), st.integers(0, 2**16)
SMALL_ARCHITECTURE = {"stem": [(4, 5, 2), (8, 5, 2), (16, 1, 1)]}


def randomize_layer(layer, inputs, seed):
    """Build `layer` with random weights, and return a function that calls it on NumPy arrays."""
    rng = np.random.default_rng(seed)
    layer(inputs)
    for weight in layer.trainable_weights:
        weight.assign(rng.normal(0, 0.1 if weight.name == "slack" else 0.4, weight.shape))
    return lambda x: keras.tree.map_structure(ops.convert_to_numpy, layer(np.ascontiguousarray(x)))


def rotate_90(values, axis=None, rotation_count=1):
    """Rotate the grid by `rotation_count` × 90°, and roll the orientations along `axis` to match."""
    values = np.rot90(values, rotation_count, (1, 2))
    return values if axis is None else np.roll(values, rotation_count * values.shape[axis] // 4, axis)


def compute_angular_distance(degrees):
    return np.abs((degrees + 180) % 360 - 180)


@settings(max_examples=8)
@given(grid_sizes, grid_sizes, st.sampled_from([1, 3, 5, 7]), st.sampled_from([1, 2]), st.booleans(), random_seeds)
def test_convolutions_are_rotation_equivariant(height, width, size, stride, is_image_input, seed):
    x = (
        np.random.default_rng(seed)
        .normal(size=(2, height, width, *([] if is_image_input else [8]), 3))
        .astype("float32")
    )
    for layer, axis in (
        (layers.TurningFeatureMaps(2, size, stride, True), 3),
        (layers.TurningPrimaryCapsules(2, 16, size, stride), 4),
    ):
        call_layer = randomize_layer(layer, x, seed)
        np.testing.assert_allclose(
            call_layer(rotate_90(x, None if is_image_input else 3)), rotate_90(call_layer(x), axis), atol=2e-4
        )
        assert not call_layer(0 * x).round(5).any()


@settings(max_examples=10)
@given(grid_sizes, grid_sizes, st.sampled_from(list(kc.routing.ALL_ALGORITHMS)), random_seeds)
def test_parents_and_centers_are_rotation_equivariant(height, width, routing, seed):
    children = np.random.default_rng(seed).normal(0, 0.05, (2, height, width, 2, 16)).astype("float32")
    call_layer = randomize_layer(layers.TurningCapsules(3, 24, 2, routing, return_centres=True), children, seed)
    (parents, centers), (rotated_parents, rotated_centers) = call_layer(children), call_layer(rotate_90(children, 4))
    assert np.abs(parents).max() > 1e-3
    np.testing.assert_allclose(rotated_parents, np.roll(parents, 6, -1), atol=1e-4)
    np.testing.assert_allclose(rotated_centers, centers @ [[0, 1], [-1, 0]], atol=1e-3)


def find_reference_peaks(votes, predicted_centers, coordinates):
    """Return, for each parent, the one of `coordinates` (y, x) around which its votes have the longest sum."""
    nearest_cells = np.abs(predicted_centers[..., None] - coordinates.ravel()).argmin(axis=-1)
    offsets = coordinates.ravel()[nearest_cells][..., None] - coordinates.ravel()
    weights = np.prod([np.select([axis == 0, abs(axis) == 1], [1, 0.7]) for axis in (offsets.real, offsets.imag)], 0)
    sums = np.einsum("yxapc,yxapk->pck", weights, votes)
    return coordinates.ravel()[np.linalg.norm(sums, axis=-1).argmax(axis=1)]


def compute_reference_routing(children, kernel, offset_weights, raw_tolerance, iterations, routing, tf):
    """Compute "peak" or "place" routing in float64 with materialized votes, for children (y, x, type, rotation, m)."""
    (height, width, type_count, _, m), parent_count = children.shape, len(raw_tolerance)
    gains = np.array([0.3, 1, 1, 1, 0, 1, 1, 1])  # per angular harmonic
    harmonic_filter = np.fft.ifft(gains[:, None] * np.fft.fft(np.eye(8), axis=0), axis=0).real
    kernel = tf.reshape(tf.tensordot(harmonic_filter, kernel, 1), (8, type_count, parent_count, -1, m))
    kernel *= 1.5 * parent_count / np.sqrt(type_count * 8 * kernel.shape[3])
    votes = tf.stack(
        [
            sum(tf.einsum("apkm,yxam->yxapk", kernel[(t - s) % 8], children[..., s, :]) for s in range(8))
            for t in range(8)
        ],
        -2,
    )
    votes = tf.reshape(votes, (height, width, type_count, parent_count, -1))
    squared_norms = tf.reduce_sum(children**2, (3, 4))[..., None]
    center_offsets = tf.einsum(
        "apkm,yxasm->yxapsk", 3 * tf.reshape(offset_weights, (type_count, parent_count, 2, m)), children
    )
    center_offsets = tf.reduce_sum(
        tf.complex(center_offsets[..., 0], center_offsets[..., 1]) * np.exp(1j * np.pi * np.arange(8) / 4), -1
    )
    coordinates = np.arange(width) - (width - 1) / 2 - 1j * (np.arange(height)[:, None] - (height - 1) / 2)
    predicted_centers = coordinates[..., None, None] + center_offsets / tf.cast(
        tf.sqrt(squared_norms + 0.01), center_offsets.dtype
    )
    tolerance = 0.75 + tf.exp(8 * raw_tolerance[:, 0, 0]) / 4
    logits = tf.zeros(predicted_centers.shape, "float64")
    proximity = 1
    if routing == "peak":
        peaks = find_reference_peaks(votes.numpy(), predicted_centers.numpy(), coordinates)
        proximity = tf.exp(-(tf.abs(predicted_centers - peaks) ** 2) / (2 * (2.25 * tolerance) ** 2))
    for remaining_iterations in reversed(range(iterations)):
        weights = tf.cast(tf.nn.softmax(logits) * proximity * squared_norms, predicted_centers.dtype)
        centers = tf.reduce_sum(weights * predicted_centers, (0, 1, 2)) / tf.reduce_sum(weights, (0, 1, 2))
        proximity = tf.exp(
            -(tf.abs(predicted_centers - centers) ** 2) / (2 * (tolerance * 1.5**remaining_iterations) ** 2)
        )
        weighted_votes = (
            tf.einsum("yxap,yxapk->pk", tf.nn.softmax(logits) * proximity, votes) * 2 / (1 + tolerance[:, None] ** 2)
        )
        parents = (
            weighted_votes
            * tf.norm(weighted_votes, axis=1, keepdims=True)
            / (1 + tf.reduce_sum(weighted_votes**2, 1, keepdims=True))
        )
        logits += proximity * tf.einsum("yxapk,pk->yxap", votes, parents)
    return parents


@pytest.mark.parametrize("routing", ["peak", "place"])
@settings(max_examples=3)
@given(grid_sizes, grid_sizes, st.integers(1, 3), random_seeds)
def test_position_routing_and_its_gradients_match_the_reference(routing, height, width, iterations, seed):
    tf, rng = pytest.importorskip("tensorflow"), np.random.default_rng(seed)
    children = tf.constant(rng.normal(0, 0.1, (1, height, width, 2, 16)), "float32")
    layer = layers.TurningCapsules(3, 24, iterations, routing)
    randomize_layer(layer, children, seed)
    differentiated, projection = [children, *(weight.value for weight in layer.weights)], rng.normal(size=(3, 24))
    float64_sources = [tf.cast(variable, "float64") for variable in differentiated]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([children, *float64_sources])
        actual = tf.cast(layer(children)[0], "float64") * projection
        expected = (
            compute_reference_routing(
                tf.reshape(float64_sources[0], (height, width, 2, 8, 2)), *float64_sources[1:], iterations, routing, tf
            )
            * projection
        )
    for actual_value, expected_value in zip(
        [actual, *tape.gradient(actual, differentiated)],
        [expected, *tape.gradient(expected, float64_sources)],
        strict=True,
    ):
        np.testing.assert_allclose(
            tf.convert_to_tensor(actual_value),
            tf.convert_to_tensor(expected_value),
            atol=1e-4 * np.abs(tf.convert_to_tensor(expected_value)).max(),
        )


def create_capsules_at_angles(degrees, harmonics=(1, 2)):
    phases = np.radians(45 * np.arange(8) - np.reshape(degrees, (-1, 1)))
    class_capsule = np.stack([np.cos(harmonics[0] * phases + 1), np.cos(harmonics[1] * phases)], -1).reshape(-1, 16)
    return np.stack([class_capsule, 0 * class_capsule], 1).astype("float32")


@pytest.mark.parametrize("outlier_fraction", [0, 0.3, 1])
def test_angles_are_relative_to_the_dominant_training_orientation(outlier_fraction):
    rng, layer, degrees = np.random.default_rng(0), layers.CapsuleAngle(), np.linspace(-170, 170, 35)
    for _ in range(12):
        orientations = np.where(rng.random(64) < outlier_fraction, rng.uniform(0, 360, 64), 70)
        rotations = rng.uniform(-45, 45, 64)
        layer(
            create_capsules_at_angles(orientations + rotations),
            ops.convert_to_tensor(rotations, "float32"),
            training=True,
        )
    angles, confidence = ops.convert_to_numpy(layer(create_capsules_at_angles(70 + degrees)))[:, 0].T
    assert compute_angular_distance(angles - degrees - (angles[0] - degrees[0])).max() < 0.1 and confidence.min() > 0.9
    assert outlier_fraction == 1 or compute_angular_distance(angles - degrees).max() < 2


@pytest.mark.parametrize("harmonics", [(0, 0), (2, 2)], ids=["ring", "bar"])
def test_rotationally_symmetric_object_has_low_angle_confidence(harmonics):
    layer = layers.CapsuleAngle()
    layer(create_capsules_at_angles(np.zeros(8), harmonics), training=True)
    assert ops.convert_to_numpy(layer(create_capsules_at_angles([10, 99], harmonics)))[:, 0, 1].max() < 0.1


def test_random_rotation_returns_the_applied_angles():
    images = ndimage.gaussian_filter(np.random.default_rng(0).random((16, 13, 17, 2)), (0, 1, 1, 0)).astype("float32")
    layer = layers.RandomTurn(180, 0, 0, return_turns=True)
    outputs, applied_angles = map(ops.convert_to_numpy, layer(images, training=True))
    for image, output, degrees in zip(images, outputs, applied_angles, strict=True):
        np.testing.assert_allclose(
            output, ndimage.rotate(image, degrees, reshape=False, order=1, mode="mirror"), atol=1e-4
        )
    assert np.ptp(applied_angles) > 180 and np.array_equal(ops.convert_to_numpy(layer(images)[0]), images)


@pytest.mark.parametrize("shape", [(28, 28, 1), (13, 30, 3), (75, 75, 1)])
def test_untrained_model_is_invariant_to_90_degree_rotation_at_any_size(shape):
    x, (height, width, _) = np.random.default_rng(0).random((2, *shape)), shape
    model = kc.CapsNet(shape, 4, preset="pose")
    scores = model.compute(model.output["scores"], x)
    assert np.ptp(scores) > 0.1 * scores.max()
    transposed_model = model.with_canvas(width, height)
    np.testing.assert_allclose(
        transposed_model.compute(transposed_model.output["scores"], rotate_90(x)), scores, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_shape": (150, 1)}, "requires images"),
        ({"input_shape": (9,)}, "requires images"),
        ({"input_shape": (8, 8, 8, 1)}, "requires images"),
        ({"architecture": {"primary_dim": 4}}, "multiple of 8"),
        ({"architecture": {"stem": [(4, 4, 2)]}}, "kernel_size among"),
        ({"backbone": keras.layers.Identity()}, "no backbone"),
        ({"preset": "compact", "routing": "place"}, 'preset="pose"'),
        ({"preset": "compact", "routing": "peak"}, 'preset="pose"'),
    ],
)
def test_invalid_pose_configuration_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        kc.CapsNet(**{"input_shape": (16, 16, 1), "num_classes": 2, "preset": "pose", **arguments})


@pytest.fixture(scope="module")
def model():
    """A calibrated pose model, trained on dark objects on a white background."""
    keras.utils.set_random_seed(0)
    model, (x, y) = kc.CapsNet((32, 32, 1), 3, preset="pose", architecture=SMALL_ARCHITECTURE), faces.generate(2400)
    model.compile()
    model.fit(255 - x, y, epochs=2, verbose=0)
    x, y = faces.generate(150, seed=3)
    model.calibrate(255 - x, y)
    return model


def rotate_and_invert(images, degrees):
    return 255 - np.stack(
        [ndimage.rotate(x, angle, reshape=False, order=1) for x, angle in zip(images, degrees, strict=True)]
    )


def test_default_fit_estimates_pose_and_rejects_scrambled_faces(model):
    (x, y), degrees = faces.generate(120, seed=1), np.random.default_rng(0).uniform(0, 360, 120)
    scores, upright = model.compute(model.output["scores"], rotate_and_invert(x, degrees)), model.pose(255 - x)
    assert np.mean(scores.argmax(axis=1) == y) > 0.97
    assert (
        np.median(
            compute_angular_distance(model.pose(rotate_and_invert(x, degrees), y)["angle"] - upright["angle"] - degrees)
        )
        < 4
    )
    assert abs(np.mean(upright["angle"])) < 10 and np.percentile(upright["angle_confidence"], 80) > 0.8
    scrambled = rotate_and_invert(faces.jumbled(120), degrees)
    assert np.mean(model.compute(model.output["scores"], scrambled)[:, 0] < np.percentile(scores[y == 0, 0], 5)) > 0.85

    explanations = [kc.explain.parts(model, images, np.zeros(20)) for images in (255 - x[y == 0][:20], scrambled[:20])]
    face_agreement, scrambled_agreement = (
        np.average(explanation.agreements, weights=explanation.lengths**2) for explanation in explanations
    )
    assert face_agreement > 1.1 * scrambled_agreement
    assert len(kc.plots.pose(model, scrambled, count=2).axes) == 2


def test_known_ignores_size_and_rejects_a_missing_quadrant(model):
    x = faces.generate(90, seed=1)[0]
    for scale, min_fraction in ((0.85, 0.9), (1.2, 0.7)):  # the second is 0.77 to 0.93, depending on the seed
        zoomed = ops.convert_to_numpy(affine.warp_images(x, affine.create_transform(scale=scale)))
        assert np.mean(model.familiarity(255 - zoomed) >= 0.01) >= min_fraction
    x[:, :16, :16] = 0
    assert np.mean(model.familiarity(255 - x) < 0.01) > 0.6


def test_angle_error_covers_intact_and_occluded_objects(model):
    (x, _), degrees = faces.generate(150, seed=1), np.random.default_rng(0).uniform(0, 360, 150)
    expected, intact = model.pose(255 - x)["angle"] + degrees, rotate_and_invert(x, degrees)
    occluded = np.where(np.arange(32)[:, None] < 14, 255, intact)
    bounds = list(map(model.predict_pose_error, (intact, occluded)))
    for images, bound in zip((intact, occluded), bounds, strict=True):
        pose = model.pose(images)
        errors = compute_angular_distance(pose["angle"] - expected)
        assert np.mean(errors <= bound) >= 0.9
    assert np.median(bounds[0]) < 15 and np.mean(pose["angle_confidence"][errors > 20] < 0.5) > 0.9


def test_ring_and_bare_texture_have_low_angle_confidence(model):
    rng, radii = np.random.default_rng(0), np.hypot(*np.indices((32, 32)) - 15.5)[..., None]
    textures = 255 - 200 * abs(ndimage.gaussian_filter(rng.normal(size=(20, 32, 32, 1)), (0, 1, 1, 0)))
    for images in (textures, np.where(abs(radii - 8) < 1.5, 0, 200 + textures / 5)):
        assert model.pose(images)["angle_confidence"].max() < 0.5 and model.predict_pose_error(images).min() > 45
    with pytest.raises(kc.UserError, match="not calibrated"):
        model.with_canvas(32, 32).predict_pose_error(textures)


def test_weights_transfer_to_a_larger_canvas(model, tmp_path):
    x = 255 - faces.generate(12, seed=1)[0]
    padded_images, original_pose = np.pad(x, [(0, 0), (5, 27), (50, 18), (0, 0)], constant_values=255), model.pose(x)
    model.save_weights(tmp_path / "model.weights.h5")
    kc.CapsNet((48, 64, 1), 3, preset="pose", architecture=SMALL_ARCHITECTURE).load_weights(
        tmp_path / "model.weights.h5"
    )
    restored = kc.load_model(tmp_path / "model.weights.h5", like=kc.CapsNet((64, 100, 1), 3, preset="pose"))
    for padded_pose in (model.with_canvas(64, 100).pose(padded_images), restored.pose(padded_images)):
        position_errors = np.hypot(
            padded_pose["x"] - original_pose["x"] - 50, padded_pose["y"] - original_pose["y"] - 5
        )
        assert np.median(position_errors) < 1
        assert np.median(compute_angular_distance(padded_pose["angle"] - original_pose["angle"])) < 4
    assert restored.calibration is None


def test_object_keeps_its_score_and_position_on_a_wide_textured_canvas(model):
    (x, y), rng = faces.generate(6, seed=1), np.random.default_rng(0)
    canvases = 255 - np.clip(60 * ndimage.gaussian_filter(rng.normal(size=(6, 128, 200, 1)), (0, 1, 1, 0)), 0, 255)
    canvases[:, 8:40, 160:192] = 255 - x
    wide_model, expected = model.with_canvas(128, 200), model.pose(255 - x)
    scores, poses = wide_model.compute([wide_model.output["scores"], wide_model.output["poses"]], canvases)
    np.testing.assert_allclose(scores[range(6), y], model.predict_on_batch(255 - x)[range(6), y], atol=0.1)
    np.testing.assert_allclose(poses[range(6), y, 1:3], np.c_[expected["x"] + 160, expected["y"] + 8], atol=1)


@pytest.mark.slow
def test_cli_and_exports_report_pose_in_original_image_coordinates(model, run_cli, tmp_path):
    import tensorflow as tf
    from runtimes import compute_named_outputs

    x = 255 - faces.generate(3, seed=1)[0]
    pose, paths = model.pose(x), [tmp_path / f"{index}.png" for index in range(3)]
    for image, path in zip(x, paths, strict=True):
        Image.fromarray(np.pad(image[..., 0], ((0, 0), (16, 16)), "edge")).resize(
            (192, 96), Image.Resampling.BICUBIC
        ).save(path)
    model.save("model.keras")
    rows = json.loads(run_cli("predict", "model.keras", *paths, "--json")[1])
    signatures = tf.saved_model.load(kc.export_saved_model(model, "served")).signatures
    served_outputs = signatures["predict_bytes"](image_bytes=tf.constant([path.read_bytes() for path in paths]))
    resampled = np.stack([Image.open(path).resize((64, 32), Image.Resampling.BILINEAR) for path in paths])
    centered = model.pose(resampled[:, :, 16:48])
    expected = {"x": 3 * (centered["x"] + 16), "y": 3 * centered["y"], "angle": centered["angle"]}
    for name, values in expected.items():
        np.testing.assert_allclose([[row[name] for row in rows], served_outputs[name]], [values] * 2, atol=1)
    np.testing.assert_allclose([row["angle_error"] for row in rows], served_outputs["angle_error"], rtol=0.2)
    for export_format in ("litert", "onnx"):
        outputs = compute_named_outputs(
            getattr(kc.export, f"export_{export_format}")(model, tmp_path), x.astype("float32")
        )
        np.testing.assert_allclose([outputs[name] for name in pose], list(pose.values()), atol=0.02)
        np.testing.assert_allclose(outputs["familiarity"], model.familiarity(x), atol=2e-3)
        np.testing.assert_allclose(outputs["angle_error"], model.predict_pose_error(x), atol=0.02)


def test_patch_swapping_preserves_pixel_values_and_clears_the_label():
    x, y = faces.generate(64)
    x[0] = 0
    batches = kc.data.Examples(x, y, (32, 32, 1)).to_dataset(64, augmentation=kc.data.Augmentation(0, swaps=0.5))
    [(images, batch_labels)] = batches.as_numpy_iterator()
    is_swapped = (batch_labels == NO_CLASS).all(axis=1)
    assert 20 < is_swapped.sum() < 44
    assert not is_swapped[0]
    assert np.array_equal(batch_labels[~is_swapped], np.eye(3)[y[~is_swapped]])
    assert np.array_equal((images != x).any(axis=(1, 2, 3)), is_swapped)
    assert np.array_equal(np.sort(images.reshape(64, -1)), np.sort(x.reshape(64, -1)))


def test_trains_with_multi_label_data_decoder_and_patch_swapping(run_cli):
    x, y = faces.generate(60)
    np.savez("data.npz", x=x[:, ::2, ::3], y=np.eye(3)[y] + np.eye(3)[(y + 1) % 3] * (y[:, None] > 0))
    recipe = kc.recipe.Recipe("data.npz", preset="pose", epochs=1, routing_iterations=1, reconstruction_weight=0.001)
    kc.train.train(
        recipe.merge_settings({"architecture": {"stem": [[2, 3, 2]]}, "augmentation": {"swaps": 0.2}}), "run"
    )
    row = json.loads(run_cli("predict", "run", "data.npz", "--json")[1])[0]
    assert len(row["angle"]) == len(row["x"]) == len(row["label"])
    (model := kc.load_model("run/model.keras")).calibrate(*(np.load("data.npz")[name][:12] for name in "xy"))
    assert predict_outputs(model, x[:2, ::2, ::3])["angle_error"].shape == (2, 3)
