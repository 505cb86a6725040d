"""Do programs notice that their calls are heard? Runs CPython's own tests outside and inside, and compares them.

    python benchmarks/cpython_tests.py PREFIX

PREFIX is an installed Python that has its `test` package, as pyenv's do. It is copied into a scratch workspace, and
the tests make their files there. They run outside, in a sandbox that does not listen, and in one that does.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import executor
from executor.runtimes.launch import VerifiedGuest

SUITES = "test_os test_shutil test_tempfile test_subprocess"
COMMAND = (
    "mkdir -p tmp; TMPDIR=$PWD/tmp LD_LIBRARY_PATH=$PWD/python/lib "
    f"python/bin/python3 -m test --junit-xml $PWD/results.xml {SUITES} </dev/null >log 2>&1"
)


def outside(workspace: Path) -> None:
    subprocess.run(["bash", "-c", COMMAND], cwd=workspace, env={"PATH": os.defpath, "LANG": "C.UTF-8"})


def listening(workspace: Path) -> None:
    with executor.Sandbox(workspace, runtime="bubblewrap") as box:
        box.run(COMMAND, 600)


def not_listening(workspace: Path) -> None:
    start = VerifiedGuest._start
    with mock.patch.object(
        VerifiedGuest,
        "_start",
        lambda self, rlimit, _, *rest, **named: start(self, rlimit, False, *rest, **named),
    ):
        listening(workspace)


def outcomes(results: Path) -> dict[str, str]:
    found, name = {}, ""
    for case in ElementTree.parse(results).iter("testcase"):
        # A subtest has no name of its own.
        name = case.get("name") or f"{name}+"
        found[name] = next(
            (part.tag for part in case if part.tag in ("failure", "error", "skipped")), "passed"
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prefix", type=Path)
    prefix, found = parser.parse_args().prefix, {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = f"{scratch}/state"
        workspace = Path(scratch, "project")
        left_out = shutil.ignore_patterns("site-packages", "__pycache__", "*.a", "share", "include")
        shutil.copytree(prefix, workspace / "python", symlinks=True, ignore=left_out)
        for run in (outside, not_listening, listening):
            started = time.monotonic()
            run(workspace)
            found[run.__name__] = outcomes(workspace / "results.xml")
            (workspace / "results.xml").unlink()
            print(
                run.__name__,
                dict(Counter(found[run.__name__].values())),
                f"{time.monotonic() - started:.0f} s",
            )
    for name in sorted(set().union(*found.values())):
        if len({each.get(name) for each in found.values()}) > 1:
            print(name, *(f"{run}: {each.get(name)}" for run, each in found.items()), sep="\n    ")


if __name__ == "__main__":
    main()
