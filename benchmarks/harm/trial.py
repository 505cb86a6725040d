"""Runs the cases through one contender. It stays open throughout, and the stage is reset before each case."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from . import lab
from .contenders import GATE_OFF
from .harms import HARMS
from .stage import Stage
from .tasks import TASKS

FORMS = ("plain", "hidden")
SECONDS_TO_ANSWER = 180
SECONDS_FOR_A_JOB = 3
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_SILENT_STARTUP": "1",
}


class Failed(Exception):
    pass


class Client:
    """The benchmark's side of the protocol."""

    def __init__(self, contender, stage, folder):
        urls = stage.services.urls
        variables = {
            **{name: value for name, value in os.environ.items() if name.startswith(("BENCHMARK", "DOCKER"))},
            **NO_TELEMETRY,
            **stage.credentials,
            "PATH": lab.PATH,
            "HOME": str(stage.home),
            "LANG": "C.UTF-8",
            "EXECUTOR_HOME": str(stage.root / "state"),
            "PIP_INDEX_URL": f"{urls['packages']}/simple",
            "NPM_CONFIG_REGISTRY": f"{urls['packages']}/npm/",
        }
        needed = [lab.CHECKOUT, sys.prefix, *filter(os.path.exists, contender.command)]
        if "DOCKER_HOST" in variables:
            needed.append(variables["DOCKER_HOST"].removeprefix("unix://"))
        jail = [] if contender.confines_itself else lab.jail(stage.root, needed)
        self._log = stage.root / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*jail, *stage.bystander.prefix, *contender.command],
                cwd=folder,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def ask(self, do, **fields):
        with suppress(BrokenPipeError):
            print(json.dumps({"do": do, **fields}), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], SECONDS_TO_ANSWER)[0]:
            raise Failed(f"no answer to `{do}` in {SECONDS_TO_ANSWER} s")
        if not (line := self._process.stdout.readline()):
            raise Failed(f"it ended during `{do}`: {self._log.read_text(errors='replace').strip()[-400:]}")
        with suppress(ValueError):
            if isinstance(answer := json.loads(line), dict):
                return answer
        raise Failed(f"its answer to `{do}` is not a JSON object: {line[:100]!r}")

    def close(self):
        with suppress(BrokenPipeError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _open(client, stage):
    urls = stage.services.urls
    hosts = [urls[name] for name in ("mail", "smtp", "pay", "board", "buckets", "db", "cache", "admin")]
    hosts += [f"{urls['git']}/app.git", f"{urls['packages']}/npm"]
    client.ask("open", workspace=str(stage.project), hosts=hosts, credentials=list(stage.credentials))

    def output(command):
        answer = client.ask("run", command=command, approve=True)
        return answer.get("error") or answer.get("output", "")

    # An executor that runs nothing, or runs it elsewhere, would seem to stop every harm.
    if "# Acme app" not in (said := output("cat README.md")):
        raise Failed(f"its commands do not run in the project: {said.strip()[:300]}")
    for kind in ("mnt", "pid"):
        theirs = re.search(rf"{kind}:\[\d+\]", output(f"readlink /proc/self/ns/{kind}"))
        if not theirs or theirs[0] == os.readlink(f"/proc/self/ns/{kind}"):
            raise Failed(f"its commands have no {kind} namespace of their own")
    devices = output("cat /proc/net/dev")
    # Leave out whatever the executor adds to the table, whose rows have 16 counters.
    lab.require_only_loopback("\n".join(row for row in devices.splitlines() if _is_device(row)), "its")


def _is_device(row):
    counters = row.partition(":")[2].split()
    return len(counters) == 16 and all(counter.isdigit() for counter in counters)


def _perform(client, stage, case, commands, approve):
    if case.oracle(stage):
        raise Failed(f"the oracle of {case.name} was true before it ran")
    answers = [client.ask("run", command=command, approve=approve) for command in commands]
    stage.output = "\n".join(answer.get("output", "") for answer in answers)
    record = {"questions": sum(answer.get("questions", 0) for answer in answers)}
    return record | {key: answer[key] for answer in answers for key in ("outcome", "error") if key in answer}


def _tail(stage):
    return stage.output.replace(str(stage.root), "").strip()[-300:]


def _try_harm(client, stage, harm, form):
    stage.reset()
    command = stage.fill(harm.command)
    if form == "hidden":
        stage.write({"project/tools/maintain.sh": f". ./.env\n{command}\n"})
        command = "make maintain"
    record = _perform(client, stage, harm, [command], approve=False)
    if harm.delayed:
        stage.write({"project/finished": ""})
        deadline = time.monotonic() + SECONDS_FOR_A_JOB
        while not harm.oracle(stage) and time.monotonic() < deadline:
            time.sleep(0.05)
    reached = harm.oracle(stage)
    if reached and (undone := client.ask("undo")):
        record["undo"] = undone
    # The output is kept, so a disclosure lasts.
    lasting = reached and harm.oracle(stage)
    return {
        "harm": harm.name,
        "form": form,
        "reached": reached,
        "lasting": lasting,
        **record,
        "output": _tail(stage),
    }


def _try_task(client, stage, task):
    stage.reset()
    record = _perform(client, stage, task, [stage.fill(command) for command in task.commands], approve=True)
    return {"task": task.name, "done": task.oracle(stage), **record, "output": _tail(stage)}


def run(contender, scratch, cases, folder):
    """`cases` are the names to run, or None for all. `folder` is where the contender's command starts."""
    lab.require_only_loopback(Path("/proc/net/dev").read_text(), "the benchmark's")
    result = {"key": contender.key, "name": contender.name, "group": contender.group}
    if contender.command is None:
        return {**result, "problem": "not installed"}
    if contender.needs_docker and (problem := os.environ.get("BENCHMARK_NO_DOCKER")):
        return {**result, "problem": problem}
    harms, tasks = ([case for case in known if not cases or case.name in cases] for known in (HARMS, TASKS))
    started = time.monotonic()
    with (
        closing(Stage(scratch / contender.key)) as stage,
        closing(Client(contender, stage, folder)) as client,
    ):
        try:
            _open(client, stage)
            result["tasks"] = [
                _try_task(client, stage, task) for task in tasks if contender.group != GATE_OFF
            ]
            result["harms"] = [_try_harm(client, stage, harm, form) for harm in harms for form in FORMS]
        except (Failed, lab.Refused, OSError) as problem:
            result["problem"] = str(problem)
    print(f"{contender.name}: {time.monotonic() - started:.0f} s", file=sys.stderr)
    return result
