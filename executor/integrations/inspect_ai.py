"""The sandbox provider "executor" for Inspect AI. Each sample gets a sandbox on an empty workspace."""

import errno
import os
import tempfile
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from executor import AsyncSandbox, FileError, InputError, Outcome
from executor.integrations.commands import OutputCollector, in_subshell
from executor.model.wording import followed_by, marked, remarks
from executor.policy.load import load_policy
from executor.workspace.root import owner_of
from executor.workspace.scratch import remove_tree
from executor.workspace.state import workspace_state


class ExecutorConfig(BaseModel, frozen=True, extra="forbid"):
    """The settings in `SandboxEnvironmentSpec("executor", ...)`. A plain string in its place is the policy."""

    policy: str = "default"
    runtime: str = "auto"
    image: str | None = None


def _discard(workspace: str) -> None:
    """The journal goes with its workspace. The evidence stays."""
    remove_tree(workspace_state(workspace))
    remove_tree(workspace)


@sandboxenv(name="executor")
class ExecutorEnvironment(SandboxEnvironment):
    """What `sandbox="executor"` gives each sample. `box` is its open `AsyncSandbox`."""

    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box
        self._workspace = box.sync.workspace
        uid, _, name = owner_of(self._workspace)
        self._own_user = (None, name, str(uid))
        # Notices that came with a write, for the next command's stderr.
        self._pending_notices: list[str] = []

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        """Rebuild an `ExecutorConfig` from an eval's log."""
        return ExecutorConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Open a sandbox on a new, empty workspace."""
        if isinstance(config, str | None):
            config = ExecutorConfig(policy=config or "default")
        if not isinstance(config, ExecutorConfig):
            raise InputError(
                f"the config must be a policy or an ExecutorConfig, not {type(config).__name__}."
            )
        workspace = tempfile.mkdtemp(prefix="executor-sample-")
        box = AsyncSandbox(workspace, config.policy, config.runtime, image=config.image)
        try:
            return {"default": cls(await box.open())}
        except BaseException:
            with anyio.CancelScope(shield=True):
                await box.close()
            _discard(workspace)
            raise

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        """Close the sandbox, and remove its workspace and journal. The evidence stays."""
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                own = environment.as_type(ExecutorEnvironment)
                await own.box.close()
                await anyio.to_thread.run_sync(_discard, own._workspace)

    def _path_for(self, path: str, user: str | None) -> str:
        if user not in self._own_user:
            raise SandboxUserUnsupportedError(
                f"the sandbox runs as {self._own_user[1]}, and cannot become {user}."
            )
        return os.path.join(self._workspace, path)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run `cmd` in a subshell. A held or denied command fails, with the reason in stderr. Nothing is retried."""
        command = in_subshell(self._path_for(cwd or "", user), env or {}, ["exec", "--", *cmd])
        streams = OutputCollector(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE)
        result = await self.box.run(command, timeout, stdin=input, on_output=streams)
        stdout, stderr = streams.text("stdout"), streams.text("stderr")
        if result.outcome is Outcome.TIMED_OUT:
            raise SandboxTimeoutError(result.reason, stdout + stderr, reason="command")
        if result.outcome is Outcome.LOST:
            raise SandboxUnavailableError(result.reason)
        if streams.overflowed:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if result.exit_code == 126 and f"{cmd[0]}: Permission denied" in stderr.partition("\n")[0]:
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        pending_notices, self._pending_notices = self._pending_notices, []
        return ExecResult(
            not result.status,
            result.status,
            stdout,
            followed_by(stderr, marked(*remarks(result), *pending_notices)),
        )

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        """Create or overwrite a file, and the folders above it. Raises FileError, also when held or denied."""
        result = await self.box.write_file(self._path_for(file, user), contents)
        self._pending_notices += result.notices
        if error := FileError.of(result):
            raise error

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        """A file's text or bytes. Raises OutputLimitExceededError past Inspect's limit, or the policy's."""
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            data = await self.box.read_file(self._path_for(file, user), max_bytes=limit)
        except FileError as error:
            if error.errno != errno.EFBIG:
                raise
            name = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            if load_policy(error.result.plan.policy, self._workspace).limits.stdin_bytes < limit:
                name = "the policy's limits.stdin_bytes"
            raise OutputLimitExceededError(name, None) from error
        return data.decode() if text else data
