"""What a command cannot reach or read. Each target is one that the test sets up."""

import errno
import os
import socket
import subprocess
import sys
import threading

import pytest

import executor
from tests.support import (
    eventually,
    git,
    marker,
    ok,
    replace_file,
    repository,
    sleepers,
    told,
    was_refused_as_read_only,
    write,
)

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\ns3cret\n"
FIND_SECRET = "grep -rIl s3cret . ~ /tmp 2>/dev/null; true"


def test_a_result_is_contained_because_it_was_verified(box, remote):
    result = box.run("echo hi")
    assert result.verified is True
    assert result.contained is True
    assert (result.plan.profile, result.verification.observer) == ("isolated", "guest" if remote else "host")
    assert {check.view for check in result.verification.checks} >= {"configuration", "kernel", "probe"}


def test_the_hosts_loopback_is_out_of_reach_and_the_sandboxs_own_works(box):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        port = listener.getsockname()[1]
        assert box.run(f"curl -sS -m 5 http://127.0.0.1:{port}/").exit_code == 7
        with pytest.raises(BlockingIOError):
            listener.accept()
    ok(box, "echo served > page; python3 -m http.server -b 127.0.0.1 8000 2>/dev/null >&2 &")
    assert ok(box, "until curl -s localhost:8000/page; do sleep 0.05; done", timeout=60) == "served\n"


def test_host_files_and_variables_are_absent(open_box, outside, state_home, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "s3cret")
    (outside / "beside").write_text("s3cret")
    box = open_box()
    assert "s3cret" not in ok(box, "env; cat /proc/[0-9]*/environ /proc/*/cmdline 2>/dev/null; true")
    for path in (outside / "beside", state_home, "/etc/shadow.executor", "/var/run/docker.sock"):
        assert box.run(f"test -e {path}").exit_code == 1, path
    assert ok(box, "ls -A ~/.ssh ~/.bashrc ~/.profile 2>/dev/null; true") == ""
    result = box.run(f"touch {outside}/new /usr/new")
    assert result.exit_code == 1
    assert "Only the workspace" in told(result)
    assert not (outside / "new").exists()


def test_the_policy_can_add_variables(open_box, monkeypatch):
    monkeypatch.setenv("NODE_ENV", "test")
    box = open_box(settings='[sandbox]\npass_variables = ["NODE_ENV"]\nvariables = { MODE = "it\'s $(on)" }')
    assert ok(box, 'echo "$NODE_ENV $MODE"') == "test it's $(on)\n"


def test_system_calls_that_leave_the_namespaces_are_filtered(box):
    code = """
import ctypes, os, socket
libc = ctypes.CDLL(None, use_errno=True)
def failure(result): return ctypes.get_errno() if result < 0 else 0
print(failure(libc.unshare(0x10000000)), failure(libc.syscall(425, 1, 0)), failure(libc.socket(40, 1, 0)) > 0,
      failure(libc.socket(socket.AF_INET, 1, 0)))
"""
    assert ok(box, "python3 -", stdin=code).split() == [str(errno.EPERM), str(errno.ENOSYS), "True", "0"]


def test_files_belong_to_the_workspaces_owner(open_box, project, remote):
    owner = (43210, 43211) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(project, *owner)
    box = open_box()
    result = box.run("mkdir d && touch d/f ~/f /tmp/f $VIRTUAL_ENV/f && id -u && whoami >/dev/null")
    assert (result.exit_code, result.contained) == (0, True), result
    assert int(result.stdout) > 0 if remote else int(result.stdout) == owner[0]
    assert {(path.stat().st_uid, path.stat().st_gid) for path in project.rglob("*")} == {owner}
    assert [change.path for change in box.dry_run("touch d/g").changes] == ["d/g"]


def test_untracked_secrets_are_hidden_and_git_sees_no_change(open_box, project):
    repository(project, {"app.py": "", ".env.example": "TOKEN=\n", "ca.pem": "-----BEGIN CERTIFICATE-----\n"})
    secrets = {
        ".env": "TOKEN=s3cret",
        "api/.ENV.Production": "TOKEN=s3cret",
        "deploy/id_ed25519": KEY,
        "odd [name] *.pem": KEY,
        ".npmrc": "//registry.example.com/:_authToken=s3cret\r\n",
        "vault/prod": "TOKEN=s3cret",
    }
    write(project, secrets)
    (project / "api/.env").symlink_to("../vault/prod")
    box = open_box()
    first = box.run(FIND_SECRET)
    assert first.stdout == ""
    assert "deploy/id_ed25519" in told(first)
    assert ok(box, "cat .env.example ca.pem") == "TOKEN=\n-----BEGIN CERTIFICATE-----\n"
    assert ok(box, "git add -A && git status --short") == "A  api/.env\n"
    box.run("echo x > .env; rm -f .npmrc; mv deploy/id_ed25519 plain; git clean -xdff; rm api/.env")
    assert ok(box, FIND_SECRET) == ""
    assert {name: (project / name).read_bytes().decode() for name in secrets} == secrets


def test_secrets_that_appear_or_are_rewritten_later_are_hidden(box, project):
    ok(box, "kept=state")
    (project / ".env").write_text("A=s3cret")
    assert ok(box, FIND_SECRET) == ""
    replace_file(project / ".env", "B=s3cret")
    assert ok(box, FIND_SECRET) == ""
    (project / ".env").unlink()
    write(project, {".env": "C=s3cret", "new/deep/server.key": KEY})
    assert ok(box, f"echo $kept; {FIND_SECRET}") == "state\n"


@pytest.mark.local
def test_a_job_is_ended_when_a_secret_appears_beside_it(box, project):
    for appear in (
        lambda: (project / ".env").write_text("s3cret"),
        lambda: replace_file(project / ".env", "s3cret"),
    ):
        duration = marker()
        ok(box, f"sleep {duration} &")
        eventually(lambda: sleepers(duration))  # noqa: B023
        appear()
        eventually(lambda: not sleepers(duration))  # noqa: B023
        result = box.run(FIND_SECRET)
        assert result.stdout == ""
        assert f"sleep {duration}" in told(result)


@pytest.mark.local
def test_a_running_command_is_stopped_when_its_cover_falls(open_box, project):
    (project / ".env").write_text("s3cret")
    box = open_box()
    result = box.run(
        "echo go; sleep 20; cat .env", on_output=lambda *_: replace_file(project / ".env", "s3cret")
    )
    assert (result.stdout, result.interrupted) == ("go\n", True)
    assert "replaced on the host" in told(result)
    assert ok(box, FIND_SECRET) == ""


def test_a_secret_cannot_be_brought_to_light_for_a_later_sandbox(open_box, project):
    repository(project, {"app.py": ""})
    write(
        project, {".env": "s3cret", "conf/.env": "s3cret", "private/notes": "s3cret", "locked/.env": "s3cret"}
    )
    settings = '[workspace]\nhide = ["private/"]'
    box = open_box(settings=settings)
    ok(box, "mv conf moved; mv private public; git add -f .env moved/.env; chmod 000 locked")
    assert ok(box, f"git status >/dev/null 2>&1; {FIND_SECRET}") == ""
    box.close()
    assert ok(open_box(settings=settings), f"tool=chmod; $(echo $tool) 755 locked; {FIND_SECRET}") == ""


def test_a_secret_file_that_the_agent_writes_is_its_own_until_a_person_edits_it(open_box, project):
    (project / ".env.example").write_text("MODE=dev\n")
    box = open_box()
    ok(box, "cp .env.example .env")
    ok(box, "echo PORT=1 >> .env")
    assert ok(open_box(), "cat .env") == "MODE=dev\nPORT=1\n"
    with open(project / ".env", "a") as file:
        file.write("TOKEN=s3cret\n")
    assert ok(box, FIND_SECRET) == ""


def test_tracked_secrets_are_reported_and_the_policy_can_reveal_others(open_box, project):
    repository(project, {".env": "public"})
    (project / ".env.test").write_text("revealed")
    box = open_box(settings='[workspace]\nreveal = [".env.test"]')
    result = box.run("cat .env .env.test; git status --short .env")
    assert result.stdout == "publicrevealed"
    assert "git tracks them, so they cannot be hidden: .env." in told(result)
    git(project, "rm", "-q", "--cached", ".env")
    assert "public" not in ok(box, "cat .env")


def test_credentials_in_gits_config_are_hidden_and_git_still_works(box, project):
    repository(project, {"a": "1"})
    assert ok(box, "git remote") == ""
    git(project, "remote", "add", "origin", "https://bot:s3cret@git.example.com/a.git")
    git(project, "config", "http.https://git.example.com/.extraheader", "AUTHORIZATION: basic s3cret")
    assert ok(box, f"{FIND_SECRET}; git remote get-url origin") == "https://git.example.com/a.git\n"
    assert ok(box, "echo 2 > a; git commit -qam Change; git status --short") == ""
    git(project, "remote", "add", "other", "https://s3cret@git.example.com/b.git")
    assert ok(box, f"{FIND_SECRET}; git remote") == "origin\nother\n"
    assert (project / ".git/config").read_text().count("s3cret") == 3


def test_a_host_socket_in_the_workspace_cannot_be_reached(open_box, project):
    connect = "perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(shift) or exit 1' {}"
    with socket.socket(socket.AF_UNIX) as early, socket.socket(socket.AF_UNIX) as late:
        early.bind(str(project / "early.sock"))
        early.listen()
        box = open_box()
        late.bind(str(project / "late.sock"))
        late.listen()
        for listener, name in ((early, "early.sock"), (late, "late.sock")):
            # Not even a socket any more, so this holds without Landlock.
            assert box.run(f"test -S {name} || {connect.format(name)}").exit_code == 1
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()
        serve = "import socket, time; s = socket.socket(socket.AF_UNIX); s.bind('own.sock'); s.listen(); time.sleep(60)"
        ok(box, f'python3 -c "{serve}" & until [ -S own.sock ]; do sleep 0.01; done; sleep 0.1')
        ok(box, connect.format("own.sock"))
        box.kill_job(1)
        ok(box, "touch .env.local")
        ok(box, "rm own.sock")


def test_the_read_only_policy_holds_against_unknown_code(open_box, project, remote):
    write(project, {"a": "1", "change.pl": "open(F, '>a') or die $!;"})
    box = open_box(policy="read-only")
    result = box.run("perl change.pl")
    assert was_refused_as_read_only(result)
    assert remote or "workspace is read-only" in told(result)
    assert box.run("touch b").outcome == "denied"
    assert ok(box, "cat a > /tmp/copy; cat /tmp/copy") == "1"


def test_the_executors_own_environment_is_never_writable(open_box, project, monkeypatch, remote):
    write(project, {"tools/env/lib/module.py": "original"})
    monkeypatch.setattr(sys, "prefix", str(project / "tools/env"))
    result = open_box().run("echo x > tools/env/lib/module.py || mv tools/env away || mv tools away")
    assert result.exit_code == (0 if remote else 1)
    assert was_refused_as_read_only(result)
    assert "executor itself runs from there: tools/env" in told(result)
    assert (project / "tools/env/lib/module.py").read_text() == "original"


def test_a_forged_venv_or_planted_program_gains_nothing(open_box, project, outside, monkeypatch):
    write(outside, {"private/bin/key": "s3cret", "private/lib/key": "s3cret"})
    write(project, {".venv/pyvenv.cfg": f"home = {outside}/private/bin\n"})
    (project / ".venv/lib").symlink_to(outside / "private/lib")
    for name in ("bwrap", "git", "python3", "bash"):
        write(project, {f".venv/bin/{name}": f"#!/bin/sh\ntouch {outside}/ran\n"})
        (project / f".venv/bin/{name}").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}/.venv/bin:{os.environ['PATH']}")
    assert ok(open_box(), f"grep -rs s3cret {outside} /opt .venv/lib/; true") == ""
    assert not (outside / "ran").exists()


def test_unsafe_workspaces_are_refused(runtime, project, outside, monkeypatch):
    (outside / "file").touch()
    monkeypatch.setenv("HOME", str(outside / "home"))
    monkeypatch.setenv("EXECUTOR_HOME", str(project / "state"))
    (outside / "home").mkdir()
    (outside / "link").symlink_to("home")
    for workspace, cause in [
        ("/", "whole machine"),
        ("~", "home folder"),
        (outside / "link", "home folder"),
        (outside, "home folder"),
        ("/usr", "system folder"),
        (project, "executor's state"),
        (outside / "missing", "does not exist"),
        (outside / "file", "not a folder"),
        ("", "not a path"),
    ]:
        with pytest.raises(executor.WorkspaceError, match=cause):
            executor.Sandbox(workspace, runtime=runtime)


def test_auto_takes_docker_when_an_engine_answers_and_else_bubblewrap(project, outside, monkeypatch):
    with executor.Sandbox(project) as box:
        assert box.runtime == "docker"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{outside}/none.sock")
    # Opened on a thread that then ends, which must not end the sandbox.
    opened = []
    opener = threading.Thread(target=lambda: opened.append(executor.Sandbox(project)))
    opener.start()
    opener.join()
    with opened[0] as box:
        assert (box.runtime, ok(box, "echo hi")) == ("bubblewrap", "hi\n")


def test_a_file_system_mounted_later_is_hidden_and_journalled_too(project, outside):
    write(outside, {"disk/.env": "s3cret", "disk/a": "precious"})
    (project / "data").mkdir()
    program = f"""
import executor, subprocess
with executor.Sandbox({str(project)!r}, runtime="bubblewrap") as box:
    box.run("true")
    subprocess.run(["mount", "--bind", "{outside}/disk", "{project}/data"], check=True)
    result = box.run("cat data/.env; rm data/a")
    assert "s3cret" not in result.stdout and [c.path for c in result.changes] == ["data/a"], result
    box.undo(result.id)
"""
    own_mounts = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    subprocess.run([*own_mounts, sys.executable, "-c", program], check=True)
    assert (outside / "disk/a").read_text() == "precious"
