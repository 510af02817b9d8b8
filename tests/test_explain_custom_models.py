"""`kc.explain` and `kc.plots` on functional and Sequential models built from `kc.layers`."""

import io

import keras
import numpy as np
import pytest

import keras_capsnet as kc
from keras_capsnet.support.errors import UserError

X, Y = np.random.default_rng(0).random((6, 8, 8, 1), "float32"), np.arange(6) % 3
# The arguments after `model`, by function name.
ARGUMENTS = {
    "confusion_matrix": (X, Y),
    "equivariance": (X[:2],),
    "evidence": (X[:1],),
    "mistakes": (X, Y, 2),
    "pose_sweep": (X[0], None, 2),
    "reconstructions": (X, 2),
    "routing": (X[0], 1),
    "routing_health": (X,),
    "routing_trace": (X,),
    "separation": (X, 2),
}


def create_encoder_layers():
    return [
        keras.layers.RandomFlip(),  # must be inactive
        keras.layers.Conv2D(4, 3, activation="relu"),
        kc.layers.PrimaryCapsules(2, 4, 3, strides=2),
        kc.layers.RoutedCapsules(3, 4, routing_iterations=2),
    ]


def create_decoder_layers(target_shape=(8, 8, 1)):
    return [kc.layers.CapsuleMask(), kc.layers.ReconstructionDecoder(target_shape, (8,))]


def apply_layers(layers, tensor):
    for layer in layers:
        tensor = layer(tensor)
    return tensor


def build_sequential(*layers, shape=(8, 8, 1), dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


def build_functional():
    images = keras.Input((8, 8, 1))
    capsules = apply_layers(create_encoder_layers(), images)
    return keras.Model(images, [kc.layers.CapsuleLength()(capsules), apply_layers(create_decoder_layers(), capsules)])


def build_nested():
    """The encoder is two levels deep, and the flat reconstruction precedes the capsules in the outputs."""
    images, inner_images = keras.Input((8, 8, 1)), keras.Input((8, 8, 1))
    capsules = keras.Model(inner_images, keras.Sequential(create_encoder_layers())(inner_images))(images)
    return keras.Model(images, {"a": keras.Sequential(create_decoder_layers((64,)))(capsules), "b": capsules})


def build_with_label_input():
    images, labels = keras.Input((8, 8, 1)), keras.Input((3,))
    capsules, (mask, decoder) = apply_layers(create_encoder_layers(), images), create_decoder_layers()
    return keras.Model([labels, images], [kc.layers.CapsuleLength()(capsules), decoder(mask(capsules, labels))])


def build_pose_model(with_angle=True):
    images = keras.Input((8, 12, 1))
    features = kc.layers.TurningFeatureMaps(2, 3, strides=2)(images)
    children = kc.layers.TurningPrimaryCapsules(2, 8, 3, strides=2)(features)
    capsules, centers = kc.layers.TurningCapsules(3, 8, return_centres=True)(children)
    angles = [kc.layers.CapsuleAngle()(capsules)] if with_angle else []
    return keras.Model(images, [centers, *angles, kc.layers.CapsuleLength()(capsules)])


def predict(model, x):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, model(x, training=False))


def compute_lengths(capsules):
    return np.linalg.norm(capsules, axis=-1)


def test_every_public_function_is_covered():
    tested = {*ARGUMENTS, "faithfulness", "parts", "pose", "out_of_place", "training_curves", "ShowReconstructions"}
    assert {*kc.explain.__all__, *kc.plots.__all__} - tested == {"Health", "Mistakes", "Parts", "Response", "Trace"}


@pytest.mark.parametrize("name", sorted(set(ARGUMENTS) & set(kc.plots.__all__)))
def test_plot_renders_for_a_nested_model(name):
    getattr(kc.plots, name)(build_nested(), *ARGUMENTS[name]).savefig(io.BytesIO(), format="png", dpi=20)


@pytest.mark.parametrize(
    ("build_model", "get_scores"),
    [
        (build_functional, lambda model: predict(model, X)[0]),
        (build_nested, lambda model: compute_lengths(predict(model, X)["b"])),
        (build_with_label_input, lambda model: predict(model, [np.eye(3)[Y], X])[0]),
        (lambda: build_sequential(*create_encoder_layers()), lambda model: compute_lengths(predict(model, X))),
        (
            lambda: build_sequential(*create_encoder_layers(), kc.layers.CapsuleLength()),
            lambda model: predict(model, X),
        ),
    ],
    ids=["functional", "nested", "label_input", "sequential_capsules", "sequential_lengths"],
)
def test_explanations_match_the_model_outputs(build_model, get_scores):
    model = build_model()
    scores, config = get_scores(model), model.to_json()
    np.testing.assert_allclose(kc.explain.routing_trace(model, X).lengths[-1], scores, atol=1e-6)
    assert kc.explain.routing_health(model, X).entropy[0] == pytest.approx(1)
    mistakes = kc.explain.mistakes(model, X, Y)
    assert sorted(mistakes.indices) == np.flatnonzero(scores.argmax(axis=1) != Y).tolist()
    assert mistakes.predicted.tolist() == scores.argmax(axis=1)[mistakes.indices].tolist()
    for response in kc.explain.equivariance(model, X, steps=3).values():
        np.testing.assert_allclose(response.lengths[1], scores.max(axis=1), atol=1e-6)
    maps = kc.explain.evidence(model, X[:1])
    assert maps.shape == (1, 8, 8) and np.isfinite(kc.explain.faithfulness(model, X[:1], maps)).all()
    assert model.to_json() == config


def test_evidence_is_the_score_drop_under_occlusion():
    model, occluded = build_sequential(*create_encoder_layers(), kc.layers.CapsuleLength()), X[:1].copy()
    occluded[0, 3, 4] = np.median(X[0])
    expected = (predict(model, X[:1]) - predict(model, occluded))[0, 2]
    assert kc.explain.evidence(model, X[:1], [2])[0, 3, 4] == pytest.approx(expected, abs=1e-6)


def test_decoder_reconstructs_the_requested_class():
    model = build_with_label_input()
    expected = predict(model, [np.eye(3)[Y], X])[1]
    mistakes = kc.explain.mistakes(model, X, Y)
    np.testing.assert_allclose(mistakes.as_true, expected[mistakes.indices], atol=1e-6)
    sweep = kc.explain.pose_sweep(model, X[1], label=1, steps=3)
    np.testing.assert_allclose(sweep[:, 1], np.repeat(expected[1:2], 4, axis=0), atol=1e-6)
    assert not np.allclose(sweep[:, 0], sweep[:, 2])


@pytest.mark.parametrize("scaling", [lambda: kc.layers.InputScaling((0, 255)), lambda: keras.layers.Rescaling(1 / 255)])
def test_flat_byte_images_are_reconstructed_as_images_on_their_own_scale(scaling):
    layers = [keras.layers.Reshape((8, 8, 1)), scaling(), *create_encoder_layers(), *create_decoder_layers()]
    model, x = build_sequential(*layers, shape=(64,)), (255 * X).reshape(6, 64).astype("uint8")
    sweep = kc.explain.pose_sweep(model, x[0], steps=3)
    np.testing.assert_allclose(sweep[0, 1], 255 * predict(model, x[:1])[0], atol=1e-3)
    figure = kc.plots.reconstructions(model, x, 1)
    np.testing.assert_allclose(np.ravel(figure.axes[0].images[0].get_array()), x[0] / 255, atol=1e-6)


def test_decoder_without_a_mask_receives_all_capsules():
    model = build_sequential(*create_encoder_layers(), create_decoder_layers()[1])
    np.testing.assert_allclose(kc.explain.pose_sweep(model, X[0], steps=3)[0, 1], predict(model, X[:1])[0], atol=1e-6)
    with pytest.raises(ValueError, match="no CapsuleMask layer"):
        kc.plots.separation(model, X)


def test_overlay_decoder_implies_multi_label():
    model = build_sequential(*create_encoder_layers(), kc.layers.OverlayDecoder((8, 8, 1), (8,)))
    assert kc.explain.mistakes(model, X, np.tile([1, 1, 0], (6, 1)), 2).as_true.shape == (2, 8, 8, 1)
    assert len(kc.plots.separation(model, X, 2).axes) == 4


def test_class_names_come_from_the_model_or_from_a_nested_capsnet():
    def get_tick_labels(model):
        return [label.get_text() for label in kc.plots.confusion_matrix(model, X, Y).axes[0].get_yticklabels()]

    model = build_functional()
    assert get_tick_labels(model) == ["0", "1", "2"]
    model.class_names = ["a", "b", "c"]
    assert get_tick_labels(model) == ["a", "b", "c"]
    wrapper = build_sequential(kc.CapsNet((8, 8, 1), 3, class_names=["d", "e", "f"], return_dict=False))
    assert get_tick_labels(wrapper) == ["d", "e", "f"]
    np.testing.assert_allclose(kc.explain.routing_trace(wrapper, X).lengths[-1], predict(wrapper, X), atol=1e-6)
    assert kc.explain.pose_sweep(wrapper, X[0], steps=1).shape[1:] == (1, 8, 8, 1)


@pytest.mark.parametrize("is_nested", [False, True])
def test_masked_tokens_neither_vote_nor_have_evidence(is_nested):
    head = [kc.layers.RoutedCapsules(2, 4, shared_weights=True), kc.layers.CapsuleLength()]
    embedding = keras.layers.Embedding(20, 4, "random_normal", mask_zero=True)
    layers = [keras.Sequential(head)] if is_nested else [keras.layers.GRU(4, return_sequences=True), *head]
    model, tokens = build_sequential(embedding, *layers, shape=(None,), dtype="int32"), np.array([[5, 9, 3, 0, 0]])
    trace, maps = kc.explain.routing_trace(model, tokens), kc.explain.evidence(model, tokens)
    np.testing.assert_allclose(trace.lengths[-1], predict(model, tokens[:, :3]), rtol=1e-4)
    assert not trace.votes[0, 3:].any() and maps[0, :3].all() and np.abs(maps[0, 3:]).max() < 1e-8
    assert kc.plots.routing(model, tokens[0], 1).axes and kc.plots.evidence(model, tokens).axes
    with pytest.raises(ValueError, match="token IDs"):
        kc.explain.equivariance(model, tokens)


def test_explicit_mask_reaches_a_nested_routing_layer():
    signals = keras.Input((5, 4))
    head = keras.Sequential([kc.layers.RoutedCapsules(2, 4)])
    model, x = keras.Model(signals, head(signals, mask=signals[..., 0] > 0.5)), X[:, :5, :4, 0]
    trace = kc.explain.routing_trace(model, x)
    assert np.array_equal(trace.children.any(axis=-1), x[..., 0] > 0.5)
    np.testing.assert_allclose(trace.parents[-1], predict(model, x), atol=1e-6)


@pytest.mark.parametrize("scaling", ["ColumnScaling", "Normalization", None])
def test_table_columns_are_occluded_by_their_means(scaling):
    x = np.array([[1, 500], [3, 100], [2, 300]], "float32")
    first_layer = {
        "ColumnScaling": kc.layers.ColumnScaling(2, (2, 300), (1, 100)),
        "Normalization": keras.layers.Normalization(mean=[2, 300], variance=[1, 1e4]),
        None: keras.layers.Rescaling(0.01),
    }[scaling]
    model = build_sequential(first_layer, keras.layers.Reshape((1, 2)), kc.layers.RoutedCapsules(2, 4), shape=(2,))
    maps = kc.explain.evidence(model, x[1:] if scaling else x)
    assert np.abs(maps[-1]).max() < 1e-6 < np.abs(maps[-2]).min()


def test_part_votes_average_to_the_centers_of_the_layer():
    model, x = build_pose_model(), np.random.default_rng(0).random((2, 8, 12, 1), "float32")
    parts, centers = kc.explain.parts(model, x, [1, 1]), predict(model, x)[0][:, 1]
    assert parts.positions[::2].tolist() == [[column, row] for row in (2, 6) for column in (2, 6, 10)]
    figure = kc.plots.pose(model, x, [1, 1])
    plotted_centers = [axes.lines[0].get_xydata()[0] + 0.5 for axes in figure.axes]
    np.testing.assert_allclose(plotted_centers, centers * (4, -4) + (6, 4), atol=1e-4)
    with pytest.raises(ValueError, match="no CapsuleAngle layer"):
        kc.plots.pose(build_pose_model(with_angle=False), x)


def test_callback_and_training_curves_accept_a_custom_model(tmp_path):
    model = build_functional()
    model.compile("sgd", [kc.losses.MarginLoss(), "mse"], run_eagerly=True)
    history = model.fit(X, [Y, X], callbacks=[kc.plots.ShowReconstructions(X, tmp_path, 2)], verbose=0)
    assert list((tmp_path / "reconstructions").iterdir()) and kc.plots.training_curves(history).axes
    callback = kc.plots.ShowReconstructions(X, tmp_path)
    callback.set_model(build_sequential(*create_encoder_layers()))
    with pytest.raises(ValueError, match="no ReconstructionDecoder layer"):
        callback.on_train_begin()


def test_missing_layer_is_named_in_the_error(tmp_path):
    without_decoder = build_sequential(*create_encoder_layers())
    with_dense_head = build_sequential(*create_encoder_layers(), keras.layers.Flatten(), keras.layers.Dense(3))
    cases = [
        (without_decoder, "ReconstructionDecoder", ["reconstructions", "pose_sweep", "separation"]),
        (without_decoder, "TurningCapsules", ["parts", "pose"]),
        (with_dense_head, "RoutedCapsules", ["routing", "routing_trace", "routing_health", "equivariance"]),
    ]
    for model, layer_name, names in cases:
        for module in (kc.explain, kc.plots):
            for name in set(names) & set(module.__all__):
                with pytest.raises(ValueError, match=f"no {layer_name} layer"):
                    getattr(module, name)(model, *ARGUMENTS.get(name, (X,)))
    with pytest.raises(ValueError, match="no RoutedCapsules layer"):
        kc.report.write_report(with_dense_head, X, Y, tmp_path / "report.html")
    for module in (kc.explain, kc.plots):
        with pytest.raises(ValueError, match="not calibrated"):
            module.out_of_place(without_decoder, X)
    assert kc.explain.evidence(with_dense_head, X[:1]).shape == (1, 8, 8)


def test_unsupported_models_and_invalid_arguments_raise_value_error():
    class SubclassedModel(keras.Model):
        def call(self, inputs):
            return inputs

    images = [keras.Input((8, 8, 1)), keras.Input((8, 8, 1))]
    two_input_model = keras.Model(images, apply_layers(create_encoder_layers(), images[0] + images[1]))
    for model, x, message in [
        (SubclassedModel(), X, "functional model"),
        (keras.Sequential(create_encoder_layers()), X, "keras.Input"),
        (two_input_model, X, "must depend on 1 input"),
        (build_sequential(keras.layers.Conv2D(2, 3)), X, "Add a RoutedCapsules layer"),
        (build_functional(), X[:, :7], r"\(6, 7, 8, 1\)"),
        (build_functional(), X * np.nan, "nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            kc.explain.evidence(model, x)
    with pytest.raises(ValueError, match="maps must have the shape"):
        kc.explain.faithfulness(build_functional(), X, X)
    with pytest.raises(ValueError, match="target_shape"):
        kc.plots.reconstructions(build_sequential(*create_encoder_layers(), *create_decoder_layers((4, 4, 1))), X)
    with pytest.raises(ValueError, match="one unnamed input"):
        kc.explain.evidence(kc.CapsNet({"image": (8, 8, 1), "columns": (2,)}, 3), {"image": X, "columns": X[:, 0, :2]})


def test_keras_private_nodes_by_depth_is_available():
    inputs, first, second = keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(1)
    outputs = second(hidden := first(inputs))
    nodes_by_depth = keras.Function([inputs], [outputs])._nodes_by_depth
    [input_node], [first_node], [second_node] = (nodes_by_depth[depth] for depth in (2, 1, 0))
    assert input_node.is_input and not first_node.is_input
    assert (first_node.operation, second_node.operation) == (first, second) and second_node.outputs[0] is outputs
    assert second_node.arguments.fill_in({id(hidden): "value"}) == (("value",), {})


@pytest.mark.slow
def test_regressor_has_routing_diagnostics_and_training_curves():
    model, x = kc.CapsRegressor((8,), 2), X[:, 0, :, 0]
    model.compile(run_eagerly=True)
    assert len(kc.plots.training_curves(model.fit(x, x[:, :2], verbose=0)).axes) >= 2
    np.testing.assert_allclose(kc.explain.routing_trace(model, x).parents[-1], predict(model, x)["capsules"], atol=1e-6)
    health = kc.explain.routing_health(model, x)
    assert health.entropy[0] == pytest.approx(1) and np.isnan(health.changed_by_uniform)
    figure = kc.plots.routing_health(model, x)
    assert not figure.get_suptitle() and figure.axes[2].get_title().endswith("of parents")


def test_functions_that_require_classes_reject_a_regressor(tmp_path):
    model, callback = kc.CapsRegressor((8, 8, 1)), kc.plots.ShowReconstructions(X, tmp_path)
    arguments = ARGUMENTS | {"faithfulness": (X, X[..., 0]), "parts": (X,), "pose": (X,), "out_of_place": (X,)}
    for module in (kc.explain, kc.plots):
        for name in sorted(set(arguments) & set(module.__all__) - {"routing_health", "routing_trace"}):
            with pytest.raises(UserError, match=r"requires class scores.*CapsRegressor"):
                getattr(module, name)(model, *arguments[name])
    callback.set_model(model)
    with pytest.raises(UserError, match="requires class scores"):
        callback.on_train_begin()
