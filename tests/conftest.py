import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

import executor
from executor import runtimes
from executor.runtimes import engine
from executor.workspace.scratch import remove_tree
from tests import callers, support
from tests.runtimes.oci import use_oci_runtime
from tests.variants import BY_DEFAULT, VARIANTS, WITH_A_CLUSTER

# No test may talk to a registry.
os.environ.setdefault("EXECUTOR_IMAGE_BASE", "bootstrap")
# A sandbox is shown the folders of PATH, and some tests expect its /tmp to be empty.
os.environ["PATH"] = ":".join(f for f in os.environ["PATH"].split(":") if not f.startswith("/tmp/"))

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("EXECUTOR_HOME", str(home))
    return home


@pytest.fixture(autouse=True)
def patient_with_the_engine(monkeypatch):
    sound = engine.connect

    def connect(*arguments):
        api = sound(*arguments)
        api.timeout *= support.SLOWNESS
        return api

    if support.SLOWNESS != 1:
        monkeypatch.setattr(engine, "connect", connect)


def pytest_addoption(parser):
    parser.addoption(
        "--kubernetes",
        action="store_true",
        help="Run tests/kubernetes, and the contract suite on the remote runtimes. Needs scripts/lib/cluster.sh.",
    )
    parser.addoption(
        "--runtimes",
        type=lambda names: names.split(","),
        metavar="NAME,...",
        help=f"Run only the tests for these: {', '.join(VARIANTS)}.",
    )
    parser.addoption(
        "--slow",
        type=float,
        default=1,
        metavar="FACTOR",
        help="Stretch the tests' time limits, for a machine that is this many times slower.",
    )


def pytest_configure(config):
    support.SLOWNESS = config.getoption("--slow")
    callers.PATIENCE *= support.SLOWNESS
    names = chosen_runtimes(config)
    if unknown := set(names) - set(VARIANTS):
        raise pytest.UsageError(f"--runtimes has no {min(unknown)!r}. It has {', '.join(VARIANTS)}.")
    addresses = {VARIANTS[name].address for name in names if VARIANTS[name].runtime == "docker"}
    if len(addresses) > 1:
        raise pytest.UsageError("one run has one engine: give podman and rootless_docker runs of their own.")
    if any(addresses):
        os.environ["DOCKER_HOST"] = addresses.pop()


def chosen_runtimes(config):
    usual = WITH_A_CLUSTER if config.getoption("--kubernetes") else BY_DEFAULT
    return config.getoption("--runtimes") or usual


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "runtime" in metafunc.fixturenames and not any("runtime" in mark.args[0] for mark in marks):
        names = chosen_runtimes(metafunc.config)
        if metafunc.definition.path.parent.name == "kubernetes":
            names = ["kubernetes"]
        elif names is BY_DEFAULT and metafunc.definition.path.name.startswith("test_copy"):
            names = ["copy"]
        metafunc.parametrize("runtime", names, indirect=True)


def is_chosen(item):
    config, suite = item.config, item.path.parent.name
    if suite == "kubernetes":
        return config.getoption("--kubernetes")
    if suite == "engines":
        return "gvisor" in chosen_runtimes(config)
    name = item.callspec.params.get("runtime") if hasattr(item, "callspec") else None
    if config.getoption("--kubernetes") and not (suite == "contracts" and name):
        return False
    chosen = chosen_runtimes(config)
    if name == "gvisor" and item.get_closest_marker("linux_inside"):
        return False
    if name in chosen and VARIANTS[name].on_a_copy:
        return not item.get_closest_marker("local")
    if item.path.name.startswith("test_copy"):
        # These always run on a copy: by default, on the one that needs only the engine.
        return name == "copy" and not config.getoption("--runtimes")
    if not config.getoption("--runtimes"):
        return not (config.getoption("--kubernetes") and item.get_closest_marker("local"))
    # A test that takes no runtime may use the engine.
    mounted = {VARIANTS[each].runtime for each in chosen if not VARIANTS[each].on_a_copy}
    return name in chosen or (name or "docker") in mounted


def pytest_collection_modifyitems(config, items):
    items[:] = filter(is_chosen, items)
    if support.SLOWNESS != 1:
        for item in items:
            own = item.get_closest_marker("timeout")
            seconds = own.args[0] if own else float(config.getini("timeout"))
            item.add_marker(pytest.mark.timeout(seconds * support.SLOWNESS), append=False)


@pytest.fixture(scope="session")
def relayed_engine():
    from tests.runtimes.remote import relay_in_front_of_the_engine

    with relay_in_front_of_the_engine() as variables:
        yield variables


@pytest.fixture
def engine_behind_a_relay(relayed_engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", relayed_engine["DOCKER_HOST"])


@pytest.fixture(scope="session")
def tls_engine(tmp_path_factory):
    from tests.runtimes.remote import tls_in_front_of_the_engine

    with tls_in_front_of_the_engine(tmp_path_factory.mktemp("tls")) as variables:
        yield variables


@pytest.fixture
def engine_behind_tls(tls_engine, monkeypatch):
    for name, value in tls_engine.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def on_gvisor(monkeypatch):
    use_oci_runtime(monkeypatch, "runsc")


@pytest.fixture
def on_crun(monkeypatch):
    use_oci_runtime(monkeypatch, "crun")


@pytest.fixture
def runtime(request):
    variant = VARIANTS[request.param]
    if variant.fixture:
        request.getfixturevalue(variant.fixture)
    return variant.runtime


@pytest.fixture
def remote(runtime, request):
    """Whether the sandbox works on a copy of the workspace."""
    return VARIANTS[request.node.callspec.params["runtime"]].on_a_copy or runtimes.is_remote(runtime)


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
