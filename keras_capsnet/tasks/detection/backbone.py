"""The backbone of a detector: a rotation-equivariant feature pyramid of two levels."""

import dataclasses

from keras_capsnet.backbones import Architecture, Backbone, Preset, compact
from keras_capsnet.backbones.architecture import Conv
from keras_capsnet.backbones.branch import Branch
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.schema import InputSchema
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.detection.layers import FeatureFusion, FrameDownsampling

_STEM = (
    (8, 5, 2),
    (8, 3, 2),
    (8, 3, 1),
    (16, 3, 2),
    (16, 3, 1),
    (16, 3, 1),
    (16, 3, 1),
)  # filters, kernel size and stride


def _create_architecture(input_shape: tuple[int, ...], num_parents: int) -> Architecture:
    """Return the architecture. `primary_types` filters of `primary_kernel_size` make a child of the two levels."""
    return dataclasses.replace(
        compact.create_architecture((64, 64, input_shape[-1]), num_parents),
        stem=tuple(Conv(filters, (size, size), (stride, stride)) for filters, size, stride in _STEM),
        primary_types=32,
        primary_kernel_size=(1, 1),
        primary_strides=(1, 1),
        vote_scale=1.0,
        turning=True,
    )


_PRESETS = {
    "compact": Preset(
        _create_architecture, 0.008, 0.01, get_reconstruction_weight=lambda input_size: 0.0, routing="place"
    )
}


def get_preset(name: str) -> Preset:
    return _PRESETS[arguments.validate_choice("A detector's preset", name, _PRESETS)]


class DetectionBackbone(Backbone):
    """Downsamples the frames before the stem, and fuses the stem's last two resolutions into the children."""

    def prepare_stem_input(self, features: Tensor, schema: InputSchema, **layer_options: object) -> Tensor:
        return FrameDownsampling(**layer_options)(features)

    def add_children(self, branch: Branch, stem_output: Tensor, prefix: str) -> Tensor:
        architecture = branch.architecture
        strides = [conv.strides if isinstance(conv.strides, int) else max(conv.strides) for conv in architecture.stem]
        if sorted(strides)[-4:] not in ([2, 2, 2], [1, 2, 2, 2]) or not architecture.turning or architecture.jitter:
            raise UserError(
                f"A detector requires turning=True, no jitter and three strides of 2 in its stem; received the "
                f"strides {strides}."
            )
        fine = branch.levels[f"stem_{len(strides) - 2 - strides[::-1].index(2)}"]
        fused = FeatureFusion(dtype=self.preprocessor.dtype_policy, name="fusion")(fine, stem_output)
        return branch.add_equivariant_conv(
            "primary", fused, Conv(architecture.primary_types, architecture.primary_kernel_size or (1, 1), (1, 1))
        )
