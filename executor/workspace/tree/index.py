"""The index of the workspace.

Invariant: a path is watched from before its last `lstat`, or its folder is polled. Events only say where
to look; every fact comes from `lstat`.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from executor.model.errors import WorkspaceError
from executor.workspace.tree.entry import ROOT, STAMP_BYTES, Entry, is_recent, parent_of, stamp_of, unpack
from executor.workspace.tree.folders import (
    GONE,
    Folders,
    release_deleted_files,
    release_parked_files,
    root_of,
)
from executor.workspace.tree.inotify import ALL_EVENTS, FOLDER_EVENTS, UNWATCHED, Inotify

_ENCODING = sys.getfilesystemencoding()
# The last two come from a failing disk and a dead FUSE server.
_DENIED = frozenset({errno.EACCES, errno.EPERM, errno.EIO, errno.ENOTCONN})
_NOTHING: dict[bytes, bytes] = {}


class Cursor:
    """One consumer's view of what changed."""

    def __init__(self) -> None:
        self.pending: set[bytes] = set()

    def take(self) -> set[bytes]:
        """The paths that may have been created, changed or deleted since the last call. Does not refresh."""
        taken, self.pending = self.pending, set()
        return taken


class Tree:
    """Not thread-safe: the caller holds one lock around every call."""

    def __init__(
        self, root: str, extra_roots: Iterable[str] = (), *, watch: bool = True, skipped: Iterable[bytes] = ()
    ) -> None:
        """The `skipped` folders are indexed as empty."""
        self.root = os.path.realpath(root)
        self._skipped = frozenset(skipped)
        self.extra_roots = tuple(
            extra
            for extra in map(os.path.realpath, extra_roots)
            if os.path.commonpath([extra, self.root]) not in (extra, self.root)
        )
        self.roots = {
            os.fsencode(os.path.relpath(top, self.root)): os.fsencode(top)
            for top in (self.root, *self.extra_roots)
        }
        # Folders that cannot be listed. The index holds nothing below them.
        self.unreadable: set[bytes] = set()
        # A record is a stamp followed by the number of the path's watch.
        self._root_records: dict[bytes, bytes] = {}
        self._listings: dict[bytes, dict[bytes, bytes]] = {}
        self._polled: set[bytes] = set()
        self._recent: set[bytes] = set()
        self._names: dict[tuple[int, int], set[bytes]] = {}
        self._cursors: list[Cursor] = []
        self._unlisted: dict[bytes, None] = {}
        self._now = 0
        self._in_doubt = True
        self._inotify: Inotify | None = None
        if watch:
            with suppress(OSError):
                self._inotify = Inotify()
        try:
            self.refresh()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Tree:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        release_parked_files()
        if self._inotify:
            self._inotify.close()
            self._inotify = None
            self._in_doubt = True

    def fileno(self) -> int | None:
        """Readable when `refresh` has events to take in. Changes in polled folders raise none."""
        return self._inotify.descriptor if self._inotify else None

    @property
    def polled(self) -> int:
        """How many folders each refresh must scan, for want of watches."""
        return len(self._polled)

    def cursor(self) -> Cursor:
        """Reports the changes that refreshes find from now on."""
        self._cursors.append(Cursor())
        return self._cursors[-1]

    def release(self, cursor: Cursor) -> None:
        self._cursors.remove(cursor)

    def folders(self) -> Folders:
        return Folders(self.roots)

    def root_of(self, path: bytes) -> bytes | None:
        return root_of(path, self.roots)

    def location(self, path: bytes) -> str:
        """The absolute path."""
        return os.path.normpath(os.path.join(self.root, os.fsdecode(path)))

    def __len__(self) -> int:
        return len(self._root_records) + sum(map(len, self._listings.values()))

    def __iter__(self) -> Iterator[bytes]:
        yield from self._root_records
        for listing in self._listings.values():
            yield from listing

    def __contains__(self, path: bytes) -> bool:
        return path in self._listing_with(path)

    def items(self) -> Iterator[tuple[bytes, Entry]]:
        for listing in (self._root_records, *self._listings.values()):
            for path, record in listing.items():
                yield path, unpack(record)

    def stamps(self) -> dict[bytes, bytes]:
        """Of every path but the roots."""
        return {
            path: each[:STAMP_BYTES] for listing in self._listings.values() for path, each in listing.items()
        }

    def get(self, path: bytes) -> Entry | None:
        record = self._listing_with(path).get(path)
        return unpack(record) if record else None

    def stamp(self, path: bytes) -> bytes | None:
        record = self._listing_with(path).get(path)
        return record and record[:STAMP_BYTES]

    def children(self, folder: bytes) -> Collection[bytes]:
        """The paths directly inside `folder`."""
        return self._listings.get(folder, _NOTHING).keys()

    def names_of(self, entry: Entry) -> Collection[bytes]:
        """Every path in the index that is a hard link to this file, if it has several links."""
        return self._names.get((entry.device, entry.inode), ())

    def linked(self) -> list[bytes]:
        """Every path that has several links."""
        return [path for names in self._names.values() for path in names]

    def linked_outside(self, paths: Iterable[bytes]) -> set[bytes]:
        """Every name here of those files among `paths` that have more links than names."""
        found: set[bytes] = set()
        for path in paths:
            entry = self.get(path)
            if entry and entry.links > 1 and entry.is_file and len(self.names_of(entry)) < entry.links:
                found.update(self.names_of(entry))
        return found

    def rescan(self) -> None:
        """Refresh without relying on events. A file system mounted inside the workspace raises none."""
        self._in_doubt = True
        self.refresh()

    def refresh(self, suspects: Iterable[bytes] = ()) -> None:
        """Bring the index up to date. `suspects` are looked at, and reported, even if no event names them."""
        hinted, lost = self._inotify.read() if self._inotify else (set(), False)
        hinted.update(suspects)
        everything = lost or self._in_doubt
        if len(self._root_records) < len(self.roots):
            hinted.update(self.roots)
        if not (hinted or everything or self._polled):
            return
        # The events are spent, so a refresh that fails leaves the next one to scan.
        self._in_doubt = True
        self._now = time.time_ns()
        try:
            with self.folders() as folders:
                self._update(folders, hinted, everything)
        except OSError as error:
            raise WorkspaceError(f"cannot scan the workspace {self.root}: {error}") from error
        self._in_doubt = False
        release_deleted_files()

    def _update(self, folders: Folders, hinted: set[bytes], everything: bool) -> None:
        for root, location in self.roots.items():
            if everything or root in hinted or root in self._polled:
                self._visit(self._root_records, root, None, location, b"" if self._inotify else None)
        if ROOT not in self._listings:
            raise WorkspaceError(f"the workspace {self.root} is not a folder, or no longer exists")
        for path in sorted(hinted.difference(self.roots)):
            self._visit_hinted(folders, path)
        self._unlisted.update(
            dict.fromkeys(sorted(self._listings if everything else self._polled, reverse=True))
        )
        while self._unlisted:
            folder, _ = self._unlisted.popitem()
            if folder in self._listings:
                self._list(folders, folder)
        for path in self._inotify.surplus() if self._inotify else ():
            self._unwatch(path)

    def _visit_hinted(self, folders: Folders, path: bytes) -> None:
        folder, _, name = path.rpartition(b"/")
        folder = folder or ROOT
        if folder not in self._listings or folder in self.unreadable or folder in self._skipped:
            return
        try:
            descriptor = folders.open(folder)
            self._visit(self._listings[folder], path, descriptor, name, self._watch_prefix(descriptor))
        except OSError as error:
            if error.errno not in GONE | _DENIED:
                raise
            self._unlisted[folder] = None

    def _list(self, folders: Folders, folder: bytes) -> None:
        if folder in self._skipped:
            return
        listing = self._listings[folder]
        prefix = b"" if folder == ROOT else folder + b"/"
        missing = set(listing)
        was_unreadable = folder in self.unreadable
        self.unreadable.discard(folder)
        self._polled.discard(folder)
        try:
            descriptor = folders.open(folder)
            # A folder may allow listing and forbid everything else.
            os.lstat(b".", dir_fd=descriptor)
            watch_prefix = self._watch_prefix(descriptor)
            if watch_prefix is None or not _watch_in(self._listing_with(folder)[folder]):
                self._polled.add(folder)
            for text in os.listdir(descriptor):
                name = text.encode(_ENCODING, "surrogateescape")
                path = prefix + name
                record = listing.get(path)
                if record:
                    missing.discard(path)
                    # A new folder may reuse the inode, and so the stamp, of one whose watch is dead.
                    in_doubt = path in self._recent or path in self._listings
                    if not in_doubt and _is_current(record, descriptor, name):
                        if not _watch_in(record):
                            self._polled.add(folder)
                        continue
                self._visit(listing, path, descriptor, name, watch_prefix)
        except OSError as error:
            if error.errno not in GONE | _DENIED:
                raise
            # A folder that vanished just now is settled by the next refresh.
            self._polled.add(folder)
            missing = set(listing)
            if error.errno in _DENIED:
                self.unreadable.add(folder)
        for path in missing:
            self._forget(listing, path)
        if was_unreadable != (folder in self.unreadable):
            self._report(folder)

    def _watch_prefix(self, folder: int) -> bytes | None:
        """What makes a name in `folder` a path for inotify, which has no `dir_fd`. None if it is no use."""
        if self._inotify and self._inotify.sees_all_writes(folder):
            return b"/proc/self/fd/%d/" % folder
        return None

    def _visit(
        self, listing: dict[bytes, bytes], path: bytes, folder: int | None, name: bytes, prefix: bytes | None
    ) -> None:
        """Watch, then `lstat`, one path. A folder that is new or different is queued for listing."""
        inotify = self._inotify
        watch = inotify.add(prefix + name, path, ALL_EVENTS) if inotify and prefix is not None else UNWATCHED
        old = listing.get(path)
        try:
            status = os.lstat(name, dir_fd=folder)
        except OSError as error:
            self._release(watch, path)
            if error.errno not in GONE:
                raise
            if old:
                self._forget(listing, path)
            return
        record = stamp_of(status) + watch.to_bytes(4, "big")
        is_folder = stat.S_ISDIR(status.st_mode)
        if is_folder and watch and inotify and prefix is not None:
            # Its files report their own writes. Hearing each twice would fill the queue.
            narrowed = inotify.add(prefix + name, path, FOLDER_EVENTS)
            if narrowed != watch:
                self._release(narrowed, path)
        if not watch and folder is not None:
            self._polled.add(parent_of(path))
        if old:
            if is_folder and record == old:
                return
            self._drop(path, old, keep_watch=watch)
            if not is_folder and path in self._listings:
                self._forget_below(path)
        listing[path] = record
        self._report(path)
        if is_folder:
            self._listings.setdefault(path, {})
            self._unlisted[path] = None
            return
        if is_recent(status.st_ctime_ns, self._now):
            self._recent.add(path)
        if status.st_nlink > 1:
            self._names.setdefault((status.st_dev, status.st_ino), set()).add(path)

    def _forget(self, listing: dict[bytes, bytes], path: bytes) -> None:
        self._drop(path, listing.pop(path))
        self._report(path)
        if path in self._listings:
            self._forget_below(path)

    def _forget_below(self, top: bytes) -> None:
        folders = [top]
        while folders:
            folder = folders.pop()
            self._polled.discard(folder)
            self.unreadable.discard(folder)
            for path, record in self._listings.pop(folder).items():
                self._drop(path, record)
                self._report(path)
                if path in self._listings:
                    folders.append(path)

    def _drop(self, path: bytes, record: bytes, keep_watch: int = UNWATCHED) -> None:
        """Take a record out of the side tables."""
        if _watch_in(record) != keep_watch:
            self._release(_watch_in(record), path)
        self._recent.discard(path)
        entry = unpack(record)
        if entry.links > 1:
            names = self._names[entry.device, entry.inode]
            names.discard(path)
            if names:
                # The lost name may have moved out of the workspace along with its folder.
                self._report(next(iter(names)))
            else:
                del self._names[entry.device, entry.inode]

    def _unwatch(self, path: bytes) -> None:
        listing = self._listing_with(path)
        self._release(_watch_in(listing[path]), path)
        listing[path] = listing[path][:STAMP_BYTES] + UNWATCHED.to_bytes(4, "big")
        self._polled.update(folder for folder in (path, parent_of(path)) if folder in self._listings)

    def _release(self, watch: int, path: bytes) -> None:
        if watch and self._inotify:
            self._inotify.remove(watch, path)

    def _report(self, path: bytes) -> None:
        for cursor in self._cursors:
            cursor.pending.add(path)

    def _listing_with(self, path: bytes) -> dict[bytes, bytes]:
        if path in self.roots:
            return self._root_records
        return self._listings.get(path.rpartition(b"/")[0] or ROOT, _NOTHING)


def _watch_in(record: bytes) -> int:
    return int.from_bytes(record[STAMP_BYTES:], "big")


def _is_current(record: bytes, folder: int, name: bytes) -> bool:
    try:
        return record.startswith(stamp_of(os.lstat(name, dir_fd=folder)))
    except OSError:
        return False
