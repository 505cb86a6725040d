"""A commit in the sandbox is made as the person's own would be: their identity, filters and hooks, less their keys."""

import os
import pwd
import subprocess

import pytest

from tests.git.programs import conda_programs, use_new_git
from tests.support import git, ok, repository, told, write

REFUSES_FIXME = "! git diff --cached | grep -q '^+.*FIXME'"


@pytest.fixture(autouse=True)
def home(outside, monkeypatch):
    write(outside, {"home/.gitconfig": "[user]\nname = Person\nemail = home@example.com\n"})
    monkeypatch.setenv("HOME", str(outside / "home"))
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_", "PRE_COMMIT"))]:
        monkeypatch.delenv(name)
    return outside / "home"


@pytest.fixture
def host(project):
    def run(command):
        done = subprocess.run(["bash", "-ec", command], cwd=project, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(params=["", "api"], ids=["top", "subfolder"])
def workspace(request, project):
    repository(project, {"api/a.txt": "1\n", "web/b.txt": "1\n"})
    return project / request.param


@pytest.mark.parametrize(
    "condition",
    [
        "gitdir:{project}/",
        "gitdir/i:PROJECT/.git",
        "onbranch:main",
        "hasconfig:remote.*.url:https://work.test/**",
    ],
)
@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_an_identity_is_chosen_as_git_chooses_it(open_box, project, home, host, condition):
    repository(project, {"api/a": "1"})
    write(home, {"work": "[user]\nemail = work@example.com", "other": "[user]\nemail = other@example.com"})
    host(f"""
        git remote add origin https://work.test/a/b
        git config --global 'includeIf.{condition.format(project=project)}.path' work
        git config --global includeIf.onbranch:other.path other
    """)
    assert ok(open_box(project / "api"), "git config user.email") == "work@example.com\n"
    assert host("git config user.email") == "work@example.com\n"


def test_global_attributes_filters_and_drivers_apply_and_credentials_do_not(open_box, project, home, host):
    repository(project, {"list": "0\n"})
    write(
        home, {".config/git/attributes": "*.up filter=up\nlist merge=mine\n", ".config/git/ignore": "*.swp"}
    )
    host("""
        git config --global filter.up.clean 'tr a-z A-Z'; git config --global merge.mine.driver true
        git config --global alias.save 'commit -qam Saved'
        git config --global alias.api '!curl -H "Authorization: Bearer f3a9c1d87be04a52f3a9c1d8" example.test'
        git config --global http.extraHeader 'Authorization: Basic f3a9c1d87be04a52'
        git config core.fsmonitor /absent/watchman
    """)
    box = open_box()
    result = box.run("echo a > x.up; touch x.swp; git add -A; echo 1 > list; git save")
    assert (result.exit_code, result.stderr) == (0, "")
    assert git(project, "show", "HEAD:x.up") == "A\n" and "x.swp" not in git(project, "ls-files")
    assert (
        ok(box, "git checkout -qb b HEAD~; echo 2 > list; git save; git merge -q main >&2; cat list") == "2\n"
    )
    assert "f3a9" not in ok(box, "git config --list; cat /etc/gitconfig || true")


def test_lfs_files_are_committed_as_pointers(open_box, project, workspace, host):
    host(
        "git lfs install; git lfs track '*.bin'; seq 9999 | tee api/old.bin > web/old.bin; git add .; git commit -qm 2"
    )
    box = open_box(workspace)
    assert ok(box, f"cd {project}/api; touch -d tomorrow old.bin; git status --porcelain") == ""
    assert ok(box, "tail -1 ../web/old.bin") == "9999\n"
    commit = box.run("seq 30000 > new.bin; git add -A; git commit -qm 3")
    assert (commit.exit_code, commit.quarantined) == (0, ()), commit
    assert int(host("git cat-file -s HEAD:api/new.bin")) < 200
    assert (
        host("rm api/new.bin; git checkout -q api/new.bin; tail -1 api/new.bin; git lfs fsck >&2")
        == "30000\n"
    )


HOOK_MANAGERS = {
    "pre-commit": (
        {
            ".pre-commit-config.yaml": "repos:\n- repo: local\n  hooks:\n"
            "  - {id: a, name: a, language: pygrep, entry: FIXME, files: 'txt$'}\n"
        },
        "pre-commit install",
    ),
    "lefthook": (
        {"lefthook.yml": f'pre-commit:\n  commands:\n    a:\n      run: "{REFUSES_FIXME}"\n'},
        "lefthook install",
    ),
    # Husky's way: ignored hooks that call the tracked ones.
    "husky": (
        {
            ".husky/pre-commit": REFUSES_FIXME,
            ".husky/_/.gitignore": "*",
            ".husky/_/pre-commit": '#!/bin/sh\n. "$(dirname "$0")/h"',
            ".husky/_/h": 'sh -e "$(dirname "$0")/../pre-commit"',
        },
        "chmod +x .husky/_/pre-commit; git config core.hooksPath .husky/_",
    ),
    "global": (
        {
            "../home/hooks/pre-commit": '#!/bin/sh\n. "$(dirname "$0")/lib/a"',
            "../home/hooks/lib/a": REFUSES_FIXME,
        },
        "chmod +x ~/hooks/pre-commit; git config --global core.hooksPath '~/hooks'",
    ),
}


@pytest.mark.parametrize(
    "manager",
    # An image has neither of the first two programs.
    [
        *(pytest.param(name, marks=pytest.mark.local) for name in ("pre-commit", "lefthook")),
        "husky",
        "global",
    ],
)
def test_installed_hooks_run_inside(open_box, project, workspace, host, monkeypatch, manager):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{conda_programs()}")
    files, install = HOOK_MANAGERS[manager]
    write(project, files)
    host(f"git add -A; git commit -qm Hooks --allow-empty; {install}")
    box = open_box(workspace)
    result = box.run(f"cd {project}/api; echo 2 > a.txt; git commit -qam Accepted")
    assert (result.exit_code, result.quarantined, result.notices) == (0, (), ()), result
    assert box.run("echo FIXME > a.txt; git commit -qam Refused").exit_code == 1
    assert host("git log -1 --format=%s") == "Accepted\n"


def test_hooks_that_the_sandbox_lacks_are_not_skipped_in_silence(open_box, project, home, host):
    repository(project, {"a": "1"})
    write(home, {"hooks/pre-commit": f"#!/bin/sh\n{REFUSES_FIXME}"})
    host("chmod +x ~/hooks/pre-commit; git config core.hooksPath ~/hooks")
    line = f'[sandbox] read = ["{home}/hooks"]'
    assert line in told(open_box().run("echo 2 > a; git commit -qam Two"))
    result = open_box(settings=line.replace("] ", "]\n", 1)).run("echo FIXME > a; git commit -qam Three")
    assert result.exit_code == 1


@pytest.mark.skipif(
    os.geteuid() not in {each.pw_uid for each in pwd.getpwall()}, reason="ssh-keygen needs an account"
)
@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_the_result_says_once_how_to_sign_and_that_works(open_box, project, host, scope):
    repository(project, {"a": "1"})
    host(f"""
        mkdir ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id
        git config --global gpg.format ssh; git config --global user.signingKey ~/.ssh/id
        git config {scope} commit.gpgSign true; git config {scope} tag.gpgSign true
    """)
    box = open_box()
    assert box.run("echo 2 > a; git add a; git stash -q; git stash pop -q").notices == ()
    (about_commits,) = box.run("git commit -qam Two").notices
    assert box.run("git commit -q --allow-empty -m Three").notices == ()
    (about_tags,) = box.run("git tag -am One v1").notices
    for notice in (about_commits, about_tags):
        assert "not signed" in notice
        host("export GIT_EDITOR=true; " + notice.partition("on the host: ")[2])
    assert ["gpgsig" in host(f"git cat-file commit HEAD~{n}") for n in range(3)] == [True, True, False]
    assert "SSH SIGNATURE" in host("git cat-file tag v1")


@pytest.mark.local
def test_a_reftable_repository_works_with_the_persons_git(open_box, project, monkeypatch):
    use_new_git(monkeypatch)
    repository(project, {".env": "API_TOKEN=f3a9c1d87be04a52\n", "a": "1"})
    box = open_box()
    commit = box.run("echo 2 > a; git commit -qam Two")
    assert git(project, "show", "--name-only", "--format=%s").split() == ["Two", "a"], commit
    git(project, "branch", "mine", "HEAD~")
    box.undo(commit.id)
    assert git(project, "log", "--all", "--format=%s") == "Start\n"


@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_a_git_that_is_too_old_for_the_repository_is_named(open_box, project):
    write(
        project,
        {"old-git": "printf 'fatal: unknown repository extension found:\\n\\trefstorage\\n' >&2; exit 128"},
    )
    assert "uses reftable, which needs git 2.45" in told(open_box().run("sh old-git"))


@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
def test_a_partial_clone_commits_and_says_why_it_cannot_fetch(open_box, project, outside, host):
    repository(outside / "origin", {"a": "1"})
    host(f"""
        cd ../origin; echo 2 > a; git commit -qam Two; git config uploadpack.allowFilter true
        git clone -q --filter=blob:none file://$PWD {project}
    """)
    box = open_box()
    ok(box, "echo 3 > a; git commit -qam Three; git gc -q")
    assert "partial clone" in told(box.run("git show HEAD~2:a"))
