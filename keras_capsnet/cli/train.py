"""`keras-capsnet train`."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from keras_capsnet.cli import settings
from keras_capsnet.export import saved_model
from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.spec import Monitor
from keras_capsnet.train import cluster, runs
from keras_capsnet.train.run import run_training


def run_command(options: Namespace) -> None:
    recipe, strategy = settings.load_recipe(options), cluster.get_default_strategy()
    if options.export and options.export.exists() and not options.export.is_dir():
        raise UserError(f"--export must name a directory; {options.export} is a file.")
    if options.export:
        outputs.require_outside_input(options.export, recipe.data)
    run_directory, metrics = run_training(recipe, options.out, strategy=strategy)
    if cluster.is_chief(strategy):
        print_run_summary(run_directory, metrics, recipe.task_spec.monitor)
        print(f"SavedModel: {_ensure_export(run_directory, options.export or run_directory / 'saved_model')}")


def _ensure_export(run_directory: Path, export_directory: Path) -> Path:
    """Return the run's SavedModel version. `exports.json` records it, so that a repeated command adds no new one."""
    exports_path = run_directory / runs.EXPORTS_FILE
    versions = runs.read_json(exports_path) if exports_path.exists() else {}
    key, model = os.path.relpath(export_directory, run_directory), runs.load_model(run_directory)
    if key not in versions or not saved_model.is_export_of(export_directory / versions[key], model):
        versions[key] = saved_model.export_saved_model(model, export_directory).name
        outputs.write_json(exports_path, versions)
    return export_directory / versions[key]


def print_run_summary(run_directory: Path, metrics: dict[str, Any], monitor: Monitor) -> None:
    for split, key in (("Validation", monitor.validation_key), ("Test", monitor.test_key)):
        if metrics[key] is not None:
            print(f"{split} {monitor.title}: {metrics[key]:{monitor.value_format}}")
    print(f"Run directory: {run_directory}")
