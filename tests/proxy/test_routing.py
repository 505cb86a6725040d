"""Who may be reached: hosts, paths, addresses, proxies and profiles."""

import base64
import posixpath
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor import PolicyError
from executor.model.network import Origin, split_url
from executor.policy.network import Host
from executor.proxy import access
from executor.proxy.addresses import may_dial
from executor.proxy.refusal import RequestRefused
from executor.proxy.routes import Route, best_route
from tests.proxy.fixtures import BEARER
from tests.proxy.servers import Echo, company_proxy
from tests.support import eventually

NO_INDEXES = '[gate]\nexternal_read = "run"\nexternal_write = "ask"\n'


def test_what_is_not_listed_is_refused_before_its_name_is_resolved(rig, entry, serve, names):
    server = serve()
    client = rig(entry("http://api.test/v1", server)).grant()
    for url in (
        "http://other.test/v1",
        "http://api.test:81/v1",
        "http://api.test/v2",
        f"http://{server.address}/v1",
    ):
        assert client.status("GET", url) == 403
        assert client.last.unlisted
    assert client.status("POST", "http://api.test/v1/x", b"") == 403
    connection, status = client.tunnel("other.test:443")
    connection.close()
    assert (status, names.asked, server.connections) == (403, [], 0)
    assert client.status("GET", "http://API.test./v1/x") == 200


def test_an_empty_list_allows_nothing(rig):
    assert rig(start=NO_INDEXES).plan("make; curl https://api.test").profile == "isolated"


@pytest.mark.parametrize(
    ("path", "passes"),
    [("/v1", True), ("//v1//a", True), ("/%76%31/a", True), ("/v1/@a%2fb", True), ("/v1/a/../b", True),
     ("/v10", False), ("/v1/../x", False), ("/v1/%2e%2e/x", False), ("/v1/..%2fx", False), ("/v1/..;/x", False),
     ("/v1/..\\x", False), ("/v1/%252e%252e/x", False), ("/x/../v1", False), ("/v1%2fx", False),
     ("/v1/a%2fb/../../x", False), ("/x?/v1", False)],
)  # fmt: skip
def test_a_path_is_matched_in_canonical_form_and_sent_as_it_came(rig, entry, serve, path, passes):
    server = serve()
    rig(entry("http://api.test/v1", server)).grant().ask("GET", f"http://api.test{path}")
    assert server.seen == [f"GET {path}"] * passes


@given(
    st.lists(st.sampled_from(["v1", "x", "", ".", "..", "%2e%2e", "%2f", "..%2f", "..;", "\\.."]), max_size=6)
)
def test_a_matched_path_never_normalises_to_somewhere_else(segments):
    path = "/" + "/".join(segments)
    try:
        matched = best_route([Route(Host(url="http://a/v1"))], Origin("http", "a", 80), path)
    except RequestRefused:
        return
    for reading in (path, unquote(path)) if matched else ():
        assert (posixpath.normpath("/" + reading.lstrip("/")) + "/").startswith("/v1/")


@given(st.text("htps:/@\\.a1[]*?#%\n", max_size=12))
def test_a_url_is_split_as_the_standard_library_would_or_not_at_all(rest):
    if place := split_url(f"http://{rest}"):
        assert urlsplit(f"http://{rest}").hostname.rstrip(".") == place[0].host


def test_a_host_header_for_another_host_is_misdirected(rig, entry, serve):
    server = serve(names=["api.test"])
    client = rig(entry("https://api.test", server, BEARER)).grant("curl https://api.test")
    assert client.status("GET", "https://api.test/", headers={"Host": "other.test"}) == 421
    assert not server.connections
    client.ask("GET", "https://api.test/", headers={"Host": "API.test:443", "X-Forwarded-Host": "other.test"})
    assert "other.test" not in str(server.log[0].headers)


@pytest.mark.parametrize(
    "rest",
    [b"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
     b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
     b"Transfer-Encoding: gzip\r\n\r\n", b"Host: other.test\r\n\r\n", b"A: " + b"a" * 200_000],
    ids=range(5),
)  # fmt: skip
def test_a_request_that_could_be_framed_in_two_ways_is_refused(rig, entry, serve, rest):
    server = serve()
    client = rig(entry("http://api.test", server, 'reads = ["POST /*"]')).grant()
    with client.connect() as connection:
        connection.sendall(b"POST http://api.test/ HTTP/1.1\r\nHost: api.test\r\n" + rest)
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert not server.connections and not client.last.allowed


def test_each_request_on_a_connection_is_judged_and_a_chunked_one_is_reframed(rig, entry, serve):
    server = serve()
    client = rig(entry("http://api.test", server, 'reads = ["POST /search"]')).grant()
    head = b" HTTP/1.1\r\nHost: api.test\r\n"
    client.raw(
        b"POST http://api.test/search"
        + head
        + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n"
        b"GET http://api.test/b" + head + b"\r\nDELETE http://api.test/c" + head + b"\r\n"
    )
    assert (server.seen, server.log[0].body, server.connections) == (["POST /search", "GET /b"], b"ab", 1)
    assert [request.allowed for request in client.grant.take_requests()] == [True, True, False]


def test_a_private_address_needs_naming(rig, serve, names):
    server, table = serve(), "[[profiles.networked.hosts]]\n"
    url = f"http://inside.test:{server.server_address[1]}"
    names.known.add("inside.test")
    client = rig(f'{table}url = "{url}"').grant()
    assert (client.status("GET", f"{url}/"), server.connections) == (403, 0)
    assert "private = true" in client.last.reason
    names.asked.clear()
    assert rig(f'{table}url = "{url}"\nprivate = true').grant().status("GET", f"{url}/") == 200
    assert names.asked == ["inside.test"]


def test_the_table_of_addresses():
    # These are only looked up in the table. Nothing is dialled.
    public = ["1.2.3.4", "2a00::1", "::ffff:1.2.3.4", "64:ff9b::102:304"]
    private = ["127.0.0.1", "10.0.0.1", "100.64.0.1", "::1", "fd12::1", "::ffff:127.0.0.1", "64:ff9b::a00:1"]
    never = [
        "0.0.0.0",
        "169.254.1.1",
        "::ffff:169.254.1.1",
        "fe80::1",
        "::",
        "::7f00:1",
        "2002:7f00:1::",
        "224.0.0.1",
    ]
    for addresses, expected in ((public, (True, True)), (private, (False, True)), (never, (False, False))):
        assert {(may_dial(address, False), may_dial(address, True)) for address in addresses} == {expected}


def test_an_upstream_certificate_is_verified(rig, entry, serve):
    server = serve(names=["api.test"])
    untrusted = f'[[profiles.networked.hosts]]\nurl = "https://api.test"\naddress = "{server.address}"\n'
    for settings, url in (
        (untrusted, "https://api.test/"),
        (entry("https://b.test", server), "https://b.test/"),
    ):
        client = rig(settings).grant()
        assert client.status("GET", url) == 502 and "ca_file" in client.last.reason
    assert not server.log


def test_behind_a_proxy_that_wants_a_login(rig, entry, serve, monkeypatch):
    server = serve(names=["api.test"])
    proxy = serve(company_proxy({"api.test:443": server}))
    monkeypatch.setenv("ALL_PROXY", f"http://me:p%40ss@{proxy.address}")
    monkeypatch.setenv("NO_PROXY", ".direct.test")
    urls = ("https://api.test", "http://api.test", "https://barred.test", "http://a.direct.test")
    client = rig(*(entry(url, None) for url in urls)).grant()
    assert [client.status("GET", f"{url}/x") for url in urls] == [200, 200, 502, 502]
    assert proxy.seen == ["CONNECT api.test:443", "GET http://api.test/x", "CONNECT barred.test:443"]
    assert {a.headers["proxy-authorization"] for a in proxy.log} == {
        "Basic " + base64.b64encode(b"me:p@ss").decode()
    }
    assert "proxy-authorization" not in server.log[0].headers


def test_a_command_gets_only_the_host_that_it_names_and_where_that_redirects(rig, entry, serve):
    first = serve(lambda arrival: (302, {"Location": "http://b.test/file"}, b""))
    second = serve()
    settings = (
        entry("http://a.test", first),
        entry("http://b.test", second, BEARER),
        entry("http://c.test", second),
    )
    client = rig(*settings).grant("curl -L http://a.test")
    assert client.status("GET", "http://b.test/file") == 403 and not client.last.unlisted
    assert (client.status("GET", "http://a.test/"), second.seen) == (302, [])
    assert [client.status("GET", f"http://{name}.test/file") for name in "bc"] == [200, 403]
    assert "authorization" not in second.log[0].headers


def test_a_named_profile_has_its_own_rows_and_is_closed_to_unknown_code(rig, entry, serve):
    server = serve()
    rows = '[profiles.production]\nexternal_read = "ask"\nexternal_write = "deny"\n'
    made = rig(
        entry("http://a.test/test", server), rows, entry("http://a.test/live", server, profile="production")
    )
    plans = [made.plan(f"curl {words}") for words in ("a.test/test", "a.test/live", "-d x a.test/live")]
    assert [(plan.decision, plan.profile) for plan in plans[:2]] == [
        ("run", "networked"),
        ("ask", "production"),
    ]
    assert plans[2].decision == "deny" and "profiles.production.external_write" in plans[2].reason
    assert made.grant("make").status("GET", "http://a.test/live") == 403
    client = made.grant("curl a.test/live")
    assert [client.status(method, "http://a.test/live") for method in ("GET", "PUT")] == [200, 403]
    assert not client.last.approvable


def test_a_tunnel_is_one_approved_connection(rig, entry, serve):
    database = serve(kind=Echo)
    made = rig(entry("tcp://db.test:5432", database))
    assert made.plan("psql -h db.test -c 'select 1'").decision == "ask"
    assert "policy allow tcp://other.test:5432 " in made.plan("psql -h other.test -c 'drop table a'").reason
    client = made.grant("psql -h db.test -c 'select 1'")
    content = bytes(range(256)) * 20_000
    with client.connect(client.grant.listeners[0]) as connection, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (connection.sendall(content), connection.shutdown(socket.SHUT_WR)))
        assert b"".join(iter(lambda: connection.recv(1 << 16), b"")) == b"hello\n" + content
    assert client.last.writes
    assert client.raw(b"CONNECT db.test:5432 HTTP/1.1\r\nHost: db.test\r\n\r\n").startswith(b"HTTP/1.1 403")
    assert client.last.approvable and database.connections == 1


def test_another_protocol_does_not_pass_for_http(rig, entry, serve):
    server = serve(kind=Echo)
    client = rig(entry("http://api.test", server)).grant()
    client.raw(b"CONNECT api.test:80 HTTP/1.1\r\nHost: api.test\r\n\r\nSSH-2.0-OpenSSH\r\n\r\n")
    assert "tcp://" in client.last.reason and not server.connections


def test_a_websocket_needs_its_own_grant_and_an_approval(rig, entry, serve):
    def upgrade(connection):
        connection.sendall(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        connection.sendall(connection.recv(4).upper())

    server = serve(lambda arrival: upgrade)
    request = b"GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nping"
    assert b"websocket = true" in rig(entry("http://a.test", server)).grant().raw(request)
    made = rig(entry("http://a.test", server, "websocket = true"))
    client = made.grant()
    assert b" 403 " in client.raw(request) and not server.connections
    made.network.approve(client.last)
    assert client.raw(request).endswith(b"\r\n\r\nPING")


def test_two_hundred_connections_at_once_and_closing_ends_them(rig, entry, serve):
    server = serve()
    client = rig(entry("http://api.test", server)).grant()
    sessions = [client.session("http://api.test") for _ in range(200)]
    for session in sessions:
        session.request("GET", "http://api.test/")
    assert [session.getresponse().read() for session in sessions] == [b"fine"] * 200
    assert len(client.grant.take_requests()) == server.connections == 200
    client.grant.close()
    for connection in (*(session.sock for session in sessions), client.connect()):
        with connection:
            assert connection.recv(1) == b""
    eventually(lambda: not client.grant._peers.open)


@pytest.mark.parametrize(
    ("reply", "content"),
    [(b"HTTP/1.0 200 OK\r\n\r\nto the end", b"to the end"),
     (b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n", b"a"),
     (b"HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n", b"")],
)  # fmt: skip
def test_every_kind_of_response_ends_where_it_should(rig, entry, serve, reply, content):
    server = serve(lambda arrival: lambda connection: connection.sendall(reply))
    session = rig(entry("http://api.test", server)).grant().session("http://api.test")
    for _ in range(3):
        session.request("GET", "http://api.test/")
        assert session.getresponse().read() == content
    session.close()


def test_verification_fails_if_the_proxy_lets_all_through_or_nothing(rig, monkeypatch):
    def passes():
        return rig().network.checks({})[0].status == "passed"

    assert passes()
    monkeypatch.setattr(access, "best_route", lambda routes, *_: routes[0])
    assert not passes()
    monkeypatch.setattr(access, "best_route", lambda *_: None)
    assert not passes()


@pytest.mark.parametrize(
    ("settings", "words"),
    [('[[profiles.networked.hosts]]\nurl = "https://me:pw@a.test"', "no user, password"),
     ('[[profiles.networked.hosts]]\nurl = "tcp://a.test"', "write a URL"),
     (f'[[profiles.networked.hosts]]\nurl = "tcp://a.test:1"\n{BEARER}', "remove credential"),
     ('[[profiles.networked.hosts]]\nurl = "http://a"\ncredential = { env = "A", file = "/b" }', "exactly one"),
     ('[[profiles.networked.hosts]]\nurl = "http://a"\naddress = "b"', "a host and a port"),
     ('[[profiles.netwroked.hosts]]\nurl = "http://a"', "too like networked"),
     ('[[profiles.deploy.hosts]]\nuri = "http://a"', "uri: unknown key"),
     ('[sandbox]\npass_variables = ["A"]\n[[profiles.b.hosts]]\nurl = "http://a"\ncredential.env = "A"', "holds a"),
     ("[profiles.isolated]", "cannot name a profile")],
)  # fmt: skip
def test_a_bad_entry_is_named(rig, settings, words):
    with pytest.raises(PolicyError, match=words):
        rig(settings)
