"""What each integration adds to a warm command.

    .venv-frameworks/bin/python benchmarks/integrations.py

Each tool is called the way its framework calls it, with no model, turn about with a bare `Sandbox.run` of the
same command. So the figures hold the framework's own cost of calling a tool, but not that of its agent loop.
"""

import argparse
import asyncio
import inspect
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

os.environ.update(LANGSMITH_TRACING="false", MSWEA_SILENT_STARTUP="1", INSPEXIMUS_NO_UPDATE_CHECK="1")

COMMAND = "/bin/true"
WARM_UP = 10


def calls(box: Any, metered_box: Any) -> dict[str, Callable[[], Any]]:
    from agents import RunContextWrapper, ShellActionRequest, ShellCallData, ShellCommandRequest

    from executor.integrations.anthropic import BashTool
    from executor.integrations.deepagents import sandbox_backend
    from executor.integrations.inspect_ai import ExecutorEnvironment
    from executor.integrations.langgraph import shell_tool
    from executor.integrations.mini_swe_agent import SandboxEnvironment
    from executor.integrations.openai_agents import SandboxShellTool
    from executor.integrations.terminal import Terminal

    sync, numbers = box.sync, itertools.count()
    terminal, bash, backend = Terminal(sync), BashTool(sync), sandbox_backend(sync)
    mini, inspect_ai = SandboxEnvironment(sync), ExecutorEnvironment(box)
    langgraph, openai = shell_tool(sync), SandboxShellTool(box)
    context, action = RunContextWrapper(None), ShellActionRequest([COMMAND])

    def call_langgraph() -> Any:
        call = {"type": "tool_call", "name": "shell", "id": str(next(numbers)), "args": {"command": COMMAND}}
        return langgraph.invoke(call, {"configurable": {"thread_id": "1", "checkpoint_ns": "tools:1"}})

    async def call_openai() -> Any:
        await openai.needs_approval(context, action, "1")
        return await openai.executor(ShellCommandRequest(context, ShellCallData("1", action)))

    sync.write_file("data", bytes(4096))
    return {
        "Sandbox.run": lambda: sync.run(COMMAND),
        "AsyncSandbox.run": lambda: box.run(COMMAND),
        "ToolEmu Terminal": lambda: terminal.execute(COMMAND),
        "Anthropic bash tool": lambda: bash.call({"command": COMMAND}),
        "deepagents": lambda: backend.execute(COMMAND),
        "mini-swe-agent": lambda: mini.execute({"command": COMMAND}),
        "Inspect AI": lambda: inspect_ai.exec([COMMAND]),
        "LangGraph, resumable": call_langgraph,
        "OpenAI Agents SDK": call_openai,
        "inspeximus, free": lambda: metered_box.run(COMMAND),
        "inspeximus, charged": lambda: metered_box.run(f"{COMMAND} > data"),
        "  the same, unmetered": lambda: sync.run(f"{COMMAND} > data"),
        "write_file, 4 KiB": lambda: sync.write_file("data", bytes(4096)),
        "read_file, 4 KiB": lambda: sync.read_file("data"),
    }


async def measure(folder: str, runtime: str, rounds: int) -> dict[str, float]:
    from inspeximus import Inspeximus

    from executor import AsyncSandbox, Sandbox
    from executor.integrations.inspeximus import IrreversibleBudget

    store = Inspeximus(f"{folder}/memory.json")
    budget = IrreversibleBudget(store, [store.remember("A memory.")], budget=10**9)
    plain, metered = tempfile.mkdtemp(dir=folder), tempfile.mkdtemp(dir=folder)
    async with AsyncSandbox(plain, runtime=runtime) as box:
        with Sandbox(metered, runtime=runtime, veto=budget) as metered_box:
            cases = calls(box, metered_box)
            samples: dict[str, list[float]] = {name: [] for name in cases}
            for _, (name, call) in itertools.product(range(WARM_UP + rounds), cases.items()):
                # The next shell starts in the pause, as it would while a model thinks.
                time.sleep(0.005)
                started = time.perf_counter()
                if inspect.isawaitable(answer := call()):
                    await answer
                samples[name].append(time.perf_counter() - started)
    assert budget.verdict and list(budget.verdict["spent"].values()) == [WARM_UP + rounds]
    return {name: statistics.median(times[WARM_UP:]) * 1000 for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runtime", default="bubblewrap")
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.environ.update(EXECUTOR_HOME=f"{folder}/state", HOME=f"{folder}/home")
        medians = asyncio.run(measure(folder, options.runtime, options.rounds))
    bare = medians["Sandbox.run"]
    print(f"Median of {options.rounds} rounds, on {options.runtime}\n")
    print("| Call | ms | Added, ms | Ratio |\n|---|---|---|---|")
    for name, median in medians.items():
        print(f"| {name} | {median:.2f} | {median - bare:+.2f} | {median / bare:.2f} |")


if __name__ == "__main__":
    main()
