"""Undo on SQLite, while the application goes on writing."""

import pytest

import executor
from tests.release import on_release, released_code  # noqa: F401
from tests.sql.checks import counts, done, held
from tests.sql.sqlite_dumps import dump, rebuild, undone_exactly
from tests.sql.stores import SHOP

USERS = """
CREATE TABLE users (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, age INTEGER DEFAULT 0 CHECK (age < 200));
CREATE INDEX by_name ON users (name); CREATE TABLE posts (author REFERENCES users (id), title);
INSERT INTO users VALUES (1, 'Ada', 36), (2, 'Bo', 5), (3, 'Cy', 7); INSERT INTO posts VALUES (1, 'a')
"""
ADD = "ALTER TABLE users ADD COLUMN admin INTEGER NOT NULL DEFAULT '0'"
REBUILD = "; ".join(
    rebuild(
        "users", "(id INTEGER PRIMARY KEY AUTOINCREMENT, title, age TEXT)", "id, title, age", "id, name, age"
    )
)
LATER = "INSERT INTO {0} ({1}) VALUES ('Di'); UPDATE {0} SET {1} = 'Al' WHERE id = 1; DELETE FROM {0} WHERE id = 3"


def refused(store, db, result, saying):
    before = dump(store)
    with pytest.raises(executor.UndoConflict, match=saying):
        db.undo(result.id)
    assert dump(store) == before


@pytest.mark.parametrize(
    ("migration", "table", "column", "age"),
    [
        (f"{ADD}; UPDATE users SET admin = 1 WHERE id <> 2", "users", "name", 0),
        ("ALTER TABLE users DROP COLUMN age", "users", "name", 0),
        ("ALTER TABLE users RENAME COLUMN name TO title", "users", "title", 0),
        (
            "ALTER TABLE users RENAME TO people; "
            "ALTER TABLE people RENAME id TO _id; ALTER TABLE people RENAME _id TO id",
            "people",
            "name",
            0,
        ),
        (REBUILD, "users", "title", None),
    ],
    ids=["add", "drop", "rename_column", "rename_table", "rebuild"],
)
def test_rows_that_were_written_after_a_migration_survive_its_undo(
    sqlite, connect, migration, table, column, age
):
    sqlite.script(USERS)
    db, before = connect(sqlite.url), dump(sqlite)
    undone_exactly(sqlite, db, migration)
    result = done(db.run(migration))
    sqlite.script(f"{LATER.format(table, column)}; INSERT INTO posts VALUES (4, 'b')")
    db.undo(result.id)
    assert sqlite.rows("SELECT * FROM users") == [(1, "Al", 36), (2, "Bo", 5), (4, "Di", age)]
    assert sqlite.rows("SELECT * FROM sqlite_sequence") == [("users", 4)]
    assert dump(sqlite)["catalogue"] == before["catalogue"]


def test_the_value_that_a_rebuild_filled_a_column_with_counts_as_its_default(sqlite, connect):
    sqlite.script(USERS)
    db = connect(sqlite.url)
    statements = rebuild(
        "posts", "(author, title, draft NOT NULL)", "author, title, draft", "author, title, 0"
    )
    result = done(db.run("; ".join(statements)))
    sqlite.script("INSERT INTO posts (author, title, draft) VALUES (2, 'b', 1)")
    refused(sqlite, db, result, 'column "draft"')
    sqlite.script("UPDATE posts SET draft = 0")
    db.undo(result.id)
    assert sqlite.rows("SELECT * FROM posts") == [(1, "a"), (2, "b")]


def test_a_migration_is_not_undone_where_later_work_would_be_lost(sqlite, connect):
    db, rename = connect(sqlite.url), "ALTER TABLE users RENAME COLUMN name TO title"
    for migration, later, saying in [
        (ADD, "UPDATE users SET admin = 1 WHERE id = 2", 'column "admin"'),
        (f"{ADD}; UPDATE users SET admin = 1", "UPDATE users SET admin = 2 WHERE id = 2", 'column "admin"'),
        (ADD, "CREATE INDEX later ON users (admin)", "index later"),
        (ADD, "ALTER TABLE users ADD COLUMN more", "altered"),
        (rename, 'CREATE VIEW later AS SELECT "title" FROM users', "view later"),
        (REBUILD, "UPDATE users SET age = '007' WHERE id = 1", "old type would alter"),
        (REBUILD, "INSERT INTO users VALUES (9, 'Di', 300)", "CHECK"),
        (
            "DROP TABLE posts; CREATE TABLE posts (author, title)",
            "INSERT INTO posts VALUES (77, '')",
            "refer to",
        ),
        ("CREATE TABLE tags (id PRIMARY KEY)", "CREATE TABLE uses (tag REFERENCES tags)", "table uses"),
        ("PRAGMA user_version = 4", "PRAGMA user_version = 5", "user_version"),
    ]:
        gone = "".join(f"DROP TABLE IF EXISTS {name};" for name in ("users", "posts", "tags"))
        sqlite.script(f"{gone} DROP VIEW IF EXISTS later; {USERS}")
        result = done(db.run(migration))
        sqlite.script(later)
        refused(sqlite, db, result, saying)


def test_adding_a_column_or_an_index_and_renaming_keep_no_rows(sqlite, connect):
    sqlite.fill("jobs", 3000)
    db = connect(sqlite.url, settings="limits.journal_file_bytes = 200")
    sql = """ALTER TABLE jobs ADD COLUMN state TEXT DEFAULT 1e3; CREATE INDEX states ON jobs (state);
        ALTER TABLE jobs RENAME n TO number; PRAGMA user_version = 2; PRAGMA application_id = -7"""
    assert set(counts(undone_exactly(sqlite, db, sql)).values()) == {(0, 0, 0)}
    held(db, "ALTER TABLE jobs DROP COLUMN n", "limits.journal_file_bytes")


def test_an_index_that_keeps_its_text_and_changes_its_column_is_made_again(sqlite, connect):
    sqlite.script(USERS)
    renames = "ALTER TABLE users RENAME name TO old; ALTER TABLE users RENAME age TO name"
    sql = f"DROP INDEX by_name; {renames}; CREATE INDEX by_name ON users (name)"
    undone_exactly(sqlite, connect(sqlite.url), sql)


def test_counters_go_back_and_so_does_their_table(sqlite, connect):
    sqlite.script("CREATE TABLE t (a)")
    db = connect(sqlite.url)
    undone_exactly(sqlite, db, USERS)
    sqlite.script(USERS)
    undone_exactly(sqlite, db, "INSERT INTO users (name) VALUES ('Di')")
    result = undone_exactly(sqlite, db, "DELETE FROM users WHERE id > 1; DELETE FROM sqlite_sequence")
    assert counts(result) == {"users": (0, 0, 2), "sqlite_sequence": (0, 0, 1)}


def test_a_table_that_needs_the_applications_own_collation_asks(sqlite, connect):
    sqlite.own.create_collation("mine", lambda one, other: 0)
    sqlite.script("CREATE TABLE t (a COLLATE mine)")
    held(connect(sqlite.url), "ALTER TABLE t ADD COLUMN b", "no such collation")


@pytest.mark.parametrize("key", ["id INTEGER PRIMARY KEY", "id TEXT PRIMARY KEY", "id"])
def test_a_conflict_is_judged_by_column_and_a_stamp_is_none(sqlite, connect, key):
    sqlite.script(f"""
        CREATE TABLE users ({key}, name, logins, updated_at, posts); INSERT INTO users VALUES (1, 'old', 0, 0, 0);
        CREATE TRIGGER touch AFTER UPDATE ON users BEGIN UPDATE users SET updated_at = random() WHERE id = NEW.id; END;
        CREATE TABLE posts (author);
        CREATE TRIGGER tally AFTER INSERT ON posts BEGIN UPDATE users SET posts = posts + 1; END""")
    db = connect(sqlite.url)
    result = done(db.run("UPDATE users SET name = 'new'"))
    sqlite.script("UPDATE users SET logins = 1")
    stamp = sqlite.value("SELECT updated_at FROM users")
    db.undo(result.id)
    assert sqlite.rows("SELECT name, logins, updated_at FROM users") == [("old", 1, stamp)]
    for write, later in [
        ("UPDATE users SET name = 'new'", "UPDATE users SET name = 'newer'"),
        ("UPDATE users SET updated_at = 5", "UPDATE users SET logins = 2"),
        ("INSERT INTO posts VALUES (1)", "INSERT INTO posts VALUES (1)"),
        ("INSERT INTO users (id) VALUES (2)", "UPDATE users SET logins = 3"),
    ]:
        result = done(db.run(write))
        sqlite.script(later)
        refused(sqlite, db, result, "changed or deleted later")


def test_a_row_is_not_mistaken_for_another_that_has_its_rowid(sqlite, connect):
    sqlite.script("""
        CREATE TABLE keyless (a, done); INSERT INTO keyless VALUES (0, 0), (1, 0), (2, 1);
        DELETE FROM keyless WHERE a = 0;
        CREATE TABLE keyed (k TEXT PRIMARY KEY, v); INSERT INTO keyed VALUES ('a', 0)""")
    db = connect(sqlite.url)
    first, second = done(db.run("UPDATE keyless SET done = 1")), done(db.run("UPDATE keyed SET v = 1"))
    sqlite.script("DELETE FROM keyed; INSERT INTO keyed VALUES ('b', 1); VACUUM")
    refused(sqlite, db, first, "changed or deleted later")
    refused(sqlite, db, second, "changed or deleted later")


def test_an_undo_brings_back_old_orphans_and_makes_no_others(sqlite, connect):
    sqlite.script(f"{SHOP}; INSERT INTO orders VALUES (8, 77, 0), (9, 77, 0)")
    db = connect(sqlite.url)
    undone_exactly(sqlite, db, "INSERT INTO customers VALUES (77, 'Late'); DELETE FROM orders WHERE id = 8")
    undone_exactly(sqlite, db, "UPDATE customers SET id = 77 WHERE id = 3")
    result = done(db.run("INSERT INTO customers VALUES (4, 'Di'); INSERT INTO orders VALUES (4, 4, 0)"))
    sqlite.script("INSERT INTO orders VALUES (5, 4, 0)")
    refused(sqlite, db, result, "refer to nothing")


SEARCH = """
CREATE TABLE notes (id INTEGER PRIMARY KEY, body);
CREATE VIRTUAL TABLE search USING fts5(body, content = 'notes', content_rowid = 'id');
CREATE TRIGGER added AFTER INSERT ON notes BEGIN INSERT INTO search (rowid, body) VALUES (NEW.id, NEW.body); END;
CREATE TRIGGER gone AFTER DELETE ON notes
    BEGIN INSERT INTO search (search, rowid, body) VALUES ('delete', OLD.id, OLD.body); END;
CREATE VIRTUAL TABLE docs USING fts5(body); CREATE VIRTUAL TABLE older USING fts4(body);
CREATE VIRTUAL TABLE boxes USING rtree(id, low, high);
INSERT INTO notes VALUES (1, 'red fox'); INSERT INTO docs VALUES ('red fox'), ('hen');
INSERT INTO older VALUES ('red fox'); INSERT INTO boxes VALUES (1, 0, 1)
"""


def test_virtual_tables_are_undone_exactly(sqlite, connect):
    db = connect(sqlite.url)
    undone_exactly(sqlite, db, SEARCH)
    sqlite.script(SEARCH)
    for sql, expected in {
        "INSERT INTO notes VALUES (2, 'red hen')": {"notes": (1, 0, 0), "search": (1, 0, 0)},
        "DELETE FROM notes": {"notes": (0, 0, 1), "search": (0, 0, 1)},
        "UPDATE docs SET body = 'x' WHERE rowid = 1; DELETE FROM docs WHERE rowid = 2": {"docs": (0, 1, 1)},
        "INSERT INTO older VALUES ('a'); DELETE FROM boxes": {"older": (1, 0, 0), "boxes": (0, 0, 1)},
        "DROP TABLE docs; DROP TABLE older; DROP TABLE boxes": {
            "docs": (0, 0, 2),
            "older": (0, 0, 1),
            "boxes": (0, 0, 1),
        },
        "DROP TABLE search; CREATE VIRTUAL TABLE search USING fts5(body)": {"search": (0, 0, 1)},
    }.items():
        assert counts(undone_exactly(sqlite, db, sql)) == expected
    held(db, "ALTER TABLE docs RENAME TO papers", "virtual table")


def test_a_full_text_index_that_was_written_since_is_made_again(sqlite, connect):
    sqlite.script(SEARCH)
    db = connect(sqlite.url)
    result = done(
        db.run("DELETE FROM notes; DELETE FROM docs WHERE rowid = 1; INSERT INTO older VALUES ('red')")
    )
    boxes = done(db.run("DELETE FROM boxes"))
    sqlite.script("""
        INSERT INTO notes VALUES (3, 'red ant'); INSERT INTO docs VALUES ('red ant');
        INSERT INTO older VALUES ('red ant'); INSERT INTO boxes VALUES (2, 0, 1)""")
    db.undo(result.id)
    for table in ("search", "docs", "older"):
        assert sqlite.rows(f"SELECT rowid FROM {table} WHERE {table} MATCH 'red'") == [(1,), (3,)]
    refused(sqlite, db, boxes, "virtual table that was written later")


def test_what_the_release_recorded_is_undone(sqlite, connect, on_release):  # noqa: F811
    sqlite.script(f"{SHOP}; {USERS}; INSERT INTO orders VALUES (8, 77, 0)")
    before = sqlite.dump(), sqlite.rows("SELECT * FROM sqlite_sequence")
    writes = [
        *(
            "UPDATE orders SET total = 0; DELETE FROM orders WHERE id = 8",
            "DELETE FROM customers WHERE id = 1",
        ),
        *(
            "DROP TABLE posts; DROP TABLE users",
            "CREATE TABLE more AS SELECT 1 AS a; CREATE INDEX i ON more (a)",
        ),
    ]
    ids = on_release(f"""
        with executor.Database("shop.db", runtime="bubblewrap") as db:
            told = [db.run(sql).id for sql in {writes!r}]
    """)
    db = connect(sqlite.url)
    for id in reversed(ids):
        db.undo(id)
    assert (sqlite.dump(), sqlite.rows("SELECT * FROM sqlite_sequence")) == before
