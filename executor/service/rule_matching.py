"""Matching a coding agent's rules against each command in a text, and against the files that it names."""

import json
import os
import re
from collections.abc import Iterator
from typing import Protocol, TypeVar

from executor.classify.shell import classify_shell
from executor.classify.shell.parser import Parser
from executor.classify.shell.syntax import Backticks, LiteralText, Redirect, SimpleCommand, Word
from executor.model.effects import EffectKind

_WRAPPERS = re.compile(
    "builtin|command|doas|env|exec|ionice|nice|noglob|nohup|setsid|stdbuf|sudo|time|timeout|xargs"
)
_TAKE_CODE = ("bash", "dash", "eval", "ksh", "sh", "zsh")
# How far after a wrapper its command may start, and how deep code is looked for in code.
_WRAPPER_WORDS, _MOST_LEVELS = 12, 4
_WRITES = (EffectKind.CREATE, EffectKind.CHANGE, EffectKind.OVERWRITE, EffectKind.DELETE)


class Matchable(Protocol):
    decision: int
    pattern: str
    access: str
    priority: float


R = TypeVar("R", bound=Matchable)


def _value(word: Word, text: str) -> str:
    if word.parts is None:
        return word.text
    literal = [part.text for part in word.parts if isinstance(part, LiteralText)]
    return "".join(literal) if len(literal) == len(word.parts) else text[slice(*word.span)].strip("\"'")


def commands_in(text: str, level: int = 0) -> Iterator[list[str]]:
    """The words of each simple command, however it is nested, and of what a wrapper or an inner shell would run."""
    nodes, fault = Parser(text).program()
    if fault or level > _MOST_LEVELS:
        yield from filter(None, (piece.split() for piece in re.split(r"[;&|()`\"'\n]", text)))
        return
    pending: list[object] = [nodes]
    while pending:
        node = pending.pop()
        if isinstance(node, SimpleCommand) and node.words:
            yield from _with_inner([_value(word, text) for word in node.words], level)
        elif isinstance(node, Backticks):
            yield from commands_in(node.code, level + 1)
        elif isinstance(node, Redirect) and node.expands:
            for code in re.findall(r"\$\((.*)\)|`(.*)`", node.target.text):
                yield from commands_in("".join(code), level + 1)
        if isinstance(node, list | tuple):
            pending += node
        else:
            pending += [getattr(node, name) for name in getattr(node, "__slots__", ())]


def _with_inner(words: list[str], level: int) -> Iterator[list[str]]:
    starts = _WRAPPER_WORDS if _WRAPPERS.fullmatch(os.path.basename(words[0])) else 1
    for start in range(min(starts, len(words))):
        program, rest = os.path.basename(words[start]), words[start + 1 :]
        yield words[start:]
        if program != words[start]:
            yield [program, *rest]
        if program in _TAKE_CODE:
            for code in [" ".join(rest)] if program == "eval" else rest[:_WRAPPER_WORDS]:
                yield from commands_in(code, level + 1)


def deciding_rules(rules: list[R], text: str, folder: str) -> Iterator[R]:
    """For each command in the text, the rule that decides it, and then each rule that one of its files falls under."""
    for command in {text.strip(), *map(" ".join, commands_in(text))}:
        # As Gemini CLI gives a call's arguments to a pattern.
        subjects = {"": command, "arguments": f'{{\0"command":{json.dumps(command)}\0}}'}
        matching = [
            rule
            for rule in rules
            if rule.access in subjects and re.fullmatch(rule.pattern, subjects[rule.access], re.S)
        ]
        if matching:
            yield max(matching, key=lambda rule: (rule.priority, rule.decision))
    if on_files := [rule for rule in rules if rule.access in ("read", "write")]:
        yield from _covering_a_file(on_files, text, folder)


def _covering_a_file(rules: list[R], text: str, folder: str) -> Iterator[R]:
    from glob import iglob
    from itertools import islice

    from pathspec import GitIgnoreSpec

    files: dict[str, set[str]] = {"read": set(), "write": set()}
    for effect in classify_shell(text).effects:
        if effect.target and (effect.kind is EffectKind.READ or effect.kind in _WRITES):
            path = os.path.normpath(os.path.join(folder, os.path.expanduser(effect.target)))
            paths = [path, *(islice(iglob(path), 1000) if effect.pattern else ())]
            files["write" if effect.kind in _WRITES else "read"].update(paths, map(os.path.realpath, paths))
    for rule in rules:
        if any(GitIgnoreSpec.from_lines([rule.pattern]).match_files(files[rule.access])):
            yield rule
