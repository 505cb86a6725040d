"""Background jobs. The test's own process stands in for one."""

import mmap
import os
from pathlib import Path

import pytest

from executor import History, UndoConflict
from executor.workspace.journal import LiveJobs
from tests.workspace.journal.harness import kinds, shell, snapshot

THIS_PROCESS = LiveJobs(True, (os.getpid(),))


def background(root):
    return [entry for entry in History(root).log() if entry.kind == "background"]


def test_a_jobs_changes_between_commands_are_an_entry_of_their_own(root, start):
    shell(root, "echo precious > a")
    session = start()
    with session.action():
        session.jobs = LiveJobs(True)
    shell(root, "rm a")
    session.jobs = LiveJobs()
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
    with_jobs.jobs = LiveJobs(True)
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
    session.jobs = LiveJobs(True)
    session.run("rm a; echo during >> log")
    shell(root, "echo after >> log")
    assert "log was left as it is" in History(root).undo().notes[0]
    assert shell(root, "cat a log") == "1\nstart\nduring\nafter\n"


def test_an_edit_made_while_jobs_run_is_still_later_work(root, start):
    shell(root, "echo 1 > a")
    session = start()
    session.jobs = LiveJobs(True)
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


def start_job(session, number=1, command="true"):
    with session.action() as action_id:
        shell(session.root, command)
        session.jobs = LiveJobs(True, numbers=session.jobs.numbers | {number})
    return action_id


def test_one_undo_brings_back_what_the_actions_job_deleted_later(root, start):
    shell(root, "mkdir d; echo 1 > d/a; echo 1 > b; echo 1 > c")
    before = snapshot(root)
    session = start()
    start_job(session, command="echo 2 > b; touch temporary")
    shell(root, "rm -r d b temporary")
    session.sync()
    shell(root, "rm c")
    undo = History(root).undo()
    assert snapshot(root) == before and not undo.notes
    assert all(entry.undone for entry in background(root))
    History(root).undo(undo.id)
    assert shell(root, "ls") == "" and not any(entry.undone for entry in background(root))


def test_a_plain_undo_finds_an_action_that_only_its_job_gave_an_effect(root, start):
    shell(root, "echo 1 > a")
    session = start()
    session.run("touch earlier")
    start_job(session)
    shell(root, "rm a")
    session.jobs = LiveJobs()
    start_job(session, 2)
    assert kinds(session.undo(jobs=session.jobs).changes) == {"a": "created"}
    assert kinds(session.undo(jobs=session.jobs).changes) == {"earlier": "deleted"}


def test_undoing_a_jobs_action_overwrites_and_removes_nothing_that_may_be_a_persons(root, start):
    shell(root, "mkdir old; for f in gone edited replaced late old/moved; do echo $f > $f; done")
    session = start()
    starter = start_job(session)
    shell(root, "rm gone replaced late; echo mine > edited; echo mine > new; mv old renamed")
    session.sync()
    shell(root, "echo mine > replaced")
    session.jobs = LiveJobs()
    session.sync()
    shell(root, "echo mine > late")
    undo = session.undo(starter)
    assert kinds(undo.changes) == {"gone": "created"}
    assert shell(root, "cat edited new replaced late") == "mine\n" * 4
    assert all(entry.id in undo.notes[-1] for entry in background(root))


def test_a_deletion_is_put_down_only_to_the_jobs_that_were_running(root, start):
    shell(root, "touch a b c")
    session = start()
    first = start_job(session)
    bystander = session.run("touch made")
    shell(root, "rm a")
    second = start_job(session, 2)
    session.jobs = LiveJobs(True, numbers=frozenset({2}))
    session.run("true")
    shell(root, "rm b")
    session.jobs = LiveJobs()
    session.sync()
    shell(root, "rm c")
    undone = [kinds(session.undo(action).changes) for action in (bystander, first, second)]
    assert undone == [{"made": "deleted"}, {"a": "created"}, {"b": "created"}]


def test_going_back_takes_a_jobs_deletion_in_its_turn(root, start):
    shell(root, "echo first > a")
    session = start()
    starter = start_job(session)
    shell(root, "rm a")
    session.run("echo second > a")
    session.undo(starter, back_to=True, jobs=session.jobs)
    assert (root / "a").read_text() == "first\n"


def test_a_checkout_made_while_a_job_ran_is_left_whole(root, start):
    shell(root, "git init -qb main; git commit -qm 1 --allow-empty; git switch -qc other; touch a; git add a")
    shell(root, "git commit -qm 2")
    session = start()
    starter = start_job(session)
    shell(root, "git switch -q main")
    assert session.undo(starter, jobs=session.jobs).changes == ()


def test_deletions_after_the_owner_of_a_job_died_stay(root, start):
    shell(root, "touch a")
    session = start()
    starter = start_job(session)
    # As a kill would: the claim goes, and nothing is recorded.
    session.journal._lock.has_own_jobs = False
    session.close()
    shell(root, "rm a")
    assert History(root).undo(starter).changes == ()
