import pytest


@pytest.fixture(autouse=True)
def rules_folder(tmp_path_factory, monkeypatch):
    """Keeps the rules of whoever runs the tests out of them."""
    home = tmp_path_factory.getbasetemp() / "no-state"
    monkeypatch.setenv("EXECUTOR_HOME", str(home))
