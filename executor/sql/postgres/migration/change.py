"""What one statement changed: the difference between two descriptions, with the values that it destroyed."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from executor.model.errors import UndoConflict
from executor.sql.postgres.migration.definition import (
    COLUMNS,
    RANK,
    Definition,
    Definitions,
    Kind,
    Target,
    columns_by_table,
)
from executor.sql.postgres.migration.locks import ACCESS_EXCLUSIVE
from executor.sql.postgres.migration.settings import Author

Entry = dict[str, Any]


@dataclass(slots=True)
class Change:
    """Objects go by name, since the undo of a later migration may have made them anew."""

    # Only the objects that differ.
    before: Definitions = field(default_factory=dict)
    after: Definitions = field(default_factory=dict)
    # Tables and columns that were dropped, and whose names others took.
    remade: list[str] = field(default_factory=list)
    # Columns whose values were converted.
    retyped: list[str] = field(default_factory=list)
    # A rename changes the text of all that mentions the object, so it is undone by these statements alone.
    renames: list[str] = field(default_factory=list)
    deep: bool = False
    author: Author = field(default_factory=Author)
    # The lock to take first on each table.
    locks: dict[str, str] = field(default_factory=dict)
    # The earlier order of the columns of each table that lost one.
    orders: dict[str, list[str]] = field(default_factory=dict)
    # Where each dropped or restarted sequence stood.
    positions: dict[str, Entry] = field(default_factory=dict)
    # The rows of dropped and emptied tables, and the values of dropped and retyped columns.
    rows: list[Entry] = field(default_factory=list)
    values: list[Entry] = field(default_factory=list)
    # What new tables and columns held, to tell whether something was stored in them later.
    new_tables: list[Entry] = field(default_factory=list)
    new_columns: list[Entry] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.before or self.after or self.renames or self.rows or self.positions)

    @property
    def roots(self) -> set[Target]:
        return {each.root for each in (*self.before.values(), *self.after.values())}

    def gone(self) -> list[Definition]:
        return [each for name, each in self.before.items() if name not in self.after or name in self.remade]

    def new(self) -> list[Definition]:
        return [each for name, each in self.after.items() if name not in self.before or name in self.remade]

    def to_json(self) -> Entry:
        found = {each.name: value for each in fields(self) if (value := getattr(self, each.name))}
        for side in found.keys() & {"before", "after"}:
            found[side] = [definition.to_json() for definition in found[side].values()]
        return found

    @classmethod
    def from_json(cls, found: Entry) -> "Change":
        change = cls(**found)
        change.author = Author(*found["author"])
        change.before, change.after = (
            {each.name: each for each in map(Definition.from_json, found.get(side, ()))}
            for side in ("before", "after")
        )
        return change


def _renames(before: Definitions, after: Definitions) -> list[tuple[Definition, str]]:
    """Each object that was renamed or moved, as it is now, with the statement that takes that back."""
    earlier = {each.address: each for each in before.values() if each.address.catalog}
    found = []
    for now in sorted(after.values(), key=lambda each: RANK[each.kind]):
        for way in ("rename", "move"):
            old, new = earlier.get(now.address, now).facts.get(way), now.facts.get(way)
            if old and new and old[1] != new[1]:
                found.append((now, f"{new[0]} {old[1]}"))
    return found


def _difference(before: Definitions, after: Definitions) -> Change:
    change = Change()
    for name in before.keys() & after.keys():
        if before[name].kind in (Kind.TABLE, *COLUMNS) and before[name].address != after[name].address:
            change.remade.append(name)
    for side, own, other in ((change.before, before, after), (change.after, after, before)):
        for name, each in own.items():
            if name not in other or name in change.remade or not each.same_as(other[name]):
                side[name] = each
    gone = change.gone()
    shortened = {each.table for each in gone if each.kind in COLUMNS}
    shortened -= {each.table for each in gone if each.kind is Kind.TABLE}
    for table, columns in columns_by_table(before.values()).items():
        if table in shortened:
            change.orders[table] = [each.name for each in columns]
    return change


def between(before: Definitions, after: Definitions, may_rename: bool) -> tuple[Change, list[Definition]]:
    """The change, and the objects that it made or altered."""
    if may_rename and (renames := _renames(before, after)):
        renamed = [each for each, _ in renames]
        locks = {
            each.table: ACCESS_EXCLUSIVE for each in renamed if each.table and each.kind is not Kind.INDEX
        }
        return Change(renames=[statement for _, statement in renames], locks=locks), renamed
    change = _difference(before, after)
    return change, list(change.after.values())


def conflict(about: Definition | str, what: str) -> UndoConflict:
    name = about if isinstance(about, str) else about.root.name
    return UndoConflict(f"{about} {what}", (name,))


def _reverted(now: Definition, before: Definition, after: Definition) -> Definition:
    """A later change to another setting of the object is kept."""
    wanted = replace(now, settings=dict(now.settings))
    if (before.kind, before.form) != (after.kind, after.form):
        if now.form != after.form:
            raise conflict(now, "was altered later")
        wanted = replace(before, settings=wanted.settings)
    for name in before.settings.keys() | after.settings.keys():
        if before.settings.get(name) != after.settings.get(name):
            if now.settings.get(name) != after.settings.get(name):
                raise conflict(now, "was altered later")
            wanted.settings.pop(name, None)
            if name in before.settings:
                wanted.settings[name] = before.settings[name]
    return wanted


def without(change: Change, now: Definitions) -> Definitions:
    """What the catalogue should hold once the change is undone."""
    wanted = dict(now)
    for name, after in change.after.items():
        if name not in now:
            raise conflict(after, "was dropped or renamed later")
        if name in change.before and name not in change.remade:
            wanted[name] = _reverted(now[name], change.before[name], after)
        elif not now[name].same_as(after):
            raise conflict(after, "was altered later")
        else:
            del wanted[name]
    for before in change.gone():
        if before.name in wanted:
            raise conflict(before, "was made again later")
        wanted[before.name] = before
    return wanted
