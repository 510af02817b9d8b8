"""Capsule networks (Sabour, Frosst and Hinton, 2017) as ordinary Keras layers."""

import importlib
from typing import Any

from keras_capsnet.support import startup
from keras_capsnet.support.errors import UserError

__version__ = "0.9.0"
__all__ = [
    "CapsDetector",
    "CapsNet",
    "CapsRegressor",
    "ConvDetector",
    "ConvNet",
    "ConvRegressor",
    "UserError",
    "callbacks",
    "layers",
    "load_model",
    "losses",
    "metrics",
    "ops",
    "optimizers",
    "presets",
    "routing",
]

startup.enable_bfc_allocator()

# Importing these registers them for `keras.models.load_model`. The command line imports them itself, later, so that it
# can answer --help at once and start TensorFlow quietly.
if not startup.is_cli_process():
    from keras_capsnet import callbacks, layers, losses, metrics, ops, optimizers, presets, routing
    from keras_capsnet.tasks.classification import CapsNet, ConvNet
    from keras_capsnet.tasks.detection import CapsDetector, ConvDetector
    from keras_capsnet.tasks.regression import CapsRegressor, ConvRegressor
    from keras_capsnet.tasks.serialization import load_model


def __getattr__(name: str) -> Any:
    """Import on first use what is slow to import or needs TensorFlow, so that the layers run without it."""
    if name in (
        "comparison",
        "data",
        "evaluation",
        "explain",
        "export",
        "plots",
        "recipe",
        "report",
        "train",
        "tuning",
    ):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "export_saved_model":
        return importlib.import_module(f"{__name__}.export").export_saved_model
    if name == "compare":
        return importlib.import_module(f"{__name__}.comparison").compare
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
