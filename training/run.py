"""Train recipes over several seeds through the CLI, and record the results in a CSV file next to each recipe."""

import argparse
import json
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path

from recording import write_results

METRIC_NAMES = ("validation_accuracy", "test_accuracy", "test_ranked_accuracy", "epochs", "train_seconds")


def run_experiment(
    recipe_path: Path, head: str, seed: int, data_directory: Path, output_directory: Path
) -> dict[str, object]:
    source = tomllib.loads(recipe_path.read_text())["data"]
    run_directory = output_directory / recipe_path.stem / f"{head},seed={seed}"
    # A source that is not in data_directory is a tensorflow-datasets name.
    source = data_directory / source if (data_directory / source).exists() else source
    command = [
        sys.executable,
        "-m",
        "keras_capsnet",
        "train",
        source,
        "--recipe",
        recipe_path,
        "--head",
        head,
        "--seed",
        seed,
        "--out",
        run_directory,
    ]
    start_time = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(list(map(str, command))).pid, 0)
    if status:
        raise SystemExit(f"{recipe_path} failed with seed {seed}.")
    metrics = json.loads((run_directory / "metrics.json").read_text())
    rounded_metrics = {name: round(metrics[name], 4) for name in METRIC_NAMES if metrics.get(name) is not None}
    cost = {"command_seconds": round(time.perf_counter() - start_time), "peak_gb": round(usage.ru_maxrss / 1e6, 2)}
    return {"head": head, "seed": seed, **rounded_metrics, **cost}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--heads", nargs="+", choices=("capsules", "cnn"), default=["capsules"])
    parser.add_argument("--data", type=Path, default=Path("data"), help="directory that contains the datasets")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    options = parser.parse_args()
    for recipe in options.recipes:
        for head in options.heads:
            for seed in options.seeds:
                row = run_experiment(recipe, head, seed, options.data, options.out)
                write_results(recipe.with_suffix(".csv"), [row], keys=("head", "seed"))
