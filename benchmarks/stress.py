"""Many commands in one sandbox, and many faults in the middle of destructive ones.

    python benchmarks/stress.py [--commands 100000] [--faults 200] [--json FILE]

The faults need root: the benchmark starts a Docker engine of its own to kill, and a small file system of
its own to fill, both in a private mount namespace. After each fault nothing may be left running, one undo
must bring every file back, and the evidence must verify.
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from multiprocessing.managers import BaseManager
from pathlib import Path
from statistics import median

import psutil

import executor
from executor.runtimes import engine
from executor.runtimes.images import default_tag, ensure_image
from executor.workspace.scratch import remove_tree
from executor.workspace.state import workspace_state

MIX = (
    "echo hi",
    "cat a",
    "echo {n} > a",
    "x={n}",
    "grep -c 1 a",
    "false",
    "cd .",
    "echo {n}",
    "test -e a",
    "pwd",
)
TURN, TURNS = 100, 20
FAULTS = ("host process killed",) * 4 + ("guest killed",) * 2 + ("disk filled",) * 3 + ("engine killed",)
DESTROYER = """
import executor, sys
workspace, runtime, marker = sys.argv[1:]
ready = False
try:
    with executor.Sandbox(workspace, runtime=runtime) as box:
        box.run(f"sleep {marker} &")
        print(box._provider.shell.sandbox.instance.pid, flush=True)
        ready = True
        for n in range(60):
            command = f"rm -r d{n % 8}; head -c 300000 /dev/urandom > f{n % 5}; sleep 0.01; mv f{n % 5} g{n}"
            result = box.run(command)
            # A death between two commands costs only the jobs, and a notice says so.
            if result.outcome != "completed" or any("restarted" in notice for notice in result.notices):
                break
        else:
            print("undisturbed")
except executor.ExecutorError:
    if not ready:
        raise
"""


class Subject:
    """One sandbox, and what its commands have cost since the last reading."""

    def __init__(self, folder, runtime):
        (folder / "project").mkdir(parents=True)
        (folder / "project/a").write_text("1\n")
        os.environ["EXECUTOR_HOME"] = str(folder / "state")
        self._box = executor.Sandbox(folder / "project", runtime=runtime)
        self._numbers = itertools.count()
        self._box.run("true")
        self._guest = psutil.Process(self._box._provider.shell.sandbox.instance.pid)
        self._times, self._cpu = [], self._cpu_seconds()

    def _cpu_seconds(self):
        inside = [self._guest, *self._guest.children(recursive=True)]
        return time.process_time(), sum(sum(process.cpu_times()[:4]) for process in inside)

    def run(self, count):
        for n in itertools.islice(self._numbers, count):
            started = time.perf_counter()
            result = self._box.run(MIX[n % len(MIX)].format(n=n))
            self._times.append(time.perf_counter() - started)
            if not result.contained or result.outcome != "completed":
                raise RuntimeError(f"a command failed: {result}")

    def reading(self):
        times, before = self._times, self._cpu
        self._times, self._cpu = [], self._cpu_seconds()
        host = psutil.Process()
        return {
            "median_ms": median(times) * 1000,
            "host_cpu_ms": (self._cpu[0] - before[0]) / len(times) * 1000,
            "guest_cpu_ms": (self._cpu[1] - before[1]) / len(times) * 1000,
            "host_mb": host.memory_info().rss >> 20,
            "guest_mb": self._guest.memory_info().rss >> 20,
            "descriptors": host.num_fds(),
        }

    def close(self):
        self._box.close()


class Subjects(BaseManager):
    """Gives a subject a process to itself, so that it shares no heap and no cache with another."""


Subjects.register("Subject", Subject)


@contextmanager
def subject(folder, runtime):
    with Subjects() as process, closing(process.Subject(folder, runtime)) as opened:
        yield opened


def endurance(folder, count, runtime):
    """Ends each tenth by taking turns with a fresh sandbox, which the machine's load slows just as much."""
    turns = min(TURNS, max(1, count // 10 // TURN))
    tenths = []
    print("commands  median ms, old/fresh  host CPU ms  guest CPU ms  host MB  guest MB  descriptors")
    with subject(folder / "old", runtime) as old:
        for tenth in range(1, 11):
            old.run(max(1, count // 10 - turns * TURN))
            with subject(folder / f"fresh-{tenth}", runtime) as fresh:
                fresh.run(TURN)
                old.reading(), fresh.reading()
                for _ in range(turns):
                    old.run(TURN)
                    fresh.run(TURN)
                ours, control = old.reading(), fresh.reading()
            tenths.append({"old": ours, "fresh": control, "ratio": ours["median_ms"] / control["median_ms"]})
            pairs = [f"{ours[key]:.2f}/{control[key]:.2f}" for key in ours if key.endswith("_ms")]
            print(
                f"{count // 10 * tenth:8,}  {pairs[0]:>12} = {tenths[-1]['ratio']:.2f}  {pairs[1]:>12}  {pairs[2]:>12}"
                f"  {ours['host_mb']:7}  {ours['guest_mb']:8}  {ours['descriptors']:11}",
                flush=True,
            )
    return tenths


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class OwnEngine:
    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        (folder / "daemon.json").write_text("{}")
        with closing(engine.connect()) as usual:
            ensure_image(usual, None, print)
            os.environ["DOCKER_HOST"] = f"unix://{folder}/docker.sock"
            self.start()
            with closing(engine.connect()) as own:
                list(own.load_image(usual.get_image(default_tag())))

    def start(self):
        folder = self._folder
        places = [f"--{name}={folder / name}" for name in ("data-root", "exec-root", "pidfile")]
        offline = ["--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"]
        names = [
            f"--containerd-namespace=stress-{os.getpid()}",
            f"--containerd-plugins-namespace=stress-p{os.getpid()}",
        ]
        command = ["dockerd", f"--config-file={folder}/daemon.json", f"--host={os.environ['DOCKER_HOST']}"]
        (folder / "pidfile").unlink(missing_ok=True)
        for stale in folder.glob("exec-root/containerd/containerd.pid"):
            stale.unlink()
        # A network namespace of its own keeps it away from the host's interfaces.
        self._process = subprocess.Popen(
            ["unshare", "--net", *command, *places, *offline, *names], stderr=subprocess.DEVNULL
        )
        if not wait_for(lambda: not engine.silence(), 60):
            raise SystemExit("the private engine did not start")
        engine.connect().close()

    def stop(self, how=signal.SIGTERM):
        self._process.send_signal(how)
        self._process.wait()


def contents(root):
    return {
        str(p.relative_to(root)): (p.stat().st_mode, p.is_file() and p.read_bytes()) for p in root.rglob("*")
    }


def inject(fault, number, folder, own_engine, chance):
    """Gives what went wrong."""
    workspace, disk = folder / f"project-{number}", folder / "disk"
    for n in range(40):
        (workspace / f"d{n % 8}").mkdir(parents=True, exist_ok=True)
        (workspace / (f"d{n % 8}/{n}" if n >= 5 else f"f{n}")).write_bytes(
            chance.randbytes(chance.randrange(20_000))
        )
    before, marker = contents(workspace), f"900.{os.getpid()}{number:04d}"
    runtime = "docker" if fault == "engine killed" else chance.choice(["docker", "bubblewrap"])
    problems = []
    with subprocess.Popen(
        [sys.executable, "-c", DESTROYER, workspace, runtime, marker], stdout=subprocess.PIPE
    ) as owner:
        guest = psutil.Process(int(owner.stdout.readline()))
        time.sleep(chance.uniform(0.02, 0.25))
        if fault == "host process killed":
            owner.kill()
        elif fault == "guest killed":
            guest.kill()
        elif fault == "engine killed":
            own_engine.stop(signal.SIGKILL)
        else:
            with suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
                while filler.write(bytes(1 << 20)):
                    pass
        if owner.wait(120) > 0:
            problems.append("the executor crashed")
        if owner.stdout.read():
            problems.append("the fault disturbed nothing, so it shows nothing")
    (disk / "filler").unlink(missing_ok=True)

    def all_gone():
        sleeping = any(p.info["cmdline"] == ["sleep", marker] for p in psutil.process_iter(["cmdline"]))
        with suppress(psutil.NoSuchProcess):
            return not sleeping and (not guest.is_running() or guest.status() == psutil.STATUS_ZOMBIE)
        return not sleeping

    if not wait_for(all_gone, 10):
        problems.append("processes were left running")
    if fault == "engine killed":
        own_engine.start()
    history = executor.History(workspace)
    if entries := history.log():
        history.undo(entries[-1].id, back_to=True)
    if contents(workspace) != before:
        problems.append("data was lost")
    if not executor.Evidence().verify().valid:
        problems.append("the evidence does not verify")
    remove_tree(workspace_state(str(workspace)))
    remove_tree(str(workspace))
    return problems


def faults(folder, count):
    disk = folder / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=160m", "stress", disk], check=True)
    os.environ["EXECUTOR_HOME"] = str(disk / "state")
    own_engine, chance = OwnEngine(folder / "engine"), random.Random(1)
    injected, problems = Counter(), []
    try:
        for number in range(count):
            fault = FAULTS[number % len(FAULTS)]
            injected[fault] += 1
            problems += [
                f"{number}, {fault}: {problem}"
                for problem in inject(fault, number, folder, own_engine, chance)
            ]
        with closing(engine.connect()) as api:
            if not wait_for(lambda: not api.containers(all=True), 10):
                problems.append("containers were left")
    finally:
        own_engine.stop()
        # A killed engine leaves its data root mounted on itself.
        subprocess.run(["umount", "-lRq", disk, folder / "engine/data-root"], check=False)
    print(
        dict(injected), "\n".join(problems) or "no data lost, nothing left running, evidence intact", sep="\n"
    )
    return {"injected": injected, "problems": problems}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--commands", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--runtime", default="docker", help="for the commands; the faults use both")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.faults and not arguments.inside:
        if os.geteuid():
            raise SystemExit("the faults need root. Pass --faults 0 to leave them out.")
        os.execvp(
            "unshare", ["unshare", "--mount", "--propagation=slave", sys.executable, *sys.argv, "--inside"]
        )
    folder = Path(tempfile.mkdtemp(prefix="executor-stress-", dir="/var/tmp"))
    os.environ["EXECUTOR_HOME"] = str(folder / "state")
    report = {}
    try:
        if arguments.commands:
            report["tenths"] = endurance(folder, arguments.commands, arguments.runtime)
        if arguments.faults:
            report |= faults(folder, arguments.faults)
    finally:
        remove_tree(str(folder))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1))
    return bool(report.get("problems"))


if __name__ == "__main__":
    sys.exit(main())
