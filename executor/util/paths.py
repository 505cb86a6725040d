"""Comparing paths, and where shipped files, system programs and the user's state live."""

import os
from collections.abc import Iterable

from executor.util.system import user_state_folder

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def outermost(paths: Iterable[str]) -> list[str]:
    """Those that lie in no other, each once, in their order."""
    unique = list(dict.fromkeys(paths))
    return [path for path in unique if not any(path != other and is_within(path, other) for other in unique)]


def passes_through(path: str, folder: str) -> bool:
    """Whether one who can write in `folder` could change what `path` names, by editing it or a link on the way."""
    pending, here, links = path.split("/")[::-1], "/", 0
    while pending and links < 64:
        here = os.path.normpath(os.path.join(here, pending.pop()))
        if here != folder and is_within(here, folder):
            return True
        if os.path.islink(here):
            target, links = os.readlink(here), links + 1
            here = "/" if target.startswith("/") else os.path.dirname(here)
            pending += target.split("/")[::-1]
    return False


def shipped(folder: str) -> str:
    """`policies` or `images`: inside the package in a wheel, beside it in a checkout."""
    packaged = os.path.join(PACKAGE, "data", folder)
    return packaged if os.path.isdir(packaged) else os.path.join(os.path.dirname(PACKAGE), folder)


def state_home() -> str:
    if chosen := os.environ.get("EXECUTOR_HOME"):
        return os.path.abspath(os.path.expanduser(chosen))
    return os.path.join(user_state_folder(), "executor")


def make_state_folder(path: str) -> None:
    """Make `path`, and each folder above it up to the state home, for the user's eyes only."""
    # makedirs gives its mode to the last folder only.
    parent = os.path.dirname(path)
    if parent != path and is_within(parent, state_home()) and not os.path.isdir(parent):
        make_state_folder(parent)
    os.makedirs(path, 0o700, exist_ok=True)
