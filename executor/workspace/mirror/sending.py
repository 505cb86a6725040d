"""The half of a mirror's end that tells the other what changed here.

Invariant: a path whose stamp is the agreed one, and is not in doubt, is the same at both ends.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import contextmanager

from executor.util.system import may_be_locked
from executor.workspace.mirror.git_files import GitFolders, Role, writing_order
from executor.workspace.mirror.records import (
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
from executor.workspace.mirror.sqlite_files import (
    LOG,
    MAGIC,
    SHARED_MEMORY,
    SIDE_ENDINGS,
    Outcome,
    content_digest,
    copy_file,
)
from executor.workspace.tree import Entry, Folders, Tree, ancestors
from executor.workspace.tree.entry import identity, is_recent, stamp_of, unpack
from executor.workspace.tree.folders import DATABASE_ENDINGS, FileReader
from executor.workspace.tree.folders import GONE as MISSING
from executor.workspace.tree.permissions import Permissions

_COPIED = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)
_SMALLEST_PAGE = 512
# How often a repository is read again in one exchange, while git keeps changing it.
_MAX_LOOKS = 12


def is_below(path: bytes, tops: Collection[bytes]) -> bool:
    """Whether `path` is one of `tops`, or inside one."""
    return bool(tops) and (path in tops or any(folder in tops for folder in ancestors(path)))


def is_database(descriptor: int, size: int) -> bool:
    return bool(size) and not size % _SMALLEST_PAGE and os.pread(descriptor, len(MAGIC), 0) == MAGIC


class SendingEnd:
    def __init__(self, number: int, tree: Tree, skipped: Collection[bytes], notes_folder: str) -> None:
        """`skipped` are the places in this folder that another mirrored folder takes."""
        self.number = number
        self.tree = tree
        self.skipped = skipped
        self._cursor = tree.cursor()
        self._cursor.pending.update(tree)
        self._permissions = Permissions(tree, notes_folder)
        self._git = GitFolders(tree)
        self._agreed: dict[bytes, bytes] = {}
        # For each SQLite database, the digest of the agreed content. Its stamp says little.
        self._databases: dict[bytes, bytes] = {}
        # The agreed content of the files that this end can merge.
        self._bases: dict[bytes, bytes] = {}
        # What those three held for each path, before it was last sent.
        self._before_sending: dict[bytes, tuple[bytes | None, ...]] = {}
        # Paths that could have changed and kept their stamp.
        self._in_doubt: set[bytes] = set()
        # Paths that the other end has wrong, or lacks. They are sent whole.
        self.resend: set[bytes] = set()

    def close(self) -> None:
        self.tree.release(self._cursor)

    @property
    def _tables(self) -> tuple[dict[bytes, bytes], ...]:
        return self._agreed, self._databases, self._bases

    def _forget(self, path: bytes) -> None:
        for table in self._tables:
            table.pop(path, None)
        self._in_doubt.discard(path)

    def _note_sent(self, path: bytes, stamp: bytes | None) -> None:
        before = self._agreed.get(path), self._databases.pop(path, None), self._bases.pop(path, None)
        self._before_sending.setdefault(path, before)
        self._in_doubt.discard(path)
        if stamp:
            self._agreed[path] = stamp
        else:
            self._agreed.pop(path, None)

    def take_back(self, path: bytes) -> None:
        """The other end did not get what was last sent for this path."""
        for number, value in enumerate(self._before_sending.pop(path, ())):
            self._tables[number].pop(path, None)
            if value is not None:
                self._tables[number][path] = value
        self.resend.add(path)

    def _stamp(self, path: bytes) -> bytes | None:
        """None also for what cannot be copied, such as a socket."""
        stamp = self.tree.stamp(path)
        return stamp if stamp and stat.S_IFMT(unpack(stamp).mode) in _COPIED else None

    def _location(self, path: bytes) -> bytes:
        return os.path.normpath(os.path.join(os.fsencode(self.tree.root), path))

    def _open(self, folders: Folders, path: bytes) -> FileReader:
        try:
            return folders.reading(path)
        except PermissionError:
            if (reader := self._permissions.reading(path)) is None:
                raise
            return reader

    def _database_of(self, path: bytes) -> bytes | None:
        """The database whose journal, log or shared memory `path` is. Those never travel."""
        if not path.endswith(SIDE_ENDINGS):
            return None
        main = path.rpartition(b"-")[0]
        if main in self._databases:
            return main
        try:
            with self.tree.folders() as folders, folders.reading(main) as descriptor:
                status = os.fstat(descriptor)
                if status.st_size:
                    return main if is_database(descriptor, status.st_size) else None
                # An empty database has a journal during its first transaction, which starts with no text.
                if main.endswith(DATABASE_ENDINGS):
                    return main
                with folders.reading(path) as side:
                    return None if os.pread(side, 8, 0).decode("latin-1").strip("\n").isprintable() else main
        except OSError:
            return None

    def _read_image(self, path: bytes, image: int) -> Outcome:
        raise NotImplementedError

    @contextmanager
    def _image(self, path: bytes, descriptor: int) -> Iterator[int | None]:
        """A database as one file that holds what was committed. None while that cannot be had."""
        import tempfile

        def stamp_at_rest() -> bytes | None:
            has_sides = any(os.path.lexists(self._location(path) + ending) for ending in SIDE_ENDINGS)
            return None if has_sides or may_be_locked(descriptor) else stamp_of(os.fstat(descriptor))

        with tempfile.TemporaryFile() as file:
            image, now = file.fileno(), time.time_ns()
            # Most databases are at rest, and need no lock that could get in a writer's way.
            if stamp := stamp_at_rest():
                copy_file(descriptor, image)
                if is_recent(unpack(stamp).ctime_ns, now) and content_digest(descriptor) != content_digest(
                    image
                ):
                    stamp = None
            is_whole = (stamp and stamp == stamp_at_rest()) or self._read_image(path, image) is Outcome.DONE
            yield image if is_whole else None

    def _with_databases(self, paths: set[bytes]) -> set[bytes]:
        """A change to a database's journal or log is a change to the database."""
        for path in [path for path in paths if path.endswith(SIDE_ENDINGS)]:
            if database := self._database_of(path):
                paths.remove(path)
                self._forget(path)
                entry = self.tree.get(path)
                # Whoever only reads makes shared memory and an empty log.
                if not (path.endswith(SHARED_MEMORY) or (path.endswith(LOG) and not (entry and entry.size))):
                    paths.add(database)
                    self._in_doubt.add(database)
        return paths

    def _changes(self, paths: Iterable[bytes], resend: Collection[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Those of `paths` that must be sent, and whether each is still there."""
        for path in sorted(paths):
            if path in self.tree.roots or is_below(path, self.skipped):
                continue
            stamp = self._stamp(path)
            if stamp != self._agreed.get(path) or path in resend or (stamp and path in self._in_doubt):
                yield path, stamp is not None

    def outgoing(self, only_resend: bool = False) -> Iterator[Record]:
        """What changed since the last call, by a freshly refreshed tree.

        Deletions come last, so that a move finds its source.
        """
        resend, self.resend, self._before_sending = self.resend, set(), {}
        paths = set(resend) if only_resend else self._cursor.take() | resend
        if not paths:
            return
        self._git = GitFolders(self.tree)
        changed: list[bytes] = []
        gone: list[bytes] = []
        in_git: list[bytes] = []
        for path, exists in self._changes(self._with_databases(paths), resend):
            role = self._git.role(path)
            # One that came along with a new repository must still be removed.
            if role is None or (role is Role.LOCAL and not exists):
                (changed if exists else gone).append(path)
            elif role is not Role.LOCAL:
                in_git.append(path)
        sources = {identity(unpack(self._agreed[path])): path for path in gone if path in self._agreed}
        replaced = (
            {path for path in changed if not unpack(self._stamp(path) or b"").is_folder} if gone else ()
        )
        yield from (self._gone(path) for path in reversed(gone) if is_below(path, replaced))
        yield from self._describe_all(changed, resend, sources)
        if in_git:
            yield from self._describe_repositories(in_git, resend, sources)
        yield from (self._gone(path) for path in reversed(gone) if not is_below(path, replaced))

    def _gone(self, path: bytes) -> Record:
        self._note_sent(path, None)
        return Record(GONE, self.number, path)

    def _describe_all(
        self, paths: Iterable[bytes], whole: Collection[bytes], sources: dict[tuple[int, int, int], bytes]
    ) -> Generator[Record, None, bool]:
        """Gives whether all were still there. One that has just gone is reported again."""
        is_complete = True
        with self.tree.folders() as folders:
            for path in paths:
                try:
                    yield from self._describe(folders, path, None if path in whole else sources)
                except OSError as error:
                    if error.errno not in MISSING:
                        raise
                    is_complete = False
        return is_complete

    def _describe_repositories(
        self, paths: list[bytes], resend: Collection[bytes], sources: dict[tuple[int, int, int], bytes]
    ) -> Iterator[Record]:
        """New objects, then the state as it was at one moment, then the objects that went.

        Git writes an object before the ref that names it, and a pack before it deletes what went into it. So what
        was read is whole if a later look at the tree finds nothing but new objects.
        """
        held: dict[bytes, list[Record]] = {}
        for look in range(_MAX_LOOKS):
            present = {path for path in paths if self._stamp(path)}
            objects = {path for path in present if self._git.role(path) is Role.OBJECT}
            is_complete = yield from self._describe_all(sorted(objects, key=writing_order), resend, sources)
            if look and is_complete and len(objects) == len(paths):
                kept = sorted((path for path in held if self._stamp(path)), key=writing_order)
                for path in (*kept, *sorted(set(held).difference(kept), reverse=True)):
                    yield from held[path]
                return
            for path in set(paths) - objects:
                held[path] = (
                    list(self._describe_all([path], resend, {})) if path in present else [self._gone(path)]
                )
            self.tree.refresh()
            in_git = (
                path for path in self._cursor.pending if self._git.role(path) in (Role.STATE, Role.OBJECT)
            )
            paths = [
                path for path, _ in self._changes(in_git, ()) if self._stamp(path) != self._agreed.get(path)
            ]
        for path in held:
            self.take_back(path)

    def _describe(
        self, folders: Folders, path: bytes, sources: dict[tuple[int, int, int], bytes] | None
    ) -> Iterator[Record]:
        """Without `sources`, a file is sent whole."""
        stamp = self._stamp(path) or b""
        entry = unpack(stamp)
        if entry.is_file:
            with self._open(folders, path) as descriptor:
                yield from self._describe_file(descriptor, path, sources)
            return
        record = Record(FOLDER, self.number, path, stat.S_IMODE(entry.mode), entry.mtime_ns)
        if entry.is_symlink:
            record = record._replace(kind=LINK, data=folders.readlink(path))
        self._note_sent(path, stamp)
        yield record._replace(kind=PIPE) if stat.S_ISFIFO(entry.mode) else record

    def _describe_file(
        self, descriptor: int, path: bytes, sources: dict[tuple[int, int, int], bytes] | None
    ) -> Iterator[Record]:
        stamp = stamp_of(os.fstat(descriptor))
        entry = unpack(stamp)
        if not entry.is_file:
            return
        before, source = self._agreed.get(path), None
        if sources is not None:
            stayed = before and identity(unpack(before)) == identity(entry)
            source = path if stayed else sources.pop(identity(entry), None)
        if not is_database(descriptor, entry.size):
            self._note_file(path, stamp)
            yield from self._content(descriptor, path, entry, source)
            return
        with self._image(path, descriptor) as image:
            if image is None:
                self._in_doubt.add(path)
                self._cursor.pending.add(path)
                if sources is None:
                    self.resend.add(path)
                return
            digest, earlier = content_digest(image), self._databases.get(path)
            self._note_file(path, stamp)
            self._databases[path] = digest
            if sources is None or digest != earlier or not before or unpack(before).mode != entry.mode:
                source = None if source == path and earlier not in (None, digest) else source
                yield from self._content(image, path, entry._replace(size=os.fstat(image).st_size), source)

    def _note_file(self, path: bytes, stamp: bytes) -> None:
        self._note_sent(path, stamp)
        entry = unpack(stamp)
        if entry.mode & stat.S_IRUSR and is_recent(entry.ctime_ns, time.time_ns()):
            self._in_doubt.add(path)

    def _content(self, descriptor: int, path: bytes, entry: Entry, source: bytes | None) -> Iterator[Record]:
        """`source` is where the other end may have it already."""
        last = Record(FILE, self.number, path, stat.S_IMODE(entry.mode), entry.mtime_ns, entry.size)
        if source:
            yield last._replace(kind=SAME, data=digest_of(descriptor) + source)
            return
        for offset, data in parts(descriptor, entry.size):
            if offset + len(data) == entry.size:
                last = last._replace(offset=offset, data=data)
            else:
                yield Record(PART, self.number, path, offset=offset, data=data)
        yield last
