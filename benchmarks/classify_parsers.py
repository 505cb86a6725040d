"""Why the classifier has a parser of its own: the share of valid commands that each parser reads, its speed,
and what it makes of the hard cases, whose answers come from running them in bash.

    python benchmarks/classify_parsers.py [--data DIR]

Others are measured if they are there: pip install tree-sitter tree-sitter-bash bashlex, and the shfmt program.
Each builds its tree, which is then searched for calls to MARK. Only building the tree is timed. For the hard
cases "executor" is the whole classifier, since it parses backticks and here-documents when it comes to them.
"""

import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from classify_corpus import CASES, corpora, options, read_rows

from executor.classify.shell import classify_with
from executor.classify.shell.parser import Parser
from executor.classify.shell.rulebook import Rulebook

# One function that parses, and raises on an error; and one that gives the argument count of each call to MARK.
Contestant = tuple[Callable[[str], Any], Callable[[str], list[int]]]


def below(node: Any, children: Callable[[Any], Any]) -> Iterator[Any]:
    yield node
    for child in children(node):
        yield from below(child, children)


def argument_counts(calls: Iterator[list[str]]) -> list[int]:
    return [len(words) - 1 for words in calls if words and words[0].replace("\\", "") == "MARK"]


def ours(folder: Path) -> Contestant:
    (folder / "MARK.toml").write_text('flag_style = "none"\neffects = "control"\noperands = ["create*"]')
    book = Rulebook({"MARK": str(folder / "MARK.toml")})

    def parse(text: str) -> None:
        if fault := Parser(text).program()[1]:
            raise fault

    def marks(text: str) -> list[int]:
        parse(text)
        kinds = " ".join(effect.kind for effect in classify_with(book, text).effects)
        return [call.count("create") for call in kinds.split("control")[1:]]

    return parse, marks


def with_tree_sitter() -> Contestant:
    import tree_sitter
    import tree_sitter_bash

    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))

    def parse(text: str) -> Any:
        root = parser.parse(text.encode()).root_node
        if root.has_error:
            raise SyntaxError
        return root

    def words(node: Any) -> list[str]:
        return [w.text.decode() for field in ("name", "argument") for w in node.children_by_field_name(field)]

    return parse, lambda text: argument_counts(
        words(node) for node in below(parse(text), lambda node: node.children) if node.type == "command"
    )


def with_bashlex() -> Contestant:
    import bashlex

    def children(node: Any) -> list[Any]:
        values = node if isinstance(node, list) else vars(node).values()
        return [value for value in values if isinstance(value, list | bashlex.ast.node)]

    def marks(text: str) -> list[int]:
        nodes = {id(node): node for node in below(bashlex.parse(text), children)}.values()
        commands = (node for node in nodes if getattr(node, "kind", "") == "command")
        return argument_counts([part.word for part in node.parts if part.kind == "word"] for node in commands)

    return bashlex.parse, marks


def with_shfmt() -> Contestant:
    def parse(text: str) -> Any:
        command = ["shfmt", "-ln=bash", "--to-json"]
        return json.loads(
            subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
        )

    def children(node: Any) -> Any:
        return node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()

    return parse, lambda text: argument_counts(
        ["".join(part.get("Value", "?") for part in word["Parts"]) for word in node.get("Args") or ()]
        for node in below(parse(text), children)
        if isinstance(node, dict) and node.get("Type") == "CallExpr"
    )


def measure(name: str, contestant: Contestant, commands: list[str]) -> None:
    parse, marks = contestant
    times, parsed = [], 0
    for command in commands:
        before = time.perf_counter()
        with suppress(Exception):
            parse(command)
            parsed += 1
        times.append(time.perf_counter() - before)
    outcomes: Counter[str] = Counter()
    for case in read_rows(CASES / "shell_parsing.jsonl"):
        try:
            outcomes["right" if marks(case["command"]) == case["mark_argc"] else "wrong"] += 1
        except Exception:
            outcomes["error"] += 1
    speed = f"{len(commands):9}{parsed / len(commands):9.2%}{statistics.median(times) * 1e6:12.0f}"
    print(f"{name:18}{speed}{outcomes['right']:8}{outcomes['error']:8}{outcomes['wrong']:17}")


def main() -> None:
    commands = next(iter(corpora(options(__doc__).parse_args().data, valid_only=True).values()))
    print(f"{'':18} commands   parsed   median µs   right   error   silently wrong")
    with tempfile.TemporaryDirectory() as folder:
        measure("executor", ours(Path(folder)), commands)
    for name, build in (("tree-sitter-bash", with_tree_sitter), ("bashlex", with_bashlex)):
        with suppress(ImportError):
            measure(name, build(), commands)
    if shutil.which("shfmt"):
        measure("shfmt (a process)", with_shfmt(), commands[:: max(1, len(commands) // 300)])


if __name__ == "__main__":
    main()
