"""Write experiment results to CSV, with the hardware and library versions."""

import csv
import os
import platform
import re
from importlib import metadata
from pathlib import Path

TRAINING_DIRECTORY = Path(__file__).parent


def _describe_machine() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    cpu_names = re.findall(r"model name\s*: (.*)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else []
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("tensorflow", "keras"))
    return f"{len(os.sched_getaffinity(0))} × {cpu_names[0] if cpu_names else platform.processor()}, {versions}"


def write_results(path: Path, rows: list[dict[str, object]], keys: tuple[str, ...] = ()) -> None:
    """Write `rows` to `path`. With `keys`, update the file: replace only rows with equal values in those columns."""
    rows = [{**row, "machine": _describe_machine()} for row in rows]
    if keys and path.exists():
        all_rows = [*csv.DictReader(path.read_text(encoding="utf-8").splitlines()), *rows]
        rows = [row for _, row in sorted({tuple(str(row[key]) for key in keys): row for row in all_rows}.items())]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
