"""The inactivity watchdog, on a simulated clock."""

from types import SimpleNamespace

import pytest

from calibd.daemon import watchdog as watchdog_module
from calibd.daemon.watchdog import InactivityWatchdog


@pytest.fixture
def clock(monkeypatch):
    fake_time = SimpleNamespace(now=0.0, monotonic=lambda: fake_time.now)
    monkeypatch.setattr(watchdog_module, "time", fake_time)
    return fake_time


@pytest.mark.parametrize(
    ("timeout_s", "scan_times", "expected_expiry"),
    [
        (None, [], 900),
        (None, [10], 910),
        (None, [0, 1], 61),
        (None, [0, 100], 600),
        (5, [0, 9], 14),
    ],
)
def test_silence_is_reported_once_at_the_timeout(clock, timeout_s, scan_times, expected_expiry):
    watchdog = InactivityWatchdog(timeout_s)
    for clock.now in scan_times:
        watchdog.record_scan()
    clock.now = expected_expiry
    assert not watchdog.check_timeout()
    clock.now += 1
    assert [watchdog.check_timeout(), watchdog.check_timeout()] == [True, False]
    assert watchdog.is_silent
    watchdog.record_scan()
    assert not watchdog.is_silent


def test_excluded_gap_does_not_lengthen_the_timeout(clock):
    watchdog = InactivityWatchdog(None)
    for clock.now in (0, 1):
        watchdog.record_scan()
    watchdog.restart_timer()
    clock.now = 1000
    watchdog.record_scan()
    clock.now += 61
    assert watchdog.check_timeout()


def test_zero_timeout_disables_the_watchdog(clock):
    watchdog = InactivityWatchdog(0)
    clock.now = 1e9
    assert not watchdog.check_timeout()
