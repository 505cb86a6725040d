"""Reads words: quoting, and every kind of expansion. Each pattern consumes what it looks at, once."""

from __future__ import annotations

import re

from executor.classify.shell.syntax import (
    MAX_DEPTH,
    MAX_PIECES,
    Arithmetic,
    Backticks,
    LimitReached,
    LiteralText,
    Node,
    ParameterExpansion,
    Part,
    ShellSyntaxError,
    Substitution,
    Word,
    too_deep,
)

# Most words are bare, or one quoted string, with nothing to expand.
_LITERAL_WORD = re.compile(
    r"""(?:([^ \t\n|&;()<>'"\\$`*?\[{~]++|=~)|'([^']*+)'|"([^"\\$`]*+)")(?:(?![^ \t\n|&;)])|(?<![+@!])(?=\())"""
).match
_BARE = re.compile(r"""[^ \t\n|&;()<>'"\\$`]+""").match
_QUOTED = re.compile(r'(?:[^"\\$`]++|\\[^"\\$`\n])+').match
_DOCUMENT = re.compile(r"(?:[^\\$`]++|\\[^\\$`\n])+").match
_ENCLOSED = re.compile(r"""[^(){}\[\]'"\\$`<>]+""").match
_NAME = re.compile(r"[A-Za-z_](?:\w|\\\n)*|[0-9@*#?$!-]", re.A).match
_UNTIL_QUOTE = r"(?s)(?>(?:[^\\%s]++|\\.)*)"
_PARAMETER = r"(?a)([#!](?=[\w@*]))?([A-Za-z_]\w*|\d+|[@*#?$!-])?"
_PARAMETER_OPERATOR = r":?[-=?+]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@*]|"
_ANSI_ESCAPE = r"(?s)\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{1,4})|U([0-9a-fA-F]{1,8})|c(.)|(.))"
_ANSI_LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
_OPENERS = {")": "(", "]": "[", "}": ""}


def _decode_escape(match: re.Match[str]) -> str:
    octal, byte, short, long, control, letter = match.groups()
    if letter:
        return _ANSI_LETTERS.get(letter, match[0])
    if control:
        return chr(ord(control) & 0x1F)
    if octal or byte:
        code = int(octal, 8) & 0xFF if octal else int(byte, 16)
        return chr(code if code < 0x80 else 0xDC00 + code)
    code = int(short or long, 16)
    return "\ufffd" if 0xD800 <= code <= 0xDFFF or code > 0x10FFFF else chr(code)


class Scanner:
    """`Parser` fills in `substitution_body`, which reads the commands inside a word."""

    def __init__(self, text: str, depth: int = 0) -> None:
        self.text = text
        self.pos = 0
        self.depth = depth
        self._reread = 0
        self._pieces = 0
        self._not_arithmetic: set[int] = set()

    def substitution_body(self) -> list[Node]:
        raise NotImplementedError

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise too_deep()

    def count_piece(self) -> None:
        self._pieces += 1
        if self._pieces > MAX_PIECES:
            raise LimitReached(f"code with more words and expansions than the limit of {MAX_PIECES:,}")

    def rewind(self, position: int) -> None:
        """Go back after a wrong guess. The total is capped, which keeps parsing linear."""
        self._reread += self.pos - position
        if self._reread > 2 * len(self.text) + 10_000:
            raise LimitReached("code with more ambiguous brackets than the limit on analysis allows")
        self.pos = position

    def unclosed(self, closer: str, start: int) -> ShellSyntaxError:
        return ShellSyntaxError(f"unexpected end of text while looking for the matching `{closer}`", start)

    def word(self, regex: bool = False) -> Word | None:
        """The word that starts here, if one does. On the right of `=~`, it may hold `(` and `|`."""
        self.count_piece()
        text, start = self.text, self.pos
        if not regex and (match := _LITERAL_WORD(text, start)):
            self.pos = end = match.end()
            return Word(match[match.lastindex or 0], None, (start, end))
        parts: list[Part] = []
        while True:
            if match := _BARE(text, self.pos):
                parts.append(LiteralText(match[0], False))
                self.pos = match.end()
            pos = self.pos
            char = text[pos : pos + 1]
            if char == '"':
                self.double_quoted(parts)
            elif char == "$":
                self._dollar(parts, False)
            elif char and char in "'\\`":
                self._quoting(parts, char)
            elif char and char in "<>" and text.startswith("(", pos + 1):
                self.pos += 2
                parts.append(Substitution(self.substitution_body(), True, process=True))
            elif char == "(" and (regex or self._at_extended_glob(match)):
                self.pos += 1
                parts += [LiteralText("(", False), *self._pattern_group(), LiteralText(")", False)]
            elif char == "|" and regex:
                self.pos += 1
                parts.append(LiteralText(char, False))
            else:
                return Word("", parts, (start, pos)) if parts else None

    def _pattern_group(self) -> list[Part]:
        try:
            return self.enclosed(")")
        except ShellSyntaxError:  # bash only counts the brackets here, so it may accept the text
            raise LimitReached("a pattern that could not be read") from None

    def _at_extended_glob(self, before: re.Match[str] | None) -> bool:
        # An earlier command may have set extglob, so `@(a|b)` is never an error. `f+()` defines a function.
        return before is not None and before[0][-1] in "?*+@!" and not self.text.startswith("()", self.pos)

    def _quoting(self, parts: list[Part], char: str) -> None:
        self.count_piece()
        text, pos = self.text, self.pos
        if char == "`":
            self._backticks(parts, False)
        elif char == "'":
            end = text.find("'", pos + 1)
            if end < 0:
                raise self.unclosed("'", pos)
            parts.append(LiteralText(text[pos + 1 : end], True))
            self.pos = end + 1
        else:
            escaped = text[pos + 1 : pos + 2]
            if escaped != "\n":
                parts.append(LiteralText(escaped or "\\", True))
            self.pos = pos + 1 + len(escaped)

    def double_quoted(self, parts: list[Part], document: bool = False) -> None:
        """Read `"..."`, or with `document` the whole text as the body of a here-document."""
        self.count_piece()
        text, start, count = self.text, self.pos, len(parts)
        self.pos += not document
        while True:
            if match := (_DOCUMENT if document else _QUOTED)(text, self.pos):
                parts.append(LiteralText(match[0], True))
                self.pos = match.end()
            char = text[self.pos : self.pos + 1]
            if char == "$":
                self._dollar(parts, True)
            elif char == "`":
                self._backticks(parts, True, in_string=not document)
            elif char == "\\" and not (document and text.startswith('"', self.pos + 1)):
                self._quoting(parts, char)
            elif char and document:
                parts.append(LiteralText(char, True))
                self.pos += 1
            elif char or document:
                self.pos += len(char)
                if len(parts) == count:
                    parts.append(LiteralText("", True))
                return
            else:
                raise self.unclosed('"', start)

    def _until(self, quote: str, start: int) -> str:
        """The raw text from `start` to the next unescaped `quote`, which is consumed."""
        body = self._match(_UNTIL_QUOTE % quote, start)
        if not self.text.startswith(quote, body.end()):
            raise self.unclosed(quote, start - 1)
        self.pos = body.end() + 1
        return body[0]

    def _match(self, pattern: str, position: int) -> re.Match[str]:
        # For rarer patterns, which all match the empty text. Compiling them on import would slow every start.
        match = re.compile(pattern).match(self.text, position)
        assert match
        return match

    def _backticks(self, parts: list[Part], quoted: bool, in_string: bool = False) -> None:
        self.count_piece()
        start = self.pos
        code = self._until("`", start + 1)
        if "\\" in code:
            code = re.sub(r'\\(?:([$`\\"])|\n)' if in_string else r"\\(?:([$`\\])|\n)", r"\1", code)
        parts.append(Backticks(code, quoted, (start, self.pos)))

    def _dollar(self, parts: list[Part], quoted: bool) -> None:
        self.count_piece()
        text, start = self.text, self.pos
        pos = self._past_continuations(start + 1)
        char = text[pos : pos + 1]
        self.pos = pos + 1
        if char == "(":
            parts.append(self.arithmetic(start) or Substitution(self.substitution_body(), quoted))
        elif char == "{":
            parts.append(self._braced_parameter(quoted))
        elif char == "[":
            parts.append(Arithmetic(self.enclosed("]", True), (start, self.pos)))
        elif char == "'" and not quoted:
            decoded = re.sub(_ANSI_ESCAPE, _decode_escape, self._until("'", pos + 1))
            parts.append(LiteralText(decoded.partition("\0")[0], True))
        elif char == '"' and not quoted:
            self.pos = pos
        elif match := _NAME(text, pos):
            parts.append(ParameterExpansion(match[0].replace("\\\n", ""), quoted))
            self.pos = match.end()
        else:
            parts.append(LiteralText("$", quoted))
            self.pos = pos

    def _past_continuations(self, position: int) -> int:
        while self.text.startswith("\\\n", position):
            position += 2
        return position

    def arithmetic(self, start: int) -> Arithmetic | None:
        """After one `(`: read `(...))` if that is what follows. `((a) | b)` is a subshell in a subshell."""
        resume = self.pos
        inner = self._past_continuations(resume)
        if not self.text.startswith("(", inner) or inner in self._not_arithmetic:
            return None
        self.pos = inner + 1
        parts = self.enclosed(")", True)
        last = self._past_continuations(self.pos)
        if self.text.startswith(")", last):
            self.pos = last + 1
            return Arithmetic(parts, (start, self.pos))
        self._not_arithmetic.add(inner)
        self.rewind(resume)
        return None

    def _braced_parameter(self, quoted: bool) -> ParameterExpansion:
        head = self._match(_PARAMETER, self.pos)
        parameter = ParameterExpansion(head[2] or "", quoted)
        parameter.prefix = head[1] or ""
        self.pos = head.end()
        if self.text.startswith("[", self.pos):
            self.pos += 1
            parameter.subscript = self.enclosed("]", True, stop="}")
        operator = self._match(_PARAMETER_OPERATOR, self.pos)
        parameter.operator = operator[0]
        self.pos = operator.end()
        takes_word = operator[0].endswith(("-", "=", "?", "+"))
        parameter.operand = self.enclosed("}", (quoted and takes_word) or operator[0] == ":")
        if parameter.operand and not parameter.operator:
            parameter.name = ""
        return parameter

    def enclosed(self, closer: str, live_quotes: bool = False, stop: str = "") -> list[Part]:
        """Read up to the matching `closer`, and consume it; or up to `stop`, and leave it.

        With `live_quotes`, single quotes hide a bracket but not an expansion, as in `"${x:-'$(ls)'}"`.
        """
        self.descend()
        text, start = self.text, self.pos
        parts: list[Part] = []
        level = 0
        while True:
            if match := _ENCLOSED(text, self.pos):
                parts.append(LiteralText(match[0], False))
                self.pos = match.end()
            pos = self.pos
            char = text[pos : pos + 1]
            if not char:
                raise self.unclosed(closer, start - 1)
            if char == stop or (char == closer and not level):
                self.pos += char == closer
                self.depth -= 1
                return parts
            if char == '"':
                self.double_quoted(parts)
            elif char == "$":
                ansi = text.startswith("'", pos + 1)
                self._dollar(parts, live_quotes and not ansi)
                if ansi and live_quotes:
                    self._activate_expansions(parts, pos)
            elif char in "'\\`":
                self._quoting(parts, char)
                if char == "'" and live_quotes:
                    self._activate_expansions(parts, pos)
            elif char in "<>" and not live_quotes and text.startswith("(", pos + 1):
                self.pos += 2
                parts.append(Substitution(self.substitution_body(), True, process=True))
            else:
                self.count_piece()
                level += (char == _OPENERS[closer]) - (char == closer)
                parts.append(LiteralText(char, False))
                self.pos += 1

    def _activate_expansions(self, parts: list[Part], start: int) -> None:
        """Make the expansions in the quoted text just read count, as code that is parsed when it runs."""
        last = parts[-1]
        if isinstance(last, LiteralText) and ("$" in last.text or "`" in last.text):
            parts[-1] = Backticks(f': "{last.text}"', True, (start, self.pos))
