"""Putting columns back in order. One can only be added at a table's end, so all that follow it are added again."""

from dataclasses import replace
from itertools import groupby

from executor.sql.postgres.migration.change import Change
from executor.sql.postgres.migration.contents import scratch_name
from executor.sql.postgres.migration.definition import (
    COLUMNS,
    Address,
    Definition,
    Definitions,
    Kind,
    columns_by_table,
)
from executor.sql.postgres.migration.plan import Impossible, Plan
from executor.sql.postgres.migration.rebuild import Rebuild, placeholder, retyping
from executor.sql.postgres.migration.sequences import positions_of
from executor.sql.postgres.migration.settings import Author
from executor.sql.postgres.session import PostgresSession


def _to_move(columns: list[Definition]) -> list[Definition]:
    for at in range(1, len(columns)):
        if columns[at].facts["number"] < columns[at - 1].facts["number"]:
            return columns[at:]
    return []


def _plan_move(now: Definitions, moved: list[Definition]) -> Plan:
    table = now[f"TABLE {moved[0].table}"]
    if table.facts["in_hierarchy"]:
        raise Impossible(
            table, "has partitions, children or a parent, so its columns cannot be put back in order"
        )
    later = {each.name for each in moved}
    for each in moved:
        later.remove(each.name)
        if later & set(each.needs):
            raise Impossible(
                each, "could not be put back in its place: it is computed from a column that follows"
            )
    generated = [each.name for each in moved if each.kind is Kind.GENERATED]
    return Plan(now, now, remade=generated, moved=[each.name for each in moved if each.kind is Kind.COLUMN])


def moves_after(plan: Plan, before: Definitions) -> list[Plan]:
    """For each table that the plan leaves out of order, what putting it in order will take."""
    added = {each.name for each in plan.created.values() if each.kind in COLUMNS}
    plans = []
    for table, columns in columns_by_table(before.values()).items():
        if f"TABLE {table}" not in plan.created and any(each.name in added for each in columns):
            # Generated columns are added last of all.
            left = sorted(
                columns, key=lambda c: (c.name in added, c.name in added and c.kind is Kind.GENERATED)
            )
            numbers = {each.name: number for number, each in enumerate(left)}
            if moved := _to_move([replace(c, facts={**c.facts, "number": numbers[c.name]}) for c in columns]):
                plans.append(_plan_move(before, moved))
    return plans


def _moving(plan: Plan, moved: list[Definition]) -> list[str]:
    alter = f"ALTER TABLE {moved[0].table}"
    spare = {each.name: scratch_name() for each in moved if each.kind is Kind.COLUMN}
    statements = plan.drops()
    statements += [f"{alter} RENAME {plan.now[name].facts['column']} TO {spare[name]}" for name in spare]
    for kind, group in groupby(moved, lambda each: each.kind):
        columns = list(group)
        if kind is Kind.COLUMN:
            statements += map(placeholder, columns)
            statements.append(f"{alter} {', '.join(retyping(each, spare[each.name]) for each in columns)}")
        else:
            statements += [each.create for each in columns]
    return statements + [f"{alter} DROP COLUMN {name}" for name in spare.values()]


class ColumnOrders:
    """The tables whose columns are out of order. That can wait, so one pass serves many dropped columns."""

    def __init__(self, session: PostgresSession) -> None:
        self._session, self._author = session, Author()
        # The numbers of each table's columns, in the right order.
        self._numbers: dict[Address, list[int]] = {}
        self._tables: set[str] = set()

    def can_wait_for(self, change: Change) -> bool:
        return not change.after and {each.table for each in change.before.values()} == self._tables

    def note(self, change: Change, earlier: Definitions, now: Definitions) -> None:
        """The change was just undone."""
        earlier_columns, back = columns_by_table(earlier.values()), {each.name for each in change.gone()}
        self._author = change.author
        for table, columns in columns_by_table(now.values()).items():
            if f"TABLE {table}" in back or f"TABLE {table}" not in earlier:
                continue
            address = now[f"TABLE {table}"].address
            numbered = {each.facts["number"]: each.name for each in earlier_columns[table]}
            order = [numbered[number] for number in self._numbers.pop(address, numbered)]
            order, at = [name for name in order if name in now and name not in back], 0
            for name in change.orders.get(table, ()):
                if name in back:
                    order.insert(at, name)
                if name in order:
                    at = order.index(name) + 1
            if order != [each.name for each in columns]:
                self._numbers[address] = [now[name].facts["number"] for name in order]
                self._tables.add(table)

    def _restore_one(self, table: Address, numbers: list[int]) -> None:
        def moved_in(now: Definitions) -> list[Definition]:
            columns = {each.address: each for each in now.values()}
            return _to_move([columns[table._replace(column=number)] for number in numbers])

        rebuild = Rebuild(self._session, self._author)
        now, plan = rebuild.planned({table}, True, lambda now: _plan_move(now, moved_in(now)))
        with self._author.exact_text(self._session):
            positions = positions_of(self._session, plan.dropped.values())
            rebuild.send(_moving(plan, moved := moved_in(now.definitions)))
            first, last = plan.creations()
            rebuild.create(plan, [each for each in (*first, *last) if each not in moved], positions)
            rebuild.settle(now.roots, True, plan.wanted)

    def restore(self) -> None:
        for table, numbers in self._numbers.items():
            self._restore_one(table, numbers)
        self._numbers, self._tables = {}, set()
