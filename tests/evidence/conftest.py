import pytest


@pytest.fixture
def runtime():
    """Evidence is written on the host, so one runtime shows it all."""
    return "bubblewrap"
