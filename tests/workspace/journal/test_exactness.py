"""Hard links, holes, set-id bits, a file with two writers, and a folder that takes the workspace's place."""

import os
import stat

import pytest

from executor import History, UndoConflict
from executor.model.changes import Gap
from executor.shell.host_mounts import HostMounts
from executor.workspace.journal.version import CHUNK_BYTES
from tests.workspace.journal.harness import shell, snapshot


@pytest.mark.parametrize(
    "commands",
    [
        ("rm b", "echo two >> a"),
        ("rm b", "rm a", "rm c"),
        ("rm b c", "mv a d", "echo two >> d"),
        ("sed -i s/one/two/ b", "chmod 600 a", "rm a c"),
    ],
)
def test_hard_links_come_together_again(root, start, commands):
    shell(root, "echo one > a; ln a b; ln a c")
    before = snapshot(root)
    session = start()
    for command in commands:
        session.run(command)
    for _ in commands:
        session.undo()
    assert snapshot(root) == before
    assert [(root / name).stat().st_nlink for name in "abc"] == [3, 3, 3]


@pytest.mark.parametrize("size", [8 * CHUNK_BYTES, 8 * CHUNK_BYTES + 5000])
def test_small_holes_come_back(root, start, size):
    with open(root / "disk", "wb") as file:
        for offset in range(5000, size - CHUNK_BYTES, 50_000):
            os.pwrite(file.fileno(), b"data", offset)
        file.truncate(size)
    before, blocks = snapshot(root), (root / "disk").stat().st_blocks
    session = start()
    session.undo(session.run("rm disk"))
    assert snapshot(root) == before
    assert (root / "disk").stat().st_blocks <= blocks + 16


def test_holes_are_not_read_and_need_no_room(root, start, monkeypatch):
    shell(root, "truncate -s 4G disk; echo middle >> disk; truncate -s 8G disk")
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *given: sizes.append(given[1]) or pread(*given))
    session = start(file_bytes=2**40, total_bytes=2**26)
    assert session.sync().uncovered == ()
    assert sum(sizes) < 2**22
    session.undo(session.run("rm disk"))
    assert shell(root, "wc -c < disk; tail -c +4294967297 disk | head -c 6").split() == [str(2**33), "middle"]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("command", "path", "expected"),
    [
        ("echo 1 > new; chmod 6755 new", "new", 0o755),
        ("chmod u+s plain", "plain", 0o644),
        ("chmod 2644 plain", "plain", 0o2644),
        ("chmod g+x marked", "marked", 0o654),
        ("mkdir -m 2755 shared", "shared", 0o2755),
        ("cp -p own copy", "copy", 0o755),
        ("touch -r own t; echo OWN > own; chmod 4755 own; touch -r t own", "own", 0o755),
        ("chmod g+s own", "own", 0o4755),
        ("touch own", "own", 0o4755),
        ("mv own a", "a", 0o4755),
        ("mv own z", "z", 0o4755),
        ("ln own a", "own", 0o4755),
        ("rm own", "plain", 0o644),
        ("mkdir d; echo 1 > d/new; chmod 4111 d/new; chmod 100 d", "d/new", 0o111),
    ],
)
def test_a_command_leaves_no_new_set_id_bit(ordinary_user, root, start, command, path, expected):
    shell(
        root,
        "echo own > own; echo 1 > plain; echo 2 > marked; chmod 4755 own; chmod 644 plain; chmod 2644 marked",
    )
    before = snapshot(root)
    session = start()
    action = session.run(command)
    assert mode(root / path) == expected
    session.undo(session.undo(session.undo(action).id).id)
    session.run("true")
    assert snapshot(root) == before


@pytest.mark.parametrize("later", ["true", "rm a", "echo 0 > a"])
def test_a_file_that_another_program_overwrote_is_always_a_conflict(root, start, later):
    shell(root, "echo 0 > a")
    session = start()
    action = session.run("echo 1 > a; echo 1 > b")
    store = session.journal._store
    position = store.last_position()
    delta = store.delta(position, b"a")
    with store.writing():
        store.put_deltas(
            position, [delta._replace(after=delta.after._replace(content=b"", gap=Gap.OVERWRITTEN))]
        )
    shell(root, later)
    state = snapshot(root)
    with pytest.raises(UndoConflict, match="a was changed by another program too"):
        session.undo(action)
    session.undo(action, skip_conflicts=True)
    del state["b"]
    assert snapshot(root) == state


def test_an_undo_removes_nothing_from_a_folder_that_took_the_workspaces_place(scratch, root, start):
    shell(root, "echo 0 > old")
    session = start()
    action = session.run("echo 1 > a; rm old; touch -d 2020-01-01 a")
    session.close()
    shell(scratch, "rm -r project; mkdir project; echo 1 > project/a")
    with pytest.raises(UndoConflict, match="took the workspace's place"):
        History(root).undo(action)
    History(root).undo(action, skip_conflicts=True)
    session = start()
    session.undo(session.run("echo 2 > a"))
    assert shell(root, "cat a old") == "1\n0\n"


def test_a_faithful_copy_of_the_workspace_can_be_undone(scratch, root, start):
    session = start()
    session.run("echo 1 > a")
    shell(scratch, "mv project old; cp -a old project")
    session.undo()
    assert (snapshot(root), set(snapshot(scratch / "old"))) == ({}, {"a"})


@pytest.mark.parametrize(
    "command", ["rmdir project; mkdir project", "mv project old; mkdir project", "rmdir project"]
)
def test_a_replaced_workspace_is_noticed_once(scratch, root, command):
    mounts = HostMounts((str(root),))
    assert not mounts.changed()
    shell(scratch, command)
    assert [mounts.changed(), mounts.changed()] == [True, False]
    mounts.close()
