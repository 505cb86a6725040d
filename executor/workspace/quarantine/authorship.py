"""Which changes to watched files are surely a person's.

The sandbox can fake the path of a call that changes a file, but not the time of the call. So a change is a
person's if the sandbox made no such call in a span that holds all of it, and had no descriptor from before.
"""

import os
import stat
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from executor.model.changes import Change
from executor.util.system import may_have_writer
from executor.workspace.quarantine.inodes import Mappings, birth_ns, mappings_in
from executor.workspace.tree import ROOT, Tree, ancestors, parent_of
from executor.workspace.tree.folders import Folders

# (path, since_ns, until_ns). False only if the sandbox surely changed no file in that span of the wall clock.
CouldHaveWritten = Callable[[bytes, int, int], bool]

_SECOND = 10**9
# A file's times come from a clock that lags by up to a tick, which is 10 ms at the longest.
_TICK_NS = _SECOND // 50


def at_any_time(path: bytes, since_ns: int, until_ns: int) -> bool:
    return True


def at_no_time(path: bytes, since_ns: int, until_ns: int) -> bool:
    return False


class TimeSpan(NamedTuple):
    """The time in which a path came to be as it is."""

    path: bytes
    since_ns: int
    until_ns: int
    # No descriptor that could have made the change is older than this. 0 if that is not known.
    opened_ns: int


class SandboxWrites(NamedTuple):
    """What is known of when the sandbox wrote."""

    could_have_written: CouldHaveWritten = at_any_time
    # It works on a copy, and so has no descriptor of a file here.
    on_copy: bool = False

    @property
    def can_rule_out(self) -> bool:
        return self.could_have_written is not at_any_time

    def and_changes(self, changes: Iterable[Change]) -> "SandboxWrites":
        """With those that an undo made, which are no more a person's than a command's are."""
        return self.and_paths(
            {os.fsencode(path) for change in changes for path in (change.path, change.old_path) if path}
        )

    def and_paths(self, paths: set[bytes]) -> "SandboxWrites":
        def could_have_written(path: bytes, since_ns: int, until_ns: int) -> bool:
            undone = not paths.isdisjoint((path, *ancestors(path)))
            return undone or self.could_have_written(path, since_ns, until_ns)

        return self._replace(could_have_written=could_have_written)

    def rule_out(self, span: TimeSpan | None) -> bool:
        if span is None or not (self.on_copy or span.opened_ns):
            return False
        since_ns = span.since_ns if self.on_copy else min(span.since_ns, span.opened_ns)
        return not self.could_have_written(span.path, since_ns, span.until_ns)


class Inode(NamedTuple):
    """A file as a look found it."""

    number: int
    # Whoever can still write to it opened it after this time. 0 if that is not known.
    opened_ns: int
    # A mapping may have outlived its descriptor unseen, so later looks prove nothing.
    maybe_mapped: bool = False


class Look(NamedTuple):
    time_ns: int
    # None where no regular file was.
    inodes: dict[bytes, Inode | None]


def _latest(time_ns: int) -> int:
    """The latest moment at which a file can have been given this time."""
    return time_ns + (_TICK_NS if time_ns % _SECOND else 2 * _SECOND)


class ChangeTimer:
    """Dates each change against the look before it."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._mappings: dict[int, Mappings] = {}
        self.last = Look(0, {})
        # What the index has reported since the last look.
        self.touched: set[bytes] = set()
        # Those of them that came before the look in progress. The rest count for the next one too.
        self._taken_in: set[bytes] = set()
        # No process of this sandbox could write before this time.
        self.armed_ns = 0

    def restart(self) -> None:
        self.last, self.touched, self.armed_ns = Look(0, {}), set(), time.time_ns()

    def look(self, time_ns: int, paths: Iterable[bytes]) -> Look:
        """Call after `time_ns` and before the files are read, so that a later write needs a later call."""
        self._taken_in = set(self.touched)
        if unreadable := self._tree.unreadable:
            # A file in there changes with no event.
            paths = [path for path in paths if unreadable.isdisjoint(ancestors(path))]
        with self._tree.folders() as folders:
            return Look(time_ns, {path: self._inode(folders, path, time_ns) for path in sorted(paths)})

    def advance(self, look: Look) -> None:
        """Call once every change that the look found has been dated."""
        for path in self.touched.intersection(look.inodes):
            entry, inode = self._tree.get(path), look.inodes[path]
            if entry and inode and self._mappings_at(path, entry.device) is Mappings.UNSEEN:
                look.inodes[path] = Inode(inode.number, self._opened_ns(path, inode.number), True)
        self.last, self.touched = look, self.touched - self._taken_in

    def vouch_for(self, path: bytes) -> None:
        """It was a person who touched the file, so the sandbox has not mapped it."""
        if inode := self.last.inodes.get(path):
            self.last.inodes[path] = inode._replace(maybe_mapped=False)

    def _inode(self, folders: Folders, path: bytes, time_ns: int) -> Inode | None:
        entry = self._tree.get(path)
        if not (entry and entry.is_file):
            return None
        try:
            reader = folders.reading(path)
        except OSError:
            return Inode(entry.inode, self._opened_ns(path, entry.inode))
        with reader as descriptor:
            number, before = reader.status.st_ino, self.last.inodes.get(path)
            if before and before.number == number and before.maybe_mapped:
                return before
            return Inode(number, self._opened_ns(path, number) if may_have_writer(descriptor) else time_ns)

    def _mappings_at(self, path: bytes, device: int) -> Mappings:
        if device not in self._mappings:
            with suppress(OSError), self._tree.folders() as folders:
                self._mappings[device] = mappings_in(folders.open(parent_of(path)))
        return self._mappings.get(device, Mappings.UNSEEN)

    def _opened_ns(self, path: bytes, number: int) -> int:
        """By what the last look knew."""
        if path not in self.last.inodes:
            # It may have lain here unwatched and open, until a `mkdir` made its folder a repository.
            born_ns = self._birth_ns(path)
            is_new = born_ns > self.armed_ns and _latest(born_ns) > self.last.time_ns
            return min(born_ns, self.last.time_ns) if is_new else 0
        before = self.last.inodes[path]
        # It takes a call to give the name to another inode.
        return before.opened_ns if before and before.number == number else self.last.time_ns

    def _birth_ns(self, path: bytes) -> int:
        with suppress(OSError), self._tree.folders() as folders:
            return birth_ns(folders.open(parent_of(path)), os.path.basename(path))
        return 0

    def _status(self, path: bytes) -> os.stat_result | None:
        with suppress(OSError), self._tree.folders() as folders:
            return folders.lstat(path)
        return None

    def _settled_ns(self, path: bytes, status: os.stat_result | None, moved: Collection[bytes]) -> int:
        """A time by which the path was as it is. `moved` has each folder that may have been renamed."""
        above = [folder for folder in ancestors(path) if folder in self._tree]
        if not above or (status and self._mappings_at(path, status.st_dev) is not Mappings.TIMED):
            return time.time_ns()
        # A deletion leaves its time on the folder.
        dated = [status or self._status(above[0]), *(self._status(f) for f in above if f in moved)]
        now_ns = time.time_ns()
        return min(now_ns, max(_latest(each.st_ctime_ns) if each else now_ns for each in dated))

    def span(self, path: bytes) -> TimeSpan | None:
        """For a path that changed since the last look. Call after reading it, and then refreshing the index."""
        since_ns, status = self.last.time_ns, self._status(path)
        if not since_ns or path not in self.touched or (status and _latest(status.st_ctime_ns) <= since_ns):
            return None
        until_ns = self._settled_ns(path, status, self.touched)
        if until_ns <= since_ns:
            return None
        if status is None:
            return TimeSpan(path, since_ns, until_ns, since_ns)
        return TimeSpan(path, since_ns, until_ns, self._opened_ns(path, status.st_ino))

    def is_not_the_sandboxs(self, path: bytes, writes: SandboxWrites) -> bool:
        """For a file that no look has seen: whether it is older than the sandbox's work, or a person made it."""
        status = self._status(path)
        if status is None:
            return False
        folders = [folder for folder in ancestors(path) if folder not in self._tree.roots]
        since_ns, until_ns = max(self._birth_ns(path), self.armed_ns), self._settled_ns(path, status, folders)
        return until_ns < self.armed_ns or writes.rule_out(TimeSpan(path, since_ns, until_ns, since_ns))

    def changed_after(self, path: bytes, time_ns: int, is_new: bool) -> bool:
        """Whether the path's own times say that it was written, made or deleted after `time_ns`."""
        status = self._status(path)
        if status and not stat.S_ISDIR(status.st_mode):
            # The ctime alone also moves when a plant is only renamed, or given another mode.
            written = time_ns < status.st_mtime_ns <= status.st_ctime_ns
            return written and not (is_new and 0 < self._birth_ns(path) <= time_ns)
        folder = next((above for above in ancestors(path) if above in self._tree), ROOT)
        status = self._status(folder)
        if status is None or not time_ns < status.st_mtime_ns <= status.st_ctime_ns:
            return False
        # Otherwise the folder's time may be that of a name that was added to it.
        added = (self._birth_ns(child) for child in self._tree.children(folder))
        return all(born_ns <= time_ns for born_ns in added)
