"""The cross-validation folds of a comparison, which are the same for all models."""

from pathlib import Path

import numpy as np

from keras_capsnet.comparison.plan import ComparisonPlan
from keras_capsnet.data import Data, loading, splits
from keras_capsnet.data.inference.schema import infer_input_schema
from keras_capsnet.data.sources import Source
from keras_capsnet.evaluation.folds import assign_folds
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.train import runs


def create_fold_masks(source: Source, recipe: Recipe, plan: ComparisonPlan) -> list[splits.HoldoutMasks]:
    """Return, for each fold, the test and validation masks over the training split of `source`."""
    labels, groups, target = source.get_labels("train"), source.cluster_ids, source.target
    if "test" in source.splits:
        return [
            splits.sample_missing_splits(source, groups, recipe.validation_share, 0, recipe.split_seed)
        ] * plan.seeds
    if (group_count := len(np.unique(groups))) < plan.folds:
        raise UserError(f"{source.name} has {group_count} groups or distinct examples, too few for folds={plan.folds}.")
    fold_indices, fold_masks = assign_folds(target.compute_strata(labels), groups, plan.folds, recipe.split_seed), []
    fractions = {} if "validation" in source.splits else {"validation": recipe.validation_share}
    for fold_index in np.unique(fold_indices):
        rows = np.flatnonzero(fold_indices != fold_index)
        selections = splits.sample_holdout(labels[rows], target, groups[rows], fractions, recipe.split_seed)
        masks = {split: np.isin(np.arange(len(fold_indices)), rows[selections[split]]) for split in selections}
        fold_masks.append({"test": fold_indices == fold_index, **masks})
    recipe.task_spec.validate_folds(target, [labels[~masks["test"]] for masks in fold_masks], source.name)
    return fold_masks


def load_or_save_folds(path: Path, fold_masks: list[splits.HoldoutMasks], row_count: int) -> list[splits.HoldoutMasks]:
    """Return the folds stored at `path` by an interrupted comparison, or else store and return `fold_masks`."""
    if not path.exists():
        outputs.write_json(path, list(map(splits.encode_masks, fold_masks)))
    return [splits.decode_masks(stored, row_count) for stored in runs.read_json(path)]


def load_fold_data(source: Source, recipe: Recipe, masks: splits.HoldoutMasks) -> Data:
    """Return the splits of one fold, with input statistics computed from its training examples only."""
    input_schema = infer_input_schema(source, splits.get_train_mask(masks, len(source.cluster_ids)), recipe.input_shape)
    input_schema = recipe.preserve_aspect_ratio(input_schema, source)
    return loading.load_examples(
        loading.build_metadata(source, input_schema, masks, recipe.task, recipe.split_seed), source
    )
