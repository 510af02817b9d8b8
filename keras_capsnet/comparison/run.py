"""Running a comparison. Each network of each fold is a regular run, so repeating the call resumes the comparison."""

import contextlib
import dataclasses
import gc
import logging
import time
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_capsnet.comparison import folds, results, writers
from keras_capsnet.comparison.plan import BASELINE, ComparisonPlan, create_model_recipe
from keras_capsnet.comparison.results import Comparison, FoldResult
from keras_capsnet.data import Data, splits
from keras_capsnet.data.sources import Source
from keras_capsnet.evaluation import scoring
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import outputs, progress
from keras_capsnet.support.errors import UserError
from keras_capsnet.train import features, runs, train
from keras_capsnet.train.data_summary import log_run_start
from keras_capsnet.train.manifest import RunManifest, RunRequest

_FOLDS_FILE, _RESULT_FILE = "folds.json", "outcome.npz"
_BASELINE_RELATIVE_COST = 0.05  # approximate training time, relative to that of a network


def compare(
    source: str | Path | Recipe,
    folds: int = 5,
    models: Sequence[str] | None = None,
    out: str | Path | None = None,
    *,
    seeds: int | None = None,
    **recipe_settings: Any,
) -> Comparison:
    """Cross-validate several models on the same folds, and test the differences in the task's metric.

    Repeating an interrupted call resumes it.

    Args:
        source: A dataset path or name, as for `data.load`, or a `Recipe`.
        folds: Number of folds of the stratified group cross-validation, from 2 to 100.
        models: Any of `"cnn"`, `"baseline"` (logistic regression, or partial least squares) and the preset names.
            Defaults to the recipe's preset, `"cnn"` and `"baseline"`. Detection has no baseline.
        out: The output directory. Defaults to `runs/<data>-comparison`.
        seeds: Number of runs of each model if the dataset has a predefined test split, which then replaces the
            cross-validation. Defaults to `min(folds, 3)`.
        **recipe_settings: Settings of `Recipe`, such as `task`, `group`, `label_column`, `epochs` and `backbone`.

    Returns:
        A `Comparison` with the predictions, the metrics and the result of the significance test.

    Raises:
        UserError: If an argument or the data is invalid, there are fewer groups than `folds`, or `out` contains a
            different run.

    References:
        - Bonett and Price (2012), the adjusted Wald interval for a difference of paired proportions.
        - Nadeau and Bengio (2003), "Inference for the Generalization Error".
    """
    recipe = (
        (source if isinstance(source, Recipe) else Recipe(str(source))).merge_settings(recipe_settings).infer_task()
    )
    plan = ComparisonPlan.from_arguments(recipe, models, folds, seeds)
    directory = None if out is None else Path(out).expanduser()
    return _run_comparison(plan.create_primary_recipe(recipe), plan, directory, seeds is not None)


def _run_comparison(recipe: Recipe, plan: ComparisonPlan, directory: Path | None, has_seeds: bool) -> Comparison:
    request = RunRequest(recipe, dataclasses.asdict(plan))
    directory, manifest = runs.resolve_run_directory(request, directory)
    source = request.get_source(manifest)
    if has_seeds and "test" not in source.splits and not runs.read_manifest(directory):
        raise UserError(f"seeds has no effect: {source.name} has no test split, so it is cross-validated. Set folds.")
    if "test" in source.splits and results.find_seen_test_examples(source).all():
        raise UserError(
            f"Every test example of {source.name} has the same content or group as a training example. "
            'Split by group; or, to test within the groups, set group="".'
        )
    recipes = {
        model: create_model_recipe(model, recipe, manifest.recipe).resolve_defaults(manifest.dataset)
        for model in plan.models
    }
    fold_masks = folds.create_fold_masks(source, manifest.recipe, plan)
    with runs.lock_run_directory(directory, manifest):
        fold_masks = folds.load_or_save_folds(directory / _FOLDS_FILE, fold_masks, len(source.cluster_ids))
        prefix = "seed" if "test" in source.splits else "fold"
        run_directories = [
            {model: directory / "runs" / model / f"{prefix}={index}" for model in plan.models}
            for index in range(len(fold_masks))
        ]
        _train_pending_models(source, manifest, recipes, fold_masks, run_directories, directory)
        fold_results = {
            model: [_read_fold_result(paths[model] / _RESULT_FILE) for paths in run_directories]
            for model in plan.models
        }
        source = dataclasses.replace(source, target=manifest.recipe.resolve_target(manifest.dataset))
        comparison = results.build_comparison(source, plan, fold_masks, fold_results, directory)
        writers.write_comparison(comparison)
    return comparison


def _train_pending_models(
    source: Source,
    manifest: RunManifest,
    recipes: dict[str, Recipe],
    fold_masks: list[splits.HoldoutMasks],
    run_directories: list[dict[str, Path]],
    directory: Path,
) -> None:
    """Train each model on each fold that has no stored result."""
    pending = [
        {model: path for model, path in paths.items() if not (path / _RESULT_FILE).exists()}
        for paths in run_directories
    ]
    if not any(pending):
        progress.console.print(f"The comparison in {directory} is already finished.")
        return
    recipe, data = manifest.recipe, folds.load_fold_data(source, manifest.recipe, fold_masks[0])
    runs.save_recipe(recipe, directory)
    if "test" in source.splits:
        progress.console.print(f"The dataset has a predefined test split, so {len(pending)} seeds replace the folds.")
    else:
        progress.console.print(f"The first of {len(pending)} folds:")
    log_run_start(data, directory, tf.distribute.get_strategy())
    if recipe.backbone:
        progress.console.print("Computing the backbone's features.")
        features.prepare_head_training(recipe, data, tuple(data.examples))  # fills the cache for all folds
    costs = [_BASELINE_RELATIVE_COST if model == BASELINE else 1 for paths in pending for model in paths]
    with progress.track_training_runs(costs) as start_task, _suppress_retracing_warnings():
        for index, (masks, paths) in enumerate(zip(fold_masks, pending, strict=True)):
            if paths and index and "test" not in source.splits:
                data = folds.load_fold_data(source, recipe, masks)
            groups = source.cluster_ids[splits.get_train_mask(masks, len(source.cluster_ids))]
            for model, run_directory in paths.items():
                start_task(f"{model}, {run_directory.name.replace('=', ' ')}")
                fold_recipe = recipes[model].merge_settings({"seed": recipe.seed + index})
                result = _train_and_predict(model, fold_recipe, data, groups, run_directory)
                with outputs.replace_file(run_directory / _RESULT_FILE) as temporary_path:
                    arrays: dict[str, Any] = {**result._asdict(), **result.outputs}
                    del arrays["outputs"]
                    np.savez(temporary_path, **arrays)


def _train_and_predict(model: str, recipe: Recipe, data: Data, groups: np.ndarray, run_directory: Path) -> FoldResult:
    if recipe.backbone and (model == BASELINE or not recipe.fine_tune):
        recipe, data = features.prepare_head_training(recipe, data, tuple(data.examples))
    if model == BASELINE and (baseline_class := recipe.task_spec.baseline_class):
        start_time = time.perf_counter()
        baseline = baseline_class(data.target, recipe.balanced)
        predictions, parameter_count = baseline.evaluate(data, groups, bool(recipe.backbone), recipe.seed)
        return FoldResult(predictions, parameter_count, time.perf_counter() - start_time)
    metrics = train(recipe, run_directory, data, test=False, strategy=tf.distribute.get_strategy())
    network, test = runs.load_task_model(run_directory), data.examples["test"]
    predictions = scoring.predict_outputs(network, test.inputs, is_validated=True)
    predictions = scoring.create_results(network.target, test.labels, predictions).get_comparable_outputs()
    decoder = getattr(network, "decoder", None)  # used only in training, so its parameters are not counted
    parameter_count = metrics["parameters"] - (decoder.count_params() if decoder else 0)
    keras.backend.clear_session()
    gc.collect()
    return FoldResult(predictions, parameter_count, metrics["train_seconds"])


@contextlib.contextmanager
def _suppress_retracing_warnings() -> Iterator[None]:
    """TensorFlow reports the first trace of each of many models as repeated retracing of one function."""

    def should_log(record: logging.LogRecord) -> bool:
        return "retracing" not in record.getMessage()

    tf.get_logger().addFilter(should_log)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(should_log)


def _read_fold_result(path: Path) -> FoldResult:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            values = {name: arrays[name][()] for name in arrays.files}
        return FoldResult(values, values.pop("parameters"), values.pop("train_seconds"))
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise UserError(f"{path} is corrupt. Delete it and repeat the command.") from error
