"""`kc.explain` and `kc.plots` on a `CapsNet`."""

import io
from pathlib import Path

import keras
import numpy as np
import pytest
from scipy import ndimage
from synthetic_data import generate_glyphs

import keras_capsnet as kc
from keras_capsnet.data.synthetic import faces
from keras_capsnet.explain.adapter import adapt_model
from keras_capsnet.explain.anomalies import diagnose, normalize_anomaly_map
from keras_capsnet.explain.background import estimate_background
from keras_capsnet.explain.occlusion import normalize_evidence
from keras_capsnet.schema import InputSchema

X, Y = generate_glyphs(30, 3, (16, 16, 3), seed=1)
SAVED_MODELS = Path(__file__).parent.parent / "saved_models"


@pytest.mark.parametrize("routing", kc.routing.ALGORITHMS)
@pytest.mark.parametrize("preset", ["compact", "deep"])
def test_last_traced_iteration_equals_the_class_capsules(preset, routing):
    model = kc.CapsNet((16, 16, 3), 3, preset=preset, routing=routing, routing_iterations=2, value_range=(0, 1))
    model.get_layer("primary").bias.assign(np.full(model.get_layer("primary").bias.shape, 0.5))
    trace = kc.explain.routing_trace(model, X[:4] / 255)
    assert len(trace.parents) == (1 if routing == "attention" else 2)
    np.testing.assert_allclose(trace.parents[-1], model.encode(X[:4] / 255), rtol=0, atol=1e-6)
    assert 0 < kc.explain.routing_health(model, X[:4] / 255).entropy[-1] < 1.001
    assert np.ptp(kc.explain.evidence(model, X[:1] / 255)) > 0


@pytest.mark.parametrize("name", ["mnist", "faces"])
def test_occluding_top_evidence_lowers_the_score_more_than_occluding_control_regions(name):
    model, rng = keras.models.load_model(SAVED_MODELS / name / "model.keras"), np.random.default_rng(0)
    x = kc.data.load().examples["test"].inputs[::100] if name == "mnist" else kc.data.faces.generate(6, seed=9)[0]
    maps, scores = kc.explain.evidence(model, x), model.compute(model.output["scores"], x)
    assert (maps.max(axis=(1, 2)) > 0.005).all()

    def compute_score_drop(ranking):
        """Occlude an equal foreground area, so that a map cannot pass by only marking the foreground."""
        ranking = np.where(x[..., 0] > 0, ranking, np.nan)
        occluded = np.where((ranking > np.nanpercentile(ranking, 70, axis=(1, 2), keepdims=True))[..., None], 0, x)
        drops = scores - model.compute(model.output["scores"], occluded)
        return np.mean(drops[range(len(x)), scores.argmax(axis=1)])

    control_drops = [
        compute_score_drop(ndimage.gaussian_filter(rng.normal(size=maps.shape), (0, 2, 2))) for _ in range(3)
    ]
    assert compute_score_drop(maps) > max(*control_drops, compute_score_drop(-maps))
    top_drop, control_drop = kc.explain.faithfulness(model, x, maps)
    assert top_drop > 2 * control_drop


def render_face(offsets):
    """Return a face in a fixed pose, in which each part is moved by its (x, y) in `offsets`, by part index."""
    parts = list(faces.TEMPLATES[0])
    for index, (x, y) in offsets.items():
        parts[index] = parts[index]._replace(x=parts[index].x + x, y=parts[index].y + y)
    return faces._render_object(tuple(parts), np.random.default_rng(1))


def create_garment():
    """Return a bright shape on black that covers most of the image, and touches its top and bottom."""
    image = np.zeros((28, 28, 1), "float32")
    image[:, 4:24] = 180
    image[2:20, 1:27] = 180
    return image


@pytest.fixture(scope="module")
def pose_model():
    return keras.models.load_model(SAVED_MODELS / "faces" / "model.keras")


@pytest.mark.slow
@pytest.mark.parametrize(("part_index", "offset"), [(0, (-2, 6)), (3, (5, 1))], ids=["eye", "mouth"])
def test_anomaly_map_marks_the_moved_part_of_a_scrambled_face(pose_model, part_index, offset):
    image, without_part = render_face({part_index: offset}), render_face({part_index: (1000, 0)})
    [anomaly_map] = kc.explain.out_of_place(pose_model, image[None])
    is_moved = (image > without_part)[..., 0]
    assert anomaly_map.max() > 2 and anomaly_map[is_moved].sum() > 0.9 * anomaly_map.sum()


@pytest.mark.slow
def test_anomaly_map_of_several_moves_marks_no_background(pose_model):
    x = faces.jumbled(3, seed=1)[2:]
    maps = kc.explain.out_of_place(pose_model, x)
    assert maps.any() and not maps[x[..., 0] == 0].any()


@pytest.mark.slow
def test_anomaly_map_marks_nothing_in_the_least_familiar_intact_faces(pose_model):
    x = faces.generate(300, seed=77)[0]
    assert not kc.explain.out_of_place(pose_model, x[np.argsort(pose_model.familiarity(x))[:2]]).any()


@pytest.mark.slow
def test_maps_mark_a_garment_that_covers_most_of_the_image_and_name_its_texture():
    model, striped = keras.models.load_model(SAVED_MODELS / "fashion_mnist" / "model.keras"), create_garment()
    striped[::2] *= 0.2
    is_garment = striped[..., 0] > 0
    [evidence_map] = kc.explain.evidence(model, create_garment()[None])
    assert not evidence_map[~is_garment].any() and np.abs(evidence_map).max() > 0.01
    [diagnosis] = diagnose(adapt_model(model, striped), striped[None])
    assert diagnosis.cause == "texture" and np.array_equal(diagnosis.anomaly_map > 0, is_garment)


@pytest.mark.parametrize("is_inverted", [False, True])
def test_background_is_the_border_color_of_a_noisy_image(is_inverted):
    image = create_garment() + np.random.default_rng(0).normal(0, 2, (28, 28, 3))
    background = estimate_background(InputSchema("image", (28, 28, 3)), 255 - image if is_inverted else image)
    np.testing.assert_allclose(background.value, 255 * is_inverted, atol=2)
    assert np.array_equal(background.foreground, create_garment()[..., 0] > 0)


def test_weak_maps_are_not_scaled_to_full_intensity():
    assert normalize_evidence(np.array([0.001]), 0.9).max() < 0.1 and normalize_anomaly_map(np.array([0.5])) == 0.25
    assert normalize_evidence(np.array([0.4]), 0.9) == normalize_anomaly_map(np.array([7.0])) == 1


def test_routing_plot_includes_the_true_class_and_counts_the_omitted_ones():
    model, x = kc.CapsNet((4,), 12), np.random.default_rng(0).random((1, 4))
    label = model.compute(model.output["scores"], x).argmin()
    axes = kc.plots.routing(model, x[0], 1, label).axes[2]
    assert axes.get_yticklabels()[-1].get_text() == f"{label} (true)" and "10 of 12 classes" in axes.get_title()


def test_routing_health_detects_uniform_couplings_and_dead_children():
    model = kc.CapsNet((16, 16, 3), 3, routing_iterations=1)
    primary = model.get_layer("primary")
    primary.bias.assign(np.arange(primary.filters) >= primary.filters // 2)
    primary.kernel.assign(primary.kernel * primary.bias)
    health = kc.explain.routing_health(model, X / 255)
    assert health.entropy == pytest.approx([1]) and health.variation.max() < 1e-6
    assert (health.dead_children, health.changed_by_uniform) == (0.5, 0)


def test_pose_sweep_is_centered_on_the_reconstruction_and_varies_each_dimension(trained_model):
    sweep = kc.explain.pose_sweep(trained_model, X[0], steps=3)
    np.testing.assert_allclose(sweep[:, 1], np.repeat(trained_model.reconstruct(X[:1]), 16, axis=0), atol=0.01)
    assert sweep.shape == (16, 3, 16, 16, 3) and np.abs(sweep[:, 0] - sweep[:, 2]).max(axis=(1, 2, 3)).min() > 0.1


def test_mistakes_finds_the_mislabeled_example(trained_model):
    result = kc.explain.mistakes(trained_model, X, np.where(np.arange(30) == 7, (Y + 1) % 3, Y))
    assert (result.indices.tolist(), result.true.tolist(), result.predicted.tolist()) == ([7], [(Y[7] + 1) % 3], [Y[7]])


def test_equivariance_angle_is_zero_only_for_the_identity(trained_model):
    for response in kc.explain.equivariance(trained_model, X[:4], steps=3).values():
        assert response.angles[1].max() < 0.1 < response.angles[0].min()


def create_all_figures(model, x, y):
    decoder_figures = (
        [kc.plots.reconstructions(model, x, 3), kc.plots.pose_sweep(model, x[0], steps=2)] if model.decoder else []
    )
    return [
        *decoder_figures,
        kc.plots.mistakes(model, x, y, 3),
        kc.plots.routing(model, x[0], 1),
        kc.plots.evidence(model, x, y, 3),
        kc.plots.equivariance(model, x[:2]),
        kc.plots.routing_health(model, x),
        kc.plots.confusion_matrix(model, x, y),
    ]


@pytest.mark.parametrize(
    ("shape", "num_classes", "options"),
    [
        ((12, 20, 3), 15, {"preset": "efficient"}),
        ((40, 5), 100, {"reconstruction_weight": 0}),
        ((6, 8, 8, 2), 3, {"multi_label": True, "architecture": {"capsule_dim": 4}}),
    ],
)
@pytest.mark.slow
def test_plots_escape_mathtext_in_class_names(shape, num_classes, options):
    model = kc.CapsNet(shape, num_classes, class_names=[f"$x^$ {index}" for index in range(num_classes)], **options)
    x, y = np.random.default_rng(0).random((9, *shape)), np.arange(9) % 3
    figures = create_all_figures(model, x, np.eye(3)[y] if model.multi_label else y)
    for figure in figures:
        figure.savefig(io.BytesIO(), format="png", dpi=30)  # fails if Matplotlib parses "x^" as mathtext
    labels = [label.get_text() for label in figures[-1].axes[0].get_yticklabels()]
    assert len(labels) == min(num_classes, 30) and labels[0] == r"\$x^\$ 0"


def test_callback_writes_one_tensorboard_image_per_epoch(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model = kc.CapsNet((16, 16, 3), 3)
    model.compile()
    model.fit(X, Y, epochs=2, callbacks=[kc.plots.ShowReconstructions(X, tmp_path, 2)], verbose=0)
    events = EventAccumulator(str(tmp_path / "reconstructions")).Reload().Tensors("reconstructions")
    assert [event.step for event in events] == [0, 1]


def test_scrambled_faces_have_the_same_mean_intensity_as_faces():
    (x, y), scrambled = kc.data.faces.generate(300), kc.data.faces.jumbled(100)
    assert np.array_equal(x, kc.data.faces.generate(300)[0]) and np.bincount(y).tolist() == [100] * 3
    assert scrambled.shape[1:] == x.shape[1:] and scrambled.mean() == pytest.approx(x[y == 0].mean(), rel=0.1)
