"""The hooks in the real Claude Code and Gemini CLI, driven by a scripted model. Not part of the suite.

    npm install --prefix /tmp/agents @anthropic-ai/claude-code @google/gemini-cli
    unshare --net --map-root-user python tests/service/real_agents.py claude-code /tmp/agents/node_modules/.bin/claude

The agent gets a scratch home folder, and a network that has only the scripted model.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

EXECUTOR = [sys.executable, "-m", "executor"]
# A tool's arguments, and what its result must contain.
SCRIPTS = {
    "claude-code": [
        ({"command": "cd sub; X='a b'; echo on $(hostname)"}, "on sandbox"),
        ({"command": "echo \"$PWD $X\" 'it'\\''s'"}, "/sub a b it's"),
        ({"command": "touch ../../on-host"}, "Read-only file system"),
        (
            {"command": "until [ -e go ]; do sleep 0.1; done; hostname > job", "run_in_background": True},
            "background",
        ),
        (
            {"command": "touch go; until [ -s job ]; do sleep 0.1; done; echo job on $(cat job)"},
            "job on sandbox",
        ),
    ],
    "gemini": [
        ({"command": "cd sub; X=kept; echo on $(hostname)"}, "on sandbox"),
        ({"command": "echo ${PWD##*/} ${X-unset}"}, "project unset"),
        ({"command": "touch ../on-host"}, "Read-only file system"),
        ({"command": "echo in ${PWD##*/}", "dir_path": "sub"}, "in sub"),
    ],
}
ARGUMENTS = {
    "claude-code": ["--permission-mode", "default", "-p", "go"],
    "gemini": ["--model", "gemini-2.5-pro", "--yolo", "-p", "go"],
}
GEMINI_SETTINGS = {
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "security": {"auth": {"selectedType": "gemini-api-key"}},
}


def tool_results(request):
    turns = [turn["content"] for turn in request.get("messages", ()) if isinstance(turn["content"], list)]
    parts = [
        part for turn in turns + [turn["parts"] for turn in request.get("contents", ())] for part in turn
    ]
    return [
        str(part.get("content", part))
        for part in parts
        if "tool_use_id" in part or "functionResponse" in part
    ]


def as_claude(arguments):
    id = os.urandom(6).hex()
    block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": "done"}, "end_turn"
    if arguments:
        block, stop = {"type": "tool_use", "id": f"toolu_{id}", "name": "Bash", "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    usage = {"input_tokens": 1, "output_tokens": 1}
    events = {
        "message_start": {
            "message": {"id": id, "role": "assistant", "model": "script", "content": [], "usage": usage}
        },
        "content_block_start": {"index": 0, "content_block": block},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": stop}, "usage": usage},
        "message_stop": {},
    }
    return "".join(
        f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n" for kind, data in events.items()
    )


def as_gemini(arguments):
    part = (
        {"functionCall": {"name": "run_shell_command", "args": arguments}} if arguments else {"text": "done"}
    )
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return f"data: {json.dumps({'candidates': [candidate]})}\n\n"


def start_model(agent, results):
    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            results[:] = max(results, tool_results(request), key=len)
            steps = SCRIPTS[agent][len(results) :] if request.get("tools") else []
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.end_headers()
            self.wfile.write((as_gemini if agent == "gemini" else as_claude)(steps and steps[0][0]).encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def main(agent, program):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace of its own: unshare --net")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    results = []
    url = start_model(agent, results)
    with tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True) as scratch:
        for folder in ("home/.gemini", "project/sub"):
            Path(scratch, folder).mkdir(parents=True)
        Path(scratch, "home/.gemini/settings.json").write_text(json.dumps(GEMINI_SETTINGS))
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": f"{scratch}/home",
            "TMPDIR": scratch,
            "SHELL": "/bin/bash",
        }
        variables |= dict.fromkeys(["ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"], url)
        variables |= dict.fromkeys(["ANTHROPIC_API_KEY", "GEMINI_API_KEY"], "scripted")
        variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "GEMINI_CLI_TRUST_WORKSPACE": "true"}

        def run(*command):
            place = {"env": variables, "cwd": f"{scratch}/project"}
            subprocess.run(command, stdin=subprocess.DEVNULL, timeout=180, check=True, **place)

        unprompted = ["--no-prompts"] * (agent == "claude-code")
        run(*EXECUTOR, "hook", "install", agent, "--user", "--runtime", "bubblewrap", *unprompted)
        try:
            run(os.path.abspath(program), *ARGUMENTS[agent])
        finally:
            run(*EXECUTOR, "serve", "close", "--all")
        assert not Path(scratch, "on-host").exists()
    for (arguments, expected), result in zip(SCRIPTS[agent], results, strict=True):
        assert expected in result, (arguments, result)
    print(f"{agent}: all {len(results)} commands ran in the sandbox")


if __name__ == "__main__":
    main(*sys.argv[1:])
