import shutil

import pytest

import executor
from tests.sql.checks import counts, done, round_trip, yes
from tests.sql.stores import SHOP


def test_it_runs_in_a_verified_sandbox_on_each_runtime(sqlite, connect, runtime):
    sqlite.script(f"PRAGMA journal_mode = WAL; {SHOP}")
    result = round_trip(sqlite, connect(sqlite.path, runtime=runtime), "DELETE FROM customers")
    assert result.contained and result.verification.runtime == runtime


def test_where_locks_would_not_cross_it_is_a_child_process_and_says_so(sqlite, connect):
    sqlite.script(SHOP)
    result = round_trip(
        sqlite, connect(sqlite.url, settings='sandbox.observer = "guest"'), "DELETE FROM customers"
    )
    assert (result.verified, result.contained, result.verification.runtime) == (True, False, "process")


def test_the_authorizer_stands_even_where_policy_and_person_agree(sqlite, connect):
    sqlite.script(SHOP)
    db, before = connect(sqlite.url, settings='gate.external_write = "run"', approver=yes), sqlite.dump()
    for sql in [
        *("ATTACH '/data/other.db' AS x", "VACUUM INTO '/data/copy.db'", "PRAGMA writable_schema = ON"),
        *("PRAGMA query_only = OFF", "SELECT load_extension('x')", "SELECT fts3_tokenizer('simple')"),
    ]:
        assert "is not allowed" in db.run(sql).stderr, sql
    assert sqlite.dump() == before and [path.name for path in sqlite.folder.iterdir()] == ["shop.db"]
    for sql in ["VACUUM", "ANALYZE", "PRAGMA user_version = 3", "PRAGMA journal_mode = WAL"]:
        assert done(db.run(sql)).state == "committed"
    for sql in ["ALTER TABLE notes RENAME TO memos", "DELETE FROM memos; ALTER TABLE memos DROP COLUMN body"]:
        done(db.run(sql))


def test_ordinary_reads_pass_the_authorizer(sqlite, connect):
    sqlite.script(f"""{SHOP}; CREATE VIRTUAL TABLE docs USING fts5(body); INSERT INTO docs VALUES ('a b');
        CREATE VIRTUAL TABLE boxes USING rtree(id, low, high); CREATE VIRTUAL TABLE old USING fts4(body)""")
    db = connect(sqlite.url, "read-only")
    for sql in [
        *(
            "SELECT value, '{}' ->> 'a' FROM json_each('[1]')",
            "PRAGMA table_info(orders)",
            "PRAGMA user_version",
        ),
        *(
            "SELECT highlight(docs, 0, '[', ']') FROM docs WHERE docs MATCH 'a' ORDER BY rank",
            "SELECT * FROM boxes",
        ),
        *("SELECT * FROM old WHERE old MATCH 'a'", "SELECT * FROM pragma_table_info('notes')"),
        *(
            "SELECT sqrt(4), date('now'), rank() OVER () WHERE 'a' LIKE 'A'",
            "EXPLAIN QUERY PLAN SELECT * FROM notes",
        ),
    ]:
        done(db.run(sql))


def test_every_value_and_key_comes_back_exact(sqlite, connect):
    sqlite.script("""
        CREATE TABLE "odd ""name" (a, rowid TEXT, b REAL, twice AS (b * 2), c BLOB);
        INSERT INTO "odd ""name" VALUES (1, 'a' || char(0) || '☃', 0.1 + 0.2, x'00ff'), (1.0, '', 9e999, x''),
            (9223372036854775807, NULL, 1, '1'), (-0.0, NULL, 5e-324, NULL), (NULL, NULL, NULL, NULL);
        CREATE TABLE keyed (k TEXT COLLATE NOCASE, j, v, PRIMARY KEY (j, k)) WITHOUT ROWID;
        INSERT INTO keyed VALUES ('a', 1, 1), ('b', 1, 2);
        CREATE TABLE nulls (k TEXT PRIMARY KEY, v); INSERT INTO nulls VALUES (NULL, 1), (NULL, 2);
        CREATE TABLE tree (id INTEGER PRIMARY KEY AUTOINCREMENT,
            up REFERENCES tree ON DELETE CASCADE ON UPDATE CASCADE);
        INSERT INTO tree VALUES (1, NULL), (2, 1), (3, 2), (9, NULL); DELETE FROM tree WHERE id = 9;
        CREATE INDEX ups ON tree (up)""")
    db = connect(sqlite.url)
    for sql in [
        *(
            'DELETE FROM "odd ""name"',
            'UPDATE "odd ""name" SET a = 1, _rowid_ = _rowid_ + 50',
            "DELETE FROM nulls",
        ),
        *("UPDATE keyed SET k = upper(k)", "DELETE FROM tree WHERE id = 1", "UPDATE tree SET id = id + 100"),
        *("DROP TABLE keyed", "DROP INDEX ups"),
    ]:
        round_trip(sqlite, db, sql)
    sqlite.script("UPDATE sqlite_sequence SET seq = 500")
    round_trip(sqlite, db, "DROP TABLE tree")
    assert sqlite.value("SELECT seq FROM sqlite_sequence") == 500
    sqlite.script("INSERT INTO nulls VALUES ('bad', CAST(x'ff' AS TEXT))")
    assert done(db.run("SELECT v FROM nulls WHERE k = 'bad'")).rows == [("\udcff",)]
    sqlite.own.text_factory = lambda text: text.decode(errors="surrogateescape")
    round_trip(sqlite, db, "DELETE FROM nulls")


@pytest.mark.parametrize("with_triggers", [False, True])
def test_rows_that_replace_and_triggers_change_are_undone(sqlite, connect, with_triggers):
    sqlite.script(
        f"{SHOP}; CREATE TABLE latest (k UNIQUE ON CONFLICT REPLACE, v); INSERT INTO latest VALUES (1, 1)"
    )
    if with_triggers:
        sqlite.script("""
            CREATE TABLE audit (what); CREATE VIEW names AS SELECT name FROM customers;
            CREATE TRIGGER touch AFTER UPDATE ON orders
                BEGIN UPDATE orders SET total = total + 1 WHERE id = NEW.id; END;
            CREATE TRIGGER stamp AFTER INSERT ON orders BEGIN UPDATE orders SET total = 0 WHERE id = NEW.id; END;
            CREATE TRIGGER gone BEFORE DELETE ON orders BEGIN INSERT INTO audit VALUES (OLD.id); END;
            CREATE TRIGGER via INSTEAD OF DELETE ON names BEGIN DELETE FROM customers WHERE name = OLD.name; END""")
    db = connect(sqlite.url)
    replaced = round_trip(sqlite, db, "REPLACE INTO customers VALUES (2, 'Ada')")
    assert counts(replaced)["customers"] == (1, 0, 2) and counts(replaced)["orders"] == (0, 0, 3)
    for sql in [
        *("UPDATE OR REPLACE customers SET name = 'Bo' WHERE id = 1", "INSERT INTO latest VALUES (1, 2)"),
        *("UPDATE OR IGNORE customers SET name = 'Z'", "UPDATE orders SET total = 5", "DROP TABLE customers"),
        *("INSERT INTO orders VALUES (8, 1, 8)", *["DELETE FROM names", "DROP VIEW names"] * with_triggers),
    ]:
        round_trip(sqlite, db, sql)


def test_rows_that_broke_a_foreign_key_before_can_be_put_back(sqlite, connect):
    sqlite.script(f"{SHOP}; INSERT INTO orders VALUES (8, 77, 0)")
    db = connect(sqlite.url)
    round_trip(sqlite, db, "DELETE FROM orders WHERE id = 8")
    round_trip(sqlite, db, "INSERT INTO customers VALUES (77, 'Late')")


def test_a_file_that_is_missing_or_no_database_is_an_error(project, connect):
    (project / "text.db").write_text("not a database, " * 20)
    for name, saying in [("none.db", "not a file"), ("text.db", "not a database")]:
        with pytest.raises(executor.DatabaseUnavailable, match=saying):
            connect(f"sqlite:///{project / name}")
    assert not (project / "none.db").exists()


def test_a_file_that_was_replaced_is_opened_anew(sqlite, connect):
    sqlite.script(SHOP)
    shutil.copy(sqlite.path, sqlite.folder / "backup?#%.db")
    db = connect(sqlite.url)
    done(db.run("DELETE FROM notes"))
    done(connect(sqlite.folder / "backup?#%.db").run("DELETE FROM notes WHERE about = 3"))
    (sqlite.folder / "backup?#%.db").replace(sqlite.path)
    assert done(db.run("SELECT count(*) FROM notes")).rows == [(2,)]


def test_a_key_that_is_written_and_stays_or_changes_only_its_form_is_undone(sqlite, connect):
    sqlite.script("""
        CREATE TABLE pairs (a, b TEXT COLLATE NOCASE, v, PRIMARY KEY (a, b)) WITHOUT ROWID;
        INSERT INTO pairs VALUES (1, 'x', 0), (2, 'x', 0), (3, 'y', 0)""")
    db = connect(sqlite.url)
    for sql in [
        *("UPDATE pairs SET a = a, b = b, v = 1", "UPDATE pairs SET a = a * 1.0", "UPDATE pairs SET b = 'X'"),
        "UPDATE pairs SET a = 9 WHERE a = 1; UPDATE pairs SET a = 1 WHERE a = 2; DELETE FROM pairs WHERE a = 9",
    ]:
        round_trip(sqlite, db, sql)
