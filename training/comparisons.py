"""Run `compare` with its defaults on small public datasets, and copy its tables to comparisons/."""

import argparse
import shutil
import time
from pathlib import Path

from recording import TRAINING_DIRECTORY, write_results

import keras_capsnet as kc
from keras_capsnet.recipe import Recipe
from keras_capsnet.train import train

DATASETS = {
    "breast_mnist.npz": {},
    "pneumonia_mnist.npz": {},
    "parkinsons.csv": {"label_column": "status", "group": r"S\d+"},
    "flowers.tar.gz": {"backbone": "hf://timm/resnet18.a1_in1k", "calibrate": False},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", choices=DATASETS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="directory that contains the datasets")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument(
        "--train", action="store_true", help="also record the test accuracy of `train`, for three seeds"
    )
    options = parser.parse_args()
    (results_directory := TRAINING_DIRECTORY / "comparisons").mkdir(exist_ok=True)
    for file_name in options.datasets:
        name, source, start_time = file_name.split(".")[0], str(options.data / file_name), time.perf_counter()
        print(result := kc.compare(source, out=options.out / name, **DATASETS[file_name]))
        shutil.copyfile(result.output_directory / "table.md", results_directory / f"{name}.md")
        rows = result.by_fold.round(4).assign(compare_seconds=round(time.perf_counter() - start_time))
        write_results(results_directory / f"{name}.csv", rows.to_dict("records"))
        for seed in range(3 * options.train):
            metrics = train(Recipe(source, seed=seed, **DATASETS[file_name]), options.out / f"{name},seed={seed}")
            row = {"seed": seed, "test_accuracy": round(metrics["test_accuracy"], 4)}
            write_results(results_directory / f"{name}_train.csv", [row], keys=("seed",))
