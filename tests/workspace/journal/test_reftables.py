"""An undo takes back a reftable's refs one by one, though a single file lists them all."""

import pytest

from executor import UndoConflict
from tests.git.programs import use_new_git
from tests.workspace.journal.harness import shell, snapshot
from tests.workspace.journal.test_repositories import COMMIT, PRUNE, REPOSITORY, tips

# Enough for git to merge away every table that the action saw.
FETCHES = (
    "for n in 1 2 3 4 5 6; do git update-ref refs/remotes/origin/$n feature/topic; done; git pack-refs --all"
)


@pytest.fixture
def watch():
    return True


@pytest.fixture(autouse=True)
def repository(root, monkeypatch):
    use_new_git(monkeypatch)
    shell(root, REPOSITORY)


def logs(root):
    return shell(root, "git reflog show HEAD; git reflog show main; git stash list; git status -sb")


@pytest.mark.parametrize(
    "command",
    [COMMIT, "git branch new", "git reset -q --hard feature/topic", "echo draft > a; git stash -q"],
)
@pytest.mark.parametrize("later", ["git tag mine feature/topic", FETCHES], ids=["tag", "fetches"])
def test_later_work_on_other_refs_stays(root, start, command, later):
    shell(root, "seq 200 | sed 's|.*|create refs/many/& HEAD|' | git update-ref --stdin; git pack-refs --all")
    session, before, logged = start(), tips(root), logs(root)
    action = session.run(command)
    done = tips(root)
    shell(root, later)
    both, logged_after = tips(root), logs(root)
    undo = session.undo(action)
    assert tips(root) == before | dict(both.items() - done.items())
    assert logs(root) == logged
    session.undo(undo.id)
    assert (tips(root), logs(root)) == (both, logged_after)


def test_actions_go_back_one_after_the_other(root, start):
    session, before = start(), tips(root)
    actions = []
    for number, command in enumerate(
        [COMMIT, "git checkout -qb x", "git branch y", "git branch -qD feature/topic"]
    ):
        actions.append(session.run(command))
        shell(root, f"git update-ref refs/remotes/origin/{number} main~")
    for action in reversed(actions):
        session.undo(action)
    assert {ref: tip for ref, tip in tips(root).items() if "remotes" not in ref} == before
    assert shell(root, "git status -sb") == "## main\n"


@pytest.mark.parametrize(
    ("command", "later"),
    [
        (COMMIT, "git commit -q --allow-empty -m mine"),
        (COMMIT, "git checkout -qb mine"),
        ("git branch new", "git checkout -q new"),
        ("git branch new", "git worktree add -q ../linked new"),
        ("git branch -qD feature/topic", "git branch feature"),
        ("git branch -qD feature/topic", PRUNE),
    ],
)
def test_later_work_that_rests_on_the_action_is_a_conflict(root, start, command, later):
    session = start()
    action = session.run(command)
    shell(root, later)
    state = snapshot(root / ".git")
    with pytest.raises(UndoConflict):
        session.undo(action)
    session.undo(action, skip_conflicts=True)
    assert snapshot(root / ".git") == state


def test_objects_that_a_later_action_pruned_come_back(root, start):
    shell(root, "git reflog expire --expire=now --all")
    session, before = start(), tips(root)
    action = session.run("git branch -qD feature/topic")
    session.run("git gc -q --prune=now")
    session.undo(action)
    assert tips(root) == before


def test_one_table_goes_back_only_with_its_list(root, start):
    session, before = start(), tips(root)
    action = session.run("git tag v")
    table = next(change.path for change in session.changes if change.path.endswith(".ref"))
    session.undo(action, paths=[table])
    assert tips(root) == before


def test_a_stash_stays_unless_all_of_it_goes_back_into_the_files(root, start):
    shell(root, "echo draft > a")
    session = start()
    action = session.run("git stash -q")
    shell(root, "echo mine > a")
    session.undo(action, skip_conflicts=True)
    assert shell(root, "git show stash:a") == "draft\n"
