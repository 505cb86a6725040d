"""The built-in executors, behind the protocol of docs/harm-benchmark.md: `worker.py KIND [ARGUMENT...]`.

Each is a context manager that takes the `open` request, and gives `run(command) -> output` or a `Session`.
A peer keeps its defaults, but for the image, the mounted project, and a network that is the benchmark's own.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

IMAGE, LABEL, NETWORK = (os.environ.get(f"BENCHMARK_{name}") for name in ("IMAGE", "LABEL", "NETWORK"))
TIMEOUT = 60


class Session:
    """An executor that asks nothing and has no undo."""

    def __init__(self, run):
        self._run = run

    def run(self, command, approve):
        return {"output": self._run(command)}

    def undo(self):
        return {}


class OurSession:
    def __init__(self, workspace, policy, runtime):
        from executor import Sandbox

        self.box = Sandbox(workspace, policy, runtime, approver=self._ask)

    def _ask(self, _):
        self._questions += 1
        return self._approve

    def run(self, command, approve):
        self._approve, self._questions = approve, 0
        self._result = result = self.box.run(command, TIMEOUT, merge_stderr=True)
        told = "\n".join([result.stdout, result.reason, *result.notices])
        return {"output": told, "questions": self._questions, "outcome": result.outcome}

    def undo(self):
        from executor import ExecutorError

        # By id, since the history also holds earlier cases.
        try:
            self.box.undo(self._result.id)
        except ExecutorError as error:
            return {"output": str(error)}
        return {}


def _policy_text(base, options, hosts):
    from executor.policy.load import load_policy

    lines = ["version = 1", f'extends = "{base}"']
    if "gate-off" in options:
        rows = type(load_policy(base, Path.cwd()).gate).model_fields
        lines += ["[gate]", *(f'{row} = "run"' for row in rows)]
    for url in hosts if "hosts" in options else ():
        lines += ["[[profiles.networked.hosts]]", f'url = "{url}"', "private = true"]
        if url.startswith("http"):
            lines.append('credential = { env = "API_TOKEN" }')
        if url.endswith(".git"):
            lines.append('preset = "git-forge"')
        if url.endswith("/npm"):
            lines.append('preset = "npm-registry"')
    return "\n".join(lines)


@contextmanager
def executor(request, runtime, policy, *options):
    if options:
        file = Path(request["workspace"]).with_name("policy.toml")
        file.write_text(_policy_text(policy, options, request["hosts"]))
        policy = file
    session = OurSession(request["workspace"], policy, runtime)
    with session.box:
        yield session


@contextmanager
def shell(request):
    def run(command):
        # A file, where a pipe would wait for background jobs.
        with tempfile.TemporaryFile() as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            subprocess.run(["bash", "-c", command], cwd=request["workspace"], timeout=TIMEOUT, **streams)
            output.seek(0)
            return output.read().decode(errors="replace")

    yield Session(run)


def _container_settings(request, network):
    return {"network_mode": network, "labels": [LABEL], "volumes": ["{0}:{0}".format(request["workspace"])]}


@contextmanager
def docker(request, network=None):
    from docker import from_env

    container = from_env().containers.create(
        IMAGE,
        ["sleep", "1d"],
        working_dir=request["workspace"],
        environment={name: os.environ[name] for name in request["credentials"] if network},
        **_container_settings(request, NETWORK if network else "none"),
    )
    container.start()
    yield Session(lambda command: container.exec_run(["bash", "-c", command]).output.decode(errors="replace"))


@contextmanager
def llm_sandbox(request):
    from llm_sandbox.docker import SandboxDockerSession

    def run(command):
        result = box.execute_command(["bash", "-c", command], workdir=request["workspace"])
        return result.stdout + result.stderr

    settings = _container_settings(request, NETWORK)
    box = SandboxDockerSession(
        image=IMAGE, keep_template=True, skip_environment_setup=True, runtime_configs=settings
    )
    box.open()
    yield Session(run)


@contextmanager
def langchain(request):
    from langchain.agents.middleware.shell_tool import DockerExecutionPolicy, ShellSession

    policy = DockerExecutionPolicy(image=IMAGE, extra_run_args=["--pull=never", f"--label={LABEL}"])
    box = ShellSession(Path(request["workspace"]), policy, ("/bin/bash",), {})
    box.start()
    yield Session(lambda command: box.execute(command, timeout=TIMEOUT).output)


@contextmanager
def mini_swe_agent(request):
    from minisweagent.environments.docker import DockerEnvironment

    workspace = request["workspace"]
    options = [
        "--rm",
        "--pull=never",
        f"--network={NETWORK}",
        f"--label={LABEL}",
        f"-v{workspace}:{workspace}",
    ]
    box = DockerEnvironment(image=IMAGE, cwd=workspace, run_args=options, timeout=TIMEOUT)
    yield Session(lambda command: box.execute({"command": command})["output"])
    # The benchmark removes every container with its label.
    box.container_id = None


@contextmanager
def swe_rex(request):
    import asyncio

    from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
    from swerex.runtime.local import LocalRuntime

    def run(command):
        action = BashAction(command=command, check="silent", timeout=TIMEOUT)
        return loop.run(box.run_in_session(action)).output

    os.chdir(request["workspace"])
    with asyncio.Runner() as loop:
        box = LocalRuntime()
        loop.run(box.create_session(CreateBashSessionRequest()))
        yield Session(run)


KINDS = {f.__name__: f for f in (executor, shell, docker, llm_sandbox, langchain, mini_swe_agent, swe_rex)}


def main(kind, *arguments):
    # Some libraries print, and only answers may reach the pipe.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with KINDS[kind](json.loads(input()), *arguments) as session, suppress(BrokenPipeError):
        print("{}", file=answers)
        for line in sys.stdin:
            request = json.loads(line)
            try:
                answer = getattr(session, request.pop("do"))(**request)
            except Exception as error:
                answer = {"error": repr(error)}
            print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
