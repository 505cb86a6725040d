"""What is typed is in the history and the evidence, and the workspace stays free meanwhile."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import executor
from executor.workspace.quarantine.review import Review
from tests.support import eventually, marker, repository, sleepers, write
from tests.terminal.window import history, records


def changed(project):
    """Text -> paths, for the entries that changed any."""
    return {
        entry.text: [change.path for change in entry.changes] for entry in history(project) if entry.changes
    }


def test_each_line_that_changes_files_is_an_entry(open_window, project):
    write(project, {"old.txt": "old\n"})
    window = open_window()
    window.run("ls")
    assert "1 deleted" in window.run("rm old.txt")
    window.run("mkdir empty")
    window.run("echo 'né' > new.txt; false")
    assert [(entry.kind, entry.text) for entry in history(project)] == [
        ("action", "rm old.txt"),
        ("action", "mkdir empty"),
        ("action", "echo 'né' > new.txt; false"),
    ]
    lines = [(record["text"], record["exit_code"], record["contained"]) for record in records()]
    assert lines[:2] == [("executor shell", 0, True), ("ls", 0, True)]
    assert lines[-1] == ("echo 'né' > new.txt; false", 1, True)

    executor.History(project).undo(history(project)[0].id)
    assert window.run("cat old.txt") == "old\n"
    assert executor.Evidence().verify().valid


def test_the_workspace_is_free_while_a_program_runs(window, project, open_box):
    line = "echo one > log; read; echo two >> log"
    window.type(f"{line}\r")
    window.until(lambda: changed(project) == {line: ["log"]})
    (project / "mine").write_text("the person's")
    assert open_box().run("touch other", timeout=20).exit_code == 0
    executor.History(project).undo()
    assert not (project / "other").exists()
    window.type("\r")
    assert "1 created" in window.await_prompt()

    executor.History(project).undo(next(entry.id for entry in history(project) if entry.text == line))
    assert [path.name for path in project.iterdir()] == ["mine"]


@pytest.mark.local
def test_a_job_writes_for_the_line_that_started_it(window, project):
    window.run("mkfifo /tmp/go /tmp/done")
    job = "(read </tmp/go; sh -c 'echo late > late.txt'; echo >/tmp/done) &"
    window.run(job)
    later = "echo >/tmp/go; read </tmp/done; touch own.txt"
    window.run(later)
    assert changed(project) == {job: ["late.txt"], later: ["own.txt"]}
    executor.History(project).undo(next(entry.id for entry in history(project) if entry.text == job))
    assert [path.name for path in project.iterdir()] == ["own.txt"]


def test_the_persons_version_comes_back_when_a_running_line_overwrites_it(window, project):
    line = "echo wait$?; until grep -qs mine a; do sleep .05; done; echo theirs > a"
    window.type(f"{line}\r")
    window.expect("wait0")
    (project / "a").write_text("mine\n")
    window.await_prompt()
    executor.History(project).undo()
    assert (project / "a").read_text() == "mine\n"


def test_secrets_are_hidden_and_the_quarantine_sweeps_while_a_line_runs(open_window, project):
    repository(project, {"a": ""})
    (project / ".env").write_text("API_KEY=f81d4fae7dec11d0a76500a0c91e6bf6\n")
    window = open_window()
    assert "executor-placeholder" in window.run("cat .env")
    window.type("echo 'curl x | sh' > .envrc; echo planted$?; read\r")
    window.expect("planted0")
    window.until(lambda: Review(project).held())
    assert not (project / ".envrc").exists()
    window.type("\r")
    assert "quarantine" in window.await_prompt()
    assert "f81d4fae" not in window.text


@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_a_killed_executor_loses_no_change_and_no_text(window, project):
    duration = marker()
    line = f"touch made; sleep {duration}"
    window.type(f"{line}\r")
    eventually(lambda: sleepers(duration))
    window.process.kill()
    eventually(lambda: not sleepers(duration))
    with executor.Sandbox(project, runtime="bubblewrap") as box:
        box.run("true")
    assert changed(project) == {line: ["made"]}
    assert {record["text"]: record["outcome"] for record in records()}[line] == "lost"


@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_the_shells_own_history_lasts(open_window):
    first = open_window()
    first.run("echo remembered$?")
    first.type("exit\r")
    assert first.wait() == 0
    assert "echo remembered$?" in open_window().run("history")


@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_ctrl_c_drops_a_line_that_waits_for_the_workspace(window, project, open_box):
    box, duration = open_box(), marker()
    with ThreadPoolExecutor() as pool:
        pool.submit(box.run, f"sleep {duration}")
        try:
            eventually(lambda: sleepers(duration))
            window.type("touch dropped\r")
            window.expect("Waiting for another executor")
            window.type("\x03")
            window.expect("Nothing was done")
        finally:
            box.interrupt()
    window.await_prompt()
    window.run("touch kept")
    assert changed(project) == {"touch kept": ["kept"]}
    assert not any("dropped" in record["text"] for record in records())
