"""How much of real applications' SQL runs unattended, and whether each undo of it is exact.

    python -m benchmarks.sql_workload record --data DIR
    python -m benchmarks.sql_workload [--data DIR] [--only APPLICATION...] [--engines ENGINE...] [--commit REV]

`record` installs pinned versions of open-source applications with uv and npm, and keeps in DIR the SQL that their
migrations and their ordinary work send. Without --data, a small sample of our own is replayed. The servers are the
throwaway ones that scripts/test installs.

The replay connects as the database's owner, under the default policy, with nobody to ask. Each query is one action,
and a text counts three times at most. Each migration is one action too: as a script, and as a call for each statement
between BEGIN and COMMIT. A statement of it counts as unattended only if the whole migration was. Made-up rows are put
into a migration's tables first. Whatever wrote is undone, compared with a dump from before, and applied again. What
is held is applied directly. Each history is also undone backwards, in runs that end where a step was applied directly.

The status is 1 if an undo was inexact or failed, or if a statement that works directly failed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.sql_workload.applications import APPLICATIONS, ENGINES
from benchmarks.sql_workload.record import ROOT, record
from benchmarks.sql_workload.report import Event, Mode, faults, summary
from benchmarks.sql_workload.sample import sample
from benchmarks.sql_workload.steps import load
from benchmarks.sql_workload.targets import targets_on

PARTS = ("migrations", "queries")
GROUPS = {
    "development": [name for name, application in APPLICATIONS.items() if not application.held_out],
    "held-out": [name for name, application in APPLICATIONS.items() if application.held_out],
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("command", nargs="?", choices=("replay", "record"), default="replay")
    add("--data", type=Path, metavar="DIR", help="the recordings, or a folder that has them in sql_workload/")
    names = [*GROUPS, *APPLICATIONS]
    add(
        "--only", nargs="+", choices=names, default=list(GROUPS), metavar="APPLICATION", help=", ".join(names)
    )
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    add(
        "--older",
        action="store_true",
        help="the system's PostgreSQL and MariaDB, not PostgreSQL 18 and MySQL",
    )
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add(
        "--modes",
        nargs="+",
        choices=("script", "later", "transaction"),
        default=("script", "transaction"),
        help="how migrations are run; `later` adds rows before the undo, which must keep them or refuse",
    )
    add("--steps", default="", metavar="REGEX", help="apply directly the steps whose names it does not match")
    add("--commit", metavar="REV", help="measure that commit's code")
    add("--runtime", default="bubblewrap", help="of SQLite's sandbox")
    add("--jobs", type=int, default=2)
    add("--json", type=Path, metavar="FILE", help="keep what became of every step")
    options = parser.parse_args()
    options.only = list(dict.fromkeys(name for word in options.only for name in GROUPS.get(word, [word])))
    options.modes = [mode for mode in Mode if mode in options.modes]
    if options.data and (options.data / "sql_workload").is_dir():
        options.data /= "sql_workload"
    if options.command == "record" and not options.data:
        parser.error("record needs --data")
    if not (pairs := chosen(options)):
        parser.error("none of those applications runs on those engines")
    if options.command == "replay" and options.data:
        for name, engine in pairs:
            if not (options.data / f"{name}.{engine}.jsonl").exists():
                parser.error(f"{options.data} has no recording of {name} on {engine}: run `record` first")
    return options


def chosen(options: argparse.Namespace) -> list[tuple[str, str]]:
    if not options.data:
        return [("sample", engine) for engine in options.engines]
    return [
        (n, engine) for engine in options.engines for n in options.only if engine in APPLICATIONS[n].engines
    ]


def replay(name: str, engine: str, options: argparse.Namespace) -> list[Event]:
    # Imported late, so that --commit decides which executor it gets.
    from benchmarks.sql_workload.replay import Replay

    started, events = time.monotonic(), []
    with targets_on(engine, options.older) as new_target:
        recording = (
            load(options.data / f"{name}.{engine}.jsonl") if options.data else sample(engine, new_target)
        )
        for part in options.parts:
            if steps := getattr(recording, part):
                start = recording.unseeded() if part == "queries" else []
                events += Replay(
                    new_target, start, steps, options.modes, options.steps, options.runtime
                ).run()
    wrong = sum(event.is_fault for event in events)
    print(f"{name} on {engine}: {wrong} faults, {time.monotonic() - started:.0f} s", file=sys.stderr)
    return [event._replace(application=name) for event in events]


def use_commit(commit: str, folder: str) -> None:
    command = ["git", "-C", ROOT, "archive", commit, "executor", "images", "policies"]
    archive = subprocess.run(command, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"commit {commit} is not in this clone")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    sys.path.insert(0, folder)


def main() -> int:
    options = parse_options()
    pairs = chosen(options)
    if options.command == "record":
        options.data.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            engines = {
                name: stack.enter_context(targets_on(name, options.older)) for name in {e for _, e in pairs}
            }
            for name in dict(pairs):
                record(name, engines, options.data)
        return 0
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as state:
        os.environ["EXECUTOR_HOME"] = state
        if options.commit:
            use_commit(options.commit, code)
        events: dict[str, list[Event]] = {}
        with ProcessPoolExecutor(options.jobs) as pool:
            for engine, future in [
                (engine, pool.submit(replay, name, engine, options)) for name, engine in pairs
            ]:
                events.setdefault(engine, []).extend(future.result())
    for engine, found in events.items():
        print(engine, *summary(found), *faults(found), sep="\n")
    if options.json:
        kept = {engine: [event._asdict() for event in found] for engine, found in events.items()}
        options.json.write_text(json.dumps(kept))
    return int(any(event.is_fault for found in events.values() for event in found))


if __name__ == "__main__":
    sys.exit(main())
