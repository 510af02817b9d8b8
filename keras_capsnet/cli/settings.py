"""Converting parsed arguments to recipe settings and reader options."""

import dataclasses
from argparse import Namespace
from typing import Any

from keras_capsnet.data import ReaderOptions
from keras_capsnet.recipe import Recipe
from keras_capsnet.support.errors import UserError


def _select_fields(options: Namespace, dataclass_type: type) -> dict[str, Any]:
    """Return the user-provided `options` that are fields of `dataclass_type`."""
    names = {field.name for field in dataclasses.fields(dataclass_type)}
    return {name: value for name, value in vars(options).items() if name in names and value is not None}


def get_reader_overrides(options: Namespace) -> dict[str, Any]:
    return _select_fields(options, ReaderOptions)


def get_recipe_overrides(options: Namespace) -> dict[str, Any]:
    return _select_fields(options, Recipe)


def apply_model_overrides[Model](model: Model, options: Namespace) -> Model:
    """Return the loaded `model` with the `--known-threshold` of `options`, if there is one."""
    if options.known_threshold is not None:
        if not hasattr(type(model), "known_threshold"):
            raise UserError(f"--known-threshold does not apply to a {type(model).__name__}. Remove it.")
        model.known_threshold = options.known_threshold  # type: ignore[attr-defined]
    return model


def load_recipe(options: Namespace) -> Recipe:
    """Return the recipe of `--recipe`, or the default recipe, overridden by the other `options`."""
    recipe = Recipe.read(options.recipe) if options.recipe else Recipe()
    return recipe.apply_overrides(get_recipe_overrides(options)).infer_task()
