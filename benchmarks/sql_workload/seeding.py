"""Made-up rows for any table, so that migrations and their undos have something to lose."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from benchmarks.sql_workload.steps import Kind, Role, Statement, Step
from benchmarks.sql_workload.targets import ERRORS, Column, Target

_SEEDS = (1, 2, 3)
# By the first pattern that the column's type matches. Keys are negative, so the application's own stay free.
_VALUES = {
    r".*\[\]": "'{{}}'",
    r"bool|tinyint\(1\)": "{odd}",
    r"interval": "'{n} mons 2 days'",
    r"\w*int|serial": "{integer}",
    r"numeric|decimal|real|double|float": "{n}.25",
    r"timestamp|datetime": "'2024-01-0{n} 10:00:00.123456'",
    r"date": "'2024-01-0{n}'",
    r"time": "'10:00:0{n}'",
    r"json": """'{{"5eed{n}": "{name}"}}'""",
    r"uuid|char\(3[26]\)": "'5eed{n}000000040008000000000000000'",
    r"inet": "'192.0.2.{n}'",
    r"(character varying|varchar|char\w*)\([1-4]\)": "'{n}'",
    r"": "'5eed{n}'",
}


def _made_up(column: Column, n: int) -> str:
    name = column.name.strip('"`')
    if allowed := re.search(rf"\b{re.escape(name)}\b[^']{{0,30}}(?:IN|ANY) ?\(([^)]*'[^)]*)", column.checks):
        labels = re.findall(r"'[^']*'", allowed[1])
        return labels[n % len(labels)]
    if re.search(rf"JSON_VALID\(.?{re.escape(name)}\b", column.checks):
        column = column._replace(type="json")
    value = next(value for pattern, value in _VALUES.items() if re.match(pattern, column.type, re.I))
    return value.format(n=n, name=name, odd=bool(n % 2), integer=-9000 - n if column.key else n)


class Seeder:
    """For the tables as they are when it is made. Each method returns the statements that it applied."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._tables: dict[str, list[Column]] = defaultdict(list)
        for column in target.columns():
            self._tables[column.table].append(column)

    def named_by(self, step: Step) -> list[str]:
        """But for the tables in which migration tools keep their place."""
        text = " ".join(statement.sql for statement in step.statements if statement.kind is not Kind.READ)
        words = set(re.findall(r"\w+", text)) - {"alembic_version", "django_migrations"}
        return [table for table in self._tables if table.rpartition(".")[2].strip('"`') in words]

    def is_empty(self, table: str) -> bool:
        return not self._target.query(f"SELECT 1 FROM {table} LIMIT 1")

    def _value(self, column: Column, n: int) -> str:
        if column.parent not in self._tables:
            return _made_up(column, n)
        first = self._tables[column.parent][0].name
        keys = self._target.query(f"SELECT {column.parent_column} FROM {column.parent} ORDER BY {first}")
        key = keys[n % len(keys)][0] if keys else None
        return "NULL" if key is None else "'{}'".format(str(key).replace("'", "''"))

    def insert(self, table: str, n: int) -> list[Statement]:
        """A row with every column filled, or else with those that must be. `n` is one digit."""
        every = self._tables[table]
        for columns in (every, [column for column in every if column.required or column.key]):
            names = ", ".join(column.name for column in columns)
            with suppress(*ERRORS):
                values = ", ".join(self._value(column, n) for column in columns)
                statement = Statement(f"INSERT INTO {table} ({names}) VALUES ({values})", [])
                self._target.execute_checked(statement)
                return [statement]
        return []

    def _with_relatives(self, tables: Iterable[str], parents: bool, seen: set[str]) -> Iterator[str]:
        """Each table, after its parents or after its children."""
        for table in tables:
            if table in self._tables and table not in seen:
                seen.add(table)
                if parents:
                    relatives = [column.parent for column in self._tables[table]]
                else:
                    relatives = [
                        t for t, columns in self._tables.items() if any(c.parent == table for c in columns)
                    ]
                yield from self._with_relatives(relatives, parents, seen)
                yield table

    def fill(self, tables: list[str]) -> list[Statement]:
        """Fills those that are empty, the tables that refer to them, and all that these refer to."""
        children = [t for t, columns in self._tables.items() if any(c.parent in tables for c in columns)]
        empty = filter(self.is_empty, self._with_relatives(tables + children, True, set()))
        return [statement for table in empty for n in _SEEDS for statement in self.insert(table, n)]

    def clear(self, tables: list[str], n: int | str = "_") -> list[Statement]:
        """Deletes the made-up rows of these tables and of those that refer to them: all, or those numbered `n`."""
        applied, text = [], "CHAR" if self._target.engine == "mysql" else "text"
        for table in self._with_relatives(tables, False, set()):
            row = " || ".join(f"coalesce(CAST({c.name} AS {text}), '')" for c in self._tables[table])
            if self._target.engine == "mysql":
                row = f"concat({row.replace(' || ', ', ')})"
            found = f"FROM {table} WHERE {row} LIKE '%5eed{n}%' OR {row} LIKE '%-900{n}%'"
            if self._target.query(f"SELECT 1 {found}"):
                with suppress(*ERRORS):
                    statement = Statement(f"DELETE {found}", [])
                    self._target.execute_checked(statement)
                    applied.append(statement)
        return applied


def size(rows: dict[str, list[str]]) -> int:
    return sum(map(len, rows.values()))


def _apply(target: Target, step: Step) -> None:
    before, counters = size(target.rows()), target.counters()
    try:
        target.apply(step.statements)
    except ERRORS:
        target.set_counters(counters)
        raise
    step.growth = size(target.rows()) - before


def seeded(steps: list[Step], target: Target) -> tuple[list[Step], str]:
    """The history with rows put in before each migration, and a line on how many of its tables then had some.

    Where a migration refuses the made-up rows, as when it adds a required column, they are deleted first.
    """
    history, named, filled = [], 0, 0
    target.prepare_for(steps)
    for step in steps:
        if step.role is Role.SETUP or step.kind in (Kind.READ, Kind.SETTING):
            target.apply(step.statements)
            history.append(step)
            continue
        seeder = Seeder(target)
        tables = seeder.named_by(step)
        seeds = seeder.fill(tables)
        for doomed in ([], *([table] for table in tables), list(target.tables())):
            seeds += seeder.clear(doomed)
            with_rows = sum(not seeder.is_empty(table) for table in tables)
            try:
                _apply(target, step)
                break
            except ERRORS as error:
                failure = error
        else:
            raise SystemExit(f"{step.name} fails when it is applied directly: {failure}")
        named, filled = named + len(tables), filled + with_rows
        if seeds:
            history.append(Step(Role.SEED, f"rows for {step.name}", seeds))
        history.append(step)
    return history, f"{filled} of the {named} times that a migration named an existing table, it held rows"
