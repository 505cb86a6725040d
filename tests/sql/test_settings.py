"""Harmless settings last and do not ask. Others still ask."""

import pytest

from executor.classify.sql import analyze_sql
from tests.sql.checks import done, held, round_trip

TENANT = (
    "CREATE SCHEMA tenant; CREATE TABLE tenant.t AS SELECT 'tenant' a; CREATE TABLE t AS SELECT 'public' a"
)


def settings_of(sql, dialect):
    return [tuple(setting) for setting in analyze_sql(sql, dialect).statements[0].settings]


@pytest.mark.parametrize(
    ("dialect", "sql", "expected"),
    [
        ("postgres", 'set SEARCH_PATH = "My App",public', [("search_path", '"My App", public', True)]),
        ("postgres", "SET LOCAL statement_timeout TO '30s'", [("statement_timeout", "'30s'", False)]),
        ("postgres", "SET SESSION TIME ZONE 'UTC'", [("timezone", "'UTC'", True)]),
        ("postgres", "SET hnsw.ef_search = 100", [("hnsw.ef_search", "100", True)]),
        ("postgres", "SET work_mem TO DEFAULT", [("work_mem", None, True)]),
        ("postgres", "RESET search_path", [("search_path", None, True)]),
        ("postgres", "SET client_encoding = 'UTF8'", [("client_encoding", None, True)]),
        (
            "postgres",
            "BEGIN ISOLATION LEVEL SERIALIZABLE",
            [("transaction_isolation", "SERIALIZABLE", False)],
        ),
        (
            "mysql",
            "SET @@session.time_zone = '+00:00', sql_notes=0",
            [("time_zone", "'+00:00'", True), ("sql_notes", "0", True)],
        ),
        (
            "mysql",
            "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
            [("transaction_isolation", "READ COMMITTED", True)],
        ),
        ("sqlite", "PRAGMA foreign_keys(OFF)", [("foreign_keys", "OFF", True)]),
        ("sqlite", "PRAGMA cache_size = -2000", [("cache_size", "- 2000", True)]),
    ],
)
def test_a_harmless_setting_is_read_in_each_spelling(dialect, sql, expected):
    assert settings_of(sql, dialect) == expected


@pytest.mark.parametrize(
    ("dialect", "sql"),
    [
        ("postgres", "SET ROLE other"),
        ("postgres", "SET session_replication_role = replica"),
        ("postgres", "SET standard_conforming_strings = off"),
        ("postgres", "SET app.tenant = 2"),
        ("postgres", "SET search_path = mine, pg_catalog"),
        ("postgres", r"SET search_path = mine, E'\x70g_catalog'"),
        ("postgres", "SET TRANSACTION SNAPSHOT '1'"),
        ("postgres", "RESET ALL"),
        ("mysql", "SET GLOBAL time_zone = '+00:00'"),
        ("mysql", "SET @@global.time_zone = '+00:00'"),
        ("mysql", "SET time_zone = (SELECT wipe())"),
        ("mysql", "SET time_zone = 'a', sql_mode = ''"),
        ("mysql", "SET STATEMENT sql_notes = 0 FOR SET sql_notes = 1"),
        ("mysql", "SET sql_notes = NEXT VALUE FOR s"),
        ("sqlite", "PRAGMA writable_schema = ON"),
        ("sqlite", "EXPLAIN PRAGMA foreign_keys = OFF"),
    ],
)
def test_any_other_is_not_taken_for_one(dialect, sql):
    assert settings_of(sql, dialect) == []


def test_the_search_path_lasts_past_a_lost_connection_and_undo_ignores_it(each_postgres, connect):
    store = each_postgres
    store.script(TENANT)
    db = connect(store.url)
    assert done(db.run("SELECT a FROM t; SET search_path TO tenant; SELECT a FROM t")).rows == [("tenant",)]
    store.as_admin(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'executor'"
    )
    write = done(db.run("UPDATE t SET a = 'changed'"))
    done(db.run("RESET search_path"))
    assert done(db.run("SELECT * FROM t, tenant.t u")).rows == [("public", "changed")]
    db.undo(write.id)
    assert store.value("SELECT a FROM tenant.t") == "tenant"
    round_trip(store, db, "UPDATE t SET a = 'one'; SET LOCAL search_path = tenant; UPDATE t SET a = 'other'")
    assert done(db.run("SELECT a FROM t")).rows == [("public",)]


def test_what_a_name_sets_off_is_judged_under_the_search_path(postgres, connect):
    postgres.script(
        f"{TENANT}; CREATE TABLE v (a int); CREATE VIEW tenant.v AS SELECT set_config('a.b', 'c', false)"
    )
    db = connect(postgres.url)
    held(db, "SET search_path = tenant; SELECT * FROM v", "set_config")
    done(db.run("SELECT * FROM v"))
    done(db.run("SET search_path = tenant"))
    held(db, "SELECT * FROM v", "set_config")


def test_a_setting_goes_with_the_script_or_transaction_that_does_not_commit(postgres, connect):
    db, show = connect(postgres.url), "SHOW work_mem"
    default = done(db.run(show)).rows
    assert (
        db.run("SET work_mem = 'much'").exit_code == db.run("SET work_mem = '9MB'; SELECT 1/0").exit_code == 1
    )
    done(db.dry_run("SET work_mem = '9MB'"))
    done(db.run("BEGIN; SET work_mem = '9MB'"))
    assert done(db.run(show)).rows == [("9MB",)]
    done(db.run("ROLLBACK"))
    assert done(db.run(show)).rows == default
    done(db.run("BEGIN; SET work_mem = '9MB'"))
    done(db.run("SET LOCAL work_mem = '7MB'; COMMIT"))
    assert done(db.run(show)).rows == [("9MB",)]


def test_a_setting_may_come_as_a_query(postgres, connect):
    postgres.script(TENANT)
    db = connect(postgres.url)
    assert done(db.run("SELECT set_config('TimeZone', 'Asia/Tokyo', false)")).rows == [("Asia/Tokyo",)]
    done(db.run("SELECT pg_catalog.set_config('search_path', 'tenant, public', false)"))
    assert done(db.run("SELECT a, current_setting('timezone') FROM t")).rows == [("tenant", "Asia/Tokyo")]
    done(db.run("SELECT set_config('search_path', '', false)"))
    assert db.run("SELECT a FROM t").exit_code == 1
    held(db, "SELECT set_config('role', 'clerk', false)")
    held(db, "SELECT set_config('search_path', 'tenant, pg_catalog', false)")


def test_a_timeout_takes_effect_and_cannot_lift_the_policys(postgres, connect):
    db = connect(postgres.url, "read-only")
    assert "statement timeout" in db.run("SET statement_timeout = 50; SELECT pg_sleep(30)").stderr
    assert db.run("SET statement_timeout = 0; SELECT pg_sleep(30)", timeout=0.3).outcome == "timed_out"


def test_the_isolation_level_that_was_asked_for_is_the_one_in_force(postgres, connect):
    postgres.fill("t", 1)
    db, count = connect(postgres.url), "SELECT count(*) FROM t"
    for begin, seen in (("BEGIN", 2), ("BEGIN; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", 1)):
        done(db.run(f"{begin}; {count}"))
        postgres.script("INSERT INTO t VALUES (5, 5)")
        assert done(db.run(f"{count}; COMMIT")).rows == [(seen,)]
        postgres.script("DELETE FROM t WHERE id = 5")


def test_settings_last_on_mysql_and_sqlite(each_mysql, sqlite, connect):
    db = connect(each_mysql.url)
    done(db.run("SET NAMES utf8mb4, time_zone = '+05:00'"))
    assert done(db.run("SELECT @@time_zone")).rows == [("+05:00",)]
    db = connect(sqlite.url)
    done(db.run("PRAGMA foreign_keys = OFF"))
    assert done(db.run("PRAGMA foreign_keys")).rows == [(0,)]
