"""The command-line interface."""

from keras_capsnet.cli.main import main

__all__ = ["main"]
