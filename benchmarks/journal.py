"""The journal beside a shadow git repository and `cp -a`, on a generated workspace.

    python benchmarks/journal.py [--files 10000 100000 1000000] [--rounds N] [--scratch DIR] [--json]

A shadow repository keeps its git folder elsewhere, and runs `git add -A` and `git commit` after each command.
Only the bookkeeping is timed, never the command. The journal's time includes its look for a person's edits
before the command, which the shadow repository is spared. Every first snapshot starts with the workspace in
the page cache and nothing left to write back, and none of the three waits for the disk. Those of the journal
and `cp -a` take turns, and the median of three counts (one run past 200,000 files); git's runs once.

A million files need about 40 GB of scratch space.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from executor.workspace.journal import Journal
from executor.workspace.tree import Tree

FILES_PER_FOLDER = 25
MEAN_FILE_BYTES = 10_000
SNAPSHOT_RUNS = 3
# The repository that `git commit` runs in. It is small: its size would change only the command's own time.
REPOSITORY = "module-0/package-0"
COMMANDS = {
    "read": "cat module-0/package-1/file-25.py",
    "in-place edit": "echo $RANDOM >> module-0/package-1/file-25.py",
    "sed -i": "sed -i 1s/^/x/ module-0/package-1/file-26.py",
    "new file": "echo $RANDOM > new-$$",
    "new folder": "mkdir -p made-$$/deep && echo $RANDOM > made-$$/deep/file",
    "git commit": f"cd {REPOSITORY} && echo $RANDOM >> file-0.py && git commit -qam change",
}
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "Benchmark" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "benchmark@example.com" for role in ("AUTHOR", "COMMITTER")},
}
Figures = dict[str, float]


def shell(folder: Path, command: str) -> None:
    subprocess.run(
        ["bash", "-c", command], cwd=folder, env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL
    )


def generate(root: Path, files: int) -> None:
    """Text files of varied size, no two alike."""
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnop_", k=generator.randint(2, 9))) for _ in range(3000)]
    text = "\n".join(" ".join(generator.choices(words, k=8)) for _ in range(40_000)).encode()
    for number in range(files):
        package = number // FILES_PER_FOLDER
        folder = root / f"module-{package // 50}" / f"package-{package % 50}"
        if not number % FILES_PER_FOLDER:
            folder.mkdir(parents=True)
        size = min(int(generator.expovariate(1 / MEAN_FILE_BYTES)), len(text) // 2)
        start = generator.randrange(len(text) // 2)
        (folder / f"file-{number}.py").write_bytes(b"# %d\n%b" % (number, text[start : start + size]))
    shell(root / REPOSITORY, "git init -q && git add -A && git commit -qm first")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextmanager
def opened(root: Path, state: str, *, watch: bool = True) -> Iterator[tuple[Journal, float]]:
    """A journal that is ready for a command, and the time that took."""
    os.environ["EXECUTOR_HOME"] = state
    os.sync()
    start = time.perf_counter()
    with Tree(str(root), watch=watch) as tree, Journal(tree) as journal:
        with journal.lock():
            assert not journal.sync().uncovered
        took = time.perf_counter() - start
        os.sync()
        yield journal, took


def journal_overhead(journal: Journal, root: Path, name: str) -> float:
    action_id = os.urandom(4).hex()
    start = time.perf_counter()
    with journal.lock():
        journal.sync()
        journal.begin(action_id, COMMANDS[name])
        running = seconds(lambda: shell(root, COMMANDS[name]))
        changes = journal.finish(action_id)
    overhead = time.perf_counter() - start - running
    assert bool(changes) == (name != "read")
    return overhead


def measure_journal(root: Path, state: str, rounds: int) -> Figures:
    """Runs in a process of its own, so that the peak memory is the journal's and Python's alone."""
    figures = {}
    with opened(root, state) as (journal, figures["first snapshot"]):
        for name in COMMANDS:
            figures[name] = statistics.median(journal_overhead(journal, root, name) for _ in range(rounds))
    figures["peak memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return figures


def measure_later_sessions(root: Path, state: str) -> Figures:
    figures = {}
    with opened(root, state) as (_, figures["open again"]):
        pass
    with opened(root, state, watch=False) as (journal, _):
        figures["read, no inotify"] = statistics.median(
            journal_overhead(journal, root, "read") for _ in range(3)
        )
    return figures


def measure_shadow_git(root: Path, git_folder: Path, rounds: int) -> Figures:
    git = ["git", f"--git-dir={git_folder}", f"--work-tree={root}", "-c", "gc.auto=0"]

    def run(*arguments: str) -> None:
        subprocess.run([*git, *arguments], cwd=root, env=ENVIRONMENT, check=True, capture_output=True)

    def checkpoint() -> None:
        run("add", "-A")
        run("commit", "-q", "--allow-empty", "-m", "checkpoint")

    def after(command: str) -> float:
        shell(root, command)
        return seconds(checkpoint)

    run("init", "-q")
    os.sync()
    figures = {"first snapshot": seconds(checkpoint)}
    os.sync()
    for name, command in COMMANDS.items():
        figures[name] = statistics.median(after(command) for _ in range(rounds))
    figures["open again"] = figures["read, no inotify"] = figures["read"]
    return figures


def measure(scratch: Path, files: int, rounds: int) -> dict[str, Figures]:
    root = scratch / "workspace"
    generate(root, files)
    snapshots, copies = [], []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for attempt in range(1 if files > 200_000 else SNAPSHOT_RUNS):
            state = str(scratch / f"state-{attempt}")
            journal = pool.submit(measure_journal, root, state, rounds).result()
            snapshots.append(journal["first snapshot"])
            os.sync()
            copies.append(seconds(lambda: shell(scratch, "cp -a workspace copy-$$")))
        journal |= pool.submit(measure_later_sessions, root, state).result()
    journal["first snapshot"], copy = statistics.median(snapshots), statistics.median(copies)
    shadow = measure_shadow_git(root, scratch / "shadow.git", rounds)
    return {"journal": journal, "shadow git": shadow, "cp -a": {"first snapshot": copy}}


def show(files: int, results: dict[str, Figures]) -> None:
    journal = results["journal"]
    print(f"\n{files:,} files, {files * MEAN_FILE_BYTES / 1e6:,.0f} MB")
    print(f"{'':<18}{'journal ms':>12}  {'peer':<11}{'peer ms':>10}{'peer / journal':>16}")
    for peer in ("cp -a", "shadow git"):
        for name, theirs in results[peer].items():
            ours = journal[name]
            print(f"{name:<18}{ours * 1e3:>12,.2f}  {peer:<11}{theirs * 1e3:>10,.1f}{theirs / ours:>16,.2f}")
    print(f"peak memory of the journal's process: {journal['peak memory'] / 1e6:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--rounds", type=int, default=7, help="runs of each command; the median counts")
    parser.add_argument("--scratch", help="where to build the workspace; default: the temporary folder")
    parser.add_argument("--json", action="store_true", help="print seconds and bytes as JSON")
    options = parser.parse_args()
    if min(options.files) < 100 or options.rounds < 1:
        parser.error("--files needs at least 100, and --rounds at least 1")
    results = {}
    for files in options.files:
        with tempfile.TemporaryDirectory(prefix="journal-benchmark-", dir=options.scratch) as scratch:
            results[files] = measure(Path(scratch).resolve(), files, options.rounds)
        if not options.json:
            show(files, results[files])
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
