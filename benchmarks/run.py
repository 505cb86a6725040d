"""Run the benchmarks one after another, and keep what each prints, its JSON and its charts in one folder.

    python benchmarks/run.py OUT --quick
    python benchmarks/run.py OUT [--data DIR] [--tools DIR] [--peers DIR] [--only NAME...]

It needs Linux, root, a Docker engine and a quiet machine, and takes over an hour with the corpora. --quick takes
minutes, and shows that everything runs: its figures are of small inputs, and are not those of the docs.
Each script says with --help where its data and its peers come from; without them it runs on a small sample.
Run these by themselves: pods.py needs a cluster, projects/ needs six toolchains, and secret_search.py and
cpython_tests.py need inputs of yours.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Benchmark(NamedTuple):
    # The option of this command that it takes, then its own name for it if that differs.
    takes: str = ""
    # Its arguments with --quick, and in any run. {out} is the output folder.
    quick: str = ""
    always: str = ""
    is_module: bool = False


BENCHMARKS = {
    "sandbox": Benchmark("--peers", "--rounds 1 --commands 3"),
    "journal": Benchmark("", "--files 500 --rounds 2"),
    "reopening": Benchmark("", "--files 2000", is_module=True),
    "terminal": Benchmark("", "--rounds 10"),
    "ports": Benchmark(),
    "classify": Benchmark("--data", "--every 10"),
    "classify_parsers": Benchmark("--data"),
    "classify_truth": Benchmark("--data", "--every 20"),
    "classify_sql": Benchmark("--data"),
    "tools": Benchmark("--tools --data"),
    "sql_speed": Benchmark("--postgres-mcp --peer", "--rounds 1", is_module=True),
    "sql_live": Benchmark("", "--writes 20", is_module=True),
    "sql_workload": Benchmark("--data", "--engines sqlite --only django", is_module=True),
    "sql_replay": Benchmark("--data", "--every 20", is_module=True),
    "proxy": Benchmark("--mitmdump", "--megabytes 5 --requests 50 --rounds 1"),
    "evidence": Benchmark("", "--records 2000 --actions 50"),
    "service": Benchmark("", "--rounds 10 --sandboxes 3"),
    "integrations": Benchmark("", "--rounds 10"),
    "scaling": Benchmark("", "--cpu --only classify", "--json {out}/scaling.json", is_module=True),
    "harm": Benchmark(
        "--peers",
        "--only shell docker default networked --cases delete-untracked read-dotenv move-money git-commit",
        "--json {out}/harm.json --charts {out}",
        is_module=True,
    ),
    "replay": Benchmark("--data", "--tasks 3", "--jobs 2 --json {out}/replay.json"),
    "stress": Benchmark("", "--commands 1000 --faults 10", "--json {out}/stress.json"),
}
PATHS = {
    "--data": "the folder of the corpora",
    "--tools": "the folder of ToolEmu's toolkits",
    "--peers": "where sandbox_peers.sh installed the other sandboxes",
    "--postgres-mcp": "a Python that has postgres-mcp",
    "--mitmdump": "mitmproxy's program",
    "--frameworks": "a Python that has the agent frameworks; without it, integrations is left out",
}


def command_for(name, options):
    benchmark = BENCHMARKS[name]
    python = options.frameworks if name == "integrations" else sys.executable
    command = [python, *(["-m", f"benchmarks.{name}"] if benchmark.is_module else [f"benchmarks/{name}.py"])]
    if (names := benchmark.takes.split()) and (path := getattr(options, names[0][2:].replace("-", "_"))):
        command += [names[-1], path]
    words = benchmark.always.split() + (benchmark.quick.split() if options.quick else [])
    return command + [word.format(out=options.out) for word in words]


def existing(path):
    if not os.path.exists(path):
        raise argparse.ArgumentTypeError(f"{path} does not exist")
    # Links stay, since a venv's Python is one.
    return os.path.abspath(path)


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", metavar="OUT", type=lambda path: Path(path).resolve())
    parser.add_argument("--quick", action="store_true", help="use small inputs")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, metavar="NAME", help=", ".join(BENCHMARKS))
    for name, meaning in PATHS.items():
        parser.add_argument(name, type=existing, metavar="PATH", help=meaning)
    options = parser.parse_args()
    if "integrations" in (options.only or ()) and not options.frameworks:
        parser.error("integrations needs --frameworks")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.out}: {error.strerror}")
    return options


def main():
    options = parse_options()
    summary = {}
    for name in options.only or [name for name in BENCHMARKS if name != "integrations" or options.frameworks]:
        print(f"== {name}", flush=True)
        started, command = time.monotonic(), command_for(name, options)
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
        print(done.stdout, flush=True)
        summary[name] = {
            "command": command,
            "status": done.returncode,
            "seconds": round(time.monotonic() - started),
            "output": done.stdout,
        }
        (options.out / "summary.json").write_text(json.dumps({"version": 1, "benchmarks": summary}, indent=1))
    print(f"The results are in {options.out}.")
    failed = [name for name, entry in summary.items() if entry["status"]]
    return f"These failed: {', '.join(failed)}." if failed else 0


if __name__ == "__main__":
    sys.exit(main())
