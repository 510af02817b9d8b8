"""Synthetic inputs that a calibrated classifier rates as familiar, on which its exports are verified."""

from typing import Any

import keras
import numpy as np
import scipy.ndimage
import tensorflow as tf

from keras_capsnet.ops.fused.substitution import disable_kernels
from keras_capsnet.schema import map_inputs

_INPUT_COUNT, _MAX_STEPS, _STEP_SIZE = 4, 150, 0.3


class _Optimizer:
    """Adam on one input, with a smoothed gradient because real inputs are smooth."""

    def __init__(self, example_shape: tuple[int, ...]) -> None:
        shape = (_INPUT_COUNT, *example_shape)
        self._axes = tuple(range(1, len(shape)))
        brightness = np.expand_dims(np.linspace(0.05, 0.65, _INPUT_COUNT), self._axes)
        self.values = (brightness + np.random.default_rng(0).uniform(-0.05, 0.05, shape)).astype("float32")
        self._momentum, self._velocity = np.zeros((2, *shape), "float32")

    def apply_gradient(self, gradient: np.ndarray, decay: float) -> None:
        gradient = scipy.ndimage.gaussian_filter(np.nan_to_num(gradient), decay, axes=self._axes[:-1])
        gradient /= np.sqrt(np.mean(gradient**2, self._axes, keepdims=True)) + 1e-20
        self._momentum = 0.8 * self._momentum + 0.2 * gradient
        self._velocity = 0.95 * self._velocity + 0.05 * gradient**2
        self.values = np.clip(self.values - _STEP_SIZE * decay * self._momentum / np.sqrt(self._velocity + 1e-8), 0, 1)


def find_familiar_inputs(model: Any) -> Any:
    """Minimize the anomaly score until an input is `known`, and return the most familiar one first.

    Random inputs all have a familiarity of zero, which would hide a defect in that output.
    """
    compute_features, calibration = model.create_function(model.get_calibration_tensors()), model.calibration

    @tf.function(autograph=False)
    def compute_gradients(unit_inputs: Any) -> tuple[tf.Tensor, Any]:
        with tf.GradientTape() as tape, disable_kernels():
            tape.watch(unit_inputs)
            features = compute_features(model.preprocessor.denormalize(unit_inputs))
            scores = calibration.compute_anomaly_score(features, model.target)
        return scores, tape.gradient(scores, unit_inputs, unconnected_gradients="zero")

    optimizers = map_inputs(lambda schema: _Optimizer(schema.shape), model.reads)
    for decay in np.linspace(1, 0, _MAX_STEPS).tolist():
        scores, gradients = compute_gradients(map_inputs(lambda each: each.values, optimizers))
        scores = np.nan_to_num(scores)
        if np.interp(scores.min(), *calibration.detector.knots) > 2 * calibration.known_threshold:
            break
        map_inputs(lambda each, gradient, decay=decay: each.apply_gradient(gradient, decay), optimizers, gradients)
    inputs = model.preprocessor.denormalize(map_inputs(lambda each: each.values[np.argsort(scores)], optimizers))
    return map_inputs(keras.ops.convert_to_numpy, inputs)
