"""A transaction that spans calls, on every engine."""

import asyncio
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import executor
from tests.callers import PATIENCE, on_a_thread
from tests.sql.checks import counts, done, yes

TOTALS = "SELECT total FROM orders ORDER BY id"
DEBIT = "UPDATE orders SET total = total - 5 WHERE id = 1"
CREDIT = "UPDATE orders SET total = total + 5 WHERE id = 2"
AS_IT_WAS, MOVED = [(10,), (20,), (30,)], [(5,), (25,), (30,)]


def test_writes_between_begin_and_commit_appear_together_and_are_one_undo(shop, connect):
    db, before = connect(shop.url), shop.dump()
    begun = done(db.run("BEGIN"))
    first = done(db.run(DEBIT))
    assert (first.state, first.undoable, first.changes) == ("open", False, ())
    assert counts(done(db.run(CREDIT))) == {"orders": (0, 1, 0)}
    assert (done(db.run(TOTALS)).rows, shop.rows(TOTALS)) == (MOVED, AS_IT_WAS)
    commit = done(db.run("COMMIT"))
    assert (commit.state, commit.undoable, counts(commit)) == ("committed", True, {"orders": (0, 2, 0)})
    assert commit.id == begun.transaction_id == first.transaction_id
    assert shop.rows(TOTALS) == MOVED
    assert [entry.text for entry in db.log()] == [f"{DEBIT};\n{CREDIT};"]
    db.undo()
    assert shop.dump() == before


def test_begin_and_commit_may_share_a_call_with_other_statements(shop, connect):
    db = connect(shop.url)
    assert done(db.run(f"BEGIN; {DEBIT}")).state == "open"
    last = done(db.run(f"{CREDIT}; {TOTALS}; COMMIT"))
    assert (last.state, last.rows, shop.rows(TOTALS)) == ("committed", MOVED, MOVED)
    assert done(db.run("BEGIN; DELETE FROM notes; ROLLBACK")).state == "rolled_back"
    assert done(db.run(f"BEGIN; {DEBIT}; COMMIT; BEGIN; {CREDIT}; COMMIT")).state == "committed"
    assert (shop.value("SELECT count(*) FROM notes"), shop.rows(TOTALS)) == (3, [(0,), (30,), (30,)])


def test_a_with_block_commits_at_its_end_and_rolls_back_on_an_exception(shop, connect):
    db = connect(shop.url)
    with pytest.raises(KeyError), db.transaction() as abandoned:
        done(db.run(DEBIT))
        raise KeyError
    assert (abandoned.result, shop.rows(TOTALS)) == (None, AS_IT_WAS)
    with db.transaction() as tx:
        done(db.run(DEBIT))
        done(db.run(CREDIT))
        assert db.run("SELECT 1", task_id="any").state == "open"
    assert (done(tx.result).id, shop.rows(TOTALS)) == (tx.id, MOVED)
    db.undo(tx.id)
    assert shop.rows(TOTALS) == AS_IT_WAS


@pytest.mark.parametrize("bad", ["UPDATE nowhere SET a = 1", "SELEC 1", "GRANT ALL ON orders TO x", "BEGIN"])
def test_after_a_call_that_fails_or_is_refused_nothing_commits(shop, connect, bad):
    db = connect(shop.url)
    with db.transaction() as tx:
        done(db.run(DEBIT))
        assert db.run(bad).status
        # Its locks are free, and the next statement does not commit by itself.
        shop.script("UPDATE orders SET total = 10 WHERE id = 1")
        assert "rolled back" in db.run(CREDIT).stderr
    assert (tx.result.exit_code, shop.rows(TOTALS)) == (1, AS_IT_WAS)
    assert done(db.run(CREDIT)).state == "committed"


def test_a_savepoint_takes_back_rows_counts_and_a_failure(shop, connect):
    db, before = connect(shop.url), shop.dump()
    for sql in ("BEGIN", DEBIT, "SAVEPOINT one", "DELETE FROM customers WHERE id = 1"):
        done(db.run(sql))
    assert db.run("INSERT INTO customers VALUES (3, 'taken')").exit_code == 1
    assert "ROLLBACK TO" in db.run(CREDIT).stderr
    for sql in ("ROLLBACK TO SAVEPOINT one", CREDIT, "RELEASE SAVEPOINT one"):
        done(db.run(sql))
    assert counts(done(db.run("COMMIT"))) == {"orders": (0, 2, 0)}
    assert shop.rows(TOTALS) == MOVED
    db.undo()
    assert shop.dump() == before
    script = f"{DEBIT}; SAVEPOINT a; DELETE FROM notes; ROLLBACK TO a"
    assert counts(done(db.run(script))) == {"orders": (0, 1, 0)}
    assert "no savepoint" in db.run(f"{DEBIT}; RELEASE SAVEPOINT b").stderr


def test_a_call_with_its_own_savepoint_fails_alone(shop, connect):
    db = connect(shop.url)
    with db.transaction() as tx:
        done(db.run(DEBIT, savepoint=True))
        failed = db.run("DELETE FROM notes; INSERT INTO customers VALUES (3, 'taken')", savepoint=True)
        assert failed.error_code and "goes on" in failed.reason
        assert db.run("BEGIN", savepoint=True).outcome == "denied"
        assert done(db.run(CREDIT)).row_count == 1
    assert (counts(done(tx.result)), shop.rows(TOTALS)) == ({"orders": (0, 2, 0)}, MOVED)


def test_each_call_is_recorded_and_only_the_commit_counts_as_a_change(sqlite, connect):
    sqlite.fill("t", 3)
    db = connect(sqlite.url)
    with db.transaction() as tx:
        inner = done(db.run("DELETE FROM t"))
    records = {record["id"]: record for record in executor.Evidence().records()}
    assert [(records[id]["details"]["state"], records[id]["severity"]) for id in (inner.id, tx.id)] == [
        ("open", "L0"),
        ("committed", "L2"),
    ]
    assert records[inner.id]["details"]["transaction_id"] == tx.id


def test_an_idle_transaction_frees_its_locks_and_says_so(shop, connect):
    db = connect(shop.url, settings="limits.sql_idle_seconds = 0.5")
    if shop.dialect == "sqlite":
        shop.script("PRAGMA busy_timeout = 20000")
    done(db.run(f"BEGIN; {DEBIT}"))
    on_a_thread(shop.script, "UPDATE orders SET total = total + 1 WHERE id = 1").result(PATIENCE)
    for sql in (CREDIT, "COMMIT"):
        assert "limits.sql_idle_seconds" in db.run(sql).stderr
    assert done(db.run(TOTALS)).rows == [(11,), (20,), (30,)]


def test_calls_that_keep_coming_keep_a_transaction_open(shop, connect):
    db = connect(shop.url, settings="limits.sql_idle_seconds = 2")
    done(db.run(f"BEGIN; {DEBIT}", timeout=2))
    for _ in range(6):
        time.sleep(0.7)
        done(db.run("SELECT 1", timeout=2))
    assert done(db.run("COMMIT")).state == "committed"


def test_small_writes_add_up_to_one_question_with_no_lock_held(shop, connect):
    questions = []

    def approve(request):
        questions.append(request)
        shop.script("UPDATE orders SET total = total WHERE id = 1")
        return done(db.run(TOTALS)).rows == AS_IT_WAS

    db = connect(shop.url, "strict", "limits.sql_write_rows = 2", approver=approve)
    with db.transaction() as tx:
        for id in (1, 2, 3):
            done(db.run("UPDATE orders SET total = ? WHERE id = ?", [id * 7, id]))
    (question,) = questions
    assert "3 times" in question.text and "orders: 3 updated" in question.reason
    assert (done(tx.result).undoable, shop.rows(TOTALS)) == (True, [(7,), (14,), (21,)])


def test_an_approved_transaction_does_not_commit_over_what_changed_meanwhile(shop, connect):
    def approve(request):
        shop.script("UPDATE orders SET total = 99 WHERE id = 1")
        return True

    db = connect(shop.url, "strict", approver=approve)
    with db.transaction() as tx:
        ((total,),) = done(db.run("SELECT total FROM orders WHERE id = 1")).rows
        done(db.run("UPDATE orders SET total = ? WHERE id = 1", [total + 1]))
    assert "other rows" in tx.result.stderr and shop.rows(TOTALS)[0] == (99,)


def test_an_approved_transaction_does_not_commit_if_a_write_then_matches_other_rows(shop, connect):
    def approve(request):
        shop.script("UPDATE orders SET total = 99 WHERE id = 1")
        return True

    db = connect(shop.url, "strict", approver=approve)
    with db.transaction() as tx:
        assert done(db.run("UPDATE orders SET total = 11 WHERE id = 1 AND total = 10")).row_count == 1
        done(db.run(CREDIT))
    assert (tx.result.exit_code, shop.rows(TOTALS)) == (1, [(99,), (20,), (30,)])


def test_a_scripts_row_count_is_that_of_all_its_writes_without_cascades(shop, connect):
    inserts = "INSERT INTO customers VALUES (4, 'a'), (5, 'b'); INSERT INTO customers VALUES (6, 'c')"
    assert done(connect(shop.url).run(f"{inserts}; DELETE FROM customers WHERE id = 1")).row_count == 4


def test_a_held_transaction_passes_once_approved_and_only_with_the_same_values(shop, connect):
    db = connect(shop.url, "strict")

    def transfer(total):
        with db.transaction() as tx:
            done(db.run("UPDATE orders SET total = ? WHERE id = 1", [total]))
        return tx.result

    held = transfer(1)
    assert (held.outcome, shop.rows(TOTALS)) == ("held", AS_IT_WAS)
    executor.Approvals().approve(held.approval_id)
    assert [transfer(total).outcome for total in (2, 1, 1)] == ["held", "completed", "held"]
    assert shop.rows(TOTALS)[0] == (1,)


@pytest.mark.parametrize("last", ["COMMIT", f"{CREDIT}; COMMIT"])
def test_a_commit_that_was_held_can_be_sent_again_once_approved(shop, connect, last):
    db = connect(shop.url, "strict")
    done(db.run(f"BEGIN; {DEBIT}; {CREDIT}" if last == "COMMIT" else f"BEGIN; {DEBIT}"))
    held = db.run(last)
    assert (held.outcome, done(db.run(TOTALS)).rows) == ("held", AS_IT_WAS)
    executor.Approvals().approve(held.approval_id)
    commit = done(db.run(last))
    assert (shop.rows(TOTALS), db.transaction_id) == (MOVED, None)
    db.undo(commit.id)
    assert [db.run(sql).status for sql in (f"BEGIN; {DEBIT}", "COMMIT", "ROLLBACK", "COMMIT")] == [
        0,
        75,
        0,
        126,
    ]
    assert shop.rows(TOTALS) == AS_IT_WAS


def test_a_temporary_table_ends_with_its_transaction(sqlite, connect):
    db = connect(sqlite.url, approver=yes)
    with db.transaction() as tx:
        done(db.run("CREATE TEMP TABLE scratch (a)"))
        done(db.run("INSERT INTO scratch VALUES (1)"))
    done(tx.result)
    assert "no such table" in db.run("INSERT INTO scratch VALUES (1)").stderr


def test_nobody_joins_a_transaction_unawares(shop, connect):
    db = connect(shop.url)
    with db.transaction():
        done(db.run(DEBIT))
        assert "somebody else's transaction" in on_a_thread(db.run, CREDIT).result(PATIENCE).reason
        with pytest.raises(executor.InputError, match="transaction is open"):
            db.undo()
    done(db.run("BEGIN", task_id="one"))
    assert db.run(CREDIT, task_id="other").outcome == db.run("BEGIN").outcome == "denied"
    done(db.run(CREDIT, task_id="one"))
    db.close()
    assert shop.rows(TOTALS) == [(5,), (20,), (30,)]


def test_a_dry_run_and_a_plan_see_the_transaction_and_leave_it_as_it_was(shop, connect):
    db = connect(shop.url)
    with db.transaction() as tx:
        done(db.run("INSERT INTO orders VALUES (4, 3, 40)"))
        assert counts(done(db.dry_run("DELETE FROM orders WHERE id = 4"))) == {"orders": (0, 0, 1)}
        assert db.dry_run("INSERT INTO orders VALUES (4, 3, 40)").exit_code == 1
        assert db.dry_run("COMMIT").outcome == "denied"
        assert db.plan(DEBIT).decision == "run" and len(db.schema()) == 3
    assert counts(done(tx.result)) == {"orders": (1, 0, 0)}


def test_a_read_only_transaction_or_policy_writes_nothing(shop, connect):
    db = connect(shop.url, "read-only")
    assert [db.run(sql).status for sql in ("BEGIN", TOTALS, "COMMIT")] == [0, 0, 0]
    assert [db.run(sql).status for sql in ("BEGIN", DEBIT, "ROLLBACK")] == [0, 126, 0]
    if shop.dialect != "sqlite":
        db = connect(shop.url)
        assert [db.run(sql).status for sql in ("START TRANSACTION READ ONLY", DEBIT, "COMMIT")] == [0, 126, 1]
    assert shop.rows(TOTALS) == AS_IT_WAS


def test_an_async_block_commits_and_a_cancelled_one_rolls_back(shop):
    async def main():
        async with executor.AsyncDatabase(shop.url, runtime="bubblewrap") as db:

            async def stall():
                async with db.transaction():
                    done(await db.run("DELETE FROM notes"))
                    written.set()
                    await asyncio.Event().wait()

            written, task = asyncio.Event(), asyncio.create_task(stall())
            await written.wait()
            assert (await db.run(DEBIT)).outcome == "denied"
            task.cancel()
            await asyncio.wait([task])
            async with db.transaction() as tx:
                await asyncio.gather(db.run(DEBIT), db.run(CREDIT))
            return tx.result

    assert counts(done(asyncio.run(main()))) == {"orders": (0, 2, 0)}
    assert shop.value("SELECT count(*) FROM notes") == 3


STEPS = st.sampled_from(
    ["write", "write", "add", "remove", "SAVEPOINT s", "ROLLBACK TO s", "RELEASE SAVEPOINT s"]
)


def test_any_order_of_writes_and_savepoints_commits_what_it_shows_and_is_undone_exactly(shop, connect):
    db, before = connect(shop.url), shop.dump()

    @settings(max_examples=12, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(STEPS, st.integers(1, 4)), max_size=10))
    def check(steps):
        model, saved = {1: 10, 2: 20, 3: 30}, []
        with db.transaction() as tx:
            for step, id in steps:
                sql = step
                if step == "write":
                    sql = f"UPDATE orders SET total = total + 1 WHERE id = {id}"
                    model |= {id: model[id] + 1} if id in model else {}
                elif step == "add" and id not in model:
                    sql, model[id] = f"INSERT INTO orders VALUES ({id}, 3, 0)", 0
                elif step == "remove":
                    sql = f"DELETE FROM orders WHERE id = {id}"
                    model.pop(id, None)
                elif step == "SAVEPOINT s":
                    saved.append(dict(model))
                elif step == "add" or not saved:
                    continue
                elif step == "ROLLBACK TO s":
                    model = dict(saved[-1])
                else:
                    saved.pop()
                done(db.run(sql))
        assert dict(shop.rows("SELECT id, total FROM orders")) == model
        if done(tx.result).counts:
            db.undo(tx.id)
        assert shop.dump() == before

    check()
