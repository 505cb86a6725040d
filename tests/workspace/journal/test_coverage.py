"""What the journal cannot hold, hard links, permissions, the quota and the store itself."""

import os
import resource
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from executor import History, JournalError, UndoConflict
from executor.model.changes import Coverage, Gap, Uncovered
from executor.workspace.journal import capture
from tests.machine import Machine
from tests.workspace.journal.harness import kinds, shell, snapshot

MIB = 2**20


def store_bytes(session):
    return sum(path.stat().st_size for path in Path(session.journal.folder).iterdir())


@contextmanager
def disk_that_fills_at(size):
    """Writes past `size` in any one file fail, as they would on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_file_past_the_limit_is_reported_and_its_loss_is_not_hidden(root, start):
    shell(root, "truncate -s 1T huge; echo 1 > small")
    session = start()
    assert session.sync() == Coverage((Uncovered("huge", Gap.TOO_LARGE),))
    session.run("rm huge small")
    assert {change.path: change.undoable for change in session.changes} == {"huge": False, "small": True}
    assert session.sync() == Coverage()
    with pytest.raises(UndoConflict, match=r"huge cannot be brought back.*limits\.journal_file_bytes"):
        session.undo()
    session.undo(skip_conflicts=True)
    assert os.listdir(root) == ["small"]


@pytest.mark.parametrize(
    "command", ["mv d e", "mv d/big small", "chmod 600 d/big", "mv d/big b; rmdir d; mv b d"]
)
def test_a_file_past_the_limit_is_moved_back(root, start, command):
    shell(root, "mkdir d; head -c 2000 /dev/urandom > d/big; echo 1 > small")
    before = snapshot(root)
    session = start(file_bytes=1000)
    session.run(command)
    after = snapshot(root)
    undo = session.undo()
    assert snapshot(root) == before
    session.undo(undo.id)
    assert snapshot(root) == after


def test_undo_never_destroys_a_file_that_it_has_no_copy_of(root, start):
    shell(root, "echo 1 > small")
    session = start(file_bytes=1000)
    session.run("mkdir d; head -c 2000 /dev/urandom | tee d/new > small; : > d/other")
    after = snapshot(root)
    undo = session.undo()
    assert shell(root, "cat small; ls d") == "1\nnew\n"
    assert (root / f"small.kept-{undo.id}").read_bytes() == after["small"][1]
    assert [note.split()[0] for note in undo.notes] == ["d/new", "small"]
    session.undo(undo.id)
    assert snapshot(root) == after


@pytest.mark.parametrize(
    ("at_open", "later"),
    [
        ("ln outside project/a", ":"),
        (":", "ln outside project/a"),
        ("mv outside project/a", "ln project/a outside"),
        (
            "mkdir project/d; mv outside project/d/x; ln project/d/x project/a",
            "mv project/d .; ln -s d/x outside",
        ),
    ],
)
def test_a_hard_link_never_carries_a_write_outside(scratch, root, start, at_open, later):
    shell(scratch, "echo shared > outside; chmod 640 outside; touch -d 2020-01-01 outside; " + at_open)
    session = start()
    session.sync()
    shell(scratch, later)
    assert session.sync() == Coverage()
    assert shell(root, "stat -c '%a %h' a; date -r a +%Y") == "640 1\n2020\n"
    session.run("echo more >> a")
    assert kinds(session.changes) == {"a": "modified"}
    assert (scratch / "outside").read_text() == "shared\n"


def test_links_inside_the_workspace_stay_links(scratch, root, start):
    shell(root, "echo 1 > a; ln a b; ln a ../outside")
    session = start()
    for command in ("echo 2 >> a", "rm b", "rm a b", "chmod 600 b", "sed -i s/1/2/ a"):
        session.undo(session.run(command))
        assert os.path.samefile(root / "a", root / "b")
        assert not os.path.samefile(root / "a", scratch / "outside")
        assert shell(root, "ls -A; cat b") == "a\nb\n1\n"


def test_a_link_that_cannot_be_broken_is_reported(ordinary_user, root, start):
    shell(root, "echo 1 > a; ln a ../outside")
    session = start()
    session.sync()
    shell(root, "head -c 3M /dev/zero > b; ln b ../other")
    session.run(":")
    shell(root, "ln b ../third")
    with disk_that_fills_at(2 * MIB):
        assert session.sync().uncovered == (Uncovered("b", Gap.LINKED_OUTSIDE),)
    assert sorted(os.listdir(root)) == ["a", "b"]


@pytest.mark.parametrize(
    "command",
    [
        "chmod 000 d/a",
        "echo 2 > d/a; chmod 000 d/a",
        "chmod 000 d",
        "chmod 400 d",
        "chmod 100 d",
        "rm d/e/b; echo 2 > d/a; : > d/new; chmod 000 d/a d/e d",
        "mkdir -p x/y; echo 1 > x/y/z; chmod 000 x/y/z x/y x",
        "mv d x; chmod 000 x",
        "rm d/a; chmod 000 .",
        "chmod u+w d/e; rm d/e/b; chmod 555 d/e",
    ],
)
def test_taking_permissions_away_is_undoable(ordinary_user, root, start, command):
    shell(root, "mkdir -p d/e; echo 1 > d/a; echo 1 > d/e/b")
    before = snapshot(root)
    session = start()
    session.run(command)
    after, mode = snapshot(root), root.stat().st_mode
    session.close()
    undo = History(root).undo()
    assert snapshot(root) == before
    History(root).undo(undo.id)
    assert (snapshot(root), root.stat().st_mode) == (after, mode)
    History(root).undo()
    assert snapshot(root) == before


def test_a_mode_000_folder_does_not_read_as_deleted(ordinary_user, root, start):
    shell(root, "mkdir d; echo 1 > d/a; echo 1 > d/b")
    session = start()
    session.run("chmod 000 d")
    assert kinds(session.changes) == {"d": "mode"}
    assert session.sync() == Coverage()
    session.run("chmod 700 d; rm d/a; chmod 000 d")
    assert kinds(session.changes) == {"d/a": "deleted"}
    session.run("chmod 700 d; rm d/b")
    assert kinds(session.changes) == {"d": "mode", "d/b": "deleted"}


def test_a_folder_that_can_be_entered_and_not_listed_stays_covered(ordinary_user, root, start):
    shell(root, "mkdir d; echo 1 > d/a")
    session = start()
    session.run("chmod 300 d")
    assert session.sync() == Coverage()
    session.run("echo 2 > d/a")
    session.undo()
    assert shell(root, "stat -c %a d; cat d/a") == "300\n1\n"


def test_what_was_never_readable_is_reported_and_never_taken_for_new(ordinary_user, root, start):
    shell(root, "mkdir d; echo mine > d/a; echo mine > f; chmod 000 d f")
    session = start()
    assert session.sync().uncovered == (Uncovered("d", Gap.UNREADABLE), Uncovered("f", Gap.UNREADABLE))
    session.run("chmod 700 d f")
    assert kinds(session.changes) == {"d": "mode", "f": "mode"}
    session.undo()
    assert shell(root, "stat -c %a d f; chmod 700 d f; cat d/a f") == "0\n0\nmine\nmine\n"


def test_appends_to_a_large_file_store_little(root, start):
    (root / "log").write_bytes(os.urandom(20 * MIB))
    session = start()
    for _ in range(10):
        session.run("echo line >> log")
    session.close()
    assert store_bytes(session) < 24 * MIB


def test_a_full_store_says_so_expires_nothing_young_and_is_freed_by_prune(root, start):
    session = start(total_bytes=4 * MIB)
    actions = []
    for _ in range(3):
        (root / "data").write_bytes(os.urandom(MIB))
        actions.append(session.run("rm data"))
    (root / "data").write_bytes(os.urandom(MIB))
    coverage = session.sync()
    assert coverage.full
    assert "executor log prune" in str(coverage.uncovered[0])
    assert not any(entry.expired for entry in History(root).log())
    pruned = History(root).prune()
    assert pruned.freed_bytes >= MIB
    assert session.sync() == Coverage()
    with pytest.raises(JournalError, match=f"{actions[0]} .* has expired"):
        session.undo(actions[0])
    session.close()
    assert store_bytes(session) < 4 * MIB


def test_prune_keeps_the_history_of_a_large_workspace_that_has_room(root, start):
    (root / "data").write_bytes(os.urandom(3 * MIB))
    start(total_bytes=5 * MIB).run("echo 1 > a")
    assert History(root).prune().entries == 0


def test_a_workspace_larger_than_the_store_stays_within_the_quota(root, start):
    for number in range(400):
        (root / str(number)).write_bytes(os.urandom(9000))
    session = start(total_bytes=2 * MIB)
    assert session.sync().full
    session.close()
    assert store_bytes(session) < 2.1 * MIB


def test_a_persons_edits_do_not_fill_the_store(root, start):
    session = start(total_bytes=4 * MIB)
    for _ in range(8):
        (root / "data").write_bytes(os.urandom(MIB))
        assert session.sync() == Coverage()


def test_old_actions_expire_and_say_so(root, start, monkeypatch):
    machine = Machine(monkeypatch)
    session = start()
    old = session.run("echo old > a; echo kept > b")
    machine.wait(days=0.2)
    young = session.run("rm b")
    machine.wait(days=6.9)
    session.sync()
    assert {entry.id: entry.expired for entry in History(root).log()} == {old: True, young: False}
    with pytest.raises(JournalError, match=r"expired.*limits\.journal_days"):
        History(root).diff(old)
    session.undo()
    assert (root / "b").read_text() == "kept\n"


@pytest.mark.parametrize("first_snapshot", [True, False])
def test_a_full_disk_stops_the_sync_and_the_next_one_recovers(root, start, first_snapshot):
    session = start()
    if not first_snapshot:
        session.sync()
    (root / "data").write_bytes(content := os.urandom(3 * MIB))
    with disk_that_fills_at(MIB), pytest.raises(JournalError, match="disk is full"):
        session.sync()
    session.undo(session.run("rm data"))
    assert (root / "data").read_bytes() == content


def test_an_action_that_fills_the_disk_can_be_undone(root, start):
    shell(root, "echo precious > a")
    session = start()
    with session.journal.lock():
        session.journal.sync()
        session.journal.begin("f111", "fill")
        shell(root, "rm a; head -c 3M /dev/urandom > data")
        with disk_that_fills_at(MIB):
            assert kinds(session.journal.finish("f111")) == {"a": "deleted", "data": "created"}
            with pytest.raises(JournalError):
                session.sync()
            session.undo()
    assert (root / "a").read_text() == "precious\n"


def test_the_store_is_private(root, start):
    session = start()
    session.run("echo 1 > a")
    folder = Path(session.journal.folder)
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [("PRAGMA user_version = 99", "has format 99"), ("UPDATE chunks SET data = x'00'", "checksum")],
)
def test_a_store_that_cannot_be_trusted_is_refused(root, start, damage, message):
    shell(root, "echo 1 > a")
    session = start()
    session.run("echo 2 > a")
    session.close()
    with closing(sqlite3.connect(f"{session.journal.folder}/journal.db", isolation_level=None)) as database:
        database.execute(damage)
    with pytest.raises(JournalError, match=message):
        History(root).undo()
    assert (root / "a").read_text() == "2\n"


def test_a_store_that_is_overwritten_or_deleted_stops_the_sync(root, start):
    session = start()
    session.sync()
    shutil.rmtree(session.journal.folder)
    with pytest.raises(JournalError, match="deleted while in use"):
        session.sync()
    session = start()
    Path(session.journal.folder, "journal.db").write_bytes(b"not a database" * 100)
    with pytest.raises(JournalError, match="is damaged"):
        session.sync()


def test_a_slow_first_snapshot_shows_progress(root, start, monkeypatch):
    monkeypatch.setattr(capture, "_PROGRESS_AFTER", 0)
    shell(root, "touch a b c")
    calls = []
    start(progress=lambda *call: calls.append(call)).sync()
    assert (calls[0], calls[-1]) == ((0, 4), (4, 4))


FILL_THE_DISK = """
import os, pytest
from executor import History, JournalError
from tests.workspace.journal.harness import Session, shell

root = os.environ["PROJECT"]
with Session(root) as session:
    for _ in range(3):
        session.run("head -c 3M /dev/urandom > data")
    session.run("rm data")
with Session(root) as session:
    # This would fit in the database's log, and leave no room to copy it from there.
    shell(root, "head -c 9M /dev/urandom > large")
    with pytest.raises(JournalError, match="No space left"):
        session.sync()
    shell(root, "rm large")
    session.sync()
    shell(root, "cat /dev/zero > ../disk/filler || :")
    with pytest.raises(JournalError, match="No space left"):
        session.sync()
shell(root, "cat /dev/zero >> ../disk/filler || :")
assert len(History(root).log()) == 4
History(root).undo()
assert History(root).prune(0).freed_bytes > 5 * 2**20
with Session(root) as session:
    session.undo(session.run("rm data"))
"""


def test_on_a_really_full_disk_nothing_runs_and_undo_and_prune_still_work(scratch, root):
    (scratch / "disk").mkdir()
    script = 'mount -t tmpfs -o size=24m none "$1"; EXECUTOR_HOME=$1/state "$2" -c "$3"'
    subprocess.run(
        ["unshare", "-Urm", "bash", "-ec", script, "-", scratch / "disk", sys.executable, FILL_THE_DISK],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "PROJECT": str(root)},
        check=True,
    )
    assert (root / "data").stat().st_size == 3 * MIB
