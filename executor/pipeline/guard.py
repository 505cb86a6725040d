"""The workspace around each action: hide what is secret, record what changes, and hold back what the host runs."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from executor.model.changes import Change, Coverage, JournalLimits, LogEntry
from executor.model.errors import JournalError, SandboxLost
from executor.model.plan import Plan, Rule
from executor.model.result import Action
from executor.model.spec import Progress, is_within
from executor.pipeline import notices
from executor.pipeline.keeper import Keeper
from executor.policy.schema import Policy
from executor.workspace.hiding import Hider
from executor.workspace.journal import Jobs, Journal
from executor.workspace.layout import Shape
from executor.workspace.state import workspace_state
from executor.workspace.tree import Tree

# Past this many, one read-only mount of the whole workspace takes their place.
_MAX_READ_ONLY_MOUNTS = 500


class Guard:
    def __init__(self, workspace: str, policy: Policy, progress: Progress) -> None:
        limits = policy.limits
        self.roots = (workspace,)
        self.coverage = Coverage()
        self._patience = limits.seconds + 30
        self._journal: Journal | None = None
        with ExitStack() as stack:
            self.tree = stack.enter_context(Tree(workspace, self.roots[1:]))
            self.hider = Hider(
                self.tree, workspace_state(workspace), policy.workspace.hide, policy.workspace.reveal
            )
            self.hider.update(lambda sockets: ())
            if not policy.workspace.read_only:
                quota = JournalLimits(limits.journal_file_bytes, limits.journal_bytes, limits.journal_days)
                self._journal = Journal(
                    self.tree,
                    quota,
                    lambda done, total: progress(f"Saving the workspace for undo: {done:,} of {total:,}"),
                )
                stack.callback(self._journal.close)
            self._resources = stack.pop_all()

    def close(self) -> None:
        """Call once the sandbox is dead."""
        self._resources.close()

    @staticmethod
    def _jobs(keeper: Keeper) -> Jobs:
        # A paused Python session runs nothing, but its next call may write through a file that it has mapped.
        has_processes = keeper.busy or keeper.has_python
        return (
            Jobs(keeper.busy, keeper.enclosure.host_pids()) if keeper.enclosure and has_processes else Jobs()
        )

    def look(self, keeper: Keeper, written: Collection[bytes] = ()) -> None:
        """Find new secrets and sockets, and end the jobs that could reach one."""
        self.tree.refresh()

        def own_sockets(paths: list[bytes]) -> list[bytes]:
            inside = {
                os.path.normpath(os.path.join(os.fsencode(self.tree.root), path)): path for path in paths
            }
            with suppress(SandboxLost):
                if keeper.enclosure:
                    return [
                        inside[p]
                        for p in keeper.enclosure.link.request(b"own sockets", *inside)
                        if p in inside
                    ]
            return []

        self.hider.update(own_sockets, written)
        if keeper.enclosure and keeper.shape and keeper.busy and self.hider.covers:
            shielded = ("socket",) * keeper.enclosure.blocks_host_sockets
            wanted = {path for path, cover in self.hider.covers.items() if cover.kind not in shielded}
            exposed = [os.fsdecode(path) for path in wanted.difference(keeper.shape.covers)]
            with suppress(SandboxLost):
                keeper.enclosure.verifier.verify_again()
                exposed += [
                    os.path.relpath(path, self.tree.root)
                    for path in keeper.enclosure.verifier.detached_mounts()
                ]
            if exposed:
                keeper.stop(f"{notices.listed(exposed)} had to be hidden from it")

    @contextmanager
    def holding(self, keeper: Keeper) -> Iterator[None]:
        if self._journal is None:
            self.look(keeper)
            yield
            return
        with self._journal.lock(self._patience):
            self.coverage = self._journal.sync(self._jobs(keeper))
            self.look(keeper)
            yield

    def shape(self, plan: Plan | None, keeper: Keeper) -> Shape:
        """The mounts for this plan, which the gate has let through."""
        approved = (
            {path for fact in plan.facts_under(Rule.UNCOVERED_CHANGE) for path in fact.paths}
            if plan
            else set()
        )
        workspace = self.tree.root
        gaps = {os.path.normpath(os.path.join(workspace, gap.path)) for gap in self.coverage.uncovered}
        read_only = {path for path in gaps if not any(is_within(path, top) for top in approved)}
        if not approved and (self.coverage.full or len(read_only) > _MAX_READ_ONLY_MOUNTS):
            read_only = set(self.roots)
        covers = self.hider.covers
        if approved:
            opened = {os.fsencode(os.path.relpath(path, workspace)) for path in approved}
            covers = {
                path: cover for path, cover in covers.items() if cover.kind != "folder" or path not in opened
            }
        return Shape(covers, frozenset(read_only), frozenset())

    def begin(self, action: Action) -> None:
        if self._journal:
            self._journal.begin(action.id, action.text)

    def finish(self, action: Action, keeper: Keeper, written: Collection[bytes]) -> tuple[Change, ...]:
        try:
            self.look(keeper, written)
        finally:
            changes = self._journal.finish(action.id, self._jobs(keeper)) if self._journal else ()
        self.coverage = self._journal.coverage if self._journal else self.coverage
        return changes

    def take_quarantined(self) -> tuple[str, ...]:
        return ()

    def patrol(self, keeper: Keeper) -> None:
        """Between commands, while jobs run."""
        assert keeper.enclosure
        keeper.enclosure.link.catch_up()
        ended = keeper.enclosure.link.went_idle
        self.look(keeper)
        if ended and keeper.enclosure:
            keeper.enclosure.busy = False

    def undo(self, keeper: Keeper, action_id: str | None, back_to: bool, skip_conflicts: bool) -> LogEntry:
        if self._journal is None:
            raise JournalError(
                "this sandbox's policy keeps the workspace read-only, so it has nothing to undo."
            )
        with self.holding(keeper):
            return self._journal.undo(
                action_id, back_to=back_to, skip_conflicts=skip_conflicts, jobs=self._jobs(keeper)
            )
