"""Time the training step of `paper` on the GPU code paths against the baseline, on each installed backend.

If the GPU machine lacks TensorFlow, use --write on a machine that has it, and then --read on the GPU machine.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from run import print_table
from timing import measure_candidates

DEVICE_QUERIES = {
    "tensorflow": "import tensorflow as tf; print(tf.config.get_visible_devices()[-1].device_type)",
    "jax": "import jax; print(jax.devices()[0].device_kind)",
    "torch": "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else 'cpu')",
}
MODEL_NAMES = ("baseline", "paper")


def measure_row(name, backend, *candidates):
    os.environ["KERAS_BACKEND"] = backend  # inherited by the worker processes
    device = subprocess.run(
        [sys.executable, "-c", DEVICE_QUERIES[backend]], capture_output=True, text=True, check=True
    ).stdout
    baseline_ms, package_ms = (measurement.get_milliseconds("train") for measurement in measure_candidates(*candidates))
    return name, device.strip(), f"{package_ms:,.2f} / {baseline_ms:,.2f}", f"{baseline_ms / package_ms:.2f}×"


def benchmark_backends(backends, batch_size, stablehlo_directory, step_count):
    yield "Step", "Device", "Train, ms", "Ratio"
    if stablehlo_directory:
        steps = (("create_stablehlo_step", stablehlo_directory / f"{model_name}.json") for model_name in MODEL_NAMES)
        yield measure_row("TensorFlow's StableHLO under JAX, without Keras overhead", "jax", *steps)
    for backend in backends:
        if backend == "tensorflow":
            for name, jit_compile in (
                ("TensorFlow, the baseline without XLA", False),
                ("TensorFlow, the baseline under XLA", True),
            ):
                yield measure_row(
                    name,
                    backend,
                    ("create_gpu_step", "baseline", batch_size, jit_compile),
                    ("create_gpu_step", "paper", batch_size, True),
                )
        else:
            yield measure_row(
                f"{backend}, plain.py",
                backend,
                *(("create_gpu_step", model_name, batch_size) for model_name in MODEL_NAMES),
            )
        for steps_per_execution in (1, 32):
            epochs = (
                ("create_gpu_epoch", model_name, batch_size, step_count, steps_per_execution)
                for model_name in MODEL_NAMES
            )
            yield measure_row(
                f"{backend}, `fit` of {step_count} steps, {steps_per_execution} per execution", backend, *epochs
            )


def export_train_steps(directory, batch_size):
    import candidates
    import stablehlo

    directory.mkdir(parents=True, exist_ok=True)
    for model_name in MODEL_NAMES:
        stablehlo.export_train_step(
            *candidates.build_gpu_trainer(model_name, batch_size), directory / f"{model_name}.json"
        )


if __name__ == "__main__":
    installed_backends = [backend for backend in DEVICE_QUERIES if importlib.util.find_spec(backend)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--steps", type=int, default=128, help="the number of steps in a timed epoch")
    parser.add_argument("--backends", nargs="*", choices=installed_backends, default=installed_backends)
    parser.add_argument("--write", type=Path, metavar="DIRECTORY", help="only write TensorFlow's steps as StableHLO")
    parser.add_argument("--read", type=Path, metavar="DIRECTORY", help="also time the steps written there, under JAX")
    options = parser.parse_args()
    if options.write:
        export_train_steps(options.write, options.batch)
    else:
        print_table(benchmark_backends(options.backends, options.batch, options.read, options.steps))
