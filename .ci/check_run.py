"""Check a default `keras-capsnet train` run: its accuracy, and that its SavedModel works without this package."""

import json
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import tensorflow as tf

run_directory = Path(sys.argv[1])
dataset = np.load(metadata.distribution("keras-capsnet").locate_file("keras_capsnet/data/mnist_sample.npz"))
x = dataset["x_test"].astype("float32")
outputs = tf.saved_model.load(run_directory / "saved_model" / "1").signatures["serving_default"](inputs=x)
assert "keras_capsnet" not in sys.modules

accuracy = np.mean(outputs["class_id"] == dataset["y_test"])
assert accuracy == json.loads((run_directory / "metrics.json").read_text())["test_accuracy"] >= 0.98, accuracy

import keras_capsnet  # noqa: E402, F401

expected_scores = tf.keras.models.load_model(run_directory / "model.keras").predict(x, verbose=0)
max_error = np.abs(expected_scores - outputs["scores"]).max()
assert max_error < 1e-4, max_error
print(f"accuracy {accuracy:.2%}; the export is within {max_error:.1g} of Keras")
