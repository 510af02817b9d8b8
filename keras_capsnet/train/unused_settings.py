"""Rejecting the settings of a new run that would have no effect."""

import dataclasses
from typing import Any

from keras_capsnet import routing
from keras_capsnet.data import Augmentation, sources
from keras_capsnet.data.dataset import DatasetMetadata
from keras_capsnet.data.splits import require_used_fractions
from keras_capsnet.recipe import Recipe
from keras_capsnet.support.errors import UserError


def require_used_settings(
    recipe: Recipe, dataset: DatasetMetadata, source: sources.Source, plan: dict[str, Any]
) -> None:
    """Raise a `UserError` if a setting of `recipe` differs from its default and would be ignored.

    Args:
        recipe: The settings as the user provided them.
        dataset: The metadata of `source`.
        source: The data that `recipe` names.
        plan: The plan of a search or a comparison. Empty for a single run.
    """
    sources.require_used_options(source, recipe.copy_options())
    require_used_fractions(source, recipe.validation_share, None if "folds" in plan else recipe.test_share)
    if plan.get("space", {}).keys() & {"preset", "routing", "optimizer", "backbone", "fine_tune", "kind"}:
        return  # the conditions below differ between the trials
    preset, default_recipe = recipe.get_preset(), Recipe()
    neutral_values = {
        # Stored recipes of the `pose` preset name its earlier default.
        "routing": (None, preset.routing, "place" if preset.routing == "peak" else None),
        "routing_iterations": (1, default_recipe.routing_iterations),
        "reconstruction_weight": (None, 0, preset.get_reconstruction_weight(dataset.primary_schema.size)),
        "fine_tune_rate": (default_recipe.fine_tune_rate,),
        "known_threshold": (None,),
    }
    non_default = {name for name, values in neutral_values.items() if getattr(recipe, name) not in values}
    augmentation = dataclasses.replace(recipe.augmentation, pasting=recipe.augmentation.pasting or 0)
    non_default |= (
        {"augmentation"}
        if augmentation not in (Augmentation(shift=shift, pasting=0) for shift in (None, 0, Augmentation.shift))
        else set()
    )
    non_default |= recipe.optimizer_settings.keys() & {"kernel_rate"}
    rules = [
        (recipe.head == "cnn", ("routing", "routing_iterations", "reconstruction_weight"), 'with head="cnn"'),
        (
            isinstance(routing.get(recipe.routing or preset.routing), routing.AttentionRouting),
            ("routing_iterations",),
            "with attention routing, which is not iterative",
        ),
        (not recipe.calibrate, ("known_threshold",), "with calibrate=false"),
        (not recipe.fine_tune, ("fine_tune_rate",), "without fine_tune"),
        (bool(recipe.backbone and not recipe.fine_tune), ("augmentation",), "on a backbone without fine_tune"),
        (not dataset.primary_schema.grid, ("augmentation",), "on a table"),
        ((recipe.optimizer or preset.optimizer_name) != "muon", ("kernel_rate",), 'without optimizer="muon"'),
    ]
    for is_applicable, names, condition in rules:
        for name in names:
            if is_applicable and name in non_default:
                raise UserError(f"{name} has no effect {condition}. Remove it.")
