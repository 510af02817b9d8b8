"""What the dimensions of a class capsule encode: by perturbing the capsule, and by transforming the input."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_capsnet.explain.adapter import adapt_model
from keras_capsnet.ops import affine
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.inference import map_batches


class Response(NamedTuple):
    """The response of the predicted class's capsule to one transformation of N inputs.

    Attributes:
        amounts: The parameter of the transformation at each step, of shape (steps,).
        lengths: The length of the capsule that is longest for the untransformed input, of shape (steps, N).
        angles: The angle in degrees between that capsule and its untransformed value, of shape (steps, N).
    """

    amounts: np.ndarray
    lengths: np.ndarray
    angles: np.ndarray


def pose_sweep(
    model: keras.Model, example: Any, label: int | None = None, steps: int = 7, max_offset: float = 0.25
) -> np.ndarray:
    """Decode one input while each dimension of a class capsule is perturbed separately (a latent traversal).

    Args:
        model: A model with a `ReconstructionDecoder` after its class capsules.
        example: One input, with or without a batch axis.
        label: The index of the class whose capsule is perturbed. Defaults to the predicted class.
        steps: The number of offsets per dimension. Defaults to 7.
        max_offset: The offsets are evenly spaced in [-max_offset, max_offset]. Defaults to 0.25.

    Returns:
        Reconstructions on the scale of the input, of shape (capsule_dim, steps, *input_shape).

    Raises:
        ValueError: If the model has no decoder, or `example`, `label`, `steps` or `max_offset` is invalid.

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", 2017, section 5.1.
    """
    adapter = adapt_model(model, example)
    adapter.require_decoder()
    batch = adapter.validate_example(example)
    if not np.isfinite(max_offset):
        raise UserError(f"max_offset must be a finite number; received {max_offset!r}.")
    offsets = np.linspace(-max_offset, max_offset, arguments.validate_integer("steps", steps))
    [class_index] = adapter.resolve_classes(batch, None if label is None else np.ravel(label))
    capsules = adapter.compute_capsules(batch)
    capsule_dim = capsules.shape[-1]
    perturbed = np.repeat(capsules.astype("float64"), capsule_dim * steps, axis=0)
    perturbed[:, class_index] += (np.eye(capsule_dim)[:, None] * offsets[:, None]).reshape(-1, capsule_dim)
    labels = np.full(len(perturbed), class_index) if adapter.has_class_decoder else None
    return adapter.decode(perturbed, labels).reshape(capsule_dim, steps, *adapter.schema.shape)


def equivariance(model: keras.Model, x: Any, steps: int = 9) -> dict[str, Response]:
    """Measure how the predicted class's capsule changes when the inputs are shifted, scaled and rotated.

    An equivariant capsule keeps its length, and its direction changes smoothly.

    Args:
        model: A model with class capsules, whose inputs are signals, images or volumes.
        x: A batch of inputs, of shape (N, *input_shape).
        steps: The number of values per transformation. Defaults to 9.

    Returns:
        A `Response` for each of "shift" (along the last grid axis, by up to 20% of its size), "scale" (from 1 / 1.5 to
        1.5) and "rotation" (by up to 45 degrees). Signals have no "rotation".

    Raises:
        ValueError: If the model has no class capsules, its inputs are table rows or token IDs, or `x` is invalid.
    """
    adapter = adapt_model(model, x)
    if not adapter.supports_warping:
        received = "token IDs" if adapter.has_token_inputs else adapter.schema
        raise UserError(f"equivariance requires signals, images or volumes; the model takes {received}.")
    x = adapter.validate_inputs(x).astype("float32")
    selection = np.arange(len(x)), adapter.resolve_classes(x)
    original = adapter.compute_capsules(x)[selection]
    fractions = np.linspace(-1, 1, arguments.validate_integer("steps", steps))
    transformations = {"shift": 0.2 * x.shape[-2] * fractions, "scale": 1.5**fractions}
    if adapter.schema.modality != "signal":
        transformations["rotation"] = 45 * fractions
    responses = {}
    for name, amounts in transformations.items():
        warped_batches = (warp_affine(x, **{name: amount}) for amount in amounts)
        capsules = np.array([adapter.compute_capsules(batch)[selection] for batch in warped_batches])
        lengths = np.linalg.norm(capsules, axis=-1)
        cosines = (capsules * original).sum(axis=-1) / np.maximum(lengths * np.linalg.norm(original, axis=-1), 1e-24)
        responses[name] = Response(amounts, lengths, np.degrees(np.arccos(cosines.clip(-1, 1))))
    return responses


def warp_affine(x: np.ndarray, shift: float = 0, scale: float = 1, rotation: float = 0) -> np.ndarray:
    """Return `x` (N, *grid, channels) shifted along the last grid axis, and scaled or rotated about its center."""
    rank = x.ndim - 2
    transform = affine.create_transform(rotation, scale=scale, translation=shift * np.eye(rank)[0], rank=rank)
    return map_batches(lambda batch: affine.warp_images(batch, transform, "nearest"), [x], x[0].size)
