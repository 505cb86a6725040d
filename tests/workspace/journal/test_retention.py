"""What the journal gives up, and when."""

import os
import time

import pytest

from executor import History, UndoConflict
from executor.workspace.journal.eviction import Eviction
from tests.machine import Machine
from tests.workspace.journal.harness import Session, shell

MIB = 2**20
BUILD = "head -c 512K /dev/urandom > build/app"


@pytest.fixture
def session(root):
    shell(root, "echo build/ > .gitignore; echo '*.db' >> .gitignore; mkdir build")
    with Session(root, total_bytes=8 * MIB) as session:
        yield session


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def rebuild(session, times, command=BUILD):
    ids = []
    for _ in range(times):
        assert not session.sync().full
        ids.append(session.run(command))
    return ids


def lost(root, action_id):
    return [change.path for change in History(root).entry(action_id).changes if not change.undoable]


def run_once(root, command):
    with Session(root) as session:
        return session.run(command)


def expired(root):
    return [entry.id for entry in History(root).log() if entry.expired]


@pytest.mark.parametrize("output", ["build/app", "not-ignored"])
def test_rebuilds_never_fill_the_journal_and_the_newest_can_be_undone(root, session, output):
    rebuild(session, 40, BUILD.replace("build/app", output))
    before = (root / output).read_bytes()
    rebuild(session, 2, BUILD.replace("build/app", output))
    session.undo()
    session.undo()
    assert (root / output).read_bytes() == before


def test_a_persons_work_and_source_outlast_the_builds(root, session):
    own = {name: os.urandom(300_000) for name in ("thesis", "local.db", "moved")}
    for name, content in own.items():
        (root / name).write_bytes(content)
    first = session.run("rm thesis local.db; mv moved elsewhere; echo 1 > app.py")
    second = session.run("rm elsewhere; echo 2 > app.py")
    rebuild(session, 40)
    session.undo(second)
    assert (root / "app.py").read_text() == "1\n"
    session.undo(first)
    assert {name: (root / name).read_bytes() for name in own} == own


def test_an_entry_says_what_it_lost_and_the_rest_is_undoable(root, session):
    shell(root, "echo mine > notes")
    first = session.run(BUILD)
    mixed = session.run(f"{BUILD}; rm notes")
    rebuild(session, 30)
    assert lost(root, mixed) == ["build/app"]
    with pytest.raises(UndoConflict, match=r"build/app cannot be brought back.*limits\.journal_bytes"):
        session.undo(mixed, back_to=True)
    session.undo(first, back_to=True)
    assert shell(root, "cat notes; ls build") == "mine\n"


def test_a_persons_own_builds_go_too_when_nothing_else_can(root, session):
    (root / "local.db").write_bytes(content := os.urandom(300_000))
    removal = session.run("rm local.db")
    for _ in range(30):
        shell(root, BUILD)
        rebuild(session, 1, "rm build/app")
    session.undo(removal)
    assert (root / "local.db").read_bytes() == content


def test_a_journal_full_of_a_persons_work_drops_none_and_is_seldom_searched(root, session, monkeypatch):
    searches, choose = [], Eviction.choose
    monkeypatch.setattr(Eviction, "choose", lambda *args: searches.append(args) or choose(*args))
    removals = []
    while not session.sync().full:
        removals.append(session.run("rm -f draft"))
        (root / "draft").write_bytes(os.urandom(MIB))
    searches.clear()
    for number in range(60):
        session.run(f"echo {number} > small")
    assert not any(lost(root, removal) for removal in removals)
    assert len(searches) < 10


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    "jumps", [(0, 8), (0, 4000), (-4000, 4000), (4000, -4000), (0, 30, -30, 30, -60, 90)]
)
def test_a_wrong_date_expires_nothing_young(root, machine, jumps, restarts):
    for number, days in enumerate(jumps):
        machine.move_date(days)
        if restarts:
            machine.restart()
        run_once(root, f"touch {number}")
    assert History(root).prune().entries == 0
    assert not expired(root)


def test_a_wrong_date_does_not_mislead_a_prune_by_age(root, machine):
    run_once(root, "touch a")
    machine.move_date(400)
    assert History(root).prune(30).entries == 0
    run_once(root, "touch b")
    machine.move_date(-400)
    assert History(root).prune(0).entries == 2


def test_entries_expire_on_a_machine_that_is_turned_off_each_night(root, machine):
    made = {}
    for day in range(12):
        made[run_once(root, f"touch {day}")] = time.time()
        machine.wait(days=0.02)
        machine.restart(days_off=0.98)
    run_once(root, ":")
    ages = sorted(round((time.time() - made[action_id]) / 86400) for action_id in expired(root))
    assert ages[-4:] == [9, 10, 11, 12]
    assert ages[0] >= 7


def test_an_entry_with_a_date_in_the_future_expires_in_its_time(root, machine):
    machine.move_date(4000)
    action = run_once(root, "touch a")
    machine.move_date(-4000)
    machine.wait(days=8)
    run_once(root, ":")
    assert expired(root) == [action]


def test_builds_that_take_a_fifth_of_the_journal_each_never_fill_it(root, session):
    rebuild(session, 15, "head -c 1600K /dev/urandom > large")
    session.undo()
    assert (root / "large").stat().st_size == 1600 * 1024
