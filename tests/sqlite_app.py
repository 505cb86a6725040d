"""A program with a SQLite database open. It is a process of its own, since locks belong to processes."""

import json
import subprocess
import sys

_PROGRAM = """
import json, sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=60)
db.execute("PRAGMA synchronous=OFF")
for line in sys.stdin:
    print(json.dumps([db.execute(sql).fetchall() for sql in line.split(";")][-1]), flush=True)
db.close()
"""


class App:
    def __init__(self, path, mode=None):
        command = [sys.executable, "-I", "-S", "-c", _PROGRAM, path]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if mode:
            self.run(f"PRAGMA journal_mode={mode}; CREATE TABLE IF NOT EXISTS t(name, data)")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def run(self, sql):
        print(sql, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def add(self, name):
        self.run(f"INSERT INTO t(name, data) VALUES('{name}', randomblob(9000))")

    def names(self):
        return [name for (name,) in self.run("SELECT name FROM t")]

    def close(self):
        self._process.__exit__(None, None, None)

    def kill(self):
        self._process.kill()
        self.close()


def rows_in(path):
    with App(path) as app:
        assert app.run("PRAGMA integrity_check") == [["ok"]]
        return app.names()
