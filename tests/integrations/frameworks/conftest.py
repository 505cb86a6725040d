"""The real frameworks, with scripted models. Any attempt to reach beyond loopback fails the test."""

import atexit
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

# Frameworks read these, and write to the home folder, as they are imported.
HOME = tempfile.mkdtemp(prefix="executor-frameworks-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in list(os.environ):
    if re.match(
        r"(?i)XDG_|ANTHROPIC_|OPENAI_|LANG(SMITH|CHAIN)_|INSPECT_|INSPEXIMUS_|MSWEA_|\w+_proxy$", name
    ):
        del os.environ[name]
os.environ.update(
    HOME=HOME,
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    HF_HUB_OFFLINE="1",
    MSWEA_SILENT_STARTUP="1",
    INSPEXIMUS_NO_UPDATE_CHECK="1",
    INSPECT_DISPLAY="none",
)

DOCS = Path(__file__).parents[3] / "docs" / "integrations.md"
attempts = []


def stay_on_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "127.0.0.1", b"127.0.0.1", "::1", "localhost"):
        attempts.append(host)
        raise OSError(f"a test tried to reach {host}")


sys.addaudithook(stay_on_loopback)


@pytest.fixture(autouse=True)
def no_network():
    yield
    made, attempts[:] = list(attempts), []
    assert not made


@pytest.fixture
def runtime():
    return "bubblewrap"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def example(project, outside, monkeypatch):
    """Runs the Python under a heading of the docs, in the project, and gives the names that it made."""
    monkeypatch.chdir(project)
    # No engine answers there, so `auto` is bubblewrap.
    monkeypatch.setenv("DOCKER_HOST", f"unix://{outside}/no-engine.sock")

    def run(heading, **names):
        section = DOCS.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
        blocks = re.findall(r"(?s)```python\n(.*?)```", section)
        assert blocks
        names["__name__"] = "__main__"
        exec(compile("\n".join(blocks), f"{DOCS.name}: {heading}", "exec"), names)
        return names

    return run
