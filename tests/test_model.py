"""The public API of `CapsNet`, on any Keras backend."""

import json

import equations
import keras
import numpy as np
import pytest
from processes import run_python
from synthetic_data import generate_glyphs, generate_sinusoids

import keras_capsnet as kc

SHAPE = (16, 16, 3)


def build_compiled_model(shape=(8, 8, 1), num_classes=3, **options):
    model = kc.CapsNet(shape, num_classes, **options)
    model.compile()
    return model


def test_presets_have_the_expected_parameter_counts():
    assert kc.CapsNet((28, 28, 1), 10, preset="paper").count_params() == 8_215_568
    assert kc.CapsNet((28, 28, 1), 10, preset="efficient", reconstruction_weight=0).count_params() == 162_116


@pytest.mark.parametrize(
    ("shape", "num_classes"),
    [((8, 8, 1), 2), ((512, 512, 3), 1000), ((20, 300, 200), 5), ((5000, 12), 4), ((64, 64, 64, 1), 3), ((4, 1), 2)],
)
def test_compact_stays_small_for_any_shape(shape, num_classes):
    model = kc.CapsNet(shape, num_classes)
    assert model.get_layer("capsules").num_children <= 256
    assert model.decoder.dense_layers[-1].units <= 4096
    assert model.output["reconstruction"].shape == (None, *shape)


@pytest.mark.parametrize("shape", [(301, 2), (33, 70, 3), (9, 17, 12, 1)])
def test_max_pooling_replaces_strides_and_preserves_weight_shapes(shape):
    strided, pooled = (kc.CapsNet(shape, 3, architecture={"max_pooling": use_pooling}) for use_pooling in (False, True))
    assert [weight.shape for weight in pooled.weights] == [weight.shape for weight in strided.weights]
    assert pooled.get_layer("stem_0").output.shape[1:-1] == shape[:-1]
    assert pooled.get_layer("stem_0_pool").output.shape == strided.get_layer("stem_0").output.shape


@pytest.mark.parametrize("loss_weight", [None, 0])
def test_prediction_requires_no_labels(loss_weight, tmp_path):
    kc.CapsNet((8, 8, 1), 4, reconstruction_weight=loss_weight).save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    assert model.predict(np.ones((1, 8, 8)), verbose=0).shape == (1, 4)
    assert model.encode(np.ones((1, 8, 8))).shape == (1, 4, 16)


def test_scores_are_independent_of_batch_size(trained_model):
    x, y = generate_glyphs(103, 3, SHAPE, seed=1)
    expected = trained_model.predict(x, batch_size=103, verbose=0)
    assert np.mean(expected.argmax(axis=1) == y) > 0.95
    for size in (1, 7, 32):
        np.testing.assert_allclose(trained_model.predict(x, batch_size=size, verbose=0), expected, atol=2e-4)
    np.testing.assert_allclose(np.linalg.norm(trained_model.encode(x), axis=-1), expected, atol=2e-4)


def test_reconstructions_have_the_inputs_shape_and_scale(trained_model):
    x, y = generate_glyphs(20, 3, SHAPE, seed=1)
    reconstructed = trained_model.reconstruct(x)
    assert reconstructed.shape == x.shape and reconstructed.mean() == pytest.approx(x.mean(), rel=0.3)
    np.testing.assert_allclose(trained_model.decode(trained_model.encode(x), y), reconstructed, atol=1e-3)
    assert np.abs(trained_model.reconstruct(x, (y + 1) % 3) - reconstructed).max() > 1


@pytest.mark.slow
def test_training_is_invariant_to_input_scale_and_label_encoding():
    x, y = generate_glyphs(103, 3, (8, 8, 1))
    losses = []
    for inputs, labels in ((x, y), (x[..., 0] / 255, np.eye(3)[y]), (x.astype("float32"), y[:, None])):
        keras.utils.set_random_seed(0)
        losses.append(build_compiled_model().fit(inputs, labels, batch_size=32, verbose=0).history["loss"])
    np.testing.assert_allclose(losses[1:], [losses[0]] * 2, rtol=0.01)


def test_class_weighted_loss_matches_the_reference_equations():
    x, y = generate_glyphs(100, 2, (17, 17, 1))[0], (np.arange(100) < 5).astype(int)
    small_architecture = {"stem": [[4, (9, 9), (1, 1)]], "primary_types": 2}
    model = kc.CapsNet((17, 17, 1), 2, preset="paper", architecture=small_architecture, value_range=(0, 255))
    model.compile(keras.optimizers.SGD(0.0))
    example_losses = equations.compute_margin_loss(np.eye(2)[y], model.predict(x, verbose=0))
    example_losses += equations.compute_reconstruction_loss(x / 255, model.reconstruct(x, y) / 255)
    history = model.fit(x, y, batch_size=100, class_weight={0: 1, 1: 19}, verbose=0).history
    assert history["loss"][0] == pytest.approx(np.mean(example_losses * np.where(y, 19, 1)), rel=1e-4)


X, Y = np.random.default_rng(0).random((4, 8, 8, 1)), np.array([0, 1, 2, 0])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y + 1, "Label 3 .* subtract 1"),
        (X, [0, 7, 1, 2], "Label 7 "),
        (X, [0, -1, 1, 2], "Label -1 "),
        (X, [0, 0.5, 1, 2], "Label 0.5 "),
        (X, np.array(list("abca")), "received 'a'"),
        (X, np.zeros((4, 3)), "row 0 marks 0"),
        (X, np.eye(4), r"\(4, 4\) do not fit 3 classes"),
        (X, Y[:3], "4 inputs"),
        (X[:0], Y[:0], "no examples"),
        (X[:, :7], Y, r"\(4, 7, 8, 1\)"),
        (np.where(X > 0.99, np.nan, X), Y, "nan at index"),
    ],
)
def test_invalid_data_is_reported_and_leaves_weights_unchanged(trained_model, x, y, message):
    model = build_compiled_model()
    initial_weights = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.fit(x, y, verbose=0)
    assert all(map(np.array_equal, initial_weights, model.get_weights(), strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": (12, 12, 1), "preset": "paper"}, "too small"),
        ({"input_shape": (224, 224, 3), "num_classes": 10_000, "preset": "paper"}, "GB of memory; .* fewer children"),
        ({"preset": "tiny"}, "'compact'"),
        ({"routing": "magic"}, "'dynamic'"),
        ({"routing_iterations": 0}, "routing_iterations .* received 0"),
        ({"class_names": "aab"}, "3 different names"),
        ({"architecture": {"depth": 3}}, "'depth'"),
        ({"architecture": {"max_pooling": 2}}, "max_pooling must be true or false"),
        ({"architecture": {"max_pooling": True, "stem": [(8, 3, 0)]}}, "strides .* received 0"),
    ],
)
def test_invalid_settings_are_reported(options, message):
    with pytest.raises(ValueError, match=message):
        kc.CapsNet(**{"input_shape": (8, 8, 1), "num_classes": 3, **options})


@pytest.mark.skipif(kc.ops.backend.has_accelerator(), reason="tests the host memory limit")
def test_batch_that_exceeds_memory_is_rejected():
    with pytest.raises(ValueError, match=r"batch size 10000000 would need .* GB.* smaller batch"):
        kc.tasks.training.require_memory(kc.CapsNet((224, 224, 3), 196), 10**7)


def test_inputs_on_a_different_scale_are_rejected(trained_model):
    x, _ = generate_glyphs(8, 3, SHAPE)
    with pytest.raises(ValueError, match="takes values from 0 to 255"):
        trained_model.predict(x / 255, verbose=0)
    with pytest.raises(ValueError, match="takes values from 0 to 1"):
        kc.CapsNet(SHAPE, 3, value_range=(0, 1)).predict(x, verbose=0)


def test_standalone_margin_loss_reports_an_invalid_label():
    with pytest.raises(ValueError, match="received 5"):
        kc.losses.MarginLoss()([0, 5], np.zeros((2, 3), "float32"))


@pytest.mark.slow
def test_schedule_restarts_for_each_fit_and_custom_optimizers_work():
    model, rates = build_compiled_model(), []
    rate_recorder = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: rates.append(float(model.optimizer.current_rate))
    )
    for epochs in (10, 4):
        model.fit(X, Y, epochs=epochs, callbacks=[rate_recorder], verbose=0)
    assert rates[0] == pytest.approx(0.006) and rates[9] < 1e-6 < 0.003 < rates[10] and rates[13] < 1e-6
    model.compile("rmsprop", "sparse_categorical_crossentropy", metrics=["sparse_categorical_crossentropy"])
    assert "val_sparse_categorical_crossentropy" in model.fit(X, Y, validation_split=0.25, verbose=0).history


@pytest.mark.slow
def test_model_reloads_in_a_new_process_with_config_and_optimizer_state(tmp_path):
    inputs = keras.Input((8, 8, 1))
    stem = keras.Model(inputs, keras.layers.Conv2D(4, 3, kernel_regularizer=keras.regularizers.L2(0.5))(inputs))
    model = build_compiled_model(routing_iterations=5, backbone=stem, class_names="abc")
    model.fit(X * 255, Y, epochs=2, verbose=0)
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X * 255)
    code = """
import json, sys, keras, numpy as np, keras_capsnet
model = keras.models.load_model(sys.argv[1] + "/model.keras")
l2 = float(model.backbone.layers[1].kernel_regularizer.l2)
settings = [model.routing_iterations, model.class_names, model.value_range, l2]
state = [float(variable.numpy().sum()) for variable in model.optimizer.variables]
print(json.dumps([settings, state, model.predict(np.load(sys.argv[1] + "/x.npy"), verbose=0).tolist()]))
"""
    settings, state, scores = json.loads(run_python(code, tmp_path))
    assert settings == [5, ["a", "b", "c"], [0, 255], 0.5]
    assert state == [float(variable.numpy().sum()) for variable in model.optimizer.variables]
    np.testing.assert_allclose(scores, model.predict(X * 255, verbose=0), atol=1e-6)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.slow
def test_three_routed_layers_train_stably_with_all_black_and_all_white_images(policy):
    x, y = generate_sinusoids(640, 2, (8, 8, 1))
    x = (x / 2 + 0.5).clip(0, 1)
    x[:8], x[8:16] = 0, 1
    routed_layers = [kc.layers.RoutedCapsules(count, 8, dtype=policy) for count in (8, 6, 2)]
    primary = kc.layers.PrimaryCapsules(4, 8, 5, 2, dtype=policy)
    model = keras.Sequential([keras.Input((8, 8, 1)), primary, *routed_layers, kc.layers.CapsuleLength()])
    model.compile(keras.optimizers.Adam(0.01), kc.losses.MarginLoss(), metrics=["accuracy"])
    history = model.fit(x, y, epochs=8, verbose=0).history
    assert np.isfinite(history["loss"]).all() and history["accuracy"][-1] > 0.9
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "mixed_bfloat16"},
        {"routing": "em"},
        {"preset": "efficient"},
        {"preset": "deep", "routing": "leaky"},
        {"architecture": {"max_pooling": True}},
    ],
    ids=str,
)
@pytest.mark.slow
def test_variants_learn_and_reload(options, tmp_path):
    x, y = generate_sinusoids(320, 3, (12, 12, 1))
    model = build_compiled_model((12, 12, 1), **options)
    assert model.fit(x, y, epochs=10, verbose=0).history["accuracy"][-1] > 0.9
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(keras.models.load_model(tmp_path / "model.keras").encode(x[:4]), model.encode(x[:4]))


@pytest.mark.slow
def test_new_classes_reuse_the_frozen_stem(trained_model, tmp_path):
    model = trained_model.with_classes(list("vwxyz"), freeze=True)
    model.compile()
    assert model.fit(*generate_glyphs(480, 5, SHAPE), epochs=5, verbose=0).history["accuracy"][-1] > 0.6
    assert model.value_range == (0, 255) and model.class_names[0] == "v"
    model.save(tmp_path / "model.keras")
    stem = keras.models.load_model(tmp_path / "model.keras").get_layer("stem_0")
    assert not stem.trainable
    assert all(map(np.array_equal, stem.get_weights(), trained_model.get_layer("stem_0").get_weights(), strict=True))


@pytest.mark.parametrize("routing", kc.routing.ALGORITHMS)
def test_padding_a_sentence_leaves_its_scores_unchanged(routing):
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(30, 8, mask_zero=True, embeddings_initializer="glorot_uniform"),
            keras.layers.GRU(8, return_sequences=True),
            kc.layers.RoutedCapsules(2, 8, routing=routing, shared_weights=True),
            kc.layers.CapsuleLength(),
        ]
    )
    tokens = np.random.default_rng(0).integers(1, 30, (4, 20))
    unpadded_scores, padded_scores = (
        model.predict(batch, verbose=0) for batch in (tokens, np.pad(tokens, [(0, 0), (0, 30)]))
    )
    np.testing.assert_allclose(padded_scores, unpadded_scores, atol=1e-6)
    assert unpadded_scores.std(axis=0).min() > 1e-4
