"""The sandbox's end of a mirror. It runs in the guest, and does as the host says."""

from __future__ import annotations

import os
import select
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import closing, suppress

from executor.guest import processes
from executor.guest.protocol import RUN_FOLDER, join, split
from executor.model.errors import WorkspaceError
from executor.workspace.mirror.end import ChangedMeanwhile, MirrorEnd
from executor.workspace.mirror.git_files import GitFolders, GitLocks, Role, name_in
from executor.workspace.mirror.records import GONE, Record, batches, decode, flag
from executor.workspace.mirror.sending import is_below
from executor.workspace.mirror.sqlite_files import Outcome, read_image, write_image
from executor.workspace.tree import Entry, Tree
from executor.workspace.tree.entry import pack, unpack
from executor.workspace.tree.folders import GONE as MISSING
from executor.workspace.tree.open_files import mapped_files

# While the guest waits for a job's transaction, it serves nobody. The next exchange tries again.
_SECONDS_FOR_A_DATABASE = 0.5


def _make_root(path: bytes) -> None:
    """Unless it is a mount point, a command can delete the folder or put something else there."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            return
        os.unlink(path)
    os.makedirs(path)


def _empty(path: bytes) -> None:
    for folder, names, _ in os.walk(path):
        for name in names:
            if not os.path.islink(inside := os.path.join(folder, name)):
                os.chmod(inside, stat.S_IRWXU)
    shutil.rmtree(path)


def _is_open(location: bytes) -> bool:
    """Whether a job or the Python session has the file open."""
    for pid in processes.pids() - {os.getpid()}:
        with suppress(OSError):
            for number in os.listdir(b"/proc/%d/fd" % pid):
                with suppress(OSError):
                    if os.readlink(b"/proc/%d/fd/%b" % (pid, number)) == location:
                        return True
    return False


class SandboxEnd(MirrorEnd):
    def __init__(
        self, number: int, tree: Tree, skipped: Collection[bytes], owner: tuple[int, int], notes_folder: str
    ) -> None:
        super().__init__(number, tree, skipped, owner, notes_folder)
        self._declined: list[bytes] = []
        self._is_taking = False

    def may_have_changed(self) -> bool:
        tree = self.tree
        events = tree.fileno()
        if events is None or tree.polled or self._cursor.pending or self.resend:
            return True
        poller = select.poll()
        poller.register(events, select.POLLIN)
        return bool(poller.poll(0))

    def _stamp(self, path: bytes) -> bytes | None:
        stamp, loosened = super()._stamp(path), self._permissions.loosened.get(path)
        return pack(unpack(stamp)._replace(mode=loosened[1])) if stamp and loosened else stamp

    def _refresh(self, suspects: Collection[bytes] = ()) -> None:
        tree = self.tree
        for root in tree.roots.values():
            _make_root(root)
        tree.refresh(suspects)
        while opened := [path for path in tree.unreadable if self._permissions.loosen(path, stat.S_IRWXU)]:
            tree.refresh(opened)

    def changes(self, reread: bool) -> Iterator[Record]:
        """With `reread`, also in files that a process has mapped, which change with no event."""
        mapped = mapped_files(self.tree, processes.pids()) if reread else set()
        try:
            self._refresh(mapped)
            self._in_doubt |= mapped
            yield from self.outgoing()
            self._in_doubt |= mapped
        finally:
            self.settle()

    def apply(self, record: Record) -> None:
        if not self._is_taking:
            # The tree says where the repositories are.
            self._refresh()
            self._git, self._is_taking = GitFolders(self.tree), True
        super().apply(record)

    def settle(self) -> None:
        self._is_taking = False
        super().settle()

    def take_declined(self) -> list[bytes]:
        """The paths that have changed here too. The host settles that when it gets them."""
        declined, self._declined = self._declined, []
        return [b"%c%b" % (self.number, path) for path in declined]

    def _may_replace(self, path: bytes, found: Entry | None) -> bool:
        return path not in self.resend and super()._may_replace(path, found)

    def _commit(self, git_folder: bytes, held: dict[bytes, list[Record]], is_last: bool) -> None:
        """All or nothing. A lock that outlasts the wait is passed over: a killed git leaves one for good."""
        with closing(GitLocks(self.tree, git_folder)) as locks:
            locks.take([b"index", b"HEAD", *(name_in(git_folder, path) for path in held)])
            self._refresh()
            unsent = any(
                role is Role.STATE or not is_there for _, role, is_there in self._unsent_in(git_folder)
            )
            is_owed = any(self._git.around(path) == git_folder for path in (*self.resend, *self._wanted))
            if unsent or is_owed or git_folder in self._lacking:
                self._declined += held
            else:
                self._take_in_order(held, locks)

    def _read_image(self, path: bytes, image: int) -> Outcome:
        return read_image(self._location(path), image, _SECONDS_FOR_A_DATABASE)

    def _write_image(self, path: bytes, image_path: bytes, expected: bytes) -> Outcome:
        location = self._location(path)
        return write_image(
            location, self._location(image_path), expected, _is_open(location), _SECONDS_FOR_A_DATABASE
        )

    def _remove_folder(self, path: bytes) -> None:
        """With whatever never leaves the sandbox, such as a socket, unless a job has written in it."""
        try:
            super()._remove_folder(path)
        except OSError:
            self._refresh()
            for inside in self._cursor.pending:
                if (
                    is_below(inside, {path})
                    and (stamp := self._stamp(inside))
                    and not self._stays_here(inside)
                ):
                    entry = unpack(stamp)
                    if not (entry.is_folder or self._is_as_agreed(inside, entry)):
                        raise ChangedMeanwhile from None
            self._writer.folders.chmod(path, stat.S_IRWXU)
            _empty(self._location(path))

    def _stays_here(self, path: bytes) -> bool:
        return bool(self._database_of(path)) or self._git.role(path) is Role.LOCAL

    def _could_not_apply(self, record: Record, error: OSError) -> None:
        # The second: a job has just put something else in the place of a folder above it.
        if not (isinstance(error, ChangedMeanwhile) or error.errno in MISSING):
            raise OSError(error.errno, error.strerror, os.fsdecode(record.path))
        if record.kind == GONE and error.errno in MISSING:
            self._forget(record.path)
        else:
            self._declined.append(record.path)


_copies: list[SandboxEnd] = []
# Those whose changes the host fetches after every action.
_followed: list[SandboxEnd] = []
_leaving: Iterator[tuple[list[bytes], bool]] = iter(())


def _open(watch: bytes, roots: bytes, skipped: bytes) -> None:
    for root in split(roots):
        _make_root(root)
    first, *others = map(os.fsdecode, split(roots))
    tree = Tree(first, others, watch=bool(watch))
    _copies.append(
        SandboxEnd(len(_copies), tree, set(split(skipped)), (os.geteuid(), os.getgid()), RUN_FOLDER)
    )
    if watch:
        _followed.append(_copies[-1])


def _put(more: bytes, batch: list[bytes]) -> list[bytes]:
    """After the last batch, gives the files whose content must follow, and the paths that were declined."""
    for record in map(decode, batch):
        _copies[record.folder].apply(record)
    wanted, declined = [], []
    for copy in () if more else _copies:
        try:
            copy.finish()
        finally:
            copy.settle()
        wanted += copy.take_wanted()
        declined += copy.take_declined()
    return [join(*wanted), join(*declined)]


def _answer(name: bytes, arguments: list[bytes]) -> list[bytes]:
    global _leaving
    if name == b"open":
        for folder in arguments:
            _open(*split(folder))
        return []
    if name == b"put":
        return _put(arguments[0], arguments[1:])
    if name == b"changes":
        numbers, reread, *wanted = arguments
        for item in wanted:
            _copies[item[0]].resend.add(item[1:])
        _leaving = batches(record for number in numbers for record in _copies[number].changes(bool(reread)))
    batch, more = next(_leaving)
    return [flag(b"more", more), *batch]


def is_unchanged() -> bool:
    """Spares the host a round trip after most commands."""
    return not any(copy.may_have_changed() for copy in _followed)


def handle(fields: list[bytes]) -> list[bytes]:
    """The first field of the reply says what went wrong, if anything did."""
    try:
        return [b"", *_answer(fields[0], fields[1:])]
    except (OSError, WorkspaceError) as error:
        return [os.fsencode(str(error))]
