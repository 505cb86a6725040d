"""A repository that a person and the sandbox both work in: nothing is torn, and no commit is lost."""

import random
import subprocess
from contextlib import suppress

import pytest

from executor.workspace.mirror.original import CHECKOUT_KEPT, CONFLICT, GIT_LOCKED, REF_CONFLICT
from tests.support import git, repository, write
from tests.workspace.mirror.pair import paired


@pytest.fixture
def pair(pair):
    repository(pair.here, {"a": "1", "b": "1"})
    pair.push()
    return pair


def commit(root, name):
    write(root, {name: name})
    git(root, "add", name)
    git(root, "commit", "-qm", name)
    return tip(root)


def tip(root, ref="HEAD"):
    return git(root, "rev-parse", ref).strip()


def assert_sound(root):
    done = subprocess.run(
        ["git", "-C", root, "fsck", "--no-dangling"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def assert_agreed(pair):
    for root in (pair.here, pair.there):
        assert_sound(root)
        assert not list(root.glob(".git/**/*.lock"))
    for question in (
        ["for-each-ref"],
        ["ls-files", "--stage"],
        ["rev-parse", "--symbolic-full-name", "HEAD"],
    ):
        assert git(pair.here, *question) == git(pair.there, *question)


@pytest.mark.parametrize("person_packs", [False, True])
@pytest.mark.parametrize("sandbox_packs", [False, True])
def test_of_two_commits_on_one_branch_the_persons_stands(pair, person_packs, sandbox_packs):
    ours, theirs = commit(pair.here, "person"), commit(pair.there, "agent")
    for root, packs in ((pair.here, person_packs), (pair.there, sandbox_packs)):
        if packs:
            git(root, "gc", "-q", "--prune=now")
    pair.push()
    pair.sync()
    [kept] = pair.told(REF_CONFLICT)
    assert (tip(pair.here), tip(pair.here, kept.removeprefix(".git/"))) == (ours, theirs)
    assert git(pair.here, "status", "--porcelain") == "?? agent\n"
    assert_agreed(pair)


def test_an_editors_status_is_no_conflict(pair):
    theirs = commit(pair.there, "agent")
    (pair.here / "a").touch()
    git(pair.here, "status")
    pair.sync()
    assert (tip(pair.here), git(pair.here, "status", "--porcelain"), pair.original.refusals) == (
        theirs,
        "",
        [],
    )


@pytest.mark.parametrize("version", ["2", "4"])
def test_what_the_person_staged_stays_staged_on_the_sandboxs_commit(pair, version):
    theirs = commit(pair.there, "agent")
    write(pair.here, {"a": "staged", "later": "1"})
    git(pair.here, "add", "a")
    git(pair.here, "add", "-N", "later")
    git(pair.here, "update-index", "--index-version", version)
    pair.sync()
    assert (tip(pair.here), git(pair.here, "status", "--porcelain")) == (theirs, "M  a\n A later\n")
    assert_agreed(pair)


def test_where_both_staged_one_path_the_sandboxs_index_is_kept_beside(pair):
    for root in (pair.here, pair.there):
        write(root, {"a": root.name})
        git(root, "add", "a")
    pair.sync()
    assert git(pair.here, "show", ":a") == "here"
    assert [name.partition("-")[0] for name in pair.told(CONFLICT)] == [".git/index.sandbox", "a.sandbox"]


@pytest.mark.parametrize("how", [["-b", "topic"], ["--detach"]])
def test_the_sandbox_does_not_switch_branches_under_a_persons_commit(pair, how):
    git(pair.there, "checkout", "-q", *how)
    ours, theirs = commit(pair.here, "person"), commit(pair.there, "agent")
    pair.sync()
    assert (git(pair.here, "branch", "--show-current"), tip(pair.here)) == ("main\n", ours)
    assert git(pair.here, "branch", "--contains", theirs)
    assert pair.told(CHECKOUT_KEPT) == [".git/HEAD"]
    assert_agreed(pair)


def test_a_branch_that_the_person_has_left_takes_the_sandboxs_commit(pair):
    git(pair.here, "checkout", "-qb", "mine")
    ours, theirs = commit(pair.here, "person"), commit(pair.there, "agent")
    pair.sync()
    assert (tip(pair.here), tip(pair.here, "main"), pair.told(REF_CONFLICT)) == (ours, theirs, [])
    assert_agreed(pair)


def test_a_commit_that_waits_for_its_editor_is_not_disturbed(pair):
    (pair.here / ".git/index.lock").write_text("in progress")
    start, theirs = tip(pair.here), commit(pair.there, "agent")
    pair.sync()
    assert (tip(pair.here), (pair.here / ".git/index.lock").read_text()) == (start, "in progress")
    assert git(pair.here, "branch", "--contains", theirs)
    assert pair.told(GIT_LOCKED) == [".git/index.lock"]
    assert not (pair.there / ".git/index.lock").exists()


def test_a_lock_that_a_killed_git_left_in_the_sandbox_stays_there(pair):
    write(
        pair.there,
        {".git/index.lock": "", ".git/refs/heads/main.lock": "", ".git/objects/pack/tmp_pack_x": ""},
    )
    pair.sync()
    commit(pair.here, "person")
    assert not list(pair.here.glob(".git/objects/pack/*"))


@pytest.mark.parametrize("pruner", ["here", "there"])
def test_a_gc_at_one_end_takes_nothing_that_the_other_has_just_used(pair, pruner):
    dropped = commit(pair.here, "dropped")
    git(pair.here, "reset", "-q", "--hard", "HEAD^")
    git(pair.here, "reflog", "expire", "--expire=now", "--all")
    pair.push()
    git(pair.there if pruner == "here" else pair.here, "branch", "rescued", dropped)
    git(getattr(pair, pruner), "gc", "-q", "--prune=now")
    pair.push()
    pair.sync()
    assert tip(pair.here, "rescued") == dropped
    assert_agreed(pair)


def test_a_gc_alone_frees_the_space_at_both_ends(pair):
    git(pair.there, "gc", "-q")
    pair.sync()
    assert git(pair.here, "count-objects").startswith("0 objects")
    assert_agreed(pair)


def test_the_sandboxs_stashes_outlast_the_persons_gc(pair):
    for text in ("first", "second"):
        write(pair.there, {"a": text})
        git(pair.there, "stash", "-qm", text)
    git(pair.here, "gc", "-q")
    pair.sync()
    assert len(git(pair.here, "stash", "list").splitlines()) == 2


@pytest.mark.parametrize(("old", "new"), [("a", "a/b"), ("a/b", "a")])
def test_a_branch_can_take_the_name_of_a_folder_of_branches(pair, old, new):
    git(pair.here, "branch", old)
    pair.push()
    git(pair.there, "branch", "-m", old, new)
    pair.sync()
    assert (git(pair.here, "branch", "--list", "a*").split(), pair.original.refusals) == ([new], [])
    assert_agreed(pair)


@pytest.mark.parametrize(("ours", "theirs"), [("a", "a/b"), ("a/b", "a")])
def test_a_branch_whose_name_has_no_room_is_kept_under_another(pair, ours, theirs):
    git(pair.here, "branch", ours)
    git(pair.there, "branch", theirs)
    pair.sync()
    [kept] = pair.told(REF_CONFLICT)
    assert tip(pair.here, ours) == tip(pair.here, kept.removeprefix(".git/"))


def test_a_repository_can_be_made_moved_and_removed(pair):
    repository(pair.there / "inner", {"x": "1"})
    pair.sync()
    (pair.there / "inner").rename(pair.there / "moved")
    pair.sync()
    theirs = commit(pair.there / "moved", "agent")
    pair.sync()
    assert tip(pair.here / "moved") == theirs
    subprocess.run(["rm", "-rf", pair.there / "moved"], check=True)
    pair.sync()
    assert (sorted(path.name for path in pair.here.iterdir()), pair.original.refusals) == (
        [".git", "a", "b"],
        [],
    )


def test_the_repository_is_sound_wherever_the_stream_breaks(pair):
    commit(pair.there, "agent")
    git(pair.there, "gc", "-q")
    commit(pair.there, "more")
    for record in pair.copy.changes(reread=False):
        pair.original.apply(record)
        assert_sound(pair.here)
    pair.original.finish()
    assert tip(pair.here) == tip(pair.there)


def test_a_commit_and_a_gc_in_the_middle_of_sending_tear_nothing(pair):
    commit(pair.there, "agent")
    for number, record in enumerate(pair.copy.changes(reread=False)):
        pair.original.apply(record)
        if number == 2:
            commit(pair.there, "more")
            git(pair.there, "gc", "-q", "--prune=now")
    pair.original.finish()
    assert tip(pair.here) == tip(pair.there)
    assert_sound(pair.here)


def work(root, chance, name, commits):
    """Nothing here drops a commit."""
    action = chance.choice(["commit"] * 4 + ["branch", "switch", "gc", "pack-refs", "status", "stage", "tag"])
    with suppress(subprocess.CalledProcessError):
        if action == "commit":
            commits.append(commit(root, name))
        elif action == "stage":
            write(root, {name: name})
            git(root, "add", name)
        elif action == "switch":
            git(root, "switch", chance.choice(git(root, "branch", "--format=%(refname:short)").split()))
        else:
            arguments = {
                "branch": ["switch", "-c", f"topic/{chance.randrange(3)}"],
                "gc": ["gc", "--prune=now"],
                "pack-refs": ["pack-refs", "--all"],
                "status": ["status"],
                "tag": ["tag", "-am", name, f"v{chance.randrange(2)}"],
            }
            git(root, *arguments[action])


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_work_and_exchanges_tears_a_repository_or_loses_a_commit(seed):
    chance, commits = random.Random(seed), []
    with paired(watch=bool(seed % 2)) as pair:
        repository(pair.here, {"a": "1"})
        pair.push()
        for step in range(60):
            if chance.random() < 0.3:
                exchange, receiver = chance.choice([(pair.push, pair.there), (pair.pull, pair.here)])
                exchange()
                assert_sound(receiver)
            else:
                work(chance.choice([pair.here, pair.there]), chance, f"file-{step}", commits)
        pair.sync()
        assert_agreed(pair)
        assert set(commits) <= set(git(pair.here, "rev-list", "--branches").split())
