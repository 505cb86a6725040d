"""A person's view of the quarantine, from a process that has no sandbox."""

import difflib
import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager

from executor.model.errors import InputError, WorkspaceError, explained
from executor.secrets.redaction import Redactor, secrets_in_environment
from executor.util.paths import outermost
from executor.workspace.folders import host_folders
from executor.workspace.journal.lock import WorkspaceLock
from executor.workspace.quarantine.files import FileVersion
from executor.workspace.quarantine.quarantine import Quarantine
from executor.workspace.quarantine.store import Quarantined, QuarantineStore
from executor.workspace.state import workspace_state
from executor.workspace.tree import Tree

_SECONDS_FOR_LOCK = 30


class Review:
    def __init__(self, workspace: str | os.PathLike[str] = ".") -> None:
        self.workspace = os.path.realpath(workspace)
        if not os.path.isdir(self.workspace):
            raise WorkspaceError(f"the workspace {self.workspace} is not a folder")
        self._state_folder = workspace_state(self.workspace, create=False)
        self._store = QuarantineStore(self._state_folder)

    def held(self) -> list[Quarantined]:
        """Oldest first."""
        self._store.load()
        with explained("read the quarantine"):
            return self._store.held()

    def find(self, name: str) -> Quarantined:
        """By its id, the start of that, or its path."""
        held = self.held()
        matches = [item for item in held if item.path == name or (name and item.id.startswith(name))]
        if len(matches) > 1:
            raise InputError(f"{name} could mean any of {', '.join(item.id for item in matches)}")
        if not matches:
            raise InputError(
                f"nothing named {name!r} is in quarantine for {self.workspace}. "
                "`executor quarantine` lists what is, and --workspace names another folder."
            )
        return matches[0]

    def diff(self, item: Quarantined) -> str:
        """What releasing it would do."""
        if item.aside:
            return (
                f"It is too large to copy, or not a plain file. It waits in the workspace as {item.aside}\n"
            )
        put_back = None if item.partial else item.put_back
        before = self._lines(put_back, self._store.content(put_back) or b"")
        after = self._lines(item.version, self._store.held_content(item))
        lines = difflib.unified_diff(before, after, "trusted", "quarantined", lineterm="")
        return "".join(f"{line}\n" for line in lines) or "Nothing differs but secret values.\n"

    def _lines(self, version: FileVersion | None, content: bytes) -> list[str]:
        if version is None:
            return []
        # The redactor leaves what could be a command, so a plant cannot hide as a secret.
        text = Redactor(secrets_in_environment()).text(content.decode(errors="backslashreplace"))
        if version.is_link:
            return [f"(a symbolic link to {text})"]
        lines = text.removesuffix("\n").split("\n")
        return ["(executable)", *lines] if version.mode & stat.S_IXUSR else lines

    def release(self, item: Quarantined) -> tuple[Quarantined, ...]:
        """Returns what the release displaced or brought into use, which is held in its turn."""
        git = host_folders(self.workspace).git
        extra_roots = outermost([*git, *self._store.roots_besides(git)])
        with self._locked(), Tree(self.workspace, extra_roots, watch=False) as tree:
            return Quarantine(tree, self._state_folder).release(item)

    def drop(self, items: list[Quarantined]) -> None:
        """One that was set aside in the workspace stays there."""
        if items:
            with self._locked():
                self._store.load()
                self._store.forget(items)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with closing(WorkspaceLock(self._state_folder)) as lock:
            lock.acquire(_SECONDS_FOR_LOCK)
            yield
