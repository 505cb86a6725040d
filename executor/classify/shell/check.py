"""Validates rule files, and runs their examples."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from executor.classify.shell import classify_with
from executor.classify.shell.rulebook import Rulebook, read_table, shipped_files, user_files
from executor.classify.shell.rules import RuleKey, check_keys, strings
from executor.model.effects import Effect, EffectKind
from executor.model.errors import PolicyError

_WITHOUT_TARGET = (EffectKind.UNKNOWN, EffectKind.PRIVILEGE, EffectKind.CONTROL)


class RuleCheck(NamedTuple):
    files: int
    examples: int
    problems: list[str]


def describe(effect: Effect) -> str:
    """An effect as an example's `gives` states it."""
    return effect.kind.value if effect.kind in _WITHOUT_TARGET else f"{effect.kind} {effect.target or '?'}"


def check_rules(paths: Sequence[str] = ()) -> RuleCheck:
    """Check these files, or else every shipped rule and every rule of the user's."""
    shipped, mine = shipped_files(), user_files()
    problems: list[str] = []
    examples = 0
    paths = paths or [*shipped.values(), *mine.values()]
    shipped_book = Rulebook({})
    for path in paths:
        name = os.path.basename(path)[:-5]
        is_shipped = name in shipped and os.path.realpath(path) == os.path.realpath(shipped[name])
        try:
            if not path.lower().endswith(".toml"):
                raise PolicyError(f"{path}: is not a rule's file. Name it PROGRAM.toml.")
            book = shipped_book if is_shipped else Rulebook({**mine, name: path})
            book.build(name).validate()
            examples += _run_examples(book, name, path, problems)
        except PolicyError as error:
            problems.append(str(error))
    return RuleCheck(len(paths), examples, list(dict.fromkeys(problems)))


def _run_examples(book: Rulebook, name: str, path: str, problems: list[str]) -> int:
    where = RuleKey(path, "examples")
    examples = read_table(path).get("examples", [])
    if not examples and not name.startswith("_"):
        raise where.error(
            f'there is none. Add one, above any [table]: examples = [{{ run = "{name}", gives = [] }}]'
        )
    for example in examples:
        if not isinstance(example, dict) or not {"run", "gives"} <= example.keys():
            raise where.error(f"{example!r} is incomplete. Give it `run` and `gives`.")
        check_keys(example, {"run": str, "gives": list}, where)
        wanted = {_canonical(text) for text in strings(example["gives"], where)}
        effects = classify_with(book, example["run"]).effects
        # An example need not list what it reads.
        found = {describe(e) for e in effects if e.kind is not EffectKind.READ or describe(e) in wanted}
        if found != wanted:
            why = "".join(f" (would {e.reason})" for e in effects if describe(e) in found - wanted)
            problems.append(
                str(where.error(f"{example['run']!r} gives {sorted(found)}, not {sorted(wanted)}{why}"))
            )
    return len(examples)


def _canonical(text: str) -> str:
    kind, _, target = text.partition(" ")
    return kind if kind in _WITHOUT_TARGET else f"{kind} {target or '?'}"
