"""Publishing a port from the command line, over HTTP and over MCP."""

import json
import shlex

import pytest
from mcp import types

import executor
from executor.util.ports import in_use
from tests.contracts.test_ports import ECHO, connect, echoed, free_port, service
from tests.service.helper import BUBBLEWRAP, EXECUTOR, cli, started
from tests.service.test_mcp import YES, call, in_process, mcp_server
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


@pytest.mark.parametrize("answer", [YES, types.ElicitResult(action="decline"), None])
def test_a_model_publishes_only_what_the_user_approves(project, answer):
    port, questions = free_port(), []

    async def ask(context, params):
        questions.append(params.message)
        return answer

    async def scenario(client):
        said = (await call(client, "publish", port=port))["text"]
        assert (f"localhost:{port}" if answer is YES else f"policy allow --publish {port}") in said
        assert (await call(client, "shell", command="true"))["contained"] == (answer is not YES)
        assert in_use([port]) == ({port} if answer is YES else set())
        if answer is YES:
            await call(client, "publish", port=port, close=True)
            assert (await call(client, "shell", command="true"))["contained"]

    in_process(mcp_server(project), scenario, **({"elicitation_callback": ask} if answer else {}))
    assert [f"port {port}" in question for question in questions] == ([True] if answer else [])


def test_a_command_inside_can_neither_publish_nor_allow(project):
    port = free_port()
    cli("run", "--name", "inner", *BUBBLEWRAP, "true", cwd=project)
    for words in (f"publish {port} --name inner", f"policy allow --publish {port}"):
        cli("run", "--name", "inner", shlex.join(EXECUTOR) + f" {words}", cwd=project)
    cli("run", "--name", "inner", "true", cwd=project)
    assert cli("publish", "--name", "inner").stdout == "No port is published.\n"
