"""The real clients that scripts/lib/clients.sh installs."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from uv import find_uv_bin

import executor
from tests.proxy.fixtures import NETWORKED, company_ca, entry, names, own_settings, serve  # noqa: F401

CLIENTS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "contained-executor/clients"
MODULES = CLIENTS / "node/node_modules"
_SCRIPTS = {
    "pnpm": "pnpm/bin/pnpm.cjs",
    "yarn": "yarn/bin/yarn.js",
    "berry": "@yarnpkg/cli-dist/bin/yarn.js",
    "vite": "vite/bin/vite.js",
}
_RUSTUP_HOME = os.environ.get("RUSTUP_HOME") or str(Path.home() / ".rustup")


@pytest.fixture
def client_box(project, outside, policy_file, monkeypatch):
    """Opens a sandbox with the clients on the user's PATH. `settings` follow the `[sandbox]` table."""
    assert MODULES.is_dir(), "run scripts/test, which installs the clients"
    (outside / "bin").mkdir()
    for name, script in _SCRIPTS.items():
        (MODULES / script).chmod(0o755)
        (outside / "bin" / name).symlink_to(MODULES / script)
    (outside / "bin/uv").symlink_to(find_uv_bin())
    monkeypatch.setenv("PATH", f"{outside}/bin:{CLIENTS}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("JAVA_HOME", f"{CLIENTS}/lib/jvm")
    monkeypatch.setenv("RUSTUP_HOME", _RUSTUP_HOME)
    with ExitStack() as stack:

        def open_(settings="", start=NETWORKED):
            policy = policy_file(f"{start}[sandbox]\n{settings}")
            return stack.enter_context(executor.Sandbox(project, policy, "bubblewrap"))

        yield open_
