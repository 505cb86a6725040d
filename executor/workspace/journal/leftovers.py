"""What an undo takes back of the changes that an action's jobs made after it had returned.

Between commands the kernel does not say who changed a file, so it may have been a person. Only deletions are
taken back, since bringing a file back to a free path destroys nothing.
"""

import os
from collections.abc import Collection

from executor.model.changes import ChangeKind, EntryKind
from executor.workspace.journal.plan import is_git_bookkeeping
from executor.workspace.journal.store import Found, Store
from executor.workspace.journal.version import Delta, describe
from executor.workspace.tree import ancestors


def deleted_by_jobs(store: Store, targets: Collection[Found]) -> dict[Found, list[Delta]]:
    """The deletions made while the jobs of `targets` ran, of paths that no entry which stays has touched since."""
    ids = {entry.id for _, entry in targets}
    first = min(position for position, _ in targets)
    later = [(position, entry) for position, entry in store.entries(first) if not entry.undone]
    found: dict[Found, list[Delta]] = {}
    if all(ids.isdisjoint(entry.jobs_of) for _, entry in later):
        return found
    touched: set[bytes] = set()
    for position, entry in later:
        if entry.id in ids or entry.kind == EntryKind.UNDO:
            continue
        deltas = store.deltas(position)
        ours = [] if ids.isdisjoint(entry.jobs_of) else _deletions(store, deltas)
        if ours := [delta for delta in ours if delta.path not in touched]:
            found[position, entry] = ours
        touched |= {delta.path for delta in deltas} - {delta.path for delta in ours}
    return found


def _deletions(store: Store, deltas: list[Delta]) -> list[Delta]:
    in_git = (delta for delta in deltas if b"/.git/" in b"/%b/" % delta.path or delta.path.startswith(b"../"))
    # Half of a checkout, or a stale lock or ref, would leave the repository worse off.
    if not is_git_bookkeeping(store, in_git):
        return []
    changes = list(describe(deltas))
    # A folder that was renamed shows as a deleted one, with renamed files.
    moved_from = {
        folder
        for change, _ in changes
        if change.old_path
        for folder in ancestors(os.fsencode(change.old_path))
    }
    deleted = [delta for change, delta in changes if change.kind is ChangeKind.DELETED and change.undoable]
    needed = {folder for delta in deleted if delta.path not in moved_from for folder in ancestors(delta.path)}
    return [delta for delta in deleted if delta.path not in moved_from or delta.path in needed]
