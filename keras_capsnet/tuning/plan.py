"""The plan of a search: its candidate configurations, its method, and the recipe of each candidate."""

import contextlib
import dataclasses
import itertools
import math
import tomllib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from keras_capsnet import presets
from keras_capsnet.preprocessing.augmentation import MIXING_SETTINGS
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.tuning import oracle, space

type Candidate = dict[str, Any]

_DEFAULT_TRIAL_COUNT, _MAX_CANDIDATES = 10, 100_000


@dataclass(frozen=True)
class SearchPlan:
    """The search space and method. The field names are keys of `run.json`."""

    space: dict[str, list[Any]]
    method: str = "grid"
    max_trials: int | None = None
    seeds: int = 3

    def __post_init__(self) -> None:
        arguments.validate_integer("--seeds", self.seeds)
        arguments.validate_integer("--max-trials", 1 if self.max_trials is None else self.max_trials)
        if "seed" in self.space or ("epochs" in self.space and self.method == "hyperband"):
            raise UserError("--search cannot vary seed (use --seeds), or epochs with --method hyperband.")
        if (count := math.prod(map(len, self.space.values()))) > _MAX_CANDIDATES:
            raise UserError(f"--search defines {count:,} combinations; the maximum is {_MAX_CANDIDATES:,}.")

    @classmethod
    def from_arguments(
        cls,
        searches: list[str],
        method: str,
        max_trials: int | None,
        seeds: int,
        fixed: dict[str, Any],
        task: str | None = None,
    ) -> Self:
        """Parse the `--search` options, each `name` or `name=value,value`. `fixed` has the other options' settings."""
        searched: dict[str, list[Any]] = {}
        recipe = Recipe(task=task)
        for search in searches:
            name, _, text = search.partition("=")
            if (name := name.replace("-", "_")) in searched or name in fixed:
                raise UserError(f"{name} is specified twice. List all of its values in one --search {name}=A,B.")
            searched[name] = space.resolve_values(name, _parse_values(text) if text else True)
            space.require_searchable(searched, recipe.task_spec)
            for value in searched[name]:
                recipe.merge_settings(space.convert_to_settings({name: value}))
        iterations = space.resolve_values("routing_iterations", fixed.get("routing_iterations", True))
        return cls({"routing_iterations": iterations, **searched}, method, max_trials, seeds)

    def list_candidates(self, recipe: Recipe) -> list[Candidate]:
        """Return the combinations in grid order, without those that differ only in iterations that have no effect."""
        values = space.apply_preset_defaults(self.space, recipe.preset, recipe.routing)
        candidates = [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]
        first_iterations = values["routing_iterations"][0]
        return [
            candidate
            for candidate in candidates
            if candidate["routing_iterations"] == first_iterations or _has_iterative_routing(recipe, candidate)
        ]

    def create_oracle(self, recipe: Recipe, candidates: list[Candidate], started: list[int]) -> oracle.ProposalOracle:
        """Return the oracle of `method`. It first proposes the candidate indices `started` by an interrupted search."""
        scores: oracle.Scores = {}
        order = list(range(len(candidates)))
        if self.method != "grid":
            order = np.random.default_rng(recipe.seed).permutation(order).tolist()
        if self.method == "hyperband":
            proposals = oracle.propose_hyperband(order[: self.max_trials], recipe.epochs or 1, scores)
            return oracle.ProposalOracle(proposals, scores)
        order = list(dict.fromkeys([*started, *order]))
        if self.method == "bayesian":
            proposals = oracle.propose_bayesian(order, _encode_candidates(candidates), scores, len(started))
        else:
            proposals = oracle.propose_in_order(order)
        trial_count = self.max_trials or (None if self.method == "grid" else _DEFAULT_TRIAL_COUNT)
        return oracle.ProposalOracle(itertools.islice(proposals, trial_count), scores)


def _parse_values(text: str) -> list[Any]:
    """Parse comma-separated TOML values, among which strings need no quotes."""
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"values = [{text}]")["values"]
    if "," in text:
        return [value for item in text.split(",") for value in _parse_values(item)]
    with contextlib.suppress(ValueError):
        return [float(text)]  # such as .5
    return [text.strip()]


def _has_iterative_routing(recipe: Recipe, candidate: Candidate) -> bool:
    routing = candidate.get("routing") or recipe.routing or presets.get(candidate.get("preset", recipe.preset)).routing
    return candidate.get("head", recipe.head) == "capsules" and space.is_iterative(routing)


def _encode_candidates(candidates: list[Candidate]) -> np.ndarray:
    """Return a feature row per candidate: numeric settings as ranks scaled to [0, 1], other settings one-hot."""
    columns = []
    for name in candidates[0]:
        values: Any = [candidate[name] for candidate in candidates]
        is_numeric = all(isinstance(value, int | float) for value in values)
        ranks = np.unique(values if is_numeric else list(map(repr, values)), return_inverse=True)[1]
        columns.append(
            ranks[:, None] / max(int(ranks.max()), 1) if is_numeric else np.eye(ranks.max() + 1)[ranks] / 2**0.5
        )
    return np.hstack(columns)


def apply_candidate(resolved: Recipe, before: Recipe, after: Recipe, candidate: Candidate) -> Recipe:
    """Return the search's `resolved` recipe with the candidate's settings, and the defaults that follow from them.

    Args:
        resolved: The recipe in the search's manifest.
        before: The requested recipe under the current defaults, which may differ from those of a stored search.
        after: The same with the candidate's settings.
        candidate: The hyperparameter values.
    """
    changes = {name: value for name, value in vars(after).items() if value != getattr(before, name)}
    # A searched transformation must not replace the stored values of the others. The mixing settings change together.
    names = {name for name, value in vars(after.augmentation).items() if value != getattr(before.augmentation, name)}
    names |= set() if names.isdisjoint(MIXING_SETTINGS) else set(MIXING_SETTINGS)
    changes["augmentation"] = dataclasses.replace(
        resolved.augmentation, **{name: getattr(after.augmentation, name) for name in names}
    )
    return dataclasses.replace(resolved, **changes).merge_settings(space.convert_to_settings(candidate))
