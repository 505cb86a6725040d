"""Making sure that a change can be undone: by its plan, and by a trial where that is cheap and locks nobody out."""

from collections.abc import Iterable
from dataclasses import replace

from executor.model.errors import UndoConflict
from executor.sql.engine import NotCaptured, StatementFailed
from executor.sql.postgres.migration.change import Change
from executor.sql.postgres.migration.contents import Chunks, is_up_to_date, scratch_name
from executor.sql.postgres.migration.definition import COLUMNS, Definition, Definitions, Kind
from executor.sql.postgres.migration.locks import ACCESS_EXCLUSIVE, SHARE_UPDATE_EXCLUSIVE, holds_exclusively
from executor.sql.postgres.migration.ordering import moves_after
from executor.sql.postgres.migration.plan import Impossible, Plan
from executor.sql.postgres.migration.undo import plan_for, undo_changes
from executor.sql.postgres.session import EXACT_TEXT, PostgresSession, Prepared, array

_SMALL_BYTES = 2 << 20
_LIMITS = "SELECT set_config('lock_timeout', '20', true), set_config('statement_timeout', '3s', true)"
# A lock that is taken, a time limit, or triggers that the transaction has put off. The undo itself meets none of them.
_NOT_NOW = ("55P03", "40P01", "57014", "55006")
_BYTES = Prepared("""
SELECT coalesce(sum(pg_table_size(to_regclass(name))), 0)::bigint FROM unnest($1::text[]) name
""")
# On a partition, the server makes and names these by itself.
_CLONED = (Kind.TABLE, Kind.CONSTRAINT, Kind.INDEX, Kind.FOREIGN_KEY, Kind.TRIGGER)
_INHERITABLE = (Kind.TABLE, Kind.CONSTRAINT, Kind.NOT_NULL, *COLUMNS)


def _check_rows(session: PostgresSession, materialized: Definition) -> None:
    try:
        with session.aside(_LIMITS, EXACT_TEXT):
            if not is_up_to_date(session, materialized):
                materialized.obstacle = "its rows would be lost, since its query gives others by now"
    except StatementFailed as failure:
        why = "takes too long to tell" if failure.code in _NOT_NOW else "fails by now"
        materialized.obstacle = f"its rows might be lost, and its query {why}"


def check_views(
    session: PostgresSession, definitions: Iterable[Definition], materialized: list[Definition]
) -> None:
    """Give an obstacle to each view that its own text would not make again. That shows only while its tables exist."""
    for view in materialized:
        _check_rows(session, view)
    for view in definitions:
        if view.kind is Kind.VIEW and not view.obstacle:
            name = f"pg_temp.{scratch_name()}"
            with session.aside(EXACT_TEXT):
                session.send(f"CREATE TEMPORARY VIEW {name} AS {view.facts['query']}")
                if session.value("SELECT pg_get_viewdef($1::regclass)", name) != view.form:
                    view.obstacle = "the server's text of it reads back differently"


def _in_doubt(plans: list[Plan], change: Change, before: Definitions) -> str:
    """What only a trial could show to come back exactly."""
    refilled = {entry["table"] for entry in change.rows}
    for each in (each for plan in plans for each in plan.created.values()):
        table = before.get(f"TABLE {each.table}")
        is_cloned = each.kind in _CLONED and table and table.facts["in_hierarchy"]
        if is_cloned or each.kind is Kind.EXTENSION:
            return str(each)
    for each in before.values():
        if each.table in refilled and each.name not in change.before and each.create.endswith("NOT VALID"):
            return f"the rows that never passed {each}"
    return ""


def _try(session: PostgresSession, change: Change, chunks: Chunks, in_order: bool) -> bool:
    try:
        with session.aside(_LIMITS):
            undo_changes(session, [replace(change, locks={})], chunks, in_order)
    except (UndoConflict, StatementFailed) as reason:
        if isinstance(reason, StatementFailed) and reason.code in _NOT_NOW:
            return False
        # The server's further lines may quote a row.
        raise NotCaptured(f"a trial of the undo failed: {str(reason).splitlines()[0]}") from None
    return True


def plan_undo(change: Change, before: Definitions, after: Definitions) -> list[Plan]:
    """The plan of the undo, then those that put columns in order. It also gives the change its locks."""
    try:
        plan = plan_for(change, after)
        plans = [plan, *moves_after(plan, before)]
    except (Impossible, UndoConflict) as obstacle:
        raise NotCaptured(str(obstacle)) from None
    altered = {each.table for each in (*change.before.values(), *change.after.values()) if each.table}
    exclusive = {entry["table"] for entry in (*change.rows, *change.values)}.union(
        *(p.exclusive for p in plans)
    )
    for table in sorted(altered | exclusive):
        change.locks[table] = ACCESS_EXCLUSIVE if table in exclusive else SHARE_UPDATE_EXCLUSIVE
    return plans


def prove_for_heirs(
    session: PostgresSession, change: Change, changed: list[Definition], after: Definitions, chunks: Chunks
) -> None:
    """Raises NotCaptured. What a table has from a parent or a type obeys rules that only a trial can vouch for."""
    parts = [each for each in (*changed, *change.before.values()) if each.kind in _INHERITABLE]
    tables = [found for name in {each.table for each in parts} if (found := after.get(f"TABLE {name}"))]
    heirs = [table for table in tables if table.facts["borrows_columns"]]
    if not heirs and not any(table.facts["in_hierarchy"] for table in tables):
        return
    names = {table.table for table in tables}
    is_cheap = holds_exclusively(session, names) and (
        change.renames or session.value(_BYTES, array(names)) <= _SMALL_BYTES
    )
    if not (is_cheap and _try(session, change, chunks, in_order=False)) and heirs:
        raise NotCaptured(
            f"{heirs[0]} takes columns from elsewhere, and a trial of the undo would lock too much"
        )


def prove(
    session: PostgresSession, change: Change, before: Definitions, after: Definitions, chunks: Chunks
) -> None:
    """Raises NotCaptured."""
    plan, *moves = plans = plan_undo(change, before, after)
    for name in change.before.keys() & change.after.keys() if moves else ():
        # The server invents names for a join's columns, by the columns that the tables have at the time.
        if before[name].kind in (Kind.VIEW, Kind.MATERIALIZED_VIEW):
            raise NotCaptured(f"the text of {before[name]} depends on the dropped column's place")
    for view in (view for each in plans for view in each.refreshed if view.name in after):
        _check_rows(session, view)
        if view.obstacle:
            raise NotCaptured(f"{view} could not be made again: {view.obstacle}")
    if not (plan.created or plan.retyped or change.rows):
        return
    filled = {entry["table"] for entry in (*change.rows, *change.values)}
    recorded = sum(entry["section"][1] - entry["section"][0] for entry in (*change.rows, *change.values))

    def is_cheap(plans: list[Plan]) -> bool:
        relations = filled.union(*(each.tables | each.views for each in plans))
        return (
            holds_exclusively(session, relations)
            and recorded + session.value(_BYTES, array(relations)) <= _SMALL_BYTES
        )

    untried = plans
    if is_cheap([plan]):
        in_order = bool(moves) and is_cheap(plans)
        if _try(session, change, chunks, in_order):
            untried = [] if in_order else moves
    if untried and (doubtful := _in_doubt(untried, change if plan in untried else Change(), before)):
        raise NotCaptured(
            f"{doubtful} might not come back exactly, and a trial would take too long or lock too much"
        )
