"""The programs that scripts/lib/git.sh installs from conda-forge."""

import os
from pathlib import Path

from tests.workspace.journal.harness import GIT_ENVIRONMENT

_FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "contained-executor/git/bin"


def conda_programs():
    """The folder of lefthook, and of a git that knows reftable."""
    assert (_FOLDER / "git").exists(), "scripts/test installs it"
    return _FOLDER


def use_new_git(monkeypatch, **variables):
    """For the tests' own commands on the host. New repositories then keep their refs in a reftable."""
    variables |= {"PATH": f"{conda_programs()}:{os.environ['PATH']}", "GIT_DEFAULT_REF_FORMAT": "reftable"}
    # After a commit it would repack in the background, under the test's next command.
    variables["GIT_CONFIG_PARAMETERS"] = "'maintenance.autoDetach=false'"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setitem(GIT_ENVIRONMENT, name, value)
