"""Comparing paths, and where shipped files, system programs and the user's state live."""

import os

from executor.util.system import user_state_folder

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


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
