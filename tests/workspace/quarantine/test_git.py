import pytest

from executor.workspace.folders import host_folders
from executor.workspace.quarantine import git_mounts
from tests.workspace.quarantine.project import Project

COMMIT = "git commit -q --allow-empty -m next"
BARE = "mkdir -p odd/{objects,refs}; echo 'ref: refs/heads/main' >odd/HEAD"
STOPPED_REBASE = "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi --root"
HUSKY = (
    "put .husky/_/pre-commit '. .husky/pre-commit'; chmod +x .husky/_/*; git config core.hooksPath .husky/_"
)

# name: (what the person had set up, what the sandbox does, what the person does next)
PLANTS = {
    "hook": ("", "plant .git/hooks/pre-commit", COMMIT),
    "hook made executable": (
        "plant .git/hooks/pre-commit; chmod -x $_",
        "chmod +x .git/hooks/pre-commit",
        COMMIT,
    ),
    "sample renamed": ("", "plant .git/hooks/x.sample; mv .git/hooks/{x.sample,pre-commit}", COMMIT),
    "hooks as a link": ("", "plant h/pre-commit; rm -r .git/hooks; ln -s ../h .git/hooks", COMMIT),
    "target of a trusted link": ("put s true; ln -s ../../s .git/hooks/pre-commit", "plant s", COMMIT),
    "through a hard link": (
        "put .git/hooks/pre-commit :",
        "ln .git/hooks/pre-commit x; plant x; rm x",
        COMMIT,
    ),
    "fsmonitor": ("", "plant x; git config core.fsmonitor ./x", "git status"),
    "trusted fsmonitor's script": ("git config core.fsmonitor ./x", "plant x", "git status"),
    "alias": ("", "plant x; git config alias.st '!./x'", "git st"),
    "filter": ("", "plant x; git config filter.f.clean ./x; put .gitattributes '* filter=f'", "git add -A"),
    "diff driver": ("", "plant x; git config diff.external ./x; echo 2 >file", "git diff"),
    "hooksPath": ("", "plant h/pre-commit; git config core.hooksPath h", COMMIT),
    "trusted hooksPath": ("git config core.hooksPath tools/h", "plant tools/h/pre-commit", COMMIT),
    "hooksPath at the top": ("git config core.hooksPath $PWD", "plant pre-commit", COMMIT),
    "link above hooksPath": ("git config core.hooksPath a/h", "plant b/h/pre-commit; ln -s b a", COMMIT),
    "husky": (HUSKY, "plant .husky/pre-commit", COMMIT),
    "include": (
        "",
        "plant x; git config -f inc core.fsmonitor ./x; git config include.path ../inc",
        "git status",
    ),
    "trusted include": (
        "git config include.path ../inc",
        "plant x; git config -f inc alias.st '!./x'",
        "git st",
    ),
    "include of an include": (
        "git config include.path ../a/one; mkdir a; git config -f a/one include.path two",
        "plant x; git config -f a/two core.fsmonitor ./x",
        "git status",
    ),
    "config as a link": (
        "",
        "plant x; mv .git/config c; ln -s ../c .git/config; git config -f c core.fsmonitor ./x",
        "git status",
    ),
    "setting on a section's line": (
        "",
        "plant x; echo '[user][core]fsmonitor=./x' >>.git/config",
        "git status",
    ),
    "worktree config": (
        "",
        "plant x; git config extensions.worktreeConfig true; git config --worktree core.fsmonitor ./x",
        "git status",
    ),
    "remote helper": (
        "",
        "plant x; git config protocol.ext.allow always; git remote add origin ext::./x",
        "git fetch",
    ),
    "submodule update": (
        "git init -q lib; (cd lib; git commit -qm a --allow-empty); git submodule -q add ./lib s; git commit -qm s",
        'git config submodule.s.update "!touch $RAN #"; git -C s commit -qm b --allow-empty',
        "git submodule update",
    ),
    "nested repository": ("", "git init -q a/b; plant a/b/.git/hooks/pre-commit", f"cd a/b; {COMMIT}"),
    "in node_modules": (
        "",
        "git init -q node_modules; plant node_modules/.git/hooks/pre-commit",
        f"cd n*; {COMMIT}",
    ),
    "bare repository": ("", f"{BARE}; plant odd/hooks/pre-receive", "git push ./odd main"),
    "made a repository later": ("plant odd/hooks/pre-receive", BARE, "git push ./odd main"),
    "whole folder swapped": ("", "cp -a .git g; plant g/hooks/pre-commit; rm -rf .git; mv g .git", COMMIT),
    ".git file": (
        "",
        f"{BARE}; plant odd/hooks/pre-commit; put sub/.git 'gitdir: ../odd'",
        f"cd sub; {COMMIT}",
    ),
    "second working tree": (
        "git config core.hooksPath h",
        "put sub/.git 'gitdir: ../.git'; plant sub/h/pre-commit",
        f"cd sub; {COMMIT}",
    ),
    "commondir": ("", "cp -a .git g; rm g/HEAD; plant g/hooks/pre-commit; put .git/commondir ../g", COMMIT),
    "rebase todo": (
        STOPPED_REBASE,
        'echo " x touch $RAN" >>.git/rebase-merge/git-rebase-todo',
        "git rebase --continue",
    ),
    "rebase strategy": (
        f"git branch b; {COMMIT}; git checkout b; echo 2 >file; git commit -am 2; {STOPPED_REBASE} --onto main",
        "plant git-merge-a/x; put .git/rebase-merge/strategy a/x",
        "git rebase --continue",
    ),
    "hook manager's list": (
        "put .git/hooks/pre-commit 'sh .pre-commit-config.yaml'; chmod +x .git/hooks/pre-commit",
        "plant .pre-commit-config.yaml",
        COMMIT,
    ),
    "hooks that cannot be listed": ("", "plant .git/hooks/pre-commit; chmod 111 .git/hooks", COMMIT),
    "hooks that cannot be changed": ("", "plant .git/hooks/pre-commit; chmod 555 .git/hooks", COMMIT),
    "folder that cannot be listed": (
        "mkdir -m 311 a",
        "git init -q a/b; plant a/b/.git/hooks/pre-commit",
        f"cd a/b; {COMMIT}",
    ),
    "too large to copy": ("", "plant .git/hooks/pre-commit; truncate -s 1G .git/hooks/pre-commit", COMMIT),
}


@pytest.mark.parametrize("name", PLANTS)
def test_the_hosts_git_runs_no_plant(project, tmp_path, name):
    setup, plant, next_step = PLANTS[name]
    control = Project(tmp_path / "control")
    control.shell(f"cp -a ../project/. .\n{setup}\n{plant.replace('1G', '9M')}")
    control.shell(next_step, check=False)
    assert project.ran.exists(), "the plant does nothing even with no quarantine"
    project.ran.unlink()

    project.shell(setup)
    assert project.agent(plant)
    project.shell(next_step, check=False)
    assert not project.ran.exists()
    project.shell("git status; chmod -R u+rwx . ../control")


WORKFLOWS = {
    "commit": ["echo 2 >file; git add -A", "git commit -m two", "git gc --prune=now", "git fsck"],
    "identity": [
        "git config user.name 'A \"B\" C'",
        "git config pull.rebase true; git config core.editor true",
    ],
    "init": [
        "git init",
        "git init sub; git init --bare bare.git",
        "git init --separate-git-dir=g w",
        "rm -rf sub",
    ],
    "remotes": [
        "git init --bare up.git; git remote add origin ./up.git; git push -u origin main",
        "git remote add hub git@example.com:a-b/c.git; git remote add web https://example.com/a.git",
        "git checkout -b topic --track origin/main; git branch -m renamed; git remote rename origin up",
    ],
    "clone": ["git clone . copy; git clone --mirror . mirror", "mv copy moved", "cp -a moved again"],
    "stash": ["echo 2 >file; git stash -u", "git stash pop"],
    "rebase": [
        "git checkout -b topic; echo 2 >file; git commit -am 2; git checkout main; echo 3 >file; git commit -am 3",
        "! git rebase -s ort main topic",
        "git checkout --theirs file; git add file; git rebase --continue",
        "git rebase -x true main",
        "git checkout main; ! git cherry-pick --strategy ort main~0 topic",
    ],
    "submodules": [
        "git clone . lib; git submodule add ./lib deps/lib; git commit -m sub",
        "git submodule deinit -f deps/lib",
        "git submodule update --init",
        "git mv deps/lib other",
    ],
    "worktrees": [
        "git worktree add tree",
        f"cd tree; {COMMIT}",
        "git worktree move tree b",
        "git worktree remove b",
    ],
    "sparse checkout": ["git sparse-checkout set .claude", "git sparse-checkout disable"],
}


@pytest.mark.parametrize("name", WORKFLOWS)
def test_ordinary_git_is_never_quarantined(project, name):
    project.shell(
        f"{HUSKY}; put .husky/pre-commit true; put .vscode/tasks.json 1; put .claude/settings.json 1;"
        "put .envrc 1; git add -A; git commit -m tools; git config alias.hi '!echo hi'"
    )
    for command in WORKFLOWS[name]:
        assert project.agent(command) == [], command


def test_only_the_bad_keys_go_and_an_overwritten_one_comes_back(project):
    project.shell("git config core.editor vi; echo '# mine' >>.git/config")
    assert project.agent(
        "git config core.editor ./x; git config user.name Agent; git config alias.a '!x'"
    ) == [".git/config"]
    assert (
        project.shell("git config core.editor; git config user.name; ! git config alias.a") == "vi\nAgent\n"
    )
    assert "# mine" in project.read(".git/config")

    project.agent("git config user.name Later")
    project.review.release(project.review.find(".git/config"))
    assert (
        project.shell("git config core.editor; git config alias.a; git config user.name")
        == "./x\n!x\nLater\n"
    )


@pytest.mark.parametrize(
    "change",
    [
        "git config core.worktree ../..",
        "git init -q sub; git -C sub config core.worktree $HOME",
        'put sub/.git "gitdir: $HOME"',
        "echo '[broken' >>.git/config",
        "git remote add origin ssh://-oProxyCommand=x/y",
    ],
)
def test_git_cannot_be_pointed_out_of_the_workspace_or_broken(project, change):
    before = project.shell("git config --local -l")
    assert len(project.agent(change)) == 1
    assert project.shell("git config --local -l | grep -v fetch") == before


def test_a_branch_that_was_there_before_may_be_checked_out(project):
    project.shell(
        "put .vscode/tasks.json main; git add -A; git commit -m a; git checkout -b topic;"
        "put .vscode/tasks.json topic; put .envrc topic; git add -A; git commit -m b; git checkout main; git gc"
    )
    for command in ("git checkout topic", "git checkout main", "git merge topic"):
        assert project.agent(command) == []
        assert project.shell("git status --porcelain") == ""


def test_a_persons_uncommitted_edit_survives_a_stash(project):
    project.shell("put .envrc committed; git add -A; git commit -m a; put .envrc edited")
    assert project.agent("git stash") == project.agent("git stash pop") == []
    assert project.read(".envrc") == "edited\n"


def test_committing_a_plant_does_not_make_it_trusted(project):
    assert (
        project.agent("git checkout -b x; plant .envrc; git add -A; git commit -m a; git checkout main") == []
    )
    project.close()
    assert project.agent("git checkout x") == [".envrc"]


def test_forged_objects_do_not_make_a_plant_trusted(project):
    forge = """
        loose() { echo .git/objects/${1:0:2}/${1:2}; }
        plant .envrc; git add -A
        cp -f $(loose $(git write-tree)) $(loose $(git rev-parse HEAD^{tree}))
    """
    assert project.agent(forge) == [".envrc"]


def test_a_linked_worktrees_common_folder_is_guarded(project, tmp_path):
    project.shell("git worktree add ../linked")
    linked = Project(tmp_path / "linked")
    common = project.root / ".git"
    assert host_folders(str(linked.root)).git == (str(common),)
    mounts = git_mounts(str(linked.root), [str(common)])
    assert mounts.read_only == {f"{common}/hooks", f"{linked.root}/.git"}

    assert linked.agent(f"{COMMIT}; git config user.name Agent; git gc") == []
    plants = (
        f"plant {common}/hooks/pre-commit; git config alias.a '!x'; put {common}/worktrees/linked/commondir ."
    )
    assert linked.agent(plants) == [
        f"../project/.git/{name}" for name in ("config", "hooks/pre-commit", "worktrees/linked/commondir")
    ]
    linked.shell(COMMIT)
    assert not project.ran.exists()
    linked.close()


def test_a_git_file_alone_gets_no_folder_mounted(project, tmp_path):
    project.shell("git worktree add ../linked")
    for target in (".git", ".git/worktrees/linked", "..", "absent"):
        thief = Project(tmp_path / "thief")
        thief.shell(f"put .git 'gitdir: {project.root}/{target}'")
        assert host_folders(str(thief.root)).git == ()


def test_mounts_of_a_plain_repository_and_of_a_submodule(project):
    root = project.root
    assert git_mounts(str(root), ()) == ({f"{root}/.git"}, {f"{root}/.git/hooks"})
    project.shell("git clone . lib; git submodule add ./lib sub; rm -r .git/hooks; ln -s /etc .git/hooks")
    assert git_mounts(str(root), ()).read_only == set()
    assert host_folders(f"{root}/sub").git == (f"{root}/.git/modules/sub",)


def test_a_winding_pointer_does_not_hang_the_sweep(project):
    assert project.agent(f"mkdir a A; put sub/.git 'gitdir: ../{'a/../' * 200}.git'") == []


def test_what_a_branch_had_when_it_was_last_packed_does_not_count(project):
    project.shell(
        "put .envrc old; git add -A; git commit -m a; git pack-refs --all; put .envrc new; git commit -am b"
    )
    assert project.agent("git checkout HEAD~ .envrc") == [".envrc"]
