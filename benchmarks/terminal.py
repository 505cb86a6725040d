"""How `executor shell` feels, beside a bare bash on the same kind of pty.

    python benchmarks/terminal.py [--runtime bubblewrap] [--rounds 200]

Each time is a median. The workspace is an empty folder, and the home and state folders are scratch ones.
"""

import argparse
import os
import pty
import statistics
import sys
import tempfile
import time

import psutil

FLOOD_BYTES = 50 << 20
IDLE_SECONDS = 10


def exchange(fd: int, keys: bytes, until: bytes) -> float:
    started, seen = time.perf_counter(), b""
    os.write(fd, keys)
    while until not in seen:
        seen = seen[-len(until) :] + os.read(fd, 1 << 16)
    return time.perf_counter() - started


def cpu_seconds(pid: int) -> float:
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))


def measure(command: list[str], rounds: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.mkdir(project := f"{scratch}/project")
        pid, fd = pty.fork()
        if pid == 0:
            os.chdir(project)
            variables = {"HOME": f"{scratch}/home", "EXECUTOR_HOME": f"{scratch}/state", "TERM": "xterm"}
            os.execvpe(command[0], command, os.environ | variables)
        opening = exchange(fd, b"PS1='ready$? '\r", b"ready0")

        def median(keys: bytes, until: bytes) -> str:
            return f"{statistics.median(exchange(fd, keys, until) for _ in range(rounds)) * 1000:.2f} ms"

        figures = {
            "To the first line": f"{opening:.2f} s",
            "A line that changes nothing": median(b"/bin/true\r", b"ready0"),
            "A line that changes a file": median(b"date +%N > file\r", b"ready0"),
            "A key's echo": median(b"#", b"#"),
        }
        flood = exchange(fd, b"\x15yes %s | head -c %d\r" % (b"x" * 70, FLOOD_BYTES), b"ready0")
        figures["Output"] = f"{FLOOD_BYTES / flood / 2**20:.0f} MiB/s"
        before = cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        figures["CPU at the prompt"] = f"{(cpu_seconds(pid) - before) / IDLE_SECONDS:.1%}"
        os.write(fd, b"exit\r")
        os.waitpid(pid, 0)
        os.close(fd)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", default="bubblewrap")
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()
    bare = measure(["bash", "--norc"], options.rounds)
    inside = measure(
        [sys.executable, "-m", "executor", "shell", "--runtime", options.runtime], options.rounds
    )
    print(f"| | bash | {options.runtime} |\n|---|---|---|")
    for name, figure in bare.items():
        print(f"| {name} | {figure} | {inside[name]} |")


if __name__ == "__main__":
    main()
