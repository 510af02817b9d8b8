"""Validation, scaling and augmentation of a model's inputs."""

from keras_capsnet.preprocessing.preprocessor import Preprocessor, scale_to_unit
from keras_capsnet.preprocessing.validation import InputValidator

__all__ = ["InputValidator", "Preprocessor", "scale_to_unit"]
