"""Matching a dataset's class names to the model's, and Keras metrics on capsule lengths."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics
from synthetic_data import generate_glyphs, save_class_directories

import keras_capsnet as kc
from keras_capsnet.tasks.classification import class_order
from keras_capsnet.tasks.classification.target import create_target

SHAPE, NAMES = (16, 16, 3), ["2", "10", "1"]
X, Y = generate_glyphs(30, 3, SHAPE, seed=3)


def load_directory(directory, **options):
    return keras.utils.image_dataset_from_directory(directory, image_size=SHAPE[:2], verbose=False, **options)


@pytest.fixture
def named_model(trained_model):
    """A copy of `trained_model` whose class names are in neither lexicographic nor numeric order."""
    model = kc.CapsNet(SHAPE, 3, class_names=NAMES)
    model.set_weights(trained_model.get_weights())
    model.compile()
    return model


@pytest.mark.parametrize("label_mode", ["int", "categorical"])
def test_evaluate_matches_classes_by_name(named_model, label_mode, tmp_path):
    expected = named_model.evaluate(X, Y, verbose=0)
    dataset = load_directory(save_class_directories(tmp_path, X, Y, NAMES), label_mode=label_mode)
    transformed = dataset.map(lambda x, y: (x + 0, y)).cache().prefetch(1)
    for variant in (dataset, transformed):
        assert named_model.evaluate(variant, verbose=0) == pytest.approx(expected, rel=1e-3) and expected[1] > 0.9


def test_subset_of_classes_and_image_data_generator_match_by_name(named_model, tmp_path):
    directory = save_class_directories(tmp_path, X[Y < 2], Y[Y < 2], NAMES)
    expected = named_model.evaluate(X[Y < 2], Y[Y < 2], verbose=0)
    flow = tf.keras.preprocessing.image.ImageDataGenerator().flow_from_directory(directory, SHAPE[:2])
    for dataset in (
        load_directory(directory, label_mode="binary"),
        flow,
        kc.data.load(directory, validation_share=0, test_share=0).train,
    ):
        assert named_model.evaluate(dataset, verbose=0)[1] == pytest.approx(expected[1])


def test_fit_adopts_class_names_and_saves_them_with_the_weights(tmp_path):
    model = kc.CapsNet(SHAPE, 3, architecture={"stem": [[4, 3, 2]]})
    model.compile()
    model.fit(load_directory(save_class_directories(tmp_path / "images", X, Y, NAMES)).prefetch(1), verbose=0)
    model.save_weights(path := tmp_path / "model.weights.h5")
    restored = kc.load_model(path, like=kc.CapsNet(SHAPE, 3))
    assert model.class_names == restored.class_names == ("1", "10", "2")
    with pytest.raises(kc.UserError, match="another order"):
        kc.CapsNet(SHAPE, 3, class_names=NAMES).load_weights(path)


@pytest.mark.parametrize(
    ("model_names", "dataset_names", "expected"),
    [
        ("abc", "cab", [2, 0, 1]),
        ("abc", "xyz", None),
        ("012", "123", None),
        ("abc", "201", [2, 0, 1]),
        ("abc", "c", [2]),
    ],
)
def test_match_class_order_maps_names_and_rejects_unknown_classes(model_names, dataset_names, expected):
    dataset = tf.data.Dataset.from_tensors(([0.0], [0]))
    dataset.class_names = list(dataset_names)
    assert class_order.match_class_order(dataset, create_target(3, model_names)) == expected
    assert class_order.get_class_names(dataset.map(lambda x, y: (x, 2 - y))) is None
    dataset.class_names = ["b", "x", "a"]
    with pytest.raises(kc.UserError, match="include 'x'"):
        class_order.match_class_order(dataset, create_target(3, "abc"))


def compute_metric(metric, labels, scores):
    adapted = kc.metrics.adapt_metric_to_labels(metric, multi_label=False)
    adapted = keras.metrics.deserialize(keras.metrics.serialize(adapted))
    adapted.update_state(labels, scores.astype("float32"))
    return np.asarray(adapted.result())


@pytest.mark.parametrize("one_hot", [False, True])
def test_binary_metrics_match_scikit_learn(one_hot):
    rng, y = np.random.default_rng(0), (np.arange(400) % 10 == 0).astype(int)
    scores = rng.uniform(0, 0.6, (400, 2)) + 0.1 * np.eye(2)[y] + [0.1, 0]
    predicted, labels = scores.argmax(axis=1), np.eye(2)[y] if one_hot else y
    cases = [
        (keras.metrics.Recall(), metrics.recall_score(y, predicted)),
        ("precision", metrics.precision_score(y, predicted)),
        (keras.metrics.Recall(class_id=0), metrics.recall_score(y, predicted, pos_label=0)),
        (keras.metrics.Recall(thresholds=0.3), metrics.recall_score(y, scores[:, 1] > 0.3)),
        (keras.metrics.FalsePositives(), metrics.confusion_matrix(y, predicted)[0, 1]),
        (keras.metrics.BinaryAccuracy(), metrics.accuracy_score(y, predicted)),
        (keras.metrics.BinaryIoU([1]), metrics.jaccard_score(y, predicted)),
        (keras.metrics.MeanIoU(2), metrics.jaccard_score(y, predicted, average="macro")),
        (keras.metrics.F1Score("macro"), metrics.f1_score(y, predicted, average="macro")),
        (keras.metrics.AUC(2000), metrics.roc_auc_score(y, scores[:, 1])),
    ]
    for metric, expected in cases:
        assert compute_metric(metric, labels, scores) == pytest.approx(expected, abs=1e-3), metric


def test_multiclass_metrics_count_the_predicted_class():
    scores, y = np.random.default_rng(0).uniform(0, 0.4, (60, 4)), np.arange(60) % 4
    expected = metrics.precision_score(y, scores.argmax(axis=1), labels=[2], average="macro")
    assert compute_metric(keras.metrics.Precision(class_id=2), y, scores) == pytest.approx(expected)
    expected = metrics.recall_score(y, scores.argmax(axis=1), average="micro")
    assert compute_metric(keras.metrics.Recall(), y, scores) == pytest.approx(expected)
