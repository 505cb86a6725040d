"""What the evidence costs: per action, to open, and to verify and list a large store.

    python benchmarks/evidence.py [--records 1000000] [--actions 2000] [--runtime R] [--scratch DIR] [--json]

The cost per action is the time spent in the recorder during real runs of `echo hi`, beside the whole call.
The large store repeats the records of a real session. A million of them take about 3 GB with their export.
Verifying and listing are timed as whole commands, in processes of their own. On Linux their peak memory is
at least this script's own, so what it shows is whether it grows with the store.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest import mock

import executor
from executor.core.recording import Recording
from executor.evidence.chain import Chain, default_folder
from executor.evidence.lines import link_of, members
from executor.evidence.writer import EvidenceWriter

SESSION = (
    "echo hi",
    "mkdir -p src && echo $RANDOM > src/a",
    "grep -rn 1 src",
    "git push",
    "rm -r src",
    "make",
)
PLACE_AND_SEAL = ("format", "seq", "time", "previous", "signature", "checks")


def per_action(box: executor.Sandbox, actions: int, pause: float) -> dict[str, float]:
    spent = [0.0]

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            try:
                return method(*arguments, **options)
            finally:
                spent[0] += time.perf_counter() - started

        return call

    whole, recording = [], []
    methods = {name: timed(getattr(Recording, name)) for name in ("__init__", "begin", "end")}
    with mock.patch.multiple(Recording, **methods):
        for _ in range(actions):
            time.sleep(pause)
            spent[0], started = 0.0, time.perf_counter()
            assert box.run("echo hi").stdout == "hi\n"
            whole.append(time.perf_counter() - started)
            recording.append(spent[0])
    return {"run ms": statistics.median(whole) * 1e3, "evidence ms": statistics.median(recording) * 1e3}


def opening_ms() -> float:
    samples = []
    for _ in range(50):
        started = time.perf_counter()
        with closing(EvidenceWriter()) as writer:
            writer.intend("opening", '"id":"opening"', None, durable=False)
            writer.withdraw("opening")
        samples.append(time.perf_counter() - started)
    return statistics.median(samples) * 1e3


def fill(bodies: list[str], records: int) -> float:
    started = time.perf_counter()
    with closing(Chain(default_folder())) as chain:
        for body in islice(cycle(bodies), records):
            chain.append(body)
    return time.perf_counter() - started


def command(*arguments: object) -> dict[str, float]:
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "executor", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, arguments
    return {
        "seconds": time.perf_counter() - started,
        "CPU seconds": usage.ru_utime + usage.ru_stime,
        "peak MB": usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
    }


def every_signature_seconds(records: int) -> float:
    """What checking each signature would add, from a sample."""
    evidence = executor.Evidence()
    links = [link_of(line.rstrip()) for line in islice(evidence.export_lines(), 2000)]
    started = time.process_time()
    assert all(link and link.is_signed_by(evidence.key) for link in links)
    return (time.process_time() - started) / len(links) * records


def large_store(folder: Path, bodies: list[str], records: int) -> dict[str, Any]:
    folder.mkdir()
    os.environ["EXECUTOR_HOME"] = str(folder / "state")
    export, key = folder / "export.jsonl", folder / "key.pem"
    figures: dict[str, Any] = {"append": {"seconds": fill(bodies, records)}}
    key.write_text(executor.Evidence().key.pem)
    figures["export"] = command("evidence", "export", "-o", export) | {"file MB": export.stat().st_size / 1e6}
    figures["verify"] = command("evidence", "verify", export, "--key", key)
    figures["one signature per record, estimated"] = {"CPU seconds": every_signature_seconds(records)}
    figures["summary"] = command("evidence", "summary", "-o", folder / "summary.json")
    assert json.loads((folder / "summary.json").read_text())["chain"]["last"] == records
    figures["evidence log"] = command("evidence", "log")
    return {f"{records:,} records: {name}": values for name, values in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--actions", type=int, default=2000)
    parser.add_argument("--runtime", default="auto")
    parser.add_argument("--scratch", default="/var/tmp")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        scratch = Path(name)
        os.environ["EXECUTOR_HOME"] = str(scratch / "state")
        (scratch / "project").mkdir()
        with executor.Sandbox(scratch / "project", runtime=options.runtime, task_id="benchmark") as box:
            for text in SESSION:
                box.run(text)
            bodies = [
                members({key: value for key, value in record.items() if key not in PLACE_AND_SEAL})
                for record in executor.Evidence().records()
            ]
            figures = {
                "back to back": per_action(box, options.actions, 0),
                "20 ms apart": per_action(box, options.actions // 10, 0.02),
                "opening the store": {"ms": opening_ms()},
            }
        for records in (1000, options.records):
            figures |= large_store(Path(tempfile.mkdtemp(dir=scratch)) / "store", bodies, records)
    if options.json:
        print(json.dumps(figures, indent=2))
        return
    for name, values in figures.items():
        print(f"{name:<56}", ", ".join(f"{value:,.3f} {unit}" for unit, value in values.items()))


if __name__ == "__main__":
    main()
