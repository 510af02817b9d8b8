"""The part of a model that all tasks share: from the preprocessor's inputs to named feature levels."""

from typing import Any

import keras

from keras_capsnet.backbones import compact, pretrained
from keras_capsnet.backbones.architecture import Architecture
from keras_capsnet.backbones.branch import Branch
from keras_capsnet.backbones.preset import Preset
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.preprocessing import Preprocessor
from keras_capsnet.preprocessing.preprocessor import apply_table_encoding
from keras_capsnet.schema import InputSchema, list_inputs, map_inputs
from keras_capsnet.support.errors import UserError


class Backbone:
    """Builds a stem and a primary layer on each input of a preprocessor.

    It is not a nested model: its layers are part of the task's own graph, so `get_layer` finds them.

    Args:
        preprocessor: Supplies the inputs.
        preset: Sizes the architecture. A table among named inputs is always sized by `compact`.
        num_parents: The number of output capsules that the head will have.
        overrides: Fields of `Architecture`. With named inputs, a key that names an input holds that input's own.
        network: A pretrained network in place of the stem. With named inputs, it applies to the one image.
        routing_options: `routing` and `routing_iterations`, or None for the CNN twin.

    Attributes:
        branches: The `Branch` of the input, or a dict of them.
        stem_outputs: The output of each branch's stem.
        outputs: The last feature level of each branch.
        overridden_fields: The names in `overrides`.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        preset: Preset,
        num_parents: int,
        overrides: dict[str, Any] | None,
        network: pretrained.Identifier | None,
        routing_options: dict[str, Any] | None,
    ) -> None:
        self.preprocessor, self.num_parents, self.routing_options = preprocessor, num_parents, routing_options
        self.pretrained = None if network is None else pretrained.get(network)
        self.overridden_fields = frozenset(overrides or ())
        schemas = preprocessor.declared_schema
        if isinstance(schemas, dict):
            options: Any = distribute_options(schemas, preset, overrides or {}, self.pretrained)
        else:
            options = preset, overrides or {}, self.pretrained
        structures = schemas, preprocessor.inputs, preprocessor.scaling, preprocessor.prefixes, options
        built = map_inputs(self._build_branch, *structures)
        self.branches, self.stem_outputs, self.outputs = (
            map_inputs(lambda parts, index=index: parts[index], built) for index in range(3)
        )
        if self.is_equivariant:
            if isinstance(schemas, dict):
                raise UserError(f'preset="pose" takes one image; received the inputs {list(schemas)}.')
            if not (schemas.short_side or schemas.variable_size):  # stretching an image would change its angles
                preprocessor.declared_schema = schemas.replace(short_side=min(schemas.grid))

    def _build_branch(
        self, schema: InputSchema, inputs: Tensor, scaling: keras.Layer, prefix: str, options: Any
    ) -> tuple[Branch, Tensor, Tensor]:
        preset, overrides, network = options
        features = scaling(inputs) if network is None else network.extract_features(inputs, scaling(inputs), schema)
        features = apply_table_encoding(schema, features, inputs, dtype=scaling.dtype_policy, name=f"{prefix}encoding")
        if features.ndim == 2:  # a table's columns, or a network's vector, are the channels of one position
            features = keras.layers.Reshape((1, -1), dtype=features.dtype)(features)
        feature_grid = None if network is None else features.shape[1:-1]
        if network and network.normalization:  # the mean of such features is more informative than their layout
            overrides, feature_grid = {"pool_size": feature_grid, **overrides}, (1,) * (features.ndim - 2)
        architecture = preset.resolve_architecture(schema.shape, self.num_parents, overrides, feature_grid)

        dtype = self.preprocessor.dtype_policy
        branch = Branch(architecture, dtype, prefix, self.routing_options is not None)
        if network is None:
            features = self.prepare_stem_input(features, schema, dtype=dtype, name=f"{prefix}stem_input")
        stem_output = branch.add_stem(features, inputs if schema.padded and network is None else None)
        return branch, stem_output, self.add_children(branch, stem_output, prefix)

    def add_children(self, branch: Branch, stem_output: Tensor, prefix: str) -> Tensor:
        """Return the last feature level: by default the primary layer, followed by any blocks."""
        options = {"dtype": self.preprocessor.dtype_policy, "name": f"{prefix}primary_input"}
        output = branch.add_primary_layer(self.prepare_primary_input(stem_output, branch.architecture, **options))
        return branch.add_blocks(output, self.routing_options) if self.routing_options else output

    def prepare_stem_input(self, features: Tensor, schema: InputSchema, **layer_options: Any) -> Tensor:
        """Return the scaled inputs. A task's subclass may apply a weightless layer with `layer_options`."""
        return features

    def prepare_primary_input(self, features: Tensor, architecture: Architecture, **layer_options: Any) -> Tensor:
        """Return the stem's output. A task's subclass may apply a weightless layer with `layer_options`."""
        return features

    @property
    def architecture(self) -> Any:
        """The `Architecture`, or a dict with that of each named input."""
        return map_inputs(lambda branch: branch.architecture, self.branches)

    @property
    def is_equivariant(self) -> bool:
        return any(architecture.turning for architecture in list_inputs(self.architecture))

    @property
    def feature_levels(self) -> dict[str, Tensor]:
        """The output of each stage by name, from the highest resolution to the lowest."""
        return {name: level for branch in list_inputs(self.branches) for name, level in branch.levels.items()}


def distribute_options(
    schemas: dict[str, InputSchema], preset: Preset, overrides: dict[str, Any], network: Any
) -> dict[str, tuple[Preset, dict[str, Any], Any]]:
    """Return the preset, the overrides and the pretrained network of each named input."""
    image_names = [name for name, schema in schemas.items() if schema.modality == "image"]
    if network and len(image_names) != 1:
        raise UserError(f"With named inputs, backbone requires exactly one image input; received {image_names}.")
    own = {name: value for name, value in overrides.items() if name in schemas and isinstance(value, dict)}
    shared = {name: value for name, value in overrides.items() if name not in own}
    return {
        name: (
            compact.PRESET if schema.modality == "table" else preset,
            shared | own.get(name, {}),
            network if name in image_names else None,
        )
        for name, schema in schemas.items()
    }
