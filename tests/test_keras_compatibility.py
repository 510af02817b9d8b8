"""Standard Keras workflows work with `CapsNet`."""

import keras
import numpy as np
import pandas as pd
import processes
import pytest
import sklearn.metrics
import tensorflow as tf
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from synthetic_data import generate_glyphs, generate_sinusoids

import keras_capsnet as kc

SHAPE = (8, 8, 1)
X, Y = generate_glyphs(192, 3, SHAPE)


def build_small_model(num_classes=3, **options):
    return kc.CapsNet(SHAPE, num_classes, architecture={"stem": [[16, 3, 2]], "decoder_units": [16]}, **options)


def build_compiled_model(**options):
    model = build_small_model(**options)
    model.compile()
    return model


def compute_accuracy(model, x=X, y=Y):
    return np.mean(model.predict(x, verbose=0).argmax(axis=1) == y)


# Learning rate


@pytest.mark.slow
def test_model_loaded_from_checkpoint_resumes_at_the_peak_learning_rate(tmp_path):
    build_compiled_model().fit(
        X[:8], Y[:8], verbose=0, callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "last.keras")]
    )
    model = keras.models.load_model(tmp_path / "last.keras")
    assert float(model.optimizer.current_rate) == pytest.approx(0.006)
    model.fit(((X[start : start + 32], Y[start : start + 32]) for start in 10 * [*range(0, 192, 32)]), verbose=0)
    assert compute_accuracy(model) > 0.9


@pytest.mark.parametrize(
    "callback",
    [
        keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=0, min_delta=10),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2 if epoch else rate),
    ],
    ids=type,
)
def test_keras_schedule_callbacks_override_one_cycle_for_one_fit(callback):
    model, rates = build_compiled_model(), []
    rate_recorder = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: rates.append(float(model.optimizer.current_rate))
    )
    model.fit(X[:8], Y[:8], epochs=4, verbose=0, callbacks=[callback, rate_recorder])
    assert rates[0] == pytest.approx(0.006) and rates[3] == pytest.approx(rates[2] / 2)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.006)


def test_changing_the_learning_rate_in_a_callback_scales_one_cycle():
    model = build_compiled_model()

    def halve_learning_rate(*_):
        model.optimizer.learning_rate.assign(model.optimizer.learning_rate / 2)

    model.fit(
        X[:8], Y[:8], epochs=3, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=halve_learning_rate)]
    )
    assert float(model.optimizer.learning_rate) == pytest.approx(0.006 / 8)


def test_one_cycle_scales_the_update_and_the_weight_decay():
    optimizer = kc.optimizers.OneCycleAdam(0.1, warmup=0.5, weight_decay=1.0)
    weight = keras.Variable([2.0], name="kernel")
    optimizer.plan_cycle(10)  # the first step uses a tenth of the learning rate
    optimizer.apply([tf.ones(1)], [weight])
    assert float(weight[0]) == pytest.approx(2 - 0.01 * 2 - 0.01, abs=1e-5)


# Batch normalization


@pytest.mark.parametrize("has_validation", [True, False])
def test_short_fit_recomputes_batch_norm_statistics_for_the_final_weights(has_validation):
    x, model = (200 + X // 16).astype("uint8"), build_compiled_model()
    early_stopping = keras.callbacks.EarlyStopping(
        "val_loss" if has_validation else "loss", patience=3, restore_best_weights=True
    )
    model.fit(x, Y, epochs=3, validation_data=(x, Y) if has_validation else None, verbose=0, callbacks=[early_stopping])
    np.testing.assert_allclose(model.predict(x, verbose=0), model(x, training=True)["scores"], atol=1e-3)


# Metrics and losses


@pytest.mark.slow
def test_metrics_and_losses_are_invariant_to_label_encoding(tmp_path):
    y, model = Y % 2, build_small_model(2)
    label_size_metric = keras.metrics.MeanMetricWrapper(lambda y_true, _: keras.ops.size(y_true), name="values")
    builtin_metrics = [
        keras.metrics.AUC(name="auc"),
        keras.metrics.Recall(class_id=1, name="recall"),
        "mae",
        "acc",
        keras.metrics.F1Score("macro"),
    ]
    model.compile(loss="mse", metrics=[*builtin_metrics, label_size_metric], weighted_metrics=["binary_accuracy"])
    model.fit(X, y, epochs=2, verbose=0, callbacks=[keras.callbacks.EarlyStopping("auc")])
    index_logs, column_logs, one_hot_logs = (
        model.evaluate(X, encoded_labels, verbose=0, return_dict=True)
        for encoded_labels in (y, y[:, None], np.eye(2)[y])
    )
    # Labels arrive unconverted.
    assert (index_logs.pop("values"), column_logs.pop("values"), one_hot_logs.pop("values")) == (
        32,
        32,
        64,
    )
    assert index_logs == pytest.approx(one_hot_logs) and column_logs == pytest.approx(one_hot_logs)
    scores = model.predict(X, verbose=0)
    assert one_hot_logs["auc"] == pytest.approx(sklearn.metrics.roc_auc_score(y, scores[:, 1]), abs=0.01)
    assert one_hot_logs["mae"] == pytest.approx(np.abs(np.eye(2)[y] - scores).mean(), rel=1e-4)

    model.compile()
    logs_by_encoding = [
        model.evaluate(X, encoded_labels, verbose=0) for encoded_labels in (y, y[:, None], np.eye(2)[y], y[:, None], y)
    ]
    np.testing.assert_allclose(logs_by_encoding, logs_by_encoding[:1] * 5, rtol=1e-5)

    model.compile(
        loss={"scores": "mse"}, metrics={"scores": [keras.metrics.AUC(name="auc"), "sparse_categorical_accuracy"]}
    )
    model.save(tmp_path / "model.keras")
    restored_logs = keras.models.load_model(tmp_path / "model.keras").evaluate(X, y, verbose=0, return_dict=True)
    assert (restored_logs["auc"], restored_logs["sparse_categorical_accuracy"]) == pytest.approx(
        (one_hot_logs["auc"], one_hot_logs["acc"])
    )


# Data


def test_infinite_iterator_with_len_defines_the_epoch_length():
    flow, model = tf.keras.preprocessing.image.ImageDataGenerator().flow(X[:64], Y[:64]), build_compiled_model()
    overrun_check = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: batch < 2 or pytest.fail("the epoch exceeded len(flow) batches")
    )
    model.fit(flow, epochs=2, validation_data=flow, verbose=0, callbacks=[overrun_check])
    assert int(model.optimizer.iterations) == 4 and model.predict(flow, verbose=0).shape == (64, 3)


def test_data_frame_columns_are_matched_by_name_and_standardized(tmp_path):
    x, y = load_wine(return_X_y=True, as_frame=True)
    model = kc.CapsNet((13,), 3)
    model.compile()
    model.fit(x[::2], y[::2], epochs=20, verbose=0)
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    assert compute_accuracy(model, x[1::2][x.columns[::-1]], y[1::2]) > 0.9
    np.testing.assert_allclose([model.reads.means, model.reads.stds], [x[::2].mean(), x[::2].std(ddof=0)], rtol=1e-3)
    with pytest.raises(ValueError, match="lack the columns proline"):
        model.predict(x.drop(columns="proline"))
    with pytest.raises(ValueError, match=r"column 1 has median .* but its training mean was 13"):
        model.predict(pd.DataFrame(x.to_numpy()[:, ::-1], columns=x.columns))


@pytest.mark.slow
def test_scikit_learn_cross_validation_works_through_the_keras_wrapper():
    wrapper = keras.wrappers.SKLearnClassifier(lambda X, y: build_compiled_model())
    x, y = generate_sinusoids(192, 3, SHAPE)
    names, settings = np.array(["a", "b", "c"])[y], {"epochs": 15, "verbose": 0}
    assert cross_val_score(wrapper, x.reshape(len(x), -1), names, cv=2, params=settings).min() > 0.85


# Cloning and composition


def test_clone_and_h5_round_trip_preserve_scores(trained_model, tmp_path):
    x = generate_glyphs(4, 3, (16, 16, 3))[0].astype("float32")
    (clone := keras.models.clone_model(trained_model)).set_weights(trained_model.get_weights())
    np.testing.assert_allclose(clone(x)["scores"], trained_model(x)["scores"], atol=1e-6)
    trained_model.save(tmp_path / "model.h5")
    restored = keras.models.load_model(tmp_path / "model.h5")
    np.testing.assert_allclose(restored.predict(x, verbose=0), trained_model(x)["scores"], atol=1e-5)
    assert (restored.class_names, restored.value_range) == (trained_model.class_names, (0, 255))
    assert np.isfinite(restored.train_on_batch(x, np.arange(4) % 3)).all()


def test_model_nested_in_sequential_trains_adapts_scaling_and_reloads(tmp_path):
    with pytest.raises(kc.UserError, match=r"Sequential needs .* return_dict=False"):
        keras.Sequential([keras.Input(SHAPE), build_small_model()])
    inner = build_small_model(reconstruction_weight=0, return_dict=False)
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.GaussianNoise(0.0), inner])
    model.compile(keras.optimizers.Adam(0.01), kc.losses.MarginLoss())
    model.fit(X, Y, epochs=15, verbose=0)
    assert compute_accuracy(model) > 0.9 and inner.value_range == (0, 255)
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(keras.models.load_model(tmp_path / "model.keras")(X), inner(X), atol=1e-5)


def test_model_nested_in_time_distributed_scores_each_frame(trained_model):
    x = generate_glyphs(6, 3, (16, 16, 3))[0].astype("float32")
    with pytest.raises(kc.UserError, match=r"TimeDistributed needs .* return_dict=False"):
        keras.layers.TimeDistributed(trained_model)(keras.Input((3, 16, 16, 3)))
    frame_model = trained_model.from_config({**trained_model.get_config(), "return_dict": False})
    frame_model.set_weights(trained_model.get_weights())
    video_model = keras.Sequential([keras.Input((3, 16, 16, 3)), keras.layers.TimeDistributed(frame_model)])
    scores = video_model.predict(x.reshape(2, 3, 16, 16, 3), verbose=0)
    np.testing.assert_allclose(scores.reshape(6, 3), trained_model(x)["scores"], atol=1e-4)


def test_custom_training_step_adapts_scaling_to_the_first_batch():
    model = build_small_model()
    step = tf.function(lambda x: model(x, training=True)["scores"])
    step(tf.constant(X, tf.float32) * 16)
    step(tf.constant(X, tf.float32))
    assert model.value_range == (16.0 * X.min(), 16.0 * X.max()) and model.reads.black_and_white == (0, 65535)


@pytest.mark.slow
def test_subpackages_are_accessible_after_importing_the_package():
    processes.run_python(
        "import keras_capsnet as kc; kc.train.train, kc.recipe.Recipe, kc.evaluation, kc.presets.Architecture"
    )
