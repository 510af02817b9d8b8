"""Reading Keras files of any format, always in safe mode."""

import io
import json
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_capsnet.migrations.models import Config, upgrade_config
from keras_capsnet.support.errors import UserError, format_cause

CONFIG_KEY = "description"  # of a model's own variables
INSTALL_HUB = 'Install KerasHub with: pip install "keras-capsnet[hub]"'
_MODEL_CLASSES = ("CapsNet", "ConvNet")  # of formats 1 to 5


def load_keras_file(path: Path, compile: bool = False) -> keras.Model:
    """Load a `.keras` file."""
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise UserError(f"{path} is damaged, truncated or not a .keras file.")
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as directory:
            if _upgrade_nested_models(config := json.loads(archive.read("config.json"))):
                return _load_with_config(archive, config, Path(directory, path.name), compile)
        return keras.models.load_model(path, compile=compile, safe_mode=True)
    except (ValueError, KeyError, TypeError, OSError, ImportError, zipfile.BadZipFile) as error:
        remedy = f" {INSTALL_HUB}" * ("keras_hub" in str(error))
        raise UserError(f"{path} cannot be loaded: {format_cause(error)}{remedy}") from error


def _load_with_config(archive: zipfile.ZipFile, config: Config, copy_path: Path, compile: bool) -> keras.Model:
    with zipfile.ZipFile(copy_path, "w") as copy:
        for name in archive.namelist():
            copy.writestr(name, json.dumps(config) if name == "config.json" else archive.read(name))
    return keras.models.load_model(copy_path, compile=compile, safe_mode=True)


def load_h5_file(path: Path, compile: bool = False) -> keras.Model:
    """Load a whole model in Keras's legacy HDF5 format."""
    with tempfile.TemporaryDirectory() as directory:
        with h5py.File(copy_path := shutil.copyfile(path, Path(directory, path.name)), "r+") as file:
            _upgrade_nested_models(config := json.loads(file.attrs["model_config"]))
            file.attrs["model_config"] = json.dumps(config)
        return keras.models.load_model(copy_path, compile=compile, safe_mode=True)


def _upgrade_nested_models(node: Any, parent_class: str = "") -> bool:
    """Edit a serialized model in place, and return whether it changed.

    Up to format 5, a model returned only its scores when `Sequential` or `TimeDistributed` called it.
    """
    if not isinstance(node, dict | list):
        return False
    if isinstance(node, dict) and isinstance(class_name := node.get("class_name"), str):
        if class_name.removeprefix("keras_capsnet>") in _MODEL_CLASSES:
            needs_upgrade = parent_class in ("Sequential", "TimeDistributed") and "return_dict" not in node["config"]
            node["config"] |= {"return_dict": False} if needs_upgrade else {}
            return needs_upgrade
        parent_class = class_name
    children = node.values() if isinstance(node, dict) else node
    return sum(_upgrade_nested_models(child, parent_class) for child in children) > 0


def read_weights_config(path: Path) -> Config | None:
    """Return the upgraded config that is stored with the weights at `path`, or None if there is none."""
    source: Any = path
    if path.name.endswith(".weights.json"):  # the index of shards, of which the first has the model's own variables
        source = min(path.parent.glob(f"{path.name.removesuffix('.weights.json')}_*.weights.h5"), default=path)
    elif path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            source = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(source, "r") as file:
        if "model_config" in file.attrs:
            config = json.loads(file.attrs["model_config"])["config"]
            return upgrade_config(config) if "architecture" in config else None
        variable = file.get(f"vars/{CONFIG_KEY}")
        return None if variable is None else upgrade_config(json.loads(variable[()].tobytes()))
