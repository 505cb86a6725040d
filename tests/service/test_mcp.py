"""With the official client, on the current protocol and on the one with a handshake."""

import asyncio
import os
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from executor import Approvals
from executor.service.config import ServiceConfig
from executor.service.databases import NamedDatabases
from executor.service.mcp_server import McpServer
from tests.service.helper import BUBBLEWRAP, EXECUTOR, started
from tests.support import eventually, marker, sleepers

YES = types.ElicitResult(action="accept", content={"approve": True})


def mcp_server(project, policy="default", databases=(), elicit=True):
    config = ServiceConfig.checked([str(project)], [], [policy], "bubblewrap", None)
    return McpServer(config, NamedDatabases(databases, policy, "bubblewrap"), elicit)


def in_process(tools, scenario, **options):
    async def main():
        try:
            async with Client(tools.server, **options) as client:
                await scenario(client)
        finally:
            await tools.close()

    asyncio.run(main())


async def call(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).structured_content


async def progress_and_cancellation(client):
    heard, duration = asyncio.Queue(), marker()

    async def on_progress(progress, total, message):
        heard.put_nowait(message)

    command = {"command": f"echo step one; sleep {duration}"}
    running = asyncio.create_task(client.call_tool("shell", command, progress_callback=on_progress))
    while await asyncio.wait_for(heard.get(), 30) != "step one":
        pass
    running.cancel()
    await asyncio.to_thread(eventually, lambda: not sleepers(duration))
    assert (await call(client, "shell", command="echo alive"))["output"] == "alive\n"


def test_the_tools_over_stdio(project):
    duration = marker()

    async def main():
        words = [*EXECUTOR[1:], "mcp", "--workspace", str(project), *BUBBLEWRAP]
        async with Client(
            StdioServerParameters(command=EXECUTOR[0], args=words, env=dict(os.environ))
        ) as client:
            made = await call(client, "shell", command="X=kept; echo one > f; echo out; echo err >&2")
            assert (made["output"], made["contained"]) == ("out\nerr\n", True)
            assert made["changes"] == [{"path": "f", "kind": "created"}]
            assert "+one" in (await call(client, "diff"))["text"]
            assert "+kept" in (await call(client, "dry_run", command="echo $X > f"))["diff"]
            assert (await call(client, "python", code="open('f').read()"))["output"] == "'one\\n'\n"
            assert (await call(client, "undo", id=made["id"]))["undoes"] == [made["id"]]
            assert (await call(client, "checkpoint", name="start"))["name"] == "start"
            await call(client, "shell", command="echo first > p; echo second > q")
            assert "+first" not in (await call(client, "diff", id="start..", paths=["sub/q", "q"]))["text"]
            changed = [
                change["path"]
                for change in (await call(client, "shell", command="echo more >> q"))["changes"]
            ]
            undone = await call(client, "undo", id="start", back_to=True, paths=changed)
            assert undone["changes"] == [{"path": changed[0], "kind": "deleted"}]
            assert (await call(client, "undo", id="start"))["changes_total"] == 1
            assert not (project / "f").exists()

            failed = await client.call_tool("shell", {"command": r"touch $'\xff'; seq 100000; exit 3"})
            assert failed.is_error and failed.structured_content["truncated"]
            assert "100000\n[executor] exit code 3" in failed.content[0].text
            wrong = await client.call_tool("shell", {"command": "ls", "approve": True})
            assert wrong.is_error and "approve" in wrong.content[0].text

            await progress_and_cancellation(client)
            await call(client, "shell", command=f"sleep {duration} &")
            assert f"running  sleep {duration}" in (await call(client, "job"))["text"]

    asyncio.run(main())
    eventually(lambda: not sleepers(duration))


def test_streamable_http_needs_the_token_and_serves_both_protocols(project):
    async def agree(context, params):
        return YES

    async def main(server, mode):
        (project / "f").touch()
        async with (
            httpx2.AsyncClient(headers=server.bearer("run"), trust_env=False, timeout=60) as http,
            Client(
                streamable_http_client(server.address, http_client=http),
                mode=mode,
                elicitation_callback=agree,
            ) as client,
        ):
            assert (await call(client, "shell", command="rm f"))["changes"] == [
                {"path": "f", "kind": "deleted"}
            ]
            await progress_and_cancellation(client)

    with started("mcp", "--workspace", project, "--policy", "strict", "--http", 0) as server:
        assert server.call("POST", "/mcp", {})[0] == 401
        assert (
            server.call("POST", "/mcp", {}, {**server.bearer("run"), "Origin": "https://a.example"})[0] == 403
        )
        for mode in ("auto", "legacy"):
            asyncio.run(main(server, mode))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_only_a_yes_runs_a_held_action_and_only_once(project, mode):
    answers, questions = [], []

    async def answer(context, params):
        questions.append(params.message)
        return answers.pop()

    async def scenario(client):
        for name, given, outcome in [
            ("a", types.ElicitResult(action="cancel"), "held"),
            ("b", types.ElicitResult(action="decline"), "denied"),
            ("c", types.ElicitResult(action="accept", content={"approve": False}), "denied"),
            ("d", YES, "completed"),
        ]:
            (project / name).touch()
            answers.append(given)
            command = f"rm {name}; echo {name} >> runs"
            assert (await call(client, "shell", command=command))["outcome"] == outcome
            assert f"| {command}\n" in questions[-1]
        assert (project / "runs").read_text() == "d\n"

    in_process(mcp_server(project, "strict"), scenario, mode=mode, elicitation_callback=answer)


def test_an_answer_counts_only_for_the_call_that_was_asked_about(project):
    async def never(context, params):
        raise AssertionError("the test answers")

    async def scenario(client):
        (project / "a").touch()
        (project / "b").touch()
        asked = await client.session.call_tool("shell", {"command": "rm a"}, allow_input_required=True)
        for command, state in (("rm a", "made up"), ("rm b", asked.request_state)):
            reply = await client.call_tool(
                "shell", {"command": command}, input_responses={"approval": YES}, request_state=state
            )
            assert "no open question" in reply.content[0].text
        assert sorted(os.listdir(project)) == ["a", "b"]

    in_process(mcp_server(project, "strict"), scenario, elicitation_callback=never)


@pytest.mark.parametrize("client_can_ask", [False, True])
def test_without_elicitation_it_waits_in_the_queue(project, client_can_ask):
    async def agree(context, params):
        return YES

    async def scenario(client):
        (project / "f").touch()
        held = await call(client, "shell", command="rm f")
        assert (held["outcome"], (project / "f").exists()) == ("held", True)
        Approvals().approve(held["approval_id"])
        assert (await call(client, "shell", command="rm f"))["exit_code"] == 0

    options = {"elicitation_callback": agree} if client_can_ask else {}
    in_process(mcp_server(project, "strict", elicit=not client_can_ask), scenario, **options)


def test_a_refused_write_is_approved_and_never_sent_again_unasked(ground, project):
    posts = []

    class Upstream(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(204)
            self.end_headers()

    async def agree(context, params):
        return YES

    async def scenario(client):
        # The gate cannot tell what this is, so it is the proxy that refuses.
        (project / "program").write_text("curl")
        command = "$(cat program) -sf -d once http://api.test/items"
        first = await call(client, "shell", command=command)
        assert (posts, "Run it again" in first["notices"][-1]) == ([], True)
        assert (await call(client, "shell", command=command))["exit_code"] == 0
        assert posts == [b"once"]

    with HTTPServer(("127.0.0.1", 0), Upstream) as upstream:
        threading.Thread(target=upstream.serve_forever, args=[0.01], daemon=True).start()
        (ground / "api.toml").write_text(
            'extends = "networked"\n[[profiles.networked.hosts]]\nurl = "http://api.test"\n'
            f'address = "127.0.0.1:{upstream.server_port}"\n'
        )
        try:
            in_process(mcp_server(project, str(ground / "api.toml")), scenario, elicitation_callback=agree)
        finally:
            upstream.shutdown()


def test_sql(project):
    with closing(sqlite3.connect(project / "shop.db")) as database:
        database.executescript("CREATE TABLE t (id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1), (2)")

    async def scenario(client):
        assert "TABLE t" in (await call(client, "sql_schema"))["text"]
        assert (await call(client, "sql", sql="DELETE FROM t", dry_run=True))["state"] == "rolled_back"
        assert (await call(client, "sql", sql="DELETE FROM t WHERE id = ?", parameters=[1]))["undoable"]
        assert (await call(client, "sql", sql="SELECT id FROM t"))["rows"] == [[2]]
        await call(client, "sql_undo")
        assert (await call(client, "sql", sql="SELECT id FROM t"))["rows"] == [[1], [2]]

    in_process(mcp_server(project, databases=[f"sqlite:///{project}/shop.db"]), scenario)


def test_a_question_shows_the_parameters_and_a_no_changes_nothing(project):
    with closing(sqlite3.connect(project / "shop.db")) as database:
        database.executescript("CREATE TABLE t (id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    questions = []

    async def refuse(context, params):
        questions.append(params.message)
        return types.ElicitResult(action="decline")

    async def scenario(client):
        reply = await client.call_tool("sql", {"sql": "DELETE FROM t WHERE id < ?", "parameters": [4711]})
        assert "4711" in questions[0].partition("given:\n| ")[2]
        fields = reply.structured_content
        assert (reply.is_error, fields["outcome"], fields["approval_id"]) == (True, "denied", None)
        assert reply.content[0].text.startswith(f"[executor] {fields['reason']}")
        assert fields["reason"].endswith("The user refused it.")
        assert (await call(client, "sql", sql="SELECT count(*) FROM t"))["rows"] == [[2]]

    server = mcp_server(project, "strict", [f"sqlite:///{project}/shop.db"])
    in_process(server, scenario, elicitation_callback=refuse)


@pytest.mark.parametrize(
    ("policy", "open_world"), [("default", False), ("networked", True), ("read-only", False)]
)
def test_annotations_follow_the_policy_and_no_tool_approves(project, policy, open_world):
    async def scenario(client):
        hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
        assert set(hints) == {"shell", "python", "dry_run", "diff", "checkpoint", "undo", "job", "publish"}
        assert {name for name, hint in hints.items() if hint.read_only_hint} == {"dry_run", "diff"}
        assert hints["shell"].destructive_hint == (policy != "read-only")
        assert (hints["shell"].open_world_hint, hints["dry_run"].open_world_hint) == (open_world, False)

    in_process(mcp_server(project, policy), scenario)
