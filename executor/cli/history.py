"""`executor log`, `executor checkpoint`, `executor diff` and `executor undo`."""

import json
import os
import shlex
from dataclasses import asdict

import click

from executor import History
from executor.cli.console import explaining_delay, print_diff
from executor.cli.options import combined, json_option, limit_option
from executor.model import wording
from executor.model.changes import Change, ChangeKind, EntryKind
from executor.model.text import printable
from executor.sql.ledger import find_record
from executor.workspace.journal.log import RANGE_MARK

_CHANGES_SHOWN, _SHOWN_IN_A_FOLDER = 20, 3

_common_options = combined(
    click.option(
        "--workspace",
        metavar="DIR",
        help="The workspace. Default: the nearest folder, from here upwards, that has a history.",
    ),
    json_option,
)


def _history(workspace: str | None) -> History:
    if workspace is not None:
        return History(workspace)
    folder = os.getcwd()
    while not History(folder).exists:
        if folder == os.path.dirname(folder):
            return History(".")
        folder = os.path.dirname(folder)
    return History(folder)


def _overview(changes: tuple[Change, ...]) -> list[str]:
    """A folder that came or went with much in it is one line, and so is `.git`: they would bury the source files."""
    whole = {change.path: change for change in changes if change.is_folder and change.kind != ChangeKind.MODE}
    groups: dict[str, list[Change]] = {}
    for change in changes:
        names = change.path.split("/")
        folders = ("/".join(names[:end]) for end in range(1, len(names)))
        top = next(
            (each for each in folders if each in whole or os.path.basename(each) == ".git"), change.path
        )
        groups.setdefault(top, []).append(change)
    lines: list[str] = []
    for top, group in groups.items():
        if len(group) <= _SHOWN_IN_A_FOLDER or not all(change.undoable for change in group):
            lines += map(wording.change_line, group)
        else:
            folder = whole.get(top) or Change(top, ChangeKind.MODIFIED, is_folder=True)
            lines.append(f"{wording.change_line(folder)}  ({len(group):,} paths)")
    return lines


@click.group(invoke_without_command=True)
@limit_option("Entries")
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
        click.echo(wording.log_line(entry))
    if len(entries) > len(shown):
        click.echo("There are older entries: `executor log -n 0` lists all.")
    if not entries:
        click.echo(f"No action has changed {printable(history.workspace)}.")


@log_command.command("prune")
@click.option(
    "--older-than", type=click.FloatRange(min=0), metavar="DAYS", help="Drop entries past this age."
)
@click.option("--all", "everything", is_flag=True, help="Drop every entry.")
@click.option("--gone", is_flag=True, help="Remove all that is kept of every workspace that was deleted.")
@_common_options
@click.pass_context
def prune_command(
    context: click.Context,
    older_than: float | None,
    everything: bool,
    gone: bool,
    workspace: str | None,
    as_json: bool,
) -> None:
    """Make room in the journal. Dropped actions can no longer be undone.

    Without options, drops what has expired, then superseded versions and then the oldest entries, until the
    history takes no more than half of the room that the workspace's own copy leaves.

    With --all and the path of a deleted workspace, removes all that is kept of it.
    """
    outer = context.parent.params if context.parent else {}
    workspace, as_json = workspace or outer.get("workspace"), as_json or bool(outer.get("as_json"))
    if gone and (workspace or older_than is not None):
        raise click.UsageError("--gone takes neither --workspace nor --older-than")
    if gone or (workspace and not os.path.isdir(workspace)):
        from executor.cli.prune import prune_deleted

        if not (gone or everything):
            raise click.UsageError(
                f"{printable(str(workspace))} is not a folder. If it was deleted, add --all."
            )
        prune_deleted(workspace, as_json)
        return
    with explaining_delay():
        pruned = _history(workspace).prune(0 if everything else older_than)
    if as_json:
        click.echo(json.dumps(asdict(pruned)))
        return
    click.echo(
        f"Dropped {pruned.entries:,} {'entry' if pruned.entries == 1 else 'entries'} and freed "
        f"{wording.size(pruned.freed_bytes)}. "
        f"The journal uses {wording.size(pruned.used_bytes)} of {wording.size(pruned.limit_bytes)}."
    )
    if not pruned.entries and not everything:
        click.echo("--older-than DAYS and --all drop more. limits.journal_bytes in the policy sets the size.")


@click.command()
@click.argument("name", required=False)
@click.option("--note", "-m", default="", metavar="TEXT", help="A few words for the log.")
@_common_options
def checkpoint_command(name: str | None, note: str, workspace: str | None, as_json: bool) -> None:
    """Name the present place in the history, to diff against or go back to. A name that is in use moves here."""
    with explaining_delay():
        entry = _history(workspace).checkpoint(name, note=note)
    if as_json:
        click.echo(json.dumps(asdict(entry)))
    else:
        click.echo(f"Checkpoint {entry.text}. To go back to it: executor undo {shlex.quote(entry.text)}")


@click.command()
@click.argument("action_id", metavar="[ID | CHECKPOINT | FROM..TO]", required=False)
@click.option("--stat", "names_only", is_flag=True, help="List the changed paths only.")
@click.option(
    "--path", "paths", multiple=True, help="Show only this file or folder, relative to the workspace."
)
@_common_options
def diff_command(
    action_id: str | None, names_only: bool, paths: tuple[str, ...], workspace: str | None, as_json: bool
) -> None:
    """Show what an action changed. Without ID: the action that `executor undo` would take back.

    With a checkpoint: what actions have changed since. FROM and TO are ids or checkpoints, and either may be left out.
    """
    history = _history(workspace)
    if names_only and paths:
        raise click.UsageError("give --stat or --path, not both")
    if action_id and RANGE_MARK in action_id:
        about, who = {"range": action_id}, f"The actions in {printable(action_id)}"
    else:
        entry = history.entry(action_id)
        about, action_id = asdict(entry), entry.id
        who = f"The actions since {entry.text}" if entry.kind == EntryKind.CHECKPOINT else entry.id
    changes = history.changes(action_id)
    diff = "" if names_only else history.diff(action_id, paths)
    if as_json:
        click.echo(json.dumps({**about, "changes": list(map(asdict, changes)), "diff": diff}))
    elif diff:
        print_diff(diff)
    elif names_only and changes:
        click.echo("\n".join(map(wording.change_line, changes)))
    else:
        click.echo(f"{who} changed nothing{' there' if changes else ''}.", err=True)


@click.command()
@click.argument("action_id", metavar="[ID | CHECKPOINT]", required=False)
@click.option(
    "--back-to",
    "first_id",
    metavar="ID",
    help="Take back this action and every later one, or all since a checkpoint.",
)
@click.option(
    "--skip-conflicts", is_flag=True, help="Leave the files that were changed later, and undo the rest."
)
@click.option(
    "--path", "paths", multiple=True, help="Take back only this file or folder, relative to the workspace."
)
@_common_options
def undo_command(
    action_id: str | None,
    first_id: str | None,
    skip_conflicts: bool,
    paths: tuple[str, ...],
    workspace: str | None,
    as_json: bool,
) -> None:
    """Take back one action, or all since a checkpoint. Without ID: the last action, so repeating it walks back."""
    if action_id is not None and first_id is not None:
        raise click.UsageError("give ID or --back-to ID, not both")
    back_to = first_id is not None
    history = _history(workspace)
    if action_id is not None and not history.has_checkpoint(action_id) and find_record(action_id):
        from executor.cli.sql import undo_sql

        if paths:
            raise click.UsageError(f"{action_id} changed a database, and --path is for files")
        undo_sql(action_id, None, as_json)
        return
    with explaining_delay():
        entry = history.undo(
            first_id if back_to else action_id,
            back_to=back_to,
            skip_conflicts=skip_conflicts,
            paths=paths or None,
        )
    if as_json:
        click.echo(json.dumps(asdict(entry)))
        return
    click.echo(wording.undo_summary(entry))
    lines = _overview(entry.changes)
    for line in lines[:_CHANGES_SHOWN]:
        click.echo(f"  {line}")
    if len(lines) > _CHANGES_SHOWN:
        rest = wording.more(len(lines) - _CHANGES_SHOWN, "change")
        click.echo(f"  {rest}: executor diff {entry.id} --stat")
    for note in entry.notes:
        click.echo(f"note: {wording.one_line(note)}")
    if entry.changes:
        click.echo(f"To take it back: executor undo {entry.id}")
