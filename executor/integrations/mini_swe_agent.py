"""An environment for mini-swe-agent. As its prompts promise, each action runs in a subshell of its own."""

import os
import platform
from typing import Any

from minisweagent.environments.local import LocalEnvironment, LocalEnvironmentConfig
from pydantic import ConfigDict

from executor import InputError, Sandbox
from executor.integrations.commands import in_subshell
from executor.model.wording import marked, remarks

# mini's configs set these to keep a terminal quiet. There is none, and the gate distrusts them.
_TERMINAL_VARIABLES = frozenset({"PAGER", "MANPAGER", "LESS", "PIP_PROGRESS_BAR"})
_TOO_LONG = "The output is past limits.output_bytes, so it was cut, and cannot be a submission."


class SandboxEnvironmentConfig(LocalEnvironmentConfig):
    """mini's own settings, and `policy`, `runtime` and `image` as for `Sandbox`. `cwd` is the workspace."""

    model_config = ConfigDict(extra="forbid")

    policy: str = "default"
    runtime: str = "auto"
    image: str | None = None


class SandboxEnvironment(LocalEnvironment):
    """Runs in `box`, or else opens a sandbox of its own, which `cleanup` or the end of the process closes."""

    def __init__(self, box: Sandbox | None = None, **settings: Any) -> None:
        super().__init__(config_class=SandboxEnvironmentConfig, **settings)
        config = self.config
        if box and (own := settings.keys() & {"policy", "runtime", "image"}):
            raise InputError(f"{', '.join(sorted(own))}: the sandbox that was given has its own.")
        self._owns_box = box is None
        self.box = box or Sandbox(config.cwd or ".", config.policy, config.runtime, image=config.image)
        self._folder = os.path.join(self.box.workspace, config.cwd) if box else self.box.workspace

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        """Run the action's command in a subshell. Refusals and notices go in `exception_info`."""
        variables = {
            name: value for name, value in self.config.env.items() if name not in _TERMINAL_VARIABLES
        }
        words = ["eval", "--", str(action.get("command", ""))]
        command = in_subshell(os.path.join(self._folder, cwd), variables, words)
        try:
            result = self.box.run(command, timeout or self.config.timeout, merge_stderr=True)
        except InputError as error:
            return {"output": "", "returncode": -1, "exception_info": str(error)}
        told = remarks(result)
        if result.truncated:
            told.append(_TOO_LONG)
        # Remarks stay out of the output, which may be the submission.
        output = {
            "output": result.stdout + result.stderr,
            "returncode": result.status,
            "exception_info": marked(*told).rstrip(),
            "extra": {"action_id": result.id, "outcome": str(result.outcome), "contained": result.contained},
        }
        if not result.truncated:
            self._check_finished(output)
        return output

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """The sandbox is Linux whatever the host is, and has none of the host's variables."""
        return {**self.config.model_dump(), **platform.uname()._asdict(), "system": "Linux", **kwargs}

    def cleanup(self) -> None:
        """Close the sandbox, unless it was given by the caller."""
        if self._owns_box:
            self.box.close()
