"""The workspace around each action: hide what is secret, record what changes, hold back what the host runs."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from executor.model.changes import Change, Coverage, JournalLimits, LogEntry
from executor.model.errors import JournalError, SandboxLost
from executor.model.plan import Plan
from executor.model.result import Action
from executor.model.spec import Progress
from executor.policy.capabilities import guarded_tags
from executor.policy.schema import Policy
from executor.secrets.redaction import Redactor, secrets_in_environment
from executor.shell import notices
from executor.shell.execution import Ending, Execution, GuestEvent
from executor.shell.exposure import SecretWatch
from executor.shell.host_mounts import HostMounts
from executor.shell.live_exchange import LiveExchange
from executor.shell.mounts import keeping_covers_of, plan_mounts
from executor.shell.notices import Outbox
from executor.shell.persistent import PersistentShell
from executor.shell.writes import WriteAttribution
from executor.workspace.earlier_roots import recover_earlier_roots
from executor.workspace.hiding import Hider
from executor.workspace.journal import Journal
from executor.workspace.journal.lock import Sleep, WorkspaceBusy
from executor.workspace.journal.selection import Paths
from executor.workspace.layout import MountPlan
from executor.workspace.quarantine import Quarantine, Quarantined
from executor.workspace.state import workspace_state

# A workspace this small is saved while the guest boots. A larger one waits for the first action.
_SMALL_FILES, _SMALL_BYTES = 1000, 16 << 20
# It gives the actions that still have a process, too.
RunUnlocked = Callable[[], tuple[Execution, Collection[str]]]


class ReadOnlyWorkspace:
    """There is only hiding to do."""

    def __init__(self, hider: Hider, shell: PersistentShell) -> None:
        self._tree = hider.tree
        self._hider = hider
        self._shell = shell
        self._host_mounts = HostMounts(
            tuple(root for tree in hider.trees for root in (tree.root, *tree.extra_roots))
        )
        self._secrets = SecretWatch(hider, shell)
        self._exchange = LiveExchange(hider, shell, self._take_written)
        self.coverage = Coverage()

    def close(self) -> None:
        self._host_mounts.close()
        self._shell.end(None)

    def prepare(self) -> None:
        """Work that can be done while the first sandbox boots."""

    @contextmanager
    def locked(self, sleep: Sleep) -> Iterator[None]:
        """`sleep` is how to wait while another process has the workspace."""
        self.catch_up()
        yield

    def catch_up(self) -> None:
        """Take in what has changed since the last look."""
        self.hide_secrets()

    def _notice_new_mounts(self) -> None:
        if self._host_mounts.changed():
            self._shell.must_restart(
                "the workspace was replaced, or a file system was mounted or unmounted in it"
            )
            for tree in self._hider.trees:
                tree.rescan()

    def hide_secrets(self) -> None:
        """Find new secrets and sockets, and end the jobs that could reach one."""
        try:
            self._notice_new_mounts()
            self._secrets.between_commands(self._take_written)
        except BaseException:
            self._shell.stop("the workspace could not be watched")
            raise

    def _take_written(self) -> Collection[bytes]:
        """The paths that the sandbox has written since the last call. What it wrote is no secret from it."""
        return ()

    def attend(self) -> str | None:
        """While a command runs. A sentence stops it, and says why."""
        self._exchange.when_due(lambda: None)
        return self._secrets.in_command(lambda path: False, self._take_written)

    def mount_plan(self, plan: Plan | None) -> MountPlan:
        """For a plan that the gate has let through."""
        in_use = self._shell.mount_plan if self._shell.busy else None
        return MountPlan(keeping_covers_of(in_use, self._hider.covers), frozenset(), frozenset())

    def track(
        self, action: Action, named_writes: Callable[[], Collection[bytes]], run: Callable[[], Execution]
    ) -> tuple[Execution, tuple[Change, ...]]:
        """Call `run`, and give what it changed too. `named_writes` gives the paths that its text says it writes."""
        execution = self._with_copy_taken(run())
        self.hide_secrets()
        return execution, ()

    def track_unlocked(
        self, action: Action, named_writes: Callable[[], Collection[bytes]], run: RunUnlocked
    ) -> tuple[Execution, tuple[Change, ...]]:
        """As `track`, where `run` lets go of the workspace, and has locked it again when it returns."""
        return run()[0], ()

    def log_so_far(self) -> None:
        """While an action runs unlocked: put its changes into the history, unless the workspace is in use."""

    def _with_copy_taken(self, execution: Execution) -> Execution:
        self._exchange.command_ended()
        if GuestEvent.COPY_UNCHANGED in execution.events and not self._shell.may_write_unseen:
            return execution
        loss = self._take_from_copy()
        return replace(execution, ending=Ending.LOST, trouble=str(loss)) if loss else execution

    def _take_from_copy(self) -> SandboxLost | None:
        return self._shell.take_changes()

    def before_stop(self) -> None:
        """An orderly stop would take a remote sandbox's last writes with it."""

    def check_jobs(self, jobs_ended: bool) -> None:
        """Between commands."""
        self.hide_secrets()
        if jobs_ended:
            self._shell.note_idle()
        self._shell.take_changes()
        self._shell.send_changes()

    def undo(
        self, action_id: str | None, back_to: bool, skip_conflicts: bool, paths: Paths | None
    ) -> LogEntry:
        """Needs the workspace locked."""
        raise JournalError("this sandbox's policy keeps the workspace read-only, so it has nothing to undo.")

    def checkpoint(self, name: str | None, note: str) -> LogEntry:
        """Needs the workspace locked."""
        raise JournalError(
            "this sandbox's policy keeps the workspace read-only, so it has no history to mark."
        )


class WritableWorkspace(ReadOnlyWorkspace):
    """The quarantine always sweeps before the journal records."""

    def __init__(
        self, hider: Hider, shell: PersistentShell, outbox: Outbox, policy: Policy, progress: Progress
    ) -> None:
        super().__init__(hider, shell)
        limits, tree = policy.limits, hider.tree
        quota = JournalLimits(limits.journal_file_bytes, limits.journal_bytes, limits.journal_days)
        self._outbox = outbox
        self._redactor = Redactor(secrets_in_environment())
        self._patience = limits.seconds + 30
        # Whether sandboxed code may have run since the last sweep.
        self._needs_sweep = False
        self._planted_by_jobs: set[str] = set()
        self._tags = guarded_tags(policy)
        outbox.quarantined += recover_earlier_roots(tree, quota)
        with ExitStack() as stack:
            self._journal = Journal(
                tree,
                quota,
                lambda done, total: progress(f"Saving the workspace for undo: {done:,} of {total:,}"),
            )
            stack.callback(self._journal.close)
            own_policy = [policy.name] if os.path.isabs(policy.name) else []
            self._quarantine = Quarantine(tree, workspace_state(tree.root), own_policy)
            stack.callback(self._quarantine.close)
            self._writes = WriteAttribution(self._journal, self._quarantine, shell, outbox)
            self._resources = stack.pop_all()

    def close(self) -> None:
        with self._resources:
            try:
                self.before_stop()
            finally:
                super().close()
                if self._needs_sweep:
                    with self._journal.lock(self._patience):
                        self._sweep()

    def before_stop(self) -> None:
        if self._needs_sweep and self._shell.has_copy:
            with self._journal.lock(self._patience):
                self._writes.take_from_copy(at_rest=True)

    def prepare(self) -> None:
        tree = self._tree
        if len(tree) <= _SMALL_FILES and sum(entry.size for _, entry in tree.items()) <= _SMALL_BYTES:
            with suppress(WorkspaceBusy), self._journal.lock(0):
                self._sync_journal()

    @contextmanager
    def locked(self, sleep: Sleep) -> Iterator[None]:
        with self._journal.lock(self._patience, sleep):
            self.catch_up()
            yield

    def catch_up(self) -> None:
        self._sync_journal()
        self.hide_secrets()

    def _sync_journal(self) -> None:
        self._notice_new_mounts()
        if self._needs_sweep:
            self._take_and_sweep()
        else:
            self._outbox.quarantined += self._quarantine.accept_outside_edits()
        self.coverage = self._journal.sync(self._writes.live_jobs())
        self._writes.forget_recorded()

    def _take_written(self) -> Collection[bytes]:
        return self._journal.take_written()

    def attend(self) -> str | None:
        self._writes.answer_guest()
        self._exchange.when_due(self._take_from_copy)
        return self._secrets.in_command(self._journal.is_claimed, self._take_written)

    def _take_from_copy(self) -> SandboxLost | None:
        return self._writes.take_from_copy()

    def _take_and_sweep(self) -> None:
        try:
            self._take_from_copy()
        finally:
            self._sweep()

    def _sweep(self) -> None:
        shell = self._shell
        paths = {item.path for item in self._quarantine_plants() if self._writes.is_claimed(item.path)}
        # A job that plants the same file again would win in the end.
        if shell.busy and (again := self._planted_by_jobs & paths):
            shell.must_restart(f"a job kept rewriting {notices.listed(again)}, which the host runs by itself")
            if not shell.busy:
                self._sweep()
        elif shell.busy:
            self._planted_by_jobs |= paths
        else:
            self._quarantine.disarm()
            self._needs_sweep, self._planted_by_jobs = False, set()

    def _quarantine_plants(self) -> tuple[Quarantined, ...]:
        try:
            held = self._writes.sweep()
        except BaseException:
            self._shell.stop("a file that the host runs could not be quarantined")
            raise
        self._outbox.quarantined += held
        return held

    def mount_plan(self, plan: Plan | None) -> MountPlan:
        in_use = self._shell.mount_plan if self._shell.busy else None
        return plan_mounts(plan, self._hider, self.coverage, self._tags, in_use)

    def track(
        self, action: Action, named_writes: Callable[[], Collection[bytes]], run: Callable[[], Execution]
    ) -> tuple[Execution, tuple[Change, ...]]:
        self._quarantine.arm()
        self._needs_sweep = True
        self._journal.begin(action.id, self._redactor.text(action.text))
        try:
            try:
                with self._writes.of_action(action.id, named_writes):
                    execution = self._with_copy_taken(run())
            finally:
                self._sweep()
                self.hide_secrets()
        finally:
            changes = self._journal.finish(action.id, self._writes.live_jobs())
        self.coverage = self._journal.coverage
        return execution, changes

    def track_unlocked(
        self, action: Action, named_writes: Callable[[], Collection[bytes]], run: RunUnlocked
    ) -> tuple[Execution, tuple[Change, ...]]:
        self._quarantine.arm()
        self._needs_sweep, self._planted_by_jobs = True, set()
        self._journal.begin_unlocked(action.id, self._redactor.text(action.text))
        with self._writes.of_action(action.id, named_writes):
            execution, with_jobs = run()
        return execution, self._journal.finish_unlocked(self._writes.live_jobs(), with_jobs)

    def log_so_far(self) -> None:
        with suppress(WorkspaceBusy), self._journal.lock(0):
            self._sync_journal()

    def check_jobs(self, jobs_ended: bool) -> None:
        self.hide_secrets()
        # Whoever holds the workspace sweeps it.
        with suppress(WorkspaceBusy), self._journal.lock(0):
            if jobs_ended:
                self._shell.note_idle()
            if self._shell.busy:
                self._take_and_sweep()
                self._writes.answer_guest()
            if not self._shell.busy or self._writes.are_many:
                self._sync_journal()
            if self._shell.busy and self._shell.has_copy:
                self.hide_secrets()
                self._shell.send_changes()

    @property
    def journal(self) -> Journal:
        return self._journal

    def checkpoint(self, name: str | None, note: str) -> LogEntry:
        return self._journal.checkpoint(name, note, self._writes.live_jobs())

    def undo(
        self, action_id: str | None, back_to: bool, skip_conflicts: bool, paths: Paths | None
    ) -> LogEntry:
        return self._quarantine.judge_undo(
            lambda: self._journal.undo(
                action_id,
                back_to=back_to,
                skip_conflicts=skip_conflicts,
                paths=paths,
                jobs=self._writes.live_jobs(),
            )
        )
