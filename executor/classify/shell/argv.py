"""The one argv parser: sorts a command's words into subcommands, flags and operands, as its rule says."""

from __future__ import annotations

from executor.classify.shell.rules import REST_ROLES, Flag, ProgramRule, Role
from executor.classify.shell.syntax import Span
from executor.classify.shell.values import NUMBER, Argument, is_exact, shown


class GivenFlag:
    """A flag as it was given. A switch may have a value too, as in `--dry-run=false`."""

    __slots__ = ("flag", "span", "values")

    def __init__(self, flag: Flag, span: Span, values: list[Argument]) -> None:
        self.flag = flag
        self.span = span
        self.values = values


class ParsedWords:
    """`rule` ends as that of the deepest subcommand, and `title` and `span` as its words."""

    def __init__(self, rule: ProgramRule, name: str, words: list[Argument]) -> None:
        self.rule = rule
        self.title = name
        self.span = words[0].span
        self.flags: list[GivenFlag] = []
        self.operands: list[Argument] = []
        # Where in `operands` those after `--` start.
        self.separator: int | None = None
        # Words that the rule does not cover, and the first that is not literal and could be any flag.
        self.uncovered: list[tuple[Span, str]] = []
        self.possible_flag: Argument | None = None
        self.unmatched = self.only_help = self.may_hide_subcommand = False
        self._by_name: dict[str, list[GivenFlag]] = {}
        self._words = words
        self._next = self._counted = 1
        self._unlisted: Argument | None = None
        # The index of the word that the latest unlisted flag may have taken as its value.
        self._maybe_value = 0
        self._groups: list[Argument] = []
        self._roles = rule.operands
        if rule.flag_style == "none":
            self.operands = words[1:]
        else:
            self._parse()

    def has(self, *names: str) -> GivenFlag | None:
        for name in names:
            if name in self._by_name:
                return self._by_name[name][0]
        return None

    def values(self, name: str) -> list[Argument]:
        return [value for given in self._by_name.get(name, ()) for value in given.values]

    def _parse(self) -> None:
        words = self._words
        flags_ended = False
        if self.rule.flag_style == "tar" and len(words) > 1 and words[1].literal and words[1].text.isalpha():
            self._next = 2
            self._old_style_bundle(words[1])
        while self._next < len(words) and not self.unmatched:
            word = words[self._next]
            self._next += 1
            text = word.text
            if not flags_ended:
                if text == "--" and self.separator is None:
                    flags_ended, self.separator = True, len(self.operands)
                    self._doubt_after_unlisted(words[self._next :])
                    continue
                if text.startswith("-") and len(text) > 1:
                    self._flag(word)
                    continue
                if self.rule.has_keyed_flags and self._keyed_flag(word):
                    continue
                if not word.literal and word.may_be_flag:
                    self.possible_flag = self.possible_flag or word
            if self.rule.commands and not self.operands and self._subcommand(word):
                continue
            if self._roles and self._roles[-1].name in REST_ROLES and self._starts_inner_command(word):
                self._doubt_earlier_words()
                self.operands += words[self._next - 1 :]
                return
            self.operands.append(word)
            flags_ended |= self.rule.flags_first
        if self._groups and not self.unmatched and not self.only_help:
            self._unmatched(self._groups[-1])

    def _starts_inner_command(self, word: Argument) -> bool:
        before: list[Role] = self._roles[:-1]
        if before and before[-1].name == "assignment":
            return len(self.operands) >= len(before) - 1 and "=" not in word.text
        return len(self.operands) >= len(before)

    def _subcommand(self, word: Argument) -> bool:
        rule = self.rule
        if rule.states_operands and self.separator is not None:
            return False
        found = rule.subcommand(word.text) if word.literal else None
        if found:
            self._doubt_earlier_words()
            self.rule, self._roles = found, found.operands
            self.title = " ".join([self.title, *(shown(part.text) for part in (*self._groups, word))])
            self.span = (self.span[0], max(self.span[1], word.span[1]))
            self._groups = []
        elif word.literal and len(self._groups) < rule.groups:
            self._groups.append(word)
        elif rule.states_operands and not word.may_be_flag:
            if not word.literal and rule.may_be_subcommand(word.text):
                self.possible_flag, self.may_hide_subcommand = word, True
            return False
        else:
            self._unmatched(word)
        return True

    def _unmatched(self, word: Argument) -> None:
        self.unmatched = True
        self.uncovered.append((word.span, f"run {self.title} {shown(word.text)}, which no rule covers"))

    def _doubt_after_unlisted(self, shielded: list[Argument]) -> None:
        """If an unlisted flag took this `--` or option as its value, the words behind it are flags after all."""
        if self._unlisted and self._maybe_value >= self._next - 1:
            for word in shielded:
                if word.may_be_flag or (word.text.startswith("-") and not word.text[1:].isdigit()):
                    self.possible_flag = self.possible_flag or word

    def _doubt_earlier_words(self) -> None:
        """Before a subcommand or an inner command, every word must be accounted for."""
        # An unlisted flag may have taken the next word as its value.
        if self._unlisted:
            self._uncovered_flag(self._unlisted, self._unlisted.text)
            self._unlisted = None
        # A word that gives several may hold the real command itself.
        for word in self._words[self._counted : self._next - 1]:
            if word.splits or word.pattern or word is self.possible_flag:
                self.uncovered.append(
                    (word.span, f"run {self.title} with a word that could change the command")
                )
        self._counted = self._next

    def _uncovered_flag(self, word: Argument, name: str) -> None:
        self.uncovered.append((word.span, f"run {self.title} with {shown(name)}, a flag that no rule covers"))

    def _keyed_flag(self, word: Argument) -> bool:
        key, equals, value = word.text.partition("=")
        flag = self.rule.flags.get(key + equals)
        if flag:
            self._take(flag, word, value if equals else None)
        return flag is not None

    def _flag(self, word: Argument) -> None:
        flags, style = self.rule.flags, self.rule.flag_style
        name, equals, value = word.text.partition("=")
        if word.splits or (word.pattern and not equals):
            self.possible_flag = self.possible_flag or word
        is_long = name.startswith("--") or style == "words"
        flag = flags.get(name) if is_long or len(name) > 2 or not equals else None
        if flag is None and style == "words":
            flag = flags.get(name[1:] if name.startswith("--") else "-" + name)
        if flag is None and "-NUM" in flags and name[1:].replace(NUMBER, "0").isdigit():
            flag = flags["-NUM"]
        if flag is None and is_long:
            if name in ("--help", "--version") and len(self._words) == self._next and self._is_alone():
                self.only_help = True
                return
            flag = self._abbreviated(name, word)
        if flag:
            self._take(flag, word, value if equals else None)
        elif not is_long:
            self._bundle(word)

    def _is_alone(self) -> bool:
        return not (self.flags or self.operands or self.uncovered or self._unlisted)

    def _abbreviated(self, name: str, word: Argument) -> Flag | None:
        if not is_exact(name):
            self.possible_flag = self.possible_flag or word
            return None
        matches = {flag for full, flag in self.rule.flags.items() if full.startswith(name)}
        if not matches:
            self._unknown_flag(word, name, attached="=" in word.text)
        elif len(matches) == 1 and self.rule.flag_style != "words":
            flag = matches.pop()
            # The program may have an unlisted flag of just this name, so a guess must not make it look safer.
            if not flag.loosens:
                return flag
            self._uncovered_flag(word, name)
        elif all(flag.harmless for flag in matches):
            self._unknown_flag(word, name, attached="=" in word.text)
        else:
            self._uncovered_flag(word, name)
        return None

    def _unknown_flag(self, word: Argument, name: str, attached: bool = False) -> None:
        negated = self.rule.flags.get("--" + name[5:]) if name.startswith("--no-") else None
        if self.rule.other_flags != "harmless" or (negated and negated.loosens):
            self._uncovered_flag(word, name)
        elif not attached:
            self._unlisted, self._maybe_value = word, self._next

    def _bundle(self, word: Argument) -> None:
        text, flags = word.text, self.rule.flags
        seen = set()
        for index in range(1, len(text)):
            letter = text[index]
            if letter in seen:
                continue
            seen.add(letter)
            flag = flags.get("-" + letter) or (flags.get("-NUM") if letter.isdigit() else None)
            if flag and flag.roles:
                self._take(flag, word, text[index + 1 :] or None)
                return
            if flag:
                self._take(flag, word, None)
            elif not is_exact(letter):
                self.possible_flag = self.possible_flag or word
                return
            else:
                self._unknown_flag(word, "-" + letter)

    def _old_style_bundle(self, word: Argument) -> None:
        for letter in word.text:
            if flag := self.rule.flags.get("-" + letter):
                self._take(flag, word, None)
            else:
                self._unknown_flag(word, "-" + letter)

    def _take(self, flag: Flag, word: Argument, attached: str | None) -> None:
        values = [] if attached is None else [word.with_text(attached)]
        if flag.roles and not flag.attached:
            start = self._next
            wanted = len(self._words) if flag.roles[-1].name in REST_ROLES else len(flag.roles) - len(values)
            taken = self._words[start : start + wanted]
            self._doubt_after_unlisted(taken)
            self._next += len(taken)
            values += taken
            for value in taken:
                if (value.splits or value.pattern) and value.may_be_flag:
                    self.possible_flag = self.possible_flag or value
        end = max(word.span[1], values[-1].span[1]) if values else word.span[1]
        given = GivenFlag(flag, (word.span[0], end), values)
        self.flags.append(given)
        for name in flag.names:
            self._by_name.setdefault(name, []).append(given)
        if flag.modifier and flag.modifier.operands is not None:
            self._roles = flag.modifier.operands


def assign_roles(roles: list[Role], operands: list[Argument]) -> tuple[list[list[Argument]], list[Argument]]:
    """The operands of each role, and those that are left over."""
    if len(roles) == 1 and roles[0].count in ("*", "+"):
        return [operands], []
    if roles and roles[-1].name in REST_ROLES:
        counts = [1] * (len(roles) - 1)
        if counts and roles[-2].name == "assignment":
            tail = operands[len(counts) - 1 :]
            counts[-1] = next((i for i, operand in enumerate(tail) if "=" not in operand.text), len(tail))
        counts.append(len(operands))
    else:
        counts = [0] * len(roles)
        spare = len(operands)
        for wanted in (("", "+"), ("?",), ("*", "+")):
            for index, role in enumerate(roles):
                if role.count in wanted and spare:
                    share = spare if "*" in wanted else 1
                    counts[index] += share
                    spare -= share
    shares, start = [], 0
    for count in counts:
        shares.append(operands[start : start + count])
        start += count
    return shares, operands[start:]
