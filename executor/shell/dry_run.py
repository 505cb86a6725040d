"""The dry run: a second sandbox in which everything writable is a throwaway layer, or a throwaway copy."""

import os
import stat
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from executor.core.call import SessionCall
from executor.guest.state import ShellState
from executor.model.errors import RuntimeUnavailable
from executor.model.plan import Plan
from executor.model.result import Action, Result
from executor.model.spec import Mount
from executor.shell import notices
from executor.shell.execution import Ending
from executor.shell.running import RunningSandbox, SandboxSetup
from executor.util.paths import SYSTEM_PATH, is_within
from executor.workspace.layout import MountPlan
from executor.workspace.overlay import Preview, preview_copy, preview_overlay
from executor.workspace.scratch import Scratch


def _layered(mount: Mount, scratch: Scratch, name: str) -> Mount:
    # The top of an overlay takes its owner and mode from the upper folder.
    scratch.folder(f"{name}/upper", stat.S_IMODE(os.stat(mount.source).st_mode))
    scratch.folder(f"{name}/work")
    between = (*mount.between, f"{mount.layer}/upper") if mount.layer else ()
    return replace(mount, layer=os.path.join(scratch.path, name), between=between, identity=None)


def _copied(mount: Mount, scratch: Scratch, name: str) -> Mount:
    if mount.layer:  # a cache, which is too large to copy
        return _layered(mount, scratch, name)
    copy = os.path.join(scratch.path, f"{name}-copy")
    if os.path.lexists(copy):
        return Mount(mount.target, copy, writable=True)
    environment = {"PATH": SYSTEM_PATH, "LC_ALL": "C"}
    done = subprocess.run(["cp", "-a", mount.source, copy], env=environment, capture_output=True, check=False)
    # What this user cannot read, the sandbox could not read either.
    if faults := [line for line in done.stderr.splitlines() if not line.endswith(b"Permission denied")]:
        raise RuntimeUnavailable(f"cannot copy {mount.source} for a dry run: {os.fsdecode(faults[0])}")
    return Mount(mount.target, copy, writable=True)


@contextmanager
def throwaway_scratch(setup: SandboxSetup) -> Iterator[Scratch]:
    """Room for the layers of dry runs. Those that share it each find what the one before wrote."""
    scratch = Scratch(setup.runtime.name, setup.layout.uid, setup.layout.gid)
    try:
        yield scratch
    finally:
        scratch.remove()


class ThrowawaySandboxes:
    """`waiting` is entered around each slow step that needs nothing of the session's own sandbox or index."""

    def __init__(self, setup: SandboxSetup, waiting: Callable[[], AbstractContextManager[object]]) -> None:
        self._setup = setup
        self._waiting = waiting
        self._overlays_work = not setup.runtime.is_remote

    def run(
        self, action: Action, plan: Plan, state: ShellState, call: SessionCall, series: Scratch | None
    ) -> Result:
        setup, not_taken = self._setup, []
        with ExitStack() as stack:
            scratch = series or stack.enter_context(throwaway_scratch(setup))
            stack.callback(setup.runtime.clean_up, scratch.name)
            sandbox = self._start(scratch)
            try:
                sandbox.seal(state, first_job=1)
                verification = sandbox.verifier.verify_again()
                if not verification.passed:
                    raise RuntimeUnavailable(verification.explain())
                with self._waiting():
                    execution = sandbox.run(action, call)
                if sandbox.mirror and execution.ending is not Ending.LOST:
                    sandbox.end_processes()
                    not_taken = sandbox.mirror.pull()
                    if series:
                        sandbox.mirror.pull_scratch()
            finally:
                sandbox.stop()
            with self._waiting():
                preview = self._preview(sandbox.mounts)
                stack.close()
        told = notices.about_execution(execution, setup.policy) + notices.about_copy(not_taken)
        if execution.status:
            told += notices.about_failure(plan, setup.policy)
        return execution.result(
            action,
            plan,
            verification,
            changes=preview.changes,
            diff=preview.diff,
            notices=tuple(told),
            discarded=notices.discarded(not_taken),
        )

    def _start(self, scratch: Scratch) -> RunningSandbox:
        while True:
            try:
                return RunningSandbox(self._setup, scratch, self._mounts(scratch))
            except RuntimeUnavailable:
                if not self._overlays_work:
                    raise
                self._overlays_work = False

    def _mounts(self, scratch: Scratch) -> list[Mount]:
        layout, hider = self._setup.layout, self._setup.hider
        throwaway = _layered if self._overlays_work else _copied
        while True:
            covers = hider.covers
            # A pin would show the real folder through the layer above it.
            planned = [
                mount
                for mount in layout.mounts(MountPlan(covers, frozenset(), frozenset()), hider)
                if not mount.writable
                or mount.source in layout.roots
                or not any(is_within(mount.source, root) for root in layout.roots)
            ]
            with self._waiting():
                mounts = [
                    throwaway(m, scratch, f"layer-{n}") if m.writable else m for n, m in enumerate(planned)
                ]
            # A secret that was saved meanwhile may be in the copy.
            if hider.covers == covers:
                return mounts

    def _preview(self, mounts: Iterable[Mount]) -> Preview:
        layout, by_target = self._setup.layout, {mount.target: mount for mount in mounts}
        previews = [
            preview_overlay(layout.workspace, f"{top.layer}/upper", top.target)
            if top.layer
            else preview_copy(layout.workspace, top.source, top.target)
            for top in (by_target[root] for root in layout.roots)
            if top.writable
        ]
        changes = tuple(change for preview in previews for change in preview.changes)
        return Preview(changes, "".join(preview.diff for preview in previews))
