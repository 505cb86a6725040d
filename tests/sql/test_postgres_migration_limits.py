"""Migrations beside a live application: later work, locks, cost, and what undo says that it cannot cover."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import executor
from tests.release import on_release, released_code  # noqa: F401
from tests.sql.checks import counts, done, held, yes
from tests.sql.servers import pgbouncer
from tests.support import eventually

ITEMS = """
CREATE TYPE mood AS ENUM ('calm', 'glad');
CREATE TABLE items (id int PRIMARY KEY, name text NOT NULL, note text DEFAULT 'none', price numeric(6,2), mood mood);
INSERT INTO items VALUES (1, 'a', 'first', 1.25, 'calm'), (2, 'b', NULL, 2.75, NULL), (3, 'c', 'third', 3, 'glad');
CREATE TABLE log (what text, n int); INSERT INTO log VALUES ('x', 1), ('y', 2);
CREATE TABLE counted (id int GENERATED ALWAYS AS IDENTITY, n int); INSERT INTO counted (n) VALUES (1);
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'fired'; END$$;
"""
BIG = """
CREATE TABLE big (id int PRIMARY KEY, name varchar(40), empty text, n int) WITH (autovacuum_enabled = off);
INSERT INTO big SELECT n, md5(n::text), NULL, n FROM generate_series(1, 30000) n
"""
ROUND = "ALTER TABLE items ALTER price TYPE numeric(9,0)"
ADD_TOKEN = "ALTER TABLE items ADD token uuid DEFAULT gen_random_uuid()"
INSERT = "INSERT INTO items (id, name) VALUES (4, 'd')"


# Each is a migration, later work, and the same work as it would have been done without the migration.
KEPT = [
    (
        "ALTER TABLE items DROP note",
        f"{INSERT}; UPDATE items SET name = 'z'; DELETE FROM items WHERE id = 3",
        None,
    ),
    (
        "ALTER TABLE items DROP note",
        "ALTER TABLE items ADD more serial; CREATE INDEX ON items (price); CREATE VIEW v AS SELECT price FROM items;"
        "GRANT SELECT (price) ON items TO clerk; COMMENT ON VIEW v IS 'later'",
        None,
    ),
    ("ALTER TABLE log DROP what", "INSERT INTO log (n) VALUES (3)", None),
    ("ALTER TABLE log ALTER n TYPE numeric", "UPDATE log SET what = 'z'", None),
    ("ALTER TABLE counted DROP id", "INSERT INTO counted (n) VALUES (3)", None),
    ("ALTER TABLE items RENAME name TO title", "UPDATE items SET title = 'z'", "UPDATE items SET name = 'z'"),
    (ROUND, f"UPDATE items SET price = 7 WHERE id = 1; {INSERT}; UPDATE items SET name = 'z'", None),
    ("ALTER TABLE items ALTER id TYPE text", "INSERT INTO items (id, name) VALUES ('4', 'd')", None),
    (
        "ALTER TABLE items ADD a int DEFAULT 1, ADD b timestamptz DEFAULT now(), ADD c serial, ADD d int",
        INSERT,
        None,
    ),
    (ADD_TOKEN, "DELETE FROM items WHERE id = 1; UPDATE items SET name = 'z'", None),
    ("ALTER TYPE mood ADD VALUE 'sad'", "UPDATE items SET mood = 'glad'; CREATE TABLE more (m mood[])", None),
    ("TRUNCATE items", INSERT, None),
    ("COMMENT ON TABLE items IS 'ours'", "GRANT SELECT ON items TO clerk", None),
]


def test_later_work_survives_the_undo(postgres18, connect):
    store, db = postgres18, connect(postgres18.url)
    for migration, later, without_it in KEPT:
        dumps = []
        for is_migrated in (False, True):
            store.script(f"DROP SCHEMA public CASCADE; CREATE SCHEMA public; {ITEMS}")
            id = done(db.run(migration)).id if is_migrated else None
            store.script(later if is_migrated else without_it or later)
            store.script(
                "CREATE TRIGGER refuse BEFORE INSERT OR UPDATE OR DELETE ON items EXECUTE FUNCTION refuse()"
            )
            if is_migrated:
                db.undo(id)
            dumps.append(store.pg_dump())
        assert dumps[0] == dumps[1], migration


CONFLICTS = [
    ("ALTER TABLE items DROP name", "INSERT INTO items (id) VALUES (4)", "null values"),
    ("ALTER TABLE items DROP note", "ALTER TABLE items ADD note int", "made again"),
    ("ALTER TABLE items DROP note", "ALTER TABLE items ALTER id TYPE numeric(3,1)", "rows were to be found"),
    ("ALTER TABLE log DROP what", "UPDATE log SET n = 5 WHERE n = 1", "no key"),
    (ROUND, "UPDATE items SET price = 12345678 WHERE id = 1", "convert back"),
    ("ALTER TABLE items ALTER id TYPE text", "UPDATE items SET id = '007' WHERE id = '1'", "convert back"),
    (
        "ALTER TABLE items ALTER price TYPE int USING price * 100",
        "UPDATE items SET price = 500",
        "convert back",
    ),
    (
        "ALTER TABLE items ALTER price TYPE numeric(6,2) USING price * 2",
        "UPDATE items SET price = 5",
        "convert back",
    ),
    ("ALTER TABLE items ADD a int", "UPDATE items SET a = 1 WHERE id = 1", "stored later"),
    ("ALTER TABLE items ADD a int DEFAULT 1", "UPDATE items SET a = NULL WHERE id = 1", "stored later"),
    ("ALTER TABLE items ADD a date DEFAULT now()", "UPDATE items SET a = '2001-01-01'", "stored later"),
    ("ALTER TABLE items ADD a serial", "UPDATE items SET a = 2 WHERE id = 1", "stored later"),
    (ADD_TOKEN, "UPDATE items SET token = gen_random_uuid() WHERE id = 1", "stored later"),
    ("ALTER TABLE items ADD a int", "CREATE INDEX later ON items (a)", "index public.later depends"),
    ("ALTER TABLE items ADD a int", "CREATE VIEW later AS SELECT a FROM items", "depend on it"),
    ("ALTER TYPE mood ADD VALUE 'secret'", "UPDATE items SET mood = 'secret'", "does not fit"),
    (
        "CREATE MATERIALIZED VIEW m AS TABLE items; ALTER TYPE mood ADD VALUE 'sad'",
        "DELETE FROM items",
        "refresh it first",
    ),
    ("CREATE TABLE more (a int)", "INSERT INTO more VALUES (1)", "rows that were added"),
    ("CREATE TABLE more (a int)", "ALTER TABLE more ADD b int", "depends on"),
    ("CREATE TABLE more AS TABLE log", "UPDATE more SET n = 9 WHERE n = 1", "changed later"),
    ("CREATE VIEW v AS SELECT 1 AS a", "CREATE OR REPLACE VIEW v AS SELECT 2 AS a", "altered later"),
    ("DROP TABLE log", "CREATE TABLE log (a int)", "made again"),
    ("TRUNCATE items", "INSERT INTO items (id, name) VALUES (1, 'again')", "duplicate key"),
    ("ALTER TABLE items DROP CONSTRAINT items_pkey", "UPDATE items SET id = 1", "unique index"),
]


def test_an_undo_that_would_destroy_later_work_changes_nothing(postgres, connect):
    db = connect(postgres.url)
    for migration, later, saying in CONFLICTS:
        postgres.script(f"DROP SCHEMA public CASCADE; CREATE SCHEMA public; {ITEMS}")
        result = done(db.run(f"{migration}; CREATE TABLE last (a int)"))
        postgres.script(later)
        before = postgres.dump()
        with pytest.raises(executor.UndoConflict, match=saying) as caught:
            db.undo(result.id)
        assert postgres.dump() == before and "secret" not in str(caught.value), migration


def test_what_a_table_has_from_a_parent_or_a_type_is_undone_exactly_or_asks(each_postgres, connect):
    each_postgres.script("""
        CREATE TABLE parent (a int CONSTRAINT positive CHECK (a > 0), b int); CREATE TABLE child () INHERITS (parent);
        CREATE TABLE whole (a int CONSTRAINT small CHECK (a < 9)) PARTITION BY LIST (a);
        CREATE TABLE part PARTITION OF whole DEFAULT;
        CREATE TYPE pair AS (x int, y int); CREATE TABLE pairs OF pair;
        ALTER TABLE parent ALTER b SET NOT NULL; ALTER TABLE child ALTER a SET NOT NULL""")
    db, before, undone = connect(each_postgres.url), each_postgres.pg_dump(), 0
    for sql in [
        "CREATE TABLE other (a int CONSTRAINT positive CHECK (a > 0)) INHERITS (parent)",
        "ALTER TABLE parent RENAME CONSTRAINT positive TO above_zero",
        "ALTER TABLE whole RENAME CONSTRAINT small TO below_nine",
        "ALTER TABLE parent RENAME b TO c",
        "ALTER TABLE parent ALTER a SET NOT NULL",
        "ALTER TABLE parent ADD d int",
        "ALTER TABLE whole ADD d int",
        "ALTER TYPE pair RENAME ATTRIBUTE x TO z CASCADE",
    ]:
        result = db.run(sql)
        if result.outcome != "held":
            db.undo(done(result).id)
            undone += 1
        assert each_postgres.pg_dump() == before, sql
    assert undone >= 2


def test_dropping_a_column_that_shapes_a_views_text_asks(postgres, connect):
    postgres.script("""
        CREATE TABLE l (a int); CREATE TABLE r (c int); CREATE VIEW v AS SELECT * FROM (l CROSS JOIN r) j(aa, cc);
        ALTER TABLE l ADD c int, ADD cc int""")
    assert "depends on the dropped column's place" in connect(postgres.url).run("ALTER TABLE l DROP c").reason


def test_a_procedure_is_told_from_one_with_an_out_argument(postgres, connect):
    postgres.script("CREATE PROCEDURE p(OUT a int, b int) LANGUAGE sql AS 'SELECT b'")
    db, before = connect(postgres.url), postgres.pg_dump()
    for arguments in ("a int, b int", "OUT a int, b text"):
        db.undo(done(db.run(f"CREATE PROCEDURE p({arguments}) LANGUAGE sql AS 'SELECT 1'")).id)
        assert postgres.pg_dump() == before


def test_what_cannot_come_back_exactly_asks_and_says_why(each_postgres, connect):
    each_postgres.script(f"""{ITEMS}
        CREATE MATERIALIZED VIEW stale AS SELECT price FROM items; UPDATE items SET price = 0;
        CREATE TYPE pair AS (x int, y int); CREATE TABLE pairs (p pair, g int GENERATED ALWAYS AS (1) STORED);
        CREATE TYPE side AS ENUM ('l'); CREATE DOMAIN hand AS side; CREATE TABLE hands (h hand);
        CREATE TABLE events (body text, day date) PARTITION BY RANGE (day);
        CREATE FUNCTION noted() RETURNS trigger LANGUAGE plpgsql
          AS $$BEGIN INSERT INTO log VALUES ('z'); RETURN NULL; END$$;
        CREATE TRIGGER noted AFTER TRUNCATE ON pairs EXECUTE FUNCTION noted();
        CREATE PUBLICATION feed FOR TABLE log""")
    each_postgres.as_admin("CREATE VIEW theirs AS TABLE hands")
    db, before = connect(each_postgres.url), each_postgres.pg_dump()
    for sql, saying in {
        "DROP MATERIALIZED VIEW stale": "view public.stale could not be made again: its rows would be lost",
        "ALTER TABLE items DROP name": "view public.stale could not be made again: its rows would be lost",
        "ALTER TYPE pair DROP ATTRIBUTE y": "column public.pairs.p holds values",
        "ALTER TYPE side ADD VALUE 'r'": "column public.hands.h holds values",
        "ALTER TABLE pairs ALTER g DROP EXPRESSION": "column public.pairs.g",
        "ALTER TABLE events DROP body": "back in order",
        "DROP TABLE hands CASCADE": "belongs to the role su",
        "DROP TABLE log": "publication",
        "TRUNCATE pairs": "wrote rows of log",
        "DO $$BEGIN INSERT INTO log VALUES ('z'); ALTER TABLE log ADD x int; END$$": "rows",
        "REFRESH MATERIALIZED VIEW stale": "REFRESH",
    }.items():
        held(db, sql, saying)
    assert each_postgres.pg_dump() == before


def test_only_what_is_destroyed_is_copied_and_counted(postgres, connect):
    postgres.script(ITEMS + BIG)
    db, before = connect(postgres.url, settings="limits.journal_file_bytes = 5000"), postgres.pg_dump()
    result = done(
        db.run("""ALTER TABLE big ADD flag bool NOT NULL DEFAULT false, ADD serial serial; CREATE INDEX ON big (n);
            ALTER TABLE big ALTER name TYPE text, ALTER n TYPE numeric(9,1); ALTER TABLE big DROP empty""")
    )
    assert counts(result) == {"big": (0, 0, 0), "big_serial_seq": (0, 0, 0)} and result.undoable
    db.undo()
    assert postgres.pg_dump() == before
    assert counts(held(db, "ALTER TABLE big DROP name", "does not fit")) == {"big": (0, 30000, 0)}
    assert counts(held(db, "DROP TABLE big", "30,000")) == {"big": (0, 0, 30000)}
    assert counts(done(db.dry_run(f"{ROUND}; TRUNCATE log"))) == {"items": (0, 2, 0), "log": (0, 0, 2)}

    db = connect(postgres.url, approver=yes)
    db.undo(
        done(
            db.run("ALTER TABLE big ALTER n TYPE text USING n / 2; ALTER TABLE big DROP id; DROP TABLE big")
        ).id
    )
    assert postgres.pg_dump() == before


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE INDEX ON items (name)",
        "ALTER TABLE log ADD FOREIGN KEY (n) REFERENCES items",
        "CREATE TABLE more (item int REFERENCES items)",
        "ALTER TABLE items VALIDATE CONSTRAINT later; COMMENT ON TABLE items IS 'x'",
        "ALTER TYPE mood ADD VALUE 'sad'",
        "CREATE OR REPLACE TRIGGER refuse BEFORE DELETE ON items EXECUTE FUNCTION refuse()",
        "ALTER TABLE parts DROP name",
    ],
)
def test_a_migration_waits_for_no_reader_that_the_statement_itself_lets_be(postgres, connect, sql):
    postgres.script(f"""{ITEMS} ALTER TABLE items ADD CONSTRAINT later CHECK (id > 0) NOT VALID;
        CREATE TRIGGER refuse BEFORE UPDATE ON items EXECUTE FUNCTION refuse();
        CREATE TABLE parts (name text, item int REFERENCES items)""")
    db, before = connect(postgres.url), postgres.pg_dump()
    with (
        open(f"{postgres.server.folder}/log") as log,
        postgres.server.connect("owner", postgres.name) as reader,
    ):
        log.read()
        reader.execute("BEGIN; TABLE items")
        assert done(db.run(sql)).undoable
        assert "lock timeout" not in log.read()
    db.undo()
    assert postgres.pg_dump() == before


def test_an_undo_that_waits_for_a_table_lets_the_application_go_on(postgres, connect):
    postgres.script(ITEMS)
    db = connect(postgres.url, settings="limits.sql_lock_seconds = 60")
    done(db.run("ALTER TABLE items DROP note; ALTER TABLE log ADD more int"))
    with postgres.server.connect("owner", postgres.name) as application, ThreadPoolExecutor(1) as thread:
        application.execute("BEGIN; SET lock_timeout = '5s'; INSERT INTO log VALUES ('z', 3)")
        undoing = thread.submit(db.undo)
        eventually(lambda: postgres.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        postgres.script("SET lock_timeout = '5s'; TABLE log")
        application.execute("UPDATE items SET name = 'z' WHERE id = 1; COMMIT")
        undoing.result()
    assert postgres.rows("SELECT name, note FROM items WHERE id = 1") == [("z", "first")]


def test_what_another_session_commits_while_we_wait_is_not_taken_for_ours(postgres, connect):
    postgres.script(ITEMS)
    db = connect(postgres.url, settings="limits.sql_lock_seconds = 60")
    with postgres.server.connect("owner", postgres.name) as other, ThreadPoolExecutor(1) as thread:
        other.execute("BEGIN; ALTER TABLE items ADD theirs int; UPDATE items SET note = 'theirs'")
        running = thread.submit(db.run, "ALTER TABLE items DROP note")
        eventually(lambda: postgres.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        other.execute("COMMIT")
        db.undo(done(running.result()).id)
        assert postgres.rows("SELECT DISTINCT note, theirs FROM items") == [("theirs", None)]

        # A reader keeps the statement waiting, and GRANT takes no lock.
        other.execute("BEGIN; TABLE log")
        running = thread.submit(db.run, "ALTER TABLE log ADD ours int")
        eventually(lambda: postgres.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        postgres.script("GRANT SELECT (n) ON log TO clerk")
        other.execute("COMMIT")
        assert "another session" in running.result().reason


def test_rows_that_an_event_trigger_writes_are_not_left_behind(postgres, connect):
    postgres.script(ITEMS)
    postgres.as_admin("""
        CREATE FUNCTION also() RETURNS event_trigger LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO public.log VALUES ('z'); END$$;
        CREATE EVENT TRIGGER also ON ddl_command_end WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION also()""")
    db = connect(postgres.url, approver=yes)
    result = done(db.run("ALTER TABLE log ADD more int"))
    assert (counts(result), result.undoable) == ({"log": (1, 0, 0)}, False)


def test_the_callers_settings_and_overloads_do_not_reach_the_undo(postgres, connect):
    postgres.script(f"""{ITEMS} CREATE SCHEMA tenant; CREATE TABLE tenant.items (at timestamp, x float8, i interval);
        INSERT INTO tenant.items VALUES ('2020-03-04 05:06', 0.1::float8 + 0.2, '-1 day +2 hours');
        CREATE FUNCTION tenant.format(text, float8) RETURNS text LANGUAGE sql AS 'SELECT 0::text'""")
    db, before = connect(postgres.url), postgres.pg_dump()
    done(db.run("SET search_path = tenant, public; SET timezone = 'Asia/Tokyo'; SET datestyle = 'SQL, DMY'"))
    result = done(db.run("ALTER TABLE items ALTER at TYPE timestamptz, DROP x, DROP i; SHOW datestyle"))
    assert result.rows == [("SQL, DMY",)]
    connect(postgres.url).undo(result.id)
    assert postgres.pg_dump() == before


def test_a_failed_concurrent_build_leaves_no_index(postgres, connect):
    postgres.script(f"{ITEMS} UPDATE items SET name = 'same'")
    db, before = connect(postgres.url), postgres.dump()
    assert db.run("CREATE UNIQUE INDEX CONCURRENTLY ON items (name)").exit_code == 1
    done(db.dry_run("CREATE INDEX CONCURRENTLY ON items (name)"))
    assert postgres.dump() == before


def test_a_migration_is_undone_through_pgbouncer(postgres, connect):
    postgres.script(ITEMS)
    before = postgres.pg_dump()
    with pgbouncer(postgres.server, postgres.name) as url:
        db = connect(url)
        done(db.run(f"{ROUND}, DROP note; ALTER TYPE mood ADD VALUE 'sad'; DROP TABLE log"))
        done(db.run("CREATE INDEX CONCURRENTLY by_name ON items (name)"))
        db.undo(), db.undo()
    assert postgres.pg_dump() == before


def test_the_releases_created_and_dropped_tables_are_undone(postgres, connect, on_release):  # noqa: F811
    postgres.script(f"""{ITEMS} CREATE TABLE parts (id serial PRIMARY KEY, item int REFERENCES items);
        INSERT INTO parts VALUES (DEFAULT, 1)""")
    before = postgres.pg_dump()
    on_release(f"""
        with executor.Database({postgres.url!r}) as db:
            for sql in ("DROP TABLE parts; TRUNCATE log", "CREATE TABLE more AS TABLE items; CREATE INDEX ON log (n)"):
                assert db.run(sql).undoable
    """)
    db = connect(postgres.url)
    postgres.script("UPDATE more SET id = -id")
    with pytest.raises(executor.UndoConflict, match="changed later"):
        db.undo()
    postgres.script("UPDATE more SET id = -id")
    db.undo(), db.undo()
    assert postgres.pg_dump() == before
