"""One pass that brings the baseline up to date with the tree, for a set of paths, inside a transaction."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from hashlib import sha256

from executor.model.changes import Gap, JournalLimits
from executor.workspace.journal.store import JournalStore
from executor.workspace.journal.version import CHUNK_BYTES, Delta, Version, is_file, is_folder, same
from executor.workspace.tree import Entry, Tree, ancestors, parent_of
from executor.workspace.tree.entry import identity, is_recent
from executor.workspace.tree.folders import GONE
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
    ) -> None:
        """`gaps` is kept up to date. With `recording`, the differences are kept."""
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

    def run(self, paths: set[bytes], progress: Progress | None) -> tuple[list[Delta], int]:
        """Gives the differences, and how many stored bytes this pass may have left unused."""
        roots = self._tree.roots
        ordered = [*paths.intersection(roots), *sorted(path for path in paths if path not in roots)]
        report_at = time.monotonic() + _PROGRESS_AFTER
        reported = False
        with self._folders:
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
        if after != before:
            self._store.set_version(path, after)
            self._room -= _OVERHEAD_BYTES
        if not self._is_first:
            self._account(Delta(path, before, after))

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
        if self._recording:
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
        if entry.size > self._room and not (held or self._recording):
            return b"", Gap.NO_ROOM
        try:
            descriptor: int | None = self._folders.open_file(path)
        except PermissionError:
            if held and identity(held.entry) == identity(entry):
                return held.content, None
            descriptor = self._permissions.open_file(path) if self._recording else None
        if descriptor is None:
            return b"", Gap.UNREADABLE
        try:
            if entry.size > self._room and self._missing_bytes(descriptor, entry.size) > max(self._room, 0):
                return b"", Gap.NO_ROOM
            return self._store_content(descriptor, entry.size), None
        finally:
            os.close(descriptor)

    def _store_content(self, descriptor: int, size: int) -> bytes:
        digests = []
        for data in _chunks(descriptor, size):
            digest = sha256(data).digest()
            self._store.add_chunk(digest, data)
            # Pages are not filled to the brim.
            self._room -= 2 * len(data) + _OVERHEAD_BYTES
            digests.append(digest)
        return b"".join(digests)

    def _missing_bytes(self, descriptor: int, size: int) -> int:
        sizes = {sha256(data).digest(): len(data) for data in _chunks(descriptor, size)}
        return sum(length for digest, length in sizes.items() if not self._store.has_chunk(digest))

    def _true_room(self) -> int:
        return self._limits.total_bytes - self._store.used_bytes()


def _chunks(descriptor: int, size: int) -> Iterator[bytes]:
    """No more than `size` bytes: a file that grew since the refresh is reported again."""
    for offset in range(0, size, CHUNK_BYTES):
        wanted = min(CHUNK_BYTES, size - offset)
        data = os.pread(descriptor, wanted, offset)
        # FUSE and network file systems may return less than there is.
        while len(data) < wanted and (more := os.pread(descriptor, wanted - len(data), offset + len(data))):
            data += more
        if data:
            yield data
        if len(data) < wanted:
            return
