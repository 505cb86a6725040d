"""A wrong date deletes nothing from the queue, and makes no approval last longer."""

import sqlite3
from contextlib import closing

import pytest

from executor import Approvals
from executor.core.queue import ApprovalQueue
from executor.util.clock import DAY
from tests.machine import Machine
from tests.release import on_release, released_code  # noqa: F401

ID = "abcd0123"
SHOWN = dict.fromkeys(["provider", "target", "folder", "task_id", "text", "given", "reason"], "x")


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.fixture
def queue(machine):
    """With one question, whose answer will last a day."""
    queue = ApprovalQueue()
    queue.hold(ID, "binding", [], [], SHOWN, DAY)
    return queue


def pending():
    return [held.id for held in Approvals().pending()]


def rows(state_home):
    with closing(sqlite3.connect(state_home / "approvals-v1.db")) as database:
        return database.execute("SELECT count(*) FROM tickets").fetchone()[0]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_question_waits_its_week_whatever_the_date(machine, queue, state_home, restarts):
    machine.move_date(400)
    if restarts:
        machine.restart()
    assert pending() == [ID]
    machine.move_date(-400)
    machine.wait(days=6)
    assert pending() == [ID]
    machine.wait(days=2)
    assert (pending(), rows(state_home)) == ([], 0)


def test_a_date_that_jumps_ahead_ends_an_approval_for_good_but_deletes_nothing(machine, queue, state_home):
    Approvals().approve(ID)
    for days in (400, -400):
        machine.move_date(days)
        assert (queue.answered("binding"), queue.spend([ID]), rows(state_home)) == ([], False, 1)
    machine.wait(days=2)
    assert (queue.answered("binding"), rows(state_home)) == ([], 0)


def test_a_date_that_is_set_back_makes_no_approval_last_longer(machine, queue):
    Approvals().approve(ID)
    machine.move_date(-400)
    machine.wait(days=1.1)
    assert not queue.spend([ID])


def test_an_approval_lasts_from_when_it_is_given(machine, queue):
    machine.wait(days=6.9)
    Approvals().approve(ID)
    machine.wait(days=0.9)
    assert queue.spend([ID])


def test_a_rejection_outlasts_a_jump_of_the_date(machine, queue):
    Approvals().reject(ID)
    machine.move_date(400)
    assert [held.state for held in queue.answered("binding")] == ["rejected"]


@pytest.mark.parametrize("decide", [Approvals.approve, Approvals.reject])
def test_an_answer_ends_on_time_across_a_restart(machine, queue, decide):
    decide(Approvals(), ID)
    machine.restart(days_off=0.5)
    assert queue.answered("binding")
    machine.wait(days=0.6)
    assert not queue.answered("binding")


def test_a_jump_of_the_date_keeps_the_releases_question_and_ends_its_approval(machine, on_release, project):  # noqa: F811
    (project / "a").touch()
    waiting, approved = on_release("""
        with sandbox("strict") as box:
            told = [box.run(command).approval_id for command in ("rm a", "rm -f a")]
            executor.Approvals().approve(told[1])
    """)
    machine.move_date(400)
    assert (pending(), ApprovalQueue().spend([approved])) == ([waiting], False)
    machine.wait(days=8)
    assert pending() == []
