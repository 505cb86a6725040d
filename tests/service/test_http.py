import base64
import json
import os
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jsonschema
import psutil
import pytest
from openapi_spec_validator import validate

from executor import InputError
from executor.service.config import ServiceConfig
from tests.contracts.test_ports import free_port
from tests.service.helper import cli, started
from tests.support import eventually, marker, sleepers

BOX = "/v1/sandboxes/box"


@pytest.fixture(scope="module")
def server(ground):
    (ground / "data").mkdir()
    with closing(sqlite3.connect(ground / "data/shop.db")) as database:
        database.executescript("CREATE TABLE t (id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    (ground / "hiding.toml").write_text('[workspace]\nhide = ["private"]\n')
    policies = ["--policy", "default", "--policy", "strict", "--policy", ground / "hiding.toml"]
    limits = ["--max-calls", 3, "--max-sandboxes", 4, "--database", f"shop=sqlite:///{ground}/data/shop.db"]
    with started("serve", "--root", ground / "projects", *policies, *limits) as server:
        yield server


@pytest.fixture(scope="module")
def workspace(server, ground):
    """That of the sandbox `box`, which stays open."""
    (ground / "projects/shared").mkdir()
    server.ok("PUT", BOX, {"workspace": str(ground / "projects/shared")})
    # The first command is told that its shell is new.
    server.run("box", "true")
    return ground / "projects/shared"


def test_every_operation_answers_as_the_schema_says(server, workspace):
    schema = server.ok("GET", "/openapi.json")
    validate(schema)
    published = schema["components"]["schemas"]
    assert {"Result", "Run", "Opening"} <= published.keys()
    assert all(each["title"] == name for name, each in published.items())
    assert "description" not in published["ChangeKind"]
    unused = {(method.upper(), path) for path, methods in schema["paths"].items() for method in methods}

    def call(method, route, body=None, query="", name="box", id="", headers=None):
        answer = server.ok(method, route.format(name=name, id=id, port=id) + query, body, headers)
        unused.discard((method, route))
        content = schema["paths"][route][method.lower()]["responses"]["200"]["content"]
        if not isinstance(answer, bytes):
            jsonschema.validate(answer, {**content["application/json"]["schema"], **schema})
        return answer

    box, database, approver = "/v1/sandboxes/{name}", "/v1/databases/{name}", server.bearer("approve")
    assert call("GET", "/health")["status"] == "ok"
    assert call("PUT", box)["workspace"] == call("GET", "/v1/sandboxes")["sandboxes"][0]["workspace"]
    made = call("POST", f"{box}/run", {"command": "cat > made", "stdin": "one\n"})
    assert (made["status"], made["contained"], made["summary"]) == (0, True, "1 created")
    assert "+one" in call("GET", f"{box}/diff", query=f"?id={made['id']}")["text"]
    assert call("GET", f"{box}/log")["entries"][0]["id"] == made["id"]
    assert call("POST", f"{box}/undo")["undoes"] == [made["id"]]
    assert call("POST", f"{box}/checkpoint", {"name": "start"})["kind"] == "checkpoint"
    call("POST", f"{box}/run", {"command": "touch kept gone"})
    assert "b/kept" in call("GET", f"{box}/diff", query="?id=start..")["text"]
    call("POST", f"{box}/undo", {"id": "start", "back_to": True, "paths": ["gone"]})
    assert (workspace / "kept").exists() and not (workspace / "gone").exists()
    assert "+x" in call("POST", f"{box}/run", {"command": "echo x > made", "mode": "dry_run"})["diff"]
    assert not (workspace / "made").exists()
    call("PUT", f"{box}/file", b"\xff\0", "?path=a%20b")
    assert call("GET", f"{box}/file", query="?path=a%20b") == b"\xff\0" == (workspace / "a b").read_bytes()
    assert call("POST", f"{box}/python", {"code": "6 * 7"})["stdout"] == "42\n"
    assert call("POST", f"{box}/plan", {"command": "sudo ls"})["decision"] == "deny"
    assert call("GET", f"{box}/verify")["passed"]
    server.run("box", "sleep 60 &")
    job = call("GET", f"{box}/jobs")["jobs"][-1]["id"]
    assert call("POST", box + "/jobs/{id}/read", id=job) == {"text": ""}
    call("DELETE", box + "/jobs/{id}", id=job)
    port = free_port()
    call("PUT", box + "/ports/{port}", id=port)
    assert str(port) in json.dumps(call("GET", f"{box}/ports"))
    call("DELETE", box + "/ports/{port}", id=port)
    call("POST", f"{box}/interrupt")
    call("POST", f"{box}/restart")
    assert "TABLE t" in call("GET", f"{database}/schema", name="shop")["text"]
    call("POST", f"{database}/run", {"sql": "DELETE FROM t WHERE id = ?", "parameters": [1]}, name="shop")
    call("POST", f"{database}/undo", name="shop")
    assert call("POST", f"{database}/run", {"sql": "SELECT * FROM t"}, name="shop")["rows"] == [[1], [2]]
    held = server.run("box", f"rm -rf {workspace}")["approval_id"]
    assert held in [each["id"] for each in call("GET", "/v1/approvals", headers=approver)["approvals"]]
    assert (
        call("POST", "/v1/approvals/{id}", {"approve": False}, id=held, headers=approver)["state"]
        == "rejected"
    )
    call("PUT", box, {"workspace": str(workspace)}, name="brief")
    call("DELETE", box, name="brief")
    assert b'executor_actions_total{outcome="held"} 1\n' in call("GET", "/metrics")
    assert not unused


def test_output_streams_before_the_command_ends(server, workspace):
    command = r"printf 'a\303'; until [ -e go ]; do sleep 0.01; done; printf '\251'; echo e >&2; exit 3"
    with closing(server.send("POST", f"{BOX}/run", {"command": command, "stream": "text"})) as connection:
        answer = connection.getresponse()
        assert json.loads(answer.readline()) == {"event": "stdout", "data": "a"}
        (workspace / "go").touch()
        *events, last = map(json.loads, answer)
    assert sorted((event["event"], event["data"]) for event in events) == [("stderr", "e\n"), ("stdout", "é")]
    assert last["result"]["exit_code"] == 3


def test_a_stream_is_exact_and_has_no_limit(server, workspace):
    data = os.urandom(3 << 20)
    request = {"command": "cat", "stream": "base64", "stdin_base64": base64.b64encode(data).decode()}
    events = map(json.loads, server.ok("POST", f"{BOX}/run", request).splitlines())
    assert b"".join(base64.b64decode(event.get("data", "")) for event in events) == data


@pytest.mark.parametrize("more", [{}, {"stream": "text"}, {"stream": "text", "mode": "background"}])
def test_a_caller_that_leaves_kills_its_command(server, workspace, more):
    duration = marker()
    with closing(server.send("POST", f"{BOX}/run", {"command": f"sleep {duration}; true", **more})):
        eventually(lambda: sleepers(duration))
    eventually(lambda: not sleepers(duration))
    assert server.run("box", "echo alive")["stdout"] == "alive\n"


def test_overload_is_refused_while_the_sandbox_is_still_busy(server, workspace):
    duration = marker()
    waiting = [server.send("POST", f"{BOX}/run", {"command": f"sleep {duration}"}) for _ in range(3)]
    eventually(lambda: server.ok("GET", "/v1/sandboxes")["sandboxes"][0]["calls"] == 3)
    status, answer = server.call("POST", f"{BOX}/run", {"command": "touch overloaded"})
    assert (status, answer["error"]) == (503, "Overloaded")
    for connection in waiting:
        connection.close()
    eventually(lambda: server.ok("GET", "/v1/sandboxes")["sandboxes"][0]["calls"] == 0)
    assert not sleepers(duration)
    assert not (workspace / "overloaded").exists()


def test_closing_ends_a_call_whose_reader_has_stalled(server, project):
    request = {"command": "yes", "stream": "text", "open": {"workspace": str(project)}}
    with closing(server.send("POST", "/v1/sandboxes/stalled/run", request)) as connection:
        answer = connection.getresponse()
        while b"stdout" not in answer.readline():
            pass
        time.sleep(0.2)
        server.ok("DELETE", "/v1/sandboxes/stalled")
        assert json.loads(answer.read().splitlines()[-1])["error"] == "Conflict"


def stalled(server, name, project, **more):
    """A call of `yes` whose reader has stopped. Gives the connection and its answer."""
    request = {"command": "yes", "stream": "text", "open": {"workspace": str(project)}, **more}
    connection = server.send("POST", f"/v1/sandboxes/{name}/run", request)
    answer = connection.getresponse()
    while b"stdout" not in answer.readline():
        pass
    return connection, answer


def test_a_stalled_reader_holds_up_other_callers_only_until_its_timeout(server, project):
    connection, answer = stalled(server, "paused", project, timeout=3)
    with closing(connection):
        try:
            request = {"command": "echo next", "stream": "text"}
            events = server.ok("POST", "/v1/sandboxes/paused/run", request).splitlines()
        finally:
            server.ok("DELETE", "/v1/sandboxes/paused")
        told = [event.get("data") for event in map(json.loads, events)]
        assert (told[0], told[-2]) == ("Waiting for an earlier call on sandbox paused", "next\n")
        *output, last = map(json.loads, answer)
    assert last["result"]["outcome"] == "timed_out"
    assert sum(len(event["data"]) for event in output) < 64 << 20


def test_interrupt_frees_a_sandbox_from_a_stalled_reader(server, project):
    connection, answer = stalled(server, "paused", project)
    with closing(connection):
        try:
            time.sleep(0.3)
            server.ok("POST", "/v1/sandboxes/paused/interrupt")
            assert server.run("paused", "echo next")["stdout"] == "next\n"
        finally:
            server.ok("DELETE", "/v1/sandboxes/paused")
        assert json.loads(answer.read().splitlines()[-1])["result"]["interrupted"]


def test_callers_get_only_what_is_offered(server, ground, workspace, project):
    (project / ".git").mkdir()
    (ground / "projects/.hidden").mkdir()
    (ground / "projects/link").symlink_to(ground / "data")
    elsewhere = [
        "data",
        "projects",
        "projects/link",
        "projects/.hidden",
        "projects/../data",
        project / ".git",
    ]
    refused = [{"workspace": str(ground / path)} for path in elsewhere]
    wider = [
        {"policy": "networked"},
        {"runtime": "docker"},
        {"image": "other"},
        {"caller": f"{project}/.venv"},
    ]
    for opening in refused + [{"workspace": str(project), **each} for each in wider]:
        assert server.call("PUT", "/v1/sandboxes/new", opening)[0] == 403, opening
    for opening in ({"workspace": str(project)}, {"policy": "strict"}):
        assert server.call("POST", f"{BOX}/run", {"command": "true", "open": opening})[0] == 409
    assert [each["name"] for each in server.ok("GET", "/v1/sandboxes")["sandboxes"]] == ["box"]


def test_a_policy_that_one_sandbox_could_rewrite_for_another_is_refused(ground, project):
    (project / "policy.toml").write_text("")
    with pytest.raises(InputError, match="could rewrite this policy"):
        ServiceConfig.checked([], [str(ground / "projects")], [str(project / "policy.toml")], "auto", None)


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        (f"POST {BOX}/run", b"{", 400, "not valid JSON"),
        (f"POST {BOX}/run", {}, 400, "command: Field required"),
        (f"POST {BOX}/run", {"command": "ls", "approve": True}, 400, "approve: Extra"),
        (f"POST {BOX}/run", {"command": "ls", "timeout": 1e6, "stream": "text"}, 400, "limits.seconds"),
        (f"POST {BOX}/run", {"command": "\ud800"}, 400, "Unicode"),
        (f"POST {BOX}/run", {"command": "ls", "stdin_base64": "?"}, 400, "not base64"),
        ("POST /v1/sandboxes/none/run", {"command": "ls"}, 404, "no sandbox is called none"),
        ("PUT /v1/sandboxes/-a", {}, 400, "cannot be a name"),
        ("PUT /v1/sandboxes/a", {}, 400, "name a workspace"),
        ("PUT /v1/sandboxes/a", {"workspace": "here"}, 400, "absolute"),
        ("PUT /v1/sandboxes/a", {"workspace": "/\ud800"}, 400, "absolute"),
        (f"GET {BOX}/file", None, 400, "parameter path"),
        (f"GET {BOX}/file?path=absent", None, 404, "absent"),
        (f"DELETE {BOX}/jobs/x", None, 400, "a number"),
        ("POST /v1/databases/other/run", {"sql": "SELECT 1"}, 404, "shop"),
        ("GET /v2", None, 404, "openapi.json"),
    ],
)
def test_bad_requests_name_their_cause(server, workspace, route, body, status, cause):
    got, answer = server.call(*route.split(), body)
    assert got == status
    assert cause in answer["message"]


def test_a_body_past_the_limit_is_refused_unread(server):
    assert server.call("POST", f"{BOX}/run", b"", {"Content-Length": str(1 << 30)})[0] == 413


def test_approving_takes_its_own_token_and_lets_one_run(server, project):
    (project / "f").touch()
    opening = {"workspace": str(project), "policy": "strict"}
    held = server.run("strict", "rm f", open=opening)
    assert (held["outcome"], held["status"]) == ("held", 75)
    path = f"/v1/approvals/{held['approval_id']}"
    for headers in ({}, server.bearer("run")):
        assert server.call("POST", path, {"approve": True}, headers)[0] == 401
    assert server.run("strict", "rm f")["outcome"] == "held"
    server.ok("POST", path, {"approve": True, "by": "reviewer"}, server.bearer("approve"))
    assert server.run("strict", "rm f")["status"] == 0
    (project / "f").touch()
    assert server.run("strict", "rm f")["outcome"] == "held"
    server.ok("DELETE", "/v1/sandboxes/strict")


def test_the_socket_and_tokens_are_private_and_not_in_the_sandbox(server, workspace):
    paths = [server.address, server.facts["run_token_file"], server.facts["approve_token_file"]]
    assert {stat.S_IMODE(os.stat(path).st_mode) for path in paths} == {0o600}
    seen = server.run("box", f"ls -d {' '.join(paths)} {workspace}")
    assert seen["stdout"] == f"{workspace}\n"
    refusal = cli("serve", "--workspace", workspace, "--socket", workspace / "s")
    assert (refusal.returncode, "would lie in a workspace" in refusal.stderr) == (125, True)


def test_a_diff_leaves_out_what_the_policy_hides(server, ground, project):
    (project / "private").mkdir()
    (project / "private/plans").write_text("old plans\n")
    request = {
        "command": "echo waiting; until [ -e go ]; do sleep 0.01; done; echo public > open",
        "open": {"workspace": str(project), "policy": str(ground / "hiding.toml")},
        "stream": "text",
    }
    with closing(server.send("POST", "/v1/sandboxes/hiding/run", request)) as connection:
        answer = connection.getresponse()
        while b"waiting" not in answer.readline():
            pass
        (project / "private/plans").write_text("new plans\n")
        (project / "go").touch()
        answer.read()
    diff = server.ok("GET", "/v1/sandboxes/hiding/diff")["text"]
    server.ok("DELETE", "/v1/sandboxes/hiding")
    assert "+public" in diff
    assert "new plans" not in diff


def test_sandboxes_at_once_keep_apart_and_leave_nothing(server, ground, workspace):
    process = psutil.Process(server.process.pid)

    def held():
        # asyncio keeps its own few threads.
        return {child.pid for child in process.children()}, process.num_fds(), process.num_threads()

    def use(number):
        folder = ground / f"projects/many-{number}"
        folder.mkdir()
        server.run(folder.name, f"X={number}; touch /tmp/mark-$X", open={"workspace": str(folder)})
        return server.run(folder.name, "echo $X $PWD /tmp/mark-*")["stdout"].split()

    # The first flush of a journal comes a moment after its sandbox opens, and SQLite keeps that descriptor.
    eventually(lambda: sum(file.path.endswith("/journal.db") for file in process.open_files()) > 1)
    children, descriptors, threads = held()
    with ThreadPoolExecutor(3) as callers:
        answers = list(callers.map(use, range(3)))
    assert answers == [[str(n), f"{ground}/projects/many-{n}", f"/tmp/mark-{n}"] for n in range(3)]
    assert server.call("PUT", "/v1/sandboxes/fifth", {"workspace": str(workspace)})[0] == 503
    for number in range(3):
        server.ok("DELETE", f"/v1/sandboxes/many-{number}")
    eventually(lambda: (now := held())[0] == children and now[1] <= descriptors and now[2] <= threads)


def test_run_name_uses_the_running_service(server, workspace):
    server.run("box", "SHARED=yes")
    assert cli("run", "--name", "box", "echo $SHARED").stdout == "yes\n"


def test_tcp_checks_token_host_and_origin_closes_the_idle_and_ends_cleanly(project):
    options = ["--idle", 0.3, "--allow-host", "box.example", "--allow-origin", "https://app.example"]
    with started("serve", "--workspace", project, "--http", 0, *options) as server:
        token, request = server.bearer("run"), {"command": "touch ran", "open": {}}
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer é"}, 401),
            (server.bearer("approve"), 401),
            ({**token, "Host": "other.example"}, 403),
            ({**token, "Origin": "https://other.example"}, 403),
        ]:
            assert server.call("POST", f"{BOX}/run", request, headers)[0] == status
        assert not (project / "ran").exists()
        assert (server.call("GET", "/health")[0], server.call("GET", "/metrics")[0]) == (200, 401)
        server.ok(
            "POST", f"{BOX}/run", request, {**token, "Host": "box.example:1", "Origin": "https://app.example"}
        )
        eventually(lambda: server.ok("GET", "/v1/sandboxes", headers=token) == {"sandboxes": []})

        duration = marker()
        with closing(
            server.send("POST", f"{BOX}/run", {**request, "command": f"sleep {duration}"}, token)
        ) as call:
            eventually(lambda: sleepers(duration))
            time.sleep(0.5)
            assert sleepers(duration), "a busy sandbox is not idle"
            server.process.terminate()
            assert call.getresponse().status == 409
        assert server.process.wait(20) == 0
        assert not sleepers(duration)
