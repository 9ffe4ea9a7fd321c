"""The monitor's cost: time per scan and per snapshot, and memory per instrument."""

import gc
import time
import tracemalloc
from itertools import batched

from benchmarks.drift_cases import Case, SimulatedLine, build_cases
from benchmarks.harness import create_parser, measure_time, print_table
from calibd.messages.inbound import Scan
from calibd.monitor.monitor import Monitor
from calibd.sim import faults

SCAN_COUNT = 4000
REPEAT_COUNT = 8


def draw_scans(line: SimulatedLine) -> list[Scan]:
    """Draw the line's next `SCAN_COUNT` scans without scoring them."""
    spectra = line.instrument.scan(line.process.draw_samples(SCAN_COUNT).spectra)
    return [
        Scan(seq=seq, received=seq, time=seq, values=values, counter=seq)
        for seq, values in enumerate(spectra, line.seq + 1)
    ]


def measure_scan_time_us(case: Case, state: str, batch_size: int) -> float:
    """Return the CPU time per scan, scoring included, as the minimum of `REPEAT_COUNT` runs."""
    line = SimulatedLine(case, "lots", initial_scans=2000)
    if state != "in control":
        line.instrument.faults.append(faults.shift_axis(0.5))
        line.auto_refit = state == "corrected"
        line.run_process(400)
    times_us = []
    for scans in batched(draw_scans(line), SCAN_COUNT // REPEAT_COUNT, strict=True):
        start = time.process_time()
        for offset in range(0, len(scans), batch_size):
            line.monitor.score_scans(scans[offset : offset + batch_size])
        times_us.append((time.process_time() - start) / len(scans) * 1e6)
    return min(times_us)


def measure_state(case: Case, scan_count: int) -> tuple[float, float, float]:
    """Return the snapshot's kB and µs, and the monitor's kB without models and archived scans."""
    line = SimulatedLine(case, "lots", initial_scans=0)
    for _ in range(scan_count // 1000):
        line.run_process(1000, batch=200)
    snapshot, scans = line.monitor.create_snapshot(), draw_scans(line)
    tracemalloc.start()
    monitor = Monitor("line1", line.archive, snapshot)
    for offset in range(0, SCAN_COUNT, 200):
        monitor.score_scans(scans[offset : offset + 200])
    gc.collect()
    memory_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return len(snapshot) / 1e3, measure_time(monitor.create_snapshot, 0.1) * 1e6, memory_bytes / 1e3


def main() -> None:
    """Print both tables, for a transferred model of corn."""
    case = build_cases(create_parser(__doc__).parse_args().data, range(1))[1]
    batch_sizes = (1, 20, 200)
    rows = [
        (state, *(measure_scan_time_us(case, state, size) for size in batch_sizes))
        for state in ("in control", "in alarm", "corrected")
    ]
    header = ("state", *(f"batch of {size}" for size in batch_sizes))
    print_table(f"Monitor and scorer at {case.spectra.shape[1]} channels, µs a scan", header, rows)
    rows = [(f"{count:,}", *measure_state(case, count)) for count in (1000, 50_000)]
    header = ("after scans", "snapshot, kB", "snapshot, µs", "memory, kB")
    print_table("The monitor's state", header, rows)


if __name__ == "__main__":
    main()
