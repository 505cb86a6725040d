"""What the sandbox's git needs besides the workspace: the person's settings and hooks, and the repository around it."""

import os
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import islice

from executor.git.repository import Repository, read_regular
from executor.git.sandbox_config import carried_over, config_text, overriding_variables
from executor.git.user_config import user_settings
from executor.model.errors import explained
from executor.model.spec import SETTINGS, Mount
from executor.secrets.files import has_secret, stripped
from executor.secrets.redaction import Redactor, secrets_in_environment
from executor.util.paths import is_within, outermost
from executor.workspace.folders import READ, HostFolders, objection_to_adding
from executor.workspace.scratch import Scratch
from executor.workspace.staged_copy import StagedCopy

_MOST_HOOK_FILES = 200
_LARGEST_FILE = 1 << 20


class SandboxGit:
    """With `is_copy`, the sandbox shares no file with the host."""

    def __init__(self, folders: HostFolders, state_folder: str, scratch: Scratch, is_copy: bool) -> None:
        self.folders = folders
        self._scratch = scratch
        self._is_copy = is_copy
        self._visible = (*folders.writable, *folders.read)
        self._own_ignored: bytes | None = None
        # The files outside the workspace, from the repository's top, of which git has had new versions.
        self.restaged: set[str] = set()
        top = folders.shown_as_staged
        self.staged = StagedCopy(folders.workspace, top, self._visible, state_folder) if top else None

    def repositories(self) -> list[Repository]:
        """Those of the workspace and of the folders that are added to it, as they are now."""
        found = (
            Repository.around(root, self._visible) for root in (self.folders.workspace, *self.folders.also)
        )
        return list({repository.git_folder: repository for repository in found if repository.top}.values())

    @cached_property
    def own_settings(self) -> dict[str, str]:
        workspace = self.folders.workspace
        return user_settings(workspace, Repository.around(workspace, self._visible))

    def refresh(self) -> None:
        """Keep the rest of the repository in step with the index."""
        if self.staged:
            with explained("copy the rest of the repository"):
                self.restaged |= self.staged.refresh()

    def shows(self, path: str) -> bool:
        """Whether the sandbox has this path of the host's, or a copy of it."""
        if any(is_within(path, root) for root in (*self._visible, "/usr")):
            return True
        top = self.folders.top or ""
        return bool(
            self.staged and is_within(path, top) and os.path.lexists(self.staged.folder + path[len(top) :])
        )

    def variables(self) -> dict[str, str]:
        # Not every git reads /etc/gitconfig: conda's has its own.
        variables = {"GIT_CONFIG_SYSTEM": f"{SETTINGS}/gitconfig"}
        if self.staged:
            variables["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
        return variables | overriding_variables(self.repositories())

    def mounts(self, worktrees: Collection[str], others: Collection[Mount]) -> list[Mount]:
        """`worktrees` are the `.git` files of unseen worktrees. Git prunes none that has something there."""
        shown = [
            "/usr",
            f"{self.folders.top}/.git",
            *(mount.target for mount in others if mount.target != "/tmp"),
        ]
        mounts = [
            Mount(path, self._scratch.folder("empty"))
            for path in sorted(() if self._is_copy else worktrees)
            if not any(is_within(path, folder) for folder in shown)
        ]
        if self.staged and (top := self.folders.top):
            targets = (mount.target for mount in (*others, *mounts))
            self.staged.make_mount_points(outermost(path for path in targets if path.startswith(f"{top}/")))
            mounts.append(Mount(top, self.staged.folder))
        return mounts

    def write_settings(self, ignored: Iterable[bytes]) -> None:
        """`ignored` are more lines for the ignore file. Call before the sandbox runs a command."""
        if self._own_ignored is None:
            self._own_ignored = self._own_file("core.excludesfile", "ignore")
            text = config_text(self._settings(), has_copies=self._is_copy or self.staged is not None)
            for name in ("settings/gitconfig", "gitconfig"):
                self._scratch.file(name, text)
        self._scratch.file("settings/gitignore", b"\n".join([self._own_ignored, *ignored, b""]))

    def _settings(self) -> dict[str, str]:
        redactor = Redactor(secrets_in_environment())
        settings = {
            key: value
            for key, value in carried_over(self.own_settings).items()
            # An alias or a filter is a command line, which may hold a token.
            if not key.startswith(("alias.", "filter.", "merge.", "diff.", "hook."))
            or redactor.text(value) == value
        }
        settings["core.excludesFile"] = f"{SETTINGS}/gitignore"
        if attributes := self._own_file("core.attributesfile", "attributes"):
            self._scratch.file("settings/gitattributes", attributes)
            settings["core.attributesFile"] = f"{SETTINGS}/gitattributes"
        if os.path.isabs(hooks := os.path.expanduser(settings.get("core.hookspath", ""))):
            settings["core.hookspath"] = self._hooks_inside(os.path.realpath(hooks))
        return settings

    def _own_file(self, key: str, name: str) -> bytes:
        default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", name)
        return _without_secrets(os.path.expanduser(self.own_settings.get(key, default)))

    def _hooks_inside(self, folder: str) -> str:
        """Where the sandbox has the hooks that the person runs in every repository."""
        is_visible = any(is_within(folder, root) for root in self._visible)
        if is_visible or objection_to_adding(folder, self.folders.workspace, READ):
            return folder
        for path in islice(_files_below(folder), _MOST_HOOK_FILES):
            name = os.path.join("settings/git-hooks", os.path.relpath(path, folder))
            self._scratch.folder("settings/git-hooks")
            self._scratch.folder(os.path.dirname(name))
            real = os.path.realpath(path)
            if os.path.isfile(real) and os.path.getsize(real) > _LARGEST_FILE:
                # A program, which is of use only if the sandbox has it at the same place.
                os.symlink(real, os.path.join(self._scratch.path, name))
            else:
                copy = self._scratch.file(name, _without_secrets(path))
                os.chmod(copy, 0o755 if os.access(path, os.X_OK) else 0o644)
        return f"{SETTINGS}/git-hooks"


def _files_below(folder: str) -> Iterator[str]:
    for place, subfolders, names in os.walk(folder):
        subfolders[:] = sorted(name for name in subfolders if name != ".git")
        yield from (os.path.join(place, name) for name in sorted(names))


def _without_secrets(path: str) -> bytes:
    content = read_regular(os.path.realpath(path), _LARGEST_FILE)
    return stripped(path, content).content if content and has_secret(path, content) else content
