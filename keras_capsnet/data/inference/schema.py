"""Inference of the input schema of a source: its shape, and the scales and categories of the training examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_capsnet.data import conversion, statistics
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.inference import shapes
from keras_capsnet.data.raw_dataset import InputMetadata, TableCells
from keras_capsnet.data.sources import Source
from keras_capsnet.layers.input_scaling import BYTE_RANGE
from keras_capsnet.schema import InputSchema, map_inputs


def infer_input_schema(source: Source, train_mask: np.ndarray, shape: Sequence[int] | None) -> Any:
    """Return the input schema of `source`, or a dict with that of each named input.

    Args:
        source: The source to describe.
        train_mask: True for the examples of its training split that are not held out. Statistics use only these.
        shape: The input shape, or None to infer it. With named inputs, it is that of the files.
    """
    splits = [source.splits["train"], *(split for name, split in source.splits.items() if name != "train")]

    def infer_schema(metadata: InputMetadata, *inputs: Any) -> InputSchema:
        is_side_table = isinstance(source.raw.metadata, dict) and metadata.modality == "table"
        schema = _infer_structure(source, metadata, inputs, None if is_side_table else shape)
        if isinstance(inputs[0], EncodedImages):
            return schema.replace(value_range=BYTE_RANGE)
        if isinstance(inputs[0], TableCells):
            columns = schema.columns or [str(index + 1) for index in range(schema.size)]
            categories = {
                columns[index]: statistics.list_categories(cells[train_mask], columns[index])
                for index, cells in inputs[0].strings.items()
            }
            schema = schema.replace(columns=columns, categories=categories)
        values = conversion.convert_inputs(inputs[0], schema)
        conversion.require_finite(values, schema.impute, "inputs", splits[0].names, f"The train split of {source.name}")
        return statistics.fit_scale(schema, values[train_mask], source.name)

    return map_inputs(infer_schema, source.raw.metadata, *(split.inputs for split in splits))


def _infer_structure(source: Source, metadata: InputMetadata, inputs: Sequence[Any], shape: Any) -> InputSchema:
    """Return the schema without what depends on the split. `inputs` has those of each split, the training one first."""
    if source.has_object_labels:
        sizes = inputs[0].metadata.shapes
        typical_shape = (*np.median(sizes[:, :2], axis=0).astype(int), shape[-1] if shape else sizes[:, 2].max())
        return InputSchema.from_shape(typical_shape, variable_size=True)
    if isinstance(inputs[0], EncodedImages):
        return InputSchema.from_shape(shape or inputs[0].infer_input_shape())
    arrays = [each.numbers if isinstance(each, TableCells) else each for each in inputs]
    modality = metadata.modality if isinstance(source.raw.metadata, dict) else source.options.kind or metadata.modality
    lengths, stored_shape = {array.shape[1] for array in arrays}, arrays[0].shape[1:]
    padded = metadata.padded or (metadata.modality == "signal" and len(lengths) > 1)
    if shape is None and padded:
        shape = max(lengths), *(stored_shape[1:] or (1,))
    elif shape is None and metadata.is_channels_last and modality == metadata.modality:
        shape = stored_shape
    elif shape is None:
        shape = shapes.infer_shape(arrays[0], modality or source.options.kind, metadata.named_modality, source.name)
    schema = InputSchema.from_shape(shape, padded=padded, sample_rate=metadata.sample_rate)
    if metadata.columns and len(metadata.columns) == schema.shape[-1] and schema.modality == metadata.modality:
        schema = schema.replace(columns=metadata.columns)
    return schema.replace(impute=schema.modality == "table" and any(np.isnan(array).any() for array in arrays))
