"""What a sandbox costs on Kubernetes: to open, cold and from a pool, for each command, and to keep.

    scripts/lib/cluster.sh python benchmarks/pods.py

It uses the cluster of the current kubeconfig, and needs kubectl. Opening ends with a verified sandbox that has its
copy of a 20-file workspace. Contenders take turns, so that a busy moment hits them all. What a sandbox costs its
node is measured only where the node is this machine.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import psutil

import executor

PAUSE = 0.02


def workspace(top, files, size=4096):
    folder = Path(tempfile.mkdtemp(dir=top))
    content = random.Random(files)
    for number in range(files):
        (folder / f"d{number // 100}").mkdir(exist_ok=True)
        (folder / f"d{number // 100}/f{number}").write_bytes(content.randbytes(size))
    return folder


def timed(work):
    started = time.perf_counter()
    result = work()
    return (time.perf_counter() - started) * 1000, result


def run(box, command):
    result = box.run(command)
    assert (result.exit_code, result.contained) == (0, True), result
    return result


def opening(top, options, rounds):
    times = defaultdict(list)
    with executor.PodPool(1, top, **options) as pool:
        for _ in range(rounds):
            for name, runtime in (("open, cold", "kubernetes"), ("open, from the pool", pool)):
                folder = workspace(top, 20)
                while not pool.ready:
                    time.sleep(0.05)
                # The last pod is still being taken down.
                time.sleep(3)
                took, box = timed(lambda: executor.Sandbox(folder, runtime=runtime, **options))  # noqa: B023
                with box:
                    times[name].append(took)
                    times[f"{name}, and one command"].append(took + timed(lambda: run(box, "echo hi"))[0])  # noqa: B023
    return times


def commands(top, options, rounds):
    times = defaultdict(list)
    with executor.Sandbox(workspace(top, 20), runtime="kubernetes", **options) as box:
        pod = box._provider.shell.sandbox.instance
        kubectl = [
            "kubectl",
            "exec",
            "-n",
            pod._cluster.namespace,
            pod.name,
            "-c",
            "door",
            "--",
            "bash",
            "-c",
            "echo hi",
        ]
        contenders = {
            "echo hi": lambda: run(box, "echo hi"),
            "a one-line edit": lambda: run(box, "echo x >> d0/f0"),
            "kubectl exec": lambda: subprocess.run(kubectl, check=True, capture_output=True),
        }
        for _ in range(rounds):
            for name in random.sample(list(contenders), len(contenders)):
                time.sleep(PAUSE)
                times[name].append(timed(contenders[name])[0])
    return times


def copying(top, options, files):
    times = defaultdict(list)
    folder = workspace(top, files)
    with executor.PodPool(1, top, **options) as pool:
        took, box = timed(lambda: executor.Sandbox(folder, runtime=pool, **options))
    with box:
        times[f"{files:,} files of 4 KiB: open from the pool"].append(took)
        run(box, "true")
        for _ in range(30):
            time.sleep(PAUSE)
            times[f"{files:,} files: a one-line edit"].append(timed(lambda: run(box, "echo x >> d0/f0"))[0])
        times[f"{files:,} files: copy them all"].append(
            timed(lambda: run(box, "cp -r . /tmp/c; mv /tmp/c c"))[0]
        )
    return times


def footprint(others):
    """Megabytes, threads and descriptors of this process, and megabytes of the processes that are not `others`."""
    me, in_pods = psutil.Process(), 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            in_pods += process.memory_full_info().pss if process.pid not in others else 0
    return me.memory_info().rss / 1e6, me.num_threads(), me.num_fds(), in_pods / 1e6


def many(top, options, count):
    folders = [workspace(top, 20) for _ in range(count)]
    others = set(psutil.pids())
    before = footprint(others)
    with ThreadPoolExecutor(count) as threads:
        busy = sum(psutil.cpu_times()[:3])
        took, boxes = timed(
            lambda: list(threads.map(lambda f: executor.Sandbox(f, runtime="kubernetes", **options), folders))
        )
        busy = sum(psutil.cpu_times()[:3]) - busy
        with ExitStack() as stack:
            for box in boxes:
                stack.callback(box.close)
            list(threads.map(run, boxes, ["true"] * count))
            own = time.process_time()
            each, _ = timed(
                lambda: list(threads.map(lambda box: [run(box, "echo hi") for _ in range(50)], boxes))
            )
            own = time.process_time() - own
            threads.shutdown()
            after = footprint(others)
    names = ("caller's MB", "caller's threads", "caller's descriptors", "node's MB")
    return {
        f"{count} at once: seconds to open": took / 1000,
        f"{count} at once: commands a second": count * 50_000 / each,
        "CPU seconds to open one, cluster included": busy / count,
        "caller's CPU ms for a command": own * 1000 / (count * 50),
        **{
            f"{name} for each": (new - old) / count
            for name, old, new in zip(names, before, after, strict=True)
        },
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--policy", default="default")
    parser.add_argument("--image")
    parser.add_argument(
        "--rounds", type=int, default=9, help="Openings of each kind. Commands get ten times as many."
    )
    parser.add_argument("--files", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--at-once", type=int, default=30)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    options = {"policy": arguments.policy, "image": arguments.image}
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        os.environ["EXECUTOR_HOME"] = f"{top}/state"
        times = commands(top, options, arguments.rounds * 10) | opening(top, options, arguments.rounds)
        for files in arguments.files:
            times |= copying(top, options, files)
        figures = {f"{name}, ms": median(each) for name, each in times.items()}
        figures["cold / pool"] = figures["open, cold, ms"] / figures["open, from the pool, ms"]
        figures["kubectl exec / echo hi"] = figures["kubectl exec, ms"] / figures["echo hi, ms"]
        figures |= many(top, options, arguments.at_once) if arguments.at_once else {}
    for name, value in figures.items():
        print(f"{name:55} {value:10,.1f}")
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
