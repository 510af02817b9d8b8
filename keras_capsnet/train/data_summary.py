"""Logging and saving the summary of a run's data."""

import warnings
from pathlib import Path

import tensorflow as tf

from keras_capsnet.data import Data
from keras_capsnet.support import outputs, progress
from keras_capsnet.train import devices, runs


def log_run_start(data: Data, directory: Path | None, strategy: tf.distribute.Strategy) -> None:
    """Print the data summary and the devices. Save the summary in `directory`, unless that overwrites a user's file."""
    progress.console.print(data.summary)
    devices.log_devices(strategy)
    if directory and all(outputs.is_replaceable(directory / name) for name in runs.DATA_SUMMARY_FILES):
        save_data_summary(data, directory)


def save_data_summary(data: Data, directory: Path) -> None:
    """Write the text summary of `data` and a grid of labeled examples."""
    from keras_capsnet.plots import samples  # Matplotlib is slow to import

    outputs.require_replaceable(directory / runs.EXAMPLE_GRID_FILE)
    outputs.write_text(directory / runs.DATA_SUMMARY_FILE, data.summary)
    with outputs.replace_file(directory / runs.EXAMPLE_GRID_FILE) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        samples.plot_examples(data).savefig(temporary_path, dpi=90)
