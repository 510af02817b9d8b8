"""Run directories: their files, their locks, and the models in them."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import keras

from keras_capsnet.migrations import model_files, origins
from keras_capsnet.migrations.runs import StoredManifest, adopt_outputs, is_manifest
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import TASKS, Task
from keras_capsnet.train.checkpoints import CHECKPOINT_FILE
from keras_capsnet.train.manifest import RunConflictError, RunManifest, RunRequest, get_command_name

MODEL_FILE = "model.keras"
RECIPE_FILE = "recipe.toml"
HISTORY_FILE = "history.csv"
METRICS_FILE = "metrics.json"
MANIFEST_FILE = "run.json"
EXPORTS_FILE = "exports.json"
DATA_SUMMARY_FILE = "data.txt"
EXAMPLE_GRID_FILE = "examples.png"
DATA_SUMMARY_FILES = (DATA_SUMMARY_FILE, EXAMPLE_GRID_FILE)  # `inspect` writes these too
HEAD_DIRECTORY = "head"  # the first stage of a run with a backbone; deleted when the run finishes

_RUN_OUTPUTS = (MODEL_FILE, RECIPE_FILE, HISTORY_FILE, METRICS_FILE, *DATA_SUMMARY_FILES, MANIFEST_FILE)
# For each command, the glob patterns of all files that it writes, except those of nested run directories.
_OUTPUT_PATTERNS = {
    "train": (
        *_RUN_OUTPUTS,
        *(EXPORTS_FILE, CHECKPOINT_FILE),
        *(f"{HEAD_DIRECTORY}/{name}" for name in (RECIPE_FILE, CHECKPOINT_FILE)),
    ),
    "tune": (*_RUN_OUTPUTS, "trials.csv", "trials.png", "summary.txt", "trials/*/failure.txt"),
    "compare": (
        *_RUN_OUTPUTS,
        *("folds.json", "predictions.csv", "by_fold.csv"),
        *(f"table.{suffix}" for suffix in ("csv", "md", "tex", "txt")),
        *(f"{plot}.{suffix}" for task in TASKS.values() for plot in task.plot_names for suffix in ("png", "pdf")),
    ),
}


def _find_outputs(directory: Path, plan: dict[str, Any] | None) -> list[Path]:
    return [path for pattern in _OUTPUT_PATTERNS[get_command_name(plan)] for path in directory.glob(pattern)]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is corrupt ({error}).") from error


def read_manifest(directory: Path) -> StoredManifest | None:
    """Return the content of `run.json`, or None if the file is missing or is not a run manifest."""
    if not (directory / MANIFEST_FILE).is_file():
        return None
    stored = read_json(directory / MANIFEST_FILE)
    return stored if is_manifest(stored, directory) else None


def resolve_manifest(directory: Path, request: RunRequest) -> RunManifest:
    """Return the manifest of `request` in `directory`.

    Raises:
        RunConflictError: If `directory` contains a different run, or files that the run would overwrite.
    """
    hint = "Choose another directory with --out, or repeat the command that started it."
    stored = read_manifest(directory)
    for path in () if stored else _find_outputs(directory, request.plan):
        if path.name not in DATA_SUMMARY_FILES or not outputs.is_replaceable(path):
            raise RunConflictError(f"{directory} already contains {path.relative_to(directory)}. {hint}")
    try:
        return request.resolve_manifest(stored)
    except RunConflictError as conflict:
        raise RunConflictError(f"{directory} contains a run with {conflict}. {hint}") from None


def resolve_run_directory(request: RunRequest, directory: Path | None) -> tuple[Path, RunManifest]:
    """Return the run directory and the manifest of `request`.

    If `directory` is None, use the first of `runs/<data>`, `runs/<data>-2`, ... that is unused or contains this run.
    """
    if directory:
        outputs.require_outside_input(directory, request.recipe.data)
        return directory, resolve_manifest(directory, request)
    name = Path(request.recipe.data).resolve().name.split(".")[0].replace(":", "-")
    name += {"train": "", "tune": "-search", "compare": "-comparison"}[get_command_name(request.plan)]
    for number in itertools.count(1):
        directory = Path(outputs.RUNS_DIRECTORY, name if number == 1 else f"{name}-{number}")
        outputs.require_outside_input(directory, request.recipe.data)
        with contextlib.suppress(RunConflictError):
            return directory, resolve_manifest(directory, request)
    raise AssertionError  # unreachable: a directory that does not exist has no conflict


@contextlib.contextmanager
def lock_run_directory(directory: Path, manifest: RunManifest) -> Iterator[None]:
    """Lock `directory` and store `manifest` in it. The operating system releases the lock if the process dies."""
    state_directory = directory / outputs.STATE_DIRECTORY
    state_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(state_directory / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(
            f"Another process is using {directory}. Wait for it, or choose another directory with --out."
        ) from None
    with lock:
        if not (stored := read_manifest(directory)):
            outputs.write_json(directory / MANIFEST_FILE, manifest.as_dict())
        elif not manifest.is_equivalent_to(stored):
            raise RunConflictError(f"Another run has just started in {directory}. Choose another directory with --out.")
        adopt_outputs(directory / MANIFEST_FILE, _find_outputs(directory, manifest.plan))
        outputs.remove_temporary_files(directory)
        yield


def read_final_metrics(directory: Path) -> dict[str, Any] | None:
    """Return the content of `metrics.json`, which is written last, or None if the run is unfinished."""
    return read_json(directory / METRICS_FILE) if (directory / METRICS_FILE).exists() else None


def save_recipe(recipe: Recipe, directory: Path) -> None:
    """Write `recipe.toml`, unless the user has edited the one that an interrupted run wrote."""
    if outputs.is_replaceable(directory / RECIPE_FILE):
        outputs.write_text(directory / RECIPE_FILE, recipe.as_toml())


def save_model(model: keras.Model, directory: Path) -> None:
    with outputs.replace_file(directory / MODEL_FILE) as temporary_path:
        model.save(temporary_path)


def load_model(path: str | Path) -> keras.Model:
    """Load the model of a `.keras` file or a run directory in safe mode."""
    path = Path(path).expanduser()
    model_path = path / MODEL_FILE if path.is_dir() else path
    if not model_path.exists():
        hint = " The run is unfinished: repeat the command that started it." * (path / MANIFEST_FILE).exists()
        raise UserError(f"{model_path} does not exist.{hint}")
    return model_files.load_keras_file(model_path)


def load_task_model(path: str | Path) -> Task:
    model = load_model(path)
    if not isinstance(model, Task):
        raise UserError(f"{path} contains a {type(model).__name__}, but this command requires a model such as CapsNet.")
    if isinstance(model.reads, dict) and sorted(each.modality == "table" for each in model.reads.values()) != [
        False,
        True,
    ]:
        raise UserError(
            f"{path} has the named inputs {list(model.reads)}. The commands read one input, or a file and the columns "
            "of a table. Use model.predict."
        )
    return model


def find_source_run(model: Task, path: Path) -> tuple[Path, StoredManifest] | None:
    """Return the directory and manifest of the run that produced `model`, if `path` is still in that directory."""
    directory = path if path.is_dir() else path.parent
    if (stored := read_manifest(directory)) is None:
        return None
    is_final_model = path.is_dir() or path.name == MODEL_FILE
    is_match = origins.is_source_run(model, stored, is_final_model, lambda: read_final_metrics(directory))
    return (directory, stored) if is_match else None
