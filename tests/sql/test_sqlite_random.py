"""Seeded random migrations and writes on SQLite. Each is first tried on a plain connection, which must agree."""

import os
import random
import re
import sqlite3
from contextlib import closing, suppress

import pytest

import executor
from tests.sql.checks import done
from tests.sql.sqlite_dumps import dump, rebuild

SEEDS = range(int(os.environ.get("SQLITE_SEEDS", 3)))
START = """
CREATE TABLE t1 (id INTEGER PRIMARY KEY AUTOINCREMENT, a TEXT, b REAL DEFAULT 2, c);
CREATE TABLE t2 (id INT PRIMARY KEY, up REFERENCES t1 (id) ON DELETE CASCADE ON UPDATE CASCADE, a, b TEXT);
CREATE TABLE t3 (up REFERENCES t2 ON DELETE SET NULL, a COLLATE NOCASE, b NUMERIC);
CREATE TABLE t4 (id TEXT COLLATE NOCASE, a, b, twice AS (a || a), PRIMARY KEY (id, a)) WITHOUT ROWID;
CREATE INDEX i1 ON t1 (a); CREATE TABLE audit (what);
CREATE TRIGGER g1 AFTER DELETE ON t2 BEGIN INSERT INTO audit VALUES (OLD.id); END;
INSERT INTO t1 VALUES (1, 'x', 1, 1.0), (2, NULL, 0.5, x'00'), (4, '07', NULL, -0.0), (9, 'z', 9e999, 1);
INSERT INTO t2 VALUES (7, 1, 1, 'p'), (3, 1, 2, 'q'), (5, 2, NULL, NULL), (2, 66, 'orphan', ''), (NULL, 4, 1, 1);
INSERT INTO t3 VALUES (0, 0, 0), (7, 'same', 1), (7, 'same', 1), (7, 'SAME', 1), (55, NULL, 2.5);
INSERT INTO t4 VALUES ('k', 1, 1), ('K', 2, CAST(x'ff' AS TEXT)), ('m', 1, NULL);
DELETE FROM t1 WHERE id = 9; DELETE FROM t3 WHERE up = 0; ANALYZE
"""
VALUES = [
    "1",
    "2",
    "3",
    "4",
    "7",
    "NULL",
    "1.0",
    "'x'",
    "'X'",
    "'07'",
    "x'ff'",
    "CAST(x'c3' AS TEXT)",
    "1e18",
]
TYPES = ["", "TEXT", "INTEGER", "REAL", "TEXT COLLATE NOCASE"]


def rebuilt(rng, table, columns, fresh):
    kept = [column for column in columns if rng.random() < 0.85] or columns
    names = [f"{fresh}_{n}" if rng.random() < 0.15 else column for n, column in enumerate(kept)]
    parts = [f"{name} {rng.choice(TYPES)}" for name in names]
    key = rng.choice(["", "TEXT PRIMARY KEY", "INTEGER PRIMARY KEY", "INTEGER PRIMARY KEY AUTOINCREMENT"])
    parts[0] = f"{names[0]} {key}"
    if rng.random() < 0.4:
        parts.append(f"{fresh} DEFAULT {rng.choice(['1', '(random() * 0)'])}")
    definition = f"({', '.join(parts)})" + (" WITHOUT ROWID" if "TEXT" in key and rng.random() < 0.5 else "")
    values = [rng.choice(["{}"] * 5 + ["coalesce({}, 5)", "{} || 'x'"]).format(column) for column in kept]
    where = rng.choice(["", "", "LIMIT 2", f"ORDER BY {kept[-1]} DESC"])
    names, values = ", ".join(names), ", ".join(values)
    return rng.choice(
        [
            *[rebuild(table, definition, names, values, where)] * 3,
            [
                *(f"ALTER TABLE {table} RENAME TO {fresh}", f"CREATE TABLE {table} {definition}"),
                *(f"INSERT INTO {table} ({names}) SELECT {values} FROM {fresh}", f"DROP TABLE {fresh}"),
            ],
            [
                *(f"CREATE TABLE {fresh} AS SELECT * FROM {table}", f"DROP TABLE {table}"),
                f"CREATE TABLE {table} {definition}",
                *(f"INSERT INTO {table} ({names}) SELECT {values} FROM {fresh}", f"DROP TABLE {fresh}"),
            ],
        ]
    )


def some_statements(rng, model):
    objects = model.execute("SELECT type, name FROM sqlite_master WHERE name NOT LIKE 'sqlite%'").fetchall()
    fresh = f"n{rng.randrange(10**6)}"
    tables = [name for kind, name in objects if kind == "table"]
    table = rng.choice(tables)
    columns = [row[1] for row in model.execute(f"PRAGMA table_info({table})")]
    column, other, value = rng.choice(columns), rng.choice(columns), rng.choice(VALUES)
    row = ", ".join(rng.choice(VALUES) for _ in columns)
    kind, name = rng.choice(objects)
    if rng.random() < 0.2:
        return rebuilt(rng, table, columns, fresh)
    choices = [
        *[f"{rng.choice(['INSERT', 'REPLACE'])} INTO {table} ({', '.join(columns)}) VALUES ({row})"] * 4,
        *[f"UPDATE {table} SET {column} = {value} WHERE {other} {rng.choice('<>=')} {rng.randint(1, 4)}"] * 3,
        f"UPDATE OR REPLACE {table} SET {column} = {column} + 1",
        *[f"DELETE FROM {table} WHERE {column} IS {value}"] * 2,
        *[f"ALTER TABLE {table} ADD COLUMN {fresh} {rng.choice(TYPES)} DEFAULT {rng.choice(VALUES[:-2])}"]
        * 2,
        *[f"ALTER TABLE {table} DROP COLUMN {column}"] * 2,
        f"ALTER TABLE {table} RENAME COLUMN {column} TO {rng.choice([fresh, 'a', 'b', 'rowid'])}",
        f"ALTER TABLE {table} RENAME TO {rng.choice([fresh, 't1', 't2', 't3'])}",
        f"CREATE {rng.choice(['', 'UNIQUE'])} INDEX {fresh} ON {table} ({column})",
        f"CREATE VIEW {fresh} AS SELECT {column} FROM {table}",
        f"CREATE TRIGGER {fresh} AFTER UPDATE ON {table} BEGIN UPDATE {table} SET {column} = {other}; END",
        f"CREATE TABLE {fresh} (id INTEGER PRIMARY KEY AUTOINCREMENT, up REFERENCES {table} ON DELETE CASCADE)",
        *[f"DROP {kind} {name}"] * 2 * (kind != "table" or len(tables) > 3),
        f"PRAGMA user_version = {rng.randint(1, 9)}",
        f"PRAGMA foreign_keys = {rng.choice(['ON', 'OFF', 'OFF'])}",
        f"PRAGMA legacy_alter_table = {rng.choice(['ON', 'OFF'])}",
    ]
    return [rng.choice(choices)]


def apply(model, statements):
    """On a plain connection, where only DROP TABLE differs from ours."""
    for statement in statements:
        (keys,) = model.execute("PRAGMA foreign_keys").fetchone()
        drops = statement.lower().startswith("drop table")
        model.executescript(
            f"PRAGMA foreign_keys = OFF; {statement}; PRAGMA foreign_keys = {keys}" if drops else statement
        )


def clone(model):
    twin = sqlite3.connect(":memory:", isolation_level=None)
    model.backup(twin)
    for name in ("foreign_keys", "legacy_alter_table"):
        twin.execute(f"PRAGMA {name} = {model.execute(f'PRAGMA {name}').fetchone()[0]}")
    return twin


def a_migration(rng, model):
    """Statements that SQLite takes. They are applied to the model."""
    script = ["PRAGMA foreign_keys = ON", "PRAGMA legacy_alter_table = OFF"]
    apply(model, script)
    for _ in range(rng.randint(1, 8)):
        statements = some_statements(rng, model)
        with closing(clone(model)) as trial:
            try:
                apply(trial, statements)
                # With a key that matches no index, whether a write fails depends on how it is compiled.
                trial.execute("PRAGMA foreign_key_check").fetchall()
            except sqlite3.Error:
                continue
        apply(model, statements)
        script += statements
    return script


class Model:
    def __init__(self, path):
        self.path, self.own = path, sqlite3.connect(path, isolation_level=None)
        self.own.executescript(f"PRAGMA synchronous = OFF; {START}")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_migrations_do_what_sqlite_does_and_are_undone_to_identical_dumps(sqlite, connect, seed):
    sqlite.script(START)
    rng, model, history = random.Random(seed), Model(sqlite.folder / "model.db"), []
    db = connect(sqlite.url, settings="[gate]\nlarge_write = 'run'")
    with closing(model.own):
        for _ in range(12):
            before, script = dump(sqlite), a_migration(rng, model.own)
            if rng.random() < 0.7:
                result = db.run(";\n".join(script))
            else:
                for statement in ["BEGIN", *script, "SAVEPOINT s"]:
                    done(db.run(statement))
                with closing(clone(model.own)) as trial:
                    db.run(";\n".join(a_migration(rng, trial)))
                done(db.run("ROLLBACK TO s"))
                result = db.run("COMMIT")
            assert result.exit_code == 0 and dump(sqlite) == dump(model), (
                script,
                result.reason,
                result.stderr,
            )
            if dump(sqlite) != before:
                assert result.undoable, script
                history.append((result.id, before, script))
    assert len(history) > 5
    for id, before, script in reversed(history):
        db.undo(id)
        assert dump(sqlite) == before, script


def write_later(rng, store, mark):
    """As the application would: it adds a row or changes a value, with a number that is nowhere else."""
    with closing(sqlite3.connect(store.path, isolation_level=None)) as own, suppress(sqlite3.Error):
        tables = own.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        )
        (table,) = rng.choice(tables.fetchall())
        column = rng.choice([row[1] for row in own.execute(f"PRAGMA table_info({table})")])
        first = f"{column} IS (SELECT min({column}) FROM {table})"
        writes = [
            f"INSERT INTO {table} ({column}) VALUES ({mark})",
            f"UPDATE {table} SET {column} = {mark} WHERE {first}",
        ]
        own.executescript(f"PRAGMA synchronous = OFF; {rng.choice(writes)}")


def marks(found):
    """The numbers from `write_later` that are in the rows of a dump."""
    rows = [
        row
        for name, rows in found.items()
        if name.startswith("rows of") and "sqlite_" not in name
        for row in rows
    ]
    return {mark for row in rows for mark in re.findall(r"\b77\d{5}000\b", row)}


@pytest.mark.parametrize("seed", SEEDS)
def test_an_undo_after_random_later_writes_keeps_them_all_or_changes_nothing(sqlite, connect, seed):
    sqlite.script(START)
    rng, db, undone = random.Random(seed), connect(sqlite.url, settings="[gate]\nlarge_write = 'run'"), 0
    for round in range(15):
        with closing(sqlite3.connect(sqlite.path)) as own, closing(clone(own)) as model:
            before, script = dump(sqlite), a_migration(rng, model)
        result = done(db.run(";\n".join(script)))
        if result.state != "committed":
            continue
        old_marks = marks(dump(sqlite))
        for number in range(2):
            write_later(rng, sqlite, f"77{round:03}{number:02}000")
        later = dump(sqlite)
        try:
            db.undo(result.id)
        except executor.UndoConflict:
            assert dump(sqlite) == later, script
        else:
            now, undone = dump(sqlite), undone + 1
            assert marks(later) - old_marks <= marks(now), script
            assert (now["catalogue"], now["sound"]) == (before["catalogue"], [("ok",)]), script
    assert undone > 3
