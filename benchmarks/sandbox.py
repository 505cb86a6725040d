"""How long `echo hi` takes, warm and cold, and what 200 MB of output costs, beside other sandboxes.

    benchmarks/sandbox_peers.sh ~/peers
    python benchmarks/sandbox.py --peers ~/peers

Needs Linux, a Docker engine and bubblewrap. Contenders take turns in a shuffled order, so that a busy moment
hits them all. Cold is opening plus the first command, on a small repository never seen before; importing
is left out for everyone. Every container runs the default image, with no network.
"""

import argparse
import json
import os
import platform
import random
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

from docker.errors import APIError

from executor.runtimes.engine import connect, socket_path
from executor.runtimes.images import default_tag, ensure_image

HERE = Path(__file__).resolve().parent
PAUSE = 0.02
FLOOD = "yes 'flood: a line of a long build log, of about the usual length' | head -c 200000000; echo"
FLOOD_SECONDS = 30

ON_DOCKER, ON_BUBBLEWRAP = OURS = "executor, docker", "executor, bubblewrap"
BASH, DOCKER_RUN, EXEC_RUN = "bash -c, no sandbox", "docker run --rm", "docker-py exec_run"
# Name -> what sandbox_worker.py calls it.
BUILT_IN = {
    ON_DOCKER: "executor-docker",
    ON_BUBBLEWRAP: "executor-bubblewrap",
    BASH: "bash",
    DOCKER_RUN: "docker_run",
    EXEC_RUN: "exec_run",
}
# Distribution -> the same.
PYTHON_PEERS = {
    "llm-sandbox": "llm_sandbox",
    "langchain": "langchain",
    "mini-swe-agent": "mini_swe_agent",
    "swe-rex": "swe_rex",
}


class Failed(Exception):
    pass


def commands_for(peers):
    """The command that starts each contender's worker. None for a peer that is not installed."""
    worker = ["-I", HERE / "sandbox_worker.py"]
    commands = {name: [sys.executable, *worker, key] for name, key in BUILT_IN.items()}
    for name, key in PYTHON_PEERS.items():
        found = peers and next(peers.glob(f"lib/*/site-packages/{name.replace('-', '_')}-*.dist-info"), None)
        if found:
            commands[f"{name} {found.stem.partition('-')[2]}"] = [peers / "bin/python", *worker, key]
        else:
            commands[name] = None
    package = peers and peers / "node_modules/@anthropic-ai/sandbox-runtime"
    if package and package.exists():
        version = json.loads((package / "package.json").read_text())["version"]
        commands[f"sandbox-runtime {version}"] = [
            "node",
            HERE / "sandbox_worker.mjs",
            package / "dist/index.js",
        ]
    else:
        commands["sandbox-runtime"] = None
    return commands


class Contender:
    def __init__(self, command, api, scratch):
        self._command, self._api, self._scratch = command, api, scratch
        self._label = f"executor-benchmark-{uuid.uuid4().hex}"
        self._process = None
        self.samples = defaultdict(list)
        self.problem = None if command else "not installed"
        self.flood = ""

    def _start(self):
        home = tempfile.mkdtemp(dir=self._scratch)
        self._log = Path(home, "log")
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "LANG": "C.UTF-8",
            "DOCKER_HOST": f"unix://{socket_path()}",
            "BENCHMARK_IMAGE": default_tag(),
            "BENCHMARK_LABEL": self._label,
            "DO_NOT_TRACK": "1",
            "LANGSMITH_TRACING": "false",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "MSWEA_SILENT_STARTUP": "1",
        }
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=home,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def ask(self, *request, seconds=120):
        if self._process is None:
            self._start()
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            raise Failed(f"over {seconds} s")
        if not (answer := self._process.stdout.readline()):
            lines = self._log.read_text(errors="replace").splitlines()
            errors = [line for line in lines if "Error" in line] or lines or ["no message"]
            raise Failed(f"failed: {errors[-1].strip()[:200]}")
        return json.loads(answer)

    def open(self):
        workspace = tempfile.mkdtemp(dir=self._scratch)
        shutil.copytree(self._scratch / "project", workspace, dirs_exist_ok=True)
        return self.ask("open", workspace)

    def close(self):
        seconds = self.ask("close")
        self._remove_containers()
        return seconds

    def stop(self):
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
        self._remove_containers()

    def _remove_containers(self):
        for container in self._api.containers(all=True, filters={"label": self._label}):
            # One started with --rm may be going already.
            with suppress(APIError):
                self._api.remove_container(container, force=True)


def make_project(folder, files):
    for number in range(files):
        path = folder / f"package{number // 20}/module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"value = {number}\n" * 100)
    folder.mkdir(exist_ok=True)
    git = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
    for step in (["init"], ["add", "-A"], ["commit", "--allow-empty", "-m", "Start"]):
        subprocess.run(
            [*git, *step], cwd=folder, env={"PATH": os.environ["PATH"]}, capture_output=True, check=True
        )


def in_turns(contenders, rounds, step):
    order = random.Random(0)
    for _ in range(rounds):
        for contender in order.sample(contenders, len(contenders)):
            if contender.problem is None:
                try:
                    step(contender)
                except Failed as problem:
                    contender.problem = str(problem)
                    contender.stop()
                # Lets work that one contender left in the background end before the next is timed.
                time.sleep(0.1)


def measure(contenders, rounds, commands):
    def first_use(contender):
        contender.open()
        contender.close()

    def cold(contender):
        contender.samples["cold"].append(contender.open())
        contender.samples["close"].append(contender.close())

    def warm(contender):
        contender.samples["paused"] += contender.ask("repeat", commands, PAUSE)
        contender.samples["back to back"] += contender.ask("repeat", commands, 0)

    def flood(contender):
        try:
            seconds, memory = contender.ask("flood", FLOOD, seconds=FLOOD_SECONDS)
            contender.samples["memory"].append(memory)
            contender.flood = f"{seconds:.2f} s, +{memory / 1e6:.0f} MB"
            contender.close()
        except Failed as problem:
            contender.flood = str(problem)
        contender.stop()

    in_turns(contenders, 1, first_use)
    in_turns(contenders, rounds, cold)
    in_turns(contenders, 1, Contender.open)
    in_turns(contenders, rounds, warm)
    in_turns(contenders, 1, flood)


def report(contenders):
    medians = {
        name: {what: median(samples) for what, samples in contender.samples.items()}
        for name, contender in contenders.items()
        if contender.problem is None
    }
    print(
        f"\n{'median ms':26}{'cold':>8}{'close':>8}{'20 ms apart':>13}{'back to back':>14}  200 MB of output"
    )
    for name, contender in contenders.items():
        if contender.problem:
            print(f"{name:26}{contender.problem}")
            continue
        ms = {what: seconds * 1000 for what, seconds in medians[name].items()}
        close = f"{ms['close']:.1f}" if name in OURS else ""
        print(
            f"{name:26}{ms['cold']:8.1f}{close:>8}{ms['paused']:13.2f}{ms['back to back']:14.2f}  {contender.flood}"
        )
    print("\nMemory is the calling process's peak, less what it held before.\n")

    def target(ours, what, other, at_least):
        if ours in medians and other in medians:
            ratio = medians[other][what] / medians[ours][what]
            verdict = f"{'met' if ratio >= at_least else 'MISSED':7}{ratio:6.2f}"
        else:
            verdict = "not measured:"
        print(f"{verdict} times as fast as {other} (target {at_least:g}): {ours}, {what}")

    peers = [name for name in medians if name not in (*OURS, BASH)]
    for ours, cold_target in ((ON_DOCKER, 1 / 1.25), (ON_BUBBLEWRAP, 3)):
        target(ours, "paused", EXEC_RUN, 15)
        target(ours, "back to back", EXEC_RUN, 10)
        target(ours, "cold", DOCKER_RUN, cold_target)
        for what in ("paused", "back to back"):
            target(ours, what, min(peers, key=lambda name: medians[name][what], default="any peer"), 2)
        memory = medians.get(ours, {}).get("memory")
        verdict = (
            "not measured:"
            if memory is None
            else f"{'met' if memory < 50e6 else 'MISSED':7}{memory / 1e6:6.0f}"
        )
        print(f"{verdict} MB for 200 MB of output (target under 50): {ours}\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", type=lambda path: Path(path).resolve(), help="see sandbox_peers.sh")
    parser.add_argument("--rounds", type=int, default=10, help="turns that each contender takes")
    parser.add_argument("--commands", type=int, default=10, help="warm commands of each kind in a turn")
    parser.add_argument("--files", type=int, default=20, help="files in the workspace")
    options = parser.parse_args()
    if min(options.rounds, options.commands) < 1:
        parser.error("--rounds and --commands must be at least 1")

    os.environ.setdefault("EXECUTOR_IMAGE_BASE", "bootstrap")
    api = connect()
    ensure_image(api, None, lambda line: print(line, file=sys.stderr))
    print(
        f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, Linux {platform.release()}, Docker "
        f"{api.version()['Version']}, Python {platform.python_version()}; {options.rounds} cold starts and "
        f"{options.rounds * options.commands} warm commands of each kind, {options.files} files",
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="executor-benchmark-") as folder:
        scratch = Path(folder)
        make_project(scratch / "project", options.files)
        contenders = {
            name: Contender(command, api, scratch) for name, command in commands_for(options.peers).items()
        }
        try:
            measure(list(contenders.values()), options.rounds, options.commands)
        finally:
            for contender in contenders.values():
                contender.stop()
    report(contenders)


if __name__ == "__main__":
    main()
