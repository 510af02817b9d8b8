"""The layers from a scaled frame to the votes of its children, apart from the convolutions."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.ops import steerable
from keras_capsnet.ops.backend import Shape, Tensor, add_bias, get_dtype
from keras_capsnet.ops.pose_votes import POSE_SIZE
from keras_capsnet.ops.steerable import NUM_ORIENTATIONS
from keras_capsnet.tasks.detection.target import CELL_SIZE, DetectionTarget

GRID_MULTIPLE = 2 * CELL_SIZE  # the stride of the coarsest feature maps
_KERNEL_GAIN = 0.3  # slows the learning of a kernel with many inputs


class TargetLayer(keras.layers.Layer):
    """A layer that depends on the geometry of the classes. Its model sets `target`, and stores it."""

    target: DetectionTarget


def downsample_images(images: Tensor, factor: int, multiple: int) -> Tensor:
    """Average blocks of `factor` × `factor` pixels, padded so that the new sides are multiples of `multiple`."""
    batch_size, *sizes, channel_count = ops.shape(images)
    height, width = ((size + factor * multiple - 1) // (factor * multiple) * multiple for size in sizes)
    images = ops.pad(images, [(0, 0), (0, height * factor - sizes[0]), (0, width * factor - sizes[1]), (0, 0)])
    if factor > 1:  # `average_pool` is several times slower on a CPU for so few channels
        rows = ops.sum(ops.reshape(images, (-1, factor, width * factor * channel_count)), axis=1)
        averaging = np.tile(np.eye(channel_count) / factor**2, (factor, 1))
        images = ops.reshape(rows, (-1, factor * channel_count)) @ ops.convert_to_tensor(averaging, get_dtype(rows))
    return ops.reshape(images, (batch_size, height, width, channel_count))


def compute_children_grid(frame_grid: Shape, target: DetectionTarget) -> tuple[int, ...]:
    return tuple(
        math.ceil(size / (GRID_MULTIPLE * target.downsampling)) * GRID_MULTIPLE // CELL_SIZE for size in frame_grid
    )


@keras.saving.register_keras_serializable("keras_capsnet")
class FrameDownsampling(TargetLayer):
    """Downsamples frames so that their objects have the size that the network suits, and pads them for its strides."""

    def call(self, frames: Tensor) -> Tensor:
        return downsample_images(frames, self.target.downsampling, GRID_MULTIPLE)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], None, None, input_shape[-1]


@keras.saving.register_keras_serializable("keras_capsnet")
class FeatureFusion(keras.layers.Layer):
    """Concatenates feature maps with the bilinear upsampling of those of half their resolution."""

    def call(self, fine: Tensor, coarse: Tensor) -> Tensor:
        (_, height, width), channel_shape = ops.shape(fine)[:3], tuple(coarse.shape[3:])
        coarse = ops.reshape(coarse, (-1, height // 2, width // 2, math.prod(channel_shape)))
        upsampled = ops.cast(ops.image.resize(coarse, (height, width), data_format="channels_last"), fine.dtype)
        return ops.concatenate([fine, ops.reshape(upsampled, (-1, height, width, *channel_shape))], axis=-1)

    def compute_output_shape(self, fine_shape: Shape, coarse_shape: Shape) -> Shape:
        return (*fine_shape[:-1], fine_shape[-1] + coarse_shape[-1])


@keras.saving.register_keras_serializable("keras_capsnet")
class VoteProjection(keras.layers.Layer):
    """Maps children to the float32 hypotheses of `PoseVotes`: (batch, height, width, 8, num_classes + 6).

    A child has one block for each orientation. A linear map of all blocks gives the logits, and a first estimate of
    each pose. Each class then adds its own transform of that orientation's block, weighted by its probability. For
    children with an orientation axis the first map is block-circulant, so the votes rotate with the frame.
    """

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.num_classes = num_classes

    def build(self, input_shape: Shape) -> None:
        size, channels = self.num_classes + POSE_SIZE, input_shape[-1]
        shape: Shape = (
            (NUM_ORIENTATIONS, 1, channels, size) if len(input_shape) == 5 else (channels, NUM_ORIENTATIONS * size)
        )
        self.kernel = self.add_weight(
            name="kernel", shape=shape, initializer=keras.initializers.RandomNormal(stddev=0.02)
        )
        shape = self.num_classes, math.prod(input_shape[3:]) // NUM_ORIENTATIONS, POSE_SIZE
        self.transforms = self.add_weight(name="transforms", shape=shape, initializer="zeros")
        # At first a child is background with a probability of about 0.8.
        bias = np.append(
            np.full(self.num_classes, -math.log(4 * NUM_ORIENTATIONS * self.num_classes)), np.zeros(POSE_SIZE)
        )
        self.bias = self.add_weight(name="bias", shape=(size,), initializer=keras.initializers.Constant(bias.tolist()))

    def call(self, children: Tensor) -> Tensor:
        kernel = steerable.expand_kernel(self.kernel, 1, 1, ()) if len(children.shape) == 5 else self.kernel
        input_size, size = math.prod(children.shape[3:]), self.num_classes + POSE_SIZE
        votes = ops.reshape(children, (-1, input_size)) @ (ops.reshape(kernel, (input_size, -1)) * _KERNEL_GAIN)
        votes = add_bias(votes, ops.tile(self.bias, (NUM_ORIENTATIONS,)))
        votes = ops.reshape(votes, (-1, NUM_ORIENTATIONS, size))
        logits = ops.max(ops.stop_gradient(votes), axis=1)[:, : self.num_classes]
        class_weights = ops.softmax(logits) if self.num_classes > 1 else ops.ones_like(logits)
        transforms = ops.reshape(
            class_weights @ ops.reshape(self.transforms, (self.num_classes, -1)), (-1, *self.transforms.shape[1:])
        )
        poses = ops.reshape(children, (-1, NUM_ORIENTATIONS, self.transforms.shape[1])) @ transforms
        votes = votes + ops.pad(poses, [(0, 0), (0, 0), (self.num_classes, 0)])
        return ops.reshape(votes, (-1, *ops.shape(children)[1:3], NUM_ORIENTATIONS, size))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:3], NUM_ORIENTATIONS, self.num_classes + POSE_SIZE)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_classes": self.num_classes}
