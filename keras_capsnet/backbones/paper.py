"""The network of Sabour, Frosst and Hinton (2017), "Dynamic Routing Between Capsules"."""

from keras_capsnet.backbones import sizing
from keras_capsnet.backbones.architecture import Architecture, Conv
from keras_capsnet.backbones.preset import Preset


def create_architecture(input_shape: tuple[int, ...], num_parents: int) -> Architecture:
    sizing.require_min_size(input_shape, 17, "paper")
    rank = len(input_shape) - 1
    return Architecture(
        stem=(Conv(256, (9,) * rank, (1,) * rank),),
        padding="valid",
        batch_norm=False,
        pool_size=None,
        primary_types=32,
        primary_dim=8,
        primary_kernel_size=(9,) * rank,
        primary_strides=(2,) * rank,
        capsule_dim=16,
        vote_scale=1.0,
        decoder_units=(512, 1024),
        decoder_values=None,
        blocks=(),
        max_pooling=False,
        turning=False,
        jitter=None,
    )


PRESET = Preset(
    create_architecture,
    learning_rate=0.001,
    weight_decay=0.0,
    get_reconstruction_weight=lambda input_size: 0.0005,
    optimizer_name="adam",
)
