"""Reads and writes on the wire, and what an approval covers."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from executor import InputError
from executor.model.network import Permit
from executor.proxy import messages
from tests.proxy.fixtures import BEARER

JSON = {"Content-Type": "application/json"}
URL = "http://api.test"


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def made(rig, entry, server):
    return rig(entry(URL, server))


def query(text, **more):
    return json.dumps({"query": text, **more}).encode()


READS = [
    ("GET", "/a?b=c", None, {}),
    ("HEAD", "/a", None, {}),
    ("OPTIONS", "/a", None, {}),
    ("GET", "/graphql?query=%7Ba%7D", None, {}),
    ("POST", "/graphql", query('query Q { a(b: "mutation { x }") ...F } fragment F on T { c }'), JSON),
    ("POST", "/graphql", b"[%s]" % query("# mutation\n{ a }", variables={}), JSON),
]
WRITES = [
    *((method, "/a", b"", {}) for method in ("POST", "PUT", "PATCH", "DELETE", "TRACE", "PURGE", "get")),
    ("GET", "/a", b"a body", {}),
    ("GET", "/a", None, {"X-HTTP-Method-Override": "DELETE"}),
    ("GET", "/a?%5Fmethod=delete", None, {}),
    ("GET", "/graphql?query=mutation%7Ba%7D", None, {}),
    ("POST", "/graphql", query("mutation { a }"), JSON),
    ("POST", "/graphql", query("query A { a } ,mutation B { b }", operationName="B"), JSON),
    ("POST", "/graphql", query("subscription { a }"), JSON),
    ("POST", "/graphql", query("{ a"), JSON),
    ("POST", "/graphql", query("{a" * 5000), JSON),
    ("POST", "/graphql", b"[%s, %s]" % (query("{ a }"), query("mutation { a }")), JSON),
    ("POST", "/graphql", b'{"query": "mutation { a }", "query": "{ a }"}', JSON),
    ("POST", "/graphql", query("{ a }", extensions={"persistedQuery": {}}), JSON),
    ("POST", "/graphql?query=mutation%7Ba%7D", query("{ a }"), JSON),
    ("POST", "/graphql", query("{ a }"), {}),
    ("POST", "/hooks/deploy/graphql", query("{ a }"), JSON),
    ("POST", "/hooks/git-upload-pack", b"0000", {"Content-Type": "application/x-git-upload-pack-request"}),
    ("POST", "/-/npm/v1/security/advisories/bulk", b"{}", JSON),
]


def test_reads_pass_and_all_else_is_held(made, server):
    client = made.grant()
    for method, path, body, headers in WRITES:
        assert client.status(method, URL + path, body, headers) == 403, (method, path, body)
        assert client.last.approvable
    assert not server.connections
    for method, path, body, headers in READS:
        assert client.status(method, URL + path, body, headers) == 200, (method, path, body)
        assert not client.last.writes


ORDERS = (
    *("/users/7/delete", "/users/7/%72emove/", "/job/a/doDelete", "/api/chat.postMessage?text=a"),
    *("/bot/sendMessage", "/Delete_User.php?id=7", "/api.php?id=7&action=purge"),
)
LOOKALIKES = ("/posts", "/updates", "/deleted", "/delete/7/log", "/icons/delete.png", "/search?q=delete")


@pytest.mark.parametrize("standing", [BEARER, "private = true"])
def test_a_get_that_gives_an_order_is_a_write(rig, entry, server, standing):
    made = rig(entry(URL, server, standing, 'reads = ["GET /manual/*"]'))
    client = made.grant(f"curl {URL}")
    assert {client.status("GET", URL + path) for path in ORDERS} == {403} and not server.connections
    made.network.approve(client.last)
    assert [client.status("GET", URL + ORDERS[-1]) for _ in range(2)] == [200, 403]
    assert {client.status("GET", URL + path) for path in (*LOOKALIKES, "/manual/delete")} == {200}


@pytest.mark.parametrize("lines", [(), (BEARER, 'preset = "npm-registry"')])
def test_a_public_page_or_a_package_may_be_named_like_an_order(rig, entry, server, lines):
    assert rig(entry(URL, server, *lines)).grant().status("GET", f"{URL}/destroy") == 200


def test_an_approval_is_for_that_request_alone_and_survives_being_saved(made, server):
    client, asked = made.grant(), ("PUT", f"{URL}/a?b=1", b"one", {"If-Match": "1"})
    client.ask(*asked)
    made.network.approve(Permit.from_dict(json.loads(json.dumps(client.last.to_dict()))["permit"]))
    client = made.grant()
    for index, other in enumerate(("POST", f"{URL}/a?b=2", b"two", {})):
        assert client.status(*asked[:index], other, *asked[index + 1 :]) == 403
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: client.status(*asked), range(8))) == [200] + [403] * 7
    assert server.seen == ["PUT /a?b=1"]
    with pytest.raises(InputError, match="version"):
        Permit.from_dict({"version": 2})


def test_an_approval_expires(made, monkeypatch):
    client, now = made.grant(f"curl -X PUT {URL}/a"), time.time()
    client.ask("DELETE", f"{URL}/b")
    made.network.approve(client.last)
    monkeypatch.setattr(time, "time", lambda: now + made.policy.limits.approval_seconds + 60)
    assert [client.status("PUT", f"{URL}/a"), client.status("DELETE", f"{URL}/b")] == [403, 403]


def test_a_commands_approval_is_bound_to_its_words_and_its_grant(made, server, project):
    (project / "body.txt").write_text("a=1\n")
    for command in (f"curl -d a=1 {URL}/a", f"curl -sXPOST --data @body.txt {URL}/a"):
        other, client = made.grant(), made.grant(command)
        assert other.status("POST", f"{URL}/a", b"a=1") == 403
        for method, path, body in (("PUT", "/a", b"a=1"), ("POST", "/b", b"a=1"), ("POST", "/a", b"a=2")):
            assert client.status(method, URL + path, body) == 403
        assert [client.status("POST", f"{URL}/a", b"a=1") for _ in range(2)] == [200, 403]
    assert len(server.log) == 2


def test_a_write_that_the_text_does_not_tell_is_asked_about_only_once_more(made):
    command = 'curl -d x "http://api.test/$RANDOM_PART$(cat f)"'
    assert made.plan(command).decision == "ask"
    client = made.grant(command)
    assert client.status("POST", f"{URL}/7", b"x") == 403
    made.network.approve(client.last)
    assert made.plan(command).decision == "run"
    assert made.grant(command).status("POST", f"{URL}/7", b"x") == 200
    assert made.plan(command).decision == "ask"


def test_a_large_form_passes_with_a_new_boundary(made, server):
    def upload(client, boundary, name="a"):
        body = f"--{boundary}\r\nname={name}\r\n\r\n{'x' * 3_000_000}\r\n--{boundary}--\r\n".encode()
        return client.status(
            "POST", f"{URL}/up", body, {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        )

    client = made.grant()
    upload(client, "first")
    made.network.approve(client.last)
    assert [upload(client, "second", "b"), upload(client, "third")] == [403, 200]
    assert len(server.log[0].body) > 3_000_000


def test_a_body_past_the_limit_is_refused_at_once(made):
    head = f"PUT {URL}/a HTTP/1.1\r\nHost: api.test\r\nContent-Length: {messages.MAX_HELD_BYTES + 1}\r\n\r\n"
    assert made.grant().raw(head.encode()).startswith(b"HTTP/1.1 413")


def test_a_write_with_no_answer_is_not_sent_again(rig, entry, serve):
    server = serve(lambda arrival: lambda connection: None)
    client = rig(entry(URL, server)).grant(f"curl -X PUT {URL}/a")
    assert client.status("PUT", f"{URL}/a") == 502 and "may or may not" in client.last.reason
    assert (client.status("PUT", f"{URL}/a"), server.seen) == (403, ["PUT /a"])


def test_an_approval_outlasts_a_host_that_could_not_be_reached(rig, entry, server, names):
    url = f"http://late.test:{server.server_address[1]}"
    client = rig(entry(url, None, "private = true")).grant(f"curl -X PUT {url}/a")
    assert client.status("PUT", f"{url}/a") == 502
    names.known.add("late.test")
    assert client.status("PUT", f"{url}/a") == 200


def test_where_writes_run_unasked_unknown_code_still_only_reads(rig, entry, server):
    made = rig('[gate]\nexternal_write = "run"\n', entry(URL, server))
    assert [made.grant(command).status("PUT", f"{URL}/b") for command in (f"curl -d x {URL}", "make")] == [
        200,
        403,
    ]


@pytest.mark.parametrize("words", ["wget --post-data=x", "wget --method=POST", "http POST"])
def test_other_clients_approvals_are_bound_to_method_and_url(made, words):
    client = made.grant(f"{words} {URL}/a")
    tries = (("PUT", "/a"), ("POST", "/b"), ("POST", "/a"))
    assert [client.status(method, URL + path, b"x") for method, path in tries] == [403, 403, 200]
