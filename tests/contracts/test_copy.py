"""What is particular to a sandbox that works on a copy of the workspace."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import executor
from executor.shell import live_exchange
from tests.support import (
    await_jobs,
    eventually,
    guest_of,
    marker,
    needs_root,
    ok,
    repository,
    sleepers,
    snapshot,
    told,
    write,
)

signals_inside = needs_root("signals a process of the sandbox, whose user is `nobody`")


def test_a_secret_never_leaves_this_machine_and_costs_no_job_its_life(box, project):
    duration = marker()
    ok(box, f"sleep {duration} & (until [ -e .env ]; do sleep 0.01; done; cat .env > seen) &")
    (project / ".env").write_text("TOKEN=s3cret")
    assert "executor hides" in eventually(
        lambda: (project / "seen").exists() and (project / "seen").read_text()
    )
    result = box.run("grep -rs s3cret . /tmp ~ /opt; echo x > .env; mv .env moved")
    assert (result.stdout, (project / ".env").read_text()) == ("", "TOKEN=s3cret")
    assert "executor hides" in ok(box, "cat .env")
    assert isinstance(executor.FileError.of(box.write_file(".env", "x")), PermissionError)
    assert sleepers(duration)


@signals_inside
def test_a_persons_edit_during_a_command_is_kept_beside_the_commands(box, project):
    write(project, {"both": "start", "deleted": "start"})
    duration = marker()

    def edit(*_):
        write(project, {"both": "person", "deleted": "person"})
        eventually(lambda: sleepers(duration))[0].kill()

    result = box.run(
        f"echo agent > both; rm deleted; echo go; {{ sleep {duration}; }} 2>/dev/null", on_output=edit
    )
    [beside] = project.glob("both.sandbox-*")
    assert beside.name in told(result)
    assert "Discarded (it changed in the workspace meanwhile): deleted." in told(result)
    assert ok(box, f"cat both deleted {beside.name}") == "personpersonagent\n"


def test_no_link_leads_out_of_the_workspace(box, project, outside):
    write(project, {"sub/a": "1"})
    write(outside, {"target/kept": "1"})
    (project / "own").symlink_to(outside / "target")
    before = snapshot(outside / "target")
    result = box.run(
        f"ln -s {outside}/target abs; ln -s ../../target sub/up; ln -s sub/a fine; ln -s . dot; ln -s dot/.. sly"
    )
    assert "exist only in the sandbox: abs, sly, sub/up." in told(result)
    assert {change.path for change in result.changes} == {"fine", "dot"}
    assert ok(box, "readlink abs own") == f"{outside}/target\n" * 2
    ok(box, "rm own; mkdir own; echo x > own/kept; echo x > own/new")
    assert snapshot(outside / "target") == before
    assert sorted(os.listdir(project / "own")) == ["kept", "new"]


@signals_inside
def test_a_jobs_last_writes_come_back_at_a_restart_and_at_close(box, project):
    for name, end in (("first", box.restart), ("second", box.close)):
        duration = marker()
        ok(
            box,
            f"echo {name} >> /tmp/note; (sleep {duration}; cat /tmp/note > {name}; exec sleep {duration}1) 2>&- &",
        )
        # With the lock held, nothing is fetched in between.
        with box._provider.watcher.lock:
            eventually(lambda: sleepers(duration))[0].kill()  # noqa: B023
            eventually(lambda: sleepers(f"{duration}1"))  # noqa: B023
            end()
    assert [(project / name).read_text() for name in ("first", "second")] == ["first\n", "first\nsecond\n"]


def test_a_jobs_changes_arrive_while_it_runs_and_can_be_undone(box, project):
    (project / "a").write_text("precious")
    ok(box, "(until [ -e go ]; do sleep 0.01; done; rm a; until [ -e end ]; do sleep 0.01; done) &")
    (project / "go").touch()
    eventually(lambda: not (project / "a").exists())
    (project / "end").touch()
    await_jobs(box)
    box.undo(next(entry.id for entry in executor.History(project).log() if entry.kind == "background"))
    assert ok(box, "cat a") == "precious"


def test_large_sparse_and_closed_files_arrive_whole(box, project):
    content = os.urandom(9_000_001)
    (project / "in").write_bytes(content)
    assert ok(box, "sha256sum < in").split()[0] == hashlib.sha256(content).hexdigest()
    ok(
        box,
        "mkdir -p shut/deep; cp in shut/deep/out; truncate -s 900M holes; echo end >> holes; chmod -R 0 shut; true",
    )
    assert (project / "shut").stat().st_mode & 0o777 == 0
    for path in ("shut", "shut/deep", "shut/deep/out"):
        (project / path).chmod(0o700)
    assert (project / "shut/deep/out").read_bytes() == content
    assert ((project / "holes").stat().st_size, (project / "holes").stat().st_blocks < 9000) == (
        (900 << 20) + 4,
        True,
    )


def test_moving_a_folder_moves_its_files_without_sending_them(box, project):
    write(project, {f"old/{n}": str(n) for n in range(50)})
    ok(box, "true")
    inodes = {path.name: path.stat().st_ino for path in (project / "old").iterdir()}
    assert sum(change.kind == "renamed" for change in box.run("mv old new").changes) == 50
    assert {path.name: path.stat().st_ino for path in (project / "new").iterdir()} == inodes


def test_git_finds_the_copy_clean_without_reading_it(open_box, project):
    write(project, {"a": "1"})
    os.utime(project / "a", (1e9, 1e9))
    repository(project, {})
    assert ok(open_box(), "git diff-files --name-only") == ""


@needs_root("gives the workspace to another user")
def test_what_the_workspaces_owner_cannot_read_is_not_copied(open_box, project):
    write(project, {"roots": "s3cret", "locked/inside": "s3cret", "open": "public"})
    (project / "roots").chmod(0o600)
    (project / "locked").chmod(0o700)
    os.chown(project, 43210, 43210)
    box = open_box()
    assert ok(box, "grep -r . .; echo x > roots; echo x > locked/new") == "./open:public\n"
    assert ((project / "roots").read_text(), os.listdir(project / "locked")) == ("s3cret", ["inside"])


def test_the_copy_has_a_limit_each_way(open_box, project):
    settings = '[limits]\ncopy_bytes = "64 MiB"'
    box = open_box(settings=settings)
    # Links take no room in the sandbox, and come back as separate files.
    result = box.run("head -c 8M /dev/urandom > a; for n in $(seq 12); do ln a a$n; done")
    assert (result.outcome, "limits.copy_bytes" in result.reason) == ("lost", True)
    (project / "more").write_bytes(bytes(32 << 20))
    with pytest.raises(executor.WorkspaceError, match=r"limits\.copy_bytes"):
        open_box(settings=settings)


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(live_exchange, "FIRST_AFTER_SECONDS", 0)


@pytest.mark.parametrize("language", ["shell", "python"])
def test_a_long_command_and_the_person_see_each_others_writes(soon, open_box, project, language):
    write(project, {"a": "before"})
    box = open_box()

    def answer():
        eventually(lambda: (project / "asked").exists())
        write(project, {".env": "TOKEN=s3cret", "answer": "person"})

    script = "echo 1 > a; touch asked; until [ -e answer ]; do echo tick; sleep 0.01; done; echo 2 > a; cat .env answer"
    with ThreadPoolExecutor() as pool:
        pool.submit(answer)
        result = (
            box.run(script)
            if language == "shell"
            else box.run_python(f"import os; os.system({script!r}); None")
        )
    assert result.stdout.endswith("person")
    assert "s3cret" not in result.stdout
    assert ({change.path for change in result.changes}, (project / "a").read_text()) == (
        {"a", "asked"},
        "2\n",
    )
    box.undo(result.id)
    assert ok(box, "ls; cat a") == "a\nanswer\nbefore"


def test_no_output_and_no_write_is_lost_to_an_exchange(soon, monkeypatch, box, project):
    monkeypatch.setattr(live_exchange, "_SHORTEST_PAUSE_SECONDS", 0)
    for turn in range(8):
        script = f"for n in $(seq 12); do echo $n | tee -a log{turn}; sleep 0.0{turn + 1}; done"
        assert (
            ok(box, script) == (project / f"log{turn}").read_text() == "".join(f"{n}\n" for n in range(1, 13))
        )


@signals_inside
def test_a_lost_sandbox_leaves_what_its_long_command_had_written(soon, box, project):
    guest = psutil.Process(guest_of(box))
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: (eventually((project / "made").exists), guest.kill()))
        result = box.run("touch made; sleep 60")
    assert (result.outcome, [change.path for change in result.changes]) == ("lost", ["made"])


def test_a_key_that_a_long_command_makes_is_no_secret_from_it(soon, box, project):
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: (eventually((project / ".env").exists), (project / "seen").touch()))
        script = "echo TOKEN=its-own-4f9a8b7c > .env; until [ -e seen ]; do sleep 0.01; done; cat .env"
        assert ok(box, script) == ok(box, "cat .env") == "TOKEN=its-own-4f9a8b7c\n"


@pytest.mark.parametrize("runtime", ["copy"], indirect=True)
def test_what_a_job_writes_during_a_command_belongs_to_the_action_that_started_it(box, project):
    """gVisor reports no calls, so it is left out."""
    wait = "until [ -e /tmp/go ]; do sleep 0.01; done"
    first = box.run(f"({wait}; mkdir built; echo 1 > built/a; touch /tmp/1) &")
    second = box.run(f"({wait}; echo held; touch /tmp/2; sleep 60) > log &")
    command = box.run("touch own /tmp/go; until [ -e /tmp/1 -a -e /tmp/2 ]; do sleep 0.01; done")
    assert [change.path for change in command.changes] == ["own"]
    box.undo(first.id)
    assert (sorted(os.listdir(project)), (project / "log").read_text()) == (["log", "own"], "held\n")
    box.restart()
    box.undo(second.id)
    assert os.listdir(project) == ["own"]
