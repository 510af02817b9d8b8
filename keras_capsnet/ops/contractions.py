"""A batched outer product and contraction with custom gradients, for TensorFlow on a CPU.

Each operation is the gradient of the other. Both work on matrices of shape (row, column, batch). The built-in gradients
would first broadcast each factor to that shape, and then make two passes over the matrices.
"""

from collections.abc import Callable

from keras import ops

from keras_capsnet.ops.backend import ON_TENSORFLOW, Tensor
from keras_capsnet.ops.gradients import custom_gradient

if ON_TENSORFLOW:
    import tensorflow as tf

_ResultAndGradientFn = tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]


def compute_outer_product(left: Tensor, right: Tensor) -> Tensor:
    """Return the outer product (row, column, batch) of `left` (row, batch) and `right` (column, batch)."""

    @custom_gradient
    def forward(left: Tensor, right: Tensor) -> _ResultAndGradientFn:
        def backward(upstream: Tensor) -> tuple[Tensor, Tensor]:
            return _sum_products(upstream, right, 1), _sum_products(upstream, left, 0)

        return left[:, None] * right, backward

    return forward(left, right)


def contract_axis(matrices: Tensor, factors: Tensor, axis: int) -> Tensor:
    """Sum `matrices` (row, column, batch) along `axis`, weighted by `factors` (size of `axis`, batch)."""

    @custom_gradient
    def forward(matrices: Tensor, factors: Tensor) -> _ResultAndGradientFn:
        def backward(upstream: Tensor) -> tuple[Tensor, Tensor]:
            matrices_gradient = ops.expand_dims(factors, 1 - axis) * ops.expand_dims(upstream, axis)
            return matrices_gradient, _sum_products(matrices, upstream, 1 - axis)

        return _sum_products(matrices, factors, axis), backward

    return forward(matrices, factors)


def _sum_products(matrices: Tensor, factors: Tensor, axis: int) -> Tensor:
    kernel = ops.expand_dims(factors, 1 - axis)
    if matrices.shape[0] == 1:
        return ops.sum(matrices * kernel, axis)
    # With the batch axis as its channel axis, a depthwise convolution multiplies and sums in one pass.
    sums = tf.raw_ops.DepthwiseConv2dNative(
        input=matrices[None], filter=kernel[..., None], strides=[1] * 4, padding="VALID"
    )
    return ops.reshape(sums, (matrices.shape[1 - axis], -1))
