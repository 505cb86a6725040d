"""What is mounted where: the workspace with its covers and guards, scratch space, and the sandbox's identity."""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from executor.git.sandbox_config import ignore_pattern
from executor.model.errors import WorkspaceError
from executor.model.spec import HOME, SETTINGS, Mount, Runtime, hosts_file
from executor.policy.schema import Policy
from executor.util.paths import is_within
from executor.util.spelling import can_be_covered
from executor.workspace import toolchain
from executor.workspace.folders import HostFolders
from executor.workspace.hiding import Cover, Hider
from executor.workspace.root import own_paths_in, owner_of
from executor.workspace.sandbox_git import SandboxGit
from executor.workspace.scratch import Scratch
from executor.workspace.toolchain import COVERED_VENV, PRIVATE_VENV, ProjectVenv
from executor.workspace.tools import UserTools

_DEFAULT_VARIABLES = {
    "HOME": HOME,
    "LANG": "C.UTF-8",
    "SHELL": "/bin/bash",
    "TERM": "dumb",
    # There is no terminal to answer from, and output must arrive as it is written.
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_EDITOR": "true",
    "PYTHONUNBUFFERED": "1",
    # `git status` would otherwise rewrite the index.
    "GIT_OPTIONAL_LOCKS": "0",
    # With no network, retrying only delays the answer.
    "PIP_RETRIES": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "UV_HTTP_RETRIES": "0",
    "UV_LINK_MODE": "copy",
    "npm_config_fetch_retries": "0",
    "npm_config_update_notifier": "false",
}


@dataclass(frozen=True, slots=True)
class MountPlan:
    """The part of the layout that follows the workspace's content. When it changes, the sandbox restarts."""

    covers: Mapping[bytes, Cover]
    # Absolute paths.
    read_only: frozenset[str]
    pinned: frozenset[str]
    # The `.git` files of the linked worktrees that the sandbox cannot see.
    worktrees: frozenset[str] = frozenset()


def folders_above(paths: Iterable[str], roots: Collection[str]) -> set[str]:
    """Those within the roots."""
    above = {path[:at] for path in paths for at in range(1, len(path)) if path[at] == "/"}
    return {folder for folder in above if any(folder.startswith(f"{root}/") for root in roots)}


def _vetted(target: str, source: str, writable: bool) -> Mount:
    """A mount of something in the workspace, where a sandbox could have left a link to anywhere."""
    try:
        info = os.lstat(source)
    except OSError as error:
        raise WorkspaceError(f"cannot mount {source}: {error.strerror}.") from error
    if os.path.realpath(source) != source:
        raise WorkspaceError(f"cannot mount {source}: it has become a symbolic link.")
    return Mount(target, source, writable, (info.st_dev, info.st_ino))


class Layout:
    def __init__(
        self,
        folders: HostFolders,
        state_folder: str,
        runtime: Runtime,
        policy: Policy,
        host_names: Mapping[str, str],
    ) -> None:
        self.folders = folders
        self.roots = folders.writable
        self.workspace = folders.workspace
        self.uid, self.gid, self._user = owner_of(self.workspace)
        self.scratch = Scratch(runtime.name, self.uid, self.gid)
        self._state_folder = state_folder
        self._runtime = runtime
        self._writable = not policy.workspace.read_only
        self._host_names = host_names
        self._own_paths = [path for root in self.roots for path in own_paths_in(root)]
        self.git = SandboxGit(folders, state_folder, self.scratch, runtime.is_remote)
        self._ignored: list[bytes] = []
        self._fixed_mounts: list[Mount] = []
        # What a kind of session adds. Set it before the first sandbox starts.
        self.more_mounts: list[Mount] = []
        self.project_venv: ProjectVenv | None = None
        self.venv_is_covered = False
        self.tools = UserTools(folders, state_folder, runtime, self.scratch, policy)

    def look_for_tools(self) -> None:
        self.project_venv = toolchain.find_venv(self.workspace)
        self.tools.look(self.project_venv)
        # The private one exists only if an earlier sandbox found that the project's does not run.
        self.venv_is_covered = bool(self.project_venv) and os.path.exists(self._private_venv())

    def _private_venv(self) -> str:
        python = "".join(self.tools.python or ())
        return toolchain.private_venv_folder(
            self._state_folder, self._runtime.system_id, self.project_venv, python
        )

    @property
    def venv(self) -> str:
        return self.project_venv.path if self.project_venv else PRIVATE_VENV

    @property
    def venv_is_private(self) -> bool:
        return self.venv_is_covered or not self.project_venv

    def variables(self, system_path: str) -> dict[str, str]:
        tools = self.tools.variables(self.venv, bool(self.project_venv), system_path)
        # uv would take the covering venv for an empty one, and try to fill it.
        uv = {"UV_NO_SYNC": "1"} if self.venv_is_covered else {}
        names = dict.fromkeys(("USER", "LOGNAME"), "sandbox" if self._runtime.is_remote else self._user)
        git = self.git.variables()
        return {**_DEFAULT_VARIABLES, **uv, **names, **git, **tools}

    def notices(self) -> list[str]:
        name = os.path.basename(self.venv)
        if self.venv_is_covered:
            return [
                f"{name} was made for a Python that the sandbox lacks, so a private, lasting venv covers it there. "
                "Its packages can still be imported, compiled ones only under the same Python version. "
                f"The real {name} is untouched."
            ]
        if not self._own_paths:
            return []
        paths = ", ".join(os.path.relpath(path, self.workspace) for path in self._own_paths)
        return [f"Read-only in the sandbox, because the executor itself runs from there: {paths}."]

    def _make_fixed_mounts(self) -> list[Mount]:
        scratch = self.scratch
        accounts = {0: "root:x:0:0::/root:/bin/bash", 65534: "nobody:x:65534:65534::/:/bin/false"}
        accounts[self.uid] = f"{self._user}:x:{self.uid}:{self.gid}::{HOME}:/bin/bash"
        groups = {self.gid: self._user, 0: "root", 65534: "nogroup"}
        etc = {
            "passwd": "".join(f"{line}\n" for line in accounts.values()).encode(),
            "group": "".join(f"{name}:x:{gid}:\n" for gid, name in groups.items()).encode(),
            "hosts": hosts_file(self._host_names).encode(),
            "gitconfig": b"",
        }
        settings = scratch.folder("settings")
        for name, folder in self.folders.below_home().items():
            if parent := os.path.dirname(name):
                scratch.make_mount_point(scratch.folder("home"), parent)
            if not os.path.lexists(link := os.path.join(scratch.folder("home"), name)):
                os.symlink(folder, link)
        return [
            Mount("/tmp", scratch.folder("tmp", 0o1777), writable=True),
            Mount(HOME, scratch.folder("home"), writable=True),
            Mount(SETTINGS, settings),
            *self.more_mounts,
            *(Mount(f"/etc/{name}", scratch.file(name, content)) for name, content in etc.items()),
        ]

    def _venv_mounts(self) -> list[Mount]:
        if self.project_venv and not self.venv_is_covered:
            return []
        folder, writable = self._private_venv(), self._writable
        if not writable and not os.path.exists(f"{folder}/pyvenv.cfg"):
            folder, writable = self.scratch.folder("venv"), True
        elif not os.path.exists(folder):
            os.makedirs(folder, exist_ok=True)
            self.scratch.give_to_owner(folder)
        parts = [
            part
            for part in ("bin", "lib")
            if self.project_venv and toolchain.is_real_folder(f"{self.venv}/{part}")
        ]
        originals = [_vetted(f"{COVERED_VENV}/{part}", f"{self.venv}/{part}", False) for part in parts]
        return [Mount(self.venv, folder, writable), *originals]

    def _cover_mounts(self, plan: MountPlan, hider: Hider) -> Iterable[Mount]:
        ignored = self._ignored = []
        sources: dict[Cover, str] = {}
        for path, cover in plan.covers.items():
            if cover not in sources:
                name = f"cover-{hashlib.sha256(cover.content).hexdigest()[:16]}-{cover.mode:o}"
                is_folder = cover.kind == "folder"
                sources[cover] = (
                    self.scratch.folder("empty") if is_folder else self.scratch.file(name, cover.content)
                )
                if not is_folder:
                    os.chmod(sources[cover], cover.mode)
            target = os.path.normpath(os.path.join(self.workspace, os.fsdecode(path)))
            if not (self._runtime.is_remote or can_be_covered(target)):
                raise WorkspaceError(
                    f"cannot hide {target}: its disk ignores letter case, and would show it under another "
                    "spelling. Use Docker, which works on a copy there, or move the workspace to a Linux disk."
                )
            yield Mount(target, sources[cover])
            # Otherwise `git add -A` would commit the placeholder.
            ignored.append(ignore_pattern(hider.in_repository(path)))

    def write_git_settings(self) -> None:
        """Fill in the files that `mounts` named. Call before the sandbox runs a command."""
        self.git.write_settings(self._ignored)

    def mounts(self, plan: MountPlan, hider: Hider) -> list[Mount]:
        """Where two want the same place, the later and stricter one gets it."""
        self._fixed_mounts = self._fixed_mounts or self._make_fixed_mounts()
        read_only = {*plan.read_only, *self._own_paths}
        # A mount point cannot be renamed, so nothing can be put in a protected path's place.
        above_own = folders_above(self._own_paths, self.roots)
        inside = [
            _vetted(path, path, self._writable and not any(is_within(path, top) for top in read_only))
            for path in sorted({*self.roots, *plan.pinned, *above_own, *read_only})
        ]
        inside += [_vetted(path, path, False) for path in self.folders.read]
        inside += self.git.mounts(plan.worktrees, [*self._fixed_mounts, *self.tools.mounts, *inside])
        inside += self._cover_mounts(plan, hider)
        if self.venv_is_covered:
            inside = [mount for mount in inside if not is_within(mount.target, self.venv)]
        return list(
            {
                mount.target: mount
                for mount in (*self._fixed_mounts, *self.tools.mounts, *inside, *self._venv_mounts())
            }.values()
        )

    def prepare_mount_points(self, mounts: Iterable[Mount]) -> None:
        """A workspace under /tmp needs its folder made in the sandbox's /tmp. No sandbox may be running."""
        private = {mount.target: mount.source for mount in self._fixed_mounts if mount.writable}
        private |= self.tools.private_folders
        by_target = {mount.target: mount for mount in mounts}
        for target, mount in by_target.items():
            top = os.path.dirname(target)
            while top != "/" and top not in by_target:
                top = os.path.dirname(top)
            if top in private:
                self.scratch.make_mount_point(
                    private[top], os.path.relpath(target, top), os.path.isfile(mount.source)
                )

    def on_host(self, path: str) -> str | None:
        """Where a path that the sandbox can write is on the host. None for any other."""
        if self.venv_is_private and is_within(path, self.venv):
            return self._private_venv() + path.removeprefix(self.venv)
        if any(is_within(path, root) for root in self.roots):
            return path
        if any(is_within(path, folder) for folder in self.folders.read_only):
            return None
        for top, name in (("/tmp", "tmp"), (HOME, "home")):
            if is_within(path, top):
                return f"{self.scratch.path}/{name}{path.removeprefix(top)}"
        return None
