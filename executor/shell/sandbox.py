"""`Sandbox`: the session for shell commands, Python and files."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypedDict, TypeVar, Unpack

from executor.core.call import SessionCall
from executor.core.recording import Recorder
from executor.core.session import OUTPUT_BACKLOG, PathLike, Session, encoded
from executor.governance.providers import Registry
from executor.model.changes import LogEntry
from executor.model.effects import Classification
from executor.model.errors import InputError
from executor.model.governance import Step
from executor.model.network import Permit, Request
from executor.model.plan import Plan
from executor.model.result import Action, Approver, Job, OutputListener, Result, Veto
from executor.model.spec import Progress
from executor.model.verification import Verification
from executor.policy.source import PolicySource
from executor.runtimes import RuntimeSource
from executor.shell import transfer
from executor.shell.policy_updates import PolicyUpdates
from executor.shell.provider import ShellProvider
from executor.shell.running import RunningSandbox
from executor.workspace.journal.selection import Paths
from executor.workspace.root import resolve_workspace

if TYPE_CHECKING:
    from executor.governance.stages import Stages
    from executor.shell.file_tools import FileTools

T = TypeVar("T")


class StreamOptions(TypedDict, total=False):
    stdin: str | bytes | None
    merge_stderr: bool
    on_output: OutputListener | None
    request_id: str | None
    task_id: str | None


def _close(provider: ShellProvider, recorder: Recorder | None) -> None:
    requests = provider.close()
    if recorder:
        recorder.note_background(requests)


class Sandbox(Session[Result]):
    """A persistent shell on one workspace, verified before every action. Use it in a `with` statement.

    `policy` is a shipped policy's name, a path, or "auto" for the workspace's trusted executor.toml.
    `runtime` is a runtime's name or a `PodPool`.
    `approver` is asked whatever the gate would hold, and only `True` or an approving `Answer` lets it run.
    With none, the action waits in the queue. `progress` is told of slow steps, such as building the image.
    `task_id` goes into the evidence of actions that name no other.
    `veto` has the last word on each action, once it is verified: it gives None, or the reason to deny it.
    Threads may share a sandbox; its actions run one at a time.
    """

    _NOUN = "sandbox"
    _BACKLOG = OUTPUT_BACKLOG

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
        self._root = resolve_workspace(workspace)
        source = PolicySource(policy, self._root)
        super().__init__(source.policy, approver, progress, task_id)
        self._provider = ShellProvider(self._root, self._policy, runtime, image, self._progress, veto)
        self._start(self._provider, Result, Registry().look_up, partial(_close, self._provider))
        self._provider.follow_policy = PolicyUpdates(source, self._provider, self._lifecycle).take_in

    @property
    def workspace(self) -> str:
        """The project's folder, as an absolute path with no link in it."""
        return self._root

    @property
    def runtime(self) -> str:
        """What it runs on: "docker", "bubblewrap" or "kubernetes"."""
        return self._provider.runtime.name

    @property
    def notices(self) -> list[str]:
        """What is hidden, covered or read-only in this workspace, and why."""
        self._turn.require_open()
        return self._provider.standing_notices()

    @property
    def stages(self) -> "Stages":
        """`run`, opened up: plan, dry run, gate, and run under that authorisation."""
        from executor.governance.stages import Stages

        return Stages(self._parts(streams_output=True))

    @property
    def file_tools(self) -> "FileTools":
        """For a coding agent's hooks: what is hidden, and the journalling of edits that it makes on the host."""
        from executor.shell.file_tools import FileTools

        self._turn.require_open()
        return FileTools(self._provider, self._lifecycle, self._in_turn)

    def run(self, command: str, timeout: float | None = None, **options: Unpack[StreamOptions]) -> Result:
        """Classify, gate, verify and run a shell command. One that is held or denied gives a result too.

        `stdin` is at its end unless given. `merge_stderr` puts both streams, in order, into stdout.
        `on_output(stream, data)` gets output as it is written, with no limit.
        `request_id` and `task_id` are the caller's own, and go into the evidence.
        """
        return self._perform(self._lifecycle.run, self._action("shell", command, timeout, **options))

    def run_python(self, code: str, timeout: float | None = None, **options: Unpack[StreamOptions]) -> Result:
        """Run Python in a session that keeps its names. The last expression's value is printed."""
        return self._perform(self._lifecycle.run, self._action("python", code, timeout, **options))

    def dry_run(self, command: str, timeout: float | None = None, **options: Unpack[StreamOptions]) -> Result:
        """Really run a command, from the shell's present state, and throw away all that it does."""
        return self._perform(self._dry_runner.run, self._action("shell", command, timeout, **options))

    def read_file(self, path: PathLike | bytes, *, max_bytes: int | None = None) -> bytes:
        """A regular file's exact content, as the sandbox sees it. Raises FileError, also when held or denied."""
        limit = self._policy.limits.stdin_bytes
        if max_bytes is not None and (not isinstance(max_bytes, int) or max_bytes < 0):
            raise InputError(f"max_bytes must be a whole number of bytes, not {max_bytes!r}.")
        content = transfer.FileContent(limit if max_bytes is None else min(max_bytes, limit))
        action = self._action(transfer.LANGUAGE, transfer.text_of(transfer.READ, path), on_output=content)

        def read(action: Action, call: SessionCall) -> Result:
            result = self._lifecycle.run(action, call)
            # The caller gets no result, so the next one has these.
            with self._provider.watcher.lock:
                self._provider.outbox.notices[:0] = result.notices
            return result

        return content.of(self._perform(read, replace(action, parameters=(content.limit,)), streams=False))

    def write_file(self, path: PathLike | bytes, data: str | bytes) -> Result:
        """Create or overwrite a file, and the folders above it. `FileError.of(result)` says what failed."""
        limit = self._policy.limits.stdin_bytes
        data = encoded(data, "the data") if isinstance(data, str) else data
        if not isinstance(data, bytes):
            raise InputError(f"the data must be a str or bytes, not {type(data).__name__}.")
        if len(data) > limit:
            raise InputError(f"the data is longer than {limit:,} bytes (limits.stdin_bytes).")
        action = self._action(transfer.LANGUAGE, transfer.text_of(transfer.WRITE, path), stdin=data)
        return self._perform(self._lifecycle.run, replace(action, parameters=(limit,)))

    def classify(self, command: str) -> Classification:
        """Like `classify_shell`, but knowing this shell's variables, functions and scripts."""
        action, provider = self._action("shell", command), self._provider
        return self._with_shell(lambda: provider.effects_of(action, provider.shell_context()))

    def plan(self, command: str) -> Plan:
        """What the gate would decide. Runs nothing."""
        action = self._action("shell", command)

        def plan(call: SessionCall) -> Plan:
            with self._provider.locked(call):
                return self._lifecycle.planner.plan(self._provider.classify(action, call)).plan

        return self._in_turn(plan)

    def checkpoint(self, name: str | None = None, *, note: str = "") -> LogEntry:
        """Name the present place in the history, so that `undo(name, back_to=True)` takes back all actions after it.

        A name that is in use moves here. With none, it is "checkpoint-1" and so on. `note` is shown in the log.
        """

        def checkpoint(call: SessionCall) -> LogEntry:
            with self._provider.locked(call):
                return self._provider.workspace.checkpoint(name, note)

        return self._in_turn(checkpoint)

    def undo(
        self,
        id: str | None = None,
        *,
        back_to: bool = False,
        skip_conflicts: bool = False,
        paths: Paths | None = None,
        request_id: str | None = None,
        task_id: str | None = None,
    ) -> LogEntry:
        """Take back one action: this one, or the last. With `back_to`, also all that came after it.

        Given a checkpoint's name, it takes back every action since, and leaves what a person changed.
        Raises UndoConflict rather than lose later work. `skip_conflicts` leaves those paths, and does the rest.
        `paths`, relative to the workspace, limit it to those and what lies below them. The action then stays in
        effect while anything is left of it.
        """

        def undo(call: SessionCall) -> LogEntry:
            with self._provider.locked(call):
                return self._provider.workspace.undo(id, back_to, skip_conflicts, paths)

        return self._in_turn(lambda call: self._record_undo(partial(undo, call), id, request_id, task_id))

    def approve(self, request: Request | Permit) -> Permit:
        """Let a write that the proxy refused pass once, when its command is run again."""
        permit = request.permit if isinstance(request, Request) else request
        if not isinstance(permit, Permit):
            raise InputError("only a refused write can be approved: a request that is `approvable`.")

        def approve(call: SessionCall) -> Permit:
            self._lifecycle.approval.approve_write(permit, "shell", self.task_id)
            return self._provider.network.approve(permit)

        return self._in_turn(approve)

    def verify(self) -> Verification:
        """Check the sandbox now. Gives every check, with what it observed."""
        provider = self._provider

        def verify() -> Verification:
            provider.workspace.hide_secrets()
            verification = provider.shell.verify(provider.workspace.mount_plan(None))
            proxy_checks = (
                provider.network.checks(provider.shell.variables) if provider.network.enabled else ()
            )
            return replace(
                verification, checks=(*verification.checks, *provider.ports.checks(), *proxy_checks)
            )

        return self._with_shell(verify)

    def restart(self) -> None:
        """A fresh shell in the workspace. Jobs and the Python session end; files stay, in /tmp and $HOME too."""
        provider = self._provider

        def restart(call: SessionCall) -> None:
            with provider.watcher.lock:
                provider.workspace.before_stop()
                provider.shell.reset()
            # What the jobs wrote last is swept and recorded now, not with the next action.
            with provider.locked(call):
                pass

        self._in_turn(restart)

    def publish(self, port: int) -> int:
        """Open the sandbox's `port` on the host's loopback, and give its port there: the same one, if that is free.

        The server may start before or after. While any port is published, no result is `contained`.
        """
        return self._with_shell(lambda: self._provider.ports.publish(port))

    def unpublish(self, port: int) -> None:
        """Close what `publish(port)` opened, with its connections."""
        self._with_shell(lambda: self._provider.ports.unpublish(port))

    @property
    def published(self) -> dict[int, int]:
        """Each published port of the sandbox, and its port on the host's loopback."""
        return self._provider.ports.published

    def jobs(self) -> list[Job]:
        """The processes that commands left in the background, running or ended."""
        return self._ask_sandbox(RunningSandbox.jobs) or []

    def read_job(self, id: int) -> str:
        """What the job has written since its command returned, or since the last call."""
        output = self._ask_sandbox(lambda sandbox: sandbox.read_job(id))
        if output is None:
            raise _no_such_job(id)
        return output.decode(errors="replace")

    def kill_job(self, id: int) -> None:
        """Kill a job, and all that it started."""
        if not self._ask_sandbox(lambda sandbox: sandbox.kill_job(id)):
            raise _no_such_job(id)

    def _with_shell(self, work: Callable[[], T]) -> T:
        def with_lock(call: SessionCall) -> T:
            with self._provider.watcher.lock:
                return work()

        return self._in_turn(with_lock)

    def _ask_sandbox(self, ask: Callable[[RunningSandbox], T]) -> T | None:
        """None if none is running."""
        shell = self._provider.shell
        return self._with_shell(lambda: ask(shell.sandbox) if shell.sandbox else None)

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
        self._check_text(text)
        if not isinstance(stdin, str | bytes | None) or (stdin and language == "python"):
            raise InputError("stdin must be a str or bytes, and only a shell command takes it.")
        data = encoded(stdin, "stdin") if isinstance(stdin, str) else stdin or b""
        if len(data) > (limit := self._policy.limits.stdin_bytes):
            raise InputError(f"stdin is longer than {limit:,} bytes (limits.stdin_bytes).")
        return self._new_action(
            language,
            text,
            timeout,
            task_id,
            stdin=data,
            merge_stderr=bool(merge_stderr),
            listener=on_output,
            request_id=request_id,
        )

    def _action_for(self, step: Step) -> Action:
        if step.parameters:
            raise InputError("only a SQL step takes parameters.")
        return self._action(step.provider, step.text, step.timeout)


def _no_such_job(id: int) -> InputError:
    return InputError(f"there is no job {id}. jobs() lists them; a restart of the sandbox ends them all.")
