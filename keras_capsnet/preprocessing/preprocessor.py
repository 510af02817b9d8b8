"""The input tensors of a model, and the layers that scale them."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_capsnet.layers import ColumnScaling, InputScaling
from keras_capsnet.layers.input_scaling import MAX_SCALED_MAGNITUDE
from keras_capsnet.layers.table_encoding import TableEncoding
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.schema import InputSchema, Named, count_values, get_shapes, list_inputs, map_inputs
from keras_capsnet.schema.categories import get_codes
from keras_capsnet.support.errors import UserError

type InputShape = Named[Sequence[int] | InputSchema]


def create_scaling_layer(schema: InputSchema, **options: Any) -> InputScaling:
    if schema.means or (schema.modality == "table" and not schema.value_range):
        return ColumnScaling(schema.shape[-1], schema.means, schema.stds, schema.impute, **options)
    return InputScaling(schema.value_range, **options)


def scale_to_unit(schema: InputSchema, values: np.ndarray) -> np.ndarray:
    """Return `values` as a model of this schema scales them, to about 0–1."""
    return ops.convert_to_numpy(create_scaling_layer(schema, dtype="float32").normalize(np.asarray(values, "float32")))


def apply_table_encoding(schema: InputSchema, scaled: Tensor, raw: Tensor, **layer_options: Any) -> Tensor:
    """Return the features of a table with categories or indicators of missing values, and otherwise `scaled`."""
    if not (schema.categories or schema.indicators):
        return scaled
    codes = list(map(get_codes, schema.column_categories))
    return TableEncoding(codes, schema.indicators, **layer_options)([scaled, raw])


def encode_table(schema: InputSchema, values: np.ndarray) -> np.ndarray:
    """Return the rows `values` as the stem of a model of this schema receives them."""
    scaled, raw = map(ops.convert_to_tensor, (scale_to_unit(schema, values), values))
    return ops.convert_to_numpy(apply_table_encoding(schema, scaled, raw, dtype="float32"))


def are_within(values: Tensor, max_magnitude: float) -> Tensor:
    """Return (batch,): whether all of an example's values are at most `max_magnitude`. A NaN is not."""
    return ops.min(ops.cast(ops.abs(values) <= max_magnitude, "float32"), axis=tuple(range(1, len(values.shape)))) > 0


class Preprocessor:
    """Owns the input schema of a model, its `keras.Input` tensors and the layers that scale them to about 0–1.

    It is not a layer: its layers are part of the model's own graph. For a model with named inputs, each attribute,
    argument and result is a dict with those names.

    Args:
        schema: The schema as far as it is known. A missing scale is learned from the first training data.
        dtype: The model's dtype policy.

    Attributes:
        declared_schema: The schema without the learned scale, which is stored in the weights.
        inputs: The symbolic inputs.
        scaling: The scaling layers.
        dtype_policy: The policy of all layers of the model.
    """

    def __init__(self, schema: Named[InputSchema], dtype: Any = None) -> None:
        self.declared_schema: Any = schema
        self.dtype_policy = keras.dtype_policies.get(dtype)
        # The prefix of the names of an input's layers.
        self.prefixes: Any = {name: f"{name}_" for name in schema} if isinstance(schema, dict) else ""
        self.inputs = map_inputs(
            lambda each, prefix: keras.Input(each.tensor_shape, dtype="float32", name=prefix[:-1] or "inputs"),
            schema,
            self.prefixes,
        )
        self.scaling = map_inputs(
            lambda each, prefix: create_scaling_layer(each, dtype=self.dtype_policy, name=f"{prefix}scaling"),
            schema,
            self.prefixes,
        )
        self._learns_in_call = any(each.value_range is None for each in list_inputs(schema))

    @classmethod
    def from_arguments(cls, input_shape: InputShape, dtype: Any, **ranges: Any) -> Self:
        """Create it from a model's arguments. With named inputs, each of `ranges` is a dict for some of the names."""
        if not isinstance(input_shape, dict):
            return cls(InputSchema.from_shape(input_shape, **ranges), dtype)
        if not input_shape or not all(isinstance(name, str) and name.isidentifier() for name in input_shape):
            raise UserError(f"The keys of input_shape must be identifiers; received {list(input_shape)}.")
        ranges = {argument: value for argument, value in ranges.items() if value is not None}
        for argument, value in ranges.items():
            if not isinstance(value, dict) or value.keys() - input_shape.keys():
                raise UserError(f"{argument} must be a dict with keys among {list(input_shape)}; received {value!r}.")
        schemas = {
            name: InputSchema.from_shape(shape, **{argument: value.get(name) for argument, value in ranges.items()})
            for name, shape in sorted(input_shape.items())
        }
        return cls(schemas, dtype)

    @property
    def schema(self) -> Any:
        """The schema with the learned scale."""
        return map_inputs(
            lambda schema, layer: schema.replace(**layer.schema_fields), self.declared_schema, self.scaling
        )

    @property
    def input_size(self) -> int:
        """The number of values in all inputs of one example."""
        return count_values(get_shapes(self.declared_schema))

    @property
    def is_adapted(self) -> bool:
        """Whether training data has fixed every scale."""
        return all(layer.is_fixed for layer in list_inputs(self.scaling))

    @property
    def has_scale(self) -> bool:
        """Whether every scale is declared or learned."""
        return all(layer.schema_fields for layer in list_inputs(self.scaling))

    def adapt(self, sample: Any, data: Any = None) -> None:
        """Fix each scale that is unset from a validated `sample`, and read metadata from the original `data`."""

        def adapt_input(schema: InputSchema, layer: InputScaling, values: np.ndarray, original: Any) -> InputSchema:
            if layer.is_fixed:
                return schema
            layer.adapt(values)
            return schema.infer_metadata(original)

        if sample is not None:
            originals = data if isinstance(data, dict) == isinstance(sample, dict) else dict.fromkeys(sample)
            self.declared_schema = map_inputs(adapt_input, self.declared_schema, self.scaling, sample, originals)
        self._learns_in_call = False

    def adapt_in_call(self, inputs: Any) -> None:
        """Fix each unset scale from a training batch, for a model inside another model or under a gradient tape."""
        if self._learns_in_call:
            map_inputs(lambda layer, values: layer.adapt_tensor(values), self.scaling, self.conform(inputs))

    def restore_metadata(self, stored: Named[InputSchema]) -> None:
        """Adopt what the schema of loaded weights knows beyond this one, if the shapes are equal."""

        def merge(schema: InputSchema, other: InputSchema) -> InputSchema:
            if schema.shape != other.shape:
                return schema
            if schema.categories and list(map(get_codes, schema.column_categories)) != list(
                map(get_codes, other.column_categories)
            ):
                raise UserError(
                    f"The weights were trained on the categories {other.categories}, and the model has "
                    f"{schema.categories}. Build the model on the data that the weights were trained on."
                )
            return schema.replace(
                columns=other.columns,
                categories=other.categories if schema.categories else None,
                sample_rate=other.sample_rate,
                pixel_range=schema.pixel_range or other.pixel_range,
                short_side=other.short_side or schema.short_side,
            )

        if map_inputs(bool, stored) == map_inputs(bool, self.declared_schema):
            self.declared_schema = map_inputs(merge, self.declared_schema, stored)

    def conform(self, x: Any) -> Any:
        """Cast raw input tensors to float32, and add a missing channel axis."""
        return map_inputs(
            lambda schema, values: ops.reshape(
                ops.cast(values, "float32"), (-1, *schema.resolve_shape(ops.shape(values)[1:]))
            ),
            self.declared_schema,
            x,
        )

    def normalize(self, x: Any) -> Any:
        return map_inputs(lambda layer, values: layer.normalize(values), self.scaling, x)

    def denormalize(self, x: Any) -> Any:
        return map_inputs(lambda layer, values: layer.denormalize(values), self.scaling, x)

    def find_valid(self, x: Any) -> Tensor:
        """Return (batch,): whether an example's inputs are free of NaN, infinite and extreme values."""
        is_valid, *others = (are_within(values, MAX_SCALED_MAGNITUDE) for values in list_inputs(self.normalize(x)))
        for other in others:
            is_valid = is_valid & other
        return is_valid
