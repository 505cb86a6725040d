"""Which of the host's paths a sandbox may be shown, and which may be believed."""

import os
import stat
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from executor.model.spec import ADDITIONS, HOME, SYSTEM_FOLDERS
from executor.util.paths import state_home
from executor.workspace.state import all_workspace_states, state_name

# The sandbox has its own of each.
_RESERVED = (*SYSTEM_FOLDERS, "/proc", "/sys", "/dev", "/etc", "/run", ADDITIONS)
_MOST_LINKS = 40
# For root, Yarn 1 takes /usr/local/share for the home folder.
ROOTS_YARN_CACHE = "/usr/local/share/.cache/yarn"


class Resolved(NamedTuple):
    real: str
    # Where each symbolic link on the way is.
    links: tuple[str, ...]


def within_any(path: str, folders: Iterable[str]) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


def ancestors(path: str) -> list[str]:
    """Nearest first, and without `/`."""
    return [path[:at] for at in range(len(path) - 1, 0, -1) if path[at] == "/"]


def entries(folder: str) -> list[os.DirEntry[str]]:
    """None of a folder that cannot be listed."""
    try:
        with os.scandir(folder) as listing:
            return sorted(listing, key=lambda entry: entry.name)
    except OSError:
        return []


class Places:
    """`roots` are the folders that this sandbox can write, and `readable` those that it has whole but cannot."""

    def __init__(self, roots: tuple[str, ...], readable: tuple[str, ...] = ()) -> None:
        self.readable = (*SYSTEM_FOLDERS, *readable)
        self.roots = roots
        self.home = os.path.normpath(os.path.expanduser("~"))
        self.real_home = os.path.realpath(self.home)
        self._state = os.path.realpath(state_home())
        self._workspaces = {entry.name for entry in entries(all_workspace_states())}
        closed = (*_RESERVED, *roots, *readable, self._state)
        self._closed = tuple(f"{folder}/" for folder in closed)
        taken = (*closed, self.home, self.real_home, HOME, "/tmp", "/var/tmp")
        self._above_taken = {"/", *taken, *(folder for path in taken for folder in ancestors(path))}
        self.was_writable = cache(self._was_writable)

    def locate(self, *choices: str) -> str:
        """The first of `choices` that is an absolute path, once a leading `~` or `$VARIABLE` is filled in."""
        for choice in choices:
            first, slash, rest = choice.partition("/")
            if first == "~" or first.startswith("$"):
                first = self.home if first == "~" else os.environ.get(first[1:], "").partition(":")[0]
                choice = first and os.path.expanduser(first) + slash + rest
            if choice.startswith("/"):
                return "/" + os.path.normpath(choice).lstrip("/")
        return ""

    def _was_writable(self, folder: str) -> bool:
        """Whether any sandbox, of this workspace or another, may have written what is in this real folder."""
        if folder == "/":
            return False
        if folder in self.roots or folder == self._state:
            return True
        return state_name(folder) in self._workspaces or self.was_writable(os.path.dirname(folder))

    def resolve(self, path: str) -> Resolved | None:
        """None if nothing is there, or if a sandbox could have chosen where the path leads."""
        if not path.startswith("/"):
            return None
        links: list[str] = []
        real, pending = "/", path.split("/")[::-1]
        while pending:
            name = pending.pop()
            if name in ("", ".", ".."):
                real = os.path.dirname(real) if name == ".." else real
                continue
            place = f"{real.rstrip('/')}/{name}"
            try:
                if not stat.S_ISLNK(os.lstat(place).st_mode):
                    real = place
                    continue
                text = os.readlink(place)
            except OSError:
                return None
            if self.was_writable(real) or len(links) == _MOST_LINKS:
                return None
            links.append(place)
            pending += text.split("/")[::-1]
            real = "/" if text.startswith("/") else real
        return Resolved(real, tuple(links))

    def is_free(self, path: str) -> bool:
        """Whether a mount at `path` would cover nothing, and show nothing, that the sandbox must not lose or see."""
        return path not in self._above_taken and not f"{path}/".startswith(self._closed)

    def may_be_a_cache(self, path: str) -> bool:
        return path == ROOTS_YARN_CACHE or self.is_free(path)

    def read(self, *choices: str) -> str:
        """The text of a file of the user's settings. Empty if there is none that no sandbox could have written."""
        found = self.resolve(self.locate(*choices))
        if found is None or self.was_writable(found.real) or not os.path.isfile(found.real):
            return ""
        try:
            with open(found.real, encoding="utf-8-sig", errors="replace") as file:
                return file.read(1 << 20)
        except OSError:
            return ""
