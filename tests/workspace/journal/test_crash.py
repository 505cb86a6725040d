"""SIGKILL before each system call or statement that changes something, while recording and while undoing."""

import itertools
import os
import shutil
import signal
import sys
import time
import traceback

import pytest

from executor import History
from executor.workspace.journal import lock
from executor.workspace.tree.writer import TreeWriter
from tests.workspace.journal.harness import Session, kinds, shell, snapshot

WRITES = {
    *(
        "pwrite",
        "write",
        "rename",
        "unlink",
        "rmdir",
        "mkdir",
        "link",
        "symlink",
        "mkfifo",
        "chmod",
        "fchmod",
    ),
    *("commit", "executemany", "executescript"),
}
LIMITS = {"file_bytes": 1000}


def build(root):
    for folder in ("d/e", "sealed", "was-folder"):
        (root / folder).mkdir(parents=True)
    for name in ("d/a", "d/e/b", "sealed/c", "was-file", "edited"):
        (root / name).write_text(name)
    (root / "d/big").write_bytes(bytes(range(256)) * 8)
    (root / "link").symlink_to("d/a")
    os.link(root / "edited", root / "twin")
    os.link(root / "was-file", root.parent / f"{root.name}-outside")


def command(root):
    (root / "d/big").rename(root / "big")
    shutil.rmtree(root / "d")
    (root / "edited").write_text("new")
    (root / "link").unlink()
    (root / "was-file").unlink()
    (root / "was-file").mkdir()
    (root / "was-file/new").write_text("new")
    (root / "was-folder").rmdir()
    (root / "was-folder").write_text("new")
    (root / "sealed/c").unlink()
    (root / "sealed").chmod(0)


def is_killed(work, step):
    """Run `work` in a child that dies just before its write number `step`."""
    child = os.fork()
    if not child:
        writes = itertools.count()

        def profile(frame, event, function):
            is_ours = "/executor/workspace/" in frame.f_code.co_filename
            if event == "c_call" and is_ours and function.__name__ in WRITES and next(writes) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.setprofile(profile)
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def record(root):
    with Session(root, watch=False, **LIMITS) as session, session.action():
        command(root)


def workspaces(scratch):
    for step in itertools.count():
        root = scratch / str(step)
        build(root)
        yield step, root, snapshot(root)


def test_a_kill_at_any_step_of_recording_loses_nothing(ordinary_user, scratch):
    recovered = 0
    for step, root, before in workspaces(scratch):
        killed = is_killed(lambda root=root: record(root), step)
        with Session(root, **LIMITS) as session:
            session.sync()
            if (root / "big").exists():
                assert (root / "sealed").stat().st_mode & 0o777 == 0
                recovered += History(root).entry().interrupted
                session.undo()
        assert snapshot(root) == before, step
        if not killed:
            break
    assert step > 20
    assert recovered > 5


def test_a_kill_at_any_step_of_undoing_loses_nothing(ordinary_user, scratch):
    finished_by_recovery = 0
    for step, root, before in workspaces(scratch):
        record(root)
        after = snapshot(root)
        history = History(root)
        killed = is_killed(history.undo, step)
        (root / "mine").write_text("saved after the crash")
        half_way = snapshot(root)
        if len(history.log()) == 1:
            history.undo()
        else:
            finished_by_recovery += set(half_way) - {"mine"} != set(before)
        (root / "mine").unlink()
        assert snapshot(root) == before, step
        assert os.path.samefile(root / "edited", root / "twin"), step
        history.undo(history.log(1)[0].id)
        assert snapshot(root) == after, step
        if not killed:
            break
    assert step > 40
    assert finished_by_recovery > 15


@pytest.mark.parametrize("watch", [True, False])
def test_a_kill_while_the_command_runs_leaves_it_undoable(root, watch):
    def die_half_way():
        with Session(root, watch=watch).action("rm a b"):
            (root / "a").unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    shell(root, "echo 1 > a; echo 2 > b")
    before = snapshot(root)
    assert is_killed(die_half_way, step=-1)
    (entry,) = History(root).log()
    assert (entry.text, entry.interrupted) == ("rm a b", True)
    History(root).undo()
    assert snapshot(root) == before


def test_a_persons_edits_after_a_crash_survive_the_undo(root, monkeypatch):
    def die_after_a_long_command():
        with Session(root).action():
            time.sleep(0.4)
            shell(root, "rm a; echo agent > b")
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(lock, "_SURELY_GONE_NS", 300_000_000)
    shell(root, "echo 0 | tee a b c")
    assert is_killed(die_after_a_long_command, step=-1)
    shell(root, "sleep 0.35; echo mine > c; mkdir d; echo mine > d/e")
    assert kinds(History(root).undo().changes) == {"a": "created", "b": "modified"}
    assert shell(root, "cat a b c d/e") == "0\n0\nmine\nmine\n"


def test_a_draft_that_another_workspaces_undo_is_writing_stays(scratch, root, start):
    (shared := scratch / "shared").mkdir()
    ours, theirs = start(extra_roots=[shared]), start(shared)
    with TreeWriter(theirs.tree) as writer, writer.new_file(b"restored") as descriptor:
        writer.write(descriptor, [b"content"])
        ours.sync()
    assert (shared / "restored").read_text() == "content"
