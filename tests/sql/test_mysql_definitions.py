"""Undo of the statements that commit by themselves on MariaDB and MySQL."""

import multiprocessing
import os

import pymysql
import pytest

import executor
from executor.sql.engine import Cancelled
from executor.sql.ledger import EntryWriter, LedgerEntry
from executor.sql.mysql.definitions.rebuild import Rebuild
from tests.sql.checks import counts, done, held, round_trip, yes
from tests.sql.mysql_checks import Exactly, conflicts

TABLES = """
CREATE TABLE teams (id int PRIMARY KEY, name varchar(9) DEFAULT 'it''s', UNIQUE (name)) COLLATE utf8mb4_unicode_ci;
CREATE TABLE audit (id int AUTO_INCREMENT PRIMARY KEY);
CREATE TABLE `odd ``one` (
    id int AUTO_INCREMENT PRIMARY KEY, team int, boss int, body text CHARSET latin1 COMMENT 'why é?',
    kind enum('a', 'b') COLLATE utf8mb4_bin, note varchar(9), seen timestamp NULL DEFAULT '2020-06-01 12:00:00',
    twice int AS (id2 * 2) STORED, id2 int INVISIBLE, CHECK (team > 0), KEY by_note (note(3) DESC), FULLTEXT (body),
    KEY by_kind (kind), FOREIGN KEY (team) REFERENCES teams (id) ON DELETE CASCADE,
    CONSTRAINT above FOREIGN KEY (boss) REFERENCES `odd ``one` (id) ON DELETE CASCADE
) COLLATE utf8mb4_unicode_ci ROW_FORMAT=COMPACT COMMENT 'kept';
CREATE TABLE parts (a int, b int) PARTITION BY HASH (a) PARTITIONS 2;
INSERT INTO teams VALUES (1, 'x'), (2, 'y'); INSERT INTO parts VALUES (1, 1), (1, 1), (2, NULL);
INSERT INTO `odd ``one` (id, team, boss, body, id2) VALUES (1, 1, NULL, 'é', 4), (2, 2, 1, NULL, 5), (90, 1, 1, '', 6);
DELETE FROM `odd ``one` WHERE id = 90;
"""
ODD = "`odd ``one`"


@pytest.fixture
def store(each_mysql):
    each_mysql.script(TABLES)
    return Exactly(each_mysql, with_counters=True)


def add_triggers(store, definer):
    start = f"CREATE DEFINER = {definer} TRIGGER"
    store.script(f"""SET sql_mode = 'PIPES_AS_CONCAT';
        {start} second BEFORE UPDATE ON {ODD} FOR EACH ROW SET new.note = 'it''s' || 'é\\\\' /* on */;
        {start} first BEFORE UPDATE ON {store.name}.{ODD} FOR EACH ROW PRECEDES second SET new.note = '';
        {start} logged AFTER INSERT ON {ODD} FOR EACH ROW BEGIN INSERT INTO audit VALUES (-new.id); END""")


def test_drop_table_and_truncate_are_undone_to_identical_definitions_and_rows(store, connect):
    add_triggers(store, store.name)
    db = connect(store.url)
    done(db.run("SET time_zone = '+03:00'"))
    for sql, expected in {
        f"DROP TABLE {ODD}": {"odd `one": 2},
        f"DROP TABLE IF EXISTS nowhere, {ODD}, {store.name}.teams, audit CASCADE": {
            "odd `one": 2,
            "teams": 2,
            "audit": 0,
        },
        "DROP TABLE parts": {"parts": 3},
        "TRUNCATE parts": {"parts": 3},
        f"TRUNCATE TABLE {ODD}": {"odd `one": 2},
        "SET foreign_key_checks = 0; DROP TABLE teams; SET foreign_key_checks = 1": {"teams": 2},
    }.items():
        assert counts(round_trip(store, db, sql)) == {table: (0, 0, rows) for table, rows in expected.items()}
    store.script(f"UPDATE {ODD} SET kind = 'a'")
    assert store.rows(f"SELECT DISTINCT note FROM {ODD}") == [("it'sé\\",)]
    store.script("DELETE FROM teams WHERE id = 1")
    assert store.rows(f"SELECT id FROM {ODD}") == []
    db.undo(done(db.run("DROP TABLE IF EXISTS nowhere")).id)


def test_a_drop_that_would_fail_half_way_drops_nothing(store, connect):
    db, before = connect(store.url), store.dump()
    for sql in ["DROP TABLE parts, nowhere", "DROP TABLE parts, teams", "TRUNCATE teams"]:
        assert (db.run(sql).exit_code, store.dump()) == (1, before)


def test_what_could_not_be_made_again_asks_with_its_count(store, connect):
    add_triggers(store, "root@localhost")
    store.script("""CREATE TABLE faces (face enum('😀', 'x')); INSERT INTO faces VALUES (1);
        INSERT INTO audit VALUES (1), (2);
        CREATE TABLE plain (a int) ENGINE MyISAM; INSERT INTO plain VALUES (1);
        CREATE TRIGGER bent BEFORE INSERT ON parts FOR EACH ROW SET new.b = rand() * 1e9;
        CREATE TRIGGER kept BEFORE UPDATE ON parts FOR EACH ROW SET new.b = old.b""")
    db, before = connect(store.url), store.dump()
    for sql, saying in {
        f"DROP TABLE {ODD}": "only its definer",
        "DROP TABLE faces": "a default or a member",
        "DROP TABLE plain": "no plain InnoDB table",
        "TRUNCATE parts": "trial of the undo",
    }.items():
        assert held(db, sql, saying).counts[0].deleted
    small = connect(store.url, settings="limits.journal_file_bytes = 20")
    held(small, "DROP TABLE audit", "journal_file_bytes")
    assert store.dump() == before
    assert not done(connect(store.url, approver=yes).run("DROP TABLE faces")).undoable


def test_no_row_slips_in_between_the_copy_and_the_statement(store, connect, monkeypatch):
    seal, refused = EntryWriter.seal, []

    def write_and_seal(*arguments):
        with pytest.raises(pymysql.OperationalError, match="imeout") as caught:
            store.script("INSERT INTO parts VALUES (7, 7)")
        refused.append(caught)
        seal(*arguments)

    store.script("SET lock_wait_timeout = 1")
    monkeypatch.setattr(EntryWriter, "seal", write_and_seal)
    round_trip(store, connect(store.url), "TRUNCATE parts")
    assert refused


def test_later_work_survives_or_is_a_conflict_and_nothing_is_left_behind(store, connect):
    db = connect(store.url)
    result = done(db.run("TRUNCATE parts"))
    store.script("INSERT INTO parts VALUES (1, 1)")
    db.undo(result.id)
    assert store.value("SELECT count(*) FROM parts") == 4
    store.script("CREATE TABLE more (id int PRIMARY KEY); INSERT INTO more VALUES (1)")
    for write, later in [
        ("TRUNCATE more", "INSERT INTO more VALUES (1)"),
        ("DROP TABLE parts, more", "CREATE VIEW more AS SELECT 1"),
        (f"DROP TABLE {ODD}", "DELETE FROM teams WHERE id = 2"),
    ]:
        conflicts(store, db, write, later)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_undo_that_is_stopped_or_crashes_half_way_can_be_made_again(store, connect, monkeypatch):
    def crash():
        LedgerEntry.begin_undo = lambda *_: os._exit(9)
        executor.Database(store.url).undo()

    def stop(*_):
        raise Cancelled

    add_triggers(store, store.name)
    db, before = connect(store.url), store.dump()
    done(db.run(f"DROP TABLE {ODD}"))
    dropped = store.dump()
    with monkeypatch.context() as patch, pytest.raises(executor.JournalError, match="nothing was changed"):
        patch.setattr(Rebuild, "_add_triggers", stop)
        db.undo()
    assert store.dump() == dropped
    process = multiprocessing.get_context("fork").Process(target=crash)
    process.start()
    process.join()
    assert process.exitcode == 9 and "odd `one" not in store.dump()
    db.undo()
    assert store.dump() == before


def test_schema_changes_that_lose_nothing_are_undone(store, connect):
    store.script(f"CREATE DEFINER = {store.name} VIEW named AS SELECT name, 'é' AS e FROM teams")
    db = connect(store.url)
    for sql in [
        "CREATE TABLE more (id serial, team int, engine text, FOREIGN KEY (team) REFERENCES teams (id)) ENGINE=InnoDB",
        "CREATE TABLE IF NOT EXISTS more LIKE teams",
        "CREATE VIEW more AS SELECT * FROM teams",
        "DROP VIEW named",
        "CREATE UNIQUE INDEX more ON teams (name, id)",
        f"CREATE INDEX more ON {ODD} (team, note)",
        f"DROP INDEX by_note ON {ODD}",
        f"ALTER TABLE {ODD} DROP FOREIGN KEY above, DROP KEY by_kind",
        "ALTER TABLE audit ADD CONSTRAINT more FOREIGN KEY (id) REFERENCES teams (id), ADD CHECK (1 > 0)",
        "ALTER TABLE teams ADD COLUMN a int NOT NULL FIRST, ADD b json, ADD c datetime DEFAULT now(), ADD KEY (a)",
        "ALTER TABLE teams ALTER COLUMN name DROP DEFAULT",
        f"ALTER TABLE {ODD} RENAME COLUMN note TO remark",
        f"ALTER TABLE {ODD} RENAME INDEX by_note TO more",
        f"ALTER TABLE {ODD} RENAME TO more",
        "RENAME TABLE parts TO more, audit TO parts, more TO audit",
    ]:
        round_trip(store, db, sql)
    before = store.dump()
    db.undo(done(db.run("CREATE TABLE IF NOT EXISTS audit (a int)")).id)
    for sql in [
        "ALTER TABLE teams DROP COLUMN name",
        "ALTER TABLE teams ADD a int, MODIFY name char(1)",
        "ALTER TABLE parts ADD id serial",
        "ALTER TABLE parts ADD a2 char(36) DEFAULT (uuid())",
        "ALTER TABLE audit DROP INDEX `PRIMARY`",
        "CREATE TABLE more AS SELECT * FROM teams",
        "CREATE TABLE more (a int) ENGINE MyISAM",
        "CREATE OR REPLACE VIEW named AS SELECT 1",
    ]:
        held(db, sql, "undo does not cover")
    assert store.dump() == before


def test_later_work_on_a_schema_change_is_a_conflict(store, connect):
    db = connect(store.url)
    for write, later in [
        ("CREATE TABLE a (id int)", "INSERT INTO a VALUES (1)"),
        ("CREATE TABLE b (id int)", "CREATE INDEX later ON b (id)"),
        (
            "CREATE TABLE c (id int PRIMARY KEY)",
            "CREATE TABLE d (id int, FOREIGN KEY (id) REFERENCES c (id))",
        ),
        ("CREATE TABLE e (id int)", "CREATE VIEW f AS SELECT * FROM e"),
        ("ALTER TABLE teams ADD g int DEFAULT 1", "UPDATE teams SET g = NULL WHERE id = 2"),
        ("ALTER TABLE audit ADD h int", "INSERT INTO audit VALUES (1, 1)"),
        ("ALTER TABLE parts ADD i int", "CREATE VIEW j AS SELECT i FROM parts"),
        ("DROP INDEX name ON teams", "UPDATE teams SET name = 'same'"),
        ("RENAME TABLE a TO k", "CREATE TABLE a (id int)"),
    ]:
        conflicts(store, db, write, later)
    result = done(db.run("ALTER TABLE teams ADD l int DEFAULT 1"))
    store.script("INSERT INTO teams (id) VALUES (3)")
    db.undo(result.id)
    assert store.value("SELECT count(*) FROM teams") == 3
