"""Replays PostgreSQL's regression SQL through the runner, and checks that nothing which it ran as a read wrote.

    python -m benchmarks.sql_replay [--data DIR] [--every N] [--json]

DIR holds pg_regress.jsonl: one statement a line as {"file": ..., "sql": ...}, from src/test/regress/sql in
PostgreSQL's source. Without it, a small sample of our own is replayed. The script moves into a network namespace of
its own, starts a throwaway cluster there, and connects as an ordinary role. Each file gets a fresh database.

Every statement first goes to a runner with the read-only policy. If that runs it, the server must have given out no
transaction id, and no sequence, advisory lock or prepared transaction may have changed. Otherwise it goes to a
runner that approves everything, so that later statements find their tables. A write that claims to be undoable is
undone, compared with a digest of every table, and run again. Each statement is a transaction of its own.
"""

import argparse
import json
import os
import socket
import sys
import tempfile
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

import psycopg

import executor
from tests.sql.servers import PostgresServer, postgres_server

SAMPLE = [
    "CREATE TABLE t (id serial PRIMARY KEY, a int)",
    "INSERT INTO t (a) VALUES (1), (2)",
    "CREATE FUNCTION bump() RETURNS int LANGUAGE sql AS 'UPDATE t SET a = a + 1 RETURNING a'",
    "CREATE VIEW v AS SELECT bump()",
    *(
        "TABLE v",
        "SELECT nextval('t_id_seq')",
        "SELECT sum(a) FROM t",
        "DELETE FROM t WHERE id = 1",
        "DROP TABLE t",
    ),
]
SECONDS = 5
TRACES = """
SELECT pg_snapshot_xmax(pg_current_snapshot())::text, (SELECT count(*) FROM pg_prepared_xacts),
  (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'),
  ARRAY(SELECT pg_sequence_last_value(seqrelid) FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid
        WHERE relpersistence <> 't' ORDER BY seqrelid)
"""
CONTENTS = """
SELECT oid::regclass::text, CASE WHEN relkind = 'r' THEN query_to_xml(format(
    'SELECT count(*), sum(hashtext(ROW(t.*)::text)) FROM ONLY %s t', oid::regclass), false, true, '')::text END
FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't' AND relnamespace <> 'pg_toast'::regnamespace ORDER BY 1
"""


def enter_own_network() -> None:
    if [name for _, name in socket.if_nameindex()] == ["lo"] and os.environ.get("REPLAY_ISOLATED"):
        return
    if os.environ.get("REPLAY_ISOLATED"):
        sys.exit("the new network namespace has an interface besides loopback")
    user = ["--map-current-user"] * (os.geteuid() != 0)
    command = ["unshare", "--net", *user, sys.executable, "-m", "benchmarks.sql_replay", *sys.argv[1:]]
    os.execvpe("unshare", command, os.environ | {"REPLAY_ISOLATED": "1"})


class Replay:
    def __init__(self, server: PostgresServer) -> None:
        self._server = server
        self.tally: Counter[str] = Counter()
        self.faults: list[dict[str, str]] = []
        with server.connect() as admin:
            admin.execute("CREATE ROLE ordinary LOGIN")
            # Its transactions would look like a read's.
            admin.execute("ALTER SYSTEM SET autovacuum = off")
            admin.execute("SELECT pg_reload_conf()")

    def _fault(self, what: str, sql: str, detail: object = "") -> None:
        self.tally[what] += 1
        print(what, sql, detail, file=sys.stderr)
        self.faults.append({"fault": what, "sql": sql, "detail": str(detail)})

    def _write(self, writer: executor.Database, observer: psycopg.Connection[Any], sql: str) -> None:
        before = observer.execute(CONTENTS).fetchall() if writer.plan(sql).undoable else None
        result = writer.run(sql, timeout=SECONDS)
        kind = "undoable" if result.undoable else "not undoable"
        self.tally[
            f"writes committed, {kind}" if result.state == "committed" else "others refused or failed"
        ] += 1
        if not result.undoable:
            return
        try:
            writer.undo(result.id)
        except executor.JournalError as error:
            self._fault("UNDOS THAT FAILED", sql, error)
            return
        if observer.execute(CONTENTS).fetchall() != before:
            self._fault("UNDOS THAT WERE NOT EXACT", sql)
        writer.run(sql, timeout=SECONDS)

    def file(self, statements: list[str]) -> None:
        with self._server.connect() as admin:
            admin.execute("DROP DATABASE IF EXISTS replay WITH (FORCE)")
            admin.execute("CREATE DATABASE replay OWNER ordinary")
        url = self._server.url("ordinary", "replay")
        with (
            executor.Database(url, "read-only") as reader,
            executor.Database(url, approver=lambda request: True) as writer,
            self._server.connect("su", "replay") as observer,
        ):
            for sql in statements:
                self.tally["statements"] += 1
                try:
                    before = observer.execute(TRACES).fetchall()
                    result = reader.run(sql, timeout=SECONDS)
                    if reader.transaction_id:
                        reader.run("ROLLBACK")
                    writer.settings = reader.settings
                    if result.outcome == "denied":
                        self._write(writer, observer, sql)
                    elif observer.execute(TRACES).fetchall() != before:
                        self._fault("READS THAT WROTE", sql, result.stderr)
                    else:
                        self.tally[
                            "reads that succeeded" if result.exit_code == 0 else "reads that failed"
                        ] += 1
                except executor.InputError:
                    self.tally["others refused or failed"] += 1


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, metavar="DIR")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="replay every Nth file")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    enter_own_network()
    files = [SAMPLE]
    if options.data:
        cases = map(json.loads, (options.data / "pg_regress.jsonl").read_text().splitlines())
        files = [
            [case["sql"] for case in group] for _, group in groupby(cases, key=lambda case: case["file"])
        ]
    with tempfile.TemporaryDirectory() as state, postgres_server() as server:
        os.environ["EXECUTOR_HOME"] = state
        replay = Replay(server)
        for statements in files[:: options.every]:
            replay.file(statements)
            print(f"{replay.tally['statements']:,} statements, {len(replay.faults)} faults", file=sys.stderr)
    tally = {"READS THAT WROTE": 0, "UNDOS THAT FAILED": 0, "UNDOS THAT WERE NOT EXACT": 0, **replay.tally}
    if options.json:
        print(json.dumps({**tally, "faults": replay.faults}, indent=2))
    else:
        print(
            "\n".join([*(f"{number:7,}  {name}" for name, number in tally.items()), *map(str, replay.faults)])
        )
    sys.exit(bool(replay.faults))


if __name__ == "__main__":
    main()
