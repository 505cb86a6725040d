import json
import subprocess
import sys

import pytest

from tests.workspace.journal.harness import Session, shell


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUTOR_HOME", str(tmp_path / "state"))
    (tmp_path / "project/sub").mkdir(parents=True)
    return tmp_path / "project"


@pytest.fixture
def ids(root):
    with Session(root) as session:
        return [session.run(command) for command in ("echo one > a", "echo two >> a\n: > b")]


def executor(folder, *arguments, status=0):
    command = [sys.executable, "-m", "executor", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout or done.stderr


def test_log_diff_and_undo_from_a_folder_inside_the_workspace(root, ids):
    here = root / "sub"
    assert executor(here, "log").splitlines()[0].endswith("echo two >> a : > b  (1 created, 1 modified)")
    assert " one\n+two\n" in executor(here, "diff")
    assert executor(here, "diff", ids[0][:6], "--stat") == "created   a\n"
    redo = executor(here, "undo").splitlines()[-1].partition("executor ")[2]
    assert shell(root, "ls; cat a") == "a\nsub\none\n"
    assert "; undone)" in executor(here, "log")
    executor(here, *redo.split())
    assert shell(root, "cat a b") == "one\ntwo\n"


def test_json(root, ids):
    def ask(*arguments):
        return json.loads(executor(root.parent, *arguments, "--workspace", root, "--json"))

    assert [entry["id"] for entry in ask("log")] == ids[::-1]
    assert "+one" in ask("diff", ids[0])["diff"]
    undo = ask("undo", "--back-to", ids[0])
    assert [(change["path"], change["kind"]) for change in undo["changes"]] == [
        ("a", "deleted"),
        ("b", "deleted"),
    ]
    assert ask("log", "prune")["entries"] == 0
    assert ask("log", "prune", "--all")["entries"] == 3
    assert "has expired" in executor(root, "undo", undo["id"], status=125)


def test_a_conflict_names_the_file_and_the_way_forward(root, ids):
    shell(root, "echo mine >> a")
    message = executor(root, "undo", status=125)
    assert "a was changed later" in message
    assert "--skip-conflicts" in message
    assert "note: a was skipped" in executor(root, "undo", "--skip-conflicts")
    assert shell(root, "ls; cat a") == "a\nsub\none\ntwo\nmine\n"


def test_an_agents_text_cannot_act_on_the_terminal(root):
    with Session(root) as session:
        session.run("printf '\x1b]0;title\a' > $'\x1b[2J\\xff'")
    for arguments in (["log"], ["diff"], ["diff", "--stat"], ["undo"]):
        output = executor(root, *arguments)
        assert "\x1b" not in output
        assert "\\x1b" in output


def test_a_folder_with_no_history_says_so_and_stays_without(root):
    assert "No action has changed" in executor(root, "log")
    assert "no command has run" in executor(root, "undo", status=125)
    assert "is not a folder" in executor(root, "diff", "--workspace", "missing", status=125)
    assert not (root.parent / "state/workspaces").exists()


def test_checkpoints_by_name(root):
    assert "executor undo start" in executor(root, "checkpoint", "start", "-m", "all green")
    with Session(root) as session:
        session.run("echo one > a; echo one > b")
        executor(root / "sub", "checkpoint")
        session.run("echo two >> a")
    assert executor(root, "log").splitlines()[-1].endswith("[checkpoint start]  all green")
    assert executor(root, "diff", "start..checkpoint-1", "--stat") == "created   a\ncreated   b\n"
    assert "+one\n+two\n" in json.loads(executor(root, "diff", "start", "--json"))["diff"]
    executor(root, "undo", "checkpoint-1")
    executor(root, "undo", "--back-to", "start", "--path", "b")
    assert shell(root, "ls; cat a") == "a\nsub\none\n"


def test_an_undo_lists_a_whole_folder_in_one_line(root):
    with Session(root) as session:
        session.run("mkdir -p build/x; touch build/x/{1..30} source")
    assert executor(root, "undo").splitlines()[1:-1] == [
        "  deleted   build/  (32 paths)",
        "  deleted   source",
    ]
