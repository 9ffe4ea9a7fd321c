"""The argument parser, timer and table output that the benchmarks share."""

import argparse
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser that takes the data directory."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory of public spectra (docs/data.md)")
    return parser


def measure_time(function: Callable[[], object], budget_s: float = 0.5) -> float:
    """Return the median seconds per call of `function`, repeating it for `budget_s`."""
    times: list[float] = []
    deadline = time.perf_counter() + budget_s
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_peak_bytes(function: Callable[[], object]) -> int:
    """Return the peak allocation of `function`; NumPy reports its arrays to tracemalloc."""
    tracemalloc.start()
    function()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


def format_target(ratio: float, target: int | None) -> str:
    """Return whether the speed `ratio` meets `target`; "" if there is no target."""
    return f"{target}x: {'met' if ratio >= target else 'short'}" if target else ""


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, with floats to three significant digits."""
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(_format_cell(cell) for cell in row) + " |", flush=True)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.3g}".rstrip(".")
    return str(value)
