"""Time and peak memory of `data.load` and of the `predict` command, at one size and at ten times that size.

With `--reference DIR`, another checkout of the project runs in alternation with this one.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

ROOT = Path(__file__).parent.parent
# Each measurement is a new process. The imports precede the clock, and its memory is counted from their end.
MEASUREMENT = """
import contextlib, json, os, resource, sys, time
import keras_capsnet as kc, keras_capsnet.data, keras_capsnet.cli.predict
from keras_capsnet import cli
operation, source, model = sys.argv[1:]
start_kb, start_seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
if operation == "load":
    kc.data.load(source)
else:
    with open(os.devnull, "w") as output, contextlib.redirect_stdout(output):
        assert cli.main(["predict", model, source]) == 0
peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([time.process_time() - start_seconds, (peak_kb - start_kb) / 1e3]))
"""
CREATE_MODEL = """
import sys, keras_capsnet as kc
data = kc.data.load(sys.argv[1])
kc.CapsNet(data.reads, data.target).save(sys.argv[2])
"""


def write_table(path: Path, row_count: int) -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 20)).round(4), columns=list("abcdefghijklmnopqrst"))
    table.assign(label=rng.choice(["yes", "no"], row_count)).to_csv(path, index=False)


def write_arrays(path: Path, image_count: int) -> None:
    rng = np.random.default_rng(0)
    np.savez(path, x=rng.integers(256, size=(image_count, 28, 28), dtype="uint8"), y=rng.integers(10, size=image_count))


def write_images(path: Path, image_count: int) -> None:
    rng = np.random.default_rng(0)
    for index in range(image_count):
        (directory := path / str(index % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype="uint8")).save(directory / f"{index}{path.suffix}")


SOURCES = {
    "table.csv": (write_table, 50_000),
    "arrays.npz": (write_arrays, 20_000),
    "images.jpg": (write_images, 1_000),
    "images.tif": (write_images, 1_000),
}
CASES = [*(("load", name) for name in SOURCES), ("predict", "table.csv")]


def run_script(checkout: Path, script: str, *arguments: object) -> str:
    environment = os.environ | {"PYTHONPATH": str(checkout), "TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [sys.executable, "-P", "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, metavar="DIR")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = [ROOT, *filter(None, [options.reference])]
    print("| Operation | Examples |" + " CPU seconds | Added MB |" * len(checkouts))
    with tempfile.TemporaryDirectory() as directory:
        for operation, name in CASES:
            write_source, base_count = SOURCES[name]
            for count in (base_count, 10 * base_count):
                source, model = Path(directory, f"{count}_{name}"), Path(directory, f"{name}.keras")
                if not source.exists():
                    write_source(source, count)
                if operation == "predict" and not model.exists():
                    run_script(checkouts[-1], CREATE_MODEL, source, model)
                rounds = [
                    [json.loads(run_script(each, MEASUREMENT, operation, source, model)) for each in checkouts]
                    for _ in range(options.rounds)
                ]
                cells = [
                    f"{statistics.median(seconds):.2f} | {statistics.median(megabytes):.0f}"
                    for seconds, megabytes in (zip(*results, strict=True) for results in zip(*rounds, strict=True))
                ]
                print(f"| {operation} {name} | {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
