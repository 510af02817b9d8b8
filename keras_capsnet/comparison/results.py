"""Aggregating the predictions of all models and folds into a table and a significance test."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from keras_capsnet.comparison.plan import ComparisonPlan, get_display_name
from keras_capsnet.data import splits
from keras_capsnet.data.sources import Source
from keras_capsnet.evaluation.results import Estimate, Results, format_estimate
from keras_capsnet.evaluation.significance import CONFIDENCE, Difference
from keras_capsnet.tasks import get_task
from keras_capsnet.tasks.seen_examples import SeenExamples, hash_identities


class FoldResult(NamedTuple):
    """The result of one model on the test examples of one fold."""

    outputs: dict[str, np.ndarray]
    parameters: int
    train_seconds: float


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`. Printing it shows the table and the verdict.

    Attributes:
        predictions: A row for each model and test example or object, as in `predictions.csv`.
        table: A row for each model, with its metrics and their confidence intervals. The column `lead` is by how much
            `primary_model` is better than the row's model: in balanced accuracy, MAE or average precision.
        by_fold: A row of metrics for each model and fold or seed.
        verdict: One sentence with the result of the significance test of `primary_model` against the CNN, or against
            the first other model if there is no CNN.
        description: The evaluation protocol and the number of examples.
        primary_model: The name of the first capsule network, or of the first model if there is none.
        output_directory: The directory of the tables, plots and runs.
        results_by_model: The labels and the inference outputs of each model, as arrays.
    """

    predictions: pd.DataFrame
    table: pd.DataFrame
    by_fold: pd.DataFrame
    verdict: str
    description: str
    primary_model: str
    output_directory: Path
    results_by_model: dict[str, Results]

    @property
    def formatted_table(self) -> pd.DataFrame:
        """The table as strings, with a column for each model."""
        rows, results = self.table.to_dict("records"), self.results_by_model[self.primary_model]
        return pd.DataFrame({row["model"]: _format_cells(row, self.primary_model, results) for row in rows})

    def __repr__(self) -> str:
        return f"{self.description}\n\n{self.formatted_table.to_string()}\n\n{self.verdict}"


def find_seen_test_examples(source: Source) -> np.ndarray:
    """Return a mask of the examples in the predefined test split whose content or group occurs in another split."""
    identities = {
        split: hash_identities(source.content_keys[split], part.groups) for split, part in source.splits.items()
    }
    test_identities = identities.pop("test")
    return SeenExamples().add(**identities).find(test_identities)


def build_comparison(
    source: Source,
    plan: ComparisonPlan,
    fold_masks: list[splits.HoldoutMasks],
    fold_results: dict[str, list[FoldResult]],
    output_directory: Path,
) -> Comparison:
    """Pool the `fold_results` of each model, compute its metrics, and test the primary model against it."""
    is_cross_validation, target, run_count = "test" not in source.splits, source.target, len(fold_masks)
    split = "train" if is_cross_validation else "test"
    if is_cross_validation:
        test_rows = [np.flatnonzero(masks["test"]) for masks in fold_masks]
    else:
        test_rows = [np.flatnonzero(~find_seen_test_examples(source))] * run_count
    rows, run_indices = np.concatenate(test_rows), np.repeat(np.arange(run_count), list(map(len, test_rows)))
    names, groups, labels = (
        values[rows] for values in (*source.get_example_and_cluster_names(split), source.get_labels(split))
    )
    task = get_task(target.task_name)
    selections = [slice(None)] * run_count if is_cross_validation else test_rows
    results_by_model = {
        model: task.results_class(target, labels, _concatenate_outputs(task.results_class, results, selections))
        for model, results in fold_results.items()
    }
    # Folds are pooled into one replicate. On a predefined test split, each seed is a replicate.
    run_masks = [run_indices == index for index in range(run_count)]
    replicate_masks = [run_indices >= 0] if is_cross_validation else run_masks
    replicate_groups, primary = groups[replicate_masks[0]], results_by_model[plan.primary_model]
    table, by_fold, prediction_tables, differences = [], [], [], {}
    for model, results in results_by_model.items():
        estimates = results.estimate_metrics(list(map(results.take, replicate_masks)), replicate_groups)
        if model != plan.primary_model:
            differences[model] = primary.compare(results, groups, run_indices, is_cross_validation)
        columns = _flatten_estimates(estimates, differences.get(model))
        table.append({"model": model, **columns, **_summarize_cost(fold_results[model])})
        for index, mask in enumerate(run_masks):
            by_fold.append({"model": model, "fold": index, **results.take(mask).compute_metrics()})
        prediction_tables.append(results.build_table(names, groups, model=model, fold=run_indices))
    return Comparison(
        pd.concat(prediction_tables, ignore_index=True),
        pd.DataFrame(table),
        pd.DataFrame(by_fold),
        format_verdict(primary, plan.primary_model, plan.reference_model, differences.get(plan.reference_model or "")),
        f"{_describe_protocol(source, run_count, replicate_groups)} {primary.describe_differences()}",
        plan.primary_model,
        output_directory,
        results_by_model,
    )


def _concatenate_outputs(
    results_class: type[Results], results: list[FoldResult], selections: list[Any]
) -> dict[str, np.ndarray]:
    return {
        name: results_class.concatenate_outputs(
            [result.outputs[name][rows] for result, rows in zip(results, selections, strict=True)]
        )
        for name in results[0].outputs
    }


def _flatten_estimates(estimates: dict[str, Estimate], difference: Difference | None) -> dict[str, float]:
    """Return the columns of `table.csv`: `<name>`, `<name>_low` and `<name>_high` for each estimate, and `p`."""
    *difference_estimate, p_value = difference or [np.nan] * 4
    columns = {
        name + suffix: estimate[index]
        for name, estimate in {**estimates, "lead": difference_estimate}.items()
        for index, suffix in enumerate(("", "_low", "_high"))
    }
    return columns | {"p": p_value}


def _summarize_cost(results: list[FoldResult]) -> dict[str, Any]:
    mean_seconds = np.mean([result.train_seconds for result in results])
    return {"parameters": int(results[0].parameters), "train_seconds": round(float(mean_seconds), 1)}


def _format_cells(row: dict[str, Any], primary_model: str, results: Results) -> dict[str, str]:
    def format_cell(name: str, sign: str = "") -> str:
        return format_estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], sign + results.value_format)

    is_primary = row["model"] == primary_model
    return {
        **{title: format_cell(name) for name, title in results.metric_titles.items()},
        f"Advantage of {primary_model}": "" if is_primary else format_cell("lead", "+"),
        "p": "" if is_primary else _format_p_value(row["p"]).removeprefix("= "),
        "Parameters": f"{row['parameters']:,}",
    }


def _format_p_value(p_value: float) -> str:
    return "< 0.001" if p_value < 0.001 else f"= {p_value:.3f}"


def _describe_protocol(source: Source, run_count: int, groups: np.ndarray) -> str:
    group_count = len(np.unique(groups))
    examples = f"{len(groups):,} examples" + f" in {group_count:,} groups" * (group_count < len(groups))
    protocol = f"{run_count}-fold cross-validation of {examples}"
    if "test" in source.splits:
        protocol = f"Means of {run_count} seeds on the predefined test split of {examples}"
        if excluded_count := len(source.get_labels("test")) - len(groups):
            protocol += f" ({excluded_count:,} more excluded for content or groups that occur in training)"
    return f"{protocol}, with {CONFIDENCE} confidence intervals."


def format_verdict(
    results: Results, primary_model: str, reference_model: str | None, difference: Difference | None
) -> str:
    """Return the result of the significance test of the primary model's `results` as a sentence."""
    task = get_task(results.target.task_name)
    primary = get_display_name(primary_model, task)
    if reference_model is None or difference is None:
        return f"Only {primary} was trained, so there is nothing to compare it with."
    reference, (value, interval) = get_display_name(reference_model, task), results.format_difference(difference)
    estimate = f"{value} ({CONFIDENCE} CI {interval}, p {_format_p_value(difference.p)})"
    if not difference.is_significant:
        return f"There is no significant difference between {primary} and {reference}: {estimate}."
    ranking = "better" if difference.value > 0 else "worse"
    return f"On this data {primary} is significantly {ranking} than {reference}: {estimate}."
