"""`keras-capsnet explain`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

from keras_capsnet.cli import settings
from keras_capsnet.data.readers.dispatch import MNIST_SAMPLE
from keras_capsnet.evaluation import held_out, scoring
from keras_capsnet.report import write_report
from keras_capsnet.report.scored_inputs import ScoredInputs
from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import get_task
from keras_capsnet.train import runs


def run_command(options: Namespace) -> None:
    if options.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must name an .html file; received {options.out}.")
    model = runs.load_task_model(options.model)
    if isinstance(model, get_task(model.target.task_name).twin_model):
        raise UserError(f"{options.model} has no capsules to explain.")
    if isinstance(model.reads, dict):
        raise UserError(f"The report explains one input, and {options.model} has {list(model.reads)}. Use `evaluate`.")
    settings.apply_model_overrides(model, options)
    directory, manifest = runs.find_source_run(model, options.model) or (None, None)
    run_settings = manifest["recipe"] if manifest and options.data is None else {}
    source = options.data or run_settings.get("data", MNIST_SAMPLE)
    outputs.require_outside_input(options.out, source)
    outputs.require_replaceable(options.out)
    overrides = {"data_dir": run_settings.get("data_dir"), **settings.get_reader_overrides(options)}
    evaluation_set = held_out.select_evaluation_set(model, source, overrides, manifest, options.include_seen)
    examples, excluded_count = evaluation_set.examples, evaluation_set.excluded_count
    inputs = ScoredInputs.from_evaluation_set(model, evaluation_set)
    report = scoring.create_results(model.target, examples.labels, inputs.outputs).summarize(evaluation_set.groups)
    history_path = directory and directory / runs.HISTORY_FILE
    history = pd.read_csv(history_path) if history_path and history_path.exists() else None
    is_seen_excluded = bool(model.seen_examples) and not options.include_seen
    description = _describe_data(directory, manifest, Path(source).name, evaluation_set.split, is_seen_excluded)
    if excluded_count:
        description += f" {scoring.describe_exclusion(excluded_count, excluded_count + len(examples))}"
    print(write_report(model, inputs, examples.labels, options.out, history, description, report))


def _describe_data(directory: Path | None, manifest: Any, source: str, split: str, is_seen_excluded: bool) -> str:
    """Describe the evaluation data, and the training data if the model's finished run is in `directory`."""
    evaluation = f"It is evaluated here on the {split} split of {source}."
    if split in ("all", "train"):
        evaluation = f"It is evaluated here on all of {source}."
        evaluation += "" if is_seen_excluded else " Any training examples in that data inflate the results."
    elif split == "unseen":
        evaluation = f"It is evaluated here on the unseen examples of {source}."
    if not directory or not (metrics := runs.read_final_metrics(directory)):
        return evaluation
    name, epochs = Path(manifest["recipe"]["data"]).name, f"{metrics['epochs']} epoch{'s' * (metrics['epochs'] > 1)}"
    return f"It was trained on {metrics['examples']['train']:,} examples of {name}, for {epochs}. {evaluation}"
