"""Remembering that another folder took the workspace's place, as when it is removed and cloned anew."""

import os

from executor.util.system import generation
from executor.workspace.journal.store import JournalStore
from executor.workspace.tree import ROOT, Folders

# The folder's identity, and the position of the last entry that was made in another folder.
_SETTING = "folder"


def note_folder(store: JournalStore, folders: Folders) -> None:
    """Inside a transaction."""
    try:
        identity = _identity(folders.open(ROOT))
    except OSError:
        return
    known = store.setting(_SETTING, None)
    if known is None or known[0] != identity:
        store.set_setting(_SETTING, [identity, store.last_position() if known else 0])


def is_from_another_folder(store: JournalStore, position: int) -> bool:
    return bool(position <= store.setting(_SETTING, (None, 0))[1])


def _identity(folder: int) -> list[float]:
    return [os.fstat(folder).st_ino, generation(folder)]
