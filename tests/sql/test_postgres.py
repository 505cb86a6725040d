import datetime
import os
from concurrent.futures import ThreadPoolExecutor
from subprocess import check_output

import pytest

import executor
from executor.sql.postgres.capture import RowVersions
from tests.sql.checks import counts, done, held, round_trip, yes
from tests.sql.servers import program
from tests.sql.stores import SHOP, WIPE
from tests.support import eventually


def test_what_only_the_catalogue_shows_is_stopped(postgres, connect):
    postgres.script(WIPE)
    reader, writer = connect(postgres.url, "read-only"), connect(postgres.url)
    for sql in [
        *(
            "SELECT wipe()",
            "SELECT t.wipe2 FROM t",
            "SELECT * FROM v",
            "SELECT public.lower(1)",
            "SELECT lower(1)",
        ),
        *('SELECT U&"wip\\0065"()', "SELECT escape /* c */ ()", "SELECT built()", "SELECT by_default()"),
        *("SELECT sneaky(a) FROM t", "SELECT 1 ### 2", "TABLE guarded", "SELECT * FROM setval('s', 5)"),
        *("SELECT table_to_xml('guarded', true, true, '')", "SELECT ('s'::regclass).nextval"),
    ]:
        assert reader.run(sql).outcome == "denied", sql
        assert held(writer, sql).state in ("not_run", "rolled_back")
    assert done(reader.run("SELECT a AS wipe FROM t")).rows == [(1,)]
    postgres.script("CREATE DOMAIN checked AS int CHECK (escape() > 0)")
    assert reader.run("SELECT 1::checked").outcome == "denied"
    assert postgres.rows("SELECT a, is_called FROM t, s") == [(1, False)]


def test_a_change_to_the_catalogue_is_seen_by_the_next_action(postgres, connect):
    postgres.script(f"{WIPE}; CREATE VIEW w AS SELECT 1::bigint AS a")
    db = connect(postgres.url, "read-only")
    for _ in range(2):
        done(db.run("TABLE w"))
    postgres.script("CREATE OR REPLACE VIEW w AS SELECT escape() AS a")
    assert db.run("TABLE w").outcome == "denied"


def test_an_approved_hidden_write_runs(postgres, connect):
    postgres.script(WIPE)
    result = done(connect(postgres.url, approver=yes).run("SELECT wipe()"))
    assert (counts(result), result.state, result.undoable) == ({"t": (0, 0, 1)}, "committed", False)


def test_a_superuser_is_not_contained_and_runs_only_ordinary_queries(postgres, connect):
    postgres.script(f"{SHOP}; CREATE FUNCTION twice(int) RETURNS int LANGUAGE sql AS 'SELECT $1 * 2'")
    db = connect(postgres.admin_url)
    result = done(
        db.run("SELECT count(*), now() AT TIME ZONE 'UTC', random() FROM generate_series(1, 3), pg_tables")
    )
    assert (result.verified, result.contained) == (True, False)
    assert "su" in {check.name: check.observed for check in db.verify().checks}["superuser"]
    round_trip(postgres, db, "DELETE FROM customers WHERE id = 1")
    for sql in [
        "SELECT twice(2)",
        "SELECT * FROM pg_read_file('postgresql.conf')",
        "SELECT * FROM pg_shadow",
    ]:
        held(db, sql)
    assert done(connect(postgres.url).run("SELECT twice(2)")).rows == [(4,)]


@pytest.mark.parametrize(
    ("grant", "check"),
    [
        ("GRANT pg_execute_server_program TO {}", "server programs"),
        ("GRANT EXECUTE ON FUNCTION lo_export TO {}", "server files"),
        ("ALTER ROLE {} CREATEROLE", "server administration"),
        ("GRANT su TO {}", "superuser"),
        ("CREATE EXTENSION dblink", "dangerous extensions"),
        ("CREATE EXTENSION file_fdw; GRANT USAGE ON FOREIGN DATA WRAPPER file_fdw TO {}", "foreign servers"),
    ],
)
def test_each_excess_of_a_role_is_found_when_it_is_granted(postgres, connect, grant, check):
    role = f"{postgres.name}_role"
    postgres.as_admin(f"CREATE ROLE {role} LOGIN NOINHERIT")
    db = connect(postgres.server.url(role, postgres.name))
    assert done(db.run("SELECT 1")).contained
    postgres.as_admin(grant.format(role))
    assert not done(db.run("SELECT 1")).contained
    assert {each.name: each.status for each in db.verify().checks}[check] == "not_enforced"


def test_the_roles_from_setup_are_contained_and_the_password_stays_hidden(postgres, connect, state_home):
    postgres.script(SHOP)
    script = executor.Database.setup_sql(postgres.url)
    postgres.as_admin(script)
    passwords = dict(zip(["agent_reader", "agent_writer"], script.split("'")[1:4:2], strict=True))
    reader, writer = (
        connect(postgres.server.url(role, postgres.name, word)) for role, word in passwords.items()
    )
    assert reader.run("DELETE FROM notes").exit_code == 1
    results = [done(reader.run("TABLE notes")), round_trip(postgres, writer, "DELETE FROM customers")]
    assert all(result.contained for result in results)
    with pytest.raises(executor.DatabaseUnavailable) as caught:
        connect(postgres.server.url("agent_reader", postgres.name, passwords["agent_writer"]))
    stored = b"".join(path.read_bytes() for path in state_home.rglob("*") if path.is_file())
    shown = f"{[result.to_dict() for result in results]} {writer!r} {writer.url} {caught.value} {stored!r}"
    assert not any(word in shown for word in passwords.values())


def test_every_type_comes_back_exact_whatever_the_settings(postgres, connect):
    postgres.as_admin(
        f"ALTER DATABASE {postgres.name} SET extra_float_digits = -10; "
        f"ALTER DATABASE {postgres.name} SET DateStyle = 'SQL, DMY'; "
        f"ALTER DATABASE {postgres.name} SET IntervalStyle = 'sql_standard'"
    )
    postgres.script(r"""
        CREATE TYPE mood AS ENUM ('a', 'b'); CREATE TYPE pair AS (x float8, y text);
        CREATE TABLE "Odd ""Name" (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, gone int, t text, "F" float8,
            n numeric, b bytea, j json, jb jsonb, a text[], ts timestamptz, d date, i interval, r tstzrange, p point,
            m mood, c pair, x xml, v tsvector, cash money, bits varbit,
            twice float8 GENERATED ALWAYS AS ("F" * 2) STORED);
        ALTER TABLE "Odd ""Name" DROP gone;
        INSERT INTO "Odd ""Name" (t, "F", n, b, j, jb, a, ts, d, i, r, p, m, c, x, v, cash, bits) VALUES
          (E'a,"\\\n()☃', 0.1::float8 + 0.2, 1.500, '\x00ff', '{"a":  1, "a": 2}', '[1.0]', '[2:3]={NULL,"NULL"}',
           '2020-02-03 04:05:06.789012+07', '0044-03-15 BC', '-1 day +2 hours', '[2020-01-02,)', '(0.1,1e-300)', 'b',
           (1e-310, ''), 'a<b/>', 'a:1A', 12.34, '101'),
          ('', '-0', 'NaN', '', 'null', 'null', '{}', 'infinity', '-infinity', '0', 'empty', NULL, NULL, (NULL, NULL),
           NULL, '', NULL, ''),
          (repeat(md5('x'), 9000), NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
           NULL, NULL, NULL, NULL)""")
    db, table = connect(postgres.url), '"Odd ""Name"'
    for sql in [
        f"DELETE FROM {table}",
        f"UPDATE {table} SET t = 'x', \"F\" = 1",
        f"TRUNCATE {table}",
        f"DROP TABLE {table}",
    ]:
        round_trip(postgres, db, sql)
    assert done(db.run("SELECT 'infinity'::date, ?::jsonb", [{"a": 1}])).rows == [("infinity", {"a": 1})]
    assert done(db.run("SELECT $2::int, $1::date::text", [datetime.date(2020, 1, 2), 1])).rows == [
        (1, "02/01/2020")
    ]


def test_merge_writing_ctes_partitions_and_cycles_are_undone(postgres, connect):
    postgres.script(f"""{SHOP};
        CREATE TABLE events (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
        CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10);
        CREATE TABLE late PARTITION OF events DEFAULT; INSERT INTO events VALUES (1, 1), (11, 11);
        CREATE TABLE ring (id int PRIMARY KEY, next int NOT NULL REFERENCES ring ON DELETE CASCADE ON UPDATE CASCADE);
        INSERT INTO ring VALUES (1, 2), (2, 3), (3, 1);
        CREATE VIEW cheap AS SELECT * FROM orders WHERE total < 25""")
    db = connect(postgres.url)
    for sql in [
        "MERGE INTO orders o USING (VALUES (1), (2), (8)) s(id) ON o.id = s.id WHEN MATCHED AND s.id = 1 THEN DELETE "
        "WHEN MATCHED THEN UPDATE SET total = 0 WHEN NOT MATCHED THEN INSERT VALUES (s.id, 3, 3)",
        "WITH gone AS (DELETE FROM orders RETURNING id) INSERT INTO notes SELECT NULL, id FROM gone",
        "UPDATE events SET id = id + 20",
        "TRUNCATE events",
        "TRUNCATE customers CASCADE; INSERT INTO customers VALUES (1, 'New')",
        "DELETE FROM ring WHERE id = 1",
        "UPDATE ring SET id = id + 10",
        "DELETE FROM cheap",
        "SELECT * FROM orders FOR UPDATE; UPDATE orders SET total = 1 WHERE id = 3",
        "SELECT * INTO copied FROM orders",
        "EXPLAIN ANALYZE DELETE FROM orders",
    ]:
        round_trip(postgres, db, sql)


def test_a_row_that_another_session_has_locked_is_captured(postgres, connect):
    postgres.script(SHOP)
    with postgres.server.connect("owner", postgres.name) as other:
        other.execute("BEGIN; SELECT FROM orders FOR KEY SHARE")
        round_trip(postgres, connect(postgres.url), "UPDATE orders SET total = 0")


AUDIT = """
CREATE TABLE audit (id serial PRIMARY KEY, what text);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN INSERT INTO audit (what) VALUES (TG_OP); NEW.total := NEW.total + 1000; RETURN NEW;
EXCEPTION WHEN division_by_zero THEN RETURN NULL; END$$;
CREATE TRIGGER note BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION note();
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO clerk;
GRANT USAGE ON audit_id_seq TO clerk;
"""


def test_a_triggers_writes_are_undone_or_else_the_write_asks(postgres, connect):
    postgres.script(SHOP + AUDIT)
    db = connect(postgres.url)
    assert counts(round_trip(postgres, db, "UPDATE orders SET total = 0")) == {
        "audit": (3, 0, 0),
        "orders": (0, 3, 0),
    }
    assert postgres.value("SELECT tgenabled FROM pg_trigger WHERE tgname = 'note'") == "O"
    assert "Sequences" in done(db.dry_run("UPDATE orders SET total = 0")).notices[0]
    # It may not silence the trigger, which would spoil the rows put back.
    clerk = connect(postgres.server.url("clerk", postgres.name))
    assert held(clerk, "UPDATE orders SET total = 0", "a trial of the undo failed").state == "rolled_back"
    round_trip(postgres, clerk, "DELETE FROM orders")


def test_what_no_rollback_takes_back_has_no_dry_run_and_runs_once(postgres, connect):
    postgres.script(f"""{SHOP}; CREATE SEQUENCE calls;
        CREATE FUNCTION odd() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN EXECUTE $q$SELECT nextval('calls')$q$; RETURN NULL; END$$;
        CREATE TRIGGER odd AFTER DELETE ON orders EXECUTE FUNCTION odd()""")
    db = connect(postgres.url, settings="limits.sql_write_rows = 1", approver=yes)
    for sql in [
        "DELETE FROM customers",
        "VACUUM",
        "DO $$BEGIN END$$",
        "REINDEX TABLE CONCURRENTLY orders",
    ]:
        assert (db.dry_run(sql).outcome, db.dry_run(sql).state) == ("denied", "not_run")
        assert held(connect(postgres.url), sql).state == "not_run"
        assert done(db.run(sql)).state == "committed"
    assert postgres.value("SELECT last_value FROM calls") == 1
    assert db.run("DELETE FROM notes; VACUUM").outcome == "denied"


def test_a_dropped_table_comes_back_with_its_whole_definition(postgres, connect):
    postgres.script(f"""{SHOP}{AUDIT}
        CREATE TABLE rich (id bigserial PRIMARY KEY, other int GENERATED BY DEFAULT AS IDENTITY (START 7),
            name text COLLATE "C" NOT NULL DEFAULT 'x' CHECK (name <> ''), total int REFERENCES customers DEFERRABLE,
            UNIQUE (name, total)) WITH (fillfactor = 70);
        CREATE INDEX some_names ON rich (lower(name)) WHERE total > 0;
        CREATE TRIGGER note BEFORE UPDATE ON rich FOR EACH ROW EXECUTE FUNCTION note();
        COMMENT ON TABLE rich IS 'it''s rich'; COMMENT ON COLUMN rich.name IS 'a name'; GRANT SELECT ON rich TO clerk;
        INSERT INTO rich (total) VALUES (1), (2)""")

    def pg_dump():
        lines = check_output([program("pg_dump"), postgres.admin_url], text=True).splitlines()
        return [line for line in lines if not line.startswith(("\\restrict", "\\unrestrict"))]

    db, before = connect(postgres.url), pg_dump()
    round_trip(postgres, db, "DROP TABLE rich")
    assert pg_dump() == before


def test_undoable_is_not_claimed_where_capture_cannot_be_complete(postgres, connect, monkeypatch):
    postgres.script(f"{SHOP}; GRANT SELECT, DELETE ON ALL TABLES IN SCHEMA public TO clerk")
    held(connect(postgres.server.url("clerk", postgres.name)), "DELETE FROM notes", "undo needs")
    held(connect(postgres.admin_url + "&options=-ctrack_counts%3Doff"), "DELETE FROM notes", "track_counts")
    monkeypatch.setattr(RowVersions, "_ended_by_us", lambda self, fetched: [])
    held(connect(postgres.url), "DELETE FROM notes", "the engine's own count")


def test_a_small_write_to_a_large_table_scans_none_of_it(postgres, connect):
    postgres.script("""
        CREATE TABLE big (id int PRIMARY KEY, body text) WITH (fillfactor = 10, autovacuum_enabled = off);
        CREATE TABLE part (id int PRIMARY KEY, big int REFERENCES big ON DELETE CASCADE) WITH (fillfactor = 10);
        INSERT INTO big SELECT n, md5(n::text) FROM generate_series(1, 12000) n;
        INSERT INTO part SELECT n, n FROM generate_series(1, 12000) n; CREATE INDEX ON part (big); ANALYZE""")
    db = connect(postgres.url)
    scans = "SELECT pg_stat_force_next_flush()", "SELECT sum(seq_tup_read) FROM pg_stat_user_tables"

    def rows_scanned():
        postgres.script(scans[0])
        db._provider.engine._session.send(scans[0])
        return postgres.value(scans[1])

    before, scanned = postgres.dump(), rows_scanned()
    done(db.run("UPDATE big b SET body = ? WHERE b.id IN (?, 11000) RETURNING id", ["x", 11900]))
    done(db.run("DELETE FROM big WHERE id = ?", [11950]))
    assert rows_scanned() == scanned
    db.undo(), db.undo()
    assert postgres.dump() == before


def test_a_lost_connection_is_reported_and_then_replaced(postgres, connect):
    db = connect(postgres.url, approver=yes)
    assert db.run("SELECT pg_terminate_backend(pg_backend_pid())").outcome == "lost"
    (pid,) = done(db.run("SELECT pg_backend_pid()")).rows[0]
    postgres.as_admin(f"SELECT pg_terminate_backend({pid}, 5000)")
    assert done(db.run("SELECT 1")).rows == [(1,)]


def test_an_approved_statement_leaves_no_state_on_the_connection(postgres, connect):
    db = connect(postgres.url, approver=yes)
    done(
        db.run(
            "SET array_nulls = off; SELECT pg_advisory_lock(1); PREPARE p AS SELECT 1; CREATE TEMP TABLE x (a int)"
        )
    )
    assert postgres.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == 0
    assert done(db.run("SELECT current_setting('array_nulls'), to_regclass('x')")).rows == [("on", None)]
    copy = db.run("COPY (SELECT 1) TO STDOUT")
    assert copy.exit_code == 1 and "COPY" in copy.stderr
    target = f"{postgres.server.folder}/out"
    assert connect(postgres.admin_url, approver=yes).run(f"COPY (SELECT 1) TO '{target}'").outcome == "denied"
    assert not os.path.exists(target)


def test_a_dry_run_never_runs_code_that_the_script_itself_makes_or_uncovers(postgres, connect):
    postgres.script(f"""{WIPE}{SHOP}
        CREATE FUNCTION odd() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM built(); RETURN NULL; END';
        CREATE TRIGGER odd AFTER DELETE ON orders EXECUTE FUNCTION odd();
        CREATE TRIGGER odd AFTER DELETE ON t EXECUTE FUNCTION odd(); ALTER TABLE t DISABLE TRIGGER odd""")
    db = connect(postgres.url)
    for sql in [
        "CREATE FUNCTION fresh() RETURNS bigint LANGUAGE sql AS $$SELECT setval('s', 9)$$; SELECT fresh()",
        "ALTER FUNCTION escape RENAME TO fresh; SELECT fresh()",
        "CREATE VIEW people AS TABLE customers; DELETE FROM people",
        "ALTER TABLE t ENABLE TRIGGER odd; DELETE FROM t",
    ]:
        assert (db.dry_run(sql).outcome, held(db, sql).state) == ("denied", "not_run"), sql
    assert not postgres.value("SELECT is_called FROM s")
    assert counts(done(db.dry_run("ALTER TABLE notes ADD n int; UPDATE notes SET n = 1"))) == {
        "notes": (0, 3, 0)
    }


def test_rows_that_others_commit_meanwhile_are_not_taken_for_the_actions_own(postgres, connect):
    postgres.script(f"{SHOP}; CREATE TABLE first (a int); CREATE TABLE second (a int)")
    db = connect(postgres.url, settings="limits.sql_lock_seconds = 60")
    with postgres.server.connect("owner", postgres.name) as other, ThreadPoolExecutor(1) as thread:
        # The action takes its id with the first lock, and then waits for the second.
        other.execute("BEGIN; TABLE second")
        running = thread.submit(db.run, "TRUNCATE first, second; INSERT INTO customers VALUES (5, 'Mine')")
        eventually(lambda: postgres.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        postgres.script("INSERT INTO customers VALUES (4, 'Theirs')")
        other.execute("COMMIT")
        db.undo(done(running.result()).id)
    assert postgres.rows("SELECT name FROM customers WHERE id > 3") == [("Theirs",)]


def test_an_extensions_pure_functions_and_types_just_work(postgres, connect):
    postgres.as_admin("CREATE EXTENSION pg_trgm; CREATE EXTENSION citext; CREATE EXTENSION pgcrypto")
    postgres.script("CREATE TABLE people (name citext PRIMARY KEY, id uuid DEFAULT gen_random_uuid())")
    for url in (postgres.url, postgres.admin_url):
        db = connect(url)
        round_trip(postgres, db, "INSERT INTO people (name) VALUES ('Ada')")
        done(db.run("SELECT similarity(name, 'a'), replace(name, 'a', 'b') FROM people WHERE name = 'ADA'"))
        done(
            db.run("SELECT pg_size_pretty(pg_total_relation_size('people')) FROM information_schema.columns")
        )
        done(db.run("EXPLAIN DELETE FROM people; SHOW work_mem; TABLE pg_stat_activity"))
