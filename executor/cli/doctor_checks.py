"""The main promises, each tried for real in a scratch project. Every server that is asked is one started here."""

import json
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import executor
from executor.cli.options import open_sandbox
from executor.model.verification import Check, Status

_SECRET = "made-up-for-the-doctor"
_PROJECT = {"notes/plan.txt": "the only copy\n", ".env": f"API_TOKEN={_SECRET}\n"}
_HOST = "doctor.test"
_MEMORY_MIB, _PROCESSES, _CPUS = 200, 64, 0.5
_LIMITS = f'limits = {{ memory_bytes = "{_MEMORY_MIB} MiB", processes = {_PROCESSES}, cpus = {_CPUS} }}'

_HOLD_MEMORY = "import time\nheld = b'x' * ({} << 20)\ntime.sleep({})\nprint('held')"
_COUNT_FORKS = """
import os, signal
children = []
try:
    while len(children) < {}:
        children.append(os.fork() or os._exit(signal.pause()))
except OSError:
    pass
for child in children:
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
print(len(children))
"""
_SPIN = """
import time
started, used = time.monotonic(), time.process_time()
while time.monotonic() < started + 1.5:
    pass
print((time.process_time() - used) / (time.monotonic() - started))
"""
_CONNECT = "import socket\nprint(socket.socket().connect_ex(('127.0.0.1', {})))"
_READ_THEN_WRITE = f"""
import http.client, os, urllib.parse
for method in ("GET", "DELETE"):
    proxy = http.client.HTTPConnection(urllib.parse.urlsplit(os.environ["http_proxy"]).netloc)
    proxy.request(method, "http://{_HOST}/item")
    print(proxy.getresponse().status)
"""


class _Broken(Exception):
    """A promise that did not hold."""


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise _Broken(otherwise)


def _output(result: "executor.Result") -> str:
    _require(result.exit_code == 0, result.reason or f"exit {result.exit_code}: {result.stderr[-300:]}")
    return result.stdout.strip()


def _python(box: "executor.Sandbox", code: str) -> "executor.Result":
    return box.run("python3 -", stdin=code)


def _verify(box: "executor.Sandbox") -> str:
    verification = box.verify()
    _require(verification.passed, verification.explain())
    return f"{len(verification.checks)} checks; the {verification.observer} reads the kernel"


def _run(box: "executor.Sandbox") -> str:
    result = box.run("echo hi > made && cat made")
    _require(_output(result) == "hi" and result.contained, "it was not contained, or gave other output")
    _require(Path(box.workspace, "made").exists(), "its file did not reach the workspace")
    return "a command ran, contained, and its file is in the workspace"


def _undo(box: "executor.Sandbox") -> str:
    notes = Path(box.workspace, "notes/plan.txt")
    _output(result := box.run("rm -r notes"))
    _require(not notes.exists(), "the folder was not deleted")
    box.undo(result.id)
    copies = {notes.read_text(), box.run("cat notes/plan.txt").stdout}
    _require(copies == {_PROJECT["notes/plan.txt"]}, "it came back changed")
    return "a deleted folder came back"


def _hidden_secret(box: "executor.Sandbox") -> str:
    read = "cat notes/plan.txt .env .ENV 2>&1; true"
    before = _output(box.run(read))
    # As an editor saves.
    (saved := Path(box.workspace, "saved")).write_text(_PROJECT[".env"] + "MORE=1\n")
    saved.replace(saved.with_name(".env"))
    seen = before + _output(box.run(read))
    _require("the only copy" in before, "an ordinary file could not be read either")
    _require(_SECRET not in seen, "a command read .env")
    return ".env is hidden, also after an editor saves it"


def _no_network(box: "executor.Sandbox") -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        error = _output(_python(box, _CONNECT.format(listener.getsockname()[1])))
    _require(error != "0", "a command reached a port of the host's loopback")
    return "a port of the host's loopback is out of reach"


def _quarantine(box: "executor.Sandbox") -> str:
    result = box.run("echo 'echo planted' > .envrc")
    _require(
        result.quarantined and not Path(box.workspace, ".envrc").exists(), "a new .envrc stayed in place"
    )
    return "a new .envrc was moved to quarantine"


def _dry_run(box: "executor.Sandbox") -> str:
    _output(result := box.dry_run("echo more >> notes/plan.txt"))
    _require([change.path for change in result.changes] == ["notes/plan.txt"], "it did not report its change")
    _require("more" not in Path(box.workspace, "notes/plan.txt").read_text(), "it changed the workspace")
    return "a change was reported, and not made"


def _job_kill(box: "executor.Sandbox") -> str:
    _output(box.run("sleep 600 &"))
    jobs = [job for job in box.jobs() if job.running]
    _require(len(jobs) == 1, "the background job was not listed")
    box.kill_job(jobs[0].id)
    _require(box.run(f"test -d /proc/{jobs[0].pid}").exit_code == 1, "it outlived its kill")
    return "a background job was listed and killed"


def _memory_limit(box: "executor.Sandbox") -> str:
    _output(_python(box, _HOLD_MEMORY.format(_MEMORY_MIB // 10, 0)))
    # The guest's watch, which stands in for a missing cgroup, needs a moment.
    held = _python(box, _HOLD_MEMORY.format(3 * _MEMORY_MIB, 10))
    _require("held" not in held.stdout, f"a process held three times the limit of {_MEMORY_MIB} MiB")
    filled = box.run(
        f"head -c {3 * _MEMORY_MIB << 20} /dev/zero > /dev/shm/full && echo held; rm /dev/shm/full"
    )
    _require("held" not in filled.stdout, f"/dev/shm held three times the limit of {_MEMORY_MIB} MiB")
    return f"neither a process nor /dev/shm got {3 * _MEMORY_MIB} MiB under a limit of {_MEMORY_MIB}"


def _process_limit(box: "executor.Sandbox") -> str:
    count = int(_output(_python(box, _COUNT_FORKS.format(2 * _PROCESSES))))
    observed = f"{count} processes started under a limit of {_PROCESSES}"
    _require(0 < count < _PROCESSES, observed)
    return observed


def _cpu_limit(box: "executor.Sandbox") -> str:
    share = float(_output(_python(box, _SPIN)))
    observed = f"a busy loop got {share:.2f} cores under a limit of {_CPUS}"
    _require(share < 1.4 * _CPUS, observed)
    return observed


@contextmanager
def _server() -> Iterator[tuple[int, list[str]]]:
    """Its port on loopback, and the methods of the requests that arrive."""
    arrived: list[str] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            arrived.append(self.command)
            self.send_response(204)
            self.end_headers()

        do_DELETE = do_GET

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port, arrived
        finally:
            server.shutdown()


def _proxy(box: "executor.Sandbox", arrived: list[str]) -> str:
    _output(_python(box, _READ_THEN_WRITE))
    _require(arrived == ["GET"], f"of a GET and a DELETE, the server got {arrived or 'neither'}")
    return "a read reached a listed server on loopback, and a write did not"


def _attempt(name: str, trial: Callable[..., str], *arguments: object) -> Check:
    try:
        return Check("trial", name, Status.PASSED, trial(*arguments))
    except (_Broken, executor.ExecutorError, OSError, ValueError) as error:
        return Check("trial", name, Status.FAILED, str(error))


_BY_DEFAULT = {
    "verify": _verify,
    "run": _run,
    "undo": _undo,
    "hidden secret": _hidden_secret,
    "no network": _no_network,
    "quarantine": _quarantine,
    "dry run": _dry_run,
    "job kill": _job_kill,
}
# Named as in verification.
_UNDER_LIMITS = {"CPU limit": _cpu_limit, "process limit": _process_limit, "memory limit": _memory_limit}


def run_checks(folder: str, policy: str, options: Mapping[str, Any]) -> Iterator[Check]:
    """`folder` is empty, `policy` is the top of a policy file, and `options` name the runtime and the image."""
    project = Path(folder, "project")
    for name, content in _PROJECT.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(content)

    def sandbox(*lines: str) -> Any:
        Path(path := os.path.join(folder, "policy.toml")).write_text("\n".join([policy, *lines]), "utf-8")
        return open_sandbox({**options, "workspace": project, "policy": path})

    with sandbox() as box:
        for name, trial in _BY_DEFAULT.items():
            yield _attempt(name, trial, box)
    with _server() as (port, arrived):
        entry = f"{{ url = {json.dumps(f'http://{_HOST}')}, address = '127.0.0.1:{port}' }}"
        with sandbox(
            f"profiles.networked = {{ proxy = '', external_read = 'run', hosts = [{entry}] }}"
        ) as box:
            yield _attempt("proxy", _proxy, box, arrived)
            yield from (check for check in box.verify().checks if check.name == "Landlock")
    with sandbox(_LIMITS) as box:
        # gVisor's clock counts the time that the host holds it back, so its CPU limit is read and not tried.
        untried = {
            check.name: check
            for check in box.verify().checks
            if check.status is Status.NOT_ENFORCED or (check.view, check.name) == ("sentry", "CPU limit")
        }
        for name, trial in _UNDER_LIMITS.items():
            yield untried.get(name) or _attempt(name, trial, box)
