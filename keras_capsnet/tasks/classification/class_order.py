"""Matching the labels of a dataset that names its classes to a model's class order."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Tensor
from keras_capsnet.preprocessing.validation import is_tf_dataset
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.classification.target import ClassTarget

_LABEL_PRESERVING_OPS = ("Identity", "Cast", "OneHot", "Reshape", "Squeeze", "ExpandDims", "EnsureShape")


def get_class_names(data: Any) -> tuple[str, ...] | None:
    """Return the class names that the labels of `data` index, or None if it has none.

    `tf.data` transformations drop the `class_names` attribute, so it is looked up through those that preserve labels.
    TensorFlow has no public API for a dataset's inputs.
    """
    if indices := getattr(data, "class_indices", None):  # of `ImageDataGenerator`
        return tuple(map(str, sorted(indices, key=indices.get)))
    if not is_tf_dataset(data) and not isinstance(data, keras.utils.PyDataset):
        return None
    if (names := getattr(data, "class_names", None)) is not None:
        return tuple(map(str, names))
    if not is_tf_dataset(data) or (hasattr(data, "_map_func") and not _preserves_labels(data._map_func.function.graph)):
        return None
    input_names = set(map(get_class_names, data._inputs()))
    return input_names.pop() if len(input_names) == 1 else None


def _preserves_labels(graph: Any) -> bool:
    """Return whether the second output of a traced `map` function is its second input, in any encoding."""
    if min(len(graph.inputs), len(graph.outputs)) < 2:
        return False
    tensor = graph.outputs[1]
    while tensor.op.type in _LABEL_PRESERVING_OPS:
        tensor = tensor.op.inputs[0]
    return tensor.name == graph.inputs[1].name


def match_class_order(data: Any, target: ClassTarget) -> list[int] | None:
    """Return the model's index for each class of `data`, or None if the labels need no conversion.

    Raises:
        UserError: If `data` has classes that `target` lacks, and its order cannot be the same.
    """
    if (names := get_class_names(data)) is None:
        return None
    indices = target.find_class_indices(names)
    known_indices = [index for index in indices if index is not None]
    if len(known_indices) == len(names):
        return None if known_indices == list(range(target.size)) else known_indices
    has_same_order = all(target.names.index(name) == names.index(name) for name in {*names} & {*target.names})
    if target.has_default_names or (has_same_order and len(names) >= target.size):
        return None
    unknown_names = [repr(name) for name, index in zip(names, indices, strict=True) if index is None]
    raise UserError(
        f"The dataset's class_names include {format_list(unknown_names)}, which are not among the model's class_names: "
        f"{format_list(list(map(repr, target.names)))}. Use the same names for both."
    )


def align_labels(data: Any, target: ClassTarget) -> Any:
    """Return `data` with its labels in the class order of `target`."""
    if (indices := match_class_order(data, target)) is None:
        return data

    def convert_batch(*batch: Any) -> tuple[Any, ...]:
        if len(batch) < 2:
            return batch[0]
        return batch[0], _convert_labels(batch[1], indices, target.size), *batch[2:]

    if is_tf_dataset(data):
        import tensorflow as tf

        return data.map(tf.autograph.experimental.do_not_convert(convert_batch))
    return _MappedDataset(data, convert_batch)


def _convert_labels(labels: Tensor, indices: list[int], num_classes: int) -> Tensor:
    if len(labels.shape) == 2 and labels.shape[1] == len(indices):  # one-hot or multi-hot
        return ops.matmul(ops.cast(labels, "float32"), np.equal.outer(indices, range(num_classes)).astype("float32"))
    return ops.take(np.array(indices, "int32"), ops.cast(labels, "int32"))


class _MappedDataset(keras.utils.PyDataset):
    def __init__(self, dataset: Any, convert_batch: Any) -> None:
        super().__init__()
        self._dataset, self._convert_batch = dataset, convert_batch

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches

    def __getitem__(self, index: int) -> Any:
        return keras.tree.map_structure(ops.convert_to_numpy, self._convert_batch(*self._dataset[index]))

    def on_epoch_begin(self) -> None:
        self._dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()
