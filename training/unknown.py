"""Measure the out-of-distribution rejection and calibration error of calibrated models. Writes unknown.csv.

No out-of-distribution example is used for training, calibration or choosing a threshold.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from pose import rotate_randomly
from recording import TRAINING_DIRECTORY, write_results
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

import keras_capsnet as kc
from keras_capsnet.calibration.mahalanobis import MahalanobisDistance, Rows
from keras_capsnet.calibration.out_of_distribution import FAMILIARITY_THRESHOLD
from keras_capsnet.data import faces
from keras_capsnet.tasks.classification.evaluation import metrics
from keras_capsnet.train import runs

KNOWN_DIGITS = ("012459", "035789", "015678", "345789", "012378")
MODELS = {"compact": (kc.CapsNet, "compact"), "cnn": (kc.ConvNet, "compact"), "pose": (kc.CapsNet, "pose")}


def load_split_arrays(source):
    return {name: (subset.read(slice(None)), subset.labels) for name, subset in kc.data.load(source).examples.items()}


def train_model(name, x, y, epochs, batch_size, seed):
    keras.utils.set_random_seed(seed)
    model_class, preset = MODELS[name]
    model = model_class(x.shape[1:], int(y.max()) + 1, preset=preset)
    model.compile()
    model.fit(x, y, batch_size, epochs, verbose=0)
    return model


def fit_familiarity_function(name, train, held_out, epochs, batch_size, seed):
    """Return a calibrated model's `familiarity`, or for `name="pixels"` the same anomaly detector on raw pixels."""
    if name != "pixels":
        (model := train_model(name, *train, epochs, batch_size, seed)).calibrate(*held_out)
        return model.familiarity
    x, y = held_out[0].reshape(len(held_out[0]), -1).astype("float32"), held_out[1]
    rows = Rows(y, np.arange(len(y)), np.ones(len(y)))
    novelty, calibration_scores = MahalanobisDistance.fit(x, rows, y.max() + 1, 768, is_isotropic=True)

    def compute_familiarity(images):
        pixels = images.reshape(len(images), -1).astype("float32")
        min_scores = np.min(
            [novelty(pixels, one_hot[None]) for one_hot in np.eye(y.max() + 1, dtype="float32")], axis=0
        )
        return np.mean(calibration_scores > min_scores[:, None], axis=1)

    return compute_familiarity


def compute_auroc(in_distribution, out_of_distribution):
    return roc_auc_score(
        [1] * len(in_distribution) + [0] * len(out_of_distribution), [*in_distribution, *out_of_distribution]
    )


def evaluate_scrambled_faces(data_directory, seeds):
    """Training faces are within 45° of upright. Only the `pose` preset is designed to recognize them at any angle."""
    train, held_out, (x, y) = faces.generate(6000), faces.generate(2000, seed=1), faces.generate(3000, seed=2)
    scrambled = faces.jumbled(1000, seed=3)
    scrambled_sets = {"jumbles": scrambled, "turned jumbles": rotate_randomly(scrambled, 4)}
    scrambled_sets |= {
        f"parts moved by {distance}": faces.jumbled(1000, seed=5, distance=distance) for distance in (2, 4)
    }
    for name in (*MODELS, "pixels"):
        for seed in seeds[:1] if name == "pixels" else seeds:
            familiarity = fit_familiarity_function(name, train, held_out, 4, 64, seed)
            upright, rotated = familiarity(x[y == 0]), familiarity(rotate_randomly(x[y == 0], 6))
            yield name, seed, "faces not known", np.mean(upright < FAMILIARITY_THRESHOLD)
            yield name, seed, "turned faces not known", np.mean(rotated < FAMILIARITY_THRESHOLD)
            for set_name, images in scrambled_sets.items():
                face_scores, scrambled_scores = rotated if "turned" in set_name else upright, familiarity(images)
                yield (
                    name,
                    seed,
                    f"{set_name} rejected with 95% of faces kept",
                    np.mean(scrambled_scores < np.percentile(face_scores, 5)),
                )
                yield name, seed, f"{set_name} not known", np.mean(scrambled_scores < FAMILIARITY_THRESHOLD)


def evaluate_open_set_digits(data_directory, seeds):
    splits = load_split_arrays(data_directory / "mnist")
    for name in ("compact", "cnn", "pixels"):
        for known in KNOWN_DIGITS:
            known_labels, (x, y) = list(map(int, known)), splits["test"]
            pairs = (splits[split] for split in ("train", "validation"))
            known_splits = [
                (
                    split_images[np.isin(split_labels, known_labels)],
                    np.searchsorted(known_labels, split_labels[np.isin(split_labels, known_labels)]),
                )
                for split_images, split_labels in pairs
            ]
            test_scores = fit_familiarity_function(name, *known_splits, 3, 128, seeds[0])(x)
            yield (
                name,
                seeds[0],
                f"AUROC, knowing {known}",
                compute_auroc(test_scores[np.isin(y, known_labels)], test_scores[~np.isin(y, known_labels)]),
            )


def compute_calibration_error(model, x, y, probabilities):
    return metrics.compute_calibration_error(
        metrics.LabeledPredictions.from_scores(model.target, y, probabilities, probabilities)
    )


def evaluate_pretrained_models(data_directory, seeds):
    test_splits = {name: load_split_arrays(data_directory / name)["test"] for name in ("mnist", "fashion_mnist")}
    photos = kc.data.load(
        data_directory / "flowers", input_shape=[28, 28, 1], validation_share=0, test_share=0
    ).examples["train"]
    ood_sets = {
        "photos": photos.read(slice(None)),
        "noise": np.random.default_rng(0).integers(256, size=(1000, 28, 28, 1)),
        "blank images": np.arange(256).reshape(-1, 1, 1, 1) * np.ones((28, 28, 1)),
    }
    for name, (x, y) in test_splits.items():
        model = runs.load_task_model(TRAINING_DIRECTORY.parent / "saved_models" / name)
        probabilities = model.probabilities(x)
        yield name, 0, "accuracy", np.mean(probabilities.argmax(axis=1) == y)
        yield name, 0, "calibration error", compute_calibration_error(model, x, y, probabilities)
        yield (
            name,
            0,
            "calibration error of the lengths",
            compute_calibration_error(model, x, y, model.predict(x, 128, verbose=0)),
        )
        for set_name, images in {**{source: pair[0] for source, pair in test_splits.items()}, **ood_sets}.items():
            yield name, 0, f"{set_name} not known", np.mean(model.familiarity(images) < FAMILIARITY_THRESHOLD)


def evaluate_pneumonia_calibration(data_directory, seeds):
    """Cross-validate calibration over five folds of the validation split."""
    splits = load_split_arrays(data_directory / "pneumonia_mnist.npz")
    x, y = splits["validation"]
    for seed in seeds:
        model, probabilities = train_model("compact", *splits["train"], 10, 128, seed), np.zeros((len(y), 2), "float32")
        for calibration_indices, evaluation_indices in StratifiedKFold(5, shuffle=True, random_state=0).split(x, y):
            model.calibrate(x[calibration_indices], y[calibration_indices])
            probabilities[evaluation_indices] = model.probabilities(x[evaluation_indices])
        yield "compact", seed, "calibration error", compute_calibration_error(model, x, y, probabilities)


if __name__ == "__main__":
    experiments = {
        "jumbles": evaluate_scrambled_faces,
        "digits": evaluate_open_set_digits,
        "shipped": evaluate_pretrained_models,
        "pneumonia": evaluate_pneumonia_calibration,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=experiments, default=list(experiments))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--data", type=Path, default=Path("data"), help="directory that contains the datasets")
    options = parser.parse_args()
    for experiment_name in options.tasks:
        for model, seed, metric_name, value in experiments[experiment_name](options.data, options.seeds):
            row = {
                "task": experiment_name,
                "model": model,
                "figure": metric_name,
                "seed": seed,
                "value": round(float(value), 4),
            }
            write_results(TRAINING_DIRECTORY / "unknown.csv", [row], keys=("task", "model", "figure", "seed"))
