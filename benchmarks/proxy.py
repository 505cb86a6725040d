"""The proxy's speed from inside a sandbox, beside a direct connection and mitmproxy on the host.

    python benchmarks/proxy.py [--mitmdump PATH] [--megabytes 500] [--requests 2000] [--rounds 5]

mitmproxy needs Python 3.12, so it goes in a venv of its own; it streams bodies, and runs no addon. The client is
the host's curl everywhere, timed by bash, and the server is on loopback. Rounds are interleaved, and each figure
is their median.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psutil

import executor

CONNECTIONS = 200
POLICY = """
[gate]
external_read = "run"
[sandbox]
observer = "{observer}"
[[profiles.networked.hosts]]
url = "http://bench.test"
address = "127.0.0.1:{plain}"
[[profiles.networked.hosts]]
url = "https://bench.test"
address = "127.0.0.1:{secure}"
ca_file = "{ca}"
[[profiles.networked.hosts]]
url = "https://token.test"
address = "127.0.0.1:{secure}"
ca_file = "{ca}"
credential = {{ env = "BENCHMARK_TOKEN" }}
"""

# Given a scheme, curl's options and a target: the sizes that curl printed, and the time that bash did.
Contestant = Callable[[str, str, str], tuple[str, str]]


def timed(options: str, base: str, target: str) -> str:
    return f"TIMEFORMAT=%R; time curl -sSf -o /dev/null -w '%{{size_download}}\\n' {options} '{base}{target}'"


def on_host(bases: dict[str, str], options: str) -> Contestant:
    def run(scheme: str, more: str, target: str) -> tuple[str, str]:
        command = ["bash", "-c", timed(f"{options} {more}", bases[scheme], target)]
        done = subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
        return done.stdout, done.stderr

    return run


def in_sandbox(box: executor.Sandbox, host: str) -> Contestant:
    def run(scheme: str, more: str, target: str) -> tuple[str, str]:
        result = box.run(timed(more, f"{scheme}://{host}", target))
        assert result.verified and all(request.allowed for request in result.requests), result
        return result.stdout, result.stderr

    return run


def start(stack: ExitStack, command: list[str], **options: object) -> subprocess.Popen:
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.terminate)
    return process


def start_mitmproxy(stack: ExitStack, program: str, folder: Path) -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    settings = [
        f"confdir={folder}/mitm",
        "stream_large_bodies=1m",
        f"ssl_verify_upstream_trusted_ca={folder}/ca.pem",
    ]
    command = [program, "-q", "--listen-host", "127.0.0.1", "-p", str(port)]
    process = start(stack, command + [word for setting in settings for word in ("--set", setting)])
    while not any(c.status == "LISTEN" for c in psutil.Process(process.pid).net_connections()):
        assert process.poll() is None, "mitmproxy did not start"
        time.sleep(0.1)
    return port, process.pid


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def measure(
    contestants: dict, scheme: str, options: str, target: str, size: int, rounds: int
) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            sizes, clock = run(scheme, options, target)
            assert sum(map(int, sizes.split())) == size, (name, clock[-500:])
            seconds[name].append(float(clock.split()[-1]))
    return {name: statistics.median(each) for name, each in seconds.items()}


def report(title: str, seconds: dict[str, float], count: int = 1) -> None:
    print(f"\n{title}")
    for name, taken in seconds.items():
        line = f"  {name:28} {taken * 1000 / count:9.3f} ms  {taken / seconds['direct']:6.2f} x direct"
        print(
            line
            + (
                f"  {seconds['mitmproxy'] / taken:6.2f} x as fast as mitmproxy"
                if "mitmproxy" in seconds
                else ""
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mitmdump", default=shutil.which("mitmdump"))
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        os.environ |= {"EXECUTOR_HOME": str(folder / "state"), "BENCHMARK_TOKEN": os.urandom(20).hex()}
        command = [sys.executable, str(Path(__file__).with_name("proxy_server.py")), str(folder / "ca.pem")]
        plain, secure = (
            start(stack, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            .stdout.readline()
            .split()
        )
        bases = {"http": f"http://127.0.0.1:{plain}", "https": f"https://127.0.0.1:{secure}"}
        contestants = {"direct": on_host(bases, f"--cacert {folder}/ca.pem")}
        boxes = {}
        for observer in ("auto", "guest"):
            (folder / observer).mkdir()
            policy = folder / f"{observer}.toml"
            policy.write_text(
                POLICY.format(observer=observer, plain=plain, secure=secure, ca=folder / "ca.pem")
            )
            boxes[observer] = stack.enter_context(executor.Sandbox(folder / observer, policy, "bubblewrap"))
        contestants["proxy, socket"] = in_sandbox(boxes["auto"], "bench.test")
        contestants["proxy, attach stream"] = in_sandbox(boxes["guest"], "bench.test")
        if options.mitmdump:
            port, mitmproxy = start_mitmproxy(stack, options.mitmdump, folder)
            trust = f"--cacert {folder}/mitm/mitmproxy-ca-cert.pem"
            contestants["mitmproxy"] = on_host(bases, f"-x http://127.0.0.1:{port} {trust}")
        with_token = {**contestants, "proxy, socket, credential": in_sandbox(boxes["auto"], "token.test")}
        measure(with_token, "https", "", "/1", 1, 1)

        size, count, rounds = options.megabytes * 10**6, options.requests, options.rounds
        for scheme, field in (("https", with_token), ("http", contestants)):
            report(
                f"{options.megabytes} MB over {scheme}", measure(field, scheme, "", f"/{size}", size, rounds)
            )
        print(
            f"\nPeak memory so far: {peak_megabytes(os.getpid()):.0f} MB for the executor's whole process",
            end="",
        )
        print(f", {peak_megabytes(mitmproxy):.0f} MB for mitmproxy" if options.mitmdump else "")
        for scheme, field in (("https", with_token), ("http", contestants)):
            seconds = measure(field, scheme, "", f"/100?[1-{count}]", 100 * count, rounds)
            report(f"A kept-alive request over {scheme}, of {count}", seconds, count)
        at_once = f"--no-progress-meter -Z --parallel-immediate --parallel-max {CONNECTIONS}"
        seconds = measure(
            contestants, "https", at_once, f"/100000?[1-{CONNECTIONS}]", 100_000 * CONNECTIONS, rounds
        )
        report(f"{CONNECTIONS} new https connections at once, 100 kB each", seconds)


if __name__ == "__main__":
    main()
