"""Capsule layers and their supporting layers. Each can be used on its own in any Keras model."""

from keras_capsnet.layers.capsule_angle import CapsuleAngle
from keras_capsnet.layers.capsule_length import CapsuleLength
from keras_capsnet.layers.capsule_mask import CapsuleMask
from keras_capsnet.layers.column_scaling import ColumnScaling
from keras_capsnet.layers.conv_capsules import ConvCapsules
from keras_capsnet.layers.depthwise_capsules import DepthwiseCapsules
from keras_capsnet.layers.feature_maps import FeatureMaps
from keras_capsnet.layers.input_scaling import InputScaling
from keras_capsnet.layers.overlay_decoder import OverlayDecoder
from keras_capsnet.layers.primary_capsules import PrimaryCapsules
from keras_capsnet.layers.random_turn import RandomTurn
from keras_capsnet.layers.reconstruction_decoder import ReconstructionDecoder
from keras_capsnet.layers.routed_capsules import RoutedCapsules
from keras_capsnet.layers.turning_capsules import TurningCapsules
from keras_capsnet.layers.turning_feature_maps import TurningFeatureMaps
from keras_capsnet.layers.turning_primary_capsules import TurningPrimaryCapsules

__all__ = [
    "CapsuleAngle",
    "CapsuleLength",
    "CapsuleMask",
    "ColumnScaling",
    "ConvCapsules",
    "DepthwiseCapsules",
    "FeatureMaps",
    "InputScaling",
    "OverlayDecoder",
    "PrimaryCapsules",
    "RandomTurn",
    "ReconstructionDecoder",
    "RoutedCapsules",
    "TurningCapsules",
    "TurningFeatureMaps",
    "TurningPrimaryCapsules",
]
