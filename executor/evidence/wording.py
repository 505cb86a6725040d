"""A record in words, for the terminal and the report alike."""

from typing import Any

Record = dict[str, Any]

_STAGE_NAMES = {"dry_run": "dry run", "run": "staged run"}


def what(record: Record) -> str:
    kind = str(record["kind"])
    return f"{kind} dry run" if record.get("stage") == "dry_run" else _STAGE_NAMES.get(kind, kind)


def ending(record: Record) -> str:
    """For example "exit 0", "held" or "authorized"."""
    if record.get("outcome") == "completed":
        return f"exit {record.get('exit_code')}" if record.get("exit_code") else "done"
    return str(record.get("outcome") or record.get("status") or "done").lower().replace("_", " ")


def title(record: Record) -> str:
    if record["kind"] == "prune":
        return f"records before {record.get('kept_from')} were pruned"
    text = str(record.get("name") or record.get("text") or "")
    # A workflow's shell step runs in a subshell.
    return text[2:-2] if text.startswith("(\n") and text.endswith("\n)") else text


def execution(record: Record) -> str:
    """The answer to "did it run?"."""
    if record.get("executed") is None:
        return "Unknown: it may have run in part or in full."
    if not record["executed"]:
        return "It was begun, and all of it was rolled back." if record.get("rolled_back") else "Nothing ran."
    if record.get("stage") == "dry_run":
        return "It ran as a rehearsal, and nothing was kept."
    verification = record.get("verification")
    if not (verification and verification["passed"]):
        return "It ran."
    if record.get("contained"):
        return "It ran, verified and contained."
    return f"It ran, verified but not contained (profile {record.get('profile')})."


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def detail(value: object) -> str:
    """For example "table orders, deleted 3"."""
    if isinstance(value, list):
        return "; ".join(map(detail, value))
    if isinstance(value, dict):
        return ", ".join(f"{name} {detail(item)}" for name, item in value.items() if item)
    return "yes" if value is True else str(value)


def approval(answer: Record) -> str:
    verb = "Approved" if answer["approved"] else "Refused"
    note = f": {answer['note']}" if answer.get("note") else ""
    return f"{verb} by {answer['by']} ({answer['via']}) at {answer['time'][:19].replace('T', ' ')} UTC{note}"
