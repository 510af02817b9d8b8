"""Comparing capsule networks with other models on the same folds, with a significance test."""

from keras_capsnet.comparison.results import Comparison
from keras_capsnet.comparison.run import compare

__all__ = ["Comparison", "compare"]
