"""Making an action of an agent's edit on the host. Until its call reports back, it is logged as an outside change."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from executor.model.changes import EntryKind, LogEntry
from executor.workspace.edits import LARGEST_COMPARED, FileEdit
from executor.workspace.journal.attribution import overwritten
from executor.workspace.journal.log import new_entry_id
from executor.workspace.journal.store import JournalStore
from executor.workspace.journal.version import Delta, is_folder
from executor.workspace.tree import ancestors


def adopt(
    store: JournalStore,
    action: LogEntry,
    edits: dict[bytes, FileEdit],
    after: int,
    put_back: Collection[bytes],
) -> list[Delta]:
    """Inside a transaction. Each change keeps its place in the log, since a command may have built on it.

    Gives the action's changes. `after` is where the log ended when the call began. `put_back` are the
    paths that the quarantine has restored.
    """
    outside = {
        position: entry
        for position, entry in store.entries(after)
        if entry.kind == EntryKind.OUTSIDE and not (entry.undone or entry.expired)
    }
    own: dict[int, list[Delta]] = defaultdict(list)
    shared = set()
    for path, edit in edits.items():
        changes = [(position, delta) for position in outside if (delta := store.delta(position, path))]
        explained = [each for each in changes if path in put_back or _explains(store, edit, each[1])]
        if explained:
            own[explained[0][0]].append(explained[0][1])
        elif changes:
            position, delta = changes[0]
            own[position].append(overwritten(delta))
            shared.add(path)
    for position in sorted(own):
        deltas = store.deltas(position)
        taken = [*own[position], *_new_folders(deltas, edits)]
        is_first = position == min(own)
        later = replace(action, id=new_entry_id(), kind=EntryKind.BACKGROUND, started_by=action.id)
        store.save_entry(action if is_first else later, taken, position)
        gone = {delta.path for delta in taken} - shared
        if rest := [delta for delta in deltas if delta.path not in gone]:
            store.save_entry(outside[position], rest)
    return [delta for deltas in own.values() for delta in deltas]


def _explains(store: JournalStore, edit: FileEdit, delta: Delta) -> bool:
    versions = delta.before, delta.after
    if any(version and not version.entry.is_file for version in versions):
        return False
    if any(version and (version.gap or version.entry.size > LARGEST_COMPARED) for version in versions):
        return True
    before, after = (version and store.read(version, LARGEST_COMPARED) for version in versions)
    return edit.explains(before, after)


def _new_folders(deltas: list[Delta], paths: Iterable[bytes]) -> list[Delta]:
    above = {folder for path in paths for folder in ancestors(path)}
    return [delta for delta in deltas if delta.path in above and not delta.before and is_folder(delta.after)]
