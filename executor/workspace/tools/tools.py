"""All that one session takes from the user's own tools: mounts, variables, and files in the sandbox's home."""

import json
import os
import shlex
import shutil
from contextlib import suppress

from executor.model.spec import HOME, OFFLINE_SWITCHES, SETTINGS, Mount, Runtime
from executor.policy.schema import Policy
from executor.util.paths import is_within
from executor.workspace.folders import HostFolders
from executor.workspace.scratch import Scratch
from executor.workspace.toolchain import PRIVATE_VENV, ProjectVenv
from executor.workspace.tools import catalog, credentials
from executor.workspace.tools.cache_mounts import CacheMounts
from executor.workspace.tools.downloads import Downloads
from executor.workspace.tools.places import Places, entries, within_any
from executor.workspace.tools.python import Python, chosen_python, first_python3, trusted_prefixes
from executor.workspace.tools.settings import UserSettings
from executor.workspace.tools.staleness import Snapshot
from executor.workspace.tools.toolchains import Toolchains

# Installers add to these, so in the sandbox's home they are real folders.
_OPEN_FOLDERS = (".local/", "go/bin")
_OWN_PROGRAMS = (f"{HOME}/.local/bin", f"{HOME}/go/bin")


class UserTools:
    # Until a sandbox has failed to start with them.
    tries_overlays = True

    def __init__(
        self, folders: HostFolders, state_folder: str, runtime: Runtime, scratch: Scratch, policy: Policy
    ) -> None:
        self._folders = folders
        self._roots = folders.writable
        self._state_folder = state_folder
        self._runtime = runtime
        self._scratch = scratch
        self._is_wanted = policy.sandbox.user_tools
        limit = policy.limits.disk_bytes
        if runtime.is_remote:
            # They are copied in with the workspace, and must leave room for it.
            limit = min(limit, policy.limits.copy_bytes // 8)
        self._downloads = downloads = Downloads(state_folder, scratch, limit)
        # What a sandbox that may not write the workspace downloads is not for those that may.
        if policy.workspace.read_only:
            downloads = Downloads(scratch.folder("downloads"), scratch, limit)
        places = Places(folders.writable, folders.read_only)
        self._settings = UserSettings(places)
        if self._is_wanted:
            self._settings.read()
        self._caches = CacheMounts(places, downloads, scratch)
        if not runtime.is_remote:
            self._caches.place(self._settings, self._is_wanted)
        self.snapshot = Snapshot()
        self._toolchains = Toolchains(places, self.snapshot)
        self._has_home = False
        self._cargo_home = os.path.dirname(self._caches.target("cargo-registry"))
        if not places.is_free(self._cargo_home):
            self._cargo_home = f"{HOME}/.cargo"
        self.mounts: list[Mount] = []
        # What the private venv is made of, if not the system's Python.
        self.python: Python | None = None
        self._python_is_a_shim = False

    def look(self, venv: ProjectVenv | None) -> None:
        """Call before each sandbox starts, while none runs: the user may have changed their tools."""
        places = Places(self._roots, self._folders.read_only)
        self.snapshot = snapshot = Snapshot()
        self._toolchains = toolchains = Toolchains(places, snapshot, tuple(self._caches.targets.values()))
        system = []
        if self._runtime.uses_host_programs:
            if self._is_wanted:
                toolchains.discover()
            for prefix in trusted_prefixes(venv, places, self._state_folder, self._downloads.quiet_since_ns):
                toolchains.add_python(prefix)
            program = first_python3(toolchains, self._roots)
            self.python = chosen_python(program)
            self._python_is_a_shim = os.path.basename(os.path.dirname(program)) == "shims"
            system = credentials.covers(
                self._scratch, "/usr", snapshot.find_credentials("/usr", catalog.SYSTEM)
            )
        self.mounts = [*system, *toolchains.mounts(self._scratch), *self._cache_mounts()]
        # Cargo writes its locks beside its caches.
        self.mounts += [Mount(*pair, writable=True) for pair in self.private_folders.items()]
        if not self._has_home:
            self._has_home = True
            self._furnish_home(places)
            if venv is None:
                self._wrap_uv()

    def _cache_mounts(self) -> list[Mount]:
        with suppress(PermissionError):
            return self._caches.mounts(self.snapshot, self.tries_overlays)
        self.tries_overlays = False
        return self._caches.mounts(self.snapshot, overlays=False)

    def do_without_overlays(self) -> bool:
        """After a sandbox has failed to start. Whether that changes anything."""
        had_some, self.tries_overlays = any(mount.layer for mount in self.mounts), False
        return had_some

    @property
    def private_folders(self) -> dict[str, str]:
        """Target -> source, for the writable mounts that others are made in."""
        return {} if is_within(self._cargo_home, HOME) else {self._cargo_home: self._scratch.folder("cargo")}

    def variables(self, venv: str, is_projects: bool, system_path: str) -> dict[str, str]:
        own, users = [f"{venv}/bin", f"{SETTINGS}/bin"], self._toolchains.path
        # A shim chooses its Python in each folder anew, which a venv ahead of it would prevent.
        folders = [own[1], *users, own[0]] if self._python_is_a_shim and not is_projects else [*own, *users]
        path = ":".join(dict.fromkeys([*folders, *system_path.split(":"), *_OWN_PROGRAMS]))
        return {**self._tool_variables(), "PATH": path, "VIRTUAL_ENV": venv}

    def _tool_variables(self) -> dict[str, str]:
        variables = {**self._toolchains.variables, **self._settings.variables}
        variables |= {
            cache.variable: target for cache, target in self._caches.targets.items() if cache.variable
        }
        variables |= {
            **{name: offline for name, (offline, _) in OFFLINE_SWITCHES.items()},
            "CARGO_HOME": self._cargo_home,
            "CARGO_INSTALL_ROOT": f"{HOME}/.local",
            "RUSTUP_AUTO_INSTALL": "0",
            "CONDA_PKGS_DIRS": self._caches.target("conda"),
        }
        if "MISE_DATA_DIR" in variables:
            variables["MISE_TRUSTED_CONFIG_PATHS"] = self._roots[0]
        if self._settings.npm_registries:
            variables["npm_config_globalconfig"] = f"{SETTINGS}/npmrc"
        return variables

    def _furnish_home(self, places: Places) -> None:
        """No sandbox has run yet, so nothing in the way is a link of its making."""
        scratch, store = self._scratch, self._caches.target("pnpm-store")
        cargo = "home/.cargo" if is_within(self._cargo_home, HOME) else "cargo"
        texts = {f"home/{name}": text for name, text in self._settings.files.items()}
        texts |= {
            f"{cargo}/config.toml": self._settings.cargo,
            "settings/npmrc": self._settings.npm_registries,
            # node_modules names its store, and pnpm refuses to work with any other.
            "home/.config/pnpm/rc": f"store-dir={store}\n",
            "home/.config/pnpm/config.yaml": f"storeDir: {json.dumps(store)}\n",
            "home/.yarnrc": f"cache-folder {json.dumps(self._caches.target('yarn'))}\n",
            "home/.yarnrc.yml": f"globalFolder: {json.dumps(self._caches.target('yarn-berry'))}\n",
        }
        for name, text in texts.items():
            if text:
                self._scratch.make_parents(name)
                scratch.give_to_owner(scratch.file(name, text.encode(errors="surrogateescape")))
        links = {cache.in_home: target for cache, target in self._caches.targets.items() if cache.in_home}
        if cargo == "cargo":
            links[".cargo"] = self._cargo_home
        for path in self._toolchains.shown():
            name = os.path.relpath(path, places.real_home)
            if name.startswith(_OPEN_FOLDERS) and os.path.isdir(path):
                links |= {
                    f"{name}/{entry.name}": entry.path for entry in entries(path) if entry.name != ".lock"
                }
            elif not name.startswith("../"):
                links[name] = path
        for name, target in links.items():
            if not any(name.startswith(f"{other}/") for other in links) and target != f"{HOME}/{name}":
                with suppress(FileExistsError):
                    self._scratch.make_parents(f"home/{name}")
                    os.symlink(target, os.path.join(scratch.path, "home", name))

    def _wrap_uv(self) -> None:
        """uv would fill the private venv in place of one that a command makes, and warn of it at each run."""
        folders = [folder for folder in self._toolchains.path if not within_any(folder, self._roots)]
        if uv := shutil.which("uv", path=":".join(folders)):
            unset = f'[ "$VIRTUAL_ENV" != {PRIVATE_VENV} ] || unset VIRTUAL_ENV'
            self._scratch.make_parents(name := "settings/bin/uv")
            script = f'#!/bin/sh\n{unset}\nexec {shlex.quote(uv)} "$@"\n'
            os.chmod(self._scratch.file(name, os.fsencode(script)), 0o755)

    def close(self) -> None:
        """Call once the last sandbox has stopped."""
        self._downloads.close()
