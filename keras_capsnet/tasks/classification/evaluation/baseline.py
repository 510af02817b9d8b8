"""The linear baseline of classification."""

import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression

from keras_capsnet.evaluation.baseline import Baseline

_MAX_ITERATIONS = 200


class LogisticBaseline(Baseline):
    """Logistic regression. Its hyperparameter is the inverse L2 strength, selected by the Brier score."""

    title, candidates, default = "the logistic regression", (0.001, 0.01, 0.1, 1.0, 10.0), 1.0

    def fit_predict(self, x: np.ndarray, y: np.ndarray, x_test: np.ndarray, hyperparameter: float) -> np.ndarray:
        def fit_predict_multiclass(labels: np.ndarray, num_classes: int) -> np.ndarray:
            probabilities, classes = np.zeros((len(x_test), num_classes), "float32"), np.unique(labels)
            class_weight = "balanced" if self.balanced else None
            model = LogisticRegression(alpha=1 / hyperparameter, class_weight=class_weight, max_iter=_MAX_ITERATIONS)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # about convergence and rare classes
                probabilities[:, classes] = model.fit(x, labels).predict_proba(x_test) if len(classes) > 1 else 1
            return probabilities

        if self.target.multi_label:
            return np.stack([fit_predict_multiclass(column.astype(int), 2)[:, 1] for column in y.T], axis=1)
        return fit_predict_multiclass(y, self.target.size)

    def compute_error(self, predictions: np.ndarray, y: np.ndarray) -> float:
        return float(np.square(predictions - self.target.find_present(y)).sum())

    def to_outputs(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        return {"scores": predictions, "probabilities": predictions}

    def count_params(self, feature_count: int) -> int:
        return (feature_count + 1) * (1 if self.target.size == 2 and not self.target.multi_label else self.target.size)
