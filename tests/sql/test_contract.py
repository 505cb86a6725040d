"""What holds on every engine."""

import asyncio
import threading
import time

import pytest

import executor
from executor.model.plan import Rule
from executor.sql import facts, provider
from tests.sql.checks import counts, done, yes

FOREVER = {
    "sqlite": "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT count(*) FROM c",
    "postgres": "SELECT pg_sleep(60)",
    "mysql": "SELECT sleep(60)",
}


def unless_large(request):
    """Lets MySQL's writes, which all ask, get as far as the others'."""
    return not request.plan.facts_under(Rule.LARGE_WRITE)


def test_a_read_returns_rows_and_is_verified_and_contained(shop, connect):
    db = connect(shop.url, "read-only")
    result = done(db.run("SELECT id, upper(name) AS name FROM customers WHERE id < ? ORDER BY id", [3]))
    assert (result.columns, result.rows) == (("id", "name"), [(1, "ADA"), (2, "BO")])
    assert (result.verified, result.contained, result.state) == (True, True, "rolled_back")
    assert result.stdout == "id  name\n--  ----\n 1  ADA\n 2  BO\n"
    empty = done(db.run("\ufeff-- none\r\nSELECT id FROM customers WHERE id = 9;\r\n"))
    assert (empty.columns, empty.rows) == (("id",), [])
    assert done(db.run("-- only a comment")).columns == ()


def test_parameters_stay_data_in_every_style(shop, connect):
    db = connect(shop.url, approver=yes)
    nasty = "x'); DELETE FROM orders; -- \\' ? %s é☃"
    done(db.run("INSERT INTO customers VALUES (?, ?)", [4, nasty]))
    for sql, values in [
        ("SELECT id, '?%' FROM customers WHERE name = ?", [nasty]),
        ("SELECT id, '?%' FROM customers WHERE name = %s", (nasty,)),
        ("SELECT id, '?%' FROM customers WHERE name = :n AND name = :n", {"n": nasty}),
        ("SELECT id, '?%' FROM customers WHERE name = %(n)s LIMIT %(most)s", {"n": nasty, "most": 1}),
    ]:
        assert done(db.run(sql, values)).rows == [(4, "?%")]
    assert shop.value("SELECT count(*) FROM orders") == 3
    for sql, values in [
        ("SELECT ?", []),
        ("SELECT 1", [1]),
        ("SELECT :a", [1]),
        ("SELECT ?", "a"),
        ("SELECT ?", [object()]),
    ]:
        with pytest.raises(executor.InputError):
            db.run(sql, values)
    assert done(db.run("SELECT 1")).rows == [(1,)]


def test_the_read_only_policy_denies_every_write(shop, connect):
    db, before = connect(shop.url, "read-only", approver=yes), shop.dump()
    for sql in [
        "INSERT INTO notes VALUES (1, 'x')",
        "SELECT 1; DELETE FROM notes",
        "DROP TABLE notes",
        "COMMIT",
    ]:
        for result in (db.run(sql), db.dry_run(sql)):
            assert (result.outcome, result.state) == ("denied", "not_run")
    assert shop.dump() == before


def test_the_engine_stops_a_write_that_was_taken_for_a_read(shop, connect, monkeypatch):
    monkeypatch.setattr(provider, "place", lambda work, survey: facts.Placement())
    db, before = connect(shop.url), shop.dump()
    for sql in ["DELETE FROM notes", "DROP TABLE notes", "CREATE TABLE more (a integer)"]:
        assert db.run(sql).exit_code == 1
        assert shop.dump() == before


def test_a_write_counts_its_cascades(shop, connect):
    db, before = connect(shop.url, approver=yes), shop.dump()
    expected = {"customers": (0, 0, 1), "orders": (0, 0, 2), "notes": (0, 2, 0)}
    preview = done(db.dry_run("DELETE FROM customers WHERE id = ?", [1]))
    assert (counts(preview), preview.state, shop.dump()) == (expected, "rolled_back", before)
    result = done(db.run("DELETE FROM customers WHERE id = ?", [1]))
    assert (counts(result), result.state) == (expected, "committed")
    assert result.undoable
    assert {change.path: change.kind for change in result.changes} == {
        "customers": "deleted",
        "orders": "deleted",
        "notes": "modified",
    }
    assert shop.rows("SELECT id FROM orders") == [(3,)]


def test_a_script_is_all_or_nothing(shop, connect):
    db, before = connect(shop.url, approver=yes), shop.dump()
    failed = db.run("DELETE FROM notes; INSERT INTO customers VALUES (1, 'again')")
    assert (failed.outcome, failed.exit_code, failed.state) == ("completed", 1, "rolled_back")
    assert failed.stderr and not failed.changes and shop.dump() == before
    for sql in [
        "DELETE FROM notes; COMMIT; DELETE FROM orders",
        "DELETE FROM notes; BEGIN; DELETE FROM orders",
        "BEGIN; DELETE FROM notes; COMMIT; BEGIN",
        "DELETE FROM notes; COMMIT",
    ]:
        refused = db.run(sql)
        assert refused.outcome == "denied" and "one transaction" in refused.reason
    assert shop.dump() == before
    script = "BEGIN; UPDATE orders SET total = ? WHERE id = 1; SELECT total FROM orders WHERE id = ?; COMMIT;"
    assert done(db.run(script, [11, 1])).rows == [(11,)]


def test_a_long_run_of_inserts_keeps_its_order_its_values_and_its_first_error(shop, connect):
    db, before = connect(shop.url, approver=yes), shop.dump()
    pair = "INSERT INTO customers VALUES (?, ?); INSERT INTO orders VALUES (?, ?, 0);"
    values = [value for id in range(10, 130) for value in (id, f"c{id}", id, id)]
    failed = db.run(f"{pair * 120} INSERT INTO customers VALUES (500, NULL); {pair}", values + values[:4])
    assert (failed.exit_code, failed.state, "null" in failed.stderr.lower()) == (1, "rolled_back", True)
    assert shop.dump() == before
    last = "INSERT INTO customers VALUES (501, 'z') RETURNING name; INSERT INTO notes VALUES (10, 'z')"
    result = done(db.run(pair * 120 + last, values))
    assert counts(result) == {"customers": (121, 0, 0), "orders": (120, 0, 0), "notes": (1, 0, 0)}
    assert result.rows == [("z",)]
    assert shop.rows("SELECT name FROM customers WHERE id = 129") == [("c129",)]


def test_bad_sql_is_a_failed_result(shop, connect):
    db = connect(shop.url)
    for sql in ["SELECT * FROM nowhere", "SELECT FROM WHERE", "SELECT 'open", "SELEC 1"]:
        result = db.run(sql)
        assert (result.outcome, result.exit_code) == ("completed", 1) and result.stderr, result
    assert done(db.run("SELECT 1")).rows == [(1,)]


def test_deleting_nearly_every_row_is_held_with_its_true_count(shop, connect):
    shop.fill("jobs", 200)
    questions = []

    def leave_large_ones(request):
        questions.append(request.reason)
        return unless_large(request)

    result = connect(shop.url, approver=leave_large_ones).run("DELETE FROM jobs WHERE n <> 7")
    assert (result.outcome, result.state, counts(result)) == ("denied", "rolled_back", {"jobs": (0, 0, 199)})
    assert "delete 199 of the 200 rows of jobs" in questions[-1] and "rolled back" in result.reason
    assert connect(shop.url).run("DELETE FROM jobs WHERE n <> 7").outcome == "held"
    assert shop.value("SELECT count(*) FROM jobs") == 200
    done(connect(shop.url, approver=unless_large).run("DELETE FROM jobs WHERE n < 100"))


def test_a_write_past_the_row_limit_asks(shop, connect):
    db = connect(shop.url, settings="limits.sql_write_rows = 4", approver=unless_large)
    result = db.run("DELETE FROM customers WHERE id = 1")
    assert result.outcome == "denied" and "limits.sql_write_rows" in result.reason
    done(db.run("DELETE FROM customers WHERE id = 2"))


def test_no_lock_is_kept_while_asking_and_an_approval_covers_only_its_counts(shop, connect):
    shop.fill("jobs", 200)
    shown = []

    def approve_once(request):
        if unless_large(request):
            return True
        shown.append(request.reason)
        # These would wait for the write's locks.
        shop.script(f"UPDATE jobs SET n = 0 WHERE id = 0; INSERT INTO jobs VALUES ({1000 + len(shown)}, 0)")
        return len(shown) == 1

    assert connect(shop.url, approver=approve_once).run("DELETE FROM jobs").outcome == "denied"
    assert "delete 200 of" in shown[0] and "delete 201 of" in shown[1]
    assert shop.value("SELECT count(*) FROM jobs") == 202


def test_a_tag_covers_a_table_that_only_a_cascade_reaches(shop, connect):
    settings = '[tags.money]\ntables = ["orders"]\n[capabilities]\nmoney = "deny"'
    result = connect(shop.url, settings=settings, approver=yes).run("DELETE FROM customers WHERE id = 1")
    assert result.outcome == "denied" and shop.value("SELECT count(*) FROM orders") == 3


def test_rows_are_limited_unless_they_stream(shop, connect):
    shop.fill("jobs", 1500)
    db = connect(shop.url, settings="limits.sql_rows = 10")
    result = done(db.run("SELECT a.id FROM jobs a, jobs b, jobs c"))
    assert (len(result.rows), result.truncated) == (10, True) and "limits.sql_rows" in result.notices[0]
    assert not done(db.run("SELECT id FROM jobs WHERE id < 10")).truncated
    batches = []
    done(db.run("SELECT id FROM jobs ORDER BY id", on_rows=lambda columns, rows: batches.append(rows)))
    assert len(batches) > 1 and [row for rows in batches for row in rows] == [(n,) for n in range(1500)]


def test_on_rows_gets_every_row_of_a_write_once_though_it_was_tried_first(shop, connect):
    shop.fill("jobs", 1500)
    calls = []
    db = connect(
        shop.url, settings="limits.sql_rows = 10", approver=lambda request: db.run("SELECT 1").rows == [(1,)]
    )
    script = "SELECT 7; DELETE FROM jobs RETURNING id"
    assert done(db.run(script, on_rows=lambda columns, rows: calls.append(list(rows)))).truncated
    assert calls[:3] == [[], [(7,)], []]
    assert sorted(row for rows in calls[3:] for row in rows) == [(n,) for n in range(1500)]


def test_a_question_shows_the_true_counts(shop, connect):
    result = connect(shop.url, "strict").run("DELETE FROM customers WHERE id = 1")
    assert (result.outcome, result.state) == ("held", "rolled_back")
    assert "customers: 1 deleted; notes: 2 updated; orders: 2 deleted" in result.plan.reason
    assert shop.value("SELECT count(*) FROM orders") == 3


def test_a_timeout_and_an_interrupt_roll_back(shop, connect):
    db, before = connect(shop.url, approver=yes), shop.dump()
    slow = f"DELETE FROM notes; {FOREVER[shop.dialect]}"
    assert db.run(slow, timeout=0.4).outcome == "timed_out"
    threading.Timer(0.4, db.interrupt).start()
    assert db.run(slow).interrupted
    assert shop.dump() == before
    done(db.run("DELETE FROM notes"))


def test_waiting_for_a_lock_is_limited(shop, connect):
    db = connect(shop.url, settings="limits.sql_lock_seconds = 0.2", approver=yes)
    shop.script("BEGIN; UPDATE orders SET total = 1")
    result = db.run("UPDATE orders SET total = 2", timeout=30)
    shop.own.rollback()
    assert result.exit_code == 1 and "lock" in result.stderr.lower()


def test_the_schema_describes_columns_and_keys(shop, connect):
    shop.script("CREATE VIEW big AS SELECT id FROM orders WHERE total > 10")
    schema = connect(shop.url).schema()
    tables = {table.name: table for table in schema}
    assert {name: table.kind for name, table in tables.items()} == {
        "big": "view",
        **dict.fromkeys(["customers", "notes", "orders"], "table"),
    }
    assert [column.name for column in tables["orders"].columns] == ["id", "customer", "total"]
    assert tables["orders"].primary_key == ("id",) and not tables["customers"].columns[1].nullable
    assert "FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE CASCADE" in str(schema)


def test_the_async_front_awaits_its_approver_and_cancels(shop):
    async def approve(request):
        return True

    async def main():
        async with executor.AsyncDatabase(shop.url, "strict", "bubblewrap", approver=approve) as db:
            done(await db.run("DELETE FROM notes WHERE about = ?", [3]))
            started = time.monotonic()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(db.run(f"DELETE FROM notes; {FOREVER[shop.dialect]}"), 0.4)
            assert time.monotonic() - started < 30
            return (await db.run("SELECT count(*) FROM notes")).rows

    assert asyncio.run(main()) == [(2,)]


def test_a_staged_plan_runs_once(shop, connect):
    stages = connect(shop.url, approver=yes).stages
    plan = stages.plan("DELETE FROM notes WHERE about = 3")
    gate = stages.gate(plan, stages.dry_run(plan))
    assert stages.run(plan, gate).ok and not stages.run(plan, gate).ok
    assert shop.value("SELECT count(*) FROM notes") == 2
