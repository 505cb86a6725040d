"""Removing the state of workspaces that were deleted. It holds a copy of their files, secrets among them."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from executor.model.errors import WorkspaceError, explained
from executor.util.locks import LockFile
from executor.util.paths import is_within
from executor.workspace.scratch import empty_abandoned, remove_tree
from executor.workspace.state import Location, all_workspace_states, noted_location, workspace_state

# Folders in which mount points come and go with their disks.
_REMOVABLE = ("/media", "/mnt", "/net", "/run/media", "/run/user", "/Volumes")
_IN_USE = "a sandbox is still using it"


class Leftover(NamedTuple):
    """The state of a workspace that cannot be found."""

    folder: str
    workspace: str | None
    # Empty if it was removed.
    kept_because: str = ""


def remove_state(workspace: str) -> Leftover:
    """Of a workspace that a person says is gone."""
    folder = workspace_state(workspace, create=False)
    if not os.path.lexists(folder):
        raise WorkspaceError(f"{workspace} is not a folder, and no state is kept for a workspace there.")
    if not _remove(folder):
        raise WorkspaceError(f"the state of {workspace} was kept: {_IN_USE}. Close that, and run this again.")
    return Leftover(folder, os.path.realpath(workspace))


def remove_gone(past_workspaces: Callable[[], Iterable[str]]) -> Iterator[Leftover]:
    """A state folder with no note of its workspace is matched against `past_workspaces`, by its name."""

    @cache
    def by_folder() -> dict[str, str]:
        return {workspace_state(path, create=False): path for path in past_workspaces()}

    top = all_workspace_states()
    with explained("list the workspaces' state"):
        names = sorted(os.listdir(top)) if os.path.lexists(top) else []
    for folder in filter(os.path.isdir, (os.path.join(top, name) for name in names)):
        noted = noted_location(folder)
        workspace = noted.path if noted else by_folder().get(folder)
        if workspace is None:
            yield Leftover(folder, None, "nothing says which workspace it belongs to")
        elif not os.path.isdir(workspace):
            doubt = _doubt(workspace, noted)
            yield Leftover(folder, workspace, doubt or ("" if _remove(folder) else _IN_USE))


def _doubt(workspace: str, noted: Location | None) -> str:
    """Why a workspace that cannot be found may still exist."""
    above = workspace
    try:
        while not _is_folder(above):
            above = os.path.dirname(above)
        found = Location.of(above)
        if noted:
            is_same_disk = (found.mount_point, found.disk) == (noted.mount_point, noted.disk)
        else:
            # A disk that is not mounted leaves an empty folder behind, or none.
            is_removable = any(is_within(above, top) and found.mount_point <= top for top in _REMOVABLE)
            is_same_disk = bool(os.listdir(above)) and not is_removable
    except OSError as error:
        return f"{above} cannot be read: {error.strerror}"
    return "" if is_same_disk else "its disk may not be mounted"


def _is_folder(path: str) -> bool:
    """Unlike `os.path.isdir`, it raises where it cannot tell."""
    with suppress(FileNotFoundError, NotADirectoryError):
        os.stat(f"{path}/")
        return True
    return False


def _remove(folder: str) -> bool:
    with explained(f"remove {folder}"), LockFile(folder, os.O_RDONLY) as lock:
        if not lock.try_acquire():
            return False
        remove_tree(folder)
    if os.path.lexists(folder):
        raise WorkspaceError(f"cannot remove all of {folder}. Delete it as the user who owns its files.")
    empty_abandoned()
    return True
