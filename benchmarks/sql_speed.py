"""Guarded reads and undoable writes on PostgreSQL, beside the bare driver and postgres-mcp's restricted mode.

    python -m benchmarks.sql_speed [--peer PYTHON] [--rounds N] [--json]

--peer is the Python of a separate environment that has `pip install postgres-mcp 'mcp<2'`. Its `execute_sql` tool is
called directly, so it is spared the MCP transport. The executor's time covers all of `db.run`, with its evidence.
The server is a throwaway one on a unix socket, with fsync on. The contenders take turns, and medians are compared.
"""

import argparse
import json
import os
import sqlite3
import statistics
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import executor
from tests.sql.servers import postgres_server

ONE_ROW = "SELECT id, name, price FROM items WHERE id = {}"
TEN_MILLISECONDS = "SELECT count(*), sum(price) FROM items WHERE name LIKE '%a%' AND id + {} > 0"
WRITES = {
    "UPDATE": "UPDATE work SET price = price + 1",
    "DELETE": "DELETE FROM work",
    "INSERT": "INSERT INTO work SELECT id + 1000000, name, price FROM items WHERE id <= {rows}",
}
COLUMNS = "(id integer PRIMARY KEY, name text, price numeric)"
PEER = """
import asyncio, json, sys, time
from postgres_mcp import server
async def main():
    server.current_access_mode = server.AccessMode.RESTRICTED
    await server.db_connection.pool_connect(sys.argv[1])
    for line in sys.stdin:
        times = []
        for sql in json.loads(line):
            started = time.perf_counter()
            (reply,) = await server.execute_sql(sql)
            times.append(time.perf_counter() - started)
            assert reply.text.startswith("[{"), reply.text
        print(json.dumps(times), flush=True)
    await server.db_connection.close()
asyncio.run(main())
"""

# Takes statements, and gives the seconds that each took.
Contender = Callable[[list[str]], list[float]]


def timed(run: Callable[[str], object], statements: list[str]) -> list[float]:
    times = []
    for sql in statements:
        started = time.perf_counter()
        run(sql)
        times.append(time.perf_counter() - started)
    return times


@contextmanager
def peer(python: str, url: str) -> Iterator[Contender]:
    with subprocess.Popen(
        [python, "-c", PEER, url], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def run(statements: list[str]) -> list[float]:
            print(json.dumps(statements), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield run


def read(db: executor.Database, sql: str) -> None:
    assert len(db.run(sql).rows) == 1


def write(db: executor.Database, sql: str) -> None:
    result = db.run(sql)
    assert result.undoable and result.counts, result


def race(contenders: dict[str, Contender], batch: Callable[[], list[str]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for round_ in range(rounds + 1):
        statements = batch()
        for name, run in contenders.items():
            measured = run(statements)
            times[name] += measured if round_ else []
    return {name: statistics.median(each) * 1000 for name, each in times.items()}


def race_writes(bare: Any, db: executor.Database, rounds: int) -> dict[str, dict[str, float]]:
    def on_fresh_table(rows: int, run: Callable[[str], object], statements: list[str]) -> list[float]:
        bare.execute("DROP TABLE IF EXISTS work")
        bare.execute(f"CREATE TABLE work {COLUMNS}")
        bare.execute(f"INSERT INTO work SELECT * FROM items WHERE id <= {rows}")
        bare.execute("ANALYZE work")
        return timed(run, statements)

    figures = {}
    for rows in (1000, 100_000):
        runs = {"bare driver": bare.execute, "executor": partial(write, db)}
        contenders = {name: partial(on_fresh_table, rows, run) for name, run in runs.items()}
        for verb, sql in WRITES.items():
            batch = partial(list, [sql.format(rows=rows)])
            figures[f"{db.dialect} {verb} of {rows:,} rows"] = race(
                contenders, batch, rounds if rows > 1000 else rounds * 5
            )
    return figures


def peak_memory(bare: Any, db: executor.Database) -> dict[str, float]:
    peaks = {}
    for rows in (100_000, 400_000):
        bare.execute(
            "DROP TABLE work; CREATE TABLE work AS "
            f"SELECT n, md5(n::text), 0 AS price FROM generate_series(1, {rows}) n"
        )
        tracemalloc.start()
        write(db, WRITES["UPDATE"])
        peaks[f"{rows:,} rows"] = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
    return peaks


def measure(folder: Path, peer_python: str | None, rounds: int) -> dict[str, Any]:
    policy = folder / "policy.toml"
    policy.write_text('version = 1\nextends = "default"\ngate.large_write = "run"\n')
    figures = {}
    with ExitStack() as stack:
        server = stack.enter_context(postgres_server(durable=True))
        with server.connect() as admin:
            admin.execute("CREATE ROLE owner LOGIN")
            admin.execute("CREATE DATABASE shop OWNER owner")
        bare = stack.enter_context(server.connect("owner", "shop"))
        bare.execute(f"CREATE TABLE items {COLUMNS}")
        bare.execute("INSERT INTO items SELECT n, md5(n::text), n / 100.0 FROM generate_series(1, 100000) n")
        bare.execute("VACUUM ANALYZE items")
        url = server.url("owner", "shop")
        db = stack.enter_context(executor.Database(url, policy))
        contenders: dict[str, Contender] = {
            "bare driver": partial(timed, lambda sql: bare.execute(sql, prepare=False).fetchall()),
            "executor": partial(timed, partial(read, db)),
        }
        if peer_python:
            contenders["postgres-mcp"] = stack.enter_context(peer(peer_python, url))
        ids = count(1)
        batches = {
            "one row, the same text": lambda: [ONE_ROW.format(7)] * 50,
            "one row, a new text each time": lambda: [ONE_ROW.format(next(ids)) for _ in range(50)],
            "a scan of about 10 ms": lambda: [TEN_MILLISECONDS.format(next(ids)) for _ in range(3)],
        }
        for name, batch in batches.items():
            figures[name] = race(contenders, batch, rounds * 5)
        figures |= race_writes(bare, db, rounds)
        memory = peak_memory(bare, db)
        items = bare.execute("SELECT id, name, price::float FROM items").fetchall()
    (folder / "data").mkdir()
    path = folder / "data/shop.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as file:
        file.executescript(f"CREATE TABLE items {COLUMNS}; BEGIN")
        file.executemany("INSERT INTO items VALUES (?, ?, ?)", items)
        file.execute("COMMIT")
        with executor.Database(path, policy) as db:
            figures |= race_writes(file, db, rounds)
    return {"milliseconds": figures, "peak MiB of Python's memory in an UPDATE": memory}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.environ["EXECUTOR_HOME"] = f"{folder}/state"
        report = measure(Path(folder), options.peer, options.rounds)
    if options.json:
        print(json.dumps(report, indent=2))
        return
    for name, times in report.pop("milliseconds").items():
        ours = times.pop("executor")
        others = "; ".join(
            f"{other} {ms:.3f} ms (ours is {ours / ms:.2f} times that)" for other, ms in times.items()
        )
        print(f"{name}: executor {ours:.3f} ms; {others}")
    for name, peaks in report.items():
        print(f"{name}: " + ", ".join(f"{peak:.1f} at {size}" for size, peak in peaks.items()))


if __name__ == "__main__":
    main()
