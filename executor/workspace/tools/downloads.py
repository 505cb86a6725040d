"""What the sandboxes of one workspace have downloaded, kept in its state folder.

    kept/CACHE      lies over the user's cache, and gains each sandbox's downloads when that closes
    linked/CACHE    takes the place of both where there is no overlay
    own/CACHE       is for a cache that the user does not have
    open/SANDBOX    has the upper layers of one open sandbox, which holds a lock on it

Sandboxes write all of these, some while the host works there. So the host goes by descriptors and follows no link,
and no mount's source lies in a folder that a sandbox can write.
"""

import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from executor.guest import files
from executor.util import system
from executor.util.files import write_atomically
from executor.util.locks import LockFile, locked
from executor.util.paths import make_state_folder
from executor.workspace.scratch import Scratch, remove_tree
from executor.workspace.tools.places import entries

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_DEEPEST = 100
# With more files than this, the size is measured once an hour and not at each close.
_MANY_FILES = 5000
_MEASURED_EVERY_SECONDS = 3600


@contextmanager
def opened(name: str, parent: int | None = None) -> Iterator[int]:
    """A real folder, made writable for the time: Go leaves its modules read-only."""
    folder = os.open(name, _FOLDER, dir_fd=parent)
    mode = stat.S_IMODE(os.fstat(folder).st_mode)
    try:
        if mode & 0o700 != 0o700:
            os.fchmod(folder, mode | 0o700)
        yield folder
    finally:
        with suppress(OSError):
            if mode & 0o700 != 0o700:
                os.fchmod(folder, mode)
        os.close(folder)


def _merge(source: int, target: int, trash: str | None, depth: int = 0) -> None:
    """Move an upper layer's files down. Its deletions last only for what `target` has, and only with `trash`."""
    for entry in list(os.scandir(source)):
        name = entry.name
        with suppress(OSError):
            if entry.is_file(follow_symlinks=False) or entry.is_symlink():
                os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
            elif not entry.is_dir(follow_symlinks=False):
                _discard(name, target, trash)
            elif depth < _DEEPEST:
                mode = stat.S_IMODE(entry.stat(follow_symlinks=False).st_mode)
                with opened(name, source) as inner:
                    if system.attribute(inner, "user.overlay.opaque") == b"y":
                        _discard(name, target, trash)
                    with suppress(FileExistsError):
                        os.mkdir(name, mode | 0o500, dir_fd=target)
                        if os.geteuid() == 0:
                            owner = os.fstat(inner)
                            os.chown(name, owner.st_uid, owner.st_gid, dir_fd=target, follow_symlinks=False)
                    with opened(name, target) as below:
                        _merge(inner, below, trash, depth + 1)


def _discard(name: str, folder: int, trash: str | None) -> None:
    if trash:
        with suppress(OSError):
            system.chmod_unless_link(os.fsencode(name), 0o700, folder)
        with suppress(OSError):
            os.rename(name, os.path.join(trash, f"gone-{os.urandom(8).hex()}"), src_dir_fd=folder)


def _usage(folder: str) -> tuple[int, int]:
    """Bytes on disk, and files."""
    size, count, pending = 0, 0, [folder]
    while pending:
        for entry in entries(pending.pop()):
            with suppress(OSError):
                size, count = size + entry.stat(follow_symlinks=False).st_blocks * 512, count + 1
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return size, count


class Downloads:
    """Past `limit` bytes, the largest caches are dropped when the last sandbox closes."""

    def __init__(self, state_folder: str, scratch: Scratch, limit: int) -> None:
        self._top = os.path.join(os.path.realpath(state_folder), "caches-v1")
        self._open = os.path.join(self._top, "open")
        self._session = os.path.join(self._open, scratch.name)
        self._scratch = scratch
        self._limit = limit
        is_first = not os.path.isdir(self._open)
        make_state_folder(self._open)
        with self.locked():
            # No sandbox has been open on the workspace since then. None if one is, or was killed.
            last_closed = 0 if is_first else os.stat(self._open).st_mtime_ns
            self.quiet_since_ns = None if entries(self._open) else last_closed
            self._collect()
            os.mkdir(self._session, 0o700)
            self._lock = LockFile(self._session, _FOLDER)
            self._lock.acquire()

    @contextmanager
    def locked(self) -> Iterator[None]:
        with locked(os.path.join(self._top, "lock")):
            yield

    def _make(self, path: str) -> str:
        if not os.path.isdir(path):
            os.makedirs(path, 0o755, exist_ok=True)
            self._scratch.give_to_owner(path)
        return path

    def kept(self, name: str) -> str:
        return self._make(f"{self._top}/kept/{name}")

    def linked(self, name: str) -> str:
        return self._make(f"{self._top}/linked/{name}")

    def own(self, names: list[str]) -> str:
        """With a folder for each of `names`."""
        top = self._make(f"{self._top}/own")
        with suppress(OSError):
            os.chmod(top, 0o755)
        for name in names:
            with suppress(OSError):
                os.mkdir(f"{top}/{name}")
                self._scratch.give_to_owner(f"{top}/{name}")
        return top

    def layer(self, name: str) -> str:
        self._make(f"{self._session}/{name}/upper")
        self._make(f"{self._session}/{name}/work")
        return f"{self._session}/{name}"

    def adopt_own(self, name: str, target: str) -> None:
        """The user has gained this cache since a sandbox downloaded into one of its own."""
        if os.path.lexists(own := f"{self._top}/own/{name}") and self.is_alone():
            with self.locked(), suppress(OSError):
                with opened(own) as source, opened(target) as below:
                    _merge(source, below, None)
                remove_tree(own)

    def is_alone(self) -> bool:
        return [entry.path for entry in entries(self._open)] == [self._session]

    def _collect(self) -> bool:
        """Keep the downloads of each sandbox that has closed or was killed. Whether none is left open."""
        ended = []
        sessions = entries(self._open)
        for session in sessions:
            with suppress(OSError), LockFile(session.path, _FOLDER) as lock:
                if lock.try_acquire():
                    ended.append(session.path)
        is_quiet = len(ended) == len(sessions)
        for folder in ended:
            for layer in entries(folder):
                with suppress(OSError):
                    os.chmod(f"{layer.path}/upper", 0o755)
                    with opened(f"{layer.path}/upper") as upper, opened(self.kept(layer.name)) as kept:
                        # An open sandbox fails in a folder that is removed from under its overlay.
                        _merge(upper, kept, folder if is_quiet else None)
            for layer in entries(folder):
                with suppress(OSError):
                    os.rmdir(f"{layer.path}/work/work")
            remove_tree(folder)
        return is_quiet

    def _prune(self) -> None:
        note = os.path.join(self._top, "files")
        with suppress(OSError, ValueError, TypeError):
            is_recent = 0 <= time.time() - os.stat(note).st_mtime < _MEASURED_EVERY_SECONDS
            count, size = json.loads(files.read(note))
            if is_recent and count > _MANY_FILES and size <= self._limit:
                return
        caches = [e for kind in ("kept", "linked", "own") for e in entries(f"{self._top}/{kind}")]
        usages = sorted(
            (_usage(e.path) if e.is_dir(follow_symlinks=False) else (os.lstat(e).st_blocks * 512, 1), e.path)
            for e in caches
        )
        while sum(size for (size, _), _ in usages) > self._limit:
            path = usages.pop()[1]
            os.makedirs(trash := f"{self._open}/pruned", exist_ok=True)
            with opened(os.path.dirname(path)) as parent:
                _discard(os.path.basename(path), parent, trash)
            remove_tree(trash)
        count, size = (sum(usage[part] for usage, _ in usages) for part in (1, 0))
        if count > _MANY_FILES or os.path.exists(note):
            write_atomically(note, json.dumps([count, size]).encode())

    def close(self) -> None:
        """Call once the sandbox has stopped."""
        is_ours = not self._lock.inherited
        self._lock.close()
        if is_ours:
            with suppress(OSError), self.locked():
                if self._collect():
                    self._prune()
