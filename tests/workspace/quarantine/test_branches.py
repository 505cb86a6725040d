"""What a person committed or fetched may be checked out. What the sandbox committed never may."""

import os

import pytest

from executor.workspace.quarantine import tips
from executor.workspace.quarantine.tips import TipLog
from tests.git.programs import use_new_git
from tests.workspace.quarantine.project import Project
from tests.workspace.quarantine.test_authorship import Job

SAVE = "git add -A; git commit -qm next"


@pytest.fixture
def clone(project):
    """A teammate's repository at ../origin, and a sandbox that has been here before."""
    project.shell(
        f"put .envrc 1; put .claude/settings.json 1; put .codex/config.toml 1; {SAVE};"
        "git clone -q . ../origin; git remote add origin ../origin; git fetch -q; git branch -u origin/main"
    )
    assert project.agent("true") == []
    project.shell(
        f"cd ../origin; put .envrc 2; {SAVE}; put .envrc 3; put .claude/settings.json 2; put executor.toml 1;"
        f"rm .codex/config.toml; {SAVE}"
    )
    return project


@pytest.mark.parametrize(
    "command",
    [
        "git merge origin/main",
        "git pull",
        "git checkout --detach origin/main",
        "git checkout --detach origin/main~",
        "git reset --hard origin/main",
        f"echo 2 >file; {SAVE}; git rebase origin/main",
        f"echo 2 >file; {SAVE}; git merge origin/main",
        "git cherry-pick origin/main~",
    ],
)
def test_what_the_person_fetched_arrives_and_may_be_left_again(clone, command):
    clone.shell("git fetch -q; git branch start")
    for step in (command, "git switch start"):
        assert clone.agent(step) == [], step
        assert clone.shell("git status --porcelain") == ""


def test_a_fetch_counts_while_a_job_runs(clone):
    job = Job(clone)
    clone.shell("git fetch -q")
    job.run("git merge origin/main")
    assert job.sweep() == []


def test_the_sandboxs_own_fetch_does_not_count(clone):
    assert clone.agent("git fetch") == []
    clone.close()
    assert ".envrc" in clone.agent("git merge origin/main")


@pytest.mark.parametrize("tag", ["git tag v1", "git tag -am v1 v1", "git tag -am v1 v1; git pack-refs --all"])
def test_a_persons_tag_counts(project, tag):
    project.agent("true")
    project.shell(f"git checkout -q --detach; put .envrc 1; {SAVE}; {tag}; git checkout -q main")
    assert project.agent("git checkout v1") == []


def test_a_repository_in_a_subfolder_has_its_own_branches(project):
    project.shell(f"git init -qb main app; cd app; put a 1; {SAVE}; git switch -qc x; put .envrc 1; {SAVE}")
    project.shell("git -C app switch -q main")
    assert project.agent("git -C app switch x") == []


PLANT = f"git checkout -q --detach; plant .envrc; {SAVE}"
TIP = "$(git rev-parse HEAD)"


@pytest.mark.parametrize(
    ("ref", "later"),
    [
        ("git branch x", "git gc -q"),
        ("git branch x", "git branch y x; git branch -D x; git branch -m y x"),
        ("git branch x", "git update-ref refs/heads/x $(git commit-tree -p x -m mine x^{tree})"),
        ("git branch x", "git update-ref refs/heads/x $(git commit-tree -p main -m squashed x^{tree})"),
        ("git update-ref refs/remotes/origin/x HEAD", "git branch x origin/x"),
        ("git tag -am t t", "git branch x t^{commit}"),
        ("git update-ref refs/odd/x HEAD", "git branch x refs/odd/x"),
        (f'echo "{TIP} refs/heads/x" >>.git/packed-refs', "git tag other"),
        (f"echo {TIP} >.git/OTHER; echo 'ref: OTHER' >.git/refs/heads/x", "git tag other"),
    ],
)
def test_the_sandboxs_commit_never_counts_whatever_the_person_does_later(project, ref, later):
    assert project.agent(f"{PLANT}; {ref}; git checkout -q main") == []
    project.close()
    project.shell(f"{later}; echo 2 >file; {SAVE}")
    assert project.agent("git checkout --detach x") == [".envrc"]


def test_the_sandbox_cannot_disown_its_commit_by_deleting_it(project):
    project.agent(f"{PLANT}; git branch x; git checkout -q main")
    project.shell("git update-ref refs/heads/x $(git commit-tree -p x -m mine x^{tree})")
    hide = "own=$(git rev-parse x~); git checkout x; rm -f .git/objects/${own:0:2}/${own:2}"
    assert project.agent(hide) == [".envrc"]


def test_a_persons_commit_on_the_sandboxs_does_not_adopt_it_while_a_job_runs(project):
    job = Job(project)
    job.run(f"{PLANT}; git branch x; git checkout -q main")
    project.shell("git update-ref refs/heads/x $(git commit-tree -p x -m mine x^{tree})")
    job.run("git checkout x")
    assert job.sweep() == [".envrc"]


@pytest.mark.parametrize(
    "command", ["git checkout HEAD~", "git revert HEAD", "git checkout old", "git checkout HEAD~2"]
)
def test_a_restriction_does_not_go_back_to_an_older_commits(project, command):
    project.shell(f"put executor.toml lax; {SAVE}; git branch old; put executor.toml strict; {SAVE}")
    assert project.agent(command) == ["executor.toml"]
    assert project.read("executor.toml") == "strict\n"


def test_a_loosening_that_the_person_took_back_does_not_count(project):
    project.shell(";".join(f"put executor.toml {text}; {SAVE}" for text in ("strict", "lax", "strict")))
    assert project.agent("git checkout HEAD~") == ["executor.toml"]


def test_a_restriction_that_a_merge_brought_cannot_just_be_deleted(clone):
    clone.shell("git fetch -q")
    assert clone.agent("git merge origin/main") == []
    assert clone.agent("rm executor.toml") == ["executor.toml"]


def test_a_log_of_tips_that_is_cut_anywhere_is_known_to_be_damaged(tmp_path):
    log = TipLog(str(tmp_path))
    log.rewrite({b"a" * 40: True})
    log.add([(b"b" * 40, False), (b"a" * 40, False)])
    other = TipLog(str(tmp_path))
    assert other.load() and other.tips == {b"a" * 40: True, b"b" * 40: False}
    for size in reversed(range((tmp_path / "tips").stat().st_size)):
        os.truncate(tmp_path / "tips", size)
        assert not TipLog(str(tmp_path)).load()


def test_trimming_keeps_what_refs_still_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tips, "_RECENT_TIPS", 1)
    names = [b"%040d" % number for number in range(9)]
    log = TipLog(str(tmp_path))
    log.rewrite({name: index % 2 == 1 for index, name in enumerate(names)})
    log.trim({names[0]})
    assert log.tips == {names[0]: False, names[7]: True, names[8]: False}


def test_a_reftable_tells_whose_commits_are_whose(tmp_path, monkeypatch):
    use_new_git(monkeypatch)
    project = Project(tmp_path / "tables")
    project.shell(f"git init -qb main --ref-format=reftable; put .envrc 1; {SAVE}; git branch start")
    assert project.agent(f"git switch -qc planted; put .envrc evil; {SAVE}; git switch -q main") == []
    project.shell(f"put .envrc 2; {SAVE}; git branch mine planted; git switch -q start; git pack-refs --all")
    assert project.agent("git switch -q main") == []
    assert project.agent("git switch -q mine") == [".envrc"]
    project.close()
