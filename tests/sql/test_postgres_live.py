"""PostgreSQL beside a running application, and behind a connection pool."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from benchmarks import sql_live
from executor import UndoConflict
from executor.sql.ledger import LedgerEntry
from executor.sql.postgres.capture import RowVersions
from executor.sql.postgres.writes import RowWriter
from tests.sql.checks import done, round_trip, yes
from tests.sql.servers import pgbouncer
from tests.sql.stores import SHOP
from tests.sql.test_postgres_rows import RENAME, USERS
from tests.support import eventually

pytestmark = pytest.mark.timeout(120)

LOG_IN = "UPDATE users SET logins = logins + 1 WHERE id = {}"
NAMES = "SELECT name, logins FROM users WHERE id <= 2 ORDER BY id"
PATIENT = "limits.sql_lock_seconds = 60"


@pytest.fixture
def application(postgres):
    postgres.script(USERS)
    with postgres.server.connect("owner", postgres.name) as connection:
        yield connection


@pytest.fixture
def thread():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def await_a_wait(store):
    eventually(lambda: store.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))


def test_a_write_and_its_undo_take_no_lock_that_an_open_transaction_holds_up(postgres, connect, application):
    application.execute(f"BEGIN; {LOG_IN.format(2)}")
    db = connect(postgres.url, settings="limits.sql_lock_seconds = 0.5")
    round_trip(postgres, db, RENAME)
    application.execute("SELECT FROM users FOR KEY SHARE")
    round_trip(postgres, db, RENAME)


@pytest.mark.parametrize("rows", [0, 9000], ids=["small", "large"])
def test_a_row_that_is_changed_while_the_write_waits_for_it_is_captured_as_it_then_is(
    postgres, connect, application, thread, rows
):
    postgres.script(f"""INSERT INTO users (id) SELECT generate_series(10, {rows});
        CREATE FUNCTION purge() RETURNS int LANGUAGE sql AS 'DELETE FROM users WHERE id = 1 RETURNING id'""")
    db = connect(postgres.url, settings=PATIENT)
    for logins, sql in enumerate(
        [
            f"{RENAME} RETURNING id",
            "DELETE FROM users WHERE id = 1 RETURNING id",
            "INSERT INTO users VALUES (1) ON CONFLICT (id) DO UPDATE SET name = 'new' RETURNING id",
            "SELECT purge()",
        ],
        start=1,
    ):
        received = []
        application.execute(f"BEGIN; {LOG_IN.format(1)}")
        running = thread.submit(db.run, sql, on_rows=lambda _, batch, to=received: to.extend(batch))
        await_a_wait(postgres)
        application.execute(f"{LOG_IN.format(2)}; COMMIT")
        db.undo(done(running.result()).id)
        assert (postgres.rows(NAMES), received) == ([("old", logins)] * 2, [(1,)]), sql


def test_rows_that_are_locked_for_a_second_attempt_are_given_up_rather_than_deadlock(
    postgres, connect, application, thread, monkeypatch
):
    postgres.script("""CREATE TABLE turns (id int PRIMARY KEY); INSERT INTO turns VALUES (1);
        CREATE FUNCTION rename() RETURNS void LANGUAGE sql
            AS $$DELETE FROM turns WHERE id = 1; UPDATE users SET name = 'new' WHERE id = 1$$""")
    lock_first, held_up = RowWriter._lock_first, []

    def between_attempts(self, located, lessons):
        if lessons.rows and not held_up:
            # It takes its locks in the statement's order, and we are about to take the second one first.
            self._session.send("SELECT 1")
            application.execute("BEGIN; SET LOCAL lock_timeout = '20s'; SELECT FROM turns FOR UPDATE")
            found = lock_first(self, located, lessons)
            held_up.append(others.submit(application.execute, f"{LOG_IN.format(1)}; COMMIT"))
            return found
        return lock_first(self, located, lessons)

    monkeypatch.setattr(RowWriter, "_lock_first", between_attempts)
    db = connect(postgres.url, settings=PATIENT)
    with ThreadPoolExecutor(1) as others:
        application.execute(f"BEGIN; {LOG_IN.format(1)}")
        running = thread.submit(db.run, "SELECT rename()")
        await_a_wait(postgres)
        application.execute("COMMIT")
        result = done(running.result())
        held_up[0].result()
    db.undo(result.id)
    assert postgres.rows(NAMES) == [("old", 2), ("old", 0)]


def test_what_others_do_during_capture_is_not_taken_for_ours(postgres, connect, application, monkeypatch):
    postgres.script("""INSERT INTO users (id) VALUES (3), (4);
        CREATE TABLE visits (who int REFERENCES users)""")
    ended_by_us, interfere = RowVersions._ended_by_us, [True]

    def after_the_fetch(self, fetched):
        # Row 2 was fetched with our id on it, for the visit's foreign key.
        if interfere and interfere.pop():
            application.execute(f"{LOG_IN.format(2)}; DELETE FROM users WHERE id = 3")
            application.execute("INSERT INTO users (id) VALUES (5)")
        return ended_by_us(self, fetched)

    monkeypatch.setattr(RowVersions, "_ended_by_us", after_the_fetch)
    db = connect(postgres.url)
    db.undo(
        done(db.run(f"INSERT INTO visits VALUES (2); {RENAME}; {RENAME}; DELETE FROM users WHERE id = 4")).id
    )
    assert postgres.rows("SELECT id, logins FROM users ORDER BY id") == [(1, 0), (2, 1), (4, 0), (5, 0)]


def test_an_undo_gives_its_locks_up_rather_than_deadlock(postgres, connect, application, thread):
    db = connect(postgres.url, settings=PATIENT)
    for first, second in [(1, 2), (2, 1)]:
        result = done(db.run("UPDATE users SET name = 'new'"))
        application.execute(f"BEGIN; SET LOCAL lock_timeout = '900ms'; {LOG_IN.format(first)}")
        undoing = thread.submit(db.undo, result.id)
        await_a_wait(postgres)
        application.execute(f"{LOG_IN.format(second)}; COMMIT")
        undoing.result()
    assert postgres.rows(NAMES) == [("old", 2)] * 2


@pytest.mark.parametrize("sql", ["DELETE FROM users WHERE id = 1", "UPDATE users SET id = 0 WHERE id = 1"])
def test_no_weaker_lock_comes_before_the_statements_own(postgres, connect, application, thread, sql):
    postgres.script("INSERT INTO users (id) SELECT generate_series(10, 9000)")
    db = connect(postgres.url, settings=PATIENT)
    application.execute(
        "BEGIN; SET LOCAL lock_timeout = '900ms'; SELECT FROM users WHERE id = 1 FOR KEY SHARE"
    )
    running = thread.submit(db.run, sql)
    await_a_wait(postgres)
    application.execute(f"{LOG_IN.format(1)}; COMMIT")
    db.undo(done(running.result()).id)
    assert postgres.rows(NAMES) == [("old", 1), ("old", 0)]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""], ids=["key", "no key"])
def test_others_see_the_trigger_as_it_is_and_a_write_that_waits_for_the_undo_finds_its_row(
    postgres, connect, application, thread, monkeypatch, key
):
    postgres.script(
        f"""ALTER TABLE users DROP CONSTRAINT users_pkey, ADD UNIQUE (name, id), ADD n serial {key}"""
    )
    db = connect(postgres.url)
    result, session = done(db.run(RENAME)), db._provider.engine._session
    send, waiting = session.send, []

    def interleave(*commands):
        if commands == ("SET CONSTRAINTS ALL IMMEDIATE",):
            postgres.script(LOG_IN.format(2))
            waiting.append(thread.submit(application.execute, LOG_IN.format(1)))
            await_a_wait(postgres)
        return send(*commands)

    monkeypatch.setattr(session, "send", interleave)
    db.undo(result.id)
    assert waiting[0].result().rowcount == 1
    assert (
        postgres.rows("SELECT name, logins, updated_at > '2021-01-01' FROM users") == [("old", 1, True)] * 2
    )


def test_an_undo_does_not_put_back_a_function_that_was_replaced_meanwhile(
    postgres, connect, application, thread
):
    db = connect(postgres.url, settings=PATIENT)
    result = done(db.run(RENAME))
    newer = "BEGIN NEW.updated_at = clock_timestamp(); RETURN NEW; END"
    application.execute(
        f"BEGIN; CREATE OR REPLACE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS '{newer}'"
    )
    undoing = thread.submit(db.undo, result.id)
    await_a_wait(postgres)
    application.execute("COMMIT")
    undoing.result()
    assert postgres.value("SELECT prosrc FROM pg_proc WHERE proname = 'touch'") == newer
    assert postgres.rows(NAMES) == [("old", 0)] * 2


def test_a_transaction_sees_others_commits_unless_it_asks_for_one_snapshot(postgres, connect, application):
    db = connect(postgres.url)
    with db.transaction() as transaction:
        done(db.run(RENAME))
        application.execute(LOG_IN.format(2))
        assert list(done(db.run(NAMES)).rows) == [("new", 0), ("old", 1)]
        done(db.run("UPDATE users SET name = 'new' WHERE id = 2"))
    db.undo(transaction.id)
    assert postgres.rows(NAMES) == [("old", 0), ("old", 1)]

    done(db.run("BEGIN ISOLATION LEVEL REPEATABLE READ"))
    done(db.run(RENAME))
    application.execute(LOG_IN.format(2))
    assert list(done(db.run(NAMES)).rows) == [("new", 0), ("old", 1)]
    done(db.run("SAVEPOINT a"))
    assert "serialize" in db.run("DELETE FROM users WHERE id = 2").stderr
    done(db.run("ROLLBACK TO a"))
    db.undo(done(db.run("COMMIT")).id)
    assert postgres.rows(NAMES) == [("old", 0), ("old", 2)]


def test_nothing_is_left_on_a_pools_connections(each_postgres, connect):
    store = each_postgres
    store.script(SHOP + USERS)
    state = """SELECT (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_cursors),
        (SELECT count(*) FROM pg_settings WHERE source = 'session' AND name <> 'application_name'),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'), to_regclass('pg_temp.left_over')"""
    with (
        pgbouncer(store.server, store.name) as url,
        psycopg.connect(url, prepare_threshold=None) as application,
    ):

        def state_of_a_connection():
            row = application.execute(state).fetchone()
            application.rollback()
            return row

        clean, db = state_of_a_connection(), connect(url, approver=yes)
        done(db.run("SET search_path = public; SET work_mem = '9MB'; SET TIME ZONE 'Asia/Tokyo'"))
        for sql in ["DELETE FROM customers WHERE id = 1", RENAME]:
            # Its open transaction keeps the connection that we had, so each call gets another.
            application.execute("SELECT 1")
            result = done(db.run(sql))
            application.rollback()
            db.undo(result.id)
            assert state_of_a_connection() == clean
        with db.transaction() as transaction:
            done(db.run("DELETE FROM notes WHERE about = ?", [1]))
            assert list(done(db.run("SELECT count(*) FROM notes")).rows) == [(1,)]
        db.undo(transaction.id)
        assert "RESET search_path" in db.run("VACUUM").stderr
        done(db.run("RESET search_path"))
        for sql in [
            "VACUUM",
            "SELECT pg_advisory_lock(1), set_config('enable_sort', 'off', false)",
            "PREPARE p AS SELECT 1",
            "CREATE TEMPORARY TABLE left_over (a int)",
        ]:
            done(db.run(sql))
            assert state_of_a_connection() == clean, sql
    assert store.value("SELECT count(*) FROM notes") == 3
    assert not connect(store.url)._provider.engine._session.pooled


@pytest.mark.parametrize(("server", "schema"), [("postgres", "plain"), ("postgres18", "triggers")])
def test_pgbench_loses_no_transaction_to_writes_and_undos(request, server, schema):
    store = request.getfixturevalue(server)
    figures = sql_live.measure(store, store.url, schema, 25, clients=2, alone_seconds=0)
    assert figures["beside"]["transactions"] and not figures["beside"]["failed"]
    assert figures["ours"]["undone"] >= 15
    assert (figures["ours"]["failed"], figures["ours"]["wrongly_conflicted"], figures["adds_up"]) == (
        0,
        0,
        True,
    )


def test_a_write_that_waits_for_a_row_which_the_undo_replaces_is_not_lost(
    postgres, connect, thread, monkeypatch
):
    postgres.script("CREATE TABLE tally (name text, n int); INSERT INTO tally VALUES ('a', 1), ('b', 1)")
    db, begin_undo, waiting = connect(postgres.url), LedgerEntry.begin_undo, []
    result = done(db.run("UPDATE tally SET n = 2"))

    def write_meanwhile(record, token):
        if not waiting:
            waiting.append(thread.submit(application.execute, "UPDATE tally SET n = n + 10 WHERE name = 'a'"))
            await_a_wait(postgres)
        begin_undo(record, token)

    monkeypatch.setattr(LedgerEntry, "begin_undo", write_meanwhile)
    with postgres.server.connect("owner", postgres.name) as application:
        with pytest.raises(UndoConflict):
            db.undo(result.id)
        assert waiting[0].result().rowcount == 1
    assert postgres.rows("SELECT * FROM tally ORDER BY 1") == [("a", 12), ("b", 2)]
