"""Fixtures that run a program on the released code, so that a test gets data which that code really wrote."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

RELEASE = "513e708"
CHECKOUT = Path(__file__).parent.parent

_PROLOGUE = """
import json, os, subprocess, sys
from pathlib import Path

import executor

assert Path(executor.__file__).is_relative_to(os.environ["PYTHONPATH"]), executor.__file__

def sandbox(policy="default", **options):
    return executor.Sandbox(".", policy, "bubblewrap", **options)

def cli(*arguments):
    command = [sys.executable, "-P", "-m", "executor", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

told = None
"""


@pytest.fixture(scope="session")
def released_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "-C", CHECKOUT, "archive", RELEASE, "executor", "images", "policies"]
    archive = subprocess.run(command, capture_output=True)
    assert archive.returncode == 0, f"This test needs commit {RELEASE} in the clone: {archive.stderr}"
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def on_release(released_code, project):
    """Runs a program in the project, with the test's state folder. Returns what the program left in `told`."""

    def run(program):
        source = f"{_PROLOGUE}\n{textwrap.dedent(program)}\nprint(json.dumps(told))"
        done = subprocess.run(
            [sys.executable, "-P", "-c", source],
            cwd=project,
            env=os.environ | {"PYTHONPATH": str(released_code)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
