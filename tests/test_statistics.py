"""Evaluation metrics, confidence intervals, and the error rates of the significance test."""

import numpy as np
import pytest
import scipy.spatial
import scipy.stats
import sklearn.metrics

from keras_capsnet.tasks.classification.evaluation import metrics, significance
from keras_capsnet.tasks.classification.evaluation.metrics import LabeledPredictions


def create_predictions(labels, probabilities):
    one_hot = np.eye(probabilities.shape[1], dtype=bool)
    return LabeledPredictions(one_hot[labels], one_hot[probabilities.argmax(axis=1)], probabilities, False)


def create_binary_predictions(labels, predicted):
    return create_predictions(labels, np.eye(2)[predicted.astype(int)])


@pytest.mark.parametrize("class_count", [2, 4])
def test_metrics_match_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=200) * (rng.random(200) < 0.7)
    weights = rng.integers(1, 5, (200, class_count)) + 2 * np.eye(class_count)[labels]  # with ties
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    predicted, actual = probabilities.argmax(axis=1), metrics.compute_metrics(create_predictions(labels, probabilities))
    auc_scores, average = (probabilities[:, 1], "binary") if class_count == 2 else (probabilities, "macro")
    assert actual == pytest.approx(
        {
            "accuracy": sklearn.metrics.accuracy_score(labels, predicted),
            "balanced_accuracy": sklearn.metrics.balanced_accuracy_score(labels, predicted),
            "auc": sklearn.metrics.roc_auc_score(labels, auc_scores, multi_class="ovr"),
            "macro_f1": sklearn.metrics.f1_score(labels, predicted, average="macro"),
            "sensitivity": sklearn.metrics.recall_score(labels, predicted, average=average),
            "specificity": np.mean(
                [np.mean(predicted[labels != k] != k) for k in range(class_count == 2, class_count)]
            ),
        }
    )


def test_intervals_match_wilson_and_count_duplicates_once():
    labels, rows = np.arange(60) % 2, np.arange(60)
    for error_count in (0, 12):
        binary_predictions = create_binary_predictions(labels, labels ^ (rows < error_count))
        original_intervals = metrics.compute_confidence_intervals([binary_predictions], rows)
        wilson = scipy.stats.binomtest(60 - error_count, 60).proportion_ci(method="wilson")
        assert original_intervals["accuracy"][1:] == pytest.approx(wilson, abs=0.005)
    duplicated_intervals = metrics.compute_confidence_intervals(
        [binary_predictions.take(np.tile(rows, 5))], np.tile(rows, 5)
    )
    np.testing.assert_allclose(list(duplicated_intervals.values()), list(original_intervals.values()))


def test_auc_interval_width_matches_the_sampling_distribution():
    rng, labels = np.random.default_rng(0), np.arange(120) % 3 == 0
    scores = scipy.stats.norm.cdf(rng.normal(size=(300, 120)) + labels)
    samples = [
        create_predictions(labels.astype(int), np.stack([1 - positive_scores, positive_scores], axis=1))
        for positive_scores in scores
    ]
    aucs = [metrics.compute_metrics(replicate)["auc"] for replicate in samples]
    _, low, high = metrics.compute_confidence_intervals([samples[np.argsort(aucs)[150]]], np.arange(120))["auc"]
    assert high - low == pytest.approx(2 * 1.96 * np.std(aucs), rel=0.15)


def estimate_rejection_rate(simulate_trial, trial_count=400):
    """Return the fraction of simulated trials in which the difference is significant."""
    rng = np.random.default_rng(0)
    test_results = [significance.compare_balanced_accuracy(*simulate_trial(rng)) for _ in range(trial_count)]
    assert all(
        test_result.is_significant == (test_result.low > 0 or test_result.high < 0) for test_result in test_results
    )
    return np.mean([test_result.is_significant for test_result in test_results])


def simulate_random_group_labels(rng):
    """Cross-validate a linear model and a nearest-neighbor model on 40 groups with uninformative labels."""
    groups = np.repeat(np.arange(40), 8)
    x = rng.normal(size=(40, 10))[groups] + 0.3 * rng.normal(size=(320, 10))
    labels, folds = (groups < 12).astype(int), groups % 5
    linear_predictions, nearest_predictions = np.zeros((2, 320), int)
    for test_mask in np.equal.outer(range(5), folds):
        linear_predictions[test_mask] = (
            x[test_mask] @ np.linalg.lstsq(x[~test_mask], 2.0 * labels[~test_mask] - 1, rcond=None)[0] > 0
        )
        nearest_predictions[test_mask] = labels[~test_mask][
            scipy.spatial.distance.cdist(x[test_mask], x[~test_mask]).argmin(axis=1)
        ]
    return (
        create_binary_predictions(labels, linear_predictions),
        create_binary_predictions(labels, nearest_predictions),
        groups,
        folds,
        True,
    )


def create_two_model_trial(accuracies, are_folds, seed_std):
    """Return a simulation of two models on 500 examples.

    Each model uses a common per-example difficulty with probability 0.5. Accuracy varies between training runs with
    standard deviation `seed_std`.
    """
    rows = np.arange(500) if are_folds else np.tile(np.arange(500), 3)
    labels, runs = rows % 2, rows // 2 % 5 if are_folds else np.arange(1500) // 500

    def simulate_trial(rng):
        difficulty = rng.random(500)[rows]

        def simulate_predictions(accuracy):
            model_difficulty = np.where(rng.random(len(rows)) < 0.5, difficulty, rng.random(len(rows)))
            return create_binary_predictions(
                labels, labels ^ (model_difficulty > accuracy + seed_std * rng.normal(size=5)[runs])
            )

        return *map(simulate_predictions, accuracies), rows, runs, are_folds

    return simulate_trial


def test_false_positive_rate_holds_with_random_group_labels():
    assert estimate_rejection_rate(simulate_random_group_labels) <= metrics.SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("are_folds", [True, False])
def test_false_positive_rate_holds_for_two_seeds_of_one_model(are_folds):
    assert (
        estimate_rejection_rate(create_two_model_trial((0.8, 0.8), are_folds, seed_std=0.02))
        <= metrics.SIGNIFICANCE_LEVEL
    )


@pytest.mark.parametrize("are_folds", [True, False])
def test_ten_point_difference_on_500_examples_is_detected(are_folds):
    assert estimate_rejection_rate(create_two_model_trial((0.85, 0.75), are_folds, seed_std=0), 200) >= 0.8


def create_imbalanced_trial(minority_count, are_folds, rates=((0.85, 0.80), (0.66, 0.99)), row_count=300):
    """Return a simulation of two models with equal balanced accuracy but different sensitivity and specificity."""
    rows = np.arange(row_count) if are_folds else np.tile(np.arange(row_count), 3)
    labels, runs = (rows < minority_count).astype(int), rows % 5 if are_folds else np.arange(len(rows)) // row_count

    def simulate_trial(rng):
        errors = (rng.random(row_count)[rows] > np.where(labels, *pair) for pair in rates)
        return *(create_binary_predictions(labels, labels ^ is_error) for is_error in errors), rows, runs, are_folds

    return simulate_trial


@pytest.mark.parametrize("are_folds", [True, False])
@pytest.mark.parametrize("minority_count", [2, 5, 10, 30])
def test_false_positive_rate_holds_with_a_small_minority_class(minority_count, are_folds):
    assert (
        estimate_rejection_rate(create_imbalanced_trial(minority_count, are_folds), 1000) <= metrics.SIGNIFICANCE_LEVEL
    )


def test_difference_is_not_significant_with_few_groups_regardless_of_row_count():
    rows = np.arange(400)
    all_correct = create_binary_predictions(rows % 2, rows % 2)
    all_incorrect = create_binary_predictions(rows % 2, 1 - rows % 2)
    assert significance.compare_balanced_accuracy(all_correct, all_incorrect, rows, rows // 100, True).is_significant
    grouped_result = significance.compare_balanced_accuracy(all_correct, all_incorrect, rows // 100, rows // 100, True)
    assert grouped_result.value == pytest.approx(1) and not grouped_result.is_significant
    assert significance.compare_balanced_accuracy(all_correct, all_correct, rows, rows // 100, True).p == 1
