"""A sandbox never outlives its owner, and its death is never taken for an exit code."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import executor
from executor.runtimes import engine
from tests.runtimes.oci import policy_text
from tests.support import eventually, guest_of, marker, ok, sleepers, told


def containers(state_home):
    names = [path.name for path in state_home.glob("sandboxes/*/executor-*")]
    with closing(engine.connect()) as api:
        return [found for name in names for found in api.containers(all=True, filters={"name": name})]


def test_killing_the_owner_leaves_nothing_behind_and_its_changes_undoable(
    project, runtime, remote, state_home, open_box, policy_file
):
    (project / "a").write_text("precious")
    duration = marker()
    program = f"""
import executor, os, time
from tests.support import guest_of
box = executor.Sandbox({str(project)!r}, {str(policy_file(policy_text()))!r}, {runtime!r})
box.run("setsid sleep {duration} &")
guest = guest_of(box)
child = os.fork() or time.sleep(60)
print(child, guest, flush=True)
box.run("rm a; sleep {duration}")
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
    ) as owner:
        forked, guest = map(int, owner.stdout.readline().split())
        try:
            eventually(lambda: len(sleepers(duration)) == 2)
            assert len(containers(state_home)) == (runtime == "docker")
            owner.kill()
            eventually(lambda: not (sleepers(duration) or psutil.pid_exists(guest) or containers(state_home)))
        finally:
            owner.kill()
            os.kill(forked, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(forked) or psutil.Process(forked).status() == "zombie")
    box = open_box()
    assert len(list(state_home.glob("sandboxes/*/*"))) == 1
    # A remote sandbox's unfinished command never reached the workspace.
    assert (project / "a").exists() == remote
    if not remote:
        box.undo()
    assert (project / "a").read_text() == "precious"


def test_a_dead_sandbox_gives_lost_and_the_next_command_a_new_one(box, project, remote):
    ok(box, "kept=1")
    guest = guest_of(box)
    result = box.run(
        "touch made; echo partial; sleep 30", on_output=lambda *_: os.kill(guest, signal.SIGKILL)
    )
    assert (result.outcome, result.exit_code, result.stdout) == ("lost", None, "partial\n")
    assert [change.path for change in result.changes] == ["made"] * (not remote)
    assert ("what it had not sent back" in told(result)) == remote
    assert ok(box, "echo $kept") == "1\n"
    guest = guest_of(box)
    os.kill(guest, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(guest))
    result = box.run("touch never")
    assert (result.outcome, result.exit_code, result.contained) == ("lost", None, False)
    assert ok(box, "ls") == "made\n" * (not remote)


@pytest.mark.local
def test_a_restart_keeps_the_shell_and_names_the_jobs_that_ended(box, project):
    ok(box, "mkdir d; cd d; f() { echo $v; }; v=kept; sleep 555 &")
    box.run_python("x = 1")
    (project / ".env").touch()
    result = box.run("f; pwd; sleep 1 &")
    assert result.stdout == f"kept\n{project}/d\n"
    assert "[1] sleep 555" in told(result)
    assert "Python session" in told(result)
    assert [job.id for job in box.jobs()] == [2]


def test_closing_leaves_no_process_descriptor_thread_or_file(project, runtime, state_home):
    executor.Sandbox(project, runtime=runtime).close()
    me, duration = psutil.Process(), marker()
    before = (me.num_fds(), me.num_threads(), me.children())
    with executor.Sandbox(project, runtime=runtime) as box:
        ok(box, f"mkdir -p ~/locked/in; chmod 0 ~/locked; setsid sleep {duration} &")
        box.dry_run("true")
        name = next(state_home.glob("sandboxes/*/*")).name
    assert not sleepers(duration)
    assert not list(state_home.glob("sandboxes/*/*"))
    with closing(engine.connect()) as api:
        assert not api.containers(all=True, filters={"name": name})
    eventually(lambda: (me.num_fds(), me.num_threads(), me.children()) <= before)


def test_async_sandbox(project, runtime):
    (project / "a").touch()
    duration = marker()

    async def approve(request):
        await asyncio.sleep(0)
        return "rm a" in request.text

    async def scenario():
        async with executor.AsyncSandbox(project, "strict", runtime, approver=approve) as box:
            results = await asyncio.gather(*(box.run(f"echo {n}") for n in range(5)))
            assert [result.stdout for result in results] == [f"{n}\n" for n in range(5)]
            assert (await box.plan("rm a")).decision == "ask"
            assert (await box.run("rm -f ./a")).outcome == "denied"
            removed = await box.run("rm a")
            assert not (project / "a").exists()
            await box.undo(removed.id)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.run(f"sleep {duration}"), 0.3)
            assert not sleepers(duration)
            assert (await box.run("ls")).stdout == "a\n"
        with pytest.raises(executor.ExecutorError, match="not open"):
            await box.run("ls")

    asyncio.run(scenario())
