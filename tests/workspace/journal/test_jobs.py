"""Changes between actions, by claims that the test makes. tests/contracts/test_whose_change.py has real jobs."""

import mmap
import os
from pathlib import Path

import pytest

from executor import History
from executor.workspace.journal import LiveJobs
from tests.workspace.journal.harness import kinds, shell

THIS_PROCESS = LiveJobs(True, (os.getpid(),))


def entries(root, kind):
    return [entry for entry in History(root).log() if entry.kind == kind]


def with_a_job(session):
    """Gives the action that started it, and a function that runs a command as that job."""
    claims = session.journal.open_claims()
    with session.action() as starter:
        session.jobs = LiveJobs(True, numbers=frozenset({1}))

    def as_job(command, *paths):
        paths = [os.fsencode(path) for path in paths]
        claims.claim(starter, paths)
        shell(session.root, command)
        claims.settle(starter, paths, session.tree)

    return starter, as_job


def test_a_jobs_changes_are_one_entry_for_as_long_as_nothing_comes_between(root, start):
    shell(root, "echo precious > a")
    session = start()
    starter, as_job = with_a_job(session)
    for command, path in (
        ("rm a", "a"),
        ("echo 1 > b", "b"),
        ("echo 2 > b", "b"),
        ("touch c", "c"),
        ("rm c", "c"),
    ):
        as_job(command, path)
        shell(root, "echo mine >> notes")
        session.sync()
    (entry,) = entries(root, "background")
    assert (entry.started_by, kinds(entry.changes)) == (starter, {"a": "deleted", "b": "created"})
    assert len(entries(root, "outside")) == 5
    session.undo(jobs=session.jobs)
    assert shell(root, "ls; cat a; wc -l < notes") == "a\nnotes\nprecious\n5\n"


def test_another_session_gives_a_jobs_changes_to_its_action_too(root, start):
    shell(root, "echo 1 > a; echo 1 > b; echo 1 > c")
    first, other = start(), start()
    starter, as_job = with_a_job(first)
    for name in "ab":
        as_job(f"rm {name}", name)
        other.sync()
    as_job("rm c", "c")
    first.close()
    shell(root, "echo mine > d")
    assert kinds(other.undo(starter).changes) == dict.fromkeys("abc", "created")
    assert not entries(root, "outside")


def test_a_dead_owners_claims_still_count_and_later_changes_are_not_its_jobs(root, start):
    shell(root, "touch a b")
    session = start()
    starter, as_job = with_a_job(session)
    as_job("rm a", "a")
    # As a kill would: the locks go, and nothing is recorded.
    session.journal._claims.close(is_recorded=False)
    session.journal._lock.close()
    session.journal._closed = True
    shell(root, "rm b")
    assert kinds(History(root).undo(starter).changes) == {"a": "created"}
    assert not list(Path(session.journal.folder).glob("journal.claims-*"))


@pytest.mark.parametrize("damage", [b"", b"\xa7" * 4096], ids=["emptied", "overwritten"])
def test_with_damaged_claims_a_change_is_kept_as_nobodys(root, start, damage):
    shell(root, "echo precious > a")
    session = start()
    _, as_job = with_a_job(session)
    as_job("rm a", "a")
    (claims,) = Path(session.journal.folder).glob("journal.claims-*")
    claims.write_bytes(damage)
    session.sync()
    session.undo(entries(root, "outside")[0].id, jobs=session.jobs)
    assert (root / "a").read_text() == "precious\n"


def test_changes_after_a_power_cut_are_kept_recoverable(root, start):
    shell(root, "echo precious > a")
    session = start()
    session.sync()
    session.close()
    Path(session.journal.folder, "journal.open-otherboot-1234").touch()
    shell(root, "rm a")
    start().sync()
    History(root).undo(entries(root, "outside")[0].id)
    assert (root / "a").read_text() == "precious\n"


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
