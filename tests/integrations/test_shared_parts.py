import time
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from executor.integrations.ledger import Ledger
from executor.integrations.rendering import clip


def test_one_of_many_first_callers_gets_a_claim():
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(lambda _: Ledger().claim("call"), range(8))) == 1


def test_an_old_result_is_dropped_but_its_call_stays_claimed(monkeypatch, state_home):
    ledger = Ledger()
    ledger.put("old", {"content": "output"})
    assert Ledger().get("old") == {"content": "output"}
    assert (state_home / "tool-calls-v1.db").stat().st_mode & 0o077 == 0
    next_week = time.time() + 8 * 86400
    monkeypatch.setattr(time, "time", lambda: next_week)
    ledger.put("new", 1)
    assert (ledger.get("old"), ledger.claim("old"), ledger.get("new")) == (None, False, 1)


@given(st.integers(0, 300), st.integers(0, 300))
def test_clipping_keeps_to_its_limit_and_says_so(length, limit):
    text = "<" + "x" * length + ">"
    clipped = clip(text, limit)
    assert len(clipped) <= limit
    if len(text) <= limit:
        assert clipped == text
    elif limit > 40:
        assert (clipped[0], "cut from" in clipped, clipped[-1]) == ("<", True, ">")
