"""The text summary of a dataset, which lets a user verify schema inference before training."""

import itertools

import numpy as np

from keras_capsnet.data.groups import compute_cluster_ids
from keras_capsnet.data.raw_dataset import RawSplit
from keras_capsnet.data.sources import Source
from keras_capsnet.data.splits import HoldoutMasks
from keras_capsnet.schema import InputSchema, Named
from keras_capsnet.support.arguments import format_list

_SPLIT_NAMES = ("train", "validation", "test")


def format_summary(
    source: Source, schema: Named[InputSchema], splits: dict[str, RawSplit], held_out: HoldoutMasks, seed: int
) -> str:
    """Describe the inputs, labels, groups, duplicates and splits, followed by the label distribution."""
    notes = source.raw.notes
    fields: dict[str, str] = {}
    for heading, input_schema in (
        {f"Input {name!r}": each for name, each in schema.items()} if isinstance(schema, dict) else {"Inputs": schema}
    ).items():
        fields |= _describe_input(heading, input_schema)
    fields |= {name: notes[name] for name in ("Columns", "Files", "Transposed", "Skipped") if name in notes}
    fields["Labels"] = f"{notes.get('Labels', 'as stored in the source')}; {source.target}"
    if "Groups" in notes:
        fields["Groups"] = f"{_count_groups(splits):,}, from {notes['Groups']}{_describe_group_leakage(source)}"
    if "Splits" in notes:
        fields["Splits"] = f"by {notes['Splits']}"
    if duplicates := _describe_duplicates(source):
        fields["Duplicates"] = duplicates
    for name in filter(splits.__contains__, _SPLIT_NAMES):
        if name in held_out:
            origin = f"held out from the training examples with seed {seed}"
        elif len(source.splits) > 1:
            origin = "the source's own" + (", minus those held out" if name == "train" and held_out else "")
        else:
            origin = "the remainder" if held_out else "the whole source"
        in_groups = f" in {_count_groups({name: splits[name]}):,} groups" if "Groups" in notes else ""
        fields[name.capitalize()] = f"{splits[name].size:,} examples{in_groups}: {origin}"
    width = max(map(len, fields)) + 2
    lines = [f"{f'{heading}:':{width}}{text}" for heading, text in fields.items()]
    labels = {name: np.asarray(splits[name].labels) for name in _SPLIT_NAMES if name in splits}
    return "\n".join([*lines, "", *source.target.adapt(labels["train"]).summarize(labels), ""])


def _describe_input(heading: str, schema: InputSchema) -> dict[str, str]:
    scaling = "values from {:g} to {:g}".format(*schema.value_range) if schema.value_range else "each standardized"
    fields = {heading: f"{schema}{f' at {schema.sample_rate} Hz' * bool(schema.sample_rate)}; {scaling}"}
    if schema.grid and schema.columns:
        fields["Channels"] = ", ".join(schema.columns)
    if schema.categories:
        fields["Categorical"] = format_list([f"{name} ({len(each)})" for name, each in schema.categories.items()], 40)
    if schema.indicators:
        fields["Imputed"] = format_list(
            [schema.columns[index] if schema.columns else index + 1 for index in schema.indicators], 40
        )
    return fields


def _count_groups(splits: dict[str, RawSplit]) -> int:
    keys = np.concatenate([split.groups for split in splits.values() if split.groups is not None] or [np.zeros((0, 1))])
    return len(np.unique(compute_cluster_ids(*keys.T)))


def _describe_group_leakage(source: Source) -> str:
    group_sets = [set(split.groups[:, 0]) - {""} for split in source.splits.values() if split.groups is not None]
    leaked = set().union(*(first & second for first, second in itertools.combinations(group_sets, 2)))
    return f"; {len(leaked):,} are in more than one of the source's own splits, which is data leakage" if leaked else ""


def _describe_duplicates(source: Source) -> str:
    digests, findings = source.content_keys, []
    if repeat_count := len(digests["train"]) - len(np.unique(digests["train"])):
        findings.append(f"{repeat_count:,} within the training split, each kept in the same split as its original")
    for first, second in itertools.combinations(filter(digests.__contains__, _SPLIT_NAMES), 2):
        if count := np.isin(digests[second], digests[first]).sum():
            findings.append(f"{count:,} in the source's own {second} split that its {first} split has too")
    return "; ".join(findings)
