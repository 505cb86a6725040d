"""Diffs for an agent's eyes. A person's edit of a hidden file is journalled too, if it falls during an action."""

from collections.abc import Iterable

from executor import History
from executor.workspace.hiding import _matcher


def visible_diff(workspace: str, hide: Iterable[str], id: str | None) -> str:
    """`hide` is the policy's `workspace.hide`. The journal itself leaves out the files that hold a secret."""
    history, is_hidden = History(workspace), _matcher(hide)
    entry = history.entry(id)
    visible = [c for c in entry.changes if not (is_hidden(c.path) or is_hidden(c.old_path or c.path))]
    if len(visible) == len(entry.changes):
        return history.diff(entry.id)
    files = [change.path for change in visible if not change.is_folder]
    note = f"paths left out, since the policy hides them: {len(entry.changes) - len(visible):,}\n"
    return (history.diff(entry.id, files) if files else "") + note
