"""Selecting the examples on which a model is evaluated."""

import contextlib
import warnings
from typing import Any, NamedTuple

import numpy as np

from keras_capsnet.data import Examples, ReaderOptions, conversion, loading, sources, splits
from keras_capsnet.data.dataset import DatasetMetadata
from keras_capsnet.data.raw_dataset import create_row_names
from keras_capsnet.data.sources import Source
from keras_capsnet.data.synthetic.variants import get_variant
from keras_capsnet.evaluation import scoring
from keras_capsnet.migrations import origins
from keras_capsnet.migrations.origins import Origin
from keras_capsnet.migrations.runs import StoredManifest
from keras_capsnet.schema import get_shapes, replace_primary_schema, take_examples
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task, get_task
from keras_capsnet.tasks.seen_examples import SeenExamples, hash_identities, hash_inputs


class EvaluationSet(NamedTuple):
    examples: Examples
    split: str
    names: np.ndarray
    groups: np.ndarray  # equal for the examples of one group, and for exact duplicates
    is_run_data: bool = False  # whether the source is the dataset of the model's training run
    excluded_count: int = 0  # examples excluded because they were seen in training or validation


def get_reader_options(model: Task, origin: Origin, overrides: dict[str, Any]) -> ReaderOptions:
    """Return the reader options of the model's `origin`, updated with the user's `overrides`."""
    run_options = origin["options"]
    target_options = {
        name: value for name, value in model.target.get_reader_options().items() if not run_options.get(name)
    }
    return ReaderOptions(**{**run_options, "group": "", **target_options, **overrides})


def select_evaluation_set(
    model: Task,
    source: str,
    overrides: dict[str, Any],
    stored_run: StoredManifest | None = None,
    include_seen: bool = False,
) -> EvaluationSet:
    """Return the examples of `source` to evaluate `model` on, with the labels of its target.

    They are the examples that its run held out if `source` is unchanged, or else the source's own test split, or else
    all. Those with the same content or group as a training or validation example are then excluded.

    Args:
        model: The model to evaluate.
        source: The path or name of a dataset.
        overrides: The reader options that the user provided.
        stored_run: The content of the `run.json` of the run that produced the model, if that is known.
        include_seen: Whether to skip that exclusion.
    """
    loaded, run_dataset = _read_as_in_training(model, source, overrides, stored_run)
    sources.require_used_options(loaded, ReaderOptions(**overrides))
    parts = splits.apply_holdout(loaded, run_dataset.held_out if run_dataset else {})
    split = next(split for split in ("test", "validation", "train") if split in parts)
    if run_dataset and run_dataset.is_generated:
        examples = loading.load_examples(run_dataset, loaded).examples[split]
        return EvaluationSet(examples, split, create_row_names(split, len(examples)), np.arange(len(examples)))
    _, labels, _, training_groups = parts[split]
    inputs = conversion.convert_split(parts[split], run_dataset.reads if run_dataset else model.reads, source)
    examples = Examples(inputs, model.target.convert_labels(np.asarray(labels), loaded.target), get_shapes(model.reads))
    rows = run_dataset.held_out.get(split) if run_dataset else None
    grouped_source = (
        sources.read_source(
            source, loaded.options.copy_options(group=overrides["group"]), get_task(model.target.task_name), model.reads
        )
        if "group" in overrides
        else loaded
    )
    names, groups = (
        values if rows is None else values[rows]
        for values in grouped_source.get_example_and_cluster_names(split if rows is None else "train")
    )
    selected = EvaluationSet(
        examples, split if run_dataset or len(parts) > 1 else "all", names, groups, bool(run_dataset)
    )
    seen = SeenExamples() if include_seen else model.seen_examples
    if not include_seen and not run_dataset:
        seen = origins.load_seen_examples(
            model, stored_run, lambda path: _read_as_in_training(model, path, {}, stored_run)
        )
    if not seen:
        return selected
    batches = scoring.iterate_input_batches(model, inputs, selected.is_run_data)
    identities = hash_identities(np.concatenate(list(map(hash_inputs, batches))), training_groups)
    return _exclude_seen_examples(selected, identities, seen, source)


def _read_as_in_training(
    model: Task, source: str, overrides: dict[str, Any], stored_run: StoredManifest | None
) -> tuple[Source, DatasetMetadata | None]:
    """Read `source` with the options of the model's run. Also return that run's splits, if the data is the same."""
    origin = origins.load_origin(model, source, overrides, stored_run)
    task = origin["task"]
    options = get_reader_options(model, origin, {**overrides, "multi_label": False} if get_variant(task) else overrides)
    loaded = _read_with_training_groups(model, source, options, origin)
    if not origin["fingerprint"] or origin["fingerprint"] != loaded.fingerprint:
        return loaded, None
    held_out = splits.decode_masks(origin["held_out"], len(loaded.get_labels("train")))
    input_schema = replace_primary_schema(model.reads, short_side=origin["short_side"])
    return loaded, loading.build_metadata(loaded, input_schema, held_out, task, origin["seed"])


def _read_with_training_groups(model: Task, source: str, options: ReaderOptions, origin: Origin) -> Source:
    """Read `source` with the groups that the model's run used, if it has them."""
    group = origin["options"].get("group")
    if group != "":
        with contextlib.suppress(UserError):
            return sources.read_source(
                source,
                options.copy_options(group=group),
                get_task(model.target.task_name),
                model.reads,
                origin["group_columns"],
            )
    loaded = sources.read_source(source, options.copy_options(group=""), get_task(model.target.task_name), model.reads)
    if group:
        warnings.warn(
            f"{source} lacks the group {group!r}, so only exact duplicates of seen examples are excluded.", stacklevel=2
        )
    return loaded


def _exclude_seen_examples(
    selected: EvaluationSet, identities: np.ndarray, seen: SeenExamples, source: str
) -> EvaluationSet:
    """Remove the `seen` examples from `selected`. If none would remain, remove only the training examples."""
    is_seen, split = seen.find(identities), "unseen" if selected.split == "all" else selected.split
    if not is_seen.any():
        return selected
    if is_seen.all():
        is_seen, split = seen.find(identities, ["train"]), "validation"
    if is_seen.all():
        raise UserError(
            f"The model was trained on all {len(is_seen):,} examples to evaluate in {source}, or on their groups. "
            "Use other data, or pass --include-seen to evaluate them anyway."
        )
    examples, mask = selected.examples, ~is_seen
    return selected._replace(
        examples=Examples(take_examples(examples.inputs, mask), examples.labels[mask], examples.input_shape),
        split=split,
        names=selected.names[mask],
        groups=selected.groups[mask],
        excluded_count=int(is_seen.sum()),
    )
