import pytest

from tests.kubernetes.support import new_namespace


@pytest.fixture
def namespace():
    """One of the test's own, so that every pod in it is the test's."""
    with new_namespace() as namespace:
        yield namespace
