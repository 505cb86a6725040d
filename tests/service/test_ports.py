"""Publishing a port from the command line, over HTTP and over MCP."""

import json

import pytest

import executor
from tests.contracts.test_ports import ECHO, connect, echoed, free_port, service
from tests.service.helper import BUBBLEWRAP, cli, started
from tests.service.test_mcp import call, in_process, mcp_server
from tests.support import eventually, write


def test_the_command_line_publishes_a_port_of_the_sandbox_that_is_open_here(project):
    port = free_port()
    write(project, {"echo.py": ECHO})
    assert "policy allow --publish" in cli("publish", port, cwd=project).stderr
    cli("run", "--name", "web", *BUBBLEWRAP, f"python3 echo.py 127.0.0.1 {port} &", cwd=project)
    assert cli("publish", port, cwd=project).stdout == f"Port {port} is at localhost:{port}.\n"
    eventually(lambda: echoed(port) == b"ping")
    listed = json.loads(cli("publish", "--name", "web", "--json").stdout)
    assert listed == {"ports": [{"port": port, "host_port": port}]}
    assert cli("publish", port, "--close", "--name", "web").returncode == 0
    with pytest.raises(ConnectionRefusedError):
        connect(port)


def test_the_services_own_port_is_no_service(project, policy_file):
    with started("serve", "--workspace", project, "--http", "127.0.0.1:0") as server:
        token, path = server.bearer("run"), "/v1/sandboxes/web"
        server.ok("PUT", path, {}, token)
        assert [server.call("PUT", f"{path}/ports/{port}", None, token)[0] for port in ("0", "x")] == [
            400,
            400,
        ]
        policy = policy_file('extends = "default"\n' + service(server.address.rpartition(":")[2]))
        with pytest.raises(executor.PolicyError, match="executor's own service"):
            executor.Sandbox(project, policy, "bubblewrap")


def test_the_mcp_tool(project):
    port = free_port()

    async def scenario(client):
        assert f"localhost:{port}" in (await call(client, "publish", port=port))["text"]
        assert not (await call(client, "shell", command="true"))["contained"]
        await call(client, "publish", port=port, close=True)
        assert (await call(client, "shell", command="true"))["contained"]

    in_process(mcp_server(project), scenario)
