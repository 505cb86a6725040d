"""The user's package caches can be read and are never written. A sandbox's downloads last."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from executor.workspace.tools import staleness
from tests.support import ok, snapshot, told
from tests.tools.homes import SECRET, home, lay, readable_secrets, tarball, way

__all__ = ["home", "way"]

MAVEN = "~/.m2/repository"
LOGIN = f"https://ada:{SECRET}@packages.example.com/a"


@pytest.fixture
def cached(home):
    lay(
        home, {".m2/repository/a/theirs.jar": "theirs\n", ".m2/repository/a/_remote.repositories": "listed\n"}
    )
    return home / ".m2/repository"


@pytest.mark.local
def test_a_cache_is_read_and_never_written_and_downloads_last(open_box, cached, way, outside):
    before = snapshot(cached)
    with open_box() as box:
        assert ok(box, f"cd {MAVEN}; cat a/theirs.jar; echo more >> a/_remote.repositories") == "theirs\n"
        ok(box, "mkdir b; echo ours > b/ours.jar; chmod 555 b; echo pip > ~/.cache/pip/wheel")
        assert box.dry_run("cat a/theirs.jar b/ours.jar; touch dry").stdout == "theirs\nours\n"
        box.run("echo changed > a/theirs.jar; rm a/theirs.jar")
        (check,) = (check for check in box.verify().checks if check.name == "user's caches")
        assert check.status == "passed"
    assert snapshot(cached) == before
    everything = f"cd {MAVEN}; ls; cat a/theirs.jar a/_remote* b/ours.jar ~/.cache/pip/wheel; true"
    assert ok(open_box(), everything) == "a\nb\ntheirs\nlisted\nmore\nours\npip\n"
    (outside / "other").mkdir()
    assert ok(open_box(outside / "other"), everything) == "a\ntheirs\nlisted\n"


@pytest.mark.local
def test_no_login_in_a_cache_can_be_read(open_box, home, way):
    remote = f'[remote "origin"]\n\turl = {LOGIN}\n'
    files = {
        ".npm/_cacache/index-v5/00/00/clean": "https://packages.example.com/a\n",
        **{f".npm/_cacache/index-v5/{n:02}/aa/entry": f'{{"key": "{LOGIN}"}}' for n in range(1, 80)},
        ".cargo/git/db/a-1/FETCH_HEAD": f"abc\t\tbranch 'main' of {LOGIN}\n",
        ".cargo/git/checkouts/a-1/abc/.git/config": remote,
        ".cache/uv/git-v0/db/abc/.git/config": remote,
        ".cache/uv/wheels-v5/url/abc/a/1.http": b"\0\x93" + LOGIN.encode() + b"\xff",
        ".cache/uv/notes": SECRET,
        ".cache/pip/http-v2/a/b/c/d/e/abcde": b"\xa4vary\xadAuthorization\xbbBearer " + SECRET.encode(),
        ".cache/pre-commit/repoabc/.git/config": remote,
        ".cache/pre-commit/patch1700": f"+API_TOKEN={SECRET}\n",
        "go/pkg/mod/cache/vcs/abc/config": remote,
        ".m2/repository/a/a.jar.lastUpdated": LOGIN.replace(":", "\\:") + "/.error=\n",
        ".gradle/caches/8.5/groovy-dsl/init.class": SECRET,
        ".conda/pkgs/urls.txt": f"https://conda.example.com/t/{SECRET}/team/a.conda\n",
    }
    lay(home, files)
    box = open_box()
    assert readable_secrets(box, home) == []
    assert "packages.example.com" in ok(box, "cat ~/.npm/_cacache/index-v5/00/00/clean")
    box.close()
    lay(home, {".npm/_cacache/index-v5/00/00/clean": LOGIN})
    assert readable_secrets(open_box(), home) == []


@pytest.mark.local
def test_two_sandboxes_at_once_both_keep_their_downloads(open_box, cached, way):
    first, second = open_box(), open_box()
    ok(first, f"mkdir -p {MAVEN}/b; touch {MAVEN}/b/first")
    ok(second, f"mkdir -p {MAVEN}/b; touch {MAVEN}/b/second")
    second.close()
    assert ok(open_box(), f"ls {MAVEN}/b/second")
    assert ok(first, f"ls {MAVEN}/b/first")
    first.close()
    assert ok(open_box(), f"ls {MAVEN}/b") == "first\nsecond\n"


@pytest.mark.local
def test_the_downloads_of_a_killed_sandbox_last(open_box, cached, project, runtime):
    code = f"""
import os, executor
box = executor.Sandbox({str(project)!r}, runtime={runtime!r})
box.run("touch {MAVEN}/downloaded")
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert ok(open_box(), f"ls {MAVEN}") == "a\ndownloaded\n"


@pytest.mark.local
def test_downloads_outlast_the_users_first_use_of_a_cache(open_box, home):
    with open_box() as box:
        ok(box, f"touch {MAVEN}/ours")
    lay(home, {".m2/repository/theirs": ""})
    assert ok(open_box(), f"ls {MAVEN}") == "ours\ntheirs\n"


@pytest.mark.local
def test_the_users_newer_index_takes_the_place_of_the_sandboxs(open_box, home, way):
    lay(home, {".cache/pre-commit/db.db": "one\n"})
    with open_box() as box:
        ok(box, "echo used >> $PRE_COMMIT_HOME/db.db")
    lay(home, {".cache/pre-commit/db.db": "two\n"})
    os.utime(home / ".cache/pre-commit/db.db", (time.time() + 5,) * 2)
    assert ok(open_box(), "cat $PRE_COMMIT_HOME/db.db") == "two\n"


@pytest.mark.local
def test_downloads_count_against_the_disk_limit_and_are_pruned_past_it(open_box, cached):
    limit = 'limits.disk_bytes = "8 MiB"'
    with open_box(settings=limit) as box:
        ok(box, "touch ~/.cache/pip/small")
        result = box.run(f"while :; do head -c 1M /dev/zero >> {MAVEN}/large; sleep 0.01; done", timeout=60)
        assert "limits.disk_bytes" in told(result)
        ok(box, f"head -c 2M /dev/zero >> {MAVEN}/large")
    assert ok(open_box(settings=limit), f"ls {MAVEN}/ ~/.cache/pip/ | grep -v :") == "small\n\na\n"


@pytest.mark.local
def test_a_sandbox_that_may_not_write_leaves_nothing_for_one_that_may(open_box, cached):
    with open_box(settings="workspace.read_only = true") as box:
        ok(box, f"touch {MAVEN}/planted ~/.cache/pip/planted")
    assert ok(open_box(), f"ls {MAVEN}/ ~/.cache/pip/ | grep -c planted; true") == "0\n"


@pytest.mark.local
def test_a_link_among_the_downloads_leads_the_host_nowhere(open_box, home, outside, way):
    lay(outside, {"private/key": SECRET})
    before = snapshot(outside / "private")
    with open_box() as box:
        ok(
            box,
            f"cd /opt/executor/caches; rmdir npm; ln -s {outside}/private npm; ln -s {outside}/private maven/a",
        )
    lay(home, {".m2/repository/a/key": "theirs", ".npm/_cacache/content-v2/key": "theirs"})
    for _ in range(2):
        with open_box() as box:
            assert SECRET not in box.run(f"cat ~/.npm/_cacache/key {MAVEN}/a/key; rm {MAVEN}/a").stdout
    assert snapshot(outside / "private") == before


@pytest.mark.local
def test_an_archive_that_the_user_prunes_goes_and_the_sandboxs_own_stay(open_box, home, way):
    archives = home / ".cache/uv/archive-v0"
    lay(archives, {"kept/a/a.py": "", "pruned/b/b.py": ""})
    with open_box() as box:
        ok(box, "cd $UV_CACHE_DIR/archive-v0; mkdir own; touch own/c.py")
        # What looks like the mark of a pruned folder must not lead the host up the tree.
        ok(box, "ln -s /opt/executor/user-caches/uv/gone ...linked; cp -P ...linked ..")
    shutil.rmtree(archives / "pruned")
    listing = ok(open_box(), "cd $UV_CACHE_DIR/archive-v0; find * -name '*.py'")
    assert listing == "kept/a/a.py\nown/c.py\n"


def test_what_npm_cached_is_there_for_the_next_sandbox(open_box, home, project):
    lay(project, {"greet.tgz": tarball("package", {"package.json": '{"name": "greet", "version": "1.0.0"}'})})
    with open_box() as box:
        ok(
            box,
            "npm cache add ./greet.tgz && cd $GOMODCACHE && mkdir a@v1 && touch a@v1/a.go && chmod 555 a@v1",
        )
    result = open_box().run("npm cache ls; ls $GOMODCACHE/a@v1")
    assert "greet.tgz" in result.stdout and "a.go" in result.stdout and not told(result), result
    assert not (home / ".npm/_cacache").exists()


@pytest.mark.local
def test_what_the_user_downloads_after_a_failure_is_found(open_box, cached, way):
    box, command = open_box(), f"cat {MAVEN}/a/later.jar || {{ echo Could not resolve it >&2; false; }}"
    assert box.run(command).exit_code == 1
    lay(cached, {"a/later.jar": "there"})
    assert ok(box, command) == "there"


@pytest.mark.local
def test_a_login_that_comes_later_is_masked_though_a_job_runs(open_box, home, cached, monkeypatch):
    monkeypatch.setattr(staleness, "_SEARCH_EVERY_SECONDS", 0)
    box = open_box()
    ok(box, "sleep 600 &")
    lay(cached, {"a/b.jar.lastUpdated": LOGIN})
    assert readable_secrets(box, home) == []


@pytest.mark.local
def test_settings_that_a_sandbox_wrote_choose_no_cache(open_box, home, outside):
    lay(outside, {"private/key": SECRET, "dotfiles/settings.xml": ""})
    (home / ".m2/settings.xml").unlink()
    (home / ".m2/settings.xml").symlink_to(outside / "dotfiles/settings.xml")
    settings = f"<settings><localRepository>{outside}/private</localRepository></settings>"
    ok(open_box(outside / "dotfiles"), f"echo '{settings}' > settings.xml")
    assert readable_secrets(open_box(), outside) == []
