import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

import executor
from executor import runtimes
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


def pytest_addoption(parser):
    parser.addoption(
        "--kubernetes",
        action="store_true",
        help="Run tests/kubernetes, and the contract suite on the remote runtimes. Needs scripts/lib/cluster.sh.",
    )


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "runtime" in metafunc.fixturenames and not any("runtime" in mark.args[0] for mark in marks):
        remote = metafunc.config.getoption("--kubernetes")
        names = ["kubernetes", "remote_docker"] if remote else ["docker", "bubblewrap"]
        if metafunc.definition.path.parent.name == "kubernetes":
            names = ["kubernetes"]
        metafunc.parametrize("runtime", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    def is_chosen(item):
        suite = item.path.parent.name
        if not config.getoption("--kubernetes"):
            return suite != "kubernetes" and item.path.name != "test_copy.py"
        on_each_runtime = suite == "contracts" and "runtime" in item.fixturenames
        return suite == "kubernetes" or (on_each_runtime and not item.get_closest_marker("local"))

    items[:] = filter(is_chosen, items)


@pytest.fixture(scope="session")
def tls_engine(tmp_path_factory):
    from tests.runtimes.remote import tls_in_front_of_the_engine

    with tls_in_front_of_the_engine(tmp_path_factory.mktemp("tls")) as variables:
        yield variables


@pytest.fixture
def runtime(request, monkeypatch):
    if request.param != "remote_docker":
        return request.param
    for name, value in request.getfixturevalue("tls_engine").items():
        monkeypatch.setenv(name, value)
    return "docker"


@pytest.fixture
def remote(runtime):
    """Whether the sandbox works on a copy of the workspace."""
    return runtimes.is_remote(runtime)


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
