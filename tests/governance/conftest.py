import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest


@pytest.fixture
def runtime():
    """Governance happens on the host. Tests that depend on the runtime ask for both."""
    return "bubblewrap"


@pytest.fixture
def cli(project):
    def call(*arguments, **environment):
        command = [sys.executable, "-m", "executor", *map(str, arguments)]
        return subprocess.run(
            command,
            cwd=project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=os.environ | environment,
        )

    return call


class Shop:
    """A database, and a view of it that does not go through the executor."""

    def __init__(self, path):
        self.path, self.url = path, f"sqlite:///{path}"
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("CREATE TABLE notes (id INTEGER PRIMARY KEY, body)")
            database.execute("CREATE TABLE payments (id INTEGER PRIMARY KEY, cents)")
            database.executemany("INSERT INTO notes VALUES (?, 'x')", [[n] for n in range(200)])

    def count(self, table):
        with closing(sqlite3.connect(self.path)) as database:
            return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.fixture
def shop(outside):
    (outside / "data").mkdir()
    return Shop(outside / "data" / "shop.db")
