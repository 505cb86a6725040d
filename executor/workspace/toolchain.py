"""The Python environment and the host's own tools that a project needs inside the sandbox."""

import glob
import hashlib
import os
import stat
from dataclasses import dataclass

from executor.guest import files
from executor.model.spec import ADDITIONS, HOME, Mount
from executor.util.paths import is_within
from executor.util.programs import host_program

PRIVATE_VENV = f"{ADDITIONS}/venv"
COVERED_VENV = f"{ADDITIONS}/covered-venv"

_VENV_NAMES = (".venv", "venv", "env")
_TOOLS = f"{ADDITIONS}/tools"
_NO_PLACE_FOR_PYTHON = ("/usr", "/bin", "/lib", "/proc", "/sys", "/dev", "/etc", "/run", ADDITIONS, HOME)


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

    def base_interpreter_mounts(self, workspace: str) -> list[Mount]:
        """Only folders of a real Python installation, so that a forged pyvenv.cfg exposes nothing else."""
        lines = (line.partition("=") for line in os.fsdecode(self.settings).replace("\0", "").splitlines())
        folders = [value.strip() for key, _, value in lines if key.strip() == "home"]
        folders.append(os.path.dirname(os.path.realpath(f"{self.path}/bin/python")))
        mounts = []
        for prefix in dict.fromkeys(os.path.dirname(os.path.normpath(folder)) for folder in folders[-2:]):
            real = os.path.realpath(prefix)
            out_of_bounds = any(
                is_within(p, top) for p in (prefix, real) for top in (*_NO_PLACE_FOR_PYTHON, workspace)
            )
            if not prefix.startswith("/") or prefix.startswith("//") or out_of_bounds:
                continue
            if not is_within(os.path.realpath(os.path.expanduser("~")), real) and glob.glob(
                f"{glob.escape(real)}/lib*/py*3.*/os.py"
            ):
                parts = (
                    part for part in ("bin", "lib", "lib64", "include") if is_real_folder(f"{real}/{part}")
                )
                mounts += [Mount(f"{prefix}/{part}", f"{real}/{part}") for part in parts]
        return mounts


def find_venv(workspace: str) -> ProjectVenv | None:
    for path in (f"{workspace}/{name}" for name in _VENV_NAMES):
        if (
            is_real_folder(path)
            and not os.path.islink(settings := f"{path}/pyvenv.cfg")
            and os.path.isfile(settings)
        ):
            return ProjectVenv(path, files.read_or_empty(settings, 65536))
    return None


def private_venv_folder(state_folder: str, system_id: str, covered: ProjectVenv | None) -> str:
    """One for each system and covered venv: packages built for one do not run on another."""
    key = hashlib.sha256(repr((system_id, covered)).encode()).hexdigest()[:16]
    return os.path.join(state_folder, "venvs", key)


def host_tools(workspace: str) -> tuple[list[Mount], dict[str, str]]:
    """uv and node are usually installed under the home folder. Gives their mounts, and links for PATH."""
    mounts, links = [], {}
    for name in ("uv", "node"):
        found = host_program(name, workspace)
        program = os.path.realpath(found) if found else "/usr"
        if is_within(program, "/usr") or files.read_or_empty(program, 4) != b"\x7fELF":
            continue
        mounts.append(Mount(f"{_TOOLS}/{name}", program))
        links[name] = f"{_TOOLS}/{name}"
        npm = os.path.normpath(f"{program}/../../lib/node_modules/npm")
        if name == "node" and is_real_folder(npm) and not is_within(npm, workspace):
            mounts.append(Mount(f"{_TOOLS}/npm", npm))
            links |= {tool: f"{_TOOLS}/npm/bin/{tool}-cli.js" for tool in ("npm", "npx")}
    return mounts, links
