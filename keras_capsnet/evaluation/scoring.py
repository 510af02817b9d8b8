"""Batched inference on arrays, image files and generated inputs."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from keras_capsnet.data import Data, batching
from keras_capsnet.data.conversion import reshape_to_schema
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.preprocessing import windows
from keras_capsnet.preprocessing.array_validation import ArrayValidator
from keras_capsnet.preprocessing.validation import require_finite_predictions
from keras_capsnet.schema import (
    InputSchema,
    Target,
    get_primary_name,
    get_primary_schema,
    get_shapes,
    take_examples,
)
from keras_capsnet.support import memory, progress
from keras_capsnet.tasks import Task, get_task
from keras_capsnet.tasks.inference import create_inference_function

if TYPE_CHECKING:  # SciPy's statistics are slow to import, and prediction does not need them
    from keras_capsnet.evaluation.results import Results

type InputArray = Any  # an array, `EncodedImages` or `LazyArray`, or a dict of these for named inputs

_OUT_OF_MEMORY_HINT = "Free device memory, or run inference on the CPU."


def iterate_input_batches(model: Task, inputs: InputArray, is_validated: bool = False) -> Iterator[Any]:
    """Yield float32 batches in the model's value range. Pixels are rescaled to it; other values must be in it.

    Args:
        model: The model that will receive the batches.
        inputs: The examples, of shape `(num_examples, ...)`.
        is_validated: Whether `inputs` is known to match the model, as the data of its training run does. This skips
            range detection, which could misjudge a subset that contains only dark images.
    """
    schemas, scaling = model.reads, model.preprocessor.scaling
    if not isinstance(inputs, dict):
        yield from _iterate_batches(schemas, scaling, inputs, is_validated)
        return
    primary_name, start = get_primary_name(get_shapes(schemas)), 0
    tables = {
        name: np.concatenate(list(_iterate_batches(schemas[name], scaling[name], inputs[name], is_validated)))
        for name in inputs.keys() - {primary_name}
    }
    for batch in _iterate_batches(schemas[primary_name], scaling[primary_name], inputs[primary_name], is_validated):
        yield {primary_name: batch, **take_examples(tables, slice(start, start := start + len(batch)))}


def _iterate_batches(input_schema: InputSchema, scaling: Any, inputs: Any, is_validated: bool) -> Iterator[np.ndarray]:
    if input_schema.variable_size:
        yield from _iterate_frames(input_schema, inputs)
        return
    if isinstance(inputs, EncodedImages):
        yield from (
            input_schema.from_pixels(pixels.astype("float32")) for pixels in inputs.decode_chunks(input_schema.shape)
        )
        return
    should_rescale = False
    if isinstance(inputs, np.ndarray) and not is_validated:
        inputs = reshape_to_schema(inputs, input_schema)
        is_uint8_image = input_schema.modality == "image" and inputs.dtype == "uint8"
        should_rescale = is_uint8_image and inputs.max() > 1 >= input_schema.black_and_white[1]
        if not should_rescale:
            ArrayValidator(input_schema, scaling).validate(inputs, check_scale=True, allow_flat=True)
    batch_size = batching.choose_batch_size(input_schema.shape)
    with progress.show_bar("Scoring", len(inputs)) as advance:
        for start in range(0, len(inputs), batch_size):
            batch = inputs[start : start + batch_size].astype("float32")
            yield input_schema.from_pixels(batch) if should_rescale else batch
            advance(batch_size)


def _iterate_frames(input_schema: InputSchema, inputs: Any) -> Iterator[np.ndarray]:
    """Yield batches of one image each, at its own size."""
    with progress.show_bar("Scoring", len(inputs)) as advance:
        for index in range(len(inputs)):
            yield read_frame(input_schema, inputs, index)[None]
            advance(1)


def read_frame(input_schema: InputSchema, inputs: Any, index: int) -> np.ndarray:
    """Return one image at its own size. The pixels of a file are rescaled to the model's value range."""
    if isinstance(inputs, EncodedImages):
        return input_schema.from_pixels(inputs.decode_original(index, input_schema.shape[-1]).astype("float32"))
    return np.asarray(inputs[index])


def predict_arrays(model: Task, inputs: InputArray, is_validated: bool = False) -> np.ndarray:
    """Return what `model.predict` does."""
    with memory.convert_out_of_memory_error(batching.choose_batch_size(get_shapes(model.reads)), _OUT_OF_MEMORY_HINT):
        batches = iterate_input_batches(model, inputs, is_validated)
        return require_finite_predictions(
            np.concatenate([keras.Model.predict_on_batch(model, batch) for batch in batches])
        )


def predict_outputs(model: Task, inputs: InputArray, is_validated: bool = False) -> dict[str, np.ndarray]:
    """Return all inference outputs. For image files, positions are in the file's pixel coordinates."""
    if get_primary_schema(model.reads).variable_size:
        return model.predict_frames(batch[0] for batch in iterate_input_batches(model, inputs))
    if not model.calibration and not get_primary_schema(model.reads).short_side:
        return {model.prediction_key: predict_arrays(model, inputs, is_validated)}
    predict = create_inference_function(model)
    with memory.convert_out_of_memory_error(batching.choose_batch_size(get_shapes(model.reads)), _OUT_OF_MEMORY_HINT):
        if isinstance(inputs, EncodedImages) and model.reads.short_side and not is_validated:
            results = list(_predict_sliding_windows(model, predict, inputs))
        else:
            results = [
                model.map_batches(predict, batch) for batch in iterate_input_batches(model, inputs, is_validated)
            ]
    fields = {name: np.concatenate([result[name] for result in results]) for name in results[0]}
    require_finite_predictions(np.where(fields.pop("valid")[:, None], fields[model.prediction_key], np.nan))
    return fields


def _predict_sliding_windows(model: Task, predict: Any, images: EncodedImages) -> Iterator[dict[str, Any]]:
    input_schema = model.reads
    shape = input_schema.shape
    batch_size = batching.choose_batch_size(shape)

    @tf.function(input_signature=[tf.TensorSpec((None, None, None)), tf.TensorSpec((2,)), tf.TensorSpec((), tf.int32)])
    @tf.autograph.experimental.do_not_convert
    def extract_windows(image: Any, size: Any, index: Any) -> windows.Windows:
        return windows.extract_windows(image * tf.ones(shape[-1]), size, shape, index)

    with progress.show_bar("Scoring", len(images)) as advance, ThreadPoolExecutor() as pool:
        for start in range(0, len(images), batch_size):
            chunk = images[start : start + batch_size]
            decoded = pool.map(functools.partial(chunk.decode_scaled, shape=shape), range(len(chunk)))
            per_image = [
                extract_windows(image.astype("float32"), size.astype("float32"), index)
                for index, (image, size) in enumerate(decoded)
            ]
            batch = windows.Windows(*map(np.concatenate, zip(*per_image, strict=True)))
            fields = model.map_batches(predict, input_schema.from_pixels(batch.pixels))
            yield model.merge_windows(fields, batch, len(chunk))
            advance(len(chunk))


def compute_test_metrics(model: Task, data: Data) -> dict[str, float]:
    """Return the metrics on the test split, if there is one, excluding examples seen in training or validation."""
    if (examples := data.examples.get("test")) is None:
        return {}
    is_seen = model.seen_examples.find(examples.identities) if model.seen_examples else np.zeros(len(examples), bool)
    if is_seen.any():
        progress.console.print(describe_exclusion(int(is_seen.sum()), len(is_seen)))
    counts = {"test_excluded": int(is_seen.sum())}
    if is_seen.all():
        progress.console.print('There are no test metrics. To test within the groups, train with group="".')
        return dict(counts)
    outputs = predict_outputs(model, examples.inputs, is_validated=True)
    metrics = create_results(model.target, examples.labels, outputs).take(~is_seen).compute_run_metrics()
    return {**{f"test_{name}": value for name, value in metrics.items()}, **counts}


def create_results(target: Target, labels: np.ndarray, outputs: dict[str, np.ndarray]) -> Results:
    return get_task(target.task_name).results_class(target, labels, outputs)


def describe_exclusion(excluded_count: int, example_count: int) -> str:
    return (
        f"{excluded_count:,} of {example_count:,} examples are excluded from the test, because they or their group "
        "occurred in training or validation."
    )
