"""The shell classifier's verdicts and speed, beside those of its peers.

    python benchmarks/classify.py [--data DIR] [--every N]

A peer is measured if this Python can import it: pip install nah==0.11.0 bash-classify sh-guard (Python 3.12+).
All get a scratch home. A peer's "read-only" is its own label, which nothing here checks.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from classify_corpus import corpora, options

from executor import classify_shell

READS_IN_NAH = {"filesystem_read", "git_safe"}


def contestants() -> dict[str, Callable[[str], bool]]:
    """Each says whether a command only reads."""
    found: dict[str, Callable[[str], bool]] = {
        "executor": lambda c: classify_shell(c).reversibility == "read_only"
    }
    with suppress(ImportError):
        from nah.bash import classify_command

        def nah(command: str) -> bool:
            result = classify_command(command)
            return result.final_decision == "allow" and all(
                s.action_type in READS_IN_NAH for s in result.stages
            )

        found["nah"] = nah
    with suppress(ImportError):
        import bash_classify

        database = bash_classify.load_database()
        found["bash-classify"] = lambda c: (
            bash_classify.classify_expression(c, database).classification.name == "READONLY"
        )
    with suppress(ImportError):
        import sh_guard

        found["sh-guard (native)"] = lambda c: sh_guard.classify(c)["level"] == "safe"
    return found


def compare(commands: list[str]) -> None:
    entries = contestants()
    times: dict[str, list[float]] = {name: [] for name in entries}
    reads: Counter[str] = Counter()
    errors: Counter[str] = Counter()
    # Turns of 100 commands, so that a busy moment hits all alike.
    for start in range(0, len(commands), 100):
        for name, only_reads in entries.items():
            for command in commands[start : start + 100]:
                before = time.perf_counter()
                try:
                    reads[name] += only_reads(command)
                except Exception:
                    errors[name] += 1
                times[name].append(time.perf_counter() - before)
    ours = statistics.median(times["executor"])
    print(f"  {len(commands):<6} commands     read-only   median µs   times ours   raised")
    for name, taken in times.items():
        median = statistics.median(taken)
        share = reads[name] / len(commands)
        print(f"  {name:18}{share:11.1%}{median * 1e6:12.0f}{median / ours:13.1f}{errors[name]:9}")


def process_times() -> None:
    run = [sys.executable, "-c", "from executor.cli import main; main()", "classify"]
    commands = {
        "bare Python": [sys.executable, "-c", "pass"],
        "classify 'ls -la'": [*run, "ls -la"],
        "classify 'git push --force'": [*run, "git push --force"],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    # Bytecode is cached, as it is in an installed package.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": os.environ["HOME"]}
    for _ in range(30):
        for name, command in commands.items():
            before = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
            times[name].append(time.perf_counter() - before)
    bare = statistics.median(times["bare Python"])
    print("\nas a process                    median ms   times bare")
    for name, taken in times.items():
        print(f"  {name:30}{statistics.median(taken) * 1e3:9.1f}{statistics.median(taken) / bare:13.1f}")


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="compare on every Nth command only")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HOME=home, EXECUTOR_HOME=home)
        for name, commands in corpora(arguments.data).items():
            labels = Counter(classify_shell(command).reversibility for command in commands)
            print(
                f"\n{name}: "
                + ", ".join(f"{label} {n / len(commands):.1%}" for label, n in labels.most_common())
            )
            compare(commands[:: arguments.every])
        process_times()


if __name__ == "__main__":
    main()
