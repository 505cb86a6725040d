"""Keeping a verified sandbox of the right shape running, and carrying the shell's state from one to the next."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from executor.guest.state import ShellState
from executor.model.errors import SandboxLost, WorkspaceError
from executor.model.result import Job
from executor.model.spec import Runtime
from executor.model.verification import Verification
from executor.policy.schema import Policy
from executor.shell import notices
from executor.shell.grants import Grants
from executor.shell.running import Enclosure, Execution, system_path
from executor.workspace.hiding import Cover, Hider
from executor.workspace.layout import Layout, MountPlan

_MOUNTS_CHANGED = "its mounts had to change"


class Keeper:
    def __init__(
        self, runtime: Runtime, layout: Layout, hider: Hider, policy: Policy, grants: Grants | None
    ) -> None:
        """Without `grants`, the sandbox has no way out at all."""
        self._grants = grants
        self._runtime = runtime
        self._layout = layout
        self._hider = hider
        self._policy = policy
        self.enclosure: Enclosure | None = None
        self.shape: MountPlan | None = None
        self.variables: Mapping[str, str] = {}
        self.state = ShellState.initial(os.fsencode(layout.workspace), b"0022", {})
        self.rebound_builtins: frozenset[str] = frozenset()
        # To be told with the next result.
        self.notices: list[str] = []
        # (why, path) for each change in a remote sandbox that the workspace did not take as it was.
        self.refusals: set[tuple[str, str]] = set()
        self._next_job = 1
        self.running_jobs: list[Job] = []
        self.has_python = False
        # Why the last action's changes did not all come back from a remote sandbox.
        self.copy_trouble = ""
        self._copy_is_unchanged = False

    @property
    def busy(self) -> bool:
        return self.enclosure is not None and self.enclosure.busy

    @property
    def has_copy(self) -> bool:
        return self.enclosure is not None and self.enclosure.mirror is not None

    def _launch(self, shape: MountPlan, meanwhile: Callable[[], None]) -> Enclosure:
        mounts = self._layout.mounts(shape, self._hider)
        self._layout.prepare_mount_points(mounts)
        arrive = None if self._grants is None else self._grants.arrive
        return Enclosure(
            self._runtime,
            self._layout,
            self._layout.scratch,
            mounts,
            self._hider,
            self._policy,
            arrive,
            meanwhile,
        )

    def start(self, shape: MountPlan, meanwhile: Callable[[], None] = lambda: None) -> Enclosure:
        layout = self._layout
        layout.look_for_venv()
        self.enclosure = self._launch(shape, meanwhile)
        try:
            if not layout.venv_is_private and not self.enclosure.can_run(layout.venv):
                self.enclosure.stop()
                self.enclosure, layout.venv_is_covered = None, True
                self.enclosure = self._launch(shape, meanwhile)
            if not self.variables:
                self._set_first_state()
            self.enclosure.seal(self.state, self._next_job)
        except BaseException:
            self.abandon("it did not start")
            raise
        self.shape = shape
        return self.enclosure

    def _set_first_state(self) -> None:
        settings = self._policy.sandbox
        passed = {name: os.environ[name] for name in ("TZ", *settings.pass_variables) if name in os.environ}
        own = self._layout.variables(system_path(self._runtime, self._layout))
        self.variables = {**self._runtime.image_environment, **own, **passed, **settings.variables}
        encoded = {os.fsencode(name): os.fsencode(value) for name, value in self.variables.items()}
        self.state = ShellState.initial(self.state.cwd, self.state.umask, encoded)

    def _reshape(self, shape: MountPlan) -> None:
        if self.enclosure and self.enclosure.mirror:
            self.enclosure.mirror.reshape(self._layout.mounts(shape, self._hider))
            self._layout.write_git_settings()
            self.shape = shape
        else:
            self.stop(_MOUNTS_CHANGED)

    def verify(self, shape: MountPlan) -> Verification:
        """Leaves a sandbox running only if it passed."""
        if shape != self.shape:
            self._reshape(shape)
        try:
            verifier = (self.enclosure or self.start(shape)).verifier
            verification = verifier.verify_again()
            if verifier.detached_mounts():
                self.stop(_MOUNTS_CHANGED)
                verification = self.start(shape).verifier.verify_again()
        except SandboxLost:
            self.abandon("it died")
            raise
        if not verification.passed:
            self.abandon("it failed verification")
        return verification

    def exposed(self, covers: Mapping[bytes, Cover]) -> list[str]:
        """Those of `covers` that the running sandbox lacks, or has lost."""
        assert self.enclosure and self.shape
        if self.enclosure.mirror:
            return []
        shielded = ("socket",) * self.enclosure.blocks_host_sockets
        wanted = {path for path, cover in covers.items() if cover.kind not in shielded}
        lost: set[bytes] = set()
        with suppress(SandboxLost):
            self.enclosure.verifier.verify_again()
            detached = self.enclosure.verifier.detached_mounts()
            lost = {os.fsencode(os.path.relpath(path, self._layout.workspace)) for path in detached}
        return [os.fsdecode(path) for path in wanted.difference(self.shape.covers) | lost]

    @contextmanager
    def _copying(self) -> Iterator[None]:
        """After a copy has failed, the two sides can no longer be told to agree."""
        try:
            yield
        except SandboxLost as error:
            self.copy_trouble = str(error)
            self.abandon("it died")
        except BaseException:
            self.abandon("its files could not be copied")
            raise

    def take_changes(self, at_rest: bool = False) -> None:
        """Put a remote sandbox's changes into the workspace. With `at_rest`, its processes end first."""
        is_unchanged, self._copy_is_unchanged = self._copy_is_unchanged, False
        if self.enclosure and (mirror := self.enclosure.mirror) and not is_unchanged:
            with self._copying():
                if at_rest and self.busy:
                    self.enclosure.end_processes()
                self.refusals.update(mirror.pull(reread=self.busy or self.has_python))

    def give_changes(self) -> None:
        """For the jobs of a remote sandbox. A command gets them when it starts."""
        if self.enclosure and self.enclosure.mirror:
            with self._copying():
                self.enclosure.mirror.push()

    def take_scratch(self) -> None:
        if self.enclosure and self.enclosure.mirror:
            with self._copying():
                self.enclosure.mirror.pull_scratch()

    def note_idle(self) -> None:
        """The guest has said that its last job ended."""
        if self.enclosure:
            self.enclosure.busy = False
        if self._grants:
            self._grants.keep_only(())

    def absorb(self, language: str, execution: Execution) -> None:
        """Keep what must outlast the sandbox that just ran an action."""
        if execution.ending == "lost" or self.enclosure is None:
            self.abandon("it died")
            return
        if not execution.started:
            return
        if self._grants:
            self._grants.keep_only(execution.open_grants)
        self.state = execution.state or self.state
        self._next_job, self.rebound_builtins = execution.next_job, execution.rebound_builtins
        self.has_python = (
            self.has_python or language == "python"
        ) and "namespace lost" not in execution.events
        self._copy_is_unchanged = "copy unchanged" in execution.events and not (self.busy or self.has_python)
        try:
            self.running_jobs = [job for job in self.enclosure.jobs() if job.running] if self.busy else []
        except SandboxLost:
            self.abandon("it died")

    def start_afresh(self) -> None:
        """End every process and forget the shell. Whoever asks for that needs no notice of it."""
        untold = list(self.notices)
        self.stop("it was asked to")
        self.notices = untold
        self.state = ShellState.initial(os.fsencode(self._layout.workspace), b"0022", {})
        self._set_first_state()

    def stop(self, why: str) -> None:
        """The next sandbox finds /tmp and $HOME as they are."""
        try:
            with suppress(WorkspaceError):
                self.take_scratch()
        finally:
            self._end(why)

    def abandon(self, why: str) -> None:
        """Stop a sandbox that can no longer be asked for anything."""
        self.notices += [notices.COPY_LOST] * self.has_copy
        self._end(why)

    def _end(self, why: str) -> None:
        if self.enclosure is not None:
            jobs = self.running_jobs if self.busy else []
            enclosure, self.enclosure, self.shape = self.enclosure, None, None
            enclosure.stop()
            self.note_idle()
            self.notices += notices.restart(why, jobs, self.has_python)
            self.running_jobs, self.has_python, self.rebound_builtins = [], False, frozenset()
