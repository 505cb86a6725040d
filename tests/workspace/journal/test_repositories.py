"""After any undo, the real git finds the repository sound."""

import random
import subprocess
from contextlib import suppress

import pytest

from executor import UndoConflict
from tests.git.programs import use_new_git
from tests.workspace.journal.harness import GIT_ENVIRONMENT, shell, snapshot

REPOSITORY = """
git init -qb main; mkdir d; echo one > a; echo one > d/b; git add -A; git commit -qm first
git checkout -qb feature/topic; echo topic > d/c; git add -A; git commit -qm topic; git checkout -q main
"""
PRUNE = "git reflog expire --expire=now --all; git gc -q --prune=now"
COMMIT = "echo two > a; git commit -qam second"


@pytest.fixture
def watch():
    return True


def refs(root):
    return shell(root, "git fsck --full --no-dangling >&2; git log --all >/dev/null; git show-ref --head")


@pytest.mark.parametrize("packing", ["", "git gc -q"], ids=["loose", "packed"])
@pytest.mark.parametrize(
    ("setup", "command"),
    [
        ("", "git branch -qD feature/topic"),
        ("git tag -am note v1 feature/topic; git branch -qD feature/topic", "git tag -d v1"),
        ("echo draft > a; git stash -q", "git stash drop -q"),
        ("echo staged > d/new; git add d; git write-tree", "git rm -qf d/new"),
    ],
)
def test_objects_that_a_later_action_pruned_come_back(root, start, packing, setup, command):
    shell(root, f"{REPOSITORY}{setup}\ngit reflog expire --expire=now HEAD\n{packing}")
    before = refs(root), shell(root, "git ls-files -s; git stash list")
    session = start()
    action = session.run(command)
    session.run("git repack -qad; git prune; rm -f .git/objects/info/commit-graph")
    session.undo(action)
    assert (refs(root), shell(root, "git ls-files -s; git stash list")) == before


def test_objects_that_the_journal_lacks_are_a_conflict(root, start):
    shell(root, REPOSITORY)
    session = start()
    action = session.run("git branch -qD feature/topic; echo 1 > other")
    shell(root, PRUNE)
    before = refs(root)
    with pytest.raises(UndoConflict, match="which git has removed since"):
        session.undo(action)
    session.undo(action, skip_conflicts=True)
    assert (refs(root), (root / "other").exists()) == (before, False)


def test_a_missing_blob_deep_in_the_history_is_found(root, start):
    shell(
        root,
        REPOSITORY
        + "git checkout -q feature/topic; git rm -q d/c; git commit -qm gone; git checkout -q main",
    )
    blob = shell(root, "git rev-parse feature/topic~:d/c").strip()
    session = start()
    action = session.run("git branch -qD feature/topic")
    (root / ".git/objects" / blob[:2] / blob[2:]).unlink()
    with pytest.raises(UndoConflict, match=blob[:12]):
        session.undo(action)


@pytest.mark.parametrize(
    ("setup", "command", "later", "reason"),
    [
        ("", "git tag v1", "git gc -q", "was packed"),
        ("", "git tag v1", "git pack-refs --all --no-prune", "was packed"),
        ("git gc -q", COMMIT, "git gc -q", "was packed"),
        ("", "echo draft > a; git stash -q", "git gc -q", "was packed"),
        ("git tag v1", "git tag -d v1", "git tag v1 feature/topic; git gc -q", "is now in packed-refs"),
        ("git tag v1", "git tag -d v1", "git tag v1/a; git gc -q", "clashes"),
        ("git tag v1; git gc -q", "git tag -d v1", "git tag v1 feature/topic", "would hide"),
        ("", "git branch new", "git checkout -q new", "was pointed at refs/heads/new"),
        ("", "git branch new", "git worktree add -q ../linked new", "was pointed at refs/heads/new"),
    ],
)
def test_an_undo_that_would_not_have_its_effect_is_refused(root, start, setup, command, later, reason):
    shell(root, REPOSITORY + setup)
    session = start()
    action = session.run(f"sleep 0.02; {command}")
    shell(root, later)
    state, before = snapshot(root), refs(root)
    with pytest.raises(UndoConflict, match=reason):
        session.undo(action)
    assert snapshot(root) == state
    session.undo(action, skip_conflicts=True)
    assert refs(root) == before


def test_a_commit_goes_back_although_its_branch_was_packed_since(root, start):
    shell(root, REPOSITORY + "git checkout -q feature/topic")
    before = refs(root)
    session = start()
    action = session.run(COMMIT)
    shell(root, "git gc -q")
    session.undo(action)
    assert (refs(root), shell(root, "git status --short")) == (before, "")


def test_undoing_in_order_walks_back_through_a_gc(root, start):
    shell(root, REPOSITORY + "git gc -q")
    session = start()
    states = []
    for command in (COMMIT, "git tag v1", "git branch -qD feature/topic", PRUNE, "git checkout -qb new"):
        states.append(refs(root))
        session.run(command)
    for state in reversed(states):
        session.undo()
        assert refs(root) == state


@pytest.mark.parametrize("later", ["echo 3 > d/b; git add d", "echo 3 > d/b; git commit -qam mine"])
def test_skipping_conflicts_takes_back_no_half_of_a_commit(root, start, later):
    shell(root, REPOSITORY)
    session = start()
    action = session.run(f"{COMMIT}; git branch -qD feature/topic")
    shell(root, later)
    look = "git rev-parse HEAD; git reflog; git ls-files -s"
    before = shell(root, look)
    session.undo(action, skip_conflicts=True)
    assert shell(root, look) == before
    assert "feature/topic" in refs(root)


def test_a_stash_stays_if_its_files_cannot_go_back(root, start):
    shell(root, REPOSITORY + "echo draft > a")
    session = start()
    action = session.run("git stash -q")
    shell(root, "echo mine > a")
    session.undo(action, skip_conflicts=True)
    assert shell(root, "git show stash:a") == "draft\n"


@pytest.mark.parametrize("paths", [None, [".git/objects"], [".git/HEAD"]])
def test_a_new_repository_with_later_work_stays_whole(root, start, paths):
    session = start()
    action = session.run(REPOSITORY)
    shell(root, "git tag mine")
    state = snapshot(root / ".git")
    with pytest.raises(UndoConflict):
        session.undo(action, paths=paths)
    session.undo(action, paths=paths, skip_conflicts=True)
    assert snapshot(root / ".git") == state


def test_the_end_of_a_shallow_history_stays_for_a_later_branch(scratch, root, start):
    shell(scratch, f"mkdir origin; cd origin; {REPOSITORY}{COMMIT}")
    shell(root, "git init -qb main; git commit -q --allow-empty -m own")
    session = start()
    action = session.run("git fetch -q --depth 1 ../origin main:theirs")
    shell(root, "git branch mine theirs")
    session.undo(action, skip_conflicts=True)
    assert "refs/heads/mine" in refs(root)


def test_a_split_index_goes_back_only_while_its_other_file_is_there(root, start):
    shell(root, f"{REPOSITORY}git config core.splitIndex true; git config splitIndex.maxPercentChange 100")
    shell(root, "git update-index --split-index")
    session = start()
    action = session.run("echo two > a; git add a")
    shell(root, "touch -d tomorrow d/b; git status")
    session.undo(action)
    action = session.run("echo two > a; git add a")
    shell(root, "old=$(ls .git/sharedindex.*); git update-index --no-split-index; rm $old")
    with pytest.raises(UndoConflict):
        session.undo(action)
    session.undo(action, skip_conflicts=True)
    assert shell(root, "git show :a") == "two\n"


COMMANDS = [
    "echo {n} > a; git commit -qam {n}",
    "echo {n} > d/{n}; git add d; git commit -qm {n}",
    "echo {n} > a; git commit -qa --amend -m {n}",
    "echo {n} > d/b; git add d",
    "echo {n} > a; git stash -q",
    "git stash drop -q",
    "git reset -q --hard HEAD~",
    "git checkout -qb x/{name}",
    "git checkout -q x/{name}",
    "git checkout -q main",
    "git branch -qD x/{name}",
    "git tag -fam {n} {name}",
    "git tag -d {name}",
    "git -C ../origin commit -q --allow-empty -m {n}; git fetch -q",
    "git pack-refs --all",
    "git commit-graph write --reachable --split",
    # By itself, it leaves a commit graph that names what it dropped.
    "git repack -qad --write-midx; rm -rf .git/objects/info/commit-graph*",
    "git gc -q --prune=now",
    PRUNE,
]


def tips(root):
    return dict(line.split()[::-1] for line in refs(root).splitlines() if " refs/" in line)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        (kind, seed)
        for kind, count in (("plain", 6), ("reftable", 4), ("split index", 2))
        for seed in range(count)
    ],
)
def test_random_work_and_undos_leave_the_repository_sound(scratch, root, start, monkeypatch, kind, seed):
    if kind == "reftable":
        use_new_git(monkeypatch, GIT_DEFAULT_HASH=("sha1", "sha256")[seed % 2])
    shell(scratch, f"mkdir origin; cd origin; {REPOSITORY}git clone -q . ../project")
    if kind == "split index":
        shell(root, f"git config core.splitIndex true; git config splitIndex.maxPercentChange {seed * 50}")
    rng, session = random.Random(seed), start()
    # An action's id -> the refs before and after it.
    actions = {}
    now = tips(root)
    for number in range(45):
        before = now
        command = ["bash", "-c", rng.choice(COMMANDS).format(n=number, name=rng.choice("pq"))]
        print(number, command[2])
        if actions and rng.random() < 0.35:
            action, skip = rng.choice(list(actions)[-4:]), rng.random() < 0.4
            print("  instead: undo", action, skip)
            with suppress(UndoConflict):
                session.undo(action, skip_conflicts=skip)
                old, new = actions.pop(action)
                now = tips(root)
                for ref in {*old, *new, *before, *now}:
                    if old.get(ref) == new.get(ref):
                        assert now.get(ref) == before.get(ref)
                    elif skip:
                        assert now.get(ref) in (old.get(ref), before.get(ref))
                    else:
                        assert now.get(ref) == old.get(ref)
                        assert before.get(ref) in (old.get(ref), new.get(ref))
        elif rng.random() < 0.3:
            print("  by the person")
            subprocess.run(command, cwd=root, env=GIT_ENVIRONMENT, capture_output=True)
            now = tips(root)
        else:
            with session.action() as action:
                subprocess.run(command, cwd=root, env=GIT_ENVIRONMENT, capture_output=True)
            print("  as", action)
            now = tips(root)
            actions[action] = before, now
