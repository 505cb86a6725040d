"""The state of a deleted workspace, which holds its secrets, can be removed."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from executor import Database, Sandbox
from executor.workspace.state import workspace_state
from tests.cli.test_history import executor

SECRET = "q7Zr2Lx9Vb4Nw8Kd"


def used(folder):
    folder.mkdir(parents=True)
    (folder / ".env").write_text(f"API_KEY={SECRET}\n")
    with Sandbox(folder, runtime="bubblewrap") as box:
        box.run(f"cat .env > /dev/null; echo {SECRET[:8]}''{SECRET[8:]} | tee .envrc > $VIRTUAL_ENV/copy")
    return folder


def copies(state_home):
    return [path for path in state_home.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def prune_gone(outside):
    return json.loads(executor(outside, "log", "prune", "--gone", "--json"))


def note_of(folder):
    return Path(workspace_state(str(folder), create=False), "workspace-v1.json")


def test_by_its_path(outside, state_home):
    work = used(outside / "work")
    with closing(sqlite3.connect(work / "app.db", isolation_level=None)) as database:
        database.executescript(
            f"CREATE TABLE t (id INTEGER PRIMARY KEY, a); INSERT INTO t VALUES (1, '{SECRET}')"
        )
    with Database(work / "app.db", runtime="bubblewrap") as database:
        assert database.run("DELETE FROM t WHERE id = 1").outcome == "completed"
    shutil.rmtree(work)
    assert "add --all" in executor(outside, "log", "prune", "--workspace", work, status=125)
    assert copies(state_home)
    assert str(work) in executor(outside, "log", "prune", "--all", "--workspace", "work")
    assert not copies(state_home)
    assert "no state is kept" in executor(outside, "log", "prune", "--all", "--workspace", work, status=125)


def test_a_workspace_that_was_emptied_keeps_no_copy_in_the_journal(outside, state_home):
    work = used(outside / "work")
    (work / ".env").unlink()
    executor(work, "log", "prune", "--all")
    assert not [path for path in copies(state_home) if path.name.startswith("journal")]


@pytest.mark.parametrize("has_note", [True, False])
def test_gone_removes_only_what_is_gone(outside, has_note):
    gone, staying = used(outside / "a/gone"), used(outside / "staying")
    shutil.rmtree(outside / "a")
    if not has_note:
        note_of(gone).unlink()
    assert prune_gone(outside) == {"removed": [str(gone)], "kept": []}
    assert not note_of(gone).parent.exists()
    assert note_of(staying).exists()
    assert "No workspace is gone" in executor(outside, "log", "prune", "--gone")


@pytest.mark.parametrize("has_note", [True, False])
def test_a_workspace_on_a_disk_that_is_not_mounted_is_not_gone(outside, state_home, has_note):
    work = used(outside / "disk/work")
    note = note_of(work)
    note.write_text(json.dumps({"path": str(work), "mount_point": str(work.parent), "disk": 1}))
    if not has_note:
        note.unlink()
    shutil.rmtree(work)
    assert "may not be mounted" in executor(outside, "log", "prune", "--gone")
    assert copies(state_home)


def test_a_workspace_with_a_live_sandbox_is_not_gone(outside):
    work = used(outside / "work")
    with Sandbox(work, runtime="bubblewrap"):
        work.rename(outside / "moved")
        assert "still using" in prune_gone(outside)["kept"][0]["reason"]
        assert "still using" in executor(outside, "log", "prune", "--all", "--workspace", work, status=125)
        (outside / "moved").rename(work)


def test_state_of_an_unknown_workspace_is_named_and_kept(outside, state_home):
    (folder := state_home / "workspaces/0123").mkdir(parents=True)
    assert str(folder) in executor(outside, "log", "prune", "--gone")
    assert folder.exists()
