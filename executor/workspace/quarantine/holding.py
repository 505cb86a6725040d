"""Takes a version out of the workspace, and puts the trusted one back.

Invariant: a version is in the store before it leaves the workspace.
"""

import hashlib
import os
import time

from executor.workspace.quarantine.checker import ChangeChecker, Violation
from executor.workspace.quarantine.files import SET_ASIDE, FileSnapshot, FileVersion
from executor.workspace.quarantine.rules import RESTRICTIONS
from executor.workspace.quarantine.store import ID_LENGTH, Quarantined, Watch
from executor.workspace.quarantine.trust import TrustedState
from executor.workspace.tree import ancestors

_NO_COPY = "; there is no copy of the trusted version, which `executor undo` brings back"


def _id_of(path: bytes, version: FileVersion | None) -> str:
    """The same change gets the same id, so a job that repeats it cannot fill the list.

    Stored ids are digests of the text below, so it cannot change.
    """
    fields = version and "Version(mode={!r}, digest={!r}, copied={!r})".format(*version)
    return hashlib.sha256(f"({path!r}, {fields})".encode()).hexdigest()[:ID_LENGTH]


class Reverter:
    def __init__(self, state: TrustedState) -> None:
        self._state = state
        self._tree, self._store, self._files = state.tree, state.store, state.files

    def revert(
        self, path: bytes, watch: Watch, found: FileSnapshot, violation: Violation
    ) -> list[Quarantined]:
        put_back = violation.mended or self._state.trusted_copy(path)
        if put_back is None and path in self._store.trusted:
            violation = violation._replace(reason=violation.reason + _NO_COPY)
        held = self.hold(path, found, violation, put_back)
        if violation.mended:
            self._state.trust(path, watch, violation.mended, by_person=False)
        return held

    def must_come_back(self, path: bytes, held_paths: set[bytes], checker: ChangeChecker) -> bool:
        """A deletion runs nothing. It counts if it lifts a restriction, or made room for something held."""
        version, watch = self._store.trusted[path]
        entry = self._tree.get(path)
        if not version.copied or (entry and not entry.is_folder):
            return False
        if watch.kind in RESTRICTIONS:
            has_project = watch.project in self._tree.roots or bool(self._tree.children(watch.project))
            return has_project and not checker.may_be_deleted(path, watch)
        return not held_paths.isdisjoint(ancestors(path))

    def bring_back(self, path: bytes) -> list[Quarantined]:
        kind = self._store.trusted[path].watch.kind
        held = []
        obstacle = self._files.obstacle(path) or path
        if in_the_way := self._files.read(obstacle):
            violation = Violation(f"it took the place of {os.fsdecode(path)}, which is {kind}")
            held += self.hold(obstacle, in_the_way, violation, None)
        put_back = self._state.trusted_copy(path)
        if put_back is None:
            self._state.trust(path, None, None, by_person=False)
        if kind in RESTRICTIONS:
            violation = Violation(f"it is {kind}, and was deleted" + ("" if put_back else _NO_COPY))
            return held + self.hold(path, None, violation, put_back)
        self._files.replace(path, put_back)
        return held

    def hold(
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
