"""Training converges with the default settings, and a collapse is reported."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from synthetic_data import generate_glyphs, generate_sinusoids, save_class_directories

import keras_capsnet as kc


@pytest.mark.slow
def test_trains_on_image_dataset_from_directory(tmp_path):
    save_class_directories(tmp_path, *generate_glyphs(150, 3, (96, 64, 3)), "abc")
    dataset = keras.utils.image_dataset_from_directory(tmp_path, image_size=(96, 64), batch_size=16, seed=0)
    model = kc.CapsNet((96, 64, 3), 3)
    model.compile()
    model.fit(dataset, epochs=5, verbose=0)
    x, y = generate_glyphs(60, 3, (96, 64, 3), seed=1)
    assert model.evaluate(x, y, verbose=0)[1] > 0.9
    assert model.reconstruct(x[:2]).shape == (2, 96, 64, 3)


@pytest.mark.parametrize(
    ("generate_dataset", "shape", "num_classes", "count"),
    [
        (generate_glyphs, (16, 16, 3), 26, 1040),
        (generate_sinusoids, (360, 1), 3, 240),
        (generate_sinusoids, (12, 8, 8, 1), 2, 160),
    ],
)
@pytest.mark.slow
def test_trains_on_many_classes_signals_and_volumes(generate_dataset, shape, num_classes, count):
    model = kc.CapsNet(shape, num_classes)
    model.compile()
    model.fit(*generate_dataset(count, num_classes, shape), epochs=5, verbose=0)
    assert model.evaluate(*generate_dataset(104, num_classes, shape, seed=1), verbose=0)[1] > 0.9


@pytest.mark.slow
def test_collapse_is_reported_with_a_cause():
    model = kc.CapsNet((8, 8, 1), 4)
    stem = model.get_layer("stem_0")
    stem.bias.assign(np.full(stem.bias.shape, -100))  # every ReLU outputs zero
    model.compile()
    with pytest.warns(kc.callbacks.CollapseWarning, match="collapsed.*likely cause"):
        model.fit(*generate_glyphs(400, 4, (8, 8, 1)), epochs=2, verbose=0)


@pytest.mark.slow
def test_multi_label_classes_are_scored_and_reconstructed_separately():
    multi_hot = np.random.default_rng(0).random((960, 4)) < 0.4
    stripes = np.eye(4).repeat(3, axis=1)[:, :, None, None] * np.ones((12, 1))  # class k is the k-th band of rows
    x = np.tensordot(multi_hot, stripes, 1)
    model = kc.CapsNet((12, 12, 1), 4, multi_label=True, reconstruction_weight=0.01)
    model.compile()
    history = model.fit(x, multi_hot, epochs=6, verbose=0).history
    assert min(history[name][-1] for name in ("accuracy", "precision", "recall")) > 0.97
    two_class_image = (stripes[0] + stripes[2])[None]
    assert (model.predict(two_class_image, verbose=0) > 0.5).tolist() == [[True, False, True, False]]
    for label in (0, 2):
        assert np.abs(model.reconstruct(two_class_image, [label]) - stripes[label]).mean() < 0.1


@pytest.mark.slow
def test_streamed_batches_are_validated_during_training():
    x, y = generate_glyphs(1200, 3, (8, 8, 1))
    y[-1] = 9  # beyond the examples that are validated before training
    model = kc.CapsNet((8, 8, 1), 3)
    model.compile()
    with pytest.raises(ValueError, match="Label 9 "):
        model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(200), verbose=0)
    with pytest.raises(ValueError, match="batch axis"):
        model.fit(tf.data.Dataset.from_tensor_slices((x, y)), verbose=0)
    generator = ((x[start : start + 100], y[start : start + 100]) for start in range(0, 1100, 100))
    assert np.isfinite(model.fit(generator, steps_per_epoch=11, verbose=0).history["loss"]).all()


@pytest.mark.parametrize("is_frozen", [True, False])
def test_backbone_weights_change_only_if_trainable(is_frozen):
    backbone = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Conv2D(16, 5, activation="relu")])
    backbone.trainable = not is_frozen
    initial_kernel = backbone.get_weights()[0]
    model = kc.CapsNet((8, 8, 1), 2, backbone=backbone)
    model.compile()
    assert model.fit(*generate_glyphs(320, 2, (8, 8, 1)), epochs=4, verbose=0).history["accuracy"][-1] > 0.9
    assert np.array_equal(initial_kernel, backbone.get_weights()[0]) == is_frozen


@pytest.mark.slow
def test_fit_and_predict_run_under_xla():
    model = kc.CapsNet((8, 8, 1), 3, architecture={"stem": [[8, (3, 3), (2, 2)]]})  # XLA convolves slowly on a CPU
    model.compile(jit_compile=True)
    x, y = generate_glyphs(32, 3, (8, 8, 1))
    losses = model.fit(x, y, epochs=3, verbose=0).history["loss"]
    assert model.jit_compile and losses[-1] < losses[0]
    np.testing.assert_allclose(model.predict(x, verbose=0), model(x)["scores"], atol=1e-4)


def test_array_inputs_disable_tf_data_autotuning(monkeypatch):
    autotune_flags, original_iter = [], tf.data.Dataset.__iter__
    monkeypatch.setattr(
        tf.data.Dataset,
        "__iter__",
        lambda self: autotune_flags.append(self.options().autotune.enabled) or original_iter(self),
    )
    model, (x, y) = kc.CapsNet((8, 8, 1), 3), generate_glyphs(40, 3, (8, 8, 1))
    model.compile()
    for call in (lambda: model.fit(x, y, validation_split=0.2), lambda: model.evaluate(x, y), lambda: model.predict(x)):
        call()
        assert set(autotune_flags) == {False}
        autotune_flags.clear()
