"""Plot the docs' figures from the models in saved_models/, and from an optional run of multi_mnist.toml."""

import sys

import numpy as np
from pose import rotate_images
from recording import TRAINING_DIRECTORY

import keras_capsnet as kc
from keras_capsnet.train import runs

DOCS_DIRECTORY = TRAINING_DIRECTORY.parent / "docs"

if __name__ == "__main__":
    model = runs.load_task_model(TRAINING_DIRECTORY.parent / "saved_models" / "mnist")
    test = kc.data.load().examples["test"]
    digit = test.inputs[test.labels == 5][0]
    kc.plots.pose_sweep(model, digit, steps=5).savefig(DOCS_DIRECTORY / "pose_sweep.png", dpi=80)
    kc.plots.routing(model, digit).savefig(DOCS_DIRECTORY / "routing.png", dpi=80)
    x, y = kc.data.faces.generate(30, seed=9)
    images = np.concatenate([rotate_images(x[y == 0][:3], (0, 100, 230)), kc.data.faces.jumbled(3, seed=9)])
    faces_model = runs.load_task_model(TRAINING_DIRECTORY.parent / "saved_models" / "faces")
    kc.plots.pose(faces_model, images, labels=[0] * 6).savefig(DOCS_DIRECTORY / "pose.png", dpi=90)
    for run_directory in sys.argv[1:]:
        pairs = kc.data.load(task="overlapping").examples["test"].inputs[:1000:100]
        kc.plots.separation(runs.load_task_model(run_directory), pairs, count=10).savefig(
            DOCS_DIRECTORY / "separation.png", dpi=80
        )
