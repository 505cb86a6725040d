"""Results, changes, log entries, questions and records in words, for every front end.

The fast path of `executor run --name` loads this too, so other modules are imported only on use.
"""

from __future__ import annotations

import time

from executor.model.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any

    from executor.model.changes import Change, LogEntry
    from executor.model.plan import Plan
    from executor.model.result import Job, Result
    from executor.model.rows import SqlResult
    from executor.model.verification import Verification

    Record = Mapping[str, Any]

# About 8,000 tokens. A sandbox keeps far more of a stream than a context window has room for.
MAX_CHARACTERS = 30_000
_TITLE_WIDTH = 70
_LINES_SHOWN = 60
_STAGE_NAMES = {"dry_run": "dry run", "run": "staged run"}


# Text, counts and times


def one_line(text: str) -> str:
    """Safe for a terminal, and unable to pass for a further line of ours."""
    return printable(text).replace("\n", "\\n")


def title(text: str) -> str:
    """The start of a command, for a column of a list."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= _TITLE_WIDTH else line[: _TITLE_WIDTH - 3] + "..."


def quoted(text: str) -> list[str]:
    """The bar keeps an agent's lines apart from the executor's own."""
    return [f"| {line}" for line in printable(text).removesuffix("\n").split("\n")] if text else []


def more(number: int, noun: str) -> str:
    """For example "... and 3 more lines"."""
    return f"... and {number:,} more {noun if number == 1 else noun + 's'}"


def first_lines(lines: list[str], limit: int = _LINES_SHOWN) -> list[str]:
    return lines if len(lines) <= limit else [*lines[:limit], more(len(lines) - limit, "line")]


def first_characters(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]} {more(len(text) - limit, 'character')}"


def clip(text: str, limit: int | None) -> str:
    """Its start and end, in at most `limit` characters."""
    if limit is None or len(text) <= limit:
        return text
    gap = f"\n[... cut from {len(text):,} characters ...]\n"
    kept = max(0, limit - len(gap)) // 2
    return text[:kept] + gap + text[len(text) - kept :] if kept else ""


def size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def utc_time(timestamp: str) -> str:
    return f"{timestamp[:19].replace('T', ' ')} UTC"


# What an action did. `how_to_undo` is the front end's own way, or empty if it has none.


def remarks(result: Result) -> list[str]:
    """Why it was held, denied, timed out or lost, and its notices."""
    return [text for text in (result.reason, *result.notices) if text]


def dry_run_summary(changes: str) -> str:
    return f"dry run: {changes}. Nothing was kept."


def kept_summary(changes: str, not_undoable: int, how_to_undo: str) -> str:
    caveat = f" ({not_undoable:,} cannot be undone)" if not_undoable else ""
    advice = f" To take it back: {how_to_undo}" if how_to_undo else ""
    return f"{changes}{caveat}.{advice}"


def file_summary(result: Result, how_to_undo: str = "") -> str:
    """What became of the workspace. Empty for a real run that changed nothing."""
    from executor.model.changes import summarize

    if result.diff is not None:
        return dry_run_summary(summarize(result.changes))
    if not result.changes:
        return ""
    not_undoable = sum(not change.undoable for change in result.changes)
    return kept_summary(summarize(result.changes), not_undoable, how_to_undo)


def row_summary(result: SqlResult, how_to_undo: str = "") -> str:
    """What became of the database. Empty for a read, and for a write that failed or was refused."""
    from executor.model.rows import TransactionState, describe_counts

    counts = describe_counts(result.counts)
    if result.diff is not None and result.status == 0:
        return dry_run_summary(counts)
    if result.state is TransactionState.OPEN and result.counts:
        return f"not committed yet: {counts}. Send COMMIT or ROLLBACK."
    if result.state is not TransactionState.COMMITTED:
        return ""
    if result.undoable:
        return kept_summary(f"committed: {counts}", 0, how_to_undo if result.counts else "")
    # A change of the schema has no counts, and yet is a change.
    committed = f"committed: {counts}" if result.counts else "committed"
    return f"{committed}. It cannot be undone."


def change_line(change: Change) -> str:
    source = f"{change.old_path} -> " if change.old_path else ""
    slash = "/" if change.is_folder else ""
    caveat = "" if change.undoable else "  (cannot be undone)"
    return one_line(f"{change.kind:<8}  {source}{change.path}{slash}{caveat}")


def job_line(job: Job) -> str:
    ending = "ended" if job.exit_code is None else f"exit code {job.exit_code}"
    return f"{job.id}  {'running' if job.running else ending}  {job.command}"


def verification_summary(verification: Verification) -> str:
    from executor.model.verification import Status

    total, runtime = len(verification.checks), verification.runtime
    if not verification.passed:
        return f"Not verified: {len(verification.failures)} of {total} checks failed on {runtime}."
    passed = sum(check.status is Status.PASSED for check in verification.checks)
    unenforced = f"; {total - passed} resource limits are not enforced" if passed < total else ""
    return f"Verified on {runtime}: {passed} checks passed{unenforced}."


# Log entries. One from a database (`sql`) has its counts of rows in `notes`.


def _entry_changes(entry: LogEntry, sql: bool) -> str:
    from executor.model.changes import summarize

    return (one_line("; ".join(entry.notes)) or "no rows changed") if sql else summarize(entry.changes)


def log_line(entry: LogEntry, *, sql: bool = False) -> str:
    from executor.model.changes import EntryKind

    start = f"{entry.id}  {local_time(entry.time)}"
    if entry.expired:
        return f"{start}  (expired)"
    if entry.kind == EntryKind.CHECKPOINT:
        return "  ".join((start, f"[checkpoint {one_line(entry.text)}]", *map(title, entry.notes)))
    marks = [_entry_changes(entry, sql)]
    if entry.undone:
        marks.append("undone")
    if entry.interrupted:
        marks.append("in doubt" if sql else "interrupted")
    text = f"[{entry.text}]" if entry.kind in (EntryKind.BACKGROUND, EntryKind.OUTSIDE) else title(entry.text)
    return f"{start}  {text}  ({'; '.join(marks)})"


def undo_summary(entry: LogEntry, *, sql: bool = False) -> str:
    """For example "undo 9d41c07e5b22: rm -r build  (214 created)"."""
    return f"{title(entry.text)}  ({_entry_changes(entry, sql)})"


# Asking a person


def question(text: str, given: str, reason: str) -> list[str]:
    """All that a person needs to judge an action. `given` is the start of its parameters or its input."""
    lines = quoted(text)
    if given:
        lines += ["given:", *first_lines(quoted(given))]
    return [*lines, *printable(reason).split("\n")]


def dry_run_preview(result: Result) -> list[str]:
    """For a person who wants to see an action's output and changes before they decide."""
    from executor.model.rows import SqlResult

    lines = first_lines(quoted(result.stdout + result.stderr)) + first_lines(quoted(result.diff or ""))
    summary = row_summary(result) if isinstance(result, SqlResult) else file_summary(result)
    endings = (result.reason, _failure(result), summary)
    return lines + [printable(ending) for ending in endings if ending]


def refused_by_user(plan: Plan) -> str:
    return f"denied: {plan.reason}\nNothing ran. The user refused it."


# Text for a model. The executor's own words come last, marked, and are never cut.


def marked(*texts: str) -> str:
    return "".join(f"[executor] {text}\n" for text in texts if text)


def followed_by(output: str, lines: str) -> str:
    """`lines` start on a line of their own."""
    needs_break = output and lines and not output.endswith("\n")
    return f"{output}\n{lines}" if needs_break else output + lines


def _failure(result: Result) -> str:
    return f"exit code {result.exit_code}" if result.exit_code else ""


def transcript(result: Result, limit: int | None = None, after: Iterable[str] = ()) -> str:
    """Both streams, cut to `limit`, then the result's remarks, then those in `after`."""
    return followed_by(clip(result.stdout + result.stderr, limit), marked(*remarks(result), *after))


def report(result: Result, limit: int | None, summary: str = "") -> str:
    """For a tool whose only answer is text, so it states the exit code, and is never empty."""
    return transcript(result, limit, (_failure(result), summary)) or "(no output)"


# Records of the evidence, for the terminal and the HTML report alike


def record_kind(record: Record) -> str:
    kind = str(record["kind"])
    return f"{kind} dry run" if record.get("stage") == "dry_run" else _STAGE_NAMES.get(kind, kind)


def record_ending(record: Record) -> str:
    """For example "exit 3", "held" or "authorized"."""
    if record.get("outcome") == "completed":
        return f"exit {record.get('exit_code')}" if record.get("exit_code") else "done"
    return str(record.get("outcome") or record.get("status") or "done").lower().replace("_", " ")


def record_text(record: Record) -> str:
    if record["kind"] == "prune":
        return f"records before {record.get('kept_from')} were pruned"
    text = str(record.get("name") or record.get("text") or "")
    # A workflow's shell step runs in a subshell.
    return text[2:-2] if text.startswith("(\n") and text.endswith("\n)") else text


def record_line(record: Record) -> str:
    return printable(
        f"{record['id']}  {utc_time(record['time'])}  {record.get('severity') or '  '}  "
        f"{record_kind(record):<13}  {record_ending(record):<10}  {title(record_text(record)[:1000])}"
    )


def record_execution(record: Record) -> str:
    """The answer to "did it run?"."""
    if record.get("executed") is None:
        return "Unknown: it may have run in part or in full."
    if not record["executed"]:
        return "It was begun, and all of it was rolled back." if record.get("rolled_back") else "Nothing ran."
    if record.get("stage") == "dry_run":
        return "It was a dry run, and nothing was kept."
    verification = record.get("verification")
    if not (verification and verification["passed"]):
        return "It ran."
    if record.get("contained"):
        return "It ran, verified and contained."
    if record.get("profile") == "isolated":
        return "It ran, verified but not contained: a port was published, or a job had a network grant."
    return f"It ran, verified but not contained (profile {record.get('profile')})."


def record_detail(value: object) -> str:
    """For example "table orders, deleted 3"."""
    if isinstance(value, list):
        return "; ".join(map(record_detail, value))
    if isinstance(value, dict):
        return ", ".join(f"{name} {record_detail(item)}" for name, item in value.items() if item)
    return "yes" if value is True else str(value)


def approval_line(answer: Record) -> str:
    verb = "Approved" if answer["approved"] else "Refused"
    note = f": {answer['note']}" if answer.get("note") else ""
    return f"{verb} by {answer['by']} ({answer['via']}) at {utc_time(answer['time'])}{note}"


def request_verdict(request: Record) -> str:
    verdict = "allowed" if request["allowed"] else "refused"
    return f"{verdict}, with a credential" if request.get("credential") else verdict


def request_line(request: Record) -> str:
    return f"{request_verdict(request):<8}  {request['method']} {request['url']}"
