"""A project's venv, and the private one that covers it or stands in for it."""

import hashlib
import os
import stat
from dataclasses import dataclass

from executor.guest import files
from executor.model.spec import ADDITIONS

PRIVATE_VENV = f"{ADDITIONS}/venv"
COVERED_VENV = f"{ADDITIONS}/covered-venv"

_VENV_NAMES = (".venv", "venv", "env")


def is_real_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except OSError:
        return False


@dataclass(frozen=True, slots=True)
class ProjectVenv:
    """All of this comes from files that the sandbox can write."""

    path: str
    settings: bytes


def find_venv(workspace: str) -> ProjectVenv | None:
    for path in (f"{workspace}/{name}" for name in _VENV_NAMES):
        if (
            is_real_folder(path)
            and not os.path.islink(settings := f"{path}/pyvenv.cfg")
            and os.path.isfile(settings)
        ):
            return ProjectVenv(path, files.read_or_empty(settings, 65536))
    return None


def private_venv_folder(
    state_folder: str, system_id: str, covered: ProjectVenv | None, python: str = ""
) -> str:
    """One for each system, Python and covered venv: packages built for one do not run on another."""
    key = hashlib.sha256(repr((system_id + python, covered)).encode()).hexdigest()[:16]
    return os.path.join(state_folder, "venvs", key)
