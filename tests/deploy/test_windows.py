"""Unix-only calls that `mypy --platform win32` does not report."""

import re

from tests.support.deployment import ROOT

# What the stubs allow on Windows, and yet fails or misleads there.
UNIX_ONLY_CALLS = re.compile(
    r"^(import|from) (fcntl|grp|pty|pwd|resource|syslog|termios|tty)\b"
    r"|\.(add_signal_handler|create_unix_\w+|add_reader|add_writer)\("
    r"|get_context\(.fork|preexec_fn|pass_fds|[\"']/(dev|proc|tmp)/|strftime\(.*%-",
    re.MULTILINE,
)


def test_source_has_no_unix_only_calls():
    matches = [
        (path.name, match[0])
        for path in (ROOT / "src").rglob("*.py")
        for match in UNIX_ONLY_CALLS.finditer(path.read_text(encoding="utf-8"))
    ]
    assert not matches
