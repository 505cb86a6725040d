"""A database through the command line, HTTP and MCP, each as a real process."""

import asyncio
import csv
import io
import json
import os
import subprocess
import time
from contextlib import asynccontextmanager, closing, contextmanager

import httpx2
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from tests.service.helper import BUBBLEWRAP, EXECUTOR, cli, started
from tests.sql.samples import Samples, as_javascript_would
from tests.sql.stores import SHOP
from tests.support import eventually

TENANTS = (
    "CREATE SCHEMA tenant; CREATE TABLE tenant.t AS SELECT 'tenant' a; CREATE TABLE t AS SELECT 'public' a"
)
IN_TRANSACTION = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'"
)
RUN = "/v1/databases/main/run"


@contextmanager
def served(store, *more):
    with started("serve", "--no-shell", "--database", store.url, *more) as server:
        server.sql = lambda sql, task_id=None, **more: server.ok(
            "POST", RUN, {"sql": sql, "task_id": task_id, **more}
        )
        yield server


def over_stdio(*words, cwd=None, environment=None, **options):
    arguments = [*EXECUTOR[1:], "mcp", *map(str, words)]
    env = {**os.environ, **(environment or {})}
    return Client(StdioServerParameters(command=EXECUTOR[0], args=arguments, env=env, cwd=cwd), **options)


@asynccontextmanager
async def over_http(server, mode):
    async with (
        httpx2.AsyncClient(headers=server.bearer("run"), trust_env=False, timeout=60) as http,
        Client(streamable_http_client(server.address, http_client=http), mode=mode) as client,
    ):
        yield client


async def sql(client, text, **more):
    answer = await client.call_tool("sql", {"sql": text, **more})
    assert not answer.is_error, answer.content[0].text
    return answer.structured_content


def test_values_come_back_over_http(postgres):
    table = Samples(postgres)
    with served(postgres) as server:
        for row in as_javascript_would(server.sql(table.select)["rows"]):
            assert server.sql(table.insert, parameters=row)["status"] == 0
        assert table.differences() == []
        body = b'{"sql": "SELECT ?::text, ?::text", "timeout": 9.0000000000000001, "parameters": [%s, {"a": %s}]}'
        exact = server.ok("POST", RUN, body % (b"0.123456789012345678", b"12345678901234567890.12"))
        assert exact["rows"] == [["0.123456789012345678", '{"a": 12345678901234567890.12}']]


def test_mcp_serves_a_database_alone_from_the_home_folder_with_no_engine(postgres, tmp_path):
    table = Samples(postgres)
    environment = {"HOME": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none", "PATH": str(tmp_path)}

    async def main():
        async with over_stdio("--database", postgres.url, cwd=tmp_path, environment=environment) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == [
                "sql",
                "sql_schema",
                "sql_undo",
            ]
            for at in range(table.count):
                (row,) = (await sql(client, "SELECT * FROM kept WHERE id = ?", parameters=[at]))["rows"]
                await sql(client, table.insert, parameters=as_javascript_would(row))

    asyncio.run(main())
    assert table.differences() == []


@pytest.mark.parametrize("engine", ["sqlite", "mysql"])
def test_the_other_engines_values_come_back_over_http(engine, request):
    store = request.getfixturevalue(engine)
    store.script("CREATE TABLE t (id integer, n bigint, b blob, f double, s text, span time)")
    store.script("INSERT INTO t VALUES (1, 9007199254740993, x'00ff', 0.30000000000000004, '', '-26:00:01')")
    with served(store) as server:
        (row,) = as_javascript_would(server.sql("SELECT * FROM t")["rows"])
        assert row == [1, "9007199254740993", "\\x00ff", 0.30000000000000004, "", "-26:00:01"]
        row[2] = {"$bytes": row[2]}
        found = "SELECT count(*) FROM t WHERE id = ? AND n = ? AND b = ? AND f = ? AND s = ? AND span = ?"
        assert server.sql(found, parameters=row)["rows"] == [[1]]


def test_no_shell_refuses_what_needs_a_sandbox(postgres, project):
    for words, saying in [
        (["mcp", "--no-shell"], "needs --database"),
        (["mcp", "--no-shell", "--database", postgres.url, "--workspace", project], "--workspace has no use"),
    ]:
        done = cli(*words)
        assert (done.returncode, saying in done.stderr) == (125, True), done.stderr
    with served(postgres) as server:
        status, answer = server.call("PUT", "/v1/sandboxes/a", {"workspace": str(project)})
        assert (status, "--no-shell" in answer["message"]) == (403, True)


def test_http_callers_keep_their_transactions_and_settings_apart(postgres):
    postgres.script(SHOP + TENANTS)
    total = "SELECT sum(total) FROM public.orders"
    with served(postgres) as server:
        server.sql("SET search_path = tenant", "a")
        assert "only for this call" in server.sql("SET search_path = tenant")["notices"][0]
        seen = [server.sql("SELECT a FROM t", task)["rows"] for task in (None, "b", "a")]
        assert seen == [[["public"]], [["public"]], [["tenant"]]]

        for task, id in (("a", 1), ("b", 2)):
            server.sql("BEGIN", task)
            assert server.sql(f"UPDATE public.orders SET total = 0 WHERE id = {id}", task)["state"] == "open"
        assert [server.sql(total, task)["rows"] for task in ("a", "b", "c", None)] == [
            [[n]] for n in (50, 40, 60, 60)
        ]
        assert server.sql("UPDATE orders SET total = 31 WHERE id = 3")["state"] == "committed"
        assert server.sql("COMMIT")["status"] != 0
        server.sql("ROLLBACK", "b")
        committed = server.sql("COMMIT", "a")
        assert (postgres.value(total), server.sql("SELECT a FROM t", "a")["rows"]) == (51, [["tenant"]])
        server.ok("POST", "/v1/databases/main/undo", {"id": committed["id"]})
        assert postgres.value(total) == 61

        status, answer = server.call("POST", RUN, {"sql": "BEGIN; DELETE FROM notes"})
        assert (status, "task_id" in answer["message"]) == (400, True)


def test_a_transaction_whose_http_caller_has_gone_is_rolled_back(postgres, policy_file):
    postgres.script(SHOP)
    before = postgres.dump()
    with served(postgres, "--policy", policy_file("version = 1\n[limits]\nsql_idle_seconds = 1")) as server:
        assert server.sql("BEGIN; DELETE FROM orders WHERE id = 1", "idle")["state"] == "open"
        eventually(lambda: not postgres.value(IN_TRANSACTION))
        for late in ("DELETE FROM orders WHERE id = 2", "COMMIT"):
            status, answer = server.call("POST", RUN, {"sql": late, "task_id": "idle"})
            assert (status, "rolled back" in answer["message"]) == (409, True)
        assert server.sql("ROLLBACK", "idle")["status"] == server.sql("SELECT 1", "idle")["status"] == 0

        server.sql("BEGIN; DELETE FROM orders WHERE id = 1", "hangs up")
        sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        with closing(server.send("POST", RUN, {"sql": "SELECT pg_sleep(50)", "task_id": "hangs up"})):
            eventually(lambda: postgres.value(sleeping))
        postgres.script("BEGIN; SET LOCAL lock_timeout = '20s'; LOCK orders; COMMIT")
    assert postgres.dump() == before


def test_a_held_commit_outlasts_the_idle_limit_and_is_only_its_callers(postgres, policy_file):
    postgres.script(SHOP)
    policy = policy_file('version = 1\nextends = "strict"\n[limits]\nsql_idle_seconds = 1')
    with served(postgres, "--policy", policy) as server:
        server.sql("BEGIN; UPDATE orders SET total = 0", "a")
        held = server.sql("COMMIT", "a")
        assert server.sql("SELECT sum(total) FROM orders", "a")["rows"] == [[60]]
        time.sleep(1.2)
        server.ok("POST", f"/v1/approvals/{held['approval_id']}", {"approve": True}, server.bearer("approve"))
        assert [server.sql("COMMIT", task)["state"] for task in ("b", "a")] == ["not_run", "committed"]
    assert postgres.value("SELECT sum(total) FROM orders") == 0


def test_only_so_many_transactions_hold_a_connection(postgres):
    with served(postgres) as server:
        statuses = [server.call("POST", RUN, {"sql": "BEGIN", "task_id": str(n)})[0] for n in range(17)]
        assert statuses == [200] * 16 + [503]
        assert server.sql("SELECT 1")["rows"] == [[1]]
        server.sql("COMMIT", "0")
        assert server.sql("BEGIN", "16")["state"] == "open"


def test_an_mcp_clients_transaction_is_approved_at_its_commit_and_ends_with_the_client(sqlite):
    sqlite.fill("jobs", 200)
    questions = []

    async def agree(context, params):
        questions.append(params.message)
        return types.ElicitResult(action="accept", content={"approve": True})

    async def main():
        words = ["--no-shell", *BUBBLEWRAP]
        options = {"environment": {"EXECUTOR_DATABASE": sqlite.url}, "elicitation_callback": agree}
        async with over_stdio(*words, **options) as client:
            await sql(client, "BEGIN")
            written = await client.call_tool("sql", {"sql": "UPDATE jobs SET n = 1"})
            assert written.structured_content["state"] == "open" and "COMMIT" in written.content[0].text
            assert (await sql(client, "COMMIT"))["state"] == "committed"
            await sql(client, "BEGIN; DELETE FROM jobs WHERE id = 1")

    asyncio.run(main())
    assert len(questions) == 1 and "200" in questions[0]
    sqlite.script("BEGIN IMMEDIATE; COMMIT")
    assert sqlite.value("SELECT sum(n) FROM jobs") == 200


def test_mcp_clients_over_http_are_kept_apart(postgres):
    postgres.script(TENANTS)
    read = "SELECT a FROM t"

    async def main(server):
        async with over_http(server, "legacy") as first, over_http(server, "legacy") as second:
            await sql(first, "BEGIN; SET search_path = tenant; UPDATE t SET a = 'first'")
            assert [(await sql(each, read))["rows"] for each in (first, second)] == [
                [["first"]],
                [["public"]],
            ]
        left_at = time.monotonic()
        eventually(lambda: not postgres.value(IN_TRANSACTION))
        assert time.monotonic() - left_at < 30
        async with over_http(server, "auto") as client:
            refused = await client.call_tool("sql", {"sql": "BEGIN"})
            session = refused.content[0].text.split('"')[3]
            await sql(client, "BEGIN; UPDATE t SET a = 'second'", session=session)
            assert (await sql(client, read))["rows"] == [["public"]]
            await sql(client, "COMMIT", session=session)

    with started("mcp", "--no-shell", "--database", postgres.url, "--http", "0") as server:
        asyncio.run(main(server))
    assert postgres.rows("SELECT * FROM t, tenant.t AS other") == [("second", "tenant")]


def test_a_command_that_would_leave_a_transaction_open_fails(postgres):
    postgres.script(SHOP)
    done = cli("sql", postgres.url, "BEGIN; DELETE FROM orders WHERE id = 1")
    assert (done.returncode, "nothing was committed" in done.stderr) == (125, True)
    assert cli("sql", postgres.url, "BEGIN; DELETE FROM orders WHERE id = 1; ROLLBACK").returncode == 0
    assert postgres.value("SELECT count(*) FROM orders") == 3


def test_csv_has_every_row_of_every_result(shop):
    shop.fill("jobs", 12000)
    script = "SELECT id FROM jobs; DELETE FROM jobs RETURNING id; SELECT id, name FROM customers WHERE id < 0"
    done = cli("sql", shop.url, script, "--csv", "--yes", *BUBBLEWRAP)
    first, second = (list(csv.reader(io.StringIO(part))) for part in done.stdout.split("\n\n"))
    assert (first[0], sorted(int(id) for (id,) in first[1:])) == (["id"], sorted([*range(12000)] * 2))
    assert (done.returncode, second) == (0, [["id", "name"]]), done.stderr
    assert "sql_rows" not in done.stderr


def test_verbatim_csv_is_what_copy_reads(postgres):
    postgres.script("CREATE TABLE t (a text); CREATE TABLE u (a text)")
    values = [None, "", "=1", "'-x", "\\.", 'a,"\r\n']
    cli(
        "sql",
        postgres.url,
        "INSERT INTO t SELECT unnest(:all::text[])",
        "--parameters",
        json.dumps({"all": values}),
    )
    done = cli("sql", postgres.url, "TABLE t", "--csv", "--verbatim", text=False)
    with postgres.own.cursor().copy("COPY u FROM STDIN (FORMAT csv, HEADER)") as copy:
        copy.write(done.stdout)
    assert postgres.rows("TABLE u") == [(value,) for value in values]


def test_csv_stops_when_its_reader_does(postgres):
    command = [*EXECUTOR, "sql", postgres.url, "SELECT generate_series(1, 1000000000)", "--csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"generate_series\r\n"
        process.stdout.close()
        process.wait(30)
        assert b"Traceback" not in process.stderr.read()


def test_sqlite_text_that_is_not_utf_8_is_not_changed_on_the_way_out(sqlite):
    query = "SELECT CAST(x'61ff' AS TEXT) AS t"
    assert cli("sql", sqlite.url, query, "--csv", *BUBBLEWRAP, text=False).stdout == b"t\r\na\xff\r\n"
    with served(sqlite) as server:
        assert server.sql(query)["rows"] == [["\\x61ff"]]

    async def main():
        async with over_stdio("--no-shell", "--database", sqlite.url, *BUBBLEWRAP) as client:
            return await sql(client, query)

    assert asyncio.run(main())["rows"] == [["\\x61ff"]]
