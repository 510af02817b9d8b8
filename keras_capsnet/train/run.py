"""The entry point of training: resolving the run directory, locking it, and running the training steps."""

import contextlib
import json
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_capsnet.backbones import pretrained
from keras_capsnet.data import Data
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import progress
from keras_capsnet.support.errors import UserError
from keras_capsnet.train import cluster, runs
from keras_capsnet.train.data_summary import log_run_start
from keras_capsnet.train.manifest import RunConflictError, RunManifest, RunRequest
from keras_capsnet.train.training_run import BackboneTrainingRun, PatchTrainingRun, TrainingRun


def train(
    recipe: Recipe,
    run_directory: str | Path,
    data: Data | None = None,
    *,
    test: bool = True,
    strategy: tf.distribute.Strategy | None = None,
) -> dict[str, Any]:
    """Train the model that `recipe` specifies, or resume an interrupted run. A finished run is not modified.

    Args:
        recipe: The training configuration.
        run_directory: The directory for the model, the checkpoint, the history and the metrics.
        data: The recipe's data, if it is already loaded. By default the data is loaded and its summary is printed.
        test: Whether to evaluate the final model on the test split.
        strategy: The distribution strategy. Defaults to all workers in TF_CONFIG, or else all local GPUs.

    Returns:
        The content of `metrics.json`. Only the chief writes files; other workers return an empty dictionary.

    Raises:
        UserError: If the settings or the data are invalid, or `run_directory` contains a different run or is locked by
            another process.
    """
    return run_training(recipe, Path(run_directory), data, test, strategy)[1]


def run_training(
    recipe: Recipe,
    directory: Path | None,
    data: Data | None = None,
    test: bool = True,
    strategy: tf.distribute.Strategy | None = None,
) -> tuple[Path, dict[str, Any]]:
    """Like `train`, but return the run directory with the metrics. If `directory` is None, use the default."""
    strategy, request = strategy or cluster.get_default_strategy(), RunRequest(recipe := recipe.infer_task(), data=data)
    directory, manifest, is_finished = _synchronize_with_chief(request, directory, strategy)
    is_chief = cluster.is_chief(strategy)
    run_class = BackboneTrainingRun if recipe.backbone and recipe.backbone != pretrained.IDENTITY else TrainingRun
    run_class = PatchTrainingRun if recipe.task_spec.has_object_labels else run_class
    # Build the model before locking, so that invalid settings fail before any file is written.
    run = None if is_finished else run_class(manifest.recipe, request.load_data(manifest), directory, strategy)
    with runs.lock_run_directory(directory, manifest) if is_chief else contextlib.nullcontext():
        metrics = runs.read_final_metrics(directory) if is_chief else None
        if run is None or metrics:
            progress.console.print(f"The run in {directory} is already finished.")
            return directory, metrics or {}
        if data is None:
            log_run_start(run.data, directory if is_chief else None, strategy)
        run.train_model()
        model = run.build_final_model()
        return directory, run.save_results(model, test) if is_chief else {}


def _synchronize_with_chief(
    request: RunRequest, directory: Path | None, strategy: tf.distribute.Strategy
) -> tuple[Path, RunManifest, bool]:
    """Return the chief's run directory, the manifest, and whether the run is finished. All requests must match."""
    message = b""
    if is_chief := cluster.is_chief(strategy):
        directory, manifest = runs.resolve_run_directory(request, directory)
        stored = runs.read_manifest(directory) or manifest.as_dict()
        message = json.dumps([str(directory), stored, runs.read_final_metrics(directory) is not None]).encode()
    chief_directory, stored, is_finished = json.loads(cluster.broadcast_from_chief(strategy, message))
    try:
        return Path(chief_directory), manifest if is_chief else request.resolve_manifest(stored), is_finished
    except RunConflictError as conflict:
        raise UserError(f"The chief has {conflict}. Use the same command and data on every worker.") from None
