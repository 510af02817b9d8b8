"""Compare ways of mixing examples on small image datasets, without using any test split. Writes small_data.csv.

Each trial trains on 300 of a source's training examples, and is scored on up to 3,000 of its other training and
validation examples. Trials 0 and 1 train on disjoint examples. To save time, the stem has half the filters of
`compact`'s, and one compiled model serves all trials. The batches are made in NumPy, because some candidates are not
settings of `Augmentation`.
"""

import argparse
import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import sklearn.metrics
import tensorflow as tf
from recording import TRAINING_DIRECTORY, write_results

import keras_capsnet as kc
from keras_capsnet.recipe import Recipe

TRAIN_COUNT, MAX_EVALUATION_COUNT, MAX_EXAMPLE_COUNT = 300, 3000, 8000
EPOCHS, BATCH_SIZE, EVALUATION_BATCH_SIZE = 100, 32, 250
STEPS_PER_EPOCH = math.ceil(TRAIN_COUNT / BATCH_SIZE)

type Batch = tuple[np.ndarray, np.ndarray]


class Candidate(NamedTuple):
    """The mixing settings of `Augmentation`, and whether an example's partner is sampled from its own class."""

    pasting: float = 0.0
    mixup: float = 0.0
    mixing_epoch_fraction: float = 1.0
    is_within_class: bool = False


CANDIDATES = {
    "none": Candidate(),
    "cutmix": Candidate(pasting=0.5),
    "cutmix, half of the epochs": Candidate(pasting=0.5, mixing_epoch_fraction=0.5),
    "cutmix, within a class": Candidate(pasting=0.5, is_within_class=True),
    "mixup": Candidate(mixup=1),
    "mixup, 3/4 of the epochs": Candidate(mixup=1, mixing_epoch_fraction=0.75),
    "both, 3/4 of the epochs": Candidate(pasting=0.5, mixup=0.5, mixing_epoch_fraction=0.75),
}


def load_non_test_examples(source: Path) -> Batch:
    """Return the shuffled training and validation examples of `source`, whose images must be square."""
    examples = kc.data.load(source).examples
    splits = [examples["train"], examples["validation"]]
    x, y = np.concatenate([split.read(slice(None)) for split in splits]), np.hstack([split.labels for split in splits])
    indices = np.random.default_rng(0).permutation(len(x))[:MAX_EXAMPLE_COUNT]
    return x[indices], y[indices]


def compute_partner_weights(uniforms: np.ndarray, size: int, candidate: Candidate) -> np.ndarray:
    """Return the partner's weight at each pixel, of shape (batch, size, size, 1), distributed as in `Augmentation`."""
    selector, corners, sides = uniforms[:, 0], uniforms[:, 1:3, None], 0.25 + 0.5 * uniforms[:, 3:5, None]
    offsets = (np.arange(size) + 0.5) / size - corners * (1 - sides)
    is_inside, is_pasted = (offsets >= 0) & (offsets < sides), selector < candidate.pasting
    boxes = is_inside[:, 0, :, None] & is_inside[:, 1, None, :] & is_pasted[:, None, None]
    blend_weights = (~is_pasted & (selector < candidate.pasting + candidate.mixup)) * uniforms[:, 1] / 2
    return (boxes + blend_weights[:, None, None])[..., None].astype("float32")


def generate_batches(x: np.ndarray, one_hot: np.ndarray, candidate: Candidate, seed: int) -> Iterator[Batch]:
    """Yield the mixed and shifted batches of a trial. For one `seed`, all candidates get the same random samples."""
    rng, size, y = np.random.default_rng(seed), x.shape[1], one_hot.argmax(axis=1)
    max_shift, class_indices = round(kc.data.Augmentation.shift * size), list(map(np.flatnonzero, one_hot.T))
    for epoch in range(EPOCHS):
        mixing = candidate if epoch < candidate.mixing_epoch_fraction * EPOCHS else Candidate()
        for indices in np.resize(rng.permutation(len(x)), (STEPS_PER_EPOCH, BATCH_SIZE)):
            uniforms, partners = rng.random((BATCH_SIZE, 12)), np.roll(indices, 1)
            if mixing.is_within_class:
                pools = [class_indices[label] for label in y[indices]]
                partners = [pool[int(uniform * len(pool))] for pool, uniform in zip(pools, uniforms[:, 8], strict=True)]
            weights = compute_partner_weights(uniforms, size, mixing)
            images = x[indices] + weights * (x[partners] - x[indices])
            labels = one_hot[indices] + weights.mean(axis=(1, 2)) * (one_hot[partners] - one_hot[indices])
            shifts = (uniforms.T[6:8, :, None] * (2 * max_shift + 1)).astype(int) - max_shift
            rows, columns = np.clip(np.arange(size) + shifts, 0, size - 1)
            yield images[np.arange(BATCH_SIZE)[:, None, None], rows[:, :, None], columns[:, None, :]], labels


class TrialRunner:
    """Trains and evaluates one compiled model repeatedly, resetting its weights and optimizer for each trial."""

    def __init__(self, x: np.ndarray, y: np.ndarray, head: str) -> None:
        self.x, self.y, self.one_hot = x, y, np.eye(y.max() + 1, dtype="float32")[y]
        with tempfile.TemporaryDirectory() as directory:
            np.savez(source := f"{directory}/data.npz", x_train=x[:TRAIN_COUNT], y_train=y[:TRAIN_COUNT])
            recipe = Recipe(source, head=head, validation_share=0, test_share=0)
            self.data = recipe.load_data()
        recipe = recipe.resolve_defaults(self.data)
        stem = [(filters // 2, *sizes) for filters, *sizes in recipe.architecture["stem"]]
        self.recipe = recipe.merge_settings({"architecture": {"stem": stem}})
        self.model = self.recipe.build_model(self.data)
        self.model.optimizer.build(self.model.trainable_variables)
        self.initial_optimizer_state = [variable.numpy() for variable in self.model.optimizer.variables]
        self.train_step = tf.function(self.model.train_step, jit_compile=True, autograph=False)

    def run_trial(self, candidate: Candidate, trial: int) -> dict[str, float]:
        order = np.roll(np.arange(len(self.x)), trial * TRAIN_COUNT)
        train_indices, evaluation_indices = order[:TRAIN_COUNT], order[TRAIN_COUNT:][:MAX_EVALUATION_COUNT]
        keras.utils.set_random_seed(trial)
        self.model.set_weights(self.recipe.build_model(self.data).get_weights())
        self.model.preprocessor.adapt(self.x[train_indices])
        self.model.optimizer.set_weights(self.initial_optimizer_state)
        self.model.optimizer.plan_cycle(EPOCHS * STEPS_PER_EPOCH)
        for batch in generate_batches(self.x[train_indices], self.one_hot[train_indices], candidate, trial):
            self.train_step(batch)
        scores = self.model.predict(self.x[evaluation_indices], batch_size=EVALUATION_BATCH_SIZE, verbose=0)
        labels, predicted = self.y[evaluation_indices], scores.argmax(axis=1)
        normalized_scores = scores / scores.sum(axis=1, keepdims=True)
        return {
            "accuracy": round(np.mean(predicted == labels), 4),
            "balanced_accuracy": round(sklearn.metrics.balanced_accuracy_score(labels, predicted), 4),
            "auc": round(sklearn.metrics.roc_auc_score(self.one_hot[evaluation_indices], normalized_scores), 4),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--heads", nargs="+", choices=("capsules", "cnn"), default=["capsules", "cnn"])
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--trials", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    for source, head in itertools.product(options.sources, options.heads):
        runner = TrialRunner(*load_non_test_examples(source), head)
        for candidate, trial in itertools.product(options.candidates, options.trials):
            row = {"data": source.name.split(".")[0], "head": head, "candidate": candidate, "trial": trial}
            metrics = runner.run_trial(CANDIDATES[candidate], trial)
            write_results(TRAINING_DIRECTORY / "small_data.csv", [row | metrics], keys=tuple(row))
