from concurrent.futures import ThreadPoolExecutor

import pytest

from executor.integrations.call_store import CallStore
from tests.machine import Machine
from tests.release import on_release, released_code  # noqa: F401


def test_one_of_many_first_callers_gets_a_claim():
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(lambda _: CallStore().claim("call"), range(8))) == 1


def test_a_secret_in_a_result_is_not_stored(state_home):
    store = CallStore()
    store.put("call", {"content": "listening on 8000\nDB_PASSWORD=Tr0ub4dor3xq"})
    assert store.get("call")["content"].startswith("listening on 8000\nDB_PASSWORD=")
    assert not any(b"Tr0ub4dor3xq" in path.read_bytes() for path in state_home.glob("tool-calls*"))


def test_an_old_result_is_dropped_but_its_call_stays_claimed(monkeypatch, state_home):
    machine, store = Machine(monkeypatch), CallStore()
    store.put("old", {"content": "output"})
    assert CallStore().get("old") == {"content": "output"}
    assert (state_home / "tool-calls-v1.db").stat().st_mode & 0o077 == 0
    machine.wait(days=8)
    store.put("new", 1)
    assert (store.get("old"), store.claim("old"), store.get("new")) == (None, False, 1)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_date_that_jumps_ahead_drops_no_young_result(monkeypatch, restarts):
    machine, store = Machine(monkeypatch), CallStore()
    store.put("young", 1)
    machine.move_date(400)
    if restarts:
        machine.restart()
    store.put("other", 2)
    assert store.get("young") == 1
    machine.move_date(-400)
    machine.wait(days=8)
    store.put("new", 3)
    assert (store.get("young"), store.get("other"), store.get("new")) == (None, None, 3)


def test_a_result_that_is_put_again_or_released_keeps_no_other_from_going(monkeypatch):
    machine, store = Machine(monkeypatch), CallStore()
    for key in ("again", "released", "old"):
        store.put(key, 1)
    store.release("released")
    machine.wait(days=4)
    store.put("again", 2)
    machine.wait(days=4)
    store.put("new", 3)
    assert (store.get("again"), store.get("old")) == (2, None)


def test_a_result_of_the_release_is_kept_for_a_week_whatever_the_date(monkeypatch, on_release):  # noqa: F811
    on_release("""
        from executor.integrations.ledger import Ledger
        Ledger().put("stored", 1)
    """)
    machine, store = Machine(monkeypatch), CallStore()
    machine.move_date(400)
    store.put("other", 2)
    assert store.get("stored") == 1
    machine.wait(days=8)
    store.put("new", 3)
    assert (store.get("stored"), store.claim("stored")) == (None, False)
