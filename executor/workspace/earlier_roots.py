"""The folders that earlier sandboxes on a workspace could write, and that today's policy may not add."""

import os
from contextlib import closing, suppress

from executor.model.changes import JournalLimits
from executor.util.paths import outermost
from executor.workspace.journal import Journal
from executor.workspace.journal.lock import WorkspaceBusy
from executor.workspace.quarantine import Quarantine, Quarantined
from executor.workspace.quarantine.activity import ActivityMarker
from executor.workspace.quarantine.store import QuarantineStore
from executor.workspace.state import workspace_state
from executor.workspace.tree import Tree


def recover_earlier_roots(tree: Tree, limits: JournalLimits) -> tuple[Quarantined, ...]:
    """Sweep and record what a killed sandbox left in folders that `tree` lacks. Call before it is journalled."""
    state = workspace_state(tree.root)
    store = QuarantineStore(state)
    if not (os.path.isdir(store.folder) and ActivityMarker(store.folder).others().dead):
        return ()
    if not (others := store.roots_besides(tree.extra_roots)):
        return ()
    with (
        suppress(WorkspaceBusy),
        Tree(tree.root, outermost([*tree.extra_roots, *others]), watch=False) as wider,
        Journal(wider, limits) as journal,
        journal.lock(),
        closing(Quarantine(wider, state)) as quarantine,
    ):
        held = quarantine.accept_outside_edits()
        journal.recover()
        return held
    return ()
