"""A plant that `git status` would not show is named, and an install is not."""

import os
import sys

import pytest

from executor.model.changes import Change, ChangeKind
from executor.workspace.quarantine import notice_of_unseen

VENV = f"{sys.executable} -m venv --without-pip .venv"
SITE = f".venv/lib/python3.{sys.version_info.minor}/site-packages"
PIP = f"put {SITE}/a/__init__.py 1; put {SITE}/a-1.dist-info/RECORD 1; plant .venv/bin/a"
NPM = "put node_modules/a/cli.js 2; plant node_modules/.bin/a; put node_modules/.package-lock.json 2"


def notice(project, script):
    def times():
        return {
            os.path.relpath(path, project.root): path.lstat().st_mtime_ns
            for path in project.root.rglob("*")
            if not path.is_dir()
        }

    project.shell(f"{VENV}; put node_modules/a/cli.js 1; find . -exec touch -hd @1 {{}} +")
    before = times()
    project.shell(script)
    changes = [
        Change(path, ChangeKind.MODIFIED if path in before else ChangeKind.CREATED)
        for path, time in times().items()
        if before.get(path) != time
    ]
    return notice_of_unseen(str(project.root), changes)


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (f"put {SITE}/a.pth 'import os'", "a.pth"),
        (f"{PIP}; put {SITE}/a.pth 'import os'", "a.pth"),
        (f"{PIP}; plant {SITE}/sitecustomize.py", "sitecustomize.py"),
        (f"plant {SITE}/requests/api.py", "api.py"),
        ("echo planted >>.venv/bin/activate", "activate"),
        (f"rm -r .venv; {VENV}; echo planted >>.venv/bin/activate", "activate"),
        ("plant .venv/bin/activate.fish", "activate.fish"),
        ("rm .venv/bin/python; plant .venv/bin/python", "bin/python"),
        (f"rm -r .venv; {VENV}; rm .venv/bin/python; plant .venv/bin/python", "bin/python"),
        ("plant .venv/bin/pytest", "pytest"),
        (f"{PIP}; plant .venv/bin/git", "bin/git"),
        ("put .venv/pyvenv.cfg 'home = tools'", "pyvenv.cfg"),
        ("plant node_modules/.bin/eslint", "eslint"),
        (f"{NPM}; plant node_modules/.bin/node", ".bin/node"),
        ("plant node_modules/a/cli.js", "cli.js"),
        ("echo conftest.py >>.git/info/exclude; plant tests/conftest.py", "tests/conftest.py"),
        ("echo a.js >>.git/info/exclude", "exclude"),
        ("put tests/more/.gitignore '*'; plant tests/more/conftest.py", "conftest.py"),
    ],
)
def test_a_plant_is_named(project, script, name):
    assert name in notice(project, script)


@pytest.mark.parametrize(
    "script",
    [
        f"rm -r .venv; {VENV}",
        PIP,
        f"{PIP}; put {SITE}/__editable__.a.pth $PWD/src",
        f"{PIP}; put {SITE}/a.pth 'import __editable___a_finder; __editable___a_finder.install()'",
        f"put {SITE}/a/__pycache__/a.pyc 1",
        NPM,
        "put node_modules/.vite/deps/a.js 1",
        "plant bin/tool; plant src/a.py; git init -q sub",
        "put .pytest_cache/.gitignore '*'; put .pytest_cache/v/cache/nodeids []",
    ],
)
def test_ordinary_work_is_not(project, script):
    assert notice(project, script) is None


def test_many_plants_make_one_short_notice(tmp_path):
    changes = [Change(f"node_modules/a/{number}.js", ChangeKind.MODIFIED) for number in range(100_000)]
    told = notice_of_unseen(str(tmp_path), changes)
    assert "99,995 more" in told and len(told) < 400
