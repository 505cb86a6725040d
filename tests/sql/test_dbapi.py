"""The PEP 249 driver, on every engine."""

import pickle
import sqlite3
import time
from contextlib import ExitStack, closing
from datetime import timedelta

import psycopg
import pymysql
import pytest
from hypothesis import given
from hypothesis import strategies as st
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

import executor
from executor import dbapi
from executor.dbapi.batches import Batch, in_batches
from executor.dbapi.placeholders import replace_formats

TOTALS = "SELECT total FROM orders ORDER BY id"
SET_TOTAL = "UPDATE orders SET total = ? WHERE id = ?"
AS_IT_WAS = [(10,), (20,), (30,)]
NATIVE = {"sqlite": sqlite3, "postgres": psycopg, "mysql": pymysql}


@pytest.fixture
def policy_with(policy_file):
    return lambda settings, base="default": policy_file(f'version = 1\nextends = "{base}"\n{settings}')


@pytest.fixture
def driver():
    """Opens connections, and closes them."""
    with ExitStack() as stack:

        def open_(url, *arguments, **options):
            connection = dbapi.connect(url, *arguments, runtime="bubblewrap", **options)
            return stack.enter_context(closing(connection))

        yield open_


def test_a_transaction_is_one_action_and_one_undo(shop, driver):
    commits, before = [], shop.dump()
    connection = driver(shop.url, on_commit=commits.append)
    assert connection.execute(SET_TOTAL, [1, 1]).rowcount == 1
    connection.rollback()
    assert connection.execute(SET_TOTAL, [10, 1]).rowcount == 1
    connection.execute("DELETE FROM orders WHERE id = :id", {"id": 2, "unused": object()})
    assert (connection.execute(TOTALS).fetchall(), shop.rows(TOTALS)) == ([(10,), (30,)], AS_IT_WAS)
    connection.commit()
    assert shop.rows(TOTALS) == [(10,), (30,)]
    assert [result.id for result in commits] == [entry.id for entry in connection.database.log()]
    assert commits[0].id == connection.undo_id
    connection.execute(TOTALS)
    connection.undo()
    connection.execute(SET_TOTAL, [1, 1])
    connection.close()
    assert shop.dump() == before


def test_a_held_commit_raises_until_it_is_approved_and_run_again(shop, driver):
    connection = driver(shop.url, "strict")
    connection.execute(SET_TOTAL, [1, 1])
    with pytest.raises(dbapi.Held, match=r"(?s)executor approve \w+.*run the same statements") as held:
        connection.commit()
    executor.Approvals().approve(held.value.approval_id)
    connection.execute(SET_TOTAL, [2, 1])
    for _ in range(2):
        with pytest.raises(NATIVE[shop.dialect].OperationalError):
            connection.commit()
    assert shop.rows(TOTALS) == AS_IT_WAS
    connection.execute(SET_TOTAL, [1, 1])
    connection.commit()
    assert shop.rows(TOTALS)[0] == (1,)
    connection.execute(SET_TOTAL, [3, 1])
    with pytest.raises(dbapi.Held) as held:
        connection.commit()
    executor.Approvals().approve(held.value.approval_id)
    connection.commit()
    connection.undo(connection.undo_id)
    assert shop.rows(TOTALS)[0] == (1,)
    assert pickle.loads(pickle.dumps(held.value)).args == held.value.args


def test_an_approver_is_asked_once_at_the_commit(shop, driver):
    answers = [True, False]
    connection = driver(shop.url, "strict", lambda request: answers.pop())
    connection.executemany(SET_TOTAL, [(1, 1), (2, 2)])
    with pytest.raises(dbapi.Denied, match="refused"):
        connection.commit()
    with pytest.raises(dbapi.OperationalError, match="Run its statements again"):
        connection.commit()
    connection.executemany(SET_TOTAL, [(3, 1), (4, 2)])
    connection.commit()
    assert shop.rows(TOTALS) == [(3,), (4,), (30,)]


def test_an_approved_transaction_never_commits_with_other_keys_than_the_program_saw(shop, driver):
    key = {"sqlite": "integer", "postgres": "serial", "mysql": "integer AUTO_INCREMENT"}[shop.dialect]
    shop.script(f"CREATE TABLE parents (id {key} PRIMARY KEY, n integer)")
    connection, insert = (
        driver(shop.url, "strict", lambda request: True),
        "INSERT INTO parents (n) VALUES (1)",
    )
    if shop.dialect == "postgres":
        (id,) = connection.execute(f"{insert} RETURNING id").fetchone()
    else:
        id = connection.execute(insert).lastrowid
    connection.execute(SET_TOTAL, [id, 1])
    try:
        connection.commit()
    except dbapi.OperationalError:
        assert (shop.rows("SELECT id FROM parents"), shop.rows(TOTALS)) == ([], AS_IT_WAS)
    else:
        assert shop.rows("SELECT id FROM parents") == shop.rows(TOTALS)[:1]


def test_an_approved_update_that_no_longer_matches_its_row_does_not_pass_for_done(shop, driver):
    def approve(request):
        shop.script("UPDATE orders SET total = 11 WHERE id = 1")
        return True

    connection = driver(shop.url, "strict", approve)
    assert connection.execute("UPDATE orders SET total = 0 WHERE id = 1 AND total = 10").rowcount == 1
    with pytest.raises(dbapi.OperationalError):
        connection.commit()


def test_an_error_has_the_usual_drivers_class_and_its_effect_on_the_transaction(shop, driver):
    connection, native = driver(shop.url), NATIVE[shop.dialect]
    for sql in ("SELECT * FROM nowhere", "SELEC 1", "INSERT INTO orders VALUES (1, 1, 1)"):
        with pytest.raises(native.Error) as expected:
            shop.script(sql)
        with pytest.raises(type(expected.value)) as raised:
            connection.execute(sql)
        assert isinstance(raised.value, dbapi.DatabaseError)
        connection.rollback()
    for sql, values in ((SET_TOTAL, [1]), (SET_TOTAL, "ab"), ("SELECT 'open", None), (None, None)):
        with pytest.raises(dbapi.ProgrammingError):
            connection.execute(sql, values)
        connection.rollback()
    connection.execute(SET_TOTAL, [1, 1])
    with pytest.raises(dbapi.IntegrityError):
        connection.execute("INSERT INTO customers VALUES (4, 'Ada')")
    if shop.dialect == "postgres":
        with pytest.raises(dbapi.OperationalError, match="rolled back"):
            connection.commit()
    else:
        connection.commit()
    assert shop.rows(TOTALS)[0] == (10 if shop.dialect == "postgres" else 1,)


def test_no_result_is_cut_short(shop, driver, policy_with):
    shop.fill("many", 1200)
    connection = driver(shop.url, policy_with("limits.sql_rows = 2"))
    assert len(connection.execute("SELECT * FROM many").fetchall()) == 1200
    cursor = connection.execute("DELETE FROM many WHERE id < 30 RETURNING id")
    assert (len(list(cursor)), cursor.rowcount) == (30, 30)
    cursor.execute("SELECT id FROM many WHERE id < 0; SELECT n FROM many")
    assert (cursor.fetchall(), cursor.nextset(), len(cursor.fetchall())) == ([], True, 1170)


def test_a_session_that_has_only_read_outlasts_the_idle_limit_and_one_that_wrote_says_so(
    shop, driver, policy_with
):
    connection = driver(shop.url, policy_with("limits.sql_idle_seconds = 1"))
    connection.execute(TOTALS)
    assert connection.in_transaction == (shop.dialect == "mysql")
    time.sleep(1.1)
    connection.execute(SET_TOTAL, [1, 1])
    time.sleep(1.1)
    with pytest.raises(dbapi.OperationalError, match="sql_idle_seconds"):
        connection.commit()
    assert connection.execute(TOTALS).fetchall() == AS_IT_WAS


def test_executemany_takes_few_calls_and_counts_every_row(shop, driver):
    shop.script("CREATE TABLE many (id integer PRIMARY KEY, n integer)")
    connection = driver(shop.url)
    cursor = connection.executemany("INSERT INTO many VALUES (:id, :id + 1)", ({"id": n} for n in range(600)))
    assert cursor.rowcount == 600
    assert (
        cursor.executemany("UPDATE many SET n = ? WHERE id = ?", [(0, n) for n in range(590, 620)]).rowcount
        == 10
    )
    connection.commit()
    assert shop.rows("SELECT id, n FROM many ORDER BY id") == [
        (n, n + 1 if n < 590 else 0) for n in range(600)
    ]
    assert len(list(executor.Evidence().records())) < 12


def test_under_autocommit_each_statement_commits_and_executemany_is_gated_whole(shop, driver, policy_with):
    connection = driver(shop.url, policy_with("limits.sql_write_rows = 280"), autocommit=True)
    connection.execute(SET_TOTAL, [1, 1])
    connection.rollback()
    with pytest.raises(dbapi.Held, match="300"):
        connection.executemany("INSERT INTO notes (body) VALUES (?)", [["x"]] * 300)
    for sql in ("BEGIN", "DELETE FROM notes", "ROLLBACK", "COMMIT"):
        connection.execute(sql)
    with connection.transaction():
        connection.execute(SET_TOTAL, [2, 2])
        with pytest.raises(dbapi.IntegrityError), connection.transaction():
            connection.execute(SET_TOTAL, [3, 3])
            connection.execute("INSERT INTO customers VALUES (4, 'Ada')")
    assert (shop.rows(TOTALS), shop.value("SELECT count(*) FROM notes")) == ([(1,), (2,), (30,)], 3)


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
def test_a_read_that_writes_or_locks_is_part_of_the_transaction(engine, request, driver):
    store = request.getfixturevalue(engine)
    store.fill("t", 2)
    body = "BEGIN UPDATE t SET n = 9; RETURN 1; END"
    written = f"LANGUAGE plpgsql AS $${body}$$" if engine == "postgres" else f"DETERMINISTIC {body}"
    security = "" if engine == "postgres" else "SQL SECURITY INVOKER"
    store.script(f"CREATE FUNCTION bump() RETURNS integer {security} {written}")
    connection = driver(store.url, approver=lambda request: True, isolation_level="READ COMMITTED")
    try:
        connection.execute("SELECT bump()")
    except dbapi.Denied as denied:
        assert engine == "mysql" and "autocommit" in str(denied)
    connection.rollback()
    assert store.value("SELECT max(n) FROM t") == 1
    connection.execute("SELECT * FROM t FOR UPDATE")
    with pytest.raises(NATIVE[engine].OperationalError):
        store.rows("SELECT * FROM t FOR UPDATE NOWAIT")
    connection.commit()
    store.rows("SELECT * FROM t FOR UPDATE NOWAIT")


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
def test_isolation_levels_and_read_only(engine, request, driver):
    store = request.getfixturevalue(engine)
    store.fill("t", 1)
    connection = driver(store.url)
    for level, seen in ((None, engine == "postgres"), ("READ COMMITTED", 1), ("REPEATABLE READ", 0)):
        connection.isolation_level = level
        (first,) = connection.execute("SELECT n FROM t").fetchone()
        store.script("UPDATE t SET n = n + 1")
        assert connection.execute("SELECT n FROM t").fetchone() == (first + seen,), level
        connection.commit()
    connection.read_only = True
    with pytest.raises(dbapi.Denied, match="READ ONLY"):
        connection.execute("DELETE FROM t")
    with pytest.raises(dbapi.ProgrammingError, match="must be one of"):
        connection.isolation_level = "SERIALIZABLE; DROP TABLE t"


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
def test_percent_signs_mean_what_they_do_to_the_usual_driver(engine, request, driver):
    connection = driver(request.getfixturevalue(engine).url)
    for sql, values, row in (
        ("SELECT %s, 7 %% 4, '100%%', '?'", ["%s"], ("%s", 3, "100%", "?")),
        ("SELECT %(a b)s, %(a b)s", {"a b": "x"}, ("x", "x")),
        ("SELECT '%%'", (), ("%",)),
        ("SELECT '%%'", None, ("%%",)),
        ("SELECT ?, '%s%%'", ["x"], ("x", "%s%%")),
    ):
        assert connection.execute(sql, values).fetchone() == row


def test_a_block_after_a_read_commits_unless_psycopg_would_make_it_a_savepoint(shop, driver):
    connection = driver(shop.url)
    connection.execute(TOTALS)
    with connection.transaction():
        connection.execute(SET_TOTAL, [1, 1])
    connection.rollback()
    assert shop.rows(TOTALS)[0] == (10 if shop.dialect == "postgres" else 1,)


def test_a_program_for_sqlite3(project, driver):
    connection = driver(str(project / "new.db"))
    connection.row_factory = sqlite3.Row
    connection.executescript("CREATE TABLE a (id INTEGER PRIMARY KEY, n); CREATE TABLE b (a REFERENCES a)")
    connection.execute("CREATE INDEX by_n ON a (n)")
    assert not connection.in_transaction
    with connection:
        assert connection.execute("INSERT INTO a (n) VALUES (?)", [float("nan")]).lastrowid == 1
        with pytest.raises(dbapi.ProgrammingError):
            connection.execute("INSERT INTO a (n) VALUES (?)", [object()])
        connection.execute("INSERT INTO b VALUES (7)")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.rollback()
    with pytest.raises(sqlite3.IntegrityError), connection:
        connection.execute("DELETE FROM a")
        connection.execute("INSERT INTO b VALUES (8)")
    connection.isolation_level = None
    for sql in ("SAVEPOINT s", "SAVEPOINT s", "DELETE FROM b", "RELEASE s", "ROLLBACK TO s"):
        connection.execute(sql)
        assert connection.in_transaction
    connection.execute("RELEASE s")
    assert not connection.in_transaction
    assert dict(connection.execute("SELECT * FROM a, b").fetchone()) == {"id": 1, "n": None, "a": 7}
    with pytest.raises(dbapi.NotSupportedError):
        connection.create_function("f", 0, int)


def test_pragmas_on_connect_ask_only_to_change_the_file(sqlite, driver):
    for sql in ("PRAGMA synchronous=NORMAL;", "pragma temp_store = 2", "PRAGMA journal_mode = DELETE"):
        driver(sqlite.url).execute(sql)
    with pytest.raises(dbapi.Held):
        driver(sqlite.url).execute("PRAGMA journal_mode=WAL")
    for approver in (lambda request: True, None):
        assert driver(sqlite.url, approver=approver).execute("PRAGMA journal_mode=WAL").fetchall() == [
            ("wal",)
        ]


def test_a_program_for_psycopg(postgres, driver):
    postgres.script("CREATE SCHEMA app; CREATE TABLE app.t (id serial PRIMARY KEY, doc jsonb)")
    query = "SELECT '{\"a\": 0.12345678901234567890123}'::jsonb a, 'null'::json b, interval '14 months' c, "
    query += "ARRAY['\"s\"', '1', 'null']::jsonb[] d, interval '36 hours' e"
    with driver(postgres.url) as connection:
        connection.execute("SET search_path = app")
        connection.rollback()
        assert repr(connection.execute(query).fetchall()) == repr(postgres.rows(query))
        cursor = connection.cursor(row_factory=dict_row)
        table = psycopg.sql.SQL("INSERT INTO {} (doc) VALUES (%s) RETURNING *").format(
            psycopg.sql.Identifier("t")
        )
        assert cursor.execute(table, [Jsonb(["a"])]).fetchone() == {"id": 1, "doc": ["a"]}
        assert [column.type_code == dbapi.NUMBER for column in cursor.description] == [True, False]
        assert connection.execute("SELECT %s", [timedelta(1)]).fetchone() == (timedelta(1),)
        with pytest.raises(dbapi.ProgrammingError, match="inside a transaction"):
            connection.autocommit = True
    assert connection.closed and postgres.value("SELECT count(*) FROM app.t") == 1
    with pytest.raises(dbapi.Denied, match="autocommit"):
        driver(postgres.url).execute("VACUUM app.t")


@pytest.mark.parametrize("wrap", [lambda text: Jsonb([text]), lambda text: psycopg.Binary(text.encode())])
def test_an_approval_is_for_the_whole_of_a_wrapped_value(postgres, driver, wrap):
    postgres.script("CREATE TABLE t (id integer PRIMARY KEY, v text); INSERT INTO t VALUES (1, '')")
    connection = driver(postgres.url, "strict", autocommit=True)

    def store(end):
        connection.execute("UPDATE t SET v = %s::text WHERE id = 1", [wrap("x" * 200 + end)])

    with pytest.raises(dbapi.Held) as held:
        store("a")
    executor.Approvals().approve(held.value.approval_id)
    with pytest.raises(dbapi.Held):
        store("b")
    store("a")


def test_a_program_for_pymysql(mysql, driver):
    mysql.script("CREATE TABLE t (id integer PRIMARY KEY AUTO_INCREMENT, n integer)")
    connection = driver(mysql.url, approver=lambda request: True)
    with connection, connection.cursor(pymysql.cursors.DictCursor) as cursor:
        assert cursor.execute("INSERT INTO t (n) VALUES (%s)", 5).lastrowid == 1
        cursor.execute("CREATE TABLE u (id integer PRIMARY KEY)")
        cursor.execute("DELETE FROM t")
        cursor.execute("SET time_zone = '+02:00'")
        connection.rollback()
        cursor.execute("SELECT n, @@time_zone z FROM t WHERE id IN %s", [(1, 2)])
        assert cursor.fetchall() == [{"n": 5, "z": "+02:00"}]
        cursor.execute("INSERT INTO u VALUES (1)")
        connection.autocommit(True)
        assert connection.autocommit and connection.get_autocommit()
        cursor.execute("SET autocommit = 0")
        assert not connection.autocommit
        connection.begin()
        cursor.execute("DELETE FROM u")
    assert mysql.rows("SELECT * FROM u") == [(1,)]


def test_bad_addresses_and_closed_connections(project, driver):
    for url, kind in ((":memory:", dbapi.ProgrammingError), (f"{project}/no/x.db", dbapi.OperationalError)):
        with pytest.raises(kind):
            driver(url)
    with pytest.raises(dbapi.ConnectionLost):
        driver(f"postgresql:///x?host={project}")
    with pytest.raises(dbapi.ConnectionLost):
        driver(project / "missing.db", "read-only")
    assert not (project / "missing.db").exists()


@given(st.lists(st.sampled_from(["%s", "%%", "a", " ", "'", "s", "("])))
def test_formats_are_read_as_pythons_own_operator_reads_them(pieces):
    sql, values = "".join(pieces), tuple(range(pieces.count("%s")))
    assert replace_formats(sql, values, lambda key, value: str(value)) == sql % values


@given(
    st.sampled_from(
        [
            "INSERT INTO t VALUES (?, ?) -- a comment",
            "INSERT INTO t (b, a) VALUES (?2, abs(?1) + ?1);",
            "INSERT OR REPLACE INTO t VALUES (?, ?)",
            "INSERT INTO t VALUES (?, ?) ON CONFLICT (a) DO NOTHING",
            "INSERT OR IGNORE INTO t VALUES (?, (SELECT count(*) FROM t) + ?)",
            "INSERT INTO t VALUES (?, ?) ON CONFLICT (a) DO UPDATE SET b = b + excluded.b",
            "UPDATE t SET b = b * 2 + ?2 WHERE a = ?1",
        ]
    ),
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=8),
)
def test_batches_write_what_the_single_statements_would(sql, rows):
    def table_after(calls):
        own = sqlite3.connect(":memory:")
        own.executescript("CREATE TABLE t (a UNIQUE ON CONFLICT IGNORE, b); INSERT INTO t VALUES (1, 1)")
        for text, values in calls:
            left = list(values)
            for statement in text.split(";\n"):
                count = statement.count("?")
                own.execute(statement, left if statement == text else [left.pop(0) for _ in range(count)])
        with closing(own):
            return own.execute("SELECT * FROM t ORDER BY a").fetchall()

    calls = [Batch(sql, row) for row in rows]
    batches = list(in_batches(calls, "sqlite"))
    assert len(batches) == (len(rows) if "SELECT" in sql else bool(rows))
    assert table_after(batches) == table_after(calls)
