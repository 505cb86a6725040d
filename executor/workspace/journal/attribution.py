"""Whose change it is. One that a sandbox has claimed belongs to that action, and any other is not the sandbox's."""

import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from executor.guest.claim_log import ABSENT
from executor.model.changes import Gap
from executor.workspace.journal.claims import Claim, ClaimState, Stamp, stamp_of_entry
from executor.workspace.journal.version import Delta, Version, is_folder
from executor.workspace.tree import Entry, Tree, parent_of

# An action's id, or None for a change from outside the sandbox.
Owner = str | None
# The claim on a path, whose file has this inode, and whether the claim names that very path.
FindClaim = Callable[[bytes, int], tuple[Claim, bool] | None]


def attribute(
    deltas: Iterable[Delta], find: FindClaim, tree: Tree, default: Owner
) -> dict[Owner, list[Delta]]:
    """`default` gets the folders that were made or removed with nothing in or around them to tell by whom."""
    owned: dict[Owner, list[Delta]] = defaultdict(list)
    unheard_folders = []
    for delta in deltas:
        path, before, after = delta
        found = find(path, after.entry.inode if after and after.entry.links > 1 else 0)
        is_mkdir_or_rmdir = is_folder(before or after) and not (before and after)
        if found and not (is_mkdir_or_rmdir and after and _may_be_newer(*found)):
            for owner, part in _share(delta, *found, tree):
                owned[owner].append(part)
        elif is_mkdir_or_rmdir:
            unheard_folders.append(delta)
        else:
            owned[None].append(delta)
    if unheard_folders:
        for owner, delta in list(_share_folders(unheard_folders, owned, default)):
            owned[owner].append(delta)
    return owned


def is_claimed(path: bytes, find: FindClaim, tree: Tree) -> bool:
    """Whether the path is as a sandbox left it."""
    entry = tree.get(path)
    if entry is None or not (found := find(path, entry.inode if entry.links > 1 else 0)):
        return False
    return all(owner for owner, _ in _share(Delta(path, None, Version(entry)), *found, tree))


def _may_be_newer(claim: Claim, names_it: bool) -> bool:
    """A folder has no time to show whether it was made before the claim around it ended."""
    return not names_it and claim.state is ClaimState.ENDED


def _stamp(version: Version | None) -> Stamp:
    return stamp_of_entry(version.entry if version else None)


def _share(delta: Delta, claim: Claim, names_it: bool, tree: Tree) -> list[tuple[Owner, Delta]]:
    path, before, after = delta
    if claim.state is ClaimState.CHANGING:
        return [(claim.owner, delta)]
    if claim.state is ClaimState.ENDED:
        if _changed_at(path, tree) <= claim.time_ns:
            return [(claim.owner, delta)]
        if not names_it:
            return [(None, delta)]
    elif claim.state is ClaimState.DONE:
        # The guest hears neither `mkdir` nor `rmdir`.
        made_folder = claim.stamp == ABSENT and is_folder(after)
        removed_folder = stat.S_ISDIR(claim.stamp[0]) and after is None
        if claim.stamp == _stamp(after) or made_folder or removed_folder:
            return [(claim.owner, delta)]
        if claim.stamp == _stamp(before):
            return [(None, delta)]
        if claim.stamp == ABSENT:
            return [(claim.owner, Delta(path, before, None)), (None, Delta(path, None, after))]
    return [(claim.owner, overwritten(delta, claim.stamp[1])), (None, delta)]


def overwritten(delta: Delta, size: int = 0) -> Delta:
    """An action's share of a change that another program had a hand in. The journal never saw its version."""
    unseen = Version(Entry(stat.S_IFREG | 0o644, 0, 0, 1, size, 0, 0, 0, 0), gap=Gap.OVERWRITTEN)
    return delta._replace(after=unseen)


def _changed_at(path: bytes, tree: Tree) -> int:
    """A deletion bears no time. Nor does a folder in the index."""
    entry = tree.get(path)
    # A new name for a file moves its ctime.
    return 0 if entry is None else entry.mtime_ns if entry.links > 1 else entry.ctime_ns


def _share_folders(
    folders: list[Delta], owned: dict[Owner, list[Delta]], default: Owner
) -> Iterator[tuple[Owner, Delta]]:
    """A folder goes with what is in it, the sandbox's first. An empty one goes with the folder around it."""
    wanted = {delta.path for delta in folders}
    owners: dict[bytes, Owner] = {}
    for owner in sorted(owned, key=lambda owner: owner is None):
        for delta in owned[owner]:
            folder = parent_of(delta.path)
            while folder in wanted and folder not in owners:
                owners[folder] = owner
                folder = parent_of(folder)
    for delta in sorted(folders, key=lambda delta: delta.path):
        yield owners.setdefault(delta.path, owners.get(parent_of(delta.path), default)), delta
