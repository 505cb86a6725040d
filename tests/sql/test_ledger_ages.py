"""The record of a write expires by the time that has passed, not by the date."""

import os
import time

import pytest

from executor.model.changes import JournalLimits
from executor.sql.ledger import Ledger
from tests.machine import Machine


def record(id):
    with Ledger("place", JournalLimits()).recording(id) as entry:
        entry.seal("sqlite:///place", "DELETE", (), "")
        entry.settle(committed=True)


def kept():
    return {entry.id for entry in Ledger("place", JournalLimits()).records()}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("days", [8, 4000, -4000])
def test_a_wrong_date_expires_nothing_young(monkeypatch, days, restarts):
    machine = Machine(monkeypatch)
    record("a")
    machine.move_date(days)
    if restarts:
        machine.restart()
    record("b")
    assert kept() == {"a", "b"}


def test_a_record_that_was_written_with_the_date_behind_is_not_old(state_home):
    record("a")
    os.utime(next(state_home.glob("databases/*/a.done")), (0, time.time() - 1e9))
    record("b")
    assert kept() == {"a", "b"}


def test_old_records_expire(monkeypatch):
    machine = Machine(monkeypatch)
    for id in "abc":
        record(id)
        machine.wait(days=4)
    assert kept() == {"b", "c"}


def test_the_last_write_stays_the_last_when_the_date_goes_back(state_home):
    record("a")
    os.utime(next(state_home.glob("databases/*/a.done")), (0, time.time() + 1e8))
    record("b")
    assert [entry.id for entry in Ledger("place", JournalLimits()).records()] == ["b", "a"]
