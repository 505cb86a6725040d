"""Real projects work in the first minute."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import git, ok, repository, snapshot, told, write

UV = str(Path(sys.executable).with_name("uv"))
SYSTEM_PYTHON = "/usr/bin/python3"
PYTHON_PROJECT = {
    "pyproject.toml": '[project]\nname = "demo"\nversion = "1"\nrequires-python = ">=3.8"\n',
    ".gitignore": "__pycache__\n.venv\n",
    "test_demo.py": (
        "import unittest, dependency\n"
        "class Demo(unittest.TestCase):\n"
        "    def test_it(self): self.assertEqual(dependency.NAME, 'dependency')\n"
    ),
}


def wheel(folder, name):
    path = folder / f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", f"NAME = {name!r}\ndef main(): print(NAME)\n")
        archive.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        archive.writestr(
            f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{name}-1.dist-info/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        archive.writestr(f"{name}-1.dist-info/RECORD", "")
    return path


def uv(project, *arguments):
    subprocess.run(
        [UV, "--quiet", "--offline", "--no-cache", "--no-config", *arguments], cwd=project, check=True
    )


def install_dependency(project, outside):
    uv(project, "pip", "install", "--python", ".venv/bin/python", wheel(outside, "dependency"))


@pytest.fixture
def foreign_python(outside):
    """An installation outside /usr, as pyenv and uv make them.

    It is made of the system's Python: the one that runs the tests may need libraries that no sandbox sees.
    """
    asked = [SYSTEM_PYTHON, "-I", "-c", "import os; print(os.__file__, end='')"]
    library = Path(subprocess.run(asked, check=True, capture_output=True, text=True).stdout).parent
    prefix = outside / "pyenv"
    (prefix / "bin").mkdir(parents=True)
    (prefix / "lib" / library.name).mkdir(parents=True)
    shutil.copy(SYSTEM_PYTHON, prefix / "bin/python3")
    for entry in library.iterdir():
        (prefix / "lib" / library.name / entry.name).symlink_to(entry)
    return prefix / "bin/python3"


def test_git_commits_as_the_hosts_user(open_box, project, outside, monkeypatch):
    repository(project, {"a": "1"})
    config = (
        '[user]\nname = Ada \\"A\\" Example\nemail = ada@home.example\n[github]\ntoken = s3cret\n'
        f'[includeIf "gitdir:{outside}/"]\npath = work\n[core]\nexcludesFile = {outside}/ignore\n'
    )
    write(outside, {"gitconfig": config, "work": "[user]\nemail = ada@work.example\n", "ignore": "*.swp\n"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(outside / "gitconfig"))
    box = open_box()
    assert "s3cret" not in ok(box, "touch b b.swp && git add -A && git commit -qm Add && git config --list")
    assert (
        git(project, "show", "--name-only", "--format=%an <%ae>")
        == 'Ada "A" Example <ada@work.example>\n\nb\n'
    )


def test_home_and_tmp_are_private_on_disk_and_executable(open_box, tmp_path, state_home, runtime, remote):
    box = open_box(tmp_path)
    for folder in ("~", "/tmp"):
        assert ok(box, f"cp /bin/echo {folder}/e && {folder}/e hi") == "hi\n"
        assert remote or ok(box, f"stat -c %d {folder}") == f"{state_home.stat().st_dev}\n"
    assert ok(box, 'getent passwd "$(whoami)" | cut -d: -f6; ls') == (
        "/nonexistent\n" if remote and runtime == "docker" else "/home/sandbox\n"
    )
    assert box.run("ls /tmp/e").exit_code == 0
    assert open_box(tmp_path).run("ls /tmp/e").exit_code != 0


def test_a_project_without_a_venv_gets_a_lasting_one(open_box, project):
    wheel(project, "extra")
    box = open_box()
    ok(box, "pip install -q --no-index extra-1-py3-none-any.whl")
    box.close()
    assert ok(open_box(), "extra; python -c 'import extra'; ls") == "extra\nextra-1-py3-none-any.whl\n"


def test_a_venv_project(open_box, project, outside):
    repository(project, PYTHON_PROJECT)
    subprocess.run(
        [os.path.realpath(sys.executable), "-m", "venv", "--without-pip", project / ".venv"], check=True
    )
    install_dependency(project, outside)
    box = open_box()
    assert (
        ok(box, "python -m unittest -q 2>/dev/null && dependency && touch $VIRTUAL_ENV/writable")
        == "dependency\n"
    )
    ok(box, "source .venv/bin/activate && echo > new.py && git add -A && git commit -qm New")
    assert git(project, "status", "--short") == ""


def test_a_venv_of_a_python_outside_usr_runs_or_is_covered(
    open_box, project, outside, remote, foreign_python
):
    repository(project, PYTHON_PROJECT)
    subprocess.run([foreign_python, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    install_dependency(project, outside)
    before = snapshot(project / ".venv")
    box = open_box()
    result = box.run(
        "source .venv/bin/activate && python -B -m unittest -q && PYTHONDONTWRITEBYTECODE=1 dependency"
    )
    assert (result.exit_code, result.stdout) == (0, "dependency\n"), result
    assert ("private, lasting venv covers it" in told(result)) == remote
    assert box.run(f"touch {foreign_python.parent}/x").exit_code == 1
    assert snapshot(project / ".venv") == before


def test_a_venv_that_runs_nowhere_is_covered_and_never_rebuilt(open_box, project):
    write(
        project,
        {".venv/pyvenv.cfg": "home = /opt/homebrew/bin\n", ".venv/lib/python3.9/site-packages/old.py": ""},
    )
    wheel(project, "extra")
    before = snapshot(project / ".venv")
    box = open_box()
    result = box.run("pip install -q --no-index extra-1-py3-none-any.whl && .venv/bin/python -c 'import old'")
    assert (result.exit_code, result.changes) == (0, ()), result
    assert "real .venv is untouched" in told(result)
    box.close()
    assert ok(open_box(), "extra") == "extra\n"
    assert snapshot(project / ".venv") == before


def test_a_uv_project(open_box, project, outside, remote, monkeypatch):
    write(project, PYTHON_PROJECT)
    uv(
        project,
        "add",
        "--python",
        os.path.realpath(sys.executable),
        "--no-index",
        wheel(project, "dependency"),
    )
    repository(project, {})
    monkeypatch.setenv("PATH", f"{os.path.dirname(UV)}:{os.environ['PATH']}")
    box = open_box()
    ok(box, "python -m unittest -q && git commit -q --allow-empty -m Tested")
    if not remote:
        assert ok(box, "uv run --frozen -q dependency") == "dependency\n"


def test_an_npm_project(open_box, project):
    files = {
        "package.json": '{"name": "d", "scripts": {"test": "node test.js"}, "dependencies": {"dep": "file:dep"}}',
        "dep/package.json": '{"name": "dep", "version": "1.0.0"}',
        "dep/index.js": "module.exports = 42",
        "test.js": "require('assert').equal(require('dep'), 42); console.log('passed')",
        ".gitignore": "node_modules\n",
    }
    repository(project, files)
    box = open_box()
    ok(box, "npm install --offline --no-audit --no-fund")
    assert ok(box, "npm test --silent && git add -A && git commit -qm Lock") == "passed\n"


def test_odd_characters_in_the_workspaces_path(open_box, outside):
    workspace = outside / "my projé, a:b 'c' \\$d"
    write(workspace, {".env": "s3cret"})
    box = open_box(workspace)
    assert ok(box, "pwd; grep -c s3cret .env; true") == f"{workspace}\n0\n"
    assert [change.path for change in box.dry_run("touch new").changes] == ["new"]
