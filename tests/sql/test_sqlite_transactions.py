"""SQLite's locks in a transaction that spans calls, and its values."""

import math

import pytest

import executor
from executor.sql.engine import Query, StatementFailed
from executor.sql.rows import Rows
from executor.sql.script import read_script
from tests.sql.checks import counts, done
from tests.sql.sqlite_dumps import dump, undone_exactly
from tests.sql.stores import SHOP

TOTAL = "SELECT total FROM orders WHERE id = 1"


def queries(sql):
    return [Query(statement, sql, ()) for statement in read_script(sql, "sqlite").statements]


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_transaction_that_has_only_read_stops_no_writer_and_loses_no_update(sqlite, connect, journal):
    sqlite.script(f"PRAGMA journal_mode = {journal}; {SHOP}")
    db = connect(sqlite.url)
    for id, fails in [(2, False), (1, True)]:
        done(db.run("BEGIN; SAVEPOINT s"))
        ((total,),) = done(db.run(TOTAL)).rows
        sqlite.script(f"UPDATE orders SET total = total + 100 WHERE id = {id}")
        result = db.run("UPDATE orders SET total = ? WHERE id = 1", [total + 1])
        assert ("changed what this transaction read" in result.stderr) == fails
        sqlite.script("SELECT 1" if not fails else "DELETE FROM notes")
        db.run("COMMIT")
    assert sqlite.rows("SELECT total FROM orders WHERE id < 3") == [(111,), (120,)]


def test_a_read_inside_a_transaction_cannot_write(sqlite, connect):
    sqlite.script(f"{SHOP}; CREATE TABLE tree_node (a)")
    engine = connect(sqlite.url)._provider.engine

    with engine.write(None, None) as transaction:
        transaction.run(queries("DELETE FROM notes"), Rows(1))
        for sql in ["DELETE FROM orders", "INSERT INTO tree_node VALUES (1)", "PRAGMA user_version = 1"]:
            with pytest.raises(StatementFailed, match=r"not allowed|readonly"):
                transaction.read(queries(sql), Rows(1))
        assert [str(count) for count in transaction.counts()] == ["notes: 3 deleted"]


def test_a_statement_cannot_change_the_log_of_captured_rows(sqlite, connect):
    sqlite.script(SHOP)
    db, before = connect(sqlite.url), dump(sqlite)
    done(db.run("BEGIN; DELETE FROM notes; SAVEPOINT s"))
    own = dict(done(db.run("SELECT type, name FROM sqlite_temp_master")).rows)
    for sql in [
        "DELETE FROM {table}",
        "DROP TABLE {table}",
        "DROP TRIGGER {trigger}",
        "ALTER TABLE {table} RENAME TO x",
    ]:
        assert "is not allowed" in db.run(sql.format(**own)).stderr
        done(db.run("ROLLBACK TO s"))
    db.undo(done(db.run("COMMIT")).id)
    assert dump(sqlite) == before


def test_nothing_runs_after_a_statement_that_rolled_the_transaction_back(sqlite, connect):
    sqlite.script(SHOP)
    db, before = connect(sqlite.url), dump(sqlite)
    done(db.run("BEGIN; DELETE FROM notes; SAVEPOINT s"))
    for sql in [
        "INSERT OR ROLLBACK INTO customers VALUES (1, 'x')",
        "ROLLBACK TO s",
        "DELETE FROM orders",
        "COMMIT",
    ]:
        assert db.run(sql).exit_code != 0
    assert dump(sqlite) == before


def test_the_last_rowid_and_the_count_of_changes_are_the_callers_own(sqlite, connect):
    sqlite.script(f"{SHOP}; CREATE TRIGGER any AFTER DELETE ON notes BEGIN SELECT 1; END")
    db = connect(sqlite.url)
    result = done(db.run("INSERT INTO orders VALUES (40, 1, 0), (41, 1, 0)"))
    assert (result.row_count, result.last_row_id) == (2, 41)
    assert done(db.run("SELECT changes(), last_insert_rowid()")).rows == [(2, 41)]
    sql = "INSERT INTO orders VALUES (50, 1, 0); REPLACE INTO notes VALUES (last_insert_rowid(), changes())"
    assert counts(done(db.run(sql))) == {"orders": (1, 0, 0), "notes": (1, 0, 0)}
    assert sqlite.rows("SELECT * FROM notes WHERE about > 3") == [(50, "1")]


def test_a_setting_holds_until_it_is_left_out_and_lifts_no_limit(sqlite, connect):
    engine = connect(sqlite.url, settings="limits.sql_lock_seconds = 2")._provider.engine

    def shown(settings):
        engine.use(settings)
        rows = Rows(1)
        engine.read(queries("SELECT 'a' LIKE 'A', * FROM pragma_busy_timeout, pragma_foreign_keys"), rows)
        return rows.kept

    assert shown({"case_sensitive_like": "true", "busy_timeout": "50", "foreign_keys": "'no'"}) == [
        (0, 50, 0)
    ]
    assert shown({"busy_timeout": "999999"}) == shown({}) == [(1, 2000, 1)]


def test_values_are_exact_as_parameters_as_results_and_after_an_undo(sqlite, connect):
    values = [
        2**63 - 1,
        -(2**63),
        2**53 + 1,
        math.inf,
        -math.inf,
        -0.0,
        5e-324,
        b"",
        b"\0\xff",
        "a\0b",
        "caf\udce9",
    ]
    sqlite.script("CREATE TABLE t (k PRIMARY KEY, v) WITHOUT ROWID")
    db = connect(sqlite.url)
    for value in values:
        done(db.run("INSERT INTO t VALUES (:v, '?1' || :v)", {"v": value}))
        assert repr(done(db.run("SELECT k FROM t WHERE k = ?", [value])).rows) == repr([(value,)])
    assert (
        sqlite.value("SELECT hex(v) FROM t WHERE k = CAST(x'636166e9' AS TEXT)") == b"?1caf\xe9".hex().upper()
    )
    for sql in ["DELETE FROM t", "UPDATE t SET v = k", "ALTER TABLE t DROP COLUMN v"]:
        undone_exactly(sqlite, db, sql)
    for value, saying in [(2**63, "64 bits"), (math.nan, "NaN"), ("\ud800", "surrogate")]:
        with pytest.raises(executor.InputError, match=saying):
            db.run("SELECT ?", [value])
