import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import pytest

import executor
from executor.integrations.anthropic import AsyncBashTool, BashTool
from tests.support import marker, sleepers

REQUEST = {"model": "scripted", "max_tokens": 100, "messages": [{"role": "user", "content": "Go."}]}


class ScriptedApi(BaseHTTPRequestHandler):
    """The Messages API, asking for each of `server.inputs` in turn."""

    def do_POST(self):
        server = self.server
        server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        content = {"type": "text", "text": "Done."}
        if server.inputs:
            content = {
                "type": "tool_use",
                "id": f"t{len(server.inputs)}",
                "name": "bash",
                "input": server.inputs.pop(0),
            }
        stop = "tool_use" if content["type"] == "tool_use" else "end_turn"
        message = {
            "id": "m",
            "type": "message",
            "role": "assistant",
            "model": "scripted",
            "stop_reason": stop,
        }
        body = json.dumps({**message, "content": [content], "usage": {"input_tokens": 1, "output_tokens": 1}})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), ScriptedApi) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "scripted")
        yield server
        server.shutdown()


def results(api):
    blocks = [body["messages"][-1]["content"][0] for body in api.bodies[1:]]
    return [(block["content"], block.get("is_error", False)) for block in blocks]


@pytest.mark.anyio
@pytest.mark.parametrize("asynchronous", [False, True])
async def test_the_tool_runner_drives_a_shell_and_restarts_it(api, project, asynchronous):
    duration = marker()
    api.inputs = [
        {"command": f"cd /tmp; x=1; sleep {duration} &"},
        {"command": "echo $PWD $x; echo err >&2; exit 3"},
        {"restart": True},
        {"command": "echo $PWD $x"},
        {"command": "git push"},
        {},
        {"command": ["ls"]},
        {"command": "a\0b"},
    ]
    async with executor.AsyncSandbox(project, runtime="bubblewrap") as box:
        if asynchronous:
            async with anthropic.AsyncAnthropic() as client:
                await client.beta.messages.tool_runner(tools=[AsyncBashTool(box)], **REQUEST).until_done()
        else:
            anthropic.Anthropic().beta.messages.tool_runner(
                tools=[BashTool(box.sync)], **REQUEST
            ).until_done()
        assert not sleepers(duration)
    assert api.bodies[0]["tools"] == [{"type": "bash_20250124", "name": "bash"}]
    said = results(api)
    assert said[:2] == [("(no output)", False), ("/tmp 1\nerr\n[executor] exit code 3\n", True)]
    assert ("restarted" in said[2][0], said[3]) == (True, (f"{project}\n", False))
    for (text, is_error), expected in zip(
        said[4:], ["[executor] denied", "command", "command", "NUL"], strict=True
    ):
        assert is_error and expected in text


def test_a_timeout_is_told_after_clipped_output(box):
    with pytest.raises(
        anthropic.lib.tools.ToolError, match=r"(?s)^1\n.*cut from.*\n9999\n\[executor\] timed out"
    ):
        BashTool(box, timeout=1, max_characters=200).call({"command": "seq 9999; sleep 30"})
    with pytest.raises(executor.InputError, match="use BashTool"):
        AsyncBashTool(box)


def test_the_example(example, api, project):
    api.inputs = [{"command": "touch made"}]
    example("Anthropic's bash tool", model="scripted")
    assert (project / "made").exists()
