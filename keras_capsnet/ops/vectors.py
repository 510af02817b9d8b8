"""The length of a capsule vector, and the squash nonlinearity that bounds it."""

import keras
from keras import ops

from keras_capsnet.ops.backend import ON_PYTORCH, Tensor, get_accumulation_dtype, get_dtype

# The square root is not differentiable at zero, so squared lengths are clamped to this minimum.
_MIN_SQUARED_LENGTH = 1e-24


def length(vectors: Tensor, axis: int = -1, keepdims: bool = False) -> Tensor:
    """Compute the Euclidean (L2) norm along `axis`, with a finite gradient at zero.

    Args:
        vectors: A tensor or array of any shape.
        axis: The axis that holds the vector components. Defaults to -1.
        keepdims: Whether to keep `axis` in the result, with size 1. Defaults to `False`.

    Returns:
        The lengths, clamped to at least 1e-12. Their dtype is float64 for float64 input, and float32 otherwise.
    """
    vectors = ops.convert_to_tensor(vectors)
    vectors = ops.cast(vectors, get_accumulation_dtype(get_dtype(vectors)))
    if ON_PYTORCH:  # PyTorch launches one kernel per operation, so fewer operations are faster.
        return vectors.norm(dim=axis, keepdim=keepdims).clamp_min(_MIN_SQUARED_LENGTH**0.5)
    return ops.sqrt(ops.maximum(ops.sum(ops.square(vectors), axis, keepdims), _MIN_SQUARED_LENGTH))


def squash(vectors: Tensor, axis: int = -1) -> Tensor:
    """Scale each vector to a length in [0, 1) without changing its direction: `s ‖s‖ / (1 + ‖s‖²)`.

    Args:
        vectors: A tensor or array of any shape.
        axis: The axis that holds the vector components. Defaults to -1.

    Returns:
        A tensor with the shape of `vectors`. Floating-point input keeps its dtype, and other input gives float32.

    Examples:
        >>> ops.convert_to_numpy(squash([[0.0, 3.0], [0.0, 0.0]])).round(2)
        array([[0. , 0.9],
               [0. , 0. ]], dtype=float32)

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), equation 1.
    """
    vectors = ops.convert_to_tensor(vectors)
    norm = length(vectors, axis, keepdims=True)
    squashed = ops.cast(vectors, norm.dtype) * (norm / (1 + norm * norm))
    return ops.cast(squashed, vectors.dtype) if keras.backend.is_float_dtype(vectors.dtype) else squashed
