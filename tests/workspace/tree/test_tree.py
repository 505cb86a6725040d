import os
import select
import subprocess

import pytest

from executor import WorkspaceError
from executor.workspace.tree import ROOT, Tree, inotify
from executor.workspace.tree.entry import stamp_of

COMMANDS = [
    "mkdir -p a/b/c; echo 1 > a/b/c/f; echo 1 > a/g; mkfifo a/pipe; ln -s a link",
    "echo 2 >> a/b/c/f",
    "mv a z",
    "echo 3 >> z/b/c/f; chmod 700 z/b",
    "mv z/b b; mv z a; mv b a/b",
    "ln a/g a/b/h; echo 4 >> a/b/h; rm a/b/h",
    "rm -r a/b; mkdir -p a/b/c; : > a/b/c/new",
    "echo 5 > a/b/c/new",
    "mv a/b ../left; : > ../left/c/unseen",
    "mv ../left ./-back; : > ./-back/c/seen",
    "rm -r a; : > a",
]


def on_disk(root):
    paths = subprocess.check_output(["find", ".", "-print0"], cwd=root).split(b"\0")[:-1]
    return {path.removeprefix(b"./"): stamp_of(os.lstat(bytes(root) + b"/" + path)) for path in paths}


def indexed(tree):
    return {path: tree.stamp(path) for path in tree}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.mark.parametrize(
    "setting", ["watched", "no inotify", "few watches", "remote file system", "overflow"]
)
def test_the_index_and_every_cursor_follow_the_disk(root, monkeypatch, setting):
    if setting == "few watches":
        monkeypatch.setattr(inotify, "watch_budget", lambda: 3)
    if setting == "remote file system":
        monkeypatch.setattr(inotify, "_LOCAL_FILE_SYSTEMS", {})
    if setting == "overflow":
        read = inotify.Inotify.read
        monkeypatch.setattr(inotify.Inotify, "read", lambda self: (read(self) and set(), True))
    with Tree(str(root), watch=setting != "no inotify") as tree:
        prompt, late = tree.cursor(), tree.cursor()
        reported = set()
        for command in COMMANDS:
            before = on_disk(root)
            subprocess.run(["bash", "-ec", command], cwd=root, check=True)
            tree.refresh()
            after = on_disk(root)
            assert indexed(tree) == after, command
            taken = prompt.take()
            assert taken >= {path for path in {*before, *after} if before.get(path) != after.get(path)}
            reported |= taken
        assert late.take() == reported
        assert late.take() == set()


def test_a_quiet_refresh_looks_at_no_file_and_an_edit_at_one(root, monkeypatch):
    for number in range(50):
        (root / str(number)).touch()
    with Tree(str(root)) as tree:
        looked_at = []
        lstat = os.lstat
        monkeypatch.setattr(
            os, "lstat", lambda name, **options: looked_at.append(name) or lstat(name, **options)
        )
        tree.refresh()
        assert (looked_at, tree.polled) == ([], 0)
        (root / "7").write_text("edit")
        assert select.select([tree], [], [], 1)[0]
        tree.refresh()
        assert looked_at == [b"7"]


def test_a_real_queue_overflow_means_a_scan(root):
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        queue = int(limit.read())
    for name in "abc":
        (root / name).touch()
    (root / "d").mkdir()
    with Tree(str(root)) as tree:
        for _ in range(queue // 2 + 1):
            os.utime(root / "a")
            os.utime(root / "b")
        (root / "c").write_text("no event is left for this")
        (root / "d").rmdir()
        (root / "d").mkdir()
        tree.refresh()
        assert indexed(tree) == on_disk(root)
        (root / "d/new").touch()
        tree.refresh()
        assert b"d/new" in tree


def test_watches_are_given_back_when_the_users_limit_is_reached(root):
    for number in range(20):
        (root / str(number)).touch()
    with Tree(str(root)) as tree:
        tree._inotify._budget = 5
        tree.rescan()
        with open(f"/proc/self/fdinfo/{tree.fileno()}") as watches:
            assert watches.read().count("inotify wd:") <= 5
        for number in range(20):
            (root / str(number)).write_text("changed")
        tree.refresh()
        assert indexed(tree) == on_disk(root)


def test_without_events_a_file_as_new_as_the_scan_is_reported_again(root):
    """A second write within one tick of the clock leaves the same size and timestamps."""
    with Tree(str(root), watch=False) as tree:
        cursor = tree.cursor()
        for _ in range(20):
            (root / "a").write_text("1")
            tree.refresh()
            cursor.take()
            tree.refresh()
            if cursor.take() == {b"a"}:
                return
    pytest.fail("a recent file was trusted")


def test_symlinks_are_never_followed(root, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").touch()
    (root / "link").symlink_to(tmp_path / "outside")
    with Tree(str(root)) as tree, tree.folders() as folders:
        assert set(tree) == {ROOT, b"link"}
        for path in (b"link/file", b"link", b"../outside/file"):
            with pytest.raises(OSError):
                folders.open_file(path)
        with pytest.raises(OSError):
            folders.chmod(b"link", 0)


def test_an_extra_root_is_followed_even_when_it_is_replaced(root, tmp_path):
    common = tmp_path / "main/.git"
    common.mkdir(parents=True)
    with Tree(str(root), [str(common), str(root / "inside")]) as tree:
        common.rmdir()
        tree.refresh()
        assert set(tree) == {ROOT}
        common.mkdir()
        (common / "HEAD").touch()
        tree.refresh()
        assert set(tree) == {ROOT, b"../main/.git", b"../main/.git/HEAD"}


def test_a_workspace_that_vanishes_is_an_error_and_not_an_empty_one(root):
    with Tree(str(root)) as tree:
        root.rename(root.with_name("moved"))
        with pytest.raises(WorkspaceError, match="no longer exists"):
            tree.refresh()
