"""The copy outlasts its sandbox. The next one gets only what changed, and nothing that the last one forged or left."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from executor.runtimes import engine, kept_copies
from executor.workspace.mirror import mirror
from executor.workspace.mirror.records import FILE, PART, SAME
from tests.sqlite_app import App
from tests.support import eventually, git, marker, ok, repository, sleepers, write

SECRET = "API_TOKEN=sk-live-4f9a8b7c6d5e4f3a2b1c\n"
FILES = {"a/x": "aaa", "b/x": "bbb", "twin": "aaa", "script": "echo"}
# All that a command can see of the workspace and of the other volumes.
SURVEY = """
find . -mindepth 1 -printf '%P %y %m %l\\n' -type f -printf '%n\\n' -exec cat {} ';' -printf '\\n' | sort
python3 -c 'import glob, os; print([p for p in glob.glob("**", recursive=True) if os.listxattr(p)])'
grep -rsl forged /tmp ~ /opt/executor/[!v]* /opt/executor/.[!.]*; true
"""


# A pod's volumes go with it.
pytestmark = pytest.mark.parametrize("runtime", ["copy"], indirect=True)


@pytest.fixture
def sent(monkeypatch, project):
    """The workspace's files whose content, or else whose digest, has gone to a sandbox."""
    paths, sound = {"content": set(), "digest": set()}, mirror.batches

    def note(record):
        path = os.fsdecode(record.path)
        if record.kind in (FILE, PART, SAME) and (project / path).exists():
            paths["digest" if record.kind == SAME else "content"].add(path)
        return record

    monkeypatch.setattr(mirror, "batches", lambda records: sound(map(note, records)))
    return paths


def volumes_of(workspace):
    with closing(engine.connect()) as api:
        return api.volumes({"label": f"contained-executor.copy.workspace={workspace}"})["Volumes"] or []


def settle(open_box, *workspace):
    """A file that has only just been written is compared by its digest once more."""
    for _ in range(2):
        time.sleep(0.05)
        open_box(*workspace).close()


def test_opening_again_sends_only_what_changed(open_box, project, sent):
    repository(project, {**FILES, "gone": "1", "edited": "1"})
    settle(open_box)
    with open_box() as box:
        ok(box, "echo inside > made")
    write(project, {"edited": "longer", "new": "1"})
    (project / "gone").unlink()
    sent["content"].clear()
    sent["digest"].clear()
    box = open_box()
    assert sent["content"] == {"edited", "new"}
    compared = {path for path in sent["digest"] if ".git" not in path}
    assert compared == {"made"}
    assert ok(box, "git status --porcelain") == git(project, "status", "--porcelain")
    assert not box.run("git commit -qam more").notices
    assert git(project, "log", "-1", "--format=%s") == "more\n"


FORGERIES = {
    "content under the same size and time": "cp -p a/x /tmp/t; printf zzz > a/x; touch -r /tmp/t a/x; rm /tmp/t",
    "folders swapped": "mv a c; mv b a; mv c b",
    "a folder turned into a link": "rm -r a; ln -s b a",
    "a hard link": "ln -f a/x twin",
    "modes": "chmod 4755 script; chmod 0 b/x b",
    "attributes": """python3 -c 'import os; [os.setxattr(p, "user.k", b"forged") for p in ("a", "a/x")]'""",
    "new things": """mkdir -p .git/hooks; echo forged > a/new; mkfifo pipe; echo forged > a/x-wal
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'""",
    "other places": "for d in /tmp ~ /opt/executor /opt/executor/settings ..; do echo forged > $d/left; done; true",
    "the inventory": "printf zzz > a/x; rm /opt/executor/inventory; mkfifo /opt/executor/inventory",
    "a tree too deep to remove": """python3 -c 'import os; os.chdir("/opt/executor")
for _ in range(3000): os.mkdir("d"); os.chdir("d")'""",
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_nothing_that_a_sandbox_did_to_its_copy_reaches_the_next(open_box, project, monkeypatch, forgery):
    """The policy is read-only, and the sandbox is killed before its changes can be put right."""
    write(project, FILES)
    time.sleep(0.05)
    # So that the files are old enough to be trusted by their stamps.
    monkeypatch.setattr(
        mirror.Mirror, "_push", lambda *ends, push=mirror.Mirror._push: (push(*ends), time.sleep(0.05))
    )
    box = open_box(policy="read-only")
    before = ok(box, SURVEY)
    sandbox = box._provider.shell.sandbox
    sandbox.mirror.pull = lambda *_: []
    ok(
        box,
        "python3 -c 'import os, sys; sys.exit(os.system(sys.stdin.read()) > 0)'",
        stdin=FORGERIES[forgery],
    )
    sandbox.mirror.pull_scratch = lambda: None
    box.close()
    assert ok(open_box(), SURVEY) == before


def test_a_workspace_under_tmp_is_kept_and_the_rest_of_tmp_is_not(open_box, sent):
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        write(project := Path(top, "project"), FILES)
        with open_box(project) as box:
            inode = ok(box, "stat -c %i a/x; echo 1 > /tmp/left; echo 1 > ../left")
        assert ok(open_box(project), "stat -c %i a/x; ls /tmp ..").split() == [
            inode.strip(),
            *("..:", "project", "/tmp:", os.path.basename(top)),
        ]


def test_a_file_that_has_become_a_secret_is_gone_from_the_copy(open_box, project):
    write(project, {".env": SECRET, "notes": "sk-live plans"})
    revealing = '[workspace]\nreveal = [".env"]'
    with open_box(settings=revealing) as box:
        ok(box, "grep -q sk-live .env; ln .env /opt/executor/a; cp .env /opt/executor/venv/../b; true")
    with open_box(settings='[workspace]\nhide = ["notes"]') as box:
        assert box.run("grep -rs sk-live . /opt/executor /tmp").stdout == ""
    assert ok(open_box(settings=revealing), "cat .env notes") == SECRET + "sk-live plans"


def test_a_database_is_compared_with_its_log(open_box, project, sent):
    count = (
        """python3 -c 'import sqlite3; print(*sqlite3.connect("app.db").execute("SELECT count(*) FROM t"))'"""
    )
    with App(project / "app.db", "wal") as app:
        settle(open_box)
        app.add("only in the log")
        with open_box() as box:
            assert ok(box, count) == "(1,)\n"
        sent["content"].clear()
        assert (ok(open_box(), count), sent["content"]) == ("(1,)\n", set())


def test_sandboxes_at_once_each_have_their_own_copy(open_box, project, monkeypatch):
    monkeypatch.setattr(kept_copies, "_MOST_AT_ONCE", 2)
    boxes = [open_box() for _ in range(3)]
    for number, box in enumerate(boxes):
        ok(box, f"echo {number} >> shared; mkdir /opt/executor/mine")
    assert [ok(box, "cat shared") for box in boxes] == ["0\n1\n2\n"] * 3
    assert len(volumes_of(project)) == 4


OWNER = "import executor, sys; executor.Sandbox(sys.argv[1], runtime='docker').run(sys.argv[2])"


def test_after_a_killed_owner_the_copy_is_used_again_without_its_unfinished_work(open_box, project, sent):
    write(project, FILES)
    duration = marker()
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, project, f"echo z > /opt/executor/left; sleep {duration}"]
    ) as owner:
        eventually(lambda: sleepers(duration))
        owner.kill()
    assert ok(open_box(), "cat a/x; test ! -e /opt/executor/left") == "aaa"
    assert sent["content"] == set()


def test_a_copy_that_another_container_has_is_left_alone(open_box, project):
    with open_box() as box:
        image = box._provider.runtime.system_id
    first = [volume["Name"] for volume in volumes_of(project)]
    with closing(engine.connect()) as api:
        binds = api.create_host_config(binds=[f"{name}:/{name}" for name in first], network_mode="none")
        other = api.create_container(image, "true", host_config=binds)
        try:
            open_box().close()
        finally:
            api.remove_container(other)
    assert len(volumes_of(project)) == 2 * len(first)


@pytest.mark.parametrize("lost", ["volumes", "inventory"])
def test_losing_a_part_of_it_costs_only_time(open_box, project, state_home, lost):
    write(project, FILES)
    settle(open_box)
    if lost == "inventory":
        [inventory] = state_home.glob("copies/*/0/inventory")
        inventory.write_bytes(inventory.read_bytes()[:-9])
    else:
        with closing(engine.connect()) as api:
            for volume in volumes_of(project):
                api.remove_volume(volume["Name"])
    assert ok(open_box(), "cat a/x b/x") == "aaabbb"


def test_pruning_removes_the_copy_of_a_deleted_workspace(open_box, project, state_home):
    open_box().close()
    assert volumes_of(project)
    shutil.rmtree(project)
    subprocess.run(
        [sys.executable, "-m", "executor", "log", "prune", "--gone"], check=True, capture_output=True
    )
    assert (volumes_of(project), list(state_home.glob("copies/*"))) == ([], [])


def test_a_copy_that_was_long_unused_goes_when_another_is_opened(open_box, project, outside, state_home):
    open_box().close()
    [notes] = state_home.glob("copies/*/0")
    os.utime(notes, (1e9, 1e9))
    (outside / "other").mkdir()
    open_box(outside / "other")
    assert volumes_of(project) == []
