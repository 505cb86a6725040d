import random
import re
import sqlite3
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import executor.classify.sql
from executor import classify_sql
from executor.classify.sql import analyze_sql, classify_client_input

DIALECTS = ["postgres", "mysql", "sqlite", "tsql", "duckdb"]
MARKS = [
    *"()(),,;.*='\"`[]\\?:#@$\r\n",
    "1",
    "'a'",
    "t",
    "/*",
    "*/",
    "/*!",
    "--",
    "$$",
    "::",
    "E'",
    "%s",
    "@@",
]
# Every word that the rules mention, so that the random statements reach all of them.
SOURCE = "".join(
    path.read_text() for path in sorted(Path(executor.classify.sql.__file__).parent.glob("*.py"))
)
WORDS = sorted(set(re.findall(r'"([a-z_]+)"', SOURCE)))
STARTS = [
    *("select", "with t as", "insert into", "update", "delete", "merge", "create", "create table t"),
    *("create index", "create function", "alter", "alter table t", "drop", "truncate", "explain", "copy"),
    *("set", "pragma", "declare", "load", "rename", "begin", "show", "analyze", "do", "refresh"),
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text(), st.sampled_from(DIALECTS))
def test_any_text_is_classified(text, dialect):
    assert classify_sql(text, dialect).text == text
    assert classify_client_input(text, dialect).text == text


@pytest.mark.parametrize("dialect", DIALECTS)
def test_any_run_of_keywords_is_classified(dialect):
    chance = random.Random(1)
    for _ in range(3000):
        rest = [chance.choice(chance.choice([MARKS, WORDS])) for _ in range(chance.randrange(8))]
        text = " ".join([chance.choice(STARTS), *rest])
        classification = analyze_sql(text, dialect).classification
        assert all(0 <= effect.span[0] < effect.span[1] <= len(text) for effect in classification.effects), (
            text
        )


def test_sqlite_deletes_rows_only_where_a_delete_was_found():
    pieces = [*"''\"\"``[]; \n\r\\(),", "--", "/*", "*/", "$a(", "x'", "1", " AS a", "; DELETE FROM t;"]
    chance = random.Random(2)
    deletions = hidden = 0
    for _ in range(6000):
        before, after = ("".join(chance.choices(pieces, k=chance.randrange(5))) for _ in range(2))
        text = f"SELECT 1 {before}; DELETE FROM t; {after}"
        database = sqlite3.connect(":memory:")
        database.executescript("CREATE TABLE t(a); INSERT INTO t VALUES (1)")
        try:
            database.executescript(text)
            valid = True
        except sqlite3.Error:
            valid = False
        deleted = not database.execute("SELECT count(*) FROM t").fetchone()[0]
        database.close()
        found = any(effect.kind == "delete" for effect in classify_sql(text, "sqlite").effects)
        if deleted or valid:
            assert found == deleted, text
        deletions += deleted
        hidden += valid and not deleted
    assert deletions > 500 and hidden > 100


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("postgres", "SELECT 1 FROM a " + "JOIN a " * 60),
        ("postgres", "SELECT 1 FROM a " + "JOIN a " * 20_000 + "ON 1 " * 20_000),
        ("postgres", "SELECT " + "ARRAY[" * 90 + "1" + "]" * 90),
        ("postgres", "SELECT " + "date(" * 90 + "1" + ")" * 90),
        ("duckdb", "SELECT " + "date(" * 90 + "1" + ")" * 90),
        ("postgres", "SELECT " + "NOT " * 20_000 + "1"),
        ("postgres", "EXPLAIN " * 20_000 + "SELECT 1"),
    ],
    ids=range(7),
)
def test_input_that_would_hang_or_crash_the_parser_is_classified(dialect, text):
    assert classify_sql(text, dialect).reversibility in ("read_only", "unknown")
