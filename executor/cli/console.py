"""What the commands write. The executor's own words go to stderr, so that stdout is the action's alone."""

import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import click

import executor
from executor.model import wording
from executor.model.text import printable

_SECONDS_BETWEEN_LOG_LINES = 2
_SILENT_WAIT_SECONDS = 1
_CLEAR_LINE = "\r\x1b[K"
_DIFF_COLOURS = (("diff ", None), ("+++", None), ("---", None), ("+", "green"), ("-", "red"), ("@@", "cyan"))


class _ProgressDisplay:
    """The first line of a slow step stays. On a terminal the others update one line in place.

    A log gets the latest line every few seconds, so it never lacks the one that says what is being waited for.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started = False
        self._in_place = False
        self._latest = ""
        self._timer: threading.Timer | None = None

    def show(self, line: str) -> None:
        line = printable(line)
        with self._lock:
            if not self._started:
                self._started = True
                click.echo(line, err=True)
            elif sys.stderr.isatty():
                import shutil

                width = shutil.get_terminal_size().columns - 3
                click.echo(f"{_CLEAR_LINE}  {' '.join(line.split())[:width]}", nl=False, err=True)
                self._in_place = True
            else:
                self._latest = line
                if self._timer is None:
                    self._timer = threading.Timer(_SECONDS_BETWEEN_LOG_LINES, self._show_latest)
                    self._timer.daemon = True
                    self._timer.start()

    def _show_latest(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():
                self._timer = None
                click.echo(self._latest, err=True)

    def clear(self) -> None:
        """The step is over, and something else is about to be written."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._in_place:
                click.echo(_CLEAR_LINE, nl=False, err=True)
            self._started, self._in_place, self._timer = False, False, None


# One for the process, as stderr is.
progress = _ProgressDisplay()


@contextmanager
def showing_progress() -> Iterator[Callable[[str], None]]:
    """Gives what to pass as `progress`."""
    try:
        yield progress.show
    finally:
        progress.clear()


@contextmanager
def explaining_delay() -> Iterator[None]:
    """Around a change to a workspace or its history that is made with no sandbox, and so reports no progress."""
    line = "Not done yet. This waits for any command that is running in the workspace."
    notice = threading.Timer(_SILENT_WAIT_SECONDS, progress.show, [line])
    notice.start()
    try:
        yield
    finally:
        notice.cancel()


def tell(*messages: str) -> None:
    for message in filter(None, messages):
        click.echo(f"{click.style('executor:', dim=True)} {printable(message)}", err=True)


def pass_through(stream: str, data: bytes) -> None:
    """An `on_output` listener."""
    progress.clear()
    target = sys.stdout.buffer if stream == "stdout" else sys.stderr.buffer
    target.write(data)
    target.flush()


def print_diff(diff: str) -> None:
    for line in diff.removesuffix("\n").split("\n") if diff else ():
        colour = next((colour for start, colour in _DIFF_COLOURS if line.startswith(start)), None)
        click.secho(printable(line), fg=colour, bold=line.startswith("diff "))


def print_changes(result: "executor.Result", workspace: str) -> None:
    """A dry run's diff, or what was kept and the command that takes it back."""
    import shlex

    print_diff(result.diff or "")
    place = "" if os.path.realpath(workspace) == os.getcwd() else f" --workspace {shlex.quote(workspace)}"
    tell(wording.file_summary(result, f"executor undo {result.id}{place}"))


def print_status(status: str, good: bool, reasons: Collection[str], ending: str, err: bool = False) -> None:
    """The last line of a stage or a check, such as "READY  Wrote plan.json.", after its reasons."""
    for reason in reasons:
        click.echo(printable(reason), err=err)
    click.echo(
        f"{click.style(status, fg='green' if good else 'red', bold=True)}  {printable(ending)}", err=err
    )
