import pytest

from calibd.store.store import open_for_writing


@pytest.fixture
def store(tmp_path):
    with open_for_writing(tmp_path / "state") as opened:
        yield opened
