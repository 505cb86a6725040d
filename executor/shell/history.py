"""A workspace's history for a process that has no sandbox, with a record of each undo."""

import os
from contextlib import closing
from functools import partial

from executor.model.changes import LogEntry
from executor.util.paths import outermost
from executor.workspace.journal import JournalHistory
from executor.workspace.journal.disk_space import spend_reserve_if_full
from executor.workspace.journal.selection import Paths
from executor.workspace.journal.store import JournalStore
from executor.workspace.state import workspace_state


class History(JournalHistory):
    """What actions changed in a workspace: list it, diff it, undo it or prune it, with no sandbox.

    Reading never waits for a running command. An id may be cut short, and none means the last action.
    """

    def undo(
        self,
        action_id: str | None = None,
        *,
        back_to: bool = False,
        skip_conflicts: bool = False,
        paths: Paths | None = None,
        request_id: str | None = None,
        task_id: str | None = None,
    ) -> LogEntry:
        """Take back one entry, by default the last action, and return the undo's own entry.

        Given a checkpoint, it takes back every action since.
        `back_to` takes back every later entry too. If that would overwrite later work, it raises UndoConflict
        and changes nothing; `skip_conflicts` takes back the rest instead. `paths`, relative to the workspace,
        limit it to those and what lies below them; the entry stays in effect while anything is left of it.
        `request_id` and `task_id` go into the evidence.
        """
        # Not at the top: `executor log` has no use for the signing key's library.
        from executor.evidence.undo import record_undo
        from executor.evidence.writer import EvidenceWriter

        perform = partial(self._undo, action_id, back_to, skip_conflicts, paths)
        if self.exists:
            # On a full disk, the record needs some of the room that is kept for undoing.
            spend_reserve_if_full(workspace_state(self.workspace))
        with closing(EvidenceWriter()) as writer:
            return record_undo(writer, perform, action_id, request_id, task_id, {"target": self.workspace})

    def _undo(
        self, action_id: str | None, back_to: bool, skip_conflicts: bool, paths: Paths | None
    ) -> LogEntry:
        from executor.workspace.quarantine import Quarantine

        with (
            self._journal() as journal,
            journal.lock(),
            closing(Quarantine(journal.tree, journal.folder)) as quarantine,
        ):
            undo = partial(
                journal.undo, action_id, back_to=back_to, skip_conflicts=skip_conflicts, paths=paths
            )
            return quarantine.judge_undo(undo)

    def _all_roots(self, store: JournalStore, last: list[str]) -> list[str]:
        """With the folders that an entry changed, under a policy that added more than the last one did."""
        from executor.workspace.quarantine.store import QuarantineStore

        others = QuarantineStore(workspace_state(self.workspace)).roots_besides(last)
        entries = store.entries() if others else ()
        outside = {
            d.path for position, _ in entries for d in store.deltas(position) if d.path.startswith(b"../")
        }
        prefixes = {root: os.fsencode(os.path.relpath(root, self.workspace)) + b"/" for root in others}
        return outermost(
            [*last, *(root for root in others if any(p.startswith(prefixes[root]) for p in outside))]
        )
