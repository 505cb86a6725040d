"""Telling the journal and the quarantine what a sandbox wrote, in whichever way that can be known.

A guest that listens makes its own claims. For a copy, the host claims each path as it takes it back, for
the action that the guest heard. With neither, only the paths that a command names are certain.
"""

import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from executor.model.errors import SandboxLost
from executor.shell import notices
from executor.shell.notices import Outbox
from executor.shell.persistent import PersistentShell
from executor.util.spelling import folded
from executor.workspace.journal import Journal, LiveJobs
from executor.workspace.quarantine import Quarantine, Quarantined
from executor.workspace.tree import ancestors

# Past this size, the file of claims is rewritten without those that the journal has acted on.
_CLAIM_BYTES = 256 << 10


class WriteAttribution:
    """The caller holds the workspace's lock."""

    def __init__(
        self, journal: Journal, quarantine: Quarantine, shell: PersistentShell, outbox: Outbox
    ) -> None:
        self._journal = journal
        self._quarantine = quarantine
        self._shell = shell
        self._outbox = outbox
        self._tree = journal.tree
        self._claims = shell.claims = journal.open_claims()
        # Who answers for what no guest has claimed: the running action, or else the last that started a job.
        self._running: str | None = None
        self._last_with_jobs = ""
        # The actions that may have left a process behind. A copy's guest can name no other.
        self._with_jobs: set[str] = set()
        # What came back from a copy since the last sweep.
        self._taken: set[bytes] = set()
        self._could_hear = True
        self._observe_at = 0.0

    def live_jobs(self) -> LiveJobs:
        shell = self._shell
        if shell.sandbox and shell.may_write_unseen:
            numbers = frozenset(job.id for job in shell.running_jobs if shell.busy)
            return LiveJobs(shell.busy, shell.sandbox.host_pids(), numbers)
        return LiveJobs()

    @contextmanager
    def of_action(self, action_id: str, named_writes: Callable[[], Collection[bytes]]) -> Iterator[None]:
        shell, sandbox = self._shell, self._shell.sandbox
        assert sandbox
        self._running, earlier_jobs = action_id, {job.id for job in shell.running_jobs if shell.busy}
        self._could_hear = sandbox.is_listening or shell.has_copy
        certain = () if self._could_hear else self._claim_named(action_id, named_writes)
        try:
            yield
        finally:
            self._running = None
            self._with_jobs.add(action_id)
            if not shell.busy:
                self._with_jobs.clear()
            if shell.busy and not (earlier_jobs and earlier_jobs >= {job.id for job in shell.running_jobs}):
                self._last_with_jobs = action_id
            self._claims.read()
            if action_id in self._claims.missed:
                certain = self._claim_named(action_id, named_writes)
            if certain:
                self._claims.settle(action_id, certain, self._tree)
            if action_id in self._claims.missed or not self._could_hear:
                self._outbox.notices.append(notices.NOT_HEARD)

    def _claim_named(
        self, action_id: str, named_writes: Callable[[], Collection[bytes]]
    ) -> Collection[bytes]:
        paths = [path for path in named_writes() if self._tree.root_of(path)]
        self._claims.claim(action_id, paths, with_folders=True)
        return paths

    def answer_guest(self) -> None:
        """Deal with what a listening guest has said unasked."""
        if sandbox := self._shell.sandbox:
            link = sandbox.link
            if link.went_quiet and (started := time.monotonic()) >= self._observe_at:
                self._quarantine.observe()
                # A build that goes quiet all the time must not keep a core busy here.
                self._observe_at = started + 5 * (time.monotonic() - started)
            link.went_quiet = False
            if link.unsaved:
                self._journal.save(link.unsaved, self.live_jobs())
                link.saved()

    def take_from_copy(self, at_rest: bool = False) -> SandboxLost | None:
        """Put a remote sandbox's changes into the workspace, once the journal has all that they may replace."""
        if not self._shell.has_copy:
            return None
        self._journal.save((), self.live_jobs())
        in_hand = self._running or self._last_with_jobs
        owners: dict[bytes, str] = {}

        def claim(path: bytes, writer: str) -> None:
            if path not in owners:
                owners[path] = writer if writer in self._with_jobs else in_hand
                self._claims.claim(owners[path], [path])

        try:
            return self._shell.take_changes(at_rest, claim)
        finally:
            self._taken.update(map(folded, owners))
            for owner in {in_hand, *owners.values()}:
                self._claims.settle(owner, [path for path in owners if owners[path] == owner], self._tree)

    def sweep(self) -> tuple[Quarantined, ...]:
        """What the quarantine puts back goes with the change that it takes away."""
        on_copy = self._shell.is_remote
        held = self._quarantine.sweep(
            reread=self._shell.may_write_unseen, could_have_written=self._could_have_written, on_copy=on_copy
        )
        self._taken = set()
        for item in held:
            self._claims.read()
            path = os.fsencode(item.path)
            if found := self._claims.about(path, 0):
                paths = [path, os.fsencode(item.aside)] if item.aside else [path]
                self._claims.settle(found[0].owner, paths, self._tree)
        return held

    def _could_have_written(self, path: bytes, since_ns: int, until_ns: int) -> bool:
        if self._shell.is_remote:
            # The disk may store a name in another form than it was given in.
            return not self._taken.isdisjoint(map(folded, (path, *ancestors(path))))
        return not self._could_hear or self._claims.was_calling(since_ns, until_ns)

    def is_claimed(self, path: str) -> bool:
        """Whether the sandbox is said to have changed the path since the journal last looked."""
        return not self._could_hear or self._claims.about(os.fsencode(path), 0) is not None

    @property
    def are_many(self) -> bool:
        return self._claims.size > _CLAIM_BYTES

    def forget_recorded(self) -> None:
        """Call once the journal is up to date."""
        if self.are_many:
            sandbox = self._shell.sandbox
            if self._shell.is_remote or not (sandbox and sandbox.is_listening):
                self._claims.clear()
                return
            try:
                sandbox.link.request(b"rewrite claims")
            except SandboxLost:
                self._shell.abandon("it died")
