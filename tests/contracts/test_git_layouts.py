"""Git works wherever the repository keeps its parts, and what the sandbox cannot see comes to no harm."""

import os
import shutil

import pytest

from executor.workspace import staged_copy
from tests.support import git, ok, repository, snapshot, told, write

SECRET = "API_TOKEN=f3a9c1d87be04a52\n"


@pytest.fixture
def api(project):
    files = {"packages/api/main": "1\n", "packages/web/page": "1\n", "packages/web/.env": "MODE=a1b2c3d4\n"}
    os.symlink("packages/web/page", project / "link")
    repository(project, {**files, ".gitignore": "*.log\n/scratch\n"})
    return project / "packages/api"


def test_a_subfolder_has_its_history_and_nothing_untracked_from_the_rest(open_box, project, api):
    write(project, {".env": SECRET, "notes": "private", "packages/web/page": "unfinished\n"})
    box = open_box(api)
    assert (
        ok(box, "touch new a.log; git log --format=%s; git status --porcelain")
        == "Start\n?? packages/api/new\n"
    )
    assert ok(box, "cat ../../link; ls -A ../..").split() == ["1", ".git", ".gitignore", "link", "packages"]
    commit = box.run("echo 2 > main; git add -A; git commit -qam Two")
    assert git(project, "show", "--name-only", "--format=").split() == [
        "packages/api/main",
        "packages/api/new",
    ]
    ok(box, "echo 3 > main; git stash -q; git reset -q --hard; git stash pop -q; git checkout -q .")
    box.undo(commit.id, back_to=True)
    assert git(project, "log", "--format=%s") == "Start\n"
    assert (project / "packages/web/page").read_text() == "unfinished\n"
    git(project, "fsck", "--strict")


def test_a_subfolder_has_git_in_a_dry_run_and_under_a_read_only_policy(open_box, project, api):
    before = snapshot(project)
    result = open_box(api).dry_run("echo 2 > main; git commit -qam Two; git show --name-only --format=")
    assert result.stdout == "packages/api/main\n" and "../../.git/index" in {c.path for c in result.changes}
    assert ok(open_box(api, "read-only"), "git status --porcelain; git log --format=%s") == "Start\n"
    assert snapshot(project) == before


def test_the_rest_of_the_repository_follows_the_persons_commits(open_box, project, api):
    box = open_box(api)
    write(project, {"packages/web/page": "2\n", "docs/new": "new\n"})
    (project / "link").unlink()
    git(project, "add", "-A")
    git(project, "commit", "-qm", "Theirs")
    for each in (box, open_box(api)):
        assert ok(each, "git status --porcelain; cat ../web/page ../../docs/new") == "2\nnew\n"
    result = box.run("git checkout -q HEAD~")
    assert "outside the workspace" in told(result) and "packages/web/page" in told(result)
    box.undo(result.id)
    assert git(project, "status", "--porcelain") == ""


def test_the_git_folder_above_a_subfolder_is_guarded(open_box, project, api):
    write(api, {"hooks/pre-commit": "", ".envrc": "one"})
    git(project, "add", "-A")
    git(project, "commit", "-qm", "Hooks")
    write(api, {".envrc": "two"})
    git(project, "commit", "-qam", "Two")
    git(project, "config", "core.hooksPath", "packages/api/hooks")
    box = open_box(api)
    assert box.run("git checkout -q HEAD~").quarantined == ()
    result = box.run(
        "git config alias.a '!x'; echo evil > hooks/pre-commit; echo evil > ../../.git/hooks/pre-push"
    )
    assert set(result.quarantined) == {"../../.git/config", "hooks/pre-commit"}
    assert not (project / ".git/hooks/pre-push").exists()
    assert box.plan("rm -rf ../../.git").decision == "ask"


def test_a_forged_index_shows_nothing_of_the_host(open_box, project, api, outside):
    repository(outside / "other", {"file": "private\n"})
    blob = git(outside / "other", "rev-parse", ":file").strip()
    before = snapshot(outside / "other")
    box = open_box(api)
    ok(box, f"echo {outside}/other/.git/objects > ../../.git/objects/info/alternates")
    link = ok(box, f"printf {outside}/other | git hash-object -w --stdin").strip()
    for entry in (f"100644,{blob},stolen", f"120000,{link},out", f"100644,{link},out/planted"):
        ok(box, f"git -C ../.. update-index --add --replace --cacheinfo {entry}")
    assert "private" not in box.run("cat ../../stolen").stdout
    assert snapshot(outside / "other") == before


def test_the_real_rest_of_the_repository_can_be_added(open_box, project, api):
    write(project, {".env": SECRET, "node_modules/x/index.js": ""})
    assert '[sandbox] read = ["../.."]' in told(open_box(api).run("echo 'Cannot find module x' >&2; false"))
    for folder in ("../..", "../web"):
        box = open_box(api, settings=f'[sandbox]\nread = ["{folder}"]')
        assert ok(box, "git status --porcelain -uno; cat ../web/.env") == "MODE=a1b2c3d4\n"
        assert "f3a9" not in box.run("cat ../../.env").stdout
    box = open_box(api, settings='[workspace]\nalso = ["../web"]')
    ok(box, "echo 2 | tee main > ../web/page; git commit -qam Both")
    assert git(project, "show", "--name-only", "--format=").split() == [
        "packages/api/main",
        "packages/web/page",
    ]


@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_a_repository_is_left_out_if_it_ignores_the_folder_or_is_too_large_or_is_home(
    open_box, project, api, monkeypatch
):
    write(project, {"scratch/deep/a": ""})
    assert open_box(project / "scratch/deep").run("git log").exit_code == 128
    with monkeypatch.context() as patch:
        patch.setenv("HOME", str(project))
        assert open_box(api).run("git log").exit_code == 128
    monkeypatch.setattr(staged_copy, "MOST_FILES", 2)
    assert f'[sandbox] read = ["{project}"]' in told(open_box(api).run("git log"))
    ok(open_box(api, settings=f'sandbox.read = ["{project}"]'), "git log")


def test_a_subfolder_of_a_linked_worktree_works(open_box, project, api, outside):
    git(project, "worktree", "add", "-q", str(outside / "linked"))
    ok(open_box(outside / "linked/packages/api"), "echo 2 > main; git commit -qam Two")
    assert git(project, "show", "--name-only", "--format=%s", "linked").split() == [
        "Two",
        "packages/api/main",
    ]


@pytest.mark.parametrize("pointer", ["link", "file"])
def test_a_git_folder_that_is_kept_elsewhere_works_and_is_guarded(open_box, project, outside, pointer):
    repository(project, {"a": "1"})
    store = shutil.move(project / ".git", outside / "store.git")
    os.symlink(store, project / ".git") if pointer == "link" else write(
        project, {".git": f"gitdir: {store}\n"}
    )
    ok(open_box(), "echo 2 > b; mv b a; git commit -qam Two")
    box = open_box()
    commit = box.run("echo 3 > a; git commit -qam Three; git config alias.a '!x'")
    assert commit.quarantined == ("../store.git/config",)
    box.undo(commit.id)
    assert git(project, "log", "--format=%s").split() == ["Two", "Start"]


@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_a_link_to_another_projects_git_folder_mounts_nothing(open_box, project, outside):
    repository(outside / "other", {"d/a": "1"})
    os.symlink(outside / "other/.git", project / ".git")
    os.symlink(outside / "other/d", project / "d")
    result = open_box().run("git log")
    assert result.exit_code == 128 and f'also = ["{outside}/other/.git"]' in told(result)


PRUNING = [
    "git gc -q --prune=now",
    "git worktree prune; git reflog expire --expire=now --all; git gc -q --prune=now",
    "git worktree remove --force ../feature",
]


@pytest.mark.parametrize("is_late", [False, True], ids=["from the start", "added while a job runs"])
def test_a_worktree_out_of_sight_keeps_its_index_and_its_commits(open_box, project, outside, is_late):
    repository(project, {"a": "1"})
    git(project, "config", "gc.worktreePruneExpire", "now")
    box = open_box()
    if is_late:
        ok(box, "sleep 100 &")
    feature = outside / "feature"
    git(project, "worktree", "add", "-q", "--detach", str(feature))
    git(feature, "commit", "-q", "--allow-empty", "-m", "Only here")
    write(feature, {"new": "staged\n"})
    git(feature, "add", "new")
    for command in PRUNING:
        box.run(command)
        assert (
            git(feature, "log", "-1", "--format=%s") + git(feature, "show", ":new") == "Only here\nstaged\n"
        )
        git(feature, "fsck", "--strict")
    assert not is_late or box.jobs()[0].running
    assert box.run(f"cat {feature}/new").exit_code == 1


def test_a_worktree_that_is_really_gone_can_be_pruned(open_box, project, outside):
    repository(project, {"a": "1"})
    git(project, "worktree", "add", "-q", str(outside / "gone"))
    shutil.rmtree(outside / "gone")
    ok(open_box(), "git worktree prune")
    assert "gone" not in git(project, "worktree", "list")


@pytest.mark.parametrize("inside", ["", "lib"], ids=["superproject", "submodule"])
def test_submodules_work(open_box, project, outside, inside):
    repository(outside / "upstream", {"code": "1"})
    repository(project, {"a": "1"})
    git(
        project,
        "-c",
        "protocol.file.allow=always",
        "submodule",
        "add",
        "-q",
        str(outside / "upstream"),
        "lib",
    )
    git(project, "commit", "-qm", "Submodule")
    box = open_box(project / inside)
    commands = [f"cd {project}/lib; echo 2 > code; git commit -qam Inner"]
    if not inside:
        commands += [
            "cd ..; git commit -qam Outer; git submodule deinit -q lib",
            "git submodule update -q --init",
        ]
    results = [box.run(command) for command in commands]
    assert [(result.exit_code, result.quarantined) for result in results] == [(0, ())] * len(commands)
    assert git(project / "lib", "log", "-1", "--format=%s") == "Inner\n"
    box.undo(results[0].id, back_to=True)
    assert git(project, "status", "--porcelain") == "" and (project / "lib/code").read_text() == "1"


@pytest.mark.parametrize(
    "setting",
    ["update-index --split-index", "update-index --index-version 4", "sparse-checkout set --sparse-index in"],
)
@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_no_kind_of_index_gets_a_placeholder_committed(open_box, project, setting, object_format):
    git(project, "init", "-q", f"--object-format={object_format}")
    repository(project, {".env": SECRET, "in/.env": SECRET, "in/a": "1", "out/b": "1"})
    git(project, *setting.split())
    for workspace in (project, project / "in"):
        box = open_box(workspace)
        commit = box.run(f"echo 2 > {project}/in/a; git commit -qam Two")
        assert git(project, "show", "--name-only", "--format=") == "in/a\n"
        git(project, "status")
        box.undo(commit.id)
        assert git(project, "status", "--porcelain") == ""


def test_a_repository_that_borrows_objects_says_which_folder_it_needs(open_box, project, outside):
    repository(outside / "lender", {"a": "1"})
    git(outside, "clone", "-q", "--shared", "lender", str(project))
    line = '[sandbox] read = ["../lender/.git"]'
    assert line in told(open_box().run("git log"))
    ok(open_box(settings=line.replace("] ", "]\n", 1)), "echo 2 > a; git commit -qam Two")
