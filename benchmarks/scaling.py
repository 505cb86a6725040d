"""What each feature costs through each interface, at its usual size and at ten times that.

    python -m benchmarks.scaling [--runtime R] [--engine E] [--scale K] [--only WORD...] [--through NAME...] [--cpu]

Where the job is ten times as large, a cost that grows more than 13 times is flagged. Where only its surroundings are,
such as the workspace around one `echo`, one that grows more than 2.5 times is. The status is 1 if any is flagged.
A fixed cost can hide such growth, most of all a process's start: --scale multiplies both sizes, to look further.

Each size has a new workspace, database and state folder. The two take turns, the first round is left out, and each
figure is a median. The proxy and the frameworks' adapters have benchmarks of their own.
--cpu counts this process, the command line's, and those below it that outlast a call. That leaves out the commands
themselves, a Docker container, and the service that the hook starts.
"""

import argparse
import gc
import json
import os
import resource
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.scaling_interfaces import INTERFACES, Library
from tests.sql.servers import postgres_server

FACTOR = 10
# The most that a cost may grow, by whether the job itself does.
MOST_GROWTH = {True: 13, False: 2.5}
COLUMNS = "(id integer PRIMARY KEY, name text, price integer)"
unique = count(1).__next__


class Site:
    """A workspace, a database and a state folder."""

    def __init__(self, stack, runtime, postgres):
        self._stack, self._postgres = stack, postgres
        self.runtime = runtime
        self.folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="executor-", dir="/var/tmp"))
        self.workspace, self.policy = f"{self.folder}/project", f"{self.folder}/policy.toml"
        os.mkdir(self.workspace)
        Path(self.policy).write_text('version = 1\nextends = "default"\ngate.large_write = "run"\n')
        if postgres:
            self._name = f"shop{unique()}"
            with postgres.connect() as admin:
                admin.execute(f"CREATE DATABASE {self._name} OWNER owner")
            self.url = postgres.url("owner", self._name)
        else:
            os.mkdir(f"{self.folder}/data")
            self.url = f"{self.folder}/data/shop.db"
            Path(self.url).touch()

    def enter(self):
        os.environ["EXECUTOR_HOME"] = f"{self.folder}/state"

    @cached_property
    def library(self):
        """For setting up, whichever interface is timed."""
        return Library(self, self._stack)

    def script(self, sql):
        """Runs it with the bare driver."""
        if self._postgres:
            with self._postgres.connect("owner", self._name) as connection:
                connection.execute(sql)
        else:
            with closing(sqlite3.connect(self.url)) as connection:
                connection.executescript(f"BEGIN; {sql}; COMMIT")


class Feature(NamedTuple):
    """`set_up` runs once, and `prepare` before each round, to give what to time. Both take an interface and a size."""

    name: str
    method: str
    usual: int
    prepare: Callable
    set_up: Callable = lambda way, size: None
    job_grows: bool = True
    through: tuple[str, ...] = tuple(INTERFACES)


def calling(method, *arguments, shows=None, after=None):
    """Prepares a call. An argument that is a function is given the size, and `after` runs first, untimed."""

    def prepare(way, size):
        if after:
            after(way, size)
        given = [each(size) if callable(each) else each for each in arguments]

        def perform():
            output = getattr(way, method)(*given)
            assert shows is None or shows in output, (shows, output[:500])

        return perform

    return prepare


def lines(template, start="", end=""):
    """Numbers that are never used twice keep every cache from answering."""
    return lambda size: start + "\n".join(template.format(n=unique()) for _ in range(size)) + end


def making(size):
    return f"mkdir d{unique()} && cd $_ && for n in $(seq {size}); do echo line $n > f$n; done; cd .."


def make_files(way, size):
    way.run(making(size))


def make_one_file(way, size):
    make_files(way, 1)


def make_named_files(way, size):
    way.run(f"touch {names(size)}")


def names(size):
    return " ".join(f"f{number}" for number in range(size))


def make_large_file(way, size):
    way.write_file("f", bytes(size) + b"end")


def fill_workspace(way, size):
    for number in range(size):
        path = Path(way.site.workspace, f"package{number // 50}", f"module{number}.py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"value = {number}\n")


def act(way, size):
    for number in range(size):
        way.site.library.run(f"echo {number} > file")


def hold(way, size):
    for _ in range(size):
        assert way.site.library.box.run(f"rm -rf {way.site.workspace} # {unique()}").approval_id


def start_jobs(way, size):
    way.run("sleep 3600 & " * size)


def define(way, size):
    way.run(lines("export V{n}=value; f{n}() {{ :; }}")(size))


def fill_table(way, size):
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {size})"
    way.site.script(f"CREATE TABLE items {COLUMNS}; INSERT INTO items {numbers} SELECT i, 'item', i FROM n")
    # As a server does by itself within a minute. Until then, capture takes the table for a small one, and scans it.
    way.site.script("ANALYZE items")


def make_tables(way, size):
    fill_table(way, 10)
    way.site.script(lines(f"CREATE TABLE t{{n}} {COLUMNS};", end="SELECT 1")(size))


def update_all(way, size):
    way.sql(UPDATE)


def update_one(way, size):
    way.sql(UPDATE_ONE)


def write_often(way, size):
    fill_table(way, 10)
    for _ in range(size):
        way.site.library.sql(UPDATE_ONE)


def growing(name, usual, method, *arguments, shows=None, after=None, **rest):
    return Feature(name, method, usual, calling(method, *arguments, shows=shows, after=after), **rest)


def around(name, usual, *call, **rest):
    """The same job, in larger surroundings."""
    return growing(name, usual, *call, job_grows=False, **rest)


UPDATE = "UPDATE items SET price = price + 1"
UPDATE_ONE = f"{UPDATE} WHERE id = 1"
SHELL, PYTHON = lines("test -e f{n} || echo line {n} > /dev/null"), lines("x{n} = len(str({n}))")
INSERTS = lines("INSERT INTO items VALUES (-{n}, 'new', 0);")
VALUES = lines(
    "(-{n}, 'new', 0),", "INSERT INTO items VALUES ", "((SELECT max(id) + 1 FROM items), 'last', 0)"
)
ECHO = ("run", "echo hello")
# A process of the command line keeps no shell, and reads the workspace anew.
LASTING = tuple(name for name in INTERFACES if name != "CLI")
FEATURES = [
    growing("classify {} lines of shell", 100, "classify", "shell", SHELL),
    growing("classify {} lines of Python", 100, "classify", "python", PYTHON),
    growing("classify {} statements", 100, "classify", "sql", lines("DELETE FROM t{n} WHERE a = 1;")),
    growing("plan {} lines", 100, "plan", lines("echo a > f{n}")),
    growing("run {} lines", 100, "run", SHELL),
    growing("run {} lines of Python", 100, "python", PYTHON),
    growing("print {} lines", 10_000, "run", "seq {}".format, shows="0000\n"),
    growing("make {} files", 100, "run", making),
    growing("remove {} files by name", 100, "run", lambda size: f"rm {names(size)}", after=make_named_files),
    growing("dry run making {} files", 100, "dry_run", making, shows="+line"),
    growing("diff of {} files", 100, "diff", shows="+line", set_up=make_files),
    growing("undo {} files", 100, "undo", after=make_files),
    growing("write {} bytes", 100_000, "write_file", "f", os.urandom),
    growing("read {} bytes", 100_000, "read_file", "f", shows=b"end", set_up=make_large_file),
    growing("workflow of {} steps", 3, "workflow", lambda size: ["echo a >> f"] * size),
    growing("list {} jobs", 5, "jobs", shows="sleep 3600", set_up=start_jobs),
    growing("list {} held actions", 10, "approvals", shows="rm -rf", set_up=hold),
    growing("echo with {} variables and functions", 20, *ECHO, shows="hello", set_up=define, through=LASTING),
    growing("echo, opening {} files", 1000, *ECHO, shows="hello", set_up=fill_workspace, through=("CLI",)),
    around("echo among {} files", 1000, *ECHO, shows="hello", set_up=fill_workspace, through=LASTING),
    around("echo beside {} jobs", 5, *ECHO, shows="hello", set_up=start_jobs, through=LASTING),
    around("echo after {} actions", 100, *ECHO, shows="hello", set_up=act),
    around("undo after {} actions", 100, "undo", after=make_one_file, set_up=act),
    around("log after {} actions", 100, "log", shows="echo", set_up=act),
    around("evidence log of {} records", 100, "evidence", "log", set_up=act),
    growing("verify {} records", 100, "evidence", "verify", set_up=act),
    growing("report on {} records", 100, "evidence", "report", set_up=act),
    growing("select {} rows", 1000, "sql", "SELECT * FROM items", shows="item", set_up=fill_table),
    growing("update {} rows", 1000, "sql", UPDATE, set_up=fill_table),
    growing("undo {} rows", 1000, "sql_undo", after=update_all, set_up=fill_table),
    growing("insert {} rows in one statement", 100, "sql", VALUES, set_up=fill_table),
    growing("script of {} inserts", 100, "sql", INSERTS, set_up=fill_table),
    growing("schema of {} tables", 30, "schema", shows="items", set_up=make_tables),
    around("update one of {} rows", 20_000, "sql", UPDATE_ONE, set_up=fill_table),
    around("update a row among {} tables", 30, "sql", UPDATE_ONE, set_up=make_tables),
    around("undo one of {} rows", 20_000, "sql_undo", after=update_one, set_up=fill_table),
    around("undo after {} writes", 50, "sql_undo", after=update_one, set_up=write_often),
]


def seconds(perform):
    started = time.perf_counter()
    perform()
    return time.perf_counter() - started


def threads_below():
    """The seconds that each thread of each descendant has run."""
    spent = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
                spent[path] = int(path.read_text().split()[0]) / 1e9
    return spent


def cpu_seconds(perform):
    def own():
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + ended.ru_utime + ended.ru_stime

    before, started = threads_below(), own()
    perform()
    spent = own() - started
    return spent + sum(now - before[path] for path, now in threads_below().items() if path in before)


def measure(feature, interface, options, postgres):
    """Median milliseconds at each size."""
    usual = feature.usual * options.scale
    times = {usual: [], usual * FACTOR: []}
    with ExitStack() as outer:
        ways = {}
        for size in times:
            stack = outer.enter_context(ExitStack())
            site = Site(stack, options.runtime, postgres)
            site.enter()
            ways[size] = interface(site, stack)
            outer.callback(site.enter)
            feature.set_up(ways[size], size)
        for _ in range(options.rounds + 1):
            for size, way in ways.items():
                way.site.enter()
                perform = feature.prepare(way, size)
                # An agent thinks between commands, and the next shell starts meanwhile.
                time.sleep(0.02)
                times[size].append((cpu_seconds if options.cpu else seconds)(perform) * 1000)
    return [median(each[1:]) for each in times.values()]


def sweep(options, postgres):
    for feature in FEATURES:
        name = feature.name.format(f"{feature.usual * options.scale:,}")
        if options.only and not any(word in name for word in options.only):
            continue
        for through in options.through:
            interface = INTERFACES[through]
            if hasattr(interface, feature.method) and through in feature.through:
                usual, tenfold = measure(feature, interface, options, postgres)
                flagged = tenfold / usual > MOST_GROWTH[feature.job_grows]
                yield {"feature": name, "through": through, "ms": [usual, tenfold], "flagged": flagged}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runtime", default="bubblewrap", choices=["bubblewrap", "docker"])
    parser.add_argument("--engine", default="sqlite", choices=["sqlite", "postgres"])
    parser.add_argument("--scale", type=int, default=1, metavar="K")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", metavar="WORD", help="features whose name has one of these")
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--cpu", action="store_true", help="for a busy machine: CPU time, not the clock's")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    for name in ("PYTHONDONTWRITEBYTECODE", "EXECUTOR_SOCKET"):
        os.environ.pop(name, None)
    # Or a large input would pay for collecting the libraries of this script's own clients.
    gc.freeze()
    rows = []
    with ExitStack() as stack:
        postgres = None
        if options.engine == "postgres":
            postgres = stack.enter_context(postgres_server(durable=True))
            with postgres.connect() as admin:
                admin.execute("CREATE ROLE owner LOGIN")
        print(f"{'ms':47} {'1x':>8} {'10x':>8}  growth")
        for row in sweep(options, postgres):
            rows.append(row)
            usual, tenfold = row["ms"]
            figures = f"{usual:8.1f} {tenfold:8.1f}  {tenfold / usual:6.1f}"
            flag = "  faster than the job" * row["flagged"]
            print(f"{row['feature']:40} {row['through']:6} {figures}{flag}", flush=True)
    flagged = sum(row["flagged"] for row in rows)
    print(f"{flagged} of {len(rows)} grow faster than the job")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return bool(flagged)


if __name__ == "__main__":
    sys.exit(main())
