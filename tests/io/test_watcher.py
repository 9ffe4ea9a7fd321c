import os
import sys

import pytest

from calibd.errors import InputError
from calibd.io.readers import read_spectra
from calibd.io.watcher import DirectoryWatcher
from calibd.spectra.axis import Axis

NM = range(1100, 1120, 2)
HEADER = "id," + ",".join(map(str, NM)) + "\n"


def format_two_columns(level=0.5):
    return "".join(f"{nm},{level}\n" for nm in NM)


def format_row(name):
    return name + ",0.125" * len(NM) + "\n"


class WatcherHarness:
    """A watched directory with a fake clock."""

    def __init__(self, root):
        self.directory, self.index_path, self.now = (
            root / "watched",
            root / "state" / "sent.db",
            0.0,
        )
        self.directory.mkdir()
        self.watcher = None
        self.restart_watcher()

    def restart_watcher(self, **options):
        if self.watcher:
            self.watcher.__exit__()
        self.watcher = DirectoryWatcher(
            self.directory, self.index_path, clock=lambda: self.now, **options
        )

    def write_file(self, name, text, mode="w"):
        with (self.directory / name).open(mode) as file:
            file.write(text)
        # A real clock may not tick between two writes of a test.
        os.utime(self.directory / name, (1e9 + self.now, 1e9 + self.now))

    def poll_spectra(self, seconds, mark=True):
        sent = []
        for _ in range(2 * seconds):
            self.now += 0.5
            for arrival in self.watcher.poll():
                sent.append(arrival.spectra)
                if mark:
                    self.watcher.mark_sent(arrival)
        return sent

    def poll_ids(self, seconds=3, mark=True):
        return [name for spectra in self.poll_spectra(seconds, mark) for name in spectra.ids]


@pytest.fixture
def harness(tmp_path):
    harness = WatcherHarness(tmp_path)
    yield harness
    harness.watcher.__exit__()


def test_each_file_is_yielded_once_across_restarts(harness):
    harness.write_file("a.csv", format_two_columns())
    assert harness.poll_ids() == ["a"]
    harness.write_file("c.csv", format_two_columns())
    harness.now += 1
    harness.write_file("b.csv", format_two_columns())
    harness.restart_watcher()
    assert harness.poll_ids() == ["c", "b"]
    harness.restart_watcher()
    assert harness.poll_ids(20) == []


def test_unmarked_file_is_yielded_again(harness):
    harness.write_file("a.csv", format_two_columns())
    assert "a" in harness.poll_ids(mark=False)
    harness.restart_watcher()
    assert harness.poll_ids() == ["a"]


@pytest.mark.parametrize("split_at", [0, 3, 27, 45, 50, 81, 88])
def test_file_written_with_a_long_pause_is_read_once_complete(harness, split_at):
    harness.restart_watcher(required_axis=Axis.from_values(NM))
    harness.write_file("a.csv", format_two_columns(0.5)[:split_at])
    assert harness.poll_spectra(4) == []
    harness.write_file("a.csv", format_two_columns(0.5)[split_at:], "a")
    [spectra] = harness.poll_spectra(70)
    assert spectra.values.tolist() == [[0.5] * len(NM)]


@pytest.mark.parametrize("name", ["brukeropus_file.0", "nir.spc", "PE1800.DX"])
def test_vendor_file_written_in_pieces_is_read_once_complete(harness, data, name):
    content, sent = (data / "formats" / name).read_bytes(), []
    for piece in range(3):
        harness.write_file(
            name, content[piece * len(content) // 3 : (piece + 1) * len(content) // 3], "ab"
        )
        sent += harness.poll_spectra(8)
    [spectra] = sent
    assert spectra.values.tolist() == read_spectra(data / "formats" / name).values.tolist()


def test_previous_axis_detects_truncation_without_a_model(harness):
    harness.write_file("a.csv", format_two_columns())
    assert harness.poll_ids() == ["a"]
    harness.write_file("b.csv", format_two_columns()[:45])
    assert harness.poll_ids(30) == []
    assert harness.poll_ids(40) == ["b"]


@pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="open files cannot be detected")
def test_file_open_for_writing_is_deferred(harness):
    with (harness.directory / "a.csv").open("w") as file:
        print(format_two_columns()[:45], end="", file=file, flush=True)
        assert harness.poll_spectra(20) == []
        file.write(format_two_columns()[45:])
    assert [len(spectra.axis) for spectra in harness.poll_spectra(3)] == [len(NM)]


def test_appended_rows_are_yielded_once(harness):
    harness.write_file("log.csv", HEADER + format_row("a"))
    assert harness.poll_ids() == ["a"]
    harness.write_file("log.csv", format_row("b")[:-2], "a")
    assert harness.poll_ids() == []
    harness.write_file("log.csv", "5\n" + format_row("c"), "a")
    harness.restart_watcher()
    assert harness.poll_ids() == ["b", "c"]


def test_temporary_file_is_ignored_until_renamed(harness):
    for name in (".a.csv", "~$a.xlsx", "a.csv.tmp", "a.csv.part", "a.csv~"):
        harness.write_file(name, format_two_columns())
    (harness.directory / "done").mkdir()
    assert harness.poll_ids() == []
    (harness.directory / "a.csv.tmp").rename(harness.directory / "a.csv")
    assert harness.poll_ids(4) == ["a"]


def test_overwritten_file_is_resent_but_touched_or_renamed_file_is_not(harness):
    harness.write_file("a.csv", format_two_columns(0.5))
    harness.poll_spectra(3)
    harness.write_file("a.csv", format_two_columns(0.7))
    assert [spectra.values[0, 0] for spectra in harness.poll_spectra(3)] == [0.7]
    harness.write_file("a.csv", format_two_columns(0.7))
    assert harness.poll_spectra(3) == []
    (harness.directory / "a.csv").rename(harness.directory / "b.csv")
    assert harness.poll_spectra(12) == []


def test_unreadable_file_is_logged_once_and_retried_on_change(harness, caplog):
    harness.write_file("a.csv", "no spectrum\n")
    harness.write_file("b.csv", format_two_columns())
    assert harness.poll_ids(30) == ["b"]
    assert ["a.csv" in message for message in caplog.messages] == [True]
    harness.write_file("a.csv", format_two_columns())
    assert harness.poll_ids() == ["a"]


def test_remounted_directory_is_not_resent(harness, tmp_path):
    harness.write_file("a.csv", format_two_columns())
    harness.poll_spectra(3)
    harness.directory.rename(tmp_path / "unmounted")
    assert harness.poll_spectra(3) == []
    (tmp_path / "unmounted").rename(harness.directory)
    harness.write_file("b.csv", format_two_columns(0.1))
    assert harness.poll_ids() == ["b"]


def test_idle_poll_stats_a_slice_and_detects_an_overwritten_old_file(harness, monkeypatch):
    monkeypatch.setattr("calibd.io.watcher._SWEEP_BATCH_SIZE", 10)
    for number in range(100):
        harness.write_file(f"{number:03}.csv", format_two_columns())
    assert len(harness.poll_ids(5)) == 100
    stat_calls, stat = [], os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path, **k: stat_calls.append(path) or stat(path, **k))
        assert list(harness.watcher.poll()) == []
    assert len(stat_calls) < 50
    harness.write_file("000.csv", format_two_columns(0.9))
    assert harness.poll_ids(8) == ["000"]


def test_index_inside_the_watched_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="watch another directory"):
        DirectoryWatcher(tmp_path, tmp_path / "sent.db")
