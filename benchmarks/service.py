"""What each interface adds to a warm command, what its processes cost, and many sandboxes at once.

    python benchmarks/service.py [--runtime R] [--rounds N] [--sandboxes N]

The interfaces take turns, so that a busy machine slows them alike. Each figure is a median.
"""

import argparse
import asyncio
import http.client
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

import httpx2
import psutil
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

import executor
from executor.service.installer import hook_line

EXECUTOR = str(Path(sys.executable).with_name("executor"))
COMMAND = "echo hello"
WARM_UP = 10


class UnixConnection(http.client.HTTPConnection):
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(os.path.join(os.environ["EXECUTOR_HOME"], "service-v1/serve.sock"))


def call(connection, method, path, body=None, headers=None):
    connection.request(method, path, json.dumps(body or {}).encode(), headers or {})
    answer = connection.getresponse()
    content = answer.read()
    assert answer.status == 200, content
    return json.loads(content)


@contextmanager
def server(*words):
    with subprocess.Popen([EXECUTOR, *words, "--json"], stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.terminate()


def new_folder(root, name):
    (root / name).mkdir()
    return str(root / name)


async def take_turns(contenders, rounds):
    """Median milliseconds of each."""
    times = {name: [] for name in contenders}
    for _ in range(WARM_UP + rounds):
        for name, perform in contenders.items():
            # An agent thinks between commands, and the next shell starts meanwhile.
            await asyncio.sleep(0.01)
            started = time.perf_counter()
            output = perform()
            output = await output if asyncio.iscoroutine(output) else output
            times[name].append((time.perf_counter() - started) * 1000)
            assert "hello" in output, (name, output)
    return {name: median(each[WARM_UP:]) for name, each in times.items()}


def over_http(connection, workspace, headers=None):
    call(connection, "PUT", "/v1/sandboxes/warm", {"workspace": workspace}, headers)
    return lambda: call(connection, "POST", "/v1/sandboxes/warm/run", {"command": COMMAND}, headers)["stdout"]


def over_mcp(client):
    async def perform():
        return (await client.call_tool("shell", {"command": COMMAND})).structured_content["output"]

    return perform


async def interfaces(root, runtime, rounds):
    async with AsyncExitStack() as stack:
        enter, settings = stack.enter_context, ["--runtime", runtime]
        box = enter(executor.Sandbox(new_folder(root, "library"), runtime=runtime))
        tcp = enter(server("serve", "--root", str(root), "--http", "0", *settings))
        token = {"Authorization": f"Bearer {Path(tcp['run_token_file']).read_text().strip()}"}
        words = ["mcp", "--workspace", new_folder(root, "stdio"), *settings]
        stdio = Client(StdioServerParameters(command=EXECUTOR, args=words, env=dict(os.environ)))
        url = enter(server("mcp", "--workspace", new_folder(root, "mcp"), "--http", "0", *settings))[
            "address"
        ]
        web = await stack.enter_async_context(httpx2.AsyncClient(headers=token, trust_env=False, timeout=60))
        streamable = Client(streamable_http_client(url, http_client=web))
        connection = http.client.HTTPConnection(tcp["address"].removeprefix("http://"))
        contenders = {
            "Sandbox.run": lambda: box.run(COMMAND).stdout,
            "HTTP, unix socket": over_http(
                enter(closing(UnixConnection("localhost"))), new_folder(root, "unix")
            ),
            "HTTP, TCP": over_http(enter(closing(connection)), new_folder(root, "tcp"), token),
            "MCP, stdio": over_mcp(await stack.enter_async_context(stdio)),
            "MCP, streamable HTTP": over_mcp(await stack.enter_async_context(streamable)),
        }
        times = await take_turns(contenders, rounds)
    print(f"A warm `{COMMAND}` on {runtime}, with the client's own time (target: adds under 5 ms)")
    for name, each in times.items():
        print(f"  {name:28} {each:6.1f} ms  {each - times['Sandbox.run']:+5.1f} ms")


def processes(root, runtime, rounds):
    workspace = new_folder(root, "agent")
    event = {"session_id": "s", "cwd": workspace, "tool_name": "Bash", "tool_input": {"command": COMMAND}}

    def process(*words):
        options = {"input": json.dumps(event), "capture_output": True, "text": True, "check": True}
        return lambda: subprocess.run(words, cwd=workspace, **options).stdout

    hook = process("sh", "-c", hook_line("claude-code", ["--runtime", runtime, "--workspace", workspace]))
    rewritten = json.loads(hook())["hookSpecificOutput"]["updatedInput"]["command"]

    def for_files(*events):
        line, path = (
            hook_line("claude-code", ["--runtime", runtime, "--workspace", workspace]),
            Path(workspace, "edited"),
        )

        def calls():
            arguments = {"file_path": str(path), "content": os.urandom(8).hex()}
            for name, tool in events:
                if name != "PreToolUse" or not path.exists():
                    path.write_text(arguments["content"])
                text = json.dumps(
                    {**event, "hook_event_name": name, "tool_name": tool, "tool_input": arguments}
                )
                assert (
                    subprocess.run(line, shell=True, input=text, capture_output=True, text=True).stdout
                    == "{}\n"
                )

        return calls

    contenders = {
        "bare Python": process(sys.executable, "-c", "print('hello')"),
        "the installed hook": hook,
        "the hook, for a Read": for_files(("PreToolUse", "Read")),
        "both hooks of a Write": for_files(("PreToolUse", "Write"), ("PostToolUse", "Write")),
        "the hook, for a prompt": for_files(("UserPromptSubmit", None)),
        "the command that it writes": process(*shlex.split(rewritten)),
        "executor run --name": process(EXECUTOR, "run", "--name", "warm", COMMAND),
    }
    try:
        times = asyncio.run(take_turns(contenders, rounds))
    finally:
        subprocess.run([EXECUTOR, "serve", "close", "--all"], check=True, capture_output=True)
    print("A whole process, with the service up (target: under 3 times a bare Python start)")
    for name, each in times.items():
        print(f"  {name:28} {each:6.1f} ms  {each / times['bare Python']:5.2f} x")


def holdings(service, duration):
    sleeping = [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", duration]]
    processes = {*service.children(recursive=True), *sleeping}
    return {"processes": len(processes), "descriptors": service.num_fds(), "threads": service.num_threads()}


def many(root, service, count):
    duration = f"900.{os.getpid()}"

    def request(number, method, path="", body=None):
        with closing(UnixConnection("localhost")) as connection:
            return call(connection, method, f"/v1/sandboxes/box-{number}{path}", body)

    def open_one(number):
        command = f"ME={number}; touch /tmp/mark-$ME mark-$ME; sleep {duration} &"
        request(
            number,
            "POST",
            "/run",
            {"command": command, "open": {"workspace": new_folder(root, f"w{number}")}},
        )

    def strays(number):
        look = {"command": "echo $ME /tmp/mark-* mark-*"}
        expected = f"{number} /tmp/mark-{number} mark-{number}\n"
        return sum(request(number, "POST", "/run", look)["stdout"] != expected for _ in range(10))

    def timed(work):
        started = time.perf_counter()
        with ThreadPoolExecutor(count) as callers:
            return list(callers.map(work, range(count))), time.perf_counter() - started

    before = holdings(service, duration)
    _, opening = timed(open_one)
    wrong, running = timed(strays)
    peak, memory = holdings(service, duration), service.memory_info().rss
    _, closing_all = timed(lambda number: request(number, "DELETE"))
    # A thread that watched a job ends when it next wakes.
    deadline = time.monotonic() + 10
    while (after := holdings(service, duration)) != before and time.monotonic() < deadline:
        time.sleep(0.1)
    print(f"{count} sandboxes at once in one service, each with a job")
    print(f"  open {opening:.1f} s, {count * 10} commands {running:.1f} s, close {closing_all:.1f} s")
    print(f"  answers with another sandbox's state: {sum(wrong)}; the service's memory: {memory >> 20} MiB")
    for name in before:
        print(f"  {name:12} before {before[name]:4}  at once {peak[name]:4}  after {after[name]:4}")
    return sum(wrong) == 0 and all(after[name] <= before[name] for name in before)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runtime", default="bubblewrap", choices=["bubblewrap", "docker"])
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--sandboxes", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="executor-benchmark-", dir="/var/tmp") as scratch:
        os.environ["EXECUTOR_HOME"] = f"{scratch}/state"
        for name in ("PYTHONDONTWRITEBYTECODE", "EXECUTOR_SOCKET"):
            os.environ.pop(name, None)
        root = Path(new_folder(Path(scratch), "projects"))
        limit = str(options.sandboxes + 2)
        with server(
            "serve", "--root", str(root), "--runtime", options.runtime, "--max-sandboxes", limit
        ) as facts:
            asyncio.run(interfaces(root, options.runtime, options.rounds))
            processes(root, options.runtime, max(10, options.rounds // 4))
            clean = many(root, psutil.Process(facts["pid"]), options.sandboxes)
    sys.exit(not clean)


if __name__ == "__main__":
    main()
