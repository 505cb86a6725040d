"""Keeps the files that the host runs by itself in their trusted state, and holds every other version.

The caller holds the workspace's lock.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from executor.git.config import GitConfig, with_settings
from executor.model.changes import LogEntry
from executor.model.errors import InputError, WorkspaceError, way_forward
from executor.workspace.edits import EditNotes
from executor.workspace.quarantine.activity import ActivityMarker, OtherSandboxes
from executor.workspace.quarantine.authorship import CouldHaveWritten, SandboxWrites, at_any_time, at_no_time
from executor.workspace.quarantine.checker import ChangeChecker, Violation, same_file
from executor.workspace.quarantine.files import FileSnapshot, snapshot_of
from executor.workspace.quarantine.holding import Reverter
from executor.workspace.quarantine.neighbours import Neighbours
from executor.workspace.quarantine.observer import Observer
from executor.workspace.quarantine.store import Quarantined, QuarantineStore
from executor.workspace.quarantine.trust import MOST_ROUNDS, TrustedState
from executor.workspace.quarantine.watchlist import Watchlist
from executor.workspace.tree import Tree

# In these first rounds, a file that changes under the sweep is looked at again: a person may be saving it.
_PATIENT_ROUNDS = 4
# A look opens each watched file. With more than this, a short command does not wait for one.
_MOST_FILES_AT_START = 32


class Quarantine:
    def __init__(self, tree: Tree, state_folder: str, extra_paths: Iterable[str] = ()) -> None:
        self._tree = tree
        self._store = QuarantineStore(state_folder)
        with self._os_errors_reported():
            os.makedirs(self._store.folder, 0o700, exist_ok=True)
        self._activity = ActivityMarker(self._store.folder)
        self._neighbours = Neighbours(tree, self._activity)
        self._state = TrustedState(tree, self._store, extra_paths)
        self._files = self._state.files
        self._observer = Observer(self._state, self._activity)
        self._reverter = Reverter(self._state)
        self._has_checked_copies = False
        self._edits = EditNotes(tree.root, state_folder)

    def arm(self) -> None:
        """From now on, changes may be the sandbox's, even if this process dies."""
        with self._os_errors_reported():
            if not self._activity.armed:
                self._observer.read_changes()
                # The person may have worked since the last look, as while they were asked for approval.
                has_changed = self._observer.refs_moved or not self._state.watchlist
                if has_changed and not self._activity.others().armed:
                    self._reconcile(None)
                self._observer.start()
            self._activity.arm()
            self._neighbours.announce()
        if len(self._store.trusted) <= _MOST_FILES_AT_START:
            self.observe()

    def disarm(self) -> None:
        """Call after a sweep that no sandbox process outlived."""
        if self._state.watchlist:
            self._activity.disarm()

    def close(self) -> None:
        self._activity.close()
        self._neighbours.close()

    def accept_outside_edits(self) -> tuple[Quarantined, ...]:
        """Trust the workspace as it is. If any sandbox may have written to it unswept, sweep instead."""
        return self._reconcile(SandboxWrites() if self._activity.armed else None)

    def observe(self) -> None:
        """Note how the watched files are now, so that a later sweep can date their changes.

        Call whenever the sandbox has gone quiet. It changes nothing, and does not need the workspace's lock.
        """
        if self._activity.armed:
            # A look that fails only leaves the next change with a longer span.
            with suppress(OSError, WorkspaceError):
                self._observer.look()
                if not self._state.watchlist:
                    self._neighbours.look()

    def sweep(
        self,
        *,
        reread: bool = False,
        could_have_written: CouldHaveWritten = at_any_time,
        on_copy: bool = False,
    ) -> tuple[Quarantined, ...]:
        """Hold each change that may be the sandbox's and may do harm, and trust the rest.

        `reread` is for live jobs: a file that one has mapped changes with no event. `could_have_written` is
        asked about spans as far back as `arm`. `on_copy` says that the sandbox has no file here open.
        """
        if reread and not self._state.reads_as_before():
            self._state.watchlist = None
        held = self._reconcile(SandboxWrites(could_have_written, on_copy))
        if reread:
            self.observe()
        return held

    def judge_undo(
        self,
        undo: Callable[[], LogEntry],
        *,
        could_have_written: CouldHaveWritten = at_any_time,
        on_copy: bool = False,
    ) -> LogEntry:
        """Treat an undo as a command: by bringing back a HEAD file, it can complete what another planted."""
        was_armed = self._activity.armed
        jobs = SandboxWrites(could_have_written, on_copy) if was_armed else SandboxWrites(at_no_time)
        held = self._reconcile(jobs if was_armed else None)
        self.arm()
        self.observe()
        writes = SandboxWrites()
        try:
            entry = undo()
            writes = jobs.and_changes(entry.changes)
        finally:
            held += self._reconcile(writes)
            if not was_armed:
                self.disarm()
        self.observe()
        return replace(entry, notes=(*entry.notes, *dict.fromkeys(item.notice for item in held)))

    def release(self, item: Quarantined) -> tuple[Quarantined, ...]:
        """Apply a held change and trust it. Returns what that displaced or brought into use, now held."""
        held = list(self.accept_outside_edits())
        path = os.fsencode(item.path)
        with self._os_errors_reported(), self._files.unlocked():
            self._store.load()
            if item.id not in {waiting.id for waiting in self._store.held()}:
                raise InputError(f"{item.id} is no longer in quarantine")
            if obstacle := self._files.obstacle(path):
                raise WorkspaceError(f"cannot release {item.path}: {os.fsdecode(obstacle)} is not a folder")
            current = self._files.read(path)
            released = self._released(item, current)
            known = [version.digest for version in (item.put_back, item.version) if version]
            if current and not item.partial and (current.version.digest not in known or item.aside):
                held += self._reverter.hold(
                    path, current, Violation(f"releasing {item.id} replaced it"), None
                )
            if item.aside:
                self._files.rename(os.fsencode(item.aside), path)
            else:
                self._files.replace(path, released)
            self._observer.read_changes()
            watch = self._state.scan().watched.get(path)
            self._state.trust(path, watch, self._files.read(path) if watch else None, by_person=True)
            self._store.save()
            self._store.forget([item])
        self._state.watchlist = None
        return (*held, *self.sweep(reread=True))

    def _released(self, item: Quarantined, current: FileSnapshot | None) -> FileSnapshot | None:
        if item.version is None:
            return None
        content = self._store.held_content(item)
        if item.partial and current:
            if not current.version.is_text:
                raise WorkspaceError(f"cannot add settings to {item.path}: it is not a plain file")
            return snapshot_of(
                current.version.mode, with_settings(current.content, GitConfig(content).settings)
            )
        return FileSnapshot(item.version, content)

    def _reconcile(self, writes: SandboxWrites | None) -> tuple[Quarantined, ...]:
        """`writes` is None if this sandbox has not run since the last sweep."""
        self._observer.read_changes()
        if self._state.watchlist and self._observer.refs_moved:
            with self._os_errors_reported():
                others = self._activity.others()
                watchlist = self._observer.survey(writes, others)
                if others.dead:
                    # Until a sweep forgets them, no ref counts as a person's.
                    self._state.watchlist = None
                elif self._state.watchlist:
                    self._observer.note_heads(watchlist)
        if self._state.watchlist and not (self._tree.unreadable and self._files.has_locked_folders()):
            return ()
        self._state.watchlist = None
        with self._os_errors_reported(), self._files.unlocked():
            others = self._activity.others()
            self._load(others)
            suspect = not self._store.is_new and (writes is not None or others.armed)
            if suspect and writes is None:
                self._observer.trust_later_edits(others)
            held, watchlist = self._settle(writes, others, suspect)
            self._activity.forget(others.dead)
            self._state.watchlist = watchlist
            self._observer.settled(watchlist)
        return held

    def _load(self, others: OtherSandboxes) -> None:
        store = self._store
        store.load()
        if store.is_new and others.armed:
            raise WorkspaceError(
                f"the record of trusted files in {store.folder} is missing, and a sandbox may have planted "
                "one. Close other sandboxes, check the workspace's hooks and settings by hand, then delete "
                "the files named armed-* in that folder to trust them as they are."
            )
        self._observer.is_first_use = not store.has_been_used
        if not self._has_checked_copies:
            self._state.mend_copies()
            self._has_checked_copies = True
        self._state.adopt_policies()
        self._state.adopt_roots()

    def _settle(
        self, writes: SandboxWrites | None, others: OtherSandboxes, suspect: bool
    ) -> tuple[tuple[Quarantined, ...], Watchlist]:
        """Go round until the workspace is in a trusted state."""
        held: dict[str, Quarantined] = {}
        timed = writes if self._observer.is_timed(writes) else None
        checker = None
        # What an agent's file tool wrote on the host is no more a person's than what its command wrote.
        edited = {} if self._store.is_new else self._edits.written(surely=False)
        shared = set() if self._store.is_new else self._neighbours.take_busy_roots()
        timed = timed and timed.and_paths({*edited, *shared})

        def checker_for(path: bytes) -> ChangeChecker | None:
            is_shared = self._tree.root_of(path) in shared
            return checker if suspect or is_shared or self._follows_from(path, edited) else None

        for number in range(MOST_ROUNDS):
            watchlist = self._observer.survey(writes, others)
            if suspect or edited or shared:
                checker = checker or self._observer.checker()
                if timed and self._observer.trust_persons_edits(watchlist, timed, checker):
                    checker, watchlist = self._observer.checker(), self._state.scan()
            patient = timed is not None and number < _PATIENT_ROUNDS
            if not self._resolve_differences(watchlist, checker_for, held, patient):
                self._store.save()
                return tuple(held.values()), watchlist
        self._store.save()
        raise WorkspaceError(
            "a process keeps changing files that the host runs by itself: "
            + ", ".join(sorted({item.path for item in held.values()}))
        )

    def _follows_from(self, path: bytes, edited: dict[bytes, int]) -> bool:
        """Whether it was edited, or is older than the edits, which then brought it into use."""
        entry = self._tree.get(path)
        return path in edited or (entry is not None and entry.ctime_ns < min(edited.values(), default=0))

    def _resolve_differences(
        self,
        watchlist: Watchlist,
        checker_for: Callable[[bytes], ChangeChecker | None],
        held: dict[str, Quarantined],
        patient: bool,
    ) -> bool:
        """Deal with each difference from the trusted state. False if there was none."""
        trusted = self._store.trusted
        differing = [
            (path, watch)
            for path, watch in sorted(watchlist.watched.items())
            if not self._state.is_trusted(path) or trusted[path].watch.kind is not watch.kind
        ]
        for path, watch in differing:
            self._state.versions.pop(path, None)
            found = self._files.read(path)
            if found is None or (patient and not self._observer.is_as_last_seen(path, found.version)):
                continue
            was, checker = trusted.get(path), checker_for(path)
            unchanged = was and same_file(found.version, was.version, watch.kind)
            if checker and not unchanged and (violation := checker.violation(path, watch, found)):
                held.update((item.id, item) for item in self._reverter.revert(path, watch, found, violation))
            else:
                self._state.trust(path, watch, found, by_person=checker is None)
        # Only now, as a file is off the watchlist while the link or setting that leads to it is in doubt.
        lost = [] if differing else sorted(self._state.in_sight().keys() - watchlist.watched.keys())
        held_paths = {os.fsencode(item.path) for item in held.values()}
        for path in lost:
            if patient and not self._observer.is_as_last_seen(path, self._state.version(path)):
                continue
            checker = checker_for(path)
            if checker and self._reverter.must_come_back(path, held_paths, checker):
                held.update((item.id, item) for item in self._reverter.bring_back(path))
            else:
                self._state.trust(path, None, None, by_person=checker is None)
        return bool(differing or lost)

    @contextmanager
    def _os_errors_reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WorkspaceError(
                f"cannot guard the files in {self._tree.root} that the host runs by itself: "
                f"{error}{way_forward(error)}"
            ) from error
