"""Train a default `CapsNet` on all of MNIST for one epoch, with `compile()` and `fit`. Writes one_epoch.csv."""

import argparse
import time

import keras
from recording import TRAINING_DIRECTORY, write_results

import keras_capsnet as kc

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="mnist")
    examples = kc.data.load(parser.parse_args().data, validation_share=0).examples
    train, test = ((examples[split].inputs, examples[split].labels) for split in ("train", "test"))
    rows = []
    for seed in range(3):
        keras.utils.set_random_seed(seed)
        start_time, model = time.perf_counter(), kc.CapsNet((28, 28, 1), 10)
        model.compile()
        model.fit(*train, epochs=1, batch_size=120, verbose=0)  # a partial last batch would cause retracing
        seconds, accuracy = time.perf_counter() - start_time, model.evaluate(*test, batch_size=128, verbose=0)[1]
        rows.append({"seed": seed, "test_accuracy": round(accuracy, 4), "seconds": round(seconds, 1)})
    write_results(TRAINING_DIRECTORY / "one_epoch.csv", rows)
