"""What a model of any format knows about its training data: its origin, its run and its seen examples."""

import contextlib
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_capsnet.data import loading, sources
from keras_capsnet.data.dataset import DatasetMetadata
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.synthetic.variants import get_variant
from keras_capsnet.migrations import legacy_readers
from keras_capsnet.migrations.runs import StoredManifest
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task, get_task
from keras_capsnet.tasks.seen_examples import SeenExamples

type Origin = dict[str, Any]  # the decoded `DatasetMetadata.origin`

_UNKNOWN_ORIGIN: Origin = {
    "fingerprint": None,
    "options": {"group": ""},
    "task": None,
    "seed": None,
    "group_columns": None,
    "short_side": None,
    "held_out": {},
}


def load_origin(
    model: Task, source: str, overrides: dict[str, Any], stored_run: StoredManifest | None = None
) -> Origin:
    """Return the origin of `model` in the current format. Its `fingerprint` is None if the training data is unknown.

    Models of formats 1 to 3 store no origin. Their options are those that their version would have inferred for
    `source`, which selects a table's columns by position. Their splits are known only if `source` is their run's data.

    Args:
        model: A model of any format.
        source: The path or name of the dataset that is to be read for the model.
        overrides: The reader options that the user provided.
        stored_run: The manifest of the run that produced the model, if that is known.
    """
    if model.origin or not model.legacy_state.is_legacy:
        origin = _UNKNOWN_ORIGIN | json.loads(model.origin or "{}")
        if model.origin and "format" not in origin:  # formats 4 to 6
            origin["options"] = legacy_readers.FORMAT_6_OPTIONS | origin["options"]
        return origin
    recipe = stored_run["recipe"] if stored_run else {}
    requested = {"label_column": recipe.get("label_column"), **model.target.get_reader_options(), **overrides}
    requested |= {"group": ""} | ({"multi_label": False} if get_variant(recipe.get("task")) else {})
    options = legacy_readers.infer_options(source, ReaderOptions(**requested), infer_layout=bool(stored_run))
    dataset = _restore_run_metadata(model, source, options, stored_run) if stored_run else None
    origin = json.loads(dataset.origin) if dataset else _UNKNOWN_ORIGIN
    return origin | {"options": options.get_set_options(), "task": recipe.get("task")}


def _restore_run_metadata(
    model: Task, source: str, options: ReaderOptions, stored_run: StoredManifest
) -> DatasetMetadata | None:
    """Return the metadata of a run of formats 1 to 3, or None if `source` is not its data."""
    with warnings.catch_warnings(action="ignore"):  # the caller of `load_origin` reads `source` again
        loaded = sources.read_source(source, options, get_task(model.target.task_name), model.reads)
    if stored_run["fingerprint"] != legacy_readers.compute_fingerprint(loaded, stored_run["recipe"].get("task")):
        return None
    return legacy_readers.build_metadata(loaded, stored_run["recipe"])


def is_source_run(
    model: Task, stored_run: StoredManifest, is_final_model: bool, read_metrics: Callable[[], dict[str, Any] | None]
) -> bool:
    """Return whether `stored_run` produced `model`, which was loaded from that run's directory.

    Args:
        model: A model of any format.
        stored_run: A manifest of any format.
        is_final_model: Whether the model's file has the name under which a run saves its model.
        read_metrics: Returns the run's final metrics, or None if it is unfinished.
    """
    if stored_run["format"] >= 4:
        origin = json.loads(model.origin or "{}")
        return all(stored_run[name] == origin.get(name) for name in ("fingerprint", "held_out"))
    if model.origin:  # a later version finished the run
        return True
    return (
        is_final_model
        and model.legacy_state.has_bare_weights
        and (read_metrics() or {}).get("parameters") == model.count_params()
    )


def load_seen_examples(
    model: Task,
    stored_run: StoredManifest | None,
    read_as_in_training: Callable[[str], tuple[sources.Source, DatasetMetadata | None]],
) -> SeenExamples:
    """Return the seen examples of `model`. Formats 1 to 4 store none, so their run's data is hashed if it is unchanged.

    Args:
        model: A model of any format.
        stored_run: The manifest of the run that produced the model, if that is known.
        read_as_in_training: Returns the source at a path, and the metadata of the model's run if that is its data.
    """
    if model.seen_examples or not (model.origin or stored_run):
        return model.seen_examples
    if stored_run and Path(path := stored_run["recipe"]["data"]).expanduser().exists():
        with contextlib.suppress(UserError):
            loaded, run_dataset = read_as_in_training(path)
            if run_dataset:
                return loading.load_examples(run_dataset, loaded).seen_examples
    warnings.warn(
        "The model has no record of its training examples, so they cannot be excluded from the evaluation.",
        stacklevel=2,
    )
    return SeenExamples()
