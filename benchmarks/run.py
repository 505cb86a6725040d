"""Run the benchmarks one after another, and keep what each prints, its JSON and its charts in one folder.

    python benchmarks/run.py OUT [--data DIR] [--tools DIR] [--peers DIR] [--only NAME...]

It needs Linux, root, a Docker engine and a quiet machine, and takes about an hour with the corpora.
Each script says with --help where its data and its peers come from; without them it runs on a small sample.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Name -> the options that it takes from this command, and its own. {out} is the output folder.
BENCHMARKS = {
    "sandbox": ("--peers", ""),
    "journal": ("", ""),
    "classify": ("--data", ""),
    "classify_parsers": ("--data", ""),
    "classify_truth": ("--data", ""),
    "classify_sql": ("--data", ""),
    "tools": ("--tools", ""),
    "sql_speed": ("", ""),
    "sql_replay": ("--data", ""),
    "broker": ("", ""),
    "evidence": ("", ""),
    "service": ("", ""),
    "harm": ("--peers", "--json {out}/harm.json --charts {out}"),
    "replay": ("--data", "--jobs 2 --json {out}/replay.json"),
    "stress": ("", "--json {out}/stress.json"),
}
_RUN_AS_MODULES = ("harm", "sql_speed", "sql_replay")


def command_for(name, options):
    shared, own = BENCHMARKS[name]
    value = shared and getattr(options, shared[2:])
    script = ["-m", f"benchmarks.{name}"] if name in _RUN_AS_MODULES else [f"benchmarks/{name}.py"]
    given = [shared.replace("--tools", "--data"), str(value)] if value else []
    return [sys.executable, *script, *given, *(word.format(out=options.out) for word in own.split())]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("out", "--data", "--tools", "--peers"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, metavar="NAME", help=", ".join(BENCHMARKS))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    summary = {}
    for name in options.only or BENCHMARKS:
        started = time.monotonic()
        done = subprocess.run(
            command_for(name, options), cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False
        )
        print(f"== {name}\n{done.stdout}", flush=True)
        summary[name] = {
            "status": done.returncode,
            "seconds": round(time.monotonic() - started),
            "output": done.stdout,
        }
        (options.out / "summary.json").write_text(json.dumps(summary, indent=1))
    return any(entry["status"] for entry in summary.values())


if __name__ == "__main__":
    sys.exit(main())
