"""The linear baseline of regression."""

import warnings

import numpy as np
from sklearn.cross_decomposition import PLSRegression

from keras_capsnet.evaluation.baseline import Baseline


class PartialLeastSquaresBaseline(Baseline):
    """Partial least squares regression. Its hyperparameter is the number of components."""

    title, candidates, default = "partial least squares", (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 25), 1

    def fit_predict(self, x: np.ndarray, y: np.ndarray, x_test: np.ndarray, hyperparameter: float) -> np.ndarray:
        # Components beyond the rank of the inputs would fit rounding errors.
        rank = np.linalg.matrix_rank(x[: 4 * max(self.candidates)] - x.mean(axis=0)) if len(x) > 1 else 0
        if not (component_count := min(int(hyperparameter), rank, len(x) - 1)):
            return np.tile(y.mean(axis=0), (len(x_test), 1))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about convergence and exact fits
            model = PLSRegression(component_count).fit(x.astype(float), y.astype(float))
        return model.predict(x_test.astype(float)).astype("float32")

    def compute_error(self, predictions: np.ndarray, y: np.ndarray) -> float:
        return float(np.square(predictions - y, dtype=float).sum())

    def to_outputs(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        return {"value": predictions}

    def count_params(self, feature_count: int) -> int:
        return (feature_count + 1) * self.target.size
