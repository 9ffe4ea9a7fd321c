"""Detection of an instrument that has stopped scanning."""

import time

# The adaptive timeout is this multiple of the longest recent interval between batches of scans.
_TIMEOUT_INTERVALS = 5
_MIN_TIMEOUT_S = 60.0
# The timeout until two batches have given an interval.
_INITIAL_TIMEOUT_S = 900.0
# Decay per batch of the longest recent interval: a half-life of 14 batches.
_INTERVAL_DECAY = 0.95


class InactivityWatchdog:
    """Detects, on a monotonic clock, that scans have stopped arriving.

    Parameters
    ----------
    timeout_s : float or None
        0 disables the watchdog. None adapts the timeout to the intervals between scans.

    Attributes
    ----------
    is_silent : bool
        Whether `check_timeout` has found the timeout expired since it was last restarted.
    """

    def __init__(self, timeout_s: float | None) -> None:
        self._is_adaptive = timeout_s is None
        self._timeout_s = _INITIAL_TIMEOUT_S if timeout_s is None else timeout_s
        self._max_interval_s = 0.0
        self.restart_timer()

    def restart_timer(self) -> None:
        """Restart the timeout, and exclude the current gap from the observed intervals."""
        self._start_time = time.monotonic()
        self._started_at_scan = self.is_silent = False

    def record_scan(self) -> None:
        """Restart the timeout on the arrival of a batch of scans."""
        now = time.monotonic()
        if self._is_adaptive and self._started_at_scan:
            interval_s = now - self._start_time
            self._max_interval_s = max(interval_s, _INTERVAL_DECAY * self._max_interval_s)
            self._timeout_s = max(_MIN_TIMEOUT_S, _TIMEOUT_INTERVALS * self._max_interval_s)
        self._start_time, self._started_at_scan, self.is_silent = now, True, False

    def check_timeout(self) -> bool:
        """Update `is_silent`, and return whether it has just become true."""
        was_silent = self.is_silent
        self.is_silent = 0 < self._timeout_s < time.monotonic() - self._start_time
        return self.is_silent and not was_silent
