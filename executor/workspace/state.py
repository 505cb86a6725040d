"""The private folder that holds what is remembered about one workspace."""

import hashlib
import json
import os
from contextlib import suppress
from typing import NamedTuple

from executor.model.errors import WorkspaceError
from executor.util.files import write_atomically
from executor.util.locks import LockFile
from executor.util.paths import make_state_folder, state_home
from executor.util.system import real_path

_NOTE = "workspace-v1.json"


class Location(NamedTuple):
    """Where a folder is. The disk tells a workspace that was deleted from one whose disk is not mounted."""

    path: str
    mount_point: str
    disk: int

    @classmethod
    def of(cls, path: str) -> "Location":
        mount_point = path
        while not os.path.ismount(mount_point) and mount_point != "/":
            mount_point = os.path.dirname(mount_point)
        return cls(path, mount_point, os.statvfs(path).f_fsid)


def all_workspace_states() -> str:
    return os.path.join(state_home(), "workspaces")


def state_name(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


def workspace_state(workspace: str, *, create: bool = True) -> str:
    path = real_path(workspace)
    folder = os.path.join(all_workspace_states(), state_name(path))
    if create:
        try:
            make_state_folder(folder)
        except OSError as error:
            raise WorkspaceError(
                f"cannot create the state folder {folder}: {error.strerror}. Move away what is in its place, "
                "restore its permissions, or choose another with EXECUTOR_HOME."
            ) from error
        # Only pruning reads the note, and it has other ways to find the path.
        with suppress(OSError):
            if (location := Location.of(path)) != noted_location(folder):
                write_atomically(os.path.join(folder, _NOTE), json.dumps(location._asdict()).encode())
    return folder


def noted_location(folder: str) -> Location | None:
    """Of the workspace whose state is in `folder`."""
    try:
        with open(os.path.join(folder, _NOTE), "rb") as file:
            note = json.load(file)
        return Location(str(note["path"]), str(note["mount_point"]), int(note["disk"]))
    except (OSError, ValueError, TypeError, KeyError):
        return None


def hold_state(folder: str) -> LockFile:
    """Until this is closed, no pruning removes the folder."""
    lock = LockFile(folder, os.O_RDONLY)
    lock.acquire(shared=True)
    return lock
