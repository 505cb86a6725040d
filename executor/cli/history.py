"""`executor log`, `executor diff` and `executor undo`."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

import click

from executor import History
from executor.model.changes import Change, EntryKind, LogEntry, summarize
from executor.model.text import printable
from executor.sql.ledger import find_record

_Command = TypeVar("_Command", bound=Callable[..., Any])

_TEXT_WIDTH = 60
_CHANGES_SHOWN = 20
_DIFF_COLOURS = (("diff ", None), ("+++", None), ("---", None), ("+", "green"), ("-", "red"), ("@@", "cyan"))


def _common_options(command: _Command) -> _Command:
    command = click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)
    return click.option(
        "--workspace",
        metavar="DIR",
        help="The workspace. Default: the nearest folder, from here upwards, that has a history.",
    )(command)


def _history(workspace: str | None) -> History:
    if workspace is not None:
        return History(workspace)
    folder = os.getcwd()
    while not History(folder).exists:
        if folder == os.path.dirname(folder):
            return History(".")
        folder = os.path.dirname(folder)
    return History(folder)


@click.group(invoke_without_command=True)
@click.option("-n", "--limit", type=click.IntRange(min=0), default=20, help="Entries to list; 0 lists all.")
@_common_options
@click.pass_context
def log_command(context: click.Context, limit: int, workspace: str | None, as_json: bool) -> None:
    """List the actions that changed the workspace, newest first."""
    if context.invoked_subcommand:
        return
    history = _history(workspace)
    entries = history.log(limit + 1 if limit else None)
    shown = entries[: limit or None]
    if as_json:
        click.echo(json.dumps([asdict(entry) for entry in shown]))
        return
    for entry in shown:
        click.echo(_log_line(entry))
    if len(entries) > len(shown):
        click.echo("There are older entries: `executor log -n 0` lists all.")
    if not entries:
        click.echo(f"No action has changed {printable(history.workspace)}.")


@log_command.command("prune")
@click.option(
    "--older-than", type=click.FloatRange(min=0), metavar="DAYS", help="Drop entries past this age."
)
@click.option("--all", "everything", is_flag=True, help="Drop every entry.")
@_common_options
@click.pass_context
def prune_command(
    context: click.Context, older_than: float | None, everything: bool, workspace: str | None, as_json: bool
) -> None:
    """Make room in the journal. Dropped actions can no longer be undone.

    Without options, drops what has expired, and then the oldest entries until the history takes no more than
    half of the room that the workspace's own copy leaves.
    """
    outer = context.parent.params if context.parent else {}
    pruned = _history(workspace or outer.get("workspace")).prune(0 if everything else older_than)
    if as_json or outer.get("as_json"):
        click.echo(json.dumps(asdict(pruned)))
        return
    click.echo(
        f"Dropped {pruned.entries:,} {'entry' if pruned.entries == 1 else 'entries'} and freed "
        f"{_size(pruned.freed_bytes)}. "
        f"The journal uses {_size(pruned.used_bytes)} of {_size(pruned.limit_bytes)}."
    )
    if not pruned.entries and not everything:
        click.echo("--older-than DAYS and --all drop more. limits.journal_bytes in the policy sets the size.")


@click.command()
@click.argument("action_id", metavar="[ID]", required=False)
@click.option("--stat", "names_only", is_flag=True, help="List the changed paths only.")
@click.option(
    "--path", "paths", multiple=True, help="Show only this file or folder, relative to the workspace."
)
@_common_options
def diff_command(
    action_id: str | None, names_only: bool, paths: tuple[str, ...], workspace: str | None, as_json: bool
) -> None:
    """Show what an action changed. Without ID: the action that `executor undo` would take back."""
    history = _history(workspace)
    if names_only and paths:
        raise click.UsageError("give --stat or --path, not both")
    entry = history.entry(action_id)
    diff = "" if names_only else history.diff(entry.id, paths)
    if as_json:
        click.echo(json.dumps({**asdict(entry), "diff": diff}))
    elif not entry.changes:
        click.echo(f"{entry.id} changed nothing.", err=True)
    elif names_only:
        click.echo("\n".join(map(_change_line, entry.changes)))
    elif diff:
        echo_diff(diff)
    else:
        click.echo(f"{entry.id} changed nothing there.", err=True)


@click.command()
@click.argument("action_id", metavar="[ID]", required=False)
@click.option("--back-to", "first_id", metavar="ID", help="Take back this action and every later one.")
@click.option(
    "--skip-conflicts", is_flag=True, help="Leave the files that were changed later, and undo the rest."
)
@_common_options
def undo_command(
    action_id: str | None, first_id: str | None, skip_conflicts: bool, workspace: str | None, as_json: bool
) -> None:
    """Take back one action. Without ID: the last one, so repeating it walks back."""
    if action_id is not None and first_id is not None:
        raise click.UsageError("give ID or --back-to ID, not both")
    back_to = first_id is not None
    if action_id is not None and find_record(action_id):
        from executor.cli.sql import undo_sql

        undo_sql(action_id, None, as_json)
        return
    history = _history(workspace)
    entry = history.undo(first_id if back_to else action_id, back_to=back_to, skip_conflicts=skip_conflicts)
    if as_json:
        click.echo(json.dumps(asdict(entry)))
        return
    click.echo(f"{_one_line(entry.text)}  ({summarize(entry.changes)})")
    for change in entry.changes[:_CHANGES_SHOWN]:
        click.echo("  " + _change_line(change))
    if len(entry.changes) > _CHANGES_SHOWN:
        click.echo(f"  and {len(entry.changes) - _CHANGES_SHOWN:,} more: executor diff {entry.id} --stat")
    for note in entry.notes:
        click.echo(f"note: {_escaped(note)}")
    if entry.changes:
        click.echo(f"To take this back: executor undo {entry.id}")


def echo_diff(diff: str) -> None:
    for line in diff.removesuffix("\n").split("\n"):
        colour = next((colour for start, colour in _DIFF_COLOURS if line.startswith(start)), None)
        click.secho(printable(line), fg=colour, bold=line.startswith("diff "))


def _log_line(entry: LogEntry) -> str:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.time))
    if entry.expired:
        return f"{entry.id}  {when}  (expired)"
    marks = [summarize(entry.changes)]
    marks += ["undone"] * entry.undone + ["interrupted"] * entry.interrupted
    text = f"[{entry.text}]" if entry.kind == EntryKind.BACKGROUND else _one_line(entry.text)
    return f"{entry.id}  {when}  {text}  ({'; '.join(marks)})"


def _change_line(change: Change) -> str:
    path = _escaped(change.path) + "/" * change.is_folder
    source = f"{_escaped(change.old_path)} -> " if change.old_path else ""
    return f"{change.kind:<8}  {source}{path}" + "  (cannot be undone)" * (not change.undoable)


def _escaped(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _one_line(text: str) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= _TEXT_WIDTH else line[: _TEXT_WIDTH - 3] + "..."


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
