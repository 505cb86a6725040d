"""A sandbox's private folder on the host: its /tmp and home, and the small files that are mounted into it."""

import os
import secrets
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress

from executor.model.errors import WorkspaceError
from executor.util.files import write_atomically
from executor.util.locks import LockFile
from executor.util.paths import SYSTEM_PATH, make_state_folder, state_home

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


def remove_tree(path: str) -> None:
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        # Commands leave folders without permissions, or nested deeper than Python recurses.
        for command in (["chmod", "-R", "u+rwX", path], ["rm", "-rf", path]):
            subprocess.run(command, env={"PATH": SYSTEM_PATH}, capture_output=True, check=False)


def _parent(runtime: str) -> str:
    return os.path.join(os.path.realpath(state_home()), "sandboxes", runtime)


def _abandoned(runtime: str) -> Iterator[str]:
    """A folder is locked for as long as its owner lives. Each is locked again while the caller has it."""
    with suppress(OSError):
        for name in os.listdir(_parent(runtime)):
            if not name.startswith("executor-"):
                continue
            folder = os.path.join(_parent(runtime), name)
            with suppress(OSError), LockFile(folder, _FOLDER) as lock:
                if lock.try_acquire():
                    yield folder


def remove_abandoned(runtime: str, clean_up: Callable[[str], None]) -> None:
    for folder in _abandoned(runtime):
        with suppress(OSError):
            clean_up(os.path.basename(folder))
            remove_tree(folder)


def empty_abandoned() -> None:
    """They may hold copies of a workspace's files. Each keeps its name, by which its runtime cleans up later."""
    with suppress(OSError):
        for runtime in os.listdir(_parent("")):
            for folder in _abandoned(runtime):
                for entry in list(os.scandir(folder)):
                    remove_tree(entry.path)


class Scratch:
    def __init__(self, runtime: str, uid: int, gid: int) -> None:
        self.name = f"executor-{secrets.token_hex(6)}"
        self.path = os.path.join(_parent(runtime), self.name)
        self.owner = (uid, gid)
        # Named only once it is locked, so that it is never taken for abandoned.
        unnamed = os.path.join(_parent(runtime), f"new-{self.name}")
        try:
            make_state_folder(os.path.join(state_home(), "sandboxes", runtime))
            os.mkdir(unnamed, 0o700)
            self._lock = LockFile(unnamed, _FOLDER)
            self._lock.acquire()
            os.rename(unnamed, self.path)
        except OSError as error:
            raise WorkspaceError(
                f"cannot write to the state folder {state_home()}: {error.strerror}. Move away what is in "
                "the way, restore its permissions, or choose another with EXECUTOR_HOME."
            ) from error

    def give_to_owner(self, path: str) -> None:
        if os.geteuid() == 0:
            os.chown(path, *self.owner, follow_symlinks=False)

    def folder(self, name: str, mode: int = 0o755) -> str:
        path = os.path.join(self.path, name)
        if not os.path.isdir(path):
            os.makedirs(path)
            os.chmod(path, mode)
            self.give_to_owner(path)
        return path

    def make_parents(self, name: str) -> None:
        """Each is the owner's. No sandbox may have been able to write there."""
        for at in (at for at, character in enumerate(name) if character == "/"):
            self.folder(name[:at])

    def file(self, name: str, content: bytes) -> str:
        """Written in place, so that a sandbox that has it mounted sees the new content."""
        path = os.path.join(self.path, name)
        with open(path, "wb") as file:
            file.write(content)
            os.fchmod(file.fileno(), 0o644)
        return path

    def make_mount_point(self, top: str, relative: str, is_file: bool = False) -> None:
        """Make real folders down to a mount point, whatever an earlier sandbox left in the way."""
        if is_file:
            if folder := os.path.dirname(relative):
                self.make_mount_point(top, folder)
            if os.path.isdir(path := os.path.join(top, relative)) and not os.path.islink(path):
                remove_tree(path)
            write_atomically(path, b"")
            return
        for name in relative.split("/"):
            top = os.path.join(top, name)
            with suppress(FileNotFoundError):
                if stat.S_ISDIR(os.lstat(top).st_mode):
                    os.chmod(top, 0o755)
                    continue
                os.unlink(top)
            os.mkdir(top)
            self.give_to_owner(top)

    def remove(self) -> None:
        if not self._lock.inherited:
            remove_tree(self.path)
        self._lock.close()
