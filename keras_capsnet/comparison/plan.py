"""The plan of a comparison: its models and their recipes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from keras_capsnet import presets
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import TaskSpec

CNN, BASELINE = "cnn", "baseline"
_DEFAULT_SEED_COUNT, _MAX_RUNS_PER_MODEL = 3, 100
_COMMON_SETTINGS = ("epochs", "batch_size", "input_shape")


@dataclass(frozen=True)
class ComparisonPlan:
    """The models and the number of runs of each. The field names are keys of `run.json`."""

    models: list[str]
    folds: int
    seeds: int  # used instead of `folds` if the source has a predefined test split

    @classmethod
    def from_arguments(cls, recipe: Recipe, models: Sequence[str] | None, folds: int, seeds: int | None) -> Self:
        """Validate the arguments of `compare` and apply their defaults."""
        task = recipe.task_spec
        default_names = [recipe.preset, CNN, *[BASELINE] * bool(task.baseline_class)]
        names = default_names if models is None else [models] if isinstance(models, str) else [*models]
        for name in names:
            arguments.validate_choice("Each of models", name, [*presets.PRESETS, CNN, BASELINE])
        if BASELINE in names and not task.baseline_class:
            raise UserError(f'task="{task.name}" has no linear baseline. Remove "{BASELINE}" from models.')
        if not names or len(set(names)) < len(names):
            raise UserError(f"models must name one or more models, each once; received {names}.")
        if recipe.architecture and {recipe.preset, CNN, BASELINE} < {recipe.preset, CNN, BASELINE, *names}:
            raise UserError(f"[architecture] applies only to preset={recipe.preset!r}. Remove it to compare presets.")
        if recipe.head != "capsules" or recipe.is_generated:
            raise UserError(
                f"A comparison does not support head or a generated task; received head={recipe.head!r}, "
                f"task={recipe.task!r}. Select the networks with models."
            )
        folds = arguments.validate_integer("folds", folds, min_value=2)
        if recipe.test_share not in (Recipe.test_share, 1 / folds):
            raise UserError(f"test_share={recipe.test_share} has no effect on a comparison. Set folds.")
        seeds = (
            min(folds, _DEFAULT_SEED_COUNT)
            if seeds is None
            else arguments.validate_integer("seeds", seeds, min_value=2)
        )
        if max(folds, seeds) > _MAX_RUNS_PER_MODEL:
            raise UserError(f"folds and seeds must be at most {_MAX_RUNS_PER_MODEL}; received {max(folds, seeds)}.")
        return cls(names, folds, seeds)

    @property
    def primary_model(self) -> str:
        """The model under test, whose stem the CNN uses: the first capsule network, or else the first model."""
        return next((name for name in self.models if name in presets.PRESETS), self.models[0])

    @property
    def reference_model(self) -> str | None:
        """The model against which the verdict tests `primary_model`: the CNN, or else the first other model."""
        others = [name for name in self.models if name != self.primary_model]
        return CNN if CNN in others else next(iter(others), None)

    def create_primary_recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe of `primary_model`. Its `test_share` affects only the defaults based on split sizes."""
        preset = self.primary_model if self.primary_model in presets.PRESETS else recipe.preset
        return recipe.merge_settings({"preset": preset, "test_share": 1 / self.folds})


def create_model_recipe(model: str, requested: Recipe, resolved: Recipe) -> Recipe:
    """Return the recipe of `model`, from the `requested` and the `resolved` recipe of the primary model.

    Every network uses the primary model's epochs, batch size and input shape. The CNN uses all its other settings too.
    """
    if model in (resolved.preset, CNN, BASELINE):
        return resolved.merge_settings({"head": "cnn"} if model == CNN else {})
    return requested.merge_settings({"preset": model, **{name: getattr(resolved, name) for name in _COMMON_SETTINGS}})


def get_display_name(model: str, task: TaskSpec) -> str:
    if model == BASELINE and task.baseline_class:
        return task.baseline_class.title
    return "the CNN" if model == CNN else f"the capsule network ({model})"
