"""Fair sharing of the event loop among instruments whose models differ greatly in cost."""

import asyncio
import time
from collections.abc import Callable

# The target for the time that one batch blocks the event loop.
_TIME_SLICE_S = 0.02
_MAX_BATCH_SIZE = 256
# The limit over all instruments, whose batches stay in memory until their group commit ends.
_MAX_TOTAL_BATCH_SIZE = 3200
# A model that costs more than this per scan is scored in a thread.
_MAX_INLINE_COST_S = 0.005
# EWMA weight of the latest batch in the per-scan cost estimate.
_EWMA_WEIGHT = 0.4


class AdaptiveBatcher:
    """Sizes batches by an estimate of the CPU time per scan, which starts at a whole time slice."""

    def __init__(self, instrument_count: int) -> None:
        self._max_size = min(_MAX_BATCH_SIZE, _MAX_TOTAL_BATCH_SIZE // instrument_count)
        self._scan_cost_s = _TIME_SLICE_S

    @property
    def batch_size(self) -> int:
        """The number of scans that fit in a time slice; at least 1."""
        return max(1, min(self._max_size, int(_TIME_SLICE_S / self._scan_cost_s)))

    async def run(self, work: Callable[[], object], scan_count: int = 0) -> None:
        """Call `work`, which scores `scan_count` scans, inline or, if that is slow, in a thread."""
        if self._scan_cost_s > _MAX_INLINE_COST_S:
            await asyncio.to_thread(self._measure_cost, work, scan_count)
        else:
            self._measure_cost(work, scan_count)

    def _measure_cost(self, work: Callable[[], object], scan_count: int) -> None:
        # CPU time: by the wall clock, every model would look slow on a loaded machine, and the
        # resulting threads would add to the load.
        start_time = time.thread_time()
        work()
        if scan_count:
            cost_s = max((time.thread_time() - start_time) / scan_count, 1e-6)
            self._scan_cost_s += _EWMA_WEIGHT * (cost_s - self._scan_cost_s)
