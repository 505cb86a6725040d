"""Small helpers for tests that drive a real sandbox."""

import os
import re
import stat
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.runtimes.oci import sleepers_on_gvisor

# Set by `pytest --slow`.
SLOWNESS = 1


def ok(box, command, **options):
    """The output of a command that must succeed."""
    if "timeout" in options:
        options["timeout"] = min(options["timeout"] * SLOWNESS, 600)
    result = box.run(command, **options)
    assert (result.outcome, result.exit_code) == ("completed", 0), result
    return result.stdout


def told(result):
    return "\n".join(result.notices)


def git(folder, *arguments):
    """The host's git, on a scratch repository."""
    identity = [
        "-c",
        "user.name=Tester",
        "-c",
        "user.email=tester@example.com",
        "-c",
        "init.defaultBranch=main",
    ]
    command = ["git", "-C", str(folder), *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def repository(root, files):
    write(root, files)
    git(root, "init", "-q")
    git(root, "add", "-A")
    git(root, "commit", "-qm", "Start")


def replace_file(path, content):
    """Save the way that editors do."""
    Path(f"{path}.new").write_text(content)
    os.replace(f"{path}.new", path)


def snapshot(root):
    def describe(path):
        mode = path.lstat().st_mode
        return mode, os.readlink(path) if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(
            mode
        ) else None

    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds * SLOWNESS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def needs_root(why):
    """Marks a test that only the run as root has."""
    return pytest.mark.skipif(os.geteuid() != 0, reason=f"it {why}")


def marker():
    """A duration for `sleep` that no other process on the machine has."""
    return f"600.{int.from_bytes(os.urandom(5)):013d}"


def sleepers(duration):
    """The host's view of the processes that run `sleep DURATION`."""
    found = [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", duration]]
    return found + sleepers_on_gvisor(duration)


def instance_of(box):
    return box._provider.shell.sandbox.instance


def guest_of(box):
    """The guest's process on this machine, where the tests' remote sandboxes run too."""
    if pid := instance_of(box).pid:
        return pid
    if setup := instance_of(box).configuration().gvisor:
        return setup.sentry_pid
    namespace = ok(box, "readlink /proc/self/ns/pid").strip()
    for pid in psutil.pids():
        with suppress(OSError):
            is_first = re.search(r"NSpid:.*\t1\n", Path(f"/proc/{pid}/status").read_text())
            if is_first and os.readlink(f"/proc/{pid}/ns/pid") == namespace:
                return pid
    raise AssertionError("the guest is not on this machine")


def await_jobs(box):
    """Until the host has dealt with the end of the last job."""

    def is_idle():
        with box._provider.watcher.lock:
            return not box._provider.shell.busy

    eventually(is_idle)


def was_refused_as_read_only(result):
    """A mount fails the write. A copy takes it, and the workspace does not."""
    return "Read-only file system" in result.stderr or (
        bool(result.discarded) and "Read-only, so" in told(result)
    )
