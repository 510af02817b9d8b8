"""`keras-capsnet evaluate`."""

import json
import sys
from argparse import Namespace

from keras_capsnet.cli import settings
from keras_capsnet.evaluation import held_out, scoring
from keras_capsnet.evaluation.results import write_table
from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.train import runs


def run_command(options: Namespace) -> None:
    if options.predictions and options.predictions.suffix.lower() != ".csv":
        raise UserError(f"--predictions must name a .csv file; received {options.predictions}.")
    if options.predictions:
        outputs.require_outside_input(options.predictions, options.data)
        outputs.require_replaceable(options.predictions)
    model = settings.apply_model_overrides(runs.load_task_model(options.model), options)
    _, manifest = runs.find_source_run(model, options.model) or (None, None)
    examples, split, names, groups, is_run_data, excluded_count = held_out.select_evaluation_set(
        model, options.data, settings.get_reader_overrides(options), manifest, options.include_seen
    )
    results = scoring.create_results(
        model.target, examples.labels, scoring.predict_outputs(model, examples.inputs, is_run_data)
    )
    if options.predictions:
        write_table(options.predictions, results.build_table(names, groups))
    report = {"split": split, "excluded": excluded_count, **results.summarize(groups)}
    if excluded_count:
        exclusion = scoring.describe_exclusion(excluded_count, excluded_count + len(examples))
        print(exclusion, file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(report, allow_nan=False))
    else:
        group_note = f" in {report['groups']:,} groups" * (report["groups"] < report["examples"])
        print(results.format_summary(report, f"{report['examples']:,} examples{group_note} ({split})"))
