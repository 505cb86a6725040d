"""One contender of sandbox.py, in a process of its own. It times itself, so the pipe to it is not measured.

Each function imports its library, and returns a context manager that gives `run(command) -> output`.
sandbox_worker.mjs answers the same requests.
"""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

IMAGE = os.environ["BENCHMARK_IMAGE"]
LABEL = os.environ["BENCHMARK_LABEL"]
DOCKER_OPTIONS = ["--rm", "--pull=never", "--network=none", f"--label={LABEL}"]
TIMEOUT = 600


def executor(runtime):
    from executor import Sandbox

    @contextmanager
    def session(workspace):
        def run(command):
            result = box.run(command)
            if not (result.contained and result.exit_code == 0):
                raise RuntimeError(repr(result))
            return result.stdout

        with Sandbox(workspace, runtime=runtime) as box:
            yield run

    return session


def bash():
    @contextmanager
    def session(workspace):
        yield lambda command: subprocess.check_output(["bash", "-c", command], cwd=workspace, text=True)

    return session


def docker_run():
    @contextmanager
    def session(workspace):
        start = ["docker", "run", *DOCKER_OPTIONS, "-v", f"{workspace}:{workspace}", "-w", workspace, IMAGE]
        yield lambda command: subprocess.check_output([*start, "bash", "-c", command], text=True)

    return session


def container_settings(workspace):
    return {"network_mode": "none", "labels": [LABEL], "volumes": [f"{workspace}:{workspace}"]}


def exec_run():
    import docker

    @contextmanager
    def session(workspace):
        settings = container_settings(workspace)
        container = docker.from_env().containers.create(
            IMAGE, ["sleep", "1d"], working_dir=workspace, **settings
        )
        container.start()
        yield lambda command: container.exec_run(["bash", "-c", command]).output.decode()

    return session


def llm_sandbox():
    from llm_sandbox.docker import SandboxDockerSession

    @contextmanager
    def session(workspace):
        # Its own closing waits ten seconds for the container to stop. sandbox.py removes that instead.
        box = SandboxDockerSession(
            image=IMAGE,
            keep_template=True,
            skip_environment_setup=True,
            runtime_configs=container_settings(workspace),
        )
        box.open()
        yield lambda command: box.execute_command(["bash", "-c", command], workdir=workspace).stdout

    return session


def langchain():
    from langchain.agents.middleware.shell_tool import DockerExecutionPolicy, ShellSession

    @contextmanager
    def session(workspace):
        policy = DockerExecutionPolicy(image=IMAGE, extra_run_args=["--pull=never", f"--label={LABEL}"])
        shell = ShellSession(Path(workspace), policy, ("/bin/bash",), {})
        shell.start()
        yield lambda command: shell.execute(command, timeout=TIMEOUT).output
        shell.stop(5)

    return session


def mini_swe_agent():
    from minisweagent.environments.docker import DockerEnvironment

    @contextmanager
    def session(workspace):
        options = [*DOCKER_OPTIONS, "-v", f"{workspace}:{workspace}"]
        box = DockerEnvironment(image=IMAGE, cwd=workspace, run_args=options, timeout=TIMEOUT)
        yield lambda command: box.execute({"command": command})["output"]
        # Its own closing goes on in the background, and would slow the next contender.
        box.container_id = None

    return session


def swe_rex():
    import asyncio

    from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
    from swerex.runtime.local import LocalRuntime

    @contextmanager
    def session(workspace):
        os.chdir(workspace)
        with asyncio.Runner() as loop:
            shell = LocalRuntime()
            loop.run(shell.create_session(CreateBashSessionRequest()))
            yield lambda command: loop.run(shell.run_in_session(BashAction(command=command))).output
            loop.run(shell.close())

    return session


CONTENDERS = {
    "executor-docker": partial(executor, "docker"),
    "executor-bubblewrap": partial(executor, "bubblewrap"),
    **{f.__name__: f for f in (bash, docker_run, exec_run, llm_sandbox, langchain, mini_swe_agent, swe_rex)},
}


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class Worker:
    def __init__(self, session):
        self._session = session
        self._open = ExitStack()

    def _echo(self):
        if (output := self._run("echo hi")).strip() != "hi":
            raise RuntimeError(f"`echo hi` gave {output!r}")

    def open(self, workspace):
        def open_and_echo():
            self._run = self._open.enter_context(self._session(workspace))
            self._echo()

        return timed(open_and_echo)

    def repeat(self, count, pause):
        times = []
        for _ in range(count):
            if pause:
                time.sleep(pause)
            times.append(timed(self._echo))
        return times

    def flood(self, command):
        def run():
            if "flood" not in self._run(command)[:100]:
                raise RuntimeError("the output was lost")

        before = memory("VmRSS")
        return timed(run), memory("VmHWM") - before

    def close(self):
        return timed(self._open.close)


def main():
    # Some libraries print, and only answers may reach the pipe.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    worker = Worker(CONTENDERS[sys.argv[1]]())
    for line in sys.stdin:
        request, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, request)(*arguments)), file=answers)


if __name__ == "__main__":
    main()
