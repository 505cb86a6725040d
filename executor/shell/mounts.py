"""Which paths of a writable workspace an action finds hidden, read-only or pinned in place."""

import os
from collections.abc import Iterator, Mapping

from executor.model.changes import Coverage
from executor.model.plan import Plan, Rule
from executor.policy.domains import Tag
from executor.util.paths import is_within
from executor.workspace.hiding import Cover, CoverKind, Hider
from executor.workspace.layout import MountPlan, folders_above
from executor.workspace.quarantine import git_mounts
from executor.workspace.worktrees import unseen_worktrees

# Past this many, one read-only mount of the whole workspace takes their place.
_MAX_READ_ONLY_MOUNTS = 500


def plan_mounts(
    plan: Plan | None, hider: Hider, coverage: Coverage, tags: Mapping[str, Tag], in_use: MountPlan | None
) -> MountPlan:
    """For a plan that the gate has let through. `in_use` is that of a sandbox whose jobs are running."""
    workspace, covers = hider.tree.root, hider.covers
    roots = {workspace, *hider.tree.extra_roots}
    uncovered_changes = plan.facts_under(Rule.UNCOVERED_CHANGE) if plan else []
    approved = {path for fact in uncovered_changes for path in fact.paths}
    gaps = {os.path.normpath(os.path.join(workspace, gap.path)) for gap in coverage.uncovered}
    read_only = {path for path in gaps if not any(is_within(path, top) for top in approved)}
    if (coverage.full and not approved) or len(read_only) > _MAX_READ_ONLY_MOUNTS:
        read_only = set(roots)
    if approved:
        opened = {os.fsencode(os.path.relpath(path, workspace)) for path in approved}
        covers = {
            path: cover
            for path, cover in covers.items()
            if cover.kind is not CoverKind.FOLDER or path not in opened
        }
    covers = keeping_covers_of(in_use, covers)
    git = git_mounts(workspace, hider.tree.extra_roots)
    pinned = git.pinned | git.read_only
    if plan and plan.facts_under(Rule.DELETE_WORKSPACE):
        pinned = set()
    elif in_use:
        # The sweep covers a new repository. Its mounts can wait until they cost no job its life.
        pinned &= in_use.pinned
    read_only |= pinned & git.read_only
    for path in _withheld(workspace, roots, tags, plan):
        read_only.add(path)
        # A mount point cannot be renamed, so the path cannot be moved away with its folder.
        pinned |= folders_above([path], roots)
    worktrees = frozenset(unseen_worktrees(hider.tree).values())
    if in_use:
        # Until then, one that a command prunes is put back.
        worktrees = in_use.worktrees
    return MountPlan(covers, frozenset(read_only), frozenset(pinned), worktrees)


def keeping_covers_of(in_use: MountPlan | None, covers: dict[bytes, Cover]) -> dict[bytes, Cover]:
    """A file that is covered already stays so. Its new keys can wait until they cost no job its life."""
    if in_use is None:
        return covers
    return {
        path: in_use.covers.get(path, cover) if cover.kind is CoverKind.SECRET else cover
        for path, cover in covers.items()
    }


def _withheld(workspace: str, roots: set[str], tags: Mapping[str, Tag], plan: Plan | None) -> Iterator[str]:
    """The existing paths of the tags that this plan was not granted."""
    granted = plan.capabilities if plan else ()
    for name, tag in tags.items():
        for path in () if name in granted else tag.paths:
            place = os.path.realpath(os.path.join(workspace, path))
            if any(is_within(place, root) for root in roots) and os.path.exists(place):
                yield place
