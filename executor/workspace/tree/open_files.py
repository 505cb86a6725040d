"""The workspace's files that running processes keep open."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from executor.workspace.tree.entry import child_of
from executor.workspace.tree.index import Tree

_SHARED_MAPPING = re.compile(rb"(?m)^\S+ ...s \S+ \S+ \d+ +(/.*)$")


def mapped_files(tree: Tree, pids: Iterable[int]) -> set[bytes]:
    """Files that can change with no event and no new timestamp."""
    locations = []
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            locations += [
                location.replace(b"\\012", b"\n") for location in _SHARED_MAPPING.findall(maps.read())
            ]
    return set(_paths_in(tree, locations))


def _paths_in(tree: Tree, locations: Iterable[bytes]) -> Iterator[bytes]:
    """The sandbox sees the workspace at its host path."""
    for location in locations:
        for root, top in tree.roots.items():
            if location.startswith(top + b"/"):
                yield child_of(root, location[len(top) + 1 :])
