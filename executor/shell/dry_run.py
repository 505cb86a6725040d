"""The dry run: a second sandbox in which everything writable is a throwaway layer, or a throwaway copy."""

import os
import stat
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from executor.core.cancellation import Cancellation
from executor.guest.state import ShellState
from executor.model.errors import RuntimeUnavailable
from executor.model.plan import Plan
from executor.model.result import Action, Result
from executor.model.spec import Mount, Runtime
from executor.policy.schema import Policy
from executor.shell import notices
from executor.shell.outcome import result_of
from executor.shell.running import Enclosure
from executor.util.paths import SYSTEM_PATH, is_within
from executor.workspace.hiding import Hider
from executor.workspace.layout import Layout, MountPlan
from executor.workspace.overlay import Preview, preview_copy, preview_overlay
from executor.workspace.scratch import Scratch


def _layered(mount: Mount, scratch: Scratch, name: str) -> Mount:
    # The top of an overlay takes its owner and mode from the upper folder.
    scratch.folder(f"{name}/upper", stat.S_IMODE(os.stat(mount.source).st_mode))
    scratch.folder(f"{name}/work")
    return replace(mount, layer=os.path.join(scratch.path, name), identity=None)


def _copied(mount: Mount, scratch: Scratch, name: str) -> Mount:
    copy = os.path.join(scratch.path, f"{name}-copy")
    if os.path.lexists(copy):
        return Mount(mount.target, copy, writable=True)
    environment = {"PATH": SYSTEM_PATH, "LC_ALL": "C"}
    done = subprocess.run(["cp", "-a", mount.source, copy], env=environment, capture_output=True, check=False)
    # What this user cannot read, the sandbox could not read either.
    if faults := [line for line in done.stderr.splitlines() if not line.endswith(b"Permission denied")]:
        raise RuntimeUnavailable(f"cannot copy {mount.source} for a dry run: {os.fsdecode(faults[0])}")
    return Mount(mount.target, copy, writable=True)


class Rehearsal:
    def __init__(self, runtime: Runtime, layout: Layout, hider: Hider, policy: Policy) -> None:
        self._runtime = runtime
        self._layout = layout
        self._hider = hider
        self._policy = policy
        self._overlays_work = not runtime.is_remote
        self._shared: Scratch | None = None

    @contextmanager
    def series(self) -> Iterator[Scratch]:
        """Dry runs inside it share their layers, so each finds what those before it wrote."""
        if self._shared:
            yield self._shared
            return
        self._shared = scratch = Scratch(self._runtime.name, self._layout.uid, self._layout.gid)
        try:
            yield scratch
        finally:
            self._shared = None
            scratch.remove()

    def _open(self, scratch: Scratch) -> Enclosure:
        layout = self._layout
        planned = layout.mounts(MountPlan(self._hider.covers, frozenset(), frozenset()), self._hider)
        # A pin would show the real folder through the layer above it.
        mounts = [
            mount
            for mount in planned
            if not (
                mount.writable
                and mount.source not in layout.roots
                and is_within(mount.source, layout.workspace)
            )
        ]
        while True:
            throwaway = _layered if self._overlays_work else _copied
            try:
                made = [
                    throwaway(m, scratch, f"layer-{n}") if m.writable else m for n, m in enumerate(mounts)
                ]
                return Enclosure(self._runtime, layout, scratch, made, self._hider, self._policy)
            except RuntimeUnavailable:
                if not self._overlays_work:
                    raise
                self._overlays_work = False

    def run(self, action: Action, plan: Plan, state: ShellState, cancellation: Cancellation) -> Result:
        workspace, refusals = self._layout.workspace, []
        is_in_series = self._shared is not None
        with ExitStack() as stack:
            scratch = stack.enter_context(self.series())
            stack.callback(self._runtime.clean_up, scratch.name)
            enclosure = self._open(scratch)
            try:
                enclosure.seal(state, first_job=1)
                verification = enclosure.verifier.verify_again()
                if not verification.passed:
                    raise RuntimeUnavailable(verification.explain())
                execution = enclosure.run(action, cancellation, guard_mounts=bool(self._hider.covers))
                if enclosure.mirror and execution.ending != "lost":
                    enclosure.end_processes()
                    refusals = enclosure.mirror.pull()
                    if is_in_series:
                        enclosure.mirror.pull_scratch()
            finally:
                enclosure.stop()
            top = next(mount for mount in enclosure.mounts if mount.target == workspace)
            preview = Preview((), "")
            if top.writable:
                preview = (
                    preview_overlay(workspace, f"{top.layer}/upper")
                    if top.layer
                    else preview_copy(workspace, top.source)
                )
        if execution.listener_error:
            raise execution.listener_error
        told = notices.about_events(execution.events, self._policy) + notices.about_copy(refusals)
        told += notices.about_failure(plan, self._policy) if execution.status else []
        return result_of(
            action,
            plan,
            verification,
            execution,
            changes=preview.changes,
            diff=preview.diff,
            notices=tuple(told),
            discarded=notices.discarded(refusals),
        )
