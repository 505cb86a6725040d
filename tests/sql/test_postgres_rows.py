"""Undo of PostgreSQL's rows: by column, past triggers, and on every kind of table."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import executor
from executor.sql.postgres import restore
from executor.sql.postgres.images import as_field, fields
from executor.sql.postgres.triggers import _stamps_in
from tests.release import on_release, released_code  # noqa: F401
from tests.sql.checks import counts, done, held, round_trip
from tests.sql.stores import SHOP

ANY_SIZE = "[gate]\nlarge_write = 'run'"
USERS = """
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql STRICT SECURITY DEFINER COST 7 SET search_path = ''
    AS $$ BEGIN NEW.updated_at = now(); RETURN NEW; END $$;
CREATE TABLE users (id int PRIMARY KEY, name text, logins int DEFAULT 0, updated_at timestamptz DEFAULT '2020-01-01');
CREATE TRIGGER touch BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION touch();
INSERT INTO users (id, name) VALUES (1, 'old'), (2, 'old');
"""
RENAME = "UPDATE users SET name = 'new' WHERE id = 1"


def conflicts(store, db, result):
    before = store.dump()
    with pytest.raises(executor.UndoConflict):
        db.undo(result.id)
    assert store.dump() == before


@pytest.fixture(params=["parameters", "temporary tables"])
def staging(request, monkeypatch):
    if request.param != "parameters":
        monkeypatch.setattr(restore, "FEW_BYTES", 0)


def test_a_conflict_is_judged_by_column(each_postgres, connect, staging):
    store = each_postgres
    store.script(USERS)
    db, before = connect(store.url), store.pg_dump()
    round_trip(store, db, RENAME)
    assert store.pg_dump() == before

    result = done(db.run(RENAME))
    store.script("UPDATE users SET logins = 5")
    later = store.value("SELECT updated_at FROM users WHERE id = 1")
    db.undo(result.id)
    assert store.rows("SELECT name, logins, updated_at FROM users WHERE id = 1") == [("old", 5, later)]

    for write, change in [
        (RENAME, "UPDATE users SET name = NULL WHERE id = 1"),
        ("INSERT INTO users VALUES (3)", "UPDATE users SET logins = 1 WHERE id = 3"),
        ("UPDATE users SET name = 'x' WHERE id = 2", "DELETE FROM users WHERE id = 2"),
    ]:
        result = done(db.run(write))
        store.script(change)
        conflicts(store, db, result)


def test_a_later_change_never_moves_to_another_row_or_leaves_a_derived_column_stale(postgres, connect):
    postgres.script("""
        CREATE TABLE seats (id int PRIMARY KEY DEFERRABLE, who text, paid bool);
        INSERT INTO seats VALUES (1, 'Ada', false), (2, 'Bo', false);
        CREATE TABLE lines (id int PRIMARY KEY, n int, price int, total int,
            twice int GENERATED ALWAYS AS (n * price) STORED);
        INSERT INTO lines VALUES (1, 1, 10, 10);
        CREATE FUNCTION total() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN NEW.total := NEW.n * NEW.price; RETURN NEW; END'""")
    db = connect(postgres.url)
    result = done(db.run("UPDATE seats SET id = 3 - id"))
    postgres.script("UPDATE seats SET paid = true WHERE who = 'Ada'")
    conflicts(postgres, db, result)

    result = done(db.run("UPDATE lines SET n = 2"))
    postgres.script("UPDATE lines SET price = 7")
    db.undo(result.id)
    assert postgres.rows("SELECT n, price, twice FROM lines") == [(1, 7, 7)]

    postgres.script("CREATE TRIGGER total BEFORE UPDATE ON lines FOR EACH ROW EXECUTE FUNCTION total()")
    result = done(db.run("UPDATE lines SET n = 2"))
    postgres.script("UPDATE lines SET price = 9")
    conflicts(postgres, db, result)


@pytest.mark.parametrize(
    ("body", "stamps"),
    [
        ("NEW.updated_at = now();", {"updated_at"}),
        ('_new := NEW; _new."Changed At" := clock_timestamp();', {"Changed At"}),
        ("IF NEW IS DISTINCT FROM OLD THEN NEW.at := timezone('utc', now()); END IF;", {"at"}),
        ("IF x THEN NEW.at := CURRENT_TIMESTAMP; ELSE NEW.at := OLD.at; END IF;", {"at"}),
        ("NEW.version := OLD.version + 1; NEW.by := current_user;", {"version", "by"}),
        ("NEW.total := NEW.n * NEW.price; NEW.due := now() + NEW.term; NEW.state := 'now';", set()),
        ("NEW.total := NEW.total + 1001; NEW.v := coalesce(NEW.v, 0)+1;", {"v"}),
        ("IF NEW.at = now() THEN RETURN NULL; END IF; -- NEW.x := now();\n", set()),
    ],
)
def test_only_a_note_of_when_or_by_whom_counts_as_maintained(body, stamps):
    assert _stamps_in(f"BEGIN {body} RETURN NEW; END") == stamps


def test_a_column_that_the_action_set_itself_is_not_left_to_a_trigger_that_only_may_set_it(postgres, connect):
    postgres.script(USERS)
    db, write = connect(postgres.url), "UPDATE users SET name = 'new', updated_at = '2021-01-01' WHERE id = 1"
    result = done(db.run(write))
    postgres.script("UPDATE users SET logins = 1")
    db.undo(result.id)
    postgres.script("""CREATE OR REPLACE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN IF NEW.updated_at = OLD.updated_at THEN NEW.updated_at = now(); END IF; RETURN NEW; END $$""")
    result = done(db.run(write))
    postgres.script("UPDATE users SET updated_at = '2022-01-01'")
    conflicts(postgres, db, result)


def test_a_change_to_one_rows_key_is_undone_under_later_changes(postgres, connect):
    postgres.script(SHOP)
    db = connect(postgres.url)
    result = done(db.run("UPDATE customers SET id = 9 WHERE id = 1"))
    postgres.script("UPDATE customers SET name = 'Al' WHERE id = 9; UPDATE orders SET total = 0 WHERE id = 1")
    postgres.script("INSERT INTO orders VALUES (8, 9, 0)")
    conflicts(postgres, db, result)
    postgres.script("DELETE FROM orders WHERE id = 8")
    db.undo(result.id)
    assert postgres.rows(
        "SELECT name, total FROM customers c JOIN orders o ON c.id = 1 AND o.customer = 1 ORDER BY 2"
    ) == [("Al", 0), ("Al", 20)]


def test_a_write_is_captured_among_many_partitions(postgres, connect):
    parts = (f"CREATE TABLE p{n} PARTITION OF p FOR VALUES IN ({n})" for n in range(30))
    postgres.script(f"""CREATE TABLE p (id int PRIMARY KEY, n int) PARTITION BY LIST (id); {"; ".join(parts)};
        INSERT INTO p SELECT n, n FROM generate_series(0, 20) n;
        CREATE FUNCTION drop_first() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN DELETE FROM p WHERE id = 0; RETURN NULL; END';
        CREATE TRIGGER drop_first AFTER UPDATE ON p5 FOR EACH ROW EXECUTE FUNCTION drop_first()""")
    db = connect(postgres.url)
    round_trip(postgres, db, "UPDATE p SET id = 25 WHERE id = 3")
    result = round_trip(postgres, db, "UPDATE p SET n = 0 WHERE id = 5")
    assert counts(result) == {"p0": (0, 0, 1), "p5": (0, 1, 0)}


def test_columns_that_were_added_dropped_or_renamed_later_block_only_where_they_must(
    postgres, connect, staging
):
    postgres.script("""
        CREATE TABLE t (id int PRIMARY KEY, a text, b text, c text); CREATE TABLE loose (a text, b text);
        INSERT INTO t VALUES (1, 'a', 'b', 'c'), (2, 'a,"', 'b', 'c'); INSERT INTO loose VALUES ('a', 'b')""")
    db = connect(postgres.url)
    result = done(
        db.run(
            "UPDATE t SET a = 'x', b = 'x' WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (3); "
            "UPDATE loose SET a = 'x'"
        )
    )
    postgres.script(r"""
        ALTER TABLE t RENAME a TO z; ALTER TABLE t ADD d text NOT NULL DEFAULT 'd,\"', ADD e int;
        UPDATE t SET e = 1 WHERE id = 1; ALTER TABLE loose DROP b; UPDATE t SET e = 3 WHERE id = 3""")
    conflicts(postgres, db, result)
    postgres.script("UPDATE t SET e = NULL WHERE id = 3")
    db.undo(result.id)
    assert postgres.rows("TABLE t ORDER BY id") == [
        (1, "a", "b", "c", 'd,\\"', 1),
        (2, 'a,"', "b", "c", 'd,\\"', None),
    ]
    assert postgres.rows("TABLE loose") == [("a",)]

    result = done(db.run("DELETE FROM t WHERE id = 1"))
    postgres.script("ALTER TABLE t ADD n serial")
    db.undo(result.id)
    assert postgres.rows("SELECT id, n FROM t ORDER BY id") == [(1, 2), (2, 1)]
    result = done(db.run("DELETE FROM t WHERE id = 1"))
    postgres.script("ALTER TABLE t ADD moved text; UPDATE t SET moved = c; ALTER TABLE t DROP c")
    conflicts(postgres, db, result)


def test_no_kind_of_trigger_fires_again(each_postgres, connect):
    store = each_postgres
    store.script(f"""{SHOP}
        CREATE TABLE audit (id serial PRIMARY KEY, what text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO audit (what) VALUES (TG_NAME || TG_OP); RETURN coalesce(NEW, OLD); END$$;
        CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN UPDATE notes SET body = body || '!'; RETURN NULL; END$$;
        CREATE TRIGGER early BEFORE INSERT OR UPDATE OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION note();
        CREATE TRIGGER whole BEFORE INSERT OR UPDATE OR DELETE ON orders EXECUTE FUNCTION tally();
        CREATE CONSTRAINT TRIGGER late AFTER UPDATE ON customers INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION tally();
        CREATE CONSTRAINT TRIGGER later AFTER UPDATE ON customers INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION note()""")
    db, before = connect(store.url), store.pg_dump()
    for sql in [
        "INSERT INTO customers VALUES (4, 'Di')",
        "DELETE FROM customers",
        "UPDATE orders SET total = 0",
        "UPDATE customers SET name = 'x' WHERE id = 2; CREATE TABLE t (a int); SET CONSTRAINTS ALL IMMEDIATE",
        "UPDATE customers SET name = 'x' WHERE id = 2; SET CONSTRAINTS ALL IMMEDIATE",
    ]:
        round_trip(store, db, sql)
    assert counts(round_trip(store, db, "UPDATE customers SET name = 'Al' WHERE id = 1")) == {
        "audit": (1, 0, 0),
        "customers": (0, 1, 0),
        "notes": (0, 3, 0),
    }
    assert store.pg_dump() == before


def test_a_trigger_that_cannot_be_silenced_fires_only_where_that_is_exact(postgres, connect):
    postgres.as_admin("CREATE EXTENSION moddatetime")
    postgres.script("""
        CREATE TABLE posts (id int PRIMARY KEY, body text, words tsvector, at timestamptz DEFAULT '2020-01-01');
        CREATE TRIGGER words BEFORE INSERT OR UPDATE ON posts FOR EACH ROW
            EXECUTE FUNCTION tsvector_update_trigger(words, 'pg_catalog.english', body);
        INSERT INTO posts VALUES (1, 'old'), (2, 'old')""")
    db, before = connect(postgres.url), postgres.dump()
    round_trip(postgres, db, "UPDATE posts SET body = 'new'")
    stored = done(db.run("UPDATE posts SET body = 'new' WHERE id = 1"))
    postgres.script("CREATE TRIGGER at BEFORE UPDATE ON posts FOR EACH ROW EXECUTE FUNCTION moddatetime(at)")
    held(db, "UPDATE posts SET body = 'new' WHERE id = 2", "a trial of the undo failed")
    round_trip(postgres, db, "DELETE FROM posts WHERE id = 2")

    # What is stored stays undoable, by a table lock that waits for nobody.
    with postgres.server.connect("owner", postgres.name) as application:
        application.execute("BEGIN; UPDATE posts SET body = 'held' WHERE id = 2")
        with pytest.raises(executor.JournalError, match="sql_lock_seconds"):
            connect(postgres.url, settings="limits.sql_lock_seconds = 0.2").undo(stored.id)
        application.execute("ROLLBACK")
    db.undo(stored.id)
    assert postgres.dump() == before
    assert postgres.rows("SELECT DISTINCT tgenabled FROM pg_trigger") == [("O",)]


def test_an_event_trigger_that_would_log_the_undo_makes_the_write_ask(postgres, connect):
    postgres.script(f"{USERS}{SHOP} CREATE TABLE ddl (tag text)")
    postgres.as_admin("""
        CREATE FUNCTION log_ddl() RETURNS event_trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO public.ddl VALUES (TG_TAG); END';
        CREATE EVENT TRIGGER log_ddl ON ddl_command_end EXECUTE FUNCTION log_ddl()""")
    db = connect(postgres.url)
    round_trip(postgres, db, "DELETE FROM customers")
    held(db, RENAME, "ddl would be changed too")


def test_every_kind_of_table_and_column_is_undone_exactly(postgres18, connect, staging):
    store = postgres18
    store.as_admin("""CREATE SCHEMA ext; GRANT USAGE ON SCHEMA ext TO owner; CREATE EXTENSION vector SCHEMA ext;
        CREATE EXTENSION ltree SCHEMA ext; CREATE EXTENSION hstore SCHEMA ext""")
    store.script("""
        CREATE TABLE t (path ext.ltree PRIMARY KEY, t ext.vector(2), r ext.hstore, image json, old int,
            n int GENERATED ALWAYS AS IDENTITY, v int GENERATED ALWAYS AS (old + 1) VIRTUAL);
        INSERT INTO t VALUES ('a.b', '[0.1,1e-30]', 'a=>"b,)"', '{"a":  1}', 1), ('a', NULL, '', 'null', 2);
        CREATE TABLE ranks (id int PRIMARY KEY, rank int UNIQUE); INSERT INTO ranks VALUES (1, 1), (2, 2);
        CREATE TABLE coded (code text NOT NULL UNIQUE, n int); INSERT INTO coded VALUES ('a', 1);
        CREATE TABLE nothing (); INSERT INTO nothing DEFAULT VALUES;
        CREATE TABLE events (id int, at int, n int, PRIMARY KEY (at, id)) PARTITION BY RANGE (at);
        CREATE TABLE early (n int, at int NOT NULL, id int NOT NULL);
        ALTER TABLE events ATTACH PARTITION early FOR VALUES FROM (0) TO (10);
        CREATE TABLE late PARTITION OF events DEFAULT; INSERT INTO events VALUES (1, 1, 1), (2, 11, 2);
        CREATE TABLE marks (id int, at int, FOREIGN KEY (at, id) REFERENCES events ON DELETE CASCADE ON UPDATE CASCADE);
        INSERT INTO marks VALUES (1, 1), (2, 11);
        CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n := NEW.n * 2; RETURN NEW; END';
        CREATE TRIGGER bump BEFORE INSERT OR UPDATE ON events FOR EACH ROW EXECUTE FUNCTION bump();
        CREATE FUNCTION demote(who int) RETURNS void LANGUAGE sql AS 'UPDATE ranks SET rank = 9 WHERE id = who'""")
    db = connect(store.url)
    for sql in [
        "UPDATE t SET t = '[1,2]', r = NULL, image = '[]', old = 5",
        "UPDATE t SET n = DEFAULT",
        "DELETE FROM t",
        "UPDATE ranks SET rank = -rank; UPDATE ranks SET rank = 3 + rank",
        "UPDATE coded SET n = 2",
        "DELETE FROM nothing",
        "INSERT INTO nothing DEFAULT VALUES",
        "UPDATE events SET at = at + 10",
        "DELETE FROM events WHERE id = 1",
        "SELECT demote(1)",
    ]:
        round_trip(store, db, sql)


def test_under_row_security_a_write_is_undone_if_all_its_rows_can_be_seen(postgres, connect):
    postgres.script(f"""{SHOP}
        ALTER TABLE orders ENABLE ROW LEVEL SECURITY; CREATE POLICY cheap ON orders USING (total < 25)""")
    db = connect(postgres.url)
    round_trip(postgres, db, "DELETE FROM orders")
    postgres.script("ALTER TABLE orders FORCE ROW LEVEL SECURITY")
    round_trip(postgres, db, "UPDATE orders SET total = 1")
    # A cascade reaches rows that the policy hides.
    for sql in ["UPDATE customers SET id = 9 WHERE id = 2", "DELETE FROM customers WHERE id = 2"]:
        held(db, sql, "the engine's own count")


def test_the_callers_settings_and_functions_do_not_reach_capture(postgres, connect):
    postgres.script("""
        CREATE SCHEMA tenant; CREATE TABLE tenant.t (id int PRIMARY KEY, f float8, d date, i interval, c regclass);
        INSERT INTO tenant.t VALUES (1, 0.1::float8 + 0.2, '2020-02-03', '-1 day +2 hours', 'tenant.t');
        CREATE FUNCTION unnest(text[]) RETURNS SETOF text LANGUAGE sql AS 'SELECT NULL WHERE false';
        CREATE FUNCTION format(text, regnamespace, name) RETURNS text LANGUAGE sql AS $$SELECT 'wrong'$$""")
    db = connect(postgres.url)
    done(db.run("SET search_path = tenant, public; SET extra_float_digits = -9; SET DateStyle = 'SQL, DMY'"))
    done(db.run("SET IntervalStyle = sql_standard; SET statement_timeout = 0; SET lock_timeout = '1h'"))
    assert counts(round_trip(postgres, db, "DELETE FROM t")) == {"tenant.t": (0, 0, 1)}
    limits = "SELECT name, setting::int FROM pg_settings WHERE name IN ('lock_timeout', 'statement_timeout')"
    assert dict(done(db.run(limits, timeout=9)).rows) == {"lock_timeout": 5000, "statement_timeout": 10_000}


def test_rows_that_the_release_captured_are_undone(postgres, connect, on_release):  # noqa: F811
    postgres.as_admin("CREATE EXTENSION moddatetime")
    postgres.script(f"""{SHOP}{USERS} CREATE TYPE mood AS ENUM ('a');
        ALTER TABLE orders ADD at timestamptz DEFAULT '2020-01-01', ADD mood mood DEFAULT 'a';
        CREATE TRIGGER at BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION moddatetime(at)""")
    before = postgres.pg_dump()
    writes = [RENAME, "UPDATE orders SET total = 0", "DELETE FROM customers WHERE id = 1", "DROP TABLE notes"]
    undoable = on_release(f"""
        with executor.Database({postgres.url!r}) as db:
            told = [db.run(sql).undoable for sql in {writes!r}]""")
    assert all(undoable)
    db = connect(postgres.url)
    for _ in writes:
        db.undo()
    assert postgres.pg_dump() == before


def test_an_image_is_split_into_fields_as_the_server_joins_them(postgres):
    @settings(max_examples=60, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.none() | st.text('a ,()"\\\n☃'), min_size=3, max_size=3))
    def check(values):
        (image,) = postgres.own.execute("SELECT ROW(%s::text, %s::text, %s::text)::text", values).fetchone()
        first, _, last = fields(image)
        changed = f"({last},{as_field(values[1])},{first})"
        assert postgres.own.execute("SELECT (%s::three).*", [changed]).fetchone() == tuple(values[::-1])

    postgres.script("CREATE TYPE three AS (a text, b text, c text)")
    check()


def test_one_row_by_key_is_captured_and_undone_with_no_scan_of_a_large_table(each_postgres, connect):
    store = each_postgres
    roomy = "WITH (fillfactor = 10, autovacuum_enabled = off)"
    store.script(f"""
        CREATE TABLE big (id int PRIMARY KEY, body text) {roomy};
        CREATE TABLE part (id int PRIMARY KEY, big int REFERENCES big ON DELETE CASCADE ON UPDATE CASCADE,
            above int REFERENCES part ON DELETE CASCADE) {roomy};
        CREATE TABLE log (id int, body text) {roomy};
        CREATE TABLE split (id int PRIMARY KEY, big int REFERENCES big ON DELETE SET NULL) PARTITION BY HASH (id);
        CREATE TABLE even (big int, id int NOT NULL) {roomy};
        ALTER TABLE split ATTACH PARTITION even FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        INSERT INTO big SELECT n, md5(n::text) FROM generate_series(1, 6000) n; INSERT INTO log TABLE big;
        INSERT INTO part SELECT n, n, nullif(n - 1, n - 1 - (n - 1) % 3) FROM generate_series(1, 6000) n;
        INSERT INTO split SELECT n, n FROM generate_series(1, 5000) n;
        CREATE INDEX ON part (big); CREATE INDEX ON part (above); CREATE INDEX ON log (id); CREATE INDEX ON split (big);
        DELETE FROM log WHERE id < 200""")
    store.script("VACUUM ANALYZE")
    db, before = connect(store.url), store.dump()

    def rows_scanned():
        store.script("SELECT pg_stat_force_next_flush()")
        db._provider.engine._session.send("SELECT pg_stat_force_next_flush()")
        return store.value("SELECT sum(seq_tup_read) FROM pg_stat_user_tables")

    scanned = rows_scanned()
    for sql in [
        "UPDATE big b SET body = 'x' WHERE b.id IN (100, 5900) RETURNING id",
        "UPDATE big SET body = v.body FROM (VALUES (7, 'x')) v(id, body) WHERE big.id = v.id",
        "UPDATE big SET id = -1 WHERE id = 5500",
        "DELETE FROM big WHERE id = 301",
        "WITH one AS (SELECT 9 AS id) DELETE FROM part USING one WHERE part.id = one.id",
        "INSERT INTO big VALUES (5, 'x'), (0, 'x') ON CONFLICT (id) DO UPDATE SET body = excluded.body",
        "MERGE INTO big USING (VALUES (5)) v(n) ON id = n WHEN MATCHED THEN UPDATE SET body = 'x'",
        "INSERT INTO log VALUES (1, 'x'); UPDATE log SET body = 'y' WHERE id = 900; DELETE FROM log WHERE id = 901",
        "INSERT INTO split VALUES (0, 1)",
    ]:
        db.undo(done(db.run(sql)).id)
        assert rows_scanned() == scanned, sql
    result = done(db.run("INSERT INTO big VALUES (?, 'x') RETURNING body, id", [0]))
    assert (result.columns, list(result.rows)) == (("body", "id"), [("x", 0)])
    db.undo()
    assert store.dump() == before


def test_looking_for_a_statements_rows_does_not_run_its_functions_twice(postgres, connect):
    postgres.fill("big", 9000)
    postgres.script("""CREATE TABLE calls (n int);
        CREATE FUNCTION pick() RETURNS int LANGUAGE sql AS 'INSERT INTO calls VALUES (1) RETURNING n'""")
    result = round_trip(postgres, connect(postgres.url), "DELETE FROM big WHERE id = (SELECT pick())")
    assert counts(result) == {"big": (0, 0, 1), "calls": (1, 0, 0)}


def test_a_transaction_of_many_calls_is_undone_as_one(each_postgres, connect):
    store = each_postgres
    store.script(SHOP)
    db, before = connect(store.url, settings=ANY_SIZE), store.dump()
    with db.transaction() as transaction:
        for number in range(10, 45):
            done(db.run("INSERT INTO orders VALUES (?, 3, 0)", [number]))
            done(db.run("UPDATE orders SET total = total + 1 WHERE id IN (1, ?)", [number - 1]))
        done(db.run("SAVEPOINT a; DELETE FROM customers"))
        assert db.run("INSERT INTO orders VALUES (1, 1, 1)").exit_code == 1
        done(db.run("ROLLBACK TO a"))
        done(db.run("DELETE FROM orders WHERE id = 20"))
    assert store.rows("SELECT count(*), max(total) FROM orders") == [(37, 45)]
    db.undo(transaction.id)
    assert store.dump() == before
