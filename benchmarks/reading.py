"""Load time of spectra tables against pandas.read_csv, and poll time of a large directory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import create_parser, measure_time, print_table
from calibd.io.readers import read_spectra
from calibd.io.watcher import DirectoryWatcher

ROUNDS = 5


def write_table(
    path: Path, row_count: int, channel_count: int, number_format: str, decimal_comma: bool = False
) -> Path:
    """Write a CSV of ids, a lab value and absorbances, each number in `number_format`."""
    rng = np.random.default_rng(0)
    line = ",".join([number_format] * (channel_count + 1))
    header = ",".join(["id", "protein", *(str(1000 + index) for index in range(channel_count))])
    # A hundred distinct rows: formatting ten million numbers would take most of the run.
    numbers = [line % tuple(rng.random(channel_count + 1).tolist()) for _ in range(100)]
    text = "\n".join([header, *(f"s{row},{numbers[row % 100]}" for row in range(row_count)), ""])
    path.write_text(text.replace(",", ";").replace(".", ",") if decimal_comma else text)
    return path


def generate_cases(
    data: Path, scratch: Path, row_count: int
) -> Iterator[tuple[str, Path, dict[str, str]]]:
    file, size_label = scratch / "table.csv", f"{row_count:,} × 2,000"
    yield f"{size_label}, 6 decimals", write_table(file, row_count, 2000, "%.6f"), {}
    yield f"{size_label}, 17 digits", write_table(file, row_count, 2000, "%r"), {}
    european = {"sep": ";", "decimal": ","}
    yield (
        f"{size_label}, decimal commas",
        write_table(file, row_count, 2000, "%.6f", decimal_comma=True),
        european,
    )
    yield "tablet, 655 × 650", data / "tablet" / "instrument1.csv", {}
    yield "corn, 80 × 700", data / "corn" / "m5.csv", {}
    yield "sugarcane, 60 × 228, padded", data / "sugarcane" / "Nirscan_nano.CSV", {"sep": ";"}
    yield "one row of 700", write_table(file, 1, 700, "%.6f"), {}
    file.write_text(
        "nm,absorbance\n" + "".join(f"{1100 + index},0.{index:06}\n" for index in range(700))
    )
    yield "one spectrum in two columns of 700", file, {}


def time_interleaved(*runners: Callable[[], object]) -> list[float]:
    """Return the median time of each runner. Runs are interleaved, so load affects all equally."""
    rounds = [[measure_time(run, budget_s=0.1) for run in runners] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure_loading(name: str, path: Path, options: dict[str, str]) -> list[object]:
    spectra, frame = read_spectra(path), pd.read_csv(path, **options)
    expected = frame.iloc[:, -1].to_numpy()
    actual = spectra.values[:, -1] if len(frame) == len(spectra) else spectra.values[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-11)
    return _format_result(
        name, *time_interleaved(lambda: read_spectra(path), lambda: pd.read_csv(path, **options))
    )


def measure_cold_start(path: Path) -> list[object]:
    def make_runner(load: str) -> Callable[[], object]:
        command = [sys.executable, "-c", f"import sys; {load}(sys.argv[1])", str(path)]
        return lambda: subprocess.run(command, check=True)

    run_calibd = make_runner("from calibd.io.readers import read_spectra; read_spectra")
    return _format_result(
        "corn, in a new process",
        *time_interleaved(run_calibd, make_runner("import pandas; pandas.read_csv")),
    )


def measure_polling(scratch: Path, file_count: int) -> list[list[object]]:
    """Time the first and an idle poll of a directory of `file_count` files already sent."""
    directory = scratch / "watched"
    directory.mkdir()
    for number in range(file_count):
        (directory / f"{number}.csv").touch()
        os.utime(directory / f"{number}.csv", (number, number))
    spectra = read_spectra(write_table(scratch / "one.csv", 1, 100, "%.6f"))
    watcher = DirectoryWatcher(directory, scratch / "sent.db", read=lambda _: spectra, settle_s=0)
    with watcher:
        for arrival in watcher.poll():
            watcher.mark_sent(arrival)
    with DirectoryWatcher(directory, scratch / "sent.db") as watcher:
        start = time.perf_counter()
        resent_count = len(list(watcher.poll()))
        first_poll_s = time.perf_counter() - start
        idle_poll_s = measure_time(lambda: list(watcher.poll()))
    return [[f"{file_count:,}", resent_count, first_poll_s * 1e3, idle_poll_s * 1e3]]


def _format_result(name: str, calibd_s: float, pandas_s: float) -> list[object]:
    return [name, calibd_s * 1e3, pandas_s * 1e3, pandas_s / calibd_s, "≥ 1; aim 2"]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=5000, help="the row count of the large tables")
    parser.add_argument("--files", type=int, default=10_000, help="in the watched directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            measure_loading(*case) for case in generate_cases(args.data, Path(scratch), args.rows)
        ]
        rows.append(measure_cold_start(args.data / "corn" / "m5.csv"))
        print_table("Loading a CSV", ["table", "calibd, ms", "pandas, ms", "ratio", "target"], rows)
        header = ["files sent before", "offered again", "first poll, ms", "idle poll, ms"]
        print_table("Watching a directory", header, measure_polling(Path(scratch), args.files))


if __name__ == "__main__":
    main()
