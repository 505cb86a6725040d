"""The analysis that the runner relies on."""

import pytest

from executor import InputError
from executor.classify.sql import analyze_sql
from executor.classify.sql.functions import KNOWN_EFFECTS, pure_functions
from executor.model.sql import FunctionCall, TableName, Write


def only(text, dialect="postgres"):
    (statement,) = analyze_sql(text, dialect).statements
    return statement


@pytest.mark.parametrize(
    ("dialect", "first"),
    [
        ("postgres", "SELECT $a$ ; $$ $a$"),
        ("postgres", "SELECT E'a' -- x\n'\\';'"),
        ("postgres", "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1 AS case; SELECT 2; END"),
        ("postgres", "CREATE FUNCTION f() RETURNS void BEGIN ATOMIC END"),
        ("postgres", "CREATE FUNCTION f(begin atomic) RETURNS int RETURN 1"),
        ("postgres", "CREATE RULE r AS ON INSERT TO t DO (SELECT 1; SELECT 2)"),
        (
            "sqlite",
            "CREATE TEMP TRIGGER g AFTER INSERT ON t BEGIN SELECT CASE 1 WHEN 1 THEN 2 END; SELECT 1; END",
        ),
        ("mysql", "CREATE PROCEDURE p() BEGIN IF 1 THEN SELECT CASE 1 WHEN 1 THEN 2 END; END IF; END"),
        ("mysql", "CREATE TABLE event (begin int)"),
        ("mysql", "/*!40101 SET a = 1 */"),
    ],
)
def test_splitting(dialect, first):
    text = f"\ufeff-- note\r\n;{first} ;;\r\nDROP TABLE t /* note */\r\n"
    statements = analyze_sql(text, dialect).statements
    assert [statement.text for statement in statements] == [first, "DROP TABLE t"]
    assert all(text[slice(*statement.span)] == statement.text for statement in statements)


@pytest.mark.parametrize("dialect", ["postgres", "mysql"])
def test_splitting_follows_the_connections_backslash_rule(dialect):
    text = "SELECT '\\'; DELETE FROM t; -- '"
    assert len(analyze_sql(text, dialect, backslash_escapes=True).statements) == 1
    assert len(analyze_sql(text, dialect, backslash_escapes=False).statements) == 2


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        ("postgres", "SELECT ?, a ? 'k', a ?| b, '?' FROM t WHERE a=? LIMIT ?", [("?", None)] * 3),
        ("postgres", "SELECT a %s, a %% 2 FROM t WHERE a=%s AND b LIKE '%s'", [("%s", None)]),
        ("postgres", "SELECT :a::int, b[1:n], b[:n], ARRAY[:c]", [(":a", "a"), (":c", "c")]),
        ("postgres", "UPDATE t SET a=%(Name)s WHERE b = ANY($2)", [("%(Name)s", "Name"), ("$2", 2)]),
        ("mysql", "INSERT INTO t VALUES (%s, ?, :a)", [("%s", None), ("?", None), (":a", "a")]),
        ("sqlite", "SELECT ?2, @a, $b", [("?2", 2), ("@a", "a"), ("$b", "b")]),
    ],
)
def test_placeholders(dialect, text, expected):
    statement = only(f"/* note */ {text}", dialect)
    assert [(statement.text[slice(*each.span)], each.key) for each in statement.placeholders] == expected
    assert statement.error is None


@pytest.mark.parametrize(
    ("dialect", "name", "table"),
    [
        ("postgres", 'App."Or""ders"', TableName("app", 'Or"ders')),
        ("postgres", "ÉTÉ", TableName(None, "ÉtÉ")),
        ("postgres", "x" * 70, TableName(None, "x" * 63)),
        ("mysql", "App.`Or``ders`", TableName("App", "Or`ders")),
        ("sqlite", 'Main."Orders"', TableName("main", "orders")),
    ],
)
def test_names_are_folded_as_the_engine_does(dialect, name, table):
    assert only(f"SELECT * FROM {name}", dialect).reads == (table,)
    assert only(f"DELETE FROM {name}", dialect).writes == (Write(table, "delete"),)


def test_what_the_catalogue_must_check():
    statement = only("SELECT Lower(t.a), public.lower(b), coalesce(c, 1) FROM t WHERE a=-1 AND b <-> c != 1")
    assert statement.calls == (FunctionCall(None, "lower", True), FunctionCall("public", "lower", False))
    assert statement.attributes == ("a",)
    assert statement.operators == ("-", "<->", "<>", "=")


@pytest.mark.parametrize(
    ("dialect", "text", "kind", "flags"),
    [
        ("postgres", "WITH d AS (DELETE FROM t RETURNING a) INSERT INTO u TABLE d", "delete", ""),
        ("postgres", "SELECT 1 FROM t FOR SHARE", "read", "locks"),
        ("postgres", "DROP TABLE t CASCADE", "drop", "cascades"),
        ("postgres", "ALTER TABLE t ADD FOREIGN KEY (a) REFERENCES u ON DELETE CASCADE", "alter", ""),
        ("postgres", "CREATE INDEX CONCURRENTLY ON t (a)", "create", "outside_transaction"),
        ("postgres", "VACUUM", "utility", "outside_transaction"),
        ("postgres", "END", "transaction", "commits"),
        ("postgres", "ROLLBACK TO SAVEPOINT a", "transaction", ""),
        ("mysql", "TRUNCATE t", "truncate", "commits"),
        ("mysql", "CREATE TEMPORARY TABLE t (a int)", "create", ""),
        ("mysql", "SET autocommit = 1", "setting", "commits"),
        ("mysql", "CALL p()", "opaque", "commits"),
        ("sqlite", "INSERT OR REPLACE INTO t VALUES (1)", "upsert", ""),
        ("sqlite", "PRAGMA foreign_keys = 0", "setting", "outside_transaction"),
    ],
)
def test_kinds_and_flags(dialect, text, kind, flags):
    statement = only(text, dialect)
    raised = [
        flag for flag in ("locks", "cascades", "commits", "outside_transaction") if getattr(statement, flag)
    ]
    assert (statement.kind, raised) == (kind, flags.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SELECT 1;\nSELECT $x$ a", "$x$ on line 2"),
        ("SELECT 1 /* /* */", "/* on line 1"),
        ("SELECT 1\0", "NUL"),
        ("SELECT '\ud800'", "Unicode"),
        ("SELECT " + "(" * 101 + "1" + ")" * 101, "limit of 100"),
        ("SELECT '" + "é" * (2 << 20) + "'", "limit of 4,194,304 bytes"),
    ],
    ids=range(6),
)
def test_refused_text_has_no_statement_to_run(text, cause):
    script = analyze_sql(text)
    assert cause in script.error
    assert (script.statements, script.classification.reversibility) == ((), "unknown")


def test_text_within_the_limits_is_read():
    assert only("SELECT " + "(" * 100 + "1" + ")" * 100).error is None
    rows = ", ".join(f"({number}, 'x', now())" for number in range(21_000))
    assert only(f"INSERT INTO t VALUES {rows}").error is None


def test_an_unknown_dialect_is_named():
    with pytest.raises(InputError, match=r"'postgress'.*duckdb"):
        analyze_sql("SELECT 1", "postgress")


@pytest.mark.parametrize("dialect", KNOWN_EFFECTS)
def test_no_function_with_a_known_effect_is_listed_as_pure(dialect):
    assert pure_functions(dialect).isdisjoint(KNOWN_EFFECTS[dialect])
