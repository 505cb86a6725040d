"""Telling that a command failed for want of one of the host's folders, and which line of the policy adds it."""

import json
import os
import re
from collections.abc import Iterator
from itertools import islice

from executor.model.plan import Plan, Rule
from executor.model.spec import HOME
from executor.shell.execution import Execution
from executor.shell.facts import absolute
from executor.util.paths import is_within
from executor.workspace.folders import ALSO, READ, HostFolders, objection_to_adding
from executor.workspace.layout import Layout

_SEARCHED_BYTES = 8 << 10
_MOST_PATHS = 20
_ABSENT = re.compile(
    r"(?i)no such file|not found|(?:does ?n[o']t|not) exist|can(?:no|')t (?:find|open)|ENOENT|unable to"
)
_READ_ONLY = re.compile(r"(?i)read-only file system|EROFS")
_PATH = re.compile(r"""(?<![\w.~/-])(?:\.\./|/)[^\s:'"`,;()\[\]<>\u2018\u2019]+""")
_NO_PACKAGE = re.compile(r"(?i)cannot find (?:module|package)|node_modules|: (?:command )?not found|npm err")
_PROJECT_MARKS = (".git", "HEAD", "package.json", "pyproject.toml", "Cargo.toml", "go.mod", "pom.xml")
# Ordinary folders lie elsewhere. What a command misses here is a program, or its own scratch file.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/boot", "/snap", "/nix", "/var/lib", "/var/log")


def last_words(execution: Execution) -> bytes:
    """The end of what a command complained of."""
    output = execution.out if execution.status and not execution.err.size else execution.err
    return (output.head[-_SEARCHED_BYTES:] + output.tail[-_SEARCHED_BYTES:])[-_SEARCHED_BYTES:]


def about_missing_folders(plan: Plan, execution: Execution, layout: Layout, cwd: str) -> list[str]:
    """For a command that failed. It names only a folder that the policy could add."""
    folders, text = layout.folders, os.fsdecode(last_words(execution)).replace("\0", "")
    targets = (fact.effect.target for fact in plan.facts_under(Rule.OUTSIDE_WRITE))
    written = {absolute(target, cwd) for target in targets if target}
    for path, is_write in islice(_missed(text, cwd, folders), _MOST_PATHS):
        is_write = is_write or path in written
        key, path = ALSO if is_write else READ, os.path.realpath(_as_on_host(path))
        if any(is_within(path, folder) for folder in (*folders.writable, *_SYSTEM)):
            continue
        is_tool = any(is_within(path, mount.target) for mount in layout.tools.mounts)
        if is_tool or (not is_write and layout.git.shows(path)):
            continue
        if os.path.exists(os.path.dirname(path) if is_write else path) and (
            folder := _folder_for(path, folders, key)
        ):
            table, name = key.split(".")
            line = (
                f"[{table}] {name} = [{json.dumps(_spelled(folder, folders.workspace), ensure_ascii=False)}]"
            )
            lacks = f"cannot write to {folder}" if is_write else f"lacks {path}"
            return [f"The sandbox {lacks}. If the command needs that, add to the policy: {line}"]
    return []


def _as_on_host(path: str) -> str:
    """The person's `~` is not the sandbox's."""
    return os.path.expanduser("~") + path[len(HOME) :] if is_within(path, HOME) else path


def _missed(text: str, cwd: str, folders: HostFolders) -> Iterator[tuple[str, bool]]:
    """Each path that the output complains of, and whether that is for being read-only."""
    for line in text.splitlines():
        if (is_write := bool(_READ_ONLY.search(line))) or _ABSENT.search(line):
            yield from ((absolute(path.rstrip("."), cwd), is_write) for path in _PATH.findall(line))
    if folders.top and _NO_PACKAGE.search(text):
        yield f"{folders.top}/node_modules", False


def _folder_for(path: str, folders: HostFolders, key: str) -> str | None:
    """The nearest project that holds the path, or else the nearest folder."""
    above = [path[:at] for at in range(len(path), 0, -1) if path[at : at + 1] in ("", "/")]
    usable = [folder for folder in above if not objection_to_adding(folder, folders.workspace, key)]
    # The folder that holds the workspace holds all its neighbours too.
    usable = [
        folder for folder in usable if folder == folders.top or not is_within(folders.workspace, folder)
    ]
    projects = [f for f in usable if any(os.path.lexists(f"{f}/{mark}") for mark in _PROJECT_MARKS)]
    folder = next(iter(projects or usable), None)
    names = _spelled(folder, folders.workspace).split("/") if folder else ()
    # Hidden folders are where programs keep their credentials.
    return None if any(name.startswith(".") and name not in ("..", ".git") for name in names) else folder


def _spelled(folder: str, workspace: str) -> str:
    relative = os.path.relpath(folder, workspace)
    return relative if relative.split("/").count("..") <= 2 else folder
