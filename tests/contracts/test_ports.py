"""Published ports, the host's services, and programs that ignore proxy variables."""

import asyncio
import hashlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import executor
from executor.policy.load import load_policy
from executor.util.ports import listen_on_loopback, mark_as_own
from tests.proxy.fixtures import NETWORKED, company_ca, entry, names, own_settings, serve  # noqa: F401
from tests.proxy.servers import Echo
from tests.support import eventually, ok, told, write

# ruff: noqa: F811

on_the_host = pytest.mark.parametrize("runtime", ["bubblewrap"])
RELAYED = '[sandbox]\nobserver = "guest"\n'
ECHO = """\
import socket, sys, threading
address, port = sys.argv[1], int(sys.argv[2])
server = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
open("/tmp/ready", "w").close()
def echo(client):
    with client:
        while data := client.recv(1 << 16):
            client.sendall(data)
while True:
    threading.Thread(target=echo, args=[server.accept()[0]]).start()
"""


def free_port():
    listeners = listen_on_loopback(0)
    port = listeners[0].getsockname()[1]
    for listener in listeners:
        listener.close()
    return port


def service(port, profile="networked"):
    return f"[[profiles.{profile}.services]]\nport = {port}\n"


def start_echo(box, port, address="127.0.0.1"):
    box.write_file("echo.py", ECHO)
    wait = "until [ -e /tmp/ready ]; do sleep 0.01; done"
    return box.run(f"rm -f /tmp/ready; python3 echo.py {address} {port} & {wait}", timeout=30)


def connect(port, address="127.0.0.1"):
    client = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    client.settimeout(30)
    try:
        client.connect((address, port))
    except OSError:
        client.close()
        raise
    return client


def echoed(port, data=b"ping", address="127.0.0.1"):
    with connect(port, address) as client, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(lambda: b"".join(iter(lambda: client.recv(1 << 16), b"")))
        try:
            client.sendall(data)
            client.shutdown(socket.SHUT_WR)
            return answer.result()
        except OSError:
            return b""


def checks(result):
    return {check.name: check.observed for check in result.verification.checks}


@pytest.mark.parametrize("address", ["127.0.0.1", pytest.param("::1", marks=pytest.mark.local), "0.0.0.0"])
def test_a_server_is_published_after_it_has_started(box, address):
    port = free_port()
    assert start_echo(box, port, address).contained
    assert box.publish(port) == port == box.publish(port) and box.published == {port: port}
    assert [echoed(port, address=outer) for outer in ("127.0.0.1", "::1")] == [b"ping"] * 2
    result = box.run("true")
    assert result.verified and not result.contained
    assert f"{port} at port {port} of 127.0.0.1" in checks(result)["published ports"]
    assert checks(result)["interfaces"].split(", ")[0] == "lo"
    with connect(port) as held:
        held.sendall(b"x")
        assert held.recv(1) == b"x"
        box.unpublish(port)
        assert held.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        connect(port)
    assert box.run("true").contained


@pytest.mark.parametrize("transport", ["[sandbox]\n", RELAYED])
def test_the_policys_port_outlasts_a_restart_and_closes_with_the_sandbox(open_box, transport):
    port, data = free_port(), os.urandom(6 << 20)
    box = open_box(settings=f'extends = "default"\n{transport}publish = [{port}]\n')
    assert echoed(port) == b""
    assert "publish" not in told(start_echo(box, port))
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda _: hashlib.sha256(echoed(port, data)).digest(), range(4))
        assert ok(box, "echo meanwhile") == "meanwhile\n"
        assert list(answers) == [hashlib.sha256(data).digest()] * 4
    box.restart()
    assert echoed(port) == b""
    start_echo(box, port)
    assert echoed(port) == b"ping"
    box.close()
    with pytest.raises(ConnectionRefusedError):
        connect(port)


@on_the_host
def test_a_port_that_the_person_uses_stays_theirs(open_box, serve):
    theirs = serve(kind=Echo)
    port = theirs.server_address[1]
    box = open_box(settings=f'extends = "default"\n[sandbox]\npublish = [{port}]\n')
    outer = box.published[port]
    assert outer != port and f"localhost:{outer}" in told(box.run("true"))
    start_echo(box, port)
    assert (echoed(outer), theirs.connections, echoed(port)) == (b"ping", 0, b"hello\nping")


@on_the_host
def test_a_low_port_can_be_served_and_the_hosts_own_setting_stays(box):
    setting = "/proc/sys/net/ipv4/ip_unprivileged_port_start"
    with open(setting) as before:
        value = before.read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("executor.proxy.publishing._listen", lambda wanted: listen_on_loopback(0))
        outer = box.publish(80)
    start_echo(box, 80)
    with open(setting) as after:
        assert (echoed(outer), after.read()) == (b"ping", value)


@on_the_host
def test_bad_ports_are_refused(box, policy_file):
    for port in (0, 65536, "3000", True, 30.0, None):
        with pytest.raises(executor.InputError, match="whole number"):
            box.publish(port)
    with pytest.raises(executor.InputError, match="not published"):
        box.unpublish(3000)
    for text, cause in [
        ('[sandbox]\npublish = ["3000"]\n', "publish"),
        (service(70000), "port"),
        ("[sandbox]\npublish = [6379]\n" + service(6379), "both published and a service"),
        (service(6379) + '[[profiles.networked.hosts]]\nurl = "tcp://localhost:6379"\n', "both a service"),
        ('[profiles.live]\nexternal_write = "deny"\n' + service(6379, "live"), "cannot be told apart"),
    ]:
        with pytest.raises(executor.PolicyError, match=cause):
            load_policy(policy_file('extends = "default"\n' + text))


@on_the_host
def test_the_async_front_publishes(project, runtime):
    async def main(port):
        async with executor.AsyncSandbox(project, runtime=runtime) as box:
            assert await box.publish(port) == port and box.published == {port: port}
            assert not (await box.run("true")).contained

    asyncio.run(main(free_port()))


@on_the_host
def test_the_proxys_port_is_no_way_in(open_box, entry, serve):
    api = serve()
    box = open_box(settings=NETWORKED + entry("http://api.test", api))
    proxy = int(ok(box, "curl -s http://api.test >/dev/null; echo ${http_proxy##*:}"))
    outer = box.publish(proxy)
    answers = []
    box.run(
        "curl -s http://api.test >/dev/null; echo now; sleep 0.3",
        on_output=lambda *_: answers.append(echoed(outer, b"GET http://api.test/in HTTP/1.0\r\n\r\n")),
    )
    assert answers == [b""] and api.seen == ["GET /"] * 2


def test_a_server_that_is_not_published_is_told_of_once(box):
    assert "executor policy allow --publish 3000" in told(start_echo(box, 3000))
    assert "3000" not in told(box.run("false"))
    stopped = box.run("python3 -c \"import socket; socket.create_server(('', 3001)).accept()\"", timeout=3)
    assert stopped.outcome == "timed_out" and "--publish 3001" in told(stopped)


# Some engines give a sandbox no IPv6.
CLIENT = "import socket\nv6 = '::1' if open('/proc/net/if_inet6').read() else 'localhost'\n"
CLIENT += "for address in ('127.0.0.1', v6, 'localhost'):\n"
CLIENT += "    print(socket.create_connection((address, {})).recv(5).decode())\n"


@pytest.mark.parametrize("start", [NETWORKED, 'extends = "default"\n' + RELAYED])
def test_a_service_is_granted_once_and_shows_in_the_evidence(open_box, serve, project, start):
    server, other = serve(kind=Echo), serve(kind=Echo)
    port = server.server_address[1]
    write(project, {"client.py": "exec(%r)" % CLIENT.format(port)})  # noqa: UP031
    box = open_box(settings=start + service(port))
    result = box.run("python3 client.py")
    assert (result.stdout, result.verified, result.contained) == ("hello\n" * 3, True, False), result
    assert [request.url for request in result.requests] == [f"tcp://localhost:{port}"] * 3
    assert f"service {port}" in checks(result) and not result.plan.undoable
    assert box.run("ls").contained
    assert box.run(f"echo > /dev/tcp/127.0.0.1/{other.server_address[1]}").exit_code and not other.connections
    assert box.dry_run("python3 client.py").exit_code and server.connections == 3


def test_what_a_command_sends_as_it_ends_reaches_the_service(open_box, serve):
    server = serve()
    port = server.server_address[1]
    box = open_box(settings=NETWORKED + service(port))
    for number in range(10):
        ok(box, f"printf 'GET /{number} HTTP/1.0\\r\\n\\r\\n' > /dev/tcp/127.0.0.1/{port}")
    eventually(lambda: len(server.seen) == 10)


@on_the_host
def test_another_profiles_service_goes_only_to_a_command_that_names_it(open_box, serve, project):
    server = serve()
    port = server.server_address[1]
    box = open_box(settings='extends = "default"\n' + service(port, "live"))
    write(
        project,
        {
            "Makefile": f"all:\n\tuntil [ -e go ]; do sleep 0.01; done; curl -sf localhost:{port}/job; touch tried\n"
        },
    )
    assert box.run("make >/dev/null 2>&1 &").contained
    wait = "touch go; until [ -e tried ]; do sleep 0.01; done"
    assert ok(box, f"{wait}; curl -sf http://localhost:{port}/own") == "fine"
    assert server.seen == ["GET /own"]


@on_the_host
def test_a_service_is_never_the_executors_own_or_the_engine(open_box, serve, monkeypatch, own_settings):
    server = serve(kind=Echo)
    port = server.server_address[1]
    settings, command = NETWORKED + service(port), f"head -1 < /dev/tcp/127.0.0.1/{port}"
    with closing(mark_as_own(port)), pytest.raises(executor.PolicyError, match="executor's own service"):
        open_box(settings=settings)
    with monkeypatch.context() as patch, pytest.raises(executor.PolicyError, match="container engine"):
        patch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{port}")
        open_box(settings=settings)
    write(own_settings, {"cluster": f"clusters:\n- cluster:\n    server: https://127.0.0.1:{port}\n"})
    with monkeypatch.context() as patch, pytest.raises(executor.PolicyError, match="Kubernetes"):
        patch.setenv("KUBECONFIG", str(own_settings / "cluster"))
        open_box(settings=settings)
    box = open_box(settings=settings)
    ok(box, f"(until [ -e go ]; do sleep 0.01; done; {command} > heard; touch tried) &")
    with closing(mark_as_own(port)):
        assert box.run(command).outcome == "denied"
        box.write_file("go", "")
        eventually(lambda: os.path.exists(f"{box.workspace}/tried"))
    assert not server.connections


@pytest.mark.parametrize(
    "command", ["curl -s http://localhost:{}/", "python3 app.py", "echo > /dev/tcp/127.0.0.1/{}"]
)
def test_a_refused_connection_gives_the_line_once_without_connecting(box, serve, project, command):
    server = serve(kind=Echo)
    port = server.server_address[1]
    write(
        project, {"app.py": f"import socket\nPORT = {port}\nsocket.create_connection(('localhost', PORT))\n"}
    )
    assert "--service" not in told(box.run(f"echo port {port}; false"))
    assert "--service" not in told(box.run(f"curl -s http://localhost:{free_port()}/"))
    assert f"executor policy allow --service {port}" in told(box.run(command.format(port)))
    assert "--service" not in told(box.run(command.format(port))) and not server.connections


@on_the_host
def test_a_live_session_takes_another_policys_network(box, serve, entry, policy_file):
    api, server, port = serve(), serve(kind=Echo), free_port()
    box.write_file("client.py", "exec(%r)" % CLIENT.format(server.server_address[1]))  # noqa: UP031
    ok(box, "export STEP=2")
    wider = (
        f"[sandbox]\npublish = [{port}]\n" + service(server.server_address[1]) + entry("http://api.test", api)
    )
    box._provider.use_network_of(load_policy(policy_file(NETWORKED + wider)))
    assert box.published == {port: port}
    assert ok(box, "python3 client.py; echo $STEP") == "hello\n" * 3 + "2\n"
    box._provider.use_network_of(load_policy("default"))
    result = box.run("python3 client.py")
    assert result.exit_code and result.contained and not box.published


DIRECT = """\
import http.client, sys
kind = http.client.HTTPSConnection if sys.argv[1] == "https" else http.client.HTTPConnection
connection = kind(sys.argv[2], timeout=20)
connection.request(sys.argv[3], "/status")
print(connection.getresponse().status)
"""


@pytest.mark.parametrize("transport", ["", RELAYED])
def test_a_program_that_ignores_proxy_variables_reaches_listed_hosts(
    open_box, entry, serve, project, transport
):
    secure, plain = serve(names=["api.test", "a.b.wild.test"]), serve()
    listed = [("https://api.test", secure), ("https://*.wild.test:8443", secure), ("http://api.test", plain)]
    box = open_box(settings=NETWORKED + transport + "".join(entry(*pair) for pair in listed))
    write(project, {"direct": f"exec({DIRECT!r})"})
    for place in ("https api.test", "https a.b.wild.test:8443", "http api.test"):
        result = box.run(f"python3 direct {place} GET")
        assert result.stdout == "200\n", result
        assert [request.url for request in result.requests] == [place.replace(" ", "://") + "/status"]
    assert ok(box, "python3 direct https api.test DELETE") == "403\n"
    unlisted = box.run("python3 direct https other.test GET")
    assert "gaierror" in unlisted.stderr and "executor policy allow https://other.test" in told(unlisted)
    assert secure.seen == ["GET /status"] * 2


@on_the_host
def test_a_job_with_no_grant_can_neither_look_up_nor_connect(open_box, entry, serve, project, names):
    api = serve()
    box = open_box(settings='extends = "strict"\n' + entry("http://api.test", api), approver=lambda _: True)
    attempt = "getent hosts api.test > found; curl -s -H Host:api.test $$(cat address)/job; touch tried"
    write(project, {"Makefile": f"all:\n\tuntil [ -s address ]; do sleep 0.01; done; {attempt}\n"})
    assert box.run("make >/dev/null 2>&1 &").contained
    own = "curl -s --noproxy '*' -o /dev/null -w '%{remote_ip}' http://api.test/own > address"
    ok(box, f"{own}; until [ -e tried ]; do sleep 0.01; done")
    assert (project / "address").read_text().startswith("127.") and not (project / "found").read_text()
    assert api.seen == ["GET /own"] and not names.asked
