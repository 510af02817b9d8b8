"""Upgrades of model configs and weights. They never depend on the current presets."""

import json
from collections.abc import Collection
from typing import Any

from keras_capsnet.migrations import FORMAT, legacy_presets, require_known_format
from keras_capsnet.support.errors import UserError

type Config = dict[str, Any]

VERSION_FIELDS = ("format", "legacy")  # the fields of a config that `LegacyState.get_config` supplies
_MODALITIES = ("table", "signal", "image", "volume")
_RENAMED_SCHEMA_FIELDS = {"kind": "modality", "centres": "means", "spreads": "stds"}
_FORMAT_4_ARCHITECTURE_FIELDS = {"blocks": [], "max_pooling": False, "turning": False, "jitter": None}


def upgrade_schema(stored: Config) -> Config:
    """Return the config of an `InputSchema`. In formats 1 to 3, black and white were the ends of `value_range`."""
    schema = {_RENAMED_SCHEMA_FIELDS.get(name, name): value for name, value in stored.items()}
    if schema.pop("stretched", False) and schema["modality"] == "image":
        schema["pixel_range"] = schema.get("pixel_range") or schema["value_range"]
    return schema


def create_legacy_schema(shape: Collection[int], value_range: Any) -> Config:
    """Return the format 4 config of an input of formats 1 to 3."""
    return {"kind": _MODALITIES[len(shape) - 1], "shape": shape, "value_range": value_range, "stretched": True}


def upgrade_config(stored: Config) -> Config:
    """Return a model's config in the current format."""
    config = dict(stored)
    require_known_format(version := config.get("format", 3), "This model")
    if version < 4:
        config["reads"] = create_legacy_schema(config.pop("input_shape"), config.pop("value_range"))
        config["architecture"] = _FORMAT_4_ARCHITECTURE_FIELDS | config["architecture"]
        class_names = config.pop("class_names") or range(config["num_classes"])
        class_name = "SeveralClasses" if config.pop("multi_label") else "OneClass"
        config["target"] = {
            "class_name": class_name,
            "registered_name": f"keras_capsnet>{class_name}",
            "module": "keras_capsnet",
            "config": {"class_names": list(map(str, class_names))},
        }
        del config["num_classes"]
    if version < 6:
        config["legacy"] = config["reads"].get("stretched", False)
        config["reads"] = upgrade_schema(config["reads"])
        config = {"backbone_pixels": None, "return_dict": True, **config}
    return {**config, "format": FORMAT}


class LegacyState:
    """What later migrations need to know about the format in which a model was first stored.

    Attributes:
        is_legacy: Whether that was 1 to 3, whose readers had other rules. This is saved with the model.
        has_bare_weights: Whether its weights were loaded from a file of those formats, which has no config.
    """

    def __init__(self, preprocessor: Any) -> None:
        self._preprocessor = preprocessor
        self.is_legacy = self.has_bare_weights = self._awaits_weights = False
        self._deferred_message: str | None = None

    def get_config(self) -> Config:
        """Return the `VERSION_FIELDS` of the model's config."""
        return {"format": FORMAT, "legacy": self.is_legacy}

    def restore(self, config: Config) -> None:
        """Initialize the state of a model that was built from an upgraded `config`."""
        self.begin_loading(config)
        self._awaits_weights = True

    def defer_error(self, error: UserError) -> UserError:
        """Return `error`, and have `raise_deferred_error` repeat it if the model is still being loaded.

        Keras suppresses every error while it builds a loaded `Sequential`, but not while it then loads the weights.
        """
        if self._awaits_weights:
            self._deferred_message = str(error)
        return error

    def raise_deferred_error(self) -> None:
        """Raise on every call, because Keras retries the weights of a layer that failed."""
        if self._deferred_message:
            raise UserError(self._deferred_message)

    def begin_loading(self, config: Config | None) -> None:
        """Prepare for the weights of an upgraded `config`, or of none."""
        self._awaits_weights = False
        self.has_bare_weights, self.is_legacy = config is None, config is None or config["legacy"]
        # The value range may be known only once the scaling layer has its weights. Named inputs came later.
        if self.is_legacy and not isinstance(self._preprocessor.scaling, dict):
            self._preprocessor.scaling.finalize_state = self._set_pixel_range

    def _set_pixel_range(self) -> None:
        del self._preprocessor.scaling.finalize_state
        schema, value_range = self._preprocessor.declared_schema, self._preprocessor.schema.value_range
        if schema.modality == "image" and not schema.pixel_range:
            self._preprocessor.declared_schema = schema.replace(pixel_range=value_range)


def list_compatible_configs(config: Config, stored: Config | None, overridden_fields: Collection[str]) -> list[Config]:
    """Return the variants of a model's `config` that a weights file may need, with `config` itself if it is one.

    The list is empty if nothing is known about the file's architecture.

    Args:
        config: The model's config.
        stored: The upgraded config in the file. Without one, the architecture is that of formats 2 and 3, or of 1.
        overridden_fields: The fields of the architecture that the user set, which are kept.
    """
    if config["backbone_pixels"] and not (stored or {}).get("backbone_pixels"):  # its backbone received raw inputs
        unnormalized = {**config, "backbone_pixels": None}
        return list_compatible_configs(unnormalized, stored, overridden_fields) or [unnormalized]
    if config.get("routing") == "peak" and (stored or {}).get("routing") == "place":  # the default up to format 7
        mean_routed = {**config, "routing": "place"}
        return list_compatible_configs(mean_routed, stored, overridden_fields) or [mean_routed]
    shape, preset, candidates = tuple(config["reads"].get("shape", ())), config["preset"], []
    if stored is not None:
        # The weights of an equivariant model fit any image size.
        has_same_shape = tuple(stored["reads"].get("shape", ())) == shape or stored["architecture"].get("turning")
        if stored["preset"] == preset and has_same_shape:
            candidates = [stored["architecture"]]
    elif config["backbone"] is None and preset in legacy_presets.NAMES and len(shape) > 1:
        num_classes = len(config["target"]["config"].get("class_names", ()))
        candidates = [legacy_presets.get_architecture(preset, version, shape, num_classes) for version in (3, 1)]
    kept = {name: value for name, value in config["architecture"].items() if name in overridden_fields}
    serialized = json.dumps(config["architecture"], sort_keys=True)
    return [
        config if json.dumps(each | kept, sort_keys=True) == serialized else {**config, "architecture": each | kept}
        for each in candidates
    ]
