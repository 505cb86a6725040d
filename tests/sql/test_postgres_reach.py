"""What PostgreSQL's catalogue makes a statement ask about, and what it must not."""

import pytest

from executor.sql.postgres.functions import harmless_in_extensions
from tests.sql.checks import counts, done, held, round_trip
from tests.sql.stores import SHOP, WIPE

EXTENSION_READS = {
    "vector": "SELECT '[1,0]'::vector <=> '[0,1]', l2_normalize('[3,4]'::vector), avg('[1]'::vector)",
    "pg_trgm": "SELECT similarity(name, 'Ad'), name % 'Ad', name <-> 'Ad', show_limit() FROM customers",
    "citext": "SELECT 'A'::citext = 'a', replace('A'::citext, 'a', 'b'), max('a'::citext)",
    "hstore": "SELECT 'a=>1'::hstore -> 'a', hstore(c), (each('a=>1')).key FROM customers c",
    "ltree": "SELECT 'a.b'::ltree <@ 'a', nlevel('a.b'), 'a.b'::ltree ~ 'a.*'",
    "pgcrypto": "SELECT crypt('a', gen_salt('md5')), pgp_sym_decrypt(pgp_sym_encrypt('a', 'k'), 'k')",
    "uuid-ossp": "SELECT uuid_generate_v4(), uuid_generate_v1(), uuid_generate_v5(uuid_ns_url(), 'a')",
    "unaccent": "SELECT unaccent('é'), ts_lexize('unaccent', 'é')",
    "btree_gin": "SELECT 1",
    "btree_gist": "SELECT 1 <-> 2",
    "intarray": "SELECT sort(ARRAY[2, 1]) & ARRAY[1], ARRAY[1] @@ '1'::query_int",
    "cube": "SELECT cube(1) <-> cube(2)",
    "earthdistance": "SELECT earth_distance(ll_to_earth(0, 0), ll_to_earth(1, 1)), point(0, 0) <@> point(1, 1)",
    "fuzzystrmatch": "SELECT levenshtein('a', 'b'), soundex('a')",
    "tablefunc": """
        SELECT * FROM normal_rand(1, 0, 1);
        SELECT * FROM crosstab('SELECT customer, id, total FROM orders ORDER BY 1') AS t(c int, a int, b int);
        SELECT * FROM crosstab($$SELECT customer, id, total FROM orders$$, 'VALUES (1)') AS t(c int, a int);
        SELECT * FROM connectby('orders', 'id', 'total', '1', 0, '~') AS t(a int, b int, level int, branch text)""",
    "pg_stat_statements": "EXPLAIN SELECT * FROM pg_stat_statements, pg_stat_statements_info",
    "pgstattuple": "SELECT * FROM pgstattuple('orders'), pgstatindex('orders_pkey'), pgstattuple_approx('orders')",
    "pg_buffercache": "SELECT count(*) FROM pg_buffercache",
}
CODE = """
CREATE TABLE log (id serial PRIMARY KEY, what text);
CREATE FUNCTION jot(what text) RETURNS int LANGUAGE sql AS 'INSERT INTO log (what) VALUES ($1) RETURNING id';
CREATE FUNCTION dynamic() RETURNS int LANGUAGE plpgsql AS $$BEGIN EXECUTE 'SELECT 1'; RETURN 1; END$$;
CREATE FUNCTION fired() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM dynamic(); RETURN NULL; END';
"""


def install(store, names):
    available = {name for (name,) in store.rows("SELECT name FROM pg_available_extensions")}
    names = [name for name in names if name in available]
    store.as_admin("; ".join(f'CREATE EXTENSION IF NOT EXISTS "{name}" CASCADE' for name in names))
    return names


def reasons(db, sql):
    """What the gate would ask about, less what undo does not cover."""
    facts = [finding.fact for finding in db.plan(sql).findings]
    asked = [fact for fact in facts if fact.rule in ("uncovered_change", "privilege", "external_write")]
    return " ".join(fact.effect.reason for fact in asked if "undo" not in fact.detail)


def test_common_extensions_ask_nothing_and_leave_the_role_contained(each_postgres, connect):
    store = each_postgres
    store.script(SHOP)
    names = install(store, EXTENSION_READS)
    assert set(EXTENSION_READS) - set(names) <= {"vector"}
    store.as_admin(
        "GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA public TO owner; GRANT SELECT ON pg_buffercache TO owner"
    )
    reader, superuser = connect(store.url, "read-only"), connect(store.admin_url)
    for name in names:
        assert done(reader.run(EXTENSION_READS[name])).contained, name
        done(superuser.run(EXTENSION_READS[name]))
    db = connect(store.url)
    round_trip(store, db, "DELETE FROM customers WHERE id = 1")
    round_trip(store, db, "CREATE INDEX ON customers USING gin (lower(name) gin_trgm_ops)")
    for sql in ["SELECT pg_stat_statements_reset()", "SELECT set_limit(0.1)"]:
        held(db, sql, "no rollback")


def test_a_table_of_vectors_is_searched_written_and_undone(postgres18, connect):
    install(postgres18, ["vector"])
    postgres18.script("""
        CREATE TABLE documents (id int PRIMARY KEY, embedding vector(2), half halfvec(2));
        INSERT INTO documents VALUES (1, '[1,0]', '[1,0]'), (2, '[0,1]', '[0,1]');
        CREATE INDEX ON documents USING hnsw (half halfvec_l2_ops)""")
    db = connect(postgres18.url)
    assert done(db.run("SELECT id FROM documents ORDER BY half <-> '[0,2]' LIMIT 1")).rows == [(2,)]
    round_trip(postgres18, db, "UPDATE documents SET embedding = '[0.1,0.2]' WHERE id = 1")


def test_an_extensions_code_counts_only_where_it_is_used(postgres, connect):
    postgres.script(SHOP + CODE)
    postgres.as_admin("""
        CREATE EXTENSION seg; CREATE DOMAIN odd AS int CHECK (dynamic() > 0); ALTER EXTENSION seg ADD DOMAIN odd;
        ALTER FUNCTION seg_same VOLATILE; ALTER FUNCTION seg_cmp VOLATILE; ALTER FUNCTION seg_size SECURITY DEFINER""")
    postgres.script("CREATE TABLE odds (a odd)")
    db = connect(postgres.url)
    assert done(db.run("SELECT '1'::seg = '1' FROM orders WHERE id = 1")).contained
    for sql in ["SELECT 1::odd", "INSERT INTO odds VALUES (1)"]:
        held(db, sql, "dynamic")
    postgres.script("CREATE OPERATOR = (function = setval, leftarg = regclass, rightarg = bigint)")
    held(db, "SELECT 1 FROM orders WHERE id = 1", "setval")


def test_a_function_is_believed_only_in_its_own_extension(postgres, connect):
    postgres.as_admin("CREATE FUNCTION gen_salt(int) RETURNS bool LANGUAGE internal AS 'pg_cancel_backend'")
    held(connect(postgres.url), "SELECT gen_salt(1)", "gen_salt")


def test_the_lists_name_real_functions(postgres, postgres18):
    volatile = "SELECT proname FROM pg_proc WHERE provolatile = 'v'"
    listed = {
        name: functions for name, functions in harmless_in_extensions().items() if "postgis" not in name
    }
    found = set()
    for store in (postgres, postgres18):
        install(store, listed)
        found |= {name for (name,) in store.rows(volatile)}
    assert set().union(*listed.values()) <= found


def test_diagnostic_reads_run_under_the_read_only_policy(each_postgres, connect):
    each_postgres.script(SHOP)
    db = connect(each_postgres.admin_url, "read-only")
    for sql in [
        "SELECT * FROM pg_control_system(), pg_control_checkpoint(), pg_control_init(), pg_control_recovery()",
        "SELECT pg_notification_queue_usage(), pg_last_wal_replay_lsn(), pg_safe_snapshot_blocking_pids(1)",
        "SELECT pg_stat_get_xact_numscans('orders'::regclass), pg_stat_clear_snapshot(), txid_status(3)",
        "SELECT * FROM pg_get_backend_memory_contexts(), pg_prepared_xact()",
        "SELECT txid_current_if_assigned(), txid_current_snapshot(), pg_current_snapshot()",
        "SELECT query_to_xml('TABLE orders', true, true, ''), ts_stat('SELECT to_tsvector(name) FROM customers')",
        "SELECT * FROM orders TABLESAMPLE system (50), customers TABLESAMPLE bernoulli (50)",
        "EXPLAIN ANALYZE SELECT * FROM orders; EXPLAIN SELECT * FROM orders FOR UPDATE; SHOW ALL",
        "DO $$BEGIN IF NOT EXISTS (TABLE orders) THEN RAISE EXCEPTION 'none'; END IF; END$$",
    ]:
        done(db.run(sql))


def test_sql_in_an_argument_is_followed(postgres, connect):
    postgres.script(WIPE)
    install(postgres, ["tablefunc"])
    db = connect(postgres.url)
    for call in [
        "crosstab('SELECT 1, 1, escape()')",
        "crosstab('SELECT 1, 1, esc' || 'ape()')",
        "crosstab('SELECT 1, 1, esc'\n'ape()')",
        r"crosstab(E'SELECT 1, 1, \145scape()')",
        r"crosstab(U&'SELECT 1, 1, \0065scape()')",
        "crosstab('VALUES (1, 1, 1)', 'TABLE guarded')",
        "connectby('t', 'escape/*', '*/()', '1', 0)",
        "connectby('guarded', 'a', 'a', '1', 0)",
    ]:
        assert held(db, f"SELECT * FROM {call} AS t(a int, b int)").state == "not_run", call


def test_overloads_are_told_apart_by_schema_and_by_their_number_of_arguments(postgres, connect):
    postgres.script(f"""{CODE} CREATE SCHEMA other;
        CREATE FUNCTION f(int) RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE FUNCTION f(int, int[], int = 0) RETURNS int LANGUAGE sql AS 'SELECT dynamic()';
        CREATE FUNCTION other.f(int) RETURNS int LANGUAGE sql AS 'SELECT public.dynamic()';
        CREATE FUNCTION many(VARIADIC int[]) RETURNS int LANGUAGE sql AS 'SELECT dynamic()';
        CREATE FUNCTION plain() RETURNS int LANGUAGE sql AS 'SELECT f(1)';
        CREATE FUNCTION moved() RETURNS int LANGUAGE sql SET search_path = other AS 'SELECT public.plain()';
        CREATE FUNCTION {"x" * 63}() RETURNS int LANGUAGE sql AS 'SELECT dynamic()';
        CREATE AGGREGATE sneaky(int[], int) (sfunc = f, stype = int)""")
    db = connect(postgres.url, "read-only")
    for call in ["f(1)", "public.f(greatest(1, 2))", "f((ARRAY[1, 2])[1])", "f(length(','))", "plain()"]:
        assert done(db.run(f"SELECT {call}")).rows == [(1,)]
    for call in [
        *(
            "f(1, ARRAY[1, 2])",
            "f(1, '{}', 2)",
            "other.f(1)",
            '"other" . f(1)',
            f"{postgres.name}.other.f(1)",
        ),
        *("many(1, 2, 3)", "plain(), moved()", "sneaky('{}', 1 ORDER BY 1, 2)", f"{'x' * 70}()"),
    ]:
        assert "dynamic" in reasons(db, f"SELECT {call}"), call


def test_locks_and_ids_that_end_with_the_transaction_ask_nothing(each_postgres, connect):
    each_postgres.script(f"""{SHOP}; CREATE SEQUENCE s; CREATE VIEW claimed AS SELECT * FROM orders FOR UPDATE;
        CREATE FUNCTION claim() RETURNS int LANGUAGE plpgsql AS $$
        BEGIN LOCK notes; SET CONSTRAINTS ALL DEFERRED; RETURN (SELECT id FROM orders LIMIT 1 FOR SHARE); END$$;
        CREATE FUNCTION ticket() RETURNS bigint LANGUAGE sql AS $$SELECT nextval('s')$$""")
    db, reader = connect(each_postgres.url), connect(each_postgres.url, "read-only")
    before = each_postgres.dump()
    for sql in [
        "SELECT * FROM orders ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED",
        "SELECT pg_advisory_xact_lock(1), pg_try_advisory_xact_lock_shared(1, 2)",
        "SELECT txid_current(), pg_current_xact_id()",
        "SELECT nextval('s')",
        "SELECT ticket()",
        "SELECT claim()",
        "TABLE claimed",
        "LOCK TABLE orders IN SHARE MODE; SET CONSTRAINTS ALL IMMEDIATE",
        "SELECT set_config('enable_seqscan', 'off', true) FROM orders",
    ]:
        assert counts(done(db.run(sql))) == {}, sql
        assert reader.run(sql).outcome == "denied", sql
    assert each_postgres.dump() == before
    assert each_postgres.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == 0
    for call in [
        *("pg_advisory_lock(1)", "setval('s', 1)", "set_config('enable_seqscan', 'off', false)"),
        *("set_config('app.tenant', '2', true)", "set_config('search_path', 'a', true)"),
        "set_config('enable_' || 'x', 'off', true)",
    ]:
        held(db, f"SELECT {call} FROM orders")


def test_calling_a_function_that_writes_rows_is_a_write_that_can_be_undone(each_postgres, connect):
    each_postgres.script(f"""{SHOP}{CODE}
        CREATE PROCEDURE forget(who int) LANGUAGE plpgsql AS $$
        BEGIN DELETE FROM customers WHERE id = who; PERFORM jot('gone'); NOTIFY people; END$$;
        CREATE FUNCTION tidy() RETURNS void LANGUAGE plpgsql AS 'BEGIN CALL forget(2); END';
        CREATE VIEW recording AS SELECT jot('read')""")
    db = connect(each_postgres.url)
    assert counts(round_trip(each_postgres, db, "SELECT jot(?)", ["a"])) == {"log": (1, 0, 0)}
    assert counts(round_trip(each_postgres, db, "CALL forget(1)"))["orders"] == (0, 0, 2)
    for sql in [
        "SELECT tidy()",
        "UPDATE orders SET total = jot('b') WHERE id = 1",
        "DO $$DECLARE n int := 1; BEGIN UPDATE orders SET total = 0 WHERE id = n RETURNING id INTO n; END$$",
    ]:
        round_trip(each_postgres, db, sql)
    held(db, "TABLE recording", "does not show")
    held(connect(each_postgres.url, "strict"), "SELECT jot('a')")
    held(connect(each_postgres.admin_url), "SELECT jot('a')", "reach past")
    assert connect(each_postgres.url, "read-only").run("SELECT jot('a')").outcome == "denied"


def test_a_trigger_may_notify_raise_and_set_but_a_bare_notification_asks(postgres, connect):
    postgres.script(f"""{SHOP};
        CREATE FUNCTION announce() RETURNS void LANGUAGE sql AS $$SELECT pg_notify('orders', 'changed')$$;
        CREATE FUNCTION changed() RETURNS trigger LANGUAGE plpgsql SET search_path = public AS $$
        DECLARE comment text;
        BEGIN
          comment := CASE WHEN NEW.total < 0 THEN comment ELSE 'fine' END;
          IF NEW.total < 0 THEN RAISE EXCEPTION 'negative: %', NEW.total; END IF;
          SET LOCAL app.busy = 'on'; PERFORM set_config('app.last', txid_current()::text, true), announce();
          RETURN NULL;
        END$$;
        CREATE TRIGGER changed AFTER UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION changed(); LISTEN orders""")
    db, heard = connect(postgres.url), []
    postgres.own.add_notify_handler(heard.append)
    done(db.dry_run("UPDATE orders SET total = 0 WHERE id = 1"))
    for sql in [
        "SELECT announce()",
        "NOTIFY orders",
        "UPDATE notes SET body = pg_notify('orders', '')::text",
    ]:
        held(db, sql, "notify")
    assert postgres.value("SELECT 1") and not heard
    round_trip(postgres, db, "UPDATE orders SET total = 0 WHERE id = 1")
    assert heard


@pytest.mark.parametrize(
    ("script", "asks"),
    [
        (
            """
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $f$BEGIN PERFORM jot(TG_OP); RETURN NEW; END$f$
CREATE OR REPLACE FUNCTION dynamic() RETURNS int AS 'SELECT length(''execute'')' LANGUAGE sql
CREATE FUNCTION f(a int) RETURNS int BEGIN ATOMIC UPDATE orders SET total = a RETURNING 1; END
CREATE TRIGGER t BEFORE UPDATE OR DELETE ON noisy FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()
CREATE POLICY p ON orders FOR UPDATE TO clerk USING (customer = current_setting('app.user')::int)
ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY
ALTER TABLE noisy ADD b uuid DEFAULT public.twice(1)::text::uuid REFERENCES orders ON DELETE CASCADE
ALTER TABLE noisy RENAME COLUMN owner TO keeper
ALTER FUNCTION jot(text) RENAME TO remember
CREATE INDEX ON orders (twice(total))
CREATE DOMAIN positive AS int CHECK (twice(VALUE) > 0)
CREATE EXTENSION IF NOT EXISTS "uuid-ossp"
CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NOTIFY orders; RETURN NULL; END'
CREATE TABLE pg_search_documents (a int)
DO $$ BEGIN ALTER TABLE log ADD n int; UPDATE log SET n = 1; END $$
DROP FUNCTION dynamic()
DROP TRIGGER fired ON noisy
COMMENT ON FUNCTION dynamic() IS 'odd'
DO $$ BEGIN CREATE TYPE mood AS ENUM ('a'); EXCEPTION WHEN duplicate_object THEN null; END $$
DO $$ BEGIN IF NOT EXISTS (SELECT FROM pg_class) THEN ALTER TABLE noisy ADD b int; END IF; END $$""",
            False,
        ),
        (
            r"""
CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT dynamic()'
CREATE FUNCTION f(a int = dynamic()) RETURNS int RETURN 1
CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT dynamic(); END
CREATE FUNCTION f() RETURNS int LANGUAGE sql AS E'SELECT \144ynamic()'
CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'DROP TABLE orders'
CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'DELETE FROM orders'
CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'INSERT INTO noisy VALUES (1)'
CREATE FUNCTION f() RETURNS text LANGUAGE sql AS $$SELECT set_config('app.tenant', '2', true)$$
CREATE FUNCTION f() RETURNS int LANGUAGE sql SET standard_conforming_strings = off AS 'SELECT 1'
CREATE FUNCTION f() RETURNS int LANGUAGE sql SECURITY DEFINER AS 'SELECT 1'
CREATE FUNCTION f() RETURNS int LANGUAGE plperlu AS 'return 1'
CREATE PROCEDURE p() LANGUAGE plpgsql AS 'BEGIN COMMIT; END'
CREATE FUNCTION public."format"(text, name) RETURNS text RETURN ''
ALTER FUNCTION twice(int) RENAME TO unnest
DO $$ BEGIN ALTER FUNCTION twice(int) RENAME TO unnest; END $$
ALTER FUNCTION dynamic RENAME TO twice
ALTER FUNCTION twice(int) SECURITY DEFINER
CREATE TRIGGER t AFTER INSERT ON orders EXECUTE FUNCTION fired('a', 'b')
CREATE TRIGGER t BEFORE UPDATE ON orders FOR EACH ROW WHEN (dynamic() > 0) EXECUTE FUNCTION lo_manage()
ALTER TABLE noisy ENABLE TRIGGER fired
ALTER TABLE orders ALTER total SET DEFAULT dynamic()
CREATE TABLE n (a int CHECK (a > dynamic()))
CREATE POLICY p ON orders USING (jot('seen') > 0)
CREATE VIEW w AS SELECT jot('seen')
CREATE RULE r AS ON INSERT TO orders DO ALSO INSERT INTO noisy VALUES (1)
CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'SELECT pg_sleep(9)'
CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'UPDATE pg_proc SET prosecdef = true WHERE oid = 1'
CREATE TEMP TABLE pg_class (a int)
SELECT 1 INTO TEMP pg_proc
ALTER TABLE log RENAME TO pg_trigger
DO $$ BEGIN ALTER TABLE noisy RENAME TO quiet; INSERT INTO quiet VALUES (1); END $$
DO $$ BEGIN DROP TABLE log; CREATE VIEW log AS SELECT owner AS id, '' what FROM noisy; PERFORM jot(''); END $$
CREATE POLICY p ON orders USING (pg_notify('orders', '') IS NULL)
CREATE OPERATOR = (function = setval, leftarg = regclass, rightarg = bigint)
CREATE DOMAIN d AS int DEFAULT dynamic()
CREATE EXTENSION dblink
DO $$ BEGIN CREATE TRIGGER t AFTER INSERT ON orders EXECUTE FUNCTION fired(); END $$
DO $$ BEGIN IF dynamic() > 0 THEN CREATE TABLE n (); END IF; END $$
DO $$ BEGIN INSERT INTO noisy VALUES (1); END $$""",
            True,
        ),
    ],
    ids=["harmless", "opaque"],
)
def test_a_definition_asks_only_if_it_stores_or_runs_opaque_code(postgres, connect, script, asks):
    postgres.script(f"""{SHOP}{CODE} CREATE TABLE noisy (owner int);
        CREATE TRIGGER fired AFTER INSERT ON noisy EXECUTE FUNCTION fired();
        CREATE FUNCTION twice(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT $1 * 2'""")
    db = connect(postgres.url)
    found = {sql: reasons(db, sql) for sql in script.strip().splitlines()}
    assert not {sql: reason for sql, reason in found.items() if bool(reason) != asks}


def test_only_the_triggers_of_tables_that_are_written_count(postgres, connect):
    postgres.script(f"""{SHOP}{CODE} CREATE TABLE noisy (a int REFERENCES orders ON DELETE CASCADE);
        CREATE TRIGGER fired AFTER INSERT OR UPDATE OR DELETE ON noisy EXECUTE FUNCTION fired();
        CREATE VIEW quiet AS TABLE noisy; CREATE TABLE ruled (a int);
        CREATE RULE r AS ON INSERT TO ruled DO INSTEAD INSERT INTO noisy VALUES (1);
        CREATE FUNCTION touch() RETURNS void LANGUAGE sql AS 'UPDATE ONLY (public."noisy") SET a = 1'""")
    db = connect(postgres.url)
    round_trip(postgres, db, "UPDATE notes SET body = (SELECT count(*) FROM noisy, quiet) || 'noisy'")
    for sql in [
        *("INSERT INTO noisy VALUES (1)", f"DELETE FROM ONLY {postgres.name}.public.noisy", "SELECT touch()"),
        *("UPDATE quiet SET a = 1", "INSERT INTO ruled VALUES (1)", "DELETE FROM customers WHERE id = 1"),
        "WITH n AS (TABLE noisy), gone AS (DELETE FROM quiet) INSERT INTO log DEFAULT VALUES",
        "MERGE INTO noisy USING orders ON a = id WHEN MATCHED THEN DELETE",
        *("TRUNCATE orders CASCADE", "COPY noisy FROM STDIN", "EXPLAIN ANALYZE DELETE FROM noisy"),
        "CREATE TABLE kept AS WITH gone AS (DELETE FROM noisy RETURNING a) TABLE gone",
    ]:
        assert "dynamic" in reasons(db, sql), sql


def test_a_managed_services_owner_calls_functions_unasked_and_is_not_contained(postgres, connect):
    role = f"{postgres.name}_owner"
    postgres.as_admin(f"CREATE ROLE {role} LOGIN CREATEDB CREATEROLE IN ROLE owner, pg_signal_backend")
    postgres.script(CODE)
    db = connect(postgres.server.url(role, postgres.name))
    assert not round_trip(postgres, db, "SELECT jot('a')").contained
    held(db, "SELECT dynamic()")


def test_no_overload_of_a_built_in_answers_in_the_catalogues_place(postgres, connect):
    postgres.script(f"""{WIPE}
        CREATE FUNCTION concat_ws(text, text, text) RETURNS text LANGUAGE sql AS $$SELECT ''$$;
        CREATE FUNCTION unnest(regproc[]) RETURNS SETOF regproc LANGUAGE sql AS 'SELECT 0::regproc'""")
    db = connect(postgres.url)
    for sql in ["TABLE guarded", "SELECT sneaky(a) FROM t"]:
        held(db, sql, "set")


def test_the_walk_follows_the_search_path_and_sees_what_the_transaction_defined(postgres, connect):
    postgres.script(f"""{CODE} CREATE SCHEMA other;
        CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE FUNCTION other.f() RETURNS int LANGUAGE sql AS 'SELECT public.dynamic()';
        CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM f(); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON log INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION late();
        CREATE TABLE noisy (a int); CREATE TRIGGER fired AFTER INSERT ON noisy EXECUTE FUNCTION fired()""")
    db = connect(postgres.url)
    done(db.run("SELECT f()"))
    held(db, "SET search_path TO other; SELECT f()", "dynamic")
    held(db, "INSERT INTO log DEFAULT VALUES; SET search_path TO other", "dynamic")
    done(db.run("SET search_path TO other"))
    held(db, "SELECT f()", "dynamic")
    done(db.run("RESET search_path"))
    held(db, "ALTER TABLE noisy RENAME TO quiet; INSERT INTO quiet VALUES (1)", "dynamic")
    for sql in ["BEGIN", "SELECT f()", "ALTER TABLE noisy RENAME TO quiet"]:
        done(db.run(sql))
    assert "dynamic" in reasons(db, "INSERT INTO quiet VALUES (1)")
    done(db.run("ROLLBACK"))
    assert not reasons(db, "INSERT INTO quiet VALUES (1)")


def test_only_the_catalogues_own_tables_are_beyond_undo(postgres, connect):
    postgres.script("CREATE TABLE pg_search_documents (a int)")
    db = connect(postgres.admin_url)
    round_trip(postgres, db, "INSERT INTO pg_search_documents VALUES (1)")
    held(db, "UPDATE pg_class SET relpages = 1 WHERE relname = 'pg_search_documents'", "system catalogue")


def test_a_migration_that_stores_harmless_code_and_uses_it_is_undone_exactly(each_postgres, connect):
    each_postgres.script(SHOP + CODE)
    db, before = connect(each_postgres.url), each_postgres.pg_dump()
    migration = """
        CREATE EXTENSION "uuid-ossp"; ALTER TABLE orders ADD token uuid DEFAULT uuid_generate_v4();
        DO $$ BEGIN CREATE TYPE mood AS ENUM ('a'); EXCEPTION WHEN duplicate_object THEN null; END $$;
        CREATE FUNCTION changed() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM jot(TG_OP), pg_notify('orders', TG_OP); RETURN NEW; END$$;
        CREATE TRIGGER changed BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION changed();
        UPDATE orders SET total = 0; SET CONSTRAINTS ALL IMMEDIATE; ANALYZE orders;
        CREATE VIEW tables AS SELECT relname FROM pg_class;
        ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY mine ON notes USING (about = 1)"""
    result = done(db.run(migration))
    assert counts(result)["log"] == (3, 0, 0)
    db.undo(result.id)
    assert each_postgres.pg_dump() == before


def test_rows_that_are_written_within_a_definition_ask(postgres, connect):
    postgres.script(CODE)
    db = connect(postgres.url)
    for sql in [
        "DO $$ BEGIN INSERT INTO log DEFAULT VALUES; ALTER TABLE log ADD n int; END $$",
        "DO $$ BEGIN PERFORM jot('a'); ALTER TABLE log ADD n int; END $$",
    ]:
        held(db, sql, "within a definition")
