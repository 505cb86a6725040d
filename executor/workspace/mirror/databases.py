"""The host's way to a SQLite database that may be in use: `sqlite_files`, in a process of its own."""

import os
import subprocess
import sys

from executor.workspace.mirror import sqlite_files
from executor.workspace.mirror.sqlite_files import Outcome

# A reader tries again before the next command. A writer has one chance.
_SECONDS_TO_READ, _SECONDS_TO_WRITE = 1, 5


def _run(arguments: list[str | bytes], output: int = subprocess.DEVNULL) -> Outcome:
    command = [sys.executable, "-I", "-S", "-B", sqlite_files.__file__, *map(os.fsdecode, arguments)]
    quiet = subprocess.DEVNULL
    status = subprocess.run(
        command, stdin=quiet, stdout=output, stderr=quiet, cwd="/", check=False
    ).returncode
    return Outcome(status) if status in tuple(Outcome) else Outcome.UNAVAILABLE


def read_image(location: bytes, image: int) -> Outcome:
    return _run(["read", location, str(_SECONDS_TO_READ)], image)


def write_image(location: bytes, image: bytes, expected: bytes, is_open: bool) -> Outcome:
    return _run(["write", location, str(_SECONDS_TO_WRITE), image, expected.hex(), "open" if is_open else ""])
