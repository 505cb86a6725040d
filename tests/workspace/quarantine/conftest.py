import pytest

from tests.workspace.quarantine.project import Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUTOR_HOME", str(tmp_path / "state"))
    made = Project(tmp_path / "project")
    made.shell("git init -qb main . && echo one >file && git add -A && git commit -qm one")
    yield made
    made.close()
