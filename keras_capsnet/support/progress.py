"""Progress reporting. It goes to standard error, so that standard output contains only results."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import rich.console
import rich.progress

console = rich.console.Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

# The last listener receives the completed fraction of a training run, and replaces that run's bars and epoch lines.
_listeners: list[Callable[[float], None]] = []
_LOG_INTERVAL_SECONDS = 30  # between progress lines, if standard error is not a terminal


def _create_display() -> rich.progress.Progress:
    return rich.progress.Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal or bool(_listeners)
    )


@contextlib.contextmanager
def show_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield the function that advances it by a number of steps."""
    with _create_display() as display:
        task_id = display.add_task(description, total=total)
        yield lambda step_count: display.advance(task_id, step_count)


@contextlib.contextmanager
def track_training_runs(costs: list[float]) -> Iterator[Callable[[str], None]]:
    """Show the remaining time of a sequence of training runs, instead of their epochs.

    Args:
        costs: The relative duration of each run.

    Yields:
        The function to call, with the run's name, at the start of each run.
    """
    with _create_display() as display:
        task_id, started_runs = display.add_task("", total=sum(costs)), list[str]()
        start_time = last_log_time = time.monotonic()

        def report_progress(fraction: float, force_log: bool = False) -> None:
            nonlocal last_log_time
            run_index, now = len(started_runs) - 1, time.monotonic()
            completed_cost = sum(costs[:run_index]) + fraction * costs[run_index]
            description = f"Training {run_index + 1} of {len(costs)}"
            display.update(task_id, completed=completed_cost, description=description)
            if force_log or (not console.is_terminal and now - last_log_time > _LOG_INTERVAL_SECONDS):
                line = f"{description}: {started_runs[-1]}"
                if completed_cost:
                    remaining_seconds = (now - start_time) * (sum(costs) / completed_cost - 1)
                    line += f"; about {_format_duration(remaining_seconds)} left"
                console.print(line)
                last_log_time = now

        def start_run(name: str) -> None:
            started_runs.append(name)
            report_progress(0, force_log=True)

        _listeners.append(report_progress)
        try:
            yield start_run
        finally:
            _listeners.pop()


def _format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


class ProgressCallback(keras.callbacks.Callback):
    """Advances a progress bar after each step of `fit`, and prints the metrics after each epoch."""

    def __init__(self, advance_bar: Callable[[int], None]) -> None:
        super().__init__()
        self._advance_bar = advance_bar

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._advance_bar(1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if _listeners:
            _listeners[-1]((epoch + 1) / self.params["epochs"])
            return
        metrics = "  ".join(f"{name} {value:.4f}" for name, value in logs.items())
        console.print(f"Epoch {epoch + 1}/{self.params['epochs']}  {metrics}")
