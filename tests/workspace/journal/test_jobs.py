"""Background jobs. The test's own process stands in for one."""

import mmap
import os
from pathlib import Path

import pytest

from executor import History, UndoConflict
from executor.workspace.journal import Jobs
from tests.workspace.journal.harness import kinds, shell

THIS_PROCESS = Jobs(True, (os.getpid(),))


def background(root):
    return [entry for entry in History(root).log() if entry.kind == "background"]


def test_a_jobs_changes_between_commands_are_an_entry_of_their_own(root, start):
    shell(root, "echo precious > a")
    session = start()
    with session.action():
        session.jobs = Jobs(True)
    shell(root, "rm a")
    session.jobs = Jobs()
    session.run("echo 1 > b")
    assert kinds(session.changes) == {"b": "created"}
    shell(root, "echo mine > c")
    session.undo()
    (entry,) = background(root)
    session.undo(entry.id)
    assert shell(root, "ls; cat a") == "a\nc\nprecious\n"


def test_another_sessions_jobs_are_not_taken_for_a_person(root, start):
    shell(root, "echo 1 > a; echo 1 > b; echo 1 > c")
    with_jobs, other = start(), start()
    with_jobs.jobs = Jobs(True)
    with_jobs.sync()
    for name in "ab":
        shell(root, f"rm {name}")
        other.sync()
    shell(root, "rm c")
    with_jobs.close()
    shell(root, "echo mine > d")
    other.sync()
    assert [kinds(entry.changes) for entry in background(root)] == [{name: "deleted"} for name in "cba"]


def test_changes_after_a_power_cut_are_kept_recoverable(root, start):
    shell(root, "echo precious > a")
    session = start()
    session.sync()
    session.close()
    Path(session.journal.folder, "journal.open-otherboot-1234").touch()
    shell(root, "rm a")
    start().sync()
    History(root).undo(background(root)[0].id)
    assert (root / "a").read_text() == "precious\n"


def test_a_log_that_a_job_holds_open_is_not_blamed_on_the_command(root, start):
    session = start()
    session.jobs = THIS_PROCESS
    with open(root / "log", "ab", buffering=0) as log:
        with session.action():
            log.write(b"during\n")
            shell(root, "echo 1 > a")
        assert kinds(session.changes) == {"a": "created"}
        log.write(b"after\n")
        session.undo(jobs=session.jobs)
        assert shell(root, "ls; cat log") == "log\nduring\nafter\n"
        session.run("echo overwritten by the command > log")
        assert kinds(session.changes) == {"log": "modified"}


def test_a_log_that_a_job_keeps_reopening_does_not_block_the_undo(root, start):
    shell(root, "echo 1 > a; echo start > log")
    session = start()
    session.jobs = Jobs(True)
    session.run("rm a; echo during >> log")
    shell(root, "echo after >> log")
    assert "log was left as it is" in History(root).undo().notes[0]
    assert shell(root, "cat a log") == "1\nstart\nduring\nafter\n"


def test_an_edit_made_while_jobs_run_is_still_later_work(root, start):
    shell(root, "echo 1 > a")
    session = start()
    session.jobs = Jobs(True)
    session.run("echo 2 > a; echo 2 > b")
    shell(root, "echo mine >> a")
    with pytest.raises(UndoConflict):
        History(root).undo()


def test_writes_through_a_mapping_are_seen_while_it_is_still_mapped(root, start):
    (root / "db").write_bytes(b"0000")
    session = start()
    session.jobs = THIS_PROCESS
    with open(root / "db", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[0:1] = b"1"
        session.run("sleep 0.03")
        session.sync()
        with session.action():
            # The page is dirty already, so this raises no event and moves no timestamp.
            mapping[1:2] = b"2"
        assert kinds(session.changes) == {"db": "modified"}
    session.undo()
    assert (root / "db").read_bytes() == b"1000"


def test_a_write_through_a_mapping_that_is_closed_again_is_seen(root, start):
    (root / "db").write_bytes(b"0000")
    session = start()
    with session.action(), open(root / "db", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[0:1] = b"1"
    assert kinds(session.changes) == {"db": "modified"}
