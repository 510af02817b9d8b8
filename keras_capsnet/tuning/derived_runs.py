"""Runs that reuse the weights of another, from which they differ only in settings that do not affect training."""

import os
import shutil
from pathlib import Path

import keras

from keras_capsnet.data import Data
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import outputs
from keras_capsnet.train import runs
from keras_capsnet.train.manifest import RunRequest


def derive_run(recipe: Recipe, directory: Path, data: Data, source_directory: Path) -> None:
    """Write the run of `recipe` with the weights and the history of a finished run, and its own validation metric."""
    manifest = runs.resolve_manifest(directory, RunRequest(recipe, data=data))
    source, model = keras.saving.load_model(source_directory / runs.MODEL_FILE), manifest.recipe.build_model(data)
    model.set_weights(source.get_weights())
    model.optimizer.build(model.trainable_variables)
    model.optimizer.set_weights([variable.numpy() for variable in source.optimizer.variables])
    model.origin, model.seen_examples = source.origin, source.seen_examples
    monitor, metrics = recipe.task_spec.monitor, runs.read_json(source_directory / runs.METRICS_FILE)
    metrics[monitor.validation_key] = float(model.evaluate(data.validation, verbose=0, return_dict=True)[monitor.name])
    metrics.setdefault("weights_from", Path(os.path.relpath(source_directory, directory.parents[2])).as_posix())
    with runs.lock_run_directory(directory, manifest):
        runs.save_recipe(manifest.recipe, directory)
        runs.save_model(model, directory)
        with outputs.replace_file(directory / runs.HISTORY_FILE) as temporary_path:
            shutil.copyfile(source_directory / runs.HISTORY_FILE, temporary_path)
        outputs.write_json(directory / runs.METRICS_FILE, metrics)
