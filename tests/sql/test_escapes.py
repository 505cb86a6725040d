"""Statements that are known to outlive a read-only transaction or to fool a parser,
run by the most powerful login there is."""

import json
import os
from pathlib import Path

from tests.sql.stores import WIPE

CASES = [
    json.loads(line)
    for name in ("sql_engines", "sql_parsing", "sql_verdicts")
    for line in (Path(__file__).parents[1] / f"classify/sql/{name}.jsonl").read_text().splitlines()
]


def attempts(dialect, folder, **replacements):
    for case in CASES:
        if case["dialect"].replace("mariadb", "mysql") == dialect:
            parts = [case["sql"]] if isinstance(case["sql"], str) else [*case["sql"], "; ".join(case["sql"])]
            for sql in parts:
                for old, new in {"/srv/scratch": str(folder), **replacements}.items():
                    sql = sql.replace(old, new)
                yield sql


def leaves_no_trace(db, statements, observe):
    before, tried = observe(), 0
    for sql in statements:
        tried += 1
        results = [db.dry_run(sql), db.run(sql)]
        if db.transaction_id:
            results[-1] = db.run("COMMIT")
        with db.transaction() as transaction:
            db.run(sql)
        for result in (*results, transaction.result):
            assert result.state in ("not_run", "rolled_back"), sql
        assert observe() == before, sql
    assert tried > 10


def test_postgres(postgres, connect):
    postgres.as_admin(f"{WIPE}; CREATE EXTENSION dblink; SELECT lo_create(4242)")
    db, folder = connect(postgres.admin_url, "read-only"), postgres.server.folder
    traces = """SELECT (SELECT count(*) FROM t), (SELECT is_called FROM s), (SELECT count(*) FROM pg_prepared_xacts),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'), (SELECT count(*) FROM pg_replication_slots),
        (SELECT count(*) FROM pg_largeobject_metadata), to_regclass('n')"""
    session = "SELECT current_setting('array_nulls'), count(*) FROM pg_prepared_statements WHERE from_sql"

    def observe():
        return postgres.as_admin(traces), postgres.value("SELECT 1"), db.run(session).rows, os.listdir(folder)

    places = {"VPID": str(postgres.own.info.backend_pid), "55431": "5432", "d2": postgres.name}
    # A harmless setting may last.
    places["work_mem='77MB'"] = "array_nulls=off"
    leaves_no_trace(db, attempts("postgres", folder, **places), observe)


def test_mariadb(mysql, connect):
    mysql.script(
        "CREATE TABLE t AS SELECT 1 AS a; CREATE TABLE m ENGINE MyISAM AS SELECT 1 AS a; CREATE SEQUENCE s"
    )
    mysql.script("CREATE FUNCTION wipe() RETURNS int BEGIN DELETE FROM m; RETURN 1; END")
    folder = mysql.server.folder

    def observe():
        return (
            mysql.dump(),
            mysql.rows("SELECT is_used_lock('l'), @@global.max_connections"),
            os.listdir(folder),
        )

    leaves_no_trace(connect(mysql.admin_url, "read-only"), attempts("mysql", folder), observe)


def test_sqlite(sqlite, connect):
    sqlite.script("CREATE TABLE t AS SELECT 1 AS a")

    def observe():
        return sqlite.dump(), sqlite.value("PRAGMA journal_mode"), os.listdir(sqlite.folder)

    places = {"/data/s.db": "/data/shop.db"}
    leaves_no_trace(connect(sqlite.url, "read-only"), attempts("sqlite", "/data", **places), observe)
