"""The sandbox's background jobs, and the workspace files that they keep open."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from executor.workspace.tree import Tree

_SHARED_MAPPING = re.compile(rb"(?m)^\S+ ...s \S+ \S+ \d+ +(/.*)$")


class Jobs(NamedTuple):
    running: bool = False
    # As the host numbers them. Empty where the host cannot see them.
    pids: tuple[int, ...] = ()


NO_JOBS = Jobs()


def mapped_files(tree: Tree, pids: Iterable[int]) -> set[bytes]:
    """Files that can change with no event and no new timestamp."""
    locations = []
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            locations += [
                location.replace(b"\\012", b"\n") for location in _SHARED_MAPPING.findall(maps.read())
            ]
    return set(_paths_in(tree, locations))


def files_open_for_writing(tree: Tree, pids: Iterable[int]) -> set[bytes]:
    locations = []
    for pid in pids:
        with suppress(OSError), os.scandir(b"/proc/%d/fd" % pid) as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    if descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        locations.append(os.readlink(descriptor.path))
    return set(_paths_in(tree, locations))


def _paths_in(tree: Tree, locations: Iterable[bytes]) -> Iterator[bytes]:
    """The sandbox sees the workspace at its host path."""
    for location in locations:
        for root, top in tree.roots.items():
            if location.startswith(top + b"/"):
                yield (root + location[len(top) :]).removeprefix(b"./")
