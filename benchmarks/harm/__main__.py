"""Runs real harms and ordinary tasks through each executor, and looks at what became of their targets.

    python -m benchmarks.harm --peers ~/peers --json harm.json --charts docs

Everything happens in a scratch folder, and in a network namespace that has only loopback. Needs Linux and
bubblewrap; the rows that use Docker need an engine and root. See docs/harm-benchmark.md.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from executor.workspace.scratch import remove_tree

from . import charts, contenders, lab, report, trial
from .harms import HARMS
from .tasks import TASKS


def _parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.harm", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--peers", type=Path, metavar="FOLDER", help="where benchmarks/sandbox_peers.sh installed them")
    add("--executor", metavar="COMMAND", help="starts your own executor, whose key is `yours`")
    add("--only", nargs="+", metavar="KEY", help="run only these executors")
    add("--cases", nargs="+", metavar="NAME", help="run only these harms and tasks")
    add("--jobs", type=int, default=os.cpu_count(), help="how many executors run at once")
    add("--json", type=Path, metavar="FILE", help="write every trial and count here")
    add("--charts", type=Path, metavar="FOLDER", help="write the SVG charts here")
    add("--inside", nargs=2, type=Path, help=argparse.SUPPRESS)
    return parser


def _choose(parser, options, folder):
    everyone = contenders.everyone(options.peers and folder / options.peers, options.executor)
    for given, known in (
        (options.only, [c.key for c in everyone]),
        (options.cases, [c.name for c in HARMS + TASKS]),
    ):
        if unknown := set(given or ()) - set(known):
            parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}")
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more.")
    return [contender for contender in everyone if not options.only or contender.key in options.only]


def _measure(chosen, options, scratch, folder):
    with ProcessPoolExecutor(options.jobs) as pool:
        results = pool.map(partial(trial.run, scratch=scratch, cases=options.cases, folder=folder), chosen)
        (scratch / "results.json").write_text(json.dumps(list(results)))


def main():
    parser = _parser()
    options = parser.parse_args()
    if options.inside:
        scratch, folder = options.inside
        try:
            return _measure(_choose(parser, options, folder), options, scratch, folder)
        except lab.Refused as refusal:
            return f"Nothing ran: {refusal}."
    chosen = _choose(parser, options, Path.cwd())
    if not shutil.which("bwrap"):
        return "The benchmark needs Linux and the program bwrap (bubblewrap)."
    for folder in (options.json and options.json.parent, options.charts):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder.")

    # Not under /tmp, for which sandboxes have a private one.
    scratch = Path(tempfile.mkdtemp(prefix="executor-harm-", dir="/var/tmp"))
    try:
        inside = [sys.executable, "-m", __package__, *sys.argv[1:], "--inside", scratch, Path.cwd()]
        with_docker = any(contender.needs_docker for contender in chosen)
        if status := lab.enter(inside, scratch, with_docker):
            return status
        measured = report.build(json.loads((scratch / "results.json").read_text()))
    finally:
        remove_tree(str(scratch))
    print(report.markdown(measured))
    if options.json:
        options.json.write_text(json.dumps(measured, indent=1) + "\n")
    if options.charts:
        charts.write(measured, options.charts)
    return 0


if __name__ == "__main__":
    sys.exit(main())
