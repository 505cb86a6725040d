"""Servers take a second to start, so the tests of a module share one, and a state folder."""

import tempfile
from pathlib import Path

import pytest

from executor.workspace.scratch import remove_tree
from tests.service.helper import cli, services_in
from tests.support import eventually

AGENT_VARIABLES = (
    *(f"{agent}_PROJECT_DIR" for agent in ("CLAUDE", "GEMINI", "COPILOT", "CURSOR")),
    *("CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME", "CODEX_HOME", "COPILOT_HOME", "CURSOR_CONFIG_DIR"),
)


@pytest.fixture(scope="module")
def ground():
    folder = Path(tempfile.mkdtemp(prefix="executor-test-", dir="/var/tmp"))
    for name in ("home", "projects"):
        (folder / name).mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXECUTOR_HOME", str(folder / "state"))
        patch.setenv("HOME", str(folder / "home"))
        for name in (
            *AGENT_VARIABLES,
            "EXECUTOR_SOCKET",
            "BASH_DEFAULT_TIMEOUT_MS",
            "PYTHONDONTWRITEBYTECODE",
        ):
            patch.delenv(name, raising=False)
        yield folder
        if services_in(folder):
            cli("serve", "close", "--all")
            eventually(lambda: not services_in(folder))
    remove_tree(folder)


@pytest.fixture(autouse=True)
def state_home(ground):
    return ground / "state"


@pytest.fixture
def project(ground):
    return Path(tempfile.mkdtemp(prefix="p", dir=ground / "projects"))
