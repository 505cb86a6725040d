"""The workspace around each action: hide what is secret, record what changes, hold back what the host runs."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from executor.model.changes import Change, Coverage, JournalLimits, LogEntry
from executor.model.errors import JournalError, SandboxLost
from executor.model.plan import Plan, Rule
from executor.model.result import Action
from executor.model.spec import Progress
from executor.policy.capabilities import guarded_tags
from executor.policy.schema import Policy
from executor.shell import notices
from executor.shell.host_mounts import HostMounts
from executor.shell.persistent import Keeper
from executor.util.paths import is_within
from executor.workspace.hiding import Hider
from executor.workspace.journal import Journal, LiveJobs
from executor.workspace.journal.lock import WorkspaceBusy
from executor.workspace.layout import MountPlan
from executor.workspace.quarantine import Quarantine, Quarantined, git_mounts
from executor.workspace.state import workspace_state
from executor.workspace.tree import Tree

# Past this many, one read-only mount of the whole workspace takes their place.
_MAX_READ_ONLY_MOUNTS = 500
# A workspace this small is saved while the guest boots. A larger one waits for the first action.
_SMALL_FILES, _SMALL_BYTES = 1000, 16 << 20


class Guard:
    """For a workspace that is mounted read-only, where there is only hiding to do."""

    def __init__(self, tree: Tree, hider: Hider, keeper: Keeper) -> None:
        self._tree = tree
        self._hider = hider
        self._keeper = keeper
        self._host_mounts = HostMounts((tree.root, *tree.extra_roots))
        self.coverage = Coverage()
        self.quarantined: list[Quarantined] = []

    def close(self) -> None:
        self._host_mounts.close()
        self._keeper.abandon("it was closed")

    def _notice_new_mounts(self) -> None:
        if self._host_mounts.changed():
            self._keeper.stop("a file system was mounted or unmounted in the workspace")
            self._tree.rescan()

    def get_ready(self) -> None:
        pass

    def _own_sockets(self, paths: list[bytes]) -> list[bytes]:
        root = os.fsencode(self._tree.root)
        inside = {os.path.normpath(os.path.join(root, path)): path for path in paths}
        with suppress(SandboxLost):
            if enclosure := self._keeper.enclosure:
                return [
                    inside[path] for path in enclosure.link.request(b"own sockets", *inside) if path in inside
                ]
        return []

    def look(self, written: Collection[bytes] = ()) -> None:
        """Find new secrets and sockets, and end the jobs that could reach one."""
        keeper = self._keeper
        try:
            self._notice_new_mounts()
            self._tree.refresh()
            self._hider.update(self._own_sockets, written)
        except BaseException:
            keeper.stop("the workspace could not be watched")
            raise
        if keeper.busy and self._hider.covers and (exposed := keeper.exposed(self._hider.covers)):
            keeper.stop(f"{notices.listed(exposed)} had to be hidden from it")

    @contextmanager
    def holding(self) -> Iterator[None]:
        self.look()
        yield

    def shape(self, plan: Plan | None) -> MountPlan:
        """The mounts for this plan, which the gate has let through."""
        return MountPlan(self._hider.covers, frozenset(), frozenset())

    def begin(self, action: Action) -> None:
        pass

    def finish(self, action: Action, written: Collection[bytes]) -> tuple[Change, ...]:
        self._keeper.take_changes()
        self.look(written)
        return ()

    def wind_up(self) -> None:
        """Before an orderly stop, which would take a remote sandbox's last writes with it."""

    def patrol(self, jobs_ended: bool) -> None:
        """Between commands, while jobs run."""
        self.look()
        if jobs_ended:
            self._keeper.note_idle()
        self._keeper.take_changes()
        self._keeper.give_changes()

    def undo(self, action_id: str | None, back_to: bool, skip_conflicts: bool) -> LogEntry:
        raise JournalError("this sandbox's policy keeps the workspace read-only, so it has nothing to undo.")


class WriteGuard(Guard):
    """For a writable workspace. The quarantine always sweeps before the journal records."""

    def __init__(self, tree: Tree, hider: Hider, keeper: Keeper, policy: Policy, progress: Progress) -> None:
        super().__init__(tree, hider, keeper)
        limits = policy.limits
        quota = JournalLimits(limits.journal_file_bytes, limits.journal_bytes, limits.journal_days)
        self._patience = limits.seconds + 30
        # Whether sandboxed code may have run since the last sweep.
        self._armed = False
        self._planted: set[str] = set()
        self._tags = guarded_tags(policy)
        with ExitStack() as stack:
            self._journal = Journal(
                tree,
                quota,
                lambda done, total: progress(f"Saving the workspace for undo: {done:,} of {total:,}"),
            )
            stack.callback(self._journal.close)
            own_policy = [policy.name] * os.path.isabs(policy.name)
            self._quarantine = Quarantine(tree, workspace_state(tree.root), own_policy)
            stack.callback(self._quarantine.close)
            self._resources = stack.pop_all()

    def close(self) -> None:
        with self._resources:
            try:
                self.wind_up()
            finally:
                super().close()
                if self._armed:
                    with self._journal.lock(self._patience):
                        self._sweep()

    def wind_up(self) -> None:
        if self._armed and self._keeper.has_copy:
            with self._journal.lock(self._patience):
                self._keeper.take_changes(at_rest=True)

    def get_ready(self) -> None:
        tree = self._tree
        if len(tree) <= _SMALL_FILES and sum(entry.size for _, entry in tree.items()) <= _SMALL_BYTES:
            with suppress(WorkspaceBusy), self._journal.lock(0):
                self._catch_up()

    def _jobs(self) -> LiveJobs:
        keeper = self._keeper
        # A paused Python session runs nothing, but its next call may write through a file that it has mapped.
        if keeper.enclosure and (keeper.busy or keeper.has_python):
            numbers = frozenset(job.id for job in keeper.running_jobs if keeper.busy)
            return LiveJobs(keeper.busy, keeper.enclosure.host_pids(), numbers)
        return LiveJobs()

    def _hold_back(self) -> tuple[Quarantined, ...]:
        keeper = self._keeper
        try:
            held = self._quarantine.sweep(reread=keeper.busy or keeper.has_python)
        except BaseException:
            keeper.stop("a file that the host runs could not be quarantined")
            raise
        self.quarantined += held
        return held

    def _sweep(self) -> None:
        keeper = self._keeper
        try:
            keeper.take_changes()
        finally:
            held = self._hold_back()
        # Once may be a person's edit. A job that plants the same file again would win in the end.
        if keeper.busy and (again := self._planted.intersection(item.path for item in held)):
            keeper.stop(f"a job kept rewriting {notices.listed(again)}, which the host runs by itself")
            self._sweep()
        elif keeper.busy:
            self._planted.update(item.path for item in held)
        else:
            self._quarantine.disarm()
            self._armed, self._planted = False, set()

    def _catch_up(self) -> None:
        self._notice_new_mounts()
        if self._armed:
            self._sweep()
        else:
            self.quarantined += self._quarantine.accept_outside_edits()
        self.coverage = self._journal.sync(self._jobs())

    @contextmanager
    def holding(self) -> Iterator[None]:
        with self._journal.lock(self._patience):
            self._catch_up()
            self.look()
            yield

    def shape(self, plan: Plan | None) -> MountPlan:
        workspace, covers = self._tree.root, self._hider.covers
        roots = {workspace, *self._tree.extra_roots}
        approved = (
            {path for fact in plan.facts_under(Rule.UNCOVERED_CHANGE) for path in fact.paths}
            if plan
            else set()
        )
        gaps = {os.path.normpath(os.path.join(workspace, gap.path)) for gap in self.coverage.uncovered}
        read_only = {path for path in gaps if not any(is_within(path, top) for top in approved)}
        if (self.coverage.full and not approved) or len(read_only) > _MAX_READ_ONLY_MOUNTS:
            read_only = roots
        if approved:
            opened = {os.fsencode(os.path.relpath(path, workspace)) for path in approved}
            covers = {
                path: cover for path, cover in covers.items() if cover.kind != "folder" or path not in opened
            }
        git = git_mounts(workspace)
        guarded = {
            path for path in git.pinned | git.read_only if any(is_within(path, root) for root in roots)
        }
        if plan and plan.facts_under(Rule.DELETE_WORKSPACE):
            guarded = set()
        elif self._keeper.busy and self._keeper.shape:
            # The sweep covers a new repository. Its mounts can wait until they cost no job its life.
            guarded &= self._keeper.shape.pinned
        read_only |= guarded & git.read_only
        for path in self._withheld(plan) if self._tags else ():
            read_only.add(path)
            # A mount point cannot be renamed, so the path cannot be moved away with its folder.
            guarded |= {path[:at] for at in range(len(workspace) + 1, len(path)) if path[at] == "/"}
        return MountPlan(covers, frozenset(read_only), frozenset(guarded))

    def _withheld(self, plan: Plan | None) -> list[str]:
        """The existing paths of the tags that this plan was not granted."""
        workspace, granted = self._tree.root, plan.capabilities if plan else ()
        paths = (path for name, tag in self._tags.items() if name not in granted for path in tag.paths)
        places = (os.path.realpath(os.path.join(workspace, path)) for path in paths)
        return [place for place in places if is_within(place, workspace) and os.path.exists(place)]

    def begin(self, action: Action) -> None:
        self._quarantine.arm()
        self._armed = True
        self._journal.begin(action.id, action.text)

    def finish(self, action: Action, written: Collection[bytes]) -> tuple[Change, ...]:
        try:
            self._sweep()
            self.look(written)
        finally:
            changes = self._journal.finish(action.id, self._jobs())
        self.coverage = self._journal.coverage
        return changes

    def patrol(self, jobs_ended: bool) -> None:
        self.look()
        # Whoever holds the workspace sweeps it when done.
        with suppress(WorkspaceBusy), self._journal.lock(0):
            if jobs_ended:
                self._keeper.note_idle()
            self._sweep()
            if not self._keeper.busy:
                # From here on, a change is a person's.
                self._catch_up()
            elif self._keeper.has_copy:
                self.look()
                self._keeper.give_changes()

    def undo(self, action_id: str | None, back_to: bool, skip_conflicts: bool) -> LogEntry:
        with self.holding():
            return self._quarantine.judge_undo(
                lambda: self._journal.undo(
                    action_id, back_to=back_to, skip_conflicts=skip_conflicts, jobs=self._jobs()
                )
            )
