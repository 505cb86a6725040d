"""Carrying out a plan, and checking the outcome."""

from collections.abc import Callable, Iterable

from executor.sql.postgres.migration.catalogue import Description, describe
from executor.sql.postgres.migration.change import Entry, conflict
from executor.sql.postgres.migration.contents import is_up_to_date
from executor.sql.postgres.migration.definition import RANK, Address, Definition, Definitions
from executor.sql.postgres.migration.locks import ACCESS_EXCLUSIVE, Locks
from executor.sql.postgres.migration.plan import Plan
from executor.sql.postgres.migration.sequences import set_position
from executor.sql.postgres.migration.settings import Author
from executor.sql.postgres.session import PostgresSession

# An owner comes before the grants that it makes, and a setting may need what another has set.
_ROUNDS = 3


def retyping(column: Definition, value: str) -> str:
    return f"ALTER COLUMN {column.facts['column']} TYPE {column.facts['declared']} USING {value}"


def placeholder(column: Definition) -> str:
    """The column's own type might refuse the NULL that it starts with."""
    return f"ALTER TABLE {column.table} ADD COLUMN {column.facts['column']} boolean"


def _settings_to_change(now: Definitions, wanted: Definitions) -> list[str]:
    owners: list[str] = []
    others: list[str] = []
    for each in sorted(wanted.values(), key=lambda each: RANK[each.kind]):
        current = now[each.name].settings if each.name in now else {}
        for name, setting in each.settings.items():
            if name in current and current[name] != setting:
                statements = owners if name == "owner" else others
                statements += [*current[name].clear, *setting.apply]
    return owners or others


class Rebuild:
    def __init__(self, session: PostgresSession, author: Author) -> None:
        self.session, self.author = session, author
        self.locks = Locks(session)

    def send(self, statements: Iterable[str]) -> None:
        self.author.send(self.session, *filter(None, statements))

    def planned(
        self, seeds: set[Address], deep: bool, plan_for: Callable[[Definitions], Plan]
    ) -> tuple[Description, Plan]:
        """A table may change until it is locked, and which tables to lock shows only in the plan."""
        while True:
            now = describe(self.session, seeds, deep)
            plan = plan_for(now.definitions)
            if not self.locks.take(dict.fromkeys(sorted(plan.exclusive), ACCESS_EXCLUSIVE)):
                break
        for view in plan.refreshed:
            if not is_up_to_date(self.session, view):
                raise conflict(
                    view, "would have to be made again, and its rows are out of date: refresh it first"
                )
        return now, plan

    def create(self, plan: Plan, definitions: list[Definition], positions: dict[str, Entry]) -> None:
        self.send(map(plan.statement_for, definitions))
        for each in definitions:
            if each.name in positions:
                set_position(self.session, each.name, positions[each.name])

    def settle(self, seeds: Iterable[Address], deep: bool, wanted: Definitions) -> Definitions:
        """Give the objects their settings. Raises UndoConflict unless all is then as wanted."""
        now = describe(self.session, seeds, deep).definitions
        for _ in range(_ROUNDS):
            if statements := _settings_to_change(now, wanted):
                self.send(statements)
                now = describe(self.session, seeds, deep).definitions
        for name in sorted(now.keys() | wanted.keys()):
            if name not in now or name not in wanted or not now[name].same_as(wanted[name]):
                raise conflict(wanted.get(name) or now[name], "would not be exactly as it was")
        return now
