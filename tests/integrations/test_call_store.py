import time
from concurrent.futures import ThreadPoolExecutor

from executor.integrations.call_store import CallStore


def test_one_of_many_first_callers_gets_a_claim():
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(lambda _: CallStore().claim("call"), range(8))) == 1


def test_an_old_result_is_dropped_but_its_call_stays_claimed(monkeypatch, state_home):
    store = CallStore()
    store.put("old", {"content": "output"})
    assert CallStore().get("old") == {"content": "output"}
    assert (state_home / "tool-calls-v1.db").stat().st_mode & 0o077 == 0
    next_week = time.time() + 8 * 86400
    monkeypatch.setattr(time, "time", lambda: next_week)
    store.put("new", 1)
    assert (store.get("old"), store.claim("old"), store.get("new")) == (None, False, 1)
