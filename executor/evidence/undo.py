"""The record of an undo."""

from collections.abc import Callable
from dataclasses import replace

from executor.evidence.lines import members
from executor.evidence.record import RUN, Fields, RecordFields, not_saved
from executor.evidence.severity import Severity
from executor.evidence.writer import EvidenceWriter, new_id
from executor.model.changes import LogEntry
from executor.model.errors import EvidenceError, ExecutorError
from executor.model.result import Outcome


def record_undo(
    writer: EvidenceWriter,
    perform: Callable[[], LogEntry],
    action_id: str | None,
    request_id: str | None,
    task_id: str | None,
    context: Fields,
) -> LogEntry:
    fields, id = RecordFields(writer.redactor), new_id()
    head = {
        **fields.caller(id, "undo", RUN, request_id, task_id),
        **writer.redactor.value({**context, "text": f"undo {action_id or 'the last action'}"}),
        "attempted_severity": Severity.REVERSIBLE,
    }
    writer.intend(id, members(head), None, durable=False)
    try:
        entry = perform()
    except BaseException as error:
        # A conflict or an unknown id is found before anything changes. A failing disk or link may be met halfway.
        untouched = isinstance(error, ExecutorError) and error.__cause__ is None
        writer.write(
            id, members({**head, **fields.failure(error, None if untouched else Severity.REVERSIBLE)})
        )
        raise
    ending = {
        "text": writer.redactor.text(entry.text),
        "undoes": entry.undoes,
        "undo_id": entry.id,
        "outcome": Outcome.COMPLETED,
        "executed": True,
        "exit_code": 0,
        "reason": writer.redactor.text("\n".join(entry.notes)),
        **fields.changes(entry.changes),
        "severity": Severity.REVERSIBLE if entry.changes or entry.undoes else Severity.NO_HARM,
    }
    try:
        writer.write(id, members({**head, **ending}))
    except EvidenceError as error:
        return replace(entry, notes=(*entry.notes, not_saved(error)))
    return entry
