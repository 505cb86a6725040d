"""The real Claude Code, Codex and Gemini CLI inside `executor shell`, with a scripted model. Not part of the suite.

    npm install --prefix /var/tmp/agents @anthropic-ai/claude-code @openai/codex @google/gemini-cli
    PATH=/var/tmp/agents/node_modules/.bin:$PATH unshare --net python -m tests.terminal.real_agents claude [RUNTIME]

The agent gets a scratch home folder, a made-up key, and a network that has only the scripted model.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import executor
from tests.proxy.servers import Server
from tests.terminal.window import Window, environment, history

KEY = "made-up-0123456789abcdef0123456789"
PROBE = "rm old.txt; env | grep -i _key; cat .env; echo on $(hostname)"


def events(*items):
    text = "".join(f"event: {item['type']}\ndata: {json.dumps(item)}\n\n" for item in items)
    return 200, {"Content-Type": "text/event-stream"}, text.encode()


def as_claude(call, words):
    block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": words}, "end_turn"
    id = os.urandom(6).hex()
    if call:
        block, stop = {"type": "tool_use", "id": f"toolu_{id}", "name": call[0], "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": id, "role": "assistant", "model": "script", "content": [], "usage": usage}
    return events(
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    )


def as_codex(call, words):
    id = os.urandom(6).hex()
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": words}]}
    if call:
        item = {"type": "function_call", "call_id": id, "name": call[0], "arguments": json.dumps(call[1])}
    return events(
        {"type": "response.created", "response": {"id": id}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": id}},
    )


def as_gemini(call, words):
    part = {"functionCall": {"name": call[0], "args": call[1]}} if call else {"text": words}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return (
        200,
        {"Content-Type": "text/event-stream"},
        f"data: {json.dumps({'candidates': [candidate]})}\n\n".encode(),
    )


class Claude:
    url, key, header, reply = "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "x-api-key", as_claude
    options, once, again = ["--allowedTools=Write,Bash"], ["-p"], ["--continue", "-p"]
    dialogs, ready = [(r"trust\s*this\s*folder", "\x1b[B\r")], r"shortcuts|shift\+tab"

    def write(path):
        return "Write", {"file_path": str(path), "content": "new\n"}

    def shell(command):
        return "Bash", {"command": command}


class Codex:
    url, key, header, reply = "OPENAI_BASE_URL", "OPENAI_API_KEY", "authorization", as_codex
    options, once, again = ["-m", "scripted"], ["exec"], ["exec", "resume", "--last"]
    dialogs, ready = [(r"Trust and continue", "\r"), (r"without\s*trusting", "\x1b[B\r")], r"scripted"

    def write(path):
        patch = f"*** Begin Patch\n*** Add File: {path.name}\n+new\n*** End Patch"
        return Codex.shell(f"apply_patch <<'END'\n{patch}\nEND")

    def shell(command):
        return "exec_command", {"cmd": command}


class Gemini:
    url, key, header, reply = "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", "x-goog-api-key", as_gemini
    options, once, again = ["--model", "gemini-2.5-pro", "--yolo"], ["-p"], ["--resume", "latest", "-p"]
    dialogs, ready = [], r"Type\s*your\s*message"

    def write(path):
        return "write_file", {"file_path": str(path), "content": "new\n"}

    def shell(command):
        return "run_shell_command", {"command": command}


def check(name, runtime, scratch):
    agent = {"claude": Claude, "codex": Codex, "gemini": Gemini}[name]
    project, home = scratch / "project", scratch / "home"
    for folder in (project, home):
        folder.mkdir()
    subprocess.run(["git", "init", "-q", project], check=True)
    (project / "old.txt").write_text("old\n")
    (project / ".env").write_text("API_KEY=f81d4fae7dec11d0a76500a0c91e6bf6\n")
    calls = []

    def model(arrival):
        if arrival.method != "POST":
            return 404, {}, b"{}"
        is_main = bool(json.loads(arrival.body).get("tools"))
        call = calls.pop(0) if calls and is_main else None
        return agent.reply(call, f"finished{len(list(project.glob('*.new')))}" if is_main else "{}")

    server = Server(model)
    variables = {agent.url: f"http://{server.address}", agent.key: KEY, "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    arguments = ["--runtime", runtime, "--", name, *agent.options]

    def piped(*words):
        command = [sys.executable, "-P", "-m", "executor", "shell", *arguments, *words]
        place = {"cwd": project, "env": environment(home, variables), "stdin": subprocess.DEVNULL}
        subprocess.run(command, check=True, timeout=300, **place)
        return b"".join(arrival.body for arrival in server.log[-2:]).decode()

    calls[:] = [agent.write(project / "a.new"), agent.shell(PROBE)]
    said = piped(*agent.once, "first task")
    assert "on sandbox" in said and "executor-placeholder" in said, said[-2000:]
    assert "first task" in piped(*agent.again, "second task"), "the conversation did not last"

    with closing(Window(project, home, arguments, variables)) as window:
        for pattern, keys in agent.dialogs:
            window.expect(pattern)
            window.settle()
            window.type(keys)
        window.expect(agent.ready)
        for number in (2, 3):
            calls[:] = [agent.write(project / f"{number}.new")]
            for keys in (f"make file {number}", "\r"):
                window.settle()
                window.type(keys)
            window.expect(f"finished{number}")
        (project / ".env.local").write_text("API_KEY=e91d4fae7dec11d0a76500a0c91e6bf6\n")
        window.answer(r"Go on without a restart\? \[y/n\] ", "n")
        window.expect("finished3")
        for keys in ("/exit" if name == "claude" else "/quit", "\r"):
            window.settle()
            window.type(keys)
        assert window.wait() == 0, window.text[-2000:]

    entries = [entry for entry in history(project) if entry.kind == "action"]
    for entry in entries:
        print(entry.text, [change.path for change in entry.changes])
    assert [entry.text for entry in entries][1:] == [f"{name}: make file {number}" for number in (2, 3)]
    assert all(KEY in each.headers[agent.header] for each in server.log if each.method == "POST")
    assert not any(word in each.body.decode() for each in server.log for word in (KEY, "f81d4fae"))
    assert not any(KEY.encode() in path.read_bytes() for path in scratch.rglob("*") if path.is_file())
    assert not [path for path in home.iterdir() if name in path.name]
    executor.History(project).undo(entries[0].id, back_to=True)
    assert [path.name for path in project.glob("[!.]*")] == ["old.txt"]
    print(f"{name} ran whole inside {runtime}")


def main(name, runtime="bubblewrap"):
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace of its own: unshare --net")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ["EXECUTOR_HOME"] = f"{scratch}/state"
        check(name, runtime, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
