"""Which Python the user's shell would run, and which Python a project's venv may bring with it."""

import json
import os
import re
import sys
from contextlib import suppress
from typing import NamedTuple

from executor.guest import files
from executor.model.spec import SYSTEM_FOLDERS
from executor.util.files import write_atomically
from executor.workspace.toolchain import ProjectVenv
from executor.workspace.tools.places import Places, ancestors, entries, within_any
from executor.workspace.tools.toolchains import Toolchains, python_prefixes


class Python(NamedTuple):
    """What the sandbox's private venv is made of."""

    interpreter: str
    # The name of its folder under `lib`, such as python3.13.
    library: str
    # The venv that is active in the user's shell, whose packages it can import.
    active_venv: str = ""


def _pyenv_folders(root: str, workspace: str) -> list[str]:
    """The workspace may choose here, but only among the versions that are shown anyway."""
    paths = [
        *(f"{folder}/.python-version" for folder in (workspace, *ancestors(workspace))),
        f"{root}/version",
    ]
    path = next((path for path in paths if os.path.isfile(path)), os.devnull)
    chosen = os.environ.get("PYENV_VERSION", "").replace(":", " ") or os.fsdecode(
        files.read_or_empty(path, 4096)
    )
    installed = [entry.name for entry in entries(f"{root}/versions")]
    installed.sort(key=lambda name: [int(number) for number in re.findall(r"\d{1,9}", name)], reverse=True)
    folders = []
    for name in re.sub(r"#.*", "", chosen).split():
        if name == "system":
            break
        newest = [each for each in installed if re.fullmatch(rf"{re.escape(name)}(?:\.\d+)+", each)]
        folders += [f"{root}/versions/{each}/bin" for each in ([name] if name in installed else newest[:1])]
    return folders


def _describe(program: str) -> Python | None:
    venv = os.path.dirname(os.path.dirname(program))
    venv = venv if os.path.isfile(f"{venv}/pyvenv.cfg") else ""
    real = os.path.realpath(program)
    if within_any(real, SYSTEM_FOLDERS) and not venv:
        return None
    prefixes = [os.path.dirname(os.path.dirname(real))]
    if venv and within_any(real, [venv]):  # made with --copies
        prefixes = python_prefixes(venv, files.read_or_empty(f"{venv}/pyvenv.cfg", 65536))
        real = f"{prefixes[0]}/bin/python3" if prefixes else real
    libraries = [
        entry.name
        for prefix in prefixes[:1]
        for entry in entries(f"{prefix}/lib")
        if re.fullmatch(r"(?:python|pypy)3\.\d+t?", entry.name) and os.path.exists(f"{entry.path}/os.py")
    ]
    library = os.path.basename(real) if os.path.basename(real) in libraries else next(iter(libraries), "")
    return Python(real, library, venv) if library else None


def first_python3(toolchains: Toolchains, roots: tuple[str, ...]) -> str:
    """Empty if there is none on PATH. pyenv's shim is seen through."""
    pyenv = toolchains.variables.get("PYENV_ROOT")
    for given in toolchains.path:
        for folder in _pyenv_folders(pyenv, roots[0]) if pyenv and given == f"{pyenv}/shims" else [given]:
            program = f"{folder}/python3"
            is_users = not within_any(folder, roots) and os.access(program, os.X_OK)
            if is_users and toolchains.is_visible(os.path.realpath(program)):
                return program
    return ""


def chosen_python(program: str) -> Python | None:
    """None for the system's own, and for a shim, which chooses when it runs."""
    return _describe(program) if program else None


def trusted_prefixes(
    venv: ProjectVenv | None, places: Places, state_folder: str, quiet_since_ns: int | None
) -> list[str]:
    """The Python installations that the user, and no sandbox, has made this workspace's venv from.

    No sandbox has been open on the workspace since `quiet_since_ns`, so a newer venv is the user's.
    """
    if venv is None:
        return []
    note, trusted = os.path.join(state_folder, "pythons-v1.json"), []
    with suppress(ValueError, TypeError):
        trusted = [str(prefix) for prefix in json.loads(files.read_or_empty(note))]
    named = python_prefixes(venv.path, venv.settings)
    with suppress(OSError):
        made = min(os.lstat(f"{venv.path}/{name}").st_ctime_ns for name in ("pyvenv.cfg", "bin/python"))
        if quiet_since_ns is not None and made > quiet_since_ns and not set(named) <= set(trusted):
            trusted = [*trusted, *named]
            write_atomically(note, json.dumps(trusted).encode())
    known = {*trusted, sys.base_prefix, *places.read("~/.conda/environments.txt").splitlines()}
    return [prefix for prefix in named if prefix in known]
