"""Predictions for files, with or without labels, as a stream of records."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsnet.data import conversion
from keras_capsnet.data.raw_dataset import RawSplit, ReadRequest
from keras_capsnet.data.readers import dispatch, listing
from keras_capsnet.evaluation import held_out, scoring
from keras_capsnet.evaluation.image_writer import ImageWriter
from keras_capsnet.migrations import origins
from keras_capsnet.preprocessing.array_validation import ArrayValidator
from keras_capsnet.schema import count_values, get_primary_schema, get_shapes, map_inputs, take_examples
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task, get_task

type Record = dict[str, Any]

_CHUNK_VALUES, _MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 2**23, 4, 2**14


def predict_files(
    model: Task, paths: Sequence[str], options: dict[str, Any], image_writer: ImageWriter | None = None
) -> Iterator[Record]:
    """Yield a record for each example in `paths`. A path is a single input or a dataset, read with `options`.

    Memory use does not depend on the number of examples. The record of an unreadable example or path has only the
    keys `path` and `error`. A frame has a record for each of its objects, or else one with only `path`, and
    `image_writer` saves it with its outputs drawn.
    """
    chunk_size = _CHUNK_VALUES // count_values(get_shapes(model.reads))
    chunk_size = min(max(chunk_size, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)
    for source in _group_example_files(paths):
        path, failures = source if isinstance(source, str) else str(source[0]), dict[str, str]()
        try:
            reader_options = held_out.get_reader_options(model, origins.load_origin(model, path, options), options)
            request = ReadRequest(reader_options, model.reads, labeled=False, lenient=True, failures=failures)
            for chunk, keys in dispatch.iterate_unlabeled(source, request, chunk_size):
                if get_primary_schema(model.reads).variable_size:
                    yield from _predict_frames(model, chunk, keys, failures, image_writer)
                else:
                    yield from _predict_chunk(model, chunk, keys, failures)
                failures.clear()
        except (UserError, OSError) as error:
            yield _create_error_record(path, error)


def _group_example_files(paths: Sequence[str]) -> Iterator[str | list[Path]]:
    """Yield each path, except that consecutive image files form one list, so that they are scored in batches."""
    for is_image, group in itertools.groupby(paths, listing.has_image_suffix):
        consecutive_paths = list(group)
        yield from [[Path(path).expanduser() for path in consecutive_paths]] if is_image else consecutive_paths


def _predict_frames(
    model: Task, chunk: RawSplit, keys: np.ndarray, failures: dict[str, str], image_writer: ImageWriter | None
) -> Iterator[Record]:
    """Yield the records of images of any size, of which only one is decoded at a time."""
    task = get_task(model.target.task_name)
    for index, (name, key) in enumerate(zip(np.asarray(chunk.names), keys, strict=True)):
        try:
            frame = scoring.read_frame(model.reads, chunk.inputs, index)
            if key in failures:
                raise UserError(failures[key].replace(key, name))
            outputs = task.predict_frame(model, frame, check_scale=isinstance(chunk.inputs, np.ndarray))
            yield from ({"path": name, **record} for record in task.decode_outputs(model.target, outputs) or [{}])
            if image_writer:
                image_writer.write_image(name, task.draw_outputs(model, frame, outputs))
        except UserError as error:
            yield _create_error_record(name, error)


def _create_error_record(path: str, error: Exception) -> Record:
    return {"path": path, "error": str(error) if path in str(error) else f"In {path}: {error}"}


def _predict_chunk(model: Task, chunk: RawSplit, keys: np.ndarray, failures: dict[str, str]) -> Iterator[Record]:
    """Yield the record of each example. `failures` has the errors by `keys`, and gains those of image decoding."""

    def convert_and_validate(inputs: Any, schema: Any, scaling: Any) -> Any:
        values = conversion.convert_inputs(inputs, schema)
        if isinstance(values, np.ndarray) and values.dtype.kind not in "biuf":
            raise UserError(f"The inputs must be numbers; received {values.dtype}.")
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            is_invalid = ArrayValidator(schema, scaling).find_invalid(values).reshape(len(values), -1)
            for row in np.flatnonzero(is_invalid.any(axis=1)):
                index = is_invalid[row].argmax()
                column = f" in the column {schema.columns[index % len(schema.columns)]!r}" if schema.columns else ""
                failures.setdefault(keys[row], f"{keys[row]} holds {values[row].flat[index]:g}{column}. Replace it.")
        return values

    inputs = map_inputs(convert_and_validate, chunk.inputs, model.reads, model.preprocessor.scaling)
    is_readable, records = np.array([key not in failures for key in keys]), iter(list[Record]())
    if is_readable.any():
        outputs = scoring.predict_outputs(model, take_examples(inputs, is_readable))
        records = iter(get_task(model.target.task_name).decode_outputs(model.target, outputs))
    for name, key, is_scored in zip(np.asarray(chunk.names), keys, is_readable, strict=True):
        record = next(records) if is_scored else {}
        yield {"path": name, **({"error": failures[key].replace(key, name)} if key in failures else record)}
