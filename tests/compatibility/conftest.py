import pytest

from tests.compatibility.release import unpack


@pytest.fixture
def released(tmp_path):
    """The runs, data and base model that release 0.1 stored, for one test to change."""
    return unpack(tmp_path / "released")
