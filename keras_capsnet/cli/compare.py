"""`keras-capsnet compare`."""

from argparse import Namespace

from keras_capsnet.cli import settings
from keras_capsnet.comparison import compare
from keras_capsnet.support import progress


def run_command(options: Namespace) -> None:
    comparison = compare(settings.load_recipe(options), options.folds, options.models, options.out, seeds=options.seeds)
    progress.console.print(f"The predictions, tables and plots are in {comparison.output_directory}.\n")
    print(comparison)
