"""Interleaved timing of candidates. Each runs in a separate process, so that its peak memory is measured separately."""

import contextlib
import importlib
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

_MIN_ROUNDS, _MAX_ROUNDS = 3, 9
_MIN_SECONDS_PER_ROUND = 0.15  # for each candidate
_TIME_BUDGET_SECONDS = 8  # for each operation; after it, only the first _MIN_ROUNDS rounds start
_worker_state: dict[str, Any] = {}


class Measurement(NamedTuple):
    seconds: dict[str, np.ndarray]  # the duration of every timed call, by operation name
    peak_megabytes: float  # the peak resident memory, minus that after importing the libraries

    def get_milliseconds(self, operation: str, percentile: float = 50) -> float:
        return 1000 * float(np.percentile(self.seconds[operation], percentile))


def _get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def _initialize_worker(factory_name: str, arguments: tuple[Any, ...]) -> list[str]:
    """Build the candidate, call each of its operations once as a warm-up, and return their names."""
    candidates = importlib.import_module("candidates")
    _worker_state["import_megabytes"] = _get_peak_megabytes()
    _worker_state["operations"] = getattr(candidates, factory_name)(*arguments)
    for operation in _worker_state["operations"].values():
        operation()
    return list(_worker_state["operations"])


def _time_round(operation: str) -> list[float]:
    seconds: list[float] = []
    while sum(seconds) < _MIN_SECONDS_PER_ROUND:
        start_time = time.perf_counter()
        _worker_state["operations"][operation]()
        seconds.append(time.perf_counter() - start_time)
    return seconds


def _get_memory_increase() -> float:
    return _get_peak_megabytes() - _worker_state["import_megabytes"]


def measure_candidates(*candidates: tuple[Any, ...]) -> list[Measurement]:
    """Time the candidates round-robin. Each is the name of a factory in candidates.py, followed by its arguments."""
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in candidates]
        futures = [
            pool.submit(_initialize_worker, factory_name, arguments)
            for pool, (factory_name, *arguments) in zip(pools, candidates, strict=True)
        ]
        operations, *_ = [future.result() for future in futures]
        seconds = [{operation: [] for operation in operations} for _ in pools]
        for operation in operations:
            start_time = time.perf_counter()
            for round_index in range(_MAX_ROUNDS):
                if round_index < _MIN_ROUNDS or time.perf_counter() - start_time < _TIME_BUDGET_SECONDS:
                    for pool, durations in zip(pools, seconds, strict=True):
                        durations[operation] += pool.submit(_time_round, operation).result()
        return [
            Measurement(
                {operation: np.array(values) for operation, values in durations.items()},
                pool.submit(_get_memory_increase).result(),
            )
            for pool, durations in zip(pools, seconds, strict=True)
        ]
