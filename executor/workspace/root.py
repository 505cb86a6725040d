"""Which folders can be a workspace, and which parts of one belong to the running executor."""

import os
import pwd
import site
import sys
import sysconfig
from functools import cache

from executor.model.errors import WorkspaceError
from executor.model.spec import ADDITIONS, HOME
from executor.util.paths import PACKAGE, is_within, outermost, shipped, state_home
from executor.util.system import real_path

# The sandbox has its own of each, which a workspace mounted there would cover.
_NOT_ABOVE = ("/usr/bin", "/usr/local/bin", "/usr/lib", "/etc", "/tmp", "/run/executor", HOME, ADDITIONS)
_NOT_INSIDE = (
    "/proc",
    "/sys",
    "/etc",
    "/usr/bin",
    "/usr/sbin",
    "/usr/local/bin",
    "/usr/local/sbin",
    ADDITIONS,
)


@cache
def _own_code() -> tuple[str, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    paths += [PACKAGE, shipped("policies"), shipped("images"), os.path.join(sys.prefix, "pyvenv.cfg")]
    if site.ENABLE_USER_SITE:
        paths.append(site.getusersitepackages())
    return tuple(os.path.realpath(path) for path in paths if os.path.exists(path))


def own_paths_in(workspace: str) -> list[str]:
    """The outermost paths in the workspace that this process loads code from."""
    prefixes = {os.path.realpath(prefix) for prefix in (sys.prefix, sys.base_prefix)}
    inside = {path for path in (*_own_code(), *prefixes) if path != workspace and is_within(path, workspace)}
    return sorted(outermost(inside))


def _is_system_folder(path: str) -> bool:
    above = any(is_within(inside, path) for inside in (*_NOT_ABOVE, "/dev"))
    return above or any(is_within(path, top) for top in _NOT_INSIDE)


def objection_to(root: str, *, writable: bool = True) -> str | None:
    """Why no sandbox may have this folder, as the end of a sentence."""
    homes = [os.path.expanduser("~")]
    homes += [entry.pw_dir for uid in {os.geteuid(), os.stat(root).st_uid} if (entry := _account(uid))]
    state = real_path(state_home())
    if root == "/":
        return "it is the whole machine"
    if any(is_within(real_path(home), root) for home in homes):
        return "it is, or contains, the home folder, with its keys and start-up files"
    if is_within(state, root) or is_within(root, state):
        verb = "rewrite" if writable else "read"
        return f"the sandbox could then {verb} the executor's state in {state} (EXECUTOR_HOME moves that)"
    if _is_system_folder(root):
        return "it is a system folder"
    if writable and any(is_within(root, path) for path in _own_code()):
        return "the running executor loads its own code from there"
    if writable and os.geteuid() not in (0, os.stat(root).st_uid):
        return f"it belongs to user {os.stat(root).st_uid}, and the sandbox runs as the workspace's owner"
    return None


def _account(uid: int) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(uid)
    except KeyError:
        return None


def resolve_workspace(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    if not text or "\0" in text:
        raise WorkspaceError(f"{text!r} is not a path. Name the project's folder.")
    root = real_path(os.path.expanduser(text))
    if not os.path.isdir(root):
        raise WorkspaceError(
            f"the workspace {root} {'is not a folder' if os.path.exists(root) else 'does not exist'}."
        )
    if objection := objection_to(root):
        raise WorkspaceError(f"{root} cannot be a workspace: {objection}. Use a project's own folder.")
    return root


def resolve_parent(path: str | os.PathLike[str]) -> str:
    """A folder that a remote sandbox has an empty one in place of, to make workspaces in."""
    folder = os.path.realpath(os.path.expanduser(path))
    if folder != "/tmp" and _is_system_folder(folder):
        raise WorkspaceError(f"{folder} is a system folder. Name the one that holds the workspaces.")
    return folder


def owner_of(root: str) -> tuple[int, int, str]:
    """The uid, gid and name that the sandbox runs as. Only root can take a group other than its own."""
    info = os.stat(root)
    account = _account(info.st_uid)
    gid = info.st_gid if os.geteuid() == 0 else os.getegid()
    return info.st_uid, gid, account.pw_name if account else "sandbox"
