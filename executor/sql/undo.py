"""Taking back a committed write, once it is known that it did commit."""

import time

from executor.evidence.writer import new_id
from executor.model.changes import EntryKind, LogEntry
from executor.model.errors import JournalError, UndoConflict
from executor.sql.engine import ENGINE_STOPS, Engine
from executor.sql.ledger import DONE, PENDING, UNDOING, UNDONE, Ledger, LedgerEntry


def _settle(engine: Engine, record: LedgerEntry) -> bool:
    """Learn how a commit ended that a crash left in doubt. False if the action never took effect."""
    if record.state == PENDING:
        committed = engine.committed(record.token)
        if committed:
            record.move_to(DONE)
        return committed is not False
    if record.state == UNDOING and (committed := engine.committed(record.undo_token())) is not None:
        record.move_to(UNDONE if committed else DONE)
    return True


def _choose(engine: Engine, ledger: Ledger, id: str | None) -> LedgerEntry:
    if id is not None:
        record = ledger.record(id)
        if not _settle(engine, record):
            raise JournalError(f"{id} was never committed, so there is nothing to undo.")
        return record
    for record in ledger.records():
        if (record.counts or record.gap) and _settle(engine, record) and record.state != UNDONE:
            return record
    raise JournalError("no write to this database is left to undo.")


def undo(engine: Engine, ledger: Ledger, id: str | None) -> LogEntry:
    with ledger.undoing():
        try:
            record = _choose(engine, ledger, id)
            if record.state == UNDONE:
                raise JournalError(f"{record.id} has already been undone.")
            if record.gap:
                raise JournalError(f"{record.id} cannot be undone: {record.gap}.")
            engine.undo(record)
        except UndoConflict as conflict:
            message = f"cannot undo {record.id}: {conflict}. Nothing was changed."
            if record.state != DONE:
                message += (
                    " A crash left it in doubt, so it may not be in effect: name an earlier action to go on."
                )
            raise UndoConflict(message, conflict.paths) from None
        except ENGINE_STOPS as error:
            why = str(error) or "it was stopped"
            raise JournalError(f"the undo failed, and nothing was changed: {why}") from None
        record.move_to(UNDONE)
    counts = [count.reversed() for count in record.counts]
    changes = tuple(count.as_change(undoable=False) for count in counts)
    notes = tuple(map(str, counts))
    return LogEntry(
        new_id(), EntryKind.UNDO, time.time(), f"undo {record.id}", changes, (record.id,), notes=notes
    )
