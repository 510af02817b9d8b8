"""Hyperparameter search over routing iterations and other settings, with keras-tuner."""

from keras_capsnet.tuning.hypermodel import CapsNetHyperModel, load_best_model

__all__ = ["CapsNetHyperModel", "load_best_model"]
