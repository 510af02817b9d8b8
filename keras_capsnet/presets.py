"""The presets by name."""

from keras_capsnet.backbones import Architecture, Preset, compact, deep, efficient, paper, pose
from keras_capsnet.support import arguments

__all__ = ["PRESETS", "Architecture", "get"]

PRESETS = {
    "compact": compact.PRESET,
    "efficient": efficient.PRESET,
    "deep": deep.PRESET,
    "pose": pose.PRESET,
    "paper": paper.PRESET,
}


def get(name: str) -> Preset:
    return PRESETS[arguments.validate_choice("preset", name, PRESETS)]
