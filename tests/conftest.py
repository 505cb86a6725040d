import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

import executor
from executor.workspace.scratch import remove_tree

# No test may talk to a registry.
os.environ.setdefault("EXECUTOR_IMAGE_BASE", "bootstrap")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("EXECUTOR_HOME", str(home))
    return home


@pytest.fixture(params=["docker", "bubblewrap"])
def runtime(request):
    return request.param


@pytest.fixture
def outside():
    """A folder of the test's own. It is not under /tmp, for which the sandbox has a private one."""
    folder = tempfile.mkdtemp(prefix="executor-test-", dir="/var/tmp")
    yield Path(folder)
    remove_tree(folder)


@pytest.fixture
def project(outside):
    (outside / "project").mkdir()
    return outside / "project"


@pytest.fixture
def policy_file(outside):
    def write(text, name="policy.toml"):
        (outside / name).write_text(text)
        return outside / name

    return write


@pytest.fixture
def open_box(project, runtime, policy_file):
    """Opens sandboxes on the project, and closes them. `settings` is the text of a policy file."""
    with ExitStack() as stack:

        def open_(workspace=project, policy="default", settings=None, **options):
            if settings is not None:
                policy = policy_file(settings)
            return stack.enter_context(executor.Sandbox(workspace, policy, runtime, **options))

        yield open_


@pytest.fixture
def box(open_box):
    return open_box()
