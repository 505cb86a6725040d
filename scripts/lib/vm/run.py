"""Runs the contract suite in a virtual machine with Debian 13, as an ordinary user in a login session."""

import argparse
import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from machine import CACHE, ROOT, Machine, built, has_kvm
from platforms import LOAD_IMAGE, PLATFORMS

sys.path.insert(0, str(ROOT))
from tests.results import MARK

# How much longer the tests may take than on the machine outside.
SLOWNESS = 2 if has_kvm() else 20


def read_results(path: Path) -> dict[str, dict[str, bool]]:
    """By platform and test: whether it passed the last time that it ran."""
    results: dict[str, dict[str, bool]] = {}
    for row in map(json.loads, path.read_text().splitlines()):
        results.setdefault(row["platform"], {})[row["test"]] = row["failure"] is None
    return results


def run_tests(machine: Machine, name: str, size: str, selection: list[str], results: Path) -> bool:
    platform = PLATFORMS[name]
    passed = [test for test, has_passed in read_results(results).get(name, {}).items() if has_passed]
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    pytest = [
        "pytest",
        "-p",
        "tests.results",
        "-p",
        "no:cacheprovider",
        "-qq",
        "--tb=short",
        "--show-capture=no",
    ]
    pytest += ["--runtimes", platform.runtime, "--slow", str(SLOWNESS), *selection]
    script = "export EXECUTOR_TEST_SUDO=1 EXECUTOR_TEST_PASSED=$(mktemp); cat >$EXECUTOR_TEST_PASSED\n"
    script += platform.setup + (LOAD_IMAGE if size == "full" and platform.runtime != "bubblewrap" else "")
    script += f"exec python -m {shlex.join(pytest)}"
    with subprocess.Popen(
        machine.command(script), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as ssh:
        with ssh.stdin:
            json.dump(passed, ssh.stdin)
        for line in ssh.stdout:
            if line.startswith(MARK):
                row = {
                    "platform": name,
                    "commit": commit.stdout.strip(),
                    **json.loads(line.removeprefix(MARK)),
                }
                with results.open("a") as file:
                    print(json.dumps(row), file=file)
                print("passed" if row["failure"] is None else "FAILED", row["test"], flush=True)
            elif line.strip(".FEs\n"):
                print(line, end="", flush=True)
    # 5: no test was left to run.
    return ssh.returncode == 0 or (ssh.returncode == 5 and bool(passed))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/test --vm", description=__doc__, allow_abbrev=False)
    parser.add_argument("--short", action="store_true", help="A few minutes' worth, on a smaller machine.")
    parser.add_argument(
        "--platform", action="append", choices=PLATFORMS, help="Only this one. May be repeated."
    )
    parser.add_argument("--resume", action="store_true", help="Leave out the tests that have passed.")
    parser.add_argument("--keep", action="store_true", help="Leave the machine running, for the next run.")
    parser.add_argument("--results", type=Path, default=ROOT / "build/vm-results.jsonl", metavar="FILE")
    parser.epilog = "Other arguments go to pytest, in place of the platform's tests."
    options, options.for_pytest = parser.parse_known_args()
    return options


def main() -> int:
    options = parse_arguments()
    size = "short" if options.short else "full"
    names = options.platform or [name for name, each in PLATFORMS.items() if each.short or not options.short]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.open("a" if options.resume else "w").close()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    machine, is_sent, failed = Machine(built(size), CACHE / f"running-{size}"), False, []
    try:
        for name in names:
            platform, started = PLATFORMS[name], time.monotonic()
            print(f"== {name}", flush=True)
            if machine.ensure_running(platform.kernel_options) or not is_sent:
                machine.send_checkout()
                is_sent = True
            selection = options.for_pytest or (options.short and platform.short) or platform.full
            if not run_tests(machine, name, size, list(selection), options.results):
                failed.append(name)
            print(f"   {time.monotonic() - started:.0f} s", flush=True)
    finally:
        if not options.keep:
            machine.stop()
    for name, tests in read_results(options.results).items():
        print(f"{name}: {sum(tests.values())} of {len(tests)} passed")
    print(
        f"Failed: {', '.join(failed)}. See {options.results}."
        if failed
        else "All passed in the virtual machine."
    )
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
