"""`executor run` and `executor python`: one action in a sandbox of its own."""

import os
import shlex
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

import executor
from executor.cli.image import build_progress
from executor.cli.options import print_json, sandbox_options, tell
from executor.model.changes import summarize
from executor.model.text import printable

_BROKEN_PIPE = 128 + signal.SIGPIPE

_timeout_option = click.option(
    "--timeout", type=float, metavar="S", help="Seconds. Default: the policy's limit."
)
_yes_option = click.option(
    "--yes", is_flag=True, help="Approve what the policy would ask about. A denial stands."
)


def _pass_through(stream: str, data: bytes) -> None:
    target = sys.stdout.buffer if stream == "stdout" else sys.stderr.buffer
    target.write(data)
    target.flush()


def _report(result: "executor.Result", workspace: str) -> None:
    if result.reason:
        tell(result.reason + " To approve it, pass --yes." * (result.outcome == "held"))
    for notice in result.notices:
        tell(notice)
    if result.diff is not None:
        click.echo(printable(result.diff), nl=False)
        tell(f"dry run: {summarize(result.changes)}. Nothing was kept.")
    elif result.changes:
        place = "" if workspace == "." else f" --workspace {shlex.quote(workspace)}"
        lost = sum(not change.undoable for change in result.changes)
        caveat = f" ({lost:,} cannot be undone)" * bool(lost)
        tell(f"{summarize(result.changes)}{caveat}. To take it back: executor undo {result.id}{place}")


def _perform(act: "Callable[[executor.Sandbox], Callable[..., executor.Result]]", **options: Any) -> int:
    from executor.cli.prompt import ask_on_terminal, has_terminal

    as_json = options["as_json"]
    approver = (lambda request: True) if options["yes"] else ask_on_terminal if has_terminal() else None
    settings = {name: options[name] for name in ("workspace", "policy", "runtime", "image")}
    with (
        build_progress() as progress,
        executor.Sandbox(**settings, approver=approver, progress=progress) as box,
    ):
        try:
            result = act(box)(options["timeout"], on_output=None if as_json else _pass_through)
        except executor.Interrupted as interruption:
            result = interruption.result
        except BrokenPipeError:
            # Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            return _BROKEN_PIPE
    if as_json:
        print_json(result.to_dict())
    else:
        _report(result, options["workspace"])
    return result.status


@click.command("run")
@click.argument("command")
@sandbox_options
@_timeout_option
@click.option("--dry-run", is_flag=True, help="Run it on a throwaway layer, and show the diff.")
@click.option("--stdin", "feed", is_flag=True, help="Read standard input, and give it to the command.")
@_yes_option
def run_command(command: str, dry_run: bool, feed: bool, **options: Any) -> int:
    """Run a shell COMMAND, given as one quoted argument, in a verified sandbox.

    Its output and exit status pass through. The executor's own statuses are 124 timed out, 125 the executor
    failed, 126 denied and 75 held.
    """
    stdin = sys.stdin.buffer.read((128 << 20) + 1) if feed else None
    return _perform(lambda box: partial(box.dry_run if dry_run else box.run, command, stdin=stdin), **options)


@click.command("python")
@click.argument("code", nargs=-1, required=True)
@sandbox_options
@_timeout_option
@_yes_option
def python_command(code: tuple[str, ...], **options: Any) -> int:
    """Run Python CODE in a verified sandbox, and print its last expression's value.

    Several arguments run as consecutive lines. `-` reads the code from standard input.
    """
    text = os.fsdecode(sys.stdin.buffer.read((4 << 20) + 1)) if code == ("-",) else "\n".join(code)
    return _perform(lambda box: partial(box.run_python, text), **options)
