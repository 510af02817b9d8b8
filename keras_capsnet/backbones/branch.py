"""The layers from one scaled input to its primary capsules."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet import layers
from keras_capsnet.backbones.architecture import Architecture, Block, Conv
from keras_capsnet.layers.background_subtraction import WithoutGround
from keras_capsnet.layers.padding_mask import Unpadded
from keras_capsnet.layers.window import Window
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.ops.steerable import NUM_ORIENTATIONS
from keras_capsnet.support.errors import UserError, raise_as_user_error


class Branch:
    """Adds the layers of an architecture to a functional graph.

    Args:
        architecture: The sizes.
        dtype: The dtype policy of the layers.
        prefix: The prefix of their names.
        use_capsules: If false, build the CNN twin, with ordinary filters of the same cost.

    Attributes:
        levels: The output of each stage, by its layer's name.
        augmented: The scaled inputs after `architecture.jitter`, or None.
        rotations: The rotation of each of those, in degrees, or None.
    """

    def __init__(self, architecture: Architecture, dtype: Any, prefix: str, use_capsules: bool) -> None:
        self.architecture, self._dtype, self._prefix, self._use_capsules = architecture, dtype, prefix, use_capsules
        self.levels: dict[str, Tensor] = {}
        self.augmented: Tensor = None
        self.rotations: Tensor = None

    def _apply(self, name: str, layer_class: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return layer_class(*args, **kwargs, dtype=self._dtype, name=self._prefix + name)(inputs)

    def _add_level(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        self.levels[self._prefix + name] = features = self._apply(name, *args, **kwargs)
        return features

    def add_stem(self, features: Tensor, padded_inputs: Tensor = None) -> Tensor:
        """Return feature maps (batch, *grid, channels). Equivariant ones have an orientation axis before the last.

        Args:
            features: The scaled inputs, or a pretrained network's features.
            padded_inputs: The raw inputs, if their trailing zeros are padding.
        """
        architecture = self.architecture
        if padded_inputs is not None:
            features = self._apply("unpadded_inputs", Unpadded, [features, padded_inputs])
        if architecture.jitter:
            degrees, shift, zoom = architecture.jitter
            degrees = 180 if architecture.turning and not self._use_capsules else degrees  # the twin must learn them
            self.augmented, self.rotations = self._apply(
                "jitter", layers.RandomTurn, features, degrees, shift, zoom, return_turns=True
            )
            features = self.augmented
        features = self._add_equivariant_convs(features) if architecture.turning else self._add_convs(features)
        if padded_inputs is not None:
            features = self._apply("unpadded_features", Unpadded, [features, padded_inputs], keep_mean=True)
        if architecture.pool_size:
            features = self._add_pooling("pool", "Average", features, architecture.pool_size)
        return features

    def _add_convs(self, features: Tensor) -> Tensor:
        padding, batch_norm = self.architecture.padding, self.architecture.batch_norm
        for index, conv in enumerate(self.architecture.stem):
            kernel_size, strides = Window.from_arguments(conv.kernel_size, conv.strides, padding).get_axis_sizes(
                features.shape[1:-1]
            )
            name, is_pooled = f"stem_{index}", self.architecture.max_pooling and max(strides) > 1
            window = kernel_size, 1 if is_pooled else strides, padding
            features = self._add_level(name, layers.FeatureMaps, features, conv.filters, *window, batch_norm)
            if is_pooled:
                features = self._add_pooling(f"{name}_pool", "Max", features, strides)
        return features

    def _add_equivariant_convs(self, features: Tensor) -> Tensor:
        architecture = self.architecture
        required = {"padding": "same", "max_pooling": False, "pool_size": None, "blocks": ()}
        for name, value in required.items():
            if (received := getattr(architecture, name)) != value:
                raise UserError(f"turning=True requires {name}={value!r}; received {name}={received!r}.")
        features = self._apply("ground", WithoutGround, features)
        for index, conv in enumerate(architecture.stem):
            features = self.add_equivariant_conv(f"stem_{index}", features, conv)
        return features

    def add_equivariant_conv(self, name: str, features: Tensor, conv: Conv) -> Tensor:
        """Add a steerable convolution, or for the twin an ordinary one of the same cost."""
        size, stride = _to_scalar(conv.kernel_size), _to_scalar(conv.strides)
        batch_norm = self.architecture.batch_norm
        if self._use_capsules:
            return self._add_level(name, layers.TurningFeatureMaps, features, conv.filters, size, stride, batch_norm)
        sizes = NUM_ORIENTATIONS * conv.filters, size + stride - 1, stride
        return self._add_level(name, layers.FeatureMaps, features, *sizes, "same", batch_norm)

    def _add_pooling(self, name: str, reduction: str, features: Tensor, size: Sequence[int]) -> Tensor:
        layer_class = getattr(keras.layers, f"{reduction}Pooling{features.ndim - 2}D")
        with raise_as_user_error(f"The architecture's {name} is invalid", ValueError):
            return self._add_level(name, layer_class, features, size, padding="same", data_format="channels_last")

    def add_primary_layer(self, features: Tensor) -> Tensor:
        """Return capsules (batch, *grid, primary_types, primary_dim), or the twin's maps with as many channels."""
        architecture = self.architecture
        types, dim = architecture.primary_types, architecture.primary_dim
        kernel_size, strides = architecture.primary_kernel_size, architecture.primary_strides
        style = architecture.padding, architecture.batch_norm
        if not self._use_capsules:
            window: Any = kernel_size or 1, strides
            return self._add_level("primary", layers.FeatureMaps, features, types * dim, *window, *style)
        if architecture.turning:
            window = _to_scalar(kernel_size), _to_scalar(strides)
            return self._add_level("primary", layers.TurningPrimaryCapsules, features, types, dim, *window)
        if kernel_size is None:
            return self._add_level("primary", layers.DepthwiseCapsules, features, dim)
        sizes = types, dim, kernel_size, strides
        return self._add_level("primary", layers.PrimaryCapsules, features, *sizes, *style, bias_initializer="zeros")

    def add_blocks(self, children: Tensor, routing_options: dict[str, Any]) -> Tensor:
        for index, block in enumerate(self.architecture.blocks):
            children = self._add_block(f"block_{index}", children, block, routing_options)
        return children

    def _add_block(self, name: str, children: Tensor, block: Block, routing_options: dict[str, Any]) -> Tensor:
        def add_conv_capsules(suffix: str, inputs: Tensor, strides: Any, **options: Any) -> Tensor:
            sizes = block.num_types, block.capsule_dim, 3, strides, "same"
            return self._apply(
                f"{name}_{suffix}", layers.ConvCapsules, inputs, *sizes, vote_scale=block.num_types, **options
            )

        uniform = {"routing_iterations": 1}
        first = add_conv_capsules("first", children, block.strides, initial_gain=2, **uniform)
        second_options = routing_options if block.routed else uniform
        second = add_conv_capsules("second", first, 1, initial_gain=0.5, **second_options)
        return self._add_level(f"{name}_sum", keras.layers.Add, [first, second])


def convert_to_pixels(points: Tensor, grid: tuple[int, ...], architecture: Architecture) -> Tensor:
    """Convert (..., 2) from the coordinates of `TurningCapsules` to (x, y) in pixels from the top left corner."""
    stride = math.prod(map(_to_scalar, [*(conv.strides for conv in architecture.stem), architecture.primary_strides]))
    return points * np.array([stride, -stride], "float32") + np.array(grid[::-1], "float32") / 2


def compute_channel_means(values: Tensor) -> Tensor:
    return ops.mean(ops.cast(values, "float32"), axis=tuple(range(1, values.ndim - 1)))


def _to_scalar(sizes: Any) -> int:
    if len(set(np.ravel(sizes))) != 1:
        raise UserError(f"turning=True requires one kernel size and one stride for both axes; received {sizes}.")
    return np.ravel(sizes).tolist()[0]
