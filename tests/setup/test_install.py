"""Installs work outside the checkout. They borrow the tests' dependencies, and so need no network."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(sys.executable, "-m", "hatchling", "build", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", "-A", cwd=source)
    run("git", "-c", "user.name=T", "-c", "user.email=t@example.com", "commit", "-m", "All", cwd=source)
    return f"git+{source.as_uri()}"


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("requirement_of", [wheel, git_url])
def test_install_works_outside_the_checkout(requirement_of, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "venv"
    for folder in ("executor", "images", "policies"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, source)
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = environment / "bin/python"

    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement_of(source), cwd=tmp_path)
    shutil.rmtree(source)

    for folder in ("images", "policies"):
        where = f"from executor.util.paths import shipped; print(shipped({folder!r}))"
        shipped = Path(run(python, "-c", where, cwd=tmp_path).strip())
        assert shipped.is_relative_to(packages)
        assert files_in(shipped) == files_in(ROOT / folder)
    verdict = run(environment / "bin/executor", "classify", "--json", "rm -rf build", cwd=tmp_path)
    assert json.loads(verdict)["reversibility"] == "irreversible"
