"""Undo, on the engines that have it."""

import multiprocessing
import os
import random

import pytest

import executor
from tests.sql.checks import counts, done, held, round_trip, yes
from tests.sql.stores import SHOP

ANY_SIZE = "[gate]\nlarge_write = 'run'"


@pytest.fixture(params=["sqlite", "postgres"])
def shop(request):
    store = request.getfixturevalue(request.param)
    store.script(SHOP)
    return store


def test_each_kind_of_write_is_undone_exactly(shop, connect):
    db = connect(shop.url)
    for sql in [
        "INSERT INTO customers VALUES (4, 'Di')",
        "UPDATE orders SET total = total + 1",
        "UPDATE customers SET id = 9 WHERE id = 1",
        "UPDATE customers SET name = 'x' WHERE id = 1; UPDATE customers SET name = 'Al' WHERE id = 1",
        "DELETE FROM customers",
        "DELETE FROM notes WHERE body = 'same'",
        "INSERT INTO notes VALUES (1, 'same')",
        "INSERT INTO orders VALUES (1, 3, 0), (7, 3, 0) ON CONFLICT (id) DO UPDATE SET total = -1",
        "WITH few AS (SELECT 1 AS id) DELETE FROM orders WHERE id IN (SELECT id FROM few) RETURNING *",
        "INSERT INTO customers VALUES (5, 'E'); INSERT INTO orders VALUES (5, 5, 1); "
        "DELETE FROM customers WHERE id > 1",
        "DROP TABLE notes",
        "DROP TABLE notes; DROP TABLE orders",
        "CREATE TABLE archive AS SELECT * FROM orders; DELETE FROM orders",
        "CREATE TABLE tags (id integer PRIMARY KEY, name text UNIQUE); INSERT INTO tags VALUES (1, 'a')",
        "CREATE INDEX by_total ON orders (total); CREATE VIEW totals AS SELECT total FROM orders",
    ]:
        round_trip(shop, db, sql)


def random_statement(rng):
    id, other, number = rng.randint(1, 8), rng.randint(1, 8), rng.randint(0, 40)
    return rng.choice(
        [
            f"INSERT INTO customers VALUES ({id}, 'c{number}') ON CONFLICT DO NOTHING",
            f"INSERT INTO customers VALUES ({id}, 'c{number}') ON CONFLICT (id) DO UPDATE SET name = excluded.name",
            f"INSERT INTO orders SELECT {id}, min(id), {number} FROM customers WHERE true ON CONFLICT DO NOTHING",
            f"INSERT INTO notes SELECT id, 'n{other}' FROM orders WHERE id <= {id}",
            f"UPDATE customers SET id = {other} WHERE id = {id}",
            f"UPDATE orders SET total = {number} WHERE id % 3 = {id % 3}",
            f"UPDATE orders SET customer = (SELECT max(id) FROM customers) WHERE id > {id}",
            f"UPDATE notes SET body = 'n{other}' WHERE about >= {id}",
            f"DELETE FROM customers WHERE id = {id}",
            f"DELETE FROM orders WHERE total < {number // 3}",
            f"DELETE FROM notes WHERE about IS NULL OR about = {id}",
        ]
    )


def test_seeded_random_writes_are_undone_to_identical_tables(shop, connect):
    rng, db, history = random.Random(5), connect(shop.url, settings=ANY_SIZE), []
    for _ in range(70):
        before = shop.dump()
        result = db.run("; ".join(random_statement(rng) for _ in range(rng.randint(1, 4))))
        assert result.outcome == "completed", result
        if result.exit_code == 0:
            assert result.undoable
            history.append((result.id, before))
        else:
            assert shop.dump() == before
    assert len(history) > 50
    for id, before in reversed(history):
        db.undo(id)
        assert shop.dump() == before


@pytest.mark.parametrize(
    ("write", "later"),
    [
        ("UPDATE orders SET total = 0", "UPDATE orders SET total = 5 WHERE id = 2"),
        ("UPDATE notes SET body = 'x'", "DELETE FROM notes WHERE about = 3"),
        ("DELETE FROM customers WHERE id = 1", "INSERT INTO customers VALUES (1, 'New')"),
        ("DELETE FROM customers WHERE id = 3", "INSERT INTO customers VALUES (4, 'Cy')"),
        ("DELETE FROM orders WHERE id = 2", "DELETE FROM customers WHERE id = 1"),
        ("INSERT INTO customers VALUES (4, 'Di')", "INSERT INTO orders VALUES (4, 4, 1)"),
        ("DELETE FROM notes", "DROP TABLE notes"),
        ("CREATE TABLE more (a integer)", "INSERT INTO more VALUES (1)"),
        ("CREATE TABLE more (a integer)", "CREATE INDEX later ON more (a)"),
        ("DROP TABLE notes", "CREATE TABLE notes (a integer)"),
    ],
)
def test_later_work_is_a_conflict_and_nothing_changes(shop, connect, write, later):
    db = connect(shop.url)
    result = done(db.run(write))
    shop.script(later)
    before = shop.dump()
    with pytest.raises(executor.UndoConflict, match="Nothing was changed") as caught:
        db.undo(result.id)
    assert shop.dump() == before and caught.value.paths


def test_later_work_on_other_rows_is_kept(shop, connect):
    db = connect(shop.url)
    result = done(db.run("DELETE FROM notes; UPDATE orders SET total = CASE id WHEN 1 THEN 0 ELSE total END"))
    shop.script("INSERT INTO notes VALUES (2, 'later'); UPDATE orders SET total = 99 WHERE id = 2")
    db.undo(result.id)
    assert shop.rows("SELECT total FROM orders ORDER BY id") == [(10,), (99,), (30,)]
    assert shop.value("SELECT count(*) FROM notes") == 4


def test_undo_walks_back_once_and_says_what_it_cannot_do(shop, connect):
    db, before = connect(shop.url, approver=yes), shop.dump()
    first, second = done(db.run("DELETE FROM notes")), done(db.run("UPDATE orders SET total = 0"))
    later_process = connect(shop.url)
    assert [later_process.undo().undoes for _ in range(2)] == [(second.id,), (first.id,)]
    assert shop.dump() == before and all(entry.undone for entry in db.log())
    for id, saying in [(first.id, "already"), (None, "left to undo"), ("../x", "no committed write")]:
        with pytest.raises(executor.JournalError, match=saying):
            db.undo(id)
    uncovered = {"sqlite": "ANALYZE", "postgres": "CREATE TYPE span AS RANGE (subtype = time)"}.get(
        shop.dialect, "ALTER TABLE notes ADD COLUMN extra integer"
    )
    held(later_process, uncovered, "undo does not cover")
    assert not done(db.run(uncovered)).undoable
    with pytest.raises(executor.JournalError, match="cannot be undone"):
        db.undo()


def test_a_write_whose_copy_does_not_fit_asks(shop, connect):
    shop.fill("jobs", 90)
    settings = "limits.journal_file_bytes = 200"
    db = connect(shop.url, settings=settings)
    for sql in ["DELETE FROM jobs", "DROP TABLE jobs"]:
        assert counts(held(db, sql, "limits.journal_file_bytes")) == {"jobs": (0, 0, 90)}
    result = done(connect(shop.url, settings=settings, approver=yes).run("DELETE FROM jobs"))
    assert not result.undoable and not result.changes[0].undoable


def test_a_write_of_many_rows_is_undone(shop, connect):
    shop.fill("jobs", 6000)
    round_trip(
        shop,
        connect(shop.url, settings=ANY_SIZE),
        "UPDATE jobs SET n = -n; DELETE FROM jobs WHERE id % 3 = 0",
    )


def crash(url, sql, when):
    """Dies just before or after the COMMIT of a write, or of an undo."""
    db = executor.Database(url, runtime="bubblewrap")
    engine = db._provider.engine
    committer = getattr(engine, "_session", engine)
    commit = committer.commit

    def die():
        if when == "after":
            commit()
        os._exit(9)

    committer.commit = die
    db.run(sql) if sql else db.undo()


def crashed(*arguments):
    process = multiprocessing.get_context("fork").Process(target=crash, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 9


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_around_commit_loses_nothing_and_restores_nothing_twice(shop, connect):
    before, db = shop.dump(), connect(shop.url)
    crashed(shop.url, "DELETE FROM notes", "before")
    shop.script("UPDATE notes SET body = body")  # waits until the dead one's locks are gone
    with pytest.raises(executor.JournalError):
        db.undo(db.log()[0].id)
    assert shop.dump() == before

    crashed(shop.url, "DELETE FROM notes", "after")
    assert shop.value("SELECT count(*) FROM notes") == 0
    id = db.log()[0].id
    crashed(shop.url, "", "after")
    assert shop.dump() == before
    with pytest.raises(executor.JournalError):
        db.undo(id)
    assert shop.dump() == before


def test_nothing_is_committed_if_the_record_cannot_be_kept(shop, connect, monkeypatch):
    def full(fd):
        raise OSError(28, "No space left on device")

    db, before = connect(shop.url), shop.dump()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(executor.JournalError, match="No space"):
        db.run("DELETE FROM notes")
    assert shop.dump() == before
