"""Whatever happens to a file or folder of the state, each use either works or says what to do."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from executor import Approvals, Database, Evidence, ExecutorError, History, Sandbox
from executor.cli.app import app
from executor.integrations.call_store import CallStore
from executor.workspace.quarantine.review import Review
from executor.workspace.scratch import remove_tree

NOBODY = 65534
ADVICE = ("delete", "move", "restore", "run ", "run:", "`executor ", ": executor ")


def with_the_other_kind(path):
    if path.is_dir():
        shutil.rmtree(path)
        path.write_text("in the way")
    else:
        path.unlink()
        path.mkdir()


FILE_DAMAGES = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "overwritten": lambda path: path.write_bytes(b"\xa7" * max(64, min(path.stat().st_size, 1 << 20))),
    "other json": lambda path: path.write_text('{"version": 1}'),
}
DAMAGES = {
    **FILE_DAMAGES,
    "deleted": lambda path: shutil.rmtree(path) if path.is_dir() else path.unlink(),
    "in the way": with_the_other_kind,
    "forbidden": lambda path: path.chmod(0),
}


def cli(*arguments):
    result = CliRunner().invoke(app, arguments, standalone_mode=False)
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception


def run():
    with Sandbox(".", runtime="bubblewrap") as box:
        box.run('echo $RANDOM > app.py; echo "echo $RANDOM" > .envrc')


def hold():
    with Sandbox(".", "strict", runtime="bubblewrap") as box:
        box.run("rm app.py")


def sql(undo=True):
    with Database(Path("../shop.db"), runtime="bubblewrap") as database:
        if undo:
            for entry in database.log():
                database.undo(entry.id)
        database.run("UPDATE t SET a = a + 1 WHERE id = 1")


def review():
    for item in Review().held():
        cli("quarantine", "show", item.id)


def approve():
    for held in Approvals().pending():
        Approvals().approve(held.id)


# The start of a path in the state folder -> what uses it.
USES = {
    "workspaces": [
        lambda: cli("log"),
        lambda: cli("diff"),
        review,
        run,
        lambda: History().undo(),
        lambda: cli("log", "prune"),
        lambda: cli("log", "prune", "--gone"),
    ],
    "evidence": [run, lambda: Evidence().verify(), lambda: cli("evidence", "log"), lambda: History().undo()],
    "databases": [sql, lambda: cli("undo", "0123456789ab")],
    "approvals": [approve, hold],
    "tool-calls": [lambda: CallStore().claim("key")],
    "": [run, lambda: cli("policy", "trust", "executor.toml")],
}


def fill(top):
    """Leaves the project as the working folder."""
    (top / "project").mkdir()
    os.chdir(top / "project")
    for name, text in {
        ".env": "API_KEY=q7Zr2Lx9Vb4Nw8Kd\n",
        ".envrc": "",
        "executor.toml": "version = 1",
    }.items():
        Path(name).write_text(text)
    with closing(sqlite3.connect(top / "shop.db", isolation_level=None)) as database:
        database.executescript("CREATE TABLE t (id INTEGER PRIMARY KEY, a); INSERT INTO t VALUES (1, 1)")
    run()
    hold()
    sql(undo=False)
    CallStore().claim("first")
    cli("policy", "trust", "executor.toml")


@pytest.fixture
def top(monkeypatch):
    folder = Path(tempfile.mkdtemp(prefix="executor-test-", dir="/var/tmp"))
    (folder / "used").mkdir()
    monkeypatch.setenv("EXECUTOR_HOME", str(folder / "used/state"))
    monkeypatch.chdir(folder)
    yield folder
    remove_tree(str(folder))


@pytest.fixture
def user(top, damage, monkeypatch):
    """Root passes every permission check."""
    if damage != "forbidden" or os.geteuid():
        yield
        return
    monkeypatch.setenv("HOME", str(top))
    for folder in (top, top / "used"):
        os.chown(folder, NOBODY, NOBODY)
    os.setresgid(NOBODY, NOBODY, 0)
    os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


def faults_of(uses):
    for use in uses:
        try:
            use()
        except ExecutorError as error:
            if not any(word in str(error).lower() for word in ADVICE):
                yield f"no way forward: {error}"
        except Exception as error:
            yield f"{error!r}"


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_survived_or_explained(top, user, damage):
    used, state = top / "used", top / "used/state"
    fill(used)
    subprocess.run(["cp", "-a", used, top / "sound"], check=True)
    names = sorted(
        str(path.relative_to(state)) for path in state.rglob("*") if "venv" not in str(path.parent)
    )
    faults = set()
    for name in names:
        os.chdir(top)
        remove_tree(str(used))
        subprocess.run(["cp", "-a", top / "sound", used], check=True)
        os.chdir(used / "project")
        if not (state / name).exists() or (damage in FILE_DAMAGES and (state / name).is_dir()):
            continue
        DAMAGES[damage](state / name)
        uses = next(uses for start, uses in USES.items() if name.startswith(start))
        faults |= {f"{name}: {fault}" for fault in faults_of(uses)}
    assert len(names) > 20
    assert not faults, "\n".join(sorted(faults))
