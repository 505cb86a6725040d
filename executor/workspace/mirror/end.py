"""One end of a mirrored folder. This half applies what changed at the other end.

Invariant: no record replaces a change that the other end has not seen.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress

from executor.workspace.mirror.git_files import GitFolders, GitLocks, Role, writing_order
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
)
from executor.workspace.mirror.sending import SendingEnd, is_database
from executor.workspace.mirror.sqlite_files import SIDE_ENDINGS, Outcome, content_digest
from executor.workspace.tree import Entry, Tree, ancestors, parent_of
from executor.workspace.tree.entry import identity, stamp_of, unpack
from executor.workspace.tree.writer import TreeWriter, give_metadata, give_owner

# A file that is written for another user must not run as that user.
_FILE_BITS = 0o1777


class ChangedMeanwhile(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EEXIST, "it changed in the workspace meanwhile")


class MirrorEnd(SendingEnd):
    def __init__(
        self, number: int, tree: Tree, skipped: Collection[bytes], owner: tuple[int, int], notes_folder: str
    ) -> None:
        super().__init__(number, tree, skipped, notes_folder)
        self._owner = owner
        # Paths whose content this end needs from the other.
        self._wanted: list[bytes] = []
        self._writer = TreeWriter(tree)
        self._opened_folders: set[bytes] = set()
        # The file that is arriving in parts, and its draft.
        self._arriving: tuple[bytes, int] | None = None
        self._draft = ExitStack()
        self._last_path = self._failed = b""
        # Git folder -> path -> the records that wait for `finish`, to be applied together.
        self._held: dict[bytes, dict[bytes, list[Record]]] = {}
        self._above_held: set[bytes] = set()
        # Git folders that could not take an object.
        self._lacking: set[bytes] = set()

    def apply(self, record: Record) -> None:
        path = record.path
        if self._arriving and (self._last_path != path or record.kind not in (PART, FILE)):
            self._drop_draft()
        self._last_path, role = path, self._git.role(path)
        if role is Role.LOCAL and not (record.kind == GONE and path in self._agreed):
            return
        is_state = role is Role.STATE and record.kind in (GONE, FOLDER, PART, FILE)
        if (is_state or (role is Role.OBJECT and record.kind == GONE)) and not self._is_protected(path):
            self._held.setdefault(self._git.around(path) or b"", {}).setdefault(path, []).append(record)
            self._above_held.update(ancestors(path))
            return
        if path in self._above_held and record.kind != FOLDER:
            for folder in [
                folder for folder, held in self._held.items() if any(path in ancestors(p) for p in held)
            ]:
                self._commit(folder, self._held.pop(folder), is_last=True)
        self._take(record)

    def finish(self, is_last: bool = True) -> None:
        """Call when a whole round of records has arrived. Unless it `is_last`, what is wanted will follow."""
        self._drop_draft()
        while self._held:
            self._commit(*self._held.popitem(), is_last=is_last)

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
        self._held, self._above_held, self._lacking = {}, set(), set()
        self._git = GitFolders(self.tree)
        if self._permissions.loosened:
            self._permissions.restore()

    def _commit(self, git_folder: bytes, held: dict[bytes, list[Record]], is_last: bool) -> None:
        """Apply a repository's new state, and delete the objects that it no longer needs."""
        raise NotImplementedError

    def _could_not_apply(self, record: Record, error: OSError) -> None:
        raise NotImplementedError

    def _write_image(self, path: bytes, image_path: bytes, expected: bytes) -> Outcome:
        raise NotImplementedError

    def _place_for_conflict(self, path: bytes) -> bytes:
        """Where a file goes whose own path has changed here. Raises OSError to refuse it."""
        raise ChangedMeanwhile

    def _before_change(self, path: bytes) -> None:
        pass

    def _is_protected(self, path: bytes) -> bool:
        return False

    def _may_take_from(self, source: bytes) -> bool:
        return True

    def _unsent_in(self, git_folder: bytes) -> list[tuple[bytes, Role, bool]]:
        """What changed here in a repository, by the tree's last refresh: each path, its role, and if it is there."""
        unsent: list[tuple[bytes, Role, bool]] = []
        for path in self._cursor.pending | self.resend:
            role = self._git.role(path)
            if role in (Role.STATE, Role.OBJECT) and self._git.around(path) == git_folder:
                found = None
                with suppress(OSError):
                    found = self._found(path)
                if not self._is_as_agreed(path, found):
                    unsent.append((path, role, found is not None))
        return unsent

    def _take_in_order(self, held: dict[bytes, list[Record]], locks: GitLocks) -> None:
        """A ref is written before the file that held it goes, unless that file is in its way."""
        written = sorted((path for path in held if held[path][-1].kind != GONE), key=writing_order)
        gone = sorted(set(held).difference(written), reverse=True)
        files = {path for path in written if held[path][-1].kind != FOLDER}
        early = [path for path in gone if not files.isdisjoint(ancestors(path))]
        for path in dict.fromkeys((*early, *written, *gone)):
            for record in held[path]:
                self._take(record)
            self._drop_draft()
            if held[path][-1].kind == GONE:
                # Its lock would keep its folder from going.
                locks.release(path)

    def _take(self, record: Record) -> None:
        if record.path == self._failed:
            # The rest of a file whose beginning could not be kept.
            self._failed = record.path if record.kind == PART else b""
            return
        try:
            self._apply(record)
        except OSError as error:
            self._drop_draft()
            self._failed = record.path if record.kind == PART else b""
            is_missing = record.kind != GONE and not isinstance(error, ChangedMeanwhile)
            if is_missing and self._git.role(record.path) is Role.OBJECT:
                self._lacking.add(self._git.around(record.path) or b"")
            self._could_not_apply(record, error)

    def _drop_draft(self) -> None:
        self._arriving = None
        with suppress(InterruptedError), self._draft:
            raise InterruptedError

    def _is_as_agreed(self, path: bytes, found: Entry | None) -> bool:
        if found is None or path not in self._agreed:
            return found is None and path not in self._agreed
        if path in self._databases:
            with suppress(OSError), self._open(self._writer.folders, path) as descriptor:  # noqa: SIM117
                with self._image(path, descriptor) as image:
                    return image is not None and content_digest(image) == self._databases[path]
            return False
        agreed = unpack(self._agreed[path])
        return identity(agreed) == identity(found) or (agreed.is_folder and found.is_folder)

    def _may_replace(self, path: bytes, found: Entry | None) -> bool:
        """Only what the other end has seen."""
        return found is None or self._is_as_agreed(path, found)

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
            if path in self._databases:
                self._remove_sides(path)
        self._forget(path)

    def _sides(self, database: bytes) -> Iterable[tuple[bytes, Entry]]:
        for side in (database + ending for ending in SIDE_ENDINGS):
            with suppress(OSError):
                if (found := self._found(side)) and not found.is_folder:
                    yield side, found

    def _remove_sides(self, database: bytes) -> None:
        """SQLite would apply an earlier database's log or journal to the next one."""
        for side, found in list(self._sides(database)):
            self._before_change(side)
            self._remove(side, found)

    def _wanted_entry(self, record: Record) -> Entry:
        return Entry(record.mode & _FILE_BITS, *self._owner, 1, 0, record.mtime_ns, 0, 0, 0)

    def _apply(self, record: Record) -> None:
        kind, path = record.kind, record.path
        if self._arriving:
            self._write(record)
            return
        if self._database_of(path):
            return
        found = self._found(path)
        if kind != GONE and found is None:
            self._make_folders_above(path)
        if kind == SAME:
            self._reuse(record, found)
            return
        if kind in (PART, FILE):
            self._arriving = (path, self._draft.enter_context(self._writer.new_file(path)))
            self._write(record)
            return
        is_same_folder = found and found.is_folder and kind == FOLDER
        if not (is_same_folder or self._may_replace(path, found)):
            raise ChangedMeanwhile
        self._before_change(path)
        if not is_same_folder and (
            kind in (GONE, FOLDER) or (found and found.is_folder) or path in self._databases
        ):
            self._remove(path, found)
            found = None
        wanted = self._wanted_entry(record)
        if kind == FOLDER:
            self._make_folder(path, found, wanted._replace(mode=stat.S_IFDIR | stat.S_IMODE(record.mode)))
        elif kind == LINK:
            self._writer.symlink(path, record.data, wanted)
        elif kind == PIPE:
            self._writer.fifo(path, wanted)
        if kind in (LINK, PIPE):
            self._agree(path)

    def _make_folders_above(self, path: bytes) -> None:
        """Where they were removed here, as `git gc` does, while the other end wrote in them."""
        with suppress(FileNotFoundError):
            self._writer.folders.open(parent_of(path))
            return
        for folder in reversed(list(ancestors(path))):
            if self.tree.root_of(folder) and folder not in self.tree.roots and not self._found(folder):
                self._before_change(folder)
                self._make_folder(
                    folder, None, self._wanted_entry(Record(FOLDER, self.number, folder, 0o755))
                )

    def _make_folder(self, path: bytes, found: Entry | None, wanted: Entry) -> None:
        folder, name = self._writer.folders.locate(path)
        if not found:
            os.mkdir(name, 0o700, dir_fd=folder)
            give_owner(name, folder, wanted)
        self._permissions.loosened.pop(path, None)
        self._opened_folders.discard(path)
        self._writer.folders.chmod(path, wanted.mode)
        self._agree(path)

    def _write(self, record: Record) -> None:
        assert self._arriving
        path, descriptor = self._arriving
        written = 0
        while written < len(record.data):
            written += os.pwrite(descriptor, record.data[written:], record.offset + written)
        if record.kind == PART:
            return
        if record.offset and not record.data:
            os.ftruncate(descriptor, record.offset)
        size = record.offset + len(record.data)
        digest = content_digest(descriptor) if is_database(descriptor, size) else None
        # Only now: a long file gives a person time to save theirs.
        found, place = self._found(path), path
        if found and digest and (expected := self._agreed_database(path, found)):
            if self._update_database(record, found, expected, digest):
                return
            place = self._place_for_conflict(path)
        elif not self._may_replace(path, found):
            if found and found.is_file and found.size == size and self._holds(path, digest_of(descriptor)):
                # Both ends did the same, as when each checks out one branch.
                self._drop_draft()
                self._note_arrival(path, digest)
                return
            place = self._place_for_conflict(path)
        give_metadata(descriptor, self._wanted_entry(record))
        self._before_change(place)
        if place == path and found and found.is_folder:
            self._remove(path, found)
        elif digest or place in self._databases:
            self._remove_sides(place)
        if place == path:
            self._arriving = None
            self._draft.close()
        else:
            self._writer.move(self._writer.draft_beside(path), place)
            self._drop_draft()
        self._note_arrival(place, digest)

    def _note_arrival(self, path: bytes, database_digest: bytes | None) -> None:
        self._agree(path)
        self._databases.pop(path, None)
        if database_digest:
            self._databases[path] = database_digest
            # A program may have committed before the stamp was taken.
            self._in_doubt.add(path)

    def _agreed_database(self, path: bytes, found: Entry) -> bytes | None:
        """The digest that the database at `path` must have, if it can be written in place."""
        if not (found.is_file and found.links == 1 and found.mode & stat.S_IWUSR and path in self._agreed):
            return None
        was_empty = unpack(self._agreed[path]).is_file and not unpack(self._agreed[path]).size
        return self._databases.get(path) or (content_digest(None) if was_empty else None)

    def _update_database(self, record: Record, found: Entry, expected: bytes, digest: bytes) -> bool:
        """In place, since a program that has it open would go on using a file that was replaced."""
        path = record.path
        if digest != expected:
            for each in (path, *(path + ending for ending in SIDE_ENDINGS)):
                self._before_change(each)
            if self._write_image(path, self._writer.draft_beside(path), expected) is not Outcome.DONE:
                return False
        self._drop_draft()
        self._before_change(path)
        # It may be another user's.
        with suppress(PermissionError):
            self._give_mode_and_time(record, self._found(path) or found)
        self._note_arrival(path, digest)
        return True

    def _give_mode_and_time(self, record: Record, found: Entry) -> None:
        folder, name = self._writer.folders.locate(record.path)
        if found.mode & _FILE_BITS != record.mode & _FILE_BITS:
            self._writer.folders.chmod(record.path, record.mode & _FILE_BITS)
        if found.mtime_ns != record.mtime_ns:
            os.utime(name, ns=(time.time_ns(), record.mtime_ns), dir_fd=folder, follow_symlinks=False)

    def _reuse(self, record: Record, found: Entry | None) -> None:
        """A file that moved, or whose metadata changed. Where this end lacks the content, it asks for it."""
        path, source = record.path, record.data[DIGEST_BYTES:]
        origin, digest = None, None
        with suppress(OSError):
            origin = self._found(source) if self._may_take_from(source) else None
        is_free = source == path or not (found or any(self._sides(source)) or any(self._sides(path)))
        if not (origin and origin.is_file and is_free and self._holds(source, record.data[:DIGEST_BYTES])):
            self._wanted.append(path)
            return
        with self._open(self._writer.folders, source) as descriptor:
            if is_database(descriptor, origin.size):
                digest = content_digest(descriptor)
        self._before_change(source)
        self._before_change(path)
        if source != path:
            self._writer.move(source, path)
            self._forget(source)
        self._give_mode_and_time(record, origin)
        self._note_arrival(path, digest)

    def _holds(self, path: bytes, digest: bytes) -> bool:
        """Whether the file has that content, and is no database with more in its log."""
        with self._open(self._writer.folders, path) as descriptor:
            return digest_of(descriptor) == digest and not any(
                side.size for name, side in self._sides(path) if self._database_of(name)
            )
