"""MariaDB and MySQL beside an application, and over the calls of one transaction."""

import multiprocessing
import os
import random
import threading
import time
from contextlib import closing

import pymysql
import pytest

import executor
from executor.sql.mysql.session import MysqlSession
from tests.callers import PATIENCE, on_a_thread
from tests.sql.checks import counts, done, round_trip
from tests.sql.stores import SHOP
from tests.support import eventually

pytestmark = pytest.mark.timeout(120)

TOTALS = "SELECT id, total FROM orders ORDER BY id"


@pytest.fixture
def shop(each_mysql):
    each_mysql.script(f"{SHOP} SET innodb_lock_wait_timeout = 1")
    return each_mysql


@pytest.fixture
def application(shop):
    with closing(shop.server.connect(shop.name)) as connection:
        yield connection.cursor().execute


def is_waiting(store):
    # The server renews this table only if it has not been read for a tenth of a second.
    time.sleep(0.15)
    return store.rows("SELECT 1 FROM information_schema.innodb_trx WHERE trx_state = 'LOCK WAIT'")


@pytest.mark.parametrize("isolation", ["REPEATABLE READ", "READ COMMITTED"])
def test_what_others_committed_after_our_snapshot_is_neither_taken_nor_missed(shop, connect, isolation):
    db = connect(shop.url)
    done(db.run(f"SET TRANSACTION ISOLATION LEVEL {isolation}; BEGIN; SELECT * FROM orders"))
    shop.script("""UPDATE orders SET total = 11 WHERE id = 1; UPDATE orders SET total = 31 WHERE id = 3;
        UPDATE orders SET total = 21 WHERE id = 2; INSERT INTO orders VALUES (4, 3, 40), (5, 3, 50);
        INSERT INTO notes VALUES (4, 'late'), (2, 'other'); INSERT INTO customers VALUES (4, 'Di')""")
    before = shop.dump()
    assert done(db.run(TOTALS)).rows[0] == (1, 10 if isolation == "REPEATABLE READ" else 11)
    done(db.run("UPDATE orders SET total = total + 1 WHERE id = 1"))
    # To our snapshot, this leaves the row as it was.
    done(db.run("UPDATE orders SET total = 30 WHERE total = 31"))
    done(db.run("DELETE FROM customers WHERE id = 3"))
    done(db.run("UPDATE customers SET name = 'x' WHERE name = concat('Di', left(rand(), 0))"))
    result = done(db.run("COMMIT"))
    assert counts(result) == {"customers": (0, 1, 1), "orders": (0, 2, 2), "notes": (0, 1, 0)}
    db.undo()
    assert shop.dump() == before


def test_capture_locks_no_more_than_the_statement_does(shop, connect, application):
    shop.script("""INSERT INTO customers VALUES (10, 'j'), (20, 't');
        INSERT INTO orders VALUES (10, 10, 0), (20, 20, 0); SET innodb_lock_wait_timeout = 0""")
    probes = [
        f"SELECT * FROM {table} WHERE id = {id} FOR UPDATE NOWAIT"
        for table in ("customers", "orders")
        for id in (1, 2, 3, 10, 20)
    ]
    if "MariaDB" in shop.value("SELECT version()"):
        # Only MariaDB can try an insert and not wait.
        probes += [
            f"INSERT INTO orders VALUES ({id}, {of}, 0)" for id in (7, 15, 30) for of in (1, 2, 3, 10, 20)
        ]
        probes += [f"INSERT INTO customers VALUES ({id}, '{name}')" for id in (7, 15, 30) for name in "Akz"]

    def blocked():
        found = set()
        for probe in probes:
            try:
                shop.script("BEGIN")
                shop.script(probe)
            except pymysql.OperationalError:
                found.add(probe)
            shop.script("ROLLBACK")
        return found

    db = connect(shop.url)
    for sql in [
        "DELETE FROM customers WHERE id = 10",
        "UPDATE orders o JOIN customers c ON c.id = o.customer SET total = 1 WHERE o.id = 10",
        "UPDATE customers SET id = id, name = 'x' WHERE id = 1",
        "UPDATE customers SET id = 12 WHERE id = 10",
        "INSERT IGNORE INTO customers VALUES (2, 'again'), (12, 'l')",
        "INSERT INTO orders VALUES (10, 2, 0), (12, 2, 0) ON DUPLICATE KEY UPDATE total = 5",
    ]:
        application("BEGIN")
        application(sql)
        bare = blocked()
        application("ROLLBACK")
        done(db.run(f"BEGIN; {sql}"))
        assert bare and blocked() <= bare, sql
        done(db.run("ROLLBACK"))


def test_an_undo_gives_way_to_a_transaction_that_it_would_deadlock_with(shop, connect, application):
    db = connect(shop.url)
    result = done(db.run("UPDATE orders SET total = 0"))
    application("BEGIN")
    application("UPDATE orders SET customer = 3 WHERE id = 3")
    undoing = on_a_thread(db.undo, result.id)
    time.sleep(0.3)
    application("UPDATE orders SET customer = 3 WHERE id = 1")
    application("COMMIT")
    undoing.result(PATIENCE)
    assert shop.rows("SELECT customer, total FROM orders ORDER BY id") == [(3, 10), (1, 20), (3, 30)]


def test_a_write_and_its_undo_pass_a_transaction_that_is_open_on_other_rows(shop, connect, application):
    db = connect(shop.url, settings="limits.sql_lock_seconds = 1")
    application("BEGIN")
    application("UPDATE orders SET total = 0 WHERE id = 3")
    application("INSERT INTO notes VALUES (NULL, 'open')")
    for sql in [
        "UPDATE orders SET total = 1 WHERE id IN (1, 2)",
        "INSERT INTO orders VALUES (8, 1, 0), (9, 1, 0)",
    ]:
        round_trip(shop, db, sql)
    application("ROLLBACK")


def test_after_a_deadlock_nothing_runs_outside_the_transaction(shop, connect, application):
    db = connect(shop.url)
    done(db.run("BEGIN; SAVEPOINT a; UPDATE orders SET total = 0 WHERE id = 1"))
    # The victim is the one that has written less.
    for sql in ["BEGIN", "UPDATE notes SET body = 'x'", "UPDATE orders SET total = 1 WHERE id > 1"]:
        application(sql)
    waiting = on_a_thread(application, "UPDATE orders SET total = 1 WHERE id = 1")
    eventually(lambda: is_waiting(shop))
    assert "Deadlock" in db.run("UPDATE orders SET total = 0 WHERE id = 2").stderr
    waiting.result(PATIENCE)
    application("ROLLBACK")
    for sql in ["ROLLBACK TO a; DELETE FROM orders", "DELETE FROM orders", "COMMIT"]:
        assert db.run(sql).exit_code != 0
    assert shop.rows(TOTALS) == [(1, 10), (2, 20), (3, 30)]
    round_trip(shop, db, "DELETE FROM orders")


def test_a_savepoint_takes_back_counts_and_captured_rows(shop, connect):
    shop.fill("many", 1000)
    db, before = connect(shop.url, settings="limits.sql_rows = 10"), shop.dump()
    for sql in ["BEGIN", "UPDATE orders SET total = 1", "SAVEPOINT a", "DELETE FROM customers"]:
        done(db.run(sql))
    assert db.run("INSERT INTO orders VALUES (1, 9, 0)").exit_code == 1
    done(db.run("ROLLBACK TO a"))
    assert done(db.run("SELECT a.id FROM many a, many b, many c")).truncated
    done(db.run("DELETE FROM orders WHERE id = 3"))
    assert counts(done(db.run("COMMIT"))) == {"orders": (0, 3, 1), "notes": (0, 1, 0)}
    db.undo()
    assert shop.dump() == before


def test_the_server_ends_an_idle_transaction_and_leaves_an_idle_connection(shop, connect):
    idle = connect(shop.url)
    done(idle.run("DELETE FROM notes", timeout=0.9))
    connection = idle._provider.engine._session
    db = connect(shop.url, settings="limits.sql_idle_seconds = 0.2")
    done(db.run("BEGIN; UPDATE orders SET total = 0"))
    shop.script("SET innodb_lock_wait_timeout = 20; UPDATE orders SET total = total + 1")
    assert db.run("COMMIT").exit_code == 1 and shop.rows(TOTALS) == [(1, 11), (2, 21), (3, 31)]
    assert connection.rows("SELECT @@wait_timeout = @@global.wait_timeout") == [(1,)]


def test_the_last_insert_id_is_the_statements_own(shop, connect):
    shop.script("""CREATE TABLE t (id serial); CREATE TABLE audit (id serial) AUTO_INCREMENT = 50;
        CREATE TRIGGER seen AFTER INSERT ON t FOR EACH ROW INSERT INTO audit VALUES ()""")
    assert done(connect(shop.url).run("INSERT INTO t VALUES (); SELECT last_insert_id()")).rows == [(1,)]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_around_commit_restores_nothing_twice(shop, connect):
    def crash(sql, commits):
        MysqlSession.commit = lambda self: (commits and self.rows("COMMIT"), os._exit(9))
        db = executor.Database(shop.url)
        db.run(sql) if sql else db.undo()

    def crashed(*arguments):
        process = multiprocessing.get_context("fork").Process(target=crash, args=arguments)
        process.start()
        process.join()
        assert process.exitcode == 9

    db, before = connect(shop.url), shop.dump()
    crashed("DELETE FROM notes", False)
    with pytest.raises(executor.UndoConflict, match="in doubt"):
        db.undo()
    crashed("DELETE FROM notes", True)
    assert shop.value("SELECT count(*) FROM notes") == 0
    crashed("", True)
    with pytest.raises(executor.UndoConflict, match="in doubt"):
        db.undo()
    assert shop.dump() == before


def test_a_busy_application_loses_no_work_and_no_transaction(shop, connect):
    shop.script("""CREATE TABLE accounts (id int PRIMARY KEY, theirs int, ours int);
        INSERT INTO accounts VALUES (1, 0, 0), (2, 0, 0), (3, 0, 0), (4, 0, 0)""")
    db, rng, finished = connect(shop.url), random.Random(3), threading.Event()

    def work():
        with closing(shop.server.connect(shop.name)) as connection:
            transactions = 0
            while not finished.wait(0.003):
                pair = sorted(random.Random(transactions).sample(range(1, 5), 2))
                connection.begin()
                for id in pair:
                    connection.cursor().execute(f"UPDATE accounts SET theirs = theirs + 1 WHERE id = {id}")
                connection.commit()
                transactions += 1
            return transactions

    workers = [on_a_thread(work) for _ in range(2)]
    try:
        for _ in range(15):
            result = done(db.run(f"UPDATE accounts SET ours = ours + 1 WHERE id <= {rng.randint(1, 4)}"))
            db.undo(result.id)
    finally:
        finished.set()
    transactions = sum(worker.result(PATIENCE) for worker in workers)
    assert shop.rows("SELECT sum(theirs), sum(ours) FROM accounts") == [(2 * transactions, 0)]
