"""`executor run --name`, with a service that it starts itself."""

import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from executor import ExecutorError
from executor.cli.serve import serve_command
from executor.service import client as service_client
from executor.util.locks import locked
from tests.service.helper import BUBBLEWRAP, EXECUTOR, cli, services_in
from tests.support import eventually, marker, sleepers


@pytest.fixture(scope="module")
def workspace(ground):
    """That of the sandbox `dev`, which three clients opened at the same moment."""
    folder = ground / "projects/dev"
    (folder / "sub").mkdir(parents=True)
    command = [*EXECUTOR, "run", "--name", "dev", *BUBBLEWRAP, "N=$((N + 1))"]
    clients = [subprocess.Popen(command, cwd=folder) for _ in range(3)]
    assert [client.wait() for client in clients] == [0, 0, 0]
    return folder


def dev(*words, **options):
    return cli("run", "--name", "dev", *words, **options)


def test_one_service_keeps_the_shell_for_every_process(ground, workspace):
    assert len(services_in(ground)) == 1
    dev("cd sub")
    result = dev("echo $N $PWD; cd ..; echo oops >&2; exit 7", cwd=ground)
    assert (result.returncode, result.stdout, result.stderr) == (7, f"3 {workspace}/sub\n", "oops\n")


def test_bytes_pass_through_and_changes_are_told(workspace):
    result = dev("--stdin", "tee copy", input=b"\xff\0\r\n", text=False, cwd=workspace)
    assert result.stdout == b"\xff\0\r\n" == (workspace / "copy").read_bytes()
    assert b"1 created. To take it back: executor undo " in result.stderr
    assert "+x" in dev("--dry-run", "echo x > new").stdout
    timed_out = dev("--json", "--timeout=0.05", "sleep 9")
    assert (timed_out.returncode, json.loads(timed_out.stdout)["outcome"]) == (124, "timed_out")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_client_kills_the_command(workspace, ending):
    duration = marker()
    client = subprocess.Popen(
        [*EXECUTOR, "run", "--name", "dev", f"sleep {duration}"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    eventually(lambda: sleepers(duration))
    client.send_signal(ending)
    assert client.wait() == {signal.SIGINT: 130, signal.SIGKILL: -9}[ending]
    eventually(lambda: not sleepers(duration))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--name", "dev", "--policy", "networked"], "under policy default"),
        (["--name", "dev", "--yes"], "executor approve"),
        (["--name", "dev", "--timeout", "soon"], "number of seconds"),
        (["--name", "../x"], "cannot be a name"),
        (["--name", "other", "--policy", "nonesuch"], "neither a file nor"),
    ],
)
def test_refusals_name_their_cause_and_run_nothing(workspace, words, cause):
    result = cli("run", *words, "touch ran", cwd=workspace)
    assert (result.returncode, (workspace / "ran").exists()) == (125, False)
    assert cause in result.stderr


def test_a_client_that_is_stuck_while_starting_a_service_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(service_client, "_START_SECONDS", 0.1)
    with (
        locked(f"{service_client.make_service_folder()}/stuck.log"),
        pytest.raises(ExecutorError, match="is stuck"),
    ):
        list(service_client.run_events("stuck", {"open": {}}, "stuck", shared=False, idle=1))


def test_a_socket_that_was_named_is_the_only_one_tried(ground, workspace):
    result = dev("true", env={**os.environ, "EXECUTOR_SOCKET": str(ground / "none.sock")})
    assert (result.returncode, "EXECUTOR_SOCKET" in result.stderr) == (125, True)


def test_the_client_imports_nothing_heavy(workspace):
    command = [sys.executable, "-X", "importtime", *EXECUTOR[1:], "run", "--name", "dev", "touch light"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "executor.service.client" in imported
    assert not imported & {
        "click",
        "typing",
        "socket",
        "http.client",
        "dataclasses",
        "subprocess",
        "pydantic",
    }


def test_a_killed_service_is_reported_replaced_and_ends_with_its_last_sandbox(ground, project, monkeypatch):
    # Too long for a socket's address.
    state = ground / ("long" * 30)
    monkeypatch.setenv("EXECUTOR_HOME", str(state))
    duration, named = marker(), ["run", "--name", "fragile", "--workspace", project, *BUBBLEWRAP]
    client = subprocess.Popen([*EXECUTOR, *named, f"echo >> runs; sleep {duration}"], stderr=subprocess.PIPE)
    eventually(lambda: sleepers(duration))
    services_in(state)[0].kill()
    assert b"Nothing is retried" in client.communicate()[1]
    assert client.returncode == 125
    eventually(lambda: not sleepers(duration))
    again = cli(*named, "wc -l < runs")
    assert (again.stdout, "new shell" in again.stderr) == ("1\n", True)
    assert "fragile" in CliRunner().invoke(serve_command, ["list"]).stdout
    assert CliRunner().invoke(serve_command, ["close", "fragile"]).exit_code == 0
    # At once, so that the name can be opened with other settings.
    assert not list(state.rglob("*.sock"))
    eventually(lambda: not services_in(state))
