"""The paths that git's configuration outside the workspace makes it run or read in every repository."""

import os
from typing import NamedTuple

from executor.git.config import GitConfig, parsed_or_empty
from executor.git.repository import read_regular
from executor.util.paths import is_within

INCLUDES = rb"include\.path|includeif\..*\.path"
_MOST_FILES = 64


class GlobalConfig(NamedTuple):
    outside: tuple[GitConfig, ...] = ()
    # The locations of its files that lie in the workspace, as in a repository of dotfiles.
    inside: tuple[bytes, ...] = ()


def global_config(roots: list[str]) -> GlobalConfig:
    """Every include is followed, whatever its condition."""
    paths = [
        os.environ.get("GIT_CONFIG_SYSTEM") or "/etc/gitconfig",
        os.environ.get("GIT_CONFIG_GLOBAL") or "~/.gitconfig",
        os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/config"),
    ]
    paths = [os.path.abspath(os.path.expanduser(path)) for path in paths]
    outside, inside = [], []
    for path in paths:
        real = os.path.realpath(path)
        if any(is_within(place, root) for root in roots for place in (path, real)):
            inside.append(os.fsencode(path))
        elif content := read_regular(real):
            outside.append(parsed_or_empty(content))
            for included in outside[-1].values(INCLUDES):
                if len(paths) < _MOST_FILES and b"\0" not in included:
                    paths.append(
                        os.path.join(os.path.dirname(path), os.path.expanduser(os.fsdecode(included)))
                    )
    return GlobalConfig(tuple(outside), tuple(inside))
