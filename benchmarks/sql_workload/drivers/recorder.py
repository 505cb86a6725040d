"""Turns the statements that an application sends into the steps of a recording."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from benchmarks.sql_workload.steps import COMMENTS, Kind, Recording, Role, Statement, Step

# A query counts this often at most, so that one in a loop does not drown the rare ones.
MOST_REPEATS = 3
_CONTROL = re.compile(rf"{COMMENTS}(BEGIN|START|COMMIT|END|ROLLBACK|SAVEPOINT|RELEASE)\b", re.I | re.S)
_ALONE = re.compile(rf"{COMMENTS}(VACUUM|(CREATE|DROP|REINDEX)[A-Z\s]*\bCONCURRENTLY)\b", re.I | re.S)
_FOREIGN_KEYS = re.compile(r"PRAGMA foreign_keys\s*=\s*(\w+)", re.I)


class Recorder:
    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._pending: list[Statement] = []
        self._seen: Counter[str] = Counter()
        self.recording = Recording([], [])

    def add(self, sql: str, parameters: Sequence[object] = (), in_transaction: bool = False) -> None:
        # SQLite ignored such a switch, so it must not be replayed where it would take effect.
        if not _CONTROL.match(sql) and not (in_transaction and _FOREIGN_KEYS.match(sql)):
            self._pending.append(Statement(sql, list(parameters)))

    def add_formatted(self, sql: str, parameters: Sequence[object] | Mapping[str, object] | None) -> None:
        """A statement with `%s` or `%(name)s`, in which `%%` is a percent sign if there are parameters."""
        values: list[object] = []
        numbers: dict[str | int, int] = {}

        def placeholder(found: re.Match[str]) -> str:
            if found[0] == "%%":
                return "%"
            key = found[1] or len(values)
            if key not in numbers or self._engine != "postgres":
                values.append(parameters[key])
                numbers[key] = len(values)
            return f"${numbers[key]}" if self._engine == "postgres" else "?"

        self.add(sql if parameters is None else re.sub(r"%%|%(?:\(([^)]+)\))?s", placeholder, sql), values)

    def end_migration(self, name: str, role: Role = Role.MIGRATION, file: str = "") -> None:
        """What was sent since the last end is one step, unless no transaction could hold it."""
        statements, self._pending = self._pending, []
        if self._engine == "mysql" or any(_ALONE.match(statement.sql) for statement in statements):
            groups, file = [[statement] for statement in statements], ""
        elif file:
            groups = [statements]
        else:
            # SQLite ignores this setting inside a transaction, so the tools send it around theirs.
            switches = [(s, found[1].upper()) for s in statements if (found := _FOREIGN_KEYS.match(s.sql))]
            groups = [
                *([statement] for statement, value in switches if value == "OFF"),
                [statement for statement in statements if not _FOREIGN_KEYS.match(statement.sql)],
                *([statement] for statement, value in switches if value != "OFF"),
            ]
        self.recording.migrations.extend(Step(role, name, group, file) for group in groups if group)

    def end_queries(self, name: str) -> None:
        statements, self._pending = self._pending, []
        for number, statement in enumerate(statements):
            self._seen[statement.sql] += 1
            if self._seen[statement.sql] <= MOST_REPEATS:
                self.recording.queries.append(Step(Role.QUERY, f"{name} #{number}", [statement]))
            elif statement.kind is not Kind.READ:
                self.recording.queries.append(Step(Role.SETUP, f"{name} #{number}", [statement]))
