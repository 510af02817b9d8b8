"""The manifest of a run, and the check that a request matches a stored run."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_capsnet import migrations
from keras_capsnet.backbones import pretrained
from keras_capsnet.data import Data, ReaderOptions, loading, sources, splits
from keras_capsnet.data.dataset import DatasetMetadata
from keras_capsnet.migrations.runs import DataMismatchError, StoredManifest, upgrade_manifest
from keras_capsnet.recipe import Recipe
from keras_capsnet.schema import InputSchema, map_inputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.serialization import restore_schema
from keras_capsnet.train.unused_settings import require_used_settings

_PATH_SETTINGS = (
    "data",
    "data_dir",
    "backgrounds",
)  # ignored in comparisons, because the fingerprint identifies the data


class RunConflictError(UserError):
    """A directory contains a different run. The message names the difference."""


@dataclass(frozen=True, eq=False)
class RunManifest:
    """Everything that determines the results of a run. Only a request with an equal manifest may resume it.

    Attributes:
        requested_recipe: The settings as the user provided them.
        recipe: The resolved settings, so that the run does not depend on the defaults of later versions.
        dataset: The metadata of the dataset, with its fingerprint and splits.
        plan: The plan of a search or a comparison as a dictionary, or None for a single run.
        backbone_digest: The digest of the backbone's weights, if there is a backbone.
        stored: The content of the `run.json` that this manifest was restored from, or None for a new run.
    """

    requested_recipe: Recipe
    recipe: Recipe
    dataset: DatasetMetadata
    plan: dict[str, Any] | None
    backbone_digest: str | None = None
    stored: StoredManifest | None = None

    def as_dict(self) -> StoredManifest:
        return _normalize_json(
            {
                "format": migrations.FORMAT,
                "asked": self.requested_recipe.as_dict(),
                "recipe": self.recipe.as_dict(),
                "search": self.plan,
                "fingerprint": self.dataset.fingerprint,
                "grouping": self.dataset.group_fingerprint,
                "backbone": self.backbone_digest,
                "reads": map_inputs(InputSchema.get_config, self.dataset.reads),
                "held_out": splits.encode_masks(self.dataset.held_out),
            }
        )

    def is_equivalent_to(self, stored: StoredManifest) -> bool:
        """Return whether `stored` is the source of this manifest, or was written by a concurrent equal request."""
        if stored == self.stored:
            return True
        return self.dataset.fingerprint == stored["fingerprint"] and not _describe_differences(self.as_dict(), stored)


class RunRequest:
    """A requested run, which can be matched against several run directories while reading its data only once.

    Args:
        recipe: The settings as the user provided them.
        plan: The plan of a search or a comparison as a dictionary, or None for a single run.
        data: The recipe's data, if it is already loaded.
    """

    def __init__(self, recipe: Recipe, plan: dict[str, Any] | None = None, data: Data | None = None) -> None:
        self.recipe, self.plan, self._data = recipe, plan, data
        self._sources: dict[str, sources.Source] = {}

    def resolve_manifest(self, stored: StoredManifest | None) -> RunManifest:
        """Return the manifest of a new run, or that of the `stored` run with its original defaults and splits.

        Raises:
            RunConflictError: If `stored` describes a different run.
        """
        if stored is None:
            return self._create_manifest()
        try:
            upgraded, options = upgrade_manifest(
                stored, self.recipe.data, self.recipe.copy_options(), self._read_source
            )
        except DataMismatchError as error:
            raise RunConflictError(str(error)) from error
        return dataclasses.replace(self._restore_manifest(upgraded, options), stored=stored)

    def load_data(self, manifest: RunManifest) -> Data:
        """Return the examples in the splits of `manifest`, and release the cached sources."""
        if isinstance(manifest.dataset, Data):
            return manifest.dataset
        data = loading.load_examples(manifest.dataset, self.get_source(manifest), manifest.recipe.batch_size)
        self._sources.clear()
        return data

    def get_source(self, manifest: RunManifest) -> sources.Source:
        return next(source for source in self._sources.values() if source.fingerprint == manifest.dataset.fingerprint)

    @functools.cached_property
    def _backbone_digest(self) -> str | None:
        return self.recipe.backbone and pretrained.load_shared(self.recipe.backbone).digest

    def _read_source(self, options: ReaderOptions) -> sources.Source:
        if repr(options) not in self._sources:
            self._sources[repr(options)] = sources.read_source(self.recipe.data, options, self.recipe.task_spec)
        return self._sources[repr(options)]

    def _infer_metadata(self, options: ReaderOptions) -> DatasetMetadata:
        return self.recipe.infer_metadata(self._read_source(options))

    def _create_manifest(self) -> RunManifest:
        dataset = self._data or self._infer_metadata(self.recipe.copy_options())
        recipe = self.recipe.resolve_defaults(dataset)
        if self._data is None:
            require_used_settings(self.recipe, dataset, self._read_source(self.recipe.copy_options()), self.plan or {})
        return RunManifest(self.recipe, recipe, dataset, self.plan, self._backbone_digest)

    def _restore_manifest(self, stored: StoredManifest, options: ReaderOptions) -> RunManifest:
        """Return the manifest of the `stored` run, whose data is read with `options`, if this request matches it."""
        dataset = self._restore_metadata(stored, options)
        if get_command_name(self.plan) != get_command_name(stored["search"]):
            raise RunConflictError(f"the command `{get_command_name(stored['search'])}`")
        requested, resolved = (Recipe().merge_settings(stored[name]) for name in ("asked", "recipe"))
        previous = RunManifest(requested, resolved, dataset, stored["search"])
        # An `input_shape` that the run requested is not the default of a request that leaves it unset.
        should_infer = requested.input_shape and not self.recipe.input_shape and dataset is not self._data
        current_recipe = self.recipe.resolve_defaults(
            self._infer_metadata(options.copy_options(input_shape=None)) if should_infer else dataset
        )
        current = RunManifest(self.recipe, current_recipe, dataset, self.plan)
        if mismatches := _describe_differences(current.as_dict(), previous.as_dict()):
            raise RunConflictError("; ".join(mismatches))
        if self._backbone_digest != stored["backbone"]:
            raise RunConflictError("different backbone weights")
        recipe = resolved.merge_settings({name: getattr(self.recipe, name) for name in _PATH_SETTINGS})
        return dataclasses.replace(previous, recipe=recipe, backbone_digest=self._backbone_digest)

    def _restore_metadata(self, stored: StoredManifest, options: ReaderOptions) -> DatasetMetadata:
        """Return the dataset metadata of the `stored` run, which is the loaded data if that has the same splits."""
        recipe, schema, data = stored["recipe"], restore_schema(stored["reads"]), self._data
        if (
            data
            and (data.fingerprint, splits.encode_masks(data.held_out)) == (stored["fingerprint"], stored["held_out"])
            # Under other options than the request's, equal examples may have another schema.
            and (options == self.recipe.copy_options() or data.reads == schema)
        ):
            return data
        try:
            source = self._read_source(options)
        except UserError as error:
            if options == self.recipe.copy_options():
                raise
            raise RunConflictError(f"different data ({error})") from error  # the options are those of a migration
        if stored["fingerprint"] != source.fingerprint:
            raise RunConflictError("different data")
        if stored["grouping"] != source.group_fingerprint:
            raise RunConflictError("different groups")
        held_out = splits.decode_masks(stored["held_out"], len(source.get_labels("train")))
        return loading.build_metadata(source, schema, held_out, recipe.get("task"), recipe["split_seed"])


def get_command_name(plan: dict[str, Any] | None) -> str:
    return "train" if plan is None else "compare" if "models" in plan else "tune"


def _normalize_json(value: Any) -> Any:
    """Return `value` as it is after a JSON round trip, with lists instead of tuples."""
    return json.loads(json.dumps(value))


def _describe_differences(current: StoredManifest, previous: StoredManifest) -> list[str]:
    """List the settings of the recipes and the plans that differ."""
    new, old = ({**manifest["recipe"], **(manifest["search"] or {})} for manifest in (current, previous))
    return [
        f"{name} = {old.get(name)}, not {new.get(name)}"
        for name in {**new, **old}
        if name not in _PATH_SETTINGS
        and new.get(name) != old.get(name)
        and (
            name in (current["search"] or ())
            or not _is_same_setting(name, (new, old), (current["asked"], previous["asked"]))
        )
    ]


def _is_same_setting(name: str, resolved: Sequence[dict[str, Any]], requested: Sequence[dict[str, Any]]) -> bool:
    """Return whether two recipes have an equal resolved or requested value for `name`, or for each key of a table."""
    if any(first.get(name) == second.get(name) for first, second in (resolved, requested)):
        return True
    if not all(isinstance(settings.get(name), dict) for settings in resolved):
        return False
    resolved, requested = ([settings.get(name, {}) for settings in pair] for pair in (resolved, requested))
    return all(_is_same_setting(key, resolved, requested) for table in resolved for key in table)
