"""Looks at the watched files and the refs while a sandbox runs, and trusts what a person did to them."""

import stat
import time
from collections.abc import Callable

from executor.workspace.quarantine.activity import ActivityMarker, OtherSandboxes
from executor.workspace.quarantine.authorship import ChangeTimer, SandboxWrites
from executor.workspace.quarantine.checker import ChangeChecker, same_file
from executor.workspace.quarantine.files import FileSnapshot, FileVersion
from executor.workspace.quarantine.refs import RefFile, RefTracker
from executor.workspace.quarantine.rules import FileKind
from executor.workspace.quarantine.sightings import Sighting, Sightings
from executor.workspace.quarantine.store import Watch
from executor.workspace.quarantine.trust import MOST_ROUNDS, TrustedState
from executor.workspace.quarantine.watchlist import Watchlist, location_of, repository_at

_MOST_FIRST_TIPS = 500
_TRUNCATION_SECONDS = 0.5


class Observer:
    def __init__(self, state: TrustedState, activity: ActivityMarker) -> None:
        self._state = state
        self._tree, self._store, self._files = state.tree, state.store, state.files
        self._activity = activity
        self._timer = ChangeTimer(state.tree)
        self._sightings = Sightings()
        self._refs = RefTracker(state.tree, state.store.folder)
        # The commit that each working tree had checked out at the last sweep.
        self._heads: dict[bytes, str] = {}
        # No sandbox has ever opened the workspace, so every ref is a person's.
        self.is_first_use = False

    @property
    def refs_moved(self) -> bool:
        watchlist = self._state.watchlist
        return self._refs.has_news or (watchlist is not None and watchlist.git_folders != self._refs.folders)

    def start(self) -> None:
        """Call before the sandbox's first process can write."""
        self._timer.restart()

    def read_changes(self) -> None:
        changed = self._state.read_changes()
        self._refs.note(changed)
        if self._activity.armed:
            self._timer.touched |= changed

    def settled(self, watchlist: Watchlist) -> None:
        """Call when a sweep has left the workspace in a trusted state."""
        self._sightings = Sightings()
        self.note_heads(watchlist)
        self._activity.expected = {
            path: (location_of(self._tree, path), entry.ctime_ns)
            for path in self._store.trusted
            if (entry := self._tree.get(path))
        }

    def look(self) -> None:
        """Note each watched file that is not as the last look left it."""
        started_ns = time.time_ns()
        self.read_changes()
        watchlist = self._state.watchlist or self._state.scan()
        watches = (
            {path: sighting.watch for path, sighting in self._sightings.latest.items()}
            | {path: trusted.watch for path, trusted in self._state.in_sight().items()}
            | watchlist.watched
        )
        look = self._timer.look(started_ns, watches)
        self.read_changes()
        for path, inode in look.inodes.items():
            if inode and inode.opened_ns != started_ns:
                self._state.versions.pop(path, None)
        changed = [path for path in watches if not self.is_as_last_seen(path, self._state.version(path))]
        if changed or self.refs_moved or not self._state.watchlist:
            self._sight({path: watches[path] for path in changed}, watchlist)
        self._timer.advance(look)

    def _sight(self, watches: dict[bytes, Watch], watchlist: Watchlist) -> None:
        if watches:
            self._state.watchlist = None
        gone_ns = self._activity.others().gone_ns
        snapshots = {path: self._read_settled(path) for path in watches}
        ref_files = self._refs.read(watchlist.git_folders)
        # A folder that was renamed into place under the reading must be known before the dating.
        self.read_changes()
        alone = max(gone_ns, self._activity.others().gone_ns) <= self._timer.last.time_ns
        self._refs.unlogged += [
            file._replace(span=self._timer.span(file.path) if alone else None) for file in ref_files
        ]
        for path, found in snapshots.items():
            is_file = found and not stat.S_ISDIR(found.version.mode)
            span = self._timer.span(path) if alone else None
            self._sightings.add(Sighting(path, watches[path], found if is_file else None, span))
        sighted = {path: (location_of(self._tree, path), -1) for path in watches}
        self._activity.expected = {**self._activity.expected, **sighted}

    def _read_settled(self, path: bytes) -> FileSnapshot | None:
        """A save in place empties the file some time before the kernel dates that, and raises the event."""
        deadline = time.monotonic() + _TRUNCATION_SECONDS
        while (found := self._files.read(path)) and not found.content and path not in self._timer.touched:
            if not stat.S_ISREG(found.version.mode) or time.monotonic() > deadline:
                break
            time.sleep(0.001)
            self.read_changes()
        return found

    def is_as_last_seen(self, path: bytes, version: FileVersion | None) -> bool:
        if version and stat.S_ISDIR(version.mode):
            version = None
        if sighting := self._sightings.latest.get(path):
            return version == (sighting.found and sighting.found.version)
        trusted = self._store.trusted.get(path)
        if trusted and version:
            return same_file(version, trusted.version, trusted.watch.kind)
        return trusted is None and version is None

    def trust_persons_edits(self, before: Watchlist, writes: SandboxWrites, checker: ChangeChecker) -> bool:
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
                self._state.trust(sighting.path, sighting.watch, sighting.found, by_person=True)
                self._timer.vouch_for(sighting.path)
                edited = True
        if edited:
            self._trust_what_came_into_use(before, lambda path: self._timer.is_not_the_sandboxs(path, writes))
        return edited

    def _trust_what_came_into_use(self, before: Watchlist, is_persons: Callable[[bytes], bool]) -> None:
        """As a new `core.hooksPath` brings in hooks. The index stands still, so only a person's edit did."""
        known = {*before.watched, *self._store.trusted, *self._sightings.latest}
        for _ in range(MOST_ROUNDS):
            watched = self._state.scan().watched
            if not (new := watched.keys() - known):
                break
            known |= new
            for path in new:
                found = self._files.read(path)
                if is_persons(path):
                    self._state.trust(path, watched[path], found, by_person=True)

    def trust_later_edits(self, others: OtherSandboxes) -> None:
        """Trust what was written after the last armed sandbox died."""
        before, trusted = self._state.scan(), self._state.in_sight()
        for path, watch in ({path: file.watch for path, file in trusted.items()} | before.watched).items():
            # Many a git command rewrites its configuration unseen, with whatever was planted in it.
            if path in others.changed or watch.kind is FileKind.GIT_CONFIG or self._state.is_trusted(path):
                continue
            found = self._files.read(path)
            if self._timer.changed_after(path, others.gone_ns, is_new=path not in trusted):
                self._state.trust(path, watch if path in before.watched else None, found, by_person=True)
        self._trust_what_came_into_use(
            before, lambda path: self._timer.changed_after(path, others.gone_ns, is_new=True)
        )

    def is_timed(self, writes: SandboxWrites | None) -> bool:
        return writes is not None and writes.can_rule_out and self._activity.armed

    def checker(self) -> ChangeChecker:
        self._refs.log.load()
        return ChangeChecker(self._tree, self._store, self._refs.log.tips, self._heads)

    def survey(self, writes: SandboxWrites | None, others: OtherSandboxes) -> Watchlist:
        """Find what is watched now, and log who moved which ref."""
        if self.is_timed(writes):
            self.look()
        else:
            self.read_changes()
        # Last, so that every change that has been taken in is on it.
        watchlist = self._state.watchlist or self._state.scan()
        if not self.is_timed(writes):
            self._refs.unlogged += self._refs.read(watchlist.git_folders)

        def is_persons(file: RefFile) -> bool:
            if writes:
                return writes.rule_out(file.span)
            # After a death only a fetch counts: a person's commit may lie on top of the sandbox's.
            return not others.armed or (
                b"refs/remotes/" in file.path and self._timer.changed_after(file.path, others.gone_ns, True)
            )

        if self.is_first_use:
            self._refs.record(is_persons, None)
            tips = [tip.decode() for tip, by_person in self._refs.log.tips.items() if by_person]
            self._store.commits, self.is_first_use = tips[:_MOST_FIRST_TIPS], False
        elif self._refs.unlogged:
            self._refs.record(is_persons, [tip.encode() for tip in self._store.commits])
        return watchlist

    def note_heads(self, watchlist: Watchlist) -> None:
        self._heads = {top: repository_at(self._tree, top).tip("HEAD") for top in watchlist.working_trees}
