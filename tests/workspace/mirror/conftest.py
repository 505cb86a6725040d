import pytest

from tests.workspace.mirror.pair import paired


@pytest.fixture
def pair():
    with paired() as pair:
        yield pair
