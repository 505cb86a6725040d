"""`executor log prune`, for workspaces that no longer exist."""

import json
import shlex
from contextlib import suppress

import click

from executor.model.errors import EvidenceError
from executor.model.text import printable
from executor.sql.ledger import remove_records_within
from executor.workspace.pruning import Leftover, remove_gone, remove_state


def prune_deleted(workspace: str | None, as_json: bool) -> None:
    """Remove the state of that workspace, or with None of all that are gone."""
    found = [remove_state(workspace)] if workspace else list(remove_gone(_workspaces_in_evidence))
    removed = [each.workspace for each in found if each.workspace and not each.kept_because]
    kept = [each for each in found if each.kept_because]
    for path in removed:
        remove_records_within(path)
    if removed:
        from executor.runtimes.kept_copies import remove_copies

        remove_copies(removed)
    if as_json:
        doubts = [{"workspace": k.workspace, "state": k.folder, "reason": k.kept_because} for k in kept]
        click.echo(json.dumps({"removed": removed, "kept": doubts}))
        return
    lines = [*(f"Removed the state of {path}" for path in removed), *map(_kept_line, kept)]
    click.echo(printable("\n".join(lines) or "No workspace is gone."))


def _kept_line(kept: Leftover) -> str:
    if kept.workspace is None:
        return f"Kept {kept.folder}: {kept.kept_because}. Delete that folder if you no longer need it."
    return (
        f"Kept the state of {kept.workspace}: {kept.kept_because}. "
        f"To remove it: executor log prune --all --workspace {shlex.quote(kept.workspace)}"
    )


def _workspaces_in_evidence() -> set[str]:
    from executor.evidence.reader import Evidence

    paths = set()
    # Without the evidence, such state is only kept.
    with suppress(EvidenceError):
        for record in Evidence().records():
            if isinstance(target := record.get("target"), str) and target.startswith("/"):
                paths.add(target)
    return paths
