"""The detector's routing, loss, refinement and metric, against float64 equations and on exactly known scenes."""

import hypothesis
import hypothesis.strategies as st
import keras
import numpy as np
import pytest
from keras import ops
from PIL import Image
from synthetic_data import draw_part

import keras_capsnet as kc
from keras_capsnet.ops.plane import Complex
from keras_capsnet.ops.pose_votes import PART_UNIT, POSE_SIZE, Children
from keras_capsnet.routing import objects as routing
from keras_capsnet.tasks.detection import metrics, objects, refinement, scenes, supervision, templates
from keras_capsnet.tasks.detection.target import DetectionTarget

to_numpy = ops.convert_to_numpy


def to_complex(values):
    return Complex(*(ops.convert_to_tensor(np.float32(each)) for each in (values.real, values.imag)))


def from_complex(values):
    return to_numpy(values.x) + 1j * to_numpy(values.y)


@hypothesis.given(st.integers(0, 2**32), st.integers(1, 40))
def test_fitted_pose_is_the_weighted_least_squares_solution(seed, count):
    rng = np.random.default_rng(seed)
    position, part, transform = rng.normal(size=(3, count, 2)) @ [3, 3j]
    couplings, part_error, transform_error = rng.uniform(0.1, 1, (3, count))
    design = np.block([[np.ones((count, 1)), part[:, None]], [np.zeros((count, 1)), np.ones((count, 1))]])
    roots = np.sqrt(np.tile(couplings, 2)) / np.concatenate([part_error, transform_error])
    expected = np.linalg.lstsq(design * roots[:, None], np.concatenate([position, transform]) * roots)[0]
    couplings, *errors = (ops.convert_to_tensor(np.float32(each)) for each in (couplings, part_error, transform_error))
    pose = routing.fit_pose(Children(None, *map(to_complex, (position, part, transform)), *errors), couplings)
    np.testing.assert_allclose(np.ravel(list(map(from_complex, pose))), expected, atol=1e-4)


def compute_literal_loss(expected, votes):
    """Loop over the children and the orientations of one frame."""
    total, num_classes = 0.0, votes.shape[-1] - POSE_SIZE
    for index in np.ndindex(votes.shape[:2]):
        class_id, x, y, angle, log_scale, period, _, is_used = expected[index].astype(float)
        loss = np.log(1 + np.exp(votes[index][:, :num_classes]).sum())
        deviations = [(angle - 45 * index + period / 2) % period - period / 2 if period else 0 for index in range(8)]
        weights = np.maximum(1 - np.abs(deviations) / 45, 0)
        for orientation, vote in enumerate(votes[index] if class_id >= 0 else ()):
            part_x, part_y, radians, predicted_log_scale, *log_errors = vote[num_classes:]
            part = complex(x, y) * np.exp(1j * np.radians(45 * orientation + deviations[orientation]))
            residuals = (
                PART_UNIT * complex(part_x, part_y) - part,
                complex(radians - np.radians(deviations[orientation]), predicted_log_scale - log_scale),
            )
            errors = (0.01 + np.exp(log_errors)) * [PART_UNIT, 1]
            pose_loss = sum(np.sqrt(np.abs(residuals) ** 2 + 1e-6) / errors + np.log(errors))
            loss += weights[orientation] / weights.sum() * (supervision.POSE_WEIGHT * pose_loss - vote[int(class_id)])
        total += is_used * loss
    return total / np.prod(votes.shape[:2])


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="uses a gradient tape")
@hypothesis.given(st.integers(0, 2**32), st.sampled_from([360, 180, 0]), st.integers(1, 3))
def test_loss_and_its_gradient_match_the_equations(seed, period, num_classes):
    import tensorflow as tf

    rng, target = np.random.default_rng(seed), DetectionTarget(tuple("abc"[:num_classes]))
    rows = np.array([[num_classes - 1, 9, 7, rng.uniform(-400, 400), 13, 6, period]])
    target = target.infer_geometry(rows[None] * [1, 1, 1, 1, 1.2, 1, 1])
    expected = supervision.build_expected_votes(rows, supervision.assign_boxes(rows, (4, 5), 4), 1, target)
    votes, direction = rng.normal(0, 0.5, (2, 4, 5, 8, num_classes + POSE_SIZE))
    with tf.GradientTape() as tape:
        tape.watch(tensor := tf.constant(votes[None], "float32"))
        loss = supervision.VoteLoss()(expected[None], tensor)
    assert float(loss) == pytest.approx(compute_literal_loss(expected, votes), rel=1e-4)
    slope = np.diff([compute_literal_loss(expected, votes + step * direction) for step in (-1e-6, 1e-6)])[0] / 2e-6
    assert np.sum(tape.gradient(loss, tensor) * direction) == pytest.approx(slope, abs=1e-4)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="uses a gradient tape")
def test_object_without_an_angle_teaches_no_orientation_to_a_class_that_has_headings():
    import tensorflow as tf

    labels = objects.encode_labels([[[0, 8, 8, np.nan, 12]], [[0, 8, 8, 30, 12]]])
    target = DetectionTarget(("a",)).infer_geometry(labels)
    expected = supervision.build_expected_votes(labels[0], np.zeros((2, 2), int), 1, target)
    votes = tf.Variable(np.random.default_rng(0).normal(size=(1, 2, 2, 8, 7)).astype("float32"))
    with tf.GradientTape() as tape:
        loss = supervision.VoteLoss()(expected[None], votes)
    gradient = tape.gradient(loss, votes).numpy()
    ratios = gradient[..., 0] / np.exp(votes[..., 0])  # equal ratios leave the distribution of orientations unchanged
    np.testing.assert_allclose(ratios, np.broadcast_to(ratios[..., :1], ratios.shape), rtol=1e-3)
    np.testing.assert_allclose(gradient[..., 3], 0, atol=1e-4)


def create_exact_votes(rows, target, grid):
    """Return the votes (1, *grid, 8, classes + 6) of a network that makes no error."""
    expected = supervision.build_expected_votes(rows, supervision.assign_boxes(rows, grid, 4), 1, target)
    class_id, x, y, angle, log_scale = np.moveaxis(expected[..., :5, None], 2, 0)
    deviation = (angle - 45 * np.arange(8) + 180) % 360 - 180
    logits = np.where((class_id[..., None] == np.arange(target.size)) & (abs(deviation) < 35)[..., None], 10, -10)
    part = (x + 1j * y) * np.exp(1j * np.radians(angle)) / PART_UNIT
    poses = np.broadcast_arrays(part.real, part.imag, np.radians(deviation), log_scale, -3, -3)
    return np.concatenate([logits, np.stack(poses, axis=-1)], axis=-1)[None].astype("float32")


def decode_votes(votes, target, **options):
    decoder = kc.CapsDetector((None, None, 1), target, **options).object_decoder
    return keras.tree.map_structure(to_numpy, decoder(ops.convert_to_tensor(votes), ops.zeros((1, 8, 8, 1))))


TOUCHING = objects.encode_labels([[[0, 40, 30, 10, 44], [0, 43, 48, -172, 40], [1, 100, 40, 93, 50]]])
TARGET = DetectionTarget(("a", "b")).infer_geometry(TOUCHING)


def test_routing_separates_touching_objects_of_one_class_and_recovers_their_poses():
    outputs = decode_votes(create_exact_votes(TOUCHING[0], TARGET, (20, 32)), TARGET)
    found = objects.remove_padding(outputs["objects"])
    np.testing.assert_allclose(found[found[:, objects.X].argsort(), :5], TOUCHING[0, :, :5], atol=1e-2)
    assert not outputs["truncated"].any() and (found[:, objects.COMPLETENESS] > 0.75).all()


def test_iterations_discard_the_votes_of_misplaced_parts_and_mark_them():
    votes = create_exact_votes(TOUCHING[0, 2:], TARGET, (20, 32))
    votes[0, :8, :, :, -POSE_SIZE] += 1.0  # the children of the leading end
    outputs = [decode_votes(votes, TARGET, routing_iterations=iterations) for iterations in (1, 5)]
    errors = [np.abs(each["objects"][0, 0, 1:5] - TOUCHING[0, 2, 1:5]).max() for each in outputs]
    assert errors[1] < 0.2 and errors[0] > 3 * errors[1]
    missing = outputs[1]["missing_parts"][0, 0, 6:10]
    assert missing[:, 12:14].mean() > 0.9 > 0.1 > missing[:, 2:8].mean()


def test_more_objects_than_max_objects_are_flagged():
    outputs = decode_votes(create_exact_votes(TOUCHING[0], TARGET, (20, 32)), TARGET, max_objects=2)
    assert outputs["truncated"].all() and (outputs["objects"][..., objects.CLASS_ID] >= 0).all()


def test_votes_rotate_with_the_frame():
    model, frame = kc.CapsDetector((None, None, 3), 2), np.random.default_rng(0).random((1, 24, 40, 3))
    transforms = model.get_layer("votes").transforms
    transforms.assign(np.random.default_rng(0).normal(size=transforms.shape))
    votes, rotated = (model.compute(model.output["votes"], x) for x in (frame, np.rot90(frame, 1, (1, 2))))
    np.testing.assert_allclose(rotated, np.roll(np.rot90(votes, 1, (1, 2)), 2, axis=3), atol=1e-4)


def refine_in_scene(image, center, transform):
    """Draw `image` at a pose on noise, and fit the intact part from a pose that is 2 pixels, 4° and 6% off."""
    target = templates.Templates([[draw_part()]], 1.0, 3).create_target(["part"])
    layer = scenes.warp_image(
        image.convert("RGBa"), (512, 512), complex(*image.size) / 2 - center / transform, 0.25 / transform
    )
    frame = Image.fromarray(np.random.default_rng(0).integers(60, 100, (128, 128, 3), "uint8"))
    frame.paste(layer := layer.reduce(4), mask=layer)
    start = (to_complex(np.full((1, 1, 1), each)) for each in (center + 1.5 - 1.3j, transform * np.exp(0.06 + 0.07j)))
    arrays = np.asarray(frame)[None] * 0.8 / 255 + 0.05, templates.sample_template_points(target)[None]
    frames, points = (ops.convert_to_tensor(each.astype("float32")) for each in arrays)
    return refinement.fit_templates(
        frames, points, templates.get_pyramid_factors(target), *start, ops.ones((1, 1, 256))
    )


@hypothesis.settings(max_examples=5)
@hypothesis.given(st.floats(-180, 180), st.floats(0.7, 1.4), st.floats(60, 68))
def test_refinement_reaches_a_tenth_of_a_pixel(angle, scale, x):
    center, transform = complex(x, 63.3), scale * np.exp(1j * np.radians(angle))
    fit = refine_in_scene(draw_part(), center, transform)
    ratio = from_complex(fit.transform).item() / transform
    assert abs(from_complex(fit.center).item() - center) < 0.1
    assert abs(np.angle(ratio, deg=True)) < 0.2 and abs(abs(ratio) - 1) < 0.01
    assert to_numpy(fit.edge_agreement).item() > 0.9


def test_refinement_keeps_the_initial_pose_where_the_template_is_absent():
    fit = refine_in_scene(Image.new("RGBA", (8, 8)), 64 + 64j, 1)
    assert from_complex(fit.center).item() == pytest.approx(65.5 + 62.7j)


def test_average_precision_counts_a_duplicate_and_a_distant_detection_as_false():
    labels = objects.encode_labels([[[0, 10, 10, 0, 20], [0, 50, 10, 0, 20], [0, 90, 10, 0, 20], [1, 10, 50, 0, 20]]])
    rows = [
        (0, 14, 10, 0.9),
        (0, 10, 10, 0.8),
        (1, 10, 50, 0.7),
        (0, 95.1, 10, 0.6),
        (0, 50, 14.9, 0.5),
        (1, 50, 10, 0.4),
    ]
    detections = objects.stack_objects([np.array([[k, x, y, 0, 20, score, 1] for k, x, y, score in rows])], 8)
    assert metrics.match_objects(labels, detections, np).any(axis=2)[0].nonzero()[0].tolist() == [0, 2, 4]
    metric = metrics.AveragePrecision(3)
    metric.update_state(*map(ops.convert_to_tensor, (labels, detections)))
    assert float(metric.result()) == pytest.approx(((1 + 2 / 4) / 3 + 1) / 2)
