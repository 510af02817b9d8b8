"""Pretrained networks that replace the stem: a user's own model, or a KerasHub preset."""

import functools
import hashlib
import importlib
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_capsnet.migrations import model_files
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.schema import InputSchema
from keras_capsnet.support import keras_graph
from keras_capsnet.support.errors import UserError, format_cause

IDENTITY = "identity"  # the name to use for inputs that are a network's features already
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class PretrainedNetwork(NamedTuple):
    """A network and its preprocessing.

    Attributes:
        network: The Keras layer or model.
        normalization: The `size`, `scale` and `offset` to apply to pixels from 0 to 1, or None to pass raw inputs.
    """

    network: keras.Layer
    normalization: dict[str, Any] | None = None

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """The shape that the network was built for, if it is fixed."""
        if self.normalization:
            return self.normalization["size"] and (*self.normalization["size"], 3)
        shape = _get_input_shape(self.network)
        return None if not shape or None in shape else shape

    @property
    def digest(self) -> str:
        """A hash of the weights."""
        digest = hashlib.sha256()
        for weight in self.network.get_weights():
            digest.update(weight.tobytes())
        return digest.hexdigest()[:32]

    def extract_features(self, inputs: Tensor, scaled_inputs: Tensor, schema: InputSchema) -> Tensor:
        """Return (batch, *grid, channels) or (batch, channels)."""
        if self.normalization:
            inputs = _normalize_images(scaled_inputs, schema, **self.normalization)
        names = self.network.input if isinstance(self.network, keras.Function) else None
        try:
            features = self.network(dict.fromkeys(names, inputs) if isinstance(names, dict) else inputs)
        except ValueError as error:
            raise UserError(f"The backbone cannot take {schema}: {format_cause(error)}") from error
        if not isinstance(features, keras.KerasTensor) or not 2 <= features.ndim <= 5 or None in features.shape[1:]:
            raise UserError(
                f"The backbone must return one tensor of a fixed shape, (batch, *grid, channels); it returns "
                f"{features}. Wrap it in a keras.Model that selects one output."
            )
        return features


type Identifier = keras.Layer | PretrainedNetwork | str | Path


def get(identifier: Identifier) -> PretrainedNetwork:
    """Resolve a model's `backbone` argument. A name or a path gives a frozen copy."""
    if isinstance(identifier, PretrainedNetwork):
        return identifier
    if isinstance(identifier, str | Path):
        shared = load_shared(str(identifier))
        network = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(shared.network))
        network.set_weights(shared.network.get_weights())
        network.trainable = False
        return shared._replace(network=network)
    if not isinstance(identifier, keras.Layer):
        raise UserError(f"backbone must be a Keras model, a .keras file or a KerasHub preset; received {identifier!r}.")
    shape = _get_input_shape(identifier) if type(identifier).__module__.startswith("keras_hub.") else ()
    if len(shape) != 3 or shape[-1] != 3:
        return PretrainedNetwork(identifier)
    # A KerasHub backbone does not record its preset, and most presets use the statistics of ImageNet.
    normalization = _create_normalization(shape[:2], 1 / _IMAGENET_STD, -_IMAGENET_MEAN / _IMAGENET_STD)
    return PretrainedNetwork(identifier, normalization)


def load_shared(name: str) -> PretrainedNetwork:
    """Load a `.keras` file or a KerasHub preset. The result is cached, so it must not be trained."""
    path = Path(name).expanduser()
    return _load_cached(str(path.resolve()), path.stat().st_mtime_ns) if path.exists() else _load_cached(name, None)


@functools.lru_cache(2)
def _load_cached(name: str, modification_time: int | None) -> PretrainedNetwork:
    if name == IDENTITY:
        return PretrainedNetwork(keras.layers.Identity(name=IDENTITY))
    if not name.endswith((".keras", ".h5")) and not Path(name).is_file():
        return _load_hub_preset(name)
    if modification_time is None:
        raise UserError(f"The backbone {name} does not exist.")
    return get(model_files.load_keras_file(Path(name)))


def _load_hub_preset(name: str) -> PretrainedNetwork:
    try:
        hub = importlib.import_module("keras_hub")
    except ImportError as error:
        raise UserError(
            f"The backbone {name} is not a file, so it is taken for a preset. {model_files.INSTALL_HUB}"
        ) from error
    try:
        converter = hub.layers.ImageConverter.from_preset(name)
        size = getattr(converter, "image_size", None)
        loaded = get(hub.models.Backbone.from_preset(name))
    except Exception as error:  # the client of each model host has its own error types
        cause = format_cause(error).split(". ")[0].rstrip(".")
        raise UserError(f"The backbone {name} is no .keras file, and no preset for images: {cause}.") from error
    if loaded.normalization is None:
        raise UserError(f"The backbone {name} does not take RGB images alone. Choose an image classification preset.")
    if converter is None:
        return loaded
    scale, offset = np.multiply(1 if converter.scale is None else converter.scale, 255), converter.offset or 0
    return loaded._replace(normalization=_create_normalization(loaded.normalization["size"] or size, scale, offset))


def _create_normalization(size: Any, scale: Any, offset: Any) -> dict[str, Any]:
    scale, offset = (np.broadcast_to(each, 3).astype(float).tolist() for each in (scale, offset))
    return {"size": list(size) if size and None not in size else None, "scale": scale, "offset": offset}


def _normalize_images(
    images: Tensor, schema: InputSchema, size: list[int] | None, scale: list[float], offset: list[float]
) -> Tensor:
    if not schema.accepts_image_files:
        raise UserError(f"This backbone takes grayscale or RGB images, and the inputs are {schema}.")
    if size and tuple(size) != schema.grid:
        images = keras.ops.image.resize(images, tuple(size), data_format="channels_last")
    if schema.shape[-1] == 1:
        images = keras.layers.Concatenate(name="coloured")([images] * 3)
    return keras.layers.Rescaling(scale, offset, name="normalized")(images)


def _get_input_shape(network: keras.Layer) -> tuple[Any, ...]:
    """Return the shape without the batch axis, or () unless the network has exactly one input."""
    inputs = getattr(network, "inputs", None) or []
    return tuple(inputs[0].shape[1:]) if len(inputs) == 1 else ()


def unfreeze(network: keras.Layer) -> None:
    """Make `network` trainable, except its batch normalization, whose statistics small batches would degrade."""
    for layer in keras_graph.list_nested_layers(network):
        layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
