"""Statistics that are fitted on held-out examples after training: probabilities, intervals and anomaly scores."""

from keras_capsnet.calibration.calibrator import MAX_EXAMPLES, Calibration, Calibrator

__all__ = ["MAX_EXAMPLES", "Calibration", "Calibrator"]
