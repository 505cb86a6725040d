"""What a statement may change and what it would destroy, locked and described before it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from executor.sql.postgres.migration.catalogue import Description, Found, describe, find
from executor.sql.postgres.migration.definition import Address, Definition, Kind, with_dependents
from executor.sql.postgres.migration.locks import ACCESS_EXCLUSIVE, Locks
from executor.sql.postgres.migration.statements import Intent, Retyping
from executor.sql.postgres.session import PostgresSession, Prepared, array

_EMPTIED = Prepared("""
WITH RECURSIVE emptied(oid, with_children) AS (
  SELECT * FROM unnest($1::oid[], $2::bool[])
  UNION SELECT next.* FROM emptied, LATERAL (
    SELECT inhrelid, true FROM pg_inherits WHERE with_children AND inhparent = emptied.oid
    UNION ALL SELECT conrelid, false FROM pg_constraint WHERE $3::bool AND confrelid = emptied.oid) AS next)
SELECT DISTINCT oid FROM emptied
""")


@dataclass(slots=True)
class Scope:
    before: Description
    dropped: list[Definition] = field(default_factory=list)
    emptied: list[Definition] = field(default_factory=list)
    # The columns that lose their values, by name. Each is retyped, or with None, dropped.
    columns: dict[str, Retyping | None] = field(default_factory=dict)
    materialized: list[Definition] = field(default_factory=list)
    # Both ends of each foreign key that goes. Waiting for them after a long copy would invite a deadlock.
    partners: list[str] = field(default_factory=list)

    @property
    def losing(self) -> list[Definition]:
        return [*self.dropped, *self.emptied, *(self.before.definitions[name] for name in self.columns)]


def _emptied(session: PostgresSession, intent: Intent, found: Found) -> set[Address]:
    tables = {each.oid: not only for target, only in intent.truncated.items() for each in found[target]}
    if not tables:
        return set()
    rows = session.rows(_EMPTIED, array(tables), array(tables.values()), str(intent.cascades))
    return {Address("pg_class", oid) for (oid,) in rows}


def _scope(intent: Intent, found: Found, emptied: set[Address], before: Description) -> Scope:
    definitions, scope = before.lasting.values(), Scope(before)
    scope.emptied = [each for each in definitions if each.kind is Kind.TABLE and each.address in emptied]
    named = {address for target in intent.dropped for address in found[target]}
    gone = [each.name for each in definitions if each.address in named]
    columns = {
        (each.address.oid, each.facts["bare"]): each for each in definitions if each.kind is Kind.COLUMN
    }
    for target, name in (*intent.dropped_columns, *intent.retyped):
        for column in filter(None, (columns.get((table.oid, name)) for table in found[target])):
            if (target, name) in intent.dropped_columns:
                gone.append(column.name)
            elif column.create:
                scope.columns[column.name] = intent.retyped[target, name]
    doomed = {each.name: each for each in with_dependents(gone, before.lasting)}
    for each in doomed.values():
        if each.kind is Kind.TABLE:
            scope.dropped.append(each)
        elif each.kind is Kind.COLUMN and each.create and f"TABLE {each.table}" not in doomed:
            scope.columns[each.name] = None
        elif each.kind is Kind.FOREIGN_KEY:
            scope.partners += [each.table, each.facts["partner"]]
        elif each.facts.get("filled"):
            scope.materialized.append(each)
    return scope


def lock_and_describe(session: PostgresSession, intent: Intent, schemas: Sequence[str]) -> Scope:
    """For each lock that is taken here, the statement would take the same or a stronger one."""
    locks = Locks(session)
    while True:
        found = find(session, intent.targets, schemas)
        modes = {
            name: mode for target, mode in intent.targets.items() for name in found[target].values() if mode
        }
        if locks.take(modes):
            continue
        emptied = _emptied(session, intent, found)
        scope = _scope(intent, found, emptied, describe(session, emptied.union(*found.values()), intent.deep))
        tables = [*(each.table for each in scope.losing), *scope.partners]
        if not locks.take(dict.fromkeys(tables, ACCESS_EXCLUSIVE)):
            return scope
