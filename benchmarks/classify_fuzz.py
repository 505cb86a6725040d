"""Coverage-guided fuzzing: any text must give a well-formed classification, and quickly.

    pip install atheris
    python benchmarks/classify_fuzz.py -max_total_time=300 -timeout=10

Arguments go to libFuzzer. The seeds are the hard cases and every rule's examples. Nothing is ever run.
"""

import sys
import tempfile
from pathlib import Path

import atheris
from classify_corpus import CASES, read_rows

with atheris.instrument_imports(include=["executor.classify.shell"]):
    from executor.classify.shell import braces, classify_shell, outputs  # noqa: F401
    from executor.classify.shell.handlers import handler_named
    from executor.classify.shell.rulebook import read_table, shipped_files
    from executor.classify.shell.rules import HANDLERS

    for name in HANDLERS:
        handler_named(name)


def check(data: bytes) -> None:
    text = data.decode(errors="surrogateescape")
    for effect in classify_shell(text).effects:
        assert 0 <= effect.span[0] <= effect.span[1] <= len(text), effect
        assert effect.reason and effect.target != "", effect


def main() -> None:
    seeds = [row["command"] for path in CASES.iterdir() for row in read_rows(path)]
    seeds += [
        example["run"]
        for path in shipped_files().values()
        for example in read_table(path).get("examples", [])
    ]
    with tempfile.TemporaryDirectory() as folder:
        for number, seed in enumerate(seeds):
            Path(folder, str(number)).write_text(seed)
        atheris.Setup([*sys.argv, folder], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
