"""What is special to gVisor. `pytest --runtimes gvisor` runs this, and the contract suite there."""

import os
import signal
from dataclasses import replace

import pytest

import executor
from executor.runtimes import gvisor, link
from executor.runtimes.engine_traits import EngineTraits
from tests.contracts.test_verification import DOCKER, DRIFTS, assert_named, caught, enter, weaken_docker  # noqa: F401
from tests.support import await_jobs, eventually, guest_of, ok, told

# ruff: noqa: F811


def on(name):
    return f'[sandbox]\noci_runtime = "{name}"\n'


@pytest.fixture
def box(project, policy_file):
    (project / "data").write_text("before")
    (project / ".env").write_text("TOKEN=s3cret")
    settings = on("runsc") + '[limits]\nmemory_bytes = "200 MiB"'
    with executor.Sandbox(project, policy_file(settings), "docker") as box:
        yield box


def test_the_record_says_who_observed_what_and_work_is_undone(box, project):
    result = box.run("rm data; grep -c s3cret .env; cat /proc/version")
    assert result.contained and result.stdout.startswith("0\n") and os.uname().release not in result.stdout
    verification = result.verification
    checked = {f"{check.view}/{check.name}" for check in verification.checks if check.status == "passed"}
    assert verification.observer == "guest"
    assert checked >= {"sentry/mounts", "sentry/memory limit", "gofer/seccomp", "kernel/gVisor"}
    box.undo(result.id)
    assert (project / "data").read_text() == "before"

    hog = box.run("python3 -c \"import time; hog = [b'x' * (1 << 20) for _ in range(300)]; time.sleep(60)\"")
    assert (hog.exit_code, "Out of memory" in told(hog)) == (137, True)

    enter(guest_of(box), *DRIFTS["interfaces"])
    assert "interfaces (sentry)" in box.run("true").reason
    ok(box, "true")
    os.kill(guest_of(box), signal.SIGKILL)
    eventually(lambda: box.run("true").outcome == "completed")


def test_a_command_cannot_read_signal_or_speak_for_the_guest(box):
    attempts = """
import ctypes, os
libc, buffer, Vector = ctypes.CDLL(None), ctypes.create_string_buffer(8), ctypes.c_size_t * 2
def read(pid):
    start = next(int(line.split("-")[0], 16) for line in open(f"/proc/{pid}/maps") if " r" in line)
    return libc.process_vm_readv(pid, Vector(ctypes.addressof(buffer), 8), 1, Vector(start, 8), 1, 0)
print(read(os.getpid()), read(1), libc.ptrace(0x4206, 1, 0, 0), os.getresuid())
"""
    assert ok(box, "python3 -", stdin=attempts) == "8 -1 -1 (65534, 65534, 65534)\n"
    for attempt in ("kill -STOP 1", "true </proc/1/mem", "true >/proc/1/fd/4", "chmod 666 /proc/1/fd/4"):
        assert box.run(attempt).exit_code == 1, attempt


def test_a_job_cannot_take_over_another_command(box, project):
    assert box.run("echo other >/proc/self/fd/0", stdin="input").exit_code == 1
    assert box.run("sleep 60 & sh -c 'true </proc/$0/mem' $!").exit_code == 2

    rewrite = r"printf '\0\0touch taken\0%9999s' >$text"
    rewrite = f"for text in /proc/[0-9]*/fd/61; do [ -f $text ] && {rewrite}; done"
    ok(box, f"(until [ -e go ]; do sleep 0.01; done; {rewrite}; touch done; sleep 60) &")
    (project / "go").touch()
    eventually((project / "done").exists)
    result = box.run("true")
    assert (result.outcome, "tampered" in result.reason, (project / "taken").exists()) == (
        "lost",
        True,
        False,
    )


def test_a_write_through_a_mapping_is_recorded(box, project):
    mapped = "import mmap, os, time\nfd = os.open('data', os.O_RDWR); view = mmap.mmap(fd, 0); os.close(fd)\n"
    # The time is put back, as if the write had left it alone.
    hidden = (
        "was = os.stat(fd := 'data'); view[:1] = b'A'; os.utime(fd, ns=(was.st_atime_ns, was.st_mtime_ns))"
    )
    results = [
        box.run("python3 -", stdin=mapped + write) for write in (hidden, "view[1:2] = b'B'; os._exit(0)")
    ]
    box.run_python(mapped + "view[2:3] = b'C'")
    results.append(box.run_python("view[3:4] = b'D'"))
    assert [[change.path for change in result.changes] for result in results] == [["data"]] * 3
    assert (project / "data").read_text() == "ABCDre"
    box.undo(results[-1].id)
    assert (project / "data").read_text() == "ABCore"

    box.restart()
    job = mapped + "view[:1] = b'E'\nwhile not os.path.exists('go'): time.sleep(0.01)\nview[5:] = b'F'"
    (project / "job.py").write_text(job)
    ok(box, "python3 job.py &")
    eventually(lambda: (project / "data").read_text() == "EBCore")
    ok(box, "touch go")
    await_jobs(box)
    assert (project / "data").read_text() == "EBCorF"


def test_a_runtime_that_has_only_the_name_is_refused(caught):
    assert_named(caught("docker", on("runsc-impostor")), "sentry/gVisor kernel/gVisor")


def test_gvisor_that_is_not_known_as_such_is_refused(caught, monkeypatch):
    read = EngineTraits.read
    monkeypatch.setattr(EngineTraits, "read", lambda *given: replace(read(*given), is_gvisor=False))
    assert_named(caught("docker", on("runsc")), "kernel/own account")


def test_a_flag_that_loosens_the_sentry_is_refused(caught):
    assert_named(caught("docker", on("runsc-profiled")), "sentry/flags")


def test_a_guest_with_the_commands_user_is_refused(caught, monkeypatch):
    def one_user(command, uid, gid):
        return link.with_first_step(command, f"os.fchown(1, {uid}, -1); take_own_user({uid}, {uid}, {gid})")

    def may_chown(options, folder):
        options["HostConfig"]["CapAdd"] = ["CHOWN"]

    weaken_docker(monkeypatch, may_chown, None)
    monkeypatch.setattr(gvisor, "guest_command", one_user)
    expected = "configuration/capabilities kernel/user probe/guest signal probe/guest streams"
    assert_named(caught("docker", on("runsc")), expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("writable root", "configuration/read-only root kernel/read-only root"),
        ("extra mount", "configuration/mounts gofer/mounts kernel/mounts"),
    ],
)
def test_a_weakened_container_is_caught(caught, outside, monkeypatch, name, expected):
    weaken_docker(monkeypatch, DOCKER[name][0], outside)
    assert_named(caught("docker", on("runsc")), expected)
