"""Undoing a manifest's steps, the last first, and trying that before COMMIT where there is doubt.

No wait for a lock is long. When one runs out, all that was locked is given up, and the undo starts again after a
pause. So the application is not kept waiting behind us, and is never the one to find itself in a deadlock.
"""

import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

from executor.model.errors import UndoConflict
from executor.sql.engine import Contended, NotCaptured, StatementFailed
from executor.sql.ledger import EntryWriter, LedgerEntry
from executor.sql.postgres.entries import entry_from_version_1, merged
from executor.sql.postgres.migration import from_version_1, lock_step, undo_step
from executor.sql.postgres.relations import TableShape
from executor.sql.postgres.restore import restore_rows
from executor.sql.postgres.session import EXACT_TEXT, LOCK_NOT_AVAILABLE, PLAN_ONCE, PostgresSession
from executor.sql.postgres.settings import milliseconds
from executor.sql.postgres.staging import Chunks
from executor.sql.postgres.triggers import DELETE, INSERT, UPDATE, Trigger, triggers_of
from executor.sql.postgres.writes import RowWrite

# A violated constraint, a dependent object, a name that is taken.
_CONFLICT_CODES = ("23", "2BP01", "42P07", "42710")
_IS_AWAITED = """
SELECT EXISTS (SELECT FROM pg_catalog.pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid)))
"""
_FIRST_WAIT, _LONGEST_WAIT = 0.02, 0.16
# Others queue behind a wait for a whole table.
_TABLE_WAIT = 0.04
# A trial holds the action's own locks throughout, so it hardly waits, and soon gives up.
_TRIAL_WAIT, _TRIAL_SECONDS = 0.002, 0.4


def row_step(writes: Sequence[RowWrite]) -> list[dict[str, Any]]:
    """Writes with no definition between them are undone as one."""
    return merged(entry for write in writes for entry in write.entries.values())


def _is_busy(failure: StatementFailed) -> bool:
    # Where two change one function, the second gets an internal error.
    clashed = failure.code == "XX000" and "tuple concurrently" in str(failure)
    return clashed or isinstance(failure, Contended) or failure.code == LOCK_NOT_AVAILABLE


def _waits(session: PostgresSession, seconds: float, longest: float) -> Iterator[str]:
    """For each try, the command that limits its waits."""
    end, wait = time.monotonic() + seconds, _FIRST_WAIT
    while True:
        yield f"SET LOCAL lock_timeout = {milliseconds(min(wait, longest, seconds))}"
        if time.monotonic() >= end:
            return
        time.sleep(wait * random.random())
        session.deadline.check()
        wait = min(2 * wait, _LONGEST_WAIT)


def _may_fail(shape: TableShape, counts: Sequence[int], triggers: list[Trigger]) -> bool:
    """Whether something besides later changes could stop the undo."""
    inserted, updated, deleted = counts
    # An update may be undone by a delete and an insert.
    events = INSERT | UPDATE | DELETE if updated else DELETE * bool(inserted) | INSERT * bool(deleted)
    events |= UPDATE * bool(inserted and deleted)
    if shape.irregular or any(each.fires_on(events) and not each.replaceable for each in triggers):
        return True
    fixed = any(column.identity == "a" and column.name not in shape.key for column in shape.columns)
    tangled = not shape.key or fixed or (shape.other_unique and sum(counts) > 1)
    return bool(events & UPDATE) and shape.referenced and tangled


def try_undo(
    session: PostgresSession, writes: Sequence[RowWrite], recorder: EntryWriter, *, follows_definitions: bool
) -> None:
    """Raises NotCaptured if these writes, the transaction's latest, could not be undone."""
    shapes = {oid: shape for write in writes for oid, shape in write.shapes.items()}
    triggers = []
    if triggered := [oid for oid, shape in shapes.items() if shape.triggered]:
        with session.exactly():
            triggers = triggers_of(session, triggered)
    is_in_doubt = follows_definitions and bool(shapes)
    for oid, shape in shapes.items():
        own = [write for write in writes if oid in write.shapes]
        counts = [sum(each) for each in zip(*(write.written[oid] for write in own), strict=True)]
        fired = [trigger for trigger in triggers if trigger.written == oid]
        own[-1].entries[oid]["triggers"] = [trigger.label for trigger in fired]
        is_in_doubt |= _may_fail(shape, counts, fired)
    if not is_in_doubt:
        return
    for limit in _waits(session, min(_TRIAL_SECONDS, session.lock_seconds), _TRIAL_WAIT):
        try:
            with session.exactly():
                session.send(limit)
                restore_rows(session, row_step(writes), recorder.chunks)
            return
        except (UndoConflict, StatementFailed) as reason:
            if not (isinstance(reason, StatementFailed) and _is_busy(reason)):
                # The server's further lines may quote a row.
                raise NotCaptured(f"a trial of the undo failed: {str(reason).splitlines()[0]}") from None
    raise Contended("another transaction holds a lock that a trial of the undo needs", LOCK_NOT_AVAILABLE)


def _steps(record: LedgerEntry) -> list[dict[str, Any]]:
    manifest = record.manifest
    if record.version > 1:
        return list(manifest["steps"])
    first, last = from_version_1(manifest)
    tables = [entry_from_version_1(table) for table in manifest["tables"]]
    return [{"schema": first}, {"rows": tables}, {"schema": last}]


def _undo_steps(
    session: PostgresSession, steps: list[dict[str, Any]], chunks: Chunks, search_path: str
) -> bool:
    """Whether a row may have been deleted and inserted again."""
    has_replaced = False
    for step in reversed(steps):
        if "schema" in step:
            lock_step(session, step["schema"])
    for step in reversed(steps):
        session.send(EXACT_TEXT, PLAN_ONCE, ("SELECT set_config('search_path', $1, true)", search_path))
        if "schema" in step:
            undo_step(session, step["schema"], chunks)
        elif step["rows"]:
            has_replaced |= restore_rows(session, step["rows"], chunks, may_disable=True)
    return has_replaced


def undo(session: PostgresSession, record: LedgerEntry) -> None:
    """Raises UndoConflict, or StatementFailed where the role, the server or a lock is the obstacle."""
    manifest, steps = record.manifest, _steps(record)
    if (
        session.value("SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database()")
        != manifest["database"]
    ):
        raise UndoConflict("the database was dropped and made again since")
    longest = _TABLE_WAIT if any("schema" in step for step in steps) else _LONGEST_WAIT
    for limit in _waits(session, session.lock_seconds, longest):
        try:
            try:
                session.send("BEGIN ISOLATION LEVEL READ COMMITTED", session.limits(), limit)
                has_replaced = _undo_steps(session, steps, record.chunks, manifest["search_path"])
            except StatementFailed as failure:
                if _is_busy(failure):
                    continue
                if not failure.code.startswith(_CONFLICT_CODES):
                    raise
                labels = tuple(count.table for count in record.counts)
                raise UndoConflict(str(failure).splitlines()[0], labels) from None
            record.begin_undo(session.value("SELECT pg_current_xact_id()::text"))
            # A write that waits for a deleted row would not find its copy, and be lost. So it goes first.
            if has_replaced and session.value(_IS_AWAITED):
                continue
            session.commit()
            return
        finally:
            session.roll_back()
    raise StatementFailed(
        f"another transaction held a lock that it needs for over {session.lock_seconds:g} s "
        "(limits.sql_lock_seconds). Try again.",
        LOCK_NOT_AVAILABLE,
    )
