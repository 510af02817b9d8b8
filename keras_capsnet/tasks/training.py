"""What a task does around Keras's `compile` and `fit`."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
from keras import ops

from keras_capsnet.callbacks import BatchNormRecalibrator, CollapseMonitor, CyclePlanner
from keras_capsnet.layers.routing_layer import RoutingLayer
from keras_capsnet.ops.backend import has_accelerator
from keras_capsnet.optimizers import OneCycleAdam
from keras_capsnet.preprocessing.validation import Batch, is_tf_dataset
from keras_capsnet.schema import take_examples
from keras_capsnet.support import memory
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.seen_examples import SeenExamplesRecorder

if TYPE_CHECKING:
    from keras_capsnet.tasks.task import Task

_SCHEDULE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
_CHECKPOINT_CALLBACKS = (keras.callbacks.EarlyStopping, keras.callbacks.ModelCheckpoint)


def select_for_output(value: Any, output_name: str) -> Any:
    """Unwrap a loss or metrics that are given under the name of their output, as Keras allows."""
    if not isinstance(value, dict):
        return value
    if list(value) != [output_name]:
        raise UserError(
            f'A loss and metrics apply to the output "{output_name}" alone; received them for {list(value)}.'
        )
    return keras.tree.flatten(value[output_name])


def begin_training(model: Task, data: Any, sample: Batch | None) -> None:
    """Fix the scales that are unset from a validated `sample` of the training `data`."""
    inputs, labels = sample or (None, None)
    model.origin = None
    model.preprocessor.adapt(inputs, data)
    model.adapt_to_labels(labels)


@contextlib.contextmanager
def prepare_fit(model: Task, arguments: dict[str, Any]) -> Iterator[None]:
    """Edit the `arguments` of `fit` in place: validate the data, and add the default callbacks."""
    source: Any = arguments.get("x")
    recorder = SeenExamplesRecorder()
    user_callbacks = arguments.get("callbacks")
    callbacks = [recorder, *(getattr(user_callbacks, "callbacks", user_callbacks) or [])]
    x, y = model.prepare_labels(source, arguments.get("y"), arguments)
    with model.create_validator() as validator:
        x, sample = validator.peek(x, y)
        if sample is None and not model.preprocessor.has_scale:
            raise UserError(f"The input scale cannot be read from a {type(x).__name__}. Give a value_range.")
        if sample is not None:
            sample = _select_training_examples(sample, arguments)
            require_memory(model, min(arguments.get("batch_size") or 32, len(sample[1])))
            callbacks = _add_default_callbacks(callbacks, *sample)
        begin_training(model, x, sample)
        arguments["callbacks"] = callbacks

        with plan_schedule(model, callbacks, x, arguments.get("steps_per_epoch")):
            record_train, record_validation = (
                functools.partial(recorder.record, split) for split in ("train", "validation")
            )
            if hasattr(source, "hash_identities"):  # a split of `data.load`, whose batches may be augmented
                model.seen_examples = model.seen_examples.add(train=source.hash_identities())
            arguments["x"], arguments["y"] = validator.validate_data(x, y, record_train)
            if (validation_data := arguments.get("validation_data")) is not None:
                is_arrays = isinstance(validation_data, tuple | list)
                pair = model.prepare_labels(*(validation_data[:2] if is_arrays else (validation_data, None)))
                pair = validator.validate_data(*pair, record_validation)
                arguments["validation_data"] = (*pair, *validation_data[2:]) if is_arrays else pair[0]
            try:
                yield
            finally:
                recorder.flush(model)


def _select_training_examples(sample: Batch, arguments: dict[str, Any]) -> Batch:
    """Return `sample` without the examples that `validation_split` holds out."""
    inputs, labels = sample
    if labels is None:
        raise UserError("fit needs labels: pass `y`, or a dataset of (inputs, labels).")
    fraction = arguments.get("validation_split") or 0 if arguments.get("validation_data") is None else 0
    indices = slice(int(len(labels) * (1 - fraction)) or None)
    return take_examples(inputs, indices), labels[indices]


def _add_default_callbacks(callbacks: list[Any], x: Any, y: Any) -> list[Any]:
    """Return `callbacks` with those that use a sample of the training data, unless the caller supplies them."""
    classes = set(map(type, callbacks))
    saves_weights = any(isinstance(callback, _CHECKPOINT_CALLBACKS) for callback in callbacks)
    first = [] if BatchNormRecalibrator in classes else [BatchNormRecalibrator(x, every_epoch=saves_weights)]
    return [*first, *callbacks, *([] if CollapseMonitor in classes else [CollapseMonitor(x, y)])]


@contextlib.contextmanager
def plan_schedule(model: Task, callbacks: list[Any], x: Any, steps_per_epoch: int | None) -> Iterator[None]:
    """Give one `fit` its cycle. A schedule callback of Keras replaces the cycle, and its changes end with the `fit`."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if not isinstance(optimizer, OneCycleAdam):
        yield
        return
    initial_rate = None
    if any(isinstance(callback, _SCHEDULE_CALLBACKS) for callback in callbacks):
        initial_rate = float(ops.convert_to_numpy(optimizer.learning_rate))
    else:
        callbacks.insert(0, CyclePlanner(optimizer, steps_per_epoch or _count_batches(x)))
    optimizer.plan_cycle(0)
    try:
        yield
    finally:
        optimizer.plan_cycle(0)
        if initial_rate is not None:
            optimizer.learning_rate = initial_rate


def _count_batches(x: Any) -> int | None:
    """Return the length of a dataset of unknown cardinality, by reading it once."""
    if is_tf_dataset(x) and x.cardinality() == -2:  # tf.data.UNKNOWN_CARDINALITY
        return sum(1 for _ in x)
    return None


def require_memory(model: keras.Model, batch_size: int) -> None:
    """Raise a `UserError` if a training step of this `batch_size` cannot fit in the host's memory."""
    if has_accelerator():
        return
    outputs = keras.tree.flatten([layer.output for layer in model.layers if hasattr(layer, "kernel")])
    outputs = [output for output in outputs if None not in output.shape[1:]]
    activation_bytes = 4 * 3 * batch_size * sum(math.prod(output.shape[1:]) for output in outputs)
    routing_bytes = sum(
        layer.estimate_training_bytes(batch_size) for layer in model.layers if isinstance(layer, RoutingLayer)
    )
    description = f"A training step of batch size {batch_size}"
    memory.require_capacity(activation_bytes + routing_bytes, description, "Use a smaller batch size.")
