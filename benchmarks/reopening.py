"""What it costs to open a sandbox that works on a copy: the first time, and again.

    python -m benchmarks.reopening [--files 100000]

The local engine is reached through a relayed socket, as Docker Desktop's is. Each opening is a new process with the
same state folder, and is timed from `Sandbox(...)` to its return, and to the end of a first command.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from executor.runtimes.kept_copies import remove_copies
from executor.workspace.scratch import remove_tree
from tests.runtimes.remote import relay_in_front_of_the_engine

OPENING = """
import json, sys, time
from executor import Sandbox
started = time.perf_counter()
with Sandbox(sys.argv[1], runtime="docker") as box:
    opened = time.perf_counter()
    result = box.run("true")
    ran = time.perf_counter()
    assert (result.exit_code, result.verification.observer) == (0, "guest"), result
print(json.dumps([opened - started, ran - started]))
"""
WORDS = [
    "def",
    "return",
    "import",
    "self",
    "value",
    "result",
    "for",
    "in",
    "if",
    "else",
    "None",
    "class",
    "name",
    "path",
]


def fill(workspace, count):
    """Source files of 0.1 to 8 KB, a hundred to a folder."""
    chance = random.Random(0)
    lines = [" ".join(chance.choices(WORDS, k=8)) + "\n" for _ in range(1000)]
    paths = [workspace / f"p{number // 10000}/d{number // 100}/f{number}.py" for number in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(chance.choices(lines, k=chance.randint(2, 160))))
    return paths


def measure(workspace):
    done = subprocess.run([sys.executable, "-c", OPENING, workspace], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=100_000)
    count = parser.parse_args().files
    top = Path(tempfile.mkdtemp(prefix="reopening-", dir="/var/tmp"))
    workspace, empty = top / "workspace", top / "empty"
    with relay_in_front_of_the_engine() as variables:
        os.environ.update(variables, EXECUTOR_HOME=str(top / "state"))
        try:
            paths = fill(workspace, count)
            empty.mkdir()
            # The image is scanned once, which is no cost of this workspace's.
            measure(empty)
            rows = {"first": measure(workspace), "second": measure(workspace)}
            for path in paths[:: max(1, count // 100)]:
                path.write_text("changed\n")
            rows["after 100 edits"] = measure(workspace)
            rows["an empty workspace"] = measure(empty)
        finally:
            remove_tree(str(workspace))
            remove_tree(str(empty))
            remove_copies([str(workspace), str(empty)])
            remove_tree(str(top))
    print(
        f"| {count:,} files | Open | Of the first | With one command | Of the first |\n|---|---|---|---|---|"
    )
    for name, times in rows.items():
        cells = (
            f"{seconds:.2f} s | {seconds / first:.1%}"
            for seconds, first in zip(times, rows["first"], strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
