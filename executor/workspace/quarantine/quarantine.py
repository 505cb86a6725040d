"""Keeps the files that the host runs by itself in their trusted state, and holds every other version.

Invariant: a version is in the store before it leaves the workspace. The caller holds the workspace's lock.
"""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from executor.git.config import GitConfig, with_settings
from executor.model.changes import LogEntry
from executor.model.errors import InputError, WorkspaceError, way_forward
from executor.workspace.quarantine.activity import ActivityMarker, OtherSandboxes
from executor.workspace.quarantine.authorship import (
    ChangeTimer,
    CouldHaveWritten,
    SandboxWrites,
    at_any_time,
    at_no_time,
)
from executor.workspace.quarantine.branches import branch_tips
from executor.workspace.quarantine.checker import ChangeChecker, Violation, same_file
from executor.workspace.quarantine.files import (
    SET_ASIDE,
    FileSnapshot,
    FileVersion,
    WatchedFiles,
    snapshot_of,
)
from executor.workspace.quarantine.rules import RESTRICTIONS, FileKind, fold, is_anchor
from executor.workspace.quarantine.sightings import Sighting, Sightings
from executor.workspace.quarantine.store import ID_LENGTH, Quarantined, QuarantineStore, TrustedFile, Watch
from executor.workspace.quarantine.watchlist import Watchlist, location_of
from executor.workspace.tree import ROOT, Tree, ancestors

# Each round follows one more link or include. Only a job that keeps writing uses them all.
_MOST_ROUNDS = 64
# In these first rounds, a file that changes under the sweep is looked at again: a person may be saving it.
_PATIENT_ROUNDS = 4
_MOST_DISPLACED = 500


def _id_of(path: bytes, version: FileVersion | None) -> str:
    """The same change gets the same id, so a job that repeats it cannot fill the list.

    Stored ids are digests of the text below, so it cannot change.
    """
    fields = version and "Version(mode={!r}, digest={!r}, copied={!r})".format(*version)
    return hashlib.sha256(f"({path!r}, {fields})".encode()).hexdigest()[:ID_LENGTH]


class Quarantine:
    def __init__(self, tree: Tree, state_folder: str, extra_paths: Iterable[str] = ()) -> None:
        self._tree = tree
        self._store = QuarantineStore(state_folder)
        with self._os_errors_reported():
            os.makedirs(self._store.folder, 0o700, exist_ok=True)
        self._files = WatchedFiles(tree, self._store.folder)
        self._activity = ActivityMarker(self._store.folder)
        self._policies = set(map(os.fsencode, extra_paths))
        self._cursor = tree.cursor()
        self._anchors = {path for path in tree if is_anchor(fold(path.rpartition(b"/")[2]))}
        self._versions: dict[bytes, FileVersion | None] = {}
        # None whenever the workspace may differ from the trusted state.
        self._watchlist: Watchlist | None = None
        self._timer = ChangeTimer(tree)
        self._sightings = Sightings()

    def arm(self) -> None:
        """From now on, changes may be the sandbox's, even if this process dies."""
        with self._os_errors_reported():
            if not self._activity.armed:
                self._read_changes()
                if not (self._watchlist or self._activity.others().armed):
                    self._reconcile(None)
                self._timer.restart()
            self._activity.arm()
        self.observe()

    def disarm(self) -> None:
        """Call after a sweep that no sandbox process outlived."""
        if self._watchlist:
            self._activity.disarm()

    def close(self) -> None:
        self._activity.close()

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
                self._look()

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
        if reread and not self._reads_as_before():
            self._watchlist = None
        held = self._reconcile(SandboxWrites(could_have_written, on_copy))
        if reread:
            self.observe()
        return held

    def _reads_as_before(self) -> bool:
        known, self._versions = self._versions, {}
        with suppress(OSError):
            if self._watchlist:
                return all(
                    path in known and self._version(path) == known[path] for path in self._watchlist.watched
                )
        return False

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
                held += self._hold(path, current, Violation(f"releasing {item.id} replaced it"), None)
            if item.aside:
                self._files.rename(os.fsencode(item.aside), path)
            else:
                self._files.replace(path, released)
            self._read_changes()
            watch = self._scan().watched.get(path)
            self._trust(path, watch, self._files.read(path) if watch else None, by_person=True)
            self._store.save()
            self._store.forget([item])
        self._watchlist = None
        return (*held, *self.sweep(reread=True))

    def _released(self, item: Quarantined, current: FileSnapshot | None) -> FileSnapshot | None:
        if item.version is None:
            return None
        content = self._store.content(item.version)
        if item.partial and current:
            if not current.version.is_text:
                raise WorkspaceError(f"cannot add settings to {item.path}: it is not a plain file")
            return snapshot_of(
                current.version.mode, with_settings(current.content, GitConfig(content).settings)
            )
        return FileSnapshot(item.version, content)

    def _reconcile(self, writes: SandboxWrites | None) -> tuple[Quarantined, ...]:
        """`writes` is None if this sandbox has not run since the last sweep."""
        self._read_changes()
        if self._watchlist and not (self._tree.unreadable and self._files.has_locked_folders()):
            return ()
        self._watchlist = None
        held: dict[str, Quarantined] = {}
        with self._os_errors_reported(), self._files.unlocked():
            others = self._activity.others()
            self._store.load()
            self._adopt_policies()
            if self._store.is_new:
                self._store.commits = branch_tips(self._tree)
            suspect = not self._store.is_new and (writes is not None or others.armed)
            if suspect and writes is None:
                self._trust_later_edits(others)
            checker = ChangeChecker(self._tree, self._store) if suspect else None
            timed = writes if writes and writes.can_rule_out and self._activity.armed else None
            for number in range(_MOST_ROUNDS):
                if checker and timed:
                    watchlist = self._look()
                    if self._trust_persons_edits(watchlist, timed, checker):
                        checker, watchlist = ChangeChecker(self._tree, self._store), self._scan()
                else:
                    self._read_changes()
                    watchlist = self._scan()
                patient = timed is not None and number < _PATIENT_ROUNDS
                if not self._resolve_differences(watchlist, checker, held, patient):
                    break
            else:
                self._store.save()
                raise WorkspaceError(
                    "a process keeps changing files that the host runs by itself: "
                    + ", ".join(sorted({item.path for item in held.values()}))
                )
            self._store.save()
            self._activity.forget(others.dead)
            self._watchlist, self._sightings = watchlist, Sightings()
            self._activity.expected = {
                path: (location_of(self._tree, path), entry.ctime_ns)
                for path in self._store.trusted
                if (entry := self._tree.get(path))
            }
        return tuple(held.values())

    def _look(self) -> Watchlist:
        """Note each watched file that is not as the last look left it."""
        started_ns = time.time_ns()
        self._read_changes()
        watchlist = self._watchlist or self._scan()
        watches = (
            {path: sighting.watch for path, sighting in self._sightings.latest.items()}
            | {path: trusted.watch for path, trusted in self._store.trusted.items()}
            | watchlist.watched
        )
        look = self._timer.look(started_ns, watches)
        self._read_changes()
        for path, inode in look.inodes.items():
            if inode and inode.opened_ns != started_ns:
                self._versions.pop(path, None)
        changed = [path for path in watches if not self._is_as_last_seen(path, self._version(path))]
        if changed:
            self._sight({path: watches[path] for path in changed})
        self._timer.advance(look)
        return watchlist

    def _sight(self, watches: dict[bytes, Watch]) -> None:
        self._watchlist = None
        gone_ns = self._activity.others().gone_ns
        snapshots = {path: self._files.read(path) for path in watches}
        # A folder that was renamed into place under the reading must be known before the dating.
        self._read_changes()
        alone = max(gone_ns, self._activity.others().gone_ns) <= self._timer.last.time_ns
        for path, found in snapshots.items():
            is_file = found and not stat.S_ISDIR(found.version.mode)
            span = self._timer.span(path) if alone else None
            self._sightings.add(Sighting(path, watches[path], found if is_file else None, span))
        sighted = {path: (location_of(self._tree, path), -1) for path in watches}
        self._activity.expected = {**self._activity.expected, **sighted}

    def _is_as_last_seen(self, path: bytes, version: FileVersion | None) -> bool:
        if version and stat.S_ISDIR(version.mode):
            version = None
        if sighting := self._sightings.latest.get(path):
            return version == (sighting.found and sighting.found.version)
        trusted = self._store.trusted.get(path)
        if trusted and version:
            return same_file(version, trusted.version, trusted.watch.kind)
        return trusted is None and version is None

    def _trust_persons_edits(self, before: Watchlist, writes: SandboxWrites, checker: ChangeChecker) -> bool:
        """False if there was none."""

        def is_trusted(sighting: Sighting) -> bool:
            trusted = self._store.trusted.get(sighting.path)
            return (trusted and trusted.version) == (sighting.found and sighting.found.version)

        def may_stand(sighting: Sighting) -> bool:
            path, watch, found, _ = sighting
            return not found or is_trusted(sighting) or not checker.violation(path, watch, found)

        edited = False
        for sighting in self._sightings.take_persons(writes, may_stand):
            if not is_trusted(sighting):
                self._trust(sighting.path, sighting.watch, sighting.found, by_person=True)
                self._timer.vouch_for(sighting.path)
                edited = True
        if edited:
            self._trust_what_came_into_use(before, lambda path: self._timer.is_not_the_sandboxs(path, writes))
        return edited

    def _trust_what_came_into_use(self, before: Watchlist, is_persons: Callable[[bytes], bool]) -> None:
        """As a new `core.hooksPath` brings in hooks. The index stands still, so only a person's edit did."""
        known = {*before.watched, *self._store.trusted, *self._sightings.latest}
        for _ in range(_MOST_ROUNDS):
            watched = self._scan().watched
            if not (new := watched.keys() - known):
                break
            known |= new
            for path in new:
                found = self._files.read(path)
                if is_persons(path):
                    self._trust(path, watched[path], found, by_person=True)

    def _trust_later_edits(self, others: OtherSandboxes) -> None:
        """Trust what was written after the last armed sandbox died."""
        before, trusted = self._scan(), self._store.trusted
        for path, watch in ({path: file.watch for path, file in trusted.items()} | before.watched).items():
            # Many a git command rewrites its configuration unseen, with whatever was planted in it.
            if path in others.changed or watch.kind is FileKind.GIT_CONFIG or self._is_trusted(path):
                continue
            found = self._files.read(path)
            if self._timer.changed_after(path, others.gone_ns, is_new=path not in trusted):
                self._trust(path, watch if path in before.watched else None, found, by_person=True)
        self._trust_what_came_into_use(
            before, lambda path: self._timer.changed_after(path, others.gone_ns, is_new=True)
        )

    def _adopt_policies(self) -> None:
        """A policy stays watched when a later sandbox uses another. One that is new to us starts as it is."""
        if new := self._policies - self._store.policies:
            self._store.policies |= new
            for _ in range(_MOST_ROUNDS):
                watched = Watchlist(self._tree, (), new, self._trusted_content).watched
                if not (unknown := watched.keys() - self._store.trusted.keys()):
                    break
                for path in unknown:
                    self._trust(path, watched[path], self._files.read(path), by_person=True)

    def _read_changes(self) -> None:
        self._tree.refresh()
        changed = self._cursor.take()
        if self._activity.armed:
            self._timer.touched |= changed
        for path in changed:
            self._versions.pop(path, None)
            folder, _, name = path.rpartition(b"/")
            name = fold(name)
            # Git rewrites its HEAD files all the time, and only a new or lost one matters.
            if is_anchor(name) and (path in self._tree) != (path in self._anchors):
                self._anchors ^= {path}
                self._watchlist = None
            elif self._watchlist and self._watchlist.depends_on(folder or ROOT, name):
                self._watchlist = None

    def _scan(self) -> Watchlist:
        return Watchlist(self._tree, self._anchors, self._store.policies, self._trusted_content)

    def _version(self, path: bytes) -> FileVersion | None:
        if path not in self._versions:
            found = self._files.read(path)
            self._versions[path] = found and found.version
        return self._versions[path]

    def _is_trusted(self, path: bytes) -> bool:
        trusted = self._store.trusted.get(path)
        version = trusted and self._version(path)
        return bool(trusted and version and same_file(version, trusted.version, trusted.watch.kind))

    def _trusted_content(self, path: bytes) -> bytes | None:
        return self._store.content(self._store.trusted[path].version) if self._is_trusted(path) else None

    def _resolve_differences(
        self, watchlist: Watchlist, checker: ChangeChecker | None, held: dict[str, Quarantined], patient: bool
    ) -> bool:
        """Deal with each difference from the trusted state. False if there was none."""
        trusted = self._store.trusted
        differing = [
            (path, watch)
            for path, watch in sorted(watchlist.watched.items())
            if not self._is_trusted(path) or trusted[path].watch.kind is not watch.kind
        ]
        for path, watch in differing:
            self._versions.pop(path, None)
            found = self._files.read(path)
            if found is None or (patient and not self._is_as_last_seen(path, found.version)):
                continue
            was = trusted.get(path)
            unchanged = was and same_file(found.version, was.version, watch.kind)
            if checker and not unchanged and (violation := checker.violation(path, watch, found)):
                held.update((item.id, item) for item in self._revert(path, watch, found, violation))
            else:
                self._trust(path, watch, found, by_person=checker is None)
        # Only now, as a file is off the watchlist while the link or setting that leads to it is in doubt.
        lost = [] if differing else sorted(trusted.keys() - watchlist.watched.keys())
        held_paths = {os.fsencode(item.path) for item in held.values()}
        for path in lost:
            if patient and not self._is_as_last_seen(path, self._version(path)):
                continue
            if checker and self._must_come_back(path, held_paths):
                held.update((item.id, item) for item in self._bring_back(path))
            else:
                self._trust(path, None, None, by_person=checker is None)
        return bool(differing or lost)

    def _trust(self, path: bytes, watch: Watch | None, found: FileSnapshot | None, by_person: bool) -> None:
        store = self._store
        old = store.trusted.pop(path, None)
        if by_person:
            store.displaced = [(place, trusted) for place, trusted in store.displaced if place != path]
        elif old and (path, old) not in store.displaced:
            store.displaced = [*store.displaced, (path, old)][-_MOST_DISPLACED:]
        if watch and found:
            store.keep(found)
            store.trusted[path] = TrustedFile(found.version, watch)

    def _trusted_copy(self, path: bytes) -> FileSnapshot | None:
        trusted = self._store.trusted.get(path)
        if trusted is None or not trusted.version.copied:
            return None
        return FileSnapshot(trusted.version, self._store.content(trusted.version))

    def _revert(
        self, path: bytes, watch: Watch, found: FileSnapshot, violation: Violation
    ) -> list[Quarantined]:
        held = self._hold(path, found, violation, violation.mended or self._trusted_copy(path))
        if violation.mended:
            self._trust(path, watch, violation.mended, by_person=False)
        return held

    def _must_come_back(self, path: bytes, held_paths: set[bytes]) -> bool:
        """A deletion runs nothing. It counts if it lifts a restriction, or made room for something held."""
        version, watch = self._store.trusted[path]
        entry = self._tree.get(path)
        if not version.copied or (entry and not entry.is_folder):
            return False
        if watch.kind in RESTRICTIONS:
            return watch.project == ROOT or bool(self._tree.children(watch.project))
        return not held_paths.isdisjoint(ancestors(path))

    def _bring_back(self, path: bytes) -> list[Quarantined]:
        kind = self._store.trusted[path].watch.kind
        held = []
        obstacle = self._files.obstacle(path) or path
        if in_the_way := self._files.read(obstacle):
            violation = Violation(f"it took the place of {os.fsdecode(path)}, which is {kind}")
            held += self._hold(obstacle, in_the_way, violation, None)
        if kind in RESTRICTIONS:
            violation = Violation(f"it is {kind}, and was deleted")
            return held + self._hold(path, None, violation, self._trusted_copy(path))
        self._files.replace(path, self._trusted_copy(path))
        return held

    def _hold(
        self, path: bytes, found: FileSnapshot | None, violation: Violation, put_back: FileSnapshot | None
    ) -> list[Quarantined]:
        held = [self._record(path, violation.removed or found, violation, put_back)]
        if held[0].aside:
            self._files.rename(path, os.fsencode(held[0].aside))
        last = self._files.replace(path, put_back)
        if last and last.version.copied and not (found and found.content == last.content):
            held.append(self._record(path, last, Violation("it changed again while being removed"), put_back))
        return held

    def _record(
        self, path: bytes, found: FileSnapshot | None, violation: Violation, put_back: FileSnapshot | None
    ) -> Quarantined:
        version = found and found.version
        name = _id_of(path, version)
        aside = None
        if version and not version.copied:
            aside = os.path.join(os.path.dirname(path), name.encode() + SET_ASIDE)
        for copy in filter(None, (found, put_back)):
            self._store.keep(copy)
        item = Quarantined(
            id=name,
            path=os.fsdecode(path),
            reason=violation.reason,
            time=time.time(),
            version=version,
            put_back=put_back and put_back.version,
            partial=violation.removed is not None,
            aside=os.fsdecode(aside) if aside else None,
        )
        self._store.hold(item)
        return item

    @contextmanager
    def _os_errors_reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WorkspaceError(
                f"cannot guard the files in {self._tree.root} that the host runs by itself: {error}{way_forward(error)}"
            ) from error
