"""Keeping a sandbox from secrets that appear while it runs. No mount can be added to it, so it must stop."""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from executor.model.errors import SandboxLost
from executor.shell import notices
from executor.shell.persistent import PersistentShell
from executor.workspace.hiding import CoverKind, Hider

# Whether a path is as the sandbox left it.
IsOwn = Callable[[bytes], bool]
# All such paths that have changed since the last call.
TakeOwn = Callable[[], Collection[bytes]]


class SecretWatch:
    def __init__(self, hider: Hider, shell: PersistentShell) -> None:
        self._hider = hider
        self._tree = hider.tree
        self._shell = shell
        self._git = shell.git
        self._changes = hider.tree.cursor()
        self._look_at = 0.0

    def between_commands(self, take_own: TakeOwn) -> None:
        """Find new secrets and sockets, and end the jobs that could reach one."""
        shell = self._shell
        self._tree.refresh()
        self._changes.take()
        self._git.refresh()
        self._hider.update(self._ask_for_own_sockets, take_own())
        if not (shell.busy and shell.mount_plan and self._hider.covers):
            return
        if exposed := {*self._uncovered(shell.mount_plan.covers), *shell.lost_mounts()}:
            shell.must_restart(f"{notices.listed(exposed)} had to be hidden from it")

    def in_command(self, is_own: IsOwn, take_own: TakeOwn) -> str | None:
        """The reason to stop it, if another program has saved a secret that it could read."""
        started, tree = time.monotonic(), self._tree
        if started < self._look_at or self._shell.is_remote:
            return None
        tree.refresh()
        covers = self._hider.covers
        self._hider.update_read_only()
        self._git.refresh()
        theirs = {path for path in self._changes.take() if path in tree and not is_own(path)}
        if any(self._hider.is_unjudged(path, tree.stamp(path) or b"") for path in theirs):
            # The guest is busy, and cannot be asked which sockets are its own.
            self._hider.update(
                lambda paths: [p for p in paths if p not in theirs and p not in covers], take_own()
            )
        # A command that writes many files must not keep a core busy here.
        self._look_at = started + 10 * (time.monotonic() - started)
        exposed = self._uncovered(covers) if self._hider.covers is not covers else ()
        # What the command made unreadable is covered from the next one on.
        exposed = [path for path in exposed if not is_own(os.fsencode(path))]
        return notices.about_new_secrets(exposed) if exposed else None

    def _uncovered(self, known: Collection[bytes]) -> list[str]:
        sandbox = self._shell.sandbox
        if sandbox is None or self._shell.is_remote:
            return []
        return [
            os.fsdecode(path)
            for path, cover in self._hider.covers.items()
            if path not in known and not (cover.kind is CoverKind.SOCKET and sandbox.blocks_host_sockets)
        ]

    def _ask_for_own_sockets(self, paths: list[bytes]) -> set[bytes]:
        root = os.fsencode(self._tree.root)
        inside = {os.path.normpath(os.path.join(root, path)): path for path in paths}
        with suppress(SandboxLost):
            if sandbox := self._shell.sandbox:
                return {inside[path] for path in sandbox.own_sockets(inside) if path in inside}
        return set()
