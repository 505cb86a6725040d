"""`executemany` in few calls: plain inserts as one statement of many rows, and other writes as a script."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from executor.classify.sql.lexer import lex
from executor.classify.sql.script import MAX_DEPTH
from executor.classify.sql.tokens import PLACEHOLDER
from executor.model.sql import Statement, StatementKind
from executor.sql.engine import ROW_WRITES
from executor.sql.parameters import Parameters, bind
from executor.sql.script import read_script

_MOST_ROWS = 250
# Under every engine's limits on a statement's parameters and on a message's size.
_MOST_VALUES = 30_000
_MOST_BYTES = 1 << 20


class Batch(NamedTuple):
    sql: str
    parameters: Parameters


def _row_span(statement: Statement, dialect: str) -> tuple[int, int] | None:
    """Where its row is, if it has one `VALUES (...)`, and many there would do what they do one by one."""
    if statement.kind is not StatementKind.INSERT or not all(call.pure for call in statement.calls):
        return None
    keys, spans, _ = lex(statement.text, dialect, dialect == "mysql", MAX_DEPTH)
    if keys.count("values") != 1 or {"select", "with", "table"} & set(keys):
        return None
    first, depth = keys.index("values") + 1, 0
    for at in range(first, len(keys)):
        depth += (keys[at] == "(") - (keys[at] == ")")
        if not depth:
            rest = keys[at + 1 :]
            skips = rest[:2] == ["on", "conflict"] and rest[-2:] == ["do", "nothing"] and "update" not in rest
            is_all = not rest or (skips and PLACEHOLDER not in rest)
            return (spans[first][0], spans[at][1]) if first < at and is_all else None
    return None


class _Template:
    def __init__(self, statement: Statement, dialect: str) -> None:
        self._statement = statement
        # PostgreSQL infers one type for a parameter from all its places, so there it keeps one number.
        self._style = "${}" if dialect == "postgres" else "?"
        row = _row_span(statement, dialect)
        at, end = row or (0, len(statement.text))
        self._head, self._foot = statement.text[:at], statement.text[end:]
        self._separator = ", " if row else ";\n"
        self._pieces: list[tuple[str, int]] = []
        numbers: dict[object, int] = {}
        for (start, stop), key in statement.placeholders:
            number = numbers.setdefault(object() if key is None else key, len(numbers) + 1)
            self._pieces.append((statement.text[at:start], number))
            at = stop
        self._tail, self._width = statement.text[at:end], len(numbers)

    def values(self, parameters: Parameters) -> Sequence[object]:
        return bind([self._statement], parameters, self._style)[0].values

    def _row(self, index: int) -> str:
        before = index * self._width
        return (
            "".join(text + self._style.format(before + number) for text, number in self._pieces) + self._tail
        )

    def batch(self, rows: list[Sequence[object]]) -> Batch:
        sql = self._head + self._separator.join(map(self._row, range(len(rows)))) + self._foot
        return Batch(sql, [value for row in rows for value in row])

    def batches(self, calls: Iterable[Batch]) -> Iterator[Batch]:
        rows: list[Sequence[object]] = []
        size = 0
        for call in calls:
            values = self.values(call.parameters)
            more = len(call.sql) + sum(len(value) for value in values if isinstance(value, str | bytes))
            is_full = len(rows) == _MOST_ROWS or (len(rows) + 1) * len(values) > _MOST_VALUES
            if rows and (is_full or size + more > _MOST_BYTES):
                yield self.batch(rows)
                rows, size = [], 0
            rows.append(values)
            size += more
        yield self.batch(rows)


def _can_be_batched(statements: Sequence[Statement], dialect: str) -> bool:
    if len(statements) != 1 or statements[0].kind not in ROW_WRITES or statements[0].error:
        return False
    # SQLite's engine gives one count for a run of inserts.
    is_counted = (dialect, statements[0].kind) != ("sqlite", StatementKind.INSERT)
    return is_counted or _row_span(statements[0], dialect) is not None


def in_batches(calls: Iterable[Batch], dialect: str) -> Iterator[Batch]:
    """The same writes in the same order."""
    for sql, run in groupby(calls, lambda call: call.sql):
        statements = read_script(sql, dialect).statements
        if _can_be_batched(statements, dialect):
            yield from _Template(statements[0], dialect).batches(run)
        else:
            yield from run
