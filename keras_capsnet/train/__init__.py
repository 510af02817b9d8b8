"""Resumable training from a recipe into a run directory."""

from keras_capsnet.train.run import train

__all__ = ["train"]
