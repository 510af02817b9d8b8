import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.labels import select_top_class
from keras_capsnet.ops import length
from keras_capsnet.ops.backend import Shape, Tensor, get_accumulation_dtype
from keras_capsnet.ops.steerable import NUM_ORIENTATIONS, ORIENTATION_ANGLES, RELATIVE_ORIENTATIONS
from keras_capsnet.support.errors import UserError

_HARMONICS = np.arange(1, NUM_ORIENTATIONS // 2)[
    :, None
]  # the angular frequencies below the Nyquist limit of eight orientations
_SEARCH_ANGLES = np.linspace(-np.pi, np.pi, 48, endpoint=False)
# Trigonometric interpolation, of shape (orientation, search angle).
_INTERPOLATION_MATRIX = (
    np.cos(_HARMONICS * (_SEARCH_ANGLES[:, None, None] - ORIENTATION_ANGLES)).sum(axis=1).T * 2 / NUM_ORIENTATIONS
)
_HARMONIC_WEIGHTS = np.array([[1], [0.7], [0.4]])  # low-pass filter that gives a class's angle histogram a clear mode
_STATISTICS_DECAY = 0.98  # per training batch
_INVERSE_TEMPERATURE = 20  # of the softmax over search angles


@keras.saving.register_keras_serializable("keras_capsnet")
class CapsuleAngle(keras.layers.Layer):
    """Estimates the rotation angle of each capsule of `TurningCapsules` by circular cross-correlation.

    The rotation group C8 acts on a capsule `v` by cyclic shifts of its eight orientation blocks. The layer correlates
    `v` with the shifts of its class template `t`, interpolates between the eight correlations with the angular
    harmonics 1 to 3, and takes the maximum:

        c(k × 45°) = cosine_similarity(v, roll(t, k * capsule_dim / 8))
        angle = argmax over θ of c(θ), minus the modal angle of the class

    The estimate is equivariant: shifting `v` by `k` blocks adds `k × 45°`. The confidence is the mean of
    `cos(θ - argmax c)` under `softmax(20 c(θ))`, clipped to [0, 1]. It is low if other angles correlate equally well,
    as for a ring or a bar.

    The layer has no trainable weights and stops gradients. During training, the longest capsule of each example updates
    the running template and angle histogram of its class, so an angle of zero is the class's most frequent orientation
    in the training data.

    Args:
        **kwargs: The arguments of `keras.layers.Layer`.

    Call arguments:
        capsules: The output of `TurningCapsules`.
        turns: Optional rotation angles that augmentation applied to the images, of shape `(batch,)`, in degrees
            counterclockwise, as returned by `RandomTurn(return_turns=True)`. They are subtracted before the histograms
            are updated.
        training: Whether to update the templates and histograms.

    Input shape:
        `(batch, num_capsules, capsule_dim)`.

    Output shape:
        `(batch, num_capsules, 2)`: the angle in degrees counterclockwise, from -180 to 180, and the confidence.

    Raises:
        UserError: If `capsules` does not have rank 3, or `capsule_dim` is not a multiple of 8.

    Examples:
        >>> CapsuleAngle()(keras.Input((10, 16))).shape
        (None, 10, 2)

    References:
        Cohen and Welling, "Group Equivariant Convolutional Networks" (2016), for the group action.

        Freeman and Adelson, "The Design and Use of Steerable Filters" (1991), for interpolation between orientations.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})

    def build(self, capsules_shape: Shape) -> None:
        if len(capsules_shape) != 3 or capsules_shape[-1] % NUM_ORIENTATIONS:
            raise UserError(
                f"{self.name} expects the output of TurningCapsules: shape (batch, num_capsules, capsule_dim), where "
                f"capsule_dim is a multiple of {NUM_ORIENTATIONS}; received shape {tuple(capsules_shape)}."
            )
        shape = (capsules_shape[1], NUM_ORIENTATIONS, capsules_shape[2] // NUM_ORIENTATIONS)
        options = {"trainable": False, "aggregation": "mean", "autocast": False}
        cosine = keras.initializers.Constant((0.01 * np.cos(ORIENTATION_ANGLES)[:, None]).tolist())
        self.templates = self.add_weight(name="templates", shape=shape, initializer=cosine, **options)
        self.histograms = self.add_weight(name="histograms", shape=shape[:2], initializer="zeros", **options)

    def call(self, capsules: Tensor, turns: Tensor = None, training: bool | None = None) -> Tensor:
        capsules = ops.stop_gradient(ops.cast(capsules, get_accumulation_dtype(self.variable_dtype)))
        num_capsules, _, channels = self.templates.shape
        directions = capsules / length(capsules, keepdims=True)
        templates = self.templates / length(ops.reshape(self.templates, (num_capsules, 1, -1)), keepdims=True)
        rotated_templates = ops.reshape(
            ops.take(templates, RELATIVE_ORIENTATIONS.T.ravel(), axis=1), (num_capsules, NUM_ORIENTATIONS, -1)
        )
        correlations = rotated_templates @ ops.transpose(directions, (1, 2, 0))
        # One search of shape (1 + batch, capsule, orientation) also finds the modes of the histograms.
        histograms = ops.expand_dims(ops.convert_to_tensor(self.histograms), 0)
        peaks, interpolated = _find_peak(ops.concatenate([histograms, ops.transpose(correlations, (2, 0, 1))]))
        modal_angles, angles, interpolated = peaks[:1], peaks[1:], interpolated[1:]
        if training and self.trainable:
            is_selected = ops.cast(select_top_class(length(capsules)), angles.dtype)[..., None]
            original_angles = angles
            if turns is not None:
                original_angles = angles - ops.cast(turns, angles.dtype)[:, None] * (math.pi / 180)
            directions = ops.reshape(directions, (-1, num_capsules, NUM_ORIENTATIONS, channels))
            self._update_templates(directions, angles, is_selected)
            self._update_histograms(original_angles, is_selected)
            modal_angles, _ = _find_peak(ops.convert_to_tensor(self.histograms))
        probabilities = ops.softmax(_INVERSE_TEMPERATURE * interpolated)
        mean_cos = probabilities @ _convert_like(np.cos(_SEARCH_ANGLES)[:, None], probabilities)
        mean_sin = probabilities @ _convert_like(np.sin(_SEARCH_ANGLES)[:, None], probabilities)
        confidence = ops.clip(mean_cos[..., 0] * ops.cos(angles) + mean_sin[..., 0] * ops.sin(angles), 0, 1)
        revolutions = (angles - modal_angles) / (2 * math.pi)
        degrees = 360 * (revolutions - ops.floor(revolutions + 0.5))
        return ops.cast(ops.stack([degrees, confidence], -1), self.compute_dtype)

    def _update_templates(self, directions: Tensor, angles: Tensor, is_selected: Tensor) -> None:
        """Rotate the selected `directions` by minus their `angles`, and accumulate them in `templates`."""
        # The interpolation weight of each of the eight cyclic shifts.
        shift_weights = is_selected * (1 + 2 * ops.sum(ops.cos(_compute_phases(angles)), axis=-2)) / NUM_ORIENTATIONS
        sums = ops.einsum("bps,bptm->pstm", shift_weights, directions)
        # One-hot, of shape (shift, orientation, orientation - shift).
        inverse_shifts = _convert_like(np.arange(NUM_ORIENTATIONS) == RELATIVE_ORIENTATIONS.T[..., None], sums)
        self.templates.assign(_STATISTICS_DECAY * self.templates + ops.einsum("pstm,stu->pum", sums, inverse_shifts))

    def _update_histograms(self, angles: Tensor, is_selected: Tensor) -> None:
        """Accumulate the selected `angles` in `histograms`, which are smoothed and have zero mean."""
        harmonics = _convert_like(_HARMONIC_WEIGHTS, angles) * ops.cos(_compute_phases(angles))
        increments = is_selected * ops.sum(harmonics, axis=-2)
        self.histograms.assign(_STATISTICS_DECAY * self.histograms + ops.sum(increments, axis=0))

    def compute_output_shape(self, capsules_shape: Shape) -> Shape:
        return (*capsules_shape[:2], 2)

    def get_config(self) -> dict[str, Any]:
        """Return the config. The automatic config of Keras cannot serialize a `DTypePolicy` argument."""
        return super().get_config()


def _convert_like(values: np.ndarray, tensor: Tensor) -> Tensor:
    """Convert `values` to a tensor with the dtype of `tensor`."""
    return ops.convert_to_tensor(values.astype("float64"), keras.backend.standardize_dtype(tensor.dtype))


def _compute_phases(angles: Tensor) -> Tensor:
    """Return the phase of each harmonic relative to each orientation, with shape (..., harmonic, orientation)."""
    return _convert_like(_HARMONICS, angles) * (angles[..., None, None] - _convert_like(ORIENTATION_ANGLES, angles))


def _find_peak(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Interpolate `samples` (..., orientation). Return the argmax in radians, and the values at `_SEARCH_ANGLES`."""
    interpolated = samples @ _convert_like(_INTERPOLATION_MATRIX, samples)
    is_maximum = ops.cast(interpolated >= ops.max(interpolated, axis=-1, keepdims=True), interpolated.dtype)
    angles = ops.max(is_maximum * _convert_like(_SEARCH_ANGLES + np.pi, interpolated), axis=-1) - np.pi
    # One step of Newton's method refines the grid search.
    harmonics, phases = _convert_like(_HARMONICS, angles), _compute_phases(angles)
    samples = ops.expand_dims(samples, -2)
    derivative = -ops.sum(samples * harmonics * ops.sin(phases), axis=(-2, -1))
    curvature = ops.sum(samples * harmonics * harmonics * ops.cos(phases), axis=(-2, -1))
    max_step = 2 * np.pi / len(_SEARCH_ANGLES)
    return angles + ops.clip(derivative / ops.maximum(curvature, 1e-12), -max_step, max_step), interpolated
