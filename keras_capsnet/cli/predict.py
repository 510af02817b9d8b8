"""`keras-capsnet predict`."""

import itertools
import json
import sys
from argparse import Namespace
from collections.abc import Iterator

from keras_capsnet.cli import settings
from keras_capsnet.evaluation.image_writer import ImageWriter
from keras_capsnet.evaluation.predictions import Record, predict_files
from keras_capsnet.schema import get_primary_schema
from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import get_task
from keras_capsnet.train import runs


def run_command(options: Namespace) -> None:
    model = settings.apply_model_overrides(runs.load_task_model(options.model), options)
    if options.out and not get_primary_schema(model.reads).variable_size:
        raise UserError(
            f"--out draws the objects in frames, and does not apply to a {type(model).__name__}. Remove it."
        )
    image_writer = ImageWriter(options.out, options.paths) if options.out else None
    records = predict_files(model, options.paths, settings.get_reader_overrides(options), image_writer)
    leading = []  # up to the first record without an error
    for record in records:
        leading.append(record)
        if "error" not in record:
            break
    if len(leading) == 1 and "error" in leading[0]:
        raise UserError(leading[0]["error"])
    first_error, error_count = "", 0

    def count_errors() -> Iterator[Record]:
        nonlocal first_error, error_count
        for record in itertools.chain(leading, records):
            first_error, error_count = first_error or record.get("error", ""), error_count + ("error" in record)
            if record.keys() != {"path"}:
                yield record

    if options.json:
        _print_json(count_errors())
    else:
        header = dict.fromkeys(["path", *(get_task(model.target.task_name).record_keys or leading[-1]), "error"])
        outputs.print_csv(sys.stdout, map(_join_lists, count_errors()), list(header))
    if error_count:
        others = f" {error_count - 1:,} further rows have an error." * (error_count > 1)
        raise UserError(f"{first_error}{others} All other inputs were scored.")


def _print_json(records: Iterator[Record]) -> None:
    sys.stdout.write("[")
    for index, record in enumerate(records):
        sys.stdout.write(f"{',\n' if index else ''}{json.dumps(record, allow_nan=False)}")
    print("]")


def _join_lists(record: Record) -> Record:
    return {name: ";".join(map(str, cell)) if isinstance(cell, list) else cell for name, cell in record.items()}
