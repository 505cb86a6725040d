"""What to drop, create and convert, and in which order, to get from one set of definitions to another."""

from collections.abc import Collection, Iterable

from executor.sql.postgres.migration.definition import (
    COLUMNS,
    RANK,
    Definition,
    Definitions,
    Kind,
    columns_by_table,
    dependents_in,
)

_BEFORE_ROWS = (Kind.SCHEMA, Kind.EXTENSION, Kind.ENUM, Kind.TYPE, Kind.SEQUENCE, Kind.TABLE, Kind.COLUMN)
_MOST_COLUMNS = 1600


class Impossible(Exception):
    """The message names the object in the way, and says why."""

    def __init__(self, about: Definition, why: str) -> None:
        super().__init__(f"{about} {why}")
        self.about = about


class _Ordering:
    """Each definition after all that it needs."""

    def __init__(self, definitions: Definitions) -> None:
        self._left, self._columns = dict(definitions), columns_by_table(definitions.values())

    def take(self, names: Iterable[str]) -> list[Definition]:
        ordered: list[Definition] = []
        present = [self._left[name] for name in names if name in self._left]
        for each in sorted(present, key=lambda d: (RANK[d.kind], d.facts.get("number", 0))):
            self._visit(each.name, ordered)
        return ordered

    def _visit(self, name: str, ordered: list[Definition]) -> None:
        if (each := self._left.pop(name, None)) is None:
            return
        own = self._columns[each.table] if each.kind is Kind.TABLE else []
        for column in own:
            self._left.pop(column.name, None)
        for needed in (needed for part in (each, *own) for needed in part.needs):
            self._visit(needed, ordered)
        ordered.append(each)


class Plan:
    """What depends on a changed object is dropped and made again around it.

    `remade` are tables and columns to drop and create though their names stay. `moved` are columns whose dependents
    must make way. Raises Impossible.
    """

    def __init__(
        self,
        now: Definitions,
        wanted: Definitions,
        *,
        remade: Collection[str] = (),
        retyped: Collection[str] = (),
        moved: Collection[str] = (),
    ) -> None:
        self.now, self.wanted = now, wanted
        self._moved = set(moved)
        self._dependents = dependents_in(now)
        self._again: set[str] = set(remade)
        self._replaced: set[str] = set()
        # Columns that keep their values under another type, and enums that are made again with other values.
        self.retyped = set(retyped)
        self.enums: set[str] = set()
        gone = now.keys() - wanted.keys()
        for name in now.keys() & wanted.keys() - self._again:
            self._compare(now[name], wanted[name])
        for name in gone:
            for each in self._dependents[name]:
                if (
                    each.name in wanted
                    and each.name not in self._again
                    and wanted[each.name].form == each.form
                ):
                    raise Impossible(each, f"depends on {now[name]}")
        self._spread(set(moved))
        self.dropped = {name: now[name] for name in now if name in gone or name in self._again}
        fresh = self._again | self._replaced | self.enums
        self.created = {name: each for name, each in wanted.items() if name not in now or name in fresh}
        self._check(moved)

    def _compare(self, now: Definition, wanted: Definition) -> None:
        if (now.kind, now.form) == (wanted.kind, wanted.form):
            return
        alike = now.kind is wanted.kind and bool(now.create) == bool(wanted.create)
        if alike and not now.create:
            return
        if alike and now.kind is Kind.COLUMN:
            self.retyped.add(now.name)
        elif alike and now.kind is Kind.ENUM:
            self.enums.add(now.name)
        elif {now.kind, wanted.kind} & {Kind.TABLE, Kind.COLUMN}:
            raise Impossible(now, "cannot be given its earlier form")
        elif alike and "replace" in now.facts and now.facts["interface"] == wanted.facts["interface"]:
            self._replaced.add(now.name)
        else:
            self._again.add(now.name)

    def _spread(self, moved: set[str]) -> None:
        waiting = [*self._again, *self.enums, *self.retyped, *moved]
        seen = set(waiting)
        while waiting:
            name = waiting.pop()
            for each in self._dependents[name]:
                stays = name in self.retyped and each.kind in (Kind.NOT_NULL, Kind.IDENTITY)
                if stays or each.name in seen or each.name not in self.wanted:
                    continue
                if each.kind is Kind.COLUMN and (
                    name in self.enums or (name in self.retyped and not each.create)
                ):
                    self.retyped.add(each.name)
                elif each.kind in (Kind.TABLE, Kind.COLUMN):
                    raise Impossible(each, f"holds values that depend on {self.now[name]}")
                else:
                    self._replaced.discard(each.name)
                    self._again.add(each.name)
                seen.add(each.name)
                waiting.append(each.name)

    def _check(self, moved: Collection[str]) -> None:
        changed = [self.now[name] for name in (*self.retyped, *moved)]
        for each in (*self.created.values(), *changed):
            if each.obstacle and not (each.kind is Kind.COLUMN and f"TABLE {each.table}" in self.created):
                raise Impossible(each, f"could not be made again: {each.obstacle}")
        for each in self.dropped.values():
            if each.kind is Kind.OTHER or not each.facts.get("owned", True) or each.facts.get("has_tables"):
                raise Impossible(each, f"could not be removed: {each.obstacle or 'it has tables of its own'}")
        added = [*self.restored, *(self.now[name] for name in moved)]
        for name in {f"TABLE {each.table}" for each in (*added, *changed)}:
            table = self.now[name]
            for user in self._dependents[name]:
                if user.kind is Kind.COLUMN and user.table != table.table:
                    raise Impossible(user, f"holds rows of {table}, which therefore cannot be rewritten")
            if table.facts["columns_used"] + sum(each.table == table.table for each in added) > _MOST_COLUMNS:
                raise Impossible(table, f"has used up its {_MOST_COLUMNS:,} places for columns")
        for user in self._checked_columns():
            if user.kind is not Kind.COLUMN or user.facts["type"].endswith("]"):
                raise Impossible(user, "holds a domain inside other values, where no constraint can be added")

    def _checked_columns(self) -> list[Definition]:
        """Where a domain is used whose values must be checked against a constraint."""
        domains = {each.needs[0] for each in self.created.values() if each.facts.get("of_domain")}
        for name, each in self.now.items():
            if (
                each.kind is Kind.TYPE
                and name in self.wanted
                and self.wanted[name].settings.get("not null", ([],))[0]
            ):
                domains |= set() if each.settings["not null"].apply else {name}
        users = (user for name in domains for user in self._dependents[name])
        return [user for user in users if user.kind in (Kind.COLUMN, Kind.TYPE)]

    @property
    def restored(self) -> list[Definition]:
        """The columns to add to tables that are there."""
        columns = (each for each in self.created.values() if each.kind is Kind.COLUMN and each.create)
        return [each for each in columns if f"TABLE {each.table}" not in self.created]

    @property
    def refreshed(self) -> list[Definition]:
        """The materialized views that have rows, and that must make way."""
        return [
            each for name, each in self.dropped.items() if each.facts.get("filled") and name in self._again
        ]

    def _touched(self) -> list[Definition]:
        retyped = (self.now[name] for name in self.retyped)
        return [*self.dropped.values(), *self.created.values(), *retyped, *self._checked_columns()]

    @property
    def tables(self) -> set[str]:
        """Every table that it may lock against writes."""
        return {name for each in self._touched() for name in (each.table, each.facts.get("partner")) if name}

    @property
    def exclusive(self) -> set[str]:
        """The tables that it locks against reads too."""
        changed = [*self.dropped.values(), *self.restored, *(self.now[name] for name in self.retyped)]
        return {name for each in changed for name in (each.table, each.facts.get("partner")) if name}

    @property
    def views(self) -> set[str]:
        return {each.facts["view"] for each in self._touched() if "view" in each.facts}

    def drops(self) -> list[str]:
        statements, leaving = [], self.dropped.keys() | self._moved
        for name, each in self.now.items():
            # It would go with its column.
            if (
                each.kind is Kind.SEQUENCE
                and name not in self.dropped
                and each.facts.get("column") in leaving
            ):
                statements.append(f"ALTER {name} OWNED BY NONE")
        for each in reversed(_Ordering(self.dropped).take(self.dropped)):
            goes_with_column = each.kind is Kind.NOT_NULL and each.facts["column"] in leaving
            if each.facts.get("of_domain"):
                # Outside a savepoint, this makes the server fail the next one that writes.
                statements += ["SAVEPOINT executor_domain", each.drop, "RELEASE executor_domain"]
            elif each.drop and not goes_with_column:
                statements.append(each.drop)
        return statements

    def creations(self) -> tuple[list[Definition], list[Definition]]:
        """What to create before the rows and values go in, and what after."""
        ordering, created = _Ordering(self.created), self.created.values()
        first = ordering.take(each.name for each in created if each.kind in _BEFORE_ROWS)
        restored = {each.name for each in self.restored}
        defaults = [each for each in created if each.kind is Kind.DEFAULT and restored & set(each.needs)]
        first += ordering.take(name for each in defaults for name in each.needs)
        return first, ordering.take(self.created)

    def statement_for(self, made: Definition) -> str:
        if made.kind is not Kind.TABLE:
            return made.facts["replace"] if made.name in self._replaced else made.create
        own = (each for each in self.created.values() if each.kind in COLUMNS and each.table == made.table)
        listed = ", ".join(
            f"{c.facts['column']} {c.facts['declared']}" for c in columns_by_table(own)[made.table]
        )
        return f"{made.create} {made.facts.get('partition') or f'({listed})'}{made.facts['tail']}"
