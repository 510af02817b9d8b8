"""The results of a search: a table, a plot, and a summary of the significant differences."""

import hashlib
import math
import time
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import scipy.stats
import tensorflow as tf

from keras_capsnet.export import inference, signatures
from keras_capsnet.plots.drawing import BLUE, SKY, Figure
from keras_capsnet.schema import map_inputs
from keras_capsnet.tasks.spec import Monitor
from keras_capsnet.train import runs

FAILURE_FILE = "failure.txt"
_MIN_LATENCY_CALLS, _MAX_LATENCY_CALLS, _LATENCY_SECONDS = 10, 200, 2.0

type Row = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """One hyperparameter configuration, trained once for each seed."""

    hyperparameters: dict[str, Any]
    epochs: int
    search_directory: Path
    seeds: range
    monitor: Monitor

    @property
    def directory(self) -> Path:
        settings = {**self.hyperparameters, "epochs": self.epochs}
        return self.search_directory / "trials" / _format_directory_name(settings)

    @property
    def run_directories(self) -> dict[int, Path]:
        return {seed: self.directory / f"seed={seed}" for seed in self.seeds}

    @property
    def is_finished(self) -> bool:
        return all(map(runs.read_final_metrics, self.run_directories.values()))

    def read_metric(self, name: str) -> np.ndarray:
        """Return the value of the metric `name` for each seed."""
        return np.array([runs.read_json(path / runs.METRICS_FILE)[name] for path in self.run_directories.values()])

    @property
    def values(self) -> np.ndarray:
        """The monitored validation metric of each seed."""
        return self.read_metric(self.monitor.validation_key)

    @property
    def score(self) -> float:
        """The mean of `values`, negated if lower is better."""
        return self.monitor.sign * float(self.values.mean())

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.hyperparameters.items())


def _format_directory_name(settings: dict[str, Any]) -> str:
    name = urllib.parse.quote(",".join(f"{name}={value}" for name, value in settings.items()), safe="=,+")
    return name if len(name) <= 200 else f"{name[:180]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def build_trial_table(trials: list[Trial]) -> list[Row]:
    return [{**trial.hyperparameters, "epochs": trial.epochs, **_summarize_trial(trial)} for trial in trials]


def _summarize_trial(trial: Trial) -> Row:
    if not trial.is_finished:
        path = trial.directory / FAILURE_FILE
        error = path.read_text(encoding="utf-8") if path.exists() else f"The worker wrote no result to {path.parent}."
        return {"status": "failed", "error": error}
    values, key = trial.values, trial.monitor.log_key
    return {
        "status": "completed",
        key: float(f"{values.mean():.5g}"),
        f"{key}_std": float(f"{values.std(ddof=1):.3g}") if len(values) > 1 else None,
        "seeds": len(values),
        "train_seconds": round(float(np.median(trial.read_metric("train_seconds"))), 1),
        "latency_ms": round(_measure_latency_ms(trial.run_directories[trial.seeds[0]]), 3),
    }


def _measure_latency_ms(run_directory: Path) -> float:
    """Return the median latency of the serving signature at batch size 1."""
    model = inference.build_inference_model(runs.load_model(run_directory))
    serve = signatures.build_signatures(model)["serving_default"]
    example = map_inputs(tf.constant, inference.create_raw_example(model))
    durations: list[float] = []
    while len(durations) < (_MAX_LATENCY_CALLS if sum(durations[1:]) < _LATENCY_SECONDS else _MIN_LATENCY_CALLS):
        start_time = time.perf_counter()
        next(iter(serve(example).values())).numpy()
        durations.append(time.perf_counter() - start_time)
    keras.backend.clear_session()
    return 1000 * float(np.median(durations))


def _select_fully_trained(trials: list[Trial]) -> list[Trial]:
    """Return the trials that Hyperband did not stop early."""
    max_epochs = max(trial.epochs for trial in trials)
    return [trial for trial in trials if trial.epochs == max_epochs or "epochs" in trial.hyperparameters]


def select_best_trial(trials: list[Trial]) -> Trial:
    """Return the trial with the best mean validation metric. Ties go to the fewest routing iterations."""
    return max(
        _select_fully_trained(trials),
        key=lambda trial: (float(f"{trial.score:.6g}"), -trial.hyperparameters["routing_iterations"]),
    )


def compute_critical_difference(trials: list[Trial], example_count: int) -> tuple[float, str]:
    """Return the smallest difference in the mean metric that is significant at the 5% level, and the method used."""
    values, monitor = np.array([trial.values for trial in trials]), trials[0].monitor
    trial_count, seed_count = values.shape
    if seed_count > 1:
        standard_error = math.sqrt(2 * values.var(axis=1, ddof=1).mean() / seed_count)
        # Tukey's range test corrects for the multiple comparisons in selecting the best of many trials.
        degrees_of_freedom = trial_count * (seed_count - 1)
        quantile = scipy.stats.studentized_range.ppf(0.95, max(trial_count, 2), degrees_of_freedom) / math.sqrt(2)
        method = f"Tukey's range test over {seed_count} seeds"
    else:
        standard_error = math.sqrt(2 * monitor.estimate_variance(values.mean()) / example_count)
        quantile = 1.96
        method = f"sampling error on {example_count:,} validation examples; increase --seeds to include seed variance"
    return max(quantile * standard_error, monitor.step / example_count), method


def format_summary(rows: list[Row], trials: list[Trial], example_count: int) -> str:
    """Return the text of `summary.txt`, from all table `rows`, the finished `trials` and the validation set size."""
    best, fully_trained = select_best_trial(trials), _select_fully_trained(trials)
    monitor = best.monitor
    threshold, method = compute_critical_difference(fully_trained, example_count)
    tied = [trial for trial in fully_trained if best.score - trial.score <= threshold]
    table = pd.DataFrame([row for row in rows if row["status"] == "completed"]).drop(columns="status")
    lines = [
        table.dropna(axis=1).to_string(index=False),
        "",
        *(
            f"Failed: {', '.join(f'{name}={row[name]}' for name in best.hyperparameters)}: {row['error']}"
            for row in rows
            if "error" in row
        ),
        f"Best: {best}, with a mean validation {monitor.title} of {best.values.mean():{monitor.value_format}}.",
        f"Differences under {threshold:{monitor.value_format}} are not significant ({method}).",
    ]
    if len(tied) > 1:
        others = "; ".join(str(trial) for trial in tied if trial is not best)
        lines.append(f"Not significantly worse than the best: {others}.")
        min_iterations = min(trial.hyperparameters["routing_iterations"] for trial in tied)
        if any(trial.hyperparameters["routing_iterations"] > min_iterations for trial in fully_trained):
            lines.append(f"More than routing_iterations={min_iterations} gave no significant improvement.")
    elif len(fully_trained) > 1:
        lines.append("The best configuration is significantly better than all others.")
    return "\n".join(lines) + "\n"


def plot_trials(rows: list[Row], trials: list[Trial]) -> Figure:
    """Plot the metric of each seed and their mean, the training time and the latency, with one row per trial."""
    rows = [row for row in rows if row["status"] == "completed"]
    varied = [name for name in {**trials[0].hyperparameters, "epochs": 0} if len({str(row[name]) for row in rows}) > 1]
    names = varied or ["routing_iterations"]
    figure = Figure(10, 1.4 + 0.3 * len(rows))
    metric_axes, time_axes, latency_axes = figure.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
    positions = range(len(rows))
    values = np.array([trial.values for trial in trials])
    seed_positions, means = np.repeat(positions, values.shape[1]), values.mean(axis=1)
    metric_axes.plot(values.ravel(), seed_positions, "o", color=SKY, markersize=4, label="one seed")
    metric_axes.plot(means, positions, "|", color="black", markersize=14, markeredgewidth=2, label="mean")
    metric_axes.set_yticks(positions, [", ".join(str(row[name]) for name in names) for row in rows])
    metric_axes.set(
        xlabel=f"Validation {trials[0].monitor.title}", ylabel="\n".join(names), ylim=(len(rows) - 0.5, -0.5)
    )
    metric_axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    for axes, name, label in (
        (time_axes, "train_seconds", "Training, s"),
        (latency_axes, "latency_ms", "Latency of one input, ms"),
    ):
        axes.barh(positions, [row[name] for row in rows], height=0.6, color=BLUE)
        axes.set_xlabel(label)
    return figure
