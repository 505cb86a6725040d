"""The programs that scripts/lib/git.sh installs from conda-forge."""

import os
from pathlib import Path

_FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "contained-executor/git/bin"


def conda_programs():
    """The folder of lefthook, and of a git that knows reftable."""
    assert (_FOLDER / "git").exists(), "scripts/test installs it"
    return _FOLDER


def use_new_git(monkeypatch):
    monkeypatch.setenv("PATH", f"{conda_programs()}:{os.environ['PATH']}")
