"""Keeping the stored copy of the workspace current, and knowing what it lacks.

Invariant: a path whose stored version differs from the disk is in `_stale`, or is about to be reported by
the tree. Another process's write to the store breaks that, and costs a comparison of everything.
"""

import os
import stat
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace

from executor.model.changes import Coverage, Gap, JournalLimits, Uncovered
from executor.workspace.journal.capture import CapturePass, Progress
from executor.workspace.journal.links import break_links
from executor.workspace.journal.lock import WorkspaceLock
from executor.workspace.journal.store import JournalStore
from executor.workspace.journal.version import Delta, is_current, is_folder
from executor.workspace.tree import Tree, parent_of
from executor.workspace.tree.permissions import Permissions
from executor.workspace.tree.writer import is_leftover

# Receives the differences inside the transaction that stores them.
Recorder = Callable[[list[Delta]], None]

# Longer than the kernel's clock tick, so that the next chmod gets a ctime of its own.
_TICK_SECONDS = 0.011


class Baseline:
    def __init__(
        self,
        tree: Tree,
        store: JournalStore,
        lock: WorkspaceLock,
        permissions: Permissions,
        limits: JournalLimits,
        progress: Progress | None,
    ) -> None:
        self._tree = tree
        self._store = store
        self._lock = lock
        self._permissions = permissions
        self._limits = limits
        self._progress = progress
        self._cursor = tree.cursor()
        self._stale: set[bytes] = set()
        self._generation = -1
        self._gaps: dict[bytes, Gap] = {}
        self._linked_outside: set[bytes] = set()
        # Unreadable folder -> its ctime at the last look, and whether undo covers what is inside.
        self._closed: dict[bytes, tuple[int, bool]] = {}
        self.coverage = Coverage()
        self.last_position = 0
        self.garbage = 0

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction that other processes will know about."""
        self._announce()
        with self._store.writing():
            yield
            self.last_position = self._store.last_position()

    def _announce(self) -> None:
        in_step = self._generation == self._lock.generation
        self._lock.announce_write()
        if in_step:
            self._generation = self._lock.generation

    def retry_gaps(self) -> None:
        self._stale.update(self._gaps)

    def forget_everything(self) -> None:
        """After a failure, nothing that is remembered can be trusted."""
        self._generation = -1

    def update(
        self,
        recorder: Recorder | None,
        suspects: Iterable[bytes] = (),
        *,
        only: Container[bytes] | None = None,
        store_content: bool = True,
    ) -> None:
        """Store what changed. Without a recorder, the versions that it replaces are let go.

        With `only`, no sandbox could write, and the recorder gets just those paths.
        """
        in_step = self._generation == self._lock.generation
        if not in_step:
            self._permissions.recover()
        self._tree.refresh(suspects)
        changed = self._cursor.pending or self._stale or any(map(self._needs_opening, self._tree.unreadable))
        if in_step and not changed:
            return
        try:
            self._stale |= self._cursor.take()
            if not in_step:
                self._compare_everything()
            self._remove_drafts()
            self._break_outside_links(self._stale if in_step else self._tree.linked())
            opened = self._open_closed_folders(recording=recorder is not None and only is None)
            try:
                self._capture(
                    recorder, self._limits if store_content else replace(self._limits, total_bytes=0), only
                )
            finally:
                self._permissions.restore()
            self._note_closed_folders(opened)
            self._measure_coverage()
        except BaseException:
            self.forget_everything()
            raise

    def _compare_everything(self) -> None:
        self._gaps.clear()
        self._closed.clear()
        differing = set(self._tree)
        if self._store.exists:
            stamp = self._tree.stamp
            for path, row in self._store.rows():
                if is_current(row, stamp(path)):
                    differing.discard(path)
                else:
                    differing.add(path)
            self.last_position = self._store.last_position()
            self.garbage = self._store.setting("garbage", 0)
        differing |= self._stale
        self._stale = differing
        self._generation = self._lock.generation

    def _break_outside_links(self, paths: Iterable[bytes]) -> None:
        if linked := self._tree.linked_outside(paths):
            self._announce()
            break_links(self._tree, linked, self._permissions, self._limits.file_bytes)
            self._look_again(linked)
        self._linked_outside = self._tree.linked_outside(linked | self._linked_outside)

    def _remove_drafts(self) -> None:
        drafts = [path for path in self._stale if is_leftover(self._tree, path)]
        if not drafts:
            return
        self._announce()
        with self._tree.folders() as folders:
            for path in drafts:
                with suppress(OSError):
                    self._permissions.loosen(parent_of(path), stat.S_IRWXU)
                    folder, name = folders.locate(path)
                    os.unlink(name, dir_fd=folder)
        self._permissions.restore()
        self._look_again(drafts)

    def _look_again(self, paths: Iterable[bytes]) -> None:
        self._tree.refresh(paths)
        self._stale |= self._cursor.take()

    def _capture(
        self, recorder: Recorder | None, limits: JournalLimits, only: Container[bytes] | None
    ) -> None:
        settings = [self._tree.extra_roots, astuple(self._limits)]
        if not self._stale and self._store.setting("opened_with", None) == [list(part) for part in settings]:
            return
        with self.writing():
            capture = CapturePass(
                self._tree,
                self._store,
                self._permissions,
                limits,
                self._gaps,
                recording=recorder is not None and only is None,
                kept=only or (),
            )
            deltas, garbage = capture.run(self._stale, self._progress)
            if recorder:
                recorder(deltas)
            self.garbage += garbage
            self._store.set_setting("garbage", self.garbage)
            self._store.set_setting("opened_with", settings)
        self._stale = set()

    def _measure_coverage(self) -> None:
        gaps = dict.fromkeys(self._linked_outside, Gap.LINKED_OUTSIDE) | self._gaps
        gaps |= {folder: Gap.UNREADABLE for folder, (_, covered) in self._closed.items() if not covered}
        coverage = Coverage(
            tuple(Uncovered(os.fsdecode(path), gap) for path, gap in sorted(gaps.items())),
            full=Gap.NO_ROOM in self._gaps.values() or self._store.used_bytes() >= self._limits.total_bytes,
        )
        if coverage != self.coverage:
            self.coverage = coverage

    # A command can change a folder's content and then make the folder unreadable, so our own are opened for
    # a moment. Once one cannot even be entered, a change inside starts with a chmod, which moves its ctime.

    def _status(self, folder: bytes) -> os.stat_result | None:
        with suppress(OSError), self._tree.folders() as folders:
            return folders.lstat(folder)
        return None

    def _needs_opening(self, folder: bytes) -> bool:
        status = self._status(folder)
        if status is None or status.st_uid != os.geteuid():
            return False
        ctime, covered = self._closed.get(folder, (0, False))
        return status.st_ctime_ns != ctime or (covered and bool(status.st_mode & stat.S_IXUSR))

    def _open_closed_folders(self, *, recording: bool) -> set[bytes]:
        """A folder that was unreadable before the journal ever saw inside it is opened only for an action."""
        opened: set[bytes] = set()
        tried: set[bytes] = set()
        while folders := self._tree.unreadable - tried:
            tried |= folders
            for folder in filter(self._needs_opening, folders):
                known = self._store.version(folder) if self._store.exists else None
                if recording or (known and is_folder(known) and not known.gap):
                    self._announce()
                    with suppress(OSError):
                        if self._permissions.loosen(folder, stat.S_IRUSR | stat.S_IXUSR):
                            opened.add(folder)
            if opened & folders:
                self._look_again(opened & folders)
        return opened

    def _note_closed_folders(self, opened: set[bytes]) -> None:
        if opened:
            self._tree.refresh(opened)
            time.sleep(_TICK_SECONDS)
        noted, self._closed = self._closed, {}
        for folder in self._tree.unreadable:
            status = self._status(folder)
            ctime = status.st_ctime_ns if status else 0
            self._closed[folder] = ctime, folder in opened or noted.get(folder) == (ctime, True)
