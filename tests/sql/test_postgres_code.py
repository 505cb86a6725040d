"""What the tokens of SQL and PL/pgSQL show, before the catalogue is asked."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor.sql.postgres.code import Call, read_code

OPERANDS = st.recursive(
    st.sampled_from(["1", "a.b", "','", "$x$ ), $x$", '"(,"', "E'\\',('", "/* , */ x", "-- ,\n$1"]),
    lambda inner: st.builds(
        lambda form, items: form.format(", ".join(items)),
        st.sampled_from(["({})", "ARRAY[{}]", "g({})", "(SELECT {} FROM t ORDER BY 1, 2)"]),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=6,
)
PIECES = "( ) [ ] , . ; ' $$ \" set local update only delete from into for crosstab( 'a' :: text *".split()  # noqa: SIM905


@given(st.lists(OPERANDS, max_size=4))
def test_a_calls_arguments_are_counted(arguments):
    (call,) = (call for call in read_code(f"SELECT s.f({', '.join(arguments)})").calls if call.name == "f")
    assert call == Call("s", "f", (None,) * len(arguments))


@given(st.lists(st.sampled_from(PIECES), max_size=12))
def test_no_text_that_follows_hides_a_write(pieces):
    code = read_code(f"DELETE FROM t; {' '.join(pieces)}")
    assert "delete" in code.verbs and "t" in code.targets and code.empties


@pytest.mark.parametrize(
    ("text", "verbs", "targets"),
    [
        ("SELECT delete(h, 'a'), merge(a), update FROM t FOR NO KEY UPDATE OF t; SET LOCAL a.b = 1", "", ""),
        ("OPEN c FOR UPDATE ONLY (d.s.t) AS x SET a = 1 RETURNING a", "update", "d s t"),
        ("OPEN c FOR DELETE FROM t USING u RETURNING a", "delete", "t"),
        ('WITH n AS (INSERT INTO "T" TABLE u) MERGE INTO v USING w', "insert merge", "T v"),
    ],
)
def test_writes_and_their_tables(text, verbs, targets):
    code = read_code(text)
    assert (code.verbs, code.targets) == (set(verbs.split()), set(targets.split()))


@pytest.mark.parametrize(
    ("text", "empties"),
    [
        ("DELETE FROM t WHERE a = 1", False),
        ("DELETE FROM t USING (SELECT 1 WHERE true) u", True),
        ("WITH d AS (DELETE FROM t) SELECT 1 WHERE true", True),
    ],
)
def test_a_delete_with_no_condition(text, empties):
    assert read_code(text).empties == empties
