"""Expands words into arguments as far as the text tells, and classifies the code that expansion runs."""

from __future__ import annotations

import re

from executor.classify.shell.environment import is_risky
from executor.classify.shell.report import Report
from executor.classify.shell.state import ALLEXPORT, ASSOCIATIVE, EXPORTED, ON, POSITIONAL, KnownState, Value
from executor.classify.shell.syntax import (
    MAX_DEPTH,
    Arithmetic,
    Assignment,
    Backticks,
    LimitReached,
    LiteralText,
    ParameterExpansion,
    Part,
    Span,
    Substitution,
    Word,
    too_deep,
)
from executor.classify.shell.values import (
    ANYTHING,
    HOME,
    NAME,
    NUMBER,
    Argument,
    Glob,
    as_text,
    escape_glob,
    is_exact,
    shown,
)

# How a piece of a word came to be: in quotes, typed bare, from an unquoted expansion, or as a break in "$@".
QUOTED, BARE, EXPANDED, BREAK = range(4)
Piece = tuple[str, int]

_IS_GLOB = re.compile(r"[*?]|[+@!]\(").search
_INTEGER = rf"\s*+[-+]?[0-9{NUMBER}]*+\s*+"
_ARITHMETIC_NAME = r"(?<![\w#])([A-Za-z_]\w*+)(\s*+=(?!=))?"


class Expander:
    """Words and variables. `Walker` fills in `substitute`, which runs the commands inside a word."""

    def __init__(self, state: KnownState, budget: int) -> None:
        self.state = state
        self.report = Report(2 * budget)
        self.depth = 0
        self.budget = budget

    def substitute(self, part: Substitution | Backticks) -> str:
        raise NotImplementedError

    def spend(self, work: int) -> None:
        """Loops, calls and variables can multiply work. This keeps the total in proportion to the text."""
        self.budget -= work
        if self.budget < 0:
            raise LimitReached("code that expands past the limit on analysis")

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise too_deep()

    def arguments(self, words: list[Word]) -> list[Argument]:
        arguments = []
        for word in words:
            if word.parts is None:
                arguments.append(Argument(word.text, word.span))
                continue
            pieces = self._pieces(word.parts, word.span)
            if any(kind == BARE and "{" in text for text, kind in pieces):
                for variant in self._brace_variants(pieces, word):
                    arguments += self._fields(variant, word.span)
            else:
                arguments += self._fields(pieces, word.span)
        return arguments

    def scalar(self, word: Word) -> str:
        """The value of a word that is neither split nor matched against files."""
        if word.parts is None:
            return word.text
        pieces = _with_home(self._pieces(word.parts, word.span))
        return pieces[0][0] if len(pieces) == 1 else _joined(pieces)

    def joined(self, parts: list[Part], span: Span) -> str:
        return _joined(self._pieces(parts, span))

    def _pieces(self, parts: list[Part], span: Span) -> list[Piece]:
        pieces: list[Piece] = []
        self.spend(len(parts))
        for part in parts:
            if isinstance(part, LiteralText):
                pieces.append((part.text, QUOTED if part.quoted else BARE))
            elif isinstance(part, Arithmetic):
                self.arithmetic(self.joined(part.parts, span), part.span)
                pieces.append((NUMBER, QUOTED))
            else:
                value = (
                    self._parameter(part, span)
                    if isinstance(part, ParameterExpansion)
                    else self.substitute(part)
                )
                kind = QUOTED if part.quoted else EXPANDED
                if isinstance(value, str):
                    self.spend(len(value))
                    pieces.append((value, kind))
                    continue
                for index, element in enumerate(value):
                    self.spend(len(element.text) + 1)
                    if index:
                        pieces.append((" ", BREAK))
                    pieces.append((as_value(element), EXPANDED if element.splits else kind))
        return pieces

    def _brace_variants(self, pieces: list[Piece], word: Word) -> list[list[Piece]]:
        if not any(kind == BARE and ("," in text or ".." in text) for text, kind in pieces):
            return [pieces]
        from executor.classify.shell.braces import TooComplex, expand_braces

        # Braces expand first, so they can lengthen a variable's name, or put an expansion together.
        after_name = False
        for part in word.parts or ():
            text = part.text if isinstance(part, LiteralText) and not part.quoted else ""
            if text == "$":
                self.report.unknown(word.span, "run an expansion that braces put together")
            if after_name and text.startswith(("{", ",", "}")):
                return [[(ANYTHING, EXPANDED)]]
            after_name = isinstance(part, ParameterExpansion) and not part.quoted
        tokens: list[Piece] = []
        for text, kind in pieces:
            tokens += (
                [(bit, BARE) for bit in re.split(r"([{,}])", text) if bit] if kind == BARE else [(text, kind)]
            )
        try:
            variants = expand_braces([(text, kind == BARE) for text, kind in tokens])
        except TooComplex:
            return [[(ANYTHING, EXPANDED)]]
        self.spend(len(variants) * (len(tokens) + sum(len(text) for text, _ in tokens)))
        return [[tokens[i] if isinstance(i, int) else (i, QUOTED) for i in variant] for variant in variants]

    def _fields(self, pieces: list[Piece], span: Span) -> list[Argument]:
        fields: list[list[Piece]] = [[]]
        for text, kind in _with_home(pieces):
            if kind == BREAK:
                fields.append([])
            elif kind != EXPANDED or isinstance(text, Glob):
                fields[-1].append((text, kind))
            elif "IFS" in self.state.table or "IFS" in self.state.inherited:
                fields[-1].append((NUMBER if text == NUMBER else ANYTHING, kind))
            else:
                for index, bit in enumerate(re.split(r"[ \t\n]+", text)):
                    if index:
                        fields.append([])
                    if bit:
                        fields[-1].append((bit, kind))
        return [_argument(field, span) for field in fields if field]

    def _parameter(self, part: ParameterExpansion, span: Span) -> str | list[Argument]:
        name, operator, state = part.name, part.operator, self.state
        is_list = name in ("@", "*")
        if part.subscript is not None:
            subscript = self.joined(part.subscript, span)
            is_list = subscript in ("@", "*")
            if not is_list:
                self.subscript(name, subscript, span)
        operand = ""
        if part.operand:
            mark = state.mark()
            operand = self.joined(part.operand, span)
            state.merge_branch(mark)
        is_indirect = part.prefix == "!" and not (is_list and part.subscript) and operator not in ("*", "@")
        if not name or is_indirect or (operator == "@" and (operand == "P" or (part.prefix and operand))):
            self.report.unknown(span, "expand a value in a way that can run code")
            return ANYTHING
        if operator == ":":
            self.arithmetic(operand, span)
        if part.prefix == "#":
            return NUMBER
        if is_list:
            elements = state.elements(POSITIONAL if part.subscript is None else name)
            is_joined = name == "*" or (part.subscript is not None and subscript == "*")
            if is_joined and part.quoted:
                return ANYTHING
            if elements is None or operator or part.prefix:
                return [Argument(ANYTHING, span, splits=True)]
            return elements
        value = ANYTHING if part.prefix or part.subscript is not None else self._variable(name)
        if operator in ("=", ":="):
            self.assign(name, ANYTHING, span)
        if not operator or operator.endswith("?"):
            return value
        if operator in ("-", ":-") and value and is_exact(value):
            return value
        return operand if operator == ":-" and not value and operand.isalnum() else ANYTHING

    def _variable(self, name: str) -> str:
        if not name.isdigit():
            return self.state.variable(name)
        positional, index = self.state.elements(POSITIONAL), int(name[:6]) - 1
        if positional is None or index < 0:
            return ANYTHING
        self.spend(min(index, len(positional)))
        if any(one.splits or one.pattern for one in positional[:index]):
            return ANYTHING
        if index >= len(positional):
            return ""
        return ANYTHING if positional[index].splits else as_value(positional[index])

    def subscript(self, name: str, text: str, span: Span) -> None:
        if self.state.table.get(ASSOCIATIVE + name) != ON:
            self.arithmetic(text, span)

    def arithmetic(self, text: str, span: Span) -> None:
        """Bash evaluates a variable's value in turn, and a subscript in it runs commands: `a[$(rm x)]`."""
        is_safe = not isinstance(text, Glob) and not re.search(
            f"[$`{ANYTHING}{NAME}]|[A-Za-z_]{NUMBER}", text
        )
        is_straight = "(" not in text and "?" not in text
        for clause in re.split("[,;]", text):
            names = list(re.finditer(_ARITHMETIC_NAME, clause, re.A))
            for match in names:
                value = self.state.variable(match[1])
                self.spend(len(value))
                if not match[2] and (isinstance(value, Glob) or not re.fullmatch(_INTEGER, value)):
                    is_safe = False
            if "=" in clause or "++" in clause or "--" in clause:
                is_first = is_straight
                for match in names:
                    is_certain = not match[2] or (is_first and not clause[: match.start()].strip())
                    self.assign(match[1], NUMBER if is_certain else ANYTHING, span, evaluated=True)
                    is_first = False
        if not is_safe:
            self.report.unknown(
                span, "do arithmetic on text that is not known to be a number, which can run code"
            )

    def assign(
        self, name: str, value: Value, span: Span, exported: bool = False, evaluated: bool = False
    ) -> None:
        state = self.state
        text = value if isinstance(value, str) else ANYTHING
        self.spend(len(text))
        if not evaluated and (name in state.integers or name in ("RANDOM", "SRANDOM", "OPTIND", "HISTCMD")):
            self.arithmetic(text, span)
            value = NUMBER
        self.check_variable(
            name, text, span, exported or EXPORTED + name in state.table or ALLEXPORT in state.table
        )
        state.set(name, value)

    def check_variable(self, name: str, value: str, span: Span, exported: bool) -> None:
        if is_risky(name, value, exported):
            self.report.unknown(span, f"set {shown(name)}, which can change what programs do")

    def check_assignment(self, argument: Argument, exported: bool) -> None:
        name, _, value = argument.text.partition("=")
        if argument.splits or not name.isidentifier():
            self.report.unknown(argument.span, "set a variable whose name the text does not tell")
        else:
            self.check_variable(name, value, argument.span, exported)

    def assigned_value(self, node: Assignment) -> Value:
        if node.subscript is not None:
            self.subscript(node.name, self.joined(node.subscript, node.span), node.span)
        if isinstance(node.value, Word):
            value = self.scalar(node.value)
            if node.subscript is not None or self.state.elements(node.name) is not None:
                return ANYTHING
            return as_text(self.state.variable(node.name)) + as_text(value) if node.append else value
        elements = self.arguments(node.value)
        is_keyed = False
        for word in node.value:
            first = word.parts[0] if word.parts else None
            if isinstance(first, LiteralText) and not first.quoted and first.text.startswith("["):
                is_keyed = True
                key = "".join(
                    part.text if isinstance(part, LiteralText) else ANYTHING for part in word.parts or ()
                )
                self.subscript(node.name, key.rpartition("]=")[0] or key, word.span)
        return ANYTHING if is_keyed or node.append else elements


def as_value(argument: Argument) -> str:
    """What a variable holds when it takes one of the words that `argument` stands for."""
    return Glob(argument.text) if argument.pattern else argument.text


def _joined(pieces: list[Piece]) -> str:
    return "".join([as_text(text) for text, _ in pieces])


def _with_home(pieces: list[Piece]) -> list[Piece]:
    if not pieces or pieces[0][1] != BARE:
        return pieces
    text = pieces[0][0]
    key, equals, value = text.partition("=")
    if not (equals and key.isidentifier()):  # `of=~/x` has its tilde expanded too
        key, equals, value = "", "", text
    user, slash, rest = value.partition("/")
    if not user.startswith("~") or (not slash and len(pieces) > 1):
        return pieces
    folder = HOME if user == "~" else "/" + NAME
    return [(key + equals + folder, QUOTED), (slash + rest, BARE), *pieces[1:]]


def _argument(field: list[Piece], span: Span) -> Argument:
    live = "".join(text for text, kind in field if kind != QUOTED or isinstance(text, Glob))
    splits = any(kind == EXPANDED and (ANYTHING in text or isinstance(text, Glob)) for text, kind in field)
    if not (_IS_GLOB(live) or ("[" in live and "]" in live.partition("[")[2])):
        return Argument("".join(text for text, _ in field), span, splits=splits)
    text = "".join(escape_glob(t) if kind == QUOTED and not isinstance(t, Glob) else t for t, kind in field)
    if "(" in live:  # an extended glob: widen it to a plain one
        head = text.partition("(")[0]
        text = head[:-1] + "*" + text.rpartition(")")[2] if head[-1:] in "?*+@!" else text
    return Argument(text, span, pattern=True, splits=splits)
