"""Compare Muon with Adam at the same learning rate, on the validation split. Writes compare_optimizers.csv."""

import argparse
import itertools
import tempfile

from recording import TRAINING_DIRECTORY, write_results

from keras_capsnet.recipe import Recipe
from keras_capsnet.train import train

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="mnist_sample")
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    base_recipe = Recipe(options.data, epochs=options.epochs, batch_size=32)
    data, rows = base_recipe.load_data(), []
    for preset, optimizer, seed in itertools.product(("compact", "efficient", "deep"), ("muon", "adam"), range(3)):
        settings = {"preset": preset, "optimizer": optimizer, "seed": seed}
        with tempfile.TemporaryDirectory() as run_directory:
            metrics = train(base_recipe.merge_settings(settings), run_directory, data, test=False)
        rows.append({**settings, "validation_accuracy": round(metrics["validation_accuracy"], 4)})
    write_results(TRAINING_DIRECTORY / "compare_optimizers.csv", rows)
