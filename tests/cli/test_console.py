import sys
import time

import pytest

from executor.cli import console
from tests.support import eventually


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LOG_LINES", 0.2)


def test_a_log_gets_the_first_line_and_the_one_that_lasts(capsys):
    said = []
    with console.showing_progress() as progress:
        for line in ("Building", "step 1", "step 2", "Waiting \x1b[2J"):
            progress(line)
        eventually(lambda: said.extend(capsys.readouterr().err.splitlines()) or "Waiting \\x1b[2J" in said)
    assert said[0] == "Building"


def test_no_progress_comes_after_the_commands_output(capsys):
    with console.showing_progress() as progress:
        progress("Building")
        progress("step 1")
        console.pass_through("stderr", b"output\n")
        time.sleep(0.4)
    assert capsys.readouterr().err.endswith("output\n")


def test_a_terminal_line_is_cleared_before_the_commands_output(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with console.showing_progress() as progress:
        progress("Building")
        progress("step 1")
        console.pass_through("stderr", b"output")
    assert capsys.readouterr().err == "Building\n\r\x1b[K  step 1\r\x1b[Koutput"
