"""Upgrades of the manifests of runs, searches and comparisons. The stored `run.json` is never rewritten."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from keras_capsnet.data import splits
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.sources import Source
from keras_capsnet.migrations import FORMAT, legacy_presets, legacy_readers, require_known_format
from keras_capsnet.migrations.models import Config, upgrade_schema
from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError

type StoredManifest = dict[str, Any]  # the content of run.json

_FORMAT_5_DEFAULT_SHIFT = 0.07


class DataMismatchError(UserError):
    """A manifest cannot be upgraded, because the data is not that of its run."""


def is_manifest(content: Any, directory: Path) -> bool:
    """Return whether the JSON `content` of a `run.json` in `directory` is a manifest. A later format raises."""
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        return False
    require_known_format(content["format"], directory)
    return "fingerprint" in content


def upgrade_manifest(
    stored: StoredManifest, source: str, options: ReaderOptions, read_source: Callable[[ReaderOptions], Source]
) -> tuple[StoredManifest, ReaderOptions]:
    """Return a manifest in the current format, and the options with which to read the data of its run.

    Args:
        stored: A manifest of any format.
        source: The path or name of the requested dataset.
        options: The requested reader options.
        read_source: Reads `source`. It is called only for formats 1 to 3, which stored neither schema nor splits.

    Raises:
        DataMismatchError: If `stored` has one of those formats, and `source` is not the data of its run.
    """
    manifest: StoredManifest = {"backbone": None, **stored, "format": FORMAT}
    version = stored["format"]
    if version < 7:
        shape = stored["reads"]["shape"] if version >= 4 else stored["recipe"]["input_shape"]
        options = legacy_readers.upgrade_options(options, shape, has_groups=bool(stored.get("grouping")))
    if version < 4:
        try:
            options = legacy_readers.infer_options(source, options)
            loaded = read_source(options)
        except UserError as error:  # the version that stored the run could not have read this data
            raise DataMismatchError(f"different data ({error})") from error
        manifest |= _compute_format_4_fields(stored, loaded)
    if version < 6:
        manifest |= {"reads": upgrade_schema(manifest["reads"]), "asked": _unset_default_shift(manifest["asked"])}
    return manifest, options


def _compute_format_4_fields(stored: StoredManifest, source: Source) -> Config:
    """Return the fields of a manifest that formats 1 to 3 omitted, or defined differently."""
    recipe = stored["recipe"]
    if stored["fingerprint"] != legacy_readers.compute_fingerprint(source, recipe.get("task")):
        raise DataMismatchError("different data")
    dataset = legacy_readers.build_metadata(source, recipe)
    requested, resolved = _upgrade_recipe(recipe, stored["format"], dataset.num_classes)
    # The default shape of arrays has changed since, and that of image files has not.
    if not source.image_files:
        del requested["input_shape"]
    return {
        "asked": requested,
        "recipe": resolved,
        "fingerprint": dataset.fingerprint,
        "grouping": dataset.group_fingerprint,
        "reads": dataset.reads.get_config(),
        "held_out": splits.encode_masks(dataset.held_out),
    }


def _upgrade_recipe(stored: Config, version: int, num_classes: int) -> tuple[Config, Config]:
    """Return the settings that may have been requested, and all settings, of a recipe of formats 1 to 3."""
    preset, shape = stored["preset"], tuple(stored["input_shape"])
    defaults = legacy_presets.get_training_defaults(preset, version, math.prod(shape))
    architecture = legacy_presets.get_architecture(preset, version, shape, num_classes)
    requested = {name: value for name, value in stored.items() if name == "optimizer" or value != defaults.get(name)}
    return requested, {
        **defaults,
        **stored,
        "architecture": {**architecture, **stored.get("architecture", {})},
        "optimizer_settings": legacy_presets.OPTIMIZER_SETTINGS[stored.get("optimizer", defaults["optimizer"])],
    }


def _unset_default_shift(requested: Config) -> Config:
    """Up to format 5, the requested settings had a `shift` whether or not the user had set one."""
    augmentation = dict(requested["augmentation"])
    if augmentation["shift"] == _FORMAT_5_DEFAULT_SHIFT:
        del augmentation["shift"]
    return {**requested, "augmentation": augmentation}


def adopt_outputs(manifest_path: Path, output_paths: Iterable[Path]) -> None:
    """Record the `output_paths` of a run whose manifest has no record, as in formats 1 to 4.

    The manifest is recorded last, so that the next call completes an interrupted one.
    """
    if not outputs.is_replaceable(manifest_path):
        for path in sorted(output_paths, key=lambda path: path == manifest_path):
            outputs.record_existing_file(path)
