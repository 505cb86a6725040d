"""One end of a mirrored folder: it tells the other what changed here, and applies what changed there.

Invariant: a path whose stamp is the agreed one, and is not in doubt, is the same at both ends.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress

from executor.workspace.mirror.records import (
    DIGEST_BYTES,
    FILE,
    FOLDER,
    GONE,
    LINK,
    PART,
    PIPE,
    SAME,
    Record,
    digest_of,
    parts,
)
from executor.workspace.tree import Entry, Folders, Tree, ancestors
from executor.workspace.tree.entry import identity, is_recent, stamp_of, unpack
from executor.workspace.tree.folders import GONE as MISSING
from executor.workspace.tree.folders import FileReader
from executor.workspace.tree.permissions import Permissions
from executor.workspace.tree.writer import TreeWriter, give_metadata, give_owner

# A file that is written for another user must not run as that user.
_FILE_BITS = 0o1777


def is_below(path: bytes, tops: Collection[bytes]) -> bool:
    """Whether `path` is one of `tops`, or inside one."""
    return bool(tops) and (path in tops or any(folder in tops for folder in ancestors(path)))


class MirrorEnd:
    def __init__(
        self, number: int, tree: Tree, skipped: Collection[bytes], owner: tuple[int, int], notes_folder: str
    ) -> None:
        """`skipped` are the places in this folder that another mirrored folder takes."""
        self.number = number
        self.tree = tree
        self.skipped = skipped
        self._owner = owner
        self._cursor = tree.cursor()
        self._cursor.pending.update(tree)
        self._permissions = Permissions(tree, notes_folder)
        self._agreed: dict[bytes, bytes] = {}
        # Paths that could have changed and kept their stamp.
        self._in_doubt: set[bytes] = set()
        # Paths that the other end has wrong, or lacks. They are sent whole.
        self.resend: set[bytes] = set()
        # Paths whose content this end needs from the other.
        self._wanted: list[bytes] = []
        self._writer = TreeWriter(tree)
        self._opened_folders: set[bytes] = set()
        # The file that is arriving in parts: its path, where it goes, and its draft.
        self._arriving: tuple[bytes, bytes, int] | None = None
        self._draft = ExitStack()
        self._failed = b""

    def close(self) -> None:
        self.tree.release(self._cursor)

    def _stamp(self, path: bytes) -> bytes | None:
        """None also for what cannot be copied, such as a socket."""
        stamp = self.tree.stamp(path)
        kind = stamp and stat.S_IFMT(unpack(stamp).mode)
        return stamp if kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO) else None

    def outgoing(self) -> Iterator[Record]:
        """What changed since the last call, by a freshly refreshed tree.

        Deletions come last, so that a move finds its source.
        """
        resend, self.resend = self.resend, set()
        changed, gone = [], []
        for path in sorted(self._cursor.take() | resend):
            if path in self.tree.roots or is_below(path, self.skipped):
                continue
            stamp = self._stamp(path)
            if stamp is None:
                if path in self._agreed or path in resend:
                    gone.append(path)
            elif stamp != self._agreed.get(path) or path in self._in_doubt or path in resend:
                changed.append(path)
        if not (changed or gone):
            return
        sources = {identity(unpack(self._agreed[path])): path for path in gone if path in self._agreed}
        replaced = {path for path in changed if not unpack(self._stamp(path) or b"").is_folder}
        late = []
        for path in reversed(gone):
            self._agreed.pop(path, None)
            self._in_doubt.discard(path)
            if is_below(path, replaced):
                yield Record(GONE, self.number, path)
            else:
                late.append(path)
        with self.tree.folders() as folders:
            for path in changed:
                try:
                    yield from self._describe(folders, path, None if path in resend else sources)
                except OSError as error:
                    # One that has just gone is reported again.
                    if error.errno not in MISSING:
                        raise
        yield from (Record(GONE, self.number, path) for path in late)

    def _describe(
        self, folders: Folders, path: bytes, sources: dict[tuple[int, int, int], bytes] | None
    ) -> Iterator[Record]:
        stamp = self._stamp(path) or b""
        entry = unpack(stamp)
        record = Record(FOLDER, self.number, path, stat.S_IMODE(entry.mode), entry.mtime_ns)
        if entry.is_file:
            with self._open(folders, path) as descriptor:
                yield from self._describe_file(descriptor, path, sources)
            return
        if entry.is_symlink:
            record = record._replace(kind=LINK, data=folders.readlink(path))
        self._agreed[path] = stamp
        yield record._replace(kind=PIPE) if stat.S_ISFIFO(entry.mode) else record

    def _open(self, folders: Folders, path: bytes) -> FileReader:
        try:
            return folders.reading(path)
        except PermissionError:
            if (reader := self._permissions.reading(path)) is None:
                raise
            return reader

    def _describe_file(
        self, descriptor: int, path: bytes, sources: dict[tuple[int, int, int], bytes] | None
    ) -> Iterator[Record]:
        stamp = stamp_of(os.fstat(descriptor))
        entry = unpack(stamp)
        if not entry.is_file:
            return
        before, self._agreed[path] = self._agreed.get(path), stamp
        self._in_doubt.discard(path)
        if entry.mode & stat.S_IRUSR and is_recent(entry.ctime_ns, time.time_ns()):
            self._in_doubt.add(path)
        last = Record(FILE, self.number, path, stat.S_IMODE(entry.mode), entry.mtime_ns, entry.size)
        if sources is not None:
            stayed = before and identity(unpack(before)) == identity(entry)
            if source := path if stayed else sources.pop(identity(entry), None):
                yield last._replace(kind=SAME, data=digest_of(descriptor) + source)
                return
        for offset, data in parts(descriptor, entry.size):
            if offset + len(data) == entry.size:
                last = last._replace(offset=offset, data=data)
            else:
                yield Record(PART, self.number, path, offset=offset, data=data)
        yield last

    def apply(self, record: Record) -> None:
        if self._arriving and (self._arriving[0] != record.path or record.kind not in (PART, FILE)):
            self._drop_draft()
        if record.path == self._failed:
            # The rest of a file whose beginning could not be kept.
            self._failed = record.path if record.kind == PART else b""
            return
        try:
            self._apply(record)
        except OSError as error:
            self._drop_draft()
            self._failed = record.path if record.kind == PART else b""
            self._could_not_apply(record, error)

    def take_wanted(self) -> list[bytes]:
        """Each is this end's number, then a path."""
        wanted, self._wanted = self._wanted, []
        return [b"%c%b" % (self.number, path) for path in wanted]

    def settle(self) -> None:
        """Call after the last record, also when the stream broke."""
        self._drop_draft()
        self._writer.close()
        self._opened_folders.clear()
        self._failed = b""
        if self._permissions.loosened:
            self._permissions.restore()

    def _drop_draft(self) -> None:
        self._arriving = None
        with suppress(InterruptedError), self._draft:
            raise InterruptedError

    def _could_not_apply(self, record: Record, error: OSError) -> None:
        raise NotImplementedError

    def _place_for(self, record: Record, found: Entry | None) -> bytes:
        """Where the record goes, given what is at its path now. Raises OSError to refuse it."""
        return record.path

    def _may_replace(self, path: bytes, found: Entry | None) -> bool:
        return True

    def _may_take_from(self, source: bytes) -> bool:
        return True

    def _remove_folder(self, path: bytes) -> None:
        folder, name = self._writer.folders.locate(path)
        os.rmdir(name, dir_fd=folder)

    def _found(self, path: bytes) -> Entry | None:
        """What is at `path`, with the folders above it made writable until `settle`."""
        closed = []
        for folder in ancestors(path):
            if folder in self._opened_folders:
                break
            closed.append(folder)
        for folder in reversed(closed):
            self._opened_folders.add(folder)
            with suppress(OSError):
                self._permissions.loosen(folder, stat.S_IRWXU)
        try:
            return unpack(stamp_of(self._writer.folders.lstat(path)))
        except FileNotFoundError:
            return None

    def _agree(self, path: bytes) -> None:
        self._agreed[path] = stamp_of(self._writer.folders.lstat(path))
        # Its mtime is the other end's, so any write here changes it.
        self._in_doubt.discard(path)
        # If it goes before the tree has seen it, the tree would never report it.
        self._cursor.pending.add(path)

    def _remove(self, path: bytes, found: Entry | None) -> None:
        if found and found.is_folder:
            self._remove_folder(path)
            self._permissions.loosened.pop(path, None)
            self._opened_folders.discard(path)
        elif found:
            folder, name = self._writer.folders.locate(path)
            os.unlink(name, dir_fd=folder)
        self._agreed.pop(path, None)

    def _apply(self, record: Record) -> None:
        kind = record.kind
        wanted = Entry(record.mode & _FILE_BITS, *self._owner, 1, 0, record.mtime_ns, 0, 0, 0)
        if self._arriving:
            self._write(record, wanted)
            return
        found = self._found(record.path)
        if kind == SAME:
            self._reuse(record, found, wanted)
            return
        path = self._place_for(record, found)
        found = found if path == record.path else None
        if kind == GONE or (found and found.is_folder != (kind == FOLDER)):
            self._remove(path, found)
            found = None
        if kind == FOLDER:
            self._make_folder(path, found, wanted._replace(mode=stat.S_IFDIR | stat.S_IMODE(record.mode)))
        elif kind in (PART, FILE):
            self._arriving = (record.path, path, self._draft.enter_context(self._writer.new_file(path)))
            self._write(record, wanted)
        elif kind == LINK:
            self._writer.symlink(path, record.data, wanted)
        elif kind == PIPE:
            self._writer.fifo(path, wanted)
        if kind in (LINK, PIPE) and path == record.path:
            self._agree(path)

    def _make_folder(self, path: bytes, found: Entry | None, wanted: Entry) -> None:
        folder, name = self._writer.folders.locate(path)
        if not found:
            os.mkdir(name, 0o700, dir_fd=folder)
            give_owner(name, folder, wanted)
        self._permissions.loosened.pop(path, None)
        self._opened_folders.discard(path)
        self._writer.folders.chmod(path, wanted.mode)
        self._agree(path)

    def _write(self, record: Record, wanted: Entry) -> None:
        assert self._arriving
        _, path, descriptor = self._arriving
        written = 0
        while written < len(record.data):
            written += os.pwrite(descriptor, record.data[written:], record.offset + written)
        if record.kind == PART:
            return
        if record.offset and not record.data:
            os.ftruncate(descriptor, record.offset)
        give_metadata(descriptor, wanted)
        # A long file gives a person time to save theirs.
        if record.offset and path == record.path and not self._may_replace(path, self._found(path)):
            self._drop_draft()
            self._wanted.append(path)
            return
        self._arriving = None
        self._draft.close()
        if path == record.path:
            self._agree(path)

    def _reuse(self, record: Record, found: Entry | None, wanted: Entry) -> None:
        """A file that moved, or whose metadata changed. Where this end lacks the content, it asks for it."""
        path, source = record.path, record.data[DIGEST_BYTES:]
        origin = None
        with suppress(OSError):
            origin = self._found(source) if self._may_take_from(source) else None
        # Where letter case is ignored, a file's new name finds the file itself.
        in_the_way = found and origin and found.inode != origin.inode
        if (
            not (origin and origin.is_file)
            or in_the_way
            or not self._holds(source, record.data[:DIGEST_BYTES])
        ):
            self._wanted.append(path)
            return
        if source != path:
            self._writer.move(source, path)
            self._agreed.pop(source, None)
        folder, name = self._writer.folders.locate(path)
        if stat.S_IMODE(origin.mode) & _FILE_BITS != wanted.mode:
            self._writer.folders.chmod(path, wanted.mode)
        if origin.mtime_ns != wanted.mtime_ns:
            os.utime(name, ns=(time.time_ns(), wanted.mtime_ns), dir_fd=folder, follow_symlinks=False)
        self._agree(path)

    def _holds(self, path: bytes, digest: bytes) -> bool:
        with self._open(self._writer.folders, path) as descriptor:
            return digest_of(descriptor) == digest
