"""The sandbox's end of a mirror. It runs in the guest, and does as the host says."""

from __future__ import annotations

import os
import select
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress

from executor.guest import processes
from executor.guest.protocol import RUN_FOLDER, split
from executor.model.errors import WorkspaceError
from executor.workspace.mirror.end import MirrorEnd
from executor.workspace.mirror.records import GONE, Record, batches, decode, flag
from executor.workspace.tree import Tree
from executor.workspace.tree.entry import pack, unpack
from executor.workspace.tree.folders import GONE as MISSING
from executor.workspace.tree.open_files import mapped_files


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


class SandboxEnd(MirrorEnd):
    def may_have_changed(self) -> bool:
        tree = self.tree
        events = tree.fileno()
        if events is None or tree.polled or self._cursor.pending:
            return True
        poller = select.poll()
        poller.register(events, select.POLLIN)
        return bool(poller.poll(0))

    def _stamp(self, path: bytes) -> bytes | None:
        stamp, loosened = super()._stamp(path), self._permissions.loosened.get(path)
        return pack(unpack(stamp)._replace(mode=loosened[1])) if stamp and loosened else stamp

    def changes(self, reread: bool) -> Iterator[Record]:
        """With `reread`, also in files that a process has mapped, which change with no event."""
        tree = self.tree
        for root in tree.roots.values():
            _make_root(root)
        mapped = mapped_files(tree, processes.pids()) if reread else set()
        try:
            tree.refresh(mapped)
            while opened := [
                path for path in tree.unreadable if self._permissions.loosen(path, stat.S_IRWXU)
            ]:
                tree.refresh(opened)
            self._in_doubt |= mapped
            yield from self.outgoing()
            self._in_doubt |= mapped
        finally:
            self.settle()

    def _remove_folder(self, path: bytes) -> None:
        """With whatever never left the sandbox, such as a socket."""
        try:
            super()._remove_folder(path)
        except OSError:
            self._writer.folders.chmod(path, stat.S_IRWXU)
            _empty(os.path.join(os.fsencode(self.tree.root), path))

    def _could_not_apply(self, record: Record, error: OSError) -> None:
        # A job has just removed the folder above it, which the host hears of next.
        if error.errno not in MISSING:
            raise OSError(error.errno, error.strerror, os.fsdecode(record.path))
        if record.kind == GONE:
            self._agreed.pop(record.path, None)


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
    """After the last batch, gives the files whose content must follow."""
    for record in map(decode, batch):
        _copies[record.folder].apply(record)
    wanted = []
    for copy in () if more else _copies:
        copy.settle()
        wanted += copy.take_wanted()
    return wanted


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
