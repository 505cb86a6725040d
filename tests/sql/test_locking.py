"""The locking rule on every engine: no callback keeps a statement going, or leaves anybody hanging."""

import asyncio
import signal
import subprocess
import sys
import time

import pytest

from executor import AsyncDatabase, Evidence, ExecutorError, Interrupted, Sandbox, Stages, Step, Workflow
from executor.sql import attempt
from executor.sql.script import in_steps
from tests.callers import PATIENCE, Blocker, linger, on_a_thread, press_ctrl_c
from tests.support import eventually

pytestmark = pytest.mark.timeout(120)

ENDLESS = "SELECT a.id FROM many a, many b, many c, many d"
WRITE = "UPDATE orders SET total = total + 1 WHERE id = 1"
TOTAL = "SELECT total FROM orders WHERE id = 1"
ASKING = '[capabilities]\nlocal_write = "person"'


def records_of(text):
    return [record for record in Evidence().records() if record.get("text") == text]


@pytest.fixture
def many(shop):
    shop.fill("many", 1000)
    return shop


@pytest.mark.parametrize("ending", ["timeout", "interrupt", "close"])
def test_a_read_is_stopped_while_on_rows_blocks(many, connect, ending):
    db = connect(many.url)
    with Blocker() as listener:
        running = on_a_thread(db.run, ENDLESS, timeout=1 if ending == "timeout" else 100, on_rows=listener)
        listener.await_call()
        if ending != "timeout":
            getattr(db, ending)()
        eventually(lambda: records_of(ENDLESS))
        # This waits for every reader of the table.
        on_a_thread(many.script, "DROP TABLE many").result(PATIENCE)
    result = running.result(PATIENCE)
    assert result.outcome == "timed_out" if ending == "timeout" else result.interrupted


def test_a_read_that_ended_is_recorded_and_frees_the_database_while_on_rows_blocks(shop, connect):
    db = connect(shop.url, approver=lambda request: True)
    with Blocker() as listener:
        running = on_a_thread(db.run, TOTAL, on_rows=listener)
        listener.await_call()
        eventually(lambda: records_of(TOTAL))
        assert db.run(WRITE).state == "committed"
    assert list(running.result(PATIENCE).rows) == [(10,)]


STOPPED_OWNER = """
import sys
from executor import Database

with Database(sys.argv[1], runtime="bubblewrap", approver=lambda request: True) as db:
    print(flush=True)
    result = db.run(sys.argv[2], timeout=1)
sys.exit(result.status)
"""


def test_a_read_frees_its_table_at_the_timeout_while_the_owner_is_stopped(many):
    query = "SELECT sum(a.n + b.n + c.n + d.n) FROM many a, many b, many c, many d"
    command = [sys.executable, "-c", STOPPED_OWNER, many.url, query]
    if many.dialect == "sqlite":
        many.script("PRAGMA busy_timeout = 20000")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        time.sleep(0.5)
        owner.send_signal(signal.SIGSTOP)
        try:
            dropping = on_a_thread(many.script, "DROP TABLE many")
            dropping.result(PATIENCE)
        finally:
            owner.send_signal(signal.SIGCONT)
    assert owner.returncode == 124


def test_a_write_that_stalls_before_its_commit_frees_its_rows_and_commits_nothing(shop, connect, monkeypatch):
    db = connect(shop.url, approver=lambda request: True)
    if shop.dialect == "sqlite":
        shop.script("PRAGMA busy_timeout = 20000")

    def run_and_stall(queries):
        yield from in_steps(queries)
        shop.script("UPDATE orders SET total = total + 5 WHERE id = 1")

    with monkeypatch.context() as patch:
        patch.setattr(attempt, "in_steps", run_and_stall)
        assert db.run(WRITE, timeout=1).state != "committed"
    assert shop.value(TOTAL) == 15
    assert db.run(WRITE).state == "committed"


def test_a_call_from_on_rows_is_refused_and_leaves_the_read_whole(many, connect):
    db, rows = connect(many.url), []

    def listener(columns, batch):
        calls = [lambda: db.run(WRITE), lambda: db.dry_run(WRITE), lambda: db.plan(WRITE)]
        for call in [] if rows else [*calls, db.undo, db.log, db.schema, db.verify]:
            with pytest.raises(ExecutorError, match="in the middle of an action"):
                call()
        rows.extend(batch)

    assert db.run("SELECT a.id FROM many a, many b WHERE b.id < 30", on_rows=listener).status == 0
    assert (len(rows), many.value(TOTAL)) == (30_000, 10)


def test_on_rows_can_interrupt_press_ctrl_c_and_close(many, connect):
    db = connect(many.url)
    assert db.run(ENDLESS, on_rows=lambda *_: db.interrupt()).interrupted
    with pytest.raises(Interrupted):
        db.run(ENDLESS, on_rows=lambda *_: (press_ctrl_c(), linger()))
    assert db.run(ENDLESS, on_rows=lambda *_: db.close()).interrupted
    with pytest.raises(ExecutorError, match="closed"):
        db.run(TOTAL)
    assert len(records_of(ENDLESS)) == 3


def test_an_approver_may_use_the_database_and_no_row_is_locked_meanwhile(shop, connect):
    def approver(request):
        assert list(db.run(TOTAL).rows) == [(shop.value(TOTAL),)]
        assert on_a_thread(db.schema).result(PATIENCE)
        on_a_thread(shop.script, "UPDATE orders SET total = 20 WHERE id = 1").result(PATIENCE)
        return True

    db = connect(shop.url, settings=ASKING, approver=approver)
    assert db.run(WRITE).state == "committed"
    assert shop.value(TOTAL) == 21


def test_closing_while_a_question_is_open_hangs_nobody_and_leaves_a_record(shop, connect):
    with Blocker(True) as approver:
        db = connect(shop.url, settings=ASKING, approver=approver)
        running = on_a_thread(db.run, WRITE)
        approver.await_call()
        on_a_thread(db.close).result(PATIENCE)
    assert running.result(PATIENCE).interrupted
    assert ([record["executed"] for record in records_of(WRITE)], shop.value(TOTAL)) == ([False], 10)


def test_cancelling_one_async_call_leaves_the_others_alone(many):
    async def main():
        async def approver(request):
            return (await db.run(TOTAL)).status == 0

        loop, started = asyncio.get_running_loop(), asyncio.Event()
        async with AsyncDatabase(many.url, runtime="bubblewrap", approver=approver) as db:
            endless = asyncio.create_task(
                db.run(ENDLESS, on_rows=lambda *_: loop.call_soon_threadsafe(started.set))
            )
            skipped, kept = asyncio.create_task(db.run(WRITE)), asyncio.create_task(db.run(WRITE))
            await started.wait()
            skipped.cancel()
            endless.cancel()
            return await kept

    assert asyncio.run(main()).state == "committed"
    assert many.value(TOTAL) == 11


def test_workflows_that_take_two_sessions_in_opposite_orders_do_not_deadlock(sqlite, connect, outside):
    sqlite.fill("orders", 2)
    (outside / "work").mkdir()
    db = connect(sqlite.url)
    steps = (Step("echo x >> count", "shell"), Step("UPDATE orders SET n = n + 1 WHERE id = 0", "sqlite"))

    def repeat(stages, workflow):
        for _ in range(4):
            plan = stages.plan(workflow)
            run = stages.run(plan, stages.gate(plan, stages.dry_run(plan)))
            assert run.ok, run.reasons

    with Sandbox(outside / "work", runtime="bubblewrap") as box:
        one = on_a_thread(repeat, Stages(box.stages, db.stages), Workflow("one", steps))
        other = on_a_thread(repeat, Stages(db.stages, box.stages), Workflow("other", steps[::-1]))
        one.result(2 * PATIENCE)
        other.result(2 * PATIENCE)
    assert ((outside / "work/count").read_text(), sqlite.value("SELECT n FROM orders WHERE id = 0")) == (
        "x\n" * 8,
        8,
    )
