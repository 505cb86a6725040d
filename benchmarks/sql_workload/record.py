"""Installs each application in a scratch folder, runs it with no network, and keeps the SQL that it sends."""

import json
import os
import re
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.sql_workload.applications import APPLICATIONS, Application
from benchmarks.sql_workload.drivers.recorder import Recorder
from benchmarks.sql_workload.seeding import seeded
from benchmarks.sql_workload.steps import COMMENTS, Recording, Role, load, save
from benchmarks.sql_workload.targets import Target

ROOT = Path(__file__).resolve().parents[2]
_QUIET = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
_TOKEN = re.compile(r"""--[^\n]*|/\*.*?\*/|'[^']*'|"[^"]*"|`[^`]*`|(\$\w*\$).*?\1|;""", re.S)


def split(text: str, engine: str) -> Iterator[str]:
    start = 0
    for end in [*(token.end() for token in _TOKEN.finditer(text) if token[0] == ";"), len(text)]:
        if engine != "sqlite" or end == len(text) or sqlite3.complete_statement(text[start:end]):
            if not re.fullmatch(f"{COMMENTS};?", text[start:end], re.S):
                yield text[start:end].strip()
            start = end


def _install(application: Application, folder: Path) -> None:
    uv = [sys.executable, "-m", "uv", "--quiet"]
    if application.driver == "npm":
        subprocess.run(
            ["npm", "pack", "--silent", "--ignore-scripts", *application.packages], cwd=folder, check=True
        )
        with tarfile.open(next(folder.glob("*.tgz"))) as archive:
            archive.extractall(
                folder, (file for file in archive if file.name.endswith(".sql")), filter="data"
            )
    elif application.driver == "pip":
        subprocess.run(
            [*uv, "pip", "install", "--no-deps", "--target", folder, *application.packages], check=True
        )
    else:
        subprocess.run([*uv, "venv", "--python", sys.executable, folder / "env"], check=True)
        subprocess.run([*uv, "pip", "install", "--python", folder / "env", *application.packages], check=True)


def _from_files(name: str, engine: str, folder: Path) -> Recording:
    recorder = Recorder(engine)
    if name == "graphile-worker":
        # Its migrator does this, and puts the schema's name into each file.
        recorder.add("CREATE SCHEMA graphile_worker")
        recorder.add(
            "CREATE TABLE graphile_worker.migrations (id int PRIMARY KEY, ts timestamptz, breaking bool)"
        )
        recorder.end_migration("schema", Role.SETUP)
    for path in sorted(folder.glob(APPLICATIONS[name].files)):
        text = path.read_text().replace(":GRAPHILE_WORKER_SCHEMA", "graphile_worker")
        for sql in split(text, engine):
            recorder.add(sql)
        recorder.end_migration(path.parent.name if path.stem == "migration" else path.stem, file=text)
    return recorder.recording


def _from_driver(name: str, target: Target, folder: Path) -> Recording:
    no_network = ["unshare", "--net", *(["--map-current-user"] if os.geteuid() else [])]
    driver = f"benchmarks.sql_workload.drivers.{APPLICATIONS[name].driver}"
    out = folder / "recording.jsonl"
    subprocess.run(
        [
            *no_network,
            folder / "env/bin/python",
            "-m",
            driver,
            name,
            target.engine,
            json.dumps(target.address),
            out,
        ],
        cwd=folder,
        env={"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(ROOT), **_QUIET},
        check=True,
    )
    return load(out)


def record(name: str, engines: dict[str, Callable[[], Target]], data: Path) -> None:
    application = APPLICATIONS[name]
    with tempfile.TemporaryDirectory() as scratch:
        _install(application, Path(scratch))
        for engine in filter(engines.__contains__, application.engines):
            if application.files:
                recording = _from_files(name, engine, Path(scratch))
            else:
                with closing(engines[engine]()) as target:
                    recording = _from_driver(name, target, Path(scratch))
            with closing(engines[engine]()) as target:
                migrations, coverage = seeded(recording.migrations, target)
            save(Recording(migrations, recording.queries), data / f"{name}.{engine}.jsonl")
            print(f"{name} on {engine}: {len(recording.queries)} queries; {coverage}", flush=True)
