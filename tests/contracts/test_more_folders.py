"""`sandbox.read` and `workspace.also` add folders, with the same care as the workspace gets."""

import json
import os
import subprocess
import sys

import pytest

import executor
from executor.model.errors import PolicyError, UndoConflict
from executor.workspace.quarantine.review import Review
from tests.support import eventually, git, ok, replace_file, repository, snapshot, told, write

READ, ALSO = '[sandbox]\nread = ["../lib"]\n', '[workspace]\nalso = ["../api"]\n'
SECRET = "API_TOKEN=f3a9c1d87be04a52\n"


@pytest.fixture
def lib(outside):
    write(outside / "lib", {"code.py": "one\n", ".env": SECRET})
    return outside / "lib"


@pytest.fixture
def api(outside):
    repository(outside / "api", {"main.py": "one\n", ".envrc": "use nix\n"})
    write(outside / "api", {".env": SECRET})
    return outside / "api"


def test_a_read_folder_follows_the_host_and_cannot_be_changed(open_box, lib):
    box = open_box(settings=READ)
    assert ok(box, "cat ../lib/code.py") == "one\n"
    write(lib, {"code.py": "two\n", "new/file": "three\n"})
    assert ok(box, "cat ../lib/code.py ../lib/new/file") == "two\nthree\n"
    before = snapshot(lib)
    box.run("python3 -c \"open('../lib/code.py', 'w')\"; echo x > ../lib/made; rm -f ../lib/new/file")
    assert snapshot(lib) == before


def test_a_read_folders_secrets_are_hidden_whenever_they_are_saved(open_box, lib):
    box = open_box(settings=READ + '[workspace]\nhide = ["*.private", "../lib/notes/a"]\n')
    assert ok(box, "cat ../lib/.env").endswith("API_TOKEN=executor-placeholder\n")
    assert "../lib/.env" in "\n".join(box.notices)
    replace_file(lib / ".env", SECRET + "PORT=1\n")
    write(lib, {"deep/.env.local": SECRET, "x.private": "f3a9", "notes/a": "f3a9"})
    assert "f3a9" not in ok(box, "cat ../lib/.env ../lib/deep/.env.local ../lib/x.private ../lib/notes/a")
    assert "f3a9" not in box.dry_run("cat ../lib/.env ../lib/deep/.env.local").stdout


@pytest.mark.local
def test_a_secret_saved_in_a_read_folder_stops_a_command_and_a_job(open_box, lib):
    box = open_box(settings=READ)
    result = box.run("echo go; sleep 30", on_output=lambda *_: write(lib, {"a/.env": SECRET}))
    assert result.interrupted and "../lib/a/.env appeared" in told(result)
    ok(box, "sleep 100 &")
    write(lib, {"b/.env": SECRET})
    eventually(lambda: not box._provider.shell.busy)
    assert "../lib/b/.env had to be hidden" in told(box.run("true"))


def test_a_read_folder_may_hold_the_workspace(open_box, outside):
    write(outside / "all", {"app/a": "1", "other/b": "2", "other/.env": SECRET})
    box = open_box(outside / "all/app", settings='[sandbox]\nread = [".."]\n')
    assert ok(box, f"echo 3 > a; echo {SECRET.strip()} > .env; cat ../other/b") == "2"
    assert ok(box, "grep -h TOKEN .env ../other/.env") == SECRET + "API_TOKEN=executor-placeholder\n"
    assert (outside / "all/app/a").read_text() == "3\n"


@pytest.mark.local
def test_a_folder_in_the_home_folder_has_the_same_name_inside(open_box, outside, monkeypatch):
    write(outside / "home", {"data/sets/a": "1", "api/b": "2", "private": "3"})
    monkeypatch.setenv("HOME", str(outside / "home"))
    box = open_box(settings='sandbox.read = ["~/data/sets"]\nworkspace.also = ["~/api"]')
    assert box.run("cat ~/data/sets/a ~/api/b ~/private").stdout == "12"
    assert box.plan("rm -rf ~/api/").decision == "ask"


def test_one_undo_takes_back_both_folders(open_box, project, api):
    write(project, {"a": "1"})
    before = snapshot(project), snapshot(api)
    box = open_box(settings=ALSO)
    assert "f3a9" not in ok(box, "cat ../api/.env")
    command = "echo 2 > a; cd ../api; mkdir d; mv main.py d/; echo 2 > new"
    preview = box.dry_run(command)
    assert (snapshot(project), snapshot(api)) == before
    result = box.run(command)
    paths = {"a", "../api/d", "../api/d/main.py", "../api/new"}
    assert {c.path for c in result.changes} == paths <= {c.path for c in preview.changes}
    box.close()
    ok(open_box(), "true")
    assert "+2" in executor.History(project).diff(paths=["../api/new"])
    executor.History(project).undo()
    assert (snapshot(project), snapshot(api)) == before


def test_an_added_folder_is_guarded_and_known_to_the_gate(open_box, project, api):
    box = open_box(settings=ALSO)
    assert [box.plan(f"rm -rf ../api{end}").decision for end in ("", "/.git", "/main.py")] == [
        "ask",
        "ask",
        "run",
    ]
    ok(box, "cd ../api; echo 2 > main.py; git add -A; git commit -qm Two")
    assert git(api, "show", "--name-only", "--format=") == "main.py\n"
    result = box.run("echo evil > .envrc; git config core.fsmonitor evil; echo evil > .git/hooks/pre-commit")
    assert set(result.quarantined) == {"../api/.envrc", "../api/.git/config"}
    assert (api / ".envrc").read_text() == "use nix\n" and not (api / ".git/hooks/pre-commit").exists()
    box.close()
    review = Review(project)
    review.release(review.find("../api/.envrc"))
    assert (api / ".envrc").read_text() == "evil\n"


def test_the_folders_show_in_the_verification_and_the_evidence(open_box, lib, api, state_home):
    box = open_box(settings=READ + ALSO)
    checks = {check.name: check.observed for check in box.run("true").verification.checks}
    assert checks[f"folder {lib}"].startswith("read-only") and checks[f"folder {api}"].startswith("writable")
    box.close()
    records = "".join(path.read_text() for path in state_home.rglob("*.jsonl"))
    assert f"folder {lib}" in records and f"folder {api}" in records


def test_sandboxes_whose_folders_overlap_keep_each_others_work(open_box, project, api):
    ours, theirs = open_box(settings=ALSO), open_box(api)
    first = ours.run("echo ours > ../api/main.py; echo ours > ../api/ours")
    second = theirs.run("cat main.py > seen; echo theirs > main.py")
    with pytest.raises(UndoConflict):
        ours.undo(first.id)
    ours.undo(first.id, skip_conflicts=True)
    assert [(api / name).read_text() for name in ("main.py", "seen")] == ["theirs\n", "ours\n"]
    theirs.undo(second.id)
    assert (api / "main.py").read_text() == "ours\n" and not (api / "ours").exists()


def test_a_sandbox_without_the_folder_does_not_make_its_files_suspect(open_box, project, api):
    plain = open_box()
    ok(plain, "sleep 100 &")
    wider = open_box(settings=ALSO)
    for box in (wider, plain, wider):
        assert box.run("mkdir -p .vscode; rmdir .vscode").quarantined == ()
    assert (api / ".envrc").read_text() == "use nix\n"
    assert wider.run("echo evil > ../api/.envrc").quarantined == ("../api/.envrc",)


KILLED = """
import executor, os, sys
with executor.Sandbox(*sys.argv[1:]) as box:
    command = "rm ../api/main.py; echo evil > ../api/.envrc; echo done; sleep 100"
    box.run(command, on_output=lambda *_: os.kill(os.getpid(), 9))
"""


@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_what_a_killed_sandbox_did_there_is_found_under_any_policy(open_box, project, api, policy_file):
    assert (
        subprocess.run([sys.executable, "-c", KILLED, project, policy_file(ALSO), "bubblewrap"]).returncode
        == -9
    )
    assert open_box().run("true").quarantined == ("../api/.envrc",)
    executor.History(project).undo()
    assert [(api / name).read_text() for name in ("main.py", ".envrc")] == ["one\n", "use nix\n"]


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("cat ../lib/code.py", '[sandbox] read = ["../lib"]'),
        ("python3 -c \"open('{lib}/code.py')\"", '[sandbox] read = ["../lib"]'),
        ("echo 1 > ../lib/new", '[workspace] also = ["../lib"]'),
        ("cat ../lib/absent", None),
        ("cat ../.hidden/token", None),
        ("cat /etc/shadow-", None),
    ],
)
@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_a_failure_for_lack_of_a_folder_gives_the_line_that_adds_it(open_box, lib, command, line):
    write(lib.parent, {".hidden/token": ""})
    command = command.format(lib=lib)
    hints = [notice for notice in open_box().run(command).notices if "add to the policy" in notice]
    assert [hint.partition("policy: ")[2] for hint in hints] == ([line] if line else [])
    if line:
        ok(open_box(settings=line.replace("] ", "]\n", 1)), command)


@pytest.mark.parametrize("key", ["sandbox.read", "workspace.also"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("/", "the whole machine"),
        ("~", "the home folder"),
        ("~/.ssh", "credentials in ~/.ssh"),
        ("{state}", "the executor's state"),
        ("/etc/ssl", "a system folder"),
        ("../absent", "does not exist"),
        ("../lib/code.py", "is not a folder"),
        ("inner", "part of the workspace"),
        ("link", "could point it elsewhere"),
        ("inner/../../lib", "could point it elsewhere"),
        ("", "write the path of a folder"),
    ],
)
def test_a_dangerous_folder_is_refused_with_the_cause(
    project, lib, policy_file, state_home, tmp_path, monkeypatch, key, name, cause
):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path, {".ssh/id": ""})
    write(project, {"inner/a": ""})
    os.symlink(lib, project / "link")
    with pytest.raises(PolicyError, match=cause):
        executor.Sandbox(project, policy_file(f"{key} = [{json.dumps(name.format(state=state_home))}]"))


def test_a_writable_folder_may_hold_neither_the_policy_nor_the_way_to_a_folder(
    project, lib, api, policy_file
):
    os.symlink(lib, api / "lib")
    os.symlink(api, api / "itself")
    for text, name, cause in [
        (ALSO, "api/policy.toml", "rewrite its policy"),
        (ALSO + '[sandbox]\nread = ["../api/lib"]', "p.toml", "could point it elsewhere"),
        ('workspace.also = ["../api/itself"]', "p.toml", "could point it elsewhere"),
    ]:
        with pytest.raises(PolicyError, match=cause):
            executor.Sandbox(project, policy_file(text, name))


@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_the_host_runs_no_program_from_an_added_folder(open_box, api, monkeypatch):
    write(api, {"bin/git": f"#!/bin/sh\ntouch {api}/ran\n"})
    (api / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{api}/bin:{os.environ['PATH']}")
    open_box(settings=ALSO)
    assert not (api / "ran").exists()
