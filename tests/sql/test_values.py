"""A value that is read is exact, and can be passed back."""

import copy
import csv
import io
import pickle
import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor import JSON_NULL, InputError, Interval, StagedPlan, Step, Workflow
from executor.model.intervals import as_interval, parse_interval
from executor.model.tabular import as_csv, as_table
from executor.model.tagged import pack_parameters, unpack_parameters
from tests.sql.samples import Samples, as_javascript_would
from tests.sql.servers import pgbouncer


def ran(result):
    assert result.exit_code == 0, f"{result.reason} {result.stderr}"
    return result


def cells_of_csv(text):
    """As PostgreSQL's COPY reads it, with the apostrophe before a formula taken off again."""
    rows, row = [], []
    for quoted, bare, end in re.findall(r'(?:("(?:[^"]|"")*")|([^,\r]*))(,|\r\n)', text):
        cell = quoted[1:-1].replace('""', '"') if quoted else bare or None
        row.append(cell and re.sub(r"\A'(?='*(?:[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]))", "", cell))
        if end != ",":
            rows, row = [*rows, row], []
    return rows


def cell_of_table(value):
    text = as_table(["a"], [[value]]).split("\n")[2]
    if text.startswith("'") and text.endswith("'"):
        return text[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    return None if text == "NULL" else text


FORMS = {
    "python": lambda result: pickle.loads(pickle.dumps(result.rows)),
    "json": lambda result: [unpack_parameters(row) for row in as_javascript_would(result.to_dict()["rows"])],
    "csv": lambda result: cells_of_csv(as_csv(result.rows)),
    "table": lambda result: [[cell_of_table(value) for value in row] for row in result.rows],
    "plan": lambda result: [
        unpack_parameters(as_javascript_would(pack_parameters(row))) for row in result.rows
    ],
}


def copy_back(db, table, rows):
    values = [value for row in rows for value in row]
    ran(db.run("; ".join([table.insert] * len(rows)), values))


def test_every_type_comes_back_through_every_form(each_postgres, connect):
    table, db = Samples(each_postgres), connect(each_postgres.url)
    result = ran(db.run(table.select))
    for name, form in FORMS.items():
        copy_back(db, table, form(result))
        assert table.differences() == [], name
        each_postgres.script("TRUNCATE copied")


STYLES = [
    {"datestyle": "'SQL, DMY'", "intervalstyle": "sql_standard", "timezone": "'Europe/Dublin'"},
    {"datestyle": "'Postgres, DMY'", "intervalstyle": "postgres_verbose", "timezone": "'Asia/Kolkata'"},
    {"datestyle": "'Postgres, MDY'", "intervalstyle": "iso_8601", "timezone": "'America/Sao_Paulo'"},
    {"datestyle": "'German, MDY'", "bytea_output": "escape", "timezone": "'UTC+3'"},
    {"datestyle": "'SQL, YMD'", "timezone": "'+05:30'"},
    {"timezone": "'Pacific/Kiritimati'"},
    {"timezone": "-7"},
]


@pytest.mark.parametrize("chosen_by", ["role", "session"])
def test_no_style_or_time_zone_changes_a_value(each_postgres, connect, chosen_by):
    table, plain = Samples(each_postgres), connect(each_postgres.url)
    role = f"ALTER ROLE owner IN DATABASE {each_postgres.name}"
    for style in STYLES:
        settings = [f"SET {name} = {value};" for name, value in style.items()]
        if chosen_by == "role":
            each_postgres.script(
                "".join(
                    f"{role} {setting}"
                    for setting in ["RESET ALL;", "SET extra_float_digits = 0;", *settings]
                )
            )
        with connect(each_postgres.url) as db:
            result = ran(db.run(("" if chosen_by == "role" else "".join(settings)) + table.select))
            for writer, form in ((plain, "json"), (db, "python")):
                copy_back(writer, table, FORMS[form](result))
                assert table.differences() == [], (style, form)
                each_postgres.script("TRUNCATE copied")


def test_ordinary_values_are_pythons_own(postgres, connect):
    postgres.script(f"ALTER DATABASE {postgres.name} SET timezone = 'Europe/Paris'")
    (row,) = ran(
        connect(postgres.url).run("""
            SELECT interval '1 day 2 hours', interval '-36 hours', '{"a": [1.50, null]}'::jsonb, '"x"'::jsonb,
              'true'::jsonb, '7'::json, ARRAY[date '2020-02-01'], timestamptz '2020-02-01 00:00+00'""")
    ).rows
    assert row[:4] == (timedelta(hours=26), timedelta(hours=-36), {"a": [1.5, None]}, "x")
    assert row[4:] == (True, 7, [date(2020, 2, 1)], datetime(2020, 2, 1, tzinfo=UTC))
    assert (type(row[0]), row[7].tzinfo) == (timedelta, ZoneInfo("Europe/Paris"))


def test_values_that_python_has_no_type_for(postgres, connect):
    result = ran(
        connect(postgres.url).run("""
            SELECT interval '14 mons 3 days', 'null'::jsonb, NULL::jsonb, '[0.123456789012345678]'::jsonb,
              ARRAY[date 'infinity'], int4range(NULL, 5), '{"a": 1.50}'::jsonb""")
    )
    exact = [Decimal("0.123456789012345678")]
    assert result.rows[0][:5] == (Interval(14, 3), JSON_NULL, None, exact, ["infinity"])
    assert result.to_dict()["rows"] == [
        ["1 year 2 mons 3 days", "null", None, "[0.123456789012345678]", ["infinity"], "(,5)", {"a": 1.5}]
    ]


def test_a_json_value_keeps_its_spelling_until_it_is_changed(postgres, connect):
    db, text = connect(postgres.url), '{"b":1.10,  "n": 0.123456789012345678}'
    ((value,),) = ran(db.run("SELECT ?::json", [text])).rows
    changed = copy.deepcopy(value)
    changed["b"] = True
    assert ran(db.run("SELECT ?::json::text, ?::json::text", [value, changed])).rows == [
        (text, '{"b": true, "n": 0.123456789012345678}')
    ]


def test_a_parameter_is_json_only_where_the_statement_wants_json(postgres, connect):
    db = connect(postgres.url)
    for sql, values, wanted in [
        ("SELECT ?, ?, ?, ?", [1, [1, 2], True, {"a": 1}], (1, [1, 2], True, {"a": 1})),
        ("SELECT ? + ?, cardinality(?)", [1, 2, [5]], (3, 1)),
        ("SELECT '[7, 8]'::jsonb -> ?, '[7, 8]'::jsonb @> ?", [1, [8]], (8, True)),
        ("SELECT ARRAY[1] = ?, 1 = ANY(?), 1 = ANY(?)", [[1], [2**40, 1], []], (True, True, False)),
        ("SELECT ?::text, ?::jsonb::text", ["[1]", []], ("[1]", "[]")),
    ]:
        assert ran(db.run(sql, values)).rows == [wanted], sql
    made = "CREATE TABLE t (tags jsonb); INSERT INTO t VALUES (?)"
    ran(db.run(made, [[]]))
    assert postgres.rows("SELECT tags::text FROM t") == [("[]",)]
    postgres.script("DROP TABLE t; CREATE TABLE t (tags text[])")
    ran(db.run("INSERT INTO t VALUES (?)", [[]]))
    assert postgres.rows("SELECT tags::text FROM t") == [("{}",)]


def test_a_list_is_json_through_a_pool_and_inside_a_transaction(postgres, connect):
    postgres.script("CREATE TABLE t (tags jsonb)")
    with pgbouncer(postgres.server, postgres.name) as url, connect(url) as db, db.transaction() as tx:
        assert ran(db.run("SELECT cardinality(?)", [[1]])).rows == [(1,)]
        ran(db.run("INSERT INTO t VALUES (?)", [[]]))
    assert ran(tx.result).undoable and postgres.rows("SELECT tags::text FROM t") == [("[]",)]


def test_a_parameter_that_cannot_be_sent_changes_nothing(postgres, connect):
    postgres.script("CREATE TABLE t (a jsonb)")
    db = connect(postgres.url)
    with pytest.raises(InputError, match="cannot be sent"):
        db.run("INSERT INTO t VALUES ('1'); INSERT INTO t VALUES (?)", [[object()]])
    assert ran(db.run("SELECT count(*) FROM t")).rows == [(0,)]


def test_a_plans_file_carries_the_values(postgres, connect, tmp_path):
    table, db = Samples(postgres), connect(postgres.url)
    steps = [
        Step(table.insert, "postgres", None, row, id=f"s{row[0]}") for row in ran(db.run(table.select)).rows
    ]
    db.stages.plan(Workflow("copy", tuple(steps))).save(tmp_path / "plan.json")
    plan = StagedPlan.load(tmp_path / "plan.json")
    run = db.stages.run(plan, db.stages.gate(plan))
    assert run.ok, run.reasons
    assert table.differences() == []


@pytest.mark.parametrize(
    "packed", [{"$bytes": "0g"}, {"$Decimal": "1e999999999"}, {"$json": "{"}, {"$int": ""}]
)
def test_a_tag_with_wrong_text_is_bad_input(packed):
    with pytest.raises(InputError, match="a parameter"):
        unpack_parameters([packed])


@given(st.integers(-(2**31), 2**31 - 1), st.integers(-(2**31), 2**31 - 1), st.integers(-(2**63), 2**63 - 1))
def test_an_intervals_text_is_read_back(months, days, microseconds):
    interval = Interval(months, days, microseconds)
    read = parse_interval(str(interval))
    assert (as_interval(read) if isinstance(read, timedelta) else read) == interval


@given(st.lists(st.none() | st.text("'\"\\, \n\r\t=-5NUL.\x1bé"), min_size=1, max_size=3))
def test_text_is_read_back_from_csv_and_from_the_table(row):
    assert cells_of_csv(as_csv([row])) == [row]
    assert [cell_of_table(value) for value in row] == row
    (verbatim,) = csv.reader(io.StringIO(as_csv([[*row, 1]], verbatim=True), newline=""))
    assert verbatim == [*(value or "" for value in row), "1"]
