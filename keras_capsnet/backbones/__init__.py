"""Feature extractors: one module for each preset, and the `Backbone` that builds any of them."""

from keras_capsnet.backbones.architecture import Architecture
from keras_capsnet.backbones.backbone import Backbone
from keras_capsnet.backbones.preset import Preset

__all__ = ["Architecture", "Backbone", "Preset"]
