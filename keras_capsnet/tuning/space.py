"""The search space: the searchable settings and their default values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras_tuner

from keras_capsnet import presets, routing
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import TaskSpec

type SearchSpace = dict[str, list[Any]]

DEFAULT_VALUES: SearchSpace = {
    "routing_iterations": [1, 2, 3, 4, 5],
    "capsule_dim": [8, 16, 32],
    "primary_dim": [4, 8, 16],
    "reconstruction_weight": [0.0, 0.0005, 0.01],
    "learning_rate": [0.001, 0.003, 0.01],
    "routing": list(routing.ALGORITHMS),
}
_PRESET_VALUES: dict[str, SearchSpace] = {"pose": {"primary_dim": [8, 16, 32], "routing": ["peak", "dynamic"]}}
ARCHITECTURE_FIELDS = [field.name for field in dataclasses.fields(presets.Architecture)]


def resolve_values(name: str, requested: Any) -> list[Any]:
    """Return the distinct values to search. `requested` is True for the defaults, a sequence, or a single value."""
    if name not in DEFAULT_VALUES and requested is True:
        raise UserError(
            f"Specify the values to search, as {name}=A,B; received {name!r}. "
            f"Only {', '.join(DEFAULT_VALUES)} have defaults."
        )
    is_sequence = isinstance(requested, Sequence) and not isinstance(requested, str)
    values = DEFAULT_VALUES[name] if requested is True else requested if is_sequence else [requested]
    if not values:
        raise UserError(f"{name} requires at least one value to search; received {requested!r}.")
    if name == "routing":
        values = [arguments.validate_choice(name, value, routing.ALL_ALGORITHMS) for value in values]
    elif name in DEFAULT_VALUES:
        validate = (
            arguments.validate_number if isinstance(DEFAULT_VALUES[name][0], float) else arguments.validate_integer
        )
        values = [validate(name, value) for value in values]
    return list({repr(value): value for value in values}.values())


def require_searchable(space: SearchSpace, task: TaskSpec) -> None:
    """Raise a `UserError` if `space` has a setting that the models of `task` ignore, or a preset that they lack."""
    for name in space:
        if name.removeprefix("architecture.") in task.unsearchable_settings:
            raise UserError(f'{name} has no effect with task="{task.name}". Remove it from the search.')
    for preset in space.get("preset", ()):
        task.capsule_model.get_preset(preset)


def choose_values(hp: keras_tuner.HyperParameters, space: SearchSpace) -> dict[str, Any]:
    """Return one value for each setting. A hyperparameter that `hp` already defines takes precedence."""
    return {name: hp.Choice(name, values) for name, values in space.items()}


def is_iterative(routing_identifier: Any) -> bool:
    """Return whether `routing_iterations` affects this routing algorithm."""
    return not isinstance(routing.get(routing_identifier), routing.AttentionRouting)


def apply_preset_defaults(space: SearchSpace, preset: str, routing_name: str | None = None) -> SearchSpace:
    """Return `space` with the general default values replaced by those specific to `preset`."""
    preset_values = _PRESET_VALUES.get(preset, {})
    if preset_values and routing_name == "place":  # the spatial routing to compare is the recipe's own
        preset_values = preset_values | {"routing": ["place", "dynamic"]}
    return {
        name: preset_values.get(name, values) if values == DEFAULT_VALUES.get(name) else values
        for name, values in space.items()
    }


def drop_unused_iterations(space: SearchSpace, default_routing: Any) -> SearchSpace:
    """Return `space` with a single value of `routing_iterations`, if none of its routing algorithms is iterative."""
    if "routing_iterations" not in space or any(map(is_iterative, space.get("routing", [default_routing]))):
        return space
    return {**space, "routing_iterations": space["routing_iterations"][:1]}


def convert_to_settings(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """Return nested recipe settings. `table.key` names a key of a TOML table; `architecture.` can be omitted."""
    settings: dict[str, Any] = {"architecture": {}}
    for name, value in hyperparameters.items():
        table, _, key = (f"architecture.{name}" if name in ARCHITECTURE_FIELDS else name).rpartition(".")
        (settings.setdefault(table, {}) if table else settings)[key] = value
    return settings
