import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor.git.config import GitConfig
from executor.git.repository import Repository
from executor.git.sandbox_config import carried_over, config_text
from executor.git.user_config import user_settings
from tests.support import git, repository, write


def opened(folder, *roots):
    return Repository.around(str(folder), tuple(map(str, roots or [folder])))


def git_or_empty(folder, *arguments):
    try:
        return git(folder, *arguments).strip()
    except subprocess.CalledProcessError:
        return ""


BRANCH = st.sampled_from(["refs/heads/a", "refs/heads/b/c", "refs/heads/é"])
STEP = st.one_of(
    st.just(("commit", "--allow-empty", "-qm", "Next")),
    st.just(("pack-refs", "--all")),
    st.just(("checkout", "-q", "--detach")),
    st.tuples(st.just("update-ref"), BRANCH, st.just("HEAD")),
    st.tuples(st.just("update-ref"), st.just("-d"), BRANCH),
    st.tuples(st.just("symbolic-ref"), st.just("refs/heads/alias"), st.just("refs/heads/main")),
)


@settings(max_examples=25)
@given(st.lists(STEP, max_size=8), st.sampled_from(["sha1", "sha256"]), st.booleans())
def test_refs_read_as_git_reads_them(tmp_path_factory, steps, object_format, is_linked):
    top = tmp_path_factory.mktemp("refs")
    git(top, "init", "-q", f"--object-format={object_format}", "main")
    folder = top / "main"
    git(folder, "commit", "--allow-empty", "-qm", "Start")
    if is_linked:
        git(folder, "worktree", "add", "-q", "../linked")
        folder = top / "linked"
    for step in steps:
        git(folder, *step)
    write(top, {"main/.git/refs/heads/main.lock": git(folder, "rev-parse", "HEAD")})
    (folder / "below").mkdir()
    ours = opened(folder / "below", top)
    listed = git(folder, "for-each-ref", "--format=%(refname) %(objectname)").splitlines()
    assert {ref: ours.tip(ref) for ref in ours.refs_under("refs/heads/")} == dict(map(str.split, listed))
    assert ours.tip("HEAD") == git(folder, "rev-parse", "HEAD").strip()
    assert ours.branch == git(folder, "branch", "--show-current").strip()


SETTING = st.sampled_from(
    [
        '[remote "origin"]\nurl = https://a.test/two ; why',
        '[remote "origin"] url = "short:x"',
        '[Remote "origin"]\nPushURL = short:\\\npushed',
        '[url "https://b.test/"]\ninsteadOf = short:',
        '[url "https://c.test/"]\ninsteadOf = https://a.test/',
        '[url "https://d.test/"]\ninsteadOf = https://a.test/o',
        '[url "https://e.test/"]\npushInsteadOf = https://a.test/',
        '[url "https://f.test/"]\npushInsteadOf = short:',
    ]
)


@settings(max_examples=60)
@given(st.lists(SETTING, max_size=5))
def test_a_remote_leads_where_git_says(tmp_path_factory, lines):
    folder = tmp_path_factory.mktemp("remote")
    git(folder, "init", "-q")
    write(folder, {".git/config": "\n".join(['[remote "origin"]\nurl = https://a.test/one', *lines, ""])})
    for pushing, options in ((False, []), (True, ["--push", "--all"])):
        assert (
            opened(folder).urls("origin", pushing)
            == git(folder, "remote", "get-url", *options, "origin").split()
        )


@pytest.mark.parametrize(
    "pointer",
    [
        "gitdir: ../kept\n",
        "gitdir: ../kept\r\n",
        "gitdir: ../kept\0x",
        "gitdir:../kept",
        "../kept",
        "gitdir: ../kept \n",
    ],
)
def test_a_git_file_is_followed_only_where_git_follows_it(tmp_path, pointer):
    git(tmp_path, "init", "-q", "--separate-git-dir=kept", "work")
    (tmp_path / "work/.git").write_bytes(pointer.encode())
    assert opened(tmp_path / "work", tmp_path).common_folder == git_or_empty(
        tmp_path / "work", "rev-parse", "--absolute-git-dir"
    )


def test_no_read_leaves_the_roots_or_waits(tmp_path):
    for name in ("inside", "outside"):
        repository(tmp_path / name, {"a": name})
    git(tmp_path / "outside", "remote", "add", "origin", "https://a.test/private")
    inside = tmp_path / "inside/.git"
    for name in ("config", "refs/heads/main"):
        (inside / name).unlink()
        (inside / name).symlink_to(tmp_path / "outside/.git" / name)
    os.mkfifo(inside / "packed-refs")
    write(inside, {"refs/heads/loop": "ref: refs/heads/loop"})
    ours = opened(inside.parent)
    assert (ours.remotes, ours.tip("HEAD"), ours.tip("refs/heads/loop")) == ([], "", "")


def test_a_bare_key_of_the_users_reaches_the_sandbox_as_true(tmp_path, monkeypatch):
    write(tmp_path, {"gitconfig": "[pull]\nrebase\n"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    own = user_settings(str(tmp_path / "work"), opened(tmp_path / "work"))
    text = config_text(carried_over(own), has_copies=False)
    assert GitConfig(text).values(rb"pull\.rebase") == [b"true"]
