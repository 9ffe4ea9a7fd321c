"""Progress reporting when standard error is not a terminal."""

from calibd.transfer import progress


def test_fast_iteration_prints_nothing(capsys):
    assert list(progress.track_progress("abc", "comparing", "method")) == ["a", "b", "c"]
    assert capsys.readouterr().err == ""


def test_slow_iteration_prints_one_line_per_interval(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_S", 0.0)
    list(progress.track_progress("ab", "comparing", "method"))
    assert capsys.readouterr().err == "comparing: method 1 of 2\ncomparing: method 2 of 2\n"
