"""Writes and undos on the tables of a running application, which pgbench plays.

    python -m benchmarks.sql_live [--writes N] [--clients N] [--rate TPS] [--scale N] [--newest] [--pooled] [--json]

Each schema is run twice: pgbench alone, and pgbench beside the writes. `triggers` adds foreign keys, and an
`updated_at` that a trigger maintains. Each write keeps the balances and the history in step, as pgbench does, so the
sums add up at the end only if no undo lost or repeated anybody's work. The status is 1 if they do not, or if a
transaction of the application's failed.
"""

import argparse
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import executor
from tests.sql.servers import pgbouncer, postgres_server
from tests.sql.stores import PostgresStore

SCHEMAS = ("plain", "triggers")
_TABLES = ("pgbench_accounts", "pgbench_tellers", "pgbench_branches")
_TOUCH = """
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.updated_at = now(); RETURN NEW; END $$;
""" + "".join(
    f"""ALTER TABLE {table} ADD updated_at timestamptz NOT NULL DEFAULT now();
    CREATE TRIGGER touch BEFORE UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION touch();"""
    for table in _TABLES
)
_SUMS = """
SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
  (SELECT sum(bbalance) FROM pgbench_branches), (SELECT coalesce(sum(delta), 0) FROM pgbench_history)
"""
_MARKED = " + ".join(f"(SELECT count(*) FROM {table} WHERE filler LIKE 'ours%')" for table in _TABLES)
_ACCOUNTS, _TELLERS = 100_000, 10


def _write(rng: random.Random, scale: int, number: int) -> tuple[str, bool]:
    """A write, and whether the application changes the same columns, so that its undo may rightly conflict."""
    aid, tid, bid = (rng.randint(1, size * scale) for size in (_ACCOUNTS, _TELLERS, 1))
    spare, delta = _ACCOUNTS * scale + 1 + number, rng.randint(1, 5000)
    transfer = f"""
        UPDATE pgbench_accounts SET abalance = abalance + {delta} WHERE aid = {aid};
        UPDATE pgbench_tellers SET tbalance = tbalance + {delta} WHERE tid = {tid};
        UPDATE pgbench_branches SET bbalance = bbalance + {delta} WHERE bid = {bid};
        INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) VALUES ({tid}, {bid}, {aid}, {delta}, now())"""
    move = f"""UPDATE pgbench_accounts SET abalance = abalance + CASE aid WHEN {aid} THEN {delta} ELSE -{delta} END
        WHERE aid IN ({aid}, {aid % _ACCOUNTS + 1})"""
    return rng.choice(
        [
            (transfer, True),
            (move, True),
            (f"UPDATE pgbench_accounts SET filler = 'ours' WHERE aid BETWEEN {aid} AND {aid + 20}", False),
            (f"UPDATE pgbench_tellers SET filler = 'ours' WHERE tid = {tid}", False),
            (f"UPDATE pgbench_branches SET filler = 'ours' WHERE bid = {bid}", False),
            (
                f"INSERT INTO pgbench_accounts (aid, bid, abalance, filler) VALUES ({spare}, 1, 0, 'ours')",
                False,
            ),
            (
                f"INSERT INTO pgbench_tellers (tid, bid, tbalance) VALUES ({tid}, {bid}, 0) "
                "ON CONFLICT (tid) DO UPDATE SET filler = 'ours'",
                False,
            ),
            ("DELETE FROM pgbench_accounts WHERE aid = 0", False),
        ]
    )


@contextmanager
def _application(store: PostgresStore, clients: int, rate: int) -> Iterator[dict[str, Any]]:
    """Its figures are filled in on leaving."""
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        command = [store.server.programs / "pgbench", "-n", f"-c{clients}", "-T86400", "--log", store.url]
        command += [f"-R{rate}"] if rate else []
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            try:
                history = "SELECT count(*) FROM pgbench_history"
                before = store.value(history)
                while store.value(history) == before and process.poll() is None:
                    time.sleep(0.02)
                yield figures
            finally:
                # To pgbench, this says that its time is up.
                process.send_signal(signal.SIGALRM)
                output = process.communicate()[0]
        lines = [line.split() for log in Path(folder).iterdir() for line in log.read_text().splitlines()]
    failed = re.search(r"number of failed transactions: (\d+)", output)
    if process.returncode or not failed:
        raise RuntimeError(f"pgbench ended with status {process.returncode}: {output}")
    # With a rate, the last field is how late the transaction started.
    times = sorted(
        (int(line[2]) - (int(line[-1]) if rate else 0)) / 1000 for line in lines if line[2].isdigit()
    )
    figures |= {"transactions": len(times), "failed": int(failed[1]), "median_ms": statistics.median(times)}
    figures |= {"p99_ms": times[len(times) * 99 // 100], "longest_ms": times[-1]}


def _write_and_undo(db: executor.Database, writes: int, scale: int) -> Counter[str]:
    rng, outcomes = random.Random(1), Counter(undone=0, conflicted=0, wrongly_conflicted=0, failed=0)
    for number in range(writes):
        sql, may_conflict = _write(rng, scale, number)
        result = db.run(sql)
        try:
            if not result.undoable:
                raise executor.ExecutorError(f"{result.reason} {result.stderr}")
            db.undo(result.id)
            outcomes["undone"] += 1
        except executor.UndoConflict:
            outcomes["conflicted" if may_conflict else "wrongly_conflicted"] += 1
        except executor.ExecutorError as error:
            print(sql, error, sep="\n", file=sys.stderr)
            outcomes["failed"] += 1
    return outcomes


def measure(
    store: PostgresStore,
    url: str,
    schema: str,
    writes: int,
    *,
    clients: int = 4,
    rate: int = 0,
    scale: int = 1,
    alone_seconds: float = 10,
) -> dict[str, Any]:
    fill = [store.server.programs / "pgbench", "-iq", f"-s{scale}", store.url]
    subprocess.run(fill + ["--foreign-keys"] * (schema == "triggers"), check=True, capture_output=True)
    store.script("INSERT INTO pgbench_accounts VALUES (0, 1, 0, ''); CREATE INDEX ON pgbench_history (aid)")
    if schema == "triggers":
        store.script(_TOUCH)
    with _application(store, clients, rate) as alone:
        time.sleep(alone_seconds)
    with executor.Database(url) as db, _application(store, clients, rate) as beside:
        started = time.monotonic()
        ours = _write_and_undo(db, writes, scale)
        seconds = time.monotonic() - started
    is_whole = store.value(f"SELECT {_MARKED}") == 0 and store.rows(
        "SELECT FROM pgbench_accounts WHERE aid = 0"
    )
    adds_up = len(set(store.rows(_SUMS)[0])) == 1 and bool(is_whole)
    return {"alone": alone, "beside": beside, "ours": dict(ours), "seconds": seconds, "adds_up": adds_up}


def _report(schema: str, figures: dict[str, Any]) -> None:
    print(f"{schema}:")
    for name in ("alone", "beside"):
        line = (
            "{transactions:,} transactions, {failed} failed; "
            "median {median_ms:.1f} ms, 99% {p99_ms:.1f} ms, longest {longest_ms:.0f} ms"
        )
        print(f"  pgbench {name}: {line.format(**figures[name])}")
    ours = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in figures["ours"].items())
    print(f"  our writes, in {figures['seconds']:.0f} s: {ours}")
    print(f"  the sums {'add up' if figures['adds_up'] else 'DO NOT add up'}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--writes", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--rate", type=int, default=0, help="transactions a second; by default, all it can")
    parser.add_argument("--scale", type=int, default=1, help="at 1, every transaction updates the same row")
    parser.add_argument("--newest", action="store_true", help="PostgreSQL 18, and not the system's")
    parser.add_argument("--pooled", action="store_true", help="our writes go through pgbouncer")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    load = {"clients": options.clients, "rate": options.rate, "scale": options.scale}
    results = {}
    with tempfile.TemporaryDirectory() as state, postgres_server(newest=options.newest) as server:
        os.environ["EXECUTOR_HOME"] = f"{state}/state"
        for schema in SCHEMAS:
            store = PostgresStore(server)
            with closing(store.own), ExitStack() as stack:
                url = stack.enter_context(pgbouncer(server, store.name)) if options.pooled else store.url
                results[schema] = measure(store, url, schema, options.writes, **load)
            if not options.json:
                _report(schema, results[schema])
    if options.json:
        print(json.dumps(results, indent=2))
    return int(any(each["beside"]["failed"] or not each["adds_up"] for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
