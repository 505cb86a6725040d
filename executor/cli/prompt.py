"""Asking the person at the terminal."""

import os

from executor import ApprovalRequest, Result
from executor.model.changes import summarize
from executor.model.text import printable

_LINES_SHOWN = 60


def _clipped(text: str) -> str:
    lines = printable(text).splitlines()
    more = [f"... and {len(lines) - _LINES_SHOWN:,} more lines"] * (len(lines) > _LINES_SHOWN)
    return "".join(f"  {line}\n" for line in (*lines[:_LINES_SHOWN], *more))


def _rehearsal_report(result: Result) -> str:
    ending = result.reason or f"exit code {result.exit_code}"
    shown = _clipped(result.stdout + result.stderr) + _clipped(result.diff or "")
    return f"{shown}Dry run: {printable(ending)}; {summarize(result.changes)}. Nothing was kept.\n"


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def ask_on_terminal(request: ApprovalRequest) -> bool:
    """An approver that shows the command and its effects, and offers a dry run. Only "y" allows."""
    with open("/dev/tty", errors="replace") as keyboard, open("/dev/tty", "w", buffering=1) as screen:
        whole = "".join(f"  {line}\n" for line in printable(request.text).splitlines())
        whole += f"given:\n{_clipped(request.given)}" * bool(request.given)
        screen.write(f"Approval needed for:\n{whole}\n{printable(request.reason)}\n")
        while True:
            screen.write("Run it? [y]es, [N]o, [d]ry run first: ")
            screen.flush()
            answer = keyboard.readline().strip().lower()
            if answer not in ("d", "dry", "dry run"):
                return answer in ("y", "yes")
            screen.write(_rehearsal_report(request.dry_run()))
