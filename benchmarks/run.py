"""Print time and peak memory relative to the baseline, as Markdown tables. Run it on an otherwise idle machine."""

import argparse
import os
import random
from collections.abc import Iterator

from timing import Measurement, measure_candidates

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Disable preallocation, with which the first candidate's process would reserve most of the GPU memory.
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
MNIST_SHAPE = (28, 28, 1)
COMPARISON_COLUMNS = ("Train, ms", "Ratio", "Predict, ms", "Ratio", "Peak, MB")


def format_comparison(baseline: Measurement, measurement: Measurement) -> list[str]:
    cells = []
    for operation in ("train", "predict"):
        package_ms, baseline_ms = measurement.get_milliseconds(operation), baseline.get_milliseconds(operation)
        cells += [f"{package_ms:,.1f} / {baseline_ms:,.1f}", f"{baseline_ms / package_ms:.2f}×"]
    return [*cells, f"{measurement.peak_megabytes:,.0f} / {baseline.peak_megabytes:,.0f}"]


def benchmark_steps(cases: list[tuple]) -> Iterator[tuple]:
    yield "Input", "Classes", "Iterations", "Batch", *COMPARISON_COLUMNS
    for shape, *settings in cases:
        candidates = [("create_step", name, shape, *settings) for name in ("baseline", "paper")]
        yield "×".join(map(str, shape)), *settings, *format_comparison(*measure_candidates(*candidates))


def benchmark_batch_sizes() -> Iterator[tuple]:
    yield from benchmark_steps([(MNIST_SHAPE, 10, 3, batch_size) for batch_size in (1, 8, 32, 128, 512)])


def benchmark_input_shapes() -> Iterator[tuple]:
    fixed_cases = [
        ((20, 20, 1), 2, 3, 32),
        ((32, 32, 3), 10, 1, 16),
        ((24, 40, 3), 26, 5, 16),
        (MNIST_SHAPE, 200, 3, 16),
        ((96, 96, 3), 2, 3, 16),
    ]
    random_cases = [
        (
            (random.randint(20, 48), random.randint(20, 48), random.choice((1, 3))),
            random.randint(2, 30),
            random.randint(1, 5),
            batch_size,
        )
        for batch_size in (16, 32)
    ]
    yield from benchmark_steps(fixed_cases + random_cases)


def benchmark_epochs() -> Iterator[tuple]:
    yield "512 inputs in batches of 128", *COMPARISON_COLUMNS
    baseline, *measurements = measure_candidates(
        *(("create_epoch", name, 128, 4) for name in ("baseline", "paper", "compact"))
    )
    for name, measurement in zip(("paper", "compact"), measurements, strict=True):
        yield f"`{name}`", *format_comparison(baseline, measurement)


def benchmark_layers() -> Iterator[tuple]:
    yield "Layer", "Batch", *COMPARISON_COLUMNS
    cases = {
        "`PrimaryCapsules` of `paper`": ("primary", (20, 20, 256), 128),
        **{
            f"`RoutedCapsules`, {name}, 1,152 children": ("routed", (1152, 8), 128, (10, 16, 3, name))
            for name in ("dynamic", "attention", "em")
        },
        "`ConvCapsules`, 3×3 on 14×14, 8 types of 8": ("conv", (14, 14, 8, 8), 32),
    }
    for name, case in cases.items():
        candidates = [("create_layer_step", use_package, *case) for use_package in (False, True)]
        yield name, case[2], *format_comparison(*measure_candidates(*candidates))


def benchmark_scaling() -> Iterator[tuple]:
    yield "Children", "Parents", "Batch", "Train, ms", "Peak, MB"
    sizes = [(1152, 10, 32), (11520, 10, 32), (1152, 100, 32), (1152, 10, 320)]
    cases = [
        ("create_layer_step", True, "routed", (children, 8), batch_size, (parents, 16))
        for children, parents, batch_size in sizes
    ]
    for size, measurement in zip(sizes, measure_candidates(*cases), strict=True):
        yield *size, f"{measurement.get_milliseconds('train'):,.0f}", f"{measurement.peak_megabytes:,.0f}"


def benchmark_serving() -> Iterator[tuple]:
    yield "SavedModel", "Batch 1, median ms", "99th percentile", "Batch 32, inputs/s", "Batch 128, inputs/s"
    names = ("baseline", "paper", "compact")
    results = measure_candidates(*(("create_serving_requests", name, (1, 32, 128)) for name in names))
    for name, measurement in zip(names, results, strict=True):
        latencies = {batch_size: measurement.get_milliseconds(batch_size) for batch_size in measurement.seconds}
        speedups = {
            batch_size: "" if name == "baseline" else f" ({results[0].get_milliseconds(batch_size) / latency:.2f}×)"
            for batch_size, latency in latencies.items()
        }
        throughputs = [
            f"{1000 * int(batch_size) / latencies[batch_size]:,.0f}{speedups[batch_size]}"
            for batch_size in ("32", "128")
        ]
        yield name, f"{latencies['1']:.2f}{speedups['1']}", f"{measurement.get_milliseconds('1', 99):.2f}", *throughputs


def benchmark_optional_outputs() -> Iterator[tuple]:
    yield "SavedModel", *(f"Batch {batch_size}, ms" for batch_size in (1, 32, 128))
    cases = {"`compact`": ("compact", False), "`compact`, calibrated": ("compact", True), "`pose`": ("pose", False)}
    results = measure_candidates(
        *(("create_serving_requests", preset, (1, 32, 128), calibrated) for preset, calibrated in cases.values())
    )
    for name, measurement in zip(cases, results, strict=True):
        cells = []
        for batch_size in measurement.seconds:
            latency = measurement.get_milliseconds(batch_size)
            cells.append(f"{latency:.2f} ({latency / results[0].get_milliseconds(batch_size):.2f}×)")
        yield name, *cells


def benchmark_commands() -> Iterator[tuple]:
    yield "From start to one label", "Seconds"
    names = ("baseline", "paper", "compact")
    results = measure_candidates(*(("create_predict_command", name) for name in names))
    for name, measurement in zip(names, results, strict=True):
        yield name, f"{measurement.get_milliseconds('predict') / 1000:.1f}"


def benchmark_directory_loading() -> Iterator[tuple]:
    yield "JPEG files of 128×128", "`data.load`, s", "Peak, MB"
    file_counts = (3_000, 30_000)
    results = measure_candidates(*(("create_directory_load", file_count, 128) for file_count in file_counts))
    for file_count, measurement in zip(file_counts, results, strict=True):
        yield (
            f"{file_count:,}",
            f"{measurement.get_milliseconds('load') / 1000:.1f}",
            f"{measurement.peak_megabytes:,.0f}",
        )


def print_table(rows: Iterator[tuple]) -> None:
    for index, row in enumerate(rows):
        print(f"| {' | '.join(map(str, row))} |" + f"\n|{'---|' * len(row)}" * (index == 0), flush=True)


# The keys are the choices of --only.
PORTABLE_TABLES = {
    "batches": benchmark_batch_sizes,
    "shapes": benchmark_input_shapes,
    "loops": benchmark_epochs,
    "layers": benchmark_layers,
    "growth": benchmark_scaling,
}
TENSORFLOW_TABLES = {
    "serving": benchmark_serving,
    "readouts": benchmark_optional_outputs,
    "commands": benchmark_commands,
    "folders": benchmark_directory_loading,
}

if __name__ == "__main__":
    is_tensorflow = os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow"
    tables = PORTABLE_TABLES | (TENSORFLOW_TABLES if is_tensorflow else {})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    for name in parser.parse_args().only:
        print(f"\n### {name}\n")
        print_table(tables[name]())
