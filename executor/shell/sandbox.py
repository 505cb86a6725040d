"""The front for shell commands and Python."""

import inspect
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Self, TypedDict, Unpack

from executor.core.inputs import check_text, checked_timeout, encoded
from executor.core.lifecycle import Pipeline
from executor.model.changes import LogEntry
from executor.model.effects import Classification
from executor.model.errors import ExecutorError, InputError
from executor.model.governance import Step
from executor.model.network import Permit, Request
from executor.model.plan import Plan
from executor.model.result import Action, Approver, Interrupted, Job, OutputListener, Result
from executor.model.spec import Progress
from executor.model.verification import Verification
from executor.policy.load import load_policy
from executor.runtimes import RuntimeSource
from executor.shell import files as transfer
from executor.shell.provider import SandboxProvider
from executor.shell.veto import Veto
from executor.workspace.root import resolve_workspace

if TYPE_CHECKING:
    from executor.governance.stages import Stages

PathLike = str | os.PathLike[str]

_log = logging.getLogger("executor")


class StreamOptions(TypedDict, total=False):
    stdin: str | bytes | None
    merge_stderr: bool
    on_output: OutputListener | None
    request_id: str | None
    task_id: str | None


def _close_in(owner: int, provider: SandboxProvider, pipeline: Pipeline) -> None:
    if os.getpid() == owner:
        with provider.lock, closing(pipeline):
            provider.close()
            pipeline.recorder.note_background(provider.identity("shell").target, provider.last_requests())


class Sandbox:
    """A persistent shell on one workspace, verified before every action.

    `policy` is a shipped policy's name or a path, and `runtime` a runtime's name or a `PodPool`.
    `approver` is asked whatever the gate would hold, and only
    `True` or an approving `Answer` lets it run. With none, the action waits in the queue. `progress` is told of
    slow first steps, such as building the image. `task_id` goes into the evidence of actions that name no other.
    `veto` has the last word on each action, once it is verified: it gives None, or the reason to deny it.
    Threads may share a sandbox; its actions run one at a time.
    """

    def __init__(
        self,
        workspace: PathLike = ".",
        policy: PathLike = "default",
        runtime: str | RuntimeSource = "auto",
        *,
        image: str | None = None,
        approver: Approver | None = None,
        progress: Progress | None = None,
        task_id: str | None = None,
        veto: Veto | None = None,
    ) -> None:
        self.task_id = task_id
        self.workspace = resolve_workspace(workspace)
        self._policy = load_policy(policy, self.workspace)
        if inspect.iscoroutinefunction(approver):
            raise InputError("an async approver needs AsyncSandbox.")
        self._provider = SandboxProvider(self.workspace, self._policy, runtime, image, progress or _log.info)
        self._provider.veto = veto
        try:
            self._pipeline = Pipeline(self._provider, self._policy, approver, self._provider.network.approve)
        except BaseException:
            self._provider.close()
            raise
        self.runtime = self._provider.runtime.name
        self._owner = os.getpid()
        self._close = weakref.finalize(self, _close_in, self._owner, self._provider, self._pipeline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every process, and remove the sandbox and its scratch space. The journal stays."""
        self.interrupt()
        self._close()

    @contextmanager
    def _turn(self) -> Iterator[SandboxProvider]:
        if os.getpid() != self._owner:
            raise ExecutorError(
                "this sandbox belongs to the process that opened it. Open one in this process."
            )
        with self._provider.lock:
            if not self._close.alive:
                raise ExecutorError("this sandbox is closed.")
            yield self._provider

    def _action(
        self,
        language: str,
        text: str,
        timeout: float | None = None,
        stdin: str | bytes | None = None,
        merge_stderr: bool = False,
        on_output: OutputListener | None = None,
        request_id: str | None = None,
        task_id: str | None = None,
    ) -> Action:
        limits = self._policy.limits
        check_text(text, limits)
        if not isinstance(stdin, str | bytes | None) or (stdin and language == "python"):
            raise InputError("stdin must be a str or bytes, and only a shell command takes it.")
        data = encoded(stdin, "stdin") if isinstance(stdin, str) else stdin or b""
        if len(data) > limits.stdin_bytes:
            raise InputError(f"stdin is longer than {limits.stdin_bytes:,} bytes (limits.stdin_bytes).")
        return Action(
            os.urandom(6).hex(),
            language,
            text,
            checked_timeout(timeout, limits),
            data,
            bool(merge_stderr),
            on_output,
            request_id=request_id,
            task_id=task_id or self.task_id,
        )

    def _step(self, step: Step) -> Action:
        if step.parameters:
            raise InputError("only a SQL step takes parameters.")
        return self._action(step.provider, step.text, step.timeout)

    @contextmanager
    def _stage_turn(self) -> Iterator[None]:
        with self._turn() as provider:
            provider.cancellation.reset()
            yield
            if provider.cancellation.by_keyboard:
                raise KeyboardInterrupt

    @property
    def stages(self) -> "Stages":
        """`run`, opened up: plan, dry run, gate, and run under that authorisation."""
        from executor.governance.stages import Entrance, Stages

        return Stages(Entrance(self._pipeline, self._step, self._stage_turn, ("shell", "python")))

    def _perform(self, stage: Callable[[Action], Result], action: Action) -> Result:
        with self._turn() as provider:
            provider.cancellation.reset()
            result = stage(action)
            if provider.cancellation.by_keyboard:
                raise Interrupted(result)
            return result

    def run(self, command: str, timeout: float | None = None, **options: Unpack[StreamOptions]) -> Result:
        """Classify, gate, verify and run a shell command.

        `stdin` is at its end unless given. `merge_stderr` puts both streams, in order, into stdout.
        `on_output(stream, data)` gets output as it is written, with no limit.
        `request_id` and `task_id` are the caller's own, and go into the evidence.
        """
        return self._perform(self._pipeline.run, self._action("shell", command, timeout, **options))

    def run_python(self, code: str, timeout: float | None = None, **options: Unpack[StreamOptions]) -> Result:
        """Run Python in a session that keeps its names. The last expression's value is printed."""
        return self._perform(self._pipeline.run, self._action("python", code, timeout, **options))

    def dry_run(self, command: str, timeout: float | None = None, **options: Unpack[StreamOptions]) -> Result:
        """Really run a command, from the shell's present state, and throw away all that it does."""
        return self._perform(self._pipeline.dry_run, self._action("shell", command, timeout, **options))

    def read_file(self, path: PathLike | bytes, *, max_bytes: int | None = None) -> bytes:
        """A regular file's exact content, as the sandbox sees it. Raises FileError, also when held or denied."""
        limit = self._policy.limits.stdin_bytes
        if max_bytes is not None and (not isinstance(max_bytes, int) or max_bytes < 0):
            raise InputError(f"max_bytes must be a whole number of bytes, not {max_bytes!r}.")
        reader = transfer.Reader(limit if max_bytes is None else min(max_bytes, limit))
        action = self._action(transfer.LANGUAGE, transfer.text_of(transfer.READ, path), on_output=reader)
        with self._turn() as provider:
            result = self._perform(self._pipeline.run, replace(action, parameters=(reader.limit,)))
            provider.tell_later(result.notices)
        return reader.content(result)

    def write_file(self, path: PathLike | bytes, data: str | bytes) -> Result:
        """Create or overwrite a file, and the folders above it. `FileError.of(result)` says what failed."""
        limit = self._policy.limits.stdin_bytes
        data = encoded(data, "the data") if isinstance(data, str) else data
        if not isinstance(data, bytes):
            raise InputError(f"the data must be a str or bytes, not {type(data).__name__}.")
        if len(data) > limit:
            raise InputError(f"the data is longer than {limit:,} bytes (limits.stdin_bytes).")
        action = self._action(transfer.LANGUAGE, transfer.text_of(transfer.WRITE, path), stdin=data)
        return self._perform(self._pipeline.run, replace(action, parameters=(limit,)))

    def restart(self) -> None:
        """A fresh shell in the workspace. Jobs and the Python session end; files stay, in /tmp and $HOME too."""
        with self._turn() as provider:
            provider.restart()

    def classify(self, command: str) -> Classification:
        """Like `classify_shell`, but knowing this shell's variables, functions and scripts."""
        with self._turn() as provider:
            return provider.classify(self._action("shell", command))

    def plan(self, command: str) -> Plan:
        """What the gate would decide. Runs nothing."""
        with self._turn():
            return self._pipeline.plan(self._action("shell", command))

    def undo(
        self,
        id: str | None = None,
        *,
        back_to: bool = False,
        skip_conflicts: bool = False,
        request_id: str | None = None,
        task_id: str | None = None,
    ) -> LogEntry:
        """Take back one action: this one, or the last. With `back_to`, also all that came after it."""
        with self._turn() as provider:
            perform = partial(provider.undo, id, back_to, skip_conflicts)
            return self._pipeline.undo("shell", perform, id, request_id, task_id or self.task_id)

    def approve(self, request: Request | Permit) -> Permit:
        """Let a write that the broker refused pass once, when its command is run again."""
        permit = request.permit if isinstance(request, Request) else request
        if not isinstance(permit, Permit):
            raise InputError("only a refused write can be approved: a request that is `approvable`.")
        with self._turn():
            self._pipeline.refused_writes.approve(permit, self.task_id)
        return permit

    def verify(self) -> Verification:
        """Every check, with what it observed."""
        with self._turn() as provider:
            return provider.verify_now()

    def interrupt(self) -> None:
        """From another thread: kill the running action and all that it started. Its `run` then returns."""
        if os.getpid() == self._owner:
            self._provider.cancellation.request()

    @property
    def notices(self) -> list[str]:
        """What is hidden, covered or read-only in this workspace, and why."""
        with self._turn() as provider:
            return provider.standing_notices()

    def jobs(self) -> list[Job]:
        with self._turn() as provider:
            return provider.jobs()

    def read_job(self, id: int) -> str:
        """What the job has written since its command returned, or since the last call."""
        with self._turn() as provider:
            return provider.ask_job(b"read job", id).decode(errors="replace")

    def kill_job(self, id: int) -> None:
        with self._turn() as provider:
            provider.ask_job(b"kill job", id)
