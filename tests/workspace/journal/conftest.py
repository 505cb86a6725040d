import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.workspace.journal.harness import Session

NOBODY = 65534


@pytest.fixture
def scratch(monkeypatch):
    """Not pytest's own folder, which root's tests could not enter as another user."""
    folder = Path(os.path.realpath(tempfile.mkdtemp(prefix="journal-test-")))
    monkeypatch.setenv("EXECUTOR_HOME", str(folder / "state"))
    (folder / "project").mkdir()
    yield folder
    subprocess.run(["chmod", "-R", "u+rwx", folder], check=True)
    subprocess.run(["rm", "-rf", folder], check=True)


@pytest.fixture
def root(scratch):
    return scratch / "project"


@pytest.fixture
def ordinary_user(scratch):
    """Root passes every permission check, which hides what these tests are about."""
    if os.geteuid():
        yield
        return
    for folder in (scratch, scratch / "project"):
        os.chown(folder, NOBODY, NOBODY)
    os.setresgid(NOBODY, NOBODY, 0)
    os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


@pytest.fixture(params=[True, False], ids=["inotify", "scanning"])
def watch(request):
    return request.param


@pytest.fixture
def start(root, watch):
    """Opens a session, once with inotify and once without."""
    with ExitStack() as sessions:
        yield lambda folder=root, **options: sessions.enter_context(Session(folder, watch=watch, **options))
