"""What capture and undo read from a MySQL statement's text."""

from hypothesis import given
from hypothesis import strategies as st

from executor.sql.mysql.definitions.statements import parse_definition
from executor.sql.mysql.spool import pack, unpack
from executor.sql.mysql.values import quote
from executor.sql.mysql.writes import Source, parse_write
from executor.sql.script import read_script

NAMES = st.text("aB é`'?.,(", min_size=1, max_size=5) | st.sampled_from(["set", "where", "from", "join"])
GAPS = st.sampled_from([" ", "\n", " /* where ? ( */ ", " -- ', set\n", " # `\n"])
PIECES = """INSERT REPLACE UPDATE DELETE WITH INTO FROM USING SET VALUES ROW AS ON DUPLICATE KEY JOIN WHERE SELECT
CREATE ALTER DROP RENAME TRUNCATE TABLE INDEX VIEW ADD COLUMN TO DEFAULT t `u` 1 'a' ( ) , . = *"""


@given(NAMES, NAMES, NAMES, GAPS)
def test_no_name_or_comment_moves_the_parts_of_a_write(table, alias, column, gap):
    value, where = "(SELECT 'set', 1 FROM b WHERE 1 LIMIT 1)", "WHERE t.limit = ')'"
    pieces = ["UPDATE IGNORE", quote(table), quote(alias), "SET", quote(column), "=", value, where]
    update = parse_write(gap.join(pieces), ())
    assert update.sources == [Source(None, table, alias)]
    ((_, assigned, span),) = update.assignments
    assert (assigned, update.words.sql(*span), update.words.sql(*update.clauses)) == (
        column,
        gap + value,
        gap + where,
    )
    pieces = [
        "REPLACE",
        quote(alias),
        ".",
        quote(table),
        "(",
        quote(column),
        ")",
        "VALUES",
        "(?)",
        ",",
        f"({value})",
    ]
    insert = parse_write(gap.join(pieces), [7])
    assert (insert.target, insert.columns) == (Source(alias, table, None), [column])
    assert [insert.words.sql(*span).strip() for (span,) in insert.rows] == ["7", value]


@given(st.lists(st.sampled_from(PIECES.split()), min_size=1, max_size=12))
def test_a_statement_is_taken_for_a_write_or_a_definition_only_if_it_starts_like_one(pieces):
    text = " ".join(pieces)
    if parse_write(text, ()):
        assert pieces[0] in ("INSERT", "REPLACE", "UPDATE", "DELETE", "WITH")
    for statement in read_script(text, "mysql").statements:
        if parse_definition(statement):
            assert pieces[0] in ("CREATE", "ALTER", "DROP", "RENAME", "TRUNCATE")


@given(st.lists(st.none() | st.binary()))
def test_a_row_is_unpacked_as_it_was_packed(values):
    assert unpack(pack(values)) == tuple(values)
