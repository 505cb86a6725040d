"""One pass that brings the baseline up to date with the tree, for a set of paths, inside a transaction."""

import errno
import os
import stat
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import cache, cached_property
from hashlib import sha256

from executor.model.changes import Gap, JournalLimits
from executor.workspace.journal.replacement import note_folder
from executor.workspace.journal.store import JournalStore
from executor.workspace.journal.version import (
    CHUNK_BYTES,
    Delta,
    Version,
    is_file,
    is_folder,
    same,
    same_content,
)
from executor.workspace.tree import Entry, Tree, ancestors, parent_of
from executor.workspace.tree.entry import identity, is_recent, set_id_bits
from executor.workspace.tree.folders import GONE, FileReader, next_data
from executor.workspace.tree.permissions import Permissions

Progress = Callable[[int, int], None]

_OUR_OWN_TROUBLE = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT})
_PROGRESS_AFTER = 0.3
_PROGRESS_EVERY = 0.1
# Roughly what a row costs beside its content. The database's true size is read again as room runs out.
_OVERHEAD_BYTES = 256


class CapturePass:
    def __init__(
        self,
        tree: Tree,
        store: JournalStore,
        permissions: Permissions,
        limits: JournalLimits,
        gaps: dict[bytes, Gap],
        *,
        recording: bool,
        kept: Container[bytes] = (),
    ) -> None:
        """`gaps` is kept up to date. With `recording`, all differences are kept, and otherwise those of `kept`."""
        self._kept = kept
        self._tree = tree
        self._store = store
        self._permissions = permissions
        self._limits = limits
        self._gaps = gaps
        self._recording = recording
        self._folders = tree.folders()
        self._now = time.time_ns()
        self._room = self._true_room()
        self._is_first = not any(store.version(root) for root in tree.roots)
        # Folders whose earlier content is unknown: a path found there is not thereby new.
        self._unknown_folders: set[bytes] = set()
        self._former_folders: set[bytes] = set()
        self._formerly_below: list[bytes] = []
        self._deltas: list[Delta] = []
        self._garbage = 0
        self._paths: set[bytes] = set()

    def run(self, paths: set[bytes], progress: Progress | None) -> tuple[list[Delta], int]:
        """Gives the differences, and how many stored bytes this pass may have left unused."""
        self._paths = paths
        roots = self._tree.roots
        ordered = [*paths.intersection(roots), *sorted(path for path in paths if path not in roots)]
        report_at = time.monotonic() + _PROGRESS_AFTER
        reported = False
        with self._folders:
            note_folder(self._store, self._folders)
            for done, path in enumerate(ordered):
                self._update(path)
                if progress and time.monotonic() > report_at:
                    progress(done, len(ordered))
                    report_at, reported = time.monotonic() + _PROGRESS_EVERY, True
            # The tree cannot report what vanished from a folder while it could not look inside.
            for path in sorted(set(self._formerly_below) - paths):
                if path not in self._tree:
                    self._update(path)
        if progress and reported:
            progress(len(ordered), len(ordered))
        return self._deltas, self._garbage

    def _update(self, path: bytes) -> None:
        before = None if self._is_first else self._store.version(path)
        entry = self._tree.get(path)
        self._gaps.pop(path, None)
        if entry is None and (before is None or self._is_out_of_sight(path)):
            return
        try:
            after = entry and self._read(path, entry, before)
        except OSError as error:
            if error.errno in _OUR_OWN_TROUBLE:
                raise
            if error.errno in GONE or not (entry and entry.is_file):
                # It changed again since the refresh, and the next one reports it.
                return
            after = Version(entry, gap=Gap.UNREADABLE)
            self._gaps[path] = Gap.UNREADABLE
        if after and set_id_bits(after.entry) and self._recording and not self._is_first:
            after = self._without_new_set_id(path, before, after)
        if after != before:
            self._store.set_version(path, after)
            self._room -= _OVERHEAD_BYTES
        if not self._is_first:
            self._account(Delta(path, before, after))

    def _without_new_set_id(self, path: bytes, before: Version | None, after: Version) -> Version:
        """Whoever ran such a file on the host would be its owner, so a sandbox leaves none, and alters none."""
        entry = after.entry
        if self._permissions.given_back.get(path) == (entry.mode, after.content):
            return after
        new = set_id_bits(entry)
        for old in filter(None, (before, self._set_id_files.get(identity(entry)))):
            if same_content(old, after) and (old.entry.uid, old.entry.gid) == (entry.uid, entry.gid):
                new &= ~set_id_bits(old.entry)
        if new:
            # It fails for a file that is gone, or is another user's and so not the sandbox's work.
            with suppress(OSError):
                status = self._folders.lstat(path)
                if stat.S_ISREG(status.st_mode):
                    self._folders.chmod(path, status.st_mode & ~new)
                    return after._replace(entry=entry._replace(mode=entry.mode & ~new, ctime_ns=0))
        return after

    @cached_property
    def _set_id_files(self) -> dict[tuple[int, int, int], Version]:
        """Those from before this pass, which keep their bits under a new name."""
        logged = {delta.path: delta.before for delta in self._deltas}
        paths = self._paths.union(self._tree.linked())
        versions = (logged[path] if path in logged else self._store.version(path) for path in paths)
        return {identity(old.entry): old for old in versions if old and set_id_bits(old.entry)}

    def _account(self, delta: Delta) -> None:
        path, before, after = delta
        is_unknown = before is None and (path in self._tree.roots or parent_of(path) in self._unknown_folders)
        if is_unknown or (before and before.entry.is_folder and before.gap):
            self._unknown_folders.add(path)
        if is_folder(before):
            if parent_of(path) not in self._former_folders:
                self._formerly_below += self._store.paths_below(path)
            self._former_folders.add(path)
        if is_unknown or same(before, after):
            return
        if self._recording or path in self._kept:
            self._deltas.append(delta)
        elif before:
            unused = set(before.digests()).difference(after.digests() if after else ())
            self._garbage += min(len(unused) * CHUNK_BYTES, before.entry.size)

    def _is_out_of_sight(self, path: bytes) -> bool:
        unreadable = self._tree.unreadable
        return self._tree.root_of(path) is None or bool(
            unreadable and unreadable.intersection(ancestors(path))
        )

    def _read(self, path: bytes, entry: Entry, before: Version | None) -> Version:
        if entry.is_file:
            content, gap = self._read_file(path, entry, before)
            if gap:
                self._gaps[path] = gap
        elif entry.is_folder:
            if path in self._permissions.loosened:
                entry = entry._replace(mode=self._permissions.loosened[path][1])
            was_listed = before and before.entry.inode == entry.inode and not before.gap
            unlisted = path in self._tree.unreadable and not was_listed
            return Version(entry, gap=Gap.UNREADABLE if unlisted else None)
        else:
            content, gap = self._folders.readlink(path) if entry.is_symlink else b"", None
        if is_recent(entry.ctime_ns, self._now):
            # This stamp proves nothing. Spoil it, so that the next open reads the file again.
            entry = entry._replace(ctime_ns=0)
        return Version(entry, content, gap)

    def _read_file(self, path: bytes, entry: Entry, before: Version | None) -> tuple[bytes, Gap | None]:
        held = before if before and is_file(before) and not before.gap else None
        if entry.size > self._limits.file_bytes:
            return b"", Gap.TOO_LARGE
        if not entry.size:
            return b"", None
        if entry.size > self._room:
            self._room = self._true_room()
        # A file that does not fit is worth reading only if most of it may be in the store already.
        if entry.size > self._room and not (held or self._recording or self._fits_without_holes(path)):
            return b"", Gap.NO_ROOM
        try:
            reader: FileReader | None = self._folders.reading(path)
        except PermissionError:
            if held and identity(held.entry) == identity(entry):
                return held.content, None
            reader = self._permissions.reading(path) if self._recording else None
        if reader is None:
            return b"", Gap.UNREADABLE
        with reader as descriptor:
            if entry.size > self._room and self._missing_bytes(descriptor, entry.size) > max(self._room, 0):
                return b"", Gap.NO_ROOM
            return self._store_content(descriptor, entry.size), None

    def _fits_without_holes(self, path: bytes) -> bool:
        return self._room > 0 and self._folders.lstat(path).st_blocks * 512 <= self._room

    def _store_content(self, descriptor: int, size: int) -> bytes:
        digests = []
        for digest, data, count in _chunks(descriptor, size):
            self._store.add_chunk(digest, data)
            # Pages are not filled to the brim.
            self._room -= 2 * len(data) + _OVERHEAD_BYTES
            digests.append(digest * count)
        return b"".join(digests)

    def _missing_bytes(self, descriptor: int, size: int) -> int:
        sizes = {digest: len(data) for digest, data, _ in _chunks(descriptor, size)}
        return sum(length for digest, length in sizes.items() if not self._store.has_chunk(digest))

    def _true_room(self) -> int:
        return self._limits.total_bytes - self._store.used_bytes()


def _chunks(descriptor: int, size: int) -> Iterator[tuple[bytes, bytes, int]]:
    """Each chunk's digest and data, and how often it comes in a row. Holes are not read.

    No more than `size` bytes: a file that grew since the refresh is reported again.
    """
    offset = 0
    while offset < size:
        hole_end = min(next_data(descriptor, offset), size) if size - offset >= CHUNK_BYTES else offset
        if count := (hole_end - offset) // CHUNK_BYTES:
            yield (*empty_chunk(), count)
            offset += count * CHUNK_BYTES
            continue
        wanted = min(CHUNK_BYTES, size - offset)
        data = os.pread(descriptor, wanted, offset)
        # FUSE and network file systems may return less than there is.
        while len(data) < wanted and (more := os.pread(descriptor, wanted - len(data), offset + len(data))):
            data += more
        if data:
            yield sha256(data).digest(), data, 1
        if len(data) < wanted:
            return
        offset += wanted


@cache
def empty_chunk() -> tuple[bytes, bytes]:
    """The digest and data of a chunk that lies in a hole."""
    data = bytes(CHUNK_BYTES)
    return sha256(data).digest(), data
