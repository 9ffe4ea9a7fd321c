"""Skips for missing data and programs. With CALIBD_NO_SKIPS set, as in CI, they fail instead."""

import os
import shutil
import sys

import pytest

requires_dotthz = pytest.mark.skipif(
    sys.version_info >= (3, 15), reason="h5py has no build for Python 3.15"
)


def skip_missing(requirement):
    if os.environ.get("CALIBD_NO_SKIPS"):
        pytest.fail(f"needs {requirement}")
    pytest.skip(f"needs {requirement}")


def find_program(name):
    """Return the path of an installed program. Debian keeps servers in /usr/sbin."""
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if path is None:
        skip_missing(f"the program {name}")
    return path


def find_mosquitto():
    """Return the broker's path. CALIBD_MOSQUITTO selects another build to test against."""
    return os.environ.get("CALIBD_MOSQUITTO") or find_program("mosquitto")
