"""Why an input is unfamiliar to a calibrated model: a greedy search for edits that raise its `familiarity`.

The search reads only the model's served outputs, so it does not depend on how the anomaly score is computed.
"""

import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import keras
import numpy as np

from keras_capsnet.explain import columns, edits
from keras_capsnet.explain.adapter import ModelAdapter, adapt_model
from keras_capsnet.schema import InputSchema

# A gain is an increase of log10(familiarity).
_FULL_SCALE_GAIN = 2.0
_MIN_FAMILIARITY = 1e-6  # smaller values are not resolved
_MIN_GAIN, _MIN_STEP_GAIN = 0.5, 0.2
_MAX_CHUNK_VALUES = 2**22

type OutputFunction = Callable[[np.ndarray], dict[str, np.ndarray]]


class _Cause(NamedTuple):
    name: str
    generate_edits: edits.EditGenerator
    modalities: tuple[str, ...]
    # What the edits must achieve: any gain of the objective, a familiarity above `_MIN_FAMILIARITY`, or `known`.
    goal: Literal["gain", "familiarity", "known"]
    max_steps: int = 1
    tie_margin: float = 0.5  # it is preferred to a later cause if its gain is within this of the highest


_GRID_MODALITIES = ("signal", "image", "volume")
# The order breaks ties. Texture is early, because the interpolation of a rotated or resized image also smooths it.
# Jitter precedes a misplaced part: if a slight shift gains as much as a long one, the part is within normal variation.
_CAUSES = (
    _Cause("column", edits.replace_columns, ("table",), "gain", max_steps=8),
    _Cause("texture", edits.smooth_texture, _GRID_MODALITIES, "familiarity"),
    _Cause("jitter", edits.jitter_parts, ("image",), "familiarity", tie_margin=0.4),
    _Cause("misplaced part", edits.move_parts, ("image",), "gain", max_steps=3, tie_margin=0.15),
    _Cause("region", edits.erase_patches, _GRID_MODALITIES, "familiarity", max_steps=2),
    _Cause("intensity", edits.change_intensity, _GRID_MODALITIES, "known"),
    _Cause("geometry", edits.transform_image, ("image",), "known"),
)


class Outcome(NamedTuple):
    objective: float  # which the search maximizes
    familiarity: float
    is_known: bool
    top_class: int


class Diagnosis(NamedTuple):
    """The edits of one kind that raise the familiarity of an input the most."""

    cause: str | None  # None if no edit has a sufficient gain
    description: str  # of the edits, as the subject of a sentence
    anomaly_map: np.ndarray  # (*grid) or (num_columns,): the gain from the edit of each position and all later ones
    before: Outcome
    after: Outcome

    @property
    def gain(self) -> float:
        return self.after.objective - self.before.objective


def out_of_place(model: keras.Model, x: Any) -> np.ndarray:
    """Compute which input positions make each input unfamiliar to a calibrated model (an anomaly map).

    It searches for a counterfactual: it moves parts, smooths the texture, erases patches, changes the intensity or the
    geometry, or replaces a table's cells, and selects the kind of edit that raises `familiarity` the most.

    Args:
        model: A `CapsNet` or `ConvNet` on which `calibrate` has been called.
        x: A batch of inputs, of shape (N, *input_shape). Its value range is not checked.

    Returns:
        An array of shape (N, *grid), or (N, num_columns) for a table: the increase of log10(familiarity) from the
        edit of each position on. A map is zero if no edit triples the familiarity, or if the cause is not local.

    Raises:
        ValueError: If the model is not calibrated, or `x` does not fit it.

    References:
        Goyal et al., "Counterfactual Visual Explanations", 2019, for the greedy search.
    """
    adapter = adapt_model(model, x)
    return np.array([each.anomaly_map for each in diagnose(adapter, adapter.validate_inputs(x, check_scale=False))])


def diagnose(adapter: ModelAdapter, x: np.ndarray) -> list[Diagnosis]:
    """Return the diagnosis of each of the validated inputs `x`."""
    schema, compute_outputs, x = adapter.schema, adapter.create_output_function(), x.astype("float32")
    causes = [cause for cause in _CAUSES if schema.modality in cause.modalities]
    diagnoses = []
    for example, outcome in zip(x, _evaluate(schema, compute_outputs, x), strict=True):
        unedited = Diagnosis(None, "", np.zeros(schema.grid or schema.shape), outcome, outcome)
        if outcome.objective > -_MIN_GAIN:  # the familiarity cannot exceed 1
            diagnoses.append(unedited)
            continue
        candidates = [_search_edits(schema, compute_outputs, cause, example, unedited) for cause in causes]
        max_gain = max(each.gain for each in candidates)
        pairs = zip(causes, candidates, strict=True)
        eligible = (each for cause, each in pairs if each.gain >= max(max_gain - cause.tie_margin, _MIN_GAIN))
        diagnoses.append(next(eligible, unedited))
    return diagnoses


def normalize_anomaly_map(anomaly_map: np.ndarray) -> np.ndarray:
    """Scale a map to [0, 1] by its peak, unless that is below `_FULL_SCALE_GAIN`: the map then stays faint."""
    return anomaly_map / max(anomaly_map.max(), _FULL_SCALE_GAIN)


def _search_edits(
    schema: InputSchema, compute_outputs: OutputFunction, cause: _Cause, example: np.ndarray, unedited: Diagnosis
) -> Diagnosis:
    """Apply the best edit of `cause` repeatedly, until `example` is `known` or the objective stops increasing."""
    diagnosis, chunk_size = unedited, max(_MAX_CHUNK_VALUES // schema.size, 1)
    edited, weights = example, np.zeros_like(unedited.anomaly_map)
    for _ in range(cause.max_steps):
        best_edits = []
        for chunk in itertools.batched(cause.generate_edits(schema, edited), chunk_size, strict=False):
            outcomes = _evaluate(schema, compute_outputs, np.array([edit.example for edit in chunk], "float32"))
            best_edits.append(max(zip(outcomes, chunk, strict=True), key=lambda pair: pair[0]))
        if not best_edits:
            break
        outcome, edit = max(best_edits, key=lambda pair: pair[0])
        if (gain := outcome.objective - diagnosis.after.objective) < _MIN_STEP_GAIN:
            break
        # A position that an earlier edit changed no longer holds its original content.
        is_original = np.isclose(edited, example, equal_nan=True).reshape(*weights.shape, -1).all(axis=-1)
        weights = np.maximum(weights, edit.weights * is_original)
        anomaly_map = diagnosis.anomaly_map + gain * weights
        diagnosis = Diagnosis(cause.name, edit.description, anomaly_map, unedited.before, outcome)
        edited = edit.example.astype("float32")
        if outcome.is_known:
            break
    after = diagnosis.after
    is_reached = {"gain": True, "familiarity": after.familiarity > _MIN_FAMILIARITY, "known": after.is_known}
    return diagnosis if is_reached[cause.goal] else unedited


def _evaluate(schema: InputSchema, compute_outputs: OutputFunction, x: np.ndarray) -> list[Outcome]:
    """Return the outcome of each input.

    The objective is log10(familiarity). At `_MIN_FAMILIARITY` a negative tie-breaker is added: it increases with the
    top class score, or for a table as z-scores beyond 2 shrink.
    """
    outputs = compute_outputs(x)
    if schema.modality == "table":
        tie_breaker = -2 * np.log10(np.maximum(np.abs(columns.compute_z_scores(schema, x)) / 2, 1)).sum(axis=1)
    else:
        tie_breaker = 2 * np.log10(outputs["scores"].max(axis=1).clip(1e-6, 1))
    familiarity = outputs["familiarity"].astype(float)
    objective = np.log10(familiarity.clip(_MIN_FAMILIARITY)) + tie_breaker * (familiarity <= _MIN_FAMILIARITY)
    fields = (objective, familiarity, outputs["known"], outputs["scores"].argmax(axis=1))
    return list(map(Outcome, *(values.tolist() for values in fields), strict=True))


def format_familiarity(familiarity: float) -> str:
    """Return two significant digits, without an exponent.

    >>> format_familiarity(0.0000234), format_familiarity(0.5), format_familiarity(0)
    ('0.000023', '0.5', '0')
    """
    return np.format_float_positional(round(float(familiarity), 6), 2, fractional=False, trim="-")
