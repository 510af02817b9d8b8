"""The base class of the convolutional layers."""

from collections.abc import Sequence
from typing import Any

from keras import InputSpec, ops

from keras_capsnet.layers.weight_options import WeightedLayer
from keras_capsnet.layers.window import Window
from keras_capsnet.ops.backend import Shape, Tensor
from keras_capsnet.ops.fused.batch_normalization import dispatch_batch_normalization
from keras_capsnet.ops.fused.convolution import dispatch_convolution
from keras_capsnet.ops.normalization import EPSILON
from keras_capsnet.support.errors import UserError

_BATCH_NORM_MOMENTUM = 0.9


class Convolution(WeightedLayer):
    """A channels-last convolution over 1, 2 or 3 spatial axes, with a bias and optional batch normalization."""

    def __init__(
        self,
        filters: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int],
        padding: str,
        batch_norm: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.window = Window.from_arguments(kernel_size, strides, padding)
        self.batch_norm = batch_norm

    def _compute_kernel_shape(self, input_shape: Shape) -> Shape:
        if not 3 <= len(input_shape) <= 5 or input_shape[-1] is None:
            raise UserError(
                f"{self.name} expects inputs of shape (batch, *grid, channels), with 1, 2 or 3 spatial axes and a "
                f"static channel count; received shape {tuple(input_shape)}."
            )
        self.window.compute_output_grid(input_shape[1:-1])
        return (*self.window.get_axis_sizes(input_shape[1:-1])[0], input_shape[-1], self.filters)

    def build(self, input_shape: Shape) -> None:
        shape = self._compute_kernel_shape(input_shape)
        self.input_spec = InputSpec(ndim=len(input_shape), axes={-1: input_shape[-1]})
        self.kernel = self.add_weight(name="kernel", shape=shape, **self.get_weight_options("kernel"))
        self.kernel.is_conv_kernel = True  # `OneCycleMuon` uses it to distinguish kernels from routing transforms
        self.bias = self.add_weight(name="bias", shape=(self.filters,), **self.get_weight_options("bias"))
        if self.batch_norm:
            per_filter = {"shape": (self.filters,), "autocast": False}
            non_trainable = {"trainable": False, "aggregation": "mean", **per_filter}
            self.gamma = self.add_weight(name="gamma", initializer="ones", **per_filter)
            self.moving_mean = self.add_weight(name="moving_mean", initializer="zeros", **non_trainable)
            self.moving_variance = self.add_weight(name="moving_variance", initializer="ones", **non_trainable)
            self.batches_seen = self.add_weight(
                name="batches_seen", initializer="zeros", **{**non_trainable, "shape": ()}
            )

    def get_inference_weights(self) -> tuple[Tensor, Tensor]:
        """Return the kernel and bias for inference, with any batch normalization folded in."""
        if not self.batch_norm:
            return self.kernel, self.bias
        scale = self.gamma * ops.rsqrt(self.moving_variance + EPSILON)
        kernel = ops.cast(self.kernel, scale.dtype) * scale
        return kernel, ops.cast(self.bias, scale.dtype) - self.moving_mean * scale

    def _compute_maps(self, features: Tensor, training: bool | None, relu: bool) -> Tensor:
        """Map (batch, *grid, channels) to (batch, *grid', filters)."""
        training = bool(training and self.trainable)
        if self.batch_norm and training:
            return self._apply_batch_norm(self._convolve(features, [self.kernel], False, True), relu)
        weights = [ops.cast(weight, self.compute_dtype) for weight in self.get_inference_weights()]
        return self._convolve(features, weights, relu, training)

    def _convolve(self, features: Tensor, weights: list[Tensor], relu: bool, training: bool) -> Tensor:
        strides = self.window.get_axis_sizes(features.shape[1:-1])[1]
        return dispatch_convolution(features, weights, strides, self.window.padding, relu, training)

    def _apply_batch_norm(self, maps: Tensor, relu: bool) -> Tensor:
        maps, mean, variance = dispatch_batch_normalization(
            maps, self.gamma, ops.cast(self.bias, self.gamma.dtype), relu
        )
        # A cumulative average over the first batches removes the bias toward the initial values, even in a short run.
        batch_count = self.batches_seen + 1
        update_rate = ops.maximum(1 - _BATCH_NORM_MOMENTUM, 1 / batch_count)
        self.batches_seen.assign(batch_count)
        self.moving_mean.assign(self.moving_mean + update_rate * (ops.stop_gradient(mean) - self.moving_mean))
        self.moving_variance.assign(
            self.moving_variance + update_rate * (ops.stop_gradient(variance) - self.moving_variance)
        )
        return maps

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.window._asdict(), "batch_norm": self.batch_norm}
