"""What decides a command's meaning besides its text: the folder, the shell's state, and the files that it names."""

import hashlib
import os
from collections.abc import Callable

from executor.core.binding import ABSENT, INPUT, SCRIPT
from executor.model.effects import Classification, EffectKind
from executor.model.governance import digest
from executor.model.shell import ShellContext
from executor.shell.facts import absolute
from executor.workspace.hiding import Hider
from executor.workspace.tree import Tree

_MAX_HASHED_BYTES = 64 << 20
# The shell keeps these for itself.
_VOLATILE = frozenset({"PWD", "OLDPWD", "SHLVL", "_"})


def _fingerprint(path: bytes, tree: Tree, hider: Hider) -> str:
    entry = tree.get(path)
    if entry is None or not entry.is_file or path in hider.covers:
        return ABSENT
    if entry.size <= _MAX_HASHED_BYTES:
        try:
            with tree.folders() as folders, open(folders.open_file(path), "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            pass
    return f"{entry.size} bytes, changed at {entry.ctime_ns}"


def circumstances(
    classify: Callable[[ShellContext], Classification], context: ShellContext, tree: Tree, hider: Hider
) -> dict[str, str]:
    scripts: list[str] = []

    def read_script(name: str) -> str | None:
        scripts.append(name)
        return context.read_script(name)

    effects = classify(context._replace(read_script=read_script)).effects
    inputs = [e.target for e in effects if e.kind is EffectKind.READ and e.target and not e.pattern]
    variables = {name: value for name, value in context.variables.items() if name not in _VOLATILE}
    parts = {
        "folder": context.cwd,
        "state of the shell": digest([variables, context.functions, context.aliases]),
    }
    for kind, names in ((SCRIPT, scripts), (INPUT, inputs)):
        for name in dict.fromkeys(names):
            path = os.path.relpath(os.path.realpath(absolute(name, context.cwd)), tree.root)
            if not path.startswith("../") and SCRIPT + path not in parts:
                parts[kind + path] = _fingerprint(os.fsencode(path), tree, hider)
    return parts
