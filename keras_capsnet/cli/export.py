"""`keras-capsnet export`."""

from argparse import Namespace

from keras_capsnet import export
from keras_capsnet.cli import settings
from keras_capsnet.support.startup import suppress_stderr
from keras_capsnet.train import runs


def run_command(options: Namespace) -> None:
    model = settings.apply_model_overrides(runs.load_model(options.model), options)
    with suppress_stderr():
        path = getattr(export, f"export_{options.format}")(model, options.directory)
    print(path)
