"""The inputs of a report: the inference outputs of all of them, and access to the few that it shows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Self

import numpy as np

from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.evaluation import scoring
from keras_capsnet.evaluation.held_out import EvaluationSet
from keras_capsnet.preprocessing.windows import extract_windows
from keras_capsnet.schema import InputSchema
from keras_capsnet.tasks import Task

_MAX_SAMPLE_VALUES, _MIN_SAMPLE_SIZE = 2**24, 16


@dataclass(frozen=True, eq=False)
class ScoredInputs:
    """Inputs that are read on demand, so that ranking all of them requires memory only for their outputs.

    Attributes:
        outputs: The inference outputs by name, with the examples on the first axis.
        read: Maps indices (n,), with n > 0, to validated inputs (n, *input_shape).
        get_name: Maps an index to the text by which the user can find that example.
    """

    outputs: dict[str, np.ndarray]
    read: Callable[[np.ndarray], np.ndarray]
    get_name: Callable[[int], str] = "x[{}]".format

    @classmethod
    def from_evaluation_set(cls, model: Task, evaluation_set: EvaluationSet) -> Self:
        """Score the examples in batches. An example's name is its file or row, with at most one parent directory."""
        inputs, is_validated = evaluation_set.examples.inputs, evaluation_set.is_run_data
        outputs = scoring.predict_outputs(model, inputs, is_validated)
        if isinstance(inputs, EncodedImages) and model.reads.short_side and not is_validated:
            read = functools.partial(_read_scored_windows, model, inputs, outputs[model.prediction_key])
        else:
            read = functools.partial(_read_inputs, model, inputs, is_validated)
        return cls(outputs, read, lambda index: "/".join(PurePath(str(evaluation_set.names[index])).parts[-2:]))

    def __len__(self) -> int:
        return len(next(iter(self.outputs.values())))

    def read_sample(self, schema: InputSchema, max_count: int) -> np.ndarray:
        """Return at most `max_count` inputs in random order, and fewer if they are large."""
        count = min(max_count, max(_MAX_SAMPLE_VALUES // schema.size, _MIN_SAMPLE_SIZE))
        return self.read(np.random.default_rng(0).permutation(len(self))[:count])


def _read_inputs(model: Task, inputs: scoring.InputArray, is_validated: bool, indices: np.ndarray) -> np.ndarray:
    if is_validated or not isinstance(inputs, np.ndarray):
        return np.concatenate(list(scoring.iterate_input_batches(model, inputs[indices], is_validated)))
    # The scale of an array is detected from all of it: a few dark images or outliers would be misjudged.
    selected, start = np.empty((len(indices), *model.reads.shape), "float32"), 0
    order = np.argsort(indices)
    sorted_indices = indices[order]
    for batch in scoring.iterate_input_batches(model, inputs):
        span = slice(*np.searchsorted(sorted_indices, (start, start + len(batch))))
        selected[order[span]] = batch[sorted_indices[span] - start]
        start += len(batch)
    return selected


def _read_scored_windows(
    model: Task, images: EncodedImages, predictions: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Return the sliding window of each image file whose predictions are nearest to the file's `predictions`."""
    schema, predict, selected = model.reads, model.create_function(model.output[model.prediction_key]), []
    for index in indices.tolist():
        image, size = images.decode_scaled(index, schema.shape)
        windows = extract_windows(image * np.ones(schema.shape[-1], "float32"), size, schema.shape, 0)
        pixels = schema.from_pixels(np.asarray(windows.pixels, "float32"))
        distances = np.abs(model.map_batches(predict, pixels) - predictions[index]).sum(axis=1)
        selected.append(pixels[distances.argmin()].copy())
    return np.array(selected)
