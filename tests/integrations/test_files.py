"""read_file, write_file and restart, which the frameworks' tools are built on."""

import asyncio
import errno
import os

import pytest

import executor
from executor import FileError
from tests.support import marker, ok, repository, sleepers, snapshot, told

EVERY_BYTE = bytes(range(256))
NAMES = [
    b"-rf",
    b"~",
    b"a b\n'\"$(touch x)`;*",
    b"not \xff utf-8",
    "深/い/é".encode(),
    b"A=b",
    b" ",
    b"x" * 255,
]


def test_any_name_and_content_is_exact_and_can_be_undone(box, project):
    for name in NAMES:
        result = box.write_file(name, EVERY_BYTE + name)
        assert (result.exit_code, result.contained, FileError.of(result)) == (0, True, None)
        assert (project / os.fsdecode(name)).read_bytes() == box.read_file(name) == EVERY_BYTE + name
        assert os.fsdecode(name) in [change.path for change in result.changes]
        box.undo(result.id)
        assert snapshot(project) == {}
    past_the_output_limit = os.urandom(3 << 20)
    box.write_file("/tmp/large", past_the_output_limit)
    assert box.read_file("/tmp/large") == past_the_output_limit
    box.write_file("/tmp/large", "")
    assert box.read_file("/tmp/large") == b""


def test_the_shell_lends_only_its_folder_and_umask(box, project):
    (project / "sub").mkdir()
    (project / "sub" / "errno.py").write_text("raise SystemExit(3)")
    ok(box, "cd sub; umask 077; export PYTHONPATH=. PYTHONHOME=/nowhere LD_PRELOAD=/none LC_ALL=C")
    ok(box, "python3() { echo no; }; exec() { echo no; }; env() { :; }; cat() { :; }; alias builtin=false")
    ok(box, "readonly PATH=/nowhere; IFS=e; set -Cefuxk")
    for text in ("first", "second"):
        assert box.write_file("é", text).exit_code == 0
        assert box.read_file("é") == text.encode()
    assert (project / "sub" / "é").stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError):
        box.read_file("absent")
    assert ok(box, "pwd") == f"{project}/sub\n"


def test_a_transfer_leaves_the_last_status_and_the_notices_for_the_next_command(open_box, project):
    (project / ".env").write_text("TOKEN=hunter2")
    box = open_box()
    assert b"hunter2" not in box.read_file(".env")
    assert "Hidden from the sandbox" in told(box.run("(exit 7)"))
    box.write_file("a", "text")
    assert box.read_file("a") == b"text"
    assert ok(box, "echo $?") == "7\n"
    assert isinstance(FileError.of(box.write_file(".env", "x")), PermissionError)
    assert (project / ".env").read_text() == "TOKEN=hunter2"


def test_a_path_is_never_opened_on_the_host(box, project, outside):
    private = outside / "private"
    private.write_text("the host's")
    (project / "link").symlink_to(private)
    for path in (private, "link", "../private"):
        with pytest.raises(FileNotFoundError):
            box.read_file(path)
        assert FileError.of(box.write_file(path, "the sandbox's"))
    assert private.read_text() == "the host's"


def test_errors_name_the_path_and_the_cause(open_box, project):
    box = open_box(settings="[limits]\nstdin_bytes = 100")
    ok(box, "mkdir d; mkfifo pipe; echo kept > locked; chmod 0 locked; head -c 101 /dev/zero > large")
    for path, kind, cause in [
        ("absent", FileNotFoundError, "No such file"),
        ("d", IsADirectoryError, "Is a directory"),
        ("large/x", NotADirectoryError, "Not a directory"),
        ("locked", PermissionError, "Permission denied"),
        ("pipe", FileError, "not a regular file"),
        ("/dev/tcp/127.0.0.1/9", FileNotFoundError, "No such file"),
        ("/dev/zero", FileError, "not a regular file"),
        ("large", FileError, "larger than 100 bytes .*limits.stdin_bytes"),
        ("/proc/self/status", FileError, "larger than 100 bytes"),
    ]:
        with pytest.raises(kind, match=f"cannot read {path}: .*{cause}") as failure:
            box.read_file(path)
        assert isinstance(failure.value, executor.ExecutorError)
    for path, number in [
        ("d", errno.EISDIR),
        ("new/", errno.EISDIR),
        ("pipe", errno.ENXIO),
        ("/usr/x", errno.EROFS),
    ]:
        result = box.write_file(path, "x")
        assert (result.exit_code, result.changes) == (number, ())
        assert result.stderr.startswith(f"cannot write {path}: ")
    for path, data in [
        ("", "x"),
        ("a\0b", "x"),
        (None, "x"),
        ("x" * 5000, "x"),
        ("a", None),
        ("a", "x" * 101),
    ]:
        with pytest.raises(executor.InputError):
            box.write_file(path, data)
    box.write_file("four", "1234")
    assert box.read_file("four", max_bytes=4) == b"1234"
    with pytest.raises(FileError, match="larger than 3 bytes"):
        box.read_file("four", max_bytes=3)


def test_transfers_are_gated_and_an_approval_is_for_that_content(open_box, project):
    (project / "a").write_text("old")
    assert open_box(policy="read-only").write_file("new", "x").outcome == "denied"
    box = open_box(policy="strict")
    assert box.read_file("a") == b"old"
    assert box.write_file("new", "x").exit_code == 0
    held = box.write_file("a", "approved")
    assert "overwrite a" in str(FileError.of(held))
    executor.Approvals().approve(held.approval_id)
    assert box.write_file("a", "something else").outcome == "held"
    assert (project / "a").read_text() == "old"
    assert box.write_file("a", "approved").exit_code == 0
    assert (project / "a").read_text() == "approved"
    with pytest.raises(PermissionError, match="denied: this would read a") as failure:
        open_box(settings='[gate]\nlocal_read = "deny"').read_file("a")
    assert failure.value.result.outcome == "denied"


def test_a_policy_can_demand_a_dry_run_of_a_write(open_box, project):
    box = open_box(settings='[capabilities]\nlocal_write = "dry_run"')
    assert box.write_file("a", "text").exit_code == 0
    assert (project / "a").read_text() == "text"
    refused = box.write_file("a/b", "text")
    assert (refused.outcome, "Not a directory" in refused.stderr) == ("denied", True)


def test_a_write_that_is_quarantined_is_an_error(open_box, project):
    repository(project, {"a": ""})
    result = open_box().write_file(".envrc", "echo hello")
    assert result.quarantined == (".envrc",)
    assert "quarantine" in str(FileError.of(result))
    assert not (project / ".envrc").exists()


def test_restart_forgets_the_shell_and_ends_jobs(box, project):
    duration, path = marker(), ok(box, "echo $PATH")
    ok(
        box,
        f"sleep {duration} & echo kept > /tmp/f; cd /tmp; x=1; f() {{ :; }}; umask 077; PATH=/none; set -u",
    )
    box.restart()
    assert (sleepers(duration), box.jobs()) == ([], [])
    result = box.run('echo "$PWD [$x] $(umask)"; type -t f; cat /tmp/f; echo $PATH')
    assert (result.stdout, result.notices) == (f"{project} [] 0022\nkept\n{path}", ())
    box.run_python("name = 1")
    box.restart()
    assert "NameError" in box.run_python("name").stderr


def test_the_async_sandbox_has_them_too(project):
    async def main():
        async with executor.AsyncSandbox(project, runtime="bubblewrap") as box:
            await box.run("cd /tmp")
            await box.restart()
            await box.write_file("a", EVERY_BYTE)
            return await box.read_file(project / "a")

    assert asyncio.run(main()) == EVERY_BYTE


def test_a_veto_sees_this_actions_verification_and_has_the_last_word(open_box, project):
    seen = []

    def veto(launch):
        seen.append(launch)
        text = launch.plan.classification.text
        if "fault" in text:
            raise LookupError
        return "not that one." if "vetoed" in text else None

    box = open_box(veto=veto)
    result = box.run("touch allowed")
    assert (seen[0].verification is result.verification, seen[0].contained) == (True, True)
    for refused in (
        box.run("touch vetoed"),
        box.write_file("vetoed", ""),
        box.run_python("open('vetoed', 'w')"),
    ):
        assert (refused.outcome, refused.reason) == ("denied", "denied: not that one.\nNothing ran.")
    with pytest.raises(LookupError):
        box.run("touch fault")
    assert box.run("sudo ls").outcome == "denied"
    assert (len(seen), os.listdir(project)) == (5, ["allowed"])
