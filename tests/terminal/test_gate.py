"""Lines come to the gate, and what the shell reports gains it nothing."""

import http.client
import socket
from contextlib import closing

import pytest

import executor
from executor.guest.terminal_shell import FOLDER
from executor.shell.terminal.program import UNKNOWN_LINE
from tests.proxy.fixtures import serve  # noqa: F401
from tests.proxy.servers import TOKEN
from tests.support import write
from tests.terminal.window import history, records

pytestmark = pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
QUESTION = r"Run it\? \[y\]es, \[N\]o, \[d\]ry run first: "


def test_a_denied_line_runs_in_no_part(window, project):
    for line in ("touch a; sudo ls", "(touch a; sudo ls) > b", "trap '' INT", "touch a; sudo ls"):
        assert ("gate.privilege" in window.run(line)) == ("sudo" in line)
    assert not list(project.iterdir())
    assert records()[-1]["outcome"] == "denied"


def test_a_question_takes_only_an_answer_that_is_typed_after_it(open_window, project):
    write(project, {"a": "kept"})
    window = open_window()
    window.type("rm -rf ./*\ry\r")
    assert "delete *" in window.expect(QUESTION)
    window.type("d\r")
    assert "1 deleted" in window.expect(QUESTION)
    window.type("n\r")
    assert "Approval was refused" in window.await_prompt()
    assert "y: command not found" in window.await_prompt()
    assert (project / "a").exists()

    window.type("rm -rf ./*\r")
    window.answer(QUESTION, "y")
    window.await_prompt()
    assert not (project / "a").exists()
    assert [answer["via"] for answer in records()[-1]["approvals"]] == ["terminal"]
    executor.History(project).undo()
    assert (project / "a").read_text() == "kept"


def test_no_output_is_shown_during_a_question(open_window, project):
    write(project, {"a": "kept"})
    window = open_window()
    window.run("(until [ -e go ]; do sleep .05; done; echo noise$?; touch said) &")
    window.type("rm -rf ./*\r")
    window.expect(QUESTION)
    (project / "go").touch()
    window.until((project / "said").exists)
    window.type("\x03")
    assert "noise0" not in window.expect(r"\^C\n")
    window.expect("noise0")
    assert (project / "a").exists()


def test_strict_asks_to_open_and_then_for_each_line(open_window, project):
    write(project, {"a": "kept"})
    refused = open_window(policy="strict", prompt=False)
    assert "only as long as the shell itself reports them" in refused.answer(QUESTION, "n")
    assert refused.wait() == 126

    window = open_window(policy="strict", prompt=False)
    window.answer(QUESTION, "y")
    window.await_prompt()
    assert window.run("cat a").startswith("kept")
    window.type("rm a\r")
    window.answer(QUESTION, "n")
    window.await_prompt()
    assert (project / "a").exists()


@pytest.mark.parametrize("words", [(), ("cat", "a")])
def test_a_policy_that_denies_unknown_code_opens_no_terminal(open_window, words):
    window = open_window(*words, settings='[gate]\nunknown_code = "deny"', prompt=False)
    assert window.wait() == 126
    assert "gate.unknown_code" in window.text


def test_read_only_holds_for_a_line_that_skips_the_gate(open_window, project):
    write(project, {"a": "kept"})
    window = open_window(policy="read-only")
    assert "denied" in window.run("rm a")
    assert "Read-only file system" in window.run("PS1='$(rm a 2>&1)'$PS1")
    assert (project / "a").read_text() == "kept"


def test_what_skips_the_gate_is_still_journalled(open_window, project):
    write(project, {"a": "kept"})
    window = open_window()
    window.run("PS1='$(rm -f a)'$PS1")
    window.until(lambda: history(project) and not (project / "a").exists())
    window.type("exit\r")
    window.wait()
    executor.History(project).undo()
    assert (project / "a").read_text() == "kept"


def networked(server):
    return f"""
        extends = "networked"
        [profiles.networked]
        package_indexes = false
        [[profiles.networked.hosts]]
        url = "http://api.test"
        address = "{server.address}"
        credential = {{ env = "API_TOKEN" }}
    """


def test_a_line_gets_its_own_grant_and_no_more(open_window, serve):  # noqa: F811
    server = serve()
    window = open_window(settings=networked(server), variables={"API_TOKEN": TOKEN})
    assert window.run("curl -s http://api.test/typed; echo $API_TOKEN") == "fineexecutor-placeholder\n"
    assert window.run("echo ${http_proxy-none} ${API_TOKEN-none}") == "none none\n"
    window.run("echo CURL -S HTTP://API.TEST/CODE | tr A-Z a-z | sh")
    window.type("curl -s -d x http://api.test/write\r")
    window.answer(QUESTION, "y")
    window.await_prompt()
    logins = {arrival.target: arrival.headers.get("authorization") for arrival in server.log}
    assert logins == {"/typed": f"Bearer {TOKEN}", "/code": None, "/write": f"Bearer {TOKEN}"}
    assert [record["contained"] for record in records()][-4:] == [False, True, False, False]
    assert TOKEN not in window.text


def test_a_job_keeps_its_grant_past_later_lines(open_window, serve):  # noqa: F811
    server = serve()
    window = open_window(settings=networked(server), variables={"API_TOKEN": TOKEN})
    window.run("(until [ -e /tmp/go ]; do sleep .05; done; curl -s http://api.test/job) &")
    window.run("true")
    assert "fine" in window.run("touch /tmp/go; wait")
    assert server.seen == ["GET /job"]


def test_a_forged_line_gets_no_credential_unasked(open_window, project, serve):  # noqa: F811
    server = serve()
    forge = f"cd {FOLDER}; echo '    1  curl http://api.test/x' >text; echo 1 line 0 >reports; read <answers"
    write(project, {"forge.py": f"import os; os.system({'bash -c ' + repr(forge)!r})"})
    window = open_window(settings=networked(server), variables={"API_TOKEN": TOKEN})
    window.type("python3 forge.py\r")
    assert "| curl http://api.test/x" in window.answer(r"Is it yours\? \[y/n\] ", "n")
    window.await_prompt()
    assert not any("curl" in record["text"] for record in records())

    window.run("curl -s http://api.test/again")
    window.type("\x1b[A\r")
    window.answer(r"Is it yours\? \[y/n\] ", "y")
    window.await_prompt()
    assert server.seen == ["GET /again"] * 2


def test_a_line_that_is_kept_out_of_the_history_is_unknown_code(window, project):
    for line in ("set +o history", "touch a", "set -o history", "echo >> b", "echo >> b"):
        window.run(line)
    assert [entry.text for entry in history(project)] == [UNKNOWN_LINE, "echo >> b", "echo >> b"]


def test_a_published_port_and_a_service_work_across_a_restart(open_window, project, serve):  # noqa: F811
    service = serve()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = (
        f"sandbox.publish = [{port}]\n[[profiles.networked.services]]\nport = {service.server_address[1]}"
    )
    window = open_window(settings=settings)
    write(project, {"page": "served", ".env": "API_KEY=f81d4fae7dec11d0a76500a0c91e6bf6"})
    window.expect("The sandbox restarts")
    window.await_prompt()
    assert window.run(f"curl -s http://{service.address}/").startswith("fine")
    window.type(f"python3 -m http.server {port}\r")
    window.expect("Serving HTTP")
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/page")
        assert connection.getresponse().read() == b"served"
