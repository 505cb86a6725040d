"""A whole agent inside. A script stands in for it here: real_agents.py has the real ones."""

import json
import threading

import pytest

import executor
from executor.shell.terminal.agents import prompt_in
from tests.proxy.fixtures import serve  # noqa: F401
from tests.support import write
from tests.terminal.window import history, records, save_at_once

KEY = "made-up-0123456789abcdef0123456789"
on_one_runtime = pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
# Each line is a prompt: it goes to the hook, as Claude Code's do, and is then run.
AGENT = """#!/bin/bash
hook=$(sed 's/.*UserPromptSubmit.*"command": "\\([^"]*\\)".*/\\1/' <<<"$2")
shift 2
echo "started with [$*]"
ask() { curl -sN -H "x-api-key: $ANTHROPIC_API_KEY" -d '{}' "$ANTHROPIC_BASE_URL$1"; }
while read -r -p 'agent> ' line; do
    python3 -c 'import json, sys; print(json.dumps({"prompt": sys.argv[1]}))' "$line" | $hook
    eval "$line"
done
"""


@pytest.fixture
def open_agent(open_window, project, serve):  # noqa: F811
    write(project, {"claude": AGENT})
    (project / "claude").chmod(0o755)

    def open_(*words, model=None, key=KEY, **options):
        server = serve(model)
        variables = {"ANTHROPIC_BASE_URL": f"http://{server.address}", "ANTHROPIC_API_KEY": key}
        window = open_window("./claude", *words, variables=variables, **options)
        window.server = server
        return window

    return open_


def say(window, prompt):
    window.expect("agent> ")
    window.type(f"{prompt}\r")


def test_the_proxy_adds_the_key_and_the_answer_streams(open_agent):
    was_seen = threading.Event()

    def stream(connection):
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n\n")
        was_seen.wait(120)
        connection.sendall(f"data: echo {KEY}\n\n".encode())

    window = open_agent(model=lambda arrival: stream)
    say(window, "ask /v1/messages?beta=true")
    window.expect("data: first")
    was_seen.set()
    window.expect(r"data: echo \*+\n")
    say(
        window,
        "cat /proc/*/environ /proc/*/cmdline; grep -rs made-up /run /tmp ~ /opt/executor/{settings,terminal}",
    )
    say(window, "ask /v1/files; ask /v1/messages/batches; exit 4")
    assert window.wait() == 4
    assert [(each.target, each.headers["x-api-key"]) for each in window.server.log] == [
        ("/v1/messages?beta=true", KEY)
    ]
    assert "ANTHROPIC_API_KEY=executor-placeholder" in window.text
    assert KEY not in window.text + json.dumps(records())
    assert not any(record["contained"] for record in records())


def test_each_prompt_is_an_entry(open_agent, project):
    window = open_agent()
    say(window, "echo one > a")
    say(window, "true")
    say(window, "echo two > a; touch b")
    window.expect("agent> ")
    window.until(lambda: len(history(project)) == 2 and len(history(project)[1].changes) == 2)
    assert [entry.text for entry in history(project)] == [
        "claude: echo one > a",
        "claude: echo two > a; touch b",
    ]
    executor.History(project).undo()
    assert (project / "a").read_text() == "one\n"
    assert not (project / "b").exists()
    assert "executor:" not in window.text


def test_its_own_files_last_and_the_persons_stay_apart(open_agent, outside):
    write(outside / "home", {".claude/settings.json": "the person's", ".claude.json": "the person's"})
    first = open_agent()
    say(first, "echo talk > $CLAUDE_CONFIG_DIR/kept; mkdir ~/.claude; echo x > ~/.claude/settings.json; exit")
    assert first.wait() == 0
    second = open_agent()
    say(second, f"cat $CLAUDE_CONFIG_DIR/kept {outside}/home/.claude.json")
    assert "No such file" in second.expect("talk\n") + second.expect("agent> ")
    assert (outside / "home/.claude/settings.json").read_text() == "the person's"


@on_one_runtime
def test_a_restart_takes_up_the_conversation(open_agent, project):
    window = open_agent("--model", "some", "a first prompt")
    window.expect(r"started with \[--model some a first prompt\]")
    save_at_once(project / ".env", "API_KEY=f81d4fae7dec11d0a76500a0c91e6bf6\n")
    window.answer(r"Go on without a restart\? \[y/n\] ", "n")
    window.expect(r"started with \[--model some --continue\]")
    say(window, "cat .env; ask /v1/messages")
    assert "executor-placeholder" in window.expect("fine")


@on_one_runtime
def test_strict_asks_once_for_the_whole_agent(open_agent, project):
    window = open_agent(policy="strict")
    question = window.answer(r"Run it\? .*: ", "y")
    assert "do not come to the gate" in question
    assert f"its model at http://{window.server.address}" in question
    say(window, "ask /v1/messages; exit")
    assert window.wait() == 0
    assert window.server.seen == ["POST /v1/messages"]


@on_one_runtime
def test_a_policy_that_denies_the_network_starts_no_agent(open_agent):
    window = open_agent(settings='[gate]\nexternal_read = "deny"')
    assert window.wait() == 126
    assert "its model" in window.text
    assert "started" not in window.text


@on_one_runtime
def test_a_missing_key_is_named(open_agent):
    window = open_agent(key="")
    assert window.wait() == 125
    assert "ANTHROPIC_API_KEY" in window.text


@on_one_runtime
def test_a_policy_can_say_where_the_key_is(open_agent, outside, serve):  # noqa: F811
    (outside / "key").write_text(KEY)
    gateway = serve()
    settings = f"""
        [[profiles.model.hosts]]
        url = "http://gateway.test"
        address = "{gateway.address}"
        reads = ["POST /v1/messages"]
        credential = {{ file = "{outside}/key", header = "X-Api-Key", unknown_code = true }}
    """
    window = open_agent(key="", settings=settings)
    say(window, "ANTHROPIC_BASE_URL=http://gateway.test ask /v1/messages; exit")
    assert window.wait() == 0
    assert gateway.log[0].headers["x-api-key"] == KEY


@pytest.mark.parametrize("given", ["", "[]", "7", '{"prompt": 7}', "[" * 100_000])
def test_a_hook_input_without_a_prompt_gives_none(given):
    assert prompt_in(given) == ""


@on_one_runtime
def test_prompts_stay_in_the_history_while_a_restart_is_put_off(open_agent, project):
    (project / ".env").write_text("API_KEY=f81d4fae7dec11d0a76500a0c91e6bf6\n")
    window = open_agent()
    say(window, "touch a")
    window.expect("agent> ")
    save_at_once(project / ".env", "API_KEY=e91d4fae7dec11d0a76500a0c91e6bf6\n")
    window.answer(r"Go on without a restart\? \[y/n\] ", "y")
    window.type("touch b; exit\r")
    assert window.wait() == 0
    assert [change["path"] for change in records()[-1]["changes"]] == ["a", "b"]


@on_one_runtime
def test_a_file_that_undo_cannot_cover_is_protected_from_the_next_prompt_on(open_agent, project):
    window = open_agent(settings="[limits]\njournal_file_bytes = 4500")
    window.expect("agent> ")
    (project / "large").write_bytes(bytes(5000))
    window.type("echo > large\r")
    window.answer(r"Go on without a restart\? \[y/n\] ", "n")
    say(window, "echo > large")
    window.expect("Read-only file system")
    assert (project / "large").stat().st_size == 5000
