"""Who answers the gate's questions: `--yes`, the person at the terminal, or else the queue."""

import os

from executor import Answer, ApprovalRequest
from executor.cli.console import progress
from executor.model import wording
from executor.model.result import Approver

_TERMINAL = "/dev/tty"


def _has_terminal() -> bool:
    if not (os.isatty(0) and os.isatty(2)):
        return False
    try:
        # A process in a session of its own may have a terminal's streams, and yet no terminal.
        os.close(os.open(_TERMINAL, os.O_RDWR))
    except OSError:
        return False
    return True


def _indented(lines: list[str]) -> str:
    return "".join(f"  {line}\n" for line in lines)


def _ask_on_terminal(request: ApprovalRequest) -> Answer:
    """Shows the command and its effects, and offers a dry run. Only "y" allows."""
    progress.clear()
    with open(_TERMINAL, errors="replace") as keyboard, open(_TERMINAL, "w", buffering=1) as screen:
        question = wording.question(request.text, request.given, request.reason)
        screen.write(f"Approval needed for:\n{_indented(question)}")
        while True:
            screen.write("Run it? [y]es, [N]o, [d]ry run first: ")
            screen.flush()
            answer = keyboard.readline().strip().lower()
            if answer not in ("d", "dry", "dry run"):
                return Answer(answer in ("y", "yes"), via="terminal")
            preview = wording.dry_run_preview(request.dry_run())
            progress.clear()
            screen.write(_indented(preview))


def choose_approver(yes: bool) -> Approver | None:
    """With neither `--yes` nor a terminal, a question waits in the queue."""
    if yes:
        return lambda request: Answer(True, via="--yes", person=False)
    return _ask_on_terminal if _has_terminal() else None
