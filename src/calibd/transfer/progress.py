"""Progress reporting for long fits."""

import sys
import time
from collections.abc import Collection, Iterator

from tqdm import tqdm

_BAR_DELAY_S = 1.0
# A log file would record every redraw of a bar, so it gets one line per interval instead.
_LOG_INTERVAL_S = 5.0


def track_progress[T](items: Collection[T], label: str, unit: str) -> Iterator[T]:
    """Yield `items`, and report the count on standard error once the iteration proves slow."""
    if sys.stderr.isatty():
        yield from tqdm(items, label, unit=unit, delay=_BAR_DELAY_S, leave=False)
        return
    last_report = time.monotonic()
    for number, item in enumerate(items, 1):
        if time.monotonic() - last_report >= _LOG_INTERVAL_S:
            print(f"{label}: {unit} {number} of {len(items)}", file=sys.stderr)
            last_report = time.monotonic()
        yield item
