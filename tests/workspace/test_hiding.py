"""Which files are covered, as git, a person and the sandbox's claims change the workspace."""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from executor.workspace import secret_search
from executor.workspace.hiding import Hider
from executor.workspace.tree import Tree
from tests.secrets.test_files import made_up
from tests.support import git, repository, write

FIRST, SECOND = made_up(10), made_up(11)


def code(*values):
    return "".join(f'API_KEY = "{value}"\n' for value in values)


@pytest.fixture
def top(tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "kept").mkdir()
    return tmp_path / "top"


@pytest.fixture
def start(top):
    """Opens the workspace. What it returns looks again, with some claims, and gives the covers."""
    with ExitStack() as stack:

        def start(hide=(), reveal=()):
            tree = stack.enter_context(Tree(str(top)))
            hider = Hider(tree, str(top.parent / "kept"), hide, reveal)

            def look(*written):
                tree.refresh()
                hider.update(lambda sockets: (), [*map(os.fsencode, written)])
                return {os.fsdecode(path): cover.content.decode() for path, cover in hider.covers.items()}

            look()
            return look

        yield start


@pytest.mark.parametrize("flag", ["--skip-worktree", "--assume-unchanged", "--no-skip-worktree"])
@pytest.mark.parametrize("packed", [False, True])
def test_only_what_local_changes_add_is_hidden(top, start, flag, packed):
    repository(top, {"a.py": code(FIRST), ".env": "A=public\n", **{f"{n}.txt": "x" for n in range(100)}})
    if packed:
        git(top, "gc", "-q")
    git(top, "update-index", flag, "a.py", ".env")
    write(top, {"a.py": code(FIRST) + "edited = 1\n", ".env": "A=public\nPORT=80\n"})
    assert start()() == {}
    write(top, {"a.py": code(FIRST, SECOND), ".env": "A=public\nB=private\n"})
    for _ in range(2):
        covers = start()()
        assert covers["a.py"] == code(FIRST, "executor-placeholder")
        assert covers[".env"].endswith("A=public\nB=executor-placeholder\n")


def test_what_the_sandbox_wrote_is_its_own_until_a_person_changes_it(top, start):
    look = start()
    write(top, {"made/a.py": code(FIRST), "made/.env": "A=made\n"})
    assert look("made/a.py", "made/.env") == {}
    (top / "made").rename(top / "moved")
    assert look() == start()() == {}
    write(top, {"moved/a.py": code(FIRST, SECOND)})
    assert SECOND not in look()["moved/a.py"]
    assert list(look("moved/a.py")) == ["moved/a.py"]


@pytest.mark.parametrize("bring", [os.rename, os.link, shutil.copy])
@pytest.mark.parametrize(("name", "text"), [(".env", "A=plain\n"), ("a.py", code(FIRST))])
def test_a_claim_reveals_nothing_that_was_hidden(top, start, bring, name, text):
    write(top, {name: text, "tests/other": ""})
    look = start()
    bring(top / name, top / f"b{name}")
    assert f"b{name}" in look(name, f"b{name}")
    assert f"b{name}" in start()()


def test_a_hidden_file_stays_so_under_a_harmless_name_or_folder(top, start):
    write(top, {".env": "A=plain\n", "conf/db.yml": "password: Mango2031\n", "secrets/db": "plainwords\n"})
    look = start()
    for old, new in {".env": "notes", "conf": "node_modules", "secrets": "tests"}.items():
        (top / old).rename(top / new)
    names = {"notes", "node_modules/db.yml", "tests/db"}
    assert set(look(*names)) == set(start()()) == names


def test_a_claim_does_not_reveal_a_persons_save_of_a_hidden_file(top, start):
    write(top, {".env": "A=plain\n"})
    look = start()
    write(top, {"draft": "A=other\n"})
    (top / "draft").replace(top / ".env")
    assert "other" not in look(".env")[".env"]


def test_the_sandbox_can_make_a_file_where_a_hidden_one_was_deleted(top, start):
    write(top, {".env": "A=plain\n"})
    look = start()
    (top / ".env").unlink()
    assert look() == {}
    write(top, {".env": "A=the sandbox's\n"})
    assert look(".env") == {}


def test_a_file_is_shown_again_once_its_secret_is_gone(top, start):
    write(top, {"a.py": code(FIRST)})
    look = start()
    write(top, {"a.py": code("")})
    assert look() == {}


def test_patterns_are_those_of_gitignore(top, start):
    write(
        top, dict.fromkeys(["a.csv", "d/b.csv", "d/keep.csv", "top", "d/top", "e/x\ny/z", "d/shown.csv"], "x")
    )
    look = start(hide=["# why", "", "*.csv", "!keep.csv", "./top", "**/z"], reveal=["d/shown.*"])
    assert set(look()) == {"a.csv", "d/b.csv", "top", "e/x\ny/z"}


def test_only_what_changed_is_read_and_no_secret_is_stored(top, start, monkeypatch):
    repository(top, {f"{n}.txt": "x" for n in range(100)})
    write(top, {"build/a.js": "x", "node_modules/a/a.py": code(FIRST), "a.py": code(FIRST)})
    time.sleep(0.05)
    git(top, "update-index", "--force-write-index")
    read, has_secret = [], secret_search.has_secret
    monkeypatch.setattr(
        secret_search, "has_secret", lambda path, text: read.append(path) or has_secret(path, text)
    )
    assert list(start()()) == ["a.py"]
    assert read == ["a.py", "build/a.js"]
    assert list(start()()) == ["a.py"]
    assert read == ["a.py", "build/a.js"]
    assert not any(FIRST.encode() in path.read_bytes() for path in (top.parent / "kept").iterdir())


def test_a_secret_at_the_end_of_a_growing_file_is_found(top, start):
    look = start()
    for text, hidden in [("line\n" * 400_000, []), ("line\n", []), (code(FIRST), ["out.log"])]:
        with open(top / "out.log", "a") as file:
            file.write(text)
        assert list(look()) == hidden


def test_the_search_drops_no_lock_of_this_process(top, start):
    write(top, {"data": "x"})
    with open(top / "data", "r+") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        start()
        take = "import fcntl; fcntl.lockf(open('data', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert (
            b"BlockingIOError"
            in subprocess.run([sys.executable, "-c", take], cwd=top, capture_output=True).stderr
        )
