"""Undoing one step, inside a transaction that the caller ends.

Each change is checked twice: before, that its objects are as it left them, and after, that they are as it found them.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from executor.model.errors import UndoConflict
from executor.sql.engine import StatementFailed
from executor.sql.postgres.lookups import ONLY_THE_CATALOGUE
from executor.sql.postgres.migration.additions import check_additions
from executor.sql.postgres.migration.catalogue import addresses_of
from executor.sql.postgres.migration.change import Change, without
from executor.sql.postgres.migration.columns import check_key, old_values
from executor.sql.postgres.migration.contents import Chunks, all_rows_of, insert_rows, scratch_name, text_of
from executor.sql.postgres.migration.definition import Definitions, Kind, columns_by_table
from executor.sql.postgres.migration.locks import ACCESS_EXCLUSIVE, Locks
from executor.sql.postgres.migration.ordering import ColumnOrders
from executor.sql.postgres.migration.plan import Impossible, Plan
from executor.sql.postgres.migration.rebuild import Rebuild, placeholder, retyping
from executor.sql.postgres.migration.sequences import positions_of, stand_in, undo_restart
from executor.sql.postgres.migration.version_1 import undo_converted
from executor.sql.postgres.session import PostgresSession

# What is not supported, a violated constraint, a dependent object, a missing schema, a name that is missing or taken.
_CONFLICT_CODES = ("0A", "23", "2B", "3F", "42")
_BAD_VALUE, _NO_PRIVILEGE = "22", "42501"


def plan_for(change: Change, now: Definitions) -> Plan:
    return Plan(now, without(change, now), remade=change.remade, retyped=change.retyped)


def _rewrite(rebuild: Rebuild, plan: Plan, values: dict[str, str]) -> None:
    """Each table is rewritten once, since that moves the rows by whose places the values are found."""
    restored = sorted(plan.restored, key=lambda each: each.facts["number"])
    rebuild.send(placeholder(each) if each.name in values else each.create for each in restored)
    retyped = [plan.wanted[name] for name in plan.retyped if plan.wanted[name].create]
    for each in retyped:
        values.setdefault(each.name, f"{text_of(each.facts['column'])}::{each.facts['type']}")
    tables = columns_by_table(each for each in (*restored, *retyped) if each.name in values)
    rebuild.send(
        f"ALTER TABLE {table} {', '.join(retyping(each, values[each.name]) for each in columns)}"
        for table, columns in tables.items()
    )


def _carry_out(rebuild: Rebuild, change: Change, plan: Plan, chunks: Chunks) -> None:
    session, (first, last) = rebuild.session, plan.creations()
    positions = positions_of(session, plan.dropped.values()) | change.positions
    check_additions(session, change)
    # Only a superuser can take a value out of an enum, so another enum takes its place.
    spare = {name: scratch_name() for name in plan.enums}
    with ExitStack() as scratch:
        restored = {each.name for each in plan.restored}
        defaults = {
            each.facts["column"]: scratch.enter_context(stand_in(session, each, positions))
            for each in last
            if each.kind is Kind.IDENTITY and each.facts["column"] in restored
        }
        values: dict[str, str] = {}
        with all_rows_of(session, [entry["table"] for entry in change.values]):
            for entry in change.values:
                check_key(entry, plan.now)
                values |= old_values(session, entry, chunks, defaults, scratch)
        rebuild.send([*plan.drops(), *(f"ALTER {name} RENAME TO {spare[name]}" for name in spare)])
        rebuild.create(plan, [each for each in first if each.name not in restored], positions)
        _rewrite(rebuild, plan, values)
    rebuild.send(f"DROP TYPE {plan.now[name].facts['schema']}.{spare[name]}" for name in spare)
    if change.rows:
        insert_rows(session, change, chunks)
    rebuild.create(plan, last, positions)
    for name, position in change.positions.items():
        if "restarted" in position:
            undo_restart(session, name, position)


def _undo(session: PostgresSession, change: Change, chunks: Chunks, orders: ColumnOrders) -> None:
    rebuild = Rebuild(session, change.author)
    rebuild.locks.take(change.locks)
    if change.renames:
        rebuild.send(change.renames)
        return
    seeds = addresses_of(session, change.roots)
    now, plan = rebuild.planned(seeds, change.deep, lambda now: plan_for(change, now))
    with change.author.exact_text(session):
        _carry_out(rebuild, change, plan, chunks)
        undone = rebuild.settle(addresses_of(session, change.roots) | now.roots, change.deep, plan.wanted)
    orders.note(change, now.definitions, undone)


def undo_changes(
    session: PostgresSession, changes: Iterable[Change], chunks: Chunks, in_order: bool = True
) -> None:
    """Raises UndoConflict, or StatementFailed where the role, the server or a lock is the obstacle."""
    orders, names = ColumnOrders(session), tuple[str, ...]()
    try:
        for change in changes:
            if not orders.can_wait_for(change):
                orders.restore()
            names = tuple(sorted({root.name for root in change.roots})) or tuple(change.locks)
            _undo(session, change, chunks, orders)
        if in_order:
            orders.restore()
    except Impossible as obstacle:
        raise UndoConflict(str(obstacle), (obstacle.about.root.name,)) from None
    except StatementFailed as failure:
        why = str(failure).splitlines()[0]
        if failure.code.startswith(_BAD_VALUE):
            # The server's message would quote it.
            why = f"a later value does not fit the earlier definition of {', '.join(names)}"
        elif failure.code == _NO_PRIVILEGE or not failure.code.startswith(_CONFLICT_CODES):
            raise
        raise UndoConflict(why, names) from None


def lock_step(session: PostgresSession, manifest: dict[str, Any]) -> None:
    """Take the locks that the step will need, on the tables that have its names now."""
    modes: dict[str, str] = {}
    for change in manifest["changes"]:
        for table, mode in change.get("locks", {}).items():
            if modes.get(table) != ACCESS_EXCLUSIVE:
                modes[table] = mode
    session.send(ONLY_THE_CATALOGUE)
    Locks(session).take(modes)


def undo_step(session: PostgresSession, manifest: dict[str, Any], chunks: Chunks) -> None:
    if "statements" in manifest:
        undo_converted(session, manifest, chunks)
    else:
        session.send(ONLY_THE_CATALOGUE)
        undo_changes(session, map(Change.from_json, reversed(manifest["changes"])), chunks)
