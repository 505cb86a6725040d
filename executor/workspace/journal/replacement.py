"""Remembering that another folder took the workspace's place, as when it is removed and cloned anew."""

import fcntl
import os
import struct
import sys
from contextlib import suppress

from executor.workspace.journal.store import JournalStore
from executor.workspace.tree import ROOT, Folders

# The folder's identity, and the position of the last entry that was made in another folder.
_SETTING = "folder"
_FS_IOC_GETVERSION = 0x80007601 | struct.calcsize("l") << 16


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
    """Inode numbers are reused, but then with a new generation number or time of birth."""
    status = os.fstat(folder)
    if sys.platform == "linux":
        with suppress(OSError):
            return [
                status.st_ino,
                struct.unpack_from("I", fcntl.ioctl(folder, _FS_IOC_GETVERSION, bytes(8)))[0],
            ]
    return [status.st_ino, getattr(status, "st_birthtime", 0)]
