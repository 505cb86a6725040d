import os
import shutil
import sys

import pytest

from executor import History, UndoConflict
from executor.git.index import staged_content
from tests.workspace.journal.harness import kinds, shell, snapshot

REPOSITORY = """
git init -qb main; echo one > a; echo 'build/' > .gitignore; git add -A; git commit -qm first
mkdir build; echo built > build/out; echo draft > untracked; echo edited >> a
"""


def without_objects(state):
    return {path: value for path, value in state.items() if ".git/objects/" not in path}


@pytest.mark.parametrize(
    "command", ["git clean -xdff", "git reset --hard", "rm -rf .git", "find . -mindepth 1 -delete"]
)
def test_destruction_comes_back_byte_for_byte(root, start, command):
    shell(root, REPOSITORY + "git init -q nested")
    before = snapshot(root)
    session = start()
    session.run(command)
    assert snapshot(root) != before
    session.undo()
    assert snapshot(root) == before


def test_a_scripts_rmtree_comes_back(root, start):
    shell(root, REPOSITORY)
    before = snapshot(root)
    session = start()
    with session.action():
        shutil.rmtree(root / ".git")
    session.undo()
    assert snapshot(root) == before


def test_undo_never_removes_an_object_that_later_work_shares(root, start):
    shell(root, REPOSITORY)
    session = start()
    wrote = session.run("git hash-object -w untracked; echo 1 > other")
    session.run("git checkout -qb later; git add untracked; git commit -qm later")
    session.undo(wrote)
    assert not (root / "other").exists()
    assert shell(root, "git fsck --full >&2; git show later:untracked") == "draft\n"


@pytest.mark.parametrize(
    "command", ["git reset -q --hard", "git commit -qam second", "git stash -q", "git gc -q; rm a"]
)
def test_a_later_status_does_not_block_the_undo(root, start, command):
    shell(root, REPOSITORY)
    before = snapshot(root)
    session = start()
    action = session.run(command)
    session.run("touch -d 2020-01-01 .gitignore; git status")
    assert kinds(session.changes) == {".git/index": "modified"}
    shell(root, "touch -d 2021-01-01 .gitignore; git status")
    assert session.undo().undoes == (action,)
    assert (
        shell(root, "git fsck --full >&2; git status --short; git log --format=%s")
        == " M a\n?? untracked\nfirst\n"
    )
    after = snapshot(root)
    assert all(after[path] == value for path, value in before.items() if path != ".git/index")


def test_staging_something_later_is_later_work(root, start):
    shell(root, REPOSITORY)
    session = start()
    action = session.run("git reset -q --hard; git add -f build")
    shell(root, "git add untracked")
    with pytest.raises(UndoConflict) as conflict:
        session.undo(action)
    assert conflict.value.paths == (".git/index",)


def test_a_new_repository_goes_whole_unless_it_holds_later_work(root, start):
    session = start()
    action = session.run(REPOSITORY)
    undo = session.undo()
    assert snapshot(root) == {}
    session.undo(undo.id)
    shell(root, "git checkout -qb mine; git commit -qam mine")
    objects = set(snapshot(root / ".git/objects"))
    with pytest.raises(UndoConflict):
        session.undo(action)
    session.undo(action, skip_conflicts=True)
    assert {path for path in objects if len(path) > 20} <= set(snapshot(root / ".git/objects"))


def test_a_linked_worktrees_common_folder_is_covered(scratch, root, start):
    shell(root, REPOSITORY + "git worktree add -q ../linked")
    before = snapshot(root)
    session = start(scratch / "linked", extra_roots=[root / ".git"])
    session.run("echo new > b; git add b; git commit -qm second; git update-ref -d refs/heads/main")
    assert kinds(session.changes)["../project/.git/refs/heads/main"] == "deleted"
    session.close()
    History(scratch / "linked").undo()
    assert without_objects(snapshot(root)) == without_objects(before)


def test_a_root_added_after_a_crash_is_not_the_actions_creation(scratch, root, start):
    shell(scratch, "mkdir common; echo keep > common/HEAD")
    session = start()
    with session.journal.lock():
        session.journal.sync()
        session.journal.begin("abc", "echo 1 > a")
        shell(root, "echo 1 > a")
    assert kinds(start(extra_roots=[scratch / "common"]).undo().changes) == {"a": "deleted"}


@pytest.mark.parametrize("hash_name", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 4])
def test_every_index_format_is_read(root, hash_name, version):
    def staged(command):
        shell(root, command)
        return staged_content((root / ".git/index").read_bytes())

    shell(root, f"git init -q --object-format={hash_name}; mkdir d; echo 1 > d/a; echo 2 > d/ab; : > later")
    first = staged(f"git add d; git add -N later; git update-index --index-version {version}")
    assert first
    assert staged("touch -d 2020-01-01 d/a; git status; git write-tree") == first
    assert staged("git update-index --chmod=+x d/ab") not in (first, None)
    assert staged_content(b"DIRC not really") is None


def is_stale(root):
    """As make decides."""
    return (root / "source").stat().st_mtime_ns > (root / "output").stat().st_mtime_ns


def test_an_output_built_from_an_undone_edit_is_out_of_date(root, start):
    shell(root, "echo 1 > source; cp source output; touch -d 2020-01-01 source output")
    session = start()
    edit = session.run("echo 2 > source")
    session.run("cp source output")
    session.undo(edit)
    assert is_stale(root)


def test_an_undone_build_is_out_of_date_again(root, start):
    shell(root, "echo 1 > source; cp source output; touch -d 2020-01-01 source output")
    session = start()
    session.run("echo 2 > source; touch -d 2021-01-01 source")
    for command in ("cp source output", "rm output"):
        session.undo(session.run(command))
        assert is_stale(root)


@pytest.mark.parametrize("cache", ["", "PYTHONPYCACHEPREFIX=../cache"])
def test_python_does_not_run_the_bytecode_of_an_undone_edit(root, start, cache):
    python = f"{cache} {os.path.realpath(sys.executable)} -S -c 'import module'"
    shell(root, "echo 'print(1)' > module.py")
    session = start()
    edit = session.run("echo 'print(2)' > module.py")
    assert shell(root, python) == "2\n"
    undo = session.undo(edit)
    assert shell(root, python) == "1\n"
    session.undo(undo.id)
    assert shell(root, python) == "2\n"
