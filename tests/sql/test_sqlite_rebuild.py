"""SQLite's table rebuild, and foreign keys."""

import sqlite3
import sys

import pytest

from executor.sql.sqlite.worker.connection import Connection
from executor.sql.sqlite.worker.transaction import Transaction
from tests.sql.checks import counts, done, held
from tests.sql.sqlite_dumps import dump, rebuild, undone_exactly

BLOG = """
CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE posts (id INTEGER PRIMARY KEY, author REFERENCES users ON DELETE CASCADE);
CREATE TABLE likes (author REFERENCES users ON DELETE SET NULL);
CREATE TABLE bills (author REFERENCES users);
INSERT INTO users VALUES (1, 'Ada'), (2, 'Bo'), (3, 'Cy');
INSERT INTO posts VALUES (1, 1), (2, 2); INSERT INTO likes VALUES (1); INSERT INTO bills VALUES (2);
"""
USERS = rebuild("users", "(id INTEGER NOT NULL PRIMARY KEY, name TEXT NOT NULL)", "id, name")
POSTS = rebuild(
    "posts", "(id INTEGER PRIMARY KEY, author NOT NULL REFERENCES users ON DELETE CASCADE)", "id, author"
)
OFF, ON = "PRAGMA foreign_keys = OFF", "PRAGMA foreign_keys = ON"
TOOLS = {
    "alembic": [*USERS, *POSTS],
    "prisma": [
        *("INSERT INTO users VALUES (4, 'Di')", "PRAGMA defer_foreign_keys = ON", OFF),
        *(*USERS, *POSTS, ON, "PRAGMA defer_foreign_keys = OFF"),
    ],
    # It turns the keys on again after its first table.
    "drizzle": [OFF, *POSTS, ON, *USERS],
    "rename_first": [
        *("PRAGMA legacy_alter_table = ON", "ALTER TABLE users RENAME TO users__old"),
        "CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT NOT NULL)",
        *("INSERT INTO users SELECT * FROM users__old", "DROP TABLE users__old"),
    ],
}


def children(store):
    return [store.rows(f"SELECT * FROM {table}") for table in ("posts", "likes", "bills")]


@pytest.mark.parametrize("tool", TOOLS)
def test_a_rebuild_keeps_child_rows_however_it_is_sent(sqlite, connect, tool):
    sqlite.script(f"{BLOG}; INSERT INTO posts VALUES (3, 77)")
    db, statements = connect(sqlite.url), TOOLS[tool]
    before, kept = dump(sqlite), children(sqlite)
    for calls in (["; ".join(statements)], ["BEGIN", *statements, "COMMIT"], statements):
        results = [done(db.run(call)) for call in calls]
        assert children(sqlite) == kept
        assert "name TEXT NOT NULL" in sqlite.value("SELECT sql FROM sqlite_master WHERE name = 'users'")
        assert sqlite.rows("SELECT \"table\" FROM pragma_foreign_key_list('likes')") == [("users",)]
        for result in reversed(results):
            if result.state == "committed":
                db.undo(result.id)
        assert dump(sqlite) == before


def test_foreign_keys_are_on_unless_the_setting_is_off_also_inside_a_transaction(sqlite, connect):
    sqlite.script(BLOG)
    db = connect(sqlite.url)
    for sql in ["INSERT INTO posts VALUES (9, 9)", "DELETE FROM users WHERE id = 2"]:
        assert "FOREIGN KEY" in db.run(sql).stderr
    empty = "CREATE TABLE more (author REFERENCES users); INSERT INTO more SELECT author + 50 FROM posts"
    assert "FOREIGN KEY" in db.run(empty).stderr
    script = f"DELETE FROM users WHERE id = 1; {OFF}; DELETE FROM users WHERE id = 2; PRAGMA foreign_keys"
    result = undone_exactly(sqlite, db, script)
    assert counts(result) == {"users": (0, 0, 2), "posts": (0, 0, 1), "likes": (0, 1, 0)}
    assert result.rows == done(db.run("PRAGMA foreign_keys")).rows == [(0,)]
    undone_exactly(sqlite, db, "INSERT INTO posts VALUES (9, 9)")
    assert "FOREIGN KEY" in db.run(f"DELETE FROM likes; {ON}; INSERT INTO posts VALUES (9, 9)").stderr


def test_dropping_a_parent_deletes_no_child_and_a_key_that_forbids_it_still_does(sqlite, connect):
    sqlite.script(BLOG)
    db = connect(sqlite.url)
    assert "rows of bills refer to users" in db.run("DROP TABLE users").stderr
    result = undone_exactly(sqlite, db, "DROP TABLE users; DROP TABLE bills")
    assert counts(result) == {"users": (0, 0, 3), "bills": (0, 0, 1)}
    assert counts(undone_exactly(sqlite, db, f"{OFF}; DROP TABLE users")) == {"users": (0, 0, 3)}


def test_a_rebuild_counts_only_the_rows_that_it_changes_or_loses(sqlite, connect):
    sqlite.fill("jobs", 5000)
    sqlite.script(
        "UPDATE jobs SET n = NULL WHERE id < 7; CREATE TABLE keyless AS SELECT n FROM jobs WHERE id > 2"
    )
    sqlite.script("DELETE FROM keyless WHERE n = 100")
    db, text = (
        connect(sqlite.url, settings="limits.journal_file_bytes = 400_000"),
        "(id TEXT PRIMARY KEY, m TEXT)",
    )
    for table, statements, expected in [
        ("jobs", rebuild("jobs", text, "id, m", "id, n"), (0, 0, 0)),
        (
            "jobs",
            rebuild("jobs", "(id INTEGER PRIMARY KEY, n NOT NULL)", "id, n", "id, coalesce(n, 0)"),
            (0, 7, 0),
        ),
        ("jobs", rebuild("jobs", "(id INTEGER PRIMARY KEY, n)", "id, n", where="WHERE id >= 30"), (0, 0, 30)),
        ("keyless", rebuild("keyless", "(n, more DEFAULT 1)", "n"), (0, 0, 0)),
    ]:
        assert counts(undone_exactly(sqlite, db, "; ".join(statements))) == {table: expected}
    losing = rebuild("jobs", text, "id, m", "id, n", where="WHERE id < 1000")
    assert counts(held(db, "; ".join(losing), "delete 4,000 of the 5,000 rows")) == {"jobs": (0, 0, 4000)}


def test_a_python_that_cannot_switch_keys_in_a_transaction_still_keeps_children(sqlite, monkeypatch):
    sqlite.script(BLOG)
    kept, connection = children(sqlite), Connection(str(sqlite.path), "rw", 1, lambda: False)
    switch = "setconfig" if sys.version_info >= (3, 12) else "_configure"
    monkeypatch.setattr(Connection, switch, lambda *_: None)
    transaction = Transaction(lambda mode: connection, set)
    for statement in [*USERS, *POSTS]:
        list(transaction.write(statement, [], {}))
    mark = transaction.savepoint()
    with pytest.raises(sqlite3.NotSupportedError, match="before the first write"):
        list(transaction.write("DELETE FROM users", [], {"foreign_keys": "OFF"}))
    transaction.roll_back_to(mark)
    assert connection.value("PRAGMA foreign_keys") == 1
    transaction.finish()
    transaction.commit()
    connection.close()
    assert children(sqlite) == kept
