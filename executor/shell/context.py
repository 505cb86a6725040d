"""What the classifier may know of a live shell: its variables, functions and PATH, and the workspace's scripts."""

import codecs
import os
import re
from collections.abc import Mapping

from executor.guest.state import ShellState
from executor.model.shell import ShellContext
from executor.shell.facts import absolute
from executor.util.paths import is_within
from executor.workspace.hiding import Hider
from executor.workspace.layout import Layout
from executor.workspace.tree import Tree

_SCALAR = re.compile(
    rb"""(?m)^declare -[-a-zB-Z]+ (\w+)=(?:"((?>[^"\\]*(?:\\.[^"\\]*)*))"|\$'((?>[^'\\]*(?:\\.[^'\\]*)*))')$""",
    re.S,
)
_BASH_DEFAULTS = {"IFS": " \t\n", "PS4": "+ ", "HOSTNAME": "sandbox"}
_MAX_SCRIPT_BYTES = 256 << 10


def _variables(listing: bytes) -> dict[str, str]:
    variables = {}
    for name, double_quoted, escaped in _SCALAR.findall(listing):
        if escaped:
            value = codecs.decode(escaped.replace(rb"\E", rb"\033"), "unicode_escape", "replace").encode(
                "latin-1", "replace"
            )
        else:
            value = re.sub(rb'\\([\\"$`])', rb"\1", double_quoted)
        variables[name.decode()] = os.fsdecode(value)
    return variables


def shell_context(
    state: ShellState, initial: Mapping[str, str], layout: Layout, tree: Tree, hider: Hider
) -> ShellContext:
    cwd = os.fsdecode(state.cwd)
    unchanged = {**_BASH_DEFAULTS, **initial}
    variables = {
        name: value for name, value in _variables(state.variables).items() if unchanged.get(name) != value
    }
    path = [absolute(folder, cwd) for folder in variables.get("PATH", initial["PATH"]).split(":")]
    writable = []
    for folder in path:
        if on_host := layout.on_host(folder):
            writable.append((folder, on_host))
        elif folder in ("/usr/bin", "/bin"):
            break

    def find_on_path(name: str) -> str | None:
        return next(
            (f"{folder}/{name}" for folder, on_host in writable if os.path.lexists(f"{on_host}/{name}")), None
        )

    def read_script(name: str) -> str | None:
        place = absolute(name, cwd)
        if not is_within(place, tree.root) or layout.on_host(place) != place:
            return None
        relative = os.fsencode(os.path.relpath(os.path.realpath(place), tree.root))
        entry = tree.get(relative)
        if entry is None or not entry.is_file or entry.size > _MAX_SCRIPT_BYTES or relative in hider.covers:
            return None
        try:
            with tree.folders() as folders, open(folders.open_file(relative), "rb") as script:
                text = script.read(_MAX_SCRIPT_BYTES).decode()
        except (OSError, UnicodeDecodeError):
            return None
        return None if "\0" in text else text

    functions, aliases = os.fsdecode(state.functions), os.fsdecode(state.aliases)
    return ShellContext(cwd, variables, functions, aliases, read_script, find_on_path)
