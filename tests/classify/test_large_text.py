"""Text below the limit on length takes memory in proportion, whatever its shape."""

import tracemalloc
from functools import partial

import pytest

from executor import classify_python, classify_shell, classify_sql
from executor.classify.sql import lexer
from executor.classify.sql.script import analyze_sql

MIB = 1 << 20


def repeated(unit, size=MIB):
    return unit * (size // len(unit))


@pytest.mark.parametrize(
    ("classify", "head", "unit", "tail"),
    [
        (classify_shell, "python3 - <<'E'\n", "x = [1, 2, 3]\n", "E"),
        (classify_shell, "", "a|", "a"),
        (classify_shell, "echo ", "$a'b'", ""),
        (classify_shell, "", "((1));", ""),
        (classify_python, "", "a\n", ""),
        (classify_python, "x = [", "1,", "]"),
        (classify_python, "f'{[", "1,", "]}'"),
    ],
)
def test_code_with_too_many_parts_stops_at_a_named_limit(classify, head, unit, tail):
    assert "than the limit of" in classify(head + repeated(unit) + tail).effects[-1].reason


def test_what_precedes_the_limit_still_counts():
    assert classify_shell("rm x\n" + repeated("a|") + "a").effects[0].target == "x"


@pytest.mark.parametrize(
    ("classify", "head", "unit", "tail"),
    [
        (classify_shell, "cat > f <<E\n", '{"a": "b"}\n', "E"),
        (classify_python, "open('f', 'w').write('''", "a, 'b' # c\n", "''')"),
        (classify_python, "open('f', 'w')\n#", "a, ", ""),
    ],
)
def test_data_counts_as_one_part_however_long(classify, head, unit, tail):
    assert [effect.target for effect in classify(head + repeated(unit) + tail).effects] == ["f"]


def test_a_loop_cannot_multiply_large_python():
    loop = f"for i in {' '.join(map(str, range(200)))}; do python3 -c '#{repeated('a', 100_000)}'; done"
    assert "limit" in classify_shell(f"{loop} #{repeated('a')}").effects[-1].reason


def test_a_long_list_of_rows_is_understood_in_little_memory():
    classify = partial(classify_sql, dialect="sqlite")
    classify("insert into t values (1)")
    text = "insert into t values " + repeated("(1,'a',3),", 150_000) + "(1,2,3)"
    tracemalloc.start()
    try:
        effects, peak = classify(text).effects, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [(effect.kind, effect.target) for effect in effects] == [("create", "t")]
    assert peak < 80 * len(text)


@pytest.mark.parametrize("dialect", ["postgres", "mysql", "sqlite", "duckdb"])
def test_a_long_script_reads_as_a_short_one_does(dialect, monkeypatch):
    text = '/*!40101 SET a=1 */; alter table t add a int, drop b; select count(*), ? from "u"; delete from t'
    short = analyze_sql(text, dialect)
    monkeypatch.setattr(lexer, "_LONG_TEXT", 0)
    assert analyze_sql(text, dialect) == short
