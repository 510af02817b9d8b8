"""The config of a task, the metadata that is stored with its weights, and `load_model`."""

import contextlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_capsnet.backbones.pretrained import PretrainedNetwork
from keras_capsnet.migrations import model_files
from keras_capsnet.migrations.models import VERSION_FIELDS, Config, list_compatible_configs, upgrade_config
from keras_capsnet.schema import InputSchema, Target, map_inputs
from keras_capsnet.support import keras_graph
from keras_capsnet.support.errors import UserError, raise_as_user_error
from keras_capsnet.tasks.seen_examples import SeenExamples

if TYPE_CHECKING:
    from keras_capsnet.tasks.task import Task


class ArchitectureMismatchError(UserError):
    """The weights at `path` were trained under another architecture than that of `model`."""

    model: Task
    path: Path


def get_config(model: Task) -> Config:
    backbone = model.feature_extractor
    return {
        **model.legacy_state.get_config(),
        "name": model.name,
        "trainable": model.trainable,
        "dtype": keras.dtype_policies.serialize(model.dtype_policy),
        "reads": map_inputs(InputSchema.get_config, model.preprocessor.declared_schema),
        "target": keras.saving.serialize_keras_object(model.target),
        "preset": model.preset,
        "backbone": keras.saving.serialize_keras_object(model.backbone),
        "backbone_pixels": backbone.pretrained and backbone.pretrained.normalization,
        "architecture": map_inputs(lambda architecture: architecture.get_config(), model.architecture),
        "return_dict": model.return_dict,
        # An optimizer's saved state has entries only for the layers that it trained.
        "frozen": [layer.name for layer in model.layers if layer.weights and not layer.trainable],
        **model.get_head_config(),
    }


def _is_named(config: Config) -> bool:
    return all(isinstance(value, dict) for value in config.values())


def list_input_configs(config: Config) -> list[Config]:
    """Return the entry of each input in the `architecture` or `reads` of a model's config."""
    return list(config.values()) if _is_named(config) else [config]


def restore_schema(config: Config) -> Any:
    return map_inputs(lambda each: InputSchema(**each), config) if _is_named(config) else InputSchema(**config)


def build_model(model_class: Any, config: Config, custom_objects: Any) -> Any:
    """Build a model from an upgraded config."""
    arguments = {name: value for name, value in config.items() if name not in (*VERSION_FIELDS, "frozen")}
    target, network = (
        keras.saving.deserialize_keras_object(arguments.pop(name), custom_objects) for name in ("target", "backbone")
    )
    normalization, schema = arguments.pop("backbone_pixels"), restore_schema(arguments.pop("reads"))
    if arguments["trainable"]:  # or Keras would also unfreeze the backbone
        del arguments["trainable"]
    backbone = None if network is None else PretrainedNetwork(network, normalization)
    model = model_class(schema, target, backbone=backbone, **arguments)
    for layer in model.layers:
        if layer.name in config["frozen"]:
            for sublayer in keras_graph.list_nested_layers(layer):  # KerasHub's layers do not propagate it
                sublayer.trainable = False
    model.legacy_state.restore(config)
    return model


def save_metadata(model: Task, store: Any) -> None:
    """Store the config too, so that a file of weights alone describes its model."""
    config = {name: value for name, value in model.get_config().items() if name != "backbone"}
    store[model_files.CONFIG_KEY] = np.frombuffer(json.dumps({**config, "origin": model.origin}).encode(), "uint8")
    model.seen_examples.save(store)
    model.calibrator.save(model, store)


def load_metadata(model: Task, store: Any) -> None:
    """Restore what `save_metadata` stored. The weights of the layers are loaded afterward."""
    if model.return_dict:
        model.legacy_state.raise_deferred_error()
    model.seen_examples, model.origin = SeenExamples.load(store), None
    model.calibrator.load(store)
    if model_files.CONFIG_KEY not in list(store.keys()):
        model.preprocessor.adapt(None)
        model.legacy_state.begin_loading(None)
        return
    stored = upgrade_config(json.loads(np.asarray(store[model_files.CONFIG_KEY]).tobytes()))
    model.origin = stored["origin"]
    model.legacy_state.begin_loading(stored)
    model.preprocessor.restore_metadata(restore_schema(stored["reads"]))
    if (target := _restore_target(stored)).size == model.target.size:
        model.adopt_target(target)
    if _get_prediction_settings(model.get_config()) != _get_prediction_settings(stored):
        model.calibrator.set(model, None)


def _restore_target(config: Config) -> Target:
    return keras.saving.deserialize_keras_object(config["target"])


def _get_prediction_settings(config: Config) -> str:
    """Return the settings under which equal weights give other predictions, or predictions of another meaning."""
    architectures, schemas = list_input_configs(config["architecture"]), list_input_configs(config["reads"])
    settings = [
        *({name: each[name] for name in each if not name.startswith(("decoder", "jitter"))} for each in architectures),
        *(schema.get("padded", False) for schema in schemas),
        *(config.get("routing"), config.get("routing_iterations"), type(_restore_target(config)).__name__),
    ]
    return json.dumps(settings, sort_keys=True)


def _list_candidates(model: Task, config: Config, path: Path) -> list[Config]:
    with raise_as_user_error(f"{path} could not be loaded", zipfile.BadZipFile, KeyError):
        stored = model_files.read_weights_config(path)
    if stored:
        names, stored_names = model.target.names, _restore_target(stored).names
        has_default_names = stored_names == tuple(map(str, range(len(stored_names))))
        if names != stored_names and sorted(names) == sorted(stored_names) and not has_default_names:
            raise UserError(
                f"The weights have the {model.target.names_argument} {list(stored_names)}, and the model has another "
                f"order: {list(names)}."
            )
    return list_compatible_configs(config, stored, model.feature_extractor.overridden_fields)


@contextlib.contextmanager
def require_compatible_weights(model: Task, path: Path) -> Iterator[None]:
    """Raise an `ArchitectureMismatchError` if the weights at `path` require another architecture than the model's."""
    config = model.get_config()
    candidates = _list_candidates(model, config, path)
    others = [candidate for candidate in candidates if candidate is not config]
    error = ArchitectureMismatchError(
        f"{path} could not be loaded, because its architecture differs from this model's. Use "
        f"keras_capsnet.load_model({str(path)!r}, like=model), which returns a model with the file's architecture. "
        "For a keras-tuner search, use keras_capsnet.tuning.load_best_model(tuner)."
    )
    error.model, error.path = model, path
    if others and len(others) == len(candidates):
        raise error
    try:
        yield
    except ValueError as cause:
        if others:
            raise error from cause
        raise


def load_model(path: str | Path, *, like: Task | None = None, compile: bool = True) -> keras.Model:
    """Open a model file of any released version, in Keras's safe mode.

    `keras.models.load_model` and `model.load_weights` open most files too. This also opens weights whose architecture
    differs from that of the current preset, and a `Sequential` or `TimeDistributed` around a model that was saved
    without the argument `return_dict`.

    Args:
        path: A `.keras` or `.h5` file of a whole model, or with `like` a file of weights.
        like: A model built with the arguments under which the weights were trained. It is not changed.
        compile: Whether to restore the loss, the metrics and the optimizer.

    Returns:
        A new model. With `like`, it has the file's architecture, except for the fields that `like` overrides.

    Raises:
        UserError: If the file is damaged, is of a later format, or does not fit `like`.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    if like is None:
        if ".weights." in path.name:
            raise UserError(f"{path} holds only weights. Pass a model with the same arguments as `like`.")
        load_file = model_files.load_h5_file if path.suffix in (".h5", ".hdf5") else model_files.load_keras_file
        return load_file(path, compile)
    config = like.get_config()
    for candidate in _list_candidates(like, config, path) or [config]:
        model = like.from_config(candidate)
        if compile and like.compiled:
            model.compile_from_config(like.get_compile_config())
        try:
            keras.Model.load_weights(model, path)
        except ValueError as error:
            cause = error
        else:
            return model
    raise UserError(f"{path} could not be loaded: its weights do not fit the model `like`.") from cause
