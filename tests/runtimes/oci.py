"""Sandboxes on the OCI runtimes that scripts/lib/oci_runtimes.sh has the tests' engine offer."""

import os
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

_CHOICE = "EXECUTOR_TEST_OCI_RUNTIME"


def use_oci_runtime(monkeypatch, name):
    """As if each policy that names no runtime named this one. A child process must be given `policy_text`."""
    from executor.runtimes.engine_traits import EngineTraits

    read = EngineTraits.read
    monkeypatch.setattr(EngineTraits, "read", lambda info, asked: read(info, asked or name))
    monkeypatch.setenv(_CHOICE, name)


def policy_text():
    return f'sandbox.oci_runtime = "{name}"' if (name := os.environ.get(_CHOICE)) else "version = 1"


def _execute(container, *command):
    from docker.errors import APIError

    from executor.runtimes import engine

    with closing(engine.connect()) as api, suppress(APIError):
        return api.exec_start(api.exec_create(container, command, user="65534"))
    return b""


class ProcessInGVisor(NamedTuple):
    container: str
    number: str

    def kill(self):
        _execute(self.container, "kill", "-KILL", self.number)


def sleepers_on_gvisor(duration):
    """The host has no process for them, so the engine is asked to look."""
    if os.environ.get(_CHOICE) != "runsc":
        return []
    return [
        ProcessInGVisor(folder.name, number)
        for folder in Path(os.environ["EXECUTOR_HOME"]).glob("sandboxes/*/executor-*")
        for number in _execute(folder.name, "pgrep", "-xf", f"sleep {duration}").decode().splitlines()
        if number.isdigit()
    ]
