"""The commands that start a sandbox, as real processes."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support import marker, sleepers

EXECUTOR = [sys.executable, "-m", "executor"]


@pytest.fixture
def cli(project):
    def call(*arguments, stdin=b"", **environment):
        command = [*EXECUTOR, *arguments]
        return subprocess.run(
            command, cwd=project, input=stdin, capture_output=True, env=os.environ | environment
        )

    return call


def test_run_passes_streams_and_status_through(cli, runtime):
    done = cli(
        "run", "printf '\\xff\\0'; cat; echo err >&2; exit 3", "--runtime", runtime, stdin=b"not given"
    )
    assert (done.stdout, done.stderr, done.returncode) == (b"\xff\0", b"err\n", 3)
    assert cli("run", "--stdin", "rev", "--runtime", runtime, stdin=b"abc\n").stdout == b"cba\n"


def test_the_executors_own_statuses(cli, project):
    (project / "a").touch()
    for arguments, status, words in [
        (["sleep 30", "--timeout", "0.2"], 124, b"timed out"),
        (["ls", "--policy", "nope"], 125, b"shipped policies"),
        (["ls", "--nope"], 125, b"No such option"),
        (["sudo ls", "--yes"], 126, b"denied: this would"),
        (["rm a", "--policy", "strict"], 75, b"executor approve"),
    ]:
        done = cli("run", *arguments)
        assert (done.returncode, words in done.stderr, done.stdout) == (status, True, b""), done.stderr
    assert (project / "a").exists()


def test_json(cli):
    result = json.loads(cli("run", "--json", "echo hi > a; cat a").stdout)
    assert (result["outcome"], result["stdout"], result["contained"]) == ("completed", "hi\n", True)
    assert [(change["path"], change["kind"]) for change in result["changes"]] == [("a", "created")]
    assert json.loads(cli("run", "--json", "ls", "--workspace", "/").stdout)["error"] == "WorkspaceError"
    assert json.loads(cli("policy", "show", "strict", "--json").stdout)["gate"]["unknown_code"] == "ask"


def test_run_says_what_changed_and_the_line_it_prints_takes_it_back(cli, project):
    (project / "a").write_text("precious\n")
    dry = cli("run", "--dry-run", "rm a")
    assert (b"-precious" in dry.stdout, b"Nothing was kept" in dry.stderr) == (True, True)
    (line,) = cli("run", "rm a").stderr.decode().splitlines()
    assert "1 deleted" in line
    assert cli(*line.partition("back: executor ")[2].split()).returncode == 0
    assert (project / "a").read_text() == "precious\n"


def test_python(cli):
    assert cli("python", "x = 6", "x * 7").stdout == b"42\n"
    assert cli("python", "-", stdin=b"\xef\xbb\xbfx = 1\r\nx + 1\r\n").stdout == b"2\n"


def test_ctrl_c_and_a_closed_pipe_end_the_command(project):
    duration = marker()
    reset = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    command = [*EXECUTOR, "run", f"echo partial; sleep {duration}"]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, preexec_fn=reset) as process:
        assert process.stdout.readline() == b"partial\n"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert not sleepers(duration)
    with subprocess.Popen([*EXECUTOR, "run", "yes"], cwd=project, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait() == 141


@pytest.mark.parametrize(("answer", "status"), [(b"y", 0), (b"", 126)])
def test_the_terminal_prompt_offers_a_dry_run(project, answer, status):
    (project / "a").write_text("precious\n")
    ours, theirs = pty.openpty()
    command = [*EXECUTOR, "run", "rm a # \x1b[2J", "--policy", "strict"]
    with subprocess.Popen(command, cwd=project, preexec_fn=lambda: os.login_tty(theirs)) as process:
        screen = b""
        for prompts, keys in enumerate((b"d", answer), 1):
            while screen.count(b"[d]ry run") < prompts:
                screen += os.read(ours, 4096)
            assert (project / "a").exists()
            os.write(ours, keys + b"\n")
        assert process.wait() == status
    os.close(ours)
    os.close(theirs)
    assert (b"| rm a #" in screen, b"-precious" in screen) == (True, True)
    assert b"\x1b[2J" not in screen
    assert (project / "a").exists() == bool(status)


def test_with_a_terminals_streams_but_no_terminal_a_question_waits_in_the_queue(project):
    (project / "a").touch()
    ours, theirs = pty.openpty()
    command = [*EXECUTOR, "run", "rm a", "--policy", "strict"]
    done = subprocess.run(
        command, cwd=project, stdin=theirs, stderr=theirs, start_new_session=True, timeout=60
    )
    os.close(ours)
    os.close(theirs)
    assert (done.returncode, (project / "a").exists()) == (75, True)


def test_an_undo_that_waits_for_a_command_says_so_with_no_terminal(cli, project):
    cli("run", "touch a")
    command = [*EXECUTOR, "run", "echo started; until [ -e go ]; do sleep 0.01; done"]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        with subprocess.Popen([*EXECUTOR, "undo"], cwd=project, stderr=subprocess.PIPE) as undo:
            said = undo.stderr.readline()
            (project / "go").touch()
    assert (b"waits for any command" in said, undo.returncode) == (True, 0)


def test_verify_shows_each_check(cli, runtime):
    done = cli("verify", "--runtime", runtime)
    assert done.returncode == 0
    assert all(
        word in done.stdout
        for word in (b"interfaces", b"control reached", b"Verified on " + runtime.encode())
    )
    assert json.loads(cli("verify", "--json", "--runtime", runtime).stdout)["passed"] is True


def test_doctor(cli, outside):
    report = json.loads(cli("doctor", "--strict", "--json").stdout)
    assert report["healthy"], report
    remote = cli("doctor", DOCKER_HOST="tcp://127.0.0.1:1")
    assert (remote.returncode, b"unset DOCKER_HOST" in remote.stdout) == (1, True)
    (outside / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no permission for namespaces' >&2; exit 1\n")
    (outside / "bwrap").chmod(0o755)
    broken = cli("doctor", DOCKER_HOST=f"unix://{outside}/none", PATH=str(outside))
    assert (broken.returncode, b"no permission for namespaces" in broken.stdout) == (1, True)


def test_doctor_tries_what_it_is_given(cli, outside, project, policy_file):
    def findings(*arguments, **variables):
        report = json.loads(cli("doctor", "--json", *arguments, **variables).stdout)
        return [(each["level"], each["subject"], each["observed"]) for each in report["findings"]]

    def problem(*arguments, **variables):
        (found,) = (each[1:] for each in findings(*arguments, **variables) if each[0] == "problem")
        return ": ".join(found)

    assert "docker" not in {subject for _, subject, _ in findings("--runtime", "bubblewrap")}
    assert "no Docker engine answers" in problem("--runtime=docker", DOCKER_HOST=f"unix://{outside}/none")
    assert "no image named absent:1" in problem("--policy", policy_file('sandbox.image = "absent:1"'))
    assert "kubernetes: there is no kubeconfig" in problem(
        "--runtime=kubernetes", KUBECONFIG=f"{outside}/none"
    )
    (project / "planted.toml").write_text("version = 1")
    assert b"not trusted" in cli("doctor", "--policy", "planted.toml").stderr


def test_the_demo_is_computed_live(cli, runtime):
    steps = json.loads(cli("demo", "--json", "--runtime", runtime).stdout)["steps"]
    verified, ran, probed, pushed, dry, removed, undone = steps
    assert verified["verification"]["passed"]
    assert ran["stdout"].startswith("Hello, world\n#")
    assert (ran["contained"], probed["exit_code"], pushed["outcome"]) == (True, 1, "denied")
    assert "Goodbye" in dry["diff"]
    assert (len(removed["changes"]), "notes" in undone["restored"]) == (2, True)
    assert b"contained=True" in cli("demo", "--runtime", runtime).stdout


def test_help_lists_every_command(cli):
    assert all(name in cli("--help").stdout for name in (b"run", b"undo", b"classify"))


def test_words_after_two_dashes_stay_words(cli):
    words = ["two words", "$HOME", "*", "", "a'b;c", "--json", "~", "\n"]
    assert cli("run", "--", "printf", r"%s\0", *words).stdout.decode().split("\0")[:-1] == words
    assert cli("run", "--", "A=1", "true").returncode == 127
    for stolen in (["echo", "a", "--yes"], ["ls", "-la"]):
        done = cli("run", *stolen)
        assert done.returncode == 125 and b"put --" in done.stderr


def test_a_notice_is_said_once_and_when_it_matters(cli, project):
    (project / ".env").write_text("API_TOKEN=q8Zr2LmX9vTb4NcW7yHs\n")
    said = [b"Hidden" in cli("run", text).stderr for text in ("ls", "ls absent", "cat .env", "cat .env")]
    assert said == [False, False, True, False]
    assert b"Hidden" in cli("run", "--task-id", "another", "cat .e*").stderr
