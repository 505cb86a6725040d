"""The workspace's executor.toml: used once trusted, and followed by live sandboxes."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from executor import Evidence, PolicyError, Sandbox
from executor.policy import edit
from executor.policy.load import load_policy, trust_policy
from executor.policy.source import PolicySource
from tests.cli.test_history import executor
from tests.support import ok, told

DENYING = '[gate]\nunknown_code = "deny"\n'
RUN = ("run", "--runtime", "bubblewrap")


@pytest.fixture
def site():
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\npage")

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_the_command_line_uses_the_version_that_was_trusted(project):
    (project / "executor.toml").write_text(DENYING)
    assert "is not trusted" in executor(project, *RUN, "true")
    assert executor(project, *RUN, "true") == ""
    assert "is not trusted" in executor(project, *RUN, "./absent", status=127)
    executor(project, "policy", "trust")
    executor(project, *RUN, "./absent", status=126)
    (project / "executor.toml").write_text('extends = "default"\n')
    assert "has changed since" in executor(project, *RUN, "./absent", status=126)
    assert "not trusted" in executor(project, *RUN, "--policy", "executor.toml", "true", status=125)
    executor(project, *RUN, "--policy", "default", "./absent", status=127)


def test_allow_reaches_a_live_sandbox_that_began_with_no_file(project, site):
    with Sandbox(project, "auto", "bubblewrap") as box:
        assert box.run("export STEP=2; curl -fsS http://api.example.com/").status
        executor(project, "policy", "allow", "http://api.example.com", "--address", f"127.0.0.1:{site}")
        assert ok(box, "curl -fsS http://api.example.com/; echo $STEP").strip() == "page2"
        assert box.run(f"curl -fsS localhost:{site}").status
        executor(project, "policy", "allow", "--service", site)
        assert ok(box, f"curl -fsS localhost:{site}") == "page"
    names = [record["policy"]["name"] for record in Evidence().records() if record["kind"] == "shell"]
    assert set(names) == {"default", str(project / "executor.toml")}


def test_a_change_that_needs_a_new_sandbox_is_not_taken_by_halves(project, policy_file):
    path = policy_file(DENYING)
    with Sandbox(project, path, "bubblewrap") as box:
        for text, notice in (
            ('[workspace]\nhide = ["a"]\n', "keeps the earlier one"),
            ("[gate", "cannot be used"),
        ):
            with open(path, "w") as file:
                file.write(text)
            assert notice in told(box.run("true")) and box.run("./absent").outcome == "denied"


@pytest.mark.parametrize("name", ["auto", "executor.toml"])
def test_nothing_that_a_sandbox_could_do_to_the_file_changes_a_live_policy(project, monkeypatch, name):
    monkeypatch.chdir(project)
    file, other = project / "executor.toml", project.parent / "other.toml"
    for path, text in (
        (other, 'extends = "networked"\n'),
        (file, 'extends = "networked"\n'),
        (file, DENYING),
    ):
        path.write_text(text)
        trust_policy(str(path))
    source = PolicySource(name, str(project))
    for change in (
        lambda: file.write_text('extends = "networked"\n'),
        file.unlink,
        lambda: file.symlink_to(other),
    ):
        change()
        assert not source.reload() and source.policy.gate.unknown_code == "deny"
        assert "has changed" in source.warning


def test_a_deleted_policy_does_not_come_back_with_its_name(project):
    edit.allow_service(file := str(project / "executor.toml"), "networked", 6379, "networked")
    text = (project / "executor.toml").read_text()
    (project / "executor.toml").unlink()
    source = PolicySource("auto", str(project))
    with open(file, "w") as planted:
        planted.write(text)
    assert not source.reload() and source.policy.name == "default"


@pytest.mark.parametrize(
    "text",
    [
        'extends = "default"',
        "\ufeff[sandbox] # mine\r\nimage = 'publish = ['\r\n",
        "# publish = [1]\n[sandbox]\npublish = [\n  80, # web\n]\n",
        "sandbox.publish = []\n",
        "sandbox.image = 'x'\n[sandbox.variables]\nA = 'b'\n",
        "sandbox = { publish = [80] }\n",
    ],
)
def test_a_port_is_added_to_any_form_of_the_file(project, text):
    (path := project / "executor.toml").write_bytes(text.encode())
    before = trust_policy(str(path)).sandbox
    assert [edit.allow_publishing(str(path), 3000, "default").changed for _ in range(2)] == [True, False]
    after = load_policy("auto", str(project)).sandbox
    assert after == before.model_copy(update={"publish": (3000, *before.publish)})
    assert all(path.read_bytes().count(mark) == text.encode().count(mark) for mark in (b"#", b"\xef"))
    with pytest.raises(PolicyError, match="both published and a service"):
        edit.allow_service(str(path), "networked", 3000, "default")
