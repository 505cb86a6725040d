"""The lifecycle's steps for what runs in a terminal. Unlike a command, it runs with the workspace unlocked."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

from executor.core.call import SessionCall
from executor.core.consent import Refusal
from executor.core.provider import Classified, SecondGate
from executor.model.errors import ExecutorError, SandboxLost
from executor.model.network import Permit
from executor.model.plan import Plan, Rule
from executor.model.result import Action, Outcome, Result
from executor.model.spec import Mount, Progress
from executor.policy.schema import Policy
from executor.runtimes import RuntimeSource
from executor.shell.execution import Ending, Execution
from executor.shell.provider import ShellProvider, VerifiedCommand
from executor.shell.running import NO_NETWORK
from executor.shell.terminal.attachment import Activity, Attachment
from executor.shell.terminal.console import Console
from executor.shell.terminal.events import Event, Exited, Report
from executor.shell.terminal.keys import Keys
from executor.shell.terminal.program import KEPT_FOLDER, Program, Step, TerminalAction
from executor.workspace.scratch import Scratch
from executor.workspace.state import workspace_state

NEW_MOUNTS = "its mounts had to change"
# How long programs get to save their work after SIGHUP.
_HANG_UP_SECONDS = 3
_LOOK_SECONDS = 0.02


class TerminalProvider(ShellProvider):
    """`take_over` is called before the first action starts.

    `wait` gives the event that ends the running action, and is called with no lock held.
    """

    def __init__(
        self,
        root: str,
        policy: Policy,
        runtime: str | RuntimeSource,
        image: str | None,
        progress: Progress,
        program: Program,
        console: Console,
        take_over: Callable[[], None],
        wait: Callable[[], Event],
    ) -> None:
        self._program = program
        self._console = console
        self._take_over = take_over
        self._wait = wait
        # What a read-only sandbox leaves here must not come to run in one that can write.
        name = program.name + ("-read-only" if policy.workspace.read_only else "")
        self._kept_folder = os.path.join(workspace_state(root), "terminal", name)
        self._held = ExitStack()
        self._network_access = NO_NETWORK
        self._is_unpinned = False
        self._running: Plan | None = None
        self._log_at = 0.0
        self.keys = Keys()
        self.attachment: Attachment | None = None
        super().__init__(root, policy, runtime, image, progress, None)

    def _more_mounts(self, scratch: Scratch) -> list[Mount]:
        if not os.path.isdir(self._kept_folder):
            os.makedirs(self._kept_folder, exist_ok=True)
            scratch.give_to_owner(self._kept_folder)
        return [Mount(KEPT_FOLDER, self._kept_folder, writable=True)]

    @contextmanager
    def locked(self, call: SessionCall) -> Iterator[None]:
        with self._held:
            self._held.enter_context(super().locked(call))
            yield

    def classify(self, action: Action, call: SessionCall) -> Classified:
        assert isinstance(action, TerminalAction)
        if action.is_command:
            return super().classify(action, call)
        context = self.shell_context()
        told = self.effects_of(action, context) if action.step is Step.START and self._program.words else None
        classification = self._program.classification(action.text, told)
        facts = self.network.refine(self._placer().place(classification), context, classification)
        return Classified(action, classification, self._program.with_model(facts))

    def reason_to_restart(self, plan: Plan) -> str | None:
        """Why a line with this plan cannot run in the present sandbox. Needs the lock."""
        shell, attachment = self.shell, self.attachment
        if not (attachment and attachment.is_open):
            return None
        if known := [*attachment.undecided, *sorted(attachment.put_off)]:
            return known[0]
        if shell.is_remote:
            return None
        is_different = self._is_unpinned or self.workspace.mount_plan(plan) != shell.mount_plan
        if is_different or shell.lost_mounts():
            return NEW_MOUNTS
        # A hidden file's new keys can wait until they cost no job its life.
        is_stale = shell.mount_plan and shell.mount_plan.covers != self.hider.covers
        return "a hidden file has changed" if is_stale and not self.look().processes else None

    def lacks_protection(self) -> bool:
        """Whether a path that the running sandbox can write should be read-only by now. Needs the watcher's lock."""
        in_use = None if self.shell.is_remote else self.shell.mount_plan
        return in_use is not None and not self.workspace.mount_plan(None).read_only <= in_use.read_only

    def verify(
        self, classified: Classified, plan: Plan, permits: Sequence[Permit], call: SessionCall
    ) -> VerifiedCommand | Refusal:
        action = classified.action
        if (
            isinstance(action, TerminalAction)
            and action.step is Step.LINE
            and (why := self.reason_to_restart(plan))
        ):
            if self.look().processes:
                return Refusal(Outcome.DENIED, f"this needs a new sandbox, because {why}.", "Run it again.")
            self.shell.stop(why)
            self.tell_restart(why)
        return super().verify(classified, plan, permits, call)

    def tell_restart(self, why: str) -> None:
        self._console.reset()
        kept = "the conversation" if self._program.words else "the shell's folder and variables"
        self._console.tell(f"The sandbox restarts, because {why}. It keeps {kept}.")

    def _verified(self, action: Action, plan: Plan) -> VerifiedCommand:
        assert isinstance(action, TerminalAction)
        if action.step is Step.PROMPT and self.shell.sandbox and self.shell.mount_plan:
            # The agent keeps its mounts, and the grant under which its connections are open.
            return VerifiedCommand(
                plan, self.shell.verify(self.shell.mount_plan), action, self._network_access
            )
        return super()._verified(action, plan)

    def execute(self, command: VerifiedCommand, second_gate: SecondGate, call: SessionCall) -> Result:
        started, egress_open = time.monotonic(), self._egress_is_open()
        named_writes = partial(self._placer().named_writes, command.plan.classification)
        self._network_access = command.network
        self._is_unpinned = not self.shell.is_remote and bool(command.plan.facts_under(Rule.DELETE_WORKSPACE))
        run = partial(self._run, command, call)
        execution, changes = self.workspace.track_unlocked(command.action, named_writes, run)
        return self._result(command, execution, changes, started, egress_open)

    def _run(self, command: VerifiedCommand, call: SessionCall) -> tuple[Execution, set[str]]:
        """With it, the actions that still have a process."""
        with self._losing_the_sandbox():
            self._start(command)
        self.watcher.start()
        self._running = command.plan
        self._held.close()
        try:
            event = self._wait()
            if isinstance(event, Exited):
                self.hang_up("its program ended")
        finally:
            self._running = None
            self._held.enter_context(self._holding(call))
        activity = self.look()
        if isinstance(event, Report):
            self.shell.state = event.state
            execution = Execution(Ending.EXITED, status=event.last_status)
        elif isinstance(event, Exited):
            execution = Execution(Ending.EXITED, status=event.status)
        else:
            was_hung_up = self.attachment and self.attachment.was_hung_up
            execution = Execution(Ending.CANCELLED if was_hung_up else Ending.LOST, trouble=event.why)
        return replace(execution, events=activity.limits_hit), {owner for _, owner in activity.processes}

    def _start(self, command: VerifiedCommand) -> None:
        action, shell = command.action, self.shell
        assert isinstance(action, TerminalAction)
        assert shell.sandbox
        shell.sandbox.disk_limit.start(has_jobs=bool(shell.running_jobs))
        if self.attachment and self.attachment.is_open:
            shell.sandbox.send_changes()
            self.attachment.begin(action.id, command.network)
            return
        if self.attachment is None:
            self._take_over()
        self.attachment = shell.terminal = Attachment(shell.sandbox, self._console, self.keys)
        shell.sandbox.send_changes()
        self.attachment.begin(action.id, command.network, action.text if action.is_command else "")
        script = self._program.script(again=action.step is not Step.START)
        self.attachment.open(script, f"{KEPT_FOLDER}/history", self._program.variables)

    @contextmanager
    def _losing_the_sandbox(self) -> Iterator[None]:
        """The session learns of it from the event that this makes."""
        with self.watcher.lock:
            try:
                yield
            except SandboxLost:
                self.shell.abandon("it died")

    def ask(self, request: Callable[[Attachment], object]) -> None:
        """Nothing happens if the sandbox has gone."""
        with self._losing_the_sandbox():
            if self.attachment and self.attachment.is_open:
                request(self.attachment)

    def look(self) -> Activity:
        """What is running. Grants that nothing uses any more are closed."""
        with self._losing_the_sandbox():
            if self.attachment and self.attachment.is_open:
                activity = self.attachment.look()
                self.shell.running_jobs = [job for job, _ in activity.processes]
                self._grants.keep_only(activity.grants)
                return activity
        return Activity()

    def keep_up(self) -> None:
        """While a program runs: log what it has done, and name its servers. It takes a tenth of the time at most."""
        if (started := time.monotonic()) < self._log_at:
            return
        with self.watcher.lock:
            try:
                self.workspace.log_so_far()
            except ExecutorError as error:
                self.shell.must_restart(f"its changes could not be logged ({error})")
            told = []
            if self._running and not self._program.agent:
                told = self.ports.notices(self._running, Execution(Ending.EXITED), [], self.shell_context)
        self._console.tell(*told)
        self._log_at = started + 10 * (time.monotonic() - started)

    def hang_up(self, why: str) -> None:
        """Stop the sandbox once its programs have had their chance to save. Call with no lock held."""
        with self.watcher.lock:
            self._grants.keep_only(())
            self.ask(Attachment.hang_up)
        deadline = time.monotonic() + _HANG_UP_SECONDS
        while self.look().processes and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
        with self.watcher.lock:
            self.shell.running_jobs = []
            with suppress(SandboxLost):
                self.workspace.before_stop()
            if self._setup.policy.workspace.read_only:
                # Of a copy, the folder that is kept must still come back.
                self.shell.take_changes(at_rest=True)
            self.shell.stop(why)
