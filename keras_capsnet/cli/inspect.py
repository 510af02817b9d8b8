"""`keras-capsnet inspect`."""

from argparse import Namespace

from keras_capsnet.cli import settings
from keras_capsnet.support import outputs
from keras_capsnet.train.data_summary import save_data_summary


def run_command(options: Namespace) -> None:
    recipe = settings.load_recipe(options)
    if options.out:
        outputs.require_outside_input(options.out, recipe.data)
    data = recipe.load_data()
    print(data.summary, end="")
    if options.out:
        save_data_summary(data, options.out)
