"""find's expression, and xargs, which is so often fed by it."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import DELETE, OVERWRITE, READ
from executor.classify.shell.values import ANYTHING, HOME, MARKS, START, Argument, shown

_RUNS = ("-exec", "-execdir", "-ok", "-okdir")
_WRITES = {"-fprint": 1, "-fprint0": 1, "-fls": 1, "-fprintf": 2}
_ACTIONS = ("-delete", *_RUNS, *_WRITES)
_VALUED_TESTS = re.compile(
    r"-(?:i?(?:name|path|wholename|regex|lname)|[acmB](?:time|min|newer)|newer(?:[aBcm][aBcmt])?|used|size|perm"
    r"|user|group|uid|gid|inum|links|samefile|fstype|context|flags|x?type)"
).fullmatch
_TESTS = frozenset({"-empty", "-executable", "-nouser", "-nogroup", "-false", "-acl", "-xattr"})
_VALUED_OPTIONS = frozenset({"-maxdepth", "-mindepth", "-regextype", "-printf", "-files0-from"})
_OPTIONS = re.compile(
    r"-(?:print0?|ls|prune|quit|true|depth|d|xdev|mount|follow|daystart|noleaf|(?:no)?warn|readable|writable"
    r"|(?:no)?ignore_readdir_race|a|and|-?help|-?version)"
).fullmatch
_LEADING_OPTION = re.compile(r"-[HLPEXdsx]+|-O\d|--").fullmatch
_EVERYTHING = "*"

# What the tests so far let through: the globs that a name must match, [ANYTHING] for some other part of the
# tree, and [_EVERYTHING] when they spare nothing that matters.
Selection = list[str]


def _could_be_action(word: Argument) -> bool:
    if not word.may_be_flag:
        return False
    glob = re.sub(MARKS, "*", word.text)
    return word.splits or len(glob) > 200 or any(fnmatchcase(name, glob) for name in _ACTIONS)


def _both(first: Selection, second: Selection) -> Selection:
    return second if first == [_EVERYTHING] or (first == [ANYTHING] and second != [_EVERYTHING]) else first


def _any_of(first: Selection, second: Selection) -> Selection:
    names = first + second
    if _EVERYTHING in names:
        return [_EVERYTHING]
    return [ANYTHING] if ANYTHING in names or len(names) > 8 else names


class _FindExpression:
    def __init__(self, run: Invocation) -> None:
        self.run = run
        self.words = run.operands[::-1]
        self.roots: list[Argument] = []
        self.selection: Selection = [_EVERYTHING]
        self.is_shallow = False
        self.prints_only_paths = True
        self.printed: Selection = []

    def take(self) -> Argument:
        word = self.words.pop() if self.words else Argument("", self.run.span)
        if _could_be_action(word) and (word.splits or word.pattern):
            self.run.unknown(word.span, "with a word that could be any action")
        return word

    def read_roots(self) -> None:
        words = self.words
        while words and _LEADING_OPTION(words[-1].text):
            words.pop()
        while words and not words[-1].text.startswith("-") and words[-1].text not in ("(", "!"):
            root = words.pop()
            if _could_be_action(root):
                self.run.unknown(root.span, "with a word that could be any action")
            self.roots.append(root)
        self.roots = self.roots or [Argument(".", self.run.span)]
        for root in self.roots:
            self.run.path(READ, root)

    def read_expression(self) -> None:
        # For each open parenthesis: the selection outside it, its finished alternatives, and its negation.
        groups: list[tuple[Selection, Selection, bool]] = []
        finished: Selection = []
        negated = False
        while self.words:
            word = self.take()
            text = word.text
            if text in ("!", "-not"):
                negated = not negated
                continue
            if text == "(":
                groups.append((self.selection, finished, negated))
                finished = []
            elif text == ")" and groups:
                inside = _any_of(finished, self.selection)
                outside, finished, was_negated = groups.pop()
                self.selection = outside if was_negated else _both(outside, inside)
            elif text in ("-o", "-or", ","):
                finished = _any_of(finished, self.selection)
                self.selection = groups[-1][0] if groups else [_EVERYTHING]
            elif not self.read_primary(word, negated):
                self.run.unknown(word.span, f"with {shown(text)}, which no rule covers")
            negated = False
        self.printed = self.printed or _any_of(finished, self.selection)

    def read_primary(self, word: Argument, negated: bool) -> bool:
        text = word.text
        if text in _TESTS or _VALUED_TESTS(text):
            narrowed = self.narrowed_by(text, "" if text in _TESTS else self.take().text)
            self.selection = self.selection if negated else _both(self.selection, narrowed)
        elif text in _VALUED_OPTIONS:
            self.take()
            self.is_shallow |= text == "-maxdepth"
            self.prints_only_paths &= text in ("-maxdepth", "-mindepth", "-regextype")
            if text == "-files0-from":
                self.roots = [Argument(ANYTHING, word.span)]
        elif text == "-delete":
            for path in self.paths(self.selection, word):
                self.run.path(DELETE, path)
        elif text in _WRITES:
            self.run.path(OVERWRITE, self.take())
            if _WRITES[text] > 1:
                self.take()
        elif text in _RUNS:
            self.prints_only_paths = False
            self.read_command(in_each_folder=text.endswith("dir"))
        elif text in ("-print", "-print0"):
            self.printed = _any_of(self.printed, self.selection)
        else:
            self.prints_only_paths &= text != "-ls"
            # A plain word out of place is an error to find, which then does nothing.
            return bool(_OPTIONS(text)) or not (text.startswith("-") or _could_be_action(word))
        return True

    def narrowed_by(self, test: str, value: str) -> Selection:
        if test in ("-type", "-xtype"):
            is_partial = not {"f", "d"} & set(value) or (self.is_shallow and value == "f")
            return [ANYTHING if is_partial else _EVERYTHING]
        if test.endswith(("name", "path", "regex")) and value.strip("*") in ("", "./", ".") and value != ".*":
            return [_EVERYTHING]
        return [value] if test in ("-name", "-iname") and "/" not in value else [ANYTHING]

    def paths(self, selection: Selection, at: Argument) -> list[Argument]:
        """The paths that are selected. Each is marked as a pattern, since it stands for many names."""
        self.run.shell.spend(10 * len(self.roots) * len(selection))
        ends = [
            "" if name == _EVERYTHING else "/" + name if name == ANYTHING else "/**/" + name
            for name in selection
        ]
        return [Argument(root.text + end, at.span, pattern=True) for root in self.roots for end in ends]

    def read_command(self, in_each_folder: bool) -> None:
        run = self.run
        command: list[Argument] = []
        while self.words:
            word = self.take()
            if word.text == ";" or (word.text == "+" and command and command[-1].text == "{}"):
                break
            command.append(word)
        # A word that turns out to be `;` ends the command, and find reads on.
        open_ends = [
            index for index, word in enumerate(command) if word.text and not word.text.strip(ANYTHING)
        ]
        if open_ends and any(w.text in _ACTIONS or _could_be_action(w) for w in command[open_ends[0] + 1 :]):
            run.unknown(command[open_ends[0]].span, "with a word that could end the command early")
        if not command:
            return
        folders = run.folders
        for path in self.paths(self.selection, command[0]):
            if in_each_folder:
                run.folders = (None,)
                if not path.text.startswith(("/", HOME, MARKS, START)):
                    path = path.with_text(f"{run.shell.state.working_folder()}/{path.text}")
            run.run_code("command", [_filled(word, "{}", path) for word in command])
        run.folders = folders


def _filled(word: Argument, placeholder: str, item: Argument) -> Argument:
    if word.text == placeholder:
        return Argument(item.text, word.span, item.pattern, item.splits)
    if placeholder not in word.text:
        return word
    # In a longer word only the start of the item is known. That still shows that it is no flag.
    start = item.text[:1] if item.text[:1].isalnum() or item.text[:1] in "./" else ""
    return Argument(word.text.replace(placeholder, start + ANYTHING), word.span, word.pattern, word.splits)


def handle_find(run: Invocation) -> None:
    find = _FindExpression(run)
    find.read_roots()
    find.read_expression()
    if find.prints_only_paths:
        run.command.found = find.paths(find.printed, run.command.words[0])


def handle_xargs(run: Invocation) -> None:
    if not run.operands:
        return
    source = run.command.source
    items = source.found if source and source.is_standard and not run.has("-a") else None
    replace = run.has("-I", "-i", "-J")
    # By default a blank in a file's name starts a new word, which may then be a flag.
    by_line = all(value.text in ("\\n", "\n", "\\0") for value in run.values("-d"))
    splits = not (run.has("-0", "-d", "-I", "-i") and by_line)
    run.command.input = run.command.input_file = run.command.source = None
    for item in items or [Argument(ANYTHING, run.span)]:
        item = Argument(item.text, run.span, item.pattern, splits or not (items or replace))
        if replace and all(value.literal for value in replace.values):
            placeholder = replace.values[0].text if replace.values else "{}"
            words = [_filled(word, placeholder or "{}", item) for word in run.operands]
            run.run_code("command", [*words, item] if run.has("-J", "-n", "-L", "-l") else words)
        else:
            run.run_code("command", [Argument(ANYTHING, run.span)] if replace else [*run.operands, item])
