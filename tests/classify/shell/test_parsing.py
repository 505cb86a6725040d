"""The parser against its oracles: recorded and live runs of bash, shfmt and bashlex."""

import json
import os
import random
import subprocess
from pathlib import Path

import bashlex
import pytest

from executor.classify.shell import classify_with
from tests.classify.shell.programs import (
    BASH,
    MOST_PROCESSES,
    marked_by_bash,
    marking_rulebook,
    mutated,
    predicted,
    state_program,
    syntax_program,
)

CASES = [
    json.loads(line)
    for line in (Path(__file__).parent / "cases/shell_parsing.jsonl").read_text().splitlines()
]


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    return marking_rulebook(tmp_path_factory.mktemp("rules"))


@pytest.fixture
def folder(tmp_path):
    # Deep enough that no run of `cd ..` leaves the scratch folder.
    start = tmp_path.joinpath(*"123456789abcdefghijk")
    for name in ("a/a", "a/b", "b/a"):
        (start / name).mkdir(parents=True)
    return start


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["command"])
def test_hard_case_finds_exactly_the_calls_that_bash_makes(book, case):
    result = classify_with(book, case["command"])
    counts = []
    for effect in result.effects:
        if effect.kind == "control":
            counts.append(0)
        elif effect.kind == "create":
            counts[-1] += 1
    assert counts == case["mark_argc"]
    assert result.syntax_error is None


def test_a_generated_program_cannot_fill_the_process_table(folder):
    # Each child waits on a pipe for ever. The first complaint of bash, that it cannot fork, ends them all.
    program = (
        "exec 8<> <(:) 2> >(read; kill -9 0); for ((n = 0; n < 400; n++)); do read -u 8 9>&- & MARK $n; done"
    )
    assert 10 < len(marked_by_bash(program, folder)) < MOST_PROCESSES


def test_every_call_that_bash_makes_is_found_and_data_is_never_code(book, folder):
    generator, calls = random.Random(1), 0
    for _ in range(120):
        program = syntax_program(generator)
        real = marked_by_bash(program, folder)
        found, has_doubt = predicted(book, program)
        assert real <= found and "DATA" not in found and not has_doubt, program
        calls += len(real)
    assert calls > 200


def test_a_path_that_is_named_with_no_doubt_is_the_one_that_bash_uses(book, folder):
    generator, certain = random.Random(2), 0
    for _ in range(500):
        program = state_program(generator)
        found, has_doubt = predicted(book, program)
        if not has_doubt:
            real = marked_by_bash(program, folder)
            assert real <= {os.path.relpath(folder / path, folder) for path in found}, program
            certain += bool(real)
    assert certain > 50


def test_mistyped_programs_hide_no_call_and_get_no_false_syntax_error(book, folder):
    generator, errors = random.Random(3), 0
    programs = (syntax_program(generator) for _ in range(900))
    for program in [mutated(generator, program) for program in programs if len(program) < 100]:
        found, has_doubt = predicted(book, program)
        if classify_with(book, program).syntax_error:
            errors += 1
            assert subprocess.run([BASH, "-n", "-c", program], capture_output=True).stderr, program
        elif not has_doubt:
            assert marked_by_bash(program, folder) <= found, program
    assert errors > 50


def _shfmt_marks(node):
    if isinstance(node, dict):
        if node.get("Type") == "CallExpr":
            words = [
                "".join(part.get("Value", "?") for part in word["Parts"]) for word in node.get("Args") or ()
            ]
            yield from words[1:] if words[:1] == ["MARK"] else ()
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _shfmt_marks(child)


def test_finds_every_call_that_shfmt_finds_in_branches_that_do_not_run_too(book):
    generator, calls = random.Random(4), 0
    for _ in range(80):
        program = syntax_program(generator)
        tree = subprocess.run(
            ["shfmt", "-ln=bash", "--to-json"], input=program, capture_output=True, text=True
        )
        if tree.returncode == 0:
            marks = set(_shfmt_marks(json.loads(tree.stdout))) - {"DATA"}
            assert marks <= predicted(book, program)[0], program
            calls += len(marks)
    assert calls > 50


class _BashlexMarks(bashlex.ast.nodevisitor):
    def __init__(self):
        self.marks = set()

    def visitcommand(self, node, parts):
        words = [part.word for part in parts if part.kind == "word"]
        if words[:1] == ["MARK"]:
            self.marks.update(words[1:])


def test_finds_every_call_that_bashlex_finds(book):
    generator, calls = random.Random(5), 0
    for _ in range(300):
        program, visitor = syntax_program(generator), _BashlexMarks()
        try:
            for tree in bashlex.parse(program):
                visitor.visit(tree)
        except Exception:  # it refuses much valid bash, with errors of many types
            continue
        assert visitor.marks - {"DATA"} <= predicted(book, program)[0], program
        calls += len(visitor.marks)
    assert calls > 50
