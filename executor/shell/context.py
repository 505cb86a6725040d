"""What decides a command's meaning besides its text: the shell's state, the files that it names, and the rules."""

import codecs
import hashlib
import os
import re
from collections.abc import Callable, Mapping

from executor.classify.shell.rulebook import user_files
from executor.core.binding import ABSENT, FOLDER, ActionContext
from executor.guest.state import ShellState
from executor.model.effects import Classification, EffectKind
from executor.model.errors import PolicyError
from executor.model.governance import digest
from executor.model.shell import ShellContext
from executor.shell.facts import absolute
from executor.workspace.hiding import Hider
from executor.workspace.layout import Layout

_SCALAR = re.compile(
    rb"""(?m)^declare -[-a-zB-Z]+ (\w+)=(?:"((?>[^"\\]*(?:\\.[^"\\]*)*))"|\$'((?>[^'\\]*(?:\\.[^'\\]*)*))')$""",
    re.S,
)
_BASH_DEFAULTS = {"IFS": " \t\n", "PS4": "+ ", "HOSTNAME": "sandbox"}
_MAX_SCRIPT_BYTES = 256 << 10
_MAX_HASHED_BYTES = 64 << 20
# The shell keeps these for itself.
_VOLATILE = frozenset({"PWD", "OLDPWD", "SHLVL", "_"})
# Stands for the shipped rules in stored approvals. An upgrade voids only those whose list of effects it changes.
_SHIPPED_RULES = "6931fb150b2abfab4642c82458527a3bfe7e59077141ec1401e6fc97c2c46304"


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
    state: ShellState, initial: Mapping[str, str], layout: Layout, hider: Hider
) -> ShellContext:
    """What the classifier may know of a live shell. `initial` are the variables that it started with."""
    tree = hider.tree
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
        if layout.on_host(place) != place:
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


def _fingerprint(path: bytes, hider: Hider) -> str:
    entry = hider.tree.get(path)
    if entry is None or not entry.is_file or path in hider.covers:
        return ABSENT
    if entry.size <= _MAX_HASHED_BYTES:
        try:
            with hider.tree.folders() as folders, open(folders.open_file(path), "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            pass
    return f"{entry.size} bytes, changed at {entry.ctime_ns}"


def _digest_of_files(files: Mapping[str, str]) -> str:
    hasher = hashlib.sha256()
    for name, path in files.items():
        try:
            with open(path, "rb") as file:
                hasher.update(os.fsencode(name) + b"\0" + hashlib.sha256(file.read()).digest())
        except OSError as error:
            raise PolicyError(f"{path}: cannot be read: {error.strerror}.") from None
    return hasher.hexdigest()


def action_context(
    classify: Callable[[ShellContext], Classification], context: ShellContext, hider: Hider
) -> ActionContext:
    """What an approval is bound to. It classifies again, to learn which scripts that reads."""
    script_names: list[str] = []

    def read_script(name: str) -> str | None:
        script_names.append(name)
        return context.read_script(name)

    def in_workspace(names: list[str]) -> list[str]:
        places = (os.path.realpath(absolute(name, context.cwd)) for name in dict.fromkeys(names))
        paths = (os.path.relpath(place, hider.tree.root) for place in places)
        return [path for path in dict.fromkeys(paths) if hider.tree.root_of(os.fsencode(path))]

    effects = classify(context._replace(read_script=read_script)).effects
    read = in_workspace(
        [e.target for e in effects if e.kind is EffectKind.READ and e.target and not e.pattern]
    )
    scripts = {path: _fingerprint(os.fsencode(path), hider) for path in in_workspace(script_names)}
    inputs = {path: _fingerprint(os.fsencode(path), hider) for path in read if path not in scripts}
    variables = {name: value for name, value in context.variables.items() if name not in _VOLATILE}
    parts = {
        FOLDER: context.cwd,
        "state of the shell": digest([variables, context.functions, context.aliases]),
    }
    return ActionContext(parts, digest([_SHIPPED_RULES, _digest_of_files(user_files())]), scripts, inputs)
