"""Finding the user's toolchains: from PATH, a few variables, and the usual places of version managers.

Invariant: what is shown follows only from the user's environment and from files that no sandbox could write.
"""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import replace

from executor.guest import files
from executor.model.spec import Mount, Purpose
from executor.secrets.detection import variable_holds_secret
from executor.util.paths import is_within
from executor.workspace.scratch import Scratch
from executor.workspace.toolchain import is_real_folder
from executor.workspace.tools import catalog, credentials
from executor.workspace.tools.credentials import Suspects
from executor.workspace.tools.places import Places, ancestors, entries, within_any
from executor.workspace.tools.staleness import Snapshot

# Beside programs, a folder of PATH may hold what they load.
_CODE = re.compile(r".+\.(?:sh|bash|py|pyz|pl|pm|rb|[cm]?js|jar|so(?:\.\d+)*)")
_NAMED_PROGRAM = re.compile(rb"""(?:^#!\s*|\bexec'* +["']?)((?:\$\{?HOME\}?"?|~)?/[^\s"';]+)""")
# WSL puts Windows' folders on PATH, and a snap's launcher needs a daemon.
_CANNOT_RUN = re.compile(r"/mnt/[a-z]/|/snap/bin$")
_PASSED = re.compile(catalog.PASSED_VARIABLES)
# The system's links to these often lead to /opt.
_ALTERNATIVES = ("java", "javac", "mvn", "gradle", "go", "node", "npm", "python3", "cargo", "cmake")
_MOST_STRANGERS = 32
_SCRIPTS = Suspects(settings=("*",))


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def python_prefixes(venv: str, settings: bytes) -> list[str]:
    """The installations that a venv's Python says that it comes from."""
    lines = (line.partition("=") for line in os.fsdecode(settings).replace("\0", "").splitlines())
    folders = [value.strip() for key, _, value in lines if key.strip() == "home"][-1:]
    folders.append(os.path.dirname(os.path.realpath(f"{venv}/bin/python")))
    prefixes = (os.path.dirname(os.path.normpath(folder)) for folder in folders)
    return [prefix for prefix in dict.fromkeys(prefixes) if re.match("/[^/]", prefix) and _has_python(prefix)]


def _has_python(prefix: str) -> bool:
    libraries = (entry for name in ("lib", "lib64") for entry in entries(f"{prefix}/{name}"))
    return any(
        e.name.startswith(("python3", "pypy3")) and os.path.exists(f"{e.path}/os.py") for e in libraries
    )


class Toolchains:
    """`reserved` are paths at which something else will be mounted."""

    def __init__(self, places: Places, snapshot: Snapshot, reserved: tuple[str, ...] = ()) -> None:
        self._snapshot = snapshot
        self._places = places
        self._reserved = reserved
        # Real path -> the files in it that may hold a credential.
        self._shown: dict[str, Suspects] = {}
        self._hidden: list[str] = []
        self._links: dict[str, None] = {}
        self._installations: set[str] = set()
        # Folders of which only the catalog's parts are shown.
        self._managed: list[str] = []
        self.path: list[str] = []
        self.variables: dict[str, str] = {}

    def discover(self) -> None:
        given = (self._places.locate(folder) for folder in os.environ.get("PATH", "").split(":"))
        # fnm's folders under /run are links that go away with their shell.
        folders = [os.path.realpath(f) if f.startswith("/run/") else f for f in given if f]
        folders = [folder for folder in dict.fromkeys(folders) if not _CANNOT_RUN.match(folder)]
        above = list(dict.fromkeys(top for folder in folders for top in ancestors(folder)))
        for manager in catalog.MANAGERS:
            self._add_manager(manager, above)
        for name in catalog.INSTALLATION_VARIABLES:
            if (prefix := self._places.locate(f"${name}")) and self.add_installation(prefix):
                self.variables[name] = prefix
        self.path = [folder for folder in folders if self._add_folder(folder)]
        for name in catalog.PROGRAM_VARIABLES:
            if (program := self._places.locate(f"${name}")) and self.add_program(program):
                self.variables[name] = program
        for name in _ALTERNATIVES:
            self.add_program(f"/usr/bin/{name}")
        self._add_conda_environments()
        for folder in dict.fromkeys((*ancestors(self._places.roots[0]), self._places.home)):
            for path in (f"{folder}/{name}" for name in catalog.VERSION_FILES):
                if not os.path.islink(path) and os.path.isfile(path):
                    self._show(path, catalog.VERSION_FILE)
        for name, value in os.environ.items():
            if _PASSED.fullmatch(name) and not variable_holds_secret(name, value):
                self.variables[name] = value

    def is_visible(self, real: str) -> bool:
        shown = real in self._shown or any(folder in self._shown for folder in ancestors(real))
        return shown or within_any(real, self._places.readable)

    def _resolve(self, path: str) -> str:
        """The real path, or nothing. The links on the way are made to work in the sandbox."""
        found = self._places.resolve(path)
        if found is None:
            return ""
        self._links |= dict.fromkeys(found.links)
        return found.real

    def _show(self, path: str, suspects: Suspects) -> bool:
        real = self._resolve(path)
        is_plain = os.path.isdir(real) or os.path.isfile(real)
        if is_plain and not self.is_visible(real) and self._places.is_free(real):
            self._shown[real] = suspects
        return bool(real) and self.is_visible(real)

    def _add_manager(self, manager: catalog.Manager, above_path: list[str]) -> None:
        marked = [top for top in above_path if manager.mark and os.path.exists(f"{top}/{manager.mark}")]
        choices = map(self._places.locate, (f"${manager.variable}", *marked, *manager.defaults))
        root = next((choice for choice in choices if choice and os.path.isdir(choice)), "")
        if not root or not (real := self._resolve(root)) or not self._places.is_free(real):
            return
        if [part for part, suspects in manager.parts.items() if self._show(f"{real}/{part}", suspects)]:
            self._managed.append(real)
            if manager.variable:
                self.variables[manager.variable] = root
            # pyenv-virtualenv and mise keep links to Pythons that are elsewhere.
            for entry in entries(f"{real}/versions"):
                if entry.is_symlink():
                    self.add_installation(entry.path)

    def _add_conda_environments(self) -> None:
        """So that `conda run` and `conda activate` find those that are not active."""
        if any(os.path.isdir(f"{prefix}/conda-meta") for prefix in self._installations):
            for prefix in list(self._installations):
                if os.path.isdir(f"{prefix}/condabin"):
                    self._show(f"{prefix}/envs", catalog.INSTALLATION.under("*"))

    def _add_folder(self, folder: str) -> bool:
        """Whether this folder of PATH is there in the sandbox."""
        if within_any(os.path.realpath(folder), self._places.roots):
            return within_any(folder, self._places.roots)
        real = self._resolve(folder)
        if not real or not os.path.isdir(real):
            return False
        if self.is_visible(real):
            if is_within(real, "/usr/local"):
                self._follow_programs(real)
            return True
        prefix, name = os.path.split(real)
        if name == "condabin" or (name in ("bin", "sbin") and self._further_parts(prefix)):
            return self.add_installation(prefix)
        if name == ".bin" and prefix.endswith("/node_modules"):
            return self._show_node_modules(prefix)
        if not self._show_programs(real):
            return False
        if name in ("bin", "sbin"):
            self.add_installation(prefix)
        self._follow_programs(real)
        return True

    def _show_programs(self, folder: str) -> bool:
        """A folder of no known kind shows only its programs and their code."""
        programs, strangers = [], []
        if folder != self._places.real_home:
            self._snapshot.note_entries(folder)
        for entry in entries(folder):
            if entry.is_symlink() or (
                entry.is_file() and (os.access(entry.path, os.X_OK) or _CODE.fullmatch(entry.name))
            ):
                programs.append(entry.path)
            elif entry.path not in self._shown:
                strangers.append(entry.path)
        has_room = not any(is_within(path, folder) for path in (*self._reserved, *self._shown))
        has_room = has_room and all(os.path.isdir(path) or os.path.isfile(path) for path in strangers)
        if self._places.is_free(folder) and has_room and len(strangers) <= _MOST_STRANGERS:
            self._hidden += strangers
            return self._show(folder, _SCRIPTS)
        return bool(
            [path for path in programs if _is_program(path) and self._show(path, catalog.VERSION_FILE)]
        )

    def _follow_programs(self, folder: str) -> None:
        for entry in entries(folder):
            if entry.is_symlink():
                self.add_program(entry.path)
            elif _is_program(entry.path):
                self._follow_script(entry.path)

    def _follow_script(self, script: str) -> None:
        """To its interpreter, and to the program that it wraps."""
        if self._places.was_writable(os.path.dirname(script)):
            return
        head = files.read_or_empty(script, 4096)
        for named in _NAMED_PROGRAM.findall(head) if head.startswith(b"#!") else ():
            path = re.sub(r'^\$\{?HOME\}?"?', "~", os.fsdecode(named))
            if not within_any(path, ("/bin", "/usr/bin")):
                self.add_program(self._places.locate(path))

    def add_program(self, path: str) -> bool:
        """With the installation that it belongs to. Whether it is there in the sandbox."""
        folder = os.path.dirname(path)
        if os.path.isfile(f"{os.path.dirname(folder)}/pyvenv.cfg"):
            self.add_installation(os.path.dirname(folder))
        real = self._resolve(path)
        if not real or self.is_visible(real) or not _is_program(real):
            return bool(real) and self.is_visible(real)
        folder = os.path.dirname(real)
        prefix, name = os.path.split(folder)
        if "/node_modules/" in real:
            return self._show_node_modules(real.partition("/node_modules/")[0] + "/node_modules")
        if name == "bin":
            self.add_installation(prefix)
        if not self.is_visible(real) and self._show(real, catalog.VERSION_FILE):
            self._follow_script(real)
        return self.is_visible(real)

    def _show_node_modules(self, folder: str) -> bool:
        return self._show(folder, catalog.INSTALLATION.inside("lib").inside("node_modules"))

    @staticmethod
    def _further_parts(prefix: str) -> list[str]:
        marked = (
            parts for mark, parts in catalog.FURTHER_PARTS.items() if os.path.exists(f"{prefix}/{mark}")
        )
        return [part for parts in marked for part in parts]

    def add_installation(self, prefix: str) -> bool:
        """The folder above a `bin`. Whether any of it is there in the sandbox."""
        real = self._resolve(prefix)
        if not real or within_any(real, self._places.roots):
            return False
        if real not in self._installations:
            self._installations.add(real)
            if not self.is_visible(real):
                self._show_parts(real)
            if os.path.isfile(settings := f"{real}/pyvenv.cfg"):
                self._add_python_of(real, files.read_or_empty(settings, 65536))
        return self.is_visible(f"{real}/bin")

    def _show_parts(self, prefix: str) -> None:
        further = self._further_parts(prefix)
        if prefix == f"{self._places.real_home}/.local":
            parts = [*catalog.LOCAL_PARTS]
        elif self._places.is_free(prefix) and prefix not in self._managed:
            parts = [*catalog.COMMON_PARTS, *further]
        else:
            return
        for part in parts:
            suspects = catalog.INSTALLATION if further else catalog.UNKNOWN_INSTALLATION
            for name in part.split("/"):
                suspects = suspects.inside(name)
            path = f"{prefix}/{part}"
            if further or part not in ("bin", "sbin"):
                self._show(path, suspects)
            elif is_real_folder(path) and not self.is_visible(path) and self._show_programs(path):
                self._follow_programs(path)

    def _add_python_of(self, venv: str, settings: bytes) -> None:
        if not self._places.was_writable(venv):
            for prefix in python_prefixes(venv, settings):
                self.add_python(prefix)
            self._resolve(f"{venv}/bin/python")

    def add_python(self, prefix: str) -> None:
        """An installation whose `bin` has only what Python and pip put there."""
        real = self._resolve(prefix)
        if real and self._places.is_free(real) and not self._places.was_writable(real):
            self._show(f"{real}/bin", Suspects())
            self.add_installation(real)

    def shown(self) -> list[str]:
        return [path for path in self._shown if not any(top in self._shown for top in ancestors(path))]

    def mounts(self, scratch: Scratch) -> list[Mount]:
        mounts = {path: Mount(path, path, purpose=Purpose.TOOLCHAIN) for path in self.shown()}
        covers = [credentials.blank(scratch, path) for path in self._hidden]
        for path, suspects in self._shown.items():
            self._snapshot.note(path)
            masks = self._snapshot.find_credentials(path, suspects)
            covers += credentials.covers(
                scratch, path, {p: m for p, m in masks.items() if p not in self._hidden}
            )
        mounts |= {cover.target: cover for cover in covers}
        for link in reversed(self._links):
            if not self.is_visible(link) and not within_any(link, ("/etc", "/run")):
                mounts |= {alias.target: alias for alias in self._aliases(link, list(mounts.values()))}
        return list(mounts.values())

    def _aliases(self, link: str, mounts: list[Mount]) -> Iterator[Mount]:
        """A link cannot be mounted, so what it leads to is shown in its place too."""
        real = os.path.realpath(link)
        if self.is_visible(real) and not is_within(real, "/usr"):
            mounts = [Mount(real, real, purpose=Purpose.TOOLCHAIN), *mounts]
        elif self.is_visible(real) and stat.S_ISREG(os.stat(real).st_mode):
            mounts = [Mount(real, real, purpose=Purpose.TOOLCHAIN)]
        for mount in mounts:
            target = link + mount.target.removeprefix(real)
            if is_within(mount.target, real) and self._places.is_free(target):
                yield replace(mount, target=target)
